"""The server's side of one secure sum, and the loop that drives it."""

import hashlib
import secrets
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from numpy.typing import DTypeLike

from feddl_torch.errors import ProtocolError, SettingError
from feddl_torch.secagg import messages, shamir
from feddl_torch.secagg.masks import Integers, agreed_key, apply_masks, integer_type, pair_mask, public_bytes
from feddl_torch.secagg.messages import Address, Phase, pack_all, unpack_all, unpack_one
from feddl_torch.secagg.settings import SumTerms

Exchange = Callable[[Mapping[int, bytes]], Iterable[tuple[int, bytes]]]
"""Takes a message to each client and yields the replies. A client that gives none has dropped out."""


def secure_sum(
    server: SumServer, exchange: Exchange, refused: Callable[[int, ProtocolError], None] | None = None
) -> Integers | None:
    """The sum of the survivors' vectors, or `None` if the round was aborted.

    With `refused`, a bad reply is reported there, and its client has dropped out.
    """
    outgoing = server.invitations()
    while outgoing:
        for client, reply in exchange(outgoing):
            try:
                server.receive(client, reply)
            except ProtocolError as error:
                if refused is None:
                    raise
                refused(client, error)
        outgoing = server.advance()
    return server.total


def harary_graph(cohort: Sequence[int], degree: int) -> dict[int, list[int]]:
    """Seat the clients round a ring in a fresh random order, and join each to the nearest `degree`."""
    seats = secrets.SystemRandom().sample(list(cohort), len(cohort))
    offsets = [*range(-(degree // 2), 0), *range(1, degree - degree // 2 + 1)]
    return {client: [seats[(seat + step) % len(seats)] for step in offsets] for seat, client in enumerate(seats)}


class SumServer:
    """`receive` takes each reply of a phase, and `advance` ends the phase. A reply that it refuses changes nothing.

    Attributes:
        survivors: The clients whose vectors are in the sum.
        total: Their sum, once the last phase has ended. It stays `None` if the round is aborted.
    """

    def __init__(self, cohort: Sequence[int], terms: SumTerms, length: int, dtype: DTypeLike) -> None:
        cohort = [messages.client_id(client) for client in cohort]
        if not len(set(cohort)) == len(cohort) == terms.cohort:
            raise SettingError(f"this secure sum takes {terms.cohort} different clients")
        self.phase = Phase.KEYS
        self.survivors: set[int] = set()
        self.total: Integers | None = None
        self._terms = terms
        self._round_id, self._key = secrets.token_bytes(16), X25519PrivateKey.generate()
        self._masked_sum: Integers = np.zeros(length, integer_type(dtype))
        self.vector_bytes = self._masked_sum.nbytes
        # Only clients that are still awaited have an entry, and it lists the neighbours that they were told of.
        self._awaited = harary_graph(cohort, terms.degree)
        self._replied: dict[int, list[int]] = {}
        self._channels: dict[int, bytes] = {}
        self._public_keys: dict[int, tuple[bytes, bytes]] = {}
        self._fingerprints: dict[int, bytes] = {}
        self._sealed: dict[int, dict[int, bytes]] = {}
        self._mask_partners: dict[int, list[int]] = {}
        self._revealed: dict[int, dict[int, bytes]] = {}

    def invitations(self) -> dict[int, bytes]:
        vector = self._masked_sum
        body = messages.INVITATION.pack(public_bytes(self._key), *self._terms, len(vector), vector.itemsize)
        return {
            client: Address(Phase.KEYS, False, self._round_id, client).seal(messages.INVITATION_KEY, body)
            for client in self._awaited
        }

    def receive(self, client: int, message: bytes) -> None:
        client = messages.client_id(client)
        if client not in self._awaited:
            raise ProtocolError(f"no reply is awaited from client {client}; this one is late or a replay")
        address = Address(self.phase, True, self._round_id, client)
        if self.phase == Phase.KEYS:
            channel_key, mask_key = unpack_one(messages.PUBLIC_KEYS, address.unchecked_body(message))
            channel = agreed_key(self._key, channel_key, self._round_id, b"server")
        else:
            channel = self._channels[client]
        body = address.open(channel, message)
        if self.phase == Phase.KEYS:
            self._channels[client], self._public_keys[client] = channel, (channel_key, mask_key)
        elif self.phase == Phase.SHARES:
            self._sealed[client] = self._one_for_each_neighbour(client, unpack_all(messages.SEALED_SHARES, body[32:]))
            self._fingerprints[client] = bytes(body[:32])
        elif self.phase == Phase.INPUT:
            if len(body) != self._masked_sum.nbytes:
                raise ProtocolError(f"client {client} sent a vector of the wrong length")
            self._masked_sum += np.frombuffer(body, self._masked_sum.dtype)
        else:
            for owner, share in self._one_for_each_neighbour(client, unpack_all(messages.REVEALED_SHARE, body)).items():
                self._revealed[owner][client] = share
        self._replied[client] = self._awaited.pop(client)

    def _one_for_each_neighbour(self, client: int, records: list[tuple[int, bytes]]) -> dict[int, bytes]:
        if sorted(other for other, _ in records) != sorted(self._awaited[client]):
            raise ProtocolError(f"client {client} did not send one share for each of its neighbours")
        return dict(records)

    def advance(self) -> dict[int, bytes]:
        """End the phase, and return the next messages. There are none once the sum is done or aborted."""
        ended, alive = self.phase, self._replied
        self.phase, self._awaited, self._replied = Phase.OVER, {}, {}
        if ended == Phase.UNMASK:
            self._unmask()
        if ended >= Phase.UNMASK:
            return {}
        # Until the vectors are in, dropouts leave the graph. After that their masks must be rebuilt.
        graph = self._mask_partners if ended == Phase.INPUT else alive
        living = {client: [other for other in others if other in alive] for client, others in graph.items()}
        if len(alive) < self._terms.min_survivors or min(map(len, living.values())) < self._terms.threshold:
            return {}
        self.phase, self._awaited = Phase(ended + 1), alive if ended == Phase.INPUT else living
        if ended == Phase.SHARES:
            self._mask_partners = dict(living)
        elif ended == Phase.INPUT:
            self.survivors, self._revealed = set(alive), {client: {} for client in graph}
        return {
            client: Address(self.phase, False, self._round_id, client).seal(self._channels[client], self._body(client))
            for client in self._awaited
        }

    def _body(self, client: int) -> bytes:
        others = self._awaited[client]
        if self.phase == Phase.SHARES:
            return pack_all(messages.NEIGHBOUR, ((other, *self._public_keys[other]) for other in others))
        if self.phase == Phase.INPUT:
            return pack_all(messages.SEALED_SHARES, ((other, self._sealed[other].pop(client)) for other in others))
        fates = pack_all(messages.FATE, ((other, other in self.survivors) for other in others))
        return len(self.survivors).to_bytes(8, "little") + fates

    def _unmask(self) -> None:
        threshold = self._terms.threshold
        if min(map(len, self._revealed.values())) < threshold:
            return
        masks = []
        for owner, shares in self._revealed.items():
            secret = shamir.combine(dict(list(shares.items())[:threshold]))
            if owner in self.survivors:
                genuine = hashlib.sha256(secret).digest() == self._fingerprints[owner]
                masks.append((secret, False))
            else:
                # Apply the masks that the dropout would have applied, which cancel its neighbours'.
                key = X25519PrivateKey.from_private_bytes(secret)
                genuine = public_bytes(key) == self._public_keys[owner][1]
                partners = self.survivors.intersection(self._mask_partners[owner])
                masks += [
                    pair_mask(owner, key, other, self._public_keys[other][1], self._round_id) for other in partners
                ]
            if not genuine:
                raise ProtocolError(f"the shares of client {owner}'s secret do not rebuild it; a neighbour's was false")
        apply_masks(self._masked_sum, masks)
        self.total = self._masked_sum

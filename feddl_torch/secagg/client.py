"""One client's side of one secure sum."""

import hashlib
import secrets

from cryptography.exceptions import InvalidTag
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey
from cryptography.hazmat.primitives.ciphers.aead import AESGCM
from numpy.typing import DTypeLike

from feddl_torch.errors import ProtocolError, SettingError
from feddl_torch.secagg import messages, shamir
from feddl_torch.secagg.masks import Integers, agreed_key, apply_masks, integer_type, pair_mask, public_bytes
from feddl_torch.secagg.messages import Address, Phase, pack_all, unpack_all, unpack_one
from feddl_torch.secagg.settings import SumTerms


class SumClient:
    """Answers each of the server's four messages once. A message that it refuses changes nothing."""

    def __init__(self, client: int, terms: SumTerms, length: int, dtype: DTypeLike) -> None:
        self.phase = Phase.KEYS
        self._id, self._terms = messages.client_id(client), terms
        self._length, self._dtype = length, integer_type(dtype)
        self._channel_key, self._mask_key = X25519PrivateKey.generate(), X25519PrivateKey.generate()
        self._own_mask = secrets.token_bytes(32)
        self._round_id, self._server_key = b"", messages.INVITATION_KEY
        self._neighbours: dict[int, tuple[bytes, bytes]] = {}
        self._held: dict[int, bytes] = {}

    def respond(self, message: bytes, vector: Integers | None = None) -> bytes:
        """The reply to a message. In the phase `INPUT` it needs the client's vector."""
        round_id = messages.address_of(message).round_id if self.phase == Phase.KEYS else self._round_id
        address = Address(self.phase, False, round_id, self._id)
        body = address.open(self._server_key, message)
        if self.phase == Phase.KEYS:
            reply: bytes | memoryview = self._advertise(body, round_id)
        elif self.phase == Phase.SHARES:
            reply = self._share(body)
        elif self.phase == Phase.INPUT:
            reply = self._mask(body, vector)
        else:
            reply = self._reveal(body)
        self.phase = Phase(self.phase + 1)
        return address._replace(from_client=True).seal(self._server_key, reply)

    def _advertise(self, body: memoryview, round_id: bytes) -> bytes:
        server_key, *offered = unpack_one(messages.INVITATION, body)
        if offered != [*self._terms, self._length, self._dtype.itemsize]:
            raise ProtocolError(f"the server's terms differ from those of client {self._id}")
        self._server_key = agreed_key(self._channel_key, server_key, round_id, b"server")
        self._round_id = round_id
        return messages.PUBLIC_KEYS.pack(public_bytes(self._channel_key), public_bytes(self._mask_key))

    def _share(self, body: memoryview) -> bytes:
        neighbours = {
            other: (agreed_key(self._channel_key, channel_key, self._round_id, b"shares"), mask_key)
            for other, channel_key, mask_key in unpack_all(messages.NEIGHBOUR, body)
        }
        if self._id in neighbours or len(neighbours) > self._terms.degree:
            raise ProtocolError(f"client {self._id} was given neighbours that the graph cannot have")
        self._require_enough(len(neighbours))
        self._neighbours = neighbours
        of_own_mask, of_mask_key = (
            shamir.split(secret, neighbours, self._terms.threshold)
            for secret in (self._own_mask, self._mask_key.private_bytes_raw())
        )
        sealed = (
            (other, AESGCM(key).encrypt(_nonce(self._id), of_own_mask[other] + of_mask_key[other], None))
            for other, (key, _) in neighbours.items()
        )
        return hashlib.sha256(self._own_mask).digest() + pack_all(messages.SEALED_SHARES, sealed)

    def _mask(self, body: memoryview, vector: Integers | None) -> memoryview:
        if vector is None or vector.shape != (self._length,) or vector.dtype != self._dtype:
            raise SettingError(f"this secure sum takes a vector of {self._length} values of {self._dtype}")
        held = {}
        for sender, sealed in unpack_all(messages.SEALED_SHARES, body):
            try:
                held[sender] = AESGCM(self._neighbours[sender][0]).decrypt(_nonce(sender), sealed, None)
            except KeyError, InvalidTag:
                raise ProtocolError(f"the shares from client {sender} to client {self._id} were altered") from None
        self._require_enough(len(held))
        pairs = [
            pair_mask(self._id, self._mask_key, other, self._neighbours[other][1], self._round_id) for other in held
        ]
        masked = vector.copy()
        apply_masks(masked, [(self._own_mask, True), *pairs])
        self._held = held
        return masked.data.cast("B")

    def _reveal(self, body: memoryview) -> bytes:
        """A survivor's share of its own mask, or a dropout's of its pairwise masks. Both would expose the client."""
        survivors, fates = int.from_bytes(body[:8], "little"), unpack_all(messages.FATE, body[8:])
        asked = [other for other, _ in fates]
        if len(set(asked)) < len(asked):
            raise ProtocolError(f"client {self._id} refuses to reveal both shares of a neighbour")
        if set(asked) != set(self._held):
            raise ProtocolError(f"client {self._id} was asked about other clients than those whose shares it holds")
        if survivors < self._terms.min_survivors:
            raise ProtocolError(f"client {self._id} refuses to unmask a sum of only {survivors} clients")
        self._require_enough(sum(survived for _, survived in fates))
        held, self._held, half = self._held, {}, shamir.SHARE_BYTES
        shares = ((other, held[other][:half] if survived else held[other][half:]) for other, survived in fates)
        return pack_all(messages.REVEALED_SHARE, shares)

    def _require_enough(self, neighbours: int) -> None:
        if neighbours < self._terms.threshold:
            raise ProtocolError(
                f"client {self._id} refuses to go on with {neighbours} neighbours; it needs {self._terms.threshold}"
            )


def _nonce(sender: int) -> bytes:
    """A pair's key is new in each round, and seals one message each way."""
    return sender.to_bytes(12, "little")

"""The bytes that pass between the server and a client: a header, a body and a tag over both."""

import hmac
import struct
from collections.abc import Iterable
from enum import IntEnum
from typing import Any, NamedTuple

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives.poly1305 import Poly1305

from feddl_torch import checks
from feddl_torch.errors import ProtocolError
from feddl_torch.secagg.shamir import SHARE_BYTES

_VERSION = b"FSA1"
_HEADER = struct.Struct("<4sB?16sQQ")
_TAG_BYTES = 16
# No key is agreed before the invitation, so its tag shows damage and not forgery.
INVITATION_KEY = bytes(32)

INVITATION = struct.Struct("<32s7Q")
PUBLIC_KEYS = struct.Struct("<32s32s")
NEIGHBOUR = struct.Struct("<Q32s32s")
SEALED_SHARES = struct.Struct(f"<Q{2 * SHARE_BYTES + 16}s")
FATE = struct.Struct("<Q?")
REVEALED_SHARE = struct.Struct(f"<Q{SHARE_BYTES}s")


class Phase(IntEnum):
    """Named for what the clients send."""

    KEYS = 0
    SHARES = 1
    INPUT = 2
    UNMASK = 3
    OVER = 4


class Address(NamedTuple):
    """Where a message belongs. Each address is used once, so it also makes the one-time key of the tag."""

    phase: Phase
    from_client: bool
    round_id: bytes
    client: int

    def seal(self, key: bytes, body: bytes | memoryview) -> bytes:
        header = _HEADER.pack(_VERSION, *self, len(body))
        tag = _tag(key, header, body).finalize()
        return b"".join([header, body, tag])

    def unchecked_body(self, message: bytes) -> memoryview:
        """The body of a whole message with this address. Its tag is still to be checked."""
        found = address_of(message)
        if found.round_id != self.round_id:
            raise ProtocolError(f"a message for client {self.client} is from another round; it may be a replay")
        if found.phase != self.phase:
            raise ProtocolError(
                f"a message of phase {found.phase.name} came in phase {self.phase.name}; it is late, early or a replay"
            )
        if found != self:
            raise ProtocolError(f"a message for client {self.client} was meant for someone else; it may be a replay")
        return memoryview(message)[_HEADER.size : -_TAG_BYTES]

    def open(self, key: bytes, message: bytes) -> memoryview:
        body = self.unchecked_body(message)
        try:
            _tag(key, message[: _HEADER.size], body).verify(message[-_TAG_BYTES:])
        except InvalidSignature:
            raise ProtocolError(f"client {self.client}'s {self.phase.name} message was altered on its way") from None
        return body


def client_id(client: int) -> int:
    """A Python integer that fits a header. NumPy's integers would overflow in the arithmetic of shares."""
    return checks.integer("a client's id", client, low=0, high=2**64 - 1)


def _tag(key: bytes, header: bytes, body: bytes | memoryview) -> Poly1305:
    tag = Poly1305(hmac.digest(key, header, "sha256"))
    tag.update(body)
    return tag


def address_of(message: bytes) -> Address:
    """The address that a message claims."""
    if len(message) < _HEADER.size:
        raise ProtocolError(f"a message is truncated to {len(message)} bytes")
    version, phase, from_client, round_id, client, length = _HEADER.unpack_from(message)
    if version != _VERSION or phase >= Phase.OVER:
        raise ProtocolError("a message was altered, or is not of this version of the protocol")
    if len(message) != (whole := _HEADER.size + length + _TAG_BYTES):
        raise ProtocolError(f"a message is truncated or altered: it has {len(message)} bytes and claims {whole}")
    return Address(Phase(phase), from_client, round_id, client)


def pack_all(form: struct.Struct, records: Iterable[tuple[Any, ...]]) -> bytes:
    return b"".join(form.pack(*record) for record in records)


def unpack_all(form: struct.Struct, body: memoryview) -> list[tuple[Any, ...]]:
    if len(body) % form.size:
        raise ProtocolError("a message's body does not have the form of its phase")
    return list(form.iter_unpack(body))


def unpack_one(form: struct.Struct, body: memoryview) -> tuple[Any, ...]:
    if len(body) != form.size:
        raise ProtocolError("a message's body does not have the form of its phase")
    return form.unpack(body)

"""Keys that two parties agree on, and the masks that are expanded from them."""

from collections.abc import Iterable
from itertools import batched
from typing import Any

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from numpy.typing import DTypeLike, NDArray

from feddl_torch.errors import ProtocolError, SettingError
from feddl_torch.keystream import PIECE_BYTES, Keystream, room_for

Integers = NDArray[np.signedinteger[Any]]
"""A vector of int32 or int64, whose sums wrap."""

_MASKS_AT_ONCE = 32


def integer_type(dtype: DTypeLike) -> np.dtype[Any]:
    """A mask hides a value, and later cancels, only in arithmetic that wraps."""
    if (found := np.dtype(dtype)) not in (np.int32, np.int64):
        raise SettingError(f"a secure sum takes vectors of int32 or int64, not {found}")
    return found


def public_bytes(key: X25519PrivateKey) -> bytes:
    return key.public_key().public_bytes_raw()


def agreed_key(own: X25519PrivateKey, other: bytes, round_id: bytes, purpose: bytes) -> bytes:
    try:
        shared = own.exchange(X25519PublicKey.from_public_bytes(other))
    except ValueError:
        raise ProtocolError("a message holds a public key that is not valid") from None
    return HKDF(SHA256(), 32, salt=round_id, info=purpose).derive(shared)


def pair_mask(own: int, key: X25519PrivateKey, other: int, other_key: bytes, round_id: bytes) -> tuple[bytes, bool]:
    """The key of the mask that two neighbours share, and whether `own` is the one that adds it."""
    return agreed_key(key, other_key, round_id, b"mask"), own < other


def apply_masks(vector: Integers, masks: Iterable[tuple[bytes, bool]]) -> None:
    """Add or subtract each key's whole AES-256 keystream, in place."""
    step = PIECE_BYTES // vector.itemsize
    room = room_for(PIECE_BYTES)
    buffer = np.frombuffer(room, vector.dtype, step)
    for some in batched(masks, _MASKS_AT_ONCE, strict=False):
        streams = [(Keystream(key), added) for key, added in some]
        # A piece of the vector takes many masks while it is in the cache.
        for start in range(0, len(vector), step):
            piece = vector[start : start + step]
            mask, size = buffer[: len(piece)], piece.nbytes
            for stream, added in streams:
                stream.write(size, room)
                (np.add if added else np.subtract)(piece, mask, piece)

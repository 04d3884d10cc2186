"""Randomness that privacy depends on: AES-256 in counter mode, out of reach of `torch.manual_seed`."""

import functools
import hmac
import itertools
import math
import secrets
from collections.abc import Callable, Iterator

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from numpy.typing import NDArray

from feddl_torch.kernels import proven

LARGEST_NORMAL = 8.3
"""No Gaussian value is this many standard deviations from zero."""
PIECE_BYTES = 2**17
"""So much of a stream stays in the cache until it is used."""

# GCM's counter runs out just short of twice this.
_BYTES_PER_NONCE = 2**35
# With AVX-512, OpenSSL runs GCM on wider AES instructions than CTR. Without it, GCM runs at about half CTR's speed.
_USE_GCM = torch.backends.cpu.get_cpu_capability() == "AVX512"
_ZEROS = memoryview(bytes(PIECE_BYTES))


def room_for(size: int) -> memoryview:
    """Bytes that start on a cache line, with the spare block that the cipher asks for beyond its output."""
    room = np.empty(size + 80, np.uint8)
    return room[-room.ctypes.data % 64 :].data


def _stretches() -> Iterator[tuple[modes.CTR | modes.GCM, int]]:
    """The modes that make a stream, each with its length. A key makes one stream, so counters start at zero.

    GCM without its tag is counter mode from the third block on, so both modes give the same stream.
    """
    yield modes.CTR(bytes(16)), 32
    for nonce in itertools.count():
        prefix = nonce.to_bytes(12, "big")
        yield modes.GCM(prefix) if _USE_GCM else modes.CTR(prefix + (2).to_bytes(4, "big")), _BYTES_PER_NONCE


def derive_key(seed: int, *labels: str | int) -> bytes:
    """256 bits that are unrelated for different seeds or labels."""
    return hmac.digest(str(seed).encode(), "/".join(map(str, labels)).encode(), "sha256")


@functools.cache
def device_cipher(device: torch.device) -> Callable[[bytes, int, torch.device], torch.Tensor] | None:
    """The ChaCha20 kernel, once it has given the known answer on this device. `None` where Triton is absent."""

    def check() -> tuple[Callable[[bytes, int, torch.device], torch.Tensor], bool]:
        from feddl_torch.kernels.chacha import chacha_blocks

        key, blocks = bytes(range(200, 232)), 1000
        expected = Cipher(algorithms.ChaCha20(key, bytes(16)), None).encryptor().update(bytes(64 * blocks))
        return chacha_blocks, chacha_blocks(key, blocks, device).T.cpu().numpy().tobytes() == expected

    return proven(check, "Noise will be made on the host")


class Keystream:
    """One stream of random values under one key."""

    def __init__(self, key: bytes) -> None:
        self._aes, self._stretches, self._left = algorithms.AES(key), _stretches(), 0

    @classmethod
    def for_entry(cls, seed: int | None, purpose: str, entry: int) -> Keystream:
        """The stream for one purpose in one ledger entry: under a fresh secret key unless there is a seed."""
        return cls(secrets.token_bytes(32) if seed is None else derive_key(seed, purpose, entry))

    def write(self, size: int, room: memoryview) -> None:
        """Put the next `size` bytes at the start of `room`, which comes from `room_for`."""
        start = 0
        while start < size:
            if not self._left:
                mode, self._left = next(self._stretches)
                self._cipher = Cipher(self._aes, mode).encryptor()
            piece = min(size - start, self._left, PIECE_BYTES)
            self._cipher.update_into(_ZEROS[:piece], room[start:])
            start, self._left = start + piece, self._left - piece

    def words(self, count: int) -> NDArray[np.int64]:
        """The next `count` 64-bit words."""
        room = room_for(8 * count)
        self.write(8 * count, room)
        return np.frombuffer(room, "<i8", count)

    def uniforms(self, count: int) -> NDArray[np.float64]:
        """Values in (0, 1) from 52 bits each."""
        return ((self.words(count) >> 12) + (2.0**51 + 0.5)) * 2.0**-52

    def normals(self, count: int, device: torch.device, std: float = 1.0) -> torch.Tensor:
        """Float64 Gaussian values from 53 bits each."""
        if device.type == "cuda" and (kernel := device_cipher(device)):
            # A key of its own for each call, from this stream. The host could not keep up with a GPU.
            words = kernel(self.words(4).tobytes(), -(-count // 8), device).view(-1)[:count]
        else:
            words = torch.from_numpy(self.words(count)).to(device)
        # Odd multiples of 2^-53 are exact in float64, symmetric about zero, and never -1 or 1.
        odd = words.bitwise_right_shift_(10).bitwise_or_(1)
        return odd.double().mul_(2.0**-53).erfinv_().mul_(math.sqrt(2) * std)

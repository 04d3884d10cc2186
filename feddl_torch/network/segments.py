"""A vector travels as segments. Each is a safetensors file with one tensor, `values`, and has a checksum."""

import functools
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import safetensors.torch
import torch
from xxhash import xxh3_128

from feddl_torch.network.messages import Fault, Refusal
from feddl_torch.weights import raw_bytes

LONGEST_HEADER = 256
# Bytes are passed on in pieces that stay in the cache.
_PIECE = 2**18
_NAMES = {torch.uint8: "U8", torch.bfloat16: "BF16", torch.float32: "F32", torch.float64: "F64"}


class Form(NamedTuple):
    """How a vector of `values` is cut."""

    dtype: torch.dtype
    values: int
    segment_bytes: int

    @property
    def nbytes(self) -> int:
        return self.values * self.dtype.itemsize

    @property
    def segments(self) -> int:
        return -(-self.nbytes // self.segment_bytes)

    def span(self, index: int) -> slice:
        """A segment's bytes in the whole."""
        return slice(index * self.segment_bytes, min((index + 1) * self.segment_bytes, self.nbytes))

    def length(self, index: int) -> int:
        return min(self.segment_bytes, self.nbytes - index * self.segment_bytes)


@functools.lru_cache(maxsize=64)
def _header(dtype: torch.dtype, nbytes: int) -> bytes:
    # Taken from a blank file, so that real values are never copied into one.
    blank = torch.zeros(nbytes, dtype=torch.uint8, device="cpu")
    return safetensors.torch.save({"values": blank.view(dtype)})[:-nbytes]


class Parcel:
    """A vector that is ready to be sent, any number of times."""

    def __init__(self, vector: torch.Tensor, segment_bytes: int) -> None:
        self.form, self._bytes = Form(vector.dtype, len(vector), segment_bytes), raw_bytes(vector)
        self._checksums: dict[int, str] = {}

    @classmethod
    def of_bytes(cls, content: bytes, segment_bytes: int) -> Parcel:
        return cls(torch.frombuffer(bytearray(content), dtype=torch.uint8), segment_bytes)

    @functools.cached_property
    def checksum(self) -> str:
        return checksum_of_all([self.checksum_of(index) for index in range(self.form.segments)])

    def checksum_of(self, index: int) -> str:
        if index not in self._checksums:
            self._checksums[index] = xxh3_128(self._bytes[self.form.span(index)]).hexdigest()
        return self._checksums[index]

    def file_size(self, index: int) -> int:
        return len(_header(self.form.dtype, length := self.form.length(index))) + length

    def pieces(self, index: int) -> Iterator[bytes | memoryview]:
        values = self._bytes[self.form.span(index)]
        yield _header(self.form.dtype, len(values))
        yield from (values[start : start + _PIECE] for start in range(0, len(values), _PIECE))
        # While the receiver catches up.
        self.checksum_of(min(index + 1, self.form.segments - 1))


def checksum_of_all(checksums: list[str]) -> str:
    return xxh3_128("".join(checksums).encode()).hexdigest()


class SegmentReader:
    """Checks one segment while it arrives, without holding it."""

    def __init__(self, form: Form, index: int, checksum: str) -> None:
        self._dtype, self._length, self._checksum = form.dtype, form.length(index), checksum
        self._head: bytes | None = b""
        self._received, self._hash = 0, xxh3_128()

    def feed(self, piece: bytes) -> tuple[int, memoryview]:
        """The values among these bytes, and where in the segment they belong."""
        values, start = memoryview(piece) if self._head is None else self._after_header(piece), self._received
        self._received += len(values)
        if self._received > self._length:
            raise Refusal(Fault.TOO_LARGE, f"the segment has more than its {self._length:,} bytes of values")
        self._hash.update(values)
        return start, values

    def _after_header(self, piece: bytes) -> memoryview:
        earlier = self._head or b""
        self._head = head = earlier + piece[:LONGEST_HEADER]
        end = 8 + int.from_bytes(head[:8], "little")
        if len(head) < end <= LONGEST_HEADER:
            return memoryview(b"")
        name, count = _NAMES[self._dtype], self._length // self._dtype.itemsize
        expected = {"values": {"dtype": name, "shape": [count], "data_offsets": [0, self._length]}}
        with suppress(ValueError):
            if end <= LONGEST_HEADER and json.loads(head[8:end]) == expected:
                self._head = None
                return memoryview(piece)[end - len(earlier) :]
        raise Refusal(Fault.MALFORMED, f"the segment is not a safetensors file of {count:,} `values` of {name}")

    def finish(self) -> None:
        if self._received < self._length:
            raise Refusal(Fault.DAMAGED, f"the segment is truncated to {self._received:,} of {self._length:,} bytes")
        if self._hash.hexdigest() != self._checksum:
            raise Refusal(Fault.DAMAGED, "the segment is corrupt: it does not match its checksum")

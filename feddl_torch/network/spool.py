"""Uploads wait on disk until they are whole, so that memory does not grow with the sites that send at once."""

import secrets
import tempfile
import threading
from collections.abc import AsyncIterator

import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from feddl_torch.keystream import room_for
from feddl_torch.network.messages import Fault, Refusal
from feddl_torch.network.segments import Form, SegmentReader

_PIECE = 2**18


class Spool:
    """One file without a name, under a key that never leaves memory. It is cut into places, which are reused."""

    def __init__(self) -> None:
        self._file, self._lock = tempfile.TemporaryFile(buffering=0), threading.Lock()  # noqa: SIM115
        self._key = algorithms.AES(secrets.token_bytes(32))
        self._sealed, self._piece = room_for(_PIECE), memoryview(bytearray(_PIECE))
        self._whole, self._whole_bytes = room_for(0), 0
        self.clear(0)

    def clear(self, place_bytes: int) -> None:
        """Begin again, with places of this size."""
        self._place_bytes, self._end = place_bytes, 0
        self._free: list[int] = []

    def reserve(self) -> int:
        if self._free:
            return self._free.pop()
        self._end += self._place_bytes
        return self._end - self._place_bytes

    def release(self, place: int) -> None:
        self._free.append(place)

    def writer(self) -> _Writer:
        return _Writer(self)

    def read(self, upload: Upload) -> torch.Tensor:
        """A whole upload's values. They last until the next call."""
        form = upload.form
        if self._whole_bytes < form.nbytes:
            self._whole, self._whole_bytes = room_for(form.nbytes), form.nbytes
        for index, (mode, _) in upload.stored.items():
            span, cipher = form.span(index), Cipher(self._key, mode).decryptor()
            for start in range(span.start, span.stop, _PIECE):
                piece = self._piece[: span.stop - start]
                with self._lock:
                    self._file.seek(upload.place + start)
                    self._file.readinto(piece)
                cipher.update_into(piece, self._whole[start:])
            cipher.finalize()
        return torch.frombuffer(self._whole, dtype=torch.uint8)[: form.nbytes].view(form.dtype)

    def close(self) -> None:
        self._file.close()


class _Writer:
    """Encrypts one attempt at one segment, under a nonce of its own."""

    def __init__(self, spool: Spool) -> None:
        self._spool, self._nonce = spool, secrets.token_bytes(12)
        self._cipher = Cipher(spool._key, modes.GCM(self._nonce)).encryptor()

    def write(self, position: int, values: memoryview) -> None:
        spool = self._spool
        for start in range(0, len(values), _PIECE):
            sealed = spool._sealed[: self._cipher.update_into(values[start : start + _PIECE], spool._sealed)]
            try:
                with spool._lock:
                    spool._file.seek(position + start)
                    while sealed:
                        sealed = sealed[spool._file.write(sealed) :]
            except OSError as error:
                raise Refusal(Fault.UNAVAILABLE, f"the coordinator cannot store uploads: {error.strerror}") from None

    def finish(self) -> modes.GCM:
        """What decrypts the segment."""
        self._cipher.finalize()
        return modes.GCM(self._nonce, self._cipher.tag)


class Upload:
    """The segments of one reply, which may come in any order and more than once.

    Attributes:
        stored: For each segment that has arrived whole, what decrypts it, and its checksum.
    """

    def __init__(self, spool: Spool, form: Form) -> None:
        self.form, self.place = form, spool.reserve()
        self.stored: dict[int, tuple[modes.GCM, str]] = {}
        self._spool, self._abandoned = spool, False
        self._writers: dict[int, _Writer] = {}

    @property
    def whole(self) -> bool:
        return len(self.stored) == self.form.segments

    async def receive(self, index: int, checksum: str, pieces: AsyncIterator[bytes]) -> None:
        if index in self.stored:
            if self.stored[index][1] != checksum:
                raise Refusal(Fault.INVALID, f"segment {index} has already arrived, with other values")
            return
        reader, position = SegmentReader(self.form, index, checksum), self.place + self.form.span(index).start
        writer = self._writers[index] = self._spool.writer()
        async for piece in pieces:
            self._require_latest(index, writer)
            start, values = reader.feed(piece)
            writer.write(position + start, values)
        self._require_latest(index, writer)
        reader.finish()
        self.stored[index] = writer.finish(), checksum

    def _require_latest(self, index: int, writer: _Writer) -> None:
        """A stalled attempt that wakes up must not write over a retry, or over another site's upload."""
        if self._abandoned:
            raise Refusal(Fault.NO_SUCH_TASK, "the round went on without this upload")
        if self._writers[index] is not writer:
            raise Refusal(Fault.STALLED, "a later attempt at this segment has taken its place")

    def discard(self) -> None:
        if not self._abandoned:
            self._abandoned = True
            self._spool.release(self.place)

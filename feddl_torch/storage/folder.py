"""The one writer of a run folder."""

import os
import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from feddl_torch.errors import StorageError
from feddl_torch.history import RoundRecord
from feddl_torch.privacy.ledger import Charges
from feddl_torch.storage.checkpoint import pack
from feddl_torch.storage.files import AppendedFile, explained, locked, replace_file
from feddl_torch.storage.identity import Identity
from feddl_torch.storage.records import history_line, ledger_line, strict_json
from feddl_torch.storage.saved import CHECKPOINT, FORMAT, HISTORY, LEDGER, RUN, SavedRun, read_files, run_id

# A notebook cell that is run again makes a new session while the old one still lives.
_holders: weakref.WeakValueDictionary[Path, RunFolder] = weakref.WeakValueDictionary()


class RunFolder:
    """Holds the folder's lock until `release`, and takes it again to write. It writes only where it wrote last."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        self.begun = False
        self._take_lock()
        self._left_as, self._entry = self._stamp(), b""

    def _stamp(self) -> object:
        stats = ((self.path / name).stat() for name in (LEDGER, CHECKPOINT) if (self.path / name).exists())
        return [(stat.st_ino, stat.st_size, stat.st_mtime_ns) for stat in stats]

    def _take_lock(self) -> None:
        if other := _holders.get(self.path):
            other.release()
        self._lock = locked(self.path, "stop it, or name another run_dir")
        _holders[self.path] = self

    @contextmanager
    def _writing(self) -> Iterator[None]:
        if not self._lock.is_locked:
            self._take_lock()
        # The lock alone is not enough, as its file can be deleted.
        if self._left_as != self._stamp():
            self.release()
            raise StorageError(f"another session has written to {self.path}; make a new Session to resume from there")
        try:
            yield
        finally:
            self._left_as = self._stamp()

    def release(self) -> None:
        self._lock.release()

    def read(self) -> dict[str, bytes]:
        return read_files(self.path)

    def create(self, identity: Identity, nonce: str, seed: int | None, start: str, key_check: str | None) -> None:
        self._id = self._check = run_id(nonce, identity)
        run = {"format": FORMAT, "nonce": nonce, "id": self._id, "seed": seed, "start": start, **identity._asdict()}
        run |= {"key_check": key_check} if key_check else {}
        with self._writing():
            # The ledger comes first, so that a run without one has always lost it.
            replace_file(self.path / LEDGER, b"")
            replace_file(self.path / HISTORY, b"")
            replace_file(self.path / RUN, strict_json(run, indent=1))
        self._ledger, self._history = (AppendedFile(self.path / name, 0) for name in (LEDGER, HISTORY))
        self._records, self.begun = 0, True

    def reopen(self, saved: SavedRun) -> None:
        self._id, self._check = saved.id, saved.ledger.check
        self._ledger = AppendedFile(self.path / LEDGER, saved.ledger.intact - len(saved.mended))
        if saved.mended:
            with self._writing():
                self._ledger.append(saved.mended)
        self.rewrite_history(saved.history)
        self.begun = True

    def rewrite_history(self, history: Sequence[RoundRecord]) -> None:
        content, file = b"".join(map(history_line, history)), self.path / HISTORY
        with self._writing():
            if not (file.exists() and file.read_bytes() == content):
                replace_file(file, content)
        self._history, self._records = AppendedFile(file, len(content)), len(history)

    def charge(self, charges: Charges, salt: str | None = None) -> None:
        line, check = ledger_line(charges, self._check, salt)
        with self._writing():
            self._ledger.append(line)
        self._entry, self._check = line, check

    def commit(self, state: Mapping[str, Any], record: RoundRecord) -> None:
        """The checkpoint also has the round's lines of the ledger and the history, which can tear."""
        lines = {"entry": self._entry.decode(), "record": history_line(record).decode()}
        with self._writing():
            replace_file(self.path / CHECKPOINT, pack({**state, "id": self._id, **lines}))
            # Or the two files' times would give the round's duration, which hints at a secret cohort's size.
            with explained(self.path / LEDGER):
                os.utime(self.path / LEDGER)

    def publish(self, history: Sequence[RoundRecord]) -> None:
        with self._writing():
            self._history.append(b"".join(map(history_line, history[self._records :])))
        self._records = len(history)

"""Writes that survive a crash, and the lock of a folder's one writer."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from filelock import FileLock, Timeout

from feddl_torch.errors import StorageError


@contextmanager
def explained(path: Path) -> Iterator[None]:
    try:
        yield
    except StorageError:
        raise
    except OSError as error:
        raise StorageError(f"{path} cannot be used: {error.strerror or error}") from error


def opener(mode: int) -> Callable[[str, int], int]:
    """For `open`, so that a new file has these permissions from its first moment."""
    return lambda name, flags: os.open(name, flags, mode)


def replace_file(path: Path, content: bytes, mode: int = 0o666) -> None:
    """Afterwards, and after any crash, the file is wholly old or wholly new."""
    partial = path.with_name(f"{path.name}.partial")
    with explained(path):
        try:
            with open(partial, "wb", opener=opener(mode)) as file:
                file.write(content)
                file.flush()
                os.fsync(file.fileno())
            partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)
        sync_folder(path.parent)


def sync_folder(path: Path) -> None:
    if os.name == "posix":
        folder = os.open(path, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def locked(folder: Path, remedy: str) -> FileLock:
    """Make the folder if it is missing, and keep other processes out until the lock is released."""
    with explained(folder):
        folder.mkdir(parents=True, exist_ok=True)
        lock = FileLock(folder / "lock", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except Timeout:
            raise StorageError(f"another process is using {folder}; {remedy}") from None
    return lock


class AppendedFile:
    """A file whose first `intact` bytes never change. What a failed write left after them gives way to the next."""

    def __init__(self, path: Path, intact: int) -> None:
        self._path, self._intact = path, intact

    def append(self, content: bytes) -> None:
        with explained(self._path), self._path.open("r+b") as file:
            file.seek(self._intact)
            file.write(content)
            file.truncate()
            os.fsync(file.fileno())
        self._intact += len(content)

"""The key of a run's correlated noise. Whoever has it and the run folder can remove the noise, so it lies elsewhere."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

from feddl_torch import checks
from feddl_torch.errors import SettingError, StorageError
from feddl_torch.keystream import Keystream, derive_key
from feddl_torch.storage.files import explained, opener, sync_folder


def key_path(noise_key: str | os.PathLike[str] | None, run_dir: str | os.PathLike[str]) -> Path:
    if noise_key is None:
        raise SettingError("correlated noise resumes only with its key; give noise_key=, a file outside run_dir")
    path = checks.path("noise_key", noise_key).resolve()
    if path.is_relative_to(checks.path("run_dir", run_dir).resolve()):
        raise SettingError("noise_key must lie outside run_dir, or whoever has the folder could remove the noise")
    return path


def key_check(key: int, nonce: str) -> str:
    """Tells one key from another, and nothing about it. It would also show a keystream that had changed."""
    return Keystream(derive_key(key, "check", nonce)).words(1).tobytes().hex()


def key_for_new_run(path: Path) -> int:
    """The key in the file, which is first made if there is none. Runs may share one."""
    with explained(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError), open(path, "x", opener=opener(0o600)) as file:
            file.write(f"{secrets.token_hex(32)}\n")
            file.flush()
            os.fsync(file.fileno())
        sync_folder(path.parent)
    if (key := _read(path)) is None:
        raise StorageError(f"{path} does not hold a key of 64 hexadecimal digits; name a new file as noise_key")
    return key


def key_of_saved_run(path: Path, nonce: str, check: str | None) -> int:
    key = _read(path) if path.exists() else None
    if key is None or key_check(key, nonce) != check:
        raise StorageError(
            f"{path} does not hold this run's noise key, and with other noise the run would lose its guarantee. "
            "Nothing was charged; restore the key, or export the model as it is"
        )
    return key


def _read(path: Path) -> int | None:
    with explained(path), path.open("rb") as file:
        text = file.read(100).strip()
    return int(text, 16) if re.fullmatch(rb"[0-9a-fA-F]{64}", text) else None

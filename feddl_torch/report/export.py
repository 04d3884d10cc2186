"""A trained model and its guarantee, in forms that need nothing of this package."""

import json
import math
import os
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path

import safetensors.torch
from torch import Tensor

from feddl_torch.errors import SettingError
from feddl_torch.session import Session
from feddl_torch.storage.files import explained, replace_file
from feddl_torch.storage.records import strict_json
from feddl_torch.storage.saved import read_run
from feddl_torch.weights import plain_name

TEXT_FILE = "privacy.txt"
"""The report in words, which `save_results` adds."""


def export(session: Session, folder: str | os.PathLike[str]) -> list[Path]:
    """Write the model's `state_dict` as `model.safetensors` and the report as `privacy.json`, and return the files.

    Under `average_decay` that model is the average.
    Privacy was spent on a model that is already there, so it is replaced only in the session's own `run_dir`.
    Under `torchrun` only rank 0 writes.
    """
    if not session.leads:
        return []
    path, report = Path(folder).expanduser(), session.privacy_report()
    state = {plain_name(name): value for name, value in session.averaged_model.state_dict().items()}
    if others := [name for name, value in state.items() if not isinstance(value, Tensor) or value.is_sparse]:
        raise SettingError(
            f"{others[0]} is not a dense tensor, which safetensors needs; save the model with torch.save"
        )
    # Copies, as safetensors refuses tied tensors.
    content = safetensors.torch.save({name: value.cpu().contiguous().clone() for name, value in state.items()})

    def replaceable(old: Path) -> bool:
        return _keeps(session, path) or (old.read_bytes() == content and report.epsilon >= _exported_epsilon(path))

    model = model_file(path, replaceable)
    # The report goes first, so that a crash never leaves a model beside a smaller epsilon than its own.
    replace_file(path / "privacy.json", strict_json({**asdict(report), "text": str(report)}, indent=1))
    if (text := path / TEXT_FILE).exists():
        replace_file(text, f"{report}\n".encode())
    replace_file(model, content)
    return [model, path / "privacy.json"]


def model_file(folder: Path, replaceable: Callable[[Path], bool] = lambda old: False) -> Path:
    """Make the folder, and give the place for a model in it."""
    with explained(folder):
        if folder.is_file():
            raise SettingError(f"{folder} is a file; name a folder")
        folder.mkdir(parents=True, exist_ok=True)
        if (model := folder / "model.safetensors").exists() and not replaceable(model):
            raise SettingError(f"{folder} already holds a model; name another folder, or remove {model.name} from it")
    return model


def _exported_epsilon(folder: Path) -> float:
    """Infinite if the folder's report cannot tell."""
    try:
        return float(json.loads((folder / "privacy.json").read_bytes())["epsilon"])
    except OSError, ValueError, LookupError, TypeError:
        return math.inf


def _keeps(session: Session, path: Path) -> bool:
    """Whether this is the session's run folder, and no other session has gone further in it."""
    return path.resolve() == session.run_dir and session.round > 0 and len(read_run(path).history) == session.round

"""Saving what a finished run has made."""

import os
import tempfile
import time
from pathlib import Path

from feddl_torch.errors import MissingExtraError, SettingError, warn
from feddl_torch.report.export import TEXT_FILE, export, model_file
from feddl_torch.report.plot import plot_history
from feddl_torch.session import Session
from feddl_torch.storage.files import replace_file


def results_folder(folder: str | os.PathLike[str] | None = None) -> Path:
    """Make a folder for `save_results`, by default a new one in `./runs`. Call it before training, to fail early.

    A folder that holds a model is refused: privacy was spent on that model, so it is not overwritten.
    """
    if folder is None:
        Path("runs").mkdir(exist_ok=True)
        return Path("runs", Path(tempfile.mkdtemp(prefix=time.strftime("%Y-%m-%d-%H%M-"), dir="runs")).name)
    return model_file(Path(folder).expanduser()).parent


def save_results(session: Session, folder: str | os.PathLike[str], *, metric: str = "accuracy") -> list[Path]:
    """`export` the model, add the privacy report as text and a plot of `metric`, and return the files.

    Under `torchrun` only rank 0 writes.
    """
    if not session.leads:
        return []
    exported = export(session, folder)
    report, plot = (exported[0].with_name(name) for name in (TEXT_FILE, "history.png"))
    replace_file(report, f"{session.privacy_report()}\n".encode())
    try:
        plot_history(session.history, plot, metric=metric)
    except (MissingExtraError, SettingError) as error:
        warn(f"No plot was saved: {error}")
        return [*exported, report]
    return [*exported, report, plot]

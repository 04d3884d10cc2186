"""Pictures of runs."""

import math
import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import numpy as np

from feddl_torch import checks
from feddl_torch.errors import SettingError, needing
from feddl_torch.history import RoundRecord
from feddl_torch.storage.files import explained

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

Curve = Mapping[int, float]
"""Values by round."""


def report_extra(package: str) -> AbstractContextManager[None]:
    return needing(f"plots and reports need {package}, which the extra `report` installs: pip install {package}")


def drawable(value: float) -> bool:
    """False for NaN and infinity, and for sizes at which the arithmetic of an axis overflows."""
    return abs(value) < 1e100


def round_panels(count: int, size: tuple[float, float]) -> tuple[Figure, list[Axes]]:
    """Panels above one another, which share an axis of rounds."""
    with report_extra("matplotlib"):
        from matplotlib.figure import Figure
        from matplotlib.ticker import MaxNLocator
    figure = Figure(figsize=size, layout="constrained")
    panels = list(figure.subplots(count, sharex=True, squeeze=False)[:, 0])
    for panel in panels:
        panel.grid(alpha=0.3)
    panels[-1].set_xlabel("round")
    panels[-1].xaxis.set_major_locator(MaxNLocator("auto", steps=[1, 2, 5, 10], integer=True, min_n_ticks=1))
    return figure, panels


def draw(panel: Axes, curve: Curve, **style: Any) -> None:
    """A value that is not `drawable` leaves a gap."""
    shown = np.array([drawable(value) for value in curve.values()])
    padded = np.pad(shown, 1)
    # A point between two gaps has no line to show it.
    marked = shown if len(curve) <= 50 else shown & ~padded[:-2] & ~padded[2:]
    panel.plot(list(curve), np.where(shown, list(curve.values()), np.nan), marker=".", markevery=marked, **style)


def plot_history(history: Sequence[RoundRecord], path: str | os.PathLike[str], *, metric: str = "accuracy") -> None:
    """Save a metric by round, above epsilon by round if the run was private. The path's suffix sets the format."""
    if not (isinstance(history, Sequence) and all(isinstance(record, RoundRecord) for record in history)):
        raise SettingError(f"history must be a session's history, not {type(history).__name__}")
    file = checks.path("path", path)
    figures = {record.round: record.private_metrics | record.metrics for record in history}
    evaluated = {round: own[metric] for round, own in figures.items() if metric in own}
    if not evaluated:
        source = "privacy train_loss=PrivateMean(...)" if metric == "train_loss" else "Session test_data"
        others = ", ".join(sorted({name for own in figures.values() for name in own}))
        advice = "" if others and metric != "train_loss" else f"; give the {source}"
        raise SettingError(f"no round has the metric {metric!r}{advice}. The history's metrics: {others or 'none'}")
    curves = [(metric, evaluated)]
    if math.isfinite(history[-1].epsilon):
        curves.append(("epsilon", {record.round: record.epsilon for record in history}))
    figure, panels = round_panels(len(curves), (7, 1 + 2.4 * len(curves)))
    for panel, (name, curve) in zip(panels, curves, strict=True):
        draw(panel, curve)
        panel.set_ylabel(name, parse_math=False)
    with explained(file):
        try:
            figure.savefig(file, dpi=150)
        except ValueError as error:
            raise SettingError(f"{file} cannot be saved: {error}") from None

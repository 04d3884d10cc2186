"""The progress display. It shows only what a round's record holds: a clock would give away cohort sizes."""

import math
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from feddl_torch.history import RoundRecord
from feddl_torch.privacy.report import rounded_up


def _status(metrics: dict[str, float], epsilon: float) -> str:
    figures = [f"{name} {value:.4g}" for name, value in metrics.items()]
    return "  ".join([*figures, f"epsilon {rounded_up(epsilon)}"] if math.isfinite(epsilon) else figures)


@contextmanager
def showing_progress(
    wanted: bool | None, summary: str, done: int, rounds: int
) -> Iterator[Callable[[RoundRecord], None]]:
    """Yields the function that shows a record: on a bar where one can be drawn, or else as lines."""
    console = Console(stderr=True, markup=False, highlight=False, emoji=False)
    interactive = console.is_terminal or console.is_jupyter
    if not (interactive if wanted is None else wanted):
        yield lambda record: None
        return
    console.print(summary, soft_wrap=True)
    columns = (
        TextColumn("round"),
        MofNCompleteColumn(),
        BarColumn(20),
        TextColumn("{task.description}", markup=False),
    )
    latest: dict[str, float] = {}

    def show(record: RoundRecord) -> None:
        latest.update(record.metrics)
        latest.update({name: value for name, value in record.private_metrics.items() if name != "clipped_share"})
        status = _status(latest, record.epsilon)
        if interactive:
            bar.update(task, completed=record.round, description=status)
        elif record.metrics or record.round % math.ceil(rounds / 20) == 0:
            console.print(f"round {record.round}/{rounds}  {status}", soft_wrap=True)

    with Progress(*columns, console=console, disable=not interactive, redirect_stdout=sys.stdout.isatty()) as bar:
        task = bar.add_task("", total=rounds, completed=done)
        yield show

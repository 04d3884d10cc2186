"""What a round notes about raw updates. No epsilon covers it."""

from collections.abc import Sequence

import torch
from torch import Tensor

from feddl_torch.team import Team

_DIAGNOSTICS = ("train_loss", "update_norm", "gradient_norm", "clipped_share")


class Tally:
    """The number of updates that were left out and, if diagnostics are on, the means of some figures.

    Attributes:
        losses: Where a plan sets it, each client's training loss waits here; under DP-SGD, each example's.
    """

    def __init__(self, device: torch.device, *, diagnostics: bool = False) -> None:
        self.diagnostics = diagnostics
        self.left_out = 0
        self.losses: dict[int, list[float]] | None = None
        self._sums_and_counts = torch.zeros(len(_DIAGNOSTICS), 2, dtype=torch.float64, device=device)

    def add(self, name: str, values: Tensor) -> None:
        finite = values.isfinite()
        self._sums_and_counts[_DIAGNOSTICS.index(name)] += torch.stack(
            [values.double().where(finite, 0).sum(), finite.sum()]
        )

    @property
    def wants_losses(self) -> bool:
        return self.diagnostics or self.losses is not None

    def add_losses(self, clients: Sequence[int], losses: Tensor) -> None:
        """Take each client's mean loss over its steps."""
        if self.diagnostics:
            self.add("train_loss", losses)
        if self.losses is not None:
            for client, loss in zip(clients, losses.tolist(), strict=True):
                self.losses.setdefault(client, []).append(loss)

    def combine(self, team: Team) -> None:
        """Add every rank's tally into the leader's."""
        self.left_out = sum(count for (count,) in team.exchange([self.left_out]))
        if self.diagnostics:
            team.sum_to_leader(self._sums_and_counts)

    def means(self) -> dict[str, float]:
        rows = zip(_DIAGNOSTICS, self._sums_and_counts.tolist(), strict=True)
        return {name: total / count for name, (total, count) in rows if count}

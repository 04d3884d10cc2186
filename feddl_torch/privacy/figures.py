"""Figures that are released with the update, as further columns of each client's row and under the same noise.

A figure with share s of the budget is scaled to a norm of at most C sqrt(s / (1 - S)), where S is the sum of the
shares. A whole row then has a norm of at most C / sqrt(1 - S), and the round is one release at that sensitivity. With
multiplier z on the row, the figure has z / sqrt(s) and the update z / sqrt(1 - S), so z^-2 is the sum of their z_j^-2.
The columns of a blank client, and of one that drops out, are zero. Under DP-SGD, read example for client.
"""

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from feddl_torch.blocks import Block, Dense
from feddl_torch.privacy.clipping import HAIR_BELOW, Clip, ClippedSum
from feddl_torch.privacy.settings import AutoClip, PrivateMean
from feddl_torch.reducers import Reducer
from feddl_torch.tally import Tally
from feddl_torch.team import Team
from feddl_torch.weights import Layout


@dataclass(frozen=True)
class Figures:
    """The columns of a round whose updates are clipped to `clip_norm`: two for the loss, then one for the clip bit."""

    clip_norm: float
    loss: PrivateMean | None
    auto: AutoClip | None

    @property
    def loss_width(self) -> int:
        return 2 if self.loss else 0

    @property
    def width(self) -> int:
        return self.loss_width + bool(self.auto)

    @property
    def row_norm(self) -> float:
        """The bound on a clipped update together with its columns."""
        return self.clip_norm / math.sqrt(1 - sum(figure.share for figure in (self.loss, self.auto) if figure))

    def _norm_of(self, figure: PrivateMean | AutoClip) -> float:
        return self.row_norm * math.sqrt(figure.share) * HAIR_BELOW

    def _bit_scale(self, auto: AutoClip) -> float:
        return self._norm_of(auto) / max(auto.quantile, 1 - auto.quantile)

    def loss_columns(self, losses: Sequence[float]) -> Tensor:
        """A loss that lies a part p of the way up its range is (p, 1 - p), and NaN is (0, 0).

        The pair has a norm of at most 1, and its sum counts the clients that took part at no further cost.
        """
        assert self.loss is not None
        part = (torch.tensor(losses, dtype=torch.float64) - self.loss.low) / (self.loss.high - self.loss.low)
        return torch.stack([part, 1 - part], dim=1).clamp_(0, 1).nan_to_num_(0).mul_(self._norm_of(self.loss))

    def bounded_losses(self, columns: Tensor) -> Tensor:
        """Loss columns as a client sent them, held to the norm that it should have kept to."""
        assert self.loss is not None
        bound = self._norm_of(self.loss)
        columns = columns.double().nan_to_num(0).clamp(0, bound)
        held: Tensor = columns * (bound / columns.norm(dim=1, keepdim=True)).clamp(max=1)
        return held

    def bit_column(self, squares: Tensor) -> Tensor:
        """Whether each update is within the norm, less the quantile. So an absent client moves the norm neither way."""
        assert self.auto is not None
        within = squares.sum(1, keepdim=True) <= self.clip_norm**2
        return (within.double() - self.auto.quantile) * self._bit_scale(self.auto)

    def columns(self, losses: Sequence[float], squares: Tensor) -> Tensor:
        loss = [self.loss_columns(losses).to(squares.device)] if self.loss else []
        return torch.cat([*loss, self.bit_column(squares)] if self.auto else loss, dim=1)

    def mean_loss(self, released: Sequence[float]) -> float | None:
        """From the noised mean of the columns. `None` where the noise has left no sign of any client."""
        assert self.loss is not None
        part, rest = (max(value, 0.0) for value in released[:2])
        return self.loss.low + (self.loss.high - self.loss.low) * part / (part + rest) if part + rest else None

    def excess(self, released: Sequence[float]) -> float:
        """The share of updates within the norm less the quantile, from the noised mean of the columns."""
        assert self.auto is not None
        return min(max(released[-1] / self._bit_scale(self.auto), -self.auto.quantile), 1 - self.auto.quantile)


def with_columns(block: Block, columns: Tensor) -> Block:
    return replace(block, parts=[*block.parts, Dense(columns)])


def taken_losses(tally: Tally, clients: Iterable[int]) -> list[float]:
    """NaN for a client whose training gave none."""
    return [(tally.losses or {}).pop(client, [math.nan])[-1] for client in clients]


class ClippedRows(ClippedSum):
    """The sum of clipped updates and their columns. The server finds the bits itself, and bounds the losses."""

    def __init__(
        self, layout: Layout, tally: Tally, clip: Clip, figures: Figures, *, norm_name: str = "update_norm"
    ) -> None:
        super().__init__(layout, tally, clip, norm_name=norm_name)
        self._figures = figures
        self._columns = torch.zeros(figures.width, dtype=torch.float64, device=layout.device)

    def add(self, block: Block) -> None:
        tensors = len(self._layout.sizes)
        for losses in block.parts[tensors:]:
            self._add_loss_columns(losses.rows())
        super().add(replace(block, parts=block.parts[:tensors]))

    def add_losses(self, losses: Sequence[float]) -> None:
        """For clients whose rows have no columns."""
        self._add_loss_columns(self._figures.loss_columns(losses).to(self._layout.device))

    def _add_loss_columns(self, columns: Tensor) -> None:
        self._columns[:2] += self._figures.bounded_losses(columns).sum(0)

    def _note(self, squares: Tensor) -> None:
        if self._figures.auto:
            self._columns[-1:] += self._figures.bit_column(squares).sum(0)

    def combine(self, team: Team) -> None:
        super().combine(team)
        team.sum_to_leader(self._columns)

    def result(self) -> Tensor:
        return torch.cat([super().result().double(), self._columns])


class ColumnMean(Reducer):
    """Gives the updates to another reducer, and appends the mean of the columns that clients have noised."""

    def __init__(
        self, updates: Reducer, layout: Layout, width: int, *, uniform: bool, divisor: int | None = None
    ) -> None:
        self._updates, self._uniform, self._divisor = updates, uniform, divisor
        self._sums_and_weight = torch.zeros(width + 1, dtype=torch.float64, device=layout.device)

    def add(self, block: Block) -> None:
        *parts, columns = block.parts
        weights = self._sums_and_weight.new_tensor([1.0] * len(block) if self._uniform else block.weights)
        self._sums_and_weight[:-1] += weights @ columns.rows().double().nan_to_num(0, 0, 0)
        self._sums_and_weight[-1] += weights.sum()
        self._updates.add(replace(block, parts=parts))

    def combine(self, team: Team) -> None:
        self._updates.combine(team)
        team.sum_to_leader(self._sums_and_weight)

    def result(self) -> Tensor:
        update, divisor = self._updates.result(), self._divisor or float(self._sums_and_weight[-1]) or 1.0
        return torch.cat([update, (self._sums_and_weight[:-1] / divisor).to(update.dtype)])

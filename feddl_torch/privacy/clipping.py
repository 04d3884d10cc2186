"""The clipping rule, which bounds what one client can do to a sum."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from feddl_torch.blocks import MOST_ROWS, Block, dense_block
from feddl_torch.precision import full_precision
from feddl_torch.reducers import Reducer, Screen
from feddl_torch.tally import Tally
from feddl_torch.team import Team
from feddl_torch.weights import Layout

# Leaves room for the rounding of each scaled value.
HAIR_BELOW = 1 - 2.0**-22


class Clip(NamedTuple):
    """An L2 bound on a whole row. With `per_tensor`, each of its L tensors is held to `norm / sqrt(L)`."""

    norm: float
    per_tensor: bool = False

    def scales(self, squares: Tensor, dtype: torch.dtype, tally: Tally) -> Tensor:
        """Factors that bring rows within the bound, from their `[clients, tensors]` squared norms."""
        squares = squares if self.per_tensor else squares.sum(1, keepdim=True)
        limit = self.norm / math.sqrt(squares.shape[1]) * HAIR_BELOW
        exact = squares.sqrt().reciprocal_().mul_(limit).clamp_(max=1)
        if tally.diagnostics:
            tally.add("clipped_share", (exact < 1).any(1))
        # Round down: the scale of a huge row can be so small that the nearest float32 is far above it.
        scales = exact.to(dtype)
        return scales.nextafter(scales * (scales <= exact))


class ClippedSum(Reducer):
    """The sum of the clipped rows. Adding a row moves it by at most the clip norm, whatever weight it claims."""

    def __init__(self, layout: Layout, tally: Tally, clip: Clip, *, norm_name: str = "update_norm") -> None:
        self._layout, self._tally, self._clip = layout, tally, clip
        self._screen = Screen(layout, tally, norm_name=norm_name)
        self._total = layout.scratch("clipped sum").zero_()
        self._totals = self._total.split_with_sizes(layout.sizes)
        self._rows_in_total = 0
        self._earlier: Tensor | None = None

    def add_vector(self, flat: Tensor) -> None:
        self.add(dense_block(self._layout, flat.split(self._layout.sizes), [1.0]))

    def add(self, block: Block) -> None:
        with full_precision(self._layout.device):
            for rows, squares in self._screen.passed(block):
                if self._rows_in_total + len(rows) > MOST_ROWS:
                    self._spill()
                rows.add_to(self._totals, self._clip.scales(squares, self._layout.dtype, self._tally))
                self._rows_in_total += len(rows)
                self._note(squares)

    def _note(self, squares: Tensor) -> None:
        """Is given the squared norms, before clipping, of the rows that are added."""

    def _spill(self) -> Tensor:
        self._earlier = self._sum().to(torch.float64, copy=self._earlier is None)
        self._total.zero_()
        self._rows_in_total = 0
        return self._earlier

    def combine(self, team: Team) -> None:
        rows, spilled = map(sum, zip(*team.exchange([self._rows_in_total, self._earlier is not None]), strict=True))
        team.sum_to_leader(self._spill() if spilled or rows > MOST_ROWS else self._total)

    def result(self) -> Tensor:
        return self._sum()

    def _sum(self) -> Tensor:
        return self._total if self._earlier is None else self._earlier.add_(self._total)

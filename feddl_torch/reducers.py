"""Reducers fold a round's blocks into one flat vector."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator

import torch
from torch import Tensor

from feddl_torch.blocks import Block, norm_margins
from feddl_torch.errors import SettingError
from feddl_torch.precision import full_precision
from feddl_torch.tally import Tally
from feddl_torch.team import Team
from feddl_torch.weights import Layout

AggregationRule = Callable[[Tensor, Tensor], Tensor]

# Past this a square overflows float32, and an unclipped update would erase all the others.
_DIVERGED_NORM = 1e19


class Screen:
    """Leaves out the rows that are not finite or whose norm reaches `limit`, and tallies the others' norms."""

    def __init__(
        self, layout: Layout, tally: Tally, *, limit: float | None = None, norm_name: str = "update_norm"
    ) -> None:
        self._tally, self._limit, self._norm_name = tally, limit, norm_name
        self._margins = norm_margins(layout)
        self._parameters = len(layout.parameter_names)

    def passed(self, block: Block) -> Iterator[tuple[Block, Tensor]]:
        """Blocks of the rows that pass, with their `[clients, tensors]` squared norms."""
        self._tally.left_out += len(block)
        for rows, squares in block.finite_rows(self._margins):
            if self._limit is not None and not (usable := squares.sum(1) < self._limit**2).all():
                rows, squares = rows.select(usable.nonzero()[:, 0]), squares[usable]
            self._tally.left_out -= len(rows)
            if self._tally.diagnostics:
                self._tally.add(self._norm_name, squares[:, : self._parameters].sum(1).sqrt())
            if len(rows):
                yield rows, squares


class Reducer(ABC):
    """Takes a round's blocks."""

    @property
    def aborted(self) -> bool:
        """Whether the round must end without a result."""
        return False

    @abstractmethod
    def add(self, block: Block) -> None: ...

    @abstractmethod
    def combine(self, team: Team) -> None:
        """Add every rank's reducer into the leader's."""

    @abstractmethod
    def result(self) -> Tensor:
        """The flat vector, zero if nothing came. Call it once."""


class WeightedMean(Reducer):
    """FedAvg, as a running sum. A `divisor` takes the place of the sum of the weights."""

    def __init__(self, layout: Layout, tally: Tally, *, uniform: bool, divisor: int | None = None) -> None:
        self._layout, self._uniform, self._divisor = layout, uniform, divisor
        self._screen = Screen(layout, tally, limit=_DIVERGED_NORM)
        self._total = layout.scratch("mean").zero_()
        self._totals = self._total.split(layout.sizes)
        # Weights count in units of a power of two near the largest, so that none overflows float32.
        self._unit = 0.0
        self._weight = 0.0

    def add(self, block: Block) -> None:
        with full_precision(self._layout.device):
            for rows, _ in self._screen.passed(block):
                self._accumulate(rows, [1.0] * len(rows) if self._uniform else list(rows.weights))

    def _accumulate(self, block: Block, weights: list[float]) -> None:
        self._raise_unit(math.ldexp(0.5, math.frexp(max(weights))[1]))
        scales = [weight / self._unit for weight in weights]
        self._weight += sum(scales)
        block.add_to(self._totals, self._total.new_tensor(scales)[:, None])

    def _raise_unit(self, unit: float) -> None:
        if unit > self._unit:
            if self._weight:
                self._total *= self._unit / unit
                self._weight *= self._unit / unit
            self._unit = unit

    def combine(self, team: Team) -> None:
        units_and_weights = team.exchange([self._unit, self._weight], torch.float64)
        self._raise_unit(max(unit for unit, _ in units_and_weights))
        self._weight = sum(weight * (unit / self._unit) for unit, weight in units_and_weights if weight)
        team.sum_to_leader(self._total)

    def result(self) -> Tensor:
        if self._divisor and self._weight:
            return self._total.div_(self._divisor / self._unit)
        return self._total.div_(self._weight or 1.0)


class CustomRule(WeightedMean):
    """Keeps every row for the user's rule. Buffers are still averaged."""

    def __init__(self, layout: Layout, tally: Tally, rule: AggregationRule, *, uniform: bool) -> None:
        super().__init__(layout, tally, uniform=uniform)
        self._rule = rule
        self._rows: list[Tensor] = []
        self._clients_and_weights: list[Tensor] = []

    def _accumulate(self, block: Block, weights: list[float]) -> None:
        super()._accumulate(block, weights)
        self._rows.append(block.rows()[:, : self._layout.parameter_count])
        self._clients_and_weights.append(torch.tensor([block.clients, weights], dtype=torch.float64).T)

    def combine(self, team: Team) -> None:
        super().combine(team)
        self._rows = team.rows_to_leader(
            torch.cat([self._total.new_empty(0, self._layout.parameter_count), *self._rows])
        )
        self._clients_and_weights = team.rows_to_leader(
            torch.cat([torch.empty(0, 2, dtype=torch.float64), *self._clients_and_weights]).to(team.device)
        )

    def result(self) -> Tensor:
        total, size = super().result(), self._layout.parameter_count
        if rows := [row for rows in self._rows for row in rows]:
            # In the order of the roster: the order of arrival depends on clients' data.
            clients, weights = torch.cat(self._clients_and_weights).T
            order = clients.argsort()
            updates = torch.stack([rows[position] for position in order.tolist()])
            del rows, self._rows[:]
            combined = self._rule(updates, weights[order].to(total))
            if not isinstance(combined, Tensor) or combined.shape != (size,):
                found = tuple(combined.shape) if isinstance(combined, Tensor) else type(combined).__name__
                raise SettingError(f"aggregation must return a tensor of shape ({size},), not {found}")
            total[:size] = combined.detach()
        return total

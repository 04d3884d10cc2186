"""`DistributedDP`: each client adds a share of Skellam noise to its rounded update, under a secure sum."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property

import numpy as np
from torch import nn

from feddl_torch.errors import SettingError
from feddl_torch.keystream import Keystream
from feddl_torch.privacy.clipping import Clip
from feddl_torch.privacy.integers import Codec, Reals, narrowest_type
from feddl_torch.privacy.modes.client_level import ClientLevelPlan
from feddl_torch.privacy.plan import Collection, Roster, RunShape
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.settings import DistributedDP
from feddl_torch.privacy.skellam import LARGEST_DEVIATION, Skellam, SkellamEvent
from feddl_torch.secagg.masks import Integers
from feddl_torch.tally import Tally

# Pieces of this many values stay in the cache.
_PIECE = 2**15


class Grid:
    """The integers that a clipped update is rounded to.

    Attributes:
        radius: The grid's steps in the clip norm.
        scale: The grid's steps in one unit of the update.
        l2_squared: No rounded update has a larger squared norm.
    """

    def __init__(self, size: int, clip_norm: float) -> None:
        # So fine that rounding lengthens an update by less than 0.1%.
        self.radius = radius = max(32 * math.sqrt(size), 1024)
        self.size, self.scale = size, radius / clip_norm
        self.l2_squared = math.floor(radius**2 + size / 4 + radius + math.sqrt(size) / 2)
        self.l2 = math.sqrt(self.l2_squared)

    def event(self, multiplier: float) -> SkellamEvent:
        l1 = min(math.sqrt(self.size) * self.l2, self.l2_squared)
        return SkellamEvent(self.l2_squared, l1, multiplier**2 * self.l2_squared)

    def rounded(self, row: Reals, stream: Keystream) -> Integers:
        """Stochastic rounding, drawn again until it is short enough. A draw passes at least 39 times in 100."""
        integers = np.empty(self.size, np.int64)
        while True:
            for start in range(0, self.size, _PIECE):
                piece = row[start : start + _PIECE]
                integers[start : start + _PIECE] = np.floor(piece * self.scale + stream.uniforms(len(piece)))
            if integers @ integers <= self.l2_squared:
                return integers


class SkellamCodec(Codec):
    """Rounding and one client's share of the noise."""

    def __init__(self, grid: Grid, variance: float, cohort: int, stream: Callable[[str, int], Keystream]) -> None:
        self._grid, self._noise, self._cohort, self._stream = grid, Skellam(variance), cohort, stream
        self.length, self.dtype = grid.size, narrowest_type(cohort * (grid.l2 + self._noise.largest))

    def encode(self, client: int, row: Reals, *, blank: bool) -> Integers:
        integers: Integers = self._grid.rounded(row, self._stream("rounding", client)).astype(self.dtype, copy=False)
        stream = self._stream("noise", client)
        for start in range(0, self.length, _PIECE):
            piece = integers[start : start + _PIECE]
            piece += self._noise.draw(stream, len(piece))
        return integers

    def decode(self, total: Integers) -> Reals:
        return total / (self._grid.scale * self._cohort)


class DistributedPlan(ClientLevelPlan):
    name = "Distributed DP"

    def __init__(self, model: nn.Module, shape: RunShape, settings: DistributedDP) -> None:
        super().__init__(model, shape, settings)
        assert self.sum_terms is not None
        self._cohort = cohort = self._uniform_cohort("DistributedDP")
        self._grid = grid = Grid(self.upload_width, self.figures.row_norm)
        self._calibrate(grid.event)
        assert shape.secure is not None
        # The fewest clients whose noise is in a released sum and is not known to the server. A cohort of two has no
        # room for a colluder, yet each of them knows its own share.
        known = max(self.sum_terms.colluders, shape.secure.max_colluding > 0)
        self._honest = self.sum_terms.min_survivors - known
        self._variance_share = grid.event(self.multiplier).variance / self._honest
        if self._variance_share > LARGEST_DEVIATION**2:
            raise SettingError(
                f"a noise multiplier of {self.multiplier:.4g} is too much for {cohort} clients to share on a model "
                f"of this size; {self.remedy}"
            )

    @cached_property
    def _codec(self) -> SkellamCodec:
        """Its table of noise is made only for a plan that trains."""
        return SkellamCodec(self._grid, self._variance_share, self._cohort, self._stream)

    @property
    def _sensitivity(self) -> float:
        return self._grid.l2 / (self._grid.radius / self.figures.row_norm)

    @property
    def mean_noise_std(self) -> float:
        return self.noise_std / math.sqrt(self._honest * self._cohort)

    def collection(self, tally: Tally, cohort: Sequence[int], roster: Roster | None) -> Collection:
        # The integers and their noise are the same at any clip norm. Only what one of them stands for changes.
        self._grid.scale = self._grid.radius / self.figures.row_norm
        return Collection(self._secure_sum(self._codec), self._encoder(tally, Clip(self.clip_norm)))

    def report(self) -> PrivacyReport:
        report = super().report()
        return replace(
            report,
            covers=f"every sum that the server saw and {report.covers}",
            trusted="the server to follow the protocol, and the clients that do not collude to add their noise",
            mechanism=f"each client clips its update to norm {self.clip_norm:g}, rounds it and adds Skellam "
            f"noise; that of any {self._honest} clients has standard deviation {self.noise_std:.4g} on the sum "
            f"(noise multiplier {self.multiplier:.4g})",
            accountant="Rényi DP, with the Skellam bound of Agarwal, Kairouz and Liu",
        )

"""`LocalDP`: each client clips its update and adds Gaussian noise before it sends."""

import math
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor, nn

from feddl_torch.keystream import LARGEST_NORMAL
from feddl_torch.privacy.accounting import GaussianEvent
from feddl_torch.privacy.clipping import Clip
from feddl_torch.privacy.figures import ColumnMean
from feddl_torch.privacy.integers import SumCodec
from feddl_torch.privacy.modes.client_level import ClientLevelPlan
from feddl_torch.privacy.noise import add_gaussian_noise
from feddl_torch.privacy.plan import Collection, Roster, RunShape
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.settings import LocalDP
from feddl_torch.reducers import CustomRule, WeightedMean
from feddl_torch.tally import Tally


class LocalPlan(ClientLevelPlan):
    name = "Local DP"
    remedy = "give more clients fewer turns each, raise epsilon, train fewer parameters, or use DistributedDP"
    settings: LocalDP

    def __init__(self, model: nn.Module, shape: RunShape, settings: LocalDP) -> None:
        super().__init__(model, shape, settings)
        self._cohort = self._uniform_cohort("LocalDP")
        self._calibrate(partial(GaussianEvent, sample_rate=1.0))

    @property
    def _sensitivity(self) -> float:
        # Other data can move an update from one side of the ball to the other.
        return self.figures.row_norm * (2 if self.settings.adjacency == "replace" else 1)

    @property
    def mean_noise_std(self) -> float:
        return self.noise_std / math.sqrt(self._cohort)

    def collection(self, tally: Tally, cohort: Sequence[int], roster: Roster | None) -> Collection:
        layout, figures = self.layout, self.figures
        encoder, unused = self._encoder(tally, Clip(self.clip_norm), self._add_noise), Tally(layout.device)
        if self.sum_terms:
            bound = figures.row_norm + LARGEST_NORMAL * self.noise_std
            codec = SumCodec(self.upload_width, self._cohort, bound, divisor=self._cohort, noised=not self._noiseless)
            return Collection(self._secure_sum(codec), encoder)
        if self.shape.aggregation is None:
            reducer = WeightedMean(layout, unused, uniform=True, divisor=self._cohort)
        else:
            reducer = CustomRule(layout, unused, self.shape.aggregation, uniform=True)
        return Collection(
            ColumnMean(reducer, layout, figures.width, uniform=True, divisor=self._cohort)
            if figures.width
            else reducer,
            encoder,
        )

    def _add_noise(self, client: int, row: Tensor) -> None:
        add_gaussian_noise(row, self._stream("noise", client), std=self.noise_std)

    def report(self) -> PrivacyReport:
        report = super().report()
        replaced = "that client's data is replaced by any other data; the roster and clients' sizes are public"
        return replace(
            report,
            covers=f"all that it sent and {report.covers}",
            adjacency=replaced if self.settings.adjacency == "replace" else report.adjacency,
            trusted="nobody",
            mechanism=f"each client clips its update to norm {self.clip_norm:g} and adds Gaussian noise of "
            f"standard deviation {self.noise_std:.4g} (noise multiplier {self.multiplier:.4g})",
        )

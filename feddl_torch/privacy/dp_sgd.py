"""The private part of DP-SGD (Abadi et al. 2016): secret batches, and their clipped and noised gradients."""

from collections.abc import Iterable
from dataclasses import dataclass

from torch import Tensor

from feddl_torch.blocks import Block
from feddl_torch.keystream import Keystream
from feddl_torch.privacy.accounting import GaussianEvent
from feddl_torch.privacy.clipping import Clip, ClippedSum
from feddl_torch.privacy.noise import add_gaussian_noise
from feddl_torch.privacy.sampling import poisson_cohort
from feddl_torch.tally import Tally
from feddl_torch.weights import Layout


@dataclass(frozen=True, kw_only=True)
class NoisySteps:
    """The `count` steps that one client has been charged for. Each is one `event`."""

    event: GaussianEvent
    count: int
    size: int
    clip: Clip
    layout: Layout
    tally: Tally
    batches: Keystream
    noise: Keystream

    def batch(self) -> list[int]:
        """The positions of the next step's examples. There may be none."""
        return poisson_cohort(self.size, self.event.sample_rate, self.batches)

    def gradient(self, examples: Iterable[Block]) -> Tensor:
        """The step's flat gradient, from one row for each example. It lasts until the next step."""
        clipped = ClippedSum(self.layout, self.tally, self.clip, norm_name="gradient_norm")
        for block in examples:
            clipped.add(block)
        return self._noised_mean(clipped.result(), self.clip.norm).to(self.layout.dtype)

    def _noised_mean(self, total: Tensor, row_norm: float) -> Tensor:
        # The real size of the batch is secret, so the expected one divides.
        expected = self.size * self.event.sample_rate
        std = self.event.noise_multiplier * row_norm / expected
        add_gaussian_noise(total, self.noise, std=std, divisor=expected)
        return total

"""A clip norm that follows a quantile of the updates' norms (Andrew et al. 2021), under a ceiling on its noise.

Noise makes gradients larger, so a norm that only followed them could feed on its own noise. Everything here is
computed from released values and public settings.
"""

import math
from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from feddl_torch.privacy.settings import LARGEST_SCALE, SMALLEST_CLIP_NORM, AutoClip

# A norm that is far from the default quantile then rises by e^3.2 a round, or falls by e^0.8.
_FIRST_RATE = 4.0


class AdaptiveNorm(NamedTuple):
    """The rate starts high and halves whenever the norm turns round (Kesten 1958), so a bad start costs few rounds.

    Attributes:
        noise_ratio: The norm of the noise that a round leaves in the weights, over the clip norm. 0 while unknown.
        noise_so_far: The squared norm of the noise that all rounds have left there.
    """

    norm: float
    rate: float = _FIRST_RATE
    last_excess: float = 0.0
    noise_ratio: float = 0.0
    noise_so_far: float = 0.0

    def after(self, excess: float, settings: AutoClip) -> AdaptiveNorm:
        """`excess` is the share of updates within the norm, less the quantile."""
        rate = max(self.rate / 2 if excess * self.last_excess < 0 else self.rate, settings.rate)
        return self._replace(norm=_in_range(self.norm * math.exp(-rate * excess)), rate=rate, last_excess=excess)

    def knowing(self, bound: float) -> AdaptiveNorm:
        """Keep the least bound on the noise ratio. A round that nobody took part in gives 0, which says nothing."""
        return self._replace(noise_ratio=min(self.noise_ratio or bound, bound)) if 0 < bound < math.inf else self

    def capped(self, weights: Iterable[Tensor], rounds: int, max_noise: float) -> AdaptiveNorm:
        """Hold the norm to that at which `rounds` rounds leave noise of `max_noise` times the weights' size."""
        if not self.noise_ratio:
            return self
        ceiling = max_noise * _size(list(weights), self.noise_so_far) / (self.noise_ratio * math.sqrt(rounds))
        return self._replace(norm=_in_range(min(self.norm, ceiling)))

    def noised_at(self, norm: float) -> AdaptiveNorm:
        return self._replace(noise_so_far=self.noise_so_far + (self.noise_ratio * norm) ** 2)


def _in_range(norm: float) -> float:
    return min(max(norm, SMALLEST_CLIP_NORM), LARGEST_SCALE)


def _size(weights: list[Tensor], noise: float) -> float:
    """The weights' norm without their noise, or that of layers which keep their inputs' scale if that is more.

    Such a layer has rows of norm 1. So weights that start at zero have a size too.
    """
    rows = sum(len(weight) for weight in weights if weight.ndim > 1)
    return math.sqrt(max(float(torch.nn.utils.get_total_norm(weights)) ** 2 - noise, rows, 1))


def lasting_gain(optimizer: torch.optim.Optimizer | None) -> float:
    """How far an update moves the weights in the end, over its own length.

    Other optimisers than SGD mostly normalise their steps, so the clip norm does not set the noise in the weights.
    """
    if not isinstance(optimizer, torch.optim.SGD):
        return 1.0
    return max(
        float(group["lr"]) * ((1 - group["dampening"]) / (1 - group["momentum"]) if 0 < group["momentum"] < 1 else 1)
        for group in optimizer.param_groups
    )

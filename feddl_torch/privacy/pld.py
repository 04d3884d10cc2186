"""Accounting by privacy loss distributions, with Google's dp-accounting. This file chooses its grid and its limits.

The grid is the pessimistic one of Doroshenko et al. (2022), "Connect the Dots", so any spacing gives a true bound.
"""

import functools
import math
from typing import Any

import numpy as np

from feddl_torch.errors import needing

Releases = tuple[tuple[float, float, int], ...]
"""Each has a noise multiplier, a sample rate and a number of steps."""

_MOST_POINTS, _MOST_STEPS = 2**17, 10**7
_POINTS_IN_A_DEVIATION = 32
_FINEST_SPACING, _COARSEST_SPACING = 2.0**-24, 1.0
# What float64's rounding in the transforms may hide of delta, for each step.
_ROUNDING = 1e-15
_MULTIPLIERS = (0.1, 1e6)


@functools.cache
def library() -> Any:
    with needing("accountant='pld' needs dp-accounting, which the extra `pld` installs: pip install dp-accounting"):
        import dp_accounting
    return dp_accounting


@functools.lru_cache(maxsize=2**16)
def pld_epsilon(releases: Releases, delta: float) -> float:
    """An upper bound for Poisson-sampled Gaussian releases. It is infinite where no grid of bounded size serves."""
    if all(rate == 1 for _, rate, _ in releases):
        # Without sampling they compose to one Gaussian, whose epsilon is known exactly (Balle and Wang 2018).
        together = sum(steps / min(multiplier, _MULTIPLIERS[1]) ** 2 for multiplier, _, steps in releases) ** -0.5
        with np.errstate(all="ignore"):
            return float(library().get_epsilon_gaussian(together, delta)) * (1 + 1e-9) + 1e-11
    all_steps = sum(steps for *_, steps in releases)
    delta -= _ROUNDING * (10 + all_steps)
    if delta <= 0 or all_steps > _MOST_STEPS or not all(_MULTIPLIERS[0] <= z <= _MULTIPLIERS[1] for z, *_ in releases):
        return math.inf
    if (spacing := _spacing(releases)) > _COARSEST_SPACING:
        return math.inf

    def one_way(adjacency: str) -> float:
        parts = (_one_step(z, rate, adjacency, spacing).self_compose(steps) for z, rate, steps in releases)
        return float(functools.reduce(lambda a, b: a.compose(b), parts).get_epsilon_for_delta(delta))

    with np.errstate(all="ignore"):
        return max(one_way("REMOVE"), one_way("ADD"))


def _spacing(releases: Releases) -> float:
    """A power of two that does not fall as steps are added. So grids nest, and epsilon does not fall either."""
    width, finest = 0.0, math.inf
    for multiplier, rate, steps in releases:
        low, high = _loss(multiplier, rate, "REMOVE")[1:]
        reach = max(high - low, _FINEST_SPACING)
        deviation = min(rate * math.sqrt(math.expm1(multiplier**-2)), 1 / multiplier)
        # About the range of losses that the library keeps, by its Chernoff bounds.
        width += 4 * reach + 17 * deviation * math.sqrt(steps) + steps * deviation**2 / reach
        finest = min(finest, deviation / _POINTS_IN_A_DEVIATION)
    return 2.0 ** math.ceil(math.log2(max(finest, width / _MOST_POINTS, _FINEST_SPACING)))


@functools.lru_cache(maxsize=2**12)
def _loss(multiplier: float, rate: float, adjacency: str) -> tuple[Any, float, float]:
    """One step's privacy loss, and its range but for a mass of e^-50, which counts as an infinite loss."""
    mechanisms = library().pld.privacy_loss_mechanism
    loss = mechanisms.GaussianPrivacyLoss(
        multiplier, sampling_prob=rate, adjacency_type=mechanisms.AdjacencyType[adjacency]
    )
    bounds = loss.connect_dots_bounds()
    return loss, bounds.epsilon_lower, bounds.epsilon_upper


@functools.lru_cache(maxsize=256)
def _one_step(multiplier: float, rate: float, adjacency: str, spacing: float) -> Any:
    loss, low, high = _loss(multiplier, rate, adjacency)
    first, last = math.floor(low / spacing), math.ceil(high / spacing)
    deltas = loss.get_delta_for_epsilon(np.arange(first, last + 1) * spacing)
    connect = library().pld.pld_pmf.create_pmf_pessimistic_connect_dots_fixed_gap
    return connect(spacing, first, last, deltas).to_dense_pmf()

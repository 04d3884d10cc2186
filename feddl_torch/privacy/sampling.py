"""Who takes part in a round."""

import itertools
import math

import numpy as np

from feddl_torch.keystream import Keystream


def poisson_cohort(population: int, rate: float, stream: Keystream) -> list[int]:
    """Each client independently with probability `rate`. The cohort may be empty.

    The gaps between members are geometric, so the cost follows the cohort and not the population.
    """
    if rate == 1:
        return list(range(population))
    cohort: list[int] = []
    last = -1
    while last < population:
        uniforms = stream.uniforms(math.ceil(population * rate) + 16)
        gaps = np.floor(np.log(uniforms) / math.log1p(-rate)).astype(np.int64) + 1
        members = last + np.cumsum(gaps)
        cohort += members[members < population].tolist()
        last = int(members[-1])
    return cohort


def fixed_size_cohort(population: int, size: int, seed: int) -> list[int]:
    """Exactly `size` different clients, for runs whose privacy does not rely on sampling."""
    return sorted(np.random.default_rng(seed).choice(population, size, replace=False).tolist())


class Rotation:
    """Public cohorts of `size` that go round the population, so that no client has more turns than it must."""

    def __init__(self, population: int, size: int) -> None:
        self.population, self.size = population, size
        # A stride near the golden section spreads each cohort over the roster, which may be sorted.
        strides = itertools.count(round(0.618034 * population))
        self._stride = next(stride for stride in strides if math.gcd(stride, population) == 1)

    def cohort(self, entry: int) -> list[int]:
        """The clients of a ledger entry, counted from 1."""
        seats = range((entry - 1) * self.size, entry * self.size)
        return sorted(seat * self._stride % self.population for seat in seats)

    def turns(self, client: int, entries: int) -> int:
        """How many of the first cohorts hold this client. No client is in more of them than client 0."""
        first_seat = client * pow(self._stride, -1, self.population) % self.population
        return len(range(first_seat, entries * self.size, self.population))

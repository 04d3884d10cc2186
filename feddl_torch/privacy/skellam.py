"""The Skellam mechanism (Agarwal, Kairouz and Liu 2021): integer noise whose sums are again Skellam."""

import math
from itertools import accumulate
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from feddl_torch.keystream import Keystream

LARGEST_DEVIATION = 2**20


class SkellamEvent(NamedTuple):
    """One release of an integer vector with these sensitivities, under noise of this variance on each value."""

    l2_squared: int
    l1: float
    variance: float

    @property
    def needs_integer_orders(self) -> bool:
        return True

    def rdp(self, order: float) -> float:
        l2_squared, l1, variance = self
        if variance < 1e-100:
            return math.inf
        excess = min(((2 * order - 1) * l2_squared + 6 * l1) / (4 * variance**2), 3 * l1 / (2 * variance))
        return order * l2_squared / (2 * variance) + excess


class Skellam:
    """Draws the difference of two Poisson variables, by inverting its distribution on 63 bits and a sign.

    Poisson samplers lose accuracy at the rates in use, and have no bound that would rule out a wrapped sum.

    Attributes:
        largest: No draw is further from zero. The true distribution has less than 2^-63 beyond it.
    """

    def __init__(self, variance: float) -> None:
        tails = np.cumsum(_magnitudes(variance)[::-1])[:-1]
        # A draw's magnitude is the number of these thresholds that lie above its 63 bits.
        self._thresholds = (np.minimum(tails[tails >= 2.0**-63], 1 - 2.0**-53) * 2.0**63).astype(np.int64)
        self.largest = len(self._thresholds)
        # Most draws are settled by their leading bits. The others are marked with -1, and searched for.
        self._shift = 63 - min(22, 4 + self.largest.bit_length())
        starts = np.arange(2 ** (63 - self._shift)) << self._shift
        first, last = self._search(starts), self._search(starts + (2**self._shift - 1))
        self._guide = np.where(first == last, first, -1).astype(np.int32)

    def _search(self, bits: NDArray[np.int64]) -> NDArray[np.int64]:
        return self.largest - np.searchsorted(self._thresholds, bits, side="right")

    def draw(self, stream: Keystream, count: int) -> NDArray[np.int32]:
        words = stream.words(count)
        signs = (words >> 63).astype(np.int32) | 1
        bits = words & (2**63 - 1)
        magnitudes = self._guide.take(bits >> self._shift)
        unsettled = np.flatnonzero(magnitudes < 0)
        magnitudes[unsettled] = self._search(bits[unsettled])
        return magnitudes * signs


def _magnitudes(variance: float) -> NDArray[np.float64]:
    """The chances that |X| is 0, 1, 2, ..., as far as they matter. That of X = k is exp(-V) I_k(V)."""
    if variance < 1e-100:
        return np.ones(1)
    # I_k / I_(k-1) by the backward recurrence, which forgets its start. SciPy's I_k fails at large V.
    far = math.ceil(12 * math.sqrt(variance)) + 40
    start = variance / (far + 0.5 + math.hypot(far + 0.5, variance))
    ratios = accumulate(range(far, 0, -1), lambda ratio, k: 1 / (2 * k / variance + ratio), initial=start)
    weights: NDArray[np.float64] = np.append(1.0, 2 * np.cumprod(np.fromiter(ratios, np.float64, far + 1)[:0:-1]))
    weights /= math.fsum(weights)
    return weights

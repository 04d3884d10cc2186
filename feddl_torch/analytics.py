"""Device statistics under local DP: each device randomises its own value, and a server averages the noise away.

There is no seed. Devices that shared one would share one draw, and their noise would not average out.
"""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy.special import betaincinv

from feddl_torch import checks
from feddl_torch.errors import SettingError, warn
from feddl_torch.keystream import Keystream
from feddl_torch.privacy.report import PrivacyReport

_DRAWS = 2**62


@dataclass(frozen=True)
class Estimate[T]:
    """A statistic of the devices that reported. A histogram's first four fields are dicts by category.

    Attributes:
        value: Unbiased, and so not clipped: it can lie outside the possible range.
        lower, upper: An interval that holds the truth with probability at least `confidence`, for any `devices`.
    """

    value: T
    standard_error: T
    lower: T
    upper: T
    confidence: float
    devices: int
    privacy: PrivacyReport = field(repr=False)


class _Response:
    """Randomised response over `size` answers: a uniform answer, or with probability `keep` the device's own."""

    def __init__(self, size: int, epsilon: float) -> None:
        self.size, self.epsilon = size, epsilon
        # Each answer owns `width` of the draws and the device's own gets the rest too, so the odds are exact.
        # Both roundings lower them: `gain` is below e^epsilon - 1 whatever expm1's last bits are.
        gain = Fraction(math.expm1(epsilon) * (1 - 2**-48))
        self.width = math.ceil(_DRAWS / (size + gain))
        self.other, self.keep = self.width / _DRAWS, (_DRAWS - size * self.width) / _DRAWS

    def randomize(self, positions: NDArray[np.float64]) -> list[int]:
        """One report for each position from 0 to size - 1, which is first rounded without bias."""
        stream = Keystream.for_entry(None, "analytics", 0)
        below = np.floor(positions)
        own = below.astype(np.int64) + (stream.uniforms(len(positions)) < positions - below)
        drawn = (stream.words(len(positions)) & (_DRAWS - 1)) // self.width
        reports: list[int] = np.where(drawn < self.size, drawn, own).tolist()
        return reports

    def counts(self, reports: object) -> list[int]:
        items = _items("reports", reports)
        for position, item in enumerate(items):
            if type(item) is not int or not 0 <= item < self.size:
                raise SettingError(f"reports[{position}] must be an integer from 0 to {self.size - 1}, not {item!r}")
        counts: list[int] = np.bincount(items, minlength=self.size).tolist()
        return counts

    def share_interval(self, count: int, total: int, confidence: float) -> tuple[float, float]:
        """Clopper and Pearson's interval for the rate of one report, mapped to the share that has that answer."""
        tail = (1 - confidence) / 2
        lower = float(betaincinv(count, total - count + 1, tail)) if count else 0.0
        upper = 1 - float(betaincinv(total - count, count + 1, tail)) if count < total else 1.0
        return (lower - self.other) / self.keep, (upper - self.other) / self.keep

    def privacy(self, answers: str) -> PrivacyReport:
        return PrivacyReport(
            epsilon=self.epsilon,
            rounds=1,
            unit="the value of any one device",
            covers="one report from that device",
            adjacency="that value is replaced by any other value",
            trusted="nobody: each device randomises its own value",
            mechanism=f"randomised response over {self.size} {answers}",
            sampling="none",
            accountant="pure DP: no report is more than e^epsilon times as likely under one value as under another",
            secret_randomness=True,
            not_covered=("who reports, and when", "errors and warnings shown where the values are held"),
            notes=("Asking again adds up: r reports from one device spend r times epsilon. Nothing here counts them.",),
        )


@dataclass(frozen=True, kw_only=True)
class Histogram:
    """The share of devices in each category, with each report `epsilon`-DP.

    A value that is missing or not listed counts as `None` if that is a category, and otherwise as a random category.
    """

    categories: Sequence[Hashable]
    epsilon: float
    _response: _Response = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        if not _is_many(self.categories):
            raise SettingError(f"categories must be a list, not {self.categories!r}")
        categories = tuple(_items("categories", self.categories))
        if len(categories) < 2 or not all(isinstance(item, Hashable) and (item == item) is True for item in categories):
            raise SettingError("categories must be two or more hashable values, with None and not NaN for 'missing'")
        if repeated := [item for item, count in Counter(categories).items() if count > 1]:
            raise SettingError(f"categories must differ, but {repeated[0]!r} is repeated")
        object.__setattr__(self, "categories", categories)
        object.__setattr__(self, "epsilon", _epsilon(self.epsilon))
        object.__setattr__(self, "_response", _Response(len(categories), self.epsilon))

    def randomize(self, values: object) -> int | list[int]:
        """On a device: the report for one value, or a list of reports for one value from each of many devices."""
        index = {category: position for position, category in enumerate(self.categories)}
        rest = index.get(None, -1)
        found = [index.get(item, rest) if item.__hash__ else rest for item in _items("values", values)]
        positions = np.array(found, dtype=np.float64)
        unknown = positions < 0
        _warn_of(unknown, "are not in categories and count as random ones; list None as a category to collect them")
        guesses = Keystream.for_entry(None, "analytics", 0).words(len(positions)) % len(index)
        reports = self._response.randomize(np.where(unknown, guesses, positions))
        return reports if _is_many(values) else reports[0]

    def estimate(self, reports: object, *, confidence: float = 0.95) -> Estimate[dict[Hashable, float]]:
        """On the server: each category's share. The intervals hold one at a time, not all together."""
        response, confidence = self._response, _confidence(confidence)
        counts = response.counts(reports)
        total, other, own = sum(counts), response.other, response.other + response.keep
        value, error, lower, upper = {}, {}, {}, {}
        for category, count in zip(self.categories, counts, strict=True):
            value[category] = (count / total - other) / response.keep
            # From the known odds: the reports' own spread is zero when a few of them happen to agree.
            share = min(max(value[category], 0), 1)
            variance = share * own * (1 - own) + (1 - share) * other * (1 - other)
            error[category] = math.sqrt(variance / total) / response.keep
            lower[category], upper[category] = response.share_interval(count, total, confidence)
        return Estimate(value, error, lower, upper, confidence, total, response.privacy("categories"))


@dataclass(frozen=True, kw_only=True)
class BoundedMean:
    """The mean of values clipped to [`low`, `high`], with each report `epsilon`-DP.

    A value that is missing, or that `float` cannot read, counts as the middle of the range.

    Attributes:
        levels: How many evenly spaced values a device rounds to: the number with the least worst-case variance.
    """

    low: float
    high: float
    epsilon: float
    levels: int = field(init=False)
    _response: _Response = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        for name in ("low", "high"):
            object.__setattr__(self, name, checks.number(name, getattr(self, name), low=-1e100, high=1e100))
        if self.low >= self.high:
            raise SettingError(f"low must be below high, not {self.low!r} with high={self.high!r}")
        object.__setattr__(self, "epsilon", _epsilon(self.epsilon))
        # The best number grows with epsilon, to about 900 at the largest.
        gain = math.expm1(self.epsilon)
        levels = min(range(2, 1024), key=lambda size: _worst_variance(size, gain / (size + gain)))
        object.__setattr__(self, "levels", levels)
        object.__setattr__(self, "_response", _Response(levels, self.epsilon))

    def randomize(self, values: object) -> int | list[int]:
        """On a device: the report for one value, or a list of reports for one value from each of many devices."""
        numbers = np.array([_number(item) for item in _items("values", values)])
        missing = np.isnan(numbers)
        _warn_of(missing, "are missing or not numbers, and count as the middle of the range")
        scaled = (numbers.clip(self.low, self.high) - self.low) / (self.high - self.low)
        reports = self._response.randomize(np.where(missing, 0.5, scaled) * (self.levels - 1))
        return reports if _is_many(values) else reports[0]

    def estimate(self, reports: object, *, confidence: float = 0.95) -> Estimate[float]:
        """On the server: the mean of the clipped values. The standard error is that of the worst values."""
        response, confidence = self._response, _confidence(confidence)
        counts = response.counts(reports)
        total, span = sum(counts), self.high - self.low
        mean = 0.5 + (float(np.dot(counts, np.linspace(0, 1, self.levels))) / total - 0.5) / response.keep
        variance = _worst_variance(self.levels, response.keep) / total
        if self.levels == 2:
            ends = response.share_interval(counts[1], total, confidence)
        else:
            # Bernstein's inequality, since a normal interval misses the rare large errors of a few devices.
            log = math.log(2 / (1 - confidence))
            jump = log / (3 * total * response.keep)
            radius = jump + math.sqrt(jump**2 + 2 * log * variance)
            ends = mean - radius, mean + radius
        value, lower, upper = (self.low + span * scaled for scaled in (mean, *ends))
        privacy = response.privacy(f"levels, after clipping to [{self.low:g}, {self.high:g}] and rounding at random")
        return Estimate(value, span * math.sqrt(variance), lower, upper, confidence, total, privacy)


def _worst_variance(levels: int, keep: float) -> float:
    """The largest variance of one device's term in the mean, over values in [0, 1]."""
    step, uniform = 1 / (levels - 1), (levels + 1) / (12 * (levels - 1))
    # A uniform answer costs most at an end and rounding costs most between levels. Their sum peaks at x.
    x = max(0, (step - 1 + keep) / (2 * keep))
    return ((1 - keep) * (uniform / keep + (0.5 - x) ** 2) + x * (step - x)) / keep


def _epsilon(value: object) -> float:
    return checks.number("epsilon", value, low=0.001, high=20)


def _confidence(value: object) -> float:
    return checks.number("confidence", value, low=0.5, high=1, exclusive=True)


def _is_many(values: object) -> bool:
    return isinstance(values, Iterable) and not isinstance(values, (str, bytes)) and getattr(values, "ndim", 1) > 0


def _items(name: str, values: Any) -> list[Any]:
    """One value or a flat collection, as Python objects. Only the form can be refused, never a value."""
    if isinstance(values, (Set, Mapping)) or getattr(values, "ndim", 1) > 1:
        raise SettingError(f"{name} must be ordered and have one dimension, unlike this {type(values).__name__}")
    items = [values] if not _is_many(values) else values.tolist() if hasattr(values, "tolist") else list(values)
    if not items:
        raise SettingError(f"{name} is empty")
    if any(hasattr(kind, "tolist") for kind in set(map(type, items))):
        items = [item.tolist() if hasattr(item, "tolist") else item for item in items]
    if any(issubclass(kind, (list, tuple)) for kind in set(map(type, items))):
        raise SettingError(f"{name} must have one dimension, but it holds lists or tuples")
    return items


def _number(value: Any) -> float:
    try:
        return float(value)
    except OverflowError:
        return math.inf if value > 0 else -math.inf
    except TypeError, ValueError:
        return math.nan


def _warn_of(unusable: NDArray[np.bool_], treatment: str) -> None:
    # A lone device stays silent, or its logs would tell on its value. Whoever passes many values sees them anyway.
    if len(unusable) > 1 and unusable.any():
        warn(f"{unusable.sum():,} of {len(unusable):,} values {treatment}")

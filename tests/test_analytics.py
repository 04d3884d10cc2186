"""Device statistics: the odds that the sampler realises, unbiased estimates, error bars that cover, and bad input."""

import itertools
import json
import math
import random
from decimal import Decimal

import mpmath
import numpy as np
import pytest
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from scipy import stats

from feddl_torch.analytics import BoundedMean, Histogram
from feddl_torch.errors import FedDLWarning, SettingError
from feddl_torch.keystream import Keystream

LETTERS = Histogram(categories=["a", "b", "c"], epsilon=math.log(4))
PERCENT = BoundedMean(low=0, high=100, epsilon=3)


def chances(size, epsilon, own):
    """The textbook chance of each report, from a device at position `own`, which may lie between two answers."""
    rounded = np.maximum(0, 1 - abs(np.arange(size) - own))
    return (1 + rounded * math.expm1(epsilon)) / (math.exp(epsilon) + size - 1)


def assert_drawn_from(reports, expected):
    # Each count raises a false alarm with probability below 1e-9.
    low, high = stats.binom.interval(1 - 1e-9, len(reports), expected)
    counts = np.bincount(reports, minlength=len(expected))
    assert ((low <= counts) & (counts <= high)).all(), counts


def worst_variance(size, epsilon):
    """By a search over values in [0, 1], with the reports rescaled so that both ends come out unbiased."""
    table = np.array([chances(size, epsilon, own) for own in np.linspace(0, size - 1, 2001)])
    means = table @ np.arange(size)
    return (table @ np.arange(size) ** 2 - means**2).max() / (means[-1] - means[0]) ** 2


@given(size=st.integers(2, 7), epsilon=st.floats(0.001, 20))
@example(size=2, epsilon=20.0)
@example(size=7, epsilon=0.001)
def test_the_realised_odds_reach_e_to_the_epsilon_and_never_pass_it(size, epsilon):
    query = Histogram(categories=range(size), epsilon=epsilon)
    with pytest.MonkeyPatch.context() as patch:
        # A device with the last answer reports in rising order of the draw, so bisection counts draws exactly.
        low, high = np.zeros(size - 1, np.int64), np.full(size - 1, 2**62 - 1)
        for _ in range(62):
            middle = (low + high) // 2
            patch.setattr(Keystream, "words", lambda self, count, middle=middle: middle)
            beyond = np.array(query.randomize([size - 1] * (size - 1))) > np.arange(size - 1)
            low, high = np.where(beyond, low, middle + 1), np.where(beyond, middle, high)
    *others, own = np.diff([0, *low, 2**62]).tolist()
    assert len(set(others)) == 1
    with mpmath.workdps(50):
        assert epsilon - 1e-9 < mpmath.log(mpmath.mpf(own) / others[0]) <= epsilon


@pytest.mark.parametrize(("value", "sixths"), [("a", [4, 1, 1]), ("b", [1, 4, 1]), ("c", [1, 1, 4])])
def test_a_category_is_reported_with_the_textbook_chances(value, sixths):
    assert_drawn_from(LETTERS.randomize([value] * 50_000), np.array(sixths) / 6)


@pytest.mark.parametrize(
    ("value", "clipped"), [(37, 37), (100, 100), (-5, 0), (math.inf, 100), pytest.param(-(10**400), 0, id="huge")]
)
def test_a_number_is_clipped_and_rounded_without_bias(value, clipped):
    size = PERCENT.levels
    assert_drawn_from(PERCENT.randomize([value] * 50_000), chances(size, 3, clipped / 100 * (size - 1)))


def test_devices_that_call_one_at_a_time_draw_independently():
    assert_drawn_from([LETTERS.randomize("a") for _ in range(1000)], np.array([4, 1, 1]) / 6)


def outcomes(query, size, positions):
    """Every set of reports that these devices can send: its chance and its estimate."""
    tables = [chances(size, query.epsilon, own) for own in positions]
    for reports in itertools.product(range(size), repeat=len(positions)):
        yield math.prod(table[report] for table, report in zip(tables, reports, strict=True)), query.estimate(reports)


def test_shares_are_unbiased():
    results = list(outcomes(LETTERS, 3, [0, 0, 0, 2]))
    means = [sum(chance * result.value[letter] for chance, result in results) for letter in "abc"]
    assert means == pytest.approx([0.75, 0, 0.25], abs=1e-9)


@pytest.mark.parametrize("epsilon", [0.5, 2, 4])
def test_the_mean_is_unbiased_and_its_standard_error_is_never_too_small(epsilon):
    query, values = BoundedMean(low=-10, high=30, epsilon=epsilon), np.array([-10, 1, 27])
    results = list(outcomes(query, query.levels, (values + 10) / 40 * (query.levels - 1)))
    assert sum(chance * result.value for chance, result in results) == pytest.approx(6)
    spread = math.sqrt(sum(chance * (result.value - 6) ** 2 for chance, result in results))
    assert all(spread <= result.standard_error < 1.5 * spread for _, result in results)


def test_a_share_has_the_standard_error_of_its_reports_even_when_they_all_agree():
    # A true share of a half: 300 devices send "a" with chance 2/3, and 300 with chance 1/6.
    result = LETTERS.estimate([0] * 250 + [1] * 350)
    assert result.value == pytest.approx({"a": 1 / 2, "b": 5 / 6, "c": -1 / 3})
    assert result.standard_error["a"] == pytest.approx(2 * math.sqrt(300 * 2 / 9 + 300 * 5 / 36) / 600)
    assert LETTERS.estimate([0, 0]).standard_error == pytest.approx({"a": 2 / 3, "b": 0.527046, "c": 0.527046})


@pytest.mark.parametrize("epsilon", [0.1, 1, 2, 4, 8])
def test_the_levels_have_the_least_worst_case_variance(epsilon):
    query = BoundedMean(low=0, high=1, epsilon=epsilon)
    variances = {size: worst_variance(size, epsilon) for size in range(max(2, query.levels - 2), query.levels + 3)}
    assert query.levels == min(variances, key=variances.get)
    assert query.estimate([0]).standard_error ** 2 == pytest.approx(variances[query.levels], rel=1e-4)


@pytest.mark.parametrize("confidence", [0.6, 0.95])
@pytest.mark.parametrize(("size", "epsilon"), [(2, 0.1), (2, 3), (10, 1), (10, 5), (3, 20)])
def test_a_shares_interval_covers_for_few_devices_and_every_true_share(size, epsilon, confidence):
    query, (own, other, *_) = Histogram(categories=range(size), epsilon=epsilon), chances(size, epsilon, 0)
    for total in (1, 2, 5, 30):
        results = [query.estimate([0] * k + [1] * (total - k), confidence=confidence) for k in range(total + 1)]
        for holders in range(total + 1):
            law = np.ones(1)
            for chance in [own] * holders + [other] * (total - holders):
                law = np.convolve(law, [1 - chance, chance])
            assert law @ [result.lower[0] <= holders / total <= result.upper[0] for result in results] >= confidence


@pytest.mark.parametrize("confidence", [0.6, 0.95, 0.999])
@pytest.mark.parametrize("epsilon", [0.5, 2, 5])
def test_the_means_interval_covers_for_few_devices_and_extreme_values(epsilon, confidence):
    query = BoundedMean(low=0, high=1, epsilon=epsilon)
    top = query.levels - 1
    for total in (1, 3, 20):
        # The estimate depends only on the sum of the reports.
        sums = [np.clip(whole - top * np.arange(total), 0, top) for whole in range(top * total + 1)]
        results = [query.estimate(reports, confidence=confidence) for reports in sums]
        for value in (0, 0.03, 0.5, 0.9, 1):
            law = np.ones(1)
            for _ in range(total):
                law = np.convolve(law, chances(top + 1, epsilon, value * top))
            assert law @ [result.lower <= value <= result.upper for result in results] >= confidence


def test_intervals_are_not_needlessly_wide():
    shares = LETTERS.estimate([0, 1, 2] * 3000)
    assert (shares.upper["a"] - shares.lower["a"]) / 2 == pytest.approx(1.96 * 2 * math.sqrt(2 / 9 / 9000), rel=0.02)
    for epsilon, errors in [(1, 1.96), (3, math.sqrt(2 * math.log(40)))]:
        mean = BoundedMean(low=5, high=9, epsilon=epsilon).estimate([0, 1] * 5000)
        assert (mean.upper - mean.lower) / 2 == pytest.approx(errors * mean.standard_error, rel=0.03)


@pytest.mark.parametrize("query", [LETTERS, PERCENT])
def test_the_privacy_report_is_for_one_report_and_says_that_more_add_up(query):
    result = query.estimate([0, 1, 1])
    assert (result.devices, result.privacy.epsilon, result.privacy.delta) == (3, query.epsilon, 0)
    text = " ".join(str(result.privacy).split())
    for words in ("one report from that device", "replaced by any other value", "nobody", "Asking again adds up"):
        assert words in text


@pytest.mark.parametrize("query", [Histogram(categories=[0, 1], epsilon=1), PERCENT])
def test_global_seeds_neither_reach_the_reports_nor_are_moved(query):
    def after_seeding(action):
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        return action(), (random.random(), np.random.rand(), torch.rand(1).item())

    first, second = (after_seeding(lambda: query.randomize([1] * 1000)) for _ in range(2))
    assert first[0] != second[0]
    assert first[1] == after_seeding(list)[1]


@pytest.mark.parametrize("form", [list, tuple, iter, np.array, torch.tensor, lambda items: list(torch.tensor(items))])
def test_any_flat_collection_serves_and_reports_are_plain_integers(form):
    # At this epsilon a report differs from the value with probability 4e-9.
    query = Histogram(categories=form([7, 8, 9]), epsilon=20)
    assert json.dumps(query.randomize(form([9, 7, 8]))) == "[2, 0, 1]"
    assert query.estimate(form([2, 2, 0, 2])).value == pytest.approx({7: 0.25, 8: 0, 9: 0.75}, abs=1e-6)


@pytest.mark.parametrize("value", [25, "25", Decimal(25), np.float32(25), np.array(25), torch.tensor(25.0).bfloat16()])
def test_one_number_of_any_type_gives_one_integer(value, monkeypatch):
    # The largest draw keeps the device's own answer.
    monkeypatch.setattr(Keystream, "words", lambda self, count: np.full(count, 2**63 - 1))
    assert json.dumps(BoundedMean(low=0, high=25, epsilon=1).randomize(value)) == "1"


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("value", [None, math.nan, "n/a", b"\xff", 1j, object()])
def test_a_device_with_an_unusable_value_reports_without_a_sign(value):
    assert LETTERS.randomize(value) in range(3)
    assert PERCENT.randomize([value])[0] in range(PERCENT.levels)


def test_many_unusable_values_warn_and_count_as_a_random_category_or_the_middle():
    values = [None, math.nan, "n/a", {}] * 10_000
    with pytest.warns(FedDLWarning, match="40,000 of 40,000 values are not in categories"):
        assert_drawn_from(LETTERS.randomize(values), np.full(3, 1 / 3))
    with pytest.warns(FedDLWarning, match="middle of the range"):
        assert_drawn_from(PERCENT.randomize(values), chances(PERCENT.levels, 3, (PERCENT.levels - 1) / 2))


def test_none_as_a_category_collects_everything_unlisted():
    assert Histogram(categories=["a", None], epsilon=20).randomize(["a", "z", math.nan, None]) == [0, 1, 1, 1]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Histogram(categories="abc", epsilon=1), "must be a list"),
        (lambda: Histogram(categories={"a", "b"}, epsilon=1), "ordered"),
        (lambda: Histogram(categories=["a"], epsilon=1), "two or more"),
        (lambda: Histogram(categories=["a", math.nan], epsilon=1), "not NaN"),
        (lambda: Histogram(categories=["a", {}], epsilon=1), "hashable"),
        (lambda: Histogram(categories=["a", "b", "a"], epsilon=1), "'a' is repeated"),
        (lambda: Histogram(categories=["a", "b"], epsilon=20.1), "epsilon .* to 20"),
        (lambda: BoundedMean(low=0, high=1, epsilon=0), "epsilon"),
        (lambda: BoundedMean(low=1, high=1, epsilon=1), "below high"),
        (lambda: BoundedMean(low=0, high=math.inf, epsilon=1), "high must be a finite"),
        (lambda: PERCENT.randomize([]), "values is empty"),
        (lambda: PERCENT.randomize(np.zeros((2, 2))), "one dimension"),
        (lambda: LETTERS.randomize([["a"], ["b"]]), "one dimension"),
        (lambda: LETTERS.estimate([]), "reports is empty"),
        (lambda: LETTERS.estimate([0, 3]), r"reports\[1\] must be an integer from 0 to 2"),
        (lambda: LETTERS.estimate("012"), "integer"),
        (lambda: PERCENT.estimate([-1]), "integer"),
        (lambda: PERCENT.estimate([0.5]), "integer"),
        (lambda: PERCENT.estimate([True]), "integer"),
        (lambda: PERCENT.estimate([0], confidence=95), "confidence"),
    ],
)
def test_bad_settings_and_reports_are_refused_by_name(call, message):
    with pytest.raises(SettingError, match=message):
        call()

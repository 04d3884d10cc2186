"""The Skellam mechanism: its bound, its sampler, its rounding, and the noise that a run really adds."""

import math

import mpmath
import numpy as np
import pytest
import torch
from scipy import special, stats
from support import Point, close, flat, gaussian_epsilon, push_session, pushing, toy_privacy

import feddl_torch as fdl
from feddl_torch.keystream import Keystream
from feddl_torch.privacy.modes.distributed import Grid, SkellamCodec
from feddl_torch.privacy.skellam import Skellam, SkellamEvent

pytestmark = toy_privacy
OPEN = fdl.SecureAggregation(masks=False)


def stream(label=0):
    return Keystream.for_entry(1, "test", label)


def exact_divergence(variance, shift, order):
    """Rényi's divergence of a Skellam variable from its shifted self, summed over all that matters."""
    far = order * shift + math.ceil(14 * math.sqrt(variance)) + 40
    logs = np.array([float(mpmath.log(mpmath.besseli(k, variance)) - variance) for k in range(far + shift + 1)])
    values = np.arange(-far, far + 1)
    return special.logsumexp(order * logs[abs(values - shift)] + (1 - order) * logs[abs(values)]) / (order - 1)


@pytest.mark.parametrize("variance", [0.5, 4, 50, 900])
@pytest.mark.parametrize(("shift", "order"), [(1, 2), (1, 32), (3, 5), (10, 2), (10, 12)])
def test_the_bound_is_above_the_exact_divergence(variance, shift, order):
    exact, bound = exact_divergence(variance, shift, order), SkellamEvent(shift**2, shift, variance).rdp(order)
    assert exact <= bound
    if variance == 900:
        assert bound < 1.01 * exact


def test_the_bound_is_the_gaussian_term_and_the_smaller_of_two_excesses():
    assert SkellamEvent(9, 5, 100.0).rdp(4) == pytest.approx(36 / 200 + (63 + 30) / 40_000)
    assert SkellamEvent(9, 5, 2.0).rdp(4) == pytest.approx(36 / 4 + 15 / 4)


# The CNN at noise multiplier 1 needs 1.4e5 from each of 300 clients. A large model in a small cohort needs 1e10.
VARIANCES = [0.01, 3.0, 1.4e5, 1e8, 1e10]


def tail(magnitude, variance):
    """P(|X| >= magnitude). From a variance of 1e8 on, the normal distribution is within 1e-5 of it out to 8 sigma."""
    if variance >= 1e8:
        return 2 * stats.norm.sf((magnitude - 0.5) / math.sqrt(variance))
    return 2 * special.ive(np.arange(magnitude, magnitude + 12 * math.sqrt(variance) + 50), variance).sum()


@pytest.mark.parametrize("variance", VARIANCES)
def test_draws_follow_the_distribution(variance):
    draws = Skellam(variance).draw(stream(), 400_000)
    edges = np.unique(np.ceil(np.linspace(0.05, 3.5, 40) * math.sqrt(variance)).astype(int))
    tails = np.array([1, *(tail(edge, variance) for edge in edges), 0])
    counts = np.bincount(np.searchsorted(edges, abs(draws), side="right"), minlength=len(edges) + 1)
    assert stats.chisquare(counts, -np.diff(tails) * len(draws)).pvalue > 1e-3
    assert stats.binomtest(int((draws > 0).sum()), int((draws != 0).sum())).pvalue > 1e-3
    if variance > 1e5:
        assert stats.chisquare(np.bincount(draws % 16)).pvalue > 1e-3


@pytest.mark.parametrize("variance", VARIANCES)
def test_the_far_tails_have_their_exact_weight(variance, monkeypatch):
    sampler = Skellam(variance)
    for magnitude in sorted({math.ceil(sigmas * math.sqrt(variance)) for sigmas in (0.01, 1, 4, 8)}):
        edge, margin = tail(magnitude, variance) * 2**63, 1e-8 if variance < 1e8 else 1e-5
        words = np.array([int(edge * (1 - margin)) - 1, int(edge * (1 + margin)) + 1])
        monkeypatch.setattr(Keystream, "words", lambda *_, words=words: words)
        beyond, within = sampler.draw(stream(), 2)
        assert beyond >= magnitude > within
    monkeypatch.setattr(Keystream, "words", lambda *_: np.array([0, -(2**63), 2**63 - 1]))
    assert sampler.draw(stream(), 3).tolist() == [sampler.largest, -sampler.largest, 0]
    assert tail(sampler.largest + 1, variance) < 1.001 * 2.0**-63


def test_rounding_is_nearly_unbiased_and_never_passes_the_sensitivity():
    grid = Grid(400, clip_norm=2.0)
    row = np.random.default_rng(0).normal(size=400)
    row *= 2 / np.linalg.norm(row)
    rounded = np.array([grid.rounded(row, stream(attempt)) for attempt in range(2000)])
    assert (rounded**2).sum(1).max() <= grid.l2_squared == math.floor(1024**2 + 100 + 1024 + 10)
    assert abs(rounded).sum(1).max() <= grid.event(1).l1
    assert abs(rounded.mean(0) - row * 512).max() < 0.1


@pytest.mark.parametrize(("cohort", "dtype"), [(300, np.int32), (10**6, np.int64)])
def test_the_sum_is_as_wide_as_the_worst_case_needs(cohort, dtype):
    assert SkellamCodec(Grid(26_010, 1.0), 1e5, cohort, stream).dtype == dtype


def test_without_noise_the_model_moves_by_the_mean_of_the_clipped_updates(engine, device):
    clients = [pushing([30, 40], 9), pushing([0.1, 0]), pushing([0, -1e30]), pushing([5, 5], 0)]
    session = push_session(
        clients, privacy=fdl.DistributedDP(clip_norm=1, noise_multiplier=0), engine=engine, device=device
    )
    assert session.step().epsilon == math.inf
    close(session.model.w, [0.7 / 4, -0.2 / 4], tolerance=1e-3)


@pytest.mark.filterwarnings("ignore:An update with NaN")
@pytest.mark.parametrize("client", [pushing([0] * 40_000), pushing([math.nan] * 40_000), pushing([0] * 40_000, 0)])
@pytest.mark.parametrize(("settings", "deviation"), [({"noise_multiplier": 2}, 6), ({"noise_std": 5}, 5)])
def test_the_fewest_honest_clients_still_add_the_whole_noise(client, settings, deviation):
    # Of 20 clients 15 must survive, and 3 of those may collude.
    secure = fdl.SecureAggregation(max_dropout=0.25, max_colluding=0.15, masks=False)
    privacy = fdl.DistributedDP(clip_norm=3, seed=1, **settings)
    session = push_session([client] * 20, model=Point(40_000), privacy=privacy, secure_aggregation=secure)
    session.step()
    total = 20 * flat(session.model).double()
    assert stats.kstest(total.numpy() / (deviation * math.sqrt(20 / 12)), "norm").pvalue > 1e-3
    assert total.std().item() == pytest.approx(deviation * math.sqrt(20 / 12), rel=0.015)


def test_no_two_rounds_or_runs_share_noise():
    noises = []
    for seed in (None, None, 1):
        privacy = fdl.DistributedDP(clip_norm=1, noise_multiplier=1, seed=seed)
        session = push_session([pushing([0] * 9000)] * 2, model=Point(9000), privacy=privacy, seed=0)
        for _ in range(2):
            torch.manual_seed(0)
            before = flat(session.model)
            session.step()
            noises.append(flat(session.model) - before)
    assert (torch.corrcoef(torch.stack(noises)) - torch.eye(6)).abs().max() < 0.07


def test_epsilon_is_calibrated_for_the_turns_and_just_above_the_gaussian_one():
    privacy = fdl.DistributedDP(clip_norm=1, epsilon=2)
    session = push_session(
        [pushing([1, 0])] * 12, privacy=privacy, secure_aggregation=OPEN, clients_per_round=4, rounds=9
    )
    session.run()
    report = session.privacy_report()
    gaussian = gaussian_epsilon(report.noise_multiplier, 1, 3)
    assert 0.99 * 2 < gaussian < report.epsilon <= 2
    assert "Skellam" in report.accountant
    with pytest.raises(fdl.BudgetError):
        session.step()


def test_more_noise_than_a_cohort_can_share_is_refused():
    with pytest.raises(fdl.SettingError, match="too much for 2 clients"):
        push_session([pushing([1, 0])] * 2, privacy=fdl.DistributedDP(clip_norm=1, noise_multiplier=1e5))


def test_in_a_cohort_of_two_each_client_adds_the_whole_noise_since_the_other_knows_its_own():
    privacy = fdl.DistributedDP(clip_norm=1, noise_std=3.0, seed=0)
    session = push_session([pushing([0.0] * 20_000)] * 2, model=Point(20_000), privacy=privacy)
    session.run()
    assert float(session.model.w.detach().std()) == pytest.approx(3 * math.sqrt(2) / 2, rel=0.03)

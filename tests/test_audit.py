"""The audit's confidence holds, it passes every mode as it is, and it finds planted faults."""

import math
import random
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from planted_faults import BUDGET, FAULTS, MODES, audit
from scipy import optimize, signal, special
from support import toy_privacy

import feddl_torch as fdl
from feddl_torch.auditing import attacks
from feddl_torch.auditing.bound import Outcome, Trials, rehearsed_outcome
from feddl_torch.auditing.canaries import Stage
from feddl_torch.auditing.rows import Rows
from feddl_torch.keystream import Keystream
from feddl_torch.privacy.plan import RunShape

PRIVACY = fdl.CentralDP(**BUDGET)
SMALL = {"population": 20, "rounds": 2, "canaries": 80}


@pytest.mark.parametrize(("canaries", "delta", "bound"), [(100, 0, 0.702), (100, 1e-4, 0.699), (1000, 1e-4, 0.673)])
def test_the_bound_has_the_values_of_its_paper(canaries, delta, bound):
    assert Outcome(canaries, 100, 75).lower_bound(delta, 0.95) == pytest.approx(bound, abs=1e-3)


def test_without_delta_the_bound_is_that_of_clopper_and_pearson():
    assert Outcome(900, 500, 430).lower_bound(0, 0.99) == pytest.approx(
        special.logit(special.betaincinv(430, 71, 0.01)), abs=1e-4
    )
    assert Outcome(10, 0, 0).lower_bound(1e-5, 0.95) == Outcome(10, 10, 0).lower_bound(1e-5, 0.95) == 0


def randomised_response(rng, coins, delta):
    """Its epsilon at this delta is exactly 1. With probability delta it gives a coin away, and says so."""
    answers = np.where(coins == (rng.random(len(coins)) < special.expit(1.0)), 1.0, -1.0)
    return np.where(rng.random(len(coins)) < delta, np.where(coins, 9.0, -9.0), answers)


def bounds_of(mechanism, delta, *, audits, confidence):
    rng = np.random.default_rng(0)

    def trials(count):
        coins = rng.random(count) < 0.5
        answers = mechanism(rng, coins)
        # Attacks that differ only by luck, so that choosing among them after the fact would overstate the bound.
        return Trials(coins, {str(attack): answers + rng.random(count) for attack in range(2)})

    outcomes = [rehearsed_outcome(trials(100), trials(300), delta, confidence) for _ in range(audits)]
    return np.array([outcome.lower_bound(delta, confidence) for outcome in outcomes])


def test_the_confidence_holds_and_is_not_wasted_on_a_mechanism_of_known_epsilon():
    bounds = bounds_of(lambda rng, coins: randomised_response(rng, coins, 0), 0, audits=300, confidence=0.8)
    # A fifth may be too high. Three standard errors are 0.07.
    assert 0.08 < (bounds > 1).mean() < 0.27


def test_what_delta_allows_is_not_counted_as_epsilon():
    def leaky(rng, coins):
        return randomised_response(rng, coins, 0.15)

    assert (bounds_of(leaky, 0.15, audits=40, confidence=0.8) > 1).mean() <= 0.2
    assert (bounds_of(leaky, 0, audits=40, confidence=0.8) > 1).mean() > 0.7


def test_a_real_run_is_bounded_closely_from_below_its_exact_epsilon():
    # Four rounds at a multiplier of 2 are one Gaussian release at 1. The accountant reports more than this.
    exact = optimize.brentq(lambda epsilon: fdl.analytic_gaussian(epsilon=epsilon, delta=1e-5) - 1, 1, 10)
    privacy = fdl.CentralDP(clip_norm=3.0, noise_multiplier=2.0)
    report = fdl.audit(privacy, population=500, rounds=4, canaries=2000, seed=0)
    assert exact / 4 < report.lower_bound < exact < report.claimed_epsilon


def test_the_attack_undoes_correlated_noise():
    rng, steps, canaries = np.random.default_rng(0), 16, 2000
    noise = signal.lfilter([1], [1, -0.98], rng.standard_normal((steps, canaries + 256)), axis=0)
    signals = np.zeros((steps, canaries))
    signals[10] = 1
    noise[:, :canaries] += signals
    scores = attacks.scores(noise, signals)["along the canary's pushes"]
    # The best linear test gains 1.4 deviations, and the step alone 0.33.
    assert scores.mean() / scores.std() > 1.2


@toy_privacy
def test_the_attacks_see_correlated_noise_with_its_correlation_undone():
    privacy = fdl.CentralDP(clip_norm="auto", noise_multiplier=2.0, correlated=fdl.BLT(decays=(1.0,), scales=(1.0,)))
    stage = Stage(privacy, RunShape(population=40, clients_per_round=20, rounds=4), Rows(), most_per_run=40)
    seen, signals, _ = stage.run(0, np.ones(40, bool), 0)
    # Released, each round's noise is its draw less the one before, in units of a norm that keeps growing.
    assert np.abs(np.corrcoef(seen[:, 40:]) - np.eye(4)).max() < 0.2
    assert signals[:, :2].T.tolist() == [[1, 1, 2, 2], [1, 1, 0, 0]]


QUICK = {
    "central": {"canaries": 2000},
    "correlated": {"canaries": 4000, "clients_per_round": 250, "rounds": 4},
    "distributed": {"canaries": 4000, "rounds": 2, "secure_aggregation": fdl.SecureAggregation(masks=False)},
    "local": {"canaries": 2000, "rounds": 2},
    "record": {"canaries": 4000, "rounds": 2},
}


@pytest.mark.parametrize("fault", FAULTS)
@pytest.mark.parametrize("mode", QUICK)
def test_each_planted_fault_is_refuted_and_the_real_pipeline_is_not(mode, fault):
    report = audit(mode, fault, **QUICK[mode])
    assert report.claimed_epsilon == pytest.approx(1, abs=1e-3)
    assert report.refuted == (fault != "No fault")


@pytest.mark.parametrize("mode", sorted(MODES.keys() - QUICK.keys()))
def test_the_other_modes_pass_and_their_canaries_reach_the_attacks(mode):
    small = {"population": 40, "clients_per_round": 20, "rounds": 4, "canaries": 160}
    if "record" in mode:
        small = {"rounds": 1, "rows": 20, "batch_size": 10, "canaries": 160}
    elif mode == "aggregate":
        small = {"rounds": 1, "canaries": 60}
    elif "secure" in mode:
        small["secure_aggregation"] = fdl.SecureAggregation(masks=False)
    assert [audit(mode, fault, **small).refuted for fault in ("No fault", "No clipping")] == [False, True]


@pytest.mark.parametrize("seed", [None, 5])
def test_runs_share_no_noise_whatever_the_seed_of_the_settings(seed):
    with mock.patch.object(Keystream, "__init__", autospec=True, side_effect=Keystream.__init__) as streams:
        fdl.audit(replace(PRIVACY, seed=1), **SMALL, seed=seed)
    keys = [call.args[1] for call in streams.call_args_list]
    assert len(set(keys)) == len(keys) >= 8


def test_a_seed_repeats_an_audit_and_global_streams_stay_as_they_were():
    before = torch.get_rng_state(), random.getstate(), np.random.get_state()[1].copy()
    first, again, other = (fdl.audit(PRIVACY, **SMALL, seed=seed) for seed in (1, 1, 2))
    assert first == again != other
    assert (first.runs, first.canaries) == (4, 60)
    assert torch.equal(before[0], torch.get_rng_state())
    assert before[1] == random.getstate()
    assert (before[2] == np.random.get_state()[1]).all()


# Each is drawn with a chance of 1 - (1 - 100 / population)^20.
@pytest.mark.parametrize(("population", "drawn", "ceiling"), [(10**6, 6, 1), (10**5, 59, 3)])
def test_canaries_that_are_never_drawn_give_an_audit_no_power(population, drawn, ceiling):
    report = audit("central", "No fault", population=population, clients_per_round=100, rounds=20, canaries=4000)
    assert (report.canaries, report.inconclusive) == (3000, True)
    assert report.highest_possible < ceiling
    assert f"Only about {drawn} were ever drawn; audit a smaller population" in report.notes[-1]


def test_an_audit_of_too_few_canaries_blames_their_number():
    report = audit("central", "No fault", population=100, rounds=2, canaries=200)
    assert report.inconclusive
    assert "only 150 canaries were drawn, and an audit needs 200" in " ".join(str(report).split())


def test_an_audit_that_could_not_have_refuted_says_so():
    report = fdl.audit(fdl.CentralDP(clip_norm=1.0, noise_multiplier=0), **SMALL, seed=0)
    assert (report.claimed_epsilon, report.refuted) == (math.inf, False)
    assert 2 < report.lower_bound <= report.highest_possible
    words = " ".join(str(report).split())
    assert "inconclusive" in words
    assert "So few canaries" in words
    assert "at least 0.99, with 95% confidence" in str(replace(report, lower_bound=0.9999))


@pytest.mark.parametrize(("change", "advice"), [({"delta": 0.3}, "a smaller delta"), ({"epsilon": 8.0}, "epsilon 1")])
def test_an_inconclusive_audit_names_its_cause(change, advice):
    words = " ".join(str(fdl.audit(replace(PRIVACY, **change), **SMALL, seed=0)).split())
    assert [own for own in ("a smaller delta", "epsilon 1") if f"at {own}" in words] == [advice]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"privacy": None}, "privacy must be"),
        ({"privacy": fdl.RecordDP(**BUDGET)}, "needs rows"),
        ({"rows": 4}, "no other takes rows"),
        ({"batch_size": 4}, "RecordDP alone"),
        ({"population": 10**8}, "population must be"),
        ({"clients_per_round": 21}, "more than the 20 clients"),
        ({"rounds": 0}, "rounds must be"),
        ({"canaries": 7}, "canaries must be"),
        ({"confidence": 95}, "confidence must be"),
        ({"seed": -1}, "seed must be"),
        ({"secure_aggregation": True}, "secure_aggregation must be"),
        ({"rounds": 10**4, "canaries": 10**6}, "hours"),
        (
            {
                "privacy": fdl.RecordDP(**BUDGET),
                "rows": 1,
                "population": 10**7,
                "clients_per_round": 1,
                "canaries": 8000,
            },
            "hours",
        ),
        ({"privacy": fdl.DistributedDP(**BUDGET), "clients_per_round": 1}, "at least 2 clients"),
    ],
)
def test_bad_input_is_refused(options, message):
    with pytest.raises(fdl.SettingError, match=message):
        fdl.audit(**{"privacy": PRIVACY} | SMALL | options)

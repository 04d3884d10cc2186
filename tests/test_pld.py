"""The second accountant is a true bound, is never looser than the first, and is the only one that its run uses."""

import itertools
import sys

import mpmath
import pytest
from support import labelled, mlp, push_session, pushing, toy_privacy

import feddl_torch as fdl
from feddl_torch.privacy import pld
from feddl_torch.privacy.accounting import GaussianEvent, epsilon_of
from feddl_torch.storage.saved import read_run

pytestmark = toy_privacy


def tight(multiplier, rate, steps, delta=1e-5):
    return epsilon_of({GaussianEvent(multiplier, rate): steps}, delta, "pld")


def exact_delta(multiplier, rate, epsilon):
    """Of one sampled release: the outputs above `edge` are those whose loss passes epsilon."""
    with mpmath.workdps(50):
        z, ratio = mpmath.mpf(multiplier), mpmath.exp(epsilon) - 1 + rate
        edge = 0.5 + z**2 * mpmath.log(ratio / rate)
        return rate * mpmath.ncdf((1 - edge) / z) - ratio * mpmath.ncdf(-edge / z)


# From dp-accounting 0.6's own PLDAccountant, on its grid of 1e-4.
@pytest.mark.parametrize(
    ("rate", "multiplier", "steps", "expected"),
    [
        (0.01, 1.0, 1000, 1.8289344),
        (0.1, 1.0, 100, 7.0466289),
        (0.1, 2.0, 200, 3.3597551),
        (1.0, 5.0, 100, 9.9972564),
        (0.1, 0.25, 100, 163.15784),
        (0.1, 50.0, 100, 0.05880774),
    ],
)
def test_it_matches_the_library_on_its_own_fine_grid(rate, multiplier, steps, expected):
    assert expected * (1 - 1e-3) <= tight(multiplier, rate, steps) <= expected * (1 + 2e-3)


@pytest.mark.parametrize(("multiplier", "rate"), [(0.5, 0.3), (1.0, 0.01), (4.0, 0.5), (0.7, 1.0), (30.0, 1.0)])
@pytest.mark.parametrize("delta", [1e-5, 1e-10])
def test_one_release_is_bounded_from_above_and_closely(multiplier, rate, delta):
    epsilon = tight(multiplier, rate, 1, delta)
    assert exact_delta(multiplier, rate, epsilon) <= delta < exact_delta(multiplier, rate, 0.99 * epsilon)


def test_unlike_events_compose():
    assert epsilon_of({GaussianEvent(3.0, 1.0): 1, GaussianEvent(4.0, 1.0): 1}, 1e-5, "pld") == pytest.approx(
        tight(2.4, 1.0, 1)
    )
    mixed = epsilon_of({GaussianEvent(1.0, 0.1): 60, GaussianEvent(1.0001, 0.1): 40}, 1e-5, "pld")
    assert mixed == pytest.approx(7.0466, rel=2e-3)


def test_extremes_never_give_more_than_renyi_accounting():
    for multiplier, rate, steps in itertools.product([0, 0.05, 2, 1e9], [1e-12, 0.5, 1], [1, 10**9]):
        for delta in (1e-5, 1e-30):
            renyi = epsilon_of({GaussianEvent(multiplier, rate): steps}, delta)
            assert 0 <= tight(multiplier, rate, steps, delta) <= renyi
    # Rounding in the transforms would swamp this delta.
    assert tight(1.0, 0.1, 100, 1e-16) == epsilon_of({GaussianEvent(1.0, 0.1): 100}, 1e-16)


@pytest.mark.parametrize("mode", [fdl.CentralDP, fdl.LocalDP, fdl.RecordDP])
def test_calibration_the_stop_and_the_report_agree(mode):
    def trained(accountant):
        privacy = mode(clip_norm=1.0, epsilon=2.0, accountant=accountant)
        trainer = fdl.ClientTrainer(batch_size=2)
        session = fdl.Session(mlp(), trainer, labelled([4] * 8), rounds=4, clients_per_round=4, privacy=privacy)
        session.run()
        return session

    session = trained("pld")
    report = session.privacy_report()
    assert session.round == 4
    assert 1.999 < report.epsilon == session.client_epsilon(0) == session.history[-1].epsilon <= 2
    assert report.noise_multiplier < 0.95 * trained("rdp").privacy_report().noise_multiplier
    assert "privacy loss distributions" in report.accountant
    with pytest.raises(fdl.BudgetError):
        session.step()


def test_calibrate_takes_an_accountant():
    multiplier = fdl.calibrate(epsilon=1.0, delta=1e-5, sample_rate=1.0, steps=1, accountant="pld")
    assert multiplier == pytest.approx(fdl.analytic_gaussian(epsilon=1.0, delta=1e-5), rel=1e-4)


def test_a_folder_keeps_its_accountant(tmp_path):
    def session(accountant="pld"):
        privacy = fdl.CentralDP(clip_norm=1.0, noise_multiplier=1.0, accountant=accountant)
        return push_session([pushing([1, 1])] * 10, rounds=3, clients_per_round=1, privacy=privacy, run_dir=tmp_path)

    session().step()
    first = (tmp_path / "checkpoint.safetensors").read_bytes()
    assert session().step().epsilon == tight(1.0, 0.1, 2)
    (tmp_path / "checkpoint.safetensors").write_bytes(first)
    assert read_run(tmp_path).privacy_report().epsilon == tight(1.0, 0.1, 2)
    with pytest.raises(fdl.SettingError, match=r"privacy\.accountant is 'pld'"):
        session("rdp")


def test_refusals(monkeypatch):
    with pytest.raises(fdl.SettingError, match="Skellam"):
        fdl.DistributedDP(clip_norm=1.0, epsilon=1.0, accountant="pld")
    with pytest.raises(fdl.SettingError, match="accountant must be one of"):
        fdl.CentralDP(clip_norm=1.0, epsilon=1.0, accountant="prv")
    pld.library.cache_clear()
    monkeypatch.setitem(sys.modules, "dp_accounting", None)
    with pytest.raises(ImportError, match="pip install dp-accounting"):
        push_session([pushing([1, 1])], privacy=fdl.CentralDP(clip_norm=1.0, noise_multiplier=1.0, accountant="pld"))

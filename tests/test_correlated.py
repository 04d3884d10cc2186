"""Correlated noise is the matrix mechanism that it is charged as, through failures, resumes and copies."""

import itertools
import math
import shutil
import stat

import numpy as np
import pytest
import torch
from scipy.linalg import toeplitz
from scipy.stats import norm
from support import Point, Push, close, gaussian_epsilon, push_session, pushing, toy_privacy

import feddl_torch as fdl
from feddl_torch.keystream import Keystream, derive_key
from feddl_torch.privacy import blt
from feddl_torch.privacy.modes import make_plan
from feddl_torch.privacy.plan import RunShape
from feddl_torch.storage.saved import read_run

pytestmark = toy_privacy
# From McMahan, Xu and Zhang (2024), who optimised them for 2,052 rounds with 6 turns at least 342 apart.
PUBLISHED = (
    (0.9999999999921251, 0.9944453083640997, 0.8985923474607591, 0.4912001418098778),
    (0.0070314825502323835, 0.10613806907600574, 0.1898159060327625, 0.1966594748073734),
)
SMALL = fdl.BLT(decays=(0.9, 0.5), scales=(0.25, 0.375))


def matrix(settings, rounds):
    pairs = list(zip(settings.decays, settings.scales, strict=True))
    return np.tril(toeplitz([1, *(sum(scale * decay**i for decay, scale in pairs) for i in range(rounds - 1))]))


def correlated(**settings):
    return fdl.CentralDP(**{"clip_norm": 1.0, "noise_multiplier": 2.0, "correlated": SMALL} | settings)


class Flaky(Push):
    _fails = False

    def loss(self, model, batch):
        if self._fails:
            raise KeyError
        return super().loss(model, batch)


def idle(size=3, trainer=None, privacy=None, **options):
    """Its model is the sum of the noise, which is twice the unit noise over a cohort of 2."""
    options = {"rounds": 6, "clients_per_round": 2, "privacy": privacy or correlated()} | options
    return push_session([pushing([0] * size)] * 4, model=Point(size), trainer=trainer or Flaky(), **options)


def change(session):
    before = session.model.w.detach().clone()
    session.step()
    return (session.model.w.detach() - before).cpu()


def expected_noise(key_of, rounds=6, size=3):
    draws = [norm.ppf(Keystream(key_of(entry)).uniforms(size)) for entry in range(1, rounds + 1)]
    return np.linalg.solve(matrix(SMALL, rounds), draws)


def test_the_published_sensitivity():
    assert blt.squared_sensitivity(*PUBLISHED, 100, 50, 2) / 2 == pytest.approx(3.17226586, abs=1e-8)


@pytest.mark.parametrize(("separation", "turns"), [(1, 9), (1, 3), (2, 5), (2, 2), (4, 3), (20, 1)])
def test_the_sensitivity_is_that_of_the_worst_pattern(separation, turns):
    patterns = (pattern for count in range(1, turns + 1) for pattern in itertools.combinations(range(9), count))
    allowed = [pattern for pattern in patterns if (np.diff(pattern) >= separation).all()]
    worst = max(np.square(matrix(SMALL, 9)[:, pattern].sum(1)).sum() for pattern in allowed)
    assert blt.squared_sensitivity(SMALL.decays, SMALL.scales, 9, separation, turns) == pytest.approx(worst)


@pytest.mark.parametrize(
    ("population", "cohort", "rounds"), [(10, 3, 17), (7, 7, 5), (12, 5, 9), (100, 1, 8), (9, 4, 1)]
)
def test_no_clients_real_turns_cost_more_than_is_charged(population, cohort, rounds):
    shape = RunShape(population=population, clients_per_round=cohort, rounds=rounds)
    plan = make_plan(Point(), shape, correlated(correlated=fdl.BLT()))
    turns = np.zeros((rounds, population))
    for round in range(rounds):
        plan.charge(None)
        turns[round, plan.draw(0)] = 1
    worst = np.linalg.norm(matrix(plan.settings.correlated, rounds) @ turns, axis=0).max()
    assert 0.9 * 2 / worst < plan.event.noise_multiplier <= 2 / worst * (1 + 1e-12)
    assert plan.epsilon == pytest.approx(gaussian_epsilon(plan.event.noise_multiplier, 1, 1))


def test_optimised_parameters_match_the_published_ones_and_never_lose_to_independent_noise():
    def error(decays, scales, rounds, separation, turns):
        return blt.squared_sensitivity(decays, scales, rounds, separation, turns) * blt.final_variance(
            decays, scales, rounds
        )

    inverse = np.linalg.inv(matrix(SMALL, 30))
    assert blt.final_variance(SMALL.decays, SMALL.scales, 30) == pytest.approx(np.square(inverse.sum(0)).sum())
    found = blt.optimised(2052, 342, 6)
    assert error(found.decays, found.scales, 2052, 342, 6) < 1.01 * error(*PUBLISHED, 2052, 342, 6)
    found = blt.optimised(100, 1, 100)
    assert error(found.decays, found.scales, 100, 1, 100) <= 100 * 100 < error(*PUBLISHED, 100, 1, 100)


def test_the_noise_is_the_inverse_matrix_times_the_draws_and_a_failed_round_keeps_its_row(device):
    session = idle(40_000, trainer := Flaky(), correlated(seed=7), device=device)
    expected = expected_noise(lambda entry: derive_key(7, "noise", entry), size=40_000)
    for entry in range(6):
        trainer._fails = entry in (1, 2)
        if trainer._fails:
            with pytest.raises(fdl.ClientError):
                session.step()
        else:
            close(change(session), expected[entry])


def test_the_draws_of_a_key_never_change():
    # AES-256 of a zero block under a zero key begins dc95c078a2408989. Saved runs depend on these values.
    word = int.from_bytes(bytes.fromhex("dc95c078a2408989"), "little", signed=True)
    close(blt._normals(Keystream(bytes(32)), 1, torch.device("cpu")), [norm.ppf(word / 2**64 + 0.5)], 1e-12)


@pytest.mark.parametrize("noise", [{}, {"noise_multiplier": None, "epsilon": 3.0, "accountant": "pld"}])
def test_the_first_round_pays_for_all_and_none_runs_past_the_horizon(noise):
    session = idle(privacy=correlated(**noise))
    assert session.epsilon == 0
    session.step()
    assert sorted(session.client_epsilon(client) for client in range(4)) == [0, 0, session.epsilon, session.epsilon]
    assert {record.epsilon for record in session.run()} == {session.epsilon}
    sensitivity = np.linalg.norm(matrix(SMALL, 6)[:, ::2].sum(1))
    if noise:
        exact = fdl.analytic_gaussian(epsilon=3.0, delta=1e-5) * sensitivity
        assert session.privacy_report().noise_multiplier == pytest.approx(exact, rel=1e-4)
    else:
        assert session.epsilon == pytest.approx(gaussian_epsilon(2 / sensitivity, 1, 1))
    with pytest.raises(fdl.BudgetError, match="paid for 6 rounds"):
        session.step()


@pytest.fixture
def opened(tmp_path):
    return lambda name="run", **options: idle(**{"run_dir": tmp_path / name, "noise_key": tmp_path / "key"} | options)


def test_a_resume_goes_on_with_the_same_mechanism_whatever_was_lost(opened, tmp_path):
    run, changes = tmp_path / "run", {}
    changes[0] = change(opened())
    older = (run / "checkpoint.safetensors").read_bytes()
    changes[1] = change(opened())
    (run / "checkpoint.safetensors").write_bytes(older)
    with pytest.warns(fdl.FedDLWarning, match="1 charged round"):
        changes[2] = change(opened())
    with (run / "ledger.jsonl").open("ab") as ledger:
        ledger.write(b'{"charges": [], "sa')
    with pytest.warns(fdl.FedDLWarning, match="1 charged round"):
        changes[4] = change(opened())
    changes[5] = change(opened())
    key, salts = int((tmp_path / "key").read_text(), 16), read_run(run).ledger.salts
    expected = expected_noise(lambda entry: derive_key(key, "correlated noise", entry, salts[entry - 1]))
    for entry, found in changes.items():
        close(found, expected[entry])
    with pytest.warns(fdl.FedDLWarning, match="Stopping after round 4 of 6"):
        opened().run()
    assert stat.S_IMODE((tmp_path / "key").stat().st_mode) == 0o600
    for file in run.iterdir():
        assert f"{key:064x}".encode() not in file.read_bytes()
    state = read_run(run).state["server"]
    assert [name for name, value in state.items() if value] == ["model"]


def test_the_report_says_that_the_key_file_is_trusted(opened, tmp_path):
    opened().step()
    assert "noise_key" in read_run(tmp_path / "run").privacy_report().trusted


def test_a_copied_folder_does_not_repeat_the_noise(opened, tmp_path):
    opened().step()
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    assert (change(opened()) != change(opened("copy"))).all()


@pytest.mark.parametrize("content", [None, "", "0" * 64])
def test_without_its_key_a_run_exports_and_does_not_train(opened, tmp_path, content):
    first = opened()
    first.step()
    key = (tmp_path / "key").rename(tmp_path / "kept")
    if content is not None:
        (tmp_path / "key").write_text(content)
    session = opened()
    assert torch.equal(session.model.w, first.model.w)
    assert fdl.export(session, tmp_path / "out")
    with pytest.raises(fdl.StorageError, match="this run's noise key"):
        session.run()
    assert session.privacy_report().rounds == 1
    key.replace(tmp_path / "key")
    assert len(session.run()) == 6
    (tmp_path / "key").unlink()
    assert len(opened().run()) == 6


@pytest.mark.parametrize("noise", [{}, {"noise_multiplier": None, "epsilon": 3.0}])
def test_a_resume_keeps_its_parameters_where_others_would_be_found(opened, monkeypatch, noise):
    privacy = correlated(correlated=fdl.BLT(), seed=7, **noise)
    whole = idle(privacy=privacy)
    whole.run()
    opened(privacy=privacy).step()
    with pytest.raises(fdl.SettingError, match=r"privacy\.correlated\.decays"):
        opened(privacy=correlated(seed=7, **noise))
    monkeypatch.setattr(blt, "optimised", lambda *pattern: SMALL)
    resumed = opened(privacy=privacy)
    resumed.run()
    assert torch.equal(resumed.model.w, whole.model.w)
    assert resumed.privacy_report() == whole.privacy_report()


@pytest.mark.parametrize("changed", [{"rounds": 9}, {"clients_per_round": 1}])
def test_a_resume_is_held_to_its_horizon_and_its_cohort(opened, changed):
    privacy = correlated(correlated=fdl.BLT())
    opened(privacy=privacy).step()
    with pytest.raises(fdl.SettingError, match=f"{min(changed)} is"):
        opened(privacy=privacy, **changed)


def test_an_adaptive_norm_scales_the_unit_noise():
    auto = fdl.AutoClip(start=1.0, quantile=0.5, share=0.36)
    session = idle(privacy=correlated(clip_norm=auto, seed=7, noise_multiplier=0.002))
    expected = expected_noise(lambda entry: derive_key(7, "noise", entry))
    session._server.plan.adaptive = session._server.plan.adaptive._replace(rate=0.2)
    for entry in range(6):
        found = change(session) * 1000 / session.history[-1].private_metrics["clip_norm"]
        close(found, expected[entry] / 0.8, 1e-4)
    assert session.privacy_report().clip_norm == pytest.approx(math.exp(-0.6), rel=0.01)


def test_an_aggregator_takes_a_client_to_be_in_every_round():
    aggregator = fdl.Aggregator(Point(), privacy=correlated(), clients_per_round=2, rounds=3)
    for _ in range(3):
        aggregator.step()
    assert aggregator.epsilon == pytest.approx(gaussian_epsilon(2 / np.linalg.norm(matrix(SMALL, 3).sum(1)), 1, 1))
    with pytest.raises(fdl.BudgetError):
        aggregator.step()


def test_a_site_pays_once_for_the_coordinators_event(monkeypatch):
    shape = RunShape(population=10, clients_per_round=2, rounds=20, watched=True)
    coordinator = make_plan(Point(), shape, correlated(correlated=fdl.BLT(), noise_multiplier=None, epsilon=2.0))
    monkeypatch.setattr(blt, "optimised", lambda *pattern: SMALL)
    site = make_plan(Point(), shape, coordinator.offer())
    assert (site.pays_ahead, site.turns(3, 20), site.turn_cost(3, None)) == (True, 1, (coordinator.event, 1))


def test_refusals(opened, tmp_path):
    (tmp_path / "notes").write_text("not a key")
    for make, reason in [
        (lambda: correlated(sampling="poisson"), "kept apart"),
        (lambda: correlated(hosvd=fdl.HOSVD()), "independent"),
        (lambda: correlated(correlated=True), "instance of BLT"),
        (lambda: fdl.BLT(decays=(0.5,)), "as many scales"),
        (lambda: fdl.BLT(decays=(1.1,), scales=(0.5,)), "decays"),
        (lambda: fdl.BLT(decays=(0.5, 0.5), scales=(0.6, 0.6)), "at most 1"),
        (lambda: idle(rounds=10**6), "at most 100,000"),
        (lambda: fdl.Aggregator(Point(), privacy=correlated(), clients_per_round=2), "give rounds="),
        (lambda: opened(noise_key=None), "give noise_key="),
        (lambda: opened(noise_key=tmp_path / "run" / "inner" / "key"), "outside run_dir"),
        (lambda: opened(run_dir=None), "serves only"),
        (lambda: opened(noise_key=tmp_path / "notes").step(), "does not hold a key"),
    ]:
        with pytest.raises(fdl.FedDLError, match=reason):
            make()

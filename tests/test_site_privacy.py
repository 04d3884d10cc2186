"""A site holds a coordinator to its own privacy settings, and keeps its own ledger."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import httpx
import pytest
import torch
from federating import in_background, results, threaded, troubled
from support import Point, Push, gaussian_epsilon, pushing

import feddl_torch as fdl
from feddl_torch.network.coordinator import RemoteFederation
from feddl_torch.network.link import Link
from feddl_torch.network.messages import Offer
from feddl_torch.privacy.accounting import GaussianEvent
from feddl_torch.storage.site import FolderBook

pytestmark = [troubled, threaded]
DATA = pushing([1, 0], 8)
ALONE = {"sites": ["ant"]}


def central(**options):
    return fdl.CentralDP(**{"clip_norm": 1} | options)


def local(**options):
    return fdl.LocalDP(**{"clip_norm": 1} | options)


def record(**options):
    return fdl.RecordDP(**{"clip_norm": 1} | options)


def run_alone(network, offered, rounds=2, data=DATA, **site):
    session = network.session(ALONE, privacy=offered, rounds=rounds)
    in_background(session.run)
    return network.join("ant", data, **site).result(30).report


@pytest.mark.parametrize(
    ("offered", "own", "complaint"),
    [
        (None, central(epsilon=9), "its run has no DP"),
        (central(epsilon=1), local(epsilon=9), "has CentralDP, and this site asks for LocalDP"),
        (central(epsilon=1), record(epsilon=9), "asks for RecordDP"),
        (fdl.DistributedDP(clip_norm=1, epsilon=1), central(epsilon=9), "has DistributedDP"),
        (record(epsilon=1), central(epsilon=9), "asks for CentralDP"),
        (local(epsilon=1, adjacency="zero"), local(epsilon=9), "adjacency='zero'"),
        (local(epsilon=1, clip_norm=2), local(epsilon=1), "its clip_norm is 2"),
        (local(epsilon=1, clip_norm="auto"), local(epsilon=1), "its clip_norm adapts"),
        (local(epsilon=1.01), local(epsilon=1), "past its budget of epsilon=1"),
        (local(epsilon=1, delta=1e-3), local(epsilon=1), "past its budget of epsilon=1 at delta=1e-05"),
        (local(epsilon=1), local(epsilon=1, delta=1e-9), "at delta=1e-09"),
        (local(noise_multiplier=0), local(epsilon=1e6), "past its budget"),
        (local(noise_multiplier=1.99), local(noise_multiplier=2), "noise is less"),
        (local(noise_multiplier=1), local(noise_std=2.1), "noise is less"),
        (central(noise_multiplier=1), central(epsilon=1), "past its budget"),
        (
            central(noise_multiplier=3.5),
            central(noise_multiplier=6, correlated=fdl.BLT(decays=(0.5,), scales=(0.5,))),
            "noise is less",
        ),
        (record(epsilon=3), record(epsilon=2), "past its budget"),
        (record(noise_multiplier=1), record(noise_multiplier=1.1), "noise is less"),
    ],
)
def test_a_site_refuses_less_than_its_own_privacy_before_it_joins(offered, own, complaint, network):
    in_background(network.session(privacy=offered, rounds=2).run)
    with pytest.raises(fdl.SettingError, match=f"offers less privacy.*{complaint}"):
        network.join("ant", DATA, privacy=own).result(30)
    assert network.state("ant")["reason"] == "privacy"
    assert network.clients._remote._hub.sites[0].declared is None


@pytest.mark.parametrize(
    ("offered", "own"),
    [
        (local(epsilon=1), central(epsilon=1)),
        (local(epsilon=1, clip_norm=0.5), local(epsilon=2, adjacency="zero")),
        (local(noise_multiplier=3), local(noise_std=6)),
        (record(epsilon=1), None),
    ],
)
def test_a_site_accepts_as_much_or_more(offered, own, network):
    assert 0.9 < run_alone(network, offered, privacy=own).epsilon < 2.1


@pytest.mark.parametrize(
    ("offered", "own", "complaint"),
    [
        ({}, {"secure_aggregation": fdl.SecureAggregation()}, "no secure aggregation"),
        (
            {
                "privacy": fdl.DistributedDP(clip_norm=1, epsilon=1),
                "secure_aggregation": fdl.SecureAggregation(max_colluding=0),
            },
            {"privacy": fdl.DistributedDP(clip_norm=1, epsilon=1)},
            "0 colluders",
        ),
        (
            {"secure_aggregation": fdl.SecureAggregation(max_colluding=0)},
            {"secure_aggregation": fdl.SecureAggregation(max_colluding=0, max_dropout=0)},
            "sums of 2 sites",
        ),
        (
            {"privacy": central(epsilon=1), "clients_per_round": 1},
            {"privacy": central(epsilon=1, sampling="rotate")},
            "secret cohorts",
        ),
    ],
)
def test_a_site_refuses_a_weaker_sum_or_secrecy_that_it_does_not_believe_in(offered, own, complaint, network):
    in_background(network.session({"secret_traffic": True}, **offered).run)
    with pytest.raises(fdl.SettingError, match=complaint):
        network.join("ant", DATA, **own).result(30)


@pytest.mark.parametrize("mode", [local, record])
def test_a_budget_covers_all_runs_in_a_sites_folder(mode, network, tmp_path):
    site = {"privacy": mode(epsilon=gaussian_epsilon(2, 1, 5)), "run_dir": tmp_path / "ant"}
    run_alone(network, mode(noise_multiplier=2), **site)
    report = run_alone(network, mode(noise_multiplier=2), **site)
    assert report.epsilon == pytest.approx(gaussian_epsilon(2, 1, 4))
    assert "all 2 runs" in str(report)
    with pytest.raises(fdl.SettingError, match=r"past its budget.*of which 4\.7\d+ is spent"):
        run_alone(network, mode(noise_multiplier=2), **site)
    network.crash()
    with pytest.raises(fdl.SettingError, match="One epsilon cannot cover both"):
        run_alone(network, None, run_dir=tmp_path / "ant")


def test_a_site_charges_its_disk_before_it_trains_and_keeps_its_size_to_itself(network, tmp_path, capsys):
    class Checking(Push):
        def loss(self, model, batch):
            print(len((tmp_path / "site-ledger.jsonl").read_text().splitlines()))
            return super().loss(model, batch)

    report = run_alone(network, local(epsilon=1), trainer=Checking(), run_dir=tmp_path)
    # The first is its own trial, of which nothing is sent.
    assert capsys.readouterr().out.split() == ["0", "1", "2"]
    assert report.rounds == 2
    assert network.clients._remote._hub.sites[0].declared.examples == 1


@pytest.mark.parametrize(
    ("damage", "outcome"),
    [
        (lambda lines: [*lines, b'{"charges": [{"cli'], 5),
        (lambda lines: [lines[0], lines[1][:20]], 4),
        (lambda lines: [line.replace(b"\n", b"\r\n") for line in lines], 4),
        (lambda lines: lines[:1], "though 2 were charged"),
        (lambda lines: [lines[0].replace(b"2.0", b"9.0"), lines[1]], "entry 1 of its ledger is damaged"),
        (None, "ledger is missing"),
    ],
)
def test_a_torn_entry_is_spent_and_other_damage_is_refused(damage, outcome, network, tmp_path):
    offered, ledger = local(noise_multiplier=2), tmp_path / "site-ledger.jsonl"
    run_alone(network, offered, run_dir=tmp_path)
    ledger.write_bytes(b"".join(damage(ledger.read_bytes().splitlines(True)))) if damage else ledger.unlink()
    if isinstance(outcome, str):
        with pytest.raises(fdl.StorageError, match=outcome):
            run_alone(network, offered, run_dir=tmp_path)
    else:
        assert run_alone(network, offered, run_dir=tmp_path).epsilon == pytest.approx(gaussian_epsilon(2, 1, outcome))


@pytest.mark.parametrize("copy", ["whole", "absent", "damaged"])
def test_a_damaged_line_that_stands_for_many_turns_is_mended_or_refused(copy, tmp_path):
    costs = [(GaussianEvent(2.0, 0.5), 1), (GaussianEvent(2.0, 0.5), 20)]
    with closing(FolderBook(tmp_path)) as book:
        book.append(costs[0]), book.append(costs[1])
    with closing(FolderBook(tmp_path)) as book:
        book.note("CentralDP", "a later run", 0)
    ledger, site = tmp_path / "site-ledger.jsonl", tmp_path / "site.json"
    whole, saved = ledger.read_bytes(), json.loads(site.read_text())
    ledger.write_bytes(whole[:-1])
    if copy == "whole":
        with closing(FolderBook(tmp_path)) as book:
            assert (book.costs, book.torn, ledger.read_bytes()) == (costs, False, whole)
        return
    last = saved.pop("last", "")
    site.write_text(
        json.dumps(saved | ({"last": last.replace('"times": 20', '"times": 2')} if copy == "damaged" else {}))
    )
    with pytest.raises(fdl.StorageError, match="though 2 were charged"):
        FolderBook(tmp_path)
    assert ledger.read_bytes() == whole[:-1]


@pytest.mark.parametrize("keeps_ledger", [True, False])
def test_a_site_that_restarts_reports_its_earlier_turns_too(keeps_ledger, network, tmp_path):
    class Dying(Push):
        def loss(self, model, batch):
            if self.context.round == 2:
                raise KeyboardInterrupt
            return super().loss(model, batch)

    site = {"privacy": local(epsilon=2), "run_dir": tmp_path if keeps_ledger else None}
    running = in_background(network.session(ALONE, privacy=local(epsilon=2), rounds=4).run)
    assert isinstance(network.join("ant", DATA, trainer=Dying(), **site).exception(30), KeyboardInterrupt)
    assert network.join("ant", DATA, **site).result(30).report.epsilon == running.result(30)[-1].epsilon
    assert [network.state("ant")[count] for count in ("answered", "missed")] == [3, 1]


def cheat(monkeypatch, change):
    """Make the coordinator say other terms than it follows."""
    honest = RemoteFederation._terms
    monkeypatch.setattr(RemoteFederation, "_terms", lambda self, site: honest(self, site).model_copy(update=change))


@pytest.mark.parametrize("mode", [local, record])
def test_a_coordinator_that_runs_longer_than_it_said_gets_nothing_past_the_budget(mode, network, monkeypatch):
    cheat(monkeypatch, {"rounds": 2})
    own = mode(epsilon=gaussian_epsilon(2, 1, 2) + 0.01)
    report = run_alone(network, mode(noise_multiplier=2), rounds=5, privacy=own)
    assert report.epsilon == pytest.approx(gaussian_epsilon(2, 1, 2))
    assert [network.state("ant")[count] for count in ("answered", "missed")] == [2, 3]


def test_a_site_takes_no_seed_from_a_coordinator_and_is_sent_none(network, monkeypatch):
    offered, models = local(noise_multiplier=2, delta=1e-5, seed=123456789), []
    in_background(network.session(ALONE, privacy=offered).run)
    assert "123456789" not in network.by_hand("ant").get("/run").raise_for_status().text
    cheat(monkeypatch, {"privacy": Offer.of(offered)})
    for _ in range(2):
        session = network.session(ALONE, privacy=offered, seed=0)
        site = network.join("ant", DATA)
        session.run()
        assert site.result(30).report.secret_randomness
        models.append(session.model.w)
    assert not torch.equal(*models)


def test_a_site_says_so_when_the_coordinators_own_noise_is_seeded(network):
    assert not run_alone(network, central(epsilon=1, seed=1)).secret_randomness
    assert run_alone(network, central(epsilon=1)).secret_randomness


def test_a_site_of_a_secure_run_never_sends_an_update_in_the_open(network, monkeypatch):
    cheat(monkeypatch, {"secure": fdl.SecureAggregation()})
    session = network.session()
    sites = network.join_all([DATA] * 3, secure_aggregation=fdl.SecureAggregation())
    session.run()
    results(sites)
    assert not session.model.w.any()


def test_a_site_adds_the_noise_that_the_coordinator_has_accounted_if_that_is_more(network, monkeypatch):
    cheat(monkeypatch, {"privacy": Offer.of(record(noise_multiplier=1, delta=1e-5))})
    assert run_alone(network, record(noise_multiplier=3)).epsilon == pytest.approx(gaussian_epsilon(3, 1, 2))
    cheat(monkeypatch, {"privacy": Offer.of(record(noise_multiplier=4, delta=1e-5))})
    assert run_alone(network, record(noise_multiplier=3)).epsilon == pytest.approx(gaussian_epsilon(4, 1, 2))


def test_a_retry_sends_the_same_noised_bytes_and_is_not_charged_again(network, monkeypatch):
    once, sent = Link._once, []

    def lose_every_other_answer(link, method, path, read, **options):
        if method == "PUT":
            sent.append(b"".join(options["content"]))
            if len(sent) % 2:
                raise httpx.ReadTimeout("lost")
            options["content"] = sent[-1]
        return once(link, method, path, read, **options)

    monkeypatch.setattr(Link, "_once", lose_every_other_answer)
    assert run_alone(network, local(noise_multiplier=2)).rounds == 2
    assert sent[0] == sent[1] != sent[2] == sent[3]


def test_a_site_refuses_its_own_trainer_where_that_would_bypass_dp(network):
    class OwnLoop(Push):
        def train(self, model, data):
            pass

    with pytest.raises(fdl.SettingError, match="overrides train"):
        run_alone(network, record(epsilon=1), trainer=OwnLoop())


@pytest.mark.parametrize("mode", [local, record])
def test_a_trainer_that_always_fails_does_not_join_and_spends_nothing(mode, network, tmp_path):
    with pytest.raises(fdl.ClientError, match="did not join, as a trial of its training failed with RuntimeError"):
        run_alone(network, mode(epsilon=1), data=pushing([1, 2, 3]), run_dir=tmp_path)
    assert not (tmp_path / "site-ledger.jsonl").read_text()


@pytest.mark.parametrize(
    ("own", "model", "complaint"),
    [
        (local(epsilon=1), Point(), "a trial of its training failed"),
        (record(epsilon=1), Point(), "a trial of its training failed"),
        (record(epsilon=1), torch.nn.BatchNorm1d(3), "fix_batchnorm"),
    ],
)
def test_a_site_with_its_own_privacy_fails_its_trial_before_any_contact(own, model, complaint, network, monkeypatch):
    network.serve()
    monkeypatch.setattr(Link, "_once", lambda *_, **__: pytest.fail("the coordinator was contacted"))
    with pytest.raises(fdl.FedDLError, match=complaint):
        network.join("ant", pushing([1, 2, 3]), model=model, privacy=own).result(30)


def test_a_sites_report_says_that_joining_is_not_covered(network):
    assert "whether and when this site joins" in run_alone(network, local(epsilon=1)).not_covered


def test_a_site_never_tries_its_data_on_a_coordinators_weights_outside_a_charged_turn(network, tmp_path, capsys):
    class Telling(Push):
        def loss(self, model, batch):
            print(len((tmp_path / "site-ledger.jsonl").read_text().splitlines()), self.context.round)
            return super().loss(model, batch)

    options = {"privacy": record(epsilon=1), "rounds": 3, "run_dir": tmp_path / "run"}
    session, site = network.session(ALONE, **options), network.join("ant", DATA, trainer=Telling(), run_dir=tmp_path)
    session.step(), session.step()
    network.crash()
    network.session(ALONE | {"port": network.port}, **options).run()
    site.result(30)
    assert set(capsys.readouterr().out.splitlines()) == {"0 1", "1 1", "2 2", "3 3"}


def test_terms_that_are_refused_leave_the_ledger_as_it_was(network, monkeypatch, tmp_path):
    cheat(monkeypatch, {"taken": 10**6, "charged": 10**6})
    with pytest.raises(fdl.SettingError, match="past its budget"):
        run_alone(network, local(epsilon=1), privacy=local(epsilon=1), run_dir=tmp_path)
    assert not (tmp_path / "site-ledger.jsonl").read_text()


def test_where_cohorts_are_secret_all_ledgers_are_alike_from_the_first_round(network, tmp_path):
    session = network.session(
        {"secret_traffic": True}, privacy=central(epsilon=1, seed=0), clients_per_round=1, rounds=3
    )
    sites = [network.join(name, DATA, run_dir=tmp_path / name) for name in network.names]
    session.step()
    ledgers = [json.loads((tmp_path / name / "site-ledger.jsonl").read_text())["charges"] for name in network.names]
    assert ledgers[0] == ledgers[1] == ledgers[2]
    session.run()
    assert {report.epsilon for _, report in results(sites)} == {session.epsilon}


def test_a_large_site_lowers_the_default_delta_and_adds_noise_to_match(network):
    trainer, rows = Push(batch_size=4, max_steps=1), pushing([1, 0], 10**6)
    report = run_alone(network, record(epsilon=1), data=rows, trainer=trainer, privacy=record(epsilon=1))
    assert (report.delta, report.epsilon) == (pytest.approx(10**-6.6), pytest.approx(1, 1e-3))


def test_a_sites_ledger_and_credentials_of_format_1_still_work(network, tmp_path, monkeypatch):
    """These files are never written again. Their token belongs to no real coordinator."""
    stored = shutil.copytree(Path(__file__).with_name("format_1"), tmp_path / "stored")
    shutil.copytree(stored / "credentials", network.folder, dirs_exist_ok=True)
    monkeypatch.setenv("SSL_CERT_FILE", str(network.folder / "authority.pem"))
    report = run_alone(network, local(noise_multiplier=2), run_dir=stored / "site")
    assert report.epsilon == pytest.approx(gaussian_epsilon(2, 1, 4))

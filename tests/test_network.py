"""A run over HTTPS gives what the simulated run gives, in every mode, whoever is late or away."""

import copy
import logging
import socket
import socketserver
import sys
import threading
from dataclasses import replace
from functools import partial

import pytest
import torch
from federating import NAMES, Network, in_background, results, threaded, troubled, until
from support import Point, Push, close, flat, labelled, mlp, push_session, pushing, toy_privacy
from torch import nn

import feddl_torch as fdl
from feddl_torch.network.credentials import Credential, read
from feddl_torch.network.link import Link
from feddl_torch.network.segments import Parcel
from feddl_torch.network.shipping import Cargo
from feddl_torch.network.site import Site
from feddl_torch.storage.checkpoint import pack
from feddl_torch.storage.describing import Describer
from feddl_torch.storage.saved import read_run

pytestmark = threaded
ROWS = [pushing([1, 0], 1), pushing([0, 2], 2), pushing([4, 4], 5)]
# With a colluder allowed for, three sites could lose none.
SECURE = {"secure_aggregation": fdl.SecureAggregation(max_colluding=0)}
NOISE = {"clip_norm": 0.5, "epsilon": 8.0, "seed": 3, "delta": 1e-5}
FIGURES = {"clip_norm": fdl.AutoClip(start=0.2), "train_loss": fdl.PrivateMean(high=3)}
MODES = {
    "plain": {},
    "uniform": {"weighting": "uniform", "clients_per_round": 2},
    "median": {"aggregation": fdl.median},
    "secure": SECURE,
    "secure uniform": {"weighting": "uniform", **SECURE},
    "central": {"privacy": fdl.CentralDP(sampling="rotate", **NOISE), "clients_per_round": 2},
    "aggregate": {"privacy": fdl.CentralDP(clip="aggregate", **NOISE)},
    "central secure": {"privacy": fdl.CentralDP(**NOISE), **SECURE},
    "aggregate secure": {"privacy": fdl.CentralDP(clip="aggregate", **NOISE), **SECURE},
    "local": {"privacy": fdl.LocalDP(**NOISE)},
    "local secure": {"privacy": fdl.LocalDP(adjacency="zero", **NOISE), **SECURE},
    "distributed": {"privacy": fdl.DistributedDP(**NOISE)},
    "figures": {"privacy": fdl.CentralDP(**NOISE | FIGURES, accountant="pld")},
    "figures secure": {"privacy": fdl.CentralDP(**NOISE | FIGURES), **SECURE},
    "figures local": {"privacy": fdl.LocalDP(**NOISE | FIGURES)},
    "figures distributed": {"privacy": fdl.DistributedDP(**NOISE | FIGURES)},
    "figures record": {"privacy": fdl.RecordDP(**NOISE | FIGURES)},
    "figures record secure": {"privacy": fdl.RecordDP(**NOISE | FIGURES), **SECURE},
    "correlated": {"privacy": fdl.CentralDP(correlated=fdl.BLT(), **NOISE), "clients_per_round": 1},
    "record": {"privacy": fdl.RecordDP(**NOISE)},
    "record secure": {"privacy": fdl.RecordDP(**NOISE), **SECURE},
}


def both_ways(network, model, trainer, clients, serving=None, **options):
    options = {"rounds": 3, "seed": 1} | options
    simulated = fdl.Session(copy.deepcopy(model), trainer, clients, **options)
    simulated.run()
    real = fdl.Session(copy.deepcopy(model), trainer, network.serve(segment_bytes=1024, **serving or {}), **options)
    sites = [
        network.join(name, data, model=copy.deepcopy(model), trainer=trainer, privacy=options.get("privacy"))
        for name, data in zip(NAMES, clients, strict=True)
    ]
    real.run()
    return simulated, real, results(sites)


@toy_privacy
@pytest.mark.parametrize("mode", MODES)
def test_each_mode_gives_the_simulated_model_and_epsilons(mode, network):
    model, trainer = mlp(width=40), fdl.ClientTrainer(lr=0.3, batch_size=4)
    simulated, real, sites = both_ways(network, model, trainer, labelled([5, 9, 12]), **MODES[mode])
    assert not torch.equal(flat(real.model), flat(model))
    close(flat(real.model), flat(simulated.model), 1e-4)
    assert real.epsilon == simulated.epsilon
    assert real.history[-1].private_metrics == pytest.approx(simulated.history[-1].private_metrics, abs=1e-3)
    for client, (final, report) in enumerate(sites):
        assert torch.equal(flat(final), flat(real.model))
        assert report.epsilon == pytest.approx(simulated.client_epsilon(client), rel=1e-9)


def test_buffers_ties_and_mixed_types_travel_and_frozen_weights_do_not(network, device):
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.odd = nn.Parameter(torch.ones(3, dtype=torch.bfloat16))
            self.frozen, self.norm = nn.Linear(6, 600).requires_grad_(False), nn.BatchNorm1d(3)
            self.first, self.second = nn.Linear(3, 3), nn.Linear(3, 3)
            self.second.weight = self.first.weight

        def forward(self, inputs):
            return self.second(self.norm(self.first(self.frozen(inputs)[:, :3]))) * self.odd

    trainer, model = fdl.ClientTrainer(batch_size=None), Mixed().to(device)
    simulated, real, sites = both_ways(network, model, trainer, labelled([4, 4, 8]), engine="sequential")
    assert len(Cargo(model).packed) < 200
    for name, expected in simulated.model.state_dict().items():
        torch.testing.assert_close(real.model.state_dict()[name], expected)
        assert torch.equal(sites[0].model.state_dict()[name], real.model.state_dict()[name])
    assert real.model.norm.num_batches_tracked == 3


def test_host_buffers_do_not_follow_the_default_device():
    def made():
        parcel = Parcel(Cargo(model).pack(model), 1024)
        return b"".join(parcel.pieces(0)), pack({"w": model.w}), list(Describer()("table", table))

    model, table = Point(7), torch.arange(3).numpy()
    with torch.device("meta"):
        elsewhere = made()
    assert elsewhere == made()


@toy_privacy
def test_bfloat16_updates_are_clipped_after_decoding(network):
    # In bfloat16 the first row is rounded up, and past the clip norm.
    rows = [pushing([1.004, 0]), pushing([0, 0.3]), pushing([0, 0])]
    session = network.session({"bfloat16": True}, privacy=fdl.CentralDP(clip_norm=1.005, noise_multiplier=0))
    sites = network.join_all(rows)
    session.run()
    close(3 * flat(session.model), [1.005, float(torch.tensor(0.3).bfloat16())], 1e-6)
    results(sites)


@toy_privacy
@pytest.mark.parametrize("secret", [False, True])
def test_amplification_is_claimed_only_when_traffic_is_asserted_to_be_secret(secret, network):
    options = {"privacy": fdl.CentralDP(clip_norm=1, noise_multiplier=2), "clients_per_round": 1, "rounds": 6}
    session, sites = network.session({"secret_traffic": secret}, **options), network.join_all(ROWS)
    session.run()
    options["privacy"] = fdl.CentralDP(clip_norm=1, noise_multiplier=2, sampling="poisson" if secret else "rotate")
    simulated = push_session(ROWS, **options)
    simulated.run()
    assert session.privacy_report().sample_rate == (1 / 3 if secret else 1)
    assert [report.epsilon for _, report in results(sites)] == [simulated.epsilon] * 3 == [session.epsilon] * 3
    assert (network.state("ant")["answered"] is None) == secret


@toy_privacy
def test_a_coordinator_logs_no_request_and_leaves_other_servers_logs_alone(network, caplog):
    caplog.set_level(logging.INFO)
    privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=2)
    session = network.session({"secret_traffic": True}, privacy=privacy, clients_per_round=2, rounds=3)
    sites = network.join_all(ROWS)
    session.run()
    results(sites)
    logging.getLogger("uvicorn.access").info("another server")
    # The sites are in this process, and httpx is theirs.
    assert [record.message for record in caplog.records if record.name != "httpx"] == ["another server"]


@toy_privacy
def test_sites_that_pass_validation_share_their_metrics_after_the_commit(network, tmp_path):
    class Scored(Push):
        def evaluate(self, model, data):
            committed = read_run(tmp_path / "run").state["server"]["model"]["w"]
            return {"first": float(data[0][0][0]), "committed": float(torch.equal(committed, model.w))}

    privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=1)
    session = network.session(rounds=2, privacy=privacy, run_dir=tmp_path / "run")
    sites = [
        network.join(name, data, trainer=Scored(), validation=None if name == "bee" else data)
        for name, data in zip(NAMES, ROWS, strict=True)
    ]
    last = session.run()[-1]
    assert last.client_metrics == {0: {"first": 1, "committed": 1}, 2: {"first": 4, "committed": 1}}
    assert last.metrics == {"validation_first": (1 + 4 * 5) / 6, "validation_committed": 1}
    saved = read_run(tmp_path / "run")
    assert saved.history == session.history
    assert "validation" in str(saved.privacy_report())
    assert ["validation" in str(report) for _, report in results(sites)] == [True, False, True]


class Waiting(Push):
    """A site with this trainer begins only once `go` is set."""

    begun = go = None


@pytest.fixture
def waiting(monkeypatch):
    def train(site, task):
        if isinstance(site._trainer, Waiting):
            Waiting.begun.set()
            Waiting.go.wait(30)
        return at_once(site, task)

    at_once, Waiting.begun, Waiting.go = Site._train, threading.Event(), threading.Event()
    monkeypatch.setattr(Site, "_train", train)
    yield Waiting(lr=1.0, batch_size=None)
    Waiting.go.set()


@troubled
def test_a_late_site_is_a_dropout_and_takes_part_again(network, waiting):
    session = network.session({"deadline": 1}, rounds=2, privacy=fdl.CentralDP(clip_norm=10, noise_multiplier=0))
    sites = [*network.join_all(ROWS[:2]), network.join("cat", ROWS[2], trainer=waiting)]
    session.step()
    close(flat(session.model), [1 / 3, 2 / 3])
    Waiting.go.set()
    network.clients._remote._hub.deadline = 30
    session.step()
    close(flat(session.model), [6 / 3, 8 / 3])
    assert [network.state("cat")[count] for count in ("answered", "missed")] == [1, 1]
    results(sites)


@troubled
def test_a_slow_site_is_awaited_for_its_heartbeats_and_a_silent_one_is_not(network, waiting):
    session = network.session({"patience": 1})
    sites = [network.join("ant", ROWS[0]), network.join("bee", ROWS[1], trainer=waiting)]
    running, silent = in_background(session.run), network.by_hand("cat")
    until(lambda: silent.join() and Waiting.begun.is_set())
    until(lambda: network.state("cat")["state"] == "silent")
    threading.Event().wait(0.5)
    assert network.state("bee")["state"] == "working"
    Waiting.go.set()
    running.result(20)
    close(flat(session.model), [1 / 3, 4 / 3])
    results(sites)


@troubled
def test_no_round_is_charged_while_too_few_sites_are_online(network):
    privacy = fdl.CentralDP(clip_norm=1, epsilon=1)
    session = network.session({"wait": 0.3, "deadline": 0.1}, privacy=privacy)
    network.by_hand("ant").close()
    with pytest.raises(fdl.NetworkError, match=r"2 of 3 sites must be online, and ant, bee, cat are absent"):
        session.run()
    assert session.epsilon == 0


@troubled
def test_the_first_round_begins_without_some_sites_once_the_wait_is_over(network):
    session, sites = network.session({"wait": 60, "patience": 0.5}), network.join_all(ROWS[:2])
    remote = network.clients._remote
    session._announce()
    until(lambda: network.state("ant")["state"] == network.state("bee")["state"] == "online")
    remote._attendance._options = replace(remote._options, wait=0.1, deadline=600)
    in_background(session.run).result(20)
    close(flat(results(sites)[0].model), [1 / 3, 4 / 3])


@troubled
def test_a_deadline_that_nobody_meets_does_not_use_up_the_run(network):
    session = network.session({"sites": ["ant"], "deadline": 0.3}, rounds=9)
    running, slow = in_background(session.run), network.by_hand("ant").join()
    until(lambda: slow.task()["round"] == 3)
    with pytest.raises(fdl.NetworkError, match=r"3 rounds in a row.*deadline=0\.3"):
        running.result(20)
    assert session.round == 3


@troubled
@pytest.mark.parametrize(("mode", "rounds"), [("plain", 3), ("local", 3), ("correlated", 3), ("poisson", 6)])
def test_under_secret_traffic_fruitless_rounds_stop_the_run_unless_cohorts_are_secret(mode, rounds, network):
    def declining(name):
        site = network.by_hand(name).join()
        while True:
            site.decline(site.task())

    # Whoever this seed draws, some site has a turn in each of the first three rounds.
    poisson = {"privacy": fdl.CentralDP(**NOISE), "clients_per_round": 2}
    session = network.session({"secret_traffic": True}, rounds=6, **MODES.get(mode, poisson))
    for name in NAMES:
        in_background(declining, name)
    assert isinstance(in_background(session.run).exception(30), fdl.NetworkError) == (rounds == 3)
    assert session.round == rounds


@troubled
def test_secure_sums_that_always_abort_do_not_use_up_the_run(network):
    fdl.issue_credentials(network.folder, revoke=["cat"])
    session = network.session({"min_sites": 2}, rounds=9, secure_aggregation=fdl.SecureAggregation())
    sites = network.join_all(ROWS[:2])
    with pytest.raises(fdl.NetworkError, match="3 rounds in a row"):
        session.run()
    assert [record.aborted for record in session.history] == [True] * 3
    network.clients.close()
    results(sites)


@troubled
@pytest.mark.parametrize("steps", [10, 10**9])
def test_a_site_that_declares_more_than_its_budget_allows_stops_nobody_else(steps, network):
    session = network.session(rounds=4, privacy=fdl.RecordDP(clip_norm=1, epsilon=2))
    sites = network.join_all(ROWS[:2])
    running, cat = in_background(session.run), network.by_hand("cat").join(examples=5, batch_size=5)
    cat.task()
    cat = network.by_hand("cat", instance="2").join(examples=5, batch_size=5, steps=steps)
    task = cat.task()
    assert task["kind"] == "finish"
    cat.decline(task)
    assert len(running.result(30)) == 4
    assert [report.epsilon for _, report in results(sites)] == [session.epsilon] * 2 == [pytest.approx(2, 1e-3)] * 2


@troubled
@pytest.mark.parametrize("mode", ["plain", "secure", "local", "record"])
def test_an_error_in_a_trainer_stays_at_its_site(mode, network):
    class Failing(Push):
        def loss(self, model, batch):
            if self.context.round == 2:
                raise ValueError("the row of a patient")
            return super().loss(model, batch)

    session = network.session(rounds=2, **MODES[mode])
    sites = [*network.join_all(ROWS[:2]), network.join("cat", ROWS[2], trainer=Failing(lr=1.0))]
    with pytest.warns(fdl.FedDLWarning) as warned:
        session.run()
    assert sum("the row of a patient" in str(each.message) for each in warned) == 1
    # A site that adds its own noise must not tell on its data by silence.
    assert network.state("cat")["answered"] == 1 + (mode in ("local", "record"))
    if mode in ("plain", "secure"):
        close(flat(session.model), [21 / 8 + 1 / 3, 24 / 8 + 4 / 3])
    results(sites)


@troubled
@pytest.mark.parametrize("mode", ["plain", "local", "distributed", "record"])
def test_sites_ride_out_a_restart_of_the_coordinator(mode, network, tmp_path):
    options = {"rounds": 4, "run_dir": tmp_path / "run", **MODES[mode]}
    session = network.session(**options)
    sites = network.join_all(ROWS, privacy=options.get("privacy"))
    session.step(), session.step()
    network.crash()
    resumed = network.session({"port": network.port}, **options)
    assert resumed.round == 2
    resumed.run()
    for client, (model, report) in enumerate(results(sites)):
        assert torch.equal(flat(model), flat(resumed.model))
        assert report.epsilon == pytest.approx(resumed.client_epsilon(client))
    if mode == "plain":
        close(flat(resumed.model), [4 * 21 / 8, 4 * 24 / 8])


def test_a_finished_run_serves_its_model_again_but_not_to_another_roster(network, tmp_path):
    session, sites = network.session(run_dir=tmp_path / "run"), network.join_all(ROWS)
    session.run()
    results(sites)
    with pytest.raises(fdl.SettingError, match="sent the final model"):
        session.step()
    again, sites = network.session(run_dir=tmp_path / "run"), network.join_all(ROWS)
    again.run()
    close(flat(results(sites)[0].model), [21 / 8, 24 / 8])
    with pytest.raises(fdl.SettingError, match=r"another run: its clients\.sites"):
        network.session({"sites": NAMES[::-1]}, run_dir=tmp_path / "run")
    with pytest.raises(fdl.SettingError, match=r"another run: its clients\.sites"):
        push_session(ROWS, run_dir=tmp_path / "run")


def test_sites_evaluate_and_keep_the_average_but_train_from_the_last_model(network):
    class Seeing(Push):
        def evaluate(self, model, data):
            return {"first": float(model.w[0])}

    session = network.session({"sites": ["ant"]}, rounds=3, average_decay=1)
    site = network.join("ant", ROWS[0], trainer=Seeing(lr=1.0), validation=ROWS[0])
    assert [record.metrics["validation_first"] for record in session.run()] == [1, 1.5, 2]
    assert (session.model.w.tolist(), site.result(20).model.w.tolist()) == ([3, 0], [2, 0])


def test_leaving_the_with_block_ends_a_run_early(network):
    with network.serve() as clients:
        session, sites = push_session(clients, rounds=9), network.join_all(ROWS)
        session.step()
    close(flat(results(sites)[2].model), [21 / 8, 24 / 8])
    with pytest.raises(ConnectionRefusedError):
        network.connect()


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda model: model.__setitem__(2, nn.Linear(24, 4)), r"2.weight is torch.float32 \(4, 24\) here"),
        (lambda model: model.__setitem__(1, nn.ReLU()), r"layer '1' is ReLU\(\) here, and Tanh\(\) there"),
        (lambda model: model[0].weight.add_(1e-6), "0.weight is frozen, with values"),
        (lambda model: model[0].requires_grad_(True), "0.weight is torch.float32"),
        (lambda model: setattr(model[1], "eps", 1), r"Tanh\(eps=1\) here"),
        (lambda model: model.double(), "torch.float64"),
    ],
)
def test_a_site_with_another_model_is_told_so_and_the_operator_too(change, complaint, network):
    model = mlp()
    model[0].requires_grad_(False)
    change(other := copy.deepcopy(model))
    session = network.session(model=model)
    running = in_background(session.run)
    with pytest.raises(fdl.SettingError, match=complaint):
        network.join("ant", ROWS[0], model=other).result(20)
    with pytest.raises(fdl.FedDLWarning, match="ant stays out, as its model or frozen weights differ"):
        running.result(20)
    assert network.state("ant")["reason"] == "model"


@pytest.mark.parametrize(
    ("layer", "setting", "ours", "theirs"),
    [
        (partial(nn.TransformerEncoderLayer, 8, 2, 8), "activation", "relu", "gelu"),
        (partial(nn.LSTM, 2, 2, 2), "dropout", 0.0, 0.5),
        (nn.Upsample, "scale_factor", 2.0, 4.0),
        (nn.Hardtanh, "max_val", 1, 6),
        (nn.ELU, "alpha", 1.0, 0.1),
    ],
)
def test_the_settings_of_torchs_layers_are_compared(layer, setting, ours, theirs):
    here, there = (Cargo(nn.Sequential(Point(), layer(**{setting: value}))) for value in (ours, theirs))
    with pytest.raises(fdl.SettingError, match=f"{setting}={ours}.* here.*{setting}={theirs}"):
        here.refuse_other(there.description())


@pytest.mark.parametrize(
    ("serving", "options", "complaint"),
    [
        ({}, {"dropout_rate": 0.1}, "real sites have their own"),
        ({}, {"validation_clients": ROWS}, r"join\(validation="),
        ({}, {"secure_aggregation": fdl.SecureAggregation(masks=False)}, "only for simulations"),
        ({"bfloat16": True}, SECURE, "cannot take bfloat16"),
        ({}, {"privacy": fdl.CentralDP(clip_norm=1, epsilon=1, sampling="poisson")}, "traffic shows who is drawn"),
        ({"sites": ["ant", "dog"]}, {}, "different sites of the roster"),
        ({"sites": "ant"}, {}, "list of names"),
        ({"min_sites": 4}, {}, "more than the 3 sites"),
        ({"host": ""}, {}, "host is empty"),
        ({"certificate": __file__}, {}, "not a certificate and its key"),
    ],
)
def test_what_cannot_work_with_real_sites_is_refused_at_once(serving, options, complaint, network):
    with pytest.raises(fdl.SettingError, match=complaint):
        network.session(serving, **options)


def test_the_coordinator_listens_on_loopback_alone_and_names_a_port_in_use(network):
    clients = network.serve()
    assert clients._remote.listener._socket.getsockname()[0] == "127.0.0.1"
    with pytest.raises(fdl.NetworkError, match="name another port"):
        network.serve(port=network.port)
    with pytest.raises(fdl.SettingError, match="url must be like https"):
        fdl.join(f"http://127.0.0.1:{network.port}", Point(), Push(), ROWS[0], credentials=network.file("ant"))
    network.crash()
    with pytest.raises(fdl.NetworkError, match=r"could not be reached for 0\.1 seconds"):
        network.join("ant", ROWS[0], wait=0.1).result(20)


@pytest.mark.parametrize(
    ("name", "value"),
    [("no_proxy", "fd00::/8"), ("all_proxy", "socks5://127.0.0.1:1"), ("https_proxy", "ftp://127.0.0.1:1")],
)
def test_a_proxy_variable_that_cannot_be_used_is_named(name, value, network, monkeypatch):
    monkeypatch.setenv("no_proxy", "localhost")
    monkeypatch.setenv(name, value)
    monkeypatch.setitem(sys.modules, "socksio", None)
    with pytest.raises(fdl.SettingError, match=name):
        Link("https://127.0.0.1:1", read(Credential, network.file("ant")), 0)


def test_a_site_works_through_a_proxy_that_cuts_its_connections(tmp_path, monkeypatch):
    """Each connection dies after 20 kB, so the update arrives only if the segments that were whole stay so."""
    network, connections = Network(tmp_path, ["ant"]), []

    def relay(source, sink):
        passed = 0
        try:
            while passed < 20_000 and (data := source.recv(1500)):
                sink.sendall(data)
                passed += len(data)
            source.shutdown(socket.SHUT_RDWR), sink.shutdown(socket.SHUT_RDWR)
        except OSError:
            pass

    class Tunnel(socketserver.BaseRequestHandler):
        def handle(self):
            connections.append(self.request.recv(4096))
            with socket.create_connection(("127.0.0.1", network.port)) as coordinator:
                self.request.sendall(b"HTTP/1.1 200 OK\r\n\r\n")
                in_background(relay, coordinator, self.request)
                relay(self.request, coordinator)

    row = torch.randn(15_000)
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        in_background(proxy.serve_forever, 0.01)
        monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{proxy.server_address[1]}")
        monkeypatch.setenv("no_proxy", "")
        session = network.session({"segment_bytes": 8000}, model=Point(15_000))
        site = network.join("ant", pushing(row.tolist()), model=Point(15_000))
        session.run()
        assert torch.equal(flat(site.result(20).model), row)
        proxy.shutdown()
    assert len(connections) > 6
    assert connections[0].startswith(f"CONNECT 127.0.0.1:{network.port}".encode())

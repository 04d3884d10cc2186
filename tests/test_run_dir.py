"""A run folder resumes the same run exactly, refuses any other, and never forgets what was spent."""

import json
import math
import shutil
import time
from argparse import Namespace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    Point,
    Push,
    Unguarded,
    close,
    flat,
    gaussian_epsilon,
    labelled,
    mlp,
    push_session,
    pushing,
    toy_privacy,
)
from torch import nn

import feddl_torch as fdl
from feddl_torch.storage.checkpoint import pack
from feddl_torch.storage.describing import digest
from feddl_torch.storage.saved import read_run

pytestmark = toy_privacy
NOISE = {"clip_norm": 0.5, "epsilon": 8.0, "seed": 987654321}


def convolutional():
    model = nn.Sequential(
        nn.Conv2d(3, 32, 3), nn.Tanh(), nn.Conv2d(32, 32, 3), nn.Flatten(), nn.Dropout(), mlp(128, 64)
    )
    return model.to(memory_format=torch.channels_last)


class Halved(fdl.ClientTrainer):
    def loss(self, model, batch):
        return F.cross_entropy(model(batch[0].bfloat16()).float(), batch[1])


CASES = {
    "no DP": {"model": lambda: nn.Sequential(nn.BatchNorm2d(3), convolutional()), "dropout_rate": 0.2},
    "bfloat16": {"model": lambda: convolutional().bfloat16(), "trainer": Halved(lr=0.001, batch_size=8)},
    "HOSVD": {"privacy": fdl.CentralDP(hosvd=fdl.HOSVD(rank=2), **NOISE)},
    "local": {"privacy": fdl.LocalDP(**NOISE), "secure_aggregation": fdl.SecureAggregation()},
    "distributed": {"privacy": fdl.DistributedDP(**NOISE)},
    "record": {"privacy": fdl.RecordDP(**NOISE)},
}


def session_in(folder, model=convolutional, trainer=None, start=0, sizes=(1, 2, 3, 5, 8, 20) * 5, **options):
    torch.manual_seed(0)
    clients = labelled(sizes, (3, 6, 6))
    torch.manual_seed(start)
    defaults = {"rounds": 6, "clients_per_round": 8, "seed": 1, "test_data": clients[-1], "eval_every": 2}
    defaults["server_optimizer"] = lambda parameters: torch.optim.Adam(parameters, lr=0.01, fused=True)
    # Tracing would take most of the time of these short sessions. The test of exact resumption uses both engines.
    defaults["engine"] = "sequential"
    trainer = trainer or fdl.ClientTrainer(lr=lambda round: 0.1 / round, batch_size=8)
    return fdl.Session(model(), trainer, clients, run_dir=folder, **defaults | options)


def outcome(session):
    history = [(record.round, record.epsilon, record.metrics, record.aborted) for record in session.history]
    return history, session.privacy_report(), [session.client_epsilon(client) for client in range(30)]


@pytest.mark.parametrize("case", CASES)
def test_a_run_resumed_after_every_round_is_the_uninterrupted_one_bit_for_bit(case, engine, tmp_path, monkeypatch):
    # Narrow steps, so that a cohort needs several.
    monkeypatch.setattr("feddl_torch.engine.widths.working_bytes", lambda device: 400_000)
    whole = session_in(None, engine=engine, **CASES[case])
    whole.run()
    for start in range(6):
        resumed = session_in(tmp_path, start=start, engine=engine, **CASES[case])
        assert resumed.round == start
        resumed.step()
    finished = session_in(tmp_path, start=9, engine=engine, **CASES[case])
    assert finished.run() == resumed.history
    assert outcome(finished) == outcome(whole)
    for name, value in whole.model.state_dict().items():
        found = finished.model.state_dict()[name]
        assert torch.equal(found, value)
        assert (found.dtype, found.stride()) == (value.dtype, value.stride())


def test_an_unseeded_run_keeps_the_seed_that_it_drew(tmp_path):
    session_in(tmp_path / "a", seed=None).step()
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    first, second = (session_in(tmp_path / name, seed=None) for name in "ab")
    first.run(), second.run()
    assert torch.equal(flat(first.model), flat(second.model))


def test_a_run_made_private_by_the_switch_resumes_only_with_the_switch(tmp_path):
    def switched(**options):
        session = push_session([pushing([1, 0])] * 3, rounds=4, run_dir=tmp_path)
        session.DIFFERENTIAL_PRIVACY, session.DP_OPTIONS = True, options
        return session

    first = switched(noiseStd=4.0)
    first.step(), first.step()
    for other in (switched(noiseStd=1.0), push_session([pushing([1, 0])] * 3, rounds=4, run_dir=tmp_path)):
        with pytest.raises(fdl.SettingError, match="holds another run: its privacy"):
            other.run()
        close(other._model.w, [0, 0])
    resumed = switched(noiseStd=4.0)
    assert torch.equal(flat(resumed.model), flat(first.model))
    assert resumed.run()[-1].epsilon == pytest.approx(gaussian_epsilon(2, 1, 4))


def smoothed(amount, **attributes):
    class Smoothed(fdl.ClientTrainer):
        def loss(self, model, batch):
            return F.cross_entropy(model(batch[0]), batch[1], label_smoothing=amount)

    trainer = Smoothed(lr=attributes.pop("lr", lambda round: 0.1 / round))
    own = {"weights": torch.ones(3), "criterion": nn.HuberLoss(), "options": {}}
    own["args"] = Namespace(token="hunter2", dtype=torch.float, seed=987654321)
    vars(trainer).update(own | {"log": f"logs/{time.time()}", "started": time.time()} | attributes)
    return trainer


def small(dropout=0.1, activation=nn.Tanh, width=5, **attributes):
    frozen = nn.Linear(108, width).requires_grad_(False)
    model = nn.Sequential(nn.Flatten(), frozen, activation(), nn.Dropout(dropout), mlp(width))
    vars(model).update({"scaling": {"default": 2.0}, "act": torch.relu, "features": torch.randn(4) * 0} | attributes)
    return model


BASE = {"model": small, "trainer": smoothed(0.1), "privacy": fdl.CentralDP(**NOISE)}
OTHERS = [
    ({"privacy": None}, "privacy is 'CentralDP'"),
    ({"privacy": fdl.LocalDP(**NOISE)}, "privacy is 'CentralDP'"),
    ({"privacy": fdl.CentralDP(**NOISE | {"epsilon": 9})}, "privacy.epsilon is 8.0, and this one's is 9.0"),
    ({"privacy": fdl.CentralDP(**NOISE | {"seed": None})}, "privacy.seed"),
    ({"privacy": fdl.CentralDP(hosvd=fdl.HOSVD(), **NOISE)}, "privacy.hosvd"),
    ({"secure_aggregation": fdl.SecureAggregation()}, "secure_aggregation"),
    ({"rounds": 7}, "rounds"),
    ({"clients_per_round": 9}, "clients_per_round"),
    ({"sizes": [4] * 31}, "clients"),
    ({"sizes": [4] * 30}, "clients' sizes"),
    ({"seed": 2}, "seed"),
    ({"seed": None}, "seed"),
    ({"diagnostics": True}, "diagnostics"),
    ({"dropout_rate": 0.1}, "dropout_rate"),
    ({"server_optimizer": None}, "server_optimizer"),
    ({"server_optimizer": lambda p: torch.optim.Adam(p, lr=0.01, betas=(0.5, 0.9), fused=True)}, "betas"),
    ({"model": lambda: small(width=6)}, "model.1.out_features"),
    ({"model": lambda: small(dropout=0.2)}, "model.3.p"),
    ({"model": lambda: small(activation=nn.ReLU)}, "model.2's class"),
    ({"model": lambda: small().append(nn.Tanh())}, "list of layers"),
    ({"model": lambda: small().requires_grad_()}, "model.1.weight"),
    ({"start": 1}, "frozen with values"),
    ({"trainer": fdl.ClientTrainer()}, "trainer"),
    ({"trainer": smoothed(0.2)}, "trainer.loss.amount"),
    ({"trainer": smoothed(0.1, epochs=2)}, "trainer.epochs"),
    ({"trainer": smoothed(0.1, lr=lambda round: 0.1)}, r"trainer.lr\(2\)"),
    ({"trainer": smoothed(0.1, weights=torch.zeros(3))}, "trainer.weights"),
    ({"trainer": smoothed(0.1, criterion=nn.HuberLoss(delta=2))}, "trainer.criterion.delta"),
    ({"trainer": smoothed(0.1, options={"gamma": 2})}, "trainer.options"),
    ({"trainer": smoothed(0.1, args=Namespace(token="hunter2", dtype=torch.half, seed=987654321))}, "args.dtype"),
    ({"trainer": smoothed(0.1, args=Namespace(token="hunter2", dtype=torch.float, seed=1))}, "args.seed"),
    ({"model": lambda: small(scaling={"default": 4.0})}, "model.scaling.default"),
    ({"model": lambda: small(act=torch.tanh)}, "model.act"),
    ({"model": lambda: small(features=torch.randn(4))}, "model.features"),
]


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "lock"}


@pytest.fixture
def begun(tmp_path):
    session = session_in(tmp_path, **BASE)
    for _ in range(3):
        session.step()
    return session


@pytest.mark.parametrize(("change", "named"), OTHERS)
def test_another_run_is_refused_by_name_and_changes_nothing(change, named, begun, tmp_path):
    before = contents(tmp_path)
    with pytest.raises(fdl.SettingError, match=f"holds another run: its .*{named}"):
        session_in(tmp_path, **BASE | change)
    assert contents(tmp_path) == before
    assert len(begun.run()) == 6


@pytest.mark.filterwarnings("ignore:Training clients one at a time")
def test_the_engine_the_evaluation_and_compiling_may_change(begun, tmp_path):
    changes = {"model": lambda: torch.compile(small(), backend="eager"), "engine": "batched", "eval_every": 1}
    resumed = session_in(tmp_path, **BASE | changes | {"trainer": smoothed(0.1, added_later=1)})
    assert (resumed.round, resumed.epsilon) == (3, begun.epsilon)
    assert torch.equal(flat(resumed.model), flat(begun.model))


def test_without_a_budget_a_run_can_be_made_longer_and_epsilon_composes(tmp_path):
    def run(rounds):
        privacy = fdl.LocalDP(clip_norm=1, noise_multiplier=3)
        return push_session([pushing([1, 0])], privacy=privacy, rounds=rounds, run_dir=tmp_path).run()

    run(2)
    assert run(5)[-1].epsilon == pytest.approx(gaussian_epsilon(3, 1, 5))
    with pytest.raises(fdl.SettingError, match="rounds"):
        run(4)


def edit(folder, name, change):
    file = next(folder.glob(f"{name}.*"))
    changed = change(file.read_bytes())
    file.unlink() if changed is None else file.write_bytes(changed)


def lines(*positions):
    return lambda content: b"".join(content.splitlines(keepends=True)[position] for position in positions)


def flipped(position):
    return lambda content: content[:position] + bytes([content[position] ^ 1]) + content[position + 1 :]


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("ledger", lambda content: None, "ledger is missing"),
        ("ledger", lambda content: b"", "has 0 entries, though 3"),
        ("ledger", lines(0, 1), "has 2 entries, though 3"),
        ("ledger", lines(1, 2), "entry 1 of its ledger"),
        ("ledger", lines(0, 2, 1), "entry 2 of its ledger"),
        ("ledger", lambda content: content.replace(b'"times": 1', b'"times": 0', 1), "entry 1 of its ledger"),
        ("ledger", lambda content: bytes(len(content)), "has 0 entries, though 3"),
        ("ledger", lambda content: content.replace(b"\n", b" "), "entry 1 of its ledger"),
        ("run", lambda content: None, "run.json is damaged or missing"),
        ("run", lambda content: content[:50], "run.json is damaged or missing"),
        ("run", lambda content: content.replace(b'"format": 1', b'"format": 2'), "needs a later"),
        ("run", lambda content: content.replace(b'"privacy.epsilon": 8.0,', b""), "run.json is damaged"),
        ("checkpoint", lambda content: None, "checkpoint is missing"),
        ("checkpoint", lambda content: content[:-1], "checkpoint is damaged"),
        ("checkpoint", flipped(-5000), "checkpoint is damaged"),
        ("checkpoint", flipped(-5), "checkpoint is damaged"),
        ("checkpoint", lambda content: content.replace(b'4.0.bias":', b'4.0.biat":', 1), "checkpoint is damaged"),
    ],
)
def test_damage_is_refused_and_never_resets_epsilon(name, change, cause, begun, tmp_path):
    edit(tmp_path, name, change)
    before = contents(tmp_path)
    with pytest.raises(fdl.StorageError, match=cause):
        session_in(tmp_path, **BASE)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("name", ["run", "ledger", "history"])
@pytest.mark.parametrize(
    "change",
    [
        lambda content: content.replace(b"\n", b"\r\n"),
        lambda content: b"\xef\xbb\xbf" + content,
        lambda content: content + b"\n\n",
        lambda content: content.rstrip(),
    ],
)
def test_files_that_an_editor_has_saved_again_resume_the_same(name, change, begun, tmp_path):
    edit(tmp_path, name, change)
    resumed = session_in(tmp_path, **BASE)
    assert outcome(resumed) == outcome(begun)
    resumed.run()
    assert outcome(session_in(tmp_path, **BASE)) == outcome(resumed)


def test_a_torn_record_counts_as_spent_and_the_run_ends_a_round_sooner(begun, tmp_path):
    edit(tmp_path, "ledger", lambda content: content + content[:25])
    with pytest.warns(fdl.FedDLWarning, match="1 charged round"):
        resumed = session_in(tmp_path, **BASE)
    assert resumed.epsilon > begun.epsilon
    assert read_run(tmp_path).privacy_report().epsilon == resumed.epsilon
    with pytest.warns(fdl.FedDLWarning, match="Stopping after round 5 of 6"):
        history = resumed.run()
    assert 7.99 < resumed.epsilon <= 8
    assert "accuracy" in history[-1].metrics
    assert json.loads((tmp_path / "history.jsonl").read_text().splitlines()[-1])["metrics"] == history[-1].metrics


def test_a_torn_record_of_a_published_round_is_restored_exactly(tmp_path):
    def opened():
        privacy = fdl.RecordDP(clip_norm=1, noise_multiplier=2)
        return push_session([pushing([1, 0])], privacy=privacy, rounds=3, run_dir=tmp_path)

    session = opened()
    session.step()
    session._trainer.epochs = 9
    session.step()
    whole = (tmp_path / "ledger.jsonl").read_bytes()
    edit(tmp_path, "ledger", lambda content: content[:-9])
    assert opened().epsilon == pytest.approx(gaussian_epsilon(2, 1, 10))
    assert (tmp_path / "ledger.jsonl").read_bytes() == whole


def test_a_harmless_difference_can_be_waived_in_run_json(begun, tmp_path):
    edit(tmp_path, "run", lambda content: content.replace(b'"trainer.epochs": 1,', b""))
    assert session_in(tmp_path, **BASE | {"trainer": smoothed(0.1, epochs=2)}).round == 3


def test_loading_the_first_weights_after_a_resume_is_refused_before_the_checkpoint_is_lost(begun, tmp_path):
    resumed = session_in(tmp_path, **BASE)
    resumed.model.load_state_dict(session_in(None, **BASE).model.state_dict())
    with pytest.raises(fdl.SettingError, match="overwritten by the first ones"):
        resumed.run()
    assert torch.equal(flat(session_in(tmp_path, **BASE).model), flat(begun.model))


def test_a_scheduler_on_the_server_optimiser_resumes_with_a_warning(tmp_path):
    def opened():
        made = []
        options = {"server_optimizer": lambda p: made.append(torch.optim.SGD(p, lr=1.0)) or made[0]}
        session = push_session([pushing([1, 0])], rounds=2, run_dir=tmp_path, **options)
        torch.optim.lr_scheduler.LinearLR(made[0])
        return session

    opened().step()
    with pytest.warns(fdl.FedDLWarning, match="scheduler"):
        assert len(opened().run()) == 2


def test_an_older_checkpoint_rolls_back_neither_the_ledger_nor_the_noise(tmp_path):
    def opened():
        privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=2, seed=1)
        return push_session([pushing([0, 0])], privacy=privacy, rounds=3, run_dir=tmp_path)

    session = opened()
    session.step()
    older = (tmp_path / "checkpoint.safetensors").read_bytes()
    session.run()
    edit(tmp_path, "checkpoint", lambda content: older)
    with pytest.warns(fdl.FedDLWarning, match="2 charged round"):
        resumed = opened()
    assert resumed.run()[-1].epsilon == pytest.approx(gaussian_epsilon(2, 1, 5))
    assert not torch.equal(flat(resumed.model), flat(session.model))
    assert [record.round for record in read_run(tmp_path).history] == [1, 2, 3]


def test_a_lost_history_costs_only_its_metrics(begun, tmp_path):
    edit(tmp_path, "history", lambda content: None)
    with pytest.warns(fdl.FedDLWarning, match="lost 2 rounds"):
        resumed = session_in(tmp_path, **BASE)
    assert [(record.round, record.epsilon) for record in resumed.history] == [(k, begun.epsilon) for k in (1, 2, 3)]


def test_the_charge_is_on_disk_before_a_client_is_read_and_the_model_before_it_is_published(tmp_path):
    seen = []
    recorded = Unguarded(seen)

    class Watched:
        def __len__(self):
            return 1

        def __getitem__(self, client):
            recorded.value.append(("client", len(read_run(tmp_path).ledger.entries)))
            return pushing([1, 0])

    session = push_session(Watched(), privacy=fdl.LocalDP(clip_norm=1, epsilon=1), rounds=2, run_dir=tmp_path)
    session.run(lambda record: seen.append(("published", len(read_run(tmp_path).history))))
    assert seen == [("client", 1), ("published", 1), ("client", 2), ("published", 2)]


def test_a_session_that_another_has_overtaken_cannot_write(begun, tmp_path):
    session_in(tmp_path, **BASE).step()
    with pytest.raises(fdl.StorageError, match="another session has written"):
        begun.step()
    assert len(read_run(tmp_path).ledger.entries) == 4
    fdl.export(session_in(tmp_path, **BASE), tmp_path)
    with pytest.raises(fdl.SettingError, match="already holds a model"):
        fdl.export(begun, tmp_path)


def test_a_writer_that_got_past_the_lock_is_noticed(begun, tmp_path):
    edit(tmp_path, "ledger", lambda content: content + content[:25])
    with pytest.raises(fdl.StorageError, match="another session has written"):
        begun.step()


def test_a_private_folder_holds_no_seed_no_diagnostics_and_no_frozen_weights(tmp_path):
    session_in(tmp_path / "seeded", **BASE | {"seed": NOISE["seed"]}).run()
    assert not any(
        b"987654321" in content or b"hunter2" in content for content in contents(tmp_path / "seeded").values()
    )
    session_in(tmp_path, **BASE | {"privacy": fdl.CentralDP(clip_norm=1, epsilon=1)}).run()
    saved = read_run(tmp_path)
    assert list(saved.state["server"]["model"]) == ["4.0.weight", "4.0.bias", "4.2.weight", "4.2.bias"]
    assert "engine" not in saved.state
    assert not any(record.diagnostics for record in saved.history)
    assert {client for entry in saved.ledger.entries for client in entry} == {0}


def test_nested_and_prefixed_secrets_are_hashed_and_either_form_resumes(tmp_path):
    def opened(**changes):
        trainer = Push(lr=1.0)
        vars(trainer).update(secret | ordinary | changes)
        return push_session([pushing([1, 0])], trainer=trainer, rounds=2, run_dir=tmp_path)

    secret = {"tokens": {"hub": "hunter2"}, "token_hub": "hunter2", "apiKeyOld": "hunter2", "seeds": {"a": 987654321}}
    ordinary = {"tokenizer": "bpe", "max_tokens": 128, "keyboard": "qwerty", "pad_token_id": 0}
    opened().step()
    text = (tmp_path / "run.json").read_text()
    assert not any(value in text for value in ("hunter2", "987654321"))
    run = json.loads(text)
    assert {name: run["settings"][f"trainer.{name}"] for name in ordinary} == ordinary
    # As an earlier version wrote them.
    run["settings"] |= {"trainer.token_hub": "hunter2", "trainer.max_tokens": f"hidden {digest([128])}"}
    (tmp_path / "run.json").write_text(json.dumps(run))
    assert opened().round == 1
    for change in ({"token_hub": "other"}, {"max_tokens": 64}):
        with pytest.raises(fdl.SettingError, match="holds another run"):
            opened(**change)


def test_the_ledgers_time_is_not_that_of_the_rounds_start(tmp_path):
    class Slow(Push):
        def loss(self, model, batch):
            time.sleep(0.02)
            return super().loss(model, batch)

    privacy = fdl.CentralDP(clip_norm=1, epsilon=1)
    push_session([pushing([1, 0])], trainer=Slow(), privacy=privacy, run_dir=tmp_path).run()
    ledger, checkpoint = ((tmp_path / name).stat().st_mtime_ns for name in ("ledger.jsonl", "checkpoint.safetensors"))
    assert ledger >= checkpoint


def strictly(text):
    return json.loads(text, parse_constant=lambda name: pytest.fail(f"{name} is not JSON"))


def test_the_history_is_strict_json_even_with_infinite_values(tmp_path):
    push_session([pushing([1, 0])], test_data=pushing([math.nan, 0]), run_dir=tmp_path).run()
    record = strictly((tmp_path / "history.jsonl").read_text())
    assert (record["epsilon"], record["metrics"]) == ("inf", {"loss": "nan"})
    assert read_run(tmp_path).history[0].epsilon == math.inf


@pytest.mark.parametrize(
    ("run_dir", "error"), [("", fdl.SettingError), (3, fdl.SettingError), (__file__, fdl.StorageError)]
)
def test_a_run_dir_that_is_no_folder_is_named(run_dir, error):
    with pytest.raises(error, match=r"run_dir must be|cannot be used"):
        push_session([pushing([1, 0])], run_dir=run_dir)


def test_a_type_that_a_checkpoint_cannot_hold_is_named():
    with pytest.raises(fdl.SettingError, match=r"cannot save a tensor of torch\.complex128"):
        pack({"table": torch.zeros(3, dtype=torch.complex128)})


def test_an_export_loads_strictly_into_the_plain_model(tmp_path):
    def tied():
        model = nn.Sequential(nn.Linear(6, 6), nn.Linear(6, 6), mlp())
        model[1].weight = model[0].weight
        return model

    model, privacy = torch.compile(tied(), backend="eager"), fdl.CentralDP(clip_norm=1, epsilon=2)
    options = {"rounds": 2, "privacy": privacy, "engine": "sequential", "run_dir": tmp_path}
    session = fdl.Session(model, fdl.ClientTrainer(), labelled([3] * 4), **options)
    for _ in range(2):
        session.step()
        weights, report = fdl.export(session, tmp_path)
    plain = tied()
    plain.load_state_dict(load_file(weights))
    assert torch.equal(flat(plain), flat(model))
    assert {"epsilon": session.epsilon, "rounds": 2}.items() <= strictly(report.read_text()).items()
    with pytest.raises(fdl.SettingError, match="already holds a model"):
        fdl.export(push_session([pushing([1, 0])]), tmp_path)


@pytest.mark.filterwarnings("ignore:No plot")
def test_an_export_never_leaves_a_model_beside_a_smaller_epsilon_than_its_own(tmp_path):
    def session(model, **options):
        privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=1)
        return fdl.Session(model, fdl.ClientTrainer(), labelled([3] * 4), rounds=3, privacy=privacy, **options)

    trained = session(mlp(), run_dir=tmp_path)
    trained.step()
    fdl.save_results(trained, tmp_path)
    trained.run()
    fdl.export(trained, tmp_path)
    assert (tmp_path / "privacy.txt").read_text(encoding="utf-8") == f"{trained.privacy_report()}\n"
    with pytest.raises(fdl.SettingError, match="already holds a model"):
        fdl.export(session(trained.model), tmp_path)
    assert fdl.export(trained, tmp_path / "twice") == fdl.export(trained, tmp_path / "twice")


def test_the_keys_of_a_mapping_of_secrets_reach_no_file(tmp_path):
    trainer = fdl.ClientTrainer()
    trainer.api_keys = {"sk-live-123": 5}
    fdl.Session(mlp(), trainer, labelled([3] * 4), rounds=1, run_dir=tmp_path).run()
    settings = (tmp_path / "run.json").read_text()
    assert "api_keys" in settings
    assert "sk-live" not in settings


FORMAT_1 = Path(__file__).with_name("format_1")
STORED = {
    "central": fdl.CentralDP(clip_norm=1.0, epsilon=4.0, hosvd=fdl.HOSVD(rank=1), seed=1),
    "distributed": fdl.DistributedDP(clip_norm=1.0, epsilon=4.0, seed=1),
    "record": fdl.RecordDP(clip_norm=1.0, epsilon=4.0, seed=1),
}


def stored_session(folder, name):
    model, clients = Point(), [pushing([1.0, client], 3 + client) for client in range(4)]
    model.w.data = torch.zeros(1, 2)
    options = {"rounds": 4, "clients_per_round": 2, "test_data": clients[0], "server_optimizer": torch.optim.Adam}
    return push_session(clients, model=model, privacy=STORED[name], seed=1, run_dir=folder, **options)


@pytest.mark.parametrize("name", STORED)
def test_a_folder_of_format_1_opens_whole_and_resumes(name, tmp_path):
    """These folders are never written again: every later version must open them as they are."""
    folder = shutil.copytree(FORMAT_1 / name, tmp_path / name)
    expected = json.loads((FORMAT_1 / "expected.json").read_text())[name]
    session = stored_session(folder, name)
    assert (session.round, session.epsilon) == (2, pytest.approx(expected["epsilon"]))
    assert flat(session.model).tolist() == expected["weights"]
    assert [record.metrics["loss"] for record in session.history] == expected["losses"]
    assert session._server._optimizer.state_dict()["state"][0]["step"] == 2
    assert len(session.run()) == 4
    assert 3.99 < session.epsilon <= 4


def test_annotations_that_name_what_only_a_type_checker_imports_are_not_evaluated(tmp_path):
    def rate(round: Unimported, first=0.1):  # noqa: F821
        return first / round

    class Annotated(torch.optim.SGD):
        def step(self, closure: Unimported = None):  # noqa: F821
            return super().step(closure)

    options = {"trainer": fdl.ClientTrainer(lr=rate), "server_optimizer": lambda parameters: Annotated(parameters, 1)}
    session_in(tmp_path, **options).step()
    assert session_in(tmp_path, **options).round == 1

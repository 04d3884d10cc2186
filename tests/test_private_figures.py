"""The adaptive clip norm and the private loss: what one client can do to a release, and what the noise then is."""

import copy
import json
import math
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from support import Point, Push, close, flat, gaussian_epsilon, labelled, mlp, push_session, pushing, toy_privacy
from torch.utils.data import TensorDataset

import feddl_torch as fdl
from feddl_torch.privacy.encoding import upload_block
from feddl_torch.privacy.modes import make_plan
from feddl_torch.privacy.plan import RunShape
from feddl_torch.report.page import render_page
from feddl_torch.tally import Tally

pytestmark = toy_privacy
UNMASKED = fdl.SecureAggregation(masks=False)
BLANK = TensorDataset(torch.zeros(0, 2))
MODES = {
    "central": (fdl.CentralDP, None),
    "central, secure": (fdl.CentralDP, UNMASKED),
    "local": (fdl.LocalDP, None),
    "local, secure": (fdl.LocalDP, UNMASKED),
    "distributed": (fdl.DistributedDP, UNMASKED),
}
BY_RECORD = {"record": (fdl.RecordDP, None), "record, secure": (fdl.RecordDP, UNMASKED)}
# With these shares a row's bound is 2 / sqrt(1 - 0.36) = 2.5, of which the loss has 1.25 and the bit 2.5 sqrt(0.11).
FIGURES = {
    "clip_norm": fdl.AutoClip(start=2.0, quantile=0.2, share=0.11),
    "train_loss": fdl.PrivateMean(low=1.0, high=5.0, share=0.25),
}
BIT = 2.5 * math.sqrt(0.11)
every_mode = pytest.mark.parametrize("mode", MODES)


class Scored(Push):
    """A row's last value is its loss, and the others are its update."""

    def loss(self, model, batch):
        push = -(batch[0][:, :-1] * model.w).sum(1).mean()
        return push - push.detach() + batch[0][:, -1].mean()


def session_of(mode, clients, options=(), **settings):
    kind, secure = (MODES | BY_RECORD)[mode]
    options = {"trainer": Scored(lr=1.0), "secure_aggregation": secure, **dict(options)}
    return push_session(clients, privacy=kind(**{"noise_multiplier": 0} | FIGURES | settings), **options)


def plan_of(mode, device="cpu", **settings):
    kind, secure = MODES[mode]
    shape = RunShape(population=4, rounds=1, secure=secure)
    return make_plan(Point().to(device), shape, kind(**{"noise_multiplier": 0} | FIGURES | settings))


def released(plan, rows):
    """The sum that is released, if each row goes as a site would send it."""
    plan.charge(None)
    collection = plan.collection(tally := Tally(plan.layout.device), range(4), None)
    tally.losses.update({client: [row[2]] for client, row in enumerate(rows)})
    updates = torch.tensor(rows, device=plan.layout.device).view(-1, 3)[:, :2]
    blocks = [upload_block(plan.layout, updates, [1.0] * len(rows), range(len(rows)))] if rows else []
    for block in collection.encoder.uploads(blocks, range(4)):
        for client, row in zip(block.clients, block.rows(), strict=True):
            collection.reducer.add(plan.upload_block(row.cpu(), 1.0, client))
    return 4 * plan.release(collection.reducer).double().cpu()


@every_mode
@pytest.mark.parametrize(
    ("row", "expected"),
    [
        ([1.1999, 1.5999, 99.0], [1.1999, 1.5999, 1.25, 0, BIT]),
        ([30.0, 40.0, -99.0], [1.2, 1.6, 0, 1.25, -BIT / 4]),
        ([0.0, 0.0, 2.0], [0, 0, 1.25 / 4, 1.25 * 3 / 4, BIT]),
        ([1.0, 0.0, math.nan], [1, 0, 0, 0, BIT]),
        ([math.nan, 0.0, math.nan], [0, 0, 0, 0, 0]),
    ],
)
def test_one_client_moves_the_whole_release_by_at_most_the_sensitivity(mode, row, expected, device):
    others = [[3.0, -1.0, 2.5], [0.1, 0.2, 4.0]]
    for rest in (others, []):
        change = released(plan_of(mode, device), [*rest, row]) - released(plan_of(mode, device), rest)
        close(change, expected, 8e-3 if mode == "distributed" else 1e-5)
    assert change.norm() <= 2.5 * (1.001 if mode == "distributed" else 1)


@pytest.mark.parametrize(("mode", "std"), [("central", 7.5), ("central, secure", 7.5), ("local", 2 * 7.5 * 2)])
def test_every_column_gets_the_noise_of_the_joint_sensitivity(mode, std):
    draws = torch.stack([released(plan_of(mode, noise_multiplier=3, seed=seed), []) for seed in range(250)])
    close(draws.std(0) / std, [1] * 5, 0.08)


def test_distributed_noise_follows_the_norm():
    plan = plan_of("distributed", noise_multiplier=3, seed=0)
    honest = plan.sum_terms.min_survivors - plan.sum_terms.colluders
    plan.adopt({"clip_norm": 200.0})
    draws = torch.stack([released(plan, []) for _ in range(250)])
    close(draws.std(0) / (750 * math.sqrt(4 / honest)), [1] * 5, 0.08)


def test_the_round_is_charged_as_one_event_and_the_update_pays_for_the_figures():
    session = session_of("central", [pushing([1, 1, 1])] * 10, {"clients_per_round": 1}, noise_multiplier=3)
    assert session.privacy_report().noise_std == pytest.approx(3 * 2.5)
    assert session.step().epsilon == pytest.approx(gaussian_epsilon(3, 0.1, 1))
    fixed = session_of("central", [BLANK] * 10, clip_norm=3**0.5, noise_multiplier=None, noise_std=0.6)
    assert fixed.privacy_report().noise_multiplier == pytest.approx(3)


def test_a_trusted_server_bounds_the_loss_that_a_site_sends():
    plan = plan_of("central")
    for columns, expected in [([1e30, 1e30], [1.25 / 2**0.5] * 2), ([math.nan, -5], [0, 0])]:
        reducer = plan.collection(Tally(plan.layout.device), range(4), None).reducer
        reducer.add(plan.upload_block(torch.tensor([0, 0, *columns]), 1.0, 0))
        close(reducer.result()[2:4], expected)
    with pytest.raises(fdl.ProtocolError, match="4 values"):
        plan.upload_block(torch.zeros(5), 1.0, 0)


@every_mode
def test_the_figures_leave_out_blank_clients(mode, engine, device):
    clients = [pushing([1, 0, 2]), pushing([0, 3, 3], 2), pushing([0, 4, 50]), BLANK]
    session = session_of(mode, clients, {"engine": engine, "device": device})
    record = session.step()
    excess = (0.8 - 0.2 - 0.2) / 4
    expected = {"train_loss": 10 / 3, "clip_norm": 2, "clipped_share": 0.8 - excess}
    assert record.private_metrics == pytest.approx(expected, abs=0.01)
    assert session.privacy_report().clip_norm == pytest.approx(2 * math.exp(-4 * excess), rel=0.01)
    close(session.model.w, [1 / 4, 1], 0.01)
    assert not record.diagnostics


@pytest.mark.parametrize("mode", BY_RECORD)
def test_record_level_figures_count_each_example_once_in_each_step(mode, engine, device):
    rows = torch.tensor([[1.0, 0, 2], [0, 3, 3], [0, 4, 50], [math.nan, 0, 1]])
    clients = [TensorDataset(rows), pushing([1, 0, 1], 2), pushing([0, 4, 4], 2), BLANK]
    options = {"engine": engine, "device": device, "trainer": Scored(lr=1.0, epochs=2, batch_size=None)}
    session = session_of(mode, clients, options)
    with pytest.warns(fdl.FedDLWarning, match="NaN"):
        figures = session.step().private_metrics
    excess = (3 * 0.8 - 4 * 0.2) / 8
    assert figures == pytest.approx({"train_loss": 20 / 7, "clip_norm": 2, "clipped_share": 0.8 - excess}, rel=1e-5)
    assert session.privacy_report().clip_norm == pytest.approx(2 * math.exp(-4 * excess), rel=1e-5)
    close(session.model.w, [2 * 3 / 8, 2 * 8 / 8])


def test_record_level_steps_noise_gradient_and_columns_at_the_joint_sensitivity():
    plan = make_plan(Point(), RunShape(population=1, rounds=1), fdl.RecordDP(noise_multiplier=3, seed=0, **FIGURES))
    plan.charge(roster := SimpleNamespace(sizes=lambda clients: {0: 50}, batching=lambda client, size: (5, 400)))
    collection = plan.collection(Tally(plan.layout.device), [0], roster)
    steps = collection.dp_sgd[0]
    gradients = torch.stack([steps.gradient([]).clone() for _ in range(400)])
    close(torch.cat([gradients, torch.stack(steps.noised_columns)], 1).std(0) / (7.5 / 5), [1] * 5, 0.06)
    assert plan.epsilon == pytest.approx(gaussian_epsilon(3, 0.1, 400))
    (upload,) = collection.encoder.uploads([upload_block(plan.layout, torch.zeros(1, 2), [50], [0])], [0])
    close(upload.rows()[0, 2:], torch.stack(steps.noised_columns).mean(0) / 2)


def test_a_masked_sum_carries_the_figures():
    clients = [pushing([1, 0, 2]), pushing([0, 3, 3]), pushing([0, 4, 50]), BLANK]
    masked = session_of("central", clients, {"secure_aggregation": fdl.SecureAggregation()})
    assert masked.step() == session_of("central, secure", clients).step()


def test_the_private_loss_is_the_diagnostic_one_under_no_noise(engine):
    privacy = fdl.CentralDP(clip_norm=1.0, noise_multiplier=0, train_loss=fdl.PrivateMean(high=10))
    options = {"rounds": 2, "privacy": privacy, "diagnostics": True, "engine": engine}
    for record in fdl.Session(mlp(), fdl.ClientTrainer(batch_size=2), labelled([1, 4, 5, 9]), **options).run():
        assert record.private_metrics == {"train_loss": pytest.approx(record.diagnostics["train_loss"], rel=1e-5)}


def test_at_equal_noise_the_private_loss_does_not_change_the_model(engine):
    clients, start, models = labelled([1, 4, 5, 9] * 3), mlp(width=200), []
    for loss in (None, fdl.PrivateMean(high=3)):
        privacy = fdl.CentralDP(clip_norm=0.2, noise_std=0.01, seed=1, train_loss=loss)
        options = {"rounds": 3, "clients_per_round": 6, "privacy": privacy, "engine": engine, "seed": 0}
        fdl.Session(model := copy.deepcopy(start), fdl.ClientTrainer(batch_size=4), clients, **options).run()
        models.append(flat(model))
    close(*models, 1e-6)


@pytest.mark.parametrize("start", [1e-4, 1e4])
def test_the_norm_finds_its_quantile_despite_dropouts_and_a_bad_start_does_no_harm(start):
    clients = [pushing([norm / 100, 0, 1]) for norm in range(1, 201)]
    auto = fdl.AutoClip(start=start, quantile=0.3)
    options = {"rounds": 25, "dropout_rate": 0.3, "seed": 0}
    session = session_of("central", clients, options, clip_norm=auto, noise_multiplier=0.5, seed=0)
    assert session.run()[-1].private_metrics["clip_norm"] == pytest.approx(0.6, rel=0.2)
    assert session.model.w[1].abs() < 0.1


def test_an_empty_noiseless_round_moves_nothing():
    session = session_of("central", [BLANK] * 3)
    assert "train_loss" not in session.step().private_metrics
    assert session.privacy_report().clip_norm == 2


def test_a_failed_round_leaves_the_norm_as_it_was():
    class Fails(Scored):
        def evaluate(self, model, data):
            return {"ratio": 1 / int(not model.w.any())}

    session = session_of("central", [pushing([1, 0, 1])], {"trainer": Fails(), "test_data": pushing([1, 0, 1])})
    with pytest.raises(ZeroDivisionError):
        session.step()
    assert (session.privacy_report().rounds, session.privacy_report().clip_norm) == (1, 2)


@pytest.mark.parametrize("mode", ["central", "local", "distributed", "record"])
def test_the_norm_and_the_figures_resume(mode, tmp_path):
    def opened(folder, **settings):
        clients = [pushing([norm, 1, norm]) for norm in range(8)]
        return session_of(mode, clients, {"rounds": 6, "run_dir": folder}, noise_multiplier=0.1, seed=1, **settings)

    for _ in range(6):
        opened(tmp_path).step()
    whole, resumed = opened(None), opened(tmp_path)
    assert whole.run() == resumed.history
    assert torch.equal(whole.model.w, resumed.model.w)
    with pytest.raises(fdl.SettingError, match=r"privacy\.clip_norm\.quantile"):
        opened(tmp_path, clip_norm=replace(FIGURES["clip_norm"], quantile=0.5))


def test_the_loss_is_in_the_history_the_progress_and_the_reports(tmp_path, capsys):
    options = {"run_dir": tmp_path, "progress": True}
    session = session_of("central", [pushing([1, 0, 2])] * 8, options, noise_multiplier=0.1)
    loss = session.run()[0].private_metrics["train_loss"]
    assert loss != 2
    assert f"train_loss {loss:.4g}" in capsys.readouterr().err
    assert json.loads((tmp_path / "history.jsonl").read_text())["private_metrics"]["train_loss"] == loss
    assert any("noised training loss" in note for note in session.privacy_report().notes)
    assert "Training figures: covered by epsilon" in render_page([tmp_path])


def test_an_aggregator_takes_losses_and_adapts():
    aggregator = fdl.Aggregator(Point(), privacy=fdl.CentralDP(noise_multiplier=0, **FIGURES), clients_per_round=4)
    with pytest.raises(fdl.SettingError, match="each client's loss"):
        aggregator.add({"w": torch.ones(2)})
    with pytest.raises(fdl.SettingError, match="one number"):
        aggregator.add_stacked({"w": torch.ones(2, 2)}, [1, 1], losses=[1.0])
    aggregator.add({"w": torch.tensor([1.0, 0])}, loss=torch.tensor(2.0, requires_grad=True))
    aggregator.add_stacked({"w": torch.tensor([[0, 3.0], [0, 4.0]])}, [1, 1], losses=torch.tensor([3.0, 50.0]))
    aggregator.step()
    assert aggregator.private_metrics == pytest.approx({"train_loss": 10 / 3, "clip_norm": 2, "clipped_share": 0.7})
    close(aggregator.model.w, [1 / 4, 1])


@every_mode
def test_a_site_gets_the_same_event_and_adopts_only_a_sound_norm(mode):
    coordinator = plan_of(mode, noise_multiplier=None, epsilon=3.0, seed=5)
    site = make_plan(Point(), coordinator.shape, coordinator.offer())
    coordinator.post_process(released(coordinator, [[9.0, 9.0, 1.0]]).float())
    site.adopt(coordinator.announcement())
    assert (site.event, site.noise_std) == (coordinator.event, coordinator.noise_std)
    assert site.clip_norm == coordinator.clip_norm != 2
    for bad in ({}, {"clip_norm": math.nan}, {"clip_norm": 0.0}, {"clip_norm": "1"}, {"clip_norm": 1.0, "noise": 0}):
        with pytest.raises(fdl.ProtocolError):
            site.adopt(bad)
    with pytest.raises(fdl.ProtocolError):
        plan_of(mode, clip_norm=1.0).adopt({"clip_norm": 2.0})


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: fdl.CentralDP(clip_norm="auto", noise_std=1.0), "not noise_std"),
        (lambda: fdl.CentralDP(clip_norm="adaptive", epsilon=1.0), "'auto'"),
        (lambda: fdl.CentralDP(clip_norm="auto", epsilon=1.0, clip="aggregate"), "only their mean"),
        (lambda: fdl.RecordDP(clip_norm="auto", noise_std=1.0), "not noise_std"),
        (lambda: fdl.CentralDP(clip_norm=1.0, epsilon=1.0, train_loss=True), "PrivateMean"),
        (lambda: fdl.PrivateMean(low=2, high=2), "high"),
        (lambda: fdl.AutoClip(share=0.5), "share"),
        (lambda: fdl.AutoClip(quantile=1), "quantile"),
    ],
)
def test_refusals(make, reason):
    with pytest.raises(fdl.SettingError, match=reason):
        make()

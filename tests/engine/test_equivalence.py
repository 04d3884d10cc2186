"""The batched engine gives each client the sequential engine's update, up to rounding."""

import copy
from unittest import mock

import numpy as np
import pytest
import torch
from engine_cases import (
    CASES,
    EQUAL_SIZES,
    LazyClients,
    assert_engines_agree,
    assert_updates_close,
    compute_updates,
    create_clients,
    create_text_model,
    create_tokens,
    create_trainer,
    create_wide_model,
)
from support import flat, mlp, toy_privacy
from torch import nn

import feddl_torch as fdl
from feddl_torch.engine.parameters import LowRankParameter, SparseTable

pytestmark = toy_privacy


@pytest.mark.parametrize("sizes", [EQUAL_SIZES, None], ids=["equal", "unequal"])
@pytest.mark.parametrize("name", CASES)
def test_updates_equal_the_sequential_engines(name, sizes, device):
    steps = assert_engines_agree(*CASES[name].create_job(sizes), CASES[name].tolerance, device=device)
    assert max(slots.width for slots in steps) > 1


def compute_model_change(model, trainer, clients, engine, rounds=1, **options):
    session = fdl.Session(copy.deepcopy(model), trainer, clients, rounds=rounds, engine=engine, seed=0, **options)
    session.run()
    assert session.engine == engine.replace("auto", "batched")
    return flat(session.model) - flat(model)


@pytest.mark.parametrize("mode", [fdl.CentralDP, fdl.RecordDP])
@pytest.mark.parametrize(
    "name",
    [
        "bert sequence, lora",
        "gpt-2 causal",
        "unread string field",
        "class weights for each example",
        "convnext",
        "rsample",
        "rnn",
        "autocast",
        "torch.compile",
    ],
)
def test_feature_stays_batched_under_dp(name, mode, device):
    job, privacy = CASES[name].create_job([4, 6, 6]), mode(clip_norm=0.5, noise_multiplier=0, seed=0)
    actual, expected = (
        compute_model_change(*job, engine, privacy=privacy, device=device) for engine in ("auto", "sequential")
    )
    assert_updates_close(actual, expected, CASES[name].tolerance)


def test_class_weighted_mean_stays_batched_under_central_dp():
    """RecordDP rejects this loss, as the weights cancel in a batch of one."""
    job, privacy = CASES["class weights, smoothed"].create_job(), fdl.CentralDP(clip_norm=0.5, noise_multiplier=0)
    assert_updates_close(*(compute_model_change(*job, engine, privacy=privacy) for engine in ("auto", "sequential")))


@pytest.mark.parametrize("name", ["dropout", "sparse table", "adam", "rmsprop", "random transforms"])
def test_lazy_clients_equal_the_sequential_engines(name):
    model, trainer, clients = CASES[name].create_job()
    assert_engines_agree(model, trainer, LazyClients(clients), CASES[name].tolerance)


@pytest.mark.parametrize("name", ["adam", "lr by client", "adafactor"])
def test_optimizer_state_follows_a_client_between_signatures(name):
    clients = [[*create_tokens(4, length=3), *create_tokens(4, length=length)] for length in (3, 2, 2)]
    trainer = create_trainer({"shuffle": False, "epochs": 2}, **CASES[name].methods)
    assert len(set(assert_engines_agree(create_text_model().double(), trainer, clients, 1e-8))) > 1


@pytest.mark.parametrize("batch_size", [4, None])
@pytest.mark.parametrize(("name", "storage"), [("low rank", LowRankParameter), ("sparse table", SparseTable)])
def test_large_parameter_is_not_copied_for_each_client(name, storage, batch_size):
    with mock.patch.object(storage, "extract", autospec=True, side_effect=storage.extract) as extract:
        assert_engines_agree(*CASES[name].create_job(batch_size=batch_size))
    assert extract.called


def assert_clipped_sums_agree(batch_size, per_tensor=False, device="cpu"):
    model = nn.Sequential(create_text_model(row_count=2000), nn.Linear(3, 6), create_wide_model())
    job = model, fdl.ClientTrainer(lr=0.5, batch_size=batch_size), create_clients(create_dataset=create_tokens)
    options = {"privacy": fdl.CentralDP(clip_norm=0.2, noise_multiplier=0, per_tensor=per_tensor), "device": device}
    actual, expected = (compute_model_change(*job, engine, 2, **options) for engine in ("batched", "sequential"))
    assert (actual - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("batch_size", [4, None])
def test_clipped_sums_of_low_rank_and_sparse_updates(per_tensor, batch_size, device):
    assert_clipped_sums_agree(batch_size, per_tensor, device)


@pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="needs oneDNN")
@pytest.mark.parametrize("batch_size", [4, None])
def test_onednn_matrix_products(batch_size, monkeypatch):
    monkeypatch.setattr("feddl_torch.products._FEWEST_TERMS", 1)
    monkeypatch.setattr("feddl_torch.products.HAS_AVX512", True)
    monkeypatch.setattr("feddl_torch.engine.program._RULE_INDICES", {})
    assert_engines_agree(*CASES["reused layer"].create_job(batch_size=batch_size))
    assert_clipped_sums_agree(batch_size)


@pytest.mark.skipif(torch.get_num_threads() > 8, reason="torch's tanh is used with more than 8 threads")
def test_numpy_tanh(monkeypatch):
    monkeypatch.setattr("feddl_torch.engine.rules.HAS_AVX512", True)
    monkeypatch.setattr("feddl_torch.engine.program._RULE_INDICES", {})
    with mock.patch("numpy.tanh", side_effect=np.tanh) as tanh:
        assert_engines_agree(*CASES["mlp"].create_job())
    assert tanh.called


@pytest.mark.parametrize("name", ["dropout", "random transforms"])
def test_clients_with_equal_data_sample_different_values(name, engine):
    model, trainer, clients = CASES[name].create_job([1])
    model = mlp() if name == "random transforms" else model
    assert not torch.allclose(*compute_updates(model, trainer, clients * 2, engine)[0])


@pytest.mark.parametrize("sizes", [EQUAL_SIZES, (1, 4, 6, 9)], ids=["equal", "unequal"])
def test_parameter_hook_applies(sizes):
    # `deepcopy` drops a parameter's hooks, so each engine gets a model of its own.
    initial, clients, changes = mlp(), create_clients(sizes), []
    for engine in ("batched", "sequential"):
        model = copy.deepcopy(initial)
        model[0].weight.register_hook(torch.zeros_like)
        model[2].weight.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
        fdl.Session(model, create_trainer(), clients, rounds=1, engine=engine, seed=0).run()
        assert torch.equal(model[0].weight, initial[0].weight)
        changes.append(flat(model) - flat(initial))
    assert_updates_close(*changes)


@pytest.mark.parametrize("name", ["low rank", "sparse table"])
def test_idle_slots_count_neither_in_the_sum_nor_in_the_loss(name):
    (model, trainer, clients), results = CASES[name].create_job([5, 8, 3] * 4), []
    privacy = fdl.CentralDP(clip_norm=0.1, noise_multiplier=0, train_loss=fdl.PrivateMean(high=5))
    for engine in ("batched", "sequential"):
        options = {"privacy": privacy, "dropout_rate": 0.5, "seed": 0, "diagnostics": True, "engine": engine}
        session = fdl.Session(copy.deepcopy(model), trainer, clients, rounds=1, **options)
        record = session.step()
        losses = torch.tensor([record.private_metrics["train_loss"], record.diagnostics["train_loss"]])
        results.append([losses, *session.model.parameters()])
    torch.testing.assert_close(*results)

"""Code whose effect a trace could lose without any error. It must fall back, or give the sequential result."""

import copy
import os

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine_cases import LambdaModule, assert_engines_agree, compute_updates, create_trainer, create_vectors
from support import close, flat, mlp, toy_privacy
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset, TensorDataset, default_collate

import feddl_torch as fdl

pytestmark = toy_privacy
CLASS_WEIGHTS = torch.tensor([1.0, 2.0, 3.0])


def assign_to_data(self, model, batch):
    logits = model(batch[0])
    logits.data = logits.data.clamp(-5, 5)
    return F.cross_entropy(logits, batch[1])


def call_backward(self, model, batch):
    (1e-3 * model(batch[0]).square().mean()).backward()
    return F.cross_entropy(model(batch[0]), batch[1])


def read_as_list(self, model, batch):
    return F.cross_entropy(model(batch[0]), batch[1]) * CLASS_WEIGHTS.tolist()[1]


def check_field_type(self, model, batch):
    return F.cross_entropy(model(batch[0]), batch[1]) * (2 if isinstance(batch[2], np.ndarray) else 1)


def sum_singular_values(self, model, batch):
    return torch.linalg.svdvals(model(batch[0])).sum()


def repeat_by_label(self, model, batch):
    return model(batch[0])[torch.repeat_interleave(batch[1] * 0 + 1, output_size=len(batch[1]))].sum()


@pytest.mark.parametrize(
    ("loss", "reason"),
    [
        (assign_to_data, r"assigns to a tensor's \.data"),
        (call_backward, "calls backward"),
        (read_as_list, "to Python values"),
        (sum_singular_values, "could raise"),
        (repeat_by_label, "could raise"),
    ],
)
def test_untraceable_effect_falls_back(loss, reason):
    job = mlp(), create_trainer(loss=loss), [create_vectors(8) for _ in range(4)]
    with pytest.warns(fdl.FedDLWarning, match=reason):
        actual, _ = compute_updates(*job, "auto")
    assert torch.equal(actual, compute_updates(*job, "sequential")[0])


def test_unread_field_keeps_its_type():
    trainer = create_trainer(loss=check_field_type, collate=lambda self, rows: (*default_collate(rows), np.ones(3)))
    assert_engines_agree(mlp(), trainer, [create_vectors(8) for _ in range(4)])


def test_constant_gradient_is_masked_by_example():
    trainer = create_trainer(loss=lambda self, model, batch: model(batch[0]).mean())
    assert_engines_agree(nn.Linear(6, 1), trainer, [create_vectors(size, (50, 6)) for size in (1, 3, 6, 7)])


def test_unused_parameter_decays_under_fedprox_in_a_single_step():
    model = LambdaModule(lambda self, inputs: self.used(inputs), used=mlp(), unused=nn.Linear(3, 3))
    trainer = fdl.ClientTrainer(proximal_mu=0.1, weight_decay=0.1)
    assert_engines_agree(model, trainer, [create_vectors(5) for _ in range(4)])


@pytest.mark.parametrize("autocast", [False, True])
def test_tokens_are_not_padded_if_a_small_term_reads_the_padding(autocast):
    def collate(self, examples):
        ids = pad_sequence([ids for ids, _ in examples], batch_first=True)
        return {"input_ids": ids, "attention_mask": (ids != 0).long(), "labels": torch.zeros(len(ids)).long()}

    def compute_loss(self, model, batch):
        vectors, mask = model["table"](batch["input_ids"]), batch["attention_mask"][..., None]
        logits = model["head"]((vectors * mask).sum(1) / mask.sum(1))
        return F.cross_entropy(logits, batch["labels"]) + 1e-4 * vectors.square().mean()

    model = nn.ModuleDict({"table": nn.Embedding(20, 8), "head": nn.Linear(8, 3)})
    trainer = create_trainer(collate=collate, loss=compute_loss)
    trainer.autocast = autocast
    clients = [[(torch.randint(1, 20, (2 + index % 3,)), 0) for index in range(4)] for _ in range(4)]
    with pytest.warns(fdl.FedDLWarning, match="would not be masked"):
        assert compute_updates(model, trainer, clients, "auto")[1].engine == "sequential"


def compute_one_hot_loss(self, model, batch):
    return -(model(batch[0]).log_softmax(1) * F.one_hot(batch[1], 3)).sum(1).mean()


INVALID_CLIENTS = {
    "subset index": lambda: Subset(create_vectors(8), [0, 1, 2, 999]),
    "one-hot class": lambda: TensorDataset(torch.randn(4, 6), torch.tensor([0, 1, 2, 7])),
}


@pytest.mark.parametrize("create_client", INVALID_CLIENTS.values(), ids=INVALID_CLIENTS)
def test_invalid_client_is_skipped_alone(create_client):
    model, clients, results = mlp(), [create_client(), *(create_vectors(4) for _ in range(5))], []
    for engine in ("batched", "sequential"):
        trainer, trained = create_trainer(loss=compute_one_hot_loss), copy.deepcopy(model)
        with pytest.warns(fdl.FedDLWarning, match="was skipped"):
            fdl.Session(trained, trainer, clients, rounds=1, engine=engine, on_client_error="skip").run()
        results.append(flat(trained))
    close(*results)


def test_environment_variable_is_read_again(monkeypatch):
    trainer = create_trainer(loss=lambda self, model, batch: model(batch[0]).mean() * float(os.environ["LOSS_SCALE"]))
    session = fdl.Session(mlp(), trainer, [create_vectors(4)] * 4, rounds=2, engine="batched")
    monkeypatch.setenv("LOSS_SCALE", "1")
    session.step()
    expected = flat(session.model)
    monkeypatch.setenv("LOSS_SCALE", "0")
    session.step()
    assert torch.equal(flat(session.model), expected)


@pytest.mark.parametrize("is_private", [False, True])
def test_many_shapes_change_the_engine_only_without_dp(is_private, monkeypatch):
    monkeypatch.setattr("feddl_torch.engine.planner._MAX_SHAPES", 2)
    trainer = create_trainer(loss=lambda self, model, batch: model(batch[0]).mean())
    privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=1) if is_private else None
    clients = [create_vectors(4, (length, 6)) for length in range(1, 5)]
    session = fdl.Session(nn.Linear(6, 1), trainer, clients, rounds=1, privacy=privacy)
    with pytest.warns(fdl.FedDLWarning, match="over 2 shapes"):
        session.run()
    assert session.engine == ("batched" if is_private else "mixed")


def test_evicting_steps_changes_no_bit(monkeypatch):
    trainer = create_trainer(loss=lambda self, model, batch: model(batch[0]).square().mean())
    job = nn.Linear(6, 1), trainer, [create_vectors(8, (length, 6)) for length in [1, 2, 3] * 2]
    expected, _ = compute_updates(*job, "batched")
    for module in ("planner", "scheduler"):
        monkeypatch.setattr(f"feddl_torch.engine.{module}.exceeds_memory_budget", lambda steps: len(steps) > 1)
    actual, session = compute_updates(*job, "batched")
    assert len(session._engine._planner._slots) == 1
    assert torch.equal(actual, expected)


def test_compiled_step_equals_the_sequential_engine():
    model = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.2), nn.Sigmoid(), nn.Linear(16, 3))
    (slots,) = set(assert_engines_agree(model, create_trainer(), [create_vectors(8) for _ in range(4)], compile=True))
    assert all(instruction.call.node.mutates for instruction in slots._program.instructions[1:])


def test_failed_compilation_warns_and_trains_uncompiled(monkeypatch):
    monkeypatch.setattr("torch._inductor.compile", lambda *_: 1 / 0)
    with pytest.warns(fdl.FedDLWarning, match="compile=True has no effect.*ZeroDivisionError"):
        assert_engines_agree(mlp(), create_trainer(), [create_vectors(8) for _ in range(4)], compile=True)

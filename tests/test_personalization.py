"""Personalised copies, and their comparison with the global model."""

import copy
import gc
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Point, Push, close, flat, labelled, mlp, pushing
from torch import nn
from torch.utils.data import TensorDataset

import feddl_torch as fdl

EMPTY = pushing([0, 0], examples=0)


class Scored(Push):
    def evaluate(self, model, data):
        return {"score": float(data[0][0] @ model.w.cpu())}


class OwnLoop(Push):
    def train(self, model, data):
        model.w.data += self.lr * len(data)


class OwnDelta(Push):
    def delta(self, model, data):
        return {name: -3 * change for name, change in super().delta(model, data).items()}


class WithAdam(Push):
    def optimizer(self, parameters):
        return torch.optim.Adam(parameters, lr=self.lr)


@pytest.mark.parametrize(
    ("trainer", "change"),
    [
        (Push(lr=0.5, batch_size=1), [2, -4]),
        (Push(lr=lambda round: 0.25 / round), [0.5, -1]),
        # The second step is pulled back by half of the first.
        (Push(lr=1.0, epochs=2, proximal_mu=0.5), [3, -6]),
        (WithAdam(lr=0.5), [0.5, -0.5]),
        (OwnLoop(lr=lambda round: 3.0), [6, 6]),
        (OwnDelta(lr=1.0), [-6, 12]),
    ],
)
def test_the_copy_is_trained_by_the_users_trainer(trainer, change, device):
    model = Point().to(device)
    model.w.data += 10
    with torch.no_grad():
        own = fdl.personalize(model, trainer, pushing([2, -4], examples=2))
    close(own.w - 10, change)
    assert own.w.device == model.w.device
    assert model.w.tolist() == [10, 10]


def test_weights_and_batchnorm_statistics_are_those_of_a_plain_loop():
    model, [data] = nn.Sequential(nn.Linear(6, 5), nn.BatchNorm1d(5), nn.Linear(5, 3)).eval(), labelled([8])
    expected = copy.deepcopy(model).train()
    optimizer = torch.optim.SGD(expected.parameters(), lr=0.3, momentum=0.5)
    for inputs, labels in (data[:4], data[4:]):
        optimizer.zero_grad()
        F.cross_entropy(expected(inputs), labels).backward()
        optimizer.step()
    own = fdl.personalize(model, fdl.ClientTrainer(lr=0.3, momentum=0.5, batch_size=4, shuffle=False), data)
    torch.testing.assert_close(own.state_dict(), expected.state_dict())
    assert not any(module.training for module in own.modules())
    assert all(parameter.grad is None for parameter in own.parameters())


def test_tied_weights_stay_tied_and_frozen_ones_stay_put():
    model = nn.Sequential(nn.Linear(2, 2, bias=False), nn.Linear(2, 2))
    model[1].weight = model[0].weight
    model[1].bias.requires_grad_(False)
    [data] = labelled([4], shape=(2,), classes=2)
    [gradient] = torch.autograd.grad(F.cross_entropy(model(data[:][0]), data[:][1]), model[0].weight)
    own = fdl.personalize(model, fdl.ClientTrainer(lr=1.0), data)
    assert own[0].weight is own[1].weight
    close(own[0].weight, (model[0].weight - gradient).detach())
    assert torch.equal(own[1].bias, model[1].bias)
    assert not own[1].bias.requires_grad


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_the_dtype_stays_and_steps_below_its_precision_add_up(dtype):
    model = Point(dtype=dtype)
    model.w.data += 256
    own = fdl.personalize(model, Push(lr=1 / 16, batch_size=1), pushing([1, 0], examples=32))
    assert (own.w.dtype, own.w.tolist()) == (dtype, [258, 256])


@pytest.mark.parametrize("compare", [False, True])
def test_the_model_the_trainer_and_the_global_streams_are_untouched(compare):
    model, clients = nn.Sequential(mlp(), nn.BatchNorm1d(3), nn.Dropout()), labelled([4, 6])

    class Meddling(fdl.ClientTrainer):
        def loss(self, own, batch):
            self.seen.append(random.random() + np.random.rand())
            return super().loss(own, batch) + model[0](batch[0]).sum()

    def state():
        return torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1].tolist()

    trainer = Meddling(lr=lambda round: 0.1)
    trainer.seen = []
    weights, settings, streams = copy.deepcopy(model.state_dict()), copy.deepcopy(vars(trainer)), state()
    if compare:
        fdl.compare_personalized(model, trainer, clients, clients)
    else:
        fdl.personalize(model, trainer, clients[0])
    torch.testing.assert_close(model.state_dict(), weights, rtol=0, atol=0)
    assert model.training
    assert all(parameter.grad is None for parameter in model.parameters())
    assert (vars(trainer), state()) == (settings, streams)


def test_a_seed_repeats_a_result_and_no_seed_does_not():
    model, trainer, clients = nn.Sequential(mlp(), nn.Dropout()), fdl.ClientTrainer(batch_size=2), labelled([20])
    weights = [tuple(flat(fdl.personalize(model, trainer, clients[0], seed=s)).tolist()) for s in (1, 1, 2, None, None)]
    losses = [
        fdl.compare_personalized(model, trainer, clients, clients, seed=s).personalized["loss"] for s in (1, 1, 2)
    ]
    assert (weights[0], len(set(weights))) == (weights[1], 4)
    assert losses[0] == losses[1] != losses[2]


def test_without_examples_the_copy_is_unchanged():
    model = mlp()
    own = fdl.personalize(model, fdl.ClientTrainer(), [])
    assert torch.equal(flat(own), flat(model))
    assert own[0].weight.data_ptr() != model[0].weight.data_ptr()


def test_results_are_pooled_by_held_out_examples_and_printed(device):
    model = Point().to(device)
    model.w.data += 1
    clients = [pushing([2, 0]), EMPTY, pushing([9, 9]), pushing([0, -1], examples=5), pushing([1, 1])]
    held_out = [pushing([1, 0], 4), pushing([3, 0], 2), EMPTY, pushing([0, 2]), pushing([1, 1])]
    result = fdl.compare_personalized(model, Scored(lr=1.0), clients, held_out)
    found = {i: (c.examples, c.shared["score"], c.personalized["score"]) for i, c in result.clients.items()}
    assert found == {0: (4, 1, 3), 1: (2, 3, 3), 3: (1, 2, 0), 4: (1, 2, 4)}
    assert (result.shared, result.personalized) == ({"score": 14 / 8}, {"score": 22 / 8})
    assert str(result).splitlines() == [
        "metric  shared  personalized  clients up  clients down",
        "score     1.75          2.75           2             1",
    ]


def test_each_client_has_its_position_and_is_evaluated_in_eval_mode():
    class Telling(Push):
        def train(self, model, data):
            model.w.data += self.context.client_id

        def evaluate(self, model, data):
            return {"training": model.training} | ({"w": model.w[0]} if model.w.any() else {})

    clients = [pushing([0, 0])] * 3
    result = fdl.compare_personalized(Point(), Telling(), clients, clients)
    assert (result.shared, result.personalized) == ({"training": 0}, {"training": 0, "w": 1.5})
    assert str(result).splitlines()[-1].split() == ["w", "-", "1.5", "0", "0"]


def test_neither_models_nor_lazy_clients_pile_up():
    seen, alive = weakref.WeakSet(), []

    class Lazy:
        def __len__(self):
            return 30

        def __getitem__(self, position):
            seen.add(data := pushing([1, 1]))
            return data

    class Counting(Push):
        def loss(self, model, batch):
            seen.add(model)
            alive.append(len(seen))
            return super().loss(model, batch)

    gc.disable()
    try:
        fdl.compare_personalized(Point(), Counting(), Lazy(), Lazy())
    finally:
        gc.enable()
    assert max(alive[15:]) <= max(alive[:15]) < 10


class Misfit(Push):
    def delta(self, model, data):
        return {"w": torch.ones(1)}


ONE = pushing([1, 1])


@pytest.mark.parametrize(
    ("change", "error", "text"),
    [
        ({"held_out": [ONE]}, fdl.SettingError, "each of the 2 clients, not 1"),
        ({"held_out": [EMPTY, EMPTY]}, fdl.SettingError, "nothing to compare"),
        ({"held_out": ONE}, fdl.SettingError, "held_out must be a sequence of data sets"),
        ({"clients": []}, fdl.SettingError, "clients is empty"),
        ({"clients": [ONE, None]}, fdl.SettingError, "client 1: its data must be"),
        ({"clients": [ONE, TensorDataset(torch.ones(1, 3))]}, fdl.ClientError, "client 1 failed"),
        ({"clients": [ONE, pushing([torch.nan, 0])]}, fdl.DivergenceError, "client 1 NaN"),
        ({"trainer": Push}, fdl.SettingError, "not the class Push"),
        ({"trainer": Misfit()}, fdl.SettingError, "delta returns does not fit the model: w has shape"),
        ({"model": None}, fdl.SettingError, "model must be"),
        ({"seed": -1}, fdl.SettingError, "seed must be"),
    ],
)
def test_a_comparison_names_what_is_wrong(change, error, text):
    arguments = {"model": Point(), "trainer": Push(), "clients": [ONE, ONE], "held_out": [ONE, ONE]}
    with pytest.raises(error, match=text):
        fdl.compare_personalized(**arguments | change)


def test_personalize_refuses_a_stream():
    with pytest.raises(fdl.SettingError, match="data must be a map-style data set"):
        fdl.personalize(Point(), Push(), iter([]))

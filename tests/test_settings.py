"""Bad settings fail before any training, with one line that names the cause."""

import dataclasses
import math

import numpy as np
import pytest
import torch
from support import Point, Push, push_session, pushing
from torch import nn

import feddl_torch as fdl

CLIENTS = [pushing([1, 1])] * 3
DP = fdl.CentralDP(clip_norm=1, epsilon=1)


def refused(message, make):
    with pytest.raises(fdl.FedDLError, match=message) as raised:
        make()
    assert isinstance(raised.value, ValueError)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("value", [-1, math.nan, math.inf, "1", True])
@pytest.mark.parametrize("name", ["clip_norm", "epsilon", "noise_multiplier", "noise_std", "delta", "seed"])
def test_bad_privacy_numbers(name, value):
    noise = {} if name.startswith("noise") else {"epsilon": 1}
    refused(f"{name} must be", lambda: fdl.CentralDP(**{"clip_norm": 1, **noise, name: value}))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "exactly one .* got none"),
        ({"epsilon": 1, "noise_std": 0}, "got epsilon and noise_std"),
        ({"epsilon": 0}, "epsilon must be"),
        ({"epsilon": 1, "delta": 1}, "delta must be"),
        ({"epsilon": 1, "clip_norm": 0}, "clip_norm must be"),
        ({"epsilon": 1, "clip": "server"}, "clip must be one of"),
        ({"epsilon": 1, "hosvd": True}, "instance of HOSVD"),
    ],
)
def test_bad_privacy_settings(settings, message):
    refused(message, lambda: fdl.CentralDP(**{"clip_norm": 1, **settings}))


def test_privacy_settings_are_frozen_and_take_numpy_numbers():
    with pytest.raises(dataclasses.FrozenInstanceError):
        DP.epsilon = 9
    assert type(fdl.CentralDP(clip_norm=np.float32(1), epsilon=np.int64(2)).clip_norm) is float


@pytest.mark.parametrize("value", [-1, math.nan, "1"])
@pytest.mark.parametrize("name", [field.name for field in dataclasses.fields(fdl.ClientTrainer)])
def test_bad_trainer_settings(name, value):
    refused(f"{name} must be", lambda: fdl.ClientTrainer(**{name: value}))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"rounds": 0}, "rounds must be"),
        ({"clients_per_round": 4}, "more than the 3 clients"),
        ({"clients_per_round": 0.5}, "clients_per_round must be an integer"),
        ({"device": "cuda:99"}, "'cuda:99' is missing"),
        ({"device": "gpu"}, "device must be"),
        ({"engine": "fast"}, "engine must be one of"),
        ({"weighting": "size"}, "weighting must be one of"),
        ({"on_client_error": "ignore"}, "on_client_error must be one of"),
        ({"eval_every": -1}, "eval_every must be"),
        ({"seed": -1}, "seed must be"),
        ({"diagnostics": "no"}, "diagnostics must be"),
        ({"aggregation": "median"}, "aggregation must be a function"),
        ({"test_data": []}, "test_data is empty"),
        ({"test_data": torch.utils.data.DataLoader(CLIENTS[0])}, "not DataLoader"),
        ({"privacy": True}, "instance of CentralDP"),
        ({"privacy": DP, "weighting": "examples"}, "weighs all clients the same"),
        ({"privacy": DP, "aggregation": max}, "couples clients"),
        ({"trainer": Push}, "not the class Push"),
        ({"model": nn.ReLU()}, "no trainable parameters"),
        ({"model": nn.LazyLinear(2)}, "no shape yet"),
        ({"model": Point(2, torch.complex64)}, "complex"),
    ],
)
def test_bad_session_settings(options, message):
    refused(message, lambda: push_session(CLIENTS, **options))


@pytest.mark.parametrize(
    ("clients", "message"),
    [([], "clients is empty"), (CLIENTS[0], "fdl.partition"), (iter(CLIENTS), "sequence"), ({"a": CLIENTS[0]}, "dict")],
)
def test_bad_clients(clients, message):
    refused(message, lambda: push_session(clients))


def test_an_unknown_option_is_named():
    with pytest.raises(TypeError, match="privcy"):
        push_session(CLIENTS, privcy=DP)


def test_a_bad_schedule_or_a_setting_changed_later_costs_no_privacy():
    changed = Push()
    changed.momentum = -1
    for trainer, message in [(Push(lr=lambda round: math.nan), r"lr\(1\) must be"), (changed, "momentum must be")]:
        session = push_session(CLIENTS, trainer=trainer, privacy=DP)
        refused(message, session.run)
        assert session.epsilon == 0


def test_freezing_a_parameter_between_rounds_is_refused():
    session = push_session(CLIENTS, rounds=2)
    session.step()
    session.model.w.requires_grad_(False)
    refused("trainable parameters, dtype or device changed", session.step)


def test_the_switch_on_a_trainer_is_refused():
    trainer = Push()
    trainer.DIFFERENTIAL_PRIVACY = True
    refused("set it on the Session", push_session(CLIENTS, trainer=trainer).run)


def test_test_data_that_cannot_be_evaluated_costs_no_privacy():
    refused("TensorDataset", lambda: push_session(CLIENTS, test_data=(torch.ones(5, 2), torch.ones(5))))
    session = push_session(CLIENTS, rounds=100, privacy=DP, test_data=pushing([1, 2, 3]))
    with pytest.raises(RuntimeError, match="size of tensor"):
        session.run()
    assert session.epsilon == 0

"""A trace is reused until a Python value that `loss` reads changes."""

import sys
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from engine_cases import (
    assert_updates_close,
    compute_cross_entropy,
    create_clients,
    create_layered_model,
    create_scaled_trainer,
    create_trainer,
    record_steps,
)
from support import flat, mlp, toy_privacy
from torch import nn

import feddl_torch as fdl
from feddl_torch.engine.tracing import Tracer

LOSS_SCALE = 1.0


def compute_second_update(create_job, engine, **options):
    """`create_job` returns a model, a trainer, and a function that is called between the two rounds."""
    torch.manual_seed(0)
    model, trainer, change = create_job()
    session = fdl.Session(model, trainer, create_clients([8, 8, 4]), rounds=2, seed=0, engine=engine, **options)
    session.step()
    initial = flat(model)
    with (
        change() or nullcontext(),
        mock.patch.object(Tracer, "trace", autospec=True, side_effect=Tracer.trace) as trace,
    ):
        session.step()
    return flat(model) - initial, trace.call_count


def count_traces_after_change(create_job, engine="batched", tolerance=2e-5, **options):
    """The second round's number of traces, after a check that its update is right."""
    actual, trace_count = compute_second_update(create_job, engine, **options)
    assert_updates_close(actual, compute_second_update(create_job, "sequential", **options)[0], tolerance)
    return trace_count


def change_trainer_attribute():
    trainer = create_scaled_trainer(lambda self: self.scale)
    trainer.scale = 1.0
    return mlp(), trainer, lambda: setattr(trainer, "scale", 3.0)


def change_class_attribute():
    trainer = create_scaled_trainer(lambda self: self.config["scales"][0])
    type(trainer).config = {"scales": [1.0]}
    return mlp(), trainer, lambda: trainer.config["scales"].insert(0, 3.0)


def change_global():
    trainer = create_scaled_trainer(lambda self: LOSS_SCALE)
    return mlp(), trainer, lambda: mock.patch.object(sys.modules[__name__], "LOSS_SCALE", 3.0)


def change_closure():
    def change():
        nonlocal scale
        scale = 3.0

    scale = 1.0
    return mlp(), create_scaled_trainer(lambda self: scale), change


def change_model_attribute():
    model = nn.Sequential(nn.Dropout(0.1), mlp())
    return model, create_trainer(), lambda: setattr(model[0], "p", 0.6)


def add_forward_hook():
    model = mlp()
    return model, create_trainer(), lambda: model[0].register_forward_hook(lambda layer, inputs, output: output * 3)


def change_momentum():
    trainer = create_trainer()
    return mlp(), trainer, lambda: setattr(trainer, "momentum", 0.9)


def read_scheduled_lr():
    trainer = create_scaled_trainer(lambda self: 10 * self.lr)
    trainer.lr = lambda round: 0.1 * round
    return mlp(), trainer, lambda: None


def read_round():
    return mlp(), create_scaled_trainer(lambda self: self.context.round), lambda: None


@pytest.mark.parametrize(
    "create_job",
    [
        change_trainer_attribute,
        change_class_attribute,
        change_global,
        change_closure,
        change_model_attribute,
        add_forward_hook,
        change_momentum,
        read_scheduled_lr,
        read_round,
    ],
)
def test_changed_value_causes_a_new_trace(create_job):
    assert count_traces_after_change(create_job) > 0


def change_nothing():
    return mlp(), create_trainer(), lambda: None


def schedule_lr():
    return mlp(), create_trainer({"lr": lambda round: 0.1 * round}), lambda: None


def schedule_optimizer_lr():
    def create_optimizer(self, parameters):
        return torch.optim.SGD(parameters, lr=self.lr / 2, momentum=0.9, nesterov=True)

    return mlp(), create_trainer({"lr": lambda round: 0.1 * round}, optimizer=create_optimizer), lambda: None


def write_to_held_tensor():
    trainer = create_trainer(loss=lambda self, model, batch: compute_cross_entropy(model, batch, weight=self.weights))
    trainer.weights = torch.ones(3)
    return mlp(), trainer, lambda: trainer.weights.numpy().__setitem__(0, 9.0)


def write_to_captured_tensor():
    scale = torch.ones(())
    return mlp(), create_scaled_trainer(lambda self: scale * 2), lambda: scale.numpy().fill(3.0)


@pytest.mark.parametrize(
    "create_job", [change_nothing, schedule_lr, schedule_optimizer_lr, write_to_held_tensor, write_to_captured_tensor]
)
def test_trace_is_reused_if_only_its_inputs_change(create_job):
    assert count_traces_after_change(create_job) == 0


@toy_privacy
def test_autocast_that_is_opened_after_the_first_round_causes_a_new_trace_under_dp():
    def open_autocast():
        return mlp(), create_trainer(), lambda: torch.autocast("cpu", torch.bfloat16)

    privacy, tolerance = fdl.CentralDP(clip_norm=1, noise_multiplier=0), 4 * torch.finfo(torch.bfloat16).eps
    assert count_traces_after_change(open_autocast, tolerance=tolerance, privacy=privacy) > 0


def freeze_last_layer(model, hidden):
    model.last.weight.requires_grad = False
    return hidden


def halve_gradient(model, hidden):
    hidden.register_hook(lambda gradient: gradient / 2)
    return hidden


def write_through_view(model, hidden):
    images = F.max_pool2d(hidden.view(-1, 4, 4, 4), 1)
    images.view(len(images), -1)[:, :1] = 0
    return images.flatten(1)


@pytest.mark.filterwarnings("ignore:Training clients one at a time")
@pytest.mark.parametrize("function", [freeze_last_layer, halve_gradient, write_through_view])
def test_code_that_runs_only_in_later_rounds_is_traced(function):
    def compute_loss(self, model, batch):
        hidden = model.first(batch[0])
        return F.cross_entropy(model.last(function(model, hidden) if self.context.round > 1 else hidden), batch[1])

    def create_job():
        return create_layered_model(None), create_trainer(loss=compute_loss), lambda: None

    assert count_traces_after_change(create_job, "auto") > 0


def test_write_to_a_data_set_through_numpy_is_seen_in_the_next_round(device):
    def compute_update(engine):
        torch.manual_seed(0)
        model, clients = mlp(), create_clients()
        session = fdl.Session(model, create_trainer(), clients, rounds=2, seed=0, engine=engine, device=device)
        session.step()
        initial = flat(model)
        clients[-1].tensors[0].numpy()[:] *= -3
        session.step()
        return flat(model) - initial

    with record_steps() as steps:
        assert_updates_close(compute_update("batched"), compute_update("sequential"))
    assert steps

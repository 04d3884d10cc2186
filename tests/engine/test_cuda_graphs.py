"""What only a GPU shows. The `device` fixture runs the equivalence, isolation and data tests on it too."""

from unittest import mock

import pytest
import torch
from engine_cases import CASES, assert_engines_agree, assert_updates_close, compute_updates, record_steps

import feddl_torch as fdl
from feddl_torch.engine.slots import Slots

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"),
    pytest.mark.parametrize("device", ["cuda"], indirect=True),
]
NAMES = ["dropout", "batch norm 2d", "mnist cnn", "sparse table", "lstm", "adam", "autocast", "bert sequence, lora"]


@pytest.mark.parametrize("name", NAMES)
def test_each_step_replays_a_graph_that_is_captured_once(name, device):
    def patch_method(method):
        original = getattr(torch.cuda.CUDAGraph, method)
        return mock.patch.object(torch.cuda.CUDAGraph, method, autospec=True, side_effect=original)

    job = CASES[name].create_job(lr=lambda round: 0.1 / round)
    with record_steps() as steps, patch_method("capture_begin") as capture, patch_method("replay") as replay:
        fdl.Session(*job, rounds=3, engine="batched", device=device).run()
    assert replay.call_count == len(steps) > 0
    assert capture.call_count == len(set(steps))


@pytest.mark.parametrize("name", NAMES)
def test_step_does_not_synchronize(name, device, monkeypatch):
    def run_without_synchronization(slots):
        torch.cuda.set_sync_debug_mode("error")
        try:
            run_step(slots)
        finally:
            torch.cuda.set_sync_debug_mode("default")

    run_step = Slots.step
    monkeypatch.setattr(Slots, "step", run_without_synchronization)
    assert assert_engines_agree(*CASES[name].create_job(), CASES[name].tolerance, device=device)


@pytest.mark.parametrize("value", [-1, 5000])
@pytest.mark.parametrize("field", [0, 1], ids=["index", "label"])
@pytest.mark.parametrize("setting", ["auto", "batched"])
def test_value_out_of_range_is_a_client_error_and_the_context_survives(setting, field, value, device):
    model, trainer, clients = CASES["sparse table"].create_job()
    expected, _ = compute_updates(model, trainer, clients, "sequential")
    clients[2].tensors[field][-1] = value
    with pytest.raises(fdl.ClientError, match=r"client 2.*outside"):
        compute_updates(model, trainer, clients, setting, device=device)
    torch.cuda.synchronize()
    with pytest.warns(fdl.FedDLWarning, match="A client was skipped"):
        actual, _ = compute_updates(model, trainer, clients, setting, device=device, on_client_error="skip")
    assert_updates_close(actual, expected[[0, 1, 3]])

"""Widths, continuous batching and the step's static shapes."""

import copy
import math
from collections import Counter
from functools import partial
from unittest import mock

import pytest
import torch
from engine_cases import (
    CASES,
    Case,
    LazyClients,
    assert_engines_agree,
    assert_updates_close,
    compute_updates,
    create_clients,
    create_trainer,
    create_vectors,
    record_steps,
)
from isolation_program import JOBS, create_central_dp, run_round
from support import Unguarded, flat, toy_privacy
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.data import TensorDataset

import feddl_torch as fdl
from feddl_torch.engine.slots import Slots

pytestmark = toy_privacy


@pytest.mark.parametrize("max_width", [1, 3])
def test_max_width_limits_the_clients_in_a_step(max_width, device):
    steps = assert_engines_agree(*CASES["dropout"].create_job([8, 5, 9] * 4), max_width=max_width, device=device)
    assert max(slots.width for slots in steps) == max_width


def test_max_width_limits_the_examples_in_a_step():
    with record_steps() as steps:
        privacy = fdl.RecordDP(clip_norm=1, noise_multiplier=0, seed=0)
        run_round(*CASES["mlp"].create_job([12], batch_size=None), privacy=privacy, max_width=3)
    assert [slots.width for slots in steps] == [3] * 4


@pytest.mark.parametrize("max_width", [0, -1, 1.5, "4"])
def test_invalid_max_width_is_rejected(max_width):
    with pytest.raises(fdl.SettingError, match="max_width"):
        fdl.Session(*CASES["mlp"].create_job(), rounds=1, max_width=max_width)


@pytest.mark.parametrize("error", [torch.OutOfMemoryError, MemoryError])
@pytest.mark.parametrize("target", ["slots.Slots.__init__", "slots.Slots.step", "program.Call.__call__"])
@pytest.mark.parametrize("mode", [fdl.CentralDP, fdl.RecordDP])
def test_out_of_memory_is_an_error_that_names_max_width(mode, target, error):
    privacy = mode(clip_norm=1, noise_multiplier=0, seed=0)
    with (
        mock.patch(f"feddl_torch.engine.{target}", side_effect=error),
        pytest.raises(fdl.SettingError, match="max_width"),
    ):
        run_round(*CASES["mlp"].create_job([4, 4]), privacy=privacy)


def test_failed_cpu_allocation_is_an_error_that_names_max_width(monkeypatch):
    monkeypatch.setattr(Slots, "step", lambda slots: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(fdl.SettingError, match="max_width"):
        run_round(*CASES["mlp"].create_job([4, 4]))


def test_width_shrinks_to_fit_the_memory_budget(monkeypatch):
    job = CASES["dropout"].create_job([8] * 12)
    (unlimited,) = {slots.width for slots in assert_engines_agree(*job)}
    monkeypatch.setattr("feddl_torch.engine.widths.working_bytes", lambda device: 10_000)
    assert max(slots.width for slots in assert_engines_agree(*job)) < unlimited


def test_cohort_larger_than_the_read_window_is_trained_completely(monkeypatch):
    monkeypatch.setattr("feddl_torch.engine.dispatch.MOST_ROWS", 5)
    assert len(assert_engines_agree(*CASES["dropout"].create_job([1, 4, 6, 9] * 4))) > 1


def test_steps_are_nearly_full_even_with_one_far_longer_client():
    sizes = [*range(12, 52), 600]
    steps = assert_engines_agree(nn.Linear(6, 3), create_trainer({"batch_size": 3, "lr": 0.01}), create_clients(sizes))
    assert max(slots.width for slots in steps) > 1
    assert 0.7 * sum(slots.width for slots in steps) < sum(math.ceil(size / 3) for size in sizes)


def test_far_longer_client_gets_a_narrower_width():
    model = nn.Sequential(nn.Linear(6, 300), nn.Tanh(), nn.Linear(300, 300), nn.Linear(300, 3))
    steps = assert_engines_agree(model, create_trainer({"lr": 0.01}), create_clients([*[4] * 60, 80]))
    widths = Counter(slots.width for slots in steps)
    assert widths[min(widths)] == 20
    assert min(widths) < max(widths) / 4


def get_widths(job, **options):
    with record_steps() as steps:
        run_round(*job, privacy=create_central_dp(), **options)
    return {(slots.batch[0].shape[1:], slots.width) for slots in steps}


@pytest.mark.parametrize("name", ["mlp", "adam"])
@pytest.mark.parametrize("size", [4, 8])
def test_width_does_not_depend_on_the_realized_cohort(name, size):
    job = CASES[name].create_job([size] * 12)
    assert get_widths(job, dropout_rate=0.8) == get_widths(job) == {((4, 6), 12)}


@pytest.mark.parametrize("wrap", [list, LazyClients])
def test_first_client_with_large_examples_does_not_set_the_width(wrap):
    model, trainer, clients = CASES["pooling"].create_job([8] * 12)
    expected = get_widths((model, trainer, wrap(clients)))
    assert expected < get_widths((model, trainer, wrap([create_vectors(8, (2, 100, 100)), *clients[1:]])))


def test_optimizer_gets_equally_aligned_weights_in_every_slot():
    offsets = Unguarded(set())

    class RecordingSGD(torch.optim.SGD):
        def step(self):
            offsets.value.update(parameter.data_ptr() % 64 for parameter in self.param_groups[0]["params"])
            super().step()

    case = Case(partial(nn.Linear, 6, 3), methods={"optimizer": lambda self, weights: RecordingSGD(weights, lr=0.1)})
    assert get_widths(case.create_job(range(6, 16)))
    assert offsets.value == {0}


@pytest.mark.filterwarnings("ignore:An update")
def test_idle_slots_that_diverge_fail_no_client():
    model, trainer, clients = CASES["binary cross-entropy"].create_job([4, 40, 40, 12])
    clients[0].tensors[0].fill_(1e30)
    assert len(compute_updates(model, trainer, clients, "batched", on_client_error="raise")[0]) >= 3


def test_seeded_run_resumes_to_the_same_bits(tmp_path):
    def create_session(name):
        privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=0.1, seed=1)
        options = {"rounds": 3, "clients_per_round": 9, "privacy": privacy, "seed": 0, "run_dir": tmp_path / name}
        return fdl.Session(copy.deepcopy(model), trainer, clients, **options)

    model, trainer, clients = JOBS["odd sizes"]()
    create_session("interrupted").step()
    uninterrupted, resumed = create_session("uninterrupted"), create_session("interrupted")
    assert uninterrupted.run() == resumed.run()
    assert torch.equal(flat(uninterrupted.model), flat(resumed.model))


@pytest.mark.parametrize("on_device", [False, True])
def test_inference_mode_data_trains(on_device, device):
    model, trainer, clients = CASES["mlp"].create_job()
    with torch.inference_mode():
        target = device if on_device else "cpu"
        copies = [TensorDataset(*(tensor.to(target, copy=True) for tensor in data.tensors)) for data in clients]
    actual, _ = compute_updates(model, trainer, copies, "batched", device=device)
    assert_updates_close(actual, compute_updates(model, trainer, clients, "sequential", device=device)[0])


class OperatorLog(TorchDispatchMode):
    """Records each operator with its shapes and scalars, and those whose result the host must wait for."""

    def __init__(self):
        super().__init__()
        self.calls, self.host_reads = [], []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        leaves = tree_leaves((args, kwargs, result))
        self.calls.append((op, *(leaf.shape if torch.is_tensor(leaf) else repr(leaf) for leaf in leaves)))
        if op.overloadpacket in (torch.ops.aten.index, torch.ops.aten.index_put, torch.ops.aten.index_put_):
            is_host_read = any(index is not None and index.dtype == torch.bool for index in args[1])
        else:
            is_host_read = not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}.isdisjoint(op.tags)
        if is_host_read:
            self.host_reads.append(op)
        return result


@pytest.mark.parametrize("read", [torch.Tensor.item, torch.nonzero, bool, lambda tensor: tensor[tensor > 0]])
def test_operator_log_detects_a_host_read(read):
    with OperatorLog() as log:
        read(torch.ones(1))
    assert log.host_reads


@pytest.mark.parametrize("name", ["dropout", "batch norm 2d", "sparse table", "adam", "bert sequence, lora"])
def test_step_has_static_shapes_and_no_host_read(name, monkeypatch):
    def log_step(slots):
        with OperatorLog() as log:
            run_step(slots)
        logs.setdefault(slots, []).append(log)

    logs, run_step = {}, Slots.step
    monkeypatch.setattr(Slots, "step", log_step)
    fdl.Session(*CASES[name].create_job([6, 8, 7], lr=lambda round: 0.1 / round), rounds=2, engine="batched").run()
    assert logs
    for first, *later in logs.values():
        assert first.calls
        assert not first.host_reads
        assert later
        assert all(log.calls == first.calls for log in later)

"""Randomness and state that one client's code leaves behind reach no other client, with or without DP."""

import random

import numpy as np
import pytest
import torch
from engine_cases import (
    AugmentedDataset,
    assert_updates_close,
    compute_updates,
    create_clients,
    create_scaled_trainer,
    create_trainer,
    create_vectors,
)
from support import Point, Push, close, mlp, push_session, pushing
from torch import nn
from torch._subclasses.fake_tensor import is_fake

import feddl_torch as fdl

ignore_fallback = pytest.mark.filterwarnings(
    "ignore:Training clients one at a time", "ignore:Training changed something"
)


def assert_other_updates_unchanged(model, trainer, engine="auto", create_dataset=create_vectors):
    """The first client is removed, or replaced by a longer one."""

    def compute_other_updates(first):
        return compute_updates(model, trainer, [first, *others], engine)[0][-len(others) :]

    others = create_clients([4, 5, 8], create_dataset)
    expected = compute_other_updates(create_dataset(7))
    for replacement in ([], create_dataset(30)):
        assert_updates_close(compute_other_updates(replacement), expected)


def test_random_transforms_do_not_depend_on_other_clients(engine):
    assert_other_updates_unchanged(
        mlp(), create_trainer(), engine, lambda n: AugmentedDataset(*create_vectors(n).tensors)
    )


@ignore_fallback
@pytest.mark.parametrize(
    "sample",
    [
        lambda self: np.random.rand(),
        lambda self: random.random(),
        lambda self: self.numpy.random(),
        lambda self: torch.rand((), generator=self.torch),
    ],
)
def test_each_client_has_its_own_random_stream_in_loss(sample):
    trainer = create_scaled_trainer(lambda self: 1 + sample(self))
    trainer.numpy, trainer.torch = np.random.default_rng(0), torch.Generator()
    assert_other_updates_unchanged(mlp(), trainer)
    assert not torch.allclose(*compute_updates(mlp(), trainer, create_clients([4]) * 2, "auto")[0])


@ignore_fallback
def test_changes_to_the_trainer_and_the_model_are_reset_between_clients():
    class MutatingTrainer(Push):
        def loss(self, model, batch):
            self.count = getattr(self, "count", 0) + 1
            self.total += 1
            model.plain += 1
            model.frozen.data += 1
            model.cache += 1
            model.notes.append(1)
            model.w.register_hook(lambda gradient: gradient * 2)
            scale = self.count * self.total * model.plain * model.frozen * model.cache * len(model.notes)
            return super().loss(model, batch) * scale

    model, trainer = Point(), MutatingTrainer(lr=1)
    model.plain, model.notes, trainer.total = torch.zeros(()), [], torch.zeros(())
    model.frozen = nn.Parameter(torch.zeros(()), requires_grad=False)
    model.register_buffer("cache", torch.zeros(()), persistent=False)
    push_session([pushing([1, 0])] * 3, model=model, trainer=trainer, rounds=2).run()
    close(model.w, [4, 0])
    assert (trainer.total, model.plain, model.frozen, model.cache, model.notes) == (0, 0, 0, 0, [])
    assert not hasattr(trainer, "count")


class RunningMean:
    def __init__(self):
        self.mean = 0.0


def update_average(holder, key, value):
    holder[key] = 0.5 * holder[key] + value
    return holder[key]


NESTED_STATE = {
    "module": (lambda: nn.BatchNorm1d(6), lambda state, x: (state(x.repeat(2, 1)), state.running_mean.clone())[1]),
    "tensor in a dict": (lambda: {"mean": torch.zeros(6)}, lambda state, x: state["mean"].add_(x.mean(0)).clone()),
    "large tensor": (lambda: [torch.zeros(400_000, 6)], lambda state, x: state[0][0].add_(x.mean(0)).clone()),
    "entry of a dict": (lambda: {"mean": 0.0}, lambda state, x: update_average(state, "mean", x.mean(0))),
    "nested object": (
        lambda: ([RunningMean()],),
        lambda state, x: update_average(vars(state[0][0]), "mean", x.mean(0)),
    ),
    "array": (lambda: np.zeros(1), lambda state, x: update_average(state, 0, x.mean().item())),
    "counter array": (lambda: np.zeros(1), lambda state, x: update_average(state, 0, 1)),
    "generator": (lambda: [torch.Generator()], lambda state, x: torch.rand(x.shape, generator=state[0])),
    "legacy generator": (lambda: [np.random.RandomState(0)], lambda state, x: state[0].normal()),
    "Python generator": (lambda: [random.Random(0)], lambda state, x: state[0].random()),
}


@ignore_fallback
@pytest.mark.parametrize("holder", ["trainer", "model"])
@pytest.mark.parametrize(("create_state", "use_state"), NESTED_STATE.values(), ids=NESTED_STATE)
def test_nested_state_is_reset_between_clients(create_state, use_state, holder):
    def loss(self, model, batch):
        state = self.state if holder == "trainer" else model.state[0]
        return nn.functional.cross_entropy(model(batch[0] + use_state(state, batch[0])), batch[1])

    model, trainer = mlp(), create_trainer(loss=loss)
    if holder == "trainer":
        trainer.state = create_state()
    else:
        model.state = (create_state(),)
    assert_other_updates_unchanged(model, trainer)


def test_trainer_change_is_discarded_with_a_warning_and_uncopyable_attributes_are_shared(tmp_path):
    class LoggingTrainer(Push):
        def loss(self, model, batch):
            self.seen.append(batch)
            self.logs[1].write("step ")
            return super().loss(model, batch)

    trainer = LoggingTrainer()
    with open(tmp_path / "log", "w") as log:
        trainer.seen, trainer.logs = [], [[], log]
        with pytest.warns(fdl.FedDLWarning, match="No change is kept"):
            push_session([pushing([1, 0])] * 2, trainer=trainer, engine="sequential").run()
    assert trainer.seen == []
    assert (tmp_path / "log").read_text() == "step step "


def test_loss_that_calls_the_global_model_leaves_no_gradient_on_it(engine):
    teacher = mlp()
    trainer = create_trainer(loss=lambda self, model, batch: (model(batch[0]) * teacher(batch[0])).mean())
    fdl.Session(teacher, trainer, create_clients(), rounds=1, engine=engine).run()
    assert all(parameter.grad is None for parameter in teacher.parameters())


FROZEN_WRITES = {
    "in place": lambda weight: weight.add_(1),
    "data": lambda weight: weight.data.add_(1),
    "a view": lambda weight: weight.data[:].add_(1),
    "out": lambda weight: torch.add(weight, 1, out=weight.data),
    "assignment": lambda weight: setattr(weight, "data", weight + 1),
    "NumPy": lambda weight: np.add(weight.numpy(), 1, out=weight.numpy()),
    "DLPack": lambda weight: torch.from_dlpack(weight).add_(1),
    "statistics": lambda weight: nn.functional.batch_norm(
        torch.full((2, 2), 10.0), weight, torch.ones(2), training=True
    ),
}


def load_mapped_tensor(directory):
    torch.save(torch.zeros(2), directory / "weights")
    return torch.load(directory / "weights", mmap=True)


FROZEN_MEMORY = {
    "heap": lambda directory: torch.zeros(2),
    "mapped file": load_mapped_tensor,
    "array": lambda directory: torch.from_numpy(np.zeros(2, np.float32)),
    "shared": lambda directory: torch.zeros(2).share_memory_(),
    "slice": lambda directory: torch.zeros(5)[1:3],
}


def create_frozen_model(values):
    model = Point()
    model.frozen = nn.Parameter(values, requires_grad=False)
    return model


class FrozenScaleTrainer(Push):
    def loss(self, model, batch):
        return super().loss(model, batch) * model.frozen.mean()


@pytest.mark.filterwarnings("ignore:Training clients one at a time")
@pytest.mark.parametrize("memory", FROZEN_MEMORY)
@pytest.mark.parametrize("write", FROZEN_WRITES)
def test_write_to_a_frozen_weight_affects_only_the_writing_client(write, memory, tmp_path):
    class WritingTrainer(FrozenScaleTrainer):
        def loss(self, model, batch):
            FROZEN_WRITES[write](model.frozen)
            return super().loss(model, batch)

    values = FROZEN_MEMORY[memory](tmp_path)
    model = create_frozen_model(values)
    push_session([pushing([1, 0])] * 5, model=model, trainer=WritingTrainer(lr=1), rounds=2).run()
    close(model.w, [2, 0])
    assert model.frozen.tolist() == values.tolist() == [0, 0]


@pytest.mark.parametrize("memory", ["heap", "mapped file"])
def test_frozen_weight_is_not_copied_if_clients_only_read_it(memory, engine, tmp_path):
    class ReadingTrainer(FrozenScaleTrainer):
        def loss(self, model, batch):
            if not is_fake(model.frozen):
                assert torch._C._data_address(model.frozen) == torch._C._data_address(original.frozen)
            return super().loss(model, batch)

    original = create_frozen_model(FROZEN_MEMORY[memory](tmp_path).fill_(3))
    push_session([pushing([1, 0])] * 5, model=original, trainer=ReadingTrainer(lr=1), rounds=2, engine=engine).run()
    close(original.w, [6, 0])


@pytest.mark.parametrize("memory", FROZEN_MEMORY)
def test_frozen_weight_change_between_rounds_applies_to_the_next_round(memory, engine, tmp_path):
    model = create_frozen_model(FROZEN_MEMORY[memory](tmp_path))
    session = push_session(
        [pushing([1, 0])] * 5, model=model, trainer=FrozenScaleTrainer(lr=1), rounds=2, engine=engine
    )
    session.step()
    model.frozen.data += 3
    session.step()
    close(model.w, [3, 0])
    assert model.frozen.is_shared() == (memory == "shared")


def test_mapped_weights_train_after_evaluation_in_inference_mode(tmp_path):
    model = create_frozen_model(load_mapped_tensor(tmp_path).fill_(3))
    session = push_session([pushing([1, 0])], model=model, trainer=FrozenScaleTrainer(lr=1))
    with torch.inference_mode():
        assert session.evaluate(pushing([1, 0])) == {"loss": 0}
    session.run()
    close(model.w, [3, 0])

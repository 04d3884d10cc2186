"""Under DP, state that outlives a client is reset or rejected."""

import functools
import itertools
import logging
import queue
import random
import sys
import threading
import types
import warnings
from unittest import mock

import numpy as np
import pytest
import torch
from support import Point, Push, mlp, push_session, pushing, toy_privacy
from torch import nn
from torch.utils.data import Dataset, Subset, TensorDataset

import feddl_torch as fdl
from feddl_torch.engine.request import Client, Member
from feddl_torch.randomness import global_streams_preserved
from feddl_torch.reachability import find_tensors, fingerprint_state
from feddl_torch.shared_state import SharedState

ENGINES = ["auto", "sequential"]
MODES = [fdl.CentralDP, fdl.RecordDP]

pytestmark = [
    toy_privacy,
    pytest.mark.filterwarnings("ignore:Training changed something", "ignore:Training clients one at a time"),
]
ignore_discarded = pytest.mark.filterwarnings("ignore:A client's code changed")


@pytest.fixture(params=ENGINES)
def engine(request):
    return request.param


def load_module(source):
    """A user's module with its own globals."""
    module = types.ModuleType("user_code")
    vars(module).update(np=np, torch=torch, random=random, functools=functools, threading=threading, types=types)
    exec(source, vars(module))
    return module


# Each source defines accumulate(value), whose result depends on the values of earlier calls.
CHANNELS = {
    "global": "total = 0\ndef accumulate(value):\n global total\n total += value\n return total",
    "new global": "def accumulate(value):\n global total\n total = globals().get('total', 0) + value\n return total",
    "nested code": "seen = []\ndef accumulate(value):\n return (lambda: seen.append(value) or sum(seen))()",
    "class attribute": "class A:\n total = 0\nclass B(A): pass\ndef accumulate(value):\n B.total += value\n"
    " return B.total",
    "closure": "def create():\n total = 0\n def add(value):\n  nonlocal total\n  total += value\n  return total\n"
    " return add\naccumulate = create()",
    "default argument": "def accumulate(value, seen=[]):\n seen.append(value)\n return sum(seen)",
    "function attribute": "def accumulate(value):\n accumulate.total += value\n return accumulate.total\n"
    "accumulate.total = 0",
    "module attribute": "config = types.ModuleType('config')\nconfig.total = 0\ndef accumulate(value):\n"
    " config.total += value\n return config.total",
    "partial": "add = functools.partial(lambda seen, value: seen.add(value) or sum(seen), set())\n"
    "def accumulate(value):\n return add(value)",
    "decorator": "seen = []\n@torch.no_grad()\ndef accumulate(value):\n seen.append(value)\n return sum(seen)",
    "cache": "@functools.cache\ndef get_seen():\n return []\ndef accumulate(value):\n get_seen().append(value)\n"
    " return sum(get_seen())",
    "tensor": "total = torch.zeros(())\ndef accumulate(value):\n return float(total.data.add_(value))",
    "gradient": "leaf = torch.ones((), requires_grad=True)\n@torch.enable_grad()\ndef accumulate(value):\n"
    " (leaf * value).backward()\n return float(leaf.grad)",
    "array": "total = np.zeros(1)\ndef accumulate(value):\n total[0] += value\n return float(total[0])",
    "bytearray": "seen = bytearray()\ndef accumulate(value):\n seen.append(int(value))\n return sum(seen)",
    "slots": "class A:\n __slots__ = ('total',)\n def __call__(self, value):\n"
    "  self.total = getattr(self, 'total', 0) + value\n  return self.total\naccumulate = A()",
    "uncopyable": "class A:\n def __init__(self):\n  self.lock, self.total = threading.Lock(), 0\n"
    " def add(self, value):\n  self.total += value\n  return self.total\naccumulate = A().add",
    "torch generator": "source = torch.Generator()\ndef accumulate(value):\n"
    " return float(torch.rand(int(value), generator=source)[-1])",
    "NumPy generator": "source = np.random.default_rng(0)\ndef accumulate(value):\n"
    " return float(source.random(int(value))[-1])",
    "Python generator": "source = random.Random(0)\ndef accumulate(value):\n"
    " return [source.random() for _ in range(int(value))][-1]",
}


class ScalingTrainer(Push):
    def loss(self, model, batch):
        return super().loss(model, batch) * self.accumulate(batch[0].max().item())


class ScalingDataset(Dataset):
    def __init__(self, rows, accumulate):
        self.rows, self.accumulate = rows, accumulate

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        return (self.rows[index] * self.accumulate(self.rows[index].max().item()),)


class ScalingModel(Point):
    def forward(self, rows):
        return rows * self.accumulate(rows.max().item())


class ForwardTrainer(Push):
    def loss(self, model, batch):
        return super().loss(model, [model(batch[0])])


class LazyClients:
    def __init__(self, count, load):
        self.count, self.load = count, load

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        return self.load(index)


def create_session(location, accumulate, mode, engine, first_value=1.0, **options):
    """Three clients, or under RecordDP three examples, whose rows are the axes. Only the first row varies."""
    rows = torch.diag(torch.tensor([first_value, 2.0, 3.0]))
    model, trainer, data = Point(3), Push(lr=1.0, batch_size=None), TensorDataset(rows)
    if location == "trainer":
        trainer = ScalingTrainer(lr=1.0, batch_size=None)
        trainer.accumulate = accumulate
    elif location == "model":
        model, trainer = ScalingModel(3), ForwardTrainer(lr=1.0, batch_size=None)
        model.accumulate = accumulate
    elif location == "dataset":
        data = ScalingDataset(rows, accumulate)
    clients = [data] if mode is fdl.RecordDP else [Subset(data, [index]) for index in range(3)]
    if location == "lazy clients":
        clients = LazyClients(3, lambda index: TensorDataset(rows[[index]] * accumulate(rows[index].max().item())))
    privacy = mode(clip_norm=1e3, noise_multiplier=0) if mode else None
    return push_session(clients, model=model, trainer=trainer, privacy=privacy, engine=engine, seed=0, **options)


def assert_other_updates_equal(location, channel, mode, engine):
    weights = []
    for first_value in (1.0, 5.0):
        session = create_session(location, load_module(CHANNELS[channel]).accumulate, mode, engine, first_value)
        # A stateful loss would otherwise be rejected for not being a mean, before the reset is exercised.
        with mock.patch("feddl_torch.participant.fitness.refuse_unfit_loss"):
            session.run()
        weights.append(session.model.w.detach())
    assert weights[0].all()
    assert weights[0][0] != weights[1][0]
    assert torch.equal(weights[0][1:], weights[1][1:])


@ignore_discarded
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("location", ["trainer", "model", "dataset"])
@pytest.mark.parametrize("channel", CHANNELS)
def test_other_updates_are_bitwise_equal_when_one_unit_changes(channel, location, mode, engine):
    if (channel, location) == ("uncopyable", "model"):
        pytest.skip("a model that cannot be copied is rejected with or without DP")
    assert_other_updates_equal(location, channel, mode, engine)


@ignore_discarded
@pytest.mark.parametrize("channel", ["global", "class attribute", "uncopyable", "NumPy generator"])
def test_loading_a_lazy_client_does_not_affect_other_clients(channel, engine):
    assert_other_updates_equal("lazy clients", channel, fdl.CentralDP, engine)


def test_change_is_undone_after_an_exception_with_one_warning_that_names_the_variable(engine):
    class FailingTrainer(Push):
        statistics = {}  # noqa: RUF012

        def loss(self, model, batch):
            self.statistics["maximum"] = batch[0].max().item()
            raise ValueError

    privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=0)
    options = {"privacy": privacy, "engine": engine, "on_client_error": "skip", "rounds": 2}
    with pytest.warns(fdl.FedDLWarning) as caught:
        push_session([pushing([1, 0])] * 3, trainer=FailingTrainer(), **options).run()
    (message,) = [str(warning.message) for warning in caught if "discarded" in str(warning.message)]
    assert "FailingTrainer.statistics['maximum']" in message
    assert FailingTrainer.statistics == {}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("location", ["trainer", "model", "dataset"])
@pytest.mark.parametrize(
    "create", [itertools.count, lambda: itertools.cycle([1]), lambda: (x for x in [1]), queue.Queue]
)
def test_iterator_is_rejected_before_the_round_is_charged(create, location, mode, engine):
    source = create()
    session = create_session(location, lambda value: 1 if source else 2, mode, engine, on_client_error="skip")
    with (
        mock.patch("feddl_torch.server.Server.begin_round") as begin_round,
        pytest.raises(fdl.SettingError, match=r"source is an iterator or queue.*Create it inside"),
    ):
        session.run()
    begin_round.assert_not_called()


def test_iterator_in_a_lazy_dataset_is_rejected_when_it_is_loaded(engine):
    clients = LazyClients(2, lambda index: ScalingDataset(torch.eye(2), itertools.count().__next__))
    privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=0)
    with pytest.raises(fdl.SettingError, match=r"ScalingDataset\.accumulate is an iterator"):
        push_session(clients, privacy=privacy, engine=engine, on_client_error="skip").run()


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("location", ["trainer", "dataset"])
@pytest.mark.parametrize(
    "create", [lambda: [0.0] * 2000, lambda: torch.zeros(2**19), lambda: torch.zeros(2**19).numpy()]
)
def test_change_to_a_large_object_fails_the_round(create, location, mode, engine):
    table = create()

    def accumulate(value):
        table[0] += value
        return 1

    session = create_session(location, accumulate, mode, engine)
    with pytest.raises(fdl.SettingError, match=r"changed table, which is too large"):
        session.run()
    assert not session.model.w.any()


def test_large_array_is_read_only_for_clients_and_writable_afterwards(engine):
    table = np.ones(2**18)
    with warnings.catch_warnings(action="error", category=UserWarning):
        warnings.filterwarnings("ignore", category=fdl.FedDLWarning)
        create_session("dataset", lambda value: torch.from_numpy(table)[0].item(), fdl.CentralDP, engine).run()
    with pytest.raises(fdl.ClientError, match="read-only"):
        create_session("dataset", table.fill, fdl.CentralDP, engine).run()
    assert table.flags.writeable
    assert (table == 1).all()


def test_shared_generator_is_restored_and_differs_between_clients(engine):
    source = random.Random(0)
    session = create_session("trainer", lambda value: source.random() / value, fdl.CentralDP, engine)
    session.run()
    assert len(session.model.w.round(decimals=4).unique()) == 3
    assert source.getstate() == random.Random(0).getstate()


def test_streams_continue_when_a_client_is_entered_again():
    source = random.Random(0)
    session = create_session("trainer", lambda value: source.random(), fdl.CentralDP, "sequential")
    first, second = (Client(session._request(1), Member(0, pushing([1]))) for _ in range(2))
    with global_streams_preserved(torch.device("cpu")):
        with first.isolate():
            expected = [source.random(), source.random()]
        for value in expected:
            with second.isolate():
                assert source.random() == value


def test_state_stays_shared_without_dp(engine):
    module = load_module(CHANNELS["global"])
    create_session("dataset", module.accumulate, None, engine).run()
    assert module.total >= 6


def test_tensor_datasets_are_not_walked():
    request = create_session("none", None, fdl.CentralDP, "sequential")._request(1)
    assert request.get_data_state(Subset(Subset(pushing([1]), [0]), [0])) is None


@pytest.mark.parametrize("channel", [name for name in CHANNELS if name != "gradient"])
def test_shared_state_detects_and_restores_a_change(channel):
    accumulate = load_module(CHANNELS[channel]).accumulate
    state = SharedState(accumulate)
    assert state.changed() is None
    expected = accumulate(2.0)
    assert state.changed()
    state.restore()
    assert state.changed() is None
    assert accumulate(2.0) == expected


@pytest.mark.parametrize("channel", [name for name in CHANNELS if name not in ("tensor", "gradient", "cache")])
def test_fingerprint_detects_a_change_through_each_channel(channel):
    accumulate = load_module(CHANNELS[channel]).accumulate
    before = fingerprint_state(accumulate)
    assert fingerprint_state(accumulate) == before
    accumulate(2.0)
    assert fingerprint_state(accumulate) != before


MODEL_CHANGES = {
    "training flag": lambda model: model[1].eval(),
    "hook": lambda model: model[0].register_forward_hook(print),
    "type of a number": lambda model: setattr(model, "scale", 1.0),
    "library function": lambda model: setattr(model, "activation", torch.tanh),
    "user function": lambda model: setattr(model, "transform", lambda value: -value),
    "requires_grad": lambda model: model[0].bias.requires_grad_(False),
    "dtype": lambda model: model.double(),
    "stride": lambda model: setattr(model[0].weight, "data", model[0].weight.data.T.contiguous().T),
    "tensor identity": lambda model: setattr(model[0], "bias", nn.Parameter(model[0].bias.data)),
}


@pytest.mark.parametrize("change", MODEL_CHANGES.values(), ids=MODEL_CHANGES)
def test_fingerprint_detects_a_change_to_the_model(change):
    model = mlp()
    model.scale, model.activation, model.transform = 1, torch.relu, lambda value: value
    before = fingerprint_state(model)
    change(model)
    assert fingerprint_state(model) != before


def test_fingerprint_ignores_tensor_values_equal_rebinding_output_channels_and_examples():
    model, trainer = mlp(), Push()
    trainer.limits, trainer.outputs = [float("nan"), 0.5], [logging.getLogger("test"), sys.stdout, threading.Lock()]
    trainer.data = ScalingDataset([[0]], itertools.count())
    before = fingerprint_state(model, trainer)
    model[0].weight.detach().add_(1)
    trainer.limits = [float("nan"), float("0.5")]
    trainer.outputs[0].debug("message")
    trainer.data.rows[0][0] = 1
    assert fingerprint_state(model, trainer) == before


def test_fingerprint_without_tensor_identity_compares_shape_and_dtype():
    def create_fingerprint(tensor):
        return fingerprint_state({"cache": tensor}, tensor_identity=False)

    assert create_fingerprint(torch.zeros(2)) == create_fingerprint(torch.ones(2, requires_grad=True))
    assert create_fingerprint(torch.zeros(2)) != create_fingerprint(torch.zeros(3))
    assert fingerprint_state([torch.zeros(2)]) != fingerprint_state([torch.zeros(2)])


@pytest.mark.parametrize("create", [itertools.count, lambda: push_session([pushing([1, 0])])])
def test_fingerprint_of_unreadable_state_is_never_equal(create):
    root = [create()]
    assert fingerprint_state(root) != fingerprint_state(root)


def test_find_tensors_returns_instance_state_only():
    class Holder:
        __slots__ = ("__dict__", "slot")
        class_tensor = torch.zeros(1)

    holder, captured, expected = Holder(), torch.zeros(1), [torch.zeros(1) for _ in range(3)]
    holder.slot, holder.nested = expected[0], {"key": [(expected[1],)] * 2000}
    holder.partial, holder.function = functools.partial(torch.add, expected[2]), lambda: captured
    assert sorted(map(id, find_tensors(holder))) == sorted(map(id, expected))

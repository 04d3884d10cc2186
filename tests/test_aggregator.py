import copy
import math

import pytest
import torch
from support import Point, close, flat
from torch import nn

import feddl_torch as fdl


def vector(*values):
    return {"w": torch.tensor(values, dtype=torch.float32)}


def aggregate(deltas, model=None, weights=None, **options):
    model = model or Point()
    aggregator = fdl.Aggregator(model, **options)
    for delta, weight in zip(deltas, weights or [1.0] * len(deltas), strict=True):
        aggregator.add(delta, weight)
    aggregator.step()
    return flat(model)


def clip_only(**options):
    return fdl.CentralDP(clip_norm=1.0, noise_multiplier=0, **options)


def test_fedavg_is_the_weighted_mean(device):
    close(aggregate([vector(1, 2), vector(5, -2)], Point().to(device), [3, 1]), [2, 1])


def test_client_clipping_clips_each_update_and_divides_by_the_fixed_cohort_size(device):
    # (3, 4) becomes (0.6, 0.8), (0, 0.5) is within the norm, and two of four clients are absent.
    found = aggregate([vector(3, 4), vector(0, 0.5)], Point().to(device), privacy=clip_only(), clients_per_round=4)
    close(found, [0.15, 0.325])


def test_aggregate_clipping_clips_the_weighted_mean(device):
    found = aggregate([vector(4, 0), vector(0, 16)], Point().to(device), [3, 1], privacy=clip_only(clip="aggregate"))
    close(found, [0.6, 0.8])


def test_one_norm_spans_all_tensors_unless_per_tensor():
    def run(**options):
        model = nn.ParameterDict({"a": torch.zeros(1), "b": torch.zeros(1)})
        delta = {"a": torch.tensor([2.4]), "b": torch.tensor([0.7])}
        return aggregate([delta], model, privacy=clip_only(**options), clients_per_round=1)

    close(run(), [0.96, 0.28])
    close(run(per_tensor=True), [math.sqrt(0.5), 0.7])


@pytest.mark.parametrize("size", [3, 1_000_000])
def test_updates_are_neither_changed_nor_kept(size):
    model = Point(size)
    aggregator = fdl.Aggregator(model, privacy=fdl.CentralDP(clip_norm=1e4, noise_multiplier=0), clients_per_round=2)
    reused = torch.ones(size)
    aggregator.add({"w": reused})
    aggregator.add({"w": reused.mul_(3)})
    assert (reused == 3).all()
    reused.zero_()
    aggregator.step()
    close(model.w, torch.full((size,), 2.0))


def test_more_updates_than_one_block_holds():
    close(aggregate([vector(k, 1) for k in range(601)]), [300, 1])


@pytest.mark.parametrize("privacy", [None, clip_only(), clip_only(per_tensor=True)])
def test_a_stack_gives_what_its_updates_give_one_by_one(privacy, device):
    stack, weights = {"weight": torch.randn(700, 3, 100), "bias": torch.randn(700, 3)}, torch.rand(700) + 0.1
    stack["bias"][5, 0] = math.nan
    model = nn.Linear(100, 3).to(device)
    singles = [{name: tensor[k] for name, tensor in stack.items()} for k in range(700)]
    with pytest.warns(fdl.FedDLWarning, match="left out"):
        expected = aggregate(singles, copy.deepcopy(model), weights.tolist(), privacy=privacy, clients_per_round=9)
    aggregator = fdl.Aggregator(model, privacy=privacy, clients_per_round=9)
    with pytest.raises(fdl.SettingError, match=r"not \(2, 3, 100\)"):
        aggregator.add_stacked(stack, [1, 1])
    aggregator.add_stacked(stack, weights)
    with pytest.warns(fdl.FedDLWarning, match="left out"):
        aggregator.step()
    close(flat(model), expected)


def test_server_momentum_follows_the_textbook_recursion():
    model = Point()
    aggregator = fdl.Aggregator(model, server_optimizer=lambda p: torch.optim.SGD(p, lr=0.5, momentum=0.9))
    for _ in range(2):
        aggregator.add(vector(1, -2))
        aggregator.step()
    close(model.w, [1.45, -2.9])
    assert model.w.grad is None


def test_server_adam_takes_a_first_step_of_lr():
    close(aggregate([vector(5, -0.1)], server_optimizer=lambda p: torch.optim.Adam(p, lr=0.25)), [0.25, -0.25])


def test_float_buffers_bypass_the_optimizer_and_integer_buffers_stay_integers():
    model = nn.BatchNorm1d(1, affine=True)
    still = {"weight": torch.zeros(1), "bias": torch.ones(1)}
    deltas = [
        {**still, "running_mean": torch.tensor([mean]), "num_batches_tracked": torch.tensor(count)}
        for mean, count in [(1.0, 2), (3.0, 5), (8.0, 4)]
    ]
    aggregate(deltas, model, server_optimizer=lambda p: torch.optim.SGD(p, lr=10))
    assert (model.bias.item(), model.running_mean.item(), model.running_var.item()) == (10, 4, 1)
    assert model.num_batches_tracked.dtype == torch.int64
    assert model.num_batches_tracked == 4


def tied_and_frozen(size):
    model = nn.ModuleDict({name: Point(size) for name in ("a", "b", "frozen")})
    model.b.w = model.a.w
    model.frozen.w.requires_grad_(False).normal_()
    return model


def test_tied_weights_count_once_and_frozen_ones_not_at_all():
    model = tied_and_frozen(2)
    delta = {name: torch.tensor([3.0, 4.0]) for name in model.state_dict()}
    aggregate([delta], model, privacy=clip_only(), clients_per_round=1)
    close(model.b.w, [0.6, 0.8])


@pytest.mark.filterwarnings("ignore:The model is unlikely")
def test_tied_weights_are_noised_once_and_frozen_ones_never():
    model = tied_and_frozen(20_000)
    frozen = model.frozen.w.clone()
    aggregate([], model, privacy=fdl.CentralDP(clip_norm=1, noise_std=2.0, seed=0), clients_per_round=1)
    assert model.a.w is model.b.w
    assert model.a.w.std().item() == pytest.approx(2, rel=0.02)
    assert torch.equal(model.frozen.w, frozen)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("optimizer", [None, lambda parameters: torch.optim.SGD(parameters, lr=1)])
def test_small_updates_add_up_in_a_low_precision_model(dtype, optimizer):
    model = Point(1, dtype)
    nn.init.ones_(model.w)
    aggregator = fdl.Aggregator(model, server_optimizer=optimizer)
    for _ in range(512):
        aggregator.add(vector(2**-12))
        aggregator.step()
    assert (model.w.dtype, model.w.item()) == (dtype, 1.125)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_weights_that_the_user_loads_between_rounds_are_the_next_start(dtype):
    model = Point(1, dtype)
    aggregator = fdl.Aggregator(model, server_optimizer=lambda p: torch.optim.SGD(p, lr=1))
    aggregator.step()
    model.w.data = torch.tensor([8.0], dtype=dtype)
    aggregator.add(vector(1))
    aggregator.step()
    assert model.w.item() == 9


def test_float64_keeps_its_precision():
    model = Point(1, torch.float64)
    aggregate([{"w": torch.tensor([1 + 2**-40], dtype=torch.float64)}], model)
    assert model.w.item() == 1 + 2**-40


def test_channels_last_keeps_its_layout_and_its_order():
    model = nn.Conv2d(3, 2, 2, bias=False).to(memory_format=torch.channels_last)
    delta, before = torch.arange(24.0).view(2, 3, 2, 2), model.weight.detach().clone()
    aggregate([{"weight": delta}], model, server_optimizer=lambda p: torch.optim.SGD(p, lr=1))
    close(model.weight, before + delta)
    assert model.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("privacy", [None, clip_only(), clip_only(clip="aggregate"), clip_only(per_tensor=True)])
@pytest.mark.parametrize("deltas", [[], [vector(0, 0)]])
def test_no_update_or_a_zero_one_leaves_the_model_alone(privacy, deltas):
    close(aggregate(deltas, privacy=privacy, clients_per_round=1), [0, 0], tolerance=0)


BROKEN = {
    "nan": vector(math.nan, 1),
    "inf": vector(math.inf, -math.inf),
    "shape": vector(1, 2, 3),
    "broadcastable shape": vector(1),
    "name": {"v": torch.ones(2)},
    "extra name": {"w": torch.ones(2), "v": torch.ones(2)},
    "no tensor": {"w": None},
    "no mapping": [torch.ones(2)],
}


@pytest.mark.parametrize("broken", BROKEN.values(), ids=BROKEN)
@pytest.mark.parametrize(
    ("privacy", "expected"),
    [(None, [0.3, 0.15]), (clip_only(clip="aggregate"), [0.3, 0.15]), (clip_only(), [0.2, 0.1])],
)
def test_a_broken_update_is_left_out_and_the_others_count_in_full(broken, privacy, expected):
    with pytest.warns(fdl.FedDLWarning, match="left out") as warnings:
        found = aggregate([vector(0.6, 0), broken, broken, vector(0, 0.3)], privacy=privacy, clients_per_round=3)
    close(found, expected)
    assert len(warnings) == 1


def test_an_update_of_1e30_is_clipped_under_dp_and_left_out_without():
    deltas = [{"w": torch.full((400,), value)} for value in (1e30, 0.01)]
    close(aggregate(deltas, Point(400), privacy=clip_only(), clients_per_round=2), [0.03] * 400)
    with pytest.warns(fdl.FedDLWarning, match="overflowing"):
        close(aggregate(deltas, Point(400)), [0.01] * 400)


@pytest.mark.parametrize("weight", [-1, math.nan, math.inf, "3"])
def test_a_bad_weight_is_refused_and_the_round_goes_on(weight):
    aggregator = fdl.Aggregator(Point())
    aggregator.add(vector(1, 1))
    with pytest.raises(fdl.SettingError, match="weight must be"):
        aggregator.add(vector(9, 9), weight)
    aggregator.step()
    close(aggregator.model.w, [1, 1])


@pytest.mark.parametrize("size", [2, 1_000_000])
@pytest.mark.parametrize(
    ("weights", "mean"), [([1e308, 1e308], 2), ([1, 1e300], 3), ([3e-300, 1e-300], 1.5), ([1, 7], 2.75), ([0, 1], 3)]
)
def test_weights_of_any_size_give_the_weighted_mean(size, weights, mean):
    deltas = [{"w": torch.full((size,), value)} for value in (1.0, 3.0)]
    close(aggregate(deltas, Point(size), weights)[:2], [mean, mean])


def test_no_weight_raises_a_clients_influence_under_client_clipping():
    close(
        aggregate([vector(1, 0), vector(0, 1)], None, [1e30, 1], privacy=clip_only(), clients_per_round=2), [0.5, 0.5]
    )


def test_alone_it_claims_no_amplification():
    aggregator = fdl.Aggregator(Point(), privacy=fdl.CentralDP(clip_norm=1, noise_multiplier=1), clients_per_round=10)
    assert aggregator.epsilon == 0
    aggregator.step()
    assert aggregator.epsilon == pytest.approx(4.728507067217623)
    assert aggregator.privacy_report().sample_rate == 1
    assert fdl.Aggregator(Point()).epsilon == math.inf


def test_no_round_runs_past_the_budget():
    aggregator = fdl.Aggregator(Point(), privacy=fdl.CentralDP(clip_norm=1, epsilon=2), clients_per_round=9, rounds=3)
    for _ in range(3):
        aggregator.step()
    before = flat(aggregator.model)
    for call in (lambda: aggregator.add(vector(1, 1)), aggregator.step):
        with pytest.raises(fdl.BudgetError):
            call()
    assert 1.999 < aggregator.epsilon <= 2
    assert torch.equal(flat(aggregator.model), before)


def test_a_step_that_diverges_is_undone():
    aggregator = fdl.Aggregator(Point(2, torch.float16))
    aggregator.add(vector(1, 1e6))
    with pytest.raises(fdl.DivergenceError):
        aggregator.step()
    aggregator.add(vector(1, 2))
    aggregator.step()
    close(aggregator.model.w, [1, 2])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"privacy": clip_only()}, "needs clients_per_round"),
        ({"privacy": fdl.CentralDP(clip_norm=1, epsilon=1), "clients_per_round": 2}, "needs rounds"),
        ({"privacy": {"clip_norm": 1}}, "instance of CentralDP"),
        ({"server_optimizer": torch.optim.LBFGS}, "needs a loss"),
        ({"server_optimizer": lambda _: torch.optim.SGD(Point().parameters())}, "parameters that it is given"),
        ({"server_optimizer": torch.optim.SGD(Point().parameters())}, "must be a function"),
    ],
)
def test_bad_settings(options, message):
    with pytest.raises(fdl.SettingError, match=message):
        fdl.Aggregator(Point(), **options)

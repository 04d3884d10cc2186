"""No client, however hostile, moves the un-noised result by more than the sensitivity."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import Point, flat, toy_privacy
from torch import nn
from torch.utils.data import TensorDataset

import feddl_torch as fdl
from feddl_torch.blocks import Block, Dense
from feddl_torch.privacy.clipping import Clip, ClippedSum
from feddl_torch.tally import Tally
from feddl_torch.weights import Layout

pytestmark = [toy_privacy, pytest.mark.filterwarnings("ignore:An update")]

SIZES = {"small": 3, "large": 700}
magnitudes = st.sampled_from([0.0, 1e-30, 1e-3, 1.0, 30.0, 1e10, 1e20, 1e30, 3e38, math.inf, math.nan])


def random_update(generator, magnitude):
    return {name: (torch.rand(size, generator=generator) * 2 - 1) * magnitude for name, size in SIZES.items()}


def released(contributions, privacy, cohort):
    model = nn.ParameterDict({name: torch.zeros(size) for name, size in SIZES.items()})
    aggregator = fdl.Aggregator(model, privacy=privacy, clients_per_round=cohort)
    for delta, weight in contributions:
        aggregator.add(delta, weight)
    aggregator.step()
    return flat(model).double()


@pytest.mark.parametrize("clip", ["client", "aggregate"])
@given(
    seed=st.integers(0, 1000),
    others=st.lists(magnitudes, max_size=5),
    hostile=magnitudes,
    weight=st.sampled_from([1e-9, 1.0, 1e9, 1e300]),
    clip_norm=st.sampled_from([1e-6, 0.1, 1.0, 1e4]),
    per_tensor=st.booleans(),
    position=st.integers(0, 5),
)
def test_adding_a_hostile_client(clip, seed, others, hostile, weight, clip_norm, per_tensor, position):
    generator = torch.Generator().manual_seed(seed)
    honest = [(random_update(generator, magnitude), 1.0) for magnitude in others]
    joined = [*honest[:position], (random_update(generator, hostile), weight), *honest[position:]]
    privacy = fdl.CentralDP(clip_norm=clip_norm, noise_multiplier=0, clip=clip, per_tensor=per_tensor)
    sensitivity = clip_norm / 4 if clip == "client" else 2 * clip_norm
    assert (released(joined, privacy, 4) - released(honest, privacy, 4)).norm() <= sensitivity * (1 + 1e-6)


def test_one_client_really_can_swing_the_clipped_mean_by_2c():
    privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=0, clip="aggregate")
    honest, hostile = ({name: torch.full((size,), value) for name, size in SIZES.items()} for value in (1.0, -9.0))
    swing = released([(honest, 1), (hostile, 1)], privacy, 2) - released([(honest, 1)], privacy, 2)
    assert swing.norm() == pytest.approx(2, rel=1e-4)


def clipped_norm(values, clip_norm, device):
    model = Point(len(values)).to(device)
    aggregator = fdl.Aggregator(
        model, privacy=fdl.CentralDP(clip_norm=clip_norm, noise_multiplier=0), clients_per_round=1
    )
    aggregator.add({"w": values})
    aggregator.step()
    return flat(model).double().norm().item()


@pytest.mark.parametrize("size", [1, 255, 257, 12_000_001])
@pytest.mark.parametrize("value", [1.1, 1e20])
def test_a_clipped_norm_is_never_above_c_and_barely_below(size, value, device):
    for values in (torch.full((size,), value), (torch.rand(size) + 1) * value):
        assert 0.7 * (1 - 6e-5) <= clipped_norm(values, 0.7, device) <= 0.7


@pytest.mark.parametrize("clip_norm", [1e-10, 1e-5, 3e-5, 1e-3])
def test_a_scale_below_float32s_normal_range_is_rounded_down(clip_norm, device):
    assert clipped_norm(torch.full((1000,), 3e38), clip_norm, device) <= clip_norm


def test_low_precision_settings_do_not_reach_the_clipping(device):
    def run():
        model = Point(5000).to(device)
        aggregator = fdl.Aggregator(model, privacy=fdl.CentralDP(clip_norm=1, noise_multiplier=0), clients_per_round=1)
        for row in rows:
            aggregator.add({"w": row})
        aggregator.step()
        return flat(model)

    rows = torch.randn(20, 5000)
    expected = run()
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast(device, torch.bfloat16):
            assert torch.equal(run(), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")


class Signed(fdl.ClientTrainer):
    def loss(self, model, batch):
        return (model(batch[0]) * batch[1]).sum()


@pytest.mark.parametrize("gap", [0, 1e-7, 1e-5, 1e-3, 3e-2, 1])
@pytest.mark.parametrize("scale", [1e2, 1e4, 1e18])
def test_near_duplicate_inputs_with_opposite_gradients_stay_within_c(gap, scale, device):
    """A float32 Gram matrix cancels on these, and reads a large update as a small one."""
    inputs, signs = torch.randn(64) * scale, torch.randn(64)
    hostile = TensorDataset(torch.stack([inputs, inputs * (1 + gap * torch.randn(64))]), torch.stack([signs, -signs]))
    honest = TensorDataset(torch.randn(2, 64), torch.randn(2, 64))

    def run(clients):
        model = nn.Linear(64, 64, bias=False)
        nn.init.zeros_(model.weight)
        privacy = fdl.CentralDP(clip_norm=0.01, noise_multiplier=0)
        fdl.Session(model, Signed(lr=1), clients, rounds=1, privacy=privacy, engine="batched", device=device).run()
        return flat(model).double() * len(clients)

    assert (run([honest, hostile]) - run([honest, []])).norm() <= 0.01 * (1 + 1e-6)


def test_rounding_over_many_equal_factors_stays_within_c(device):
    model = nn.Linear(512, 512, bias=False)
    nn.init.zeros_(model.weight)
    clients = [TensorDataset(torch.ones(170, 512), torch.ones(170, 512))]
    privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=0)
    fdl.Session(
        model, Signed(batch_size=None), clients, rounds=1, privacy=privacy, engine="batched", device=device
    ).run()
    assert 0.9999 < flat(model).double().norm() <= 1


def test_a_large_cohorts_sum_is_kept_in_float64():
    def total(last_rows):
        reducer = ClippedSum(Layout(Point(50), buffers=False), Tally(torch.device("cpu")), Clip(1.0))
        for rows in [200] * 500 + [last_rows]:
            reducer.add(Block([Dense(row.repeat(rows, 1))], [1.0] * rows, range(rows)))
        return reducer.result()

    row = torch.rand(50) + 1
    assert (total(2) - total(1)).norm() == pytest.approx(1, abs=2e-5)


def test_a_large_client_that_changes_how_a_block_is_held_moves_the_sum_by_at_most_c(device):
    """With it, 200 aligned updates are stored whole, and without it as factors. Their margins must be equal."""
    inputs, signs = torch.randn(20, 64), torch.randn(20, 64)
    small = TensorDataset(inputs, signs)

    def run(first):
        model = nn.Linear(64, 64, bias=False)
        nn.init.zeros_(model.weight)
        privacy, trainer = fdl.CentralDP(clip_norm=1, noise_multiplier=0), Signed(batch_size=20, shuffle=False)
        fdl.Session(model, trainer, [first] + [small] * 200, rounds=1, privacy=privacy, device=device).run()
        return flat(model).double() * 201

    large = TensorDataset(inputs.repeat(3, 1), signs.repeat(3, 1))
    assert (run(large) - run([])).norm() <= 1 + 2e-4

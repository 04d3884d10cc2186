"""The ceiling that its own noise puts on an adaptive clip norm."""

import math
from functools import partial

import pytest
import torch
from support import Point, Push, push_session, pushing, toy_privacy
from torch import nn

import feddl_torch as fdl
from feddl_torch.privacy.adaptive import AdaptiveNorm

pytestmark = toy_privacy
FAR = [pushing([1e6] + [0] * 99)] * 10


def central(noise_multiplier=0.8, **auto):
    """With 100 weights and 10 clients, a round's noise has norm 0.8 / sqrt(1 - 0.36) * sqrt(100) / 10 = 1 clip norm."""
    auto = fdl.AutoClip(**{"start": 50.0, "share": 0.36, "max_noise": 2.0} | auto)
    return fdl.CentralDP(clip_norm=auto, noise_multiplier=noise_multiplier, seed=0)


def second_norm(privacy, model=None, rounds=25, **options):
    session = push_session(FAR, model=model or Point(100), privacy=privacy, rounds=rounds, **options)
    session.step()
    return session.privacy_report().clip_norm


@pytest.mark.parametrize(
    ("weights", "noise_so_far", "size"),
    [
        ([torch.zeros(7, 3), torch.zeros(7), torch.zeros(9, 2, 5, 5)], 0, 4),
        ([torch.full((4, 4), 3.0), torch.tensor([5.0])], 0, 13),
        ([torch.full((4, 4), 3.0), torch.tensor([5.0])], 144, 5),
        ([torch.full((4, 4), 3.0), torch.tensor([5.0])], 1000, 2),
        ([torch.zeros(())], 0, 1),
    ],
)
def test_the_weights_size_leaves_out_their_noise_and_is_at_least_that_of_unit_rows(weights, noise_so_far, size):
    state = AdaptiveNorm(100.0, noise_ratio=0.5, noise_so_far=noise_so_far)
    assert state.capped(weights, rounds=36, max_noise=3).norm == pytest.approx(size)
    assert state._replace(norm=0.1).capped(weights, rounds=36, max_noise=3).norm == 0.1


@pytest.mark.parametrize(("rounds", "norm"), [(25, 0.4), (400, 0.1)])
def test_the_planned_rounds_share_the_noise(rounds, norm):
    assert second_norm(central(), rounds=rounds) == pytest.approx(norm)


def test_larger_weights_bear_more_noise():
    nn.init.constant_((model := Point(100)).w, 3.0)
    assert second_norm(central(), model) == pytest.approx(2 * 30 / 5)


@pytest.mark.parametrize(
    ("optimizer", "norm"),
    [
        (partial(torch.optim.SGD, lr=0.5), 0.8),
        (partial(torch.optim.SGD, lr=0.5, momentum=0.9), 0.08),
        (partial(torch.optim.SGD, lr=1.0, momentum=0.9, dampening=0.9), 0.4),
        (partial(torch.optim.Adam, lr=0.01), 0.4),
    ],
)
def test_the_ceiling_allows_for_the_server_optimiser(optimizer, norm):
    assert second_norm(central(), server_optimizer=optimizer) == pytest.approx(norm)


def test_without_noise_or_a_limit_the_norm_follows_the_quantile_alone():
    assert second_norm(central(noise_multiplier=0, quantile=0.5)) == pytest.approx(50 * math.exp(2))
    assert second_norm(central(max_noise=None)) > 50


def test_a_start_far_above_the_ceiling_leaves_no_noise_and_later_rounds_count_theirs():
    session = push_session(FAR, model=Point(100), privacy=central(), rounds=25)
    session.step()
    assert not session.model.w.any()
    session.step()
    assert session._server.plan.adaptive.noise_so_far == pytest.approx(0.4**2)


def test_an_aggregator_without_a_plan_allows_for_100_rounds():
    aggregator = fdl.Aggregator(Point(100), privacy=central(), clients_per_round=10)
    aggregator.step()
    assert aggregator.privacy_report().clip_norm == pytest.approx(0.2)


def test_a_norm_cannot_feed_on_its_own_noise():
    class Overshoots(fdl.ClientTrainer):
        def loss(self, model, batch):
            return (model.w - batch[0]).square().sum()

    def distance(max_noise):
        privacy, clients = central(1.6, start=1.0, max_noise=max_noise), [pushing([0.1] * 100)] * 10
        session = push_session(clients, model=Point(100), trainer=Overshoots(lr=1.0), privacy=privacy, rounds=30)
        session.run()
        return (session.model.w - 0.1).norm()

    assert distance(1.0) < 1
    assert distance(None) > 100


def test_record_dp_measures_the_noise_that_the_clients_learning_rate_lets_through():
    # A step of 0.5 on 10 rows has noise of norm 0.5 * 0.8 / sqrt(1 - 0.36) * sqrt(10,000) / 10 = 5 clip norms.
    privacy = fdl.RecordDP(clip_norm=central().clip_norm, noise_multiplier=0.8, seed=0)
    clients, trainer = [pushing([1e6] + [0] * 9999, examples=10)], Push(lr=0.5, batch_size=10)
    session = push_session(clients, model=Point(10_000), trainer=trainer, privacy=privacy, rounds=25)
    session.step()
    assert session.privacy_report().clip_norm == pytest.approx(2 / (5 * 5), rel=0.03)


def test_steps_that_do_not_shrink_with_the_norm_do_not_drag_the_ceiling_down():
    state = AdaptiveNorm(1.0)
    for bound in (0.0, 3.0, 2.0, 8.0, 0.0, math.nan, math.inf):
        state = state.knowing(bound)
    assert state.noise_ratio == 2


def test_the_ceiling_resumes(tmp_path):
    def opened(folder):
        return push_session(FAR, model=Point(100), privacy=central(), rounds=6, run_dir=folder)

    for _ in range(6):
        opened(tmp_path).step()
    history = opened(None).run()
    assert history == opened(tmp_path).history
    assert history[-1].private_metrics["clip_norm"] > 2 * history[1].private_metrics["clip_norm"]


def test_a_failed_round_counts_no_noise():
    class Fails(Push):
        def evaluate(self, model, data):
            return {"ratio": 1 / int(not model.w.any())}

    options = {"model": Point(100), "trainer": Fails(lr=1.0), "test_data": FAR[0]}
    session = push_session(FAR, privacy=central(start=0.5), **options)
    with pytest.raises(ZeroDivisionError):
        session.step()
    assert session._server.plan.adaptive == AdaptiveNorm(0.5)


@pytest.mark.parametrize("value", [0, -1, math.nan, math.inf, "high"])
def test_a_bad_limit_is_refused(value):
    with pytest.raises(fdl.SettingError, match="max_noise"):
        fdl.AutoClip(max_noise=value)

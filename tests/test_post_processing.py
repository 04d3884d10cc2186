"""Schedules and the average of the models, against values worked out by hand."""

import math

import pytest
import torch
from safetensors.torch import load_file
from support import Point, Push, close, push_session, pushing, toy_privacy

import feddl_torch as fdl

pytestmark = toy_privacy


class Reports(Push):
    fails = False

    def evaluate(self, model, data):
        if self.fails:
            raise KeyError
        return {"w": model.w[0]}


def walking(**options):
    """Round t ends at w = (t, 0), unless a schedule says otherwise."""
    options = {"trainer": Reports(lr=1.0), "rounds": 3, "test_data": pushing([0, 0])} | options
    return push_session([pushing([1, 0])], **options)


def test_a_schedule_rises_holds_and_falls():
    schedule = fdl.Schedule(rounds=7, peak=6.0, warmup=2, cooldown=3, final=2.0)
    assert [schedule(round) for round in range(1, 10)] == [2, 4, 6, 6, 5, 4, 3, 2, 2]
    cosine = fdl.Schedule(rounds=2, shape="cosine")
    assert [cosine(round) for round in (1, 2, 3)] == pytest.approx([0.75, 0.25, 0])


@pytest.mark.parametrize("bad", [{"warmup": 6}, {"warmup": 3, "cooldown": 3}, {"final": 2}, {"shape": "step"}])
def test_a_bad_schedule_is_refused(bad):
    with pytest.raises(fdl.SettingError, match=list(bad)[-1]):
        fdl.Schedule(rounds=5, **bad)


@pytest.mark.parametrize(
    ("optimizer", "expected"),
    [(None, [1, 1.5, 1.75]), (lambda parameters: torch.optim.SGD(parameters, lr=2.0, momentum=0.5), [2, 3.5, 4.375])],
)
def test_a_server_schedule_scales_each_step_across_resumes(optimizer, expected, tmp_path, device):
    options = {"server_optimizer": optimizer, "run_dir": tmp_path, "device": device}
    steps = [walking(server_schedule=lambda round: 2 ** (1 - round), **options).step() for _ in range(3)]
    assert [record.metrics["w"] for record in steps] == expected
    with pytest.raises(fdl.SettingError, match=r"server_schedule\(3\)"):
        walking(server_schedule=lambda round: 1 / round, **options)


def test_a_bad_rate_is_found_before_its_round_is_charged():
    session = walking(server_schedule=lambda round: 1.5 - round, privacy=fdl.CentralDP(clip_norm=1.0, epsilon=8.0))
    with pytest.raises(fdl.SettingError, match=r"server_schedule\(2\)"):
        session.run()
    assert session.privacy_report().rounds == 1


@pytest.mark.parametrize(("decay", "expected"), [(0, [1, 2, 3]), (0.5, [1, 5 / 3, 17 / 7]), (1, [1, 1.5, 2])])
def test_the_average_is_evaluated_exported_and_resumed_but_not_trained_from(decay, expected, tmp_path, device):
    for _ in range(3):
        walking(average_decay=decay, run_dir=tmp_path, device=device).step()
    session = walking(average_decay=decay, run_dir=tmp_path, device=device)
    assert [record.metrics["w"] for record in session.history] == pytest.approx(expected)
    assert session.evaluate(pushing([0, 0]))["w"] == pytest.approx(expected[-1])
    close(session.model.w, [3, 0])
    close(load_file(fdl.export(session, tmp_path)[0])["w"], [expected[-1], 0])
    with pytest.raises(fdl.SettingError, match="average_decay"):
        walking(average_decay=0.9, run_dir=tmp_path)


def test_a_failed_round_leaves_the_average_as_it_was():
    session = walking(average_decay=1.0, trainer=(trainer := Reports(lr=1.0)))
    session.step()
    trainer.fails = True
    with pytest.raises(KeyError):
        session.step()
    trainer.fails = False
    assert session.step().metrics["w"] == 1.5


def test_an_aggregator_schedules_and_averages_and_keeps_a_models_dtype_mode_and_masks():
    model = Point(dtype=torch.bfloat16).eval()
    model.register_buffer("mask", torch.tensor([-math.inf, 0]))
    model.register_buffer("count", torch.tensor(0))
    aggregator = fdl.Aggregator(model, server_schedule=lambda step: step, average_decay=1)
    for _ in range(2):
        aggregator.add({"w": torch.ones(2), "mask": torch.tensor([0.0, 1.0]), "count": torch.tensor(1)})
        aggregator.step()
    mean = aggregator.averaged_model
    assert (model.w.tolist(), model.mask.tolist()) == ([3, 3], [-math.inf, 2])
    assert (mean.w.tolist(), mean.mask.tolist(), mean.count.item()) == ([2, 2], [-math.inf, 1.5], 2)
    assert (mean.w.dtype, mean.training) == (torch.bfloat16, False)

"""`feddl plan` compares the modes with the figures that real runs have."""

import math
import re
import warnings
from unittest import mock

import pytest
import torch
from support import Point, Push, flat, push_session, toy_privacy
from torch.utils.data import TensorDataset
from typer.testing import CliRunner

import feddl_torch as fdl
from feddl_torch.cli import app
from feddl_torch.privacy.skellam import Skellam

BUDGET = {"clip_norm": 0.3, "epsilon": 2.0, "seed": 0}
SIZE = 20_000
SHAPE = "--population 40 --clients-per-round 4 --rounds 15"
JOB = f"{SHAPE} --epsilon 2 --parameters {SIZE} --rows 6 --batch-size 2 --epochs 2"


def plan(options):
    """The table's cells by the name of their row, and all the words."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", fdl.FedDLWarning)
        result = CliRunner().invoke(app, ["plan", *options.split()], catch_exceptions=False)
    assert result.exit_code == 0
    rows = [re.split(r"  +", line) for line in result.output.split("\n\n")[2].splitlines()]
    return {name: cells for name, *cells in rows}, " ".join(result.output.split())


def number(cell):
    return float(cell.rstrip("!").replace(",", ""))


@pytest.fixture(scope="module")
def table():
    return plan(JOB)[0]


@toy_privacy
@pytest.mark.parametrize(("column", "cohort"), [(0, 4), (2, 16)])
@pytest.mark.parametrize(
    ("mode", "privacy", "secure"),
    [
        ("CentralDP", fdl.CentralDP(**BUDGET), None),
        ('CentralDP(sampling="rotate")', fdl.CentralDP(**BUDGET, sampling="rotate"), None),
        ("CentralDP, secure aggregation", fdl.CentralDP(**BUDGET), fdl.SecureAggregation(masks=False)),
        ('CentralDP(clip="aggregate")', fdl.CentralDP(**BUDGET, clip="aggregate"), None),
        ("DistributedDP", fdl.DistributedDP(**BUDGET), fdl.SecureAggregation(masks=False)),
        ('LocalDP(adjacency="zero")', fdl.LocalDP(**BUDGET, adjacency="zero"), None),
        ("LocalDP", fdl.LocalDP(**BUDGET), None),
        ("RecordDP", fdl.RecordDP(**BUDGET), None),
    ],
)
def test_each_ratio_is_the_noise_that_a_real_round_adds(table, mode, privacy, secure, column, cohort):
    session = push_session(
        [TensorDataset(torch.zeros(6, SIZE))] * 40,
        model=Point(SIZE),
        trainer=Push(lr=1.0, batch_size=2, epochs=2),
        rounds=15,
        clients_per_round=cohort,
        privacy=privacy,
        secure_aggregation=secure,
    )
    session.step()
    largest_signal = 0.3 * (6 if mode == "RecordDP" else 1)
    measured = float(flat(session.model).norm()) / largest_signal
    assert table["clients a round"][column] == str(cohort)
    assert number(table[mode][column]) == pytest.approx(measured, rel=0.02)


@toy_privacy
def test_the_ratio_of_correlated_noise_is_what_a_real_run_leaves_for_each_round(table):
    privacy = fdl.CentralDP(**BUDGET, correlated=fdl.BLT())
    session = push_session([[]] * 40, model=Point(SIZE), rounds=15, clients_per_round=4, privacy=privacy)
    session.run()
    ratio = number(table["CentralDP(correlated=BLT())"][0])
    assert ratio == pytest.approx(float(flat(session.model).norm()) / 0.3 / math.sqrt(15), rel=0.02)
    assert ratio < number(table['CentralDP(sampling="rotate")'][0])


def test_a_billion_parameters_cost_neither_memory_nor_a_table_of_noise():
    shape = "--population 1000000 --clients-per-round 1000 --rounds 1000 --epsilon 3 --parameters"
    with mock.patch.object(Skellam, "__init__", side_effect=AssertionError):
        small, large = plan(f"{shape} 1000")[0], plan(f"{shape} {10**9}")[0]
        # 40 terabytes, if they were allocated.
        assert "CentralDP" in plan(f"{shape} {10**13}")[0]
    assert number(large["CentralDP"][0]) == pytest.approx(1000 * number(small["CentralDP"][0]))
    assert [cell.endswith("!") for cell in (small["CentralDP"][0], large["LocalDP"][0])] == [False, True]


def test_a_mode_that_refuses_says_why_and_the_others_still_answer():
    table, words = plan("--population 3 --clients-per-round 1 --rounds 3 --epsilon 1 --parameters 100")
    assert table["clients a round"] == ["1", "2", "3"]
    assert table["DistributedDP"][0] == "refused"
    assert math.isfinite(number(table["DistributedDP"][1]) + number(table["LocalDP"][0]))
    assert "DistributedDP refuses a cohort of 1: secure aggregation needs at least 2 clients" in words


def test_a_noise_multiplier_sets_the_budget_of_all_modes():
    table, words = plan("--population 100 --clients-per-round 100 --rounds 4 --noise-multiplier 5 --parameters 10000")
    assert number(table["CentralDP"][0]) == 5 / 100 * 100
    assert number(table["LocalDP"][0]) == 2 * 5 / 10 * 100
    assert len(set(re.findall(r"epsilon ([\d.]+)", words))) == 1


def test_record_dp_is_marked_where_its_noise_is_hopeless(table):
    assert number(table["RecordDP"][0]) > 20
    assert table["RecordDP"][0].endswith("!")


def test_a_refusal_of_several_cohorts_is_given_once():
    table, words = plan(f"{SHAPE} --epsilon 1 --parameters {10**12}")
    assert table["DistributedDP"] == ["refused"] * 4
    assert words.count("DistributedDP refuses") == 1

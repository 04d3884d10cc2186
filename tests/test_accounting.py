import json
import math
import subprocess
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import feddl_torch as fdl
from feddl_torch.privacy.accounting import ORDERS
from feddl_torch.privacy.report import rounded_up

# Sample rate, multiplier, steps, delta, epsilon by Opacus 1.6, and the tighter one by dp-accounting 0.6's PLD.
REFERENCE = [
    (0.01, 1.0, 1000, 1e-05, 2.1013652716430564, 1.82893),
    (0.1, 1.0, 100, 1e-05, 7.899255002434629, 7.04663),
    (0.1, 2.0, 200, 1e-05, 3.6797458455819227, 3.35976),
    (1.0, 1.0, 1, 1e-05, 4.728507067217623, 4.37718),
    (1.0, 5.0, 100, 1e-05, 10.725509696418232, 9.99726),
    (1e-05, 1.0, 10000, 1e-08, 0.6537718321719406, 0.00574059),
    (0.1, 0.25, 100, 1e-05, 193.04295755062017, 163.158),
    (0.1, 0.5, 100, 1e-05, 35.22538440366694, 31.3723),
    (0.1, 50.0, 100, 1e-05, 0.06620174259555203, 0.0588077),
    (1.0, 0.1, 100, 1e-05, 5476.238183578292, 5426.5),
    (0.01, 1000.0, 1000, 1e-05, 0.003552610220707438, 0.000463797),
]


def spent(rate, multiplier, steps, delta=1e-5):
    accountant = fdl.RDPAccountant()
    accountant.step(noise_multiplier=multiplier, sample_rate=rate, steps=steps)
    return accountant.epsilon(delta)


@pytest.mark.parametrize(("rate", "multiplier", "steps", "delta", "rdp", "pld"), REFERENCE)
def test_reference_epsilons(rate, multiplier, steps, delta, rdp, pld):
    epsilon = spent(rate, multiplier, steps, delta)
    assert epsilon == pytest.approx(rdp, rel=1e-9)
    assert epsilon >= pld


@pytest.mark.filterwarnings("ignore:Optimal order")
@settings(max_examples=12)
@given(st.lists(st.tuples(st.floats(0.3, 10), st.floats(1e-4, 1), st.integers(1, 2000)), min_size=1, max_size=2))
def test_composition_agrees_with_opacuss_own_accountant(events):
    from opacus.accountants import RDPAccountant

    ours, theirs = fdl.RDPAccountant(), RDPAccountant()
    theirs.history = events
    for multiplier, rate, steps in events:
        ours.step(noise_multiplier=multiplier, sample_rate=rate, steps=steps)
    assert ours.epsilon(1e-6) == pytest.approx(theirs.get_epsilon(1e-6, alphas=list(ORDERS)), rel=1e-9)


def test_state_survives_json_and_a_bad_state_changes_nothing():
    first, second = fdl.RDPAccountant(), fdl.RDPAccountant()
    first.step(noise_multiplier=1.0, sample_rate=0.1, steps=60)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    for bad in ({}, {"events": [{"steps": 1}]}, {"events": [{"noise_multiplier": 1, "sample_rate": 1, "steps": -1}]}):
        with pytest.raises(fdl.SettingError):
            second.load_state_dict(bad)
    for _ in range(40):
        second.step(noise_multiplier=1.0, sample_rate=0.1)
    assert second.epsilon(1e-5) == pytest.approx(7.899255002434629)


def test_extremes_get_a_right_answer():
    assert fdl.RDPAccountant().epsilon(1e-5) == spent(0, 1, 10) == spent(0.1, 1, 0) == 0
    assert spent(0.1, 0, 1) == spent(0.1, 1e-300, 1) == math.inf
    assert spent(0.5, 1e-5, 1) > 1e9
    for rate, multiplier in [(0.5, 1e300), (0.5, 1e6), (1e-300, 50), (1 - 1e-16, 1e5)]:
        assert 0.003 < spent(rate, multiplier, 1) < 0.004


@pytest.mark.parametrize(
    "bad",
    [
        {"noise_multiplier": math.nan},
        {"noise_multiplier": math.inf},
        {"noise_multiplier": -1},
        {"sample_rate": 1.5},
        {"sample_rate": math.nan},
        {"steps": -1},
        {"steps": 1.5},
    ],
)
def test_bad_events_are_refused(bad):
    with pytest.raises(fdl.SettingError, match=next(iter(bad))):
        fdl.RDPAccountant().step(**{"noise_multiplier": 1, "sample_rate": 0.1, **bad})


@pytest.mark.parametrize(
    ("epsilon", "rate", "steps"), [(0.01, 0.01, 100), (1, 1, 1), (4, 0.1, 100), (1000, 0.5, 10), (2, 1e-6, 10**6)]
)
def test_calibration_is_on_the_safe_side_and_tight(epsilon, rate, steps):
    multiplier = fdl.calibrate(epsilon=epsilon, delta=1e-5, sample_rate=rate, steps=steps)
    assert spent(rate, multiplier, steps) <= epsilon < spent(rate, multiplier * 0.9999, steps)


@pytest.mark.parametrize(("epsilon", "message"), [(1e-4, "out of reach"), (1e12, "protects nothing"), (0, "above 0")])
def test_calibration_refuses_what_it_cannot_do(epsilon, message):
    with pytest.raises(fdl.SettingError, match=message):
        fdl.calibrate(epsilon=epsilon, delta=1e-5, sample_rate=0.1, steps=100)


def test_printing_never_rounds_epsilon_down():
    assert [rounded_up(value) for value in (1.00001, 3.9999, 0.1, 193.043)] == ["1.001", "4", "0.1", "193.1"]


def test_accounting_leaves_logging_alone_and_imports_nothing_heavy():
    program = (
        "import logging, sys, feddl_torch as fdl;"
        "fdl.calibrate(epsilon=1, delta=1e-5, sample_rate=0.1, steps=1);"
        "print(logging.root.handlers, {'opacus', 'torchvision', 'matplotlib'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == "[] set()"

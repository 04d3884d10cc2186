"""The probe rejects a rule whose result depends on the slot or on other slots."""

import pytest
import torch
from engine_cases import CASES, assert_engines_agree, compute_updates

import feddl_torch as fdl
from feddl_torch.engine import program
from feddl_torch.engine.probe import is_slot_invariant


def round_last_slot_differently(tensor):
    result = tensor * 3
    result[-1, -1] = result[-1, -1].nextafter(torch.tensor(torch.inf))
    return result


def reorder_sum_in_one_slot(tensor):
    result = tensor.cumsum(1)[:, -1]
    result[2] = tensor[2].flip(0).unflatten(0, (3, -1)).sum(0).sum()
    return result


def leak_into(tensor, slot):
    result = tensor.clone()
    result[slot] += 0 * tensor[slot - 1]
    return result


FAULTY_RULES = {
    "one ulp in the last slot": round_last_slot_differently,
    "summation order in one slot": reorder_sum_in_one_slot,
    "NaN from the previous slot": lambda tensor: tensor + 0 * tensor.roll(1, 0),
    "NaN into an even slot": lambda tensor: leak_into(tensor, 4),
    "NaN into an odd slot": lambda tensor: leak_into(tensor, 1),
    "NaN from two slots away": lambda tensor: tensor + 0 * tensor.roll(2, 0),
    "maximum over slots": lambda tensor: tensor / tensor.nan_to_num(0, 0).amax(),
    "only the second output": lambda tensor: (tensor, round_last_slot_differently(tensor)),
}


@pytest.mark.parametrize("rule", FAULTY_RULES.values(), ids=FAULTY_RULES)
def test_probe_rejects_a_faulty_rule(rule):
    assert not is_slot_invariant(lambda tensors: rule(*tensors), [torch.zeros(6, 99)])


@pytest.mark.parametrize("rule", [torch.neg, lambda tensor: tensor.amax(1), lambda tensor: (tensor - 2).sqrt()])
def test_probe_accepts_a_rule_that_treats_slots_alike(rule):
    tensor = torch.zeros(6, 99)
    assert is_slot_invariant(lambda tensors: rule(*tensors), [tensor])
    assert not tensor.any()


@pytest.mark.parametrize("has_leak", [False, True])
def test_probe_checks_a_mutating_rule_without_changing_its_input(has_leak):
    def accumulate(tensors):
        return tensors[0].add_(tensors[1].roll(int(has_leak), 0))

    state = torch.zeros(6, 9)
    assert is_slot_invariant(accumulate, [state, torch.zeros(6, 9)]) != has_leak
    assert not state.any()


def test_probe_input_has_the_strides_and_alignment_of_the_real_input():
    def record_layout(tensors):
        layouts.add((tensors[0].stride(), tensors[0].data_ptr() % 64))
        return tensors[0]

    layouts, tensor = set(), torch.zeros(6, 5, 11)[..., 3:].mT
    assert is_slot_invariant(record_layout, [tensor])
    assert layouts == {(tensor.stride(), tensor.data_ptr() % 64)}


def plant_leaking_rule(monkeypatch, *, keep_other_rules):
    def get_planted_rules(node, device):
        def leak(*args):
            return (result := rules[0](*args)) + 0 * result.roll(1, 0)

        rules = get_rules(node, device)
        return [leak, *rules * keep_other_rules] if node.op is torch.ops.aten.mm.default else rules

    get_rules = program.get_rules
    monkeypatch.setattr(program, "get_rules", get_planted_rules)
    monkeypatch.setattr(program, "_RULE_INDICES", {})


@pytest.mark.filterwarnings("ignore:An update")
def test_next_rule_replaces_a_leaking_rule(monkeypatch):
    plant_leaking_rule(monkeypatch, keep_other_rules=True)
    model, trainer, clients = CASES["mlp"].create_job([8] * 4)
    clients[1].tensors[0].fill_(torch.nan)
    assert_engines_agree(model, trainer, clients)


def test_clients_train_sequentially_if_every_rule_leaks(monkeypatch):
    plant_leaking_rule(monkeypatch, keep_other_rules=False)
    with pytest.warns(fdl.FedDLWarning, match="aten.mm.default mixes slots"):
        assert compute_updates(*CASES["mlp"].create_job([8] * 4), "auto")[1].engine == "sequential"

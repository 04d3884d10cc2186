"""Under DP, a privacy unit's update is bitwise independent of every other unit's data, presence and failures."""

import copy
import math
import random
import subprocess
import sys
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from engine_cases import (
    CASES,
    LambdaModule,
    LazyClients,
    compute_updates,
    create_clients,
    create_text_model,
    create_tokens,
    create_trainer,
    create_vectors,
    record_steps,
)
from isolation_program import (
    JOBS,
    NO_NOISE,
    collect_updates,
    create_central_dp,
    find_changed_clients,
    run_round,
    run_trials,
    split_rows,
)
from support import LOOPBACK, find_free_port, flat, toy_privacy
from torch import nn
from torch.utils.data import TensorDataset

import feddl_torch as fdl
from feddl_torch.engine import program
from feddl_torch.engine.dispatch import Engine
from feddl_torch.federation.ranks import RankFederation

pytestmark = toy_privacy


@pytest.fixture
def thread_count(request):
    previous = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield request.param
    torch.set_num_threads(previous)


@pytest.mark.parametrize("lazy", [False, True], ids=["listed", "lazy"])
@pytest.mark.parametrize("name", JOBS)
def test_update_is_bitwise_equal_when_other_clients_change(name, lazy, device):
    with record_steps() as steps:
        trials = run_trials(JOBS[name](), lazy=lazy, seed=name, device=device)
    assert max(slots.width for slots in steps) > 1
    assert not find_changed_clients(trials)


@pytest.mark.parametrize("thread_count", [1, 2, 3], indirect=True)
@pytest.mark.parametrize("name", ["relu boundary", "odd sizes, split among threads", "cnn"])
def test_update_is_bitwise_equal_with_each_thread_count(name, thread_count):
    assert not find_changed_clients(run_trials(JOBS[name](), lazy=False, seed=thread_count, engine="batched"))


@pytest.mark.parametrize("name", ["relu boundary", "dropout"])
def test_update_is_bitwise_equal_on_the_sequential_engine(name):
    assert not find_changed_clients(run_trials(JOBS[name](), lazy=True, engine="sequential"))


@pytest.mark.parametrize("lazy", [False, True], ids=["listed", "lazy"])
@pytest.mark.parametrize("name", ["relu boundary", "odd sizes"])
def test_update_is_bitwise_equal_in_each_poisson_cohort(name, lazy, device):
    trials = run_trials(JOBS[name](), lazy=lazy, clients_per_round=13, device=device)
    assert len({frozenset(updates) for updates, _ in trials}) == 3
    assert len(trials[0][0]) < 18
    assert not find_changed_clients(trials, is_sampled=True)


NOISE = {"clip_norm": 1.0, "noise_multiplier": 1.0}
MODES = {
    "aggregate clipping": {"mode": partial(fdl.CentralDP, **NOISE, clip="aggregate")},
    "per tensor": {"mode": partial(fdl.CentralDP, **NOISE, per_tensor=True)},
    "correlated noise": {"mode": partial(fdl.CentralDP, **NOISE, correlated=fdl.BLT())},
    "local": {"mode": partial(fdl.LocalDP, **NOISE)},
    "distributed": {
        "mode": partial(fdl.DistributedDP, **NOISE),
        "secure_aggregation": fdl.SecureAggregation(masks=False),
    },
}


@pytest.mark.parametrize("options", MODES.values(), ids=MODES)
def test_update_is_bitwise_equal_in_each_dp_mode(options):
    assert not find_changed_clients(run_trials(JOBS["relu boundary"](), lazy=False, **options))


def test_update_is_bitwise_equal_when_other_clients_drop_out(device):
    job, options = JOBS["relu boundary"](), {"privacy": create_central_dp(), "device": device}
    expected, actual = collect_updates(*job, **options), collect_updates(*job, dropout_rate=0.8, **options)
    assert 0 < len(actual) < len(expected) / 2
    assert all(torch.equal(update, expected[id]) for id, update in actual.items())


def test_update_is_bitwise_equal_under_torchrun(tmp_path):
    launch = ["--nproc-per-node", "2", "--master-addr", "127.0.0.1", "--master-port", find_free_port()]
    script = Path(__file__).with_name("isolation_program.py")
    environment = LOOPBACK | {"PYTHONPATH": f"{script.parents[1]}:{LOOPBACK.get('PYTHONPATH', '')}"}
    command = [sys.executable, "-m", "torch.distributed.run", *launch, script, tmp_path]
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=180)
    assert result.returncode == 0, result.stderr
    for first, second in zip(*(torch.load(tmp_path / f"{rank}.pt") for rank in range(2)), strict=True):
        assert first[0][0]
        assert second[0][0]
        merged = [(left | right, mutated) for (left, mutated), (right, _) in zip(first, second, strict=True)]
        assert not find_changed_clients(merged)


def collect_example_gradients(model, trainer, data, privacy_seed, **options):
    """The indices of the first DP-SGD batch, and the bytes of its gradients in any order."""
    batches, gradients, compute_gradients = [], Counter(), Engine.compute_example_gradients

    def record_blocks(engine, request, member, reader, step, indices, weights):
        batches.append(indices)
        for block in compute_gradients(engine, request, member, reader, step, indices, weights):
            gradients.update(row.numpy().tobytes() for row in split_rows(block))
            yield block

    options |= {"privacy": fdl.RecordDP(**NO_NOISE, seed=privacy_seed)}
    # With inputs on the ReLU boundary, rounding fails the check that loss is a mean over examples.
    skip_loss_check = mock.patch("feddl_torch.participant.fitness.refuse_unfit_loss")
    with mock.patch.object(Engine, "compute_example_gradients", record_blocks), skip_loss_check:
        run_round(model, trainer, [data], **options)
    return set(batches[0]), gradients


class PartlyFailingDataset(TensorDataset):
    """`replacements` maps an index to another example, or to `None` if reading it raises."""

    def __init__(self, data, replacements):
        super().__init__(*data.tensors)
        self.replacements = replacements

    def __getitem__(self, index):
        if (example := self.replacements.get(index, super().__getitem__(index))) is None:
            raise OSError("unreadable example")
        return example


@pytest.mark.parametrize("storage", ["tensors", "custom data set"])
@pytest.mark.parametrize("name", ["relu boundary", "odd sizes", "cnn", "sparse table", "dropout", "autocast"])
def test_example_gradient_is_bitwise_equal_when_other_examples_change(name, storage, device):
    model, trainer, clients = JOBS[name]()
    trainer.batch_size, trainer.max_steps = 30, 1
    inputs, labels = (torch.cat(column)[:40] for column in zip(*(data.tensors for data in clients), strict=True))
    original, mutated = TensorDataset(inputs, labels), TensorDataset(inputs.clone(), labels.clone())
    ids = random.Random(name).sample(range(len(inputs)), 7)
    values = (0, math.nan, math.inf, 1e30) if inputs.is_floating_point() else (0, -1, 2005, 2**40)
    for id, value in zip(ids, values, strict=False):
        mutated.tensors[0][id] = value
    mutated.tensors[1][ids[4]] = 3
    if storage == "tensors":
        ids = ids[:5]
    else:
        replacements = {ids[5]: (inputs[0, ..., :-1], labels[0]), ids[6]: None}
        original, mutated = PartlyFailingDataset(original, {}), PartlyFailingDataset(mutated, replacements)
    with record_steps() as steps:
        first, expected = collect_example_gradients(model, trainer, original, 0, device=device)
        second, actual = collect_example_gradients(model, trainer, mutated, 1, device=device)
    assert max(slots.width for slots in steps) > 1
    assert first != second
    assert len(expected) == len(first)
    assert (expected & actual).total() == len((first & second) - set(ids)) > 10


def plant_row_dependent_rule(monkeypatch):
    """Matrix products are a few ulps larger in each later slot."""

    def get_planted_rules(node, device):
        def multiply(*args):
            result = rules[0](*args)
            return result * (1 + 2.0**-22 * torch.arange(len(result)).view(-1, 1, 1))

        rules = get_rules(node, device)
        return [multiply, *rules] if node.op is torch.ops.aten.mm.default else rules

    get_rules = program.get_rules
    monkeypatch.setattr(program, "get_rules", get_planted_rules)
    monkeypatch.setattr(program, "_RULE_INDICES", {})


@pytest.mark.parametrize("has_probe", [False, True])
def test_row_dependent_rule_breaks_the_property_unless_the_probe_runs(has_probe, monkeypatch):
    plant_row_dependent_rule(monkeypatch)
    if not has_probe:
        monkeypatch.setattr(program, "is_slot_invariant", lambda *args: True)
    assert bool(find_changed_clients(run_trials(JOBS["relu boundary"](), lazy=False))) != has_probe


def compute_clipped_sum(model, trainer, clients):
    session = fdl.Session(
        model := copy.deepcopy(model), trainer, clients, rounds=1, privacy=create_central_dp(), seed=0
    )
    initial = flat(model)
    session.run()
    return (flat(model) - initial) * len(clients)


def measure_sensitivity(model, trainer, *populations):
    first, second = (compute_clipped_sum(model, trainer, clients) for clients in populations)
    return (first - second).norm()


def test_one_more_client_moves_the_sum_by_at_most_clip_norm_with_inputs_on_the_relu_boundary():
    model, trainer, clients = JOBS["relu boundary"]()
    ordinary = create_vectors(4, (200,))
    populations = (LazyClients([ordinary, *[clients[1]] * 65, target]) for target in ([], ordinary))
    assert 0.5 < measure_sensitivity(model, trainer, *populations) <= 1 + 1e-4


@pytest.mark.filterwarnings("ignore:An update")
def test_one_more_input_shape_moves_the_sum_by_at_most_clip_norm():
    model, trainer, _ = JOBS["cnn"]()
    trainer.lr, trainer.epochs = 2.0, 10
    others = [create_vectors(4, shape) for shape in [(2, 8, 8)] * 20 + [(2, 8, 9), (2, 9, 8)]]
    blank = TensorDataset(torch.full((4, 2, 8, 8), math.nan), torch.zeros(4).long())
    populations = ([*others, target] for target in (blank, create_vectors(4, (2, 9, 9))))
    assert 0.5 < measure_sensitivity(model, trainer, *populations) <= 1 + 1e-4


@pytest.mark.filterwarnings("ignore::feddl_torch.FedDLWarning")
def test_class_attribute_moves_the_sum_by_at_most_clip_norm():
    def compute_loss(self, model, batch):
        self.statistics["maximum"] = max(self.statistics["maximum"], float(batch[0].abs().max()))
        return F.cross_entropy(model(batch[0] / self.statistics["maximum"]), batch[1])

    trainer = create_trainer({"lr": 10.0}, loss=compute_loss, statistics={"maximum": 1.0})
    others, (inputs, labels) = create_clients([4] * 40), create_vectors(4).tensors
    populations = ([TensorDataset(scale * inputs, labels), *others] for scale in (math.nan, 1000.0))
    assert 0.5 < measure_sensitivity(nn.Linear(6, 3), trainer, *populations) <= 1 + 1e-4


def assert_only_client_changes(id, model, trainer, clients, replacement):
    expected, actual = (
        collect_updates(model, trainer, datasets, privacy=create_central_dp())
        for datasets in (clients, [*clients[:id], replacement, *clients[id + 1 :]])
    )
    assert [index for index in range(len(clients)) if not torch.equal(actual[index], expected[index])] == [id]


def test_client_whose_later_examples_are_larger_changes_no_other_update():
    model, trainer, clients = CASES["pooling"].create_job([8] * 6, shuffle=False)
    replacement = [*create_vectors(4, (2, 8, 8)), *create_vectors(4, (2, 40, 40))]
    assert_only_client_changes(5, model, trainer, clients, replacement)


def test_first_clients_shape_changes_no_other_dropout_mask():
    layers = {"convolution": nn.Conv1d(2, 16, 3), "last": nn.Linear(16, 3)}
    model = LambdaModule(lambda m, x: m.last(F.dropout(m.convolution(x).mT).mean(1)), **layers)
    clients = create_clients(create_dataset=partial(create_vectors, shape=(2, 6)))
    assert_only_client_changes(0, model, create_trainer(), clients, create_vectors(1, (2, 3)))


def test_client_that_falls_back_changes_no_other_update():
    model = LambdaModule(
        lambda m, x: m.last(x[:, :6] * (x.max().item() if x.shape[1] > 6 else 1)), last=nn.Linear(6, 3)
    )
    assert_only_client_changes(3, model, create_trainer(), create_clients(), create_vectors(9, (7,)))


def test_longer_text_changes_no_other_update():
    model, trainer, clients = CASES["bert sequence, lora"].create_job([4] * 4)
    longer = [example | {"input_ids": example["input_ids"].repeat(4)[:12]} for example in clients[0]]
    assert_only_client_changes(0, model, trainer, clients, longer)


@pytest.mark.parametrize("row_count", [40, 2000])
@pytest.mark.parametrize("offset", [0, -1], ids=["too large", "negative"])
def test_index_outside_the_table_is_that_clients_error(offset, row_count, engine):
    clients = create_clients([8] * 5, create_tokens)
    clients[2].tensors[0][-1] = offset or row_count
    with pytest.raises(fdl.ClientError, match="client 2"):
        compute_updates(create_text_model(row_count=row_count), create_trainer(), clients, engine)


def test_unlike_ranks_keep_their_clients_whoever_else_is_sampled():
    federation = RankFederation.__new__(RankFederation)
    federation._team = SimpleNamespace(rank=1, size=2, exchange=lambda digest: [digest, [digest[0] + 1]])
    request = SimpleNamespace(private=True, layout=SimpleNamespace(device=torch.device("cpu")))
    assert federation._own_share(request, [1, 2, 3, 4, 7]) == [1, 3, 7]
    assert federation._own_share(request, [2, 3, 7]) == [3, 7]

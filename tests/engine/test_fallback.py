"""What cannot be batched trains sequentially, with one warning that names the user's line and a remedy."""

import copy
import inspect
import linecache
import random
import re
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from engine_cases import (
    CASES,
    Case,
    LambdaModule,
    assert_updates_close,
    compute_cross_entropy,
    compute_updates,
    create_clients,
    create_forward_case,
    create_hidden_case,
    create_text_model,
    create_tokens,
    create_trainer,
    create_vectors,
)
from support import close, flat, mlp
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence, pad_sequence

import feddl_torch as fdl

ignore_fallback = pytest.mark.filterwarnings("ignore:Training clients one at a time")


def create_scaled_case(get_scale, **options):
    def compute_loss(self, model, batch):
        return compute_cross_entropy(model, batch) * (1 + get_scale(self, batch) / 100)

    return Case(methods={"loss": compute_loss}, **options)


def count_steps(model, inputs):
    model.step_count = getattr(model, "step_count", 0) + 1
    return model.last(model.first(inputs)) * model.step_count


def scale_first_step(model, inputs):
    is_first, model.previous = getattr(model, "previous", None) is None, inputs.sum()
    return model.last(model.first(inputs)) * (3 if is_first else 1)


def carry_state(model, inputs):
    hidden = model.first(inputs) + (model.state if torch.is_tensor(model.state) else 0)
    model.state = hidden.mean(0).detach()
    return model.last(hidden)


def append_to_list(model, inputs):
    model.means.append(inputs.mean())
    return model.last(model.first(inputs + sum(model.means)))


def create_clamping_optimizer(trainer, parameters):
    for parameter in parameters:
        parameter.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return torch.optim.SGD(parameters, lr=trainer.lr)


# Each case, a pattern for its reason and remedy, and a part of the source line that the warning names.
UNBATCHABLE_CASES = {
    "train": (
        Case(methods={"train": lambda self, model, data: fdl.ClientTrainer.train(self, model, data)}),
        "overrides train.*Override loss",
        None,
    ),
    "NumPy": (create_scaled_case(lambda *_: np.random.rand()), "NumPy.*Use torch.rand", None),
    "random": (create_scaled_case(lambda *_: random.random()), "`random`.*Use torch.rand", None),
    "client_id": (
        create_scaled_case(lambda self, _: self.context.client_id),
        "client_id.*in collate",
        "self.context.client_id",
    ),
    "context generator": (
        create_scaled_case(lambda self, _: torch.rand((), generator=self.context.generator)),
        "generator.*in collate",
        "self.context.generator",
    ),
    "item": (create_scaled_case(lambda _, batch: batch[0].max().item()), r"item\(\).*torch.where", ".item()"),
    "string field": (
        create_scaled_case(
            lambda _, batch: len(batch[2][0]),
            create_dataset=lambda size: [(*example, "text") for example in create_vectors(size)],
        ),
        "no tensor.*in collate",
        "len(batch[2][0])",
    ),
    "branch": (create_hidden_case(lambda x: x if x.sum() > 0 else -x), "branches.*torch.where", "x.sum() > 0"),
    "boolean index": (create_hidden_case(lambda x: x + x[x > 0].mean()), "shape depends.*mask", "x[x > 0]"),
    "model generator": (
        create_forward_case(
            lambda m, x: m.last(m.first(x + torch.rand(6, generator=m.generator))), generator=torch.Generator()
        ),
        "generator.*Use torch.rand",
        "generator=m.generator",
    ),
    "write to an attribute": (
        create_forward_case(lambda m, x: m.last(m.first(x)) * m.count.add_(1), count=torch.zeros(())),
        "writes to.*buffer",
        "m.count.add_(1)",
    ),
    "step counter": (create_forward_case(count_steps), "changes an attribute.*buffer", None),
    "first step": (create_forward_case(scale_first_step), "first step differs.*buffer", None),
    "carried state": (create_forward_case(carry_state, state=None), "one step to the next.*buffer", "model.state"),
    "growing list": (create_forward_case(append_to_list, means=[]), "one step to the next.*buffer", "model.means"),
    "closure optimizer": (
        Case(methods={"optimizer": lambda self, parameters: torch.optim.LBFGS(parameters, max_iter=2)}),
        "evaluates the loss",
        None,
    ),
    "hook from the optimizer": (Case(methods={"optimizer": create_clamping_optimizer}), "hook", None),
}


@pytest.mark.parametrize(("case", "pattern", "source"), UNBATCHABLE_CASES.values(), ids=UNBATCHABLE_CASES)
def test_auto_falls_back_with_one_warning_and_batched_raises(case, pattern, source):
    job = case.create_job()
    with pytest.warns(fdl.FedDLWarning, match=f"one at a time.*{pattern}.*engine='sequential'") as caught:
        actual, session = compute_updates(*job, "auto")
    (message,) = (str(warning.message) for warning in caught)
    assert "\n" not in message
    if source:
        line_number = int(re.search(r"test_fallback\.py:(\d+)", message)[1])
        assert source in linecache.getline(inspect.getfile(count_steps), line_number)
    assert session.engine == "sequential"
    assert torch.equal(actual, compute_updates(*job, "sequential")[0])
    with pytest.raises(fdl.SettingError, match=f"engine='batched' cannot be used.*{pattern}"):
        compute_updates(*job, "batched")


def test_generator_in_a_closure_causes_a_fallback():
    generator = np.random.default_rng(0)
    with pytest.warns(fdl.FedDLWarning, match="one at a time.*generator"):
        _, session = compute_updates(*create_scaled_case(lambda *_: generator.random()).create_job(), "auto")
    assert session.engine == "sequential"


@pytest.mark.parametrize("setting", ["auto", "batched", "sequential"])
def test_engine_is_the_setting_until_a_client_has_trained(setting):
    session = fdl.Session(*CASES["mlp"].create_job(), rounds=1, engine=setting)
    assert session.engine == setting
    session.run()
    assert session.engine == setting.replace("auto", "batched")


def test_untraceable_signature_trains_sequentially_and_the_others_stay_batched():
    job = create_hidden_case(lambda x: x * x.max().item() if len(x) == 3 else x).create_job([8, 8, 3, 3, 3, 8])
    with pytest.warns(fdl.FedDLWarning, match="one at a time"):
        actual, session = compute_updates(*job, "auto")
    assert session.engine == "mixed"
    assert_updates_close(actual, compute_updates(*job, "sequential")[0])


def test_unmaskable_size_of_a_single_client_trains_sequentially_without_a_trace():
    job = create_hidden_case(lambda x: x - x.amax(0) / 2).create_job([8, 8, 3, 8])
    actual, session = compute_updates(*job, "auto")
    assert session.engine == "mixed"
    assert {key.signature.size for key in session._engine._planner._slots} == {4}
    assert_updates_close(actual, compute_updates(*job, "sequential")[0])


def test_client_that_takes_a_rare_branch_trains_sequentially():
    model, trainer, clients = create_hidden_case(lambda x: x.tanh() if (x > 50).any() else x).create_job()
    clients[2].tensors[0][-1] = 300
    with pytest.warns(fdl.FedDLWarning, match=r"branches on a tensor's value.*test_fallback\.py"):
        actual, session = compute_updates(model, trainer, clients, "auto")
    assert session.engine == "mixed"
    assert_updates_close(actual, compute_updates(model, trainer, clients, "sequential")[0])


def test_padding_to_the_longest_example_without_a_mask_falls_back_under_auto_only():
    def collate(self, examples):
        tokens, labels = zip(*examples, strict=True)
        return pad_sequence(tokens, batch_first=True), torch.stack(labels)

    clients = [[*create_tokens(2, length=2), *create_tokens(2, length=length)] for length in (3, 3, 4)]
    job = create_text_model(), create_trainer(collate=collate), clients
    with pytest.warns(fdl.FedDLWarning, match="each batch has its own length.*attention_mask"):
        expected, session = compute_updates(*job, "auto")
    assert session.engine == "sequential"
    assert_updates_close(compute_updates(*job, "batched")[0], expected)


def run_packed(model, inputs):
    packed = pack_padded_sequence(inputs, [2] * len(inputs), batch_first=True)
    return pad_packed_sequence(model.cell(packed)[0], batch_first=True)[0]


@ignore_fallback
@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize(
    ("forward", "create_cell"),
    [
        (run_packed, partial(nn.LSTM, 16, 16)),
        (lambda m, x: m.cell(x)[0], partial(nn.LSTM, 16, 20, proj_size=16, batch_first=True)),
        (lambda m, x: m.cell(x)[0], partial(nn.LSTM, 16, 16, 2, dropout=0.2, batch_first=True)),
    ],
    ids=["packed", "projected", "dropout"],
)
def test_uncommon_lstm_equals_the_sequential_engines(forward, create_cell):
    model = create_text_model(LambdaModule(forward, cell=create_cell()))
    job = model, create_trainer(), create_clients([8, 4], partial(create_tokens, length=2))
    assert_updates_close(compute_updates(*job, "auto")[0], compute_updates(*job, "sequential")[0])


@ignore_fallback
@pytest.mark.filterwarnings("ignore:`torch.jit")
@pytest.mark.parametrize("kind", ["scripted", "sparse buffer"])
def test_uncommon_module_trains_as_a_plain_one_does(kind):
    if kind == "scripted" and not hasattr(torch.jit, "script"):
        pytest.skip("this torch has no TorchScript")
    plain, clients = mlp(), create_clients()
    uncommon = torch.jit.script(copy.deepcopy(plain)) if kind == "scripted" else copy.deepcopy(plain)
    if kind == "sparse buffer":
        uncommon.register_buffer("adjacency", torch.eye(4).to_sparse())
    for model in (plain, uncommon):
        fdl.Session(model, create_trainer(), clients, rounds=2, seed=0).run()
    close(flat(uncommon), flat(plain))


def test_error_in_loss_is_a_client_error_and_not_a_fallback_warning():
    trainer = create_trainer(loss=lambda self, model, batch: F.mse_loss(model(batch[0]), batch[2]))
    with pytest.raises(fdl.ClientError, match="IndexError"):
        compute_updates(mlp(), trainer, create_clients(), "auto")

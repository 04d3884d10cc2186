import copy
import gc
import math
import random
import weakref

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support import Point, Push, close, flat, labelled, mlp, push_session, pushing
from torch import nn
from torch.utils.data import TensorDataset

import feddl_torch as fdl

UNEQUAL = [pushing([1, 2], 3), pushing([5, -2])]


@pytest.mark.parametrize(("weighting", "expected"), [(None, [2, 1]), ("examples", [2, 1]), ("uniform", [3, 0])])
def test_fedavg_on_literal_numbers(weighting, expected, engine, device):
    session = push_session(UNEQUAL, weighting=weighting, engine=engine, device=device)
    session.run()
    close(session.model.w, expected)
    assert session.model.w.device.type == device


def test_fedprox_on_literal_numbers(engine):
    # Each step adds 1 - 0.5 w: 1, then 1.5, then 1.75.
    session = push_session([pushing([1, 0])] * 2, trainer=Push(lr=1, epochs=3, proximal_mu=0.5), engine=engine)
    session.run()
    close(session.model.w, [1.75, 0])


def test_two_rounds_agree_with_a_plain_pytorch_loop(engine):
    model, clients = mlp(), labelled([7, 3, 10])
    expected = copy.deepcopy(model)
    for _ in range(2):
        total = 0
        for data in clients:
            local = copy.deepcopy(expected)
            optimizer = torch.optim.SGD(local.parameters(), lr=0.2, momentum=0.5, weight_decay=0.1)
            for inputs, labels in [*torch.utils.data.DataLoader(data, 4)] * 2:
                optimizer.zero_grad()
                F.cross_entropy(local(inputs), labels).backward()
                optimizer.step()
            total += flat(local) * len(data) / 20
        nn.utils.vector_to_parameters(total, expected.parameters())
    trainer = fdl.ClientTrainer(lr=0.2, epochs=2, batch_size=4, momentum=0.5, weight_decay=0.1, shuffle=False)
    fdl.Session(model, trainer, clients, rounds=2, engine=engine).run()
    close(flat(model), flat(expected))


def test_a_custom_rule_and_a_server_optimizer(engine):
    session = push_session(
        [pushing([1, 9]), pushing([2, 8]), pushing([900, 0]), []],
        aggregation=lambda updates, weights: updates.median(0).values,
        server_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=0.5),
        engine=engine,
    )
    session.run()
    close(session.model.w, [1, 4])


def test_a_rule_of_the_wrong_shape_is_refused():
    with pytest.raises(fdl.SettingError, match=r"shape \(2,\), not \(\)"):
        push_session(UNEQUAL, aggregation=lambda updates, weights: updates.mean()).run()


def test_lr_may_follow_the_round(engine):
    session = push_session([pushing([1, 0])] * 2, trainer=Push(lr=lambda round: 10**round), rounds=3, engine=engine)
    session.run()
    close(session.model.w, [1110, 0])


def test_batchnorm_statistics_are_averaged_and_bypass_the_server_optimizer(engine):
    model = nn.BatchNorm1d(2, momentum=0.5)
    model.register_buffer("mask", torch.tensor([0, -math.inf]))
    clients = [
        TensorDataset(torch.full((size, 2), mean), torch.zeros(size).long()) for size, mean in [(6, 4.0), (2, 8.0)]
    ]
    fdl.Session(model, fdl.ClientTrainer(), clients, rounds=1, server_optimizer=torch.optim.Adam, engine=engine).run()
    close(model.running_mean, [2.5, 2.5])
    assert (model.num_batches_tracked.dtype, model.num_batches_tracked.item()) == (torch.int64, 1)
    assert model.mask.tolist() == [0, -math.inf]


def test_frozen_and_unused_parameters_stay_bit_identical(engine):
    model = mlp()
    model[0].requires_grad_(False)
    model.unused = nn.Parameter(torch.randn(3))
    before = copy.deepcopy(model.state_dict())
    fdl.Session(model, fdl.ClientTrainer(weight_decay=0.1), labelled([4, 4]), rounds=2, engine=engine).run()
    assert {name for name, value in model.state_dict().items() if not torch.equal(value, before[name])} == {
        "2.weight",
        "2.bias",
    }


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_local_steps_below_a_low_precision_models_rounding_are_not_lost(dtype, engine):
    model = Point(1, dtype)
    nn.init.ones_(model.w)
    push_session([pushing([1.0])] * 2, model=model, trainer=Push(lr=2**-13, epochs=2), rounds=64, engine=engine).run()
    assert (model.w.dtype, model.w.item()) == (dtype, 1 + 2**-6)


@pytest.mark.parametrize(("clients", "expected"), [([[], pushing([2, 2])], [2, 2]), ([[], []], [0, 0])])
def test_clients_without_examples(clients, expected, engine):
    session = push_session(clients, engine=engine)
    session.run()
    close(session.model.w, expected)


@pytest.mark.parametrize("value", [math.nan, math.inf, 1e30])
def test_a_diverged_client_is_left_out_with_one_warning(value, engine):
    session = push_session([pushing([value, 0], 9), *UNEQUAL], rounds=2, engine=engine)
    with pytest.warns(fdl.FedDLWarning, match="left out") as warnings:
        session.run()
    close(session.model.w, [4, 2])
    assert len(warnings) == 1


def with_a_bad_label(engine, **options):
    clients = labelled([4] * 5)
    clients[3].tensors[1][0] = 99
    return fdl.Session(mlp(), fdl.ClientTrainer(), clients, rounds=1, engine=engine, **options), clients


def test_a_client_that_raises_is_named_and_the_model_stays(engine):
    session, _ = with_a_bad_label(engine)
    before = flat(session.model)
    with pytest.raises(fdl.ClientError, match="client 3 failed with IndexError") as raised:
        session.run()
    assert isinstance(raised.value.__cause__, IndexError)
    assert torch.equal(flat(session.model), before)
    assert session.history == []


def test_a_client_that_raises_can_be_skipped(engine):
    session, clients = with_a_bad_label(engine, on_client_error="skip")
    without = fdl.Session(copy.deepcopy(session.model), fdl.ClientTrainer(), clients[:3] + clients[4:], rounds=1)
    with pytest.warns(fdl.FedDLWarning, match="skipped"):
        session.run()
    without.run()
    close(flat(session.model), flat(without.model))
    assert session.engine == engine


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("place", ["loss", "optimizer", "evaluate"])
def test_an_interrupted_round_leaves_the_model_and_the_optimizer_as_they_were(place, dtype, engine):
    armed = set()

    def interrupt(where):
        if where in armed:
            raise KeyboardInterrupt

    class Trainer(Push):
        def loss(self, model, batch):
            interrupt("loss" if model.training else "evaluate")
            return super().loss(model, batch)

    class Optimizer(torch.optim.SGD):
        def step(self):
            super().step()
            interrupt("optimizer")

    session = push_session(
        UNEQUAL,
        model=Point(2, dtype),
        trainer=Trainer(lr=1.0),
        rounds=2,
        server_optimizer=lambda parameters: Optimizer(parameters, lr=1, momentum=0.5),
        test_data=UNEQUAL[0],
        engine=engine,
    )
    session.step()
    armed.add(place)
    with pytest.raises(KeyboardInterrupt):
        session.step()
    assert (session.round, session.model.w.tolist()) == (1, [2, 1])
    armed.clear()
    session.run()
    assert session.model.w.tolist() == [5, 2.5]


def test_the_same_seed_gives_the_same_run_and_another_does_not(engine):
    model, clients = nn.Sequential(nn.Dropout(0.3), mlp()), labelled([9] * 20)

    def run(seed):
        trained = copy.deepcopy(model)
        trainer = fdl.ClientTrainer(batch_size=4)
        fdl.Session(trained, trainer, clients, rounds=3, clients_per_round=5, seed=seed, engine=engine).run()
        return flat(trained)

    assert torch.equal(run(1), run(1))
    assert not torch.equal(run(1), run(2))
    assert not torch.equal(run(None), run(None))


def test_a_run_leaves_the_global_random_streams_and_the_models_mode_alone(engine):
    def draws(action):
        torch.manual_seed(1), np.random.seed(1), random.seed(1)
        np.random.normal()
        action()
        return torch.rand(1).item(), np.random.normal(), np.random.rand(), random.random()

    model, clients = nn.Sequential(nn.Dropout(), mlp()).eval(), labelled([9, 9])
    trainer = fdl.ClientTrainer(batch_size=4)
    session = fdl.Session(model, trainer, clients, rounds=1, test_data=clients[0], engine=engine)
    assert draws(lambda: (session.run(), session.evaluate(clients[0]), trainer.delta(model, clients[0]))) == draws(list)
    assert not model.training


def test_training_works_under_no_grad(engine):
    session = push_session(UNEQUAL, engine=engine)
    with torch.no_grad():
        session.run()
    close(session.model.w, [2, 1])


class Lazy:
    """Makes each client when it is asked for, and counts how many are alive at once."""

    def __init__(self, population):
        self.population, self.read, self.alive, self.most_alive = population, [], weakref.WeakSet(), 0

    def __len__(self):
        return self.population

    def __getitem__(self, client):
        self.read.append(client)
        self.alive.add(data := pushing([1, 1]))
        self.most_alive = max(self.most_alive, len(self.alive))
        return data


def test_only_drawn_clients_are_read(engine):
    clients = Lazy(10**9)
    push_session(clients, rounds=3, clients_per_round=7, engine=engine, seed=0).run()
    assert len(clients.read) == len(set(clients.read)) == 21


def test_clients_held_at_once_do_not_grow_with_the_cohort():
    small, large = Lazy(2000), Lazy(6000)
    for clients in (small, large):
        push_session(clients).run()
    assert large.most_alive <= small.most_alive * 1.1


def test_tensors_do_not_pile_up_over_rounds(engine):
    def tensors_after(rounds):
        for _ in range(rounds):
            session.step()
        gc.collect()
        return sum(type(item) is torch.Tensor for item in gc.get_objects())

    clients = labelled([4, 6, 4])
    session = fdl.Session(mlp(), fdl.ClientTrainer(), clients, rounds=99, test_data=clients[0], engine=engine)
    assert tensors_after(3) == tensors_after(20)


def test_history_callback_and_evaluation_schedule():
    seen = []
    session = push_session(UNEQUAL, rounds=5, test_data=pushing([1, 0]), eval_every=2)
    session.step()
    history = session.run(on_round=seen.append)
    assert seen == history[1:]
    assert {record.round: record.metrics for record in history} == {
        1: {},
        2: {"loss": -4},
        3: {},
        4: {"loss": -8},
        5: {"loss": -10},
    }
    assert session.run() == history


def test_diagnostics_are_on_without_dp(engine):
    session = push_session(UNEQUAL, rounds=2, engine=engine)
    found = session.run()[1].diagnostics
    assert found.pop("seconds") > 0
    assert found == pytest.approx({"train_loss": -6, "cohort_size": 2, "update_norm": (5**0.5 + 29**0.5) / 2})


def test_validation_clients_give_pooled_and_per_client_results():
    record = push_session(UNEQUAL, validation_clients=[pushing([1, 0], 3), [], pushing([0, 6])]).step()
    assert record.client_metrics == {0: {"loss": -2}, 2: {"loss": -6}}
    assert record.metrics == {"validation_loss": -3}

import copy
import dataclasses
import math

import pytest
import torch
import torch.nn.functional as F
from support import Point, Push, close, flat, labelled, mlp, push_session, pushing
from torch import nn
from torch.utils.data import Subset, TensorDataset

import feddl_torch as fdl


def test_delta_returns_the_change_and_leaves_the_model():
    model = Point()
    nn.init.ones_(model.w)
    delta = Push(lr=0.5, epochs=3).delta(model, pushing([2, 4]))
    assert (list(delta), delta["w"].tolist(), model.w.tolist(), model.w.grad) == (["w"], [3, 6], [1, 1], None)


def test_delta_and_aggregator_give_the_sessions_round():
    model = nn.Sequential(nn.BatchNorm1d(6), nn.Dropout(), mlp())
    clients, trainer = labelled([8, 6]), fdl.ClientTrainer(batch_size=4)
    aggregator = fdl.Aggregator(copy.deepcopy(model))
    for client_id, data in enumerate(clients):
        aggregator.add(trainer.delta(model, data, client_id=client_id, seed=5), len(data))
    aggregator.step()
    fdl.Session(model, trainer, clients, rounds=1, seed=5).run()
    torch.testing.assert_close(aggregator.model.state_dict(), model.state_dict())


def test_train_and_batches_work_without_a_session():
    model, trainer = Point(), Push(lr=1, batch_size=2, proximal_mu=0.5)
    trainer.train(model, pushing([1, 0], 4))
    close(model.w, [1.5, 0])
    assert [len(batch[0]) for batch in trainer.batches(pushing([1, 0], 5))] == [2, 2, 1]


def test_max_steps_counts_across_epochs(engine):
    trainer = Push(lr=1, epochs=9, batch_size=2, max_steps=5)
    session = push_session([pushing([1, 0], 3), pushing([0, 1], 3)], trainer=trainer, engine=engine)
    session.run()
    close(session.model.w, [2.5, 2.5])


@pytest.mark.parametrize("shuffle", [False, True])
def test_each_epoch_sees_every_example_once_through_nested_subsets(shuffle):
    epochs = []

    class Lists(fdl.ClientTrainer):
        def train(self, model, data):
            epochs.extend(torch.cat([batch[0] for batch in self.batches(data)]).tolist() for _ in range(2))

    data = Subset(Subset(TensorDataset(torch.arange(100)), torch.arange(50, 100)), range(0, 40, 2))
    Lists(batch_size=3, shuffle=shuffle).delta(Point(), data, seed=0)
    assert sorted(epochs[0]) == sorted(epochs[1]) == list(range(50, 90, 2))
    assert (epochs[0] != epochs[1]) == shuffle


def test_the_context_of_an_overridden_train():
    seen = []

    class Looks(fdl.ClientTrainer):
        def train(self, model, data):
            model.w.data += 1
            start = self.context.global_parameters["w"]
            seen.append((self.context.round, self.context.client_id, start[0].item(), model.training))
            start.fill_(99)

    push_session([pushing([0, 0])] * 2, model=Point().eval(), trainer=Looks(), rounds=2, engine="sequential").run()
    assert seen == [(1, 0, 0, True), (1, 1, 0, True), (2, 0, 1, True), (2, 1, 1, True)]


def test_an_overridden_delta_is_what_the_server_gets():
    class Flips(Push):
        def delta(self, model, data):
            honest = super().delta(model, data)
            return [honest, {"w": -honest["w"]}, {"w": torch.ones(3)}][self.context.client_id]

    session = push_session(
        [pushing([4, 0]), pushing([0, 2]), pushing([9, 9])], trainer=Flips(lr=1), engine="sequential"
    )
    with pytest.warns(fdl.FedDLWarning, match=r"w has shape \(3,\), not \(2,\)"):
        session.run()
    close(session.model.w, [2, -1])


def test_a_train_that_returns_another_model_is_refused():
    class Returns(fdl.ClientTrainer):
        def train(self, model, data):
            return Point()

    with pytest.raises(fdl.SettingError, match="in place"):
        Returns().delta(Point(), pushing([0, 0]))


def test_an_optimizer_that_needs_a_closure():
    class Solves(fdl.ClientTrainer):
        def loss(self, model, batch):
            return (model.w - batch[0]).square().mean()

        def optimizer(self, parameters):
            return torch.optim.LBFGS(parameters)

    close(Solves().delta(Point(), pushing([3, -1]))["w"], [3, -1], 1e-3)


@pytest.mark.parametrize(
    ("model", "labels"),
    [
        (nn.Linear(6, 1), torch.zeros(4).long()),
        (nn.Linear(6, 1), torch.rand(4, 1)),
        (nn.Sequential(nn.Linear(6, 1), nn.Flatten(0)), torch.rand(4)),
        (nn.Linear(6, 3), torch.rand(4)),
        (nn.Linear(6, 3), torch.randn(4, 3)),
        (nn.Linear(6, 3), torch.zeros(4, 1).long()),
    ],
)
def test_the_default_loss_refuses_shapes_that_it_cannot_learn_from(model, labels):
    session = fdl.Session(model, fdl.ClientTrainer(), [TensorDataset(torch.randn(4, 6), labels)] * 2, rounds=1)
    with pytest.raises(fdl.SettingError, match=r"override ClientTrainer\.loss"):
        session.run()


def test_default_metrics_match_one_pass_in_eval_mode():
    model, (data,) = nn.Sequential(nn.Dropout(0.9), mlp()), labelled([5003])
    found = fdl.Session(model, fdl.ClientTrainer(batch_size=7), [data], rounds=1).evaluate(data)
    logits, labels = model.eval()(data.tensors[0]), data.tensors[1]
    accuracy = (logits.argmax(1) == labels).sum().item() / 5003
    assert found == pytest.approx({"loss": F.cross_entropy(logits, labels).item(), "accuracy": accuracy})


def test_regression_has_no_accuracy():
    class Regresses(fdl.ClientTrainer):
        def loss(self, model, batch):
            return F.mse_loss(model(batch[0]), batch[1])

    assert list(Regresses().evaluate(mlp(), TensorDataset(torch.randn(5, 6), torch.randn(5, 3)))) == ["loss"]


def test_own_metrics_and_an_evaluate_that_cannot_touch_the_model():
    class Perplexity(fdl.ClientTrainer):
        def evaluate(self, model, data):
            loss = super().evaluate(model, data)["loss"]
            model[0].weight.zero_()
            return {"perplexity": torch.tensor(loss).exp()}

    model, clients = mlp(), labelled([5])
    before, loss = flat(model), fdl.ClientTrainer().evaluate(model, clients[0])["loss"]
    assert fdl.Session(model, Perplexity(), clients, rounds=1).evaluate(clients[0]) == {
        "perplexity": pytest.approx(math.exp(loss))
    }
    assert torch.equal(flat(model), before)


def test_the_default_loss_takes_class_probabilities(engine):
    model = nn.Linear(1, 2, bias=False)
    nn.init.zeros_(model.weight)
    clients = [TensorDataset(torch.ones(1, 1), torch.tensor([[0.75, 0.25]]))] * 2
    fdl.Session(model, fdl.ClientTrainer(lr=1), clients, rounds=1, engine=engine).run()
    close(model.weight, [[0.25], [-0.25]])


@pytest.mark.parametrize("method", ["loss", "optimizer"])
def test_training_the_global_model_by_mistake_is_refused(method):
    outer = Point()
    mistakes = {
        "loss": lambda self, model, batch: Push.loss(self, outer, batch),
        "optimizer": lambda self, parameters: torch.optim.SGD(outer.parameters()),
    }
    trainer = type("Mistaken", (Push,), {method: mistakes[method]})()
    with pytest.raises(fdl.SettingError, match=f"{method} .* it is given"):
        push_session([pushing([1, 1])] * 2, model=outer, trainer=trainer).run()


def test_a_class_attribute_that_the_constructor_would_hide_is_refused():
    class Slow(fdl.ClientTrainer):
        lr = 0.001

    @dataclasses.dataclass(slots=True)
    class Declared(Push):
        lr: object = 2.0

    with pytest.raises(fdl.SettingError, match="class attribute lr is ignored"):
        Slow()
    for trainer in (Declared(), Declared(lr=lambda round: 2.0)):
        session = push_session([pushing([1, 0])] * 2, trainer=trainer, engine="batched")
        session.run()
        close(session.model.w, [2, 0])


@pytest.mark.parametrize("form", [lambda net: net.state_dict(), lambda net: ([net.w.detach().numpy()], 1, {})])
def test_weights_that_train_returns_are_not_silently_ignored(form):
    class Returning(Push):
        in_place = False

        def train(self, model, data):
            net = model if self.in_place else Point()
            super().train(net, data)
            return form(net)

    with pytest.raises(fdl.SettingError, match="train returned weights"):
        Returning(lr=1.0).delta(Point(), pushing([1, 2]))
    Returning.in_place = True
    assert Returning(lr=1.0).delta(Point(), pushing([1, 2]))["w"].tolist() == [1, 2]


def test_a_method_named_fit_is_not_silently_ignored():
    class Fitting(fdl.ClientTrainer):
        def fit(self, parameters, config):
            return parameters

    with pytest.raises(fdl.SettingError, match="fit would never be called"):
        Fitting()

"""DP-SGD inside each client, held to Opacus and to values worked out by hand."""

import copy
import math
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from scipy import stats
from support import (
    Point,
    Push,
    close,
    flat,
    gaussian_epsilon,
    import_opacus,
    labelled,
    mlp,
    push_session,
    pushing,
    toy_privacy,
)
from torch import nn
from torch.utils.data import Subset, TensorDataset

import feddl_torch as fdl

pytestmark = toy_privacy


def clipping(norm=1.0):
    return fdl.RecordDP(clip_norm=norm, noise_multiplier=0, seed=1)


class Text(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm, self.head = nn.Embedding(100, 32), nn.LayerNorm(32), nn.Linear(32, 3)

    def forward(self, tokens):
        return self.head(self.norm(self.table(tokens)).mean(1))


def image_model():
    return nn.Sequential(
        nn.Conv2d(3, 8, (3, 2), stride=(2, 1), padding=(1, 0)),
        nn.GroupNorm(2, 8),
        nn.ReLU(),
        nn.Conv2d(8, 64, 3, bias=False),
        nn.AdaptiveAvgPool2d(1),
        nn.Flatten(),
        nn.Linear(64, 3),
    )


MODELS = {
    "mlp": (lambda: mlp(64, 80), lambda: torch.randn(40, 64)),
    "cnn": (fdl.models.mnist_cnn, lambda: torch.randn(40, 1, 28, 28)),
    "images": (image_model, lambda: torch.randn(40, 3, 9, 7)),
    "text": (Text, lambda: torch.randint(100, (40, 6))),
}


@pytest.mark.filterwarnings("ignore:Full backward hook")
@pytest.mark.parametrize("name", MODELS)
def test_clipped_steps_agree_with_opacus(name, engine, device):
    opacus = import_opacus()
    model, inputs, labels = MODELS[name][0](), MODELS[name][1](), torch.randint(3, (40,))
    theirs, start = opacus.GradSampleModule(copy.deepcopy(model)), flat(model)
    F.cross_entropy(theirs(inputs), labels).backward()
    # Half of the examples are clipped.
    norm = torch.cat([p.grad_sample.flatten(1) for p in theirs.parameters()], 1).norm(dim=1).median().item()
    settings = {"lr": 0.2, "momentum": 0.5, "weight_decay": 0.01}
    optimizer = opacus.optimizers.DPOptimizer(
        torch.optim.SGD(theirs.parameters(), **settings), noise_multiplier=0, max_grad_norm=norm, expected_batch_size=40
    )
    for _ in range(3):
        optimizer.zero_grad()
        F.cross_entropy(theirs(inputs), labels).backward()
        optimizer.step()
    trainer, data = fdl.ClientTrainer(epochs=3, batch_size=None, **settings), TensorDataset(inputs, labels)
    fdl.Session(model, trainer, [data], rounds=1, privacy=clipping(norm), engine=engine, device=device).run()
    assert (flat(model) - flat(theirs)).norm() < 2e-4 * (flat(theirs) - start).norm()


def test_each_clients_epsilon_agrees_with_opacus_at_its_own_rate_and_steps():
    privacy, trainer = fdl.RecordDP(clip_norm=1, noise_multiplier=1.3), Push(batch_size=20, epochs=2, max_steps=15)
    session = push_session(
        [pushing([1, 0], size) for size in (400, 50, 0, 7)], trainer=trainer, privacy=privacy, rounds=3
    )
    session.run()
    expected = [gaussian_epsilon(1.3, 0.05, 45), gaussian_epsilon(1.3, 0.4, 18), 0, gaussian_epsilon(1.3, 1, 6)]
    assert [session.client_epsilon(client) for client in range(4)] == pytest.approx(expected)
    report = session.privacy_report()
    assert (report.epsilon, report.sample_rate, report.noise_std) == (pytest.approx(expected[3]), 1, 1.3)
    assert "client 3" in report.notes[0]


def test_every_client_spends_the_budget_and_no_more():
    clients = [pushing([1, 0], size) for size in (300, 40, 9)]
    privacy = fdl.RecordDP(clip_norm=1, epsilon=2)
    session = push_session(clients, trainer=Push(batch_size=30), privacy=privacy, rounds=4, clients_per_round=2)
    session.run()
    assert all(1.999 < session.client_epsilon(client) <= 2 for client in range(3))
    with pytest.raises(fdl.BudgetError):
        session.step()


def test_more_epochs_in_mid_run_are_charged():
    trainer = Push(batch_size=10)
    session = push_session(
        [pushing([1, 0], 50)], trainer=trainer, privacy=fdl.RecordDP(clip_norm=1, epsilon=2), rounds=4
    )
    session.step()
    trainer.epochs = 3
    with pytest.warns(fdl.FedDLWarning, match="Stopping after round 2"):
        session.run()
    assert 1.999 < session.epsilon <= 2


def test_delta_follows_the_number_of_rows():
    data = Subset(pushing([1, 0]), [0] * 500_000)
    report = push_session([data, data], privacy=fdl.RecordDP(clip_norm=1, epsilon=1)).privacy_report()
    assert report.delta == pytest.approx(1e6**-1.1)


def counts_of_draws(size, rounds, **options):
    """With these rows and this rate, each weight counts how often its example was drawn."""
    trainer, privacy = (
        Push(lr=10.0, batch_size=10, max_steps=1),
        fdl.RecordDP(clip_norm=2, noise_multiplier=0, **options),
    )
    session = push_session(
        [TensorDataset(torch.eye(size))], model=Point(size), trainer=trainer, privacy=privacy, seed=0
    )
    totals = [flat(session.model)] + [session.step() and flat(session.model) for _ in range(rounds)]
    return torch.stack(totals).diff(dim=0)


def test_batches_are_poisson_and_the_expected_size_divides():
    draws = counts_of_draws(40, 150, seed=1)
    close(draws, draws.round(), tolerance=1e-4)
    assert set(draws.round().flatten().tolist()) == {0, 1}
    assert draws.sum(1).mean().item() == pytest.approx(10, abs=0.8)
    assert draws.sum(1).var().item() == pytest.approx(7.5, rel=0.35)


def test_the_sessions_seed_does_not_fix_the_batches():
    assert not torch.equal(counts_of_draws(40, 4), counts_of_draws(40, 4))


def test_every_step_adds_noise_even_on_an_empty_batch(device):
    # A third of these 25 batches are empty.
    privacy = fdl.RecordDP(clip_norm=3, noise_multiplier=2, seed=1)
    clients = [pushing([0] * 30_000, 25)] * 4
    session = push_session(
        clients, model=Point(30_000), trainer=Push(lr=1.0, batch_size=1), privacy=privacy, device=device
    )
    session.step()
    deviation = 2 * 3 * math.sqrt(25) / math.sqrt(4)
    assert flat(session.model).std().item() == pytest.approx(deviation, rel=0.015)
    assert stats.kstest(flat(session.model).numpy() / deviation, "norm").pvalue > 1e-3


def test_clients_are_weighted_by_their_size():
    session = push_session([pushing([3, 4], 3), pushing([0.5, 0])], privacy=clipping())
    session.step()
    close(session.model.w, [(3 * 0.6 + 0.5) / 4, 3 * 0.8 / 4])


def test_weight_decay_and_the_proximal_term_stay_outside_the_clip():
    model = Point()
    nn.init.constant_(model.w, 100)
    trainer = Push(lr=1.0, epochs=2, weight_decay=0.1, proximal_mu=0.5)
    push_session([pushing([30, 40])], model=model, trainer=trainer, privacy=clipping()).step()
    first = torch.tensor([90.6, 90.8])
    close(model.w, 0.9 * first + torch.tensor([0.6, 0.8]) - 0.5 * (first - 100))


class Fragile(Push):
    def loss(self, model, batch):
        if (torch.func.debug_unwrap(batch[0]) == 13).any():
            raise ValueError("unlucky")
        return super().loss(model, batch)


@pytest.mark.parametrize(("value", "warning"), [(math.nan, "example's gradient"), (13, "skipped")])
def test_a_failing_example_alone_is_zeroed(value, warning, engine):
    rows = torch.tensor([[0.4, 0]] * 5 + [[value, 1]] + [[0, 0.8]] * 2)
    options = {"trainer": Fragile(lr=1.0), "privacy": clipping(), "engine": engine, "on_client_error": "skip"}
    session = push_session([TensorDataset(rows)], **options)
    with pytest.warns(fdl.FedDLWarning, match=warning):
        session.step()
    close(session.model.w, [2 / 8, 1.6 / 8])


def test_by_default_a_raising_example_names_its_client():
    session = push_session([pushing([1, 0]), pushing([13, 0])], trainer=Fragile(), privacy=clipping())
    with pytest.raises(fdl.ClientError, match="client 1"):
        session.step()
    close(session.model.w, [0, 0])


class Jittered:
    def __init__(self, inputs):
        self.inputs = inputs
        self.transforms = [SimpleNamespace(numpy=np.random.default_rng(0), torch=torch.Generator(), plain=Random(0))]

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, position):
        # How many values an example draws depends on its data.
        count, own = 1 + int(self.inputs[position].abs().sum()), self.transforms[0]
        draws = [torch.randn(count), torch.randn(count, generator=own.torch), own.numpy.normal(size=count)]
        draws.append([own.plain.random() for _ in range(count)])
        return self.inputs[position] + sum(float(drawn[0]) for drawn in draws), position % 3


def stepped(inputs, engine, privacy):
    torch.manual_seed(0)
    model, data = nn.Sequential(nn.Dropout(0.5), mlp(width=200)), Jittered(inputs)
    trainer, clients = fdl.ClientTrainer(lr=1.0, batch_size=None), [data]
    if isinstance(privacy, fdl.CentralDP):
        trainer, clients = fdl.ClientTrainer(batch_size=1), [Subset(data, [row, row + 30]) for row in range(30)]
    fdl.Session(model, trainer, clients, rounds=1, privacy=privacy, engine=engine, seed=0).run()
    return flat(model) * (60 if len(clients) == 1 else 30)


@pytest.mark.parametrize("privacy", [clipping(0.1), fdl.CentralDP(clip_norm=0.1, noise_multiplier=0)])
def test_one_row_shifts_no_other_draws_of_layers_transforms_or_the_data_sets_own_generators(privacy, engine):
    inputs = torch.randn(60, 6)
    other = torch.cat([100 * inputs[:1], inputs[1:]])
    assert 0.01 < (stepped(inputs, engine, privacy) - stepped(other, engine, privacy)).norm() <= 0.2
    close(stepped(inputs, engine, privacy), stepped(inputs, "sequential", privacy), tolerance=1e-4)


@pytest.mark.filterwarnings("ignore:Training clients one at a time", "ignore:Training changed something")
def test_nothing_that_loss_keeps_reaches_another_example_or_the_optimiser():
    class Hoarding(Push):
        def __post_init__(self):
            self.seen = []

        def loss(self, model, batch):
            self.seen.append(batch[0])
            return super().loss(model, batch) * len(self.seen)

        def optimizer(self, parameters):
            optimizer = torch.optim.SGD(parameters, lr=1.0)
            optimizer.register_step_pre_hook(lambda own, *_: own.param_groups[0].update(lr=1.0 + len(self.seen)))
            return optimizer

    session = push_session([pushing([0.1, 0], 9)], trainer=Hoarding(epochs=2), privacy=clipping())
    session.step()
    close(session.model.w, [0.2, 0])


def test_a_loss_sees_the_trainers_settings_and_the_rounds_first_weights(engine):
    class Anchored(Push):
        def loss(self, model, batch):
            return super().loss(model, batch) + self.lr * (model.w - self.context.global_parameters["w"]).square().sum()

    trainer = Anchored(lr=0.25, epochs=2)
    session = push_session([pushing([1, 0], 5)], trainer=trainer, privacy=clipping(9), engine=engine)
    session.step()
    close(session.model.w, [0.25 + 0.25 * (1 - 0.5 * 0.25), 0])


def test_texts_of_unequal_length_and_adam_give_one_result_on_both_engines():
    class Padded(fdl.ClientTrainer):
        def collate(self, examples):
            tokens, labels = zip(*examples, strict=True)
            return nn.utils.rnn.pad_sequence(tokens, batch_first=True), torch.tensor(labels)

        def optimizer(self, parameters):
            return torch.optim.Adam(parameters, lr=self.lr)

    start, data = Text(), [(torch.randint(100, (3 + row % 4,)), row % 3) for row in range(60)]
    models = [copy.deepcopy(start) for _ in range(2)]
    for model, engine in zip(models, ("batched", "sequential"), strict=True):
        privacy = fdl.RecordDP(clip_norm=1, noise_multiplier=1, seed=1)
        fdl.Session(model, Padded(lr=0.01, batch_size=20), [data], rounds=2, privacy=privacy, engine=engine).run()
    close(flat(models[0]), flat(models[1]), tolerance=1e-4)
    assert (flat(models[0]) - flat(start)).abs().max() > 0.02


def with_loss(loss):
    return type("Custom", (fdl.ClientTrainer,), {"loss": lambda self, model, batch: loss(model(batch[0]), batch[1])})()


WEIGHTS = torch.tensor([1.0, 2.0, 5.0])


def each(scores, labels):
    return F.cross_entropy(scores, labels, weight=WEIGHTS, reduction="none")


@pytest.mark.parametrize(
    "loss",
    [
        lambda scores, labels: F.cross_entropy(scores, labels, reduction="sum"),
        lambda scores, labels: each(scores, labels).sum() / WEIGHTS[labels].sum(),
        lambda scores, labels: F.cross_entropy(scores @ scores.T, torch.arange(len(scores))),
        lambda scores, labels: F.cross_entropy(F.batch_norm(scores, None, None, training=True), labels),
        lambda scores, labels: scores.std(0).mean(),
        lambda scores, labels: F.cross_entropy(scores @ torch.randn_like(scores).T, torch.arange(len(scores))),
        # The weighted class is in none of the data that is tried.
        lambda scores, labels: F.cross_entropy(F.pad(scores, (0, 1)), labels, weight=torch.tensor([1.0, 1, 1, 99])),
    ],
)
@pytest.mark.filterwarnings("ignore:std")
def test_a_loss_that_is_not_a_mean_over_examples_is_refused_unpaid(loss):
    privacy = fdl.RecordDP(clip_norm=1, epsilon=1)
    session = fdl.Session(mlp(), with_loss(loss), labelled([30, 20]), rounds=1, privacy=privacy)
    with pytest.raises(fdl.SettingError, match="reduction='none'"):
        session.step()
    assert session.epsilon == 0


@pytest.mark.parametrize(
    "loss",
    [
        lambda scores, labels: each(scores, labels).mean(),
        lambda scores, labels: F.cross_entropy(scores + torch.randn_like(scores), labels, label_smoothing=0.1),
        lambda scores, labels: F.cross_entropy(torch.where(torch.rand(()) < 0.5, scores, -scores), labels),
        lambda scores, labels: F.binary_cross_entropy_with_logits(scores[:, 0], labels / 2, pos_weight=WEIGHTS[2]),
    ],
)
def test_a_mean_over_examples_is_accepted_with_weights_and_random_draws(loss):
    for seed in range(5):
        model = nn.Sequential(nn.Dropout(0.5), mlp())
        start = flat(model)
        fdl.Session(model, with_loss(loss), labelled([30, 20]), rounds=1, privacy=clipping(), seed=seed).run()
        assert not torch.equal(flat(model), start)


OUTSIDE = nn.Parameter(torch.ones(1))


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (torch.optim.LBFGS, "nothing but noised gradients"),
        (lambda parameters: torch.optim.SGD([*parameters, OUTSIDE]), "outside the model"),
        (torch.optim.SparseAdam, "SparseAdam needs sparse gradients"),
    ],
)
def test_an_optimiser_that_needs_more_than_noised_gradients_is_refused_unpaid(make, cause):
    trainer = type("Own", (Push,), {"optimizer": lambda self, parameters: make(parameters)})()
    session = push_session([pushing([1, 0])], trainer=trainer, privacy=fdl.RecordDP(clip_norm=1, epsilon=1))
    with pytest.raises(fdl.FedDLError, match=cause):
        session.step()
    assert session.epsilon == 0


def test_a_fused_optimiser_gets_gradients_in_its_weights_layout():
    start, clients, moved = image_model().to(memory_format=torch.channels_last), labelled([9], (3, 9, 7)), []
    for fused in (True, False):
        trainer = type("Own", (fdl.ClientTrainer,), {"optimizer": lambda _, p, f=fused: torch.optim.SGD(p, 1, fused=f)})
        model = copy.deepcopy(start)
        fdl.Session(model, trainer(), clients, rounds=1, privacy=clipping()).run()
        moved.append(flat(model) - flat(start))
    close(*moved)


def test_a_refused_round_leaves_the_accounts_as_they_were():
    trainer = Push(batch_size=5)
    session = push_session(
        [pushing([1, 0], 50)], trainer=trainer, privacy=fdl.RecordDP(clip_norm=1, epsilon=2), rounds=4
    )
    session.step()
    trainer.batch_size, trainer.epochs = 50, 9
    with pytest.raises(fdl.BudgetError):
        session.step()
    assert session.privacy_report().sample_rate == 0.1
    trainer.batch_size, trainer.epochs = 5, 1
    assert len(session.run()) == 4


def test_small_steps_of_bfloat16_weights_add_up():
    model = Point(dtype=torch.bfloat16)
    nn.init.ones_(model.w)
    trainer = Push(lr=0.001, epochs=50)
    push_session([pushing([1, 0])], model=model, trainer=trainer, privacy=clipping(2), engine="sequential").step()
    close(model.w, [1.05, 1], tolerance=4e-3)


def test_diagnostics_are_off_unless_asked_for():
    clients = [TensorDataset(torch.tensor([[3.0, 4], [0, 0.5]]))]
    assert push_session(clients, privacy=clipping()).step().diagnostics == {}
    found = push_session(clients, privacy=clipping(), diagnostics=True).step().diagnostics
    assert (found["gradient_norm"], found["clipped_share"]) == (2.75, 0.5)


def test_rows_are_drawn_at_the_rate_that_is_accounted():
    privacy = fdl.RecordDP(clip_norm=2, noise_multiplier=0, seed=0)
    session = push_session([pushing([1, 0], 4000)], trainer=Push(lr=1.0, batch_size=1000, epochs=3), privacy=privacy)
    session.run()
    # Each of the 12,000 expected draws adds a thousandth. The deviation is 0.095.
    assert session.privacy_report().sample_rate == 0.25
    assert flat(session.model)[0] == pytest.approx(12, abs=0.29)


@pytest.mark.filterwarnings("ignore:An update")
@pytest.mark.parametrize("row", [0, 7, 618])
def test_one_row_with_an_ignored_label_does_not_get_a_loss_refused(row):
    (data,) = labelled([1000])
    data.tensors[1][row] = -100
    trainer, privacy = fdl.ClientTrainer(max_steps=1), fdl.RecordDP(clip_norm=1, noise_multiplier=1)
    assert fdl.Session(mlp(), trainer, [data], rounds=1, privacy=privacy).step().epsilon > 0


def test_numpy_integers_from_a_tuning_grid_give_the_same_report_and_can_be_saved(tmp_path):
    def report(number):
        trainer = fdl.ClientTrainer(epochs=number(2), batch_size=number(8), max_steps=number(3))
        privacy = fdl.RecordDP(clip_norm=1, epsilon=2)
        session = fdl.Session(
            mlp(), trainer, labelled([30]), rounds=1, privacy=privacy, run_dir=tmp_path / number.__name__
        )
        session.run()
        return str(session.privacy_report())

    assert report(np.int64) == report(int)

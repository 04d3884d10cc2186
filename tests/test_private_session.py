import math

import pytest
import torch
from support import Point, Push, Unguarded, close, flat, labelled, push_session, pushing, toy_privacy
from torch import nn
from torch.utils.data import TensorDataset

import feddl_torch as fdl


def dp(**settings):
    return fdl.CentralDP(**{"clip_norm": 1.0, **settings})


class Watched:
    """Lazy clients that note who is read."""

    def __init__(self, population):
        self.population, self._read = population, Unguarded([])

    @property
    def read(self):
        return self._read.value

    def __len__(self):
        return self.population

    def __getitem__(self, client):
        self.read.append(client)
        return pushing([3, 4])


@toy_privacy
def test_clipping_on_literal_numbers(engine, device):
    clients = [pushing([3, 4], 50), pushing([0, 0.5]), []]
    session = push_session(clients, privacy=dp(noise_multiplier=0), engine=engine, device=device)
    assert session.step().epsilon == math.inf
    close(session.model.w, [0.6 / 3, 1.3 / 3])


def test_the_sum_is_divided_by_the_expected_cohort_and_not_the_real_one():
    clients = Watched(100)
    session = push_session(clients, rounds=60, clients_per_round=10, privacy=dp(noise_multiplier=0, seed=0))
    session.run()
    close(session.model.w, [0.06 * len(clients.read), 0.08 * len(clients.read)])
    assert 520 < len(clients.read) < 680


def test_the_ledger_is_charged_at_the_rate_that_clients_are_drawn_at():
    session = push_session(Watched(100), rounds=100, clients_per_round=10, privacy=dp(noise_multiplier=1))
    assert session.epsilon == 0
    epsilons = [record.epsilon for record in session.run()]
    assert epsilons == sorted(set(epsilons))
    report = session.privacy_report()
    assert report.epsilon == session.epsilon == epsilons[-1] == pytest.approx(7.899255002434629)
    assert (report.delta, report.sample_rate, report.noise_std, report.rounds) == (1e-5, 0.1, 0.1, 100)
    for words in ("epsilon = 7.9 ", "one client", "blank", "the server", "Poisson", "Rényi", "secret", "tuning runs"):
        assert words in str(report)


def cohort_and_noise(**settings):
    torch.manual_seed(0)
    clients = Watched(1000)
    session = push_session(clients, clients_per_round=50, seed=1, privacy=dp(noise_multiplier=1, **settings))
    session.run()
    return clients.read, session.model.w[0].item() - 0.6 * len(clients.read) / 50, session.privacy_report()


def test_neither_the_sessions_seed_nor_torchs_fixes_cohorts_or_noise():
    first, second = cohort_and_noise(), cohort_and_noise()
    assert first[0] != second[0]
    assert first[1] != second[1]
    assert first[2].secret_randomness


def test_a_privacy_seed_repeats_the_run_is_marked_and_is_never_shown():
    first, second = cohort_and_noise(seed=987654321), cohort_and_noise(seed=987654321)
    assert first == second
    assert not first[2].secret_randomness
    assert "for simulation only" in str(first[2])
    assert "987654321" not in f"{first[2]} {first[2]!r} {dp(epsilon=1, seed=987654321)!r}"


def test_an_empty_cohort_releases_noise_and_is_charged():
    privacy = dp(noise_multiplier=1, seed=0)
    session = push_session(Watched(100), rounds=20, clients_per_round=1, privacy=privacy, diagnostics=True)
    empty = 0
    for _ in range(20):
        weights, epsilon = flat(session.model), session.epsilon
        record = session.step()
        assert (flat(session.model) != weights).all()
        assert record.epsilon > epsilon
        empty += record.diagnostics["cohort_size"] == 0
    assert empty >= 3


def test_the_budget_is_spent_and_never_exceeded():
    session = push_session(Watched(100), rounds=5, clients_per_round=10, privacy=dp(epsilon=1.5))
    assert 1.499 < session.run()[-1].epsilon <= 1.5
    before = flat(session.model)
    with pytest.raises(fdl.BudgetError, match="after 5 rounds, the next would pass the budget"):
        session.step()
    assert torch.equal(flat(session.model), before)
    assert session.epsilon <= 1.5


def test_a_failed_round_stays_charged_and_the_run_ends_sooner():
    class FailsOnce(Watched):
        def __getitem__(self, client):
            data = super().__getitem__(client)
            if len(self.read) == 1:
                raise OSError("disk")
            return data

    session = push_session(FailsOnce(60), rounds=4, privacy=dp(epsilon=1), test_data=pushing([1, 1]), eval_every=9)
    with pytest.raises(fdl.ClientError):
        session.run()
    assert session.round == 0
    assert session.epsilon > 0
    assert not session.model.w.any()
    with pytest.warns(fdl.FedDLWarning, match="Stopping after round 3 of 4"):
        history = session.run()
    assert 0.999 < history[-1].epsilon <= 1
    assert "loss" in history[-1].metrics


def test_delta_shrinks_with_a_large_population():
    session = push_session(Watched(10**6), clients_per_round=10, privacy=dp(noise_multiplier=1))
    assert session.privacy_report().delta == pytest.approx(10**-6.6)


def test_diagnostics_are_absent_unless_asked_for(capsys):
    session = push_session(Watched(60), privacy=dp(noise_multiplier=1), progress=True)
    record = session.run()[0]
    assert (record.metrics, record.diagnostics, session.privacy_report().notes) == ({}, {}, ())
    summary, advice, progress = capsys.readouterr().err.splitlines()
    assert "will spend epsilon 4.729" in summary
    assert "noise-to-signal" in advice
    assert progress == "round 1/1  epsilon 4.729"


def test_diagnostics_when_asked_for_are_flagged_in_the_report():
    clients = [pushing([3, 4])] * 15 + [pushing([0, 0])] * 45
    session = push_session(clients, privacy=dp(noise_multiplier=1), diagnostics=True)
    found = session.step().diagnostics
    assert (found["cohort_size"], found["clipped_share"], found["update_norm"]) == (60, 0.25, 1.25)
    assert "Diagnostics are on" in str(session.privacy_report())


@toy_privacy
def test_a_custom_rule_is_clipped_afterwards_and_cannot_poison_the_model():
    def run(rule):
        privacy = dp(noise_multiplier=0, clip="aggregate")
        session = push_session([pushing([3, 0]), pushing([0, 4])], privacy=privacy, aggregation=rule)
        session.run()
        return session.model.w

    close(run(lambda updates, weights: updates.amax(0)), [0.6, 0.8])
    close(run(lambda updates, weights: updates.amax(0) * math.nan), [0, 0])


@pytest.mark.parametrize(
    ("population", "settings", "message"),
    [
        (5, {"noise_multiplier": 1}, "RecordDP"),
        (60, {"noise_std": 50, "clip": "aggregate"}, "ratio of a round is at least 70.7"),
        (60, {"noise_multiplier": 1, "delta": 0.1}, "delta=0.1"),
    ],
)
def test_likely_mistakes_get_a_warning(population, settings, message):
    with pytest.warns(fdl.FedDLWarning, match=message):
        push_session(Watched(population), privacy=dp(**settings)).run()


def test_a_model_that_another_run_trained_gets_a_warning():
    model = Point()
    push_session(Watched(60), model=model).run()
    with pytest.warns(fdl.FedDLWarning, match="Another run has trained this model"):
        push_session(Watched(60), model=model, privacy=dp(epsilon=1)).run()


@pytest.mark.parametrize(
    "norm", [nn.BatchNorm1d(6), nn.BatchNorm1d(6, affine=False), nn.InstanceNorm1d(6, track_running_stats=True)]
)
def test_running_statistics_are_refused_with_the_layer_and_the_fix(norm):
    model = nn.Sequential(nn.Linear(6, 6), norm)
    with pytest.raises(fdl.SettingError, match=r"layer '1' .*fix_batchnorm"):
        fdl.Session(model, fdl.ClientTrainer(), labelled([4] * 60), rounds=1, privacy=dp(epsilon=1))


@pytest.mark.parametrize("how", ["group", "freeze"])
def test_fix_batchnorm_makes_a_model_fit_and_leaves_the_original(how):
    model = nn.Sequential(nn.Linear(6, 32), nn.BatchNorm1d(32), nn.Linear(32, 3))
    inputs = torch.randn(5, 6)
    model(inputs * 3 + 1)
    fixed = fdl.fix_batchnorm(model, how)
    assert type(model[1]) is nn.BatchNorm1d
    assert fixed(inputs).std(0).min() > 0.01
    if how == "freeze":
        close(fixed.train()(inputs), model.eval()(inputs))
        assert fixed.state_dict().keys() == model.state_dict().keys()
    session = fdl.Session(
        fixed, fdl.ClientTrainer(), labelled([4] * 60), rounds=1, privacy=dp(epsilon=1), engine="batched"
    )
    assert session.run()[0].epsilon <= 1


class Remembers(Point):
    def __init__(self):
        super().__init__()
        self.register_buffer("seen", torch.zeros(2))


class Tells(Push):
    def loss(self, model, batch):
        if self.context.round >= self.first_round:
            model.seen.copy_(batch[0][0])
        return super().loss(model, batch)


def telling_session(first_round):
    trainer = Tells(lr=1.0)
    trainer.first_round = first_round
    return push_session(
        [[], *[pushing([3, 4])] * 60], model=Remembers(), trainer=trainer, rounds=2, privacy=dp(epsilon=1)
    )


def test_a_buffer_of_the_users_own_that_changes_is_refused_before_anything_is_spent():
    session = telling_session(first_round=1)
    with pytest.raises(fdl.SettingError, match="buffer 'seen' changes"):
        session.run()
    assert session.epsilon == 0


def test_a_buffer_that_changes_only_later_never_leaves_the_client():
    session = telling_session(first_round=2)
    assert len(session.run()) == 2
    assert not session.model.seen.any()


@pytest.mark.filterwarnings("ignore:Training clients one at a time")
def test_a_frozen_table_that_its_lookups_rewrite_does_not_leak():
    model = nn.Sequential(nn.Embedding(9, 4, max_norm=0.1).requires_grad_(False), nn.Linear(4, 3))
    table = model[0].weight.clone()
    clients = [TensorDataset(torch.tensor([2]), torch.tensor([0]))] * 60
    fdl.Session(
        model, fdl.ClientTrainer(), clients, rounds=1, privacy=dp(epsilon=1), validation_clients=clients[:1]
    ).run()
    assert torch.equal(model[0].weight, table)


@toy_privacy
def test_clients_are_drawn_at_the_rate_that_is_accounted():
    privacy = fdl.CentralDP(clip_norm=2, noise_multiplier=0, seed=0)
    session = push_session([pushing([1, 0])] * 4000, rounds=10, clients_per_round=1000, privacy=privacy)
    session.run()
    # Each of the 10,000 expected turns adds a thousandth. The deviation is 0.087.
    assert session.privacy_report().sample_rate == 0.25
    assert flat(session.model)[0] == pytest.approx(10, abs=0.26)

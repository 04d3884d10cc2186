"""Each client noises its own update, and pays for its own turns. Rotation decides those turns."""

import math
from collections import Counter

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from support import Point, Push, Unguarded, close, flat, gaussian_epsilon, push_session, pushing, toy_privacy

import feddl_torch as fdl
from feddl_torch.privacy.sampling import Rotation

pytestmark = toy_privacy
WIDE = 20_000


def uploads(clients, privacy, **options):
    """What the server is sent in each round, as an aggregation rule sees it."""
    seen = []

    def keep(updates, weights):
        seen.append((updates.cpu(), weights.tolist()))
        return updates.mean(0)

    push_session(clients, model=Point(WIDE), privacy=privacy, aggregation=keep, **options).run()
    return seen


@given(st.integers(1, 60), st.data())
def test_rotation_gives_no_client_more_turns_than_it_must(population, data):
    size, rounds = data.draw(st.integers(1, population)), data.draw(st.integers(0, 40))
    rotation = Rotation(population, size)
    cohorts = [rotation.cohort(entry) for entry in range(1, rounds + 1)]
    assert all(len(set(cohort)) == size for cohort in cohorts)
    turns = Counter(client for cohort in cohorts for client in cohort)
    assert [rotation.turns(client, rounds) for client in range(population)] == [turns[c] for c in range(population)]
    assert turns[0] == max(turns.values(), default=0) == math.ceil(rounds * size / population)


def test_a_cohort_is_spread_over_a_sorted_roster():
    tenths = Counter(client // 600 for client in Rotation(6000, 300).cohort(7))
    assert all(25 <= tenths[tenth] <= 35 for tenth in range(10))


@pytest.mark.parametrize(
    ("settings", "deviation"),
    [({"noise_multiplier": 2}, 12), ({"noise_multiplier": 2, "adjacency": "zero"}, 6), ({"noise_std": 0.5}, 0.5)],
)
def test_every_upload_has_its_own_full_noise(settings, deviation, device):
    privacy = fdl.LocalDP(clip_norm=3, seed=1, **settings)
    rows = torch.cat([rows for rows, _ in uploads([pushing([0] * WIDE)] * 3, privacy, rounds=2, device=device)])
    assert all(stats.kstest(row.numpy() / deviation, "norm").pvalue > 1e-3 for row in rows)
    assert (torch.corrcoef(rows) - torch.eye(6)).abs().max() < 5 / math.sqrt(WIDE)


class Fragile(Push):
    def loss(self, model, batch):
        if batch[0][0, 0] == 13:
            raise ValueError("unlucky")
        return super().loss(model, batch)


@pytest.mark.filterwarnings("ignore:An update with NaN", "ignore:A client was skipped")
@pytest.mark.parametrize("odd", [pushing([math.nan] * WIDE, 7), pushing([13] * WIDE, 7), pushing([1] * WIDE, 0)])
def test_a_failed_or_empty_client_sends_just_what_a_blank_one_would(odd):
    options = {"trainer": Fragile(lr=1.0, batch_size=None), "engine": "sequential", "on_client_error": "skip"}
    privacy, others = fdl.LocalDP(clip_norm=1, noise_multiplier=1, seed=1), [pushing([1] * WIDE, 2)] * 2
    ((found, weights),) = uploads([odd, *others], privacy, **options)
    ((expected, _),) = uploads([pushing([0] * WIDE), *others], privacy, **options)
    assert torch.equal(found, expected)
    assert weights == [1, 1, 1]


@pytest.mark.parametrize("secure", [None, fdl.SecureAggregation()])
def test_the_model_moves_by_the_mean_of_the_clipped_updates(secure, engine, device):
    clients = [pushing([30, 40], 9), pushing([0.1, 0]), pushing([0, -1e30]), pushing([5, 5], 0)]
    privacy = fdl.LocalDP(clip_norm=1, noise_multiplier=0)
    session = push_session(clients, privacy=privacy, secure_aggregation=secure, engine=engine, device=device)
    record = session.step()
    close(session.model.w, [0.7 / 4, -0.2 / 4])
    assert (record.epsilon, record.diagnostics) == (math.inf, {})


def test_dropouts_add_nothing_and_the_divisor_stays():
    privacy = fdl.LocalDP(clip_norm=1, noise_multiplier=0)
    session = push_session([pushing([1, 0])] * 400, privacy=privacy, dropout_rate=0.25, seed=0)
    session.step()
    assert session.model.w[0].item() == pytest.approx(0.75, abs=0.07)


def test_the_secure_sum_holds_the_same_noised_updates():
    models = []
    for secure in (None, fdl.SecureAggregation()):
        privacy = fdl.LocalDP(clip_norm=1, noise_multiplier=50, seed=1)
        session = push_session([pushing([1] * WIDE)] * 5, model=Point(WIDE), privacy=privacy, secure_aggregation=secure)
        session.run()
        models.append(flat(session.model))
    close(*models, tolerance=1e-4)
    assert models[0].std().item() == pytest.approx(100 / math.sqrt(5), rel=0.03)


@pytest.mark.parametrize(
    "mode",
    [fdl.LocalDP, lambda **settings: fdl.CentralDP(sampling="rotate", **settings)],
    ids=["LocalDP", "CentralDP with rotation"],
)
def test_each_client_pays_for_the_turns_that_it_really_had(mode):
    turns = Counter()
    recorded = Unguarded(turns)

    class Watched:
        def __len__(self):
            return 10

        def __getitem__(self, client):
            recorded.value[client] += 1
            return pushing([1, 0])

    session = push_session(Watched(), privacy=mode(clip_norm=1, epsilon=3), rounds=8, clients_per_round=3)
    session.run()
    report = session.privacy_report()
    assert sorted(turns.values()) == [2] * 6 + [3] * 4
    for client, count in turns.items():
        assert session.client_epsilon(client) == pytest.approx(gaussian_epsilon(report.noise_multiplier, 1, count))
    assert 2.999 < session.epsilon == max(map(session.client_epsilon, range(10))) <= 3
    assert "no amplification" in report.sampling
    # The third lap has room for two more cohorts. A fourth would pass the budget.
    session.step(), session.step()
    with pytest.raises(fdl.BudgetError):
        session.step()
    assert set(turns.values()) == {3}


def test_a_client_may_get_new_data_but_not_another_clients_place():
    clients = [pushing([1, 0]), pushing([0, 1])]
    session = push_session(clients, privacy=fdl.LocalDP(clip_norm=9, noise_multiplier=0), clients_per_round=1)
    clients[0] = pushing([3, 0])
    session.step(), session.step()
    close(session.model.w, [3, 1])
    clients.reverse()
    with pytest.raises(fdl.SettingError, match="reordered"):
        session.step()


def test_the_report_names_the_adjacency_and_trusts_nobody():
    reports = [
        push_session([pushing([1, 0])], privacy=fdl.LocalDP(clip_norm=1, noise_std=4, **more)).privacy_report()
        for more in ({}, {"adjacency": "zero"})
    ]
    assert [report.noise_multiplier for report in reports] == [2, 4]
    assert "replaced by any other" in reports[0].adjacency
    assert "present or blank" in reports[1].adjacency
    assert reports[0].trusted == "nobody"


def test_diagnostics_describe_the_raw_updates():
    privacy = fdl.LocalDP(clip_norm=1, noise_multiplier=9)
    found = push_session([pushing([3, 4]), pushing([0, 0.5])], privacy=privacy, diagnostics=True).step().diagnostics
    assert (found["update_norm"], found["clipped_share"]) == (2.75, 0.5)


@pytest.mark.parametrize("mode", [fdl.LocalDP, fdl.DistributedDP, fdl.RecordDP])
def test_an_aggregator_refuses_a_mode_whose_noise_it_would_not_add(mode):
    with pytest.raises(fdl.SettingError, match="needs a Session"):
        fdl.Aggregator(Point(), privacy=mode(clip_norm=1, noise_multiplier=1), clients_per_round=3)

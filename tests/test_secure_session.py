"""Secure aggregation in a session: the plain run's model, from a server that sees only masked integers."""

import copy
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats
from support import Point, close, flat, gaussian_epsilon, labelled, mlp, push_session, pushing, toy_privacy
from torch import nn

import feddl_torch as fdl
from feddl_torch.privacy.integers import SumCodec
from feddl_torch.secagg import Phase, SumServer

pytestmark = toy_privacy
SECURE, OPEN = fdl.SecureAggregation(), fdl.SecureAggregation(masks=False)
NOISE = {"clip_norm": 0.1, "noise_multiplier": 0.1, "seed": 1}
MODES = {
    "no DP": None,
    "central": fdl.CentralDP(sampling="rotate", per_tensor=True, **NOISE),
    "aggregate": fdl.CentralDP(sampling="rotate", clip="aggregate", **NOISE),
    "local": fdl.LocalDP(**NOISE),
    "record": fdl.RecordDP(**NOISE),
    "distributed": fdl.DistributedDP(**NOISE),
}


def trained(secure, model=None, **options):
    torch.manual_seed(0)
    clients, model = labelled([2, 30, 9, 7, 4, 3, 5] * 2 + [0]), copy.deepcopy(model) or mlp()
    options = {"rounds": 3, "clients_per_round": 12, "dropout_rate": 0.1, "seed": 2, **options}
    session = fdl.Session(model, fdl.ClientTrainer(batch_size=5), clients, secure_aggregation=secure, **options)
    assert not any(record.aborted for record in session.run())
    return torch.cat([value.flatten().double().cpu() for value in model.state_dict().values()])


@pytest.mark.parametrize("mode", MODES)
def test_masks_change_no_bit_of_the_model(mode, device):
    masked, skipped = (trained(secure, privacy=MODES[mode], device=device) for secure in (SECURE, OPEN))
    assert torch.equal(masked, skipped)
    if mode != "distributed":
        close(masked, trained(None, privacy=MODES[mode], device=device), tolerance=1e-6)


@pytest.mark.parametrize("weighting", ["examples", "uniform"])
def test_without_dp_it_is_weighted_fedavg_with_buffers(weighting):
    model = nn.Sequential(nn.Unflatten(1, (2, 3)), nn.BatchNorm1d(2), nn.Flatten(), mlp())
    options = {"weighting": weighting, "server_optimizer": lambda p: torch.optim.SGD(p, lr=1, momentum=0.5)}
    close(trained(SECURE, model, **options), trained(None, model, **options), tolerance=1e-6)


@settings(max_examples=25)
@given(st.lists(st.tuples(st.floats(-7e8, 7e8, width=32), st.integers(1, 2000)), min_size=2, max_size=9))
def test_large_values_and_weights_neither_wrap_nor_saturate(values_and_sizes):
    clients = [pushing([value, 1e-3], size) for value, size in values_and_sizes]
    session = push_session(clients, model=Point(dtype=torch.float64), secure_aggregation=SECURE)
    session.step()
    values, sizes = zip(*values_and_sizes, strict=True)
    large, small = session.model.w.tolist()
    assert large == pytest.approx(np.average(values, weights=sizes), abs=1e-8 * max(1, *map(abs, values)))
    assert small == pytest.approx(1e-3, abs=2e-9)


@pytest.mark.parametrize("value", [2e9, math.inf, math.nan])
def test_a_value_past_the_range_is_left_out_with_a_warning(value):
    session = push_session(
        [pushing([value, 0], 50), pushing([1, 2]), pushing([3, 4]), pushing([2, 3])], secure_aggregation=SECURE
    )
    with pytest.warns(fdl.FedDLWarning, match=r"left out.*below 1e\+09"):
        session.step()
    close(session.model.w, [2, 3])


@given(st.integers(1, 10**9), st.integers(2, 10**7), st.floats(1e-10, 1e10))
def test_a_whole_cohort_at_its_bound_cannot_wrap(size, cohort, bound):
    codec = SumCodec(size, cohort, bound, divisor=cohort, noised=True)
    integers = codec.encode(0, np.array([bound, -bound]), blank=False)
    assert cohort * int(abs(integers).max()) <= np.iinfo(codec.dtype).max
    assert codec.decode(integers * cohort) == pytest.approx([bound, -bound], rel=1e-3 / math.sqrt(size) * 1.01)


@pytest.mark.parametrize("mode", MODES)
def test_the_server_receives_uniform_bytes_and_one_vector_from_each_client(mode, monkeypatch):
    vectors, receive = [], SumServer.receive

    def spy(server, client, message):
        vectors.extend([message[100:-100]] if server.phase == Phase.INPUT else [])
        receive(server, client, message)

    monkeypatch.setattr(SumServer, "receive", spy)
    clients = [pushing([0] * 5000, size) for size in (1, 2 if mode in ("no DP", "record") else 0, 3)]
    push_session(clients, model=Point(5000), privacy=MODES[mode], secure_aggregation=SECURE).step()
    assert len(vectors) == 3
    for vector in vectors:
        assert stats.chisquare(np.bincount(np.frombuffer(vector, np.uint8), minlength=256)).pvalue > 1e-8


@pytest.mark.parametrize("secure", [SECURE, OPEN])
def test_below_the_minimum_a_round_is_aborted_and_stays_charged(secure):
    privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=1)
    session = push_session([pushing([1, 0])] * 9, privacy=privacy, secure_aggregation=secure, dropout_rate=0.35, seed=0)
    outcomes = []
    with pytest.warns(fdl.FedDLWarning, match="aborted") as warned:  # noqa: PT031
        for _ in range(12):
            before = flat(session.model)
            outcomes.append((session.step().aborted, torch.equal(flat(session.model), before)))
    assert set(outcomes) == {(True, True), (False, False)}
    assert sum("aborted" in str(warning.message) for warning in warned) == 1
    assert session.epsilon == pytest.approx(gaussian_epsilon(1, 1, 12))


@pytest.mark.parametrize("secure", [SECURE, OPEN])
def test_clients_with_nothing_to_send_cannot_leave_one_update_alone_in_the_sum(secure):
    session = push_session([pushing([1, 2])] + [pushing([0, 0], 0)] * 9, secure_aggregation=secure)
    with pytest.warns(fdl.FedDLWarning, match="aborted"):
        session.step()
    close(session.model.w, [0, 0])


def test_a_clip_norm_far_above_the_updates_does_not_round_them_away():
    privacy = fdl.CentralDP(clip_norm=1e9, noise_multiplier=0)
    session = push_session([pushing([0.1, -0.2])] * 3, privacy=privacy, secure_aggregation=SECURE)
    session.step()
    close(session.model.w, [0.1, -0.2])


def test_central_dp_claims_no_amplification_under_secure_aggregation():
    privacy = fdl.CentralDP(clip_norm=1, noise_multiplier=2)
    session = push_session(
        [pushing([1, 0])] * 20, privacy=privacy, secure_aggregation=OPEN, clients_per_round=4, rounds=11
    )
    session.run()
    report = session.privacy_report()
    assert (report.sample_rate, report.epsilon) == (1, pytest.approx(gaussian_epsilon(2, 1, 3)))
    assert "skipped the masks" in " ".join(report.notes)


@pytest.mark.parametrize("mode", [None, fdl.CentralDP(clip_norm=9, noise_multiplier=0)])
def test_a_dropouts_fate_depends_on_the_seed_and_the_round_alone(mode):
    def present(clients, seed=1, rounds=1):
        rows = [pushing(row) for row in torch.eye(200).tolist()[:clients]]
        session = push_session(rows, model=Point(200), privacy=mode, dropout_rate=0.3, seed=seed, rounds=rounds)
        session.run()
        return flat(session.model) > 0

    assert 115 < present(200).sum() < 165
    assert torch.equal(present(200)[:100], present(100)[:100])
    assert not torch.equal(present(200), present(200, seed=2))
    assert present(200, rounds=2).sum() > 168


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"secure_aggregation": True}, "instance of SecureAggregation"),
        ({"secure_aggregation": SECURE, "clients_per_round": 1}, "at least 2 clients"),
        ({"aggregation": fdl.TrimmedMean}, r"write TrimmedMean\("),
        ({"dropout_rate": 1.5}, "dropout_rate"),
        ({"privacy": fdl.LocalDP}, "not the class LocalDP"),
    ],
)
def test_bad_settings_are_named(options, cause):
    with pytest.raises(fdl.SettingError, match=cause):
        push_session([pushing([1, 0])] * 3, **options)


@pytest.mark.parametrize("noised", [True, False])
@pytest.mark.parametrize("place", [1.0, -1.0, 0.5, -0.5, 0.75])
def test_an_upload_out_of_range_cannot_make_another_client_move_the_sum_by_more_than_its_bound(noised, place):
    codec = SumCodec(4, 100, 1.0, divisor=1, noised=noised)
    false = np.full(4, int(place * (np.iinfo(codec.dtype).max - 1024)), codec.dtype)
    honest = codec.encode(0, np.array([0.5, -0.5, 0.5, -0.5]), blank=False)
    assert np.linalg.norm(codec.decode(false + honest) - codec.decode(false)) <= 1 + 1e-9

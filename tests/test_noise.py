import math

import mpmath
import numpy as np
import pytest
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from scipy import stats
from support import Point, flat, toy_privacy

import feddl_torch as fdl
from feddl_torch.keystream import PIECE_BYTES, Keystream
from feddl_torch.privacy.sampling import poisson_cohort

pytestmark = toy_privacy


def noise_of_rounds(rounds=1, device="cpu", dtype=torch.float32, **settings):
    model = Point(200_000, dtype).to(device)
    aggregator = fdl.Aggregator(model, privacy=fdl.CentralDP(clip_norm=3, **settings), clients_per_round=10)
    noises = []
    for _ in range(rounds):
        torch.nn.init.zeros_(model.w)
        aggregator.step()
        noises.append(flat(model).double())
    return noises


@pytest.mark.parametrize(
    ("settings", "deviation"),
    [
        ({"noise_multiplier": 2}, 2 * 3 / 10),
        ({"noise_multiplier": 2, "per_tensor": True}, 2 * 3 / 10),
        ({"noise_multiplier": 2, "clip": "aggregate"}, 2 * 2 * 3),
        ({"noise_std": 0.5}, 0.5),
        ({"noise_std": 0.5, "clip": "aggregate"}, 0.5),
    ],
)
def test_noise_is_gaussian_with_the_stated_deviation(settings, deviation, device):
    (noise,) = noise_of_rounds(device=device, seed=1, **settings)
    assert noise.std().item() == pytest.approx(deviation, rel=0.007)
    assert stats.kstest(noise.numpy() / deviation, "norm").pvalue > 0.001


def uncorrelated(first, second):
    return abs(np.corrcoef(first, second)[0, 1]) < 7 / math.sqrt(len(first))


def test_torch_manual_seed_does_not_fix_the_noise():
    runs = []
    for _ in range(2):
        torch.manual_seed(0)
        runs += noise_of_rounds(noise_std=1)
    assert uncorrelated(*runs)


def test_a_privacy_seed_repeats_a_run_but_no_two_rounds_or_pieces_share_noise():
    first, second = noise_of_rounds(2, noise_std=1, seed=7)
    assert torch.equal(first, noise_of_rounds(noise_std=1, seed=7)[0])
    assert uncorrelated(first, second)
    assert uncorrelated(first, noise_of_rounds(noise_std=1, seed=7 + 2**32)[0])
    assert uncorrelated(first[: 2**16], first[2**16 : 2**17])


def test_noise_is_made_in_float64():
    (noise,) = noise_of_rounds(dtype=torch.float64, noise_std=1)
    assert (noise.float().double() != noise).double().mean() > 0.99


def test_the_keystream_is_aes_256():
    # The encryption of a zero block under a zero key.
    assert Keystream(bytes(32)).words(2).tobytes().hex() == "dc95c078a2408989ad48a21492842087"


@pytest.mark.parametrize("reads", [1, 7, 1000])
@pytest.mark.parametrize("use_gcm", [False, True])
def test_stream_equals_counter_mode_across_nonces_for_any_read_size(reads, use_gcm, monkeypatch):
    def counted(counter, size):
        cipher = Cipher(algorithms.AES256(bytes(32)), modes.CTR(counter.to_bytes(16, "big")))
        return cipher.encryptor().update(bytes(size))

    monkeypatch.setattr("feddl_torch.keystream._USE_GCM", use_gcm)
    monkeypatch.setattr("feddl_torch.keystream._BYTES_PER_NONCE", each := 2 * PIECE_BYTES)
    expected = counted(0, 32 + each) + counted(2**32 + 2, each) + counted(2**33 + 2, 80)
    stream, pieces = Keystream(bytes(32)), np.array_split(np.frombuffer(expected, np.int64), reads)
    assert b"".join(stream.words(len(piece)).tobytes() for piece in pieces) == expected


def test_the_most_extreme_words_give_finite_symmetric_values(monkeypatch):
    monkeypatch.setattr(Keystream, "words", lambda *_: np.array([-(2**63), 2**63 - 1]))
    stream = Keystream(bytes(32))
    low, high = stream.normals(2, torch.device("cpu")).tolist()
    assert -low == high == pytest.approx(stats.norm.isf(2.0**-54), abs=0.03)
    assert stream.uniforms(2).tolist() == [2.0**-53, 1 - 2.0**-53]


def test_cohorts_and_noise_come_from_separate_streams():
    cohort, noise = (Keystream.for_entry(0, purpose, 1).uniforms(10_000) for purpose in ("cohort", "noise"))
    assert uncorrelated(cohort, noise)


@pytest.mark.parametrize("rate", [0.02, 0.3, 0.95])
def test_poisson_sampling_draws_each_client_independently(rate):
    drawn = np.zeros((6000, 30), dtype=bool)
    for entry, row in enumerate(drawn):
        cohort = poisson_cohort(30, rate, Keystream.for_entry(0, "cohort", entry))
        assert len(set(cohort)) == len(cohort)
        row[cohort] = True
    assert np.abs(drawn.mean(0) - rate).max() < 4 * math.sqrt(rate * (1 - rate) / 6000)
    assert drawn.sum(1).var() == pytest.approx(30 * rate * (1 - rate), rel=0.08)
    assert np.abs(np.corrcoef(drawn.T) - np.eye(30)).max() < 0.07


def test_a_cohort_may_be_far_larger_than_expected(monkeypatch):
    monkeypatch.setattr(Keystream, "uniforms", lambda self, count: np.full(count, 1 - 1e-9))
    assert poisson_cohort(100, 0.01, Keystream(bytes(32))) == list(range(100))


def test_sampling_costs_nothing_for_a_huge_population():
    cohort = poisson_cohort(10**12, 1e-9, Keystream.for_entry(0, "cohort", 1))
    assert 870 < len(cohort) < 1130
    assert 0.99e12 < max(cohort) < 1e12


def test_analytic_gaussian_gives_the_published_value():
    assert fdl.analytic_gaussian(epsilon=1, delta=1e-5) == pytest.approx(3.731, abs=5e-4)


@pytest.mark.parametrize("epsilon", [1e-6, 0.01, 1, 20, 1e4, 1e6])
@pytest.mark.parametrize("delta", [1e-30, 1e-5, 0.5])
def test_analytic_gaussian_is_enough_and_barely_more(epsilon, delta):
    def exact_delta(z):
        with mpmath.workdps(80):
            z = mpmath.mpf(z)
            return mpmath.ncdf(0.5 / z - epsilon * z) - mpmath.exp(epsilon) * mpmath.ncdf(-0.5 / z - epsilon * z)

    multiplier = fdl.analytic_gaussian(epsilon=epsilon, delta=delta)
    assert exact_delta(multiplier) <= delta < exact_delta(multiplier * 0.9999)

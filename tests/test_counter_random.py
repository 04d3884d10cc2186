"""The counter-based generator. Statistical bounds are 5 standard errors, and all keys are fixed."""

import pytest
import torch
import torch.nn.functional as F
from scipy import stats

from feddl_torch.counter_random import CounterRandom, derive_step_key, generate_bits

CPU = torch.device("cpu")


def sample(function, key=1):
    with CounterRandom(key, CPU):
        return function()


def sample_mask(shape, key=1, p=0.5):
    return sample(lambda: F.dropout(torch.ones(shape), p), key).bool().float()


def compute_z_score(first, second):
    """Of the correlation of two samples."""
    return abs(torch.corrcoef(torch.stack([first.flatten(), second.flatten()]))[0, 1]) * first.numel() ** 0.5


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
@pytest.mark.parametrize("shape", [(200_000,), (400, 500), (8, 10, 50, 50)])
def test_dropout_keeps_the_expected_fraction(shape, p):
    assert abs(sample_mask(shape, p=p).mean() - (1 - p)) < 5 * (p * (1 - p) / 200_000) ** 0.5


@pytest.mark.parametrize("axis", [0, 1], ids=["rows", "columns"])
@pytest.mark.parametrize("create", [lambda shape: sample_mask(shape), lambda shape: sample(lambda: torch.rand(shape))])
def test_rows_and_columns_are_uncorrelated(create, axis):
    values = create((64, 4096) if axis == 0 else (4096, 64)).movedim(axis, 0)
    z_scores = torch.corrcoef(values)[*torch.triu_indices(64, 64, 1)] * 64
    assert z_scores.abs().max() < 5
    assert z_scores.std() == pytest.approx(1, abs=0.08)


def test_corners_of_a_rectangle_are_uncorrelated():
    """An element is the product of its row's and its column's hash, so this is where structure would show."""
    signs = sample_mask((600, 600)) * 2 - 1
    assert compute_z_score(signs[::2, ::2] * signs[1::2, 1::2], signs[::2, 1::2] * signs[1::2, ::2]) < 5


@pytest.mark.parametrize(
    ("function", "distribution"),
    [
        (lambda: torch.rand(300, 300), stats.uniform()),
        (lambda: torch.empty(300, 300).uniform_(-2, 3), stats.uniform(-2, 5)),
        (lambda: torch.randn(300, 300), stats.norm()),
        (lambda: torch.normal(torch.ones(300, 300), 2.0), stats.norm(1, 2)),
        (lambda: torch.empty(300, 300).exponential_(4), stats.expon(scale=0.25)),
    ],
)
def test_samples_follow_their_distribution(function, distribution):
    assert stats.kstest(sample(function).flatten(), distribution.cdf).pvalue > 1e-4


def test_integers_and_permutations_are_uniform():
    counts = sample(lambda: torch.randint(3, 10, (300, 300))).flatten().bincount()
    assert counts.nonzero().flatten().tolist() == list(range(3, 10))
    assert stats.chisquare(counts[3:]).pvalue > 1e-4
    permutations = sample(lambda: torch.stack([torch.randperm(3) for _ in range(600)]))
    counts = permutations.unique(dim=0, return_counts=True)[1]
    assert len(counts) == 6
    assert stats.chisquare(counts).pvalue > 1e-4


def test_clients_steps_and_operations_get_uncorrelated_masks():
    keys = [derive_step_key(client_key, step) for client_key in range(4) for step in range(4)]
    masks = [sample(lambda: [F.dropout(torch.ones(64, 64)) for _ in range(3)], key) for key in keys]
    correlations = torch.corrcoef(torch.stack([mask.flatten() for group in masks for mask in group]))
    assert (correlations[*torch.triu_indices(48, 48, 1)] * 64).abs().max() < 5


def test_equal_keys_give_equal_values_whatever_the_global_seed():
    expected = sample_mask((20, 20))
    torch.manual_seed(5)
    assert torch.equal(sample_mask((20, 20)), expected)


@pytest.mark.parametrize("padded_shape", [(9, 5, 7), (3, 8, 7), (16, 16, 16)])
def test_padding_changes_no_existing_element(padded_shape):
    assert torch.equal(sample_mask(padded_shape)[:3, :5, :7], sample_mask((3, 5, 7)))


def test_memory_layout_changes_no_element():
    assert torch.equal(sample(lambda: F.dropout(torch.ones(7, 5).T)).bool().float(), sample_mask((5, 7)))


def test_slots_get_the_bits_of_their_own_key_on_each_device(device):
    keys = torch.tensor([derive_step_key(7, step) for step in range(5)])
    expected = torch.stack([generate_bits(key, 2, (3, 4)) for key in keys])
    assert torch.equal(generate_bits(keys.to(device), 2, (3, 4)).cpu(), expected)


def test_explicit_generator_is_not_replaced():
    def sample_with_generator():
        return torch.rand(5, generator=torch.Generator().manual_seed(3))

    assert torch.equal(sample(sample_with_generator), sample_with_generator())

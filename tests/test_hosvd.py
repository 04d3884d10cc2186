import numpy as np
import pytest
import torch
from support import close, toy_privacy
from torch import nn

import feddl_torch as fdl
from feddl_torch.privacy.hosvd import denoise

pytestmark = toy_privacy


def by_direct_svd(tensor, noise_std, rank, mode):
    moved = np.moveaxis(tensor.double().numpy(), mode, 0)
    matrix = moved.reshape(len(moved), -1)
    a, b = sorted(matrix.shape)
    left, values, right = np.linalg.svd(matrix, full_matrices=False)
    y = values[:rank] / (noise_std * np.sqrt(b))
    y = y[y > 1 + np.sqrt(a / b)]
    k = len(y)
    gains = np.sqrt((y**2 - a / b - 1) ** 2 - 4 * a / b) / y**2
    remainder = matrix - left[:, :k] * values[:k] @ right[:k]
    keep = max(0, 1 - noise_std**2 * (a - k) * (b - k) / (remainder**2).sum())
    result = left[:, :k] * (values[:k] * np.maximum(gains, keep)) @ right[:k] + keep * remainder
    return np.moveaxis(result.reshape(moved.shape), 0, mode)


def low_rank(shape, strengths):
    total = torch.zeros(shape)
    for strength in strengths:
        term = torch.tensor(float(strength))
        for length in shape:
            term = term[..., None] * nn.functional.normalize(torch.randn(length), dim=0)
        total += term
    return total


@pytest.mark.parametrize(("shape", "mode"), [((20, 50), 0), ((50, 20), 0), ((12, 6, 3, 3), 1), ((7, 9, 30), 5)])
@pytest.mark.parametrize("rank", [1, 3, 100])
@pytest.mark.parametrize("strengths", [[], [20, 9, 6, 1]])
def test_one_unfolding_agrees_with_a_direct_svd(shape, mode, rank, strengths, device):
    noised = low_rank(shape, strengths) + 0.5 * torch.randn(shape)
    found = denoise(noised.to(device), 0.5, fdl.HOSVD(rank=rank, mode=mode))
    close(found, by_direct_svd(noised, 0.5, rank, min(mode, len(shape) - 1)), 2e-4)


def test_every_axis_of_a_matrix_is_its_svd():
    noised = low_rank((20, 50), [30, 15, 10]) + torch.randn(20, 50)
    close(denoise(noised, 1.0, fdl.HOSVD(rank=2, mode=None)), by_direct_svd(noised, 1.0, 2, 0), 2e-4)


def test_every_axis_gives_the_truncated_hosvd_when_the_signal_is_strong():
    noised = low_rank((10, 12, 14), [900, 700]).double() * 100 + 0.9 * torch.randn(10, 12, 14)
    array = noised.double().numpy()
    bases = [np.linalg.svd(np.moveaxis(array, k, 0).reshape(array.shape[k], -1))[0][:, :2] for k in range(3)]
    expected = np.einsum("abc,ia,jb,kc->ijk", array, *(basis @ basis.T for basis in bases), optimize=True)
    close(denoise(noised, 1.0, fdl.HOSVD(rank=2, mode=None)), expected, 2e-3)


@pytest.mark.parametrize("mode", [0, 1, None])
@pytest.mark.parametrize("shape", [(16, 1, 8, 8), (30, 20, 10)])
def test_denoising_brings_a_low_rank_tensor_closer(mode, shape):
    signal, noise = low_rank(shape, [60, 40]), torch.randn(shape)
    shrinks = (denoise(signal + noise, 1.0, fdl.HOSVD(mode=mode)) - signal).norm() / noise.norm()
    assert shrinks < (1 if mode is not None and shape[mode] == 1 else 0.6)


def trained(hosvd, delta, noise_std):
    model = nn.Linear(40, 30)
    for parameter in model.parameters():
        nn.init.zeros_(parameter)
    privacy = fdl.CentralDP(clip_norm=10, noise_std=noise_std, seed=3, hosvd=hosvd)
    aggregator = fdl.Aggregator(model, privacy=privacy, clients_per_round=1)
    for _ in range(9):
        aggregator.add({"weight": delta, "bias": torch.ones(30)})
        aggregator.step()
    return aggregator


def test_the_model_follows_the_denoised_running_sum_at_the_same_epsilon():
    delta = low_rank((30, 40), [2, 1])
    plain, denoised = (trained(hosvd, delta, 0.2) for hosvd in (None, fdl.HOSVD(rank=4)))
    close(denoised.model.weight, by_direct_svd(plain.model.weight.detach(), 0.2 * 3, 4, 0), 2e-4)
    assert torch.equal(denoised.model.bias, plain.model.bias)
    assert denoised.epsilon == plain.epsilon


@pytest.mark.parametrize("noise_std", [0, 1e-50, 1e-30, 1e-6])
def test_without_noise_nothing_is_lost(noise_std):
    delta = torch.randn(30, 40) / 10
    close(trained(fdl.HOSVD(rank=1), delta, noise_std).model.weight, 9 * delta, 1e-4)


@pytest.mark.parametrize(("shape", "mode"), [((300, 400), 0), ((400, 257), 0), ((20, 260, 4, 4), 1)])
def test_unfolding_with_several_gram_panels_agrees_with_a_direct_svd(shape, mode, device):
    noised = low_rank(shape, [90, 60, 40]) + 0.5 * torch.randn(shape)
    tensor = noised.to(device, copy=True)
    actual = denoise(tensor, 0.5, fdl.HOSVD(rank=3, mode=mode))
    close(actual, by_direct_svd(noised, 0.5, 3, mode), 2e-4)
    assert actual.is_contiguous()
    assert torch.equal(tensor.cpu(), noised)

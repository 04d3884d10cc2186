"""The image gradient of a strided convolution, computed by phases of the stride."""

import math
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from engine_cases import assert_engines_agree, create_vectors
from hypothesis import given
from hypothesis import strategies as st

import feddl_torch as fdl
from feddl_torch.engine import convolution


def create_pairs(low, high):
    return st.tuples(st.integers(low, high), st.integers(low, high))


@given(create_pairs(9, 15), create_pairs(1, 3), create_pairs(1, 3), create_pairs(0, 4), st.integers(1, 3))
def test_image_gradient_equals_autograds(size, stride, taps, padding, groups):
    kernel = [step * count for step, count in zip(stride, taps, strict=True)]
    images, weight = torch.randn(2, groups * 3, *size, requires_grad=True), torch.randn(groups * 4, 3, *kernel)
    outputs = F.conv2d(images, weight, None, stride, padding, groups=groups)
    gradient = torch.randn_like(outputs)
    actual = convolution._convolve_phases(gradient, images.shape, weight, stride, padding, groups)
    torch.testing.assert_close(actual, torch.autograd.grad(outputs, images, gradient)[0], atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("channels", [1, 3, 16])
@pytest.mark.parametrize("kernel", [2, 4])
def test_nan_in_one_group_changes_no_bit_of_another(kernel, channels):
    def compute_other_groups(value):
        weight[:6] = gradient[:, :6] = value
        return convolution._convolve_phases(gradient, shape, weight, (2, 2), (0, 0), 5)[:, channels:]

    shape, weight, size = (10, 5 * channels, 13, 13), torch.randn(5 * 6, channels, kernel, kernel), 7 - kernel // 2
    gradient = torch.randn(10, 5 * 6, size, size).contiguous(memory_format=torch.channels_last)
    assert torch.equal(compute_other_groups(1.0), compute_other_groups(math.nan))


@pytest.mark.parametrize("step_count", [1, 2])
def test_mnist_cnn_uses_phases_and_equals_the_sequential_engine(step_count):
    clients = [create_vectors(10 * step_count, (1, 28, 28)) for _ in range(6)]
    with mock.patch.object(convolution, "_convolve_phases", wraps=convolution._convolve_phases) as convolve:
        assert_engines_agree(fdl.models.mnist_cnn(), fdl.ClientTrainer(lr=0.05, batch_size=10), clients)
    assert convolve.called

"""The recipe's features, and the recipe on a few digits."""

import importlib
import math
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from scipy import ndimage, signal
from torch.utils.data import TensorDataset

import feddl_torch as fdl

EXAMPLE = Path(__file__).parents[1] / "examples" / "mnist_dp"


@pytest.fixture
def features(monkeypatch):
    """The module, with few blobs for speed."""
    monkeypatch.syspath_prepend(EXAMPLE)
    module = importlib.import_module("features")
    monkeypatch.setattr(module, "BLOBS", 200)
    yield module
    del sys.modules["features"]


@pytest.fixture(scope="module")
def digits():
    return fdl.datasets.mnist_sample()[0].tensors


def test_scattering_equals_a_calculation_with_scipy(features):
    def wavelet(scale, angle, radius):
        width, frequency = 0.8 * 2**scale, 0.75 * math.pi / 2**scale
        rows, columns = np.mgrid[-radius : radius + 1, -radius : radius + 1]
        turned = (rows + 1j * columns) * np.exp(-1j * math.pi * angle / 8)
        window = np.exp(-(turned.real**2 + turned.imag**2 / 4) / (2 * width**2))
        wave = np.exp(1j * frequency * turned.real)
        return window * (wave - np.average(wave, weights=window)) / window.sum()

    def responses(image, scale, radius):
        return [abs(signal.convolve2d(image, wavelet(scale, angle, radius), mode="same")) for angle in range(8)]

    def local_means(image, stride):
        rows, columns = np.mgrid[:28:stride, :28:stride]
        centres = [(4 * row + 1.5, 4 * column + 1.5) for row in range(7) for column in range(7)]
        windows = [np.exp(-((rows - r) ** 2 + (columns - c) ** 2) / (2 * 1.8**2)) for r, c in centres]
        return [np.average(image[::stride, ::stride], weights=window) for window in windows]

    images = torch.rand(2, 1, 28, 28, generator=torch.Generator().manual_seed(0))
    image = images[1, 0].numpy()
    fine = responses(image, 0, 3)
    coarse = [response for source in (image, *fine) for response in responses(source, 1, 5)]
    expected = [local_means(each, 1) for each in (image, *fine)] + [local_means(each, 2) for each in coarse]
    np.testing.assert_allclose(torch.cat(features.scatter(images), 1)[1], expected, rtol=1e-4)


@pytest.mark.parametrize("straighten", [False, True])
def test_a_row_depends_on_its_own_image_alone_and_not_on_its_units(features, digits, straighten):
    images = digits[0][:70]
    others = torch.cat([255 * images[-1:] + 7, torch.zeros(1, 1, 28, 28), torch.full((1, 1, 28, 28), math.nan)])
    rows, other_rows = (features.features(each, straighten=straighten) for each in (images, others))
    torch.testing.assert_close(other_rows[0], rows[-1], atol=1e-3, rtol=0)
    torch.testing.assert_close(torch.cat([rows, other_rows[:2]]).norm(dim=1), torch.ones(72))


def test_upright_undoes_a_slant_and_a_shift(features):
    bar = np.zeros((28, 28), dtype=np.float32)
    bar[6:22, 10:18] = 1
    bar = ndimage.gaussian_filter(bar, 1)
    slanted = ndimage.affine_transform(bar, [[1, 0], [0.4, 1]], offset=[1, -7], order=3).clip(0, 1)
    images = torch.tensor(np.stack([bar, slanted]))[:, None]
    assert (images[0] - images[1]).abs().max() > 0.8
    torch.testing.assert_close(*features.upright(images), atol=0.03, rtol=0)


@pytest.fixture
def run(features, digits, monkeypatch, tmp_path, capsys):
    """Run the recipe with 1,200 digits in place of the training set, and give what it printed."""
    monkeypatch.chdir(tmp_path)

    def run(options, test_labels=digits[1][-200:]):
        parts = TensorDataset(digits[0][:1200], digits[1][:1200]), TensorDataset(digits[0][-200:], test_labels)
        monkeypatch.setattr(fdl.datasets, "mnist", lambda root: parts)
        monkeypatch.setattr(sys, "argv", ["recipe.py", *options.split()])
        runpy.run_path(str(EXAMPLE / "recipe.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def accuracy(output, kind):
    return float(re.search(rf"{kind} accuracy: (.*)%", output)[1])


def test_the_recipe_learns_within_its_budget_and_saves_the_model(run, tmp_path):
    output = run("--epsilon 8 --output out")
    assert accuracy(output, "Test") > 50
    assert "epsilon = 8 at delta = 1e-05" in output
    assert "any one client" in output
    assert (tmp_path / "out" / "model.safetensors").exists()


def test_validation_at_record_level_ignores_the_test_set(run, digits):
    output = run("--epsilon 8 --level record --validate", test_labels=(digits[1][-200:] + 1) % 10)
    assert accuracy(output, "Validation") > 50
    assert "any one row" in output


@pytest.mark.parametrize("epsilon", ["0", "nan", "101"])
def test_the_recipe_refuses_a_bad_epsilon(run, epsilon):
    with pytest.raises(SystemExit, match="--epsilon must be above 0"):
        run(f"--epsilon {epsilon}")

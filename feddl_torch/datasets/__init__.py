"""Image data sets, as `(train, test)` pairs of `TensorDataset`s.

An example is a normalised float32 image of shape `[1, 28, 28]` and an int64 label from 0 to 9.
"""

import os
from importlib import resources
from pathlib import Path

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import TensorDataset

from feddl_torch.errors import DataUnavailableError, one_line

__all__ = ["fashion_mnist", "mnist", "mnist_sample"]

# The published mean and deviation of each data set. Statistics of private data must not be used like this.
_SCALING = {"MNIST": (0.1307, 0.3081), "FashionMNIST": (0.2860, 0.3530)}


def mnist_sample() -> tuple[TensorDataset, TensorDataset]:
    """10,000 training and 2,000 test digits from MNIST (LeCun, Cortes and Burges), with no download."""
    with (resources.files(__name__) / "mnist_sample.npz").open("rb") as file, np.load(file) as arrays:
        train, test = (
            _normalised(
                "MNIST",
                torch.from_numpy(arrays[f"{split}_images"]),
                torch.from_numpy(arrays[f"{split}_labels"]),
            )
            for split in ("train", "test")
        )
    return train, test


def mnist(root: str | os.PathLike[str]) -> tuple[TensorDataset, TensorDataset]:
    """All of MNIST, from torchvision's folder layout under `root`. It is downloaded if it is not there."""
    return _from_torchvision("MNIST", Path(root).expanduser())


def fashion_mnist(root: str | os.PathLike[str]) -> tuple[TensorDataset, TensorDataset]:
    """Fashion-MNIST (Xiao, Rasul and Vollgraf), found or downloaded as in `mnist`."""
    return _from_torchvision("FashionMNIST", Path(root).expanduser())


def _normalised(name: str, images: Tensor, labels: Tensor) -> TensorDataset:
    mean, deviation = _SCALING[name]
    return TensorDataset(images[:, None].float().div_(255).sub_(mean).div_(deviation), labels.long())


def _from_torchvision(name: str, root: Path) -> tuple[TensorDataset, TensorDataset]:
    import torchvision

    source = getattr(torchvision.datasets, name)
    try:
        train, test = (source(root, train=split, download=True) for split in (True, False))
    except Exception as error:
        files = ", ".join(file for file, _ in source.resources)
        raise DataUnavailableError(
            f"{name} could not be read or downloaded ({one_line(error)}). Put {files} from {source.mirrors[0]} "
            f"into {root / name / 'raw'}, as they are or unpacked, in place of any files there"
        ) from error
    return _normalised(name, train.data, train.targets), _normalised(name, test.data, test.targets)

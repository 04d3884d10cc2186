"""Make the sample of MNIST that the package ships: python scripts/make_mnist_sample.py DATA_FOLDER"""

import argparse
from pathlib import Path

import numpy as np
from torchvision.datasets import MNIST

SIZES = {"train": 10_000, "test": 2_000}
TARGET = Path(__file__).parents[1] / "feddl_torch" / "datasets" / "mnist_sample.npz"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("root", help="where torchvision keeps or downloads MNIST")
    root = parser.parse_args().root
    rng = np.random.default_rng(0)
    arrays = {}
    for split, size in SIZES.items():
        source = MNIST(root, train=split == "train", download=True)
        chosen = rng.choice(len(source), size, replace=False)
        arrays[f"{split}_images"] = source.data.numpy()[chosen]
        arrays[f"{split}_labels"] = source.targets.numpy()[chosen].astype(np.uint8)
    np.savez_compressed(TARGET, **arrays)


if __name__ == "__main__":
    main()

import gzip
import struct
from urllib.error import URLError

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import Subset, TensorDataset

import feddl_torch as fdl

LABELS = torch.arange(1000) % 10
DATA = TensorDataset(torch.arange(1000), LABELS)


def indices(clients):
    return [list(client.indices) for client in clients]


@given(
    scheme=st.sampled_from(["iid", "dirichlet", "shards"]),
    clients=st.integers(1, 200),
    min_size=st.integers(0, 5),
    alpha=st.sampled_from([1e-6, 0.1, 1e6]),
)
def test_each_example_goes_to_one_client_and_none_is_too_small(scheme, clients, min_size, alpha):
    shares = indices(fdl.partition(DATA, clients, scheme=scheme, alpha=alpha, min_size=min_size))
    assert len(shares) == clients
    assert sorted(position for share in shares for position in share) == list(range(1000))
    assert min(map(len, shares)) >= min_size


@pytest.mark.parametrize("scheme", ["iid", "dirichlet", "shards"])
def test_the_seed_decides_the_split(scheme):
    first, again, other = (indices(fdl.partition(DATA, 7, scheme=scheme, seed=seed)) for seed in (1, 1, 2))
    assert first == again != other


def test_the_schemes_differ_in_skew():
    def classes(**options):
        return [len(LABELS[share].unique()) for share in indices(fdl.partition(DATA, 10, **options))]

    assert min(classes()) == min(classes(scheme="dirichlet", alpha=100)) == 10
    assert max(classes(scheme="shards")) == 2
    assert np.mean(classes(scheme="dirichlet", alpha=0.05)) < 4
    assert {len(client) for client in fdl.partition(DATA, 7)} == {142, 143}


def test_labels_are_found_or_given():
    class WithTargets(list):
        targets = LABELS.tolist()

    expected = indices(fdl.partition(DATA, 5, scheme="shards"))
    reversed_twice = Subset(TensorDataset(LABELS, LABELS.flip(0)), range(999, -1, -1))
    for dataset in (WithTargets(range(1000)), [DATA[k] for k in range(1000)], reversed_twice):
        assert indices(fdl.partition(dataset, 5, scheme="shards")) == expected
    assert indices(fdl.partition(range(1000), 5, scheme="shards", labels=[f"c{k}" for k in LABELS])) == expected


def test_an_owners_examples_stay_together():
    owners = ["b", "a", "b", "c", "a"]
    assert indices(fdl.partition(range(5), owners=owners)) == [[1, 4], [0, 2], [3]]
    shares = [{owners[k] for k in share} for share in indices(fdl.partition(range(5), 2, owners=owners))]
    assert sorted(map(len, shares)) == [1, 2]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"clients": 1001}, "fewer clients"),
        ({"clients": 10, "min_size": 101}, "fewer clients"),
        ({}, "clients must be"),
        ({"clients": 2, "scheme": "skewed"}, "scheme must be"),
        ({"clients": 2, "alpha": 0}, "alpha must be"),
        ({"clients": 2, "scheme": "shards", "labels": [0, 1]}, "one value for each"),
        ({"clients": 2, "scheme": "shards", "labels": torch.rand(1000)}, "fractional"),
        ({"owners": [None, "a"] * 500}, "none missing"),
        ({"owners": LABELS, "scheme": "shards"}, "owners= decides"),
        ({"owners": LABELS, "clients": 11}, "from 1 to 10"),
    ],
)
def test_bad_splits(options, message):
    with pytest.raises(fdl.SettingError, match=message):
        fdl.partition(DATA, **options)


def test_the_bundled_sample():
    train, test = fdl.datasets.mnist_sample()
    images, labels = train.tensors
    assert (images.shape, len(test), labels.dtype) == ((10_000, 1, 28, 28), 2000, torch.int64)
    assert labels.bincount().min() > 850
    assert (images.mean().item(), images.std().item()) == pytest.approx((0, 1), abs=0.01)
    assert len(torch.cat([images, test.tensors[0]]).flatten(1).unique(dim=0)) == 12_000


@pytest.fixture
def offline(monkeypatch):
    """Downloads fail, and any archive on disk passes torchvision's checksum."""

    def refuse(*args, **kwargs):
        raise URLError("offline")

    monkeypatch.setattr("torchvision.datasets.utils._get_redirect_url", refuse)
    monkeypatch.setattr("torchvision.datasets.utils.check_md5", lambda *args, **kwargs: True)


@pytest.mark.usefixtures("offline")
@pytest.mark.parametrize(
    ("load", "folder", "white"),
    [(fdl.datasets.mnist, "MNIST", 2.8215), (fdl.datasets.fashion_mnist, "FashionMNIST", 2.0227)],
)
def test_a_failed_download_says_which_files_to_put_where_and_that_works(load, folder, white, tmp_path):
    with pytest.raises(fdl.DataUnavailableError) as raised:
        load(tmp_path)
    raw = tmp_path / folder / "raw"
    assert str(raw) in str(raised.value)
    for split in ("train", "t10k"):
        files = {
            f"{split}-images-idx3-ubyte.gz": struct.pack(">4i", 2051, 1, 28, 28) + b"\xff" * 784,
            f"{split}-labels-idx1-ubyte.gz": struct.pack(">2i", 2049, 1) + b"\x07",
        }
        for name, content in files.items():
            assert name in str(raised.value)
            (raw / name).write_bytes(gzip.compress(content))
    image, label = load(tmp_path)[1][0]
    assert (image.shape, image.max().item(), label) == ((1, 28, 28), pytest.approx(white, abs=1e-4), 7)

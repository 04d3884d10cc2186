"""Splitting one data set among simulated clients."""

from collections.abc import Sequence
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch.utils.data import Subset, TensorDataset

from feddl_torch import checks
from feddl_torch.data.reader import Data, unwrap_subsets
from feddl_torch.errors import SettingError

Indices = NDArray[np.int64]


def partition(
    dataset: Data,
    clients: int | None = None,
    *,
    scheme: Literal["iid", "dirichlet", "shards"] = "iid",
    alpha: float = 0.5,
    labels: ArrayLike | None = None,
    owners: ArrayLike | None = None,
    min_size: int = 1,
    seed: int = 0,
) -> list[Subset[Any]]:
    """Give each example to exactly one client. Nothing is copied.

    Args:
        dataset: A map-style data set.
        clients: How many. With `owners` the default is one for each owner.
        scheme: `"iid"` deals equal random shares. `"dirichlet"` divides each class by proportions drawn from
            Dirichlet(`alpha`), so that sizes and labels both differ. `"shards"` sorts by label and deals two
            equal runs to each client.
        alpha: Smaller is more skewed.
        labels: One class for each example. By default the data set's `targets`, or each example's second item.
        owners: One id for each example, such as a user's name. An owner's examples stay together.
        min_size: The fewest examples that a client may have.
        seed: The same seed gives the same split.
    """
    size = checks.indexed_length("dataset", dataset)
    checks.choice("scheme", scheme, ("iid", "dirichlet", "shards"))
    alpha = checks.number("alpha", alpha, high=1e100, exclusive=True)
    min_size = checks.integer("min_size", min_size, low=0)
    rng = np.random.default_rng(checks.integer("seed", seed, low=0))
    if owners is not None:
        if scheme != "iid":
            raise SettingError(f"owners= decides the split, so it cannot be used with scheme={scheme!r}")
        shares = _by_owner(_codes("owners", owners, size), clients, rng)
        if (smallest := min(map(len, shares))) < min_size:
            raise SettingError(f"one client would have {smallest} examples, fewer than min_size={min_size}")
    else:
        clients = checks.integer("clients", clients)
        if clients * max(min_size, 1) > size:
            raise SettingError(
                f"{size} examples cannot give {clients} clients {max(min_size, 1)} each; use fewer clients"
            )
        if scheme == "iid":
            shares = np.array_split(rng.permutation(size), clients)
        else:
            classes = _codes("labels", _labels_of(dataset) if labels is None else labels, size)
            client_of = (
                _shards(classes, clients, rng) if scheme == "shards" else _dirichlet(classes, clients, alpha, rng)
            )
            shares = _groups(_topped_up(client_of, clients, min_size, rng), clients, rng.permutation(size))
    return [Subset(dataset, share.tolist()) for share in shares]


def _labels_of(dataset: Data) -> Any:
    base, positions = unwrap_subsets(dataset)
    if type(base) is TensorDataset and len(base.tensors) > 1:
        return base.tensors[1][list(positions)]
    if len(getattr(base, "targets", ())) == len(base):
        return _array(base.targets)[list(positions)]
    first = dataset[0]
    if not isinstance(first, Sequence) or isinstance(first, str) or len(first) < 2:
        raise SettingError("the examples are not (input, label) pairs, so this scheme needs labels=")
    return [_array(dataset[position][1]) for position in range(len(dataset))]


def _array(values: Any) -> NDArray[Any]:
    return values.numpy(force=True) if isinstance(values, torch.Tensor) else np.asarray(values)


def _codes(name: str, values: Any, size: int) -> Indices:
    """The values numbered from 0, in sorted order."""
    try:
        array = _array(values)
        codes = np.unique(array, return_inverse=True)[1].reshape(-1)
    except (TypeError, ValueError) as error:
        raise SettingError(f"{name} must be numbers or strings of one kind, with none missing") from error
    if array.shape not in ((size,), (size, 1)):
        raise SettingError(f"{name} must hold one value for each of the {size} examples, not shape {array.shape}")
    if array.dtype.kind == "f" and (array != array.round()).any():
        raise SettingError(f"{name} has fractional or missing values; pass whole numbers or strings as {name}=")
    return codes


def _groups(group_of: Indices, groups: int, order: Indices) -> list[Indices]:
    """The members of each group, in the given order."""
    members = order[np.argsort(group_of[order], kind="stable")]
    return np.split(members, np.cumsum(np.bincount(group_of, minlength=groups))[:-1])


def _by_owner(owner_of: Indices, clients: int | None, rng: np.random.Generator) -> list[Indices]:
    owners = int(owner_of.max()) + 1
    clients = owners if clients is None else checks.integer("clients", clients, high=owners)
    client_of = owner_of if clients == owners else (rng.permutation(owners) % clients)[owner_of]
    return _groups(client_of, clients, np.arange(len(owner_of)))


def _dirichlet(classes: Indices, clients: int, alpha: float, rng: np.random.Generator) -> Indices:
    client_of = np.empty_like(classes)
    for members in _groups(classes, int(classes.max()) + 1, np.arange(len(classes))):
        client_of[members] = rng.choice(clients, len(members), p=rng.dirichlet(np.full(clients, alpha)))
    return client_of


def _shards(classes: Indices, clients: int, rng: np.random.Generator) -> Indices:
    by_class = np.lexsort((rng.permutation(len(classes)), classes))
    shard_of = np.arange(len(classes)) * (2 * clients) // len(classes)
    client_of = np.empty_like(classes)
    client_of[by_class] = (rng.permutation(2 * clients) % clients)[shard_of]
    return client_of


def _topped_up(client_of: Indices, clients: int, min_size: int, rng: np.random.Generator) -> Indices:
    """Move random spare examples to the clients that are short. Drawing again might never succeed."""
    lacking = np.maximum(min_size - np.bincount(client_of, minlength=clients), 0)
    if lacking.any():
        shares = _groups(client_of, clients, rng.permutation(len(client_of)))
        spare = np.concatenate([share[min_size:] for share in shares])
        client_of[rng.choice(spare, lacking.sum(), replace=False)] = np.repeat(np.arange(clients), lacking)
    return client_of

"""Reading batches from a map-style data set."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Subset, TensorDataset, default_collate

Data = Any
"""A map-style data set: anything with `len` and indexing by position."""
Collate = Callable[[list[Any]], Any]


def unwrap_subsets(data: Data) -> tuple[Data, Sequence[int]]:
    """The data set beneath any `Subset`s, and the positions in it that `data` stands for."""
    positions: Sequence[int] | None = None
    while type(data) is Subset:
        indices: Any = data.indices
        if positions is None:
            positions = indices.tolist() if hasattr(indices, "tolist") else indices
        else:
            positions = [int(indices[position]) for position in positions]
        data = data.dataset
    return data, range(len(data)) if positions is None else positions


def batch_orders(
    size: int, batch_size: int | None, generator: Callable[[], torch.Generator] | None
) -> list[Sequence[int]]:
    """The positions in each batch of one epoch. They are shuffled if there is a generator and several batches."""
    if batch_size is None or size <= batch_size:
        return [range(size)] if size else []
    order = range(size) if generator is None else torch.randperm(size, generator=generator()).tolist()
    return [order[start : start + batch_size] for start in range(0, size, batch_size)]


def gather(tensors: Sequence[Tensor], positions: Sequence[int]) -> list[Tensor]:
    # NumPy reads a list several times as fast as torch does.
    index = torch.from_numpy(np.array(positions, dtype=np.int64))
    return [tensor.index_select(0, index.to(tensor.device, non_blocking=True)) for tensor in tensors]


class Reader:
    """Collates examples. A plain `TensorDataset` is read a batch at a time, since it has no code to run.

    Attributes:
        tensors: The tensors beneath such a data set, or else `None`.
    """

    def __init__(self, data: Data, collate: Collate | None) -> None:
        self.data = data
        self._collate = collate or default_collate
        base, self._positions = unwrap_subsets(data)
        plain = collate is None and type(base) is TensorDataset and min(self._positions, default=0) >= 0
        # An index that is out of range takes the general path, where the error belongs to its own client.
        plain = plain and max(self._positions, default=0) < len(base)
        self.tensors: tuple[Tensor, ...] | None = base.tensors if plain else None

    @property
    def dense_tensors(self) -> tuple[Tensor, ...] | None:
        """`tensors`, unless one is sparse or of a subclass."""
        is_dense = all(type(tensor) is Tensor and tensor.layout == torch.strided for tensor in self.tensors or ())
        return self.tensors if is_dense else None

    def positions(self, order: Sequence[int]) -> list[int]:
        """Where these examples lie in `tensors`."""
        return list(map(self._positions.__getitem__, order))

    def read(self, order: Sequence[int]) -> Any:
        if self.tensors is not None:
            return gather(self.tensors, self.positions(order))
        return self._collate([self.data[position] for position in order])

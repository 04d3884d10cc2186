"""Reads a client's batches before it trains, so that its signatures are known and clients' code never interleaves."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feddl_torch.data.reader import Data, Reader, batch_orders
from feddl_torch.engine.request import Client, NotBatchable, Request
from feddl_torch.engine.signature import Signature, TensorSpec, describe_batch
from feddl_torch.memory import working_bytes
from feddl_torch.snapshot import Snapshot
from feddl_torch.trainer import host_batches, overrides


@dataclass(slots=True)
class Batch:
    """With `indices`, `tensors` are those of a `TensorDataset`, left unread so that all slots are gathered at once."""

    signature: Signature
    tensors: Sequence[Tensor]
    indices: list[int] | None = None


def get_batch_budget(device: torch.device) -> int:
    """The host memory for the collated batches of one step's clients."""
    return min(2 * working_bytes(device), 2**32)


class DataTooLarge(Exception):
    """The client's batches do not fit in memory beside those of the other slots."""


class BatchReader:
    """For one round."""

    def __init__(self, request: Request) -> None:
        self._request, self._trainer = request, request.trainer
        self._has_batches = overrides(self._trainer, "batches")
        self._is_custom = self._has_batches or overrides(self._trainer, "collate")
        self._max_steps = 1 if request.gradients else self._trainer.max_steps
        self._signatures: dict[tuple[Any, ...], Signature] = {}

    def get_signature(self, tensors: Sequence[Tensor], size: int) -> Signature:
        """Of `size` rows of a `TensorDataset`."""
        key: tuple[Any, ...] = size, *((tensor.shape[1:], tensor.dtype) for tensor in tensors)
        if key not in self._signatures:
            specs = tuple(TensorSpec("", (size, *shape), dtype) for shape, dtype in key[1:])
            self._signatures[key] = Signature(describe_batch([torch.empty(0)] * len(tensors))[0].structure, specs)
        return self._signatures[key]

    def read(self, client: Client, *, limit_memory: bool) -> tuple[list[Batch], bool]:
        """The round's batches in order, and whether each has a length of its own."""
        trainer, reader = self._trainer, None if self._is_custom else Reader(client.data, None)
        if reader is None or (tensors := reader.dense_tensors) is None:
            return self._collate(client, limit_memory)
        generator = (lambda: client.context.generator) if trainer.shuffle else None
        epochs = (batch_orders(len(client.data), trainer.batch_size, generator) for _ in range(trainer.epochs))
        orders = islice((order for epoch in epochs for order in epoch), self._max_steps)
        return [
            Batch(self.get_signature(tensors, len(each)), tensors, reader.positions(each)) for each in orders
        ], False

    def _collate(self, client: Client, limit_memory: bool) -> tuple[list[Batch], bool]:
        request, batches = self._request, []
        remaining_bytes = get_batch_budget(request.layout.device) // 4
        shared = request.get_trainer_state() if self._is_custom else None
        with client.isolate() as trainer:
            attributes = Snapshot([trainer])
            read_epoch = trainer.batches if self._has_batches else partial(host_batches, trainer)
            stream = (batch for _ in range(trainer.epochs) for batch in read_epoch(client.data))
            for signature, tensors in map(describe_batch, islice(stream, self._max_steps)):
                # Custom code may reuse its tensors for the next batch.
                batches.append(Batch(signature, [each.detach().clone() if shared else each for each in tensors]))
                remaining_bytes -= sum(tensor.nbytes for tensor in tensors)
                if limit_memory and remaining_bytes < 0:
                    raise DataTooLarge
            if shared and (
                path := "the trainer" if attributes.changed() or request.replica.changed() else shared.changed()
            ):
                raise NotBatchable(
                    f"collate or batches changes {path}, which loss may read", "Put the value in the batch"
                )
            has_collate = self._is_custom and not self._has_batches
            return batches, _has_irregular_shapes(batches) or (has_collate and _pads_tightly(trainer, client.data))


def _has_irregular_shapes(batches: Sequence[Batch]) -> bool:
    """Whether an axis varies between batches, other than among multiples of 8 or 10, of which there are few."""
    shapes = {tuple(size for spec in batch.signature.specs for size in spec.shape[1:]) for batch in batches}
    axes = (
        [set(sizes) for sizes in zip(*shapes, strict=False)] if all(batch.signature.size for batch in batches) else []
    )
    return any(len(sizes) > 1 and any(size % 8 and size % 10 for size in sizes) for sizes in axes)


def _pads_tightly(trainer: Any, data: Data) -> bool:
    """Whether the batch's shape follows its longest example. A `collate` that only stacks raises here."""
    for include_floats in (False, True):
        with suppress(Exception):
            example = data[0]
            pairs = ([_lengthen(example, 0, False), _lengthen(example, count, include_floats)] for count in (1, 2, 3))
            if len({describe_batch(trainer.collate(pair))[0] for pair in pairs}) == 3:
                return True
    return False


def _lengthen(item: Any, count: int, include_floats: bool) -> Any:
    """A copy of an example in which each sequence repeats its last element `count` times."""
    if isinstance(item, str):
        return item + " a" * count
    if isinstance(item, (Tensor, np.ndarray)):
        is_sequence = item.ndim and (include_floats or not torch.as_tensor(item).is_floating_point())
        return item[[*range(len(item)), *[-1] * count]] if is_sequence else item
    if isinstance(item, Mapping):
        return {key: _lengthen(value, count, include_floats) for key, value in item.items()}
    if isinstance(item, list) and all(isinstance(element, int) for element in item):
        return item + item[-1:] * count
    if isinstance(item, (tuple, list)):
        items = [_lengthen(element, count, include_floats) for element in item]
        return type(item)(*items) if hasattr(item, "_fields") else type(item)(items)
    return item

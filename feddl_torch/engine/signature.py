"""What a trace may know about a batch: its structure, shapes and dtypes, and none of its values."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

_TENSOR = "tensor"
ATTENTION_MASK = "attention_mask"


class TensorSpec(NamedTuple):
    """`name` is the tensor's key in the batch. `order` lists its axes in memory order, unless it is contiguous."""

    name: str
    shape: tuple[int, ...]
    dtype: torch.dtype
    order: tuple[int, ...] | None = None

    def allocate(self, device: torch.device) -> Tensor:
        order = self.order or tuple(range(len(self.shape)))
        return torch.empty_permuted(self.shape, order, dtype=self.dtype, device=device)


class _UnreadField:
    """Replaces a field that is not a tensor. Any use but `isinstance` calls `on_read`, which raises."""

    def __init__(self, field_type: type, on_read: Callable[[], NoReturn]) -> None:
        vars(self).update(_type=field_type, _on_read=on_read)

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        # C++ code would take a claimed tensor for a real one.
        return self._reject() if issubclass(vars(self)["_type"], Tensor) else vars(self)["_type"]

    def _reject(self, *args: object, **kwargs: object) -> NoReturn:
        vars(self)["_on_read"]()
        raise AssertionError

    __getattr__ = __bool__ = __len__ = __iter__ = __getitem__ = __eq__ = __hash__ = __repr__ = _reject
    __float__ = __index__ = __mul__ = __rmul__ = __add__ = __radd__ = __rtruediv__ = __lt__ = __gt__ = _reject


class Signature(NamedTuple):
    """Batches with equal signatures run the same traced step."""

    structure: Hashable
    specs: tuple[TensorSpec, ...]

    @property
    def size(self) -> int:
        """The length of the first axis if all tensors share it, and otherwise 0."""
        lengths = {spec.shape[0] for spec in self.specs if spec.shape}
        return lengths.pop() if len(lengths) == 1 else 0

    def with_size(self, size: int) -> Signature:
        specs = (spec._replace(shape=(size, *spec.shape[1:])) if spec.shape else spec for spec in self.specs)
        return Signature(self.structure, tuple(specs))

    @property
    def length(self) -> int:
        """The length of the `[examples, tokens]` attention mask, or 0 if there is none."""
        return next((spec.shape[1] for spec in self.specs if spec.name == ATTENTION_MASK and len(spec.shape) == 2), 0)

    def with_length(self, length: int) -> Signature:
        shape = self.size, self.length
        specs = (spec._replace(shape=(shape[0], length)) if spec.shape == shape else spec for spec in self.specs)
        return Signature(self.structure, tuple(specs))

    def build_batch(self, tensors: Sequence[Tensor], on_read: Callable[[], NoReturn]) -> Any:
        return _build(self.structure, iter(tensors), on_read)


def describe_batch(batch: Any) -> tuple[Signature, list[Tensor]]:
    """The batch's signature and its tensors."""
    specs: list[TensorSpec] = []
    tensors: list[Tensor] = []

    def describe(item: Any, name: str) -> Any:
        if type(item) is Tensor and item.layout == torch.strided:
            order = None if item.is_contiguous() else item.dim_order()
            specs.append(TensorSpec(name, tuple(item.shape), item.dtype, order))
            tensors.append(item)
            return _TENSOR
        if isinstance(item, Mapping):
            return type(item), tuple(item), tuple(describe(value, str(key)) for key, value in item.items())
        if isinstance(item, (tuple, list)):
            tensor_count, items = len(tensors), tuple(describe(value, name) for value in item)
            return (type(item), None, items) if len(tensors) > tensor_count else type(item)
        return item if item is None or isinstance(item, bool) else type(item)

    return Signature(describe(batch, ""), tuple(specs)), tensors


def _build(structure: Any, tensors: Iterator[Tensor], on_read: Callable[[], NoReturn]) -> Any:
    if not isinstance(structure, tuple):
        return (
            next(tensors)
            if structure == _TENSOR
            else _UnreadField(structure, on_read)
            if isinstance(structure, type)
            else structure
        )
    container, keys, children = structure
    items = [_build(child, tensors, on_read) for child in children]
    if keys is not None:
        return container(dict(zip(keys, items, strict=True)))
    return container(*items) if hasattr(container, "_fields") else container(items)


def pad_tokens(signature: Signature, tensors: Sequence[Tensor], length: int, pad_token_id: int) -> list[Tensor]:
    """Pad on the right as Hugging Face collators do: masked out, with ignored labels."""
    values, shape = {"input_ids": pad_token_id, "labels": -100}, (signature.size, signature.length)
    return [
        torch.constant_pad_nd(tensor, (0, length - shape[1]), values.get(spec.name, 0))
        if spec.shape == shape
        else tensor
        for spec, tensor in zip(signature.specs, tensors, strict=True)
    ]


def pad_examples(tensors: Sequence[Tensor], size: int) -> list[Tensor]:
    """Pad with copies of the batch's own examples. Zeros could give NaN gradients."""
    return [tensor[torch.arange(size) % len(tensor)] if tensor.ndim else tensor for tensor in tensors]

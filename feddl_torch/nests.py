"""Batches as nests of tuples, lists and mappings."""

import copy
from collections.abc import Callable, Hashable, Mapping, MutableMapping
from typing import Any

import torch


def map_leaves(function: Callable[[Any], Any], nest: Any) -> Any:
    """A nest of the same form, with `function` applied to each leaf."""
    if isinstance(nest, Mapping):
        mapped = copy.copy(nest) if isinstance(nest, MutableMapping) else {}
        for key, value in nest.items():
            mapped[key] = map_leaves(function, value)
        return mapped
    if isinstance(nest, (tuple, list)):
        items = [map_leaves(function, item) for item in nest]
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    return function(nest)


def tensors_in(nest: Any) -> list[torch.Tensor]:
    if isinstance(nest, torch.Tensor):
        return [nest]
    items = nest.values() if isinstance(nest, Mapping) else nest if isinstance(nest, (tuple, list)) else ()
    return [tensor for item in items for tensor in tensors_in(item)]


def with_tensors(nest: Any, tensors: Any) -> Any:
    """The nest with its tensors replaced, in the order of `tensors_in`."""
    replacements = iter(tensors)
    return map_leaves(lambda leaf: next(replacements) if isinstance(leaf, torch.Tensor) else leaf, nest)


def signature(nest: Any, *, values: bool = True) -> Hashable:
    """Equal for two nests that differ only in the values inside their tensors or, without `values`, in any leaves."""
    if isinstance(nest, torch.Tensor):
        return nest.shape, nest.dtype, nest.device
    if isinstance(nest, Mapping):
        return type(nest), *((key, signature(value, values=values)) for key, value in nest.items())
    if isinstance(nest, (tuple, list)):
        return type(nest), *(signature(item, values=values) for item in nest)
    return repr(nest) if values else None


def to_device(nest: Any, device: torch.device) -> Any:
    """Move every leaf that can be moved, graph objects included."""
    return map_leaves(lambda leaf: leaf.to(device) if hasattr(leaf, "to") else leaf, nest)

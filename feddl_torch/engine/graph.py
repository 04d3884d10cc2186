"""A functional graph of ATen operators, for one client."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

VIEWS = (aten.view.default, aten.permute.default, aten.expand.default, aten.slice.Tensor, aten.select.int)

AXIS_ARGUMENTS = ("dim", "dims")
AXIS_OPERATORS = {
    *(aten.slice.Tensor, aten.select.int, aten.slice_scatter.default, aten.select_scatter.default),
    *(aten.cat.default, aten.flip.default, aten.gather.default, aten.glu.default, aten.glu_backward.default),
    *(aten.scatter.src, aten.scatter.value, aten.scatter_add.default, aten.sort.stable, aten.topk.default),
    *(aten.sum.dim_IntList, aten.amax.default, aten.amin.default, aten.max.dim, aten.min.dim, aten.any.dim),
    *(aten.all.dim, aten.argmax.default, aten.argmin.default, aten.var.correction, aten.std.correction),
    *(aten.linalg_vector_norm.default, aten.logsumexp.default, aten.cumsum.default, aten._safe_softmax.default),
    *(aten._softmax.default, aten._softmax_backward_data.default),
    *(aten._log_softmax.default, aten._log_softmax_backward_data.default),
}
"""Operators that combine elements only along `dim`. A graph stores it negative, so that a leading axis can be added."""

SPATIAL_OPERATORS = {
    *(aten.max_pool2d_with_indices, aten.max_pool2d_with_indices_backward, aten.avg_pool2d, aten.avg_pool2d_backward),
    *(aten._adaptive_avg_pool2d, aten._adaptive_avg_pool2d_backward, aten.adaptive_max_pool2d),
    *(aten.adaptive_max_pool2d_backward, aten.reflection_pad2d, aten.reflection_pad2d_backward),
    *(aten.replication_pad2d, aten.replication_pad2d_backward, aten.upsample_nearest2d, aten.upsample_bilinear2d),
    *(aten.upsample_nearest2d_backward, aten.upsample_bilinear2d_backward, aten.im2col, aten.col2im),
    *(aten.avg_pool3d, aten.avg_pool3d_backward, aten.max_pool3d_with_indices, aten.max_pool3d_with_indices_backward),
}
"""Operators that treat each channel of each image independently."""

_UNTAGGED_POINTWISE = {
    *(aten._to_copy, aten.floor_divide, aten.elu_backward, aten.hardtanh_backward, aten.leaky_relu_backward),
    *(aten.hardswish, aten.hardswish_backward, aten.hardsigmoid_backward, aten.softplus_backward, aten.mish_backward),
}


@cache
def is_pointwise(op: Any) -> bool:
    return torch.Tag.pointwise in getattr(op, "tags", ()) or getattr(op, "overloadpacket", None) in _UNTAGGED_POINTWISE


@dataclass(eq=False, slots=True)
class Value:
    """A tensor of the graph. An input has no `producer`."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    producer: Node | None = field(default=None, repr=False)

    @classmethod
    def like(cls, tensor: Tensor | Value) -> Value:
        return cls(tuple(tensor.shape), tensor.dtype)

    def get_view_source(self) -> Value:
        return self.producer.inputs[0].get_view_source() if self.producer and self.producer.op in VIEWS else self


@dataclass(eq=False, slots=True)
class Node:
    """One call.

    Attributes:
        op: An ATen operator, or a function that already takes tensors with a leading slot axis.
        arguments: All arguments by name, in positional order.
        location: The file and line of the user's code that made the call.
        mutates: The call writes to its first input.
    """

    op: Any
    arguments: dict[str, Any]
    outputs: list[Value | None]
    location: str = ""
    mutates: bool = False

    @property
    def inputs(self) -> list[Value]:
        items = (item for value in self.arguments.values() for item in (value if type(value) is list else (value,)))
        return [item for item in items if type(item) is Value]

    @property
    def output(self) -> Value:
        return next(filter(None, self.outputs))


def map_arguments(function: Callable[[Any], Any], arguments: Mapping[str, Any], kind: type = Value) -> dict[str, Any]:
    """Apply `function` to the arguments of type `kind`, also inside lists."""

    def convert(item: Any) -> Any:
        if isinstance(item, (list, tuple)):
            return list(map(convert, item))
        return function(item) if isinstance(item, kind) else item

    return {name: convert(value) for name, value in arguments.items()}


@cache
def get_schema(op: Any) -> tuple[dict[str, Any], int]:
    """The operator's argument names with their defaults, and the number of positional ones."""
    arguments = op._schema.arguments
    return {each.name: each.default_value for each in arguments}, sum(not each.kwarg_only for each in arguments)


def bind_arguments(op: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
    defaults = get_schema(op)[0]
    return {**defaults, **dict(zip(defaults, args, strict=False)), **kwargs}


def to_list(result: Any) -> list[Any]:
    return list(result) if isinstance(result, (tuple, list)) else [result]


def remove_dead_nodes(nodes: Sequence[Node], outputs: Iterable[Value | None]) -> list[Node]:
    live, kept = set(outputs) - {None}, []
    for node in reversed(nodes):
        if node.mutates or not live.isdisjoint(node.outputs):
            live.update(node.inputs)
            kept.append(node)
    return kept[::-1]


def remove_duplicate_nodes(nodes: Sequence[Node]) -> list[Node]:
    """Compute equal calls once. Outputs are renamed, so it suits graphs whose only results are their mutations."""
    unique: dict[Any, Node] = {}
    renamed: dict[Value | None, Value | None] = {}
    for node in nodes:
        node = replace(node, arguments=map_arguments(lambda value: renamed.get(value, value), node.arguments))
        key = id(node) if node.mutates else (node.op, repr(map_arguments(lambda value: (id(value),), node.arguments)))
        renamed.update(zip(node.outputs, unique.setdefault(key, node).outputs, strict=True))
    return list(unique.values())


@dataclass(frozen=True)
class Check:
    """A boolean tensor that must be true everywhere, or else the client's result is discarded.

    Attributes:
        is_assumption: The trace took one branch on this value. Otherwise an operator would have raised.
    """

    condition: Value
    message: str
    is_assumption: bool = False


@dataclass(frozen=True)
class Trace:
    """The forward and backward pass of one client on one batch signature.

    Attributes:
        batch: The batch's tensors.
        key: The step's random key.
        size: The number of examples that are not padding. Only a masked trace reads it.
        tensors: The model's trainable parameters and buffers, by name.
        constants: Other tensors that the graph reads, such as frozen weights.
        global_parameters: The constants that `context.global_parameters` gives.
        gradients: By name, for the parameters that the loss depends on.
        buffers: The new values of the buffers that the step changes.
        calls: The torch functions that the user's Python called, with their scalar arguments.
    """

    nodes: list[Node]
    batch: list[Value]
    key: Value
    size: Value
    tensors: dict[str, Value]
    constants: dict[Value, Tensor]
    global_parameters: dict[str, Value]
    loss: Value
    gradients: dict[str, Value]
    buffers: dict[str, Value]
    checks: list[Check]
    calls: list[tuple[Any, ...]]

    @property
    def outputs(self) -> list[Value]:
        conditions = (check.condition for check in self.checks)
        return [self.loss, *self.gradients.values(), *self.buffers.values(), *conditions]

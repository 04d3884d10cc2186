"""Appends nodes to a graph in canonical form: five kinds of view, negative axes, and operands of equal rank."""

from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

from feddl_torch.engine.graph import (
    AXIS_ARGUMENTS,
    AXIS_OPERATORS,
    VIEWS,
    Node,
    Value,
    aten,
    is_pointwise,
    map_arguments,
)
from feddl_torch.engine.request import NotBatchable

_RESHAPES = {
    *(aten.view, aten._unsafe_view, aten._reshape_alias, aten.squeeze, aten.unsqueeze),
    *(aten.detach, aten.alias, aten.lift_fresh),
}
_SPLITS = {aten.split, aten.unsafe_split, aten.split_with_sizes, aten.unsafe_split_with_sizes}
_SCATTERS = {
    aten.slice.Tensor: aten.slice_scatter.default,
    aten.select.int: aten.select_scatter.default,
    aten.diagonal.default: aten.diagonal_scatter.default,
}


def _describe_view(op: Any, output: Tensor | Value, **arguments: Any) -> Node:
    return Node(op, arguments, [Value.like(output)])


def _describe_reshape(shape: Sequence[int], dtype: torch.dtype) -> Node:
    return _describe_view(aten.view.default, Value(tuple(shape), dtype), size=list(shape))


def _describe_permute(source: Tensor | Value, order: Sequence[int]) -> Node:
    shape = tuple(source.shape[axis] for axis in order)
    return _describe_view(aten.permute.default, Value(shape, source.dtype), dims=[axis % len(order) for axis in order])


def _invert(order: Sequence[int]) -> list[int]:
    return sorted(range(len(order)), key=order.__getitem__)


def _get_memory_order(strides: Sequence[int]) -> list[int]:
    return sorted(range(len(strides)), key=lambda axis: -strides[axis])


class GraphBuilder:
    """Collects nodes in execution order. `location` is given to each new node."""

    def __init__(self) -> None:
        self.nodes: list[Node] = []
        self.location = ""

    def append(self, op: Any, arguments: dict[str, Any], outputs: Sequence[Value | None]) -> list[Value | None]:
        node = Node(op, arguments, [output and Value.like(output) for output in outputs], self.location)
        for output in filter(None, node.outputs):
            output.producer = node
        self.nodes.append(node)
        return node.outputs

    def add(self, op: Any, arguments: dict[str, Any], output: Value) -> Value:
        self.append(op, arguments, [output])
        return self.nodes[-1].output

    def add_full(self, like: Value, fill_value: Any) -> Value:
        arguments = {"size": list(like.shape), "fill_value": fill_value, "dtype": like.dtype, "device": None}
        return self.add(aten.full.default, arguments, like)

    def convert(self, value: Value, like: Value) -> Value:
        """`value` in the dtype of `like`."""
        if value.dtype == like.dtype:
            return value
        return self.add(aten._to_copy.default, {"self": value, "dtype": like.dtype}, Value(value.shape, like.dtype))

    def add_operator(self, op: Any, arguments: dict[str, Any], outputs: Sequence[Value | None]) -> list[Value | None]:
        node = Node(op, arguments, list(outputs))
        if is_pointwise(op):
            arguments = map_arguments(lambda operand: self._align(operand, node), arguments)
        elif op in AXIS_OPERATORS:
            arguments = self._normalize_axes(node)
        return self.append(op, arguments, outputs)

    def _align(self, operand: Value, node: Node) -> Value:
        """A 0-d operand does not promote others of its category, but with a slot axis it would."""
        rank = len(node.output.shape)
        if rank and not operand.shape and operand.dtype != torch.bool:
            peers = [each for each in node.inputs if each.shape and each.dtype != torch.bool]
            peers = [each for each in peers if each.dtype.is_floating_point == operand.dtype.is_floating_point]
            operand = self.convert(operand, peers[0]) if peers else operand
        shape = (1,) * (rank - len(operand.shape)) + operand.shape
        return self.add_view(operand, _describe_reshape(shape, operand.dtype))

    def _normalize_axes(self, node: Node) -> dict[str, Any]:
        """An axis that cannot be made explicit becomes `None`, which the rules do not accept."""
        name = next(name for name in AXIS_ARGUMENTS if name in node.arguments)
        axes, rank = node.arguments[name], len(node.inputs[0].shape)
        if not rank or (axes is None and node.op in (aten.argmax.default, aten.argmin.default)):
            return node.arguments
        if isinstance(axes, int):
            return node.arguments | {name: axes % rank - rank}
        return node.arguments | {name: [axis % rank - rank for axis in axes or range(rank)]}

    def add_view(self, source: Value, view: Node) -> Value:
        op, arguments, parent = view.op, view.arguments, source.producer
        if parent and parent.op is op and op in (aten.view.default, aten.permute.default):
            source = parent.inputs[0]
            if op is aten.permute.default:
                arguments = {"dims": [parent.arguments["dims"][axis] for axis in arguments["dims"]]}
        order = arguments.get("dims", [])
        if op in VIEWS and source.shape == view.output.shape and order == sorted(order):
            return source
        self.add_operator(op, {"self": source, **arguments}, view.outputs)
        return self.nodes[-1].output

    def replay_views(self, source: Value, views: Sequence[Node]) -> list[Value]:
        """`source`, followed by the result of each view."""
        return list(accumulate(views, self.add_view, initial=source))

    def write_through_views(self, source: Value, views: Sequence[Node], value: Value) -> Value:
        """The new contents of `source` after `value` is written to its last view."""
        for parent, view in reversed(list(zip(self.replay_views(source, views[:-1]), views, strict=False))):
            if view.op is aten.permute.default:
                value = self.add_view(value, _describe_permute(value, _invert(view.arguments["dims"])))
            elif view.op in VIEWS and torch.Size(value.shape).numel() == torch.Size(parent.shape).numel():
                value = self.add_view(value, _describe_reshape(parent.shape, parent.dtype))
            elif view.op in _SCATTERS:
                self.add_operator(_SCATTERS[view.op], {"self": parent, "src": value, **view.arguments}, [parent])
                value = self.nodes[-1].output
            else:
                raise NotBatchable(f"loss writes to the result of {view.op}", "Clone it first")
        return value

    @staticmethod
    def describe_views(
        op: Any, arguments: Mapping[str, Any], source: Value, strides: Sequence[int], outputs: Sequence[Tensor]
    ) -> list[list[Node]]:
        """For each output of a view operator, the canonical views that lead to it from `source`."""
        packet, output, axis = op.overloadpacket, outputs[0], arguments.get("dim", 0)
        order = list(range(len(source.shape)))
        if packet in _SPLITS:
            ends = accumulate(each.shape[axis] for each in outputs)
            return [
                [_describe_view(aten.slice.Tensor, each, dim=axis, start=end - each.shape[axis], end=end, step=1)]
                for each, end in zip(outputs, ends, strict=True)
            ]
        if packet is aten.unbind:
            return [
                [_describe_view(aten.select.int, each, dim=axis, index=index)] for index, each in enumerate(outputs)
            ]
        if packet in _RESHAPES and output.dtype == source.dtype:
            return [[_describe_reshape(output.shape, output.dtype)]]
        if packet is aten.transpose and order:
            order[arguments["dim0"]], order[arguments["dim1"]] = arguments["dim1"], arguments["dim0"]
        if packet in (aten.t, aten.transpose, aten.permute):
            return [[_describe_permute(source, order[::-1] if packet is aten.t else arguments.get("dims", order))]]
        if packet is aten.expand:
            rank_increase = (1,) * (output.ndim - len(source.shape))
            expand = _describe_view(op, output, size=list(output.shape))
            return [[_describe_reshape(rank_increase + source.shape, source.dtype), expand]]
        if packet is aten.as_strided:
            order = _get_memory_order(output.stride())
            dense = torch.empty_strided(output.shape, output.stride(), device="meta").permute(order)
            if output.numel() != torch.Size(source.shape).numel() or not dense.is_contiguous():
                raise NotBatchable("loss calls as_strided", "Use unfold or slicing")
            to_memory_order = _describe_permute(source, _get_memory_order(strides))
            reshape = _describe_reshape(dense.shape, source.dtype)
            return [[to_memory_order, reshape, _describe_permute(reshape.output, _invert(order))]]
        return [[_describe_view(op, output, **dict(list(arguments.items())[1:]))]]

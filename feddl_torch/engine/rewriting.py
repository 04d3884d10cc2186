"""Graph-to-graph passes, and the pass that turns errors inside operators into per-client checks."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch

from feddl_torch.engine.graph import Check, Node, Trace, Value, aten, map_arguments, remove_dead_nodes, to_list
from feddl_torch.engine.recorder import Recorder

Handler = Callable[[Node, dict[str, Any]], Value | Sequence[Value | None] | None]


class Rewriter:
    """Copies a trace into `recorder`. `values` maps the trace's values to their replacements."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.values: dict[Value, Value] = {}

    def get_value(self, value: Value) -> Value:
        return self.values.get(value, value)

    def rewrite(self, trace: Trace, handler: Handler) -> Trace:
        """`handler` may change a node's translated arguments in place, or return replacements for its outputs."""
        builder = self.recorder.builder
        for node in trace.nodes:
            arguments = map_arguments(self.get_value, node.arguments)
            outputs = handler(node, arguments)
            builder.location = node.location
            outputs = builder.append(node.op, arguments, node.outputs) if outputs is None else to_list(outputs)
            self.values |= {old: new for old, new in zip(node.outputs, outputs, strict=True) if old and new}
        checks = [replace(check, condition=self.get_value(check.condition)) for check in trace.checks]
        rewritten = replace(
            trace,
            loss=self.get_value(trace.loss),
            gradients=map_arguments(self.get_value, trace.gradients),
            buffers=map_arguments(self.get_value, trace.buffers),
            checks=checks + self.recorder.checks,
        )
        return replace(rewritten, nodes=remove_dead_nodes(builder.nodes, rewritten.outputs))


_INDEXED_ALONG_DIM = {
    *(aten.gather, aten.scatter, aten.scatter_add, aten.scatter_reduce),
    *(aten.index_select, aten.index_add, aten.index_copy, aten.index_fill),
}
_DIVISIONS = {aten.div, aten.floor_divide, aten.remainder, aten.fmod}
RANGE_CHECKED = {*_INDEXED_ALONG_DIM, aten.index, aten.index_put, aten.embedding, aten.embedding_dense_backward}


def add_range_checks(trace: Trace, recorder: Recorder) -> Trace:
    """Clamp each value that would make a kernel raise or read another slot, and check that it was in range."""
    clamped: dict[tuple[Value, int, int], Value] = {}

    def add_check(condition: Value, node: Node, problem: str) -> None:
        recorder.checks.append(Check(condition, f"{problem}, in {node.op} at {node.location or 'the default loss'}"))

    def clamp(node: Node, value: Value, low: int, high: int) -> Value:
        if (value, low, high) not in clamped:
            safe = clamped[value, low, high] = recorder.call(torch.clamp, value, low, high)
            add_check(recorder.call(torch.eq, safe, value), node, f"an index or label is outside [{low}, {high}]")
        return clamped[value, low, high]

    def handle(node: Node, arguments: dict[str, Any]) -> None:
        packet = node.op.overloadpacket
        if packet in _INDEXED_ALONG_DIM:
            size = (arguments["self"].shape or (1,))[arguments["dim"]]
            arguments["index"] = clamp(node, arguments["index"], 0, size - 1)
        elif packet in (aten.index, aten.index_put):
            sizes = zip(arguments["indices"], arguments["self"].shape, strict=False)
            arguments["indices"] = [
                index if index is None or index.dtype == torch.bool else clamp(node, index, -size, size - 1)
                for index, size in sizes
            ]
        elif packet in RANGE_CHECKED:
            row_count = arguments["weight"].shape[0] if packet is aten.embedding else arguments["num_weights"]
            arguments["indices"] = clamp(node, arguments["indices"], 0, row_count - 1)
        elif packet in _DIVISIONS and isinstance(arguments["other"], Value) and not node.output.dtype.is_floating_point:
            arguments["other"], condition = recorder.call(lambda x: (x + (x == 0), x != 0), arguments["other"])
            add_check(condition, node, "an integer is divided by zero")

    return Rewriter(recorder).rewrite(trace, handle)

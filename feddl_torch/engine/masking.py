"""Masked short batches: one graph gives the result for any smaller batch that is padded with copies of its examples.

Traces at two batch sizes show which axis of each tensor holds examples. Examples may meet only in sums, where the
padding is zeroed, and scalars that are proportional to the batch size are rescaled, which corrects means.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feddl_torch.counter_random import random_bits
from feddl_torch.engine.graph import AXIS_OPERATORS, SPATIAL_OPERATORS, VIEWS, Node, Trace, Value, aten, is_pointwise
from feddl_torch.engine.recorder import Recorder
from feddl_torch.engine.rewriting import Rewriter


class NotMaskable(Exception):
    """Examples meet in something other than a sum."""


class _ExampleAxis(NamedTuple):
    """Coordinate `i` of the negative `axis` belongs to example `i // stride % size`. No stride: all are equal."""

    axis: int
    stride: int | None


# Operators that are linear in their first input, and may sum it over examples.
_SUMS = {
    *(aten.sum, aten.mm, aten.bmm, aten.embedding_dense_backward),
    *(aten.convolution_backward, aten.native_layer_norm_backward, aten.native_group_norm_backward),
}
# Operators that treat the entries of their first axis independently.
_BATCHED = {
    *(aten.convolution, aten.convolution_backward, aten.native_group_norm, aten.native_group_norm_backward),
    *(aten.native_batch_norm, aten.native_batch_norm_backward, *SPATIAL_OPERATORS),
}
# Operators that treat all entries independently, apart from axes that they remove.
_INDEPENDENT = {aten.permute, aten.expand, aten.mm, aten.bmm, aten.embedding, aten.embedding_dense_backward}


def get_exponent(value: Any, other: Any, size: int, other_size: int) -> int | None:
    """The power of the batch size that a scalar is proportional to, if it is 0, 1 or -1."""
    if value == other or repr(value) == repr(other):
        return 0
    if not (isinstance(value, (int, float)) and isinstance(other, (int, float))):
        return None
    return next((power for power in (1, -1) if math.isclose(other, value * (other_size / size) ** power)), None)


def have_matching_calls(traces: dict[int, list[tuple[Any, ...]]]) -> bool:
    """Whether the user's Python made the same calls at three batch sizes, up to proportional scalars."""
    (size, calls), *others = traces.items()
    if any(list(map(len, other)) != list(map(len, calls)) for _, other in others):
        return False
    for index, call in enumerate(calls):
        for position, item in enumerate(call):
            exponents = {get_exponent(item, other[index][position], size, other_size) for other_size, other in others}
            if len(exponents) > 1 or None in exponents:
                return False
    return True


class MaskingPass:
    """`larger` is the same step as `trace`, traced with one more example."""

    def __init__(self, trace: Trace, larger: Trace, size: int, recorder: Recorder) -> None:
        if [node.op for node in trace.nodes] != [node.op for node in larger.nodes]:
            raise NotMaskable
        self._trace, self._size, self._recorder = trace, size, recorder
        self._larger_nodes = dict(zip(trace.nodes, larger.nodes, strict=True))
        self._larger_constants = larger.constants
        self._axes = {value: _ExampleAxis(-len(value.shape), 1) for value in trace.batch if value.shape}
        self._zero_on_padding: set[Value | None] = set()
        self._masks: dict[tuple[Any, ...], Value] = {}

    def apply(self) -> Trace:
        return Rewriter(self._recorder).rewrite(self._trace, self._handle)

    def _handle(self, node: Node, arguments: dict[str, Any]) -> Any:
        larger, packet = self._larger_nodes[node], node.op.overloadpacket
        self._compare_constants(node, larger)
        sources = [value for value in node.inputs if value in self._axes]
        is_reduced = False
        for output, larger_output in zip(node.outputs, larger.outputs, strict=True):
            if output and larger_output and output.shape != larger_output.shape:
                self._axes[output] = self._find_example_axis(node, sources, output, larger_output)
            elif output and sources:
                is_reduced = True
        exponents = self._find_scalar_exponents(node, larger)
        if packet in (aten.mul, aten.div) and len(arguments) == 2 and (exponent := exponents.get("other")):
            return self._recorder.call(self._scale, node.op, *arguments.values(), self._trace.size, exponent)
        if exponents.keys() - {"N", "end"}:
            raise NotMaskable
        if sources and packet in (aten.native_batch_norm, aten.native_batch_norm_backward):
            function = _batch_norm if packet is aten.native_batch_norm else _batch_norm_backward
            return self._recorder.call(function, self._get_mask(sources[0], sources), *arguments.values())
        is_backward = "_backward" in packet.__name__ and node.inputs[0] in self._axes and self._merge_strides(sources)
        is_zero = self._is_zero_on_padding(node, sources)
        if is_reduced:
            self._merge_strides(sources)
        if is_zero or is_backward:
            self._zero_on_padding.update(self._axes.keys() & node.outputs)
        if is_reduced and (
            packet not in _SUMS or sources[0] is not node.inputs[0] or arguments.get("scale_grad_by_freq")
        ):
            raise NotMaskable
        # Masking the first gradient, which is small, saves masking those that are linear in it.
        if (is_reduced or is_backward) and not is_zero:
            name = next(iter(arguments))
            arguments[name] = self._recorder.call(torch.mul, arguments[name], self._get_mask(sources[0], sources))
        return None

    def _is_zero_on_padding(self, node: Node, sources: list[Value]) -> bool:
        packet, flags = node.op.overloadpacket, [value in self._zero_on_padding for value in node.inputs]
        if packet is aten.full or not sources:
            return packet is aten.full and node.arguments["fill_value"] == 0
        if packet in (aten.mul, aten.mm, aten.bmm):
            return any(flags)
        if packet in (aten.add, aten.cat, aten.select_scatter, aten.slice_scatter):
            return all(flags) and len(flags) > 1
        is_linear = node.op in VIEWS or packet in (aten.div, aten.sum, aten._to_copy) or "_backward" in packet.__name__
        return is_linear and flags[0]

    def _compare_constants(self, node: Node, larger: Node) -> None:
        for value, larger_value in zip(node.inputs, larger.inputs, strict=True):
            constant, other = self._trace.constants.get(value), self._larger_constants.get(larger_value)
            if constant is not other and (constant is None or other is None or not torch.equal(constant, other)):
                raise NotMaskable

    def _find_scalar_exponents(self, node: Node, larger: Node) -> dict[str, int | None]:
        exponents = {
            name: get_exponent(value, larger.arguments[name], self._size, self._size + 1)
            for name, value in node.arguments.items()
            if not isinstance(value, Value) and name not in ("size", "input_size", "tensors", "indices")
        }
        if None in exponents.values():
            raise NotMaskable
        return {name: exponent for name, exponent in exponents.items() if exponent}

    def _scale(self, op: Any, tensor: Tensor, scalar: float, size: Tensor, exponent: int) -> Any:
        factor = scalar * size.double() / self._size if exponent == 1 else scalar * self._size / size.double()
        if not tensor.is_floating_point():
            raise NotMaskable
        return op.overloadpacket.Tensor(tensor, factor.to(tensor.dtype))

    def _get_mask(self, value: Value, sources: list[Value]) -> Value:
        axis, stride = self._axes[value].axis, self._merge_strides(sources)
        key = len(value.shape), axis, value.shape[axis], stride, value.dtype

        def create_mask(size: Tensor) -> Tensor:
            examples = torch.arange(value.shape[axis], device=size.device) // (stride or 1) % self._size
            return (examples < size).to(value.dtype).view(-1, *[1] * (-axis - 1))

        if key not in self._masks:
            self._masks[key] = self._recorder.call(create_mask, self._trace.size)
        return self._masks[key]

    def _merge_strides(self, sources: list[Value]) -> int | None:
        strides = {self._axes[value].stride for value in sources} - {None}
        if len(strides) > 1:
            raise NotMaskable
        return strides.pop() if strides else None

    def _find_example_axis(self, node: Node, sources: list[Value], output: Value, larger: Value) -> _ExampleAxis:
        rank, packet = len(output.shape), node.op.overloadpacket
        axes = [
            axis for axis in range(-rank, 0) if rank != len(larger.shape) or output.shape[axis] != larger.shape[axis]
        ]
        axis = axes[0]
        if len(axes) > 1 or output.shape[axis] * (self._size + 1) != larger.shape[axis] * self._size:
            raise NotMaskable
        if node.op is random_bits or packet is aten.arange:
            return _ExampleAxis(axis, output.shape[axis] // self._size)
        if packet in (aten.full, aten.expand) and not sources:
            return _ExampleAxis(axis, None)
        stride = self._merge_strides(sources)
        if packet is aten.view and stride:
            elements = stride * math.prod(sources[0].shape[self._axes[sources[0]].axis :][1:])
            stride, remainder = divmod(elements, math.prod(output.shape[axis:][1:]))
            if remainder or output.shape[axis] % (stride * self._size):
                raise NotMaskable
        elif not sources or not (packet is aten.view or self._keeps_examples_apart(node, sources)):
            raise NotMaskable
        return _ExampleAxis(axis, stride)

    def _keeps_examples_apart(self, node: Node, sources: list[Value]) -> bool:
        packet, arguments = node.op.overloadpacket, node.arguments
        axes = [self._axes[value].axis for value in sources]
        if node.op in AXIS_OPERATORS:
            if packet in (aten.select_scatter, aten.gather):
                axes = axes[:1] if sources[0] is node.inputs[0] else []
            operator_axes = arguments.get("dim", arguments.get("dims"))
            return operator_axes is not None and set(axes).isdisjoint(torch.tensor(operator_axes).view(-1).tolist())
        if packet in _BATCHED:
            parameters = [arguments.get(name) for name in ("weight", "bias")]
            return all(-self._axes[value].axis == len(value.shape) and value not in parameters for value in sources)
        if packet in (aten.native_layer_norm, aten.native_layer_norm_backward):
            return max(axes) < -len(arguments["normalized_shape"])
        if packet in (aten.constant_pad_nd, aten.tril, aten.triu):
            return max(axes) < -len(arguments.get("pad", (0, 0, 0, 0))) // 2
        if packet in (aten.index, aten.index_put):
            return self._indexes_own_example(node)
        if packet is aten.embedding and arguments["weight"] in sources:
            return False
        return is_pointwise(node.op) or packet in _INDEPENDENT

    def _indexes_own_example(self, node: Node) -> bool:
        """As in `logits[torch.arange(len(logits)), last_token]`."""
        tensor, indices = node.arguments["self"], node.arguments["indices"]
        if any(index and index.dtype == torch.bool for index in indices):
            return False
        if tensor not in self._axes:
            return node.op.overloadpacket is aten.index
        index = [*indices, *[None] * len(tensor.shape)][len(tensor.shape) + self._axes[tensor].axis]
        source = index and index.get_view_source().producer
        return index is None or bool(source and source.op is aten.arange.default and index in self._axes)


def _average(tensor: Tensor, mask: Tensor) -> Tensor:
    """For each channel, over the examples that are not padding."""
    sums = tensor.sum(list(range(2, tensor.ndim)), keepdim=True) if tensor.ndim > 2 else tensor
    return (sums * mask).sum(0, keepdim=True) / (mask.float().sum() * math.prod(tensor.shape[2:]))


def _batch_norm(mask: Tensor, inputs: Tensor, weight: Any, bias: Any, *options: Any) -> tuple[Tensor, ...]:
    mean = _average(inputs.to(torch.promote_types(inputs.dtype, torch.float32)), mask)
    centered = inputs - mean
    inverse_std = (_average(centered * centered, mask) + options[-1]).sqrt().reciprocal()
    outputs = centered * (inverse_std if weight is None else inverse_std * weight.view(mean.shape))
    outputs = outputs if bias is None else outputs + bias.view(mean.shape)
    return outputs.to(inputs.dtype), mean.flatten(), inverse_std.flatten()


def _batch_norm_backward(mask: Tensor, gradient: Tensor, inputs: Tensor, weight: Any, *rest: Any) -> tuple[Tensor, ...]:
    mean, inverse_std = (statistic.view(1, -1, *[1] * (inputs.ndim - 2)) for statistic in rest[2:4])
    normalized, count = (inputs - mean) * inverse_std, mask.float().sum() * math.prod(inputs.shape[2:])
    mean_gradient, projection = _average(gradient.to(mean.dtype), mask), _average(gradient * normalized, mask)
    scale = inverse_std if weight is None else inverse_std * weight.view(mean.shape)
    input_gradient = ((gradient - mean_gradient - normalized * projection) * scale).to(inputs.dtype)
    dtype = (inputs if weight is None else weight).dtype
    return input_gradient, (projection * count).flatten().to(dtype), (mean_gradient * count).flatten().to(dtype)

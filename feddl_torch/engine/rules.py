"""How each operator runs on tensors with a leading slot axis. A tensor that all slots share has one row."""

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from feddl_torch.counter_random import generate_bits
from feddl_torch.engine import convolution
from feddl_torch.engine.convolution import broadcast_slots
from feddl_torch.engine.graph import AXIS_OPERATORS, SPATIAL_OPERATORS, Node, aten, is_pointwise, to_list
from feddl_torch.engine.request import NotBatchable
from feddl_torch.engine.rewriting import RANGE_CHECKED
from feddl_torch.nests import map_leaves, tensors_in, with_tensors
from feddl_torch.products import HAS_AVX512, product

Rule = Callable[..., Any]

# These round at most once, so a CPU's vector and scalar code agree.
_EXACT_POINTWISE = {
    *(aten.add, aten.sub, aten.rsub, aten.mul, aten.div, aten.neg, aten.abs, aten.sqrt, aten.reciprocal, aten.sgn),
    *(aten.relu, aten.threshold_backward, aten.clamp, aten.where, aten.masked_fill, aten._to_copy),
    *(aten.eq, aten.ne, aten.lt, aten.le, aten.gt, aten.ge),
}
_INTEGER_SAFE = {
    *(aten.max, aten.min, aten.any, aten.all, aten.prod, aten.cummax, aten.cumprod, aten.count_nonzero, aten.view),
    *(aten.repeat, aten.roll, aten.tril, aten.triu, aten.unfold, aten.diagonal, aten.slice, aten.select),
}
# A loop iteration handles two registers.
_VECTOR_BYTES = 64 if torch.backends.cpu.get_cpu_capability() == "AVX2" else 128
_GRAIN_SIZE = 32768


def is_exact(node: Node) -> bool:
    """Whether each result is defined bit for bit, whatever the kernel, so that it needs no probe."""
    packet = getattr(node.op, "overloadpacket", None)
    if is_pointwise(node.op):
        is_integer = not any(value.dtype.is_floating_point for value in (*node.inputs, node.output))
        return is_integer or (packet in _EXACT_POINTWISE and node.arguments.get("alpha", 1) == 1)
    return packet in _COPIES or getattr(node.op, "is_exact", False)


@lru_cache(maxsize=1024)
def _get_aligned_size(count: int, itemsize: int, threads: int) -> int:
    """Kernels split a range among all threads, or among as many as get `_GRAIN_SIZE` elements."""
    length = _VECTOR_BYTES // itemsize
    if count + length <= _GRAIN_SIZE // 2:
        return count + -count % length
    padded = count + -count % (length * threads)
    while padded % (length * min(threads, math.ceil(padded / _GRAIN_SIZE))):
        padded += length * threads
    return padded


def _apply_aligned(op: Any, *args: Any, **kwargs: Any) -> Any:
    """A CPU computes the end of each thread's range with scalar code that rounds differently, so leave no remainder."""
    tensors = [item for item in args if isinstance(item, Tensor)]
    tensors = torch.broadcast_tensors(*tensors) if len(tensors) > 1 else tensors
    layout = next((tensor for tensor in reversed(tensors) if all(tensor.stride())), tensors[0])
    order = sorted(range(layout.ndim), key=layout.stride().__getitem__, reverse=True)
    count = layout.numel()
    padding = _get_aligned_size(count, min(tensor.itemsize for tensor in tensors), torch.get_num_threads()) - count
    dense = (tensor.permute(order).contiguous() for tensor in tensors)
    flat = (torch.constant_pad_nd(tensor.view(-1), (0, padding), 1) for tensor in dense) if padding else dense
    result = op(*[next(flat) if isinstance(item, Tensor) else item for item in args], **kwargs)
    result = result[:count].view([layout.shape[axis] for axis in order]) if padding else result
    return result.permute(sorted(range(layout.ndim), key=order.__getitem__))


def _tanh(tensor: Tensor) -> Tensor:
    """With AVX-512, NumPy's on one thread is up to ten times as fast as torch's on AMD processors."""
    if not (HAS_AVX512 and tensor.dtype == torch.float32 and torch.get_num_threads() <= 8 and type(tensor) is Tensor):
        return tensor.tanh()
    return torch.from_numpy(np.tanh(tensor.numpy()))


def _safe_softmax(scores: Tensor, dim: int, _: None) -> Tensor:
    """Zeros where every score is masked, in half the time of torch's operator."""
    weights = scores.clamp(min=torch.finfo(scores.dtype).min).softmax(dim)
    return weights.mul_((scores.amax(dim, keepdim=True) != -math.inf).to(weights.dtype))


def _convert(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    """A CPU converts bytes four times as fast as booleans."""
    return (tensor.view(torch.uint8) if tensor.dtype == torch.bool else tensor).to(dtype)


def _apply_along_axis(op: Any, *args: Any, **kwargs: Any) -> Any:
    return op(*broadcast_slots(*args)[1], **kwargs)


def _matmul(left: Tensor, right: Tensor) -> Tensor:
    if len(right) > 1 or right.ndim > 3:
        return torch.matmul(left, right)
    return product(left.flatten(0, 1), right[0]).view(*left.shape[:2], -1)


def _embedding(table: Tensor, indices: Tensor, *_: Any) -> Tensor:
    if len(table) == 1:
        return torch.embedding(table[0], indices)
    index = indices.reshape(len(indices), -1, 1).long().expand(len(table), -1, table.shape[2])
    return table.gather(1, index).view(len(table), *indices.shape[1:], -1)


def add_rows(tables: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    """Add `rows[slot, i]` to `tables[slot, indices[slot, i]]`."""
    indices, rows = broadcast_slots(tables, indices, rows)[1][1:]
    if tables.is_cuda:
        return tables.index_put_((torch.arange(len(tables), device=tables.device)[:, None], indices), rows, True)
    return tables.scatter_add_(1, indices[..., None].long().expand(rows.shape), rows)


def _embedding_backward(gradient: Tensor, indices: Tensor, row_count: int, padding_index: int, _: bool) -> Tensor:
    tables = gradient.new_zeros(max(len(gradient), len(indices)), row_count, gradient.shape[-1])
    add_rows(tables, indices.reshape(len(indices), -1), gradient.reshape(len(gradient), -1, gradient.shape[-1]))
    if padding_index >= 0:
        tables[:, padding_index].zero_()
    return tables


def _align(parameter: Tensor, inputs: Tensor) -> Tensor:
    return parameter.view(len(parameter), *[1] * (inputs.ndim - parameter.ndim), *parameter.shape[1:])


def _layer_norm(inputs: Tensor, shape: Any, weight: Tensor | None, bias: Tensor | None, eps: float) -> Sequence[Tensor]:
    if all(parameter is None or len(parameter) == 1 for parameter in (weight, bias)):
        weight, bias = (None if parameter is None else parameter[0] for parameter in (weight, bias))
        return torch.native_layer_norm(inputs, shape, weight, bias, eps)
    outputs, *statistics = torch.native_layer_norm(inputs, shape, None, None, eps)
    outputs = outputs if weight is None else outputs * _align(weight, inputs)
    return (outputs if bias is None else outputs + _align(bias, inputs)).to(inputs.dtype), *statistics


def _layer_norm_backward(gradient: Tensor, inputs: Tensor, shape: Any, *args: Any) -> list[Tensor | None]:
    mean, inverse_std, weight, _, mask = args
    scaled = gradient if weight is None else (gradient * _align(weight, inputs)).to(inputs.dtype)
    width, tensors = broadcast_slots(scaled, inputs, mean, inverse_std)
    scaled, inputs, mean, inverse_std = (tensor.contiguous() for tensor in tensors)
    if not inputs.is_cuda:
        mean, inverse_std = mean.to(inputs.dtype), inverse_std.to(inputs.dtype)
    options = shape, mean, inverse_std, None, None, (mask[0], False, False)
    gradient = gradient.expand(inputs.shape)
    terms = (inputs - mean).mul_(inverse_std).mul_(gradient) if mask[1] else None, gradient if mask[2] else None
    sums = (None if term is None else term.reshape(width, -1, *shape).sum(1, dtype=weight.dtype) for term in terms)
    return [aten.native_layer_norm_backward.default(scaled, inputs, *options)[0], *sums]


_COPIES: dict[Any, Rule] = {
    aten.view: lambda tensor, size: tensor.reshape(len(tensor), *size),
    aten.permute: lambda tensor, dims: tensor.permute(0, *[axis + 1 for axis in dims]),
    aten.expand: lambda tensor, size: tensor.expand(-1, *size),
    aten.slice: aten.slice.Tensor,
    aten.select: torch.select,
    aten.cat: lambda tensors, dim: torch.cat(broadcast_slots(*tensors)[1], dim),
    aten.constant_pad_nd: torch.constant_pad_nd,
    aten.embedding: _embedding,
    aten._to_copy: _convert,
    torch.ops.feddl.random_bits: generate_bits,
}
_RULES: dict[Any, Sequence[Rule]] = {
    # Merging slots into one matrix is faster, but some kernels round its last rows differently.
    aten.mm: (_matmul, lambda left, right: torch.bmm(*broadcast_slots(left, right)[1])),
    aten.bmm: (_matmul,),
    aten._safe_softmax: (_safe_softmax,),
    aten.native_layer_norm: (_layer_norm,),
    aten.native_layer_norm_backward: (_layer_norm_backward,),
    aten.convolution: (convolution.convolution,),
    aten.convolution_backward: (convolution.convolution_backward,),
    aten.native_group_norm: (convolution.group_norm,),
    aten.native_group_norm_backward: (convolution.group_norm_backward,),
    aten.native_batch_norm: (convolution.batch_norm,),
    aten.native_batch_norm_backward: (convolution.batch_norm_backward,),
}


def _apply_vmap(op: Any, *args: Any, **kwargs: Any) -> Any:
    def call(*tensors: Tensor) -> list[Tensor]:
        results.extend(to_list(op(*with_tensors(args, tensors), **kwargs)))
        return tensors_in(results)

    results: list[Any] = []
    return with_tensors(results, torch.vmap(call)(*broadcast_slots(*tensors_in(args))[1]))


def _apply_contiguously(rule: Rule, *args: Any, **kwargs: Any) -> Any:
    return rule(*with_tensors(args, [tensor.contiguous() for tensor in tensors_in(args)]), **kwargs)


def _apply_to_one_slot(op: Any, *args: Any, **kwargs: Any) -> Any:
    results = to_list(op(*with_tensors(args, [tensor[0] for tensor in tensors_in(args)]), **kwargs))
    return map_leaves(lambda result: None if result is None else result[None], results)


def _apply_per_slot(rule: Rule, *args: Any, mutates: bool = False, **kwargs: Any) -> Any:
    """Each slot's call gets fresh copies, so it is the same call in every slot."""
    tensors = tensors_in(args)
    rows = []
    for slot in range(max(map(len, tensors))):
        copies = [each if len(each) == 1 else each[slot : slot + 1].clone() for each in tensors]
        rows.append(to_list(rule(*with_tensors(args, copies), **kwargs)))
    results = [None if column[0] is None else torch.cat(column) for column in zip(*rows, strict=True)]
    return args[0].copy_(results[0]) if mutates else results


def get_rules(node: Node, device: torch.device) -> list[Rule]:
    """The ways to run a node, fastest first."""
    op, packet = node.op, getattr(node.op, "overloadpacket", None)
    if packet is None:
        return [op, partial(_apply_per_slot, op, mutates=node.mutates)]
    if not node.inputs:
        return [partial(_apply_to_one_slot, op)]
    if packet in _COPIES and op is not aten.view.dtype and (op not in AXIS_OPERATORS or node.inputs[0].shape):
        return [_COPIES[packet]]
    rules = _RULES.get(packet, [partial(_apply_vmap, op)])
    axes = node.arguments.get("dim", node.arguments.get("dims"))
    if is_pointwise(op):
        is_direct = is_exact(node) or device.type != "cpu"
        rules = [op if is_direct else partial(_apply_aligned, _tanh if packet is aten.tanh else op)]
    elif op in AXIS_OPERATORS and packet not in _RULES and axes is not None and node.inputs[0].shape:
        rules = [partial(_apply_along_axis, op) if len(node.inputs) > 1 else op]
    elif packet in SPATIAL_OPERATORS and "input_size" not in node.arguments:
        is_image = all(len(value.shape) == 4 for value in (*node.inputs, node.output))
        rules = [partial(convolution.apply_spatial, op)] if is_image else rules
    elif packet is aten.embedding_dense_backward and not node.arguments["scale_grad_by_freq"]:
        rules = [_embedding_backward]
    elif packet not in RANGE_CHECKED and packet not in SPATIAL_OPERATORS and _may_raise(node):
        raise NotBatchable(f"{op} could raise on one client's values", "Use another operator", node.location)
    return [*rules, partial(_apply_contiguously, rules[0]), partial(_apply_per_slot, partial(_apply_to_one_slot, op))]


def _may_raise(node: Node) -> bool:
    """Whether the operator may take indices or counts, or fail to converge. The probe tests only NaN and infinity."""
    packet = node.op.overloadpacket
    has_integers = any(value.dtype in (torch.int32, torch.int64) for value in node.inputs)
    is_linear_algebra = any(word in packet.__name__ for word in ("linalg", "cholesky", "solve", "lu_", "hist"))
    return packet not in _INTEGER_SAFE and node.op not in AXIS_OPERATORS and (has_integers or is_linear_algebra)

"""Operators that a trace expresses through others, so that masking and vectorization need few rules.

A decomposition returns `NotImplemented` to keep its operator.
"""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._decomp import decomposition_table

from feddl_torch.engine.graph import aten

_FROM_TORCH = (
    *(aten.nll_loss_forward, aten.nll_loss_backward, aten.nll_loss2d_forward, aten.nll_loss2d_backward),
    *(aten.mse_loss, aten.mse_loss_backward, aten.smooth_l1_loss, aten.smooth_l1_loss_backward),
    *(aten.huber_loss, aten.huber_loss_backward, aten.binary_cross_entropy_with_logits),
    *(aten.binary_cross_entropy_backward, aten.log_sigmoid_forward, aten.log_sigmoid_backward),
    *(aten.native_dropout_backward, aten.cudnn_batch_norm, aten.cudnn_batch_norm_backward),
    *(aten._prelu_kernel, aten._prelu_kernel_backward, aten.dot, aten.mv),
)
DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {op.default: decomposition_table[op.default] for op in _FROM_TORCH}


def register[Function: Callable[..., Any]](*ops: Any) -> Callable[[Function], Function]:
    def add(function: Function) -> Function:
        DECOMPOSITIONS.update(dict.fromkeys(ops, function))
        return function

    return add


DECOMPOSITIONS |= {
    aten.addmm.default: lambda bias, a, b, beta=1, alpha=1: _add_scaled(bias, a @ b, beta, alpha),
    aten.baddbmm.default: lambda bias, a, b, beta=1, alpha=1: _add_scaled(bias, a @ b, beta, alpha),
    aten.stack.default: lambda tensors, dim=0: torch.cat([tensor.unsqueeze(dim) for tensor in tensors], dim),
    aten.masked_fill.Tensor: lambda tensor, mask, value: torch.where(mask, value.to(tensor), tensor),
    aten.copy.default: lambda tensor, source, non_blocking=False: source.to(tensor).expand(tensor.shape),
    aten.fill.Tensor: lambda tensor, source: source.to(tensor).expand(tensor.shape),
    aten.fill.Scalar: torch.full_like,
    aten.zero.default: torch.zeros_like,
    aten.sum.default: lambda tensor, dtype=None: tensor[None].sum(list(range(tensor.ndim + 1)), dtype=dtype),
    aten.sort.default: lambda tensor, dim=-1, descending=False: tensor.sort(
        dim=dim, descending=descending, stable=True
    ),
}


def _add_scaled(bias: Tensor, product: Tensor, beta: float, alpha: float) -> Tensor:
    product = product if alpha == 1 else product * alpha
    return product + (bias if beta == 1 else bias * beta) if beta else product


@register(aten.mean.default, aten.mean.dim)
def mean(tensor: Tensor, dim: Any = None, keepdim: bool = False, dtype: torch.dtype | None = None) -> Tensor:
    total = tensor.sum(dim, keepdim, dtype=torch.promote_types(dtype or tensor.dtype, torch.float32))
    return (total / (tensor.numel() // max(1, total.numel()))).to(dtype or tensor.dtype)


@register(aten.binary_cross_entropy.default)
def binary_cross_entropy(probabilities: Tensor, targets: Tensor, *args: Any) -> Any:
    for tensor in (probabilities, targets):
        aten._assert_async.msg((tensor >= 0) & (tensor <= 1), "a probability is outside [0, 1]")
    return decomposition_table[aten.binary_cross_entropy.default](probabilities, targets, *args)


@register(aten.cat.default)
def cat(tensors: Sequence[Tensor], dim: int = 0) -> Any:
    """Drops empty tensors, which `cat` accepts in any shape."""
    nonempty = [tensor for tensor in tensors if tensor.numel()]
    if len(nonempty) == 1:
        return nonempty[0]
    return torch.cat(nonempty, dim) if 0 < len(nonempty) < len(tensors) else NotImplemented


@register(aten.slice_backward.default)
def slice_backward(gradient: Tensor, shape: Sequence[int], dim: int, start: int, end: int, step: int) -> Tensor:
    if list(gradient.shape) == list(shape):
        return gradient
    return gradient.new_zeros(shape).slice_scatter(gradient, dim, start, end, step)


@register(aten.select_backward.default)
def select_backward(gradient: Tensor, shape: Sequence[int], dim: int, index: int) -> Tensor:
    return gradient.new_zeros(shape).select_scatter(gradient, dim, index)


@register(aten.native_batch_norm.default)
def batch_norm(inputs: Tensor, weight: Any, bias: Any, means: Any, variances: Any, *options: Any) -> Any:
    """The operator writes to the running statistics without declaring it."""
    training, momentum, eps = options
    if means is None:
        return NotImplemented
    if not training:
        scale = (variances + eps).rsqrt() * (1 if weight is None else weight)
        shift = (0 if bias is None else bias) - means * scale
        shape = (-1, *[1] * (inputs.ndim - 2))
        return inputs * scale.view(shape) + shift.view(shape), means[:0], means[:0]
    outputs, mean, inverse_std = aten.native_batch_norm(inputs, weight, bias, None, None, *options)
    count = torch.ones_like(inputs[:, 0], dtype=mean.dtype).sum()
    variance = (inverse_std.square().reciprocal() - eps) * (count / (count - 1))
    for running, current in ((means, mean), (variances, variance)):
        running.copy_(running * (1 - momentum) + current * momentum)
    return outputs, mean, inverse_std


@register(aten.native_batch_norm_backward.default)
def batch_norm_backward(*args: Any) -> Any:
    if not args[7]:
        return decomposition_table[aten.native_batch_norm_backward.default](*args)
    return NotImplemented if args[3] is None else aten.native_batch_norm_backward(*args[:3], None, None, *args[5:])


def extract_patches(images: Tensor, kernel: Sequence[int], stride: Sequence[int], padding: Sequence[int]) -> Tensor:
    """`[batch, channels, height, width]` as `[batch * positions, channels * kernel]`."""
    return F.unfold(images, tuple(kernel), 1, tuple(padding), tuple(stride)).mT.flatten(0, 1)


def _has_low_rank_gradient(images: Tensor, weight: Tensor, stride: Any, *options: Any) -> bool:
    """Deep layers have many weights and few positions, so they are traced as linear layers on patches."""
    dilation, transposed, _, groups = options
    if weight.ndim != 4 or len(stride) != 2 or set(dilation) != {1} or transposed or groups != 1:
        return False
    # For a nominal batch of 10, so that all batch sizes give the same graph.
    rank = 10 * math.prod(images.shape[2:]) / math.prod(stride)
    return rank * (len(weight) + math.prod(weight.shape[1:])) <= 0.7 * weight.numel()


def _add_height(stride: Any, padding: Any, dilation: Any, transposed: bool, extra: Any, groups: int) -> tuple[Any, ...]:
    """A 1-D convolution's options for images of height 1, which have channels-last kernels."""
    return [1, *stride], [0, *padding], [1, *dilation], transposed, [0, *extra], groups


@register(aten.convolution.default)
def convolution(images: Tensor, weight: Tensor, bias: Any, stride: Any, padding: Any, *options: Any) -> Any:
    if weight.ndim == 3:
        return aten.convolution(
            images.unsqueeze(2), weight.unsqueeze(2), bias, *_add_height(stride, padding, *options)
        ).squeeze(2)
    if len(padding) != 2 or not _has_low_rank_gradient(images, weight, stride, *options):
        return NotImplemented
    outputs = extract_patches(images, weight.shape[2:], stride, padding) @ weight.flatten(1).T
    height = (images.shape[2] + 2 * padding[0] - weight.shape[2]) // stride[0] + 1
    return (outputs if bias is None else outputs + bias).view(len(images), height, -1, len(weight)).permute(0, 3, 1, 2)


@register(aten.convolution_backward.default)
def convolution_backward(gradient: Tensor, images: Tensor, weight: Tensor, _: Any, *options: Any) -> Any:
    if weight.ndim == 3:
        tensors = (tensor.unsqueeze(2) for tensor in (gradient, images, weight))
        *results, bias = aten.convolution_backward(*tensors, _, *_add_height(*options[:-1]), options[-1])
        return *(None if result is None else result.squeeze(2) for result in results), bias
    stride, padding, kernel = *options[:2], weight.shape[2:]
    if len(padding) != 2 or not _has_low_rank_gradient(images, weight, stride, *options[2:-1]):
        return NotImplemented
    rows = gradient.permute(0, 2, 3, 1).flatten(0, 2)
    columns = (rows @ weight.flatten(1)).unflatten(0, (len(images), -1)).mT
    weight_gradient = (rows.T @ extract_patches(images, kernel, stride, padding)).view(weight.shape)
    return F.fold(columns, images.shape[2:], kernel, 1, padding, stride), weight_gradient, rows.sum(0)


def _run_recurrent(op: Any, inputs: Tensor, state: Any, weights: Sequence[Tensor], *options: Any) -> Any:
    """A recurrent layer as its cells. Fused kernels take one set of weights."""
    if not isinstance(options[0], bool):
        return NotImplemented
    has_biases, layer_count, dropout, training, bidirectional, batch_first = options
    outputs, final_states = inputs.transpose(0, 1) if batch_first else inputs, []
    directions, count = 1 + bidirectional, len(weights) // layer_count
    for layer in range(layer_count):
        rows = slice(layer * directions, (layer + 1) * directions)
        initial = state[rows] if isinstance(state, Tensor) else [part[rows] for part in state]
        outputs = F.dropout(outputs, dropout, training) if layer else outputs
        layer_weights = weights[layer * count : (layer + 1) * count]
        outputs, *final = op(outputs, initial, layer_weights, has_biases, 1, 0.0, training, bidirectional, False)
        final_states.append(final)
    return outputs.transpose(0, 1) if batch_first else outputs, *map(torch.cat, zip(*final_states, strict=True))


def _run_lstm_layer(*args: Any) -> Any:
    # With gradients disabled, torch's decomposition would select oneDNN's fused kernel.
    with torch.backends.mkldnn.flags(False, None, None, None):
        return decomposition_table[aten.lstm.input](*args)


def _embed_densely(*args: Any, sparse: bool = False, **kwargs: Any) -> Tensor:
    return F.embedding(*args, **kwargs)


def _encode_one_hot(tensor: Tensor, num_classes: int = -1) -> Any:
    """On fake tensors torch omits the range check."""
    if num_classes > 0:
        aten._assert_async.msg((tensor >= 0) & (tensor < num_classes), f"a class is outside [0, {num_classes - 1}]")
    return NotImplemented


FUNCTION_DECOMPOSITIONS: dict[Any, Callable[..., Any]] = {
    torch.lstm: partial(_run_recurrent, _run_lstm_layer),
    torch.gru: partial(_run_recurrent, decomposition_table[aten.gru.input]),
    torch.rnn_tanh: partial(_run_recurrent, decomposition_table[aten.rnn_tanh.input]),
    torch.rnn_relu: partial(_run_recurrent, decomposition_table[aten.rnn_relu.input]),
    F.one_hot: _encode_one_hot,
    F.embedding: _embed_densely,
}
"""Applied above autograd."""

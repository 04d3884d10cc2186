"""Rules for images. Slots become extra examples where weights are shared, and groups of channels where they are not.

Tensors have the shape `[slots, batch, channels, ...]`, with channels innermost in memory.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from feddl_torch.engine.graph import aten, to_list
from feddl_torch.precision import at_least_float32


def _with_channels_last(images: Tensor, order: tuple[int, ...]) -> Tensor:
    """The axes in `order` as one contiguous `[batch, ..., channels]` tensor, viewed with channels second."""
    spatial = images.shape[3:]
    batch = images.shape[1] if order[0] else -1
    channels = -1 if order[0] else images.shape[2]
    return images.permute(order).contiguous().view(-1).view(batch, *spatial, channels).movedim(-1, 1)


def merge_into_channels(images: Tensor) -> Tensor:
    return _with_channels_last(images, (1, *range(3, images.ndim), 0, 2))


def merge_into_batch(images: Tensor) -> Tensor:
    return _with_channels_last(images, (0, 1, *range(3, images.ndim), 2))


def split_channels(images: Tensor, width: int) -> Tensor:
    return torch.unflatten(images, 1, (width, -1)).transpose(0, 1)


def split_batch(images: Tensor, width: int) -> Tensor:
    return torch.unflatten(images, 0, (width, -1))


def has_slots_in_channels(images: Tensor) -> bool:
    return len(images) > 1 and images.stride(0) < max(images.stride()[1:])


def broadcast_slots(*args: Any) -> tuple[int, list[Any]]:
    """The width of the widest tensor among `args`, and `args` with all tensors at that width."""
    width = max(len(item) for item in args if isinstance(item, Tensor))
    return width, [
        item.expand(width, *item.shape[1:]) if isinstance(item, Tensor) and len(item) != width else item
        for item in args
    ]


def _flatten_slots(tensor: Tensor | None) -> Tensor | None:
    return None if tensor is None else tensor.flatten(0, 1).contiguous()


def apply_spatial(op: Any, *args: Any) -> Any:
    width, arguments = broadcast_slots(*args)
    layout = [item for item in arguments if isinstance(item, Tensor)][-1]
    in_channels = has_slots_in_channels(layout)
    merge, split = (merge_into_channels, split_channels) if in_channels else (merge_into_batch, split_batch)
    results = op(*(merge(item) if isinstance(item, Tensor) else item for item in arguments))
    return [split(result, width) for result in to_list(results)]


def _stays_shared(images: Tensor, weight: Tensor) -> bool:
    """A grouped convolution gives each slot's weight gradient fastest, unless it has few images or large weights."""
    return len(weight) == 1 and (images.shape[1] < 4 or weight.numel() > images.shape[1:].numel())


def convolution(images: Tensor, weight: Tensor, bias: Tensor | None, *options: Any) -> Tensor:
    if _stays_shared(images, weight) and (bias is None or len(bias) == 1):
        outputs = aten.convolution.default(merge_into_batch(images), weight[0], _flatten_slots(bias), *options)
        return split_batch(outputs, len(images))
    width, (images, weight, bias) = broadcast_slots(images, weight, bias)
    groups = options[-1] * width
    outputs = aten.convolution.default(
        merge_into_channels(images), weight.flatten(0, 1), _flatten_slots(bias), *options[:-1], groups
    )
    return split_channels(outputs, width)


def convolution_backward(gradient: Tensor, images: Tensor, weight: Tensor, bias_shape: Any, *options: Any) -> Any:
    *geometry, groups, (needs_images, needs_weight, needs_bias) = options
    is_shared = _stays_shared(images, weight)
    width, (gradient, images, weight) = broadcast_slots(gradient, images, weight)
    results: list[Tensor | None] = [None, None, None]
    if is_shared and needs_images:
        merged = merge_into_batch(gradient), merge_into_batch(images), weight[0]
        results[0] = split_batch(_compute_image_gradient(*merged, *geometry, groups), width)
    stride, padding, dilation, transposed, _ = geometry
    if is_shared and images.ndim == 5 and groups == 1 and not transposed and set(dilation) == {1}:
        rows = gradient.permute(0, 1, 3, 4, 2).flatten(1, 3)
        results[1] = _compute_weight_gradient(rows, images, weight.shape[3:], stride, padding) if needs_weight else None
        results[2] = rows.sum(1) if needs_bias else None
        return results
    merged = merge_into_channels(gradient), merge_into_channels(images), weight.flatten(0, 1)
    if needs_images and not is_shared:
        results[0] = split_channels(_compute_image_gradient(*merged, *geometry, groups * width), width)
    if needs_weight or needs_bias:
        mask = False, True, needs_bias
        parameters = aten.convolution_backward.default(*merged, [merged[0].shape[1]], *geometry, groups * width, mask)
        results[1:] = [None if each is None else split_batch(each, width) for each in parameters[1:]]
    return results


def _compute_weight_gradient(rows: Tensor, images: Tensor, kernel: torch.Size, stride: Any, padding: Any) -> Tensor:
    """As a product with the images' patches. `rows` is the output gradient, `[slots, positions, channels]`."""
    channels = images.shape[2]
    padded = F.pad(images.movedim(2, -1), (0, 0, padding[-1], padding[-1], padding[0], padding[0])).flatten(3)
    patches = padded.unfold(3, kernel[1] * channels, stride[-1] * channels).unfold(2, kernel[0], stride[0]).mT
    return (rows.mT @ patches.reshape(*rows.shape[:2], -1)).view(len(rows), -1, *kernel, channels).movedim(-1, 2)


def _compute_image_gradient(gradient: Tensor, images: Tensor, weight: Tensor, *options: Any) -> Tensor:
    stride, padding, dilation, transposed, _, groups = options
    if images.ndim == 4 and len(stride) == len(padding) == 2 and not transposed and set(dilation) == {1}:
        is_narrow = images.is_cpu and weight.shape[1] <= 16 and images.numel() >= 2**17
        has_remainder = any(size % step for size, step in zip(images.shape[2:], stride, strict=True))
        has_equal_phases = not any(size % step for size, step in zip(weight.shape[2:], stride, strict=True))
        if is_narrow and has_remainder and has_equal_phases:
            return _convolve_phases(gradient, images.shape, weight, stride, padding, groups)
    result: Tensor = aten.convolution_backward.default(gradient, images, weight, None, *options, (True, False, False))[
        0
    ]
    return result


def _convolve_phases(gradient: Tensor, shape: Any, weight: Tensor, stride: Any, padding: Any, groups: int) -> Tensor:
    """The image gradient of a strided convolution, as an unstrided one with channels for each phase of the stride.

    oneDNN's kernel takes up to three times as long where the stride does not divide the image's size.
    """
    (count, all_channels, height, width), (down, across), (top, left) = shape, stride, padding
    channels, rows, columns = weight.shape[1], weight.shape[2] // down, weight.shape[3] // across
    taps = weight.reshape(groups, -1, channels, rows, down, columns, across).flip(3, 5)
    filters = taps.permute(0, 4, 6, 2, 3, 5, 1).flatten(0, 3).permute(0, 3, 1, 2)
    phases = F.conv2d(gradient, filters, padding=(rows - 1, columns - 1), groups=groups)
    interleaved = phases.unflatten(1, (groups, down, across, channels)).permute(0, 5, 2, 6, 3, 1, 4)
    # The kernel may not reach the last pixels.
    covered_height, covered_width = phases.shape[2] * down, phases.shape[3] * across
    padded = gradient.new_zeros(
        count, max(covered_height, top + height), max(covered_width, left + width), all_channels
    )
    padded[:, :covered_height, :covered_width].view(interleaved.shape).copy_(interleaved)
    return padded[:, top : top + height, left : left + width].permute(0, 3, 1, 2)


def _sum_positions(images: Tensor) -> Tensor:
    """`[slots, batch, channels, ...]` as `[slots, batch, channels]`."""
    return images.flatten(3).sum(3) if images.ndim > 3 else images


def _average_groups(sums: Tensor, groups: int, positions: int) -> Tensor:
    return torch.unflatten(sums, 2, (groups, -1)).sum(3) / (positions * sums.shape[2] // groups)


def _spread(vector: Tensor, images: Tensor) -> Tensor:
    """A value for each group or channel, laid out to broadcast over `images` along their innermost axes."""
    repeats = images.shape[2] // vector.shape[2]
    vector = vector[..., None].expand(*images.shape[:2], -1, repeats).flatten(2)
    vector = vector.transpose(0, 1).contiguous().transpose(0, 1) if has_slots_in_channels(images) else vector
    return vector.view(*vector.shape, *[1] * (images.ndim - 3))


def group_norm(*args: Any) -> list[Tensor]:
    """In the images' own layout. The fused channels-last kernel loses precision on inputs that are far from zero."""
    _, (images, weight, bias, _, _, positions, groups, eps) = broadcast_slots(*args)
    wide = images.to(at_least_float32(images.dtype))
    mean = _average_groups(_sum_positions(wide), groups, positions)
    centered = wide - _spread(mean, images)
    inverse_std = (_average_groups(_sum_positions(centered * centered), groups, positions) + eps).sqrt().reciprocal()
    scale = _spread(inverse_std, images)
    outputs = centered.mul_(scale if weight is None else scale * _spread(weight[:, None], images))
    outputs = outputs if bias is None else outputs.add_(_spread(bias[:, None], images))
    return [outputs.to(images.dtype), mean, inverse_std]


def group_norm_backward(*args: Any) -> list[Tensor | None]:
    _, (gradient, images, mean, inverse_std, weight, _, _, positions, groups, _) = broadcast_slots(*args)
    scale = _spread(inverse_std, images)
    centered = images - _spread(mean, images)
    sums = _sum_positions(gradient).to(scale.dtype), _sum_positions(gradient * centered) * scale.flatten(2)
    weighted = sums if weight is None else [each * weight[:, None] for each in sums]
    offset, slope = (_spread(_average_groups(each, groups, positions) * inverse_std, images) for each in weighted)
    gain = scale if weight is None else scale * _spread(weight[:, None], images)
    image_gradient = centered.mul_(-slope * scale).sub_(offset).add_(gradient * gain).to(images.dtype)
    return [image_gradient, *(each.sum(1).to((images if weight is None else weight).dtype) for each in sums[::-1])]


def batch_norm(*args: Any) -> list[Tensor]:
    width, (images, weight, bias, *options) = broadcast_slots(*args)
    parameters = map(_flatten_slots, (weight, bias))
    outputs, *statistics = aten.native_batch_norm.default(merge_into_channels(images), *parameters, *options)
    return [split_channels(outputs, width), *(split_batch(each, width) for each in statistics)]


def batch_norm_backward(*args: Any) -> list[Tensor | None]:
    width, (gradient, images, *vectors, training, eps, mask) = broadcast_slots(*args)
    merged = merge_into_channels(gradient), merge_into_channels(images), *map(_flatten_slots, vectors)
    gradients = aten.native_batch_norm_backward.default(*merged, training, eps, mask)
    splits = split_channels, split_batch, split_batch
    return [None if each is None else split(each, width) for split, each in zip(splits, gradients, strict=True)]

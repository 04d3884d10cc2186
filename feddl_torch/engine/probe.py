"""Tests on synthetic input that a vectorized operator treats every slot alike and keeps slots apart.

Kernels choose their summation order from shapes and strides, not from values. Some also depend on the row, and a few
read neighbouring rows, so each operator is probed in the layout in which it will run.
"""

import math
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from feddl_torch.engine.graph import to_list

# Every third slot stays clean, which exposes leaks from adjacent slots and across any power of two.
_PERIOD = 3
_CORRUPTIONS = ((0, math.nan), (1, math.nan), (2, math.nan), (0, math.inf), (1, 1e30))
_MIN_COMPARED_VALUES, _MAX_TRIALS = 256, 24


def describe_layout(tensor: Tensor) -> Hashable:
    return tensor.shape, tensor.stride(), tensor.storage_offset() % 16, tensor.dtype, tensor.device


def _create_probe_input(tensor: Tensor, generator: torch.Generator, is_chain: bool) -> Tensor:
    """A tensor with the same layout and alignment, whose rows are equal. Integers keep their valid values."""
    extent = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    offset = tensor.storage_offset() % 16
    result = tensor.new_empty(max(extent, 0) + offset).as_strided(tensor.shape, tensor.stride(), offset)
    distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
    row = tensor[distinct][:1]
    if tensor.is_floating_point():
        row = torch.empty(row.shape, dtype=row.dtype, device=row.device)
        # Small and of both signs, so that a chain of operators does not saturate.
        bound = row.shape[-1] ** -0.5
        row.uniform_(*((-bound, bound) if is_chain else (0.01, 1)), generator=generator)
    result[distinct].copy_(row)
    return result


def _have_equal_rows(tensor: Tensor, row: Tensor) -> bool:
    return torch.equal(tensor, row.expand_as(tensor)) or tensor.allclose(row, rtol=0, atol=0, equal_nan=True)


def is_slot_invariant(
    call: Callable[[Sequence[Tensor]], Any], tensors: Sequence[Tensor], *, is_chain: bool = False
) -> bool:
    """Whether equal rows give bitwise equal results, also while the neighbouring slots hold NaN, infinity or 1e30.

    With `is_chain`, `call` is many operators. NaN would hide their differences, so it fails the probe.
    """
    generator = torch.Generator(tensors[0].device).manual_seed(0)
    trial, trial_count = 0, 2
    while trial < trial_count:
        inputs = [_create_probe_input(tensor, generator, is_chain) for tensor in tensors]
        originals = [tensor[:1].clone() if len(tensor) > 1 and tensor.stride(0) else None for tensor in inputs]
        outputs = [output for output in to_list(call(inputs)) if output is not None]
        expected = [output[:1].clone() for output in outputs]
        if not all(map(_have_equal_rows, outputs, expected, strict=True)):
            return False
        if is_chain and not all(row.isfinite().all() for row in expected):
            return False
        for first_clean, value in () if trial else _CORRUPTIONS:
            _corrupt_slots(inputs, originals, first_clean, value)
            pairs = zip((output for output in to_list(call(inputs)) if output is not None), expected, strict=True)
            if not all(
                len(output) == 1 or _have_equal_rows(output[first_clean::_PERIOD], row) for output, row in pairs
            ):
                return False
        # A different summation order changes only some results, so small outputs need more trials.
        smallest = max(1, min(row.numel() for row in expected))
        trial, trial_count = trial + 1, min(_MAX_TRIALS, max(2, _MIN_COMPARED_VALUES // smallest))
    return True


def _corrupt_slots(
    tensors: Sequence[Tensor], originals: Sequence[Tensor | None], first_clean: int, value: float
) -> None:
    for tensor, original in zip(tensors, originals, strict=True):
        if original is not None and tensor.is_floating_point():
            distinct = tuple(slice(None if stride else 1) for stride in tensor.stride())
            tensor[distinct] = value if value != 1e30 else min(value, torch.finfo(tensor.dtype).max)
            tensor[distinct][first_clean::_PERIOD] = original[distinct]

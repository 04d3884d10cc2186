"""Low-rank denoising. It sees only noised values, so it is post-processing and costs no privacy."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feddl_torch.privacy.settings import HOSVD
from feddl_torch.weights import Layout

_GRAM_PANEL_ROWS = 128


def _unfold(tensor: Tensor, axis: int) -> Tensor:
    return tensor.movedim(axis, 0).flatten(1)


def _along(matrix: Tensor, tensor: Tensor, axis: int) -> Tensor:
    """Multiply one axis of the tensor by the matrix."""
    product: Tensor = torch.tensordot(matrix, tensor, dims=([1], [axis]))
    return product.movedim(0, axis)


def _compute_lower_gram(matrix: Tensor) -> Tensor:
    """`matrix @ matrix.T`, valid only in the lower triangle, which is all that `eigh` reads."""
    row_count = len(matrix)
    if row_count <= _GRAM_PANEL_ROWS or not matrix.is_cpu:
        return matrix @ matrix.T
    gram = matrix.new_zeros(row_count, row_count)
    for start in range(0, row_count, _GRAM_PANEL_ROWS):
        end = start + _GRAM_PANEL_ROWS
        gram[start:end, :end].addmm_(matrix[start:end], matrix[:end].T)
    return gram


def leading_directions(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The largest singular values and their left vectors, from the smaller Gram matrix."""
    tall = matrix.shape[0] > matrix.shape[1]
    squares, vectors = torch.linalg.eigh(_compute_lower_gram(matrix.T if tall else matrix))
    values, vectors = squares[-rank:].flip(0).clamp(min=0).sqrt(), vectors[:, -rank:].flip(1)
    return values, torch.nn.functional.normalize(matrix @ vectors, dim=0) if tall else vectors


def _signal(matrix: Tensor, rank: int) -> tuple[Tensor, Tensor]:
    """The directions that stand out of unit noise, with Gavish and Donoho's optimal gain for each."""
    short, long = sorted(matrix.shape)
    aspect = short / long
    values, vectors = leading_directions(matrix, rank)
    y = values.double() / math.sqrt(long)
    count = int((y > 1 + math.sqrt(aspect)).sum())
    squares = y[:count].square()
    gains = ((squares - aspect - 1).square() - 4 * aspect).clamp(min=0).sqrt() / squares
    return vectors[:, :count], gains.to(matrix.dtype)


def _compute_remainder_gain(remainder: Tensor, fitted_count: int) -> float:
    """The fraction of `remainder`'s energy that exceeds the unit noise left after fitting `fitted_count` values."""
    energy = float(torch.linalg.vector_norm(remainder, dim=-1).square_().sum())
    return min(max(1 - (remainder.numel() - fitted_count) / energy, 0.0), 1.0) if energy else 0.0


def _denoise_axis(tensor: Tensor, noise_std: float, rank: int, axis: int) -> Tensor:
    """`denoise` for one unfolding, in one buffer: allocating temporaries costs more than the low-rank products."""
    moved = tensor.movedim(axis, 0)
    matrix = moved.flatten(1) / noise_std
    basis, gains = _signal(matrix, rank)
    core = basis.T @ matrix
    remainder = matrix.addmm_(basis, core, alpha=-1)
    keep = _compute_remainder_gain(remainder, len(gains) * (sum(matrix.shape) - len(gains)))
    remainder.addmm_(basis * gains.clamp(min=keep), core, beta=keep * noise_std, alpha=noise_std)
    return remainder.reshape(moved.shape).movedim(0, axis).contiguous()


def denoise(tensor: Tensor, noise_std: float, settings: HOSVD) -> Tensor:
    """Estimate a tensor of two or more dimensions from its sum with N(0, noise_std²)."""
    if settings.mode is not None:
        return _denoise_axis(tensor, noise_std, settings.rank, min(settings.mode, tensor.ndim - 1))
    axes = [axis for axis, length in enumerate(tensor.shape) if length > 1] or [0]
    scaled = tensor / noise_std
    found = {axis: _signal(_unfold(scaled, axis), settings.rank) for axis in axes}
    core = scaled
    for axis, (basis, _) in found.items():
        core = _along(basis.T, core, axis)

    def expand(bases: dict[int, Tensor]) -> Tensor:
        result = core
        for axis, basis in bases.items():
            result = _along(basis, result, axis)
        return result

    remainder = scaled - expand({axis: basis for axis, (basis, _) in found.items()})
    # The noise that the signal's degrees of freedom leave over: (a - k)(b - k) for one unfolding.
    fitted = core.numel() + sum(len(gains) * (len(basis) - len(gains)) for basis, gains in found.values())
    keep = _compute_remainder_gain(remainder, fitted if core.numel() else 0)
    # Each axis applies its share of the gain, so a matrix gets the same result with one axis or both.
    shrunk = {axis: basis * gains.clamp(min=keep) ** (1 / len(axes)) for axis, (basis, gains) in found.items()}
    return remainder.mul_(keep).add_(expand(shrunk)).mul_(noise_std)


@dataclass(frozen=True)
class Denoiser:
    """Denoises the running sum of updates, so that signal too weak for one round is kept for later ones."""

    settings: HOSVD
    layout: Layout
    variance: float = 0.0
    sums: tuple[tuple[Tensor, Tensor], ...] = ()
    """For each tensor that is denoised, its running sum and the estimate of it that the model has been given."""

    def step(self, update: Tensor, noise_std: float) -> Denoiser:
        """Replace the flat noised update with the change in the estimate, and return the next state."""
        variance = self.variance + noise_std**2
        tensors = [tensor for tensor in self.layout.split(update) if tensor.ndim >= 2 and tensor.numel()]
        before = self.sums or [(update.new_zeros(()),) * 2] * len(tensors)
        sums = []
        for tensor, (total, given) in zip(tensors, before, strict=True):
            total = total + tensor
            # Noise below float32's rounding of the sum cannot be told from signal.
            audible = math.sqrt(variance) > max(1e-7 * float(total.abs().max()), 1e-30)
            estimate = denoise(total, math.sqrt(variance), self.settings) if audible else total
            torch.sub(estimate, given, out=tensor)
            sums.append((total, estimate))
        return Denoiser(self.settings, self.layout, variance, tuple(sums))

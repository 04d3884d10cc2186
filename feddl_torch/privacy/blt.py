"""Buffered linear Toeplitz noise (McMahan, Xu and Zhang 2024): later rounds' noise cancels much of earlier rounds'.

With c_0 = 1 and c_i = sum_j scales_j decays_j^(i-1), let C be the lower triangular Toeplitz matrix of c. The rounds
release g + C^-1 e for independent Gaussian e. That is a function of C g + e, which is one Gaussian mechanism.
"""

import functools
import math
from collections.abc import Callable
from decimal import ROUND_FLOOR, Context, Decimal

import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import optimize, special
from torch import Tensor

from feddl_torch.keystream import Keystream
from feddl_torch.privacy.integers import Reals
from feddl_torch.privacy.settings import BLT

MOST_ROUNDS = 100_000
_BUFFERS = 4


def _series(decays: ArrayLike, scales: ArrayLike, rounds: int) -> Reals:
    return np.append(1.0, (np.asarray(decays) ** np.arange(rounds - 1)[:, None] * np.asarray(scales)).sum(1))


def decorrelated(blt: BLT, rows: Reals) -> Reals:
    """C times `[rounds, values]`. Of released rows, that leaves the noise e, which is independent."""
    assert blt.decays is not None
    assert blt.scales is not None
    buffers, product = np.zeros((len(blt.decays), rows.shape[1])), rows.copy()
    for row, own in zip(rows, product, strict=True):
        own += blt.scales @ buffers
        buffers = np.array(blt.decays)[:, None] * buffers + row
    return product


def squared_sensitivity(decays: ArrayLike, scales: ArrayLike, rounds: int, separation: int, turns: int) -> float:
    """Of C g, to a client that has at most `turns` rows of norm 1, at least `separation` rounds apart.

    As c is not negative and does not rise, the worst case is to take part at once and as often as is allowed.
    """
    separation = min(separation, rounds)
    sums = np.pad(_series(decays, scales, rounds), (0, -rounds % separation)).reshape(-1, separation).cumsum(0)
    sums[turns:] = sums[turns:] - sums[:-turns]
    return float(np.square(sums.ravel()[:rounds]).sum())


def final_variance(decays: ArrayLike, scales: ArrayLike, rounds: int) -> float:
    """Of the sum of all rounds' noise, where e has variance 1. For independent noise it is `rounds`."""
    # C^-1 is of the same family. Its decays are the eigenvalues of the buffers' recurrence, here in symmetric form.
    roots = np.sqrt(np.asarray(scales))
    values, vectors = np.linalg.eigh(np.diag(np.asarray(decays)) - np.outer(roots, roots))
    return float(np.square(_series(values, -np.square(roots @ vectors), rounds).cumsum()).sum())


@functools.lru_cache(maxsize=64)
def optimised(rounds: int, separation: int, turns: int) -> BLT:
    """The parameters that leave the least noise in the last model, at any one epsilon."""

    def parameters(point: Reals) -> tuple[Reals, Reals]:
        return special.expit(point[:_BUFFERS]), special.softmax(np.append(point[_BUFFERS:], 0))[:-1]

    def error(decays: ArrayLike, scales: ArrayLike) -> float:
        return squared_sensitivity(decays, scales, rounds, separation, turns) * final_variance(decays, scales, rounds)

    def log_error(point: Reals, /, *_: object, **__: object) -> float:
        return math.log(error(*parameters(point)))

    # Memories from one round to the separation, weighted like the square root of the prefix sums' matrix.
    memories = np.geomspace(1, 2 * min(separation, rounds) + 2, _BUFFERS)
    start = np.concatenate([np.log(memories), np.log(0.3 / memories)])
    found = optimize.minimize(
        log_error,
        start,
        method="L-BFGS-B",
        bounds=[(-25.0, 25.0)] * len(start),
        tol=1e-6,
        options={"maxiter": 100},
    )
    decays, scales = parameters(found.x)
    # Few digits, so that a person can copy them.
    digits = Context(prec=3, rounding=ROUND_FLOOR)
    short_decays = tuple(float(1 - digits.plus(Decimal(1 - decay))) for decay in decays)
    short_scales = tuple(float(digits.plus(Decimal(scale))) for scale in scales)
    if error(short_decays, short_scales) < error([0.0], [0.0]):
        return BLT(decays=short_decays, scales=short_scales)
    return BLT(decays=(0.0,), scales=(0.0,))


class CorrelatedNoise:
    """Makes C^-1 e, a row for each ledger entry, with the row of e for an entry taken from `stream(entry)`.

    The buffers reveal the noise, so they are never stored. They follow from the streams, and are made again from the
    first entry after a resume. An entry that released nothing keeps its row, so all releases are rows of one mechanism.
    """

    def __init__(self, blt: BLT, width: int, device: torch.device, stream: Callable[[int], Keystream]) -> None:
        self._decays = torch.tensor(blt.decays, dtype=torch.float64, device=device)[:, None]
        self._scales = torch.tensor(blt.scales, dtype=torch.float64, device=device)
        self._width, self._stream = width, stream
        self._buffers_after: tuple[Tensor, int] | None = None

    def add(self, total: Tensor, entry: int, *, std: float, divisor: float) -> None:
        """Set the flat `total` to `total / divisor` plus `std` times this entry's row, rounded once."""
        # If this is interrupted, half-changed buffers are not kept.
        kept, self._buffers_after = self._buffers_after, None
        buffers, done = kept or (self._scales.new_zeros(len(self._scales), self._width), 0)
        assert entry > done, "two releases must never share an entry's noise"
        piece_size = 2**22 if total.is_cuda else 2**15
        for current in range(done + 1, entry + 1):
            stream = self._stream(current)
            for piece, own in zip(total.split(piece_size), buffers.split(piece_size, dim=1), strict=True):
                noise = _normals(stream, len(piece), total.device).sub_(self._scales @ own)
                own.mul_(self._decays).add_(noise)
                if current == entry:
                    piece.copy_(noise.mul_(std).add_(piece, alpha=1 / divisor))
        self._buffers_after = buffers, entry


def _normals(stream: Keystream, count: int, device: torch.device) -> Tensor:
    """Unlike `Keystream.normals`, the same on every device and in every version. A resume depends on that."""
    return torch.from_numpy(stream.uniforms(count)).to(device).mul_(2).sub_(1).erfinv_().mul_(math.sqrt(2))

"""Aggregation rules that a minority of poisoned clients cannot pull outside the range of the honest updates.

They ignore the weights. A weight is the client's own claim, so one liar could otherwise outvote everyone.
"""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from feddl_torch import checks
from feddl_torch.errors import SettingError
from feddl_torch.precision import at_least_float32

# Values that are sorted at once: few enough for a CPU's cache, and many enough to fill a GPU.
_CPU_PIECE, _GPU_PIECE = 2**18, 2**24


@dataclass(frozen=True)
class TrimmedMean:
    """For each coordinate, the unweighted mean of the values left when the lowest and the highest are dropped.

    Attributes:
        share: The share of the updates to drop at each end, from 0 to 0.5. The count is rounded down, and the
            middle one or two always stay, so 0.5 gives the median.
    """

    share: float = 0.2

    def __post_init__(self) -> None:
        object.__setattr__(self, "share", checks.number("share", self.share, high=0.5))

    def __call__(self, updates: Tensor, weights: Tensor | None = None) -> Tensor:
        if checks.instance("updates", updates, Tensor).ndim != 2 or not (len(updates) and updates.is_floating_point()):
            raise SettingError(
                "updates must be a floating-point [clients, parameters] matrix with at least one row, "
                f"not {updates.dtype} of shape {tuple(updates.shape)}"
            )
        count = len(updates)
        # In floating point 0.29 * 100 is just below 29.
        cut = min(math.floor(round(self.share * count, 6)), (count - 1) // 2)
        width = math.ceil((_CPU_PIECE if updates.is_cpu else _GPU_PIECE) / count)
        result = updates.new_empty(updates.shape[1])
        for piece, means in zip(updates.detach().split(width, dim=1), result.split(width), strict=True):
            means.copy_(_sorted_rows(piece.T.to(at_least_float32(piece.dtype)))[:, cut : count - cut].mean(1))
        return result


def median(updates: Tensor, weights: Tensor | None = None) -> Tensor:
    """The unweighted median of each coordinate. For an even count, the mean of the middle two."""
    return TrimmedMean(share=0.5)(updates)


def _sorted_rows(values: Tensor) -> Tensor:
    if not values.is_cpu:
        return values.contiguous().sort(dim=1).values
    # NumPy's vectorised sort is several times faster than torch's sort, topk, kthvalue and median.
    rows = values.numpy().copy()
    rows.sort(axis=1)
    return torch.from_numpy(rows)

"""The Gaussian mechanism."""

import math

from scipy import optimize, special
from torch import Tensor

from feddl_torch import checks
from feddl_torch.keystream import Keystream


def add_gaussian_noise(total: Tensor, stream: Keystream, *, std: float, divisor: float = 1.0) -> None:
    """Set the flat `total` to `total / divisor + N(0, std²)`, worked in float64 and rounded once."""
    # On a CPU, pieces of this size stay in the cache.
    for piece in total.split(2**24 if total.is_cuda else 2**16):
        piece.copy_(stream.normals(len(piece), total.device, std).add_(piece, alpha=1 / divisor))


def analytic_gaussian(*, epsilon: float, delta: float) -> float:
    """The smallest noise multiplier that makes ONE Gaussian release (epsilon, delta)-DP.

    This is the exact condition of Balle and Wang (2018). For several rounds use `calibrate`.
    """
    epsilon = checks.number("epsilon", epsilon, low=1e-6, high=1e6)
    log_delta = math.log(checks.number("delta", delta, high=1, exclusive=True))

    def excess(log_multiplier: float) -> float:
        z = math.exp(log_multiplier)
        first = float(special.log_ndtr(0.5 / z - epsilon * z))
        second = epsilon + float(special.log_ndtr(-0.5 / z - epsilon * z))
        # Where rounding cannot tell the terms apart, the first alone still bounds delta from above.
        return first + (math.log(-math.expm1(second - first)) if second < first else 0.0) - log_delta

    return math.exp(optimize.brentq(excess, -12, 20, xtol=1e-10) + 1e-7)

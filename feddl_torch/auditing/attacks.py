"""Scores for canaries, from what a run let out. They see no coin, so a poor attack costs power and never validity."""

import numpy as np

from feddl_torch.privacy.integers import Reals


def scores(seen: Reals, signals: Reals) -> dict[str, Reals]:
    """Each attack's score for each canary of one run.

    Args:
        seen: `[steps, canaries + controls]`. No client moves the controls, so they show the noise alone.
        signals: `[steps, canaries]`, the direction in which each canary pushes, or 0 where it has no turn.
    """
    canaries = signals.shape[1]
    # The clip norm, and the noise with it, may change from round to round.
    deviations = np.sqrt(np.square(seen[:, canaries:]).mean(1, keepdims=True))
    seen = seen / np.where(deviations > 0, deviations, 1)
    whitened = _whitened(np.hstack([signals, seen]), controls=seen[:, canaries:])
    expected, seen, controls = np.hsplit(whitened, [canaries, 2 * canaries])
    # In units of the noise in its own direction, a canary that the noise misses outranks all others.
    noise = np.sqrt(np.square(controls.T @ expected).mean(0)) + 1e-6 * np.linalg.norm(expected, axis=0)
    return {
        "along the canary's pushes": (seen * expected).sum(0) / noise,
        # For a canary that is seldom drawn but then stands out, and for an update so large that its sum wraps.
        "largest values": np.logaddexp.reduce(2 * np.abs(seen), axis=0),
    }


def _whitened(series: Reals, *, controls: Reals) -> Reals:
    """Undo the correlation between steps that the controls show. Noise that repeats is thereby cancelled.

    Their covariance is shrunk towards the identity by the oracle-approximating rule of Chen et al. (2010).
    """
    steps, samples = controls.shape
    directions, values, _ = np.linalg.svd(controls, full_matrices=False)
    variances = values**2 / samples
    total, squares = variances.sum(), np.square(variances).sum()
    spread = (samples + 1) * (squares - total**2 / steps)
    if spread <= squares + total**2:
        return series
    shrinkage = (squares + total**2) / spread
    floor = shrinkage * total / steps
    gains = ((1 - shrinkage) * variances + floor) ** -0.5 - floor**-0.5
    whitened: Reals = series * floor**-0.5 + directions @ (gains[:, None] * (directions.T @ series))
    return whitened

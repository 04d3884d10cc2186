"""What a session keeps of each round."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field


@dataclass(frozen=True, kw_only=True)
class RoundRecord:
    """One finished round.

    Attributes:
        round: Counted from 1.
        epsilon: Spent by the run so far. Infinite without DP.
        metrics: On evaluated rounds, the results on `test_data`, and the pooled results on
            `validation_clients` under names that begin with `validation_`.
        client_metrics: On evaluated rounds, each validation client's results by its position.
        aborted: Too few clients finished a secure sum. The model is unchanged, and the round stays charged.
        private_metrics: Noised figures that epsilon covers: `train_loss` if the privacy settings ask for it, and
            the round's `clip_norm` and `clipped_share` under an adaptive norm.
        diagnostics: Figures about the raw updates, which epsilon does not cover. Empty when they are off.
    """

    round: int
    epsilon: float
    metrics: dict[str, float] = field(default_factory=dict)
    client_metrics: dict[int, dict[str, float]] = field(default_factory=dict)
    aborted: bool = False
    private_metrics: dict[str, float] = field(default_factory=dict)
    diagnostics: dict[str, float] = field(default_factory=dict)

    def add_validation(self, results: Mapping[int, tuple[int, dict[str, float]]]) -> None:
        """Take each client's number of examples and its metrics."""
        self.client_metrics.update({client: metrics for client, (_, metrics) in results.items()})
        self.metrics.update({f"validation_{name}": value for name, value in pooled(results.values()).items()})


def pooled(results: Iterable[tuple[int, dict[str, float]]]) -> dict[str, float]:
    """The mean of each metric over `(examples, metrics)` pairs, weighted by examples."""
    sums: dict[str, float] = defaultdict(float)
    counts: dict[str, int] = defaultdict(int)
    for examples, metrics in results:
        for name, value in metrics.items():
            sums[name] += examples * value
            counts[name] += examples
    return {name: total / counts[name] for name, total in sums.items()}

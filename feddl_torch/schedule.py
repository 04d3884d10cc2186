"""Learning rates as functions of the round. They hold no state, so they resume by themselves."""

import math
from dataclasses import dataclass
from typing import Literal

from feddl_torch import checks


@dataclass(frozen=True, kw_only=True)
class Schedule:
    """A rise, a plateau and a fall, for a trainer's `lr` or a `server_schedule`. No planned round gets zero.

    Attributes:
        rounds: The length of the run. Later rounds get `final`.
        peak: The value on the plateau.
        warmup: The first rounds, which rise to it in a straight line.
        cooldown: The last rounds, which fall from it. By default, all after the warm-up.
        final: What they fall towards.
        shape: Of the fall.
    """

    rounds: int
    peak: float = 1.0
    warmup: int = 0
    cooldown: int | None = None
    final: float = 0.0
    shape: Literal["linear", "cosine"] = "linear"

    def __post_init__(self) -> None:
        checks.integer("rounds", self.rounds)
        checks.integer("warmup", self.warmup, low=0, high=self.rounds)
        if self.cooldown is not None:
            checks.integer("cooldown", self.cooldown, low=0, high=self.rounds - self.warmup)
        checks.number("final", self.final, high=checks.number("peak", self.peak))
        checks.choice("shape", self.shape, ("linear", "cosine"))

    def __call__(self, round: int) -> float:
        if round <= self.warmup:
            return self.peak * round / (self.warmup + 1)
        cooldown = self.rounds - self.warmup if self.cooldown is None else self.cooldown
        left = min(max((self.rounds + 1 - round) / (cooldown + 1), 0.0), 1.0)
        if self.shape == "cosine":
            left = (1 - math.cos(math.pi * left)) / 2
        return self.final + (self.peak - self.final) * left

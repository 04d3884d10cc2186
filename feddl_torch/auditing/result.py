"""What an audit found, in fields and in plain words."""

import math
from dataclasses import dataclass

from feddl_torch.privacy.report import labelled, rounded_up

# With fewer, the rehearsal may not find the attack that shows even a run without noise.
_FEWEST_DRAWN = 200


def _rounded_down(bound: float) -> str:
    return f"{math.floor(100 * bound) / 100:.2f}"


@dataclass(frozen=True, kw_only=True)
class AuditReport:
    """An empirical lower bound on epsilon, beside the epsilon that the audited runs reported.

    Attributes:
        lower_bound: It lies above the true epsilon at `delta` in at most a share of 1 - `confidence` of audits.
        highest_possible: The bound of a flawless attack on the canaries that were drawn.
        canaries: Those that count towards the bound. The rest served to choose the attack.
        drawn: How many of them secret sampling is expected to have drawn.
        runs: All sessions that were trained.
        observed: What the attacks saw.
    """

    lower_bound: float
    claimed_epsilon: float
    delta: float
    confidence: float
    highest_possible: float
    canaries: int
    drawn: int
    guesses: int
    correct: int
    runs: int
    observed: str
    notes: tuple[str, ...] = ()

    @property
    def refuted(self) -> bool:
        """Whether the runs leak more than they report."""
        return self.lower_bound > self.claimed_epsilon

    @property
    def inconclusive(self) -> bool:
        """Whether the audit was too weak to refute the claim."""
        return not self.refuted and (self.highest_possible <= self.claimed_epsilon or self.drawn < _FEWEST_DRAWN)

    def _verdict(self) -> tuple[str, str]:
        if self.refuted:
            return "REFUTED", (
                "The runs leak more than they report, so do not rely on their epsilon. A true claim is refuted in at "
                f"most {100 * (1 - self.confidence):.6g}% of audits."
            )
        if self.inconclusive and self.highest_possible > self.claimed_epsilon:
            return "inconclusive", (
                f"Nothing about the claim: only {self.drawn:,} canaries were drawn, and an audit needs "
                f"{_FEWEST_DRAWN} to choose its attack."
            )
        if self.inconclusive:
            return "inconclusive", (
                f"Nothing about the claim: the audit was too weak. Even a flawless attack on its {self.drawn:,} "
                f"drawn canaries could show only {_rounded_down(self.highest_possible)}."
            )
        return "not refuted", (
            "These attacks found no more leakage than the claim allows. A flawless attack on these canaries could "
            f"show {_rounded_down(self.highest_possible)}."
        )

    def __str__(self) -> str:
        verdict, meaning = self._verdict()
        rows = [
            (
                "Bound",
                f"epsilon is at least {_rounded_down(self.lower_bound)}, with {100 * self.confidence:.6g}% confidence",
            ),
            ("Shows", meaning),
            (
                "Not shown",
                "That the claim is true: a bound is usually far below the real epsilon, and a small fault can pass. "
                "Your own model, trainer and data, dropouts, resuming, metrics, masks and the secrecy of keys are not "
                "tested.",
            ),
            (
                "Evidence",
                f"{self.correct:,} of {self.guesses:,} guesses about {self.canaries:,} canaries were right, from "
                f"{self.observed}. {self.runs:,} runs were trained, of which some served only to choose the attack.",
            ),
            *(("Note", note) for note in self.notes),
        ]
        claim = f"epsilon = {rounded_up(self.claimed_epsilon)} at delta = {rounded_up(self.delta)}"
        return labelled(f"Privacy audit of the claim {claim}: {verdict}", rows)

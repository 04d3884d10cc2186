"""The guarantee of a run, in fields and in plain words."""

import math
import textwrap
from dataclasses import dataclass, replace
from decimal import ROUND_CEILING, Context, Decimal


def rounded_up(value: float) -> str:
    """Four digits that are never below the value, so that print does not flatter an epsilon."""
    if not math.isfinite(value):
        return "infinite"
    return f"{float(Context(prec=4, rounding=ROUND_CEILING).plus(Decimal(repr(float(value))))):.4g}"


def labelled(title: str, rows: list[tuple[str, str]]) -> str:
    """A title, and under it each text wrapped beside its label."""
    indent = 4 + max(len(label) for label, _ in rows)
    lines = [
        textwrap.fill(text, 100, initial_indent=f"  {label}".ljust(indent), subsequent_indent=" " * indent)
        for label, text in rows
    ]
    return "\n".join([title, *lines])


@dataclass(frozen=True, kw_only=True)
class PrivacyReport:
    """What a run has spent and what that means. The defaults describe a run without DP.

    Attributes:
        rounds: Rounds charged, those that failed after they began included.
        noise_std: The standard deviation on each value, at the place that `mechanism` names.
        covers: The outputs that the guarantee holds for.
        secret_randomness: False when a privacy seed was given. The epsilon is then for simulation only.
    """

    epsilon: float = math.inf
    delta: float = 0.0
    rounds: int = 0
    clip_norm: float | None = None
    noise_multiplier: float = 0.0
    noise_std: float = 0.0
    sample_rate: float = 1.0
    unit: str = ""
    covers: str = ""
    adjacency: str = ""
    trusted: str = ""
    mechanism: str = ""
    sampling: str = ""
    accountant: str = ""
    secret_randomness: bool = False
    not_covered: tuple[str, ...] = ()
    notes: tuple[str, ...] = ()

    def with_note(self, note: str) -> PrivacyReport:
        return replace(self, notes=(*self.notes, note))

    def headline(self) -> str:
        seeded = "" if self.secret_randomness else " (for simulation only)"
        return f"epsilon = {rounded_up(self.epsilon)} at delta = {rounded_up(self.delta)}{seeded}"

    def rows(self) -> list[tuple[str, str]]:
        """The terms of a private run's guarantee, each with a label."""
        randomness = "secret: cipher keystreams under fresh keys from the operating system"
        if not self.secret_randomness:
            randomness = "NOT secret: anyone who knows the privacy seed can remove the noise"
        return [
            ("Protects", f"{self.unit}, in {self.covers}"),
            ("Adjacency", self.adjacency),
            ("Trusts", self.trusted),
            ("Mechanism", self.mechanism),
            ("Sampling", self.sampling),
            ("Accountant", self.accountant),
            ("Randomness", randomness),
            ("Not covered", "; ".join(self.not_covered)),
            *(("Note", note) for note in self.notes),
        ]

    def __str__(self) -> str:
        if not self.mechanism:
            return "Privacy report: differential privacy is off. Epsilon is infinite; the model may reveal its data."
        return labelled(f"Privacy report: {self.headline()}", self.rows())

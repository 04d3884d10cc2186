"""From guesses about canaries to a lower bound on epsilon (Steinke, Nasr and Jagielski 2023, Corollary 5.4).

Each canary hides one fair coin. The bound needs only that all outputs together are (epsilon, delta)-DP in each coin,
and that the number of guesses is fixed beforehand. Canaries that share a run need not be independent.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import special

from feddl_torch.privacy.integers import Reals

Coins = NDArray[np.bool_]

# Past any bound that a million canaries can show.
_LARGEST_EPSILON = 32.0
# A strict level, so that a few lucky guesses in the rehearsal do not win it.
_REHEARSAL_LEVEL = 0.005


class Outcome(NamedTuple):
    canaries: int
    guesses: int
    correct: int

    def chance(self, epsilon: float, delta: float) -> float:
        """No (epsilon, delta)-DP mechanism lets as many guesses be correct with a higher probability."""
        fewer = np.arange(self.correct + 1)
        # Without delta, guesses do no better than against randomised response.
        tails = special.bdtrc(self.correct - fewer - 1, self.guesses, special.expit(epsilon))
        steepest = ((tails[1:] - tails[0]) / fewer[1:]).max(initial=0.0)
        return float(tails[0] + 2 * self.canaries * delta * steepest)

    def lower_bound(self, delta: float, confidence: float) -> float:
        """The largest epsilon that this outcome rules out, or 0."""
        ruled_out, possible = 0.0, _LARGEST_EPSILON
        while possible - ruled_out > 1e-5:
            middle = (ruled_out + possible) / 2
            if self.chance(middle, delta) <= 1 - confidence:
                ruled_out = middle
            else:
                possible = middle
        return ruled_out


class Trials(NamedTuple):
    """The coins of some canaries, and each attack's scores for them. A high score speaks for a true coin."""

    coins: Coins
    scores: Mapping[str, Reals]


class Strategy(NamedTuple):
    """Guess true for the `share` of canaries that an attack ranks highest, and perhaps false for as many lowest."""

    attack: str
    share: float
    both_ends: bool

    def outcome(self, trials: Trials) -> Outcome:
        ranked = trials.coins[np.argsort(-trials.scores[self.attack], kind="stable")]
        count = int(self.share * len(ranked))
        right = [ranked[:count], ~ranked[::-1][: count * self.both_ends]]
        return Outcome(len(ranked), sum(map(len, right)), sum(int(guesses.sum()) for guesses in right))


def rehearsed_outcome(rehearsal: Trials, counted: Trials, delta: float, confidence: float) -> Outcome:
    """Use on `counted` the strategy that did best on `rehearsal`. The two must come from different runs."""

    def promise(strategy: Strategy) -> float:
        """Clopper and Pearson's bound on its accuracy, less about as many guesses as delta can explain."""
        canaries, guesses, correct = strategy.outcome(rehearsal)
        earned = correct - 2 * canaries * delta / (1 - confidence)
        return float(special.betaincinv(earned, guesses - earned + 1, _REHEARSAL_LEVEL)) if earned > 0 else 0.0

    shares = [0.5 ** (step / 2) for step in range(2, 2 * len(rehearsal.coins).bit_length() + 1)]
    strategies = [
        Strategy(attack, share, both) for attack in rehearsal.scores for share in shares for both in (True, False)
    ]
    return max(strategies, key=promise).outcome(counted)


def ceiling(counted: int, drawn: int, delta: float, confidence: float) -> float:
    """The bound of a flawless attack. It finds each true coin that was drawn, and all others look false to it."""
    found, missed = drawn // 2, (counted - drawn) // 2
    outcomes = Outcome(counted, found, found), Outcome(counted, counted, counted - missed)
    return max(outcome.lower_bound(delta, confidence) for outcome in outcomes)

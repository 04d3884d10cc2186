"""What the user asks for, and the graph and thresholds that follow for a cohort."""

import functools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.special import gammaln

from feddl_torch import checks
from feddl_torch.errors import SettingError

_PRIVACY_FAILURE = 2.0**-40
_NEEDLESS_ABORT = 2.0**-20
# Sharing a secret, and rebuilding one, take time in the square of the degree.
_MAX_DEGREE = 1024


class SumTerms(NamedTuple):
    """The public constants of a secure sum.

    Attributes:
        degree: The neighbours that each client masks with and gives shares to.
        threshold: The shares that rebuild a secret.
    """

    cohort: int
    min_survivors: int
    colluders: int
    degree: int
    threshold: int


@dataclass(frozen=True, kw_only=True)
class SecureAggregation:
    """The server learns only the sum of a cohort's updates, provided that it follows the protocol.

    Attributes:
        max_dropout: The share of a cohort that may drop out. With more, the round is aborted. A small cohort may
            allow fewer, because two clients who do not collude must remain.
        max_colluding: The share that may tell the server all they know. It is rounded up to whole clients, and is
            at most all but two.
        masks: False skips keys and masks, for large simulations. The integers and the model are the same.
    """

    max_dropout: float = 1 / 3
    max_colluding: float = 0.05
    masks: bool = True

    def __post_init__(self) -> None:
        if checks.number("max_dropout", self.max_dropout) + checks.number("max_colluding", self.max_colluding) >= 1:
            raise SettingError("max_dropout and max_colluding are shares of a cohort, and must add up to less than 1")
        checks.flag("masks", self.masks)

    def terms(self, cohort: int) -> SumTerms:
        """The thresholds for a cohort of this size. Every sum holds at least two clients who do not collude."""
        if (cohort := checks.integer("the cohort's size", cohort)) < 2:
            raise SettingError("secure aggregation needs at least 2 clients a round, as a sum of one hides nothing")
        colluders = min(math.ceil(round(self.max_colluding * cohort, 9)), cohort - 2)
        survivors = max(cohort - math.floor(round(self.max_dropout * cohort, 9)), colluders + 2)
        return SumTerms(cohort, survivors, colluders, *_degree_and_threshold(cohort, cohort - survivors, colluders))


@functools.cache
def _degree_and_threshold(cohort: int, dropouts: int, colluders: int) -> tuple[int, int]:
    """The sparsest Harary graph that is safe enough, by union bounds over clients as in Bell et al."""
    for degree in range(2, min(cohort - 1, _MAX_DEGREE + 1), 2):
        lost = _at_least(cohort - 1, dropouts, degree)
        most_lost = int(np.argmax(cohort * lost <= _NEEDLESS_ABORT)) - 1
        threshold = degree - most_lost
        exposed = cohort * _at_least(cohort - 1, colluders, degree)[threshold]
        # The ring falls apart only if two runs of degree / 2 seats hold nothing but dropouts and colluders.
        split = cohort**2 / 2 * _at_least(cohort, dropouts + colluders, degree)[degree]
        if exposed + split <= _PRIVACY_FAILURE:
            return degree, threshold
    if cohort - 1 > _MAX_DEGREE:
        raise SettingError(
            f"with {dropouts:,} dropouts and {colluders:,} colluders among {cohort:,} clients, each would need over "
            f"{_MAX_DEGREE:,} neighbours; lower max_dropout or max_colluding"
        )
    return cohort - 1, cohort - dropouts - 1


def _at_least(population: int, marked: int, drawn: int) -> NDArray[np.float64]:
    """The hypergeometric chance of drawing at least 0, 1, ..., `drawn + 1` marked ones."""
    hits = np.arange(drawn + 2)
    ways = _log_choose(marked, hits) + _log_choose(population - marked, drawn - hits)
    exactly = np.exp(ways - _log_choose(population, np.array(drawn)))
    return np.cumsum(exactly[::-1])[::-1]


def _log_choose(total: int, chosen: NDArray[np.int_]) -> NDArray[np.float64]:
    """Minus infinity where there is no such choice, since the gamma function has its poles there."""
    return np.asarray(math.lgamma(total + 1) - gammaln(chosen + 1.0) - gammaln(total - chosen + 1.0))

"""From events to epsilon and back. The Rényi curves of the Poisson-sampled Gaussian are those of Opacus."""

import bisect
import functools
import importlib.machinery
import importlib.util
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from types import ModuleType
from typing import Any, Literal, NamedTuple, Protocol

from scipy import optimize

from feddl_torch import checks
from feddl_torch.errors import MissingExtraError, SettingError
from feddl_torch.privacy.pld import pld_epsilon

Accountant = Literal["rdp", "pld"]
ACCOUNTANTS: tuple[Accountant, ...] = ("rdp", "pld")

# Opacus's own orders cannot show an epsilon below 0.103. It fails on large fractional orders, and past 1029.
ORDERS = (
    *(1.01, 1.02, 1.05),
    *(tenths / 10 for tenths in range(11, 110)),
    *map(float, (*range(11, 65), 80, 96, 128, 192, 256, 384, 512, 768, 1024)),
)
_INTEGER_ORDERS = tuple(order for order in ORDERS if order.is_integer())
MOST_STEPS = 10**9
_SMALLEST_MULTIPLIER, _LARGEST_MULTIPLIER = 1e-3, 1e6
# Past this, e^-epsilon nears the end of float64, and the guarantee means nothing anyway.
_LARGEST_PLD_EPSILON = 500


class Event(Protocol):
    """One release of a mechanism."""

    @property
    def needs_integer_orders(self) -> bool: ...

    def rdp(self, order: float) -> float:
        """A bound on its Rényi divergence."""

    def _asdict(self) -> dict[str, Any]: ...


class GaussianEvent(NamedTuple):
    """One release of the Gaussian mechanism on a Poisson sample."""

    noise_multiplier: float
    sample_rate: float

    @property
    def needs_integer_orders(self) -> bool:
        return False

    def rdp(self, order: float) -> float:
        return _rdp(self, order)


@functools.cache
def _analysis() -> ModuleType:
    """`opacus.accountants.analysis.rdp` alone: importing its package takes seconds and sets up logging."""
    package = importlib.util.find_spec("opacus")
    roots = (package and package.submodule_search_locations) or []
    folders = [str(Path(root, "accountants", "analysis")) for root in roots]
    spec = importlib.machinery.PathFinder.find_spec("rdp", folders)
    if spec is None or spec.loader is None:
        raise MissingExtraError("privacy accounting needs Opacus 1.x: pip install 'opacus>=1.6,<2'")
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


@functools.lru_cache(maxsize=2**16)
def _rdp(event: GaussianEvent, order: float) -> float:
    multiplier, rate = event
    if multiplier < 1e-100:
        return math.inf
    if not _SMALLEST_MULTIPLIER <= multiplier <= _LARGEST_MULTIPLIER:
        # The series is unreliable out here. Leaving out the sampling can only overstate the loss.
        multiplier, rate = min(multiplier, 1e100), 1.0
    value = float(_analysis().compute_rdp(q=rate, noise_multiplier=multiplier, steps=1, orders=order))
    return math.inf if math.isnan(value) else max(value, 0.0)


def epsilon_of[AnyEvent: Event](events: Mapping[AnyEvent, int], delta: float, accountant: Accountant = "rdp") -> float:
    """The epsilon of these events, each repeated as often as the mapping says."""
    spent = {event: steps for event, steps in events.items() if steps}
    if not spent:
        return 0.0
    epsilon = _renyi_epsilon(spent, delta)
    gaussians = tuple(sorted((*event, steps) for event, steps in spent.items() if isinstance(event, GaussianEvent)))
    if accountant == "pld" and len(gaussians) == len(spent) and epsilon <= _LARGEST_PLD_EPSILON:
        # Both are upper bounds.
        return min(epsilon, pld_epsilon(gaussians, delta))
    return epsilon


def _renyi_epsilon[AnyEvent: Event](spent: Mapping[AnyEvent, int], delta: float) -> float:
    orders = _INTEGER_ORDERS if any(event.needs_integer_orders for event in spent) else ORDERS

    def at(position: int) -> float:
        # The conversion of Balle et al. (2020), Theorem 21, as in Opacus.
        order = orders[position]
        rdp = sum(steps * event.rdp(order) for event, steps in spent.items())
        return rdp - (math.log(delta) + math.log(order)) / (order - 1) + math.log1p(-1 / order)

    # Epsilon falls and then rises with the order, so bisection finds the best. Any order gives a true bound.
    best = bisect.bisect_left(range(len(orders) - 1), True, key=lambda k: at(k) <= at(k + 1))
    return max(at(best), 0.0)


class RDPAccountant:
    """Adds up the privacy loss of Poisson-sampled Gaussian releases. It stores events, never epsilons."""

    def __init__(self) -> None:
        self._events: dict[GaussianEvent, int] = {}

    def step(self, *, noise_multiplier: float, sample_rate: float, steps: int = 1) -> None:
        """Record `steps` releases."""
        event = GaussianEvent(
            checks.number("noise_multiplier", noise_multiplier),
            checks.number("sample_rate", sample_rate, high=1),
        )
        steps = checks.integer("steps", steps, low=0, high=MOST_STEPS)
        self._events[event] = self._events.get(event, 0) + steps

    def epsilon(self, delta: float) -> float:
        """The epsilon of everything recorded: 0 before the first release, infinite after one without noise."""
        sampled = {event: steps for event, steps in self._events.items() if event.sample_rate}
        return epsilon_of(sampled, checks.number("delta", delta, high=1, exclusive=True))

    def state_dict(self) -> dict[str, Any]:
        """The events, as plain values that JSON can hold."""
        return {"events": [{**event._asdict(), "steps": steps} for event, steps in self._events.items()]}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Replace the events with those of a `state_dict()`. A bad state changes nothing."""
        loaded = RDPAccountant()
        try:
            for event in state["events"]:
                loaded.step(**{key: event[key] for key in (*GaussianEvent._fields, "steps")})
        except (KeyError, TypeError) as error:
            raise SettingError("this is not a state from RDPAccountant.state_dict()") from error
        self._events = loaded._events


def calibrate(*, epsilon: float, delta: float, sample_rate: float, steps: int, accountant: Accountant = "rdp") -> float:
    """The noise multiplier that spends at most `epsilon` in `steps` releases, within 0.01% of the smallest."""
    epsilon = checks.number("epsilon", epsilon, exclusive=True)
    delta = checks.number("delta", delta, high=1, exclusive=True)
    sample_rate = checks.number("sample_rate", sample_rate, low=1e-15, high=1)
    steps = checks.integer("steps", steps, high=MOST_STEPS)
    checks.choice("accountant", accountant, ACCOUNTANTS)
    return smallest_multiplier(epsilon, delta, lambda z: GaussianEvent(z, sample_rate), steps, accountant)


def smallest_multiplier(
    epsilon: float, delta: float, event: Callable[[float], Event], steps: int, accountant: Accountant = "rdp"
) -> float:
    """`calibrate`, for any mechanism. `event` gives its release at a noise multiplier."""

    def spent(multiplier: float) -> float:
        return epsilon_of({event(multiplier): steps}, delta, accountant)

    low = high = 1.0
    while spent(high) > epsilon:
        if high == _LARGEST_MULTIPLIER:
            raise SettingError(
                f"epsilon={epsilon:g} is out of reach: at delta={delta:g} the accountant shows no less "
                f"than {spent(high):.3g} for this run; raise epsilon or delta"
            )
        low, high = high, min(4 * high, _LARGEST_MULTIPLIER)
    while spent(low) <= epsilon:
        if low == _SMALLEST_MULTIPLIER:
            raise SettingError(f"epsilon={epsilon:g} protects nothing; lower it, or clip only with noise_multiplier=0")
        low, high = max(low / 4, _SMALLEST_MULTIPLIER), low
    multiplier = float(optimize.brentq(lambda z: spent(z) - epsilon, low, high, rtol=1e-5))
    while spent(multiplier) > epsilon:
        multiplier *= 1 + 2e-5
    return multiplier

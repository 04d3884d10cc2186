"""How many slots a step has. This depends on the trace and on public inputs, never on the cohort or on timings."""

import math
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import NamedTuple

import numpy as np
import torch
from scipy.special import ndtri

from feddl_torch.blocks import MOST_ROWS
from feddl_torch.engine.graph import VIEWS, Trace, Value, aten
from feddl_torch.engine.parameters import StoredParameter, get_live_nodes
from feddl_torch.memory import working_bytes


class _Rates(NamedTuple):
    seconds_per_operator: float
    bytes_per_second: float
    products_per_second: float


_RATES = {"cpu": _Rates(12e-6, 8e9, 4e10), "cuda": _Rates(6e-6, 1e12, 1e13)}
_STANDARD_NORMAL = ndtri(np.linspace(0.02, 0.98, 25))


@dataclass(frozen=True, kw_only=True)
class Population:
    """The public inputs.

    Attributes:
        get_sizes: Returns every client's declared size, or an empty list for lazy clients.
        cohort_size: The expected number of clients that this process trains in a round.
        sample_rate: The probability that a client is in a cohort.
        is_poisson: The cohort's size varies.
    """

    get_sizes: Callable[[], list[int]] = list
    cohort_size: float = 1.0
    sample_rate: float = 1.0
    is_poisson: bool = False

    @cached_property
    def size_fractions(self) -> dict[int, float]:
        counts = Counter(filter(None, self.get_sizes()))
        return {size: count / counts.total() for size, count in counts.items()}

    def sample_counts(self, fraction: float) -> np.ndarray[tuple[int], np.dtype[np.float64]]:
        """Quantiles of the number of cohort members that belong to a `fraction` of the population."""
        mean = self.cohort_size * fraction
        variance = mean * (1 - self.sample_rate) * (1 if self.is_poisson else max(0, 1 - fraction))
        return np.maximum(mean + math.sqrt(variance) * _STANDARD_NORMAL, 1).round()


class StepCost(NamedTuple):
    """Estimated seconds for a call and for each of its slots, and the width that fits in memory."""

    per_call: float
    per_slot: float
    max_width: int


def _count_bytes(value: Value | None) -> int:
    return math.prod(value.shape) * value.dtype.itemsize if value else 0


def estimate_cost(trace: Trace, parameters: Sequence[StoredParameter], device: torch.device) -> StepCost:
    all_nodes, rates = get_live_nodes(trace, parameters), _RATES.get(device.type, _RATES["cpu"])
    last_uses = {value.get_view_source(): node for node in all_nodes for value in node.inputs}
    state = 4 * sum(parameter.state_size for parameter in parameters) + sum(map(_count_bytes, trace.batch))
    traffic = live = peak = products = 0
    for node in (node for node in all_nodes if node.op not in VIEWS):
        traffic += (written := sum(map(_count_bytes, node.outputs)))
        peak = max(peak, live := live + written)
        sources = {value.get_view_source() for value in node.inputs}
        live -= sum(_count_bytes(value) for value in sources if value.producer and last_uses[value] is node)
        if node.op in (aten.mm.default, aten.bmm.default):
            products += math.prod(node.output.shape) * node.inputs[0].shape[-1]
        elif node.op is aten.convolution.default:
            products += 3 * math.prod(node.output.shape) * math.prod(node.inputs[1].shape[1:])
    operands = {value.get_view_source() for node in all_nodes if node.op is aten.mm.default for value in node.inputs}
    copied = {parameter.value for parameter in parameters if type(parameter) is StoredParameter}
    shared = sum(map(_count_bytes, operands.intersection(chain(trace.constants, trace.tensors.values())) - copied))
    operator_count = len(all_nodes) + 8 * len(parameters) + 20
    return StepCost(
        per_call=operator_count * rates.seconds_per_operator + 2 * shared / rates.bytes_per_second,
        per_slot=(2 * traffic + 3 * state) / rates.bytes_per_second + products / rates.products_per_second,
        max_width=max(1, min(MOST_ROWS, (working_bytes(device) + 4 * shared) // (peak + state))),
    )


def choose_width(cost: StepCost, population: Population, steps: Mapping[int, float]) -> tuple[int, float]:
    """The cheapest width and its seconds a round. `steps` maps step counts to fractions of the population."""
    fraction, shortest = sum(steps.values()), min(steps)
    mean_steps = sum(count * each for count, each in steps.items()) / fraction
    clients, widths = population.sample_counts(fraction), np.arange(1, cost.max_width + 1)[:, None]
    calls = np.ceil(clients / widths) * shortest + clients * (mean_steps - shortest) / widths
    # No schedule is shorter than its longest client.
    longest = max(steps, key=lambda count: count * min(1, steps[count] * population.cohort_size))
    seconds = np.maximum(calls, longest).mean(1) * (cost.per_call + widths[:, 0] * cost.per_slot)
    return int(seconds.argmin()) + 1, float(seconds.min())


class Tier(NamedTuple):
    """Clients of at most `step_count` steps that share slots."""

    step_count: int
    width: int


def plan_tiers(get_cost: Callable[[int], StepCost], population: Population, steps: Mapping[int, float]) -> list[Tier]:
    """The cheapest partition by step count, with at most one boundary between successive powers of two."""
    bounds = [0, *{(count - 1).bit_length(): count for count in sorted(steps)}.values()]
    best: list[tuple[float, list[Tier]]] = [(0.0, [])]
    for high in bounds[1:]:
        cost, options = get_cost(high), []
        for low, (total, tiers) in zip(bounds, best, strict=False):
            members = {count: fraction for count, fraction in steps.items() if low < count <= high}
            width, seconds = choose_width(cost, population, members)
            options.append((total + seconds, [*tiers, Tier(high, width)]))
        best.append(min(options))
    return best[-1][1]

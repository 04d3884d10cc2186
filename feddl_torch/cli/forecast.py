"""The noise that each privacy mode would add to a job. The figures come from the plans that a run would use."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from feddl_torch.auditing.rows import Rows
from feddl_torch.errors import SettingError, warn
from feddl_torch.privacy.modes import make_plan
from feddl_torch.privacy.modes.client_level import ClientLevelPlan
from feddl_torch.privacy.plan import RunShape
from feddl_torch.privacy.sampling import Rotation
from feddl_torch.privacy.settings import BLT, CentralDP, DistributedDP, LocalDP, Privacy, RecordDP
from feddl_torch.secagg import SecureAggregation

_CLIENT_LEVEL: dict[str, tuple[Callable[..., Privacy], SecureAggregation | None]] = {
    "CentralDP": (CentralDP, None),
    'CentralDP(sampling="rotate")': (partial(CentralDP, sampling="rotate"), None),
    "CentralDP, secure aggregation": (CentralDP, SecureAggregation()),
    "CentralDP(correlated=BLT())": (partial(CentralDP, correlated=BLT()), None),
    'CentralDP(clip="aggregate")': (partial(CentralDP, clip="aggregate"), None),
    "DistributedDP": (DistributedDP, None),
    'LocalDP(adjacency="zero")': (partial(LocalDP, adjacency="zero"), None),
    "LocalDP": (LocalDP, None),
}


class Job(NamedTuple):
    parameters: int
    population: int
    rounds: int
    epsilon: float
    delta: float | None
    rows: Rows | None

    @property
    def budget(self) -> dict[str, Any]:
        # No ratio depends on the clip norm.
        return {"clip_norm": 1.0, "epsilon": self.epsilon, "delta": self.delta}

    @property
    def model(self) -> nn.Module:
        """All of its parameters share one value, so its size costs nothing."""
        return nn.ParameterList([nn.Parameter(torch.zeros(()).expand(self.parameters))])


Forecast = float | str
"""A round's noise-to-signal ratio, or else why the mode refuses the job."""


def forecasts(job: Job, cohort: int) -> dict[str, Forecast]:
    modes = {name: partial(_client_level, *mode) for name, mode in _CLIENT_LEVEL.items()}
    if job.rows:
        modes["RecordDP"] = partial(_record_level, job.rows)
    found: dict[str, Forecast] = {}
    for name, forecast in modes.items():
        try:
            found[name] = forecast(job, cohort)
        except SettingError as error:
            found[name] = str(error)
    return found


def warn_as_a_session(job: Job, cohort: int, multiplier: float) -> None:
    shape = RunShape(population=job.population, clients_per_round=cohort, rounds=job.rounds)
    privacy = CentralDP(clip_norm=1.0, noise_multiplier=multiplier, delta=job.delta)
    for concern in make_plan(job.model, shape, privacy).concerns():
        warn(concern)


def _client_level(mode: Callable[..., Privacy], secure: SecureAggregation | None, job: Job, cohort: int) -> float:
    shape = RunShape(population=job.population, clients_per_round=cohort, rounds=job.rounds, secure=secure)
    plan = make_plan(job.model, shape, mode(**job.budget))
    assert isinstance(plan, ClientLevelPlan)
    return plan.noise_to_signal


def _record_level(rows: Rows, job: Job, cohort: int) -> float:
    # A client's noise is set when it is first charged. One that has the most turns stands for all.
    turns = Rotation(job.population, cohort).turns(0, job.rounds)
    shape = RunShape(population=1, rounds=turns, listed_sizes=lambda: [job.population * rows.size])
    plan = make_plan(job.model, shape, RecordDP(**job.budget))
    plan.charge(rows)
    for concern in plan.concerns():
        warn(concern)
    # Over a round's steps and clients, the signal can add up in line, and the noise adds up in squares.
    batch, steps = rows.batching(0, rows.size)
    return plan.report().noise_multiplier / batch * math.sqrt(job.parameters / (steps * cohort))

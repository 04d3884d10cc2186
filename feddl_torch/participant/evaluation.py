"""The trainer's metrics on data sets, each evaluated where it lives."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext

import torch

from feddl_torch.engine.request import Client, Member, Request
from feddl_torch.errors import SettingError
from feddl_torch.local_model import LocalModel

Metrics = dict[str, float]


def evaluate(request: Request, evaluated: Iterable[Member]) -> Iterator[tuple[Member, Metrics]]:
    """The trainer's metrics on each data set, from a copy of the global model in eval mode."""
    local = LocalModel(request.model)
    for member in evaluated:
        client = Client(request, member)
        metrics = None
        blame = request.failures.of(member.id) if member.id >= 0 else nullcontext()
        with blame, torch.no_grad(), client.isolate() as trainer:
            metrics = _as_numbers(trainer.evaluate(local.replica.reset(client.context.seed_for).eval(), member.data))
        if metrics is not None:
            yield member, metrics


def _as_numbers(metrics: Mapping[str, float]) -> Metrics:
    try:
        return {str(name): float(value) for name, value in metrics.items()}
    except (AttributeError, TypeError, ValueError, RuntimeError) as error:
        raise SettingError("evaluate must return a dict from names to single numbers") from error

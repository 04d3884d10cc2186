"""Whether a trainer is fit for a private run. These checks come before any charge, and their results are dropped."""

from collections.abc import Callable, Iterable
from dataclasses import replace

import torch

from feddl_torch.engine.request import Client, Member, Request
from feddl_torch.errors import ClientError, SettingError, one_line
from feddl_torch.local_model import LocalModel
from feddl_torch.participant.dp_sgd import dp_optimizer
from feddl_torch.participant.loss_check import refuse_unfit_loss
from feddl_torch.privacy.buffers import refuse_changing_buffer
from feddl_torch.trainer import overrides
from feddl_torch.weights import dense_buffers, trainable

_TRIALS = 3


def refuse_own_loop(request: Request) -> None:
    for method in ("train", "delta", "batches"):
        if overrides(request.trainer, method):
            raise SettingError(
                f"the trainer overrides {method}, which would bypass the secret batches, clipping and noise of "
                "RecordDP; override loss, optimizer or collate instead"
            )


def refuse_broken_trainer(request: Request, member: Member, *, per_example: bool) -> None:
    """At a site, a trainer that always fails would spend the whole budget on sending noise."""
    for seed in range(_TRIALS):
        try:
            with request.guarded(), Client(replace(request, seed=seed), member).isolate() as trainer:
                trainer.max_steps, trainer.batch_size = 1, 1 if per_example else trainer.batch_size
                trainer.delta(request.model, member.data)
            return
        except Exception as error:
            failure = error
    raise ClientError(
        f"this site did not join, as a trial of its training failed with {one_line(failure)}"
    ) from failure


def refuse_unfit_for_dp(request: Request, tried: Callable[[], Iterable[Member]], *, per_example: bool) -> None:
    """`tried` reads a few clients, if a check needs them."""
    if per_example and (members := list(tried())):
        with request.training():
            local = LocalModel(request.model)
            _try_optimizer(request, members[0])
            refuse_unfit_loss(request, local, members)
    if buffers := dense_buffers(request.model):
        with request.guarded():
            changing = _changing_buffers(request, tried(), buffers)
        for name in changing:
            refuse_changing_buffer(name)


def _try_optimizer(request: Request, member: Member) -> None:
    client = Client(request, member)
    try:
        optimizer = dp_optimizer(client, list(trainable(request.model).values()))
        with client.isolate():
            optimizer.step([torch.zeros_like(parameter) for parameter in optimizer.parameters])
    except SettingError:
        raise
    except Exception as error:
        request.failures.handle(member.id, error)


def _changing_buffers(request: Request, tried: Iterable[Member], buffers: Iterable[str]) -> list[str]:
    for member in tried:
        with request.failures.of(member.id), Client(request, member).isolate() as trainer:
            delta = trainer.delta(LocalModel(request.model).module, member.data)
            return [name for name in buffers if name in delta and delta[name].any()]
    return []

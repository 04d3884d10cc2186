"""One client after another, exactly as the trainer is written."""

from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from feddl_torch.blocks import Block, BlockBuilder
from feddl_torch.engine.request import Client, Member, Request
from feddl_torch.errors import SettingError
from feddl_torch.local_model import LocalModel
from feddl_torch.trainer import ClientTrainer, backpropagate, overrides, trained_delta


def train_sequentially(request: Request, local: LocalModel, members: Iterable[Member]) -> Iterator[Block]:
    builder = BlockBuilder(request.layout)
    for member in members:
        tensors = None
        with request.failures.of(member.id):
            tensors = _update(request, local, Client(request, member))
        if tensors is not None and (block := builder.add(tensors, len(member.data), member.id)):
            yield block
    if block := builder.flush():
        yield block


def _update(request: Request, local: LocalModel, client: Client) -> list[Tensor] | None:
    with client.isolate() as trainer:
        if request.gradients:
            local.replica.reset(client.context.seed_for)
            gradients = compute_gradients(trainer, local, next(iter(trainer.batches(client.data))))
            delta = dict(zip(local.trainable_names, gradients, strict=True))
        elif overrides(trainer, "delta"):
            delta = trainer.delta(local.replica.reset(client.context.seed_for), client.data)
        else:
            delta = trained_delta(trainer, local, client.data, request.layout.buffer_names)
    if request.replica.changed():
        request.failures.warn_once("state", "Training changed something that the trainer holds. No change is kept.")
    if request.tally.wants_losses and client.context._step_losses:
        request.tally.add_losses([client.id], torch.stack(client.context._step_losses).mean()[None])
    try:
        return request.layout.arrange(delta)
    except SettingError as error:
        request.failures.warn_once("misfit", f"An update was left out: {error}.")
        return None


def compute_gradients(trainer: ClientTrainer, local: LocalModel, batch: Any) -> list[Tensor]:
    parameters = [local.tensors[name] for name in local.trainable_names]
    backpropagate(trainer, local.module, parameters, batch)
    return [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in parameters]

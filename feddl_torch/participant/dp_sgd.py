"""DP-SGD's loop. The engine sees each example as a client of its own, so examples are kept apart as clients are."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import nullcontext
from dataclasses import replace

from torch import Tensor

from feddl_torch.blocks import Block, BlockBuilder
from feddl_torch.engine.dispatch import Engine
from feddl_torch.engine.optimizers import ClientOptimizer
from feddl_torch.engine.request import Client, Member, NotBatchable, Request
from feddl_torch.errors import SettingError
from feddl_torch.privacy.dp_sgd import NoisySteps
from feddl_torch.trainer import overrides, reader, with_proximal
from feddl_torch.weights import trainable


def train_privately(
    request: Request, engine: Engine, members: Iterable[Member], charged: Mapping[int, NoisySteps]
) -> Iterator[Block]:
    per_example, builder = replace(request, gradients=True), BlockBuilder(request.layout)
    starts = [parameter.detach() for parameter in trainable(request.model).values()]
    has_user_code = overrides(request.trainer, "optimizer")

    def update(member: Member, steps: NoisySteps) -> list[Tensor] | None:
        client, optimizer = Client(request, member), None
        with request.failures.of(member.id):
            optimizer = dp_optimizer(client, starts)
        if optimizer is None:
            return None
        data = reader(request.trainer, member.data)
        for step in range(steps.count):
            weights = [parameter.detach() for parameter in optimizer.parameters]
            rows = engine.compute_example_gradients(per_example, member, data, step, steps.batch(), weights)
            gradients = request.layout.split(steps.gradient(rows))
            if mu := request.trainer.proximal_mu:
                gradients = [with_proximal(*each, mu) for each in zip(gradients, weights, starts, strict=True)]
            try:
                with client.isolate() if has_user_code else nullcontext():
                    optimizer.step(gradients)
            except Exception as error:
                request.failures.handle(member.id, error)
                return None
        return [weight.detach() - start for weight, start in zip(optimizer.parameters, starts, strict=True)]

    for member in members:
        steps = charged.get(member.id)
        if steps and (delta := update(member, steps)) and (block := builder.add(delta, steps.size, member.id)):
            yield block
    if block := builder.flush():
        yield block


def dp_optimizer(client: Client, weights: list[Tensor]) -> ClientOptimizer:
    try:
        with client.isolate():
            optimizer = ClientOptimizer(client, weights)
    except NotBatchable as reason:
        raise SettingError(f"RecordDP gives an optimiser nothing but noised gradients, and {reason.reason}") from None
    if optimizer.has_other_parameters:
        raise SettingError(
            "the optimiser holds a parameter outside the model, whose gradient RecordDP would not clip; "
            "make it a parameter of the model"
        )
    return optimizer

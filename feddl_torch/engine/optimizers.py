"""The trainer's optimizer on the batched engine: in the graph for SGD and Adam, and otherwise one object per client."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feddl_torch import checks
from feddl_torch.engine.request import Client, NotBatchable
from feddl_torch.engine.tracing import Tracer
from feddl_torch.precision import at_least_float32
from feddl_torch.snapshot import Snapshot
from feddl_torch.trainer import overrides, own_optimizer
from feddl_torch.weights import copy_all, trainable


class UpdateRule(NamedTuple):
    """One parameter group of SGD, or of Adam if it has `betas`. The group's `lr` is an input of the step."""

    group: int = 0
    weight_decay: float = 0.0
    momentum: float = 0.0
    nesterov: bool = False
    betas: tuple[float, float] | None = None
    eps: float = 0.0
    decoupled_weight_decay: bool = False

    @property
    def moment_count(self) -> int:
        return 2 if self.betas else int(bool(self.momentum))

    def apply(self, weight: Tensor, gradient: Tensor, lr: Tensor, step: Tensor, *moments: Tensor) -> list[Tensor]:
        """The weight's change, followed by the new moments. `step` counts from 0, and `lr` is float64."""
        if self.weight_decay and not self.decoupled_weight_decay:
            gradient = gradient + weight * self.weight_decay
        if not self.betas:
            velocity = [moment * self.momentum + gradient for moment in moments]
            direction = gradient + velocity[0] * self.momentum if self.nesterov else (velocity or [gradient])[0]
            return [direction * (-lr).to(weight.dtype), *velocity]
        first = moments[0] * self.betas[0] + gradient * (1 - self.betas[0])
        second = moments[1] * self.betas[1] + gradient * gradient * (1 - self.betas[1])
        corrections = [1 - beta ** (step + 1).double() for beta in self.betas]
        change = first * (-lr / corrections[0]).to(weight.dtype)
        change = change / (second.sqrt() / corrections[1].sqrt().to(weight.dtype) + self.eps)
        if self.weight_decay and self.decoupled_weight_decay:
            change = change - weight * (lr * self.weight_decay).to(weight.dtype)
        return [change, first, second]


class OptimizerSpec(NamedTuple):
    """`rules` has an entry for each trainable parameter, or is `None` where each client needs a `ClientOptimizer`."""

    rules: tuple[UpdateRule | None, ...] | None
    proximal_mu: float = 0.0


def inspect_optimizer(tracer: Tracer) -> tuple[OptimizerSpec, list[float]]:
    """The round's optimizer, and each group's learning rate. With `Request.gradients`, the change is the gradient."""
    request, trainer = tracer.request, tracer.request.trainer
    parameter_count = len(request.layout.parameter_names)
    if request.gradients:
        return OptimizerSpec((UpdateRule(),) * parameter_count), [-1.0]
    if not overrides(trainer, "optimizer"):
        rule = UpdateRule(weight_decay=trainer.weight_decay, momentum=trainer.momentum)
        return OptimizerSpec((rule,) * parameter_count, trainer.proximal_mu), [request.learning_rate]
    parameters = list(map(tracer.create_fake, trainable(request.model).values()))
    try:
        with tracer.isolate_user_code():
            bound = tracer.bind_trainer(request.replica.reset())
            optimizer, recorder = _create_optimizer(bound, parameters, tracer)
    except NotBatchable:
        return OptimizerSpec(None, trainer.proximal_mu), []
    groups = optimizer.param_groups
    rules = [_describe_group(optimizer, index, group) for index, group in enumerate(groups)]
    by_id = {id(each): rule for rule, group in zip(rules, groups, strict=True) for each in group["params"]}
    if recorder or None in rules or not by_id.keys() <= set(map(id, parameters)) or request.replica.changed():
        return OptimizerSpec(None, trainer.proximal_mu), []
    spec = OptimizerSpec(tuple(by_id.get(id(each)) for each in parameters), trainer.proximal_mu)
    return spec, [group["lr"] for group in groups]


def _create_optimizer(trainer: Any, parameters: list[Tensor], tracer: Tracer) -> tuple[torch.optim.Optimizer, bool]:
    """The optimizer, and whether creating it ran any tensor operation."""
    recorder, created = tracer.create_recorder(), []
    for parameter in parameters:
        recorder.bind_read_only(parameter)
    recorder.call(lambda: created.append(_create_checked_optimizer(trainer, parameters)))
    return created[0], bool(recorder.builder.nodes)


def _create_checked_optimizer(trainer: Any, parameters: list[Tensor]) -> torch.optim.Optimizer:
    attributes = Snapshot([trainer])
    optimizer = own_optimizer(trainer, parameters)
    if checks.needs_closure(optimizer):
        raise NotBatchable("the optimiser evaluates the loss itself", "Use a first-order optimizer")
    hooked = (p._backward_hooks or p._post_accumulate_grad_hooks or not p.requires_grad for p in parameters)
    if attributes.changed() or any(hooked):
        raise NotBatchable("optimizer assigns to self, or hooks or freezes a parameter", "Use a step pre-hook")
    return optimizer


def _describe_group(optimizer: torch.optim.Optimizer, index: int, group: Mapping[str, Any]) -> UpdateRule | None:
    is_hooked = optimizer._optimizer_step_pre_hooks or optimizer._optimizer_step_post_hooks or "step" in vars(optimizer)
    if type(optimizer) not in (torch.optim.SGD, torch.optim.Adam, torch.optim.AdamW) or optimizer.state or is_hooked:
        return None
    if any(group.get(name) for name in ("amsgrad", "dampening", "maximize")) or isinstance(group["lr"], Tensor):
        return None
    return UpdateRule(index, **{name: group[name] for name in UpdateRule._fields[1:] if name in group})


class ClientOptimizer:
    """The trainer's own optimizer, on copies of one client's weights. Create and step it in `Client.isolate`."""

    def __init__(self, client: Client, weights: Sequence[Tensor]) -> None:
        self.parameters = [
            each.detach().to(at_least_float32(each.dtype), copy=True).requires_grad_() for each in weights
        ]
        self._optimizer = _create_checked_optimizer(client.trainer, self.parameters)
        if isinstance(self._optimizer, torch.optim.SparseAdam):
            raise NotBatchable("SparseAdam needs sparse gradients", "Use Adam")
        self.has_other_parameters = not checks.held_ids(self._optimizer) <= set(map(id, self.parameters))

    @torch.no_grad()
    def step(self, gradients: Sequence[Tensor | None]) -> None:
        """An optimizer may keep or change its gradients, and a fused one needs its parameters' layout, so copy them."""
        pairs = [(each, gradient) for each, gradient in zip(self.parameters, gradients, strict=True)]
        for parameter, gradient in pairs:
            parameter.grad = None if gradient is None else torch.empty_like(parameter)
        copy_all(*zip(*((each.grad, gradient) for each, gradient in pairs if gradient is not None), strict=True))
        self._optimizer.step()

"""The server's half of a round: release the reduced updates and apply them, wholly or not at all."""

import copy
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

from feddl_torch import checks
from feddl_torch.averaging import Average
from feddl_torch.errors import DivergenceError, SettingError, WarnOnce, warn
from feddl_torch.nests import to_device
from feddl_torch.privacy.adaptive import lasting_gain
from feddl_torch.privacy.integers import MeanCodec
from feddl_torch.privacy.plan import Plan, Roster
from feddl_torch.reducers import Reducer
from feddl_torch.tally import Tally
from feddl_torch.weights import Layout, Masters, all_finite, copy_all, named_tensors, plain_name, trainable

OptimizerFactory = Callable[[list[Tensor]], torch.optim.Optimizer]

_ABORTED = (
    "A round was aborted and left the model unchanged, as more clients dropped out than secure aggregation "
    "allows; raise its max_dropout or clients_per_round. Each record's `aborted` tells of later ones."
)
_SETTING = (int, float, tuple)
# Only to warn: a report cannot cover what an earlier run put into the same weights.
_trained_models: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()


@dataclass(frozen=True)
class ServerOptions:
    """What the server makes of released updates. All of it is post-processing."""

    optimizer: OptimizerFactory | None = None
    schedule: Callable[[int], float] | None = None
    average_decay: float | None = None

    def __post_init__(self) -> None:
        checks.optional_function("server_optimizer", self.optimizer, "lambda parameters: torch.optim.X(parameters)")
        checks.optional_function("server_schedule", self.schedule, "lambda round: factor")
        if self.average_decay is not None:
            object.__setattr__(self, "average_decay", checks.number("average_decay", self.average_decay, high=1))


class Server:
    """Owns the global model, its plan, the server optimiser and the average of the models."""

    def __init__(self, model: nn.Module, plan: Plan, options: ServerOptions) -> None:
        self.options = options
        self._average = None if options.average_decay is None else Average(options.average_decay)
        self.model = model
        self.plan = plan
        self.warn_once = WarnOnce()
        self._begun = self._resumed = False
        self._backup: list[Tensor] = []
        self._masters = Masters()
        self._parameters = list(trainable(model).values())
        self._dtypes = [parameter.dtype for parameter in self._parameters]
        # The optimiser gets aliases, so that the user's parameters never hold a gradient of ours.
        self._aliases = [self._masters.of(parameter).detach().requires_grad_() for parameter in self._parameters]
        self._optimizer = None
        if options.optimizer is not None:
            self._optimizer = self._checked(options.optimizer(list(self._aliases)))
        plan.server_gain = lasting_gain(self._optimizer)
        self.first_optimizer_settings = self.optimizer_settings()

    def _checked(self, optimizer: torch.optim.Optimizer) -> torch.optim.Optimizer:
        checks.instance("what server_optimizer returns", optimizer, torch.optim.Optimizer)
        if checks.held_ids(optimizer) != set(map(id, self._aliases)):
            raise SettingError("server_optimizer must optimise exactly the parameters that it is given")
        if checks.needs_closure(optimizer):
            raise SettingError(f"{type(optimizer).__name__} needs a loss, and the server has only updates")
        if self.options.schedule and not all("lr" in group for group in optimizer.param_groups):
            raise SettingError(f"server_schedule multiplies an optimiser's lr, and {type(optimizer).__name__} has none")
        return optimizer

    def step_size(self, round: int) -> float:
        """What the schedule multiplies this round's learning rate by."""
        schedule = self.options.schedule
        return 1.0 if schedule is None else checks.number(f"server_schedule({round})", schedule(round))

    def averaged_model(self) -> nn.Module:
        return self._average.as_model(self.model) if self._average else self.model

    @property
    def optimizer_name(self) -> str | None:
        return type(self._optimizer).__name__ if self._optimizer else None

    def optimizer_settings(self) -> list[dict[str, object]]:
        groups = self._optimizer.param_groups if self._optimizer else []
        return [{name: value for name, value in group.items() if isinstance(value, _SETTING)} for group in groups]

    @cached_property
    def _kept_names(self) -> list[str]:
        return Layout(self.model, buffers=True).names

    def _kept_tensors(self) -> dict[str, Tensor]:
        """The trainable parameters and the persistent buffers."""
        by_name = named_tensors(self.model)
        return {plain_name(name): by_name[name] for name in self._kept_names}

    def _precise(self, tensor: Tensor) -> Tensor:
        return self._masters.of(tensor) if tensor.is_floating_point() else tensor

    def _precise_tensors(self) -> dict[str, Tensor]:
        return {name: self._precise(tensor) for name, tensor in self._kept_tensors().items()}

    def state(self) -> dict[str, Any]:
        """All that the next round starts from. It is made of released values only."""
        denoiser, average = self.plan.denoiser, self._average
        return {
            "model": self._precise_tensors(),
            "average": average and {"count": average.count, "tensors": average.tensors},
            "optimizer": self._optimizer and self._optimizer.state_dict()["state"],
            "optimizer_settings": self.optimizer_settings(),
            "adaptive_norm": self.plan.adaptive and self.plan.adaptive._asdict(),
            "denoiser": denoiser and {"variance": denoiser.variance, "sums": denoiser.sums},
        }

    def load_state(self, state: Mapping[str, Any]) -> None:
        tensors = self._kept_tensors()
        copy_all([self._precise(tensor) for tensor in tensors.values()], [state["model"][name] for name in tensors])
        self._masters.write_back(tensors.values())
        if self._optimizer:
            groups = zip(self._optimizer.state_dict()["param_groups"], state["optimizer_settings"], strict=True)
            self._optimizer.load_state_dict({"state": state["optimizer"], "param_groups": [a | b for a, b in groups]})
            for alias, own in self._optimizer.state.items():
                # A fused optimiser takes its state to have its weights' memory layout.
                alike = [
                    name for name, value in own.items() if isinstance(value, Tensor) and value.shape == alias.shape
                ]
                own.update({n: torch.empty_like(alias, dtype=own[n].dtype).copy_(own[n]) for n in alike if alias.ndim})
        if self.plan.denoiser:
            self.plan.denoiser = replace(self.plan.denoiser, **to_device(state["denoiser"], self.plan.layout.device))
        if self.plan.adaptive:
            self.plan.adaptive = self.plan.adaptive._replace(**state["adaptive_norm"])
        if self._average and state.get("average"):
            self._average = replace(self._average, **to_device(state["average"], self.plan.layout.device))
        self._resumed = True
        _trained_models[id(self.model)] = self.model

    def begin_round(self, roster: Roster | None = None) -> None:
        """Charge a round."""
        current = list(trainable(self.model).values())
        moved = any(parameter.device != self.plan.layout.device for parameter in current)
        if (
            moved
            or list(map(id, current)) != list(map(id, self._parameters))
            or self._dtypes != [p.dtype for p in current]
        ):
            raise SettingError("the model's trainable parameters, dtype or device changed; start a new run for it")
        if not self._begun:
            for concern in self.plan.concerns():
                warn(concern)
            if self.plan.private and not self._resumed and id(self.model) in _trained_models:
                warn("Another run has trained this model. This run's epsilon does not cover what that one learned.")
            self._begun = True
        self.plan.charge(roster)

    def release(self, reducer: Reducer, tally: Tally) -> Tensor:
        """The round's flat update and any further columns, as they may be published."""
        if tally.left_out:
            what = "An update or an example's gradient" if self.plan.per_example else "An update"
            limit = (
                f" A secure sum of unclipped updates takes norms below {MeanCodec.LIMIT:g}."
                if self.plan.sum_terms
                else ""
            )
            self.warn_once("diverged", f"{what} with NaN, infinite or overflowing values was left out.{limit}")
        return self.plan.release(reducer)

    @contextmanager
    def applying(self, released: Tensor | None, round: int) -> Iterator[dict[str, float]]:
        """Apply a release, or `None` of an aborted round, and yield its private metrics.

        If that or the `with` body raises, undo it. The charge stays.
        """
        if released is None:
            self.warn_once("aborted", _ABORTED)
            yield {}
            return
        by_name = named_tensors(self.model)
        tensors = [by_name[name] for name in self.plan.layout.names]
        precise = [self._precise(tensor) for tensor in tensors]
        with self._undone_on_failure(precise, tensors):
            update, private_metrics = self.plan.post_process(released)
            self._apply(self.plan.layout.split(update), precise, self.step_size(round))
            self._masters.write_back(tensors)
            if not all_finite(self._parameters):
                raise DivergenceError("the round was undone, as it made weights NaN or infinite; lower the server's lr")
            self._average = self._average and self._average.including(self._precise_tensors())
            yield private_metrics
        _trained_models[id(self.model)] = self.model

    @contextmanager
    def _undone_on_failure(self, precise: list[Tensor], tensors: list[Tensor]) -> Iterator[None]:
        self._backup = self._backup or [torch.empty_like(tensor) for tensor in precise]
        copy_all(self._backup, precise)
        remembered = self.plan.denoiser, self.plan.adaptive, self._average
        optimizer_state = self._optimizer and copy.deepcopy(self._optimizer.state_dict())
        try:
            yield
        except BaseException:
            copy_all(precise, self._backup)
            self._masters.write_back(tensors)
            self.plan.denoiser, self.plan.adaptive, self._average = remembered
            if self._optimizer and optimizer_state:
                self._optimizer.load_state_dict(optimizer_state)
            raise

    @torch.no_grad()
    def _apply(self, deltas: list[Tensor], tensors: list[Tensor], step_size: float) -> None:
        optimised = 0
        if self._optimizer is not None:
            optimised = len(self._aliases)
            for alias, tensor, delta in zip(self._aliases, tensors, deltas, strict=False):
                alias.data = tensor.data
                same_form = delta.stride() == tensor.stride() and delta.dtype == tensor.dtype
                alias.grad = delta.neg_() if same_form else torch.empty_like(tensor).copy_(delta).neg_()
            with _rates_scaled(self._optimizer, step_size):
                self._optimizer.step()
            self._optimizer.zero_grad()
        elif step_size != 1:
            torch._foreach_mul_(deltas[: len(self._aliases)], step_size)
        pairs = list(zip(tensors[optimised:], deltas[optimised:], strict=True))
        if floats := [pair for pair in pairs if pair[0].is_floating_point()]:
            torch._foreach_add_([tensor for tensor, _ in floats], [delta for _, delta in floats])
        for tensor, delta in pairs:
            if not tensor.is_floating_point():
                tensor.copy_(tensor.long() + delta.round().long())


@contextmanager
def _rates_scaled(optimizer: torch.optim.Optimizer, factor: float) -> Iterator[None]:
    """Between steps the optimiser has its own rates, so a checkpoint needs nothing of the schedule."""
    rates = [(group, group["lr"]) for group in optimizer.param_groups if factor != 1]
    try:
        for group, rate in rates:
            group["lr"] = rate * factor
        yield
    finally:
        for group, rate in rates:
            group["lr"] = rate

"""Every check that can be made before a round is charged."""

from dataclasses import fields, replace
from functools import partial

from feddl_torch.data.reader import Data
from feddl_torch.engine.dispatch import Engine
from feddl_torch.engine.request import Request
from feddl_torch.engine.widths import Population
from feddl_torch.errors import SettingError
from feddl_torch.evaluation import evaluate_public
from feddl_torch.federation.base import Federation
from feddl_torch.participant.fitness import refuse_own_loop
from feddl_torch.server import Server
from feddl_torch.trainer import ClientTrainer, learning_rate, overrides, validate
from feddl_torch.weights import model_tensors


class Preflight:
    def __init__(self, federation: Federation, engine: Engine, test_data: Data | None) -> None:
        self._federation, self._engine, self._test_data = federation, engine, test_data
        self._fit_for_dp = False

    def agreed(self, request: Request, server: Server, population: Population) -> Request:
        """The request that every process will work on, once each has found no fault with its own."""
        with self._federation.all_or_none():
            self._check(request, server, population)
        return self._federation.agree(request, lambda own: self._settings_text(own, server))

    def _check(self, request: Request, server: Server, population: Population) -> None:
        plan = server.plan
        validate(request.trainer)
        learning_rate(request.trainer, request.round)
        server.step_size(request.round)
        if plan.per_example:
            refuse_own_loop(request)
        if plan.settings and plan.settings.train_loss:
            for method in filter(partial(overrides, request.trainer), ("train", "delta")):
                raise SettingError(
                    f"train_loss is that of the default training loop, which the trainer's own `{method}` replaces; "
                    "override `loss` instead, or leave train_loss out"
                )
        self._engine.begin_round(replace(request, gradients=plan.per_example), population)
        if plan.private and not self._fit_for_dp:
            self._federation.refuse_unfit_for_dp(request, per_example=plan.per_example)
            if self._test_data is not None:
                # A fault in evaluation would otherwise show only after rounds that cannot be paid for again.
                evaluate_public(request, self._test_data)
            self._fit_for_dp = True

    def _settings_text(self, request: Request, server: Server) -> str:
        """What the ranks of one job must have in common."""
        trainer, plan = request.trainer, server.plan
        settings = (
            (request.round, request.tally.diagnostics, self._federation.dropout_rate),
            plan.settings and (plan.settings, plan.settings.seed is None),
            vars(plan.shape) | {"aggregation": plan.shape.aggregation is not None, "listed_sizes": None},
            (request.layout.names, [(tensor.shape, tensor.dtype) for tensor in model_tensors(request.model)]),
            (type(trainer).__name__, learning_rate(trainer, request.round)),
            [getattr(trainer, field.name) for field in fields(ClientTrainer) if field.name != "lr"],
            (server.optimizer_settings(), server.step_size(request.round), server.options.average_decay),
        )
        return repr(settings)

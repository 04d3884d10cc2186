"""The server alone, for users who run their own clients."""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from torch import Tensor, nn

from feddl_torch import checks
from feddl_torch.blocks import MOST_ROWS, BlockBuilder, dense_block
from feddl_torch.errors import SettingError
from feddl_torch.privacy.figures import ClippedRows
from feddl_torch.privacy.modes import make_plan
from feddl_torch.privacy.plan import RunShape
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.settings import CentralDP, Privacy
from feddl_torch.reducers import Reducer
from feddl_torch.server import OptimizerFactory, Server, ServerOptions
from feddl_torch.tally import Tally


class Aggregator:
    """FedAvg with optional clipping and noise: `add` each client's update, then `step`.

    It cannot know how clients were drawn, so its epsilon claims no amplification by sampling. That epsilon
    holds if each client adds at most one update a round.

    Args:
        model: The global model, which `step` changes in place.
        privacy: No DP by default.
        clients_per_round: The fixed divisor of the sum. Needed with `clip="client"`.
        rounds: The rounds to spread a budget over. Needed with `epsilon=`.
        server_optimizer: `lambda parameters: torch.optim.X(parameters, ...)`, fed the negated mean update.
        server_schedule: A function of the step, counted from 1, that multiplies the server's learning rate.
        average_decay: Keep an average of the steps' models, each weighing this much of the next.
    """

    __slots__ = ("_builder", "_private_metrics", "_reducer", "_server", "_steps", "_tally")

    def __init__(
        self,
        model: nn.Module,
        *,
        privacy: CentralDP | None = None,
        clients_per_round: int | None = None,
        rounds: int | None = None,
        server_optimizer: OptimizerFactory | None = None,
        server_schedule: Callable[[int], float] | None = None,
        average_decay: float | None = None,
    ) -> None:
        if isinstance(privacy, Privacy) and not isinstance(privacy, CentralDP):
            raise SettingError(f"{type(privacy).__name__} does its work on the clients, so it needs a Session")
        shape = RunShape(
            clients_per_round=checks.optional_integer("clients_per_round", clients_per_round),
            rounds=checks.optional_integer("rounds", rounds),
        )
        options = ServerOptions(server_optimizer, server_schedule, average_decay)
        self._server, self._steps = Server(model, make_plan(model, shape, privacy), options), 0
        self._builder = BlockBuilder(self._server.plan.layout)
        self._reducer: Reducer | None = None
        self._private_metrics: dict[str, float] = {}

    @property
    def model(self) -> nn.Module:
        return self._server.model

    @property
    def averaged_model(self) -> nn.Module:
        """Under `average_decay` a copy with the average, and otherwise `model`."""
        return self._server.averaged_model()

    @property
    def epsilon(self) -> float:
        """The epsilon spent so far, a round in progress included. Infinite without DP."""
        return self._server.plan.epsilon

    @property
    def private_metrics(self) -> dict[str, float]:
        """The last step's noised figures, as in a `RoundRecord`."""
        return dict(self._private_metrics)

    def privacy_report(self) -> PrivacyReport:
        return self._server.plan.report()

    def add(self, delta: Mapping[str, Tensor], weight: float = 1.0, *, loss: float | Tensor | None = None) -> None:
        """Take one client's `{name: new - old}`. The tensors are not changed or kept.

        An update that is not finite or does not fit the model is left out with a warning. A weight of zero
        leaves it out too; under `clip="client"` all other weights count the same. Give the client's `loss`
        exactly if the privacy settings have `train_loss`.
        """
        # The general check costs a tenth of a small model's whole call.
        if not (type(weight) is float and 0 <= weight < math.inf):
            weight = checks.number("weight", weight.item() if isinstance(weight, Tensor) else weight)
        losses = self._checked_losses(None if loss is None else [loss], 1)
        reducer = self._round()
        try:
            tensors = self._server.plan.layout.arrange(delta)
        except SettingError as error:
            self._server.warn_once("misfit", f"An update was left out: {error}.")
            return
        if weight:
            _add_losses(reducer, losses)
            if block := self._builder.add(tensors, weight):
                reducer.add(block)

    def add_stacked(
        self,
        deltas: Mapping[str, Tensor],
        weights: Sequence[float] | Tensor,
        *,
        losses: Sequence[float] | Tensor | None = None,
    ) -> None:
        """Take one update for each weight, stacked along a new first axis. It is `add` without the calls and copies.

        A stack that does not fit the model is refused whole.
        """
        values = weights.tolist() if isinstance(weights, Tensor) else weights
        checked = [checks.number("each weight", weight, exclusive=True) for weight in values]
        layout = self._server.plan.layout
        try:
            tensors = layout.arrange(deltas, len(checked))
        except SettingError as error:
            raise SettingError(f"the stack of {len(checked)} updates was refused: {error}") from None
        checked_losses = self._checked_losses(losses, len(checked))
        reducer = self._round()
        _add_losses(reducer, checked_losses)
        for start in range(0, len(checked), MOST_ROWS):
            rows = slice(start, start + MOST_ROWS)
            reducer.add(dense_block(layout, [tensor[rows] for tensor in tensors], checked[rows]))

    def step(self) -> None:
        """End the round and update the model. Under DP a round without updates still adds noise and is charged."""
        reducer, self._reducer = self._round(), None
        if block := self._builder.flush():
            reducer.add(block)
        with self._server.applying(self._server.release(reducer, self._tally), self._steps + 1) as private_metrics:
            self._steps, self._private_metrics = self._steps + 1, private_metrics

    def _checked_losses(self, losses: Sequence[float | Tensor] | Tensor | None, count: int) -> list[float]:
        plan = self._server.plan
        if (losses is None) == bool(plan.settings and plan.settings.train_loss):
            raise SettingError("give each client's loss if the privacy settings have train_loss, and not otherwise")
        if losses is None:
            return []
        with suppress(TypeError, ValueError, RuntimeError):
            values = [float(loss.detach() if isinstance(loss, Tensor) else loss) for loss in losses]
            if len(values) == count:
                return values
        raise SettingError("each update needs one number as its loss")

    def _round(self) -> Reducer:
        if self._reducer is None:
            self._server.step_size(self._steps + 1)
            self._server.begin_round()
            self._tally = Tally(self._server.plan.layout.device)
            self._reducer = self._server.plan.collection(self._tally, (), None).reducer
        return self._reducer


def _add_losses(reducer: Reducer, losses: list[float]) -> None:
    if losses:
        assert isinstance(reducer, ClippedRows)
        reducer.add_losses(losses)

"""One client's complete training step as a graph: the trace, the optimizer, and the updates of the slot's state."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feddl_torch.engine.graph import Node, Trace, Value, remove_dead_nodes, remove_duplicate_nodes
from feddl_torch.engine.optimizers import OptimizerSpec
from feddl_torch.engine.parameters import StoredParameter, accumulate, assign, mark_exact
from feddl_torch.engine.recorder import Recorder
from feddl_torch.engine.rewriting import Rewriter
from feddl_torch.precision import at_least_float32

LOSS_SUM = "/loss"
_copy = mark_exact(lambda tensor: tensor.clone())
_intersect = mark_exact(lambda state, value: state.logical_and_(value))


class StateField(NamedTuple):
    """`initial` is a number, the name of a model tensor, or `None` if each step overwrites the field."""

    value: Value
    initial: int | str | None


class StepBuilder(Rewriter):
    """Builds the step on construction.

    Args:
        buffer_names: The buffers of which each slot has a copy.

    Attributes:
        index: The number of steps that the client has taken.
        weights: The global values of the trainable parameters, in float32 or wider.
        passed: For each check of the trace, whether it has held in all of the client's steps.
    """

    def __init__(
        self,
        recorder: Recorder,
        trace: Trace,
        parameters: Sequence[StoredParameter],
        optimizer: OptimizerSpec,
        buffer_names: Sequence[str],
    ) -> None:
        super().__init__(recorder)
        self.call, self.convert = recorder.call, recorder.builder.convert
        self.trace, self.parameters, self.optimizer = trace, parameters, optimizer
        self.state: dict[str, StateField] = {}
        self.index, self.passed = Value((), torch.int64), Value((len(trace.checks),), torch.bool)
        self.learning_rates = {rule.group: Value((), torch.float64) for rule in optimizer.rules or () if rule}
        self.weights = {each.name: Value(each.value.shape, at_least_float32(each.value.dtype)) for each in parameters}
        self._updates: list[Node] = []
        self._by_value = {parameter.value: parameter for parameter in parameters}

        for parameter in parameters:
            self.values[parameter.value] = self.convert(parameter.declare(self), parameter.value)
        for name in buffer_names:
            self.values[trace.tensors[name]] = self.add_state(name, trace.tensors[name], initial=name)
        step = self.rewrite(trace, self._rewrite_use)
        for parameter in parameters:
            parameter.update(self)
        for name, value in step.buffers.items():
            self.add_update(assign, self.state[name].value, value)
        loss_sum = self.add_state(LOSS_SUM, Value((), torch.float32))
        self.add_update(accumulate, loss_sum, self.convert(step.loss, loss_sum))
        if step.checks:
            self.add_update(_intersect, self.passed, self.call(_reduce_all, *(each.condition for each in step.checks)))
        self.nodes = remove_duplicate_nodes(remove_dead_nodes([*recorder.builder.nodes, *self._updates], ()))

    def add_state(self, name: str, like: Value, initial: int | str | None = 0) -> Value:
        self.state[name] = StateField(Value.like(like), initial)
        return self.state[name].value

    def add_update(
        self, function: Callable[..., Tensor], state: Value, *args: Value, reads: Value | None = None
    ) -> None:
        """Updates run last. Operands that are views of the state are copied first, except the one that it `reads`."""
        fields = {field.value for field in self.state.values()} - {reads}
        operands = [
            self.recorder.builder.add(_copy, {"tensor": each}, each) if each.get_view_source() in fields else each
            for each in args
        ]
        arguments = {str(index): operand for index, operand in enumerate([state, *operands])}
        self._updates.append(Node(function, arguments, [Value.like(state)], mutates=True))

    def _rewrite_use(self, node: Node, arguments: dict[str, Any]) -> Value | None:
        parameters = filter(None, (self._by_value.get(value.get_view_source()) for value in node.inputs))
        return next(filter(None, (parameter.rewrite_use(self, node, arguments) for parameter in parameters)), None)


def _reduce_all(*conditions: Tensor) -> Tensor:
    return torch.cat([condition.reshape(1, -1).all(1) for condition in conditions])

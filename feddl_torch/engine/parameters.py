"""How a slot stores one parameter: as a copy, as its change alone, as low-rank factors, or as changed table rows."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from feddl_torch.blocks import LARGE, Dense, Factored, Part, TableRows
from feddl_torch.engine.graph import Node, Trace, Value, aten, remove_dead_nodes
from feddl_torch.engine.optimizers import OptimizerSpec, UpdateRule
from feddl_torch.engine.rules import add_rows
from feddl_torch.precision import at_least_float32
from feddl_torch.trainer import with_proximal

if TYPE_CHECKING:
    from feddl_torch.engine.step import StepBuilder

_MAX_FACTORED_FRACTION = 0.7


def mark_exact[Function: Callable[..., Any]](function: Function) -> Function:
    vars(function)["is_exact"] = True
    return function


# The updates of a slot's state. Like rules, they take tensors with a leading slot axis.
assign = mark_exact(lambda state, value: state.copy_(value))
accumulate = mark_exact(lambda state, value: state.add_(value))


@mark_exact
def _assign_step(state: Tensor, step: Tensor, value: Tensor) -> Tensor:
    if state.shape[1] == 1:
        return state.copy_(value[:, None])
    if state.is_cuda:
        # Its deterministic index_put_ would sort the indices and copy the state twice.
        is_current = torch.arange(state.shape[1], device=state.device) == step[:, None]
        return torch.where(is_current[..., None, None], value[:, None], state, out=state)
    return state.index_put_((torch.arange(len(state)), step), value)


def _accumulate_product(state: Tensor, left: Tensor, right: Tensor) -> Tensor:
    state.flatten(2).baddbmm_(left.mT.expand(len(state), -1, -1), right.expand(len(state), -1, -1))
    return state


@mark_exact
def _assign_positions(positions: Tensor, indices: Tensor, candidates: Tensor) -> Tensor:
    return positions.scatter_reduce_(1, indices.expand_as(candidates), candidates, "amin")


def _accumulate_rows(changes: Tensor, positions: Tensor, indices: Tensor, rows: Tensor) -> Tensor:
    return add_rows(changes, positions.gather(1, indices.expand(len(positions), -1)), rows)


class Term(NamedTuple):
    """A summand `first @ second` of a gradient, or its transpose."""

    first: Value
    second: Value
    is_transposed: bool


def _find_summands(value: Value) -> list[Value]:
    pending, summands = [value], []
    while pending:
        node = (value := pending.pop()).producer
        is_sum = node and node.op is aten.add.Tensor and node.arguments["alpha"] == 1
        if node and is_sum and [operand.shape for operand in node.inputs] == [value.shape] * 2:
            pending += node.inputs
        else:
            summands.append(value)
    return summands


def _find_matrix(value: Value) -> tuple[Value, bool]:
    """The tensor beneath reshapes that keep the first axis and beneath a transpose, and whether there was one."""
    is_transposed = False
    while node := value.producer:
        if node.op is aten.permute.default and len(value.shape) == 2:
            is_transposed = not is_transposed
        elif node.op is not aten.view.default or node.inputs[0].shape[:1] != value.shape[:1]:
            break
        value = node.inputs[0]
    return value, is_transposed


def _find_terms(gradient: Value) -> list[Term]:
    """The gradient as a sum of matrix products, or an empty list."""
    terms = []
    for matrix, is_transposed in map(_find_matrix, _find_summands(gradient)):
        if not (matrix.producer and matrix.producer.op is aten.mm.default):
            return []
        terms.append(Term(matrix.producer.inputs[0], matrix.producer.inputs[1], is_transposed))
    return terms


@dataclass
class StoredParameter:
    """A copy for each slot. With `terms`, plain SGD adds their product without forming the gradient."""

    name: str
    value: Value
    gradient: Value | None
    rule: UpdateRule | None
    terms: list[Term] = field(default_factory=list)

    @property
    def sources(self) -> list[Value | None]:
        """The values of the trace that `update` reads."""
        return [value for term in self.terms for value in term[:2]] or [self.gradient]

    @property
    def state_size(self) -> int:
        return math.prod(self.value.shape) * (1 + (self.rule.moment_count if self.rule else 0))

    @property
    def _master(self) -> Value:
        return Value(self.value.shape, at_least_float32(self.value.dtype))

    def declare(self, step: StepBuilder) -> Value:
        """Add the slot's state, and return what the model reads."""
        self._state = step.add_state(self.name, self._master, initial=self.name)
        count = self.rule.moment_count if self.rule else 0
        self._moments = [step.add_state(f"{self.name}/moment{index}", self._master) for index in range(count)]
        if step.optimizer.rules is None:
            self._moments = [step.add_state(f"{self.name}/gradient", self._master)]
        return self._state

    def rewrite_use(self, step: StepBuilder, node: Node, arguments: dict[str, Any]) -> Value | None:
        """A replacement for a node that reads the parameter."""
        return None

    def update(self, step: StepBuilder) -> None:
        if self.terms:
            step.add_update(_accumulate_product, self._state, *self._compute_factors(step))
        elif (gradient := self._compute_gradient(step, self._state)) and step.optimizer.rules is None:
            step.add_update(assign, self._moments[0], gradient)
        elif gradient and self.rule:
            lr = step.learning_rates[self.rule.group]
            change, *moments = step.call(self.rule.apply, self._state, gradient, lr, step.index, *self._moments)
            step.add_update(accumulate, self._state, change)
            for state, moment in zip(self._moments, moments, strict=True):
                step.add_update(assign, state, moment)

    def _compute_gradient(self, step: StepBuilder, weight: Value) -> Any:
        gradient = self.gradient and step.convert(step.get_value(self.gradient), self._master)
        if mu := step.optimizer.proximal_mu:
            return step.call(with_proximal, gradient, weight, step.weights[self.name], mu)
        return gradient

    def _compute_factors(self, step: StepBuilder) -> Sequence[Value]:
        """The step's change is `left.T @ right`."""

        def concatenate(lr: Tensor, *terms: tuple[Tensor, Tensor, bool]) -> tuple[Tensor, Tensor]:
            pairs = [
                (second, first.T) if is_transposed else (first.T, second) for first, second, is_transposed in terms
            ]
            left, right = (torch.cat(factors).to(self._master.dtype) for factors in zip(*pairs, strict=True))
            scale = (-lr).to(left.dtype)
            return (left * scale, right) if left.numel() <= right.numel() else (left, right * scale)

        assert self.rule
        terms = [(step.get_value(first), step.get_value(second), flag) for first, second, flag in self.terms]
        factors: Sequence[Value] = step.call(concatenate, step.learning_rates[self.rule.group], *terms)
        return factors

    def extract(self, state: Mapping[str, Tensor], start: Tensor, dtype: torch.dtype) -> Part:
        """The changes of finished clients, from their rows of the state, which it may overwrite."""
        return Dense(state[self.name].sub_(start).reshape(len(state[self.name]), -1).to(dtype))


class SharedParameter(StoredParameter):
    """Clients that take one step all read the global value, and store only their change."""

    def declare(self, step: StepBuilder) -> Value:
        self._state = step.add_state(self.name, self._master, initial=None if self.gradient and self.rule else 0)
        return step.weights[self.name]

    def update(self, step: StepBuilder) -> None:
        if self.rule and (self.gradient or step.optimizer.proximal_mu):
            rule, source = self.rule, self.gradient and step.get_value(self.gradient)
            gradient = step.convert(source, self._master) if source else step.recorder.builder.add_full(self._master, 0)
            moments = [step.call(torch.zeros_like, gradient)] * rule.moment_count
            arguments = step.weights[self.name], gradient, step.learning_rates[rule.group], step.index, *moments
            step.add_update(assign, self._state, step.call(rule.apply, *arguments)[0])

    def extract(self, state: Mapping[str, Tensor], start: Tensor, dtype: torch.dtype) -> Part:
        return Dense(state[self.name].reshape(len(state[self.name]), -1).to(dtype))


@dataclass
class LowRankParameter(StoredParameter):
    """A linear map that clients share, each with the inputs and output gradients of its own steps."""

    step_count: int = 1

    @property
    def _shapes(self) -> list[tuple[int, int, int]]:
        rank = sum(term.second.shape[0] for term in self.terms)
        return [(self.step_count, rank, size) for size in (self.value.shape[0], math.prod(self.value.shape[1:]))]

    @property
    def state_size(self) -> int:
        return sum(map(math.prod, self._shapes))

    def declare(self, step: StepBuilder) -> Value:
        initial = 0 if self.step_count > 1 else None
        self._factors = [
            step.add_state(f"{self.name}/{side}", Value(shape, self._master.dtype), initial=initial)
            for side, shape in zip(("left", "right"), self._shapes, strict=True)
        ]
        return step.weights[self.name]

    def rewrite_use(self, step: StepBuilder, node: Node, arguments: dict[str, Any]) -> Value | None:
        def multiply(inputs: Tensor, matrix: Tensor, *factors: Tensor) -> Tensor:
            # No step reads the last step's factors.
            first, second = (factor[:-1].flatten(0, 1) for factor in factors)
            return inputs @ matrix + (inputs @ first.T) @ second

        if self.step_count == 1 or node.op is not aten.mm.default:
            return None
        factors = self._factors[::-1] if _find_matrix(node.inputs[1])[1] else self._factors
        result: Value = step.call(multiply, *arguments.values(), *factors)
        return result

    def update(self, step: StepBuilder) -> None:
        for state, factor in zip(self._factors, self._compute_factors(step), strict=True):
            step.add_update(_assign_step, state, step.index, factor)

    def extract(self, state: Mapping[str, Tensor], start: Tensor, dtype: torch.dtype) -> Part:
        return Factored(*(state[f"{self.name}/{side}"].flatten(1, 2).to(dtype) for side in ("left", "right")))


@dataclass
class SparseTable(StoredParameter):
    """An embedding table that clients share. A slot maps each row that it has read to a position in its changes."""

    step_count: int = 1
    lookups: list[Node] = field(default_factory=list)

    @property
    def sources(self) -> list[Value | None]:
        return [value for node in self.lookups for value in node.inputs]

    @property
    def _capacity(self) -> int:
        """The position at this index stays zero, for rows that have not been read."""
        return self.step_count * sum(math.prod(node.inputs[1].shape) for node in self.lookups)

    @property
    def state_size(self) -> int:
        return self._capacity * self.value.shape[1] + 2 * self.value.shape[0]

    def declare(self, step: StepBuilder) -> Value:
        row_count, size = self.value.shape
        self._positions = step.add_state(f"{self.name}/positions", Value((row_count,), torch.int64), self._capacity)
        self._changes = step.add_state(self.name, Value((self._capacity + 1, size), self._master.dtype))
        return step.weights[self.name]

    def rewrite_use(self, step: StepBuilder, node: Node, arguments: dict[str, Any]) -> Value | None:
        def look_up(table: Tensor, indices: Tensor, positions: Tensor, changes: Tensor) -> Tensor:
            rows = F.embedding(positions.gather(0, indices.flatten().long()), changes)
            return F.embedding(indices, table) + rows.view(*indices.shape, -1)

        operands = *list(arguments.values())[:2], self._positions, self._changes
        return step.call(look_up, *operands) if self.step_count > 1 else None

    def update(self, step: StepBuilder) -> None:
        def flatten(lr: Tensor, index: Tensor, *lookups: tuple[Tensor, Tensor, int]) -> tuple[Tensor, ...]:
            indices = torch.cat([indices.flatten().long() for _, indices, _ in lookups])
            scales = torch.cat([indices.flatten() != padding for _, indices, padding in lookups])
            rows = torch.cat([gradient.reshape(-1, gradient.shape[-1]) for gradient, _, _ in lookups])
            rows = rows.to(self._master.dtype) * (scales * -lr).to(self._master.dtype)[:, None]
            return indices, torch.arange(len(indices), device=index.device) + index * len(indices), rows

        assert self.rule
        lookups = [(*map(step.get_value, node.inputs), node.arguments["padding_idx"]) for node in self.lookups]
        indices, candidates, rows = step.call(flatten, step.learning_rates[self.rule.group], step.index, *lookups)
        step.add_update(_assign_positions, self._positions, indices, candidates)
        step.add_update(_accumulate_rows, self._changes, self._positions, indices, rows, reads=self._positions)

    def extract(self, state: Mapping[str, Tensor], start: Tensor, dtype: torch.dtype) -> Part:
        positions = state[f"{self.name}/positions"]
        owners, rows = (positions != self._capacity).nonzero(as_tuple=True)
        changes = state[self.name][owners, positions[owners, rows]]
        return TableRows(len(positions), len(start), owners, rows, changes.to(dtype))


def plan_parameters(
    trace: Trace, names: Sequence[str], optimizer: OptimizerSpec, step_count: int | None
) -> list[StoredParameter]:
    """The cheapest storage of each parameter for clients of at most `step_count` steps. With `None`, plain copies."""
    parameters = []
    for name, rule in zip(names, optimizer.rules or [None] * len(names), strict=True):
        is_single_step = step_count == 1 and optimizer.rules is not None
        fields = name, trace.tensors[name], trace.gradients.get(name), rule
        parameters.append(parameter := (SharedParameter if is_single_step else StoredParameter)(*fields))
        # Momentum and the proximal term are zero in the first step.
        is_plain = rule and rule._replace(group=0, momentum=0 if is_single_step else rule.momentum) == UpdateRule()
        is_plain = is_plain and (is_single_step or not optimizer.proximal_mu)
        if not (is_plain and parameter.gradient and math.prod(parameter.value.shape) >= LARGE):
            continue
        terms, lookups = _find_terms(parameter.gradient), _find_lookups(parameter.gradient)
        if not is_single_step:
            parameter.terms = terms
        # After its first step, a 16-bit model reads rounded master weights, which factors cannot give.
        if step_count and (terms or lookups) and (is_single_step or parameter.value.dtype.itemsize > 2):
            compact = (
                LowRankParameter(*fields, terms, step_count) if terms else SparseTable(*fields, [], step_count, lookups)
            )
            is_smaller = compact.state_size <= _MAX_FACTORED_FRACTION * math.prod(parameter.value.shape)
            if is_smaller and (
                is_single_step or _is_only_read_by(trace, parameter.value, aten.mm if terms else aten.embedding)
            ):
                parameters[-1] = compact
    return parameters


def _find_lookups(gradient: Value) -> list[Node]:
    nodes = [summand.producer for summand in _find_summands(gradient)]
    lookups = [node for node in nodes if node and node.op is aten.embedding_dense_backward.default]
    is_sparse = len(lookups) == len(nodes) and not any(node.arguments["scale_grad_by_freq"] for node in lookups)
    return lookups if is_sparse else []


def _is_only_read_by(trace: Trace, parameter: Value, packet: Any) -> bool:
    """Whether every use of the parameter is one that `rewrite_use` replaces."""
    matrix_shape = sorted((parameter.shape[0], math.prod(parameter.shape[1:])))
    aliases = {parameter}
    for node in trace.nodes:
        positions = [index for index, value in enumerate(node.inputs) if value in aliases]
        if not positions:
            continue
        if (
            packet is aten.mm
            and _find_matrix(node.output)[0] is parameter
            and sorted(node.output.shape) == matrix_shape
        ):
            aliases.add(node.output)
        elif node.op is not packet.default or positions != [int(packet is aten.mm)]:
            return False
    return aliases.isdisjoint(trace.outputs)


def get_live_nodes(trace: Trace, parameters: Sequence[StoredParameter]) -> list[Node]:
    sources = (value for parameter in parameters for value in parameter.sources)
    return remove_dead_nodes(trace.nodes, [trace.loss, *trace.buffers.values(), *sources])

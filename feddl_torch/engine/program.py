"""A graph, vectorized over a fixed number of slots and bound to its input tensors."""

import warnings
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor

from feddl_torch.engine.graph import Node, Value, get_schema, map_arguments, to_list
from feddl_torch.engine.probe import describe_layout, is_slot_invariant
from feddl_torch.engine.request import NotBatchable, raise_if_out_of_memory
from feddl_torch.engine.rules import Rule, get_rules, is_exact
from feddl_torch.errors import one_line

# The index of the first rule that passed the probe. It is a function of the key, so sessions can share it.
_RULE_INDICES: dict[Hashable, int] = {}


def get_kernel_settings() -> Hashable:
    """The global settings that select kernels."""
    backends: Any = torch.backends
    precisions = (backends.cuda.matmul, backends.cudnn.conv, backends.mkldnn.matmul, backends.mkldnn.conv)
    libraries = backends.cudnn.enabled, backends.mkldnn.enabled
    return torch.get_num_threads(), *libraries, *(setting.fp32_precision for setting in precisions)


@contextmanager
def replay_mode(device: torch.device) -> Iterator[None]:
    """No autograd and no autocast, which the trace already includes, and only deterministic kernels."""
    cudnn, state = torch.backends.cudnn, torch._C
    algorithms = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    previous = cudnn.benchmark, state._get_deterministic_fill_uninitialized_memory()
    # The public function also imports Inductor, which takes a second. The probe judges kernels that would warn.
    state._set_deterministic_algorithms(True, warn_only=True)
    state._set_deterministic_fill_uninitialized_memory(False)
    cudnn.benchmark = False
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False), warnings.catch_warnings(action="ignore"):
            yield
    finally:
        state._set_deterministic_algorithms(algorithms[0], warn_only=algorithms[1])
        state._set_deterministic_fill_uninitialized_memory(previous[1])
        cudnn.benchmark = previous[0]


class Call:
    """A node with its rule. It takes the node's input tensors in order."""

    def __init__(self, node: Node, rule: Rule, device: torch.device) -> None:
        arguments = node.arguments | ({"device": device} if "device" in node.arguments else {})
        count = get_schema(node.op)[1] if hasattr(node.op, "_schema") else len(arguments)
        self.node, self._rule, self._args = node, rule, list(arguments.values())[:count]
        self._kwargs = {name: value for name, value in list(arguments.items())[count:] if value is not None}
        self._positions = [index for index, item in enumerate(self._args) if type(item) is Value]
        self._has_lists = len(self._positions) < len(node.inputs)

    def __call__(self, tensors: Sequence[Tensor]) -> Any:
        if self._has_lists:
            remaining = iter(tensors)
            args = list(map_arguments(lambda _: next(remaining), {"": self._args})[""])
        else:
            args = self._args.copy()
            for position, tensor in zip(self._positions, tensors, strict=True):
                args[position] = tensor
        return self._rule(*args, **self._kwargs)


class Instruction(NamedTuple):
    """`released` are the values that no later instruction reads."""

    call: Callable[[Sequence[Tensor]], Any]
    sources: list[Value]
    targets: Sequence[Value | None]
    released: list[Value]


def execute(instructions: Sequence[Instruction], tensors: dict[Any, Tensor]) -> dict[Any, Tensor]:
    for call, sources, targets, released in instructions:
        result = call([tensors[value] for value in sources])
        if isinstance(result, Tensor):
            tensors[targets[0]] = result
        else:
            tensors.update(zip(targets, result, strict=True))
        for value in released:
            del tensors[value]
    return tensors


class Program:
    """Runs `nodes` once to choose a rule for each, and can then replay them. Use it in `replay_mode`.

    Args:
        inputs: Tensors with a leading slot axis, whose rows must be equal during construction. Replay reads them again.
        outputs: The values that `run` returns.
    """

    def __init__(
        self, nodes: Sequence[Node], inputs: Mapping[Value, Tensor], outputs: Sequence[Value], device: torch.device
    ) -> None:
        self.inputs, self._outputs, self._device = dict(inputs), outputs, device
        self.constants: dict[Value, Tensor] = {}
        self.instructions: list[Instruction] = []
        last_uses = {value: node for node in nodes for value in (*node.outputs, *node.inputs) if value}
        tensors = dict(inputs)
        for node in nodes:
            sources = node.inputs
            call, results = self._select_call(node, [tensors[value] for value in sources])
            computed = {value: result for value, result in zip(node.outputs, results, strict=False) if value}
            tensors |= computed
            released = [value for value in {*sources, *computed} if last_uses[value] is node and value not in outputs]
            if all(value in self.constants for value in sources):
                self.constants |= computed
            else:
                self.instructions.append(Instruction(call, sources, node.outputs, released))
            for value in released:
                del tensors[value]
        used = {*outputs, *(value for each in self.instructions for value in each.sources)}
        self.constants = {value: tensor for value, tensor in self.constants.items() if value in used}

    def _select_call(self, node: Node, tensors: list[Tensor]) -> tuple[Call, list[Any]]:
        rules, key = get_rules(node, self._device), None
        if not is_exact(node) and any(len(tensor) > 1 for tensor in tensors):
            scalars = repr(map_arguments(lambda _: None, node.arguments))
            key = node.op, scalars, *map(describe_layout, tensors), get_kernel_settings()
        problem = "mixes slots"
        for index in range(_RULE_INDICES.get(key, 0), len(rules)):
            call = Call(node, rules[index], self._device)
            try:
                if key and key not in _RULE_INDICES and not is_slot_invariant(call, tensors):
                    continue
                results = to_list(call(tensors))
            except Exception as error:
                raise_if_out_of_memory(error)
                problem = f"fails with {one_line(error)}"
                continue
            _RULE_INDICES.update({key: index} if key else {})
            return call, results
        raise NotBatchable(f"on synthetic input, {node.op} {problem}", "Use another operator", node.location)

    def run(self, inputs: Mapping[Value, Tensor] | None = None) -> list[Tensor]:
        tensors = execute(self.instructions, {**self.constants, **(inputs or self.inputs)})
        return [tensors[value] for value in self._outputs]

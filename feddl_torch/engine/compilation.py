"""Hands a vectorized step to Inductor, which fuses pointwise operators. The updates of the state stay as they are."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import make_fx

from feddl_torch.counter_random import random_bits
from feddl_torch.engine.graph import is_pointwise
from feddl_torch.engine.probe import describe_layout, is_slot_invariant
from feddl_torch.engine.program import Call, Instruction, Program, execute
from feddl_torch.engine.request import raise_if_out_of_memory
from feddl_torch.errors import one_line


def compile_program(program: Program, device: torch.device) -> str:
    """Returns why `program` is unchanged, if compilation or the probe fails. Neither depends on clients' data."""
    instructions: list[Any] = program.instructions
    updates = [each for each in instructions if each.call.node.mutates]
    pure, given = instructions[: -len(updates)], program.constants | program.inputs
    sources = list(dict.fromkeys(value for each in pure for value in each.sources if value in given))
    targets = list(dict.fromkeys(value for each in updates for value in each.sources if value not in given))
    # Padding and NumPy would prevent fusion, and Inductor cannot express the hash's wrapping integers.
    fusible = [
        each._replace(call=Call(node, node.op, device))
        if is_pointwise((node := each.call.node).op) or node.op is random_bits
        else each
        for each in pure
    ]

    def run(steps: Sequence[Instruction], tensors: Sequence[Tensor]) -> list[Tensor]:
        results = execute(steps, dict(zip(sources, tensors, strict=True)))
        return [results[value] for value in targets]

    inputs = [given[value] for value in sources]
    try:
        graph = make_fx(lambda *tensors: run(fusible, tensors))(*inputs)
        compiled: Any = torch._inductor.compile(graph, inputs)  # type: ignore[arg-type]
        layouts = [list(map(describe_layout, outputs)) for outputs in (run(pure, inputs), compiled(*inputs))]
        is_valid = layouts[0] == layouts[1] and is_slot_invariant(lambda each: compiled(*each), inputs, is_chain=True)
        problem = "" if is_valid else "its kernels could not be shown to treat all slots alike"
    except Exception as error:
        raise_if_out_of_memory(error)
        problem = one_line(error)
    if problem:
        return problem
    program.instructions = [Instruction(lambda tensors: compiled(*tensors), sources, targets, []), *updates]
    return ""

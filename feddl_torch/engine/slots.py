"""A vectorized step with the memory that it works on: one slot for each client that is training."""

import math
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache

import numpy as np
import torch
from torch import Tensor

from feddl_torch.blocks import Dense, Part
from feddl_torch.engine.compilation import compile_program
from feddl_torch.engine.graph import Check, Value
from feddl_torch.engine.program import Program, replay_mode
from feddl_torch.engine.request import raise_if_out_of_memory
from feddl_torch.engine.signature import Signature
from feddl_torch.engine.step import StepBuilder
from feddl_torch.engine.validation import create_synthetic_batch
from feddl_torch.errors import warn
from feddl_torch.local_model import buffer_change
from feddl_torch.memory import working_bytes
from feddl_torch.weights import Layout, copy_all

Rows = dict[torch.dtype, Tensor]
"""Some clients' state, as one `[clients, values]` matrix for each dtype."""

_ALIGNMENT = 16


def upload(values: Sequence[int] | Sequence[Sequence[int]], device: torch.device) -> Tensor:
    """Integers on the device, without waiting for it."""
    tensor = torch.from_numpy(np.array(values, dtype=np.int64))
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def exceeds_memory_budget(steps: Collection[Slots]) -> bool:
    """A few steps are always allowed, so that a usual job builds each one once."""
    return len(steps) > 4 and sum(slots.nbytes for slots in steps) > 4 * working_bytes(next(iter(steps)).device)


@cache
def _get_capture_stream(device: torch.device) -> torch.cuda.Stream:
    """cuBLAS keeps a workspace for each stream."""
    return torch.cuda.Stream(device)


class Slots:
    """Every call has the same width and shapes. An idle slot computes on stale input, and its result is never read.

    Args:
        tensors: The model's buffers, and its trainable parameters in float32 or wider. They are read at each step.

    Attributes:
        batch: The input tensors, `[width, ...]`.
        slot_batches: Each slot's views of them.
        schedule: For each slot, its random key, its number of examples, and its step index.
    """

    def __init__(
        self,
        step: StepBuilder,
        signature: Signature,
        width: int,
        tensors: Mapping[str, Tensor],
        layout: Layout,
        compile: bool,
    ) -> None:
        self.width, self.checks, self.device = width, step.trace.checks, layout.device
        self._step, self._layout, self._tensors = step, layout, tensors
        self._offsets: dict[str, int] = {}
        sizes: dict[torch.dtype, int] = defaultdict(int)
        # Fields that need no reset come last.
        for name, field in sorted(step.state.items(), key=lambda item: item[1].initial is None):
            self._offsets[name] = sizes[field.value.dtype]
            sizes[field.value.dtype] += math.ceil(math.prod(field.value.shape) / _ALIGNMENT) * _ALIGNMENT
        self._rows = {dtype: torch.zeros(width, size, dtype=dtype, device=self.device) for dtype, size in sizes.items()}
        self.state = self.split(self._rows)
        self._reset_sizes = {
            field.value.dtype: self._offsets[name] + math.prod(field.value.shape)
            for name, field in step.state.items()
            if field.initial is not None
        }
        self._passed = torch.ones(width, len(self.checks), dtype=torch.bool, device=self.device)
        synthetic = create_synthetic_batch(signature, self.device, 0, range(2))
        self.batch = [
            tensor.expand(width, *tensor.shape).clone(memory_format=torch.contiguous_format) for tensor in synthetic
        ]
        self.slot_batches = list(zip(*self.batch, strict=True))
        self.schedule = upload([[0] * width, [signature.size] * width, [0] * width], self.device)
        self._learning_rates = torch.zeros(1 + max(step.learning_rates, default=0), 1, dtype=torch.float64).to(
            self.device
        )
        self._constants: dict[Value, Tensor] = {}
        self._used = {value for node in step.nodes for value in node.inputs if not value.producer}
        self.is_random = step.trace.key in self._used
        self.reads_schedule = not self._used.isdisjoint((step.trace.key, step.trace.size, step.index))
        self.updated = step.weights if step.optimizer.proximal_mu else step.trace.gradients
        self.batch_bytes = sum(tensor.nbytes for tensor in synthetic)
        self._load_initial_state()
        self.reset(range(width))
        with replay_mode(self.device):
            self._program = Program(step.nodes, self._bind_inputs(), (), self.device)
            problem = compile and compile_program(self._program, self.device)
        if problem:
            warn(f"compile=True has no effect on this step: {problem}")
        self._run: Callable[[], object] = self._program.run
        self._graph_bytes = 0
        self._addresses: list[int] | None = None

    @property
    def nbytes(self) -> int:
        return self._graph_bytes + sum(tensor.nbytes for tensor in (*self._rows.values(), *self.batch))

    def split(self, rows: Rows) -> dict[str, Tensor]:
        """Views of each field."""
        return {
            name: rows[value.dtype].narrow(1, self._offsets[name], math.prod(value.shape)).view(-1, *value.shape)
            for name, (value, _) in self._step.state.items()
        }

    def _bind_inputs(self) -> dict[Value, Tensor]:
        step, trace = self._step, self._step.trace
        shared = {value: self._tensors[name] for name, value in (*trace.tensors.items(), *step.weights.items())}
        inputs = {value: tensor.detach() for value, tensor in (shared | trace.constants).items() if value in self._used}
        for value, tensor in inputs.items():
            if tensor.device != self.device:
                inputs[value] = self._constants.setdefault(value, tensor.to(self.device)).copy_(tensor)
        inputs = {value: tensor[None] for value, tensor in inputs.items()}
        inputs |= {field.value: self.state[name] for name, field in step.state.items()}
        inputs |= {value: self._learning_rates[group] for group, value in step.learning_rates.items()}
        per_slot = zip((*trace.batch, trace.key, trace.size, step.index), (*self.batch, *self.schedule), strict=True)
        return inputs | dict(per_slot) | {step.passed: self._passed}

    def _load_initial_state(self) -> None:
        self._initial = {dtype: self._rows[dtype].new_zeros(1, size) for dtype, size in self._reset_sizes.items()}
        targets, sources = [], []
        for name, (value, initial) in self._step.state.items():
            if initial:
                target = self._initial[value.dtype][0].narrow(0, self._offsets[name], math.prod(value.shape))
                targets.append(target.view(value.shape))
                sources.append(self._tensors[initial] if isinstance(initial, str) else target.new_full((), initial))
        copy_all(targets, sources)

    def begin_round(self, learning_rates: Sequence[float]) -> None:
        """Read the round's inputs. On CUDA, capture the step again if any of them has moved."""
        if rates := learning_rates[: len(self._learning_rates)]:
            self._learning_rates.copy_(torch.tensor(rates, dtype=torch.float64)[:, None])
        self._load_initial_state()
        self._program.inputs = self._bind_inputs()
        if self.device.type == "cuda":
            # Unlike data_ptr, this does not copy a frozen weight that is shared copy-on-write.
            addresses = list(map(torch._C._data_address, self._program.inputs.values()))  # type: ignore[attr-defined]
            if addresses != self._addresses:
                self._run, self._addresses = self._capture(), addresses

    def _capture(self) -> Callable[[], object]:
        """A CUDA graph of the step. A step that waits for the host runs the same kernels, launched singly."""
        with torch.cuda.device(self.device), replay_mode(self.device):
            stream, debug_mode = _get_capture_stream(self.device), torch.cuda.get_sync_debug_mode()
            torch.cuda.synchronize()
            try:
                torch.cuda.set_sync_debug_mode("error")
                with torch.cuda.stream(stream):
                    self._program.run()
            except RuntimeError as error:
                raise_if_out_of_memory(error)
                return self._program.run
            finally:
                torch.cuda.set_sync_debug_mode(debug_mode)
                torch.cuda.synchronize()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
                reserved = torch.cuda.memory_reserved()
                self._program.run()
                self._graph_bytes = torch.cuda.memory_reserved() - reserved
        return graph.replay

    def _select(self, slots: Sequence[int]) -> slice | Tensor:
        is_range = slots[-1] - slots[0] + 1 == len(slots)
        return slice(slots[0], slots[-1] + 1) if is_range else upload(slots, self.device)

    def reset(self, slots: Sequence[int]) -> None:
        """Give these slots, in ascending order, the state of a client that has taken no step."""
        index = self._select(slots)
        for dtype, initial in self._initial.items():
            self._rows[dtype][index, : initial.shape[1]] = initial
        if self.checks:
            self._passed[index] = self._passed.new_ones(())

    def restore(self, slot: int, rows: Rows) -> None:
        for dtype, row in rows.items():
            self._rows[dtype][slot : slot + 1] = row

    def step(self) -> None:
        with replay_mode(self.device):
            self._run()

    def take(self, slots: Sequence[int], *, copy: bool) -> tuple[Rows, Tensor]:
        """The state of these ascending slots, and which checks they passed. Views last until the next step."""
        index = self._select(slots)
        if isinstance(index, slice):
            selected = [rows[index].clone() if copy else rows[index] for rows in (*self._rows.values(), self._passed)]
        else:
            selected = [rows.index_select(0, index) for rows in (*self._rows.values(), self._passed)]
        return dict(zip(self._rows, selected, strict=False)), selected[-1]

    def find_failures(self, passed: Tensor) -> dict[int, Check]:
        """The first failed check of each row that has one. A failed assumption explains all that follows it."""
        failed = (~passed).nonzero().tolist() if self.checks else []
        return {row: self.checks[index] for row, index in reversed(failed)}

    def extract(self, state: Mapping[str, Tensor], count: int) -> list[Part]:
        """The updates of `count` finished clients, in the order of the layout."""
        dtype = self._layout.dtype
        parts = [each.extract(state, self._tensors[each.name], dtype) for each in self._step.parameters]
        for name in self._layout.buffer_names:
            start = self._tensors[name]
            change = buffer_change(state.get(name, start), start).to(dtype)
            parts.append(Dense(change.expand(count, *start.shape).reshape(count, start.numel())))
        return parts

"""Continuous batching: when a client finishes, the next one takes its slot.

The scheduler chooses only when and in which slot a step runs. A slot's result depends on neither (`probe.py`), and the
step itself is chosen from the client's own data and public inputs (`planner.py`). That gives the isolation invariant.
"""

from collections import defaultdict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from feddl_torch.blocks import Block
from feddl_torch.counter_random import derive_step_key
from feddl_torch.engine.batching import Batch
from feddl_torch.engine.graph import Check
from feddl_torch.engine.optimizers import ClientOptimizer
from feddl_torch.engine.request import Client, Request
from feddl_torch.engine.slots import Rows, Slots, exceeds_memory_budget, upload
from feddl_torch.engine.step import LOSS_SUM
from feddl_torch.weights import copy_all


@dataclass(slots=True, eq=False)
class Job:
    """One privacy unit's work. `steps[i]` runs `batches[i]`, and `state` is set while it waits between two steps."""

    client: Client
    size: int
    batches: Sequence[Batch]
    steps: Sequence[Slots]
    optimizer: ClientOptimizer | None = None
    index: int = 0
    state: Rows | None = None


@dataclass
class _Queue:
    """The jobs of one step. `finished` waits for enough rows to make a block."""

    active: dict[int, Job] = field(default_factory=dict)
    waiting: deque[Job] = field(default_factory=deque)
    finished: list[tuple[list[Job], Rows, Tensor]] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.active) + len(self.waiting)


class Scheduler:
    """`on_failure` is given each client that failed a check. Such a client yields no update."""

    def __init__(self, request: Request, on_failure: Callable[[Client, Check], None]) -> None:
        self._request, self._on_failure = request, on_failure
        self._queues: dict[Slots, _Queue] = {}

    def submit(self, jobs: Iterable[Job]) -> Iterator[Block]:
        """Take jobs one at a time, and run a step whenever it can fill all of its slots."""
        for job in jobs:
            self._enqueue(job)
            while full := next((slots for slots, queue in self._queues.items() if len(queue) >= slots.width), None):
                yield from self._run_step(full)
            if exceeds_memory_budget(self._queues):
                yield from self.drain()

    def drain(self) -> Iterator[Block]:
        while busy := [slots for slots, queue in self._queues.items() if queue]:
            yield from self._run_step(max(busy, key=lambda slots: len(self._queues[slots]) / slots.width))
        for slots, queue in self._queues.items():
            yield from self._emit(slots, queue)
        self._queues.clear()

    def run_rows(
        self, slots: Slots, tensors: Sequence[Tensor], rows: Sequence[int], get_client: Callable[[int, int], Client]
    ) -> Iterator[Block]:
        """One step for each of `rows`, without the cost of a job. `get_client(a, b)` is that of `rows[a + b]`."""
        for start in range(0, len(rows), slots.width):
            count = min(slots.width, len(rows) - start)
            padded = [rows[start + slot % count] for slot in range(slots.width)]
            clients = partial(get_client, start)
            if slots.is_random:
                keys = [derive_step_key(clients(slot % count).context.random_key, 0) for slot in range(slots.width)]
                slots.schedule[0].copy_(upload(keys, slots.device))
            slots.reset(range(count))
            _gather(tensors, padded, slots.batch)
            slots.step()
            columns = [clients(0).id] * count, [1] * count, [1] * count
            yield from self._create_block(slots, *slots.take(range(count), copy=False), clients, *columns)

    def _enqueue(self, job: Job) -> None:
        if (slots := job.steps[job.index]) not in self._queues:
            self._queues[slots] = _Queue()
        self._queues[slots].waiting.append(job)

    def _run_step(self, slots: Slots) -> Iterator[Block]:
        queue = self._queues[slots]
        self._admit(slots, queue)
        self._load_batches(slots, queue.active)
        slots.step()
        finished = []
        for slot, job in sorted(queue.active.items()):
            job.index += 1
            if job.optimizer and not self._apply_optimizer(slots, slot, job):
                del queue.active[slot]
            elif job.index == len(job.steps):
                finished.append(slot)
            elif job.steps[job.index] is not slots:
                job.state, passed = slots.take([slot], copy=True)
                del queue.active[slot]
                if check := slots.find_failures(passed).get(0):
                    self._on_failure(job.client, check)
                else:
                    self._enqueue(job)
        if finished:
            is_ready = 2 * (len(finished) + sum(len(jobs) for jobs, _, _ in queue.finished)) > slots.width
            queue.finished.append(
                ([queue.active.pop(slot) for slot in finished], *slots.take(finished, copy=not is_ready))
            )
            if is_ready:
                yield from self._emit(slots, queue)

    def _admit(self, slots: Slots, queue: _Queue) -> None:
        if free := [slot for slot in range(slots.width) if slot not in queue.active][: len(queue.waiting)]:
            slots.reset(free)
        for slot in free:
            job = queue.active[slot] = queue.waiting.popleft()
            if job.state:
                slots.restore(slot, job.state)
                job.state = None

    @torch.no_grad()
    def _load_batches(self, slots: Slots, active: dict[int, Job]) -> None:
        any_job = next(iter(active.values()))
        jobs = [active.get(slot, any_job) for slot in range(slots.width)]
        batches = [job.batches[job.index] for job in jobs]
        if slots.reads_schedule:
            keys = [derive_step_key(job.client.context.random_key, job.index) if slots.is_random else 0 for job in jobs]
            schedule = keys, [batch.signature.size for batch in batches], [job.index for job in jobs]
            slots.schedule.copy_(upload(schedule, slots.device))
        if all(batch.tensors is batches[0].tensors and batch.indices for batch in batches):
            _gather(batches[0].tensors, [index for batch in batches for index in batch.indices or ()], slots.batch)
            return
        by_table = defaultdict(list)
        for slot in active:
            by_table[id(batches[slot].tensors) if batches[slot].indices else -slot].append(slot)
        for group in by_table.values():
            batch, indices = batches[group[0]], [index for slot in group for index in batches[slot].indices or ()]
            if len(group) > 1:
                rows = [target.new_empty(len(group), *target.shape[1:]) for target in slots.batch]
                _gather(batch.tensors, indices, rows)
                for target, source in zip(slots.batch, rows, strict=True):
                    target.index_copy_(0, upload(group, slots.device), source)
                continue
            index = upload(indices, batch.tensors[0].device) if indices else None
            for target, source in zip(slots.slot_batches[group[0]], batch.tensors, strict=True):
                _copy_rows(source, index, target)

    def _apply_optimizer(self, slots: Slots, slot: int, job: Job) -> bool:
        names, state = self._request.layout.parameter_names, slots.state
        assert job.optimizer
        with self._request.failures.of(job.client.id), job.client.isolate():
            job.optimizer.step([state[f"{name}/gradient"][slot] if name in slots.updated else None for name in names])
            copy_all([state[name][slot] for name in names], job.optimizer.parameters)
            return True
        return False

    def _emit(self, slots: Slots, queue: _Queue) -> Iterator[Block]:
        if not queue.finished:
            return
        job_lists, row_sets, flags = zip(*queue.finished, strict=True)
        queue.finished.clear()
        jobs = [job for job_list in job_lists for job in job_list]
        rows = (
            {dtype: torch.cat([each[dtype] for each in row_sets]) for dtype in row_sets[0]}
            if row_sets[1:]
            else row_sets[0]
        )
        columns = zip(*((job.client.id, job.size, job.index) for job in jobs), strict=True)
        yield from self._create_block(slots, rows, torch.cat(flags), lambda row: jobs[row].client, *columns)

    def _create_block(
        self, slots: Slots, rows: Rows, passed: Tensor, get_client: Callable[[int], Client], *columns: Sequence[int]
    ) -> Iterator[Block]:
        """`columns` are each row's client id, weight and step count."""
        if failures := slots.find_failures(passed):
            for row in sorted(failures):
                self._on_failure(get_client(row), failures[row])
            kept = [row for row in range(len(passed)) if row not in failures]
            columns = tuple([column[row] for row in kept] for column in columns)
            rows = {dtype: matrix[kept] for dtype, matrix in rows.items()}
        ids, weights, step_counts = columns
        if ids:
            state, tally = slots.split(rows), self._request.tally
            if tally.wants_losses:
                tally.add_losses(ids, state[LOSS_SUM] / upload(step_counts, slots.device))
            yield Block(slots.extract(state, len(ids)), weights, ids)


@torch.no_grad()
def _gather(tensors: Sequence[Tensor], indices: Sequence[int], targets: Sequence[Tensor]) -> None:
    index = upload(indices, tensors[0].device)
    for tensor, target in zip(tensors, targets, strict=True):
        _copy_rows(tensor, index, target.flatten(0, 1))


def _copy_rows(source: Tensor, index: Tensor | None, target: Tensor) -> None:
    if index is not None and source.device == target.device == index.device:
        torch.index_select(source, 0, index, out=target)
    else:
        target.copy_(source if index is None else source.index_select(0, index.to(source.device)), non_blocking=True)

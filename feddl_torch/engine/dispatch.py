"""Sends each client to the batched or the sequential engine. The choice for one client never affects another."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import batched
from typing import Literal

from torch import Tensor

from feddl_torch.blocks import MOST_ROWS, Block
from feddl_torch.data.reader import Reader
from feddl_torch.engine.batching import BatchReader, DataTooLarge
from feddl_torch.engine.device_cache import stage_batches
from feddl_torch.engine.graph import Check
from feddl_torch.engine.optimizers import ClientOptimizer
from feddl_torch.engine.planner import Planner
from feddl_torch.engine.request import Client, Example, Member, NotBatchable, Request, raise_if_out_of_memory
from feddl_torch.engine.scheduler import Job, Scheduler
from feddl_torch.engine.sequential import train_sequentially
from feddl_torch.engine.slots import Slots
from feddl_torch.engine.widths import Population
from feddl_torch.errors import SettingError, WarnOnce
from feddl_torch.local_model import LocalModel
from feddl_torch.trainer import overrides
from feddl_torch.weights import copy_all, trainable

EngineName = Literal["auto", "batched", "sequential"]

_Fallbacks = list[tuple[Member, NotBatchable | None]]


class Engine:
    """With `"auto"`, a client that cannot be batched trains sequentially, with a warning. `"batched"` raises."""

    def __init__(self, setting: EngineName, *, max_width: int | None = None, compile: bool = False) -> None:
        self._setting, self._max_width, self._compile = setting, max_width, compile
        self._planner: Planner | None = None
        self._used: set[str] = set()
        self._warn_once = WarnOnce()

    @property
    def name(self) -> str:
        """The engine that has trained clients, `"mixed"` if both have, or the setting if none has."""
        return "mixed" if len(self._used) > 1 else next(iter(self._used), self._setting)

    def begin_round(self, request: Request, population: Population) -> None:
        """Call it before the round is charged."""
        methods = [method for method in ("train", "delta") if overrides(request.trainer, method)]
        if self._setting == "sequential" or methods:
            self._planner = None
            if self._setting != "sequential":
                self._report(NotBatchable(f"the trainer overrides {methods[0]}", "Override loss or optimizer instead"))
        elif not (self._planner and self._planner.begin_round(request)):
            self._planner = None
            self._planner = Planner(request, population, self._max_width, self._compile)

    def train(self, request: Request, members: Iterable[Member]) -> Iterator[Block]:
        """The clients' updates, in any order."""
        if not self._planner:
            self._used.add("sequential")
            yield from train_sequentially(request, LocalModel(request.model), members)
            return
        self._planner.load_weights(list(trainable(request.model).values()))
        fallbacks: _Fallbacks = []
        scheduler, reader = Scheduler(request, partial(self._handle_failure, request, fallbacks)), BatchReader(request)
        with _explain_out_of_memory():
            # Reading a bounded number of clients at a time keeps memory flat in the cohort's size.
            for window in batched(members, MOST_ROWS, strict=False):
                longest_first = sorted(window, key=lambda member: -len(member.data))
                jobs = (self._create_job(request, reader, each, len(each.data), fallbacks) for each in longest_first)
                yield from scheduler.submit(stage_batches(filter(None, jobs), request.layout.device))
                yield from self._train_fallbacks(request, fallbacks)
            yield from scheduler.drain()
        yield from self._train_fallbacks(request, fallbacks)

    def compute_example_gradients(
        self, request: Request, member: Member, reader: Reader, step: int, indices: list[int], weights: Sequence[Tensor]
    ) -> Iterator[Block]:
        """One row for each example of a DP-SGD step, at `weights`. Each example is a client with its own randomness."""

        def get_example(position: int) -> Member:
            return Member(member.id, Example(member.data, step, indices[position]))

        examples, size, batch_reader = map(get_example, range(len(indices))), len(member.data), BatchReader(request)
        fallbacks: _Fallbacks = [] if self._planner else [(example, None) for example in examples]
        if self._planner:
            self._planner.load_weights(weights)
            scheduler = Scheduler(request, partial(self._handle_failure, request, fallbacks))
            with _explain_out_of_memory():
                if (tensors := reader.dense_tensors) and (slots := self._plan_rows(batch_reader, tensors, size)):
                    rows = reader.positions(indices)
                    yield from scheduler.run_rows(
                        slots, tensors, rows, lambda a, b: Client(request, get_example(a + b))
                    )
                else:
                    jobs = (self._create_job(request, batch_reader, each, size, fallbacks) for each in examples)
                    yield from scheduler.submit(filter(None, jobs))
                    yield from scheduler.drain()
        yield from self._train_fallbacks(request, fallbacks, weights)

    def _plan_rows(self, reader: BatchReader, tensors: Sequence[Tensor], client_size: int) -> Slots | None:
        """The step that all rows of a `TensorDataset` share, unless they need a fallback."""
        assert self._planner
        with suppress(NotBatchable):
            slots = self._planner.get_slots(
                self._planner.get_example_key(reader.get_signature(tensors, 1), client_size)
            )
            self._used.add("batched")
            return slots
        return None

    def _create_job(
        self, request: Request, reader: BatchReader, member: Member, client_size: int, fallbacks: _Fallbacks
    ) -> Job | None:
        planner, client, is_auto = self._planner, Client(request, member), self._setting == "auto"
        assert planner
        try:
            batches, is_ragged = reader.read(client, limit_memory=is_auto)
            if is_ragged and not planner.pad_to_bucket(batches, client_size) and is_auto and not request.gradients:
                remedy = "Pad to a multiple of 8, or use an attention_mask"
                raise NotBatchable("each batch has its own length, and more padding would not be masked", remedy)
            is_skipped = not batches or (is_auto and not request.gradients and planner.is_rare(batches, client_size))
            keys = [] if is_skipped else planner.assign_steps(batches, client_size, is_ragged)
            if not keys or (is_auto and not planner.is_worthwhile(keys[0])):
                fallbacks.append((member, None))
                return None
            job = Job(client, len(member.data), batches, list(map(planner.get_slots, keys)))
            if planner.get_optimizer(keys[0].is_portable).rules is None:
                with client.isolate():
                    job.optimizer = ClientOptimizer(client, planner.weights)
                if job.optimizer.has_other_parameters:
                    raise NotBatchable("the optimiser holds a parameter outside the model", "Move it into the model")
        except (NotBatchable, DataTooLarge) as error:
            fallbacks.append((member, error if isinstance(error, NotBatchable) else None))
        except Exception as error:
            raise_if_out_of_memory(error)
            request.failures.handle(member.id, error)
        else:
            self._used.add("batched")
            return job
        return None

    @staticmethod
    def _handle_failure(request: Request, fallbacks: _Fallbacks, client: Client, check: Check) -> None:
        if check.is_assumption:
            reason = NotBatchable("loss branches on a tensor's value", "Use torch.where", check.message)
            fallbacks.append((Member(client.id, client.data), reason))
        else:
            request.failures.handle(client.id, IndexError(check.message))

    def _train_fallbacks(
        self, request: Request, fallbacks: _Fallbacks, weights: Sequence[Tensor] = ()
    ) -> Iterator[Block]:
        if not fallbacks:
            return

        def take_members() -> Iterator[Member]:
            for member, reason in fallbacks:
                failure_count = request.failures.count
                yield member
                # If the client fails here too, its own error is the real cause.
                if request.failures.count == failure_count:
                    self._used.add("sequential")
                    if reason:
                        self._report(reason)
            fallbacks.clear()

        local = LocalModel(request.model)
        if weights:
            copy_all([local.tensors[name] for name in local.trainable_names], weights)
        yield from train_sequentially(request, LocalModel(local.module) if weights else local, take_members())

    def _report(self, reason: NotBatchable) -> None:
        if self._setting == "batched":
            raise SettingError(f"engine='batched' cannot be used, as {reason}, or use engine='auto'") from reason
        self._warn_once(str(reason), f"Training clients one at a time, as {reason}, or set engine='sequential'.")


@contextmanager
def _explain_out_of_memory() -> Iterator[None]:
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        raise_if_out_of_memory(error)
        raise

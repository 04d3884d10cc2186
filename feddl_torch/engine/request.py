"""What an engine is asked to do."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.utils.data import Subset, TensorDataset

from feddl_torch.context import Context
from feddl_torch.data.reader import Data
from feddl_torch.errors import ClientError, SettingError, WarnOnce, one_line
from feddl_torch.privacy.model_guard import model_guarded
from feddl_torch.randomness import ClientStreams, GeneratorStreams, derive_seed, find_generators
from feddl_torch.reachability import ObjectGraph
from feddl_torch.replica import Replica, replicate_attributes
from feddl_torch.shared_state import SharedState, StateGuard, discard_all_changes, reject_iterators
from feddl_torch.tally import Tally
from feddl_torch.trainer import ClientTrainer, bind, learning_rate
from feddl_torch.weights import Layout


class NotBatchable(Exception):
    """The batched engine would not give the sequential engine's result. `location` is the user's file and line."""

    def __init__(self, reason: str, remedy: str, location: str = "") -> None:
        super().__init__(f"{reason}{f' (at {location})' if location else ''}. {remedy}")
        self.reason, self.remedy, self.location = reason, remedy, location


class OutOfMemory(SettingError):
    """Another rule, width or engine would round differently, so running out of memory never selects one."""


def raise_if_out_of_memory(error: Exception) -> None:
    if isinstance(error, (OutOfMemory, torch.OutOfMemoryError, MemoryError)) or "DefaultCPUAllocator" in str(error):
        raise OutOfMemory("the batched engine ran out of memory; pass a smaller max_width to Session") from error


class Failures:
    """What happens when a client's code raises."""

    def __init__(self, *, skip: bool) -> None:
        self.skip = skip
        self.count = 0
        self.warn_once = WarnOnce()

    def handle(self, client_id: int, error: Exception) -> None:
        self.count += 1
        if self.skip:
            self.warn_once("raised", f"A client was skipped, as later ones will be, for {one_line(error)}")
        elif isinstance(error, SettingError):
            raise SettingError(f"client {client_id}: {error}") from error
        else:
            raise ClientError(f"client {client_id} failed with {one_line(error)}") from error

    @contextmanager
    def of(self, client_id: int) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.handle(client_id, error)


@dataclass(frozen=True, kw_only=True)
class Request:
    """One round's work.

    Attributes:
        private: Under DP, no update may depend on another client.
        gradients: Each member gives the gradient of its first batch, and does not train.
    """

    round: int
    seed: int
    model: nn.Module
    layout: Layout
    trainer: ClientTrainer
    failures: Failures
    private: bool
    tally: Tally
    gradients: bool = False
    _last_searched: list[Any] = field(default_factory=list, repr=False)
    # A field, so that the copies that `replace` makes share it.
    _state_guard: StateGuard = field(default_factory=StateGuard, repr=False)

    @property
    def learning_rate(self) -> float:
        return learning_rate(self.trainer, self.round)

    @contextmanager
    def training(self) -> Iterator[None]:
        with torch.enable_grad(), self.guarded():
            yield

    @contextmanager
    def guarded(self) -> Iterator[None]:
        """For all code that runs on clients' data."""
        with self._state_guard.verify_on_exit(), model_guarded(self.model) if self.private else nullcontext():
            yield

    def check_shared_state(self, datasets: Iterable[Data]) -> None:
        """Raise if the trainer, the model or one of `datasets` reaches state that cannot be reset."""
        reject_iterators(ObjectGraph([self.trainer, self.model]))
        bases = (base for base in map(_get_dataset_with_code, datasets) if base is not None)
        reject_iterators(ObjectGraph(bases, roots_are_datasets=True))

    def get_trainer_state(self) -> SharedState:
        """The state that the trainer's and the model's code shares between clients."""

        def create_state() -> SharedState:
            # `Replica` resets the trainer's copy, and `model_guarded` checks the global model's tensors.
            ignored_ids = self.replica.get_copy_ids() | self.model_tensor_ids
            return SharedState(self.replica.reset(), self.model, ignored_ids=ignored_ids)

        return self._state_guard.get_state("trainer", self.model, create_state)

    def get_data_state(self, data: Data, role: str = "data", cached: SharedState | None = None) -> SharedState | None:
        """The state that a data set's code can reach, or `None` if it has no code."""
        if (base := _get_dataset_with_code(data)) is None:
            return None
        return self._state_guard.get_state(
            role, base, lambda: cached or SharedState(base, ignored_ids=self.model_tensor_ids, roots_are_datasets=True)
        )

    @cached_property
    def model_tensor_ids(self) -> set[int]:
        ids = set()
        for module in self.model.modules():
            values = (*vars(module).values(), *module._parameters.values(), *module._buffers.values())
            ids |= {id(module._parameters), id(module._buffers)}
            ids |= {id(value) for value in values if isinstance(value, torch.Tensor)}
        return ids

    def warn_discarded(self, path: str) -> None:
        self.failures.warn_once(
            "shared state",
            f"A client's code changed {path}, which clients share. Under DP, this change and any other to shared state "
            "is discarded after each client. If it is a cache, fill it before training.",
        )

    @cached_property
    def replica(self) -> Replica[ClientTrainer]:
        """The copy of the trainer that clients work on."""
        return replicate_attributes(self.trainer)

    def generators_in(self, data: Data) -> list[Any]:
        """Clients and examples that shared a data set's generator would shift each other's draws."""
        if (data := _get_dataset_with_code(data)) is None:
            return []
        # Most often all members have one data set beneath them.
        if not self._last_searched or self._last_searched[0] is not data:
            self._last_searched[:] = data, find_generators(data)
        generators: list[Any] = self._last_searched[1]
        return generators


class Member(NamedTuple):
    """A client that was drawn, with its data."""

    id: int
    data: Data


class Example:
    """A data set of the one example at `position`, as a client's step has drawn it."""

    def __init__(self, data: Data, step: int, position: int) -> None:
        self.dataset, self.step, self.position = data, step, position

    def __len__(self) -> int:
        return 1

    def __getitem__(self, index: int) -> Any:
        return self.dataset[[self.position][index]]


def _get_dataset_with_code(data: Data) -> Data | None:
    """The data set beneath any `Subset`s, or `None` if reading it runs no user code."""
    while type(data) in (Subset, Example):
        data = data.dataset
    return None if type(data) in (TensorDataset, list, tuple, torch.Tensor) else data


class Client:
    """One attempt at one client's work. A new attempt makes the same random draws."""

    def __init__(self, request: Request, member: Member) -> None:
        self._request = request
        self.id, self.data = member
        self._data_state: SharedState | None = None
        self._shared_streams: GeneratorStreams | None = None

    @cached_property
    def context(self) -> Context:
        request, data = self._request, self.data
        return Context(
            round=request.round,
            client_id=self.id,
            seed=derive_seed(request.seed, data.step, data.position) if isinstance(data, Example) else request.seed,
            model=request.model,
            device=request.layout.device,
        )

    @cached_property
    def trainer(self) -> ClientTrainer:
        return bind(self._request.replica.value, self.context)

    @contextmanager
    def isolate(self) -> Iterator[ClientTrainer]:
        """The client's trainer, with its own random streams and no trace of earlier clients."""
        request = self._request
        states = []
        if request.private:
            self._data_state = request.get_data_state(self.data, cached=self._data_state)
            states = [request.get_trainer_state(), *filter(None, [self._data_state])]
        request.replica.reset(self.context.seed_for)
        with self._isolate_state(states, "shared") if states else nullcontext(), self.streams.for_everything():
            yield self.trainer

    @contextmanager
    def isolate_loading(self, clients: Sequence[Data]) -> Iterator[None]:
        """For the code that makes a lazy client's data set."""
        state = self._request.get_data_state(clients, "clients") if self._request.private else None
        streams = ClientStreams(self.context.seed_for("reading"), self.context.device)
        with self._isolate_state([state], "shared reading") if state else nullcontext(), streams.for_everything():
            yield

    @contextmanager
    def _isolate_state(self, states: list[SharedState], purpose: str) -> Iterator[None]:
        if self._shared_streams is None:
            generators = list({id(item): item for state in states for item in state.generators}.values())
            self._shared_streams = GeneratorStreams(self.context.seed_for(purpose) if generators else 0, generators)
        with discard_all_changes(states, self._request.warn_discarded):
            self._shared_streams.resume()
            yield
            self._shared_streams.suspend()

    @cached_property
    def streams(self) -> ClientStreams:
        return ClientStreams(
            self.context.seed_for("global"), self.context.device, self._request.generators_in(self.data)
        )

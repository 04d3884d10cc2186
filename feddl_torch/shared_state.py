"""State that outlives a client: class attributes, globals, closure cells and objects that are not copied."""

import warnings
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from feddl_torch.errors import SettingError
from feddl_torch.randomness import save_generator
from feddl_torch.reachability import (
    MAX_CONTAINER_ENTRIES,
    Kind,
    Node,
    ObjectGraph,
    format_path,
    get_generator_state,
    hash_array,
)
from feddl_torch.snapshot import Snapshot

# Budgets for what is compared after each client. Each tensor or array also costs a fixed overhead.
_MAX_ENTRIES, _MAX_BYTES, _OVERHEAD_BYTES = 20_000, 2**20, 2**14
_SNAPSHOT_KINDS = (Kind.MAPPING, Kind.COLLECTION, Kind.BUFFER, Kind.VARIABLE, Kind.CLASS)


class _Watch(NamedTuple):
    node: Node
    is_changed: Callable[[], bool]
    restore: Callable[[], object] = lambda: None


def reject_iterators(graph: ObjectGraph) -> None:
    for node in graph.nodes:
        if node.kind is Kind.ITERATOR:
            raise SettingError(
                f"{format_path(node)} is an iterator or queue ({type(node.value).__name__}) that cannot be reset for "
                "each client, so under DP one client's data could affect another's update. Create it inside the "
                "method that uses it, or replace it with a list or a random generator"
            )


class SharedState:
    """A snapshot of the state that user code can reach from `roots`.

    Args:
        ignored_ids: Objects that something else restores. What they refer to is still covered.
        roots_are_datasets: See `ObjectGraph`.

    Attributes:
        generators: The reachable random generators, in an order that depends only on the roots.
    """

    def __init__(self, *roots: object, ignored_ids: Container[int] = (), roots_are_datasets: bool = False) -> None:
        self.graph = graph = ObjectGraph(roots, roots_are_datasets=roots_are_datasets)
        nodes = [node for node in graph.nodes if id(node.value) not in ignored_ids]
        containers = [node for node in nodes if node.kind in _SNAPSHOT_KINDS and _is_mutable(graph, node)]
        small, large = _split_by_budget(containers, _count_entries, MAX_CONTAINER_ENTRIES, _MAX_ENTRIES)
        self._small, self._large = (
            Snapshot((node.value for node in part), attributes=False) for part in (small, large)
        )

        dense = [node for node in nodes if node.kind in (Kind.TENSOR, Kind.ARRAY) and _is_writable(node.value)]
        small, large = _split_by_budget(dense, lambda value: value.nbytes + _OVERHEAD_BYTES, _MAX_BYTES, _MAX_BYTES)
        self._small_watches = [
            _watch_tensor(node) if node.kind is Kind.TENSOR else _watch_array(node) for node in small
        ]
        self._small_watches += [_watch_cache(node) for node in nodes if _is_user_cache(graph, node)]
        lockable = [node.value for node in large if node.kind is Kind.ARRAY and _can_unlock(node.value)]
        # A view cannot be made writable before its base.
        self._lockable = sorted(lockable, key=lambda values: isinstance(values.base, np.ndarray))
        locked_ids = set(map(id, lockable))
        self._large_watches = [_watch_large(node) for node in large if id(node.value) not in locked_ids]
        self._leaves = [node.value for node in dense if node.kind is Kind.TENSOR and node.value.requires_grad]
        self._generator_watches = [_watch_generator(node) for node in nodes if node.kind is Kind.GENERATOR]
        self.generators = [watch.node.value for watch in self._generator_watches]

    def changed(self) -> str | None:
        """The path of something that has changed since the snapshot, if anything has."""
        watches = self._small_watches + self._generator_watches
        return self._find_change(self._small, watches) or self.find_large_change()

    def find_large_change(self) -> str | None:
        """As `changed`, for the objects that are too large to compare after each client."""
        return self._find_change(self._large, self._large_watches)

    def restore(self) -> None:
        """Undo all changes, except those to the values of large tensors and arrays."""
        self._large.restore()
        self._restore_small()

    def _restore_small(self) -> str | None:
        for watch in self._generator_watches:
            watch.restore()
        if path := self._find_change(self._small, self._small_watches):
            self._small.restore()
            for watch in self._small_watches:
                if watch.is_changed():
                    watch.restore()
        return path

    def _find_change(self, snapshot: Snapshot, watches: list[_Watch]) -> str | None:
        if change := snapshot.find_change():
            return format_path(self.graph.nodes[self.graph.indices[id(change[0])]], change[1])
        return next((format_path(watch.node) for watch in watches if watch.is_changed()), None)

    @contextmanager
    def discard_changes(self, on_change: Callable[[str], None]) -> Iterator[None]:
        """Undo the body's changes to small objects, and pass the path of one to `on_change`. Lock large arrays."""
        locked = [values for values in self._lockable if values.flags.writeable]
        gradients = [leaf.grad for leaf in self._leaves]
        for values in locked:
            _consume_read_only_warning()
            values.flags.writeable = False
        for leaf in self._leaves:
            leaf.grad = None
        try:
            yield
        finally:
            for values in locked:
                values.flags.writeable = True
            path = self._restore_small()
            for leaf, gradient in zip(self._leaves, gradients, strict=True):
                leaf.grad = gradient
            if path:
                on_change(path)


class StateGuard:
    """One round's `SharedState`s, each created at its first use. Only one data set's state is kept at a time."""

    def __init__(self) -> None:
        self._states: dict[str, tuple[object, SharedState]] = {}
        self._error: SettingError | None = None

    def get_state(self, role: str, root: object, create_state: Callable[[], SharedState]) -> SharedState:
        previous = self._states.get(role)
        if previous and previous[0] is root:
            return previous[1]
        if previous:
            self._verify_large(self._states.pop(role)[1])
        state = create_state()
        try:
            reject_iterators(state.graph)
        except SettingError as error:
            # on_client_error="skip" would otherwise hide it.
            self._error = self._error or error
            raise
        self._states[role] = root, state
        return state

    def _verify_large(self, state: SharedState) -> None:
        if path := state.find_large_change():
            state.restore()
            self._error = self._error or SettingError(
                f"clients' code changed {path}, which is too large to reset for each client, so under DP one client's "
                "data could affect another's update. It may now hold private data. Copy it before changing it, or, "
                "if it is a cache, fill it before training"
            )

    @contextmanager
    def verify_on_exit(self) -> Iterator[None]:
        """Raise if the body changed or reached state that cannot be reset."""
        try:
            yield
        finally:
            while self._states:
                self._verify_large(self._states.popitem()[1][1])
            error, self._error = self._error, None
        if error:
            raise error


@contextmanager
def discard_all_changes(states: Iterable[SharedState], on_change: Callable[[str], None]) -> Iterator[None]:
    with ExitStack() as stack:
        for state in states:
            stack.enter_context(state.discard_changes(on_change))
        yield


def _is_mutable(graph: ObjectGraph, node: Node) -> bool:
    if node.kind is Kind.CLASS:
        return graph.is_user_code(node.value.__module__)
    return node.kind is Kind.VARIABLE or hasattr(node.value, "pop")


def _count_entries(value: Any) -> int:
    return 1 if isinstance(value, type) else len(value)


def _split_by_budget(
    nodes: list[Node], get_cost: Callable[[Any], int], max_cost: int, budget: int
) -> tuple[list[Node], list[Node]]:
    """The cheapest nodes that fit in `budget`, and the others. Data sets' contents come last."""
    small, large = list[Node](), list[Node]()
    for node in sorted(nodes, key=lambda node: (node.in_dataset, get_cost(node.value))):
        fits = (cost := get_cost(node.value)) <= min(max_cost, budget)
        budget -= cost * fits
        (small if fits else large).append(node)
    return small, large


def _is_writable(value: Any) -> bool:
    if isinstance(value, np.ndarray):
        return bool(value.flags.writeable)
    is_dense = value.layout == torch.strided and not (value.is_meta or value.is_nested or nn.parameter.is_lazy(value))
    return bool(is_dense and value.is_leaf)


def _get_version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


def _watch_tensor(node: Node) -> _Watch:
    tensor = node.value
    alias, saved = tensor.data, tensor.detach().clone()
    has_nan = bool(saved.isnan().any())

    def is_changed() -> bool:
        # Writes through `.data` or NumPy do not increment the version counter, so values are compared.
        if tensor.dtype != saved.dtype or tensor.device != saved.device or tensor.shape != saved.shape:
            return True
        return not (tensor.allclose(saved, 0, 0, equal_nan=True) if has_nan else torch.equal(tensor, saved))

    def restore() -> None:
        with torch.inference_mode(alias.is_inference()):
            tensor.data = alias if torch.equal(alias, saved) else alias.copy_(saved)

    return _Watch(node, is_changed, restore)


def _watch_array(node: Node) -> _Watch:
    values, saved = node.value, node.value.copy()
    saved_bytes = saved.tobytes()
    return _Watch(node, lambda: values.tobytes() != saved_bytes, partial(np.copyto, values, saved))


def _watch_large(node: Node) -> _Watch:
    get_token: Callable[[Any], object] = _get_version if node.kind is Kind.TENSOR else hash_array
    token = get_token(node.value)
    return _Watch(node, lambda: get_token(node.value) != token)


def _watch_generator(node: Node) -> _Watch:
    state = get_generator_state(node.value)
    return _Watch(node, lambda: get_generator_state(node.value) != state, save_generator(node.value))


def _is_user_cache(graph: ObjectGraph, node: Node) -> bool:
    return (
        node.kind is Kind.FUNCTION and hasattr(node.value, "cache_info") and graph.is_user_code(node.value.__module__)
    )


def _watch_cache(node: Node) -> _Watch:
    """An `lru_cache` cannot be rolled back, so it is cleared when a client has added an entry."""
    function, miss_count = node.value, node.value.cache_info().misses

    def clear_cache() -> None:
        nonlocal miss_count
        function.cache_clear()
        miss_count = 0

    return _Watch(node, lambda: function.cache_info().misses not in (0, miss_count), clear_cache)


def _can_unlock(values: np.ndarray[Any, Any]) -> bool:
    """NumPy cannot set the flag again on an array whose memory belongs to a tensor."""
    try:
        values.flags.writeable = True
    except ValueError:
        return False
    return True


@cache
def _consume_read_only_warning() -> None:
    """torch warns once per process when it wraps a read-only array, and users did not make theirs read-only."""
    with warnings.catch_warnings(action="ignore"):
        torch.from_numpy(np.frombuffer(b"\0", np.uint8))

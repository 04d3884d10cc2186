"""The ordinary randomness of training: a stream for each client, and the user's own left as it was."""

import random
import secrets
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch

from feddl_torch import checks
from feddl_torch.keystream import derive_key
from feddl_torch.reachability import Kind, ObjectGraph

_MAX_SEARCHED_ENTRIES = 64

# NumPy exports these without type information.
_numpy_random: Any = np.random


def run_seed(given: int | None) -> int:
    return secrets.randbits(63) if given is None else checks.integer("seed", given, low=0) % 2**63


def derive_seed(seed: int, *labels: str | int) -> int:
    return int.from_bytes(derive_key(seed, *labels)[:8], "little") >> 1


def reseed(generator: Any, seed: int) -> None:
    """Seed a generator of any of `GENERATOR_TYPES`."""
    if isinstance(generator, torch.Generator):
        generator.manual_seed(seed)
    elif isinstance(generator, random.Random):
        generator.seed(seed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(seed).state
    else:
        generator.seed(divmod(seed, 2**32))


def save_generator(generator: Any) -> Callable[[], object]:
    """The call that brings a generator of any of `GENERATOR_TYPES` back to its present state."""
    if isinstance(generator, np.random.Generator):
        return partial(setattr, generator.bit_generator, "state", generator.bit_generator.state)
    if isinstance(generator, random.Random):
        return partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.RandomState):
        return partial(generator.set_state, generator.get_state(legacy=False))
    return partial(generator.set_state, generator.get_state())


def find_generators(data: object) -> list[Any]:
    """The random generators in a data set's instance state."""
    graph = ObjectGraph([data], follow_code=False, max_entries=_MAX_SEARCHED_ENTRIES, roots_are_datasets=True)
    return [node.value for node in graph.nodes if node.kind is Kind.GENERATOR]


def torch_generators(device: torch.device) -> list[torch.Generator]:
    if device.type == "cuda":
        return [torch.default_generator, torch.cuda.default_generators[device.index]]
    return [torch.default_generator]


class OutsideDraws:
    """Notices draws from NumPy's and Python's global generators. Use it inside `global_streams_preserved`."""

    def __init__(self) -> None:
        # Its state is a few plain numbers, which are quick to compare.
        self._numpy_bits = np.random.PCG64(0)

    def watch(self) -> None:
        _numpy_random.set_bit_generator(self._numpy_bits)
        self._before = random.getstate(), self._numpy_bits.state

    def happened(self) -> bool:
        return self._before != (random.getstate(), self._numpy_bits.state)


@contextmanager
def global_streams_preserved(device: torch.device) -> Iterator[None]:
    """Put torch's, NumPy's and Python's global generators back afterwards."""
    torch_states = [(generator, generator.get_state()) for generator in torch_generators(device)]
    python_state = random.getstate()
    numpy_bits, numpy_state = _numpy_random.get_bit_generator(), np.random.get_state(legacy=False)
    try:
        yield
    finally:
        for generator, state in torch_states:
            generator.set_state(state)
        random.setstate(python_state)
        _numpy_random.set_bit_generator(numpy_bits)
        np.random.set_state(numpy_state)


class GeneratorStreams:
    """One client's state of some generator objects. The first `resume` seeds them."""

    def __init__(self, seed: int, generators: Sequence[Any]) -> None:
        self._generators = generators
        self._restorers: list[Callable[[], object]] = [
            partial(reseed, generator, derive_seed(seed, index)) for index, generator in enumerate(generators)
        ]

    def resume(self) -> None:
        for restore in self._restorers:
            restore()

    def suspend(self) -> None:
        self._restorers = list(map(save_generator, self._generators))


class ClientStreams:
    """One client's own state of the global generators and of those in `held`. Each use goes on from its last.

    Use it inside `global_streams_preserved`.
    """

    def __init__(self, seed: int, device: torch.device, held: Sequence[Any] = ()) -> None:
        self._seed = seed
        self._held = GeneratorStreams(seed, held)
        self._device = device
        self._python_state: Any = None
        self._numpy_state: Any = None
        self._numpy_bits: np.random.BitGenerator | None = None

    @cached_property
    def _own(self) -> list[torch.Generator]:
        return [torch.Generator(shared.device).manual_seed(self._seed) for shared in torch_generators(self._device)]

    @property
    def cpu_generator(self) -> torch.Generator:
        """Drawing from it is the same as drawing inside `for_torch`."""
        return self._own[0]

    @contextmanager
    def for_torch(self) -> Iterator[None]:
        pairs = list(zip(torch_generators(self._device), self._own, strict=True))
        for shared, own in pairs:
            shared.set_state(own.get_state())
        yield
        for shared, own in pairs:
            own.set_state(shared.get_state())

    @contextmanager
    def for_everything(self) -> Iterator[None]:
        first = self._numpy_bits is None
        self._numpy_bits = self._numpy_bits or np.random.PCG64(self._seed)
        _numpy_random.set_bit_generator(self._numpy_bits)
        if first:
            random.seed(self._seed)
        else:
            random.setstate(self._python_state)
            np.random.set_state(self._numpy_state)
        self._held.resume()
        with self.for_torch():
            yield
        self._held.suspend()
        self._python_state, self._numpy_state = random.getstate(), np.random.get_state(legacy=False)

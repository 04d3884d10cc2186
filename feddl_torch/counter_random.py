"""Counter-based random numbers for `loss`, so that dropout is the same on both engines.

A value is a function of the step's key, the index of the random operation, and the element's coordinates. It does not
depend on memory layout or on the tensor's size, so padding a batch changes no other element. It is not cryptographic.
"""

import math
import operator
import re
from collections.abc import Callable, Sequence
from functools import cache, cached_property, reduce
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten

_MAX_OPERATIONS = 2**20
_DROPOUT_FUNCTIONS = re.compile("drop|attention|lstm|gru|rnn")
_INTEGER_OPERATORS = (aten.randint, aten.randint_like)
# SplitMix64's increment and multipliers (Steele, Lea and Flood 2014), as signed integers.
_INCREMENT, _FIRST_MULTIPLIER, _SECOND_MULTIPLIER = -0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15


def derive_step_key(client_key: int, step: int) -> int:
    return (client_key + step * _FIRST_MULTIPLIER) % 2**62


def generate_bits(keys: Tensor, operation: int, shape: Sequence[int]) -> Tensor:
    """Uniform odd int32 values of shape `[*keys.shape, *shape]`.

    Each coordinate of each axis is hashed, and an element is the product of its coordinates' hashes modulo 2^32. So
    the full-size tensor costs one multiplication.
    """
    sizes, leading = list(shape) or [1], keys.shape
    # The hashes are few, and NumPy's calls cost a fifth of torch's.
    library: Any = np if keys.is_cpu else torch
    state: Any = keys.numpy() if keys.is_cpu else keys
    prefixes = library.arange(operation << 40, (operation << 40) + (len(sizes) << 32), 1 << 32, device=state.device)
    state = state[..., None, None] + (prefixes[:, None] + library.arange(max(sizes), device=state.device)) * _INCREMENT
    for shift, multiplier in ((30, _FIRST_MULTIPLIER), (27, _SECOND_MULTIPLIER)):
        state = (state ^ (state >> shift)) * multiplier
    hashes = library.asarray((state >> 32) | 1, dtype=library.int32)
    factors = [
        hashes[..., axis, :size].reshape(*leading, *[1] * axis, size, *[1] * (len(sizes) - axis - 1))
        for axis, size in enumerate(sizes)
    ]
    outer = torch.as_tensor(reduce(operator.mul, factors[:-1], 1), dtype=torch.int32) if factors[1:] else 1
    return (torch.as_tensor(factors[-1]) * outer).reshape((*leading, *shape))


# An operator, so that a trace holds it as one node.
torch.library.define("feddl::random_bits", "(Tensor key, int operation, int[] size) -> Tensor")
torch.library.impl("feddl::random_bits", "default", generate_bits)
torch.library.register_fake(
    "feddl::random_bits", lambda key, _, size: key.new_empty((*key.shape, *size), dtype=torch.int32)
)
random_bits = torch.ops.feddl.random_bits.default


def _to_uniform(bits: Tensor) -> Tensor:
    """Float32 values in the open interval (0, 1)."""
    mixed = (bits ^ (bits >> 15)) * 0x2C1B3C6D
    return (((mixed >> 9) + 2**22).float() + 0.5) * 2.0**-23


def _to_normal(bits: Tensor, mean: Any = 0.0, std: Any = 1.0) -> Tensor:
    normal: Tensor = (_to_uniform(bits) * 2 - 1).erfinv() * (math.sqrt(2) * std) + mean
    return normal


def _to_bernoulli(bits: Tensor, p: Any = 0.5) -> Tensor:
    return _to_uniform(bits) < p if isinstance(p, Tensor) or p >= 1 else bits < int(p * 2**32) - 2**31


def _to_integer(bits: Tensor, *bounds: int) -> Tensor:
    low, high = (0, *bounds)[-2:]
    return ((bits.double() + 2**31) * ((high - low) * 2.0**-32)).long() + low


# From the bits and the operator's positional arguments to its result.
_SAMPLERS: dict[Any, Callable[..., Tensor]] = {
    aten.bernoulli_: lambda bits, _, p=0.5: _to_bernoulli(bits, p),
    aten.bernoulli: lambda bits, tensor, p=None: _to_bernoulli(bits, tensor if p is None else p),
    aten.native_dropout: lambda bits, _, p, train: _to_bernoulli(bits, 1 - p),
    aten.uniform_: lambda bits, _, low=0.0, high=1.0: _to_uniform(bits) * (high - low) + low,
    aten.normal_: lambda bits, _, *moments: _to_normal(bits, *moments),
    aten.normal: lambda bits, *moments: _to_normal(bits, *moments[:2]),
    aten.exponential_: lambda bits, _, rate=1.0: _to_uniform(bits).log() / -rate,
    aten.randperm: lambda bits, _: bits.argsort(stable=True),
    aten.randint: lambda bits, *args: _to_integer(bits, *args[:-1]),
    aten.randint_like: lambda bits, _, *bounds: _to_integer(bits, *bounds),
    **dict.fromkeys((aten.rand, aten.rand_like), lambda bits, _: _to_uniform(bits)),
    **dict.fromkeys((aten.randn, aten.randn_like), lambda bits, _: _to_normal(bits)),
}


class CounterRandom(TorchDispatchMode):
    """Replaces the common random operators in one step. Others use torch's CPU generator, which is seeded for the step.

    Args:
        seed: The step's key.
        device: The model's device.
        key: The step's key as a tensor, where it is an input of a trace.

    Attributes:
        may_recompute: An operation ran as it does under activation checkpointing, so backward needs this mode too.
    """

    supports_higher_order_operators = True

    def __init__(self, seed: int, device: torch.device, key: Tensor | None = None) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._seed, self._device, self._traced_key = seed, device, key
        self.may_recompute = False
        torch.default_generator.manual_seed(seed)

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @cached_property
    def _key(self) -> Tensor:
        return torch.full((), self._seed, device=self._device) if self._traced_key is None else self._traced_key

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        sampler = _SAMPLERS.get(getattr(op, "overloadpacket", None))
        # The operation's index is stored in the generator's seed, so that activation checkpointing rewinds it.
        operation = torch.default_generator.initial_seed() - self._seed if sampler else -1
        if sampler is None or kwargs.get("generator") is not None or not 0 <= operation < _MAX_OPERATIONS:
            return op(*args, **kwargs)
        if op.overloadpacket in _INTEGER_OPERATORS and any(type(item) is int and item > 2**24 for item in args):
            return op(*args, **kwargs)
        has_hooks = torch._C._autograd._top_saved_tensors_default_hooks(True) is not None
        self.may_recompute |= has_hooks or not torch.is_grad_enabled()
        torch.default_generator.manual_seed(self._seed + operation + 1)
        is_dropout = op.overloadpacket is aten.native_dropout
        target = args[0] if is_dropout or op._schema.name.endswith("_") else _allocate_result(op, args, kwargs)
        if target.is_complex():
            return op(*args, **kwargs)
        sample = sampler(random_bits(self._key, operation, target.shape).to(target.device), *args)
        if op.overloadpacket in (aten.rand, aten.rand_like) or (op.overloadpacket is aten.uniform_ and not args[1:]):
            # Rounding to 16 bits could give 1.
            sample = sample.clamp(max=1 - torch.finfo(target.dtype).eps / 2)
        return (target * sample * (1 / (1 - args[1])), sample) if is_dropout else target.copy_(sample)


class RandomFunctionGate(TorchFunctionMode):
    """Enters `mode` only for functions that may draw. Intercepting every operator would double a small step's time."""

    def __init__(self, mode: CounterRandom) -> None:
        super().__init__()
        self._mode = mode

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if torch.compiler.is_compiling() or not (_is_sampler(name) or _applies_dropout(name, *args, *kwargs.values())):
            return func(*args, **kwargs)
        with self._mode:
            return func(*args, **kwargs)


@cache
def _is_sampler(name: str) -> bool:
    return bool(re.search("rand|bernoulli|normal(_|$)|uniform|exponential|gumbel", name))


def _applies_dropout(name: str, *args: Any) -> bool:
    return bool(_DROPOUT_FUNCTIONS.search(name)) and any(isinstance(item, float) and 0 < item < 1 for item in args)


def _allocate_result(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Tensor:
    options = {name: value for name, value in kwargs.items() if name != "generator"}
    if isinstance(result := options.get("out"), Tensor):
        return result
    if op.overloadpacket in (aten.randperm, aten.randint):
        options.setdefault("dtype", torch.int64)
    if tensors := [argument for argument in args if isinstance(argument, Tensor)]:
        return torch.empty_like(torch.broadcast_tensors(*tensors)[0], **options)
    return torch.empty(args[-1], **options)

"""Records operators on fake tensors as a functional graph: in-place operators and aliasing are resolved here."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode

from feddl_torch.engine.builder import GraphBuilder
from feddl_torch.engine.decompositions import DECOMPOSITIONS
from feddl_torch.engine.graph import Check, Node, Value, aten, bind_arguments, map_arguments, to_list
from feddl_torch.engine.request import NotBatchable
from feddl_torch.nests import map_leaves

_FRAMEWORK_PATHS = (
    f"{Path(torch.__file__).parent}/",
    f"{Path(__file__).parents[1]}/",
    functools.__file__,
    contextlib.__file__,
    "<frozen",
)
_FILL_VALUES = {
    **dict.fromkeys((aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided), 0),
    **dict.fromkeys((aten.zeros, aten.zeros_like, aten.new_zeros), 0),
    **dict.fromkeys((aten.ones, aten.ones_like, aten.new_ones), 1),
    **dict.fromkeys((aten.full, aten.full_like, aten.new_full, aten.scalar_tensor)),
}
# Branches on these are usually assertions, so a trace assumes the outcome that passes.
_ASSUMED_OUTCOMES: dict[Any, bool] = {
    aten._is_all_true: True,
    aten.all: True,
    aten._is_any_true: False,
    aten.any: False,
}


def find_user_location(frames: Iterator[tuple[FrameType, int]]) -> str:
    """The file and line of the first of `frames` outside torch and this package."""
    for frame, line in frames:
        if not frame.f_code.co_filename.startswith(_FRAMEWORK_PATHS):
            return f"{frame.f_code.co_filename}:{line}"
    return ""


@functools.cache
def _is_composite(op: Any) -> bool:
    """Autograd expands these, but decompositions run below autograd."""
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    return has_kernel(op.name(), "CompositeImplicitAutograd") and not has_kernel(op.name(), "CPU")


def _walk_stack() -> Iterator[tuple[FrameType, int]]:
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not Recorder.call.__code__:
        yield frame, frame.f_lineno
        frame = frame.f_back


@dataclass(eq=False)
class _Storage:
    """The current contents of a tensor that is not a view."""

    value: Value
    strides: Sequence[int]
    is_read_only: bool = False


@dataclass(eq=False)
class _Binding:
    """A tensor as a chain of views of a storage. `value` is current as long as the storage holds `source`."""

    tensor: Tensor
    storage: _Storage
    views: tuple[Node, ...]
    source: Value
    value: Value

    def __post_init__(self) -> None:
        self.memory = self.tensor.untyped_storage(), self.tensor.stride()


class Recorder(TorchDispatchMode):
    """Builds a graph from the PyTorch code that is run through `call`."""

    def __init__(self, fake_mode: FakeTensorMode, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.fake_mode, self.device = fake_mode, device
        self.builder = GraphBuilder()
        self.decompositions = DECOMPOSITIONS
        self.constants: dict[Value, Tensor] = {}
        self.checks: list[Check] = []
        self._bindings: dict[int, _Binding] = {}

    def bind(self, tensor: Tensor, value: Value | None = None) -> Value:
        """Make `tensor` stand for `value`, by default a new input."""
        value = value or Value.like(tensor)
        self._bindings[id(tensor)] = _Binding(tensor, _Storage(value, tensor.stride()), (), value, value)
        return value

    def bind_read_only(self, tensor: Tensor, constant: Tensor | None = None) -> Value:
        value = self.bind(tensor)
        self._bindings[id(tensor)].storage.is_read_only = True
        if constant is not None:
            self.constants[value] = constant
        return value

    def call(self, function: Callable[..., Any], *args: Any) -> Any:
        """Record `function`. Values among `args` are passed as tensors, and tensors are returned as values."""

        def create_tensor(leaf: Any) -> Any:
            if not isinstance(leaf, Value):
                return leaf
            self.bind(tensor := torch.empty(leaf.shape, dtype=leaf.dtype, device=self.device), leaf)
            return tensor

        with self.fake_mode:
            tensors = map_leaves(create_tensor, args)
            with self:
                result = function(*tensors)
        return map_leaves(lambda leaf: self.read(leaf) if isinstance(leaf, Tensor) else leaf, result)

    def read(self, tensor: Tensor) -> Value:
        binding = self._get_binding(tensor)
        if binding.source is not binding.storage.value:
            binding.source = binding.storage.value
            binding.value = self.builder.replay_views(binding.source, binding.views)[-1]
        return binding.value

    def verify_bindings(self) -> None:
        """An assignment to `.data` calls no operator, so it shows only in the tensor's storage."""
        if any(
            each.memory != (each.tensor.untyped_storage(), each.tensor.stride()) for each in self._bindings.values()
        ):
            raise NotBatchable("loss assigns to a tensor's .data", "Use copy_ on a buffer, or detach")

    def _get_binding(self, tensor: Tensor) -> _Binding:
        if id(tensor) not in self._bindings:
            if isinstance(tensor, FakeTensor):
                raise NotBatchable("a tensor is kept from one step to the next", "Store it in a buffer")
            if tensor.layout != torch.strided:
                raise NotBatchable("loss reads a sparse tensor", "Use a dense tensor")
            self.bind_read_only(tensor, tensor)
        return self._bindings[id(tensor)]

    def _write(self, tensor: Tensor, value: Value) -> None:
        binding = self._get_binding(tensor)
        if binding.storage.is_read_only:
            raise NotBatchable("loss writes to a parameter or to a tensor outside the model", "Store it in a buffer")
        binding.storage.value = self.builder.write_through_views(binding.storage.value, binding.views, value)

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace in ("prim", "profiler") or op.overloadpacket.__name__.startswith("sym_"):
            return op(*args, **kwargs)
        if _is_composite(op):
            with self:
                return op._op_dk(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        self.builder.location = find_user_location(_walk_stack())
        if op is aten._local_scalar_dense.default:
            return self._read_scalar(args[0])
        if op.overloadpacket is aten._assert_async:
            message = f"{(*args, 'an assertion failed')[1]} at {self.builder.location}"
            return self.checks.append(Check(self.read(args[0]), message))
        if torch.Tag.nondeterministic_seeded in op.tags:
            raise NotBatchable(f"{op} or its generator has no counter-based form", "Use torch.rand or torch.randn")
        if op._schema.is_mutable:
            return self._record_mutation(op, args, kwargs)
        arguments = bind_arguments(op, args, kwargs)
        if op is aten.lift_fresh.default and id(args[0]) not in self._bindings:
            self.bind(result := op(*args), self.read(args[0]))
            return result
        if (result := op(*args, **kwargs)) is None:
            raise NotBatchable(f"{op} checks values on the host", "Use another operator")
        if op.is_view or op.overloadpacket in (aten._unsafe_view, aten.unsafe_split, aten.unsafe_split_with_sizes):
            self._record_views(op, arguments, to_list(result))
        elif any(isinstance(output, Tensor) for output in to_list(result)):
            values = self._record_function(op, args, kwargs, arguments, to_list(result))
            for output, value in zip(to_list(result), values, strict=True):
                if output is not None and value is not None:
                    self.bind(output, self.builder.convert(value, Value.like(output)))
        return result

    def _record_function(
        self, op: Any, args: Any, kwargs: Any, arguments: Mapping[str, Any], outputs: Sequence[Tensor | None]
    ) -> Sequence[Value | None]:
        if op in self.decompositions:
            with self:
                decomposed = self.decompositions[op](*args, **kwargs)
            if decomposed is not NotImplemented:
                return [None if tensor is None else self.read(tensor) for tensor in to_list(decomposed)]
        values = [None if output is None else Value.like(output) for output in outputs]
        if op.overloadpacket in _FILL_VALUES:
            fill_value = arguments.get("fill_value", arguments.get("s", _FILL_VALUES[op.overloadpacket]))
            return [self.builder.add_full(next(filter(None, values)), fill_value)]
        if op.overloadpacket in (aten.clone, aten._to_copy, aten.lift_fresh_copy):
            return [self.read(args[0])]
        return self.builder.add_operator(op, map_arguments(self.read, arguments, Tensor), values)

    def _record_views(self, op: Any, arguments: Mapping[str, Any], outputs: Sequence[Tensor]) -> None:
        source = self.read(tensor := next(iter(arguments.values())))
        binding = self._get_binding(tensor)
        storage, views = binding.storage, binding.views
        if op is aten.as_strided.default:
            source, views = storage.value, ()
        chains = self.builder.describe_views(op, arguments, source, storage.strides, outputs)
        for output, chain in zip(outputs, chains, strict=True):
            value = self.builder.replay_views(source, chain)[-1]
            self._bindings[id(output)] = _Binding(output, storage, (*views, *chain), storage.value, value)

    def _record_mutation(self, op: Any, args: Any, kwargs: Any) -> Tensor:
        name, target = op.overloadpacket.__name__, args[0]
        functional = getattr(getattr(aten, name[:-1], None), op._overloadname, None) if name.endswith("_") else None
        if functional is None or not isinstance(target, Tensor):
            raise NotBatchable(f"{op} writes to its argument", "Use the out-of-place operator")
        with self:
            result = functional(*args, **kwargs)
        if torch.Tag.inplace_view in op.tags:
            op(*args, **kwargs)
            self._bindings[id(target)] = replace(self._bindings[id(result)], tensor=target)
        else:
            self._write(target, self.builder.convert(self.read(result), Value.like(target)))
        return target

    def _read_scalar(self, tensor: Tensor) -> Any:
        if getattr(tensor, "constant", None) is not None and self.read(tensor) in self.constants:
            return aten._local_scalar_dense.default(tensor)
        node = self.read(tensor).producer
        outcome = _ASSUMED_OUTCOMES.get(getattr(node and node.op, "overloadpacket", None))
        if node is None or outcome is None:
            raise NotBatchable("loss branches on a tensor's value or calls .item()", "Use torch.where")
        location = self.builder.location
        condition = self.call(lambda operand: operand.bool() == outcome, node.inputs[0])
        self.checks.append(Check(condition, location, is_assumption=True))
        return outcome

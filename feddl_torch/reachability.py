"""The Python state that user code can reach from some root objects."""

import dis
import hashlib
import pickle
import random
import sys
import sysconfig
import types
import weakref
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable, Mapping
from enum import Enum, auto
from functools import cached_property, lru_cache, partial, partialmethod
from pathlib import PurePath
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor, nn
from torch.utils.data import Dataset

GENERATOR_TYPES = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
MAX_CONTAINER_ENTRIES = 1000
MISSING = object()

_SCALAR_TYPES = frozenset({type(None), bool, int, float, complex, str, bytes})
_FRAMEWORKS = {"torch", "torchvision", "transformers", "peft", "timm", "datasets", "numpy", "tokenizers"}
_STDLIB_PATHS = (sysconfig.get_path("stdlib"), sysconfig.get_path("platstdlib"))
# Prefixes of qualified class names. The walk does not enter instances of these classes or of their subclasses.
_OUTPUT_CHANNELS = (
    *("_io.", "logging.", "socket.", "tempfile.", "threading.", "_thread.lock", "_thread.RLock", "concurrent."),
    *("tqdm.", "rich.", "torch.utils.tensorboard.", "tensorboardX.", "wandb.", "mlflow.", "_csv.", "csv.DictWriter"),
)
_LIBRARY_INTERNALS = (
    "torch._dynamo.",
    "torch._subclasses.",
    "torch._ops.",
    "typing._",
    "weakref.Proxy",
    "weakref.Callable",
    "_abc.",
)
_OPAQUE_CLASSES = ("feddl_torch.session.Session", "pandas.", "PIL.Image.Image")
_QUEUES = ("queue.", "_queue.", "asyncio.queues.", "multiprocessing.queues.")
# `ClientStreams` seeds these for each client.
_GLOBAL_GENERATORS = (torch.default_generator, vars(np.random.mtrand)["_rand"], vars(random)["_inst"])
# Descriptors and callables, with the attributes that hold what they call.
_WRAPPERS: dict[type, tuple[str, ...]] = {
    types.MethodType: ("__func__", "__self__"),
    partial: ("func", "args", "keywords"),
    partialmethod: ("func", "args", "keywords"),
    property: ("fget", "fset", "fdel"),
    cached_property: ("func",),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    types.BuiltinMethodType: ("__self__",),
    types.MethodWrapperType: ("__self__",),
}


class Kind(Enum):
    CONSTANT = auto()  # Immutable, and compared by value.
    EXTERNAL = auto()  # An output channel or a library's internal object, compared by identity.
    OPAQUE = auto()  # It has state that the walk cannot read.
    ITERATOR = auto()  # Opaque, and reading it changes it. Queues are included.
    MAPPING = auto()
    COLLECTION = auto()
    BUFFER = auto()
    TENSOR = auto()
    ARRAY = auto()
    GENERATOR = auto()
    VARIABLE = auto()
    WRAPPER = auto()
    FUNCTION = auto()
    CLASS = auto()
    MODULE = auto()
    INSTANCE = auto()


class Variable(NamedTuple):
    """A global (`owner` is a dict), a closure cell (`owner` is the cell) or a slot (`owner` is the instance)."""

    owner: Any
    name: str

    def get_value(self) -> object:
        if type(self.owner) is dict:
            return self.owner.get(self.name, MISSING)
        try:
            return object.__getattribute__(self.owner, self._get_attribute_name())
        except AttributeError, ValueError:
            return MISSING

    def set_value(self, value: object) -> None:
        if type(self.owner) is dict:
            self.owner[self.name] = value
            if value is MISSING:
                del self.owner[self.name]
        elif value is MISSING:
            object.__delattr__(self.owner, self._get_attribute_name())
        else:
            object.__setattr__(self.owner, self._get_attribute_name(), value)

    def _get_attribute_name(self) -> str:
        return "cell_contents" if type(self.owner) is types.CellType else self.name


class TypeInfo(NamedTuple):
    kind: Kind
    slot_names: tuple[str, ...]
    has_dict: bool
    is_dataset: bool


@lru_cache(maxsize=4096)
def inspect_type(cls: type) -> TypeInfo:
    members = (item for base in cls.__mro__ if "__slots__" in vars(base) for item in vars(base).items())
    slot_names = tuple(name for name, member in members if isinstance(member, types.MemberDescriptorType))
    kind = _classify_type(cls, len(slot_names))
    is_indexable = hasattr(cls, "__getitem__") and hasattr(cls, "__len__") and not issubclass(cls, (nn.Module, Mapping))
    has_dict = any("__dict__" in vars(base) for base in cls.__mro__) or cls.__module__ == "_thread"
    return TypeInfo(kind, slot_names, has_dict, kind is Kind.INSTANCE and (is_indexable or issubclass(cls, Dataset)))


def _classify_type(cls: type, slot_count: int) -> Kind:
    for bases, kind in (
        ((Enum, PurePath, np.generic, *_SCALAR_TYPES), Kind.CONSTANT),
        (random.SystemRandom, Kind.EXTERNAL),
        (Variable, Kind.VARIABLE),
        ((dict, types.MappingProxyType), Kind.MAPPING),
        ((list, tuple, set, frozenset, deque), Kind.COLLECTION),
        ((bytearray, array), Kind.BUFFER),
        (Tensor, Kind.TENSOR),
        (np.ndarray, Kind.ARRAY),
        (GENERATOR_TYPES, Kind.GENERATOR),
        ((*_WRAPPERS, weakref.ref), Kind.WRAPPER),
        ((types.FunctionType, type(inspect_type)), Kind.FUNCTION),
        (type, Kind.CLASS),
        (types.ModuleType, Kind.MODULE),
        ((nn.Module, types.SimpleNamespace), Kind.INSTANCE),
    ):
        if issubclass(cls, bases):
            return kind
    names = [f"{base.__module__}.{base.__name__}" for base in cls.__mro__]
    for prefixes, kind in (
        (_OUTPUT_CHANNELS + _LIBRARY_INTERNALS, Kind.EXTERNAL),
        (_OPAQUE_CLASSES, Kind.OPAQUE),
        (_QUEUES, Kind.ITERATOR),
        ("_thread._local", Kind.INSTANCE),
    ):
        if any(name.startswith(prefixes) for name in names):
            return kind
    # An instance that is larger than its Python-visible fields has fields in C.
    field_count = slot_count + (cls.__dictoffset__ > 0) + (cls.__weakrefoffset__ > 0)
    if cls.__basicsize__ <= object.__basicsize__ + field_count * tuple.__itemsize__:
        return Kind.INSTANCE
    if hasattr(cls, "__next__"):
        return Kind.ITERATOR
    if any(vars(base).get("__hash__") for base in cls.__mro__[:-1]) and cls.__hash__ is not None:
        return Kind.CONSTANT
    is_descriptor = hasattr(cls, "__get__")
    return Kind.EXTERNAL if is_descriptor or cls.__module__.partition(".")[0] in _FRAMEWORKS else Kind.OPAQUE


@lru_cache(maxsize=4096)
def _get_package(module_name: str) -> str | None:
    """The installed package that contains the module, "" for the user's own files, or None for a framework."""
    package = module_name.partition(".")[0]
    path = getattr(sys.modules.get(module_name), "__file__", None) or ""
    if package == "feddl_torch":
        return None
    if "site-packages" in path or "dist-packages" in path:
        return "" if package == "__main__" else None if package in _FRAMEWORKS else package
    if not path:
        return None if package in sys.stdlib_module_names or package in _FRAMEWORKS else ""
    return None if path.startswith(_STDLIB_PATHS) and package != "__main__" else ""


@lru_cache(maxsize=4096)
def _get_code_names(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...], tuple[str, ...]]:
    """The globals, the imported modules and all names in `code`, nested code included."""
    instructions = list(dis.get_instructions(code))
    own = (
        [item.argval for item in instructions if item.opname.endswith("_GLOBAL") or item.opname == "LOAD_NAME"],
        [item.argval for item in instructions if item.opname == "IMPORT_NAME"],
        [*code.co_names, *(value for value in code.co_consts if type(value) is str and value.isidentifier())],
    )
    nested = [_get_code_names(value) for value in code.co_consts if isinstance(value, types.CodeType)]
    names = [tuple(sorted(set().union(*group))) for group in zip(own, *nested, strict=True)]
    return names[0], names[1], names[2]


def get_class_attributes(cls: type) -> dict[str, Any]:
    """Without the metadata that Python adds lazily, such as `__slotnames__` at the first copy."""
    return {
        name: value
        for name, value in vars(cls).items()
        if not name.startswith("__") or (callable(value) and not name.startswith("__annotate"))
    }


class Node(NamedTuple):
    value: Any
    kind: Kind
    parent: Node | None
    in_dataset: bool


class ObjectGraph:
    """A breadth-first walk. Numbers and strings are children, but not nodes.

    Args:
        follow_code: Also follow the classes, functions and modules of user code. If false, only instance state.
        max_entries: The entries of a data set's larger containers are not visited.
        enter_datasets: If false, the attributes of a `torch.utils.data.Dataset` are not visited.
        roots_are_datasets: Treat the roots as data sets, whatever their types.

    Attributes:
        children: For each node, the objects that it refers to directly.
        indices: The index in `nodes` of each visited object, by `id`.
    """

    def __init__(
        self,
        roots: Iterable[object],
        *,
        follow_code: bool = True,
        max_entries: float = MAX_CONTAINER_ENTRIES,
        enter_datasets: bool = True,
        roots_are_datasets: bool = False,
    ) -> None:
        roots = list(roots)
        self.nodes: list[Node] = []
        self.children: list[list[Any]] = []
        self.indices: dict[int, int] = {}
        self._follow_code, self._max_entries, self._enter_datasets = follow_code, max_entries, enter_datasets
        bases = {base for root in roots for base in type(root).__mro__}
        self._user_packages = {"", *(_get_package(str(base.__module__)) for base in bases)} - {None}
        self._names: set[str] = set()
        self._modules: list[Node] = []
        self._globals: dict[tuple[int, str], Variable] = {}
        self._add_nodes(roots, None, roots_are_datasets)
        while len(self.children) < len(self.nodes):
            while len(self.children) < len(self.nodes):
                self.children.append(self._visit_node(self.nodes[len(self.children)]))
            # Any function may be passed a module, so the names of all visited code count for each module.
            for node in self._modules:
                names = sorted(name for name in self._names if not name.startswith("__"))
                self._add_nodes(self._get_globals(vars(node.value), names), node, False)

    def _add_nodes(self, values: Iterable[Any], parent: Node | None, in_dataset: bool) -> None:
        nodes, indices = self.nodes, self.indices
        for value in values:
            if (cls := type(value)) not in _SCALAR_TYPES and id(value) not in indices:
                kind = inspect_type(cls).kind  # type: ignore[arg-type]
                if kind is Kind.GENERATOR and any(value is generator for generator in _GLOBAL_GENERATORS):
                    kind = Kind.EXTERNAL
                indices[id(value)] = len(nodes)
                nodes.append(tuple.__new__(Node, (value, kind, parent, in_dataset)))

    def _get_globals(self, namespace: dict[str, Any], names: Iterable[str]) -> list[Variable]:
        return [self._globals.setdefault((id(namespace), name), Variable(namespace, name)) for name in names]

    def is_user_code(self, module_name: object) -> bool:
        return self._follow_code and _get_package(str(module_name)) in self._user_packages

    def _visit_node(self, node: Node) -> list[Any]:
        value, kind, _, in_dataset = node
        cls = type(value)
        # Most nodes of a model are its empty hook tables.
        if cls in _PLAIN_CONTAINERS and not value:
            return []
        children: list[Any] = []
        if kind is Kind.MAPPING or kind is Kind.COLLECTION:
            children = [*value.keys(), *value.values()] if kind is Kind.MAPPING else list(value)
            if len(value) > self._max_entries and (in_dataset or isinstance(children[0], (tuple, Dataset))):
                return children
        elif kind is Kind.ARRAY and value.dtype == object:
            children = list(value.flat)
            if value.size > self._max_entries:
                return children
        elif kind is Kind.VARIABLE:
            children = [value.get_value()]
        elif kind in _CODE_KINDS:
            children, in_dataset = self._get_code_children(node), False
        if kind in _KINDS_WITH_ATTRIBUTES and cls not in _PLAIN_CONTAINERS:
            info = inspect_type(cls)  # type: ignore[arg-type]
            if not self._enter_datasets and issubclass(cls, Dataset):
                return [*getattr(value, "__dict__", {}).values()]
            in_dataset |= info.is_dataset
            children += [Variable(value, name) for name in info.slot_names]
            if info.has_dict:
                children.append(object.__getattribute__(value, "__dict__") if kind is Kind.TENSOR else vars(value))
            if self.is_user_code(cls.__module__):
                children.append(cls)
        self._add_nodes(children, node, in_dataset)
        return children

    def _get_code_children(self, node: Node) -> list[Any]:
        value, kind = node.value, node.kind
        if kind is Kind.WRAPPER:
            if not self._follow_code and not isinstance(value, (types.MethodType, partial)):
                return []
            if isinstance(value, weakref.ref):
                return [value()]
            names = next(names for base, names in _WRAPPERS.items() if isinstance(value, base))
            return [getattr(value, "__name__", None), *(getattr(value, name) for name in names)]
        if kind is Kind.MODULE:
            if self.is_user_code(vars(value).get("__name__")):
                self._modules.append(node)
            return []
        if kind is Kind.CLASS:
            if not self.is_user_code(value.__module__):
                return []
            attributes = get_class_attributes(value)
            return [*attributes, *attributes.values(), *value.__bases__]
        if not self._follow_code:
            return []
        if type(value) is not types.FunctionType or not self.is_user_code(value.__globals__.get("__name__")):
            return [vars(value).get("__wrapped__")]
        global_names, imported_names, all_names = _get_code_names(value.__code__)
        self._names.update(all_names)
        return [
            *self._get_globals(value.__globals__, global_names),
            *map(Variable, value.__closure__ or (), value.__code__.co_freevars, strict=True),
            *map(sys.modules.get, imported_names),
            *(value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)),
        ]


_PLAIN_CONTAINERS = frozenset({dict, list, tuple, set, OrderedDict})
_CODE_KINDS = (Kind.FUNCTION, Kind.CLASS, Kind.WRAPPER, Kind.MODULE)
_KINDS_WITH_ATTRIBUTES = (Kind.INSTANCE, Kind.TENSOR, Kind.MAPPING, Kind.COLLECTION)


def format_path(node: Node, key: object = MISSING) -> str:
    """An expression for the node, such as `Trainer.statistics['mean']`, or for its entry or attribute `key`."""
    value, kind, parent, _ = node
    if key is not MISSING:
        is_namespace = kind is Kind.CLASS or (parent is not None and _is_attribute_dict(parent, value))
        return format_path(node) + (f".{key}" if is_namespace else f"[{key!r}]")
    if kind is Kind.CLASS or (kind is Kind.FUNCTION and hasattr(value, "__name__")):
        return str(value.__qualname__.rpartition("<locals>.")[2])
    if kind is Kind.MODULE:
        return str(value.__name__)
    if parent is None:
        return type(value).__name__
    if kind is Kind.VARIABLE:
        return str(value.name) if parent.kind is Kind.FUNCTION else f"{format_path(parent)}.{value.name}"
    entries: Iterable[tuple[object, object]] = ()
    if parent.kind is Kind.CLASS:
        entries = vars(parent.value).items()
    elif parent.kind is Kind.MAPPING:
        entries = parent.value.items()
    elif parent.kind is Kind.COLLECTION:
        entries = enumerate(parent.value)
    elif parent.kind is Kind.FUNCTION and not _is_attribute_dict(parent, value):
        return f"{format_path(parent)}.{'__defaults__' if type(value) is tuple else '__kwdefaults__'}"
    return format_path(parent, next((name for name, entry in entries if entry is value), MISSING))


def _is_attribute_dict(parent: Node, value: object) -> bool:
    return getattr(parent.value, "__dict__", None) is value


def find_tensors(*roots: object) -> list[Tensor]:
    """The tensors that `copy.deepcopy` of the roots would copy."""
    graph = ObjectGraph(roots, follow_code=False, max_entries=float("inf"))
    return [node.value for node in graph.nodes if node.kind is Kind.TENSOR]


def get_generator_state(generator: Any) -> object:
    """The state of a generator of any of `GENERATOR_TYPES`, in a form that supports `==`."""
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.Random):
        return generator.getstate()
    is_legacy = isinstance(generator, np.random.RandomState)
    return pickle.dumps(generator.get_state(legacy=False) if is_legacy else generator.bit_generator.state)


def fingerprint_state(*roots: object, tensor_identity: bool = True) -> object:
    """A value that compares equal to an earlier one if no reachable Python value has changed.

    Tensors count by identity and metadata, never by value, and with `tensor_identity=False` by shape and dtype alone.
    If an object's state cannot be read, the result equals no other.
    """
    graph = ObjectGraph(roots, enter_datasets=False)
    indices, tokens = graph.indices, list[object]()
    # Tokens contain ids, so the objects must outlive the fingerprint.
    references = _References()
    for children in (roots, *graph.children):
        tokens.append(len(children))
        for child in children:
            if (cls := type(child)) in _SCALAR_TYPES:
                # 1, 1.0 and True are equal, as are 0.0 and -0.0, and NaN is unequal to itself.
                tokens.append(child if cls is str or child is None else (cls, repr(child) if cls is float else child))
            elif (index := indices.get(id(child))) is not None:
                tokens.append(index)
            else:
                tokens.append((id(child),))
                references.append(child)
    for value, kind, _, _ in graph.nodes:
        tokens.append(cls := type(value))
        if kind is Kind.MAPPING or kind is Kind.COLLECTION or kind is Kind.INSTANCE or kind is Kind.WRAPPER:
            continue
        if kind is Kind.OPAQUE or kind is Kind.ITERATOR:
            return object()
        if kind is Kind.TENSOR:
            tokens.append((None if value.is_nested or nn.parameter.is_lazy(value) else value.shape, value.dtype))
            if tensor_identity:
                is_strided = value.layout == torch.strided and not (value.is_nested or nn.parameter.is_lazy(value))
                tokens.append((id(value), value.stride() if is_strided else None, value.device, value.requires_grad))
                references.append(value)
        elif kind is Kind.ARRAY:
            tokens.append((value.shape, value.dtype, value.dtype == object or hash_array(value)))
        elif kind is Kind.GENERATOR:
            tokens.append(get_generator_state(value))
        elif kind is Kind.BUFFER:
            tokens.append(bytes(value))
        elif kind is Kind.VARIABLE:
            tokens.append(value.name)
        elif kind is Kind.CONSTANT:
            tokens.append(value.tobytes() if isinstance(value, np.generic) else value)
        elif not (cls is types.FunctionType and graph.is_user_code(value.__globals__.get("__name__"))):
            tokens.append(id(value))
            references.append(value)
    return tokens, references


def hash_array(values: NDArray[Any]) -> bytes:
    has_buffer = values.flags.c_contiguous and values.dtype.kind in "biufc"
    return hashlib.sha256(values.data if has_buffer else values.tobytes()).digest()


class _References(list[object]):
    """Keeps objects alive without taking part in a comparison."""

    def __eq__(self, other: object) -> bool:
        return True

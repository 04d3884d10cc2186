"""The Python state of some objects, kept so that what a client changes can be found and undone."""

import operator
from array import array
from collections import OrderedDict, deque
from collections.abc import Iterable
from itertools import chain, starmap
from typing import Any

from feddl_torch.reachability import MISSING, Kind, Variable, get_class_attributes, inspect_type

_BUILTIN_CONTAINERS = (dict, OrderedDict, list, tuple, set)
_VALUES = operator.methodcaller("values")


def _same(now: Any, before: Any) -> bool:
    if isinstance(now, (bytearray, array)):
        return bytes(now) == bytes(before)
    if len(now) != len(before):
        return False
    if isinstance(now, dict) and not all(map(operator.is_, now.values(), before.values(), strict=True)):
        return False
    return bool(now == before) if isinstance(now, set) else all(map(operator.is_, now, before, strict=True))


def _put_back(now: Any, before: Any) -> None:
    now.clear()
    if isinstance(now, dict):
        for key, value in before.items():
            now[key] = value
    else:
        (now.update if isinstance(now, set) else now.extend)(before)


def _find_changed_keys(now: dict[Any, Any], before: dict[Any, Any]) -> list[Any]:
    return [key for key in {**before, **now} if now.get(key, MISSING) is not before.get(key, MISSING)]


def plain_settings(*objects: object) -> list[object]:
    """The objects' attributes that are numbers, strings or `None`, with their names."""
    return [
        item for owner in objects for item in vars(owner).items() if isinstance(item[1], (int, float, str, type(None)))
    ]


class Snapshot:
    """The objects' attributes and slots, and the contents of those that are containers. It does not look deeper.

    An object may also be a class or a `Variable`. With `attributes=False`, instances' attributes are left out.
    """

    def __init__(self, objects: Iterable[object], *, attributes: bool = True) -> None:
        self._variables: list[Variable] = []
        self._classes: list[tuple[type, dict[str, Any]]] = []
        self._attributes: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._containers: list[tuple[Any, Any]] = []
        for item in objects:
            if isinstance(item, Variable):
                self._variables.append(item)
            elif isinstance(item, type):
                self._classes.append((item, get_class_attributes(item)))
            elif isinstance(item, (bytearray, array)):
                self._containers.append((item, item[:]))
            elif isinstance(item, (dict, list, set, deque)):
                kind = dict if isinstance(item, dict) else set if isinstance(item, set) else list
                self._containers.append((item, kind(item)))
            if attributes and type(item) not in _BUILTIN_CONTAINERS:
                if isinstance(namespace := getattr(item, "__dict__", None), dict):
                    self._attributes.append((namespace, namespace.copy()))
                if (info := inspect_type(type(item))).kind is not Kind.CONSTANT:  # type: ignore[arg-type]
                    self._variables += [Variable(item, name) for name in info.slot_names]
        self._values = [variable.get_value() for variable in self._variables]
        pairs = (*self._attributes, *self._containers)
        self._empty = [now for now, before in pairs if not before]
        self._dicts: list[Any] = [now for now, before in pairs if before and isinstance(now, dict)]
        self._others = [(now, before) for now, before in pairs if before and not isinstance(now, dict)]
        self._dicts += [vars(cls) for cls, _ in self._classes]
        self._record_contents()

    def _record_contents(self) -> None:
        self._lengths, self._contents = list(map(len, self._dicts)), list(self._in_dicts())

    def _in_dicts(self) -> Iterable[object]:
        return chain.from_iterable((*self._dicts, *map(_VALUES, self._dicts)))

    def assignments(self) -> list[tuple[dict[str, Any], str]]:
        """Each attribute that has been assigned since, as its owner's `__dict__` and its name."""
        return [
            (now, name)
            for now, before in self._attributes
            if not _same(now, before)
            for name, value in now.items()
            if name not in before or before[name] is not value
        ]

    def changed(self) -> bool:
        # Each step asks this of hundreds of dicts, so they are compared without a Python call for each.
        return (
            any(self._empty)
            or list(map(len, self._dicts)) != self._lengths
            or not all(map(operator.is_, self._in_dicts(), self._contents, strict=True))
            or not all(starmap(_same, self._others))
            or not all(map(operator.is_, map(Variable.get_value, self._variables), self._values, strict=True))
        )

    def find_change(self) -> tuple[object, object] | None:
        """A changed container, class or variable, and its changed key or `MISSING`."""
        if not self.changed():
            return None
        for variable, value in zip(self._variables, self._values, strict=True):
            if variable.get_value() is not value:
                return variable, MISSING
        for cls, before in self._classes:
            for name in _find_changed_keys(get_class_attributes(cls), before):
                return cls, name
        for now, before in (*self._attributes, *self._containers):
            if (now or before) and not _same(now, before):
                return now, next(iter(_find_changed_keys(now, before) if isinstance(now, dict) else ()), MISSING)
        # Only a class's metadata has changed.
        self._record_contents()
        return None

    def restore(self, *, containers: bool = True) -> None:
        if not self.changed():
            return
        for now, before in (*self._attributes, *(self._containers if containers else ())):
            if (now or before) and not _same(now, before):
                _put_back(now, before)
        for variable, value in zip(self._variables, self._values, strict=True):
            if variable.get_value() is not value:
                variable.set_value(value)
        for cls, before in self._classes:
            for name in _find_changed_keys(get_class_attributes(cls), before):
                if name in before:
                    setattr(cls, name, before[name])
                else:
                    delattr(cls, name)
        # Restoring a deleted class attribute changes the order of the class's dict.
        if self._classes and containers:
            self._record_contents()

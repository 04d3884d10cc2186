"""Settings of any kind as named plain values, which JSON can hold and two runs can be compared by."""

import argparse
import dataclasses
import enum
import hashlib
import inspect
import math
import re
from annotationlib import Format
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from numbers import Integral, Real
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from feddl_torch.weights import named_tensors, raw_bytes

Plain = bool | int | float | str | None
_DEEPEST, _LONGEST = 4, 32
# Both are for names in snake case. Most numbers near a token or a key are counts and ids, such as pad_token_id.
_SECRET_TEXT = re.compile(r"(seed|token|key|secret|password)s?(?![a-z])")
_SECRET_NUMBER = re.compile(r"(seed|secret|password)s?(?![a-z])|(token|key)s?$")
_COUNT = re.compile(r"[._](max|min|num|n|total)_\w*(tokens|keys)$")
_NO_SETTING = re.compile(r"^_|version$|^training$")
_CLOCK = (1e9, 1e10)


def digest(pieces: Iterable[Any]) -> str:
    hashed = hashlib.sha256()
    for piece in pieces:
        hashed.update(raw_bytes(piece) if isinstance(piece, Tensor) else repr(piece).encode())
    return hashed.hexdigest()[:16]


class Describer:
    """Describes each object once, and those in `skipped` never. Paths and clock times are no settings."""

    def __init__(self, skipped: Iterable[object] = ()) -> None:
        self._seen = {id(item): item for item in skipped}

    def __call__(self, name: str, value: Any, depth: int = _DEEPEST) -> Iterator[tuple[str, Plain]]:
        if isinstance(value, np.ndarray) and value.dtype.kind in "biuf":
            value = torch.tensor(value.copy(), device="cpu")
        if isinstance(value, (enum.Enum, torch.dtype)):
            yield name, str(value)
        elif isinstance(value, (bool, type(None))):
            yield name, value
        elif isinstance(value, (str, Real)):
            yield from _scalar(name, value)
        elif isinstance(value, (list, tuple, set, frozenset)) and depth:
            items = [repr(item) for inner in value for _, item in self(name, inner, depth - 1)]
            items = items if isinstance(value, (list, tuple)) else sorted(items)
            yield name, f"[{', '.join(items)}]" if len(items) <= _LONGEST else f"list {digest(items)}"
        elif id(value) not in self._seen:
            self._seen[id(value)] = value
            yield name, _label(value)
            # Under a secret's name, the keys may be the secrets.
            secret_keys = isinstance(value, Mapping) and _is_secret(name, "")
            parts = {"values": list(value.values())} if secret_keys else _parts(value)
            yield from self.parts(name, parts if depth else {}, depth - 1)

    def parts(self, name: str, parts: Mapping[Any, Any], depth: int = _DEEPEST) -> Iterator[tuple[str, Plain]]:
        for key, inner in parts.items():
            if not _NO_SETTING.search(str(key)):
                yield from self(f"{name}.{key}", inner, depth)


def _scalar(name: str, value: str | Real) -> Iterator[tuple[str, Plain]]:
    plain = value if isinstance(value, str) else int(value) if isinstance(value, Integral) else float(value)
    if re.search(r"[/\\]", plain) if isinstance(plain, str) else _CLOCK[0] < plain < _CLOCK[1] and "seed" not in name:
        return
    if _is_secret(name, plain):
        yield name, hidden(plain)
    else:
        yield name, str(plain) if isinstance(plain, float) and not math.isfinite(plain) else plain


def _is_secret(name: str, value: str | float) -> bool:
    words = re.sub("(?<=[a-z])(?=[A-Z])", "_", name).lower()
    if isinstance(value, str):
        return len(value) > _LONGEST or bool(_SECRET_TEXT.search(words))
    return bool(_SECRET_NUMBER.search(words)) and not _COUNT.search(words)


def hidden(value: Plain) -> str:
    return f"hidden {digest([value])}"


def _label(value: Any) -> str:
    if isinstance(value, Tensor):
        # Coarse, since two machines may compute one table with different last bits.
        values = value.detach().to_dense().cpu().flatten().abs().double().nan_to_num(0, 0, 0)
        moment = values @ torch.linspace(1, 2, len(values), dtype=torch.float64, device="cpu")
        return f"tensor {tuple(value.shape)} {digest([f'{moment:.5g}'])}"
    if isinstance(value, Mapping):
        return f"mapping {digest(sorted(map(str, value)))}"
    return value.__name__ if inspect.isroutine(value) or inspect.isclass(value) else type(value).__name__


def _holds_settings(value: object) -> bool:
    named_so = re.search("Conf|Cfg|Settings|Options|Arg|[Pp]arams", type(value).__name__)
    return bool(named_so) or dataclasses.is_dataclass(value) or isinstance(value, (SimpleNamespace, argparse.Namespace))


def _parts(value: Any) -> Mapping[Any, Any]:
    """An object that is not made of settings, such as a logger, has none."""
    if isinstance(value, Mapping):
        return value if len(value) <= _LONGEST else {"values": list(value.values())}
    if isinstance(value, partial):
        return {"function": value.func, "arguments": value.args, **value.keywords}
    if inspect.isfunction(value):
        return _captured(value)
    if isinstance(value, nn.Module):
        return {**vars(value), **named_tensors(value)}
    if inspect.isclass(value) or not _holds_settings(value):
        return {}
    fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
    parts = {field.name: getattr(value, field.name, None) for field in fields} | getattr(value, "__dict__", {})
    return parts | {field.name: None for field in fields if not field.repr}


def _captured(function: Callable[..., Any]) -> dict[str, Any]:
    """The numbers that a function reads from around it, as the values of a sweep often are."""
    with suppress(ValueError):
        found = inspect.getclosurevars(function)
        # Evaluated, an annotation may name what only a type checker imports.
        parameters = inspect.signature(function, annotation_format=Format.STRING).parameters.values()
        # A global integer is more often a counter or a rank.
        values = {name: value for name, value in found.globals.items() if not isinstance(value, int)}
        values |= {**found.nonlocals, **{parameter.name: parameter.default for parameter in parameters}}
        for name, holder in list(values.items()):
            if _holds_settings(holder):
                values |= {f"{name}.{k}": v for k, v in _parts(holder).items() if k in function.__code__.co_names}
        return {name: value for name, value in values.items() if isinstance(value, (int, float))}
    return {}

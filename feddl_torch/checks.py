"""Checks of settings. Each returns the accepted value or raises a one-line `SettingError`."""

import difflib
import inspect
import math
import os
from annotationlib import Format
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral, Real
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset

from feddl_torch.errors import SettingError


def number(name: str, value: object, *, low: float = 0, high: float = math.inf, exclusive: bool = False) -> float:
    """A finite number from `low` to `high`, or strictly between them."""
    if isinstance(value, Real) and not isinstance(value, bool):
        result = float(value)
        if math.isfinite(result) and (low < result < high if exclusive else low <= result <= high):
            return result
    if high == math.inf:
        wanted = f"above {low:g}" if exclusive else f"of at least {low:g}"
    else:
        wanted = f"strictly between {low:g} and {high:g}" if exclusive else f"from {low:g} to {high:g}"
    raise SettingError(f"{name} must be a finite number {wanted}, not {value!r}")


def integer(name: str, value: object, *, low: int = 1, high: float = math.inf) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and low <= int(value) <= high:
        return int(value)
    wanted = f"of at least {low}" if high == math.inf else f"from {low} to {int(high):,}"
    raise SettingError(f"{name} must be an integer {wanted}, not {value!r}")


def optional_integer(name: str, value: object, *, low: int = 1) -> int | None:
    return None if value is None else integer(name, value, low=low)


def flag(name: str, value: object) -> bool:
    if not isinstance(value, bool):
        raise SettingError(f"{name} must be True or False, not {value!r}")
    return value


def choice[T](name: str, value: T, options: Sequence[T]) -> T:
    if value not in options:
        raise SettingError(f"{name} must be one of {', '.join(map(repr, options))}, not {value!r}")
    return value


def instance[T](name: str, value: object, kind: type[T]) -> T:
    if not isinstance(value, kind):
        found = f"the class {value.__name__}" if isinstance(value, type) else type(value).__name__
        raise SettingError(f"{name} must be an instance of {kind.__name__}, not {found}")
    return value


def optional_instance[T](name: str, value: object, kind: type[T]) -> T | None:
    return None if value is None else instance(name, value, kind)


def optional_function[T](name: str, value: T, form: str) -> T:
    if value is not None and not callable(value):
        raise SettingError(f"{name} must be a function `{form}`, not {type(value).__name__}")
    return value


def path(name: str, value: object) -> Path:
    if not (isinstance(value, (str, os.PathLike)) and os.fspath(value)):
        raise SettingError(f"{name} must be a path, not {type(value).__name__ if value else repr(value)}")
    return Path(value).expanduser().absolute()


def indexed_length(name: str, value: Any, *, wanted: str = "a map-style data set", empty: bool = False) -> int:
    """The length of something that is read by position."""
    indexed = hasattr(value, "__len__") and hasattr(value, "__getitem__")
    if not indexed or isinstance(value, (IterableDataset, Mapping, str)):
        found = type(value).__name__ + "; give its .dataset" * isinstance(value, DataLoader)
        raise SettingError(f"{name} must be {wanted}, read with len() and [position], not {found}")
    if isinstance(value, tuple) and len(value) == 2 and all(getattr(item, "ndim", 0) for item in value):
        raise SettingError(f"{name} is a pair of arrays; wrap them as torch.utils.data.TensorDataset(inputs, labels)")
    if not (len(value) or empty):
        raise SettingError(f"{name} is empty")
    return len(value)


def device(value: str | torch.device) -> torch.device:
    """A CPU, or a CUDA device that this machine has."""
    try:
        result = torch.device(value)
    except RuntimeError, TypeError:
        result = None
    if result is None or result.type not in ("cpu", "cuda"):
        raise SettingError(f"device must be 'cpu', 'cuda' or 'cuda:N', not {str(value)!r}")
    if result.type == "cuda" and (result.index or 0) >= (count := torch.cuda.device_count()):
        raise SettingError(f"device '{result}' is missing: torch finds {count} CUDA devices here; use device='cpu'")
    return result


def held_ids(optimizer: torch.optim.Optimizer) -> set[int]:
    """The ids of the tensors that the optimiser changes."""
    return {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Whether the optimiser evaluates the loss itself, as L-BFGS does."""
    closure = inspect.signature(optimizer.step, annotation_format=Format.STRING).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about a misspelt name."""
    spellings = {option.lower(): option for option in known}
    close = difflib.get_close_matches(name.lower(), spellings, n=1)
    return f"did you mean {spellings[close[0]]}?" if close else f"the choices are {', '.join(spellings.values())}"

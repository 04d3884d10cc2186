"""Every error and warning that the package raises on purpose."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager


class FedDLError(Exception):
    """Base of all deliberate errors. Each one also derives from the fitting built-in."""


class SettingError(FedDLError, ValueError):
    """A setting, model or data set that cannot be used as given."""


class UnknownAttributeError(FedDLError, AttributeError):
    """An assignment to an attribute that does not exist or cannot be changed."""


class BudgetError(FedDLError, RuntimeError):
    """The next round would spend more than the privacy budget."""


class ClientError(FedDLError, RuntimeError):
    """A client's trainer or data raised. The original error is the `__cause__`."""


class WorkerError(FedDLError, RuntimeError):
    """Another process of a `torchrun` job failed or was lost."""


class ProtocolError(FedDLError, ValueError):
    """A message is damaged or replayed, or asks for what must not be revealed."""


class NetworkError(FedDLError, ConnectionError):
    """The other side of a real federation cannot be reached, or will not work with this one."""


class StorageError(FedDLError, OSError):
    """A run folder is damaged, in use, or cannot be written."""


class DivergenceError(FedDLError, FloatingPointError):
    """A server step would have left the model with NaN or infinite weights."""


class DataUnavailableError(FedDLError, FileNotFoundError):
    """A data set is not on disk and could not be downloaded."""


class MissingExtraError(FedDLError, ImportError):
    """An optional dependency is not installed."""


@contextmanager
def needing(advice: str) -> Iterator[None]:
    """For imports of a package that may not be installed."""
    try:
        yield
    except ImportError as error:
        raise MissingExtraError(advice) from error


class FedDLWarning(UserWarning):
    """Something that the operator should know, and that does not stop the run."""


def warn(message: str) -> None:
    warnings.warn(message, FedDLWarning, stacklevel=2)


class WarnOnce:
    """Gives one warning for each topic, however often the topic comes up."""

    def __init__(self) -> None:
        self._topics: set[str] = set()

    def __call__(self, topic: str, message: str) -> None:
        if topic not in self._topics:
            self._topics.add(topic)
            warn(message)


def one_line(error: BaseException) -> str:
    """The error's type and the first line of its text."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0]}" if lines else type(error).__name__

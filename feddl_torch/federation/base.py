"""What a round asks of whoever holds its clients."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext

from torch import Tensor

from feddl_torch.engine.request import Request
from feddl_torch.participant.evaluation import Metrics
from feddl_torch.privacy.plan import Collection, Plan, Roster
from feddl_torch.server import Server
from feddl_torch.weights import Layout


class Federation:
    """The defaults suit one process that has no one to agree with, and clients that are always there.

    Attributes:
        watched: Whether others can see who is drawn.
    """

    population: int
    dropout_rate = 0.0
    processes = 1
    leads = True
    watched = False

    def roster(self, request: Request) -> Roster | None:
        """What the clients have declared, once that is known."""
        return None

    def collect(self, request: Request, cohort: Sequence[int], collection: Collection) -> None:
        """Bring the cohort's uploads into the collection's reducer."""
        raise NotImplementedError

    def listed_sizes(self) -> list[int]:
        """Every client's number of examples, or none if they are not cheap to know."""
        return []

    def binding_settings(self) -> dict[str, object]:
        """What a resumed run must have unchanged, beyond the number of clients."""
        return {}

    def refuse_unfit_for_dp(self, request: Request, *, per_example: bool) -> None:
        """Try the training of clients that are at hand."""

    def refuse_unfit_plan(self, plan: Plan) -> None:
        """Raise if these clients cannot follow it."""

    def announce(self, server: Server, run: str, diagnostics: bool) -> None:
        """Let clients learn the terms of the run with this name."""

    def await_clients(self) -> None:
        """Return when a round is worth charging."""

    def shared_metrics(self, request: Request) -> dict[int, tuple[int, Metrics]]:
        """The number of examples and the results of each client that evaluates the model on data of its own."""
        return {}

    def finish(self) -> None:
        """The model is final."""

    def all_or_none(self) -> AbstractContextManager[None]:
        """A stretch of the round that fails in every process if it fails in one."""
        return nullcontext()

    def agree(self, request: Request, settings: Callable[[Request], str]) -> Request:
        """The request that every process will work on, from the same model."""
        return request

    def from_leader(self, files: Mapping[str, bytes], names: Sequence[str]) -> Mapping[str, bytes]:
        """Those of the named files that the leading process has."""
        return files

    def cohort(self, draw: Callable[[], list[int]]) -> list[int]:
        return draw()

    def released(self, release: Callable[[], Tensor], layout: Layout) -> Tensor:
        return release()


class Sites(ABC):
    """Clients that are not simulated."""

    @abstractmethod
    def _federation(self) -> Federation:
        """For the one session that they serve."""

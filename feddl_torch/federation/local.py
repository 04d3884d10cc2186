"""Clients that are simulated in this process."""

from collections.abc import Iterator, Sequence
from functools import partial

from feddl_torch.blocks import Block
from feddl_torch.data.reader import Data
from feddl_torch.engine.dispatch import Engine
from feddl_torch.engine.request import Request
from feddl_torch.federation.base import Federation
from feddl_torch.federation.roster import SimulatedRoster, check_clients, listed_sizes, members, refuse_moved_clients
from feddl_torch.federation.secure import simulate_secure_sum
from feddl_torch.participant import uploads
from feddl_torch.participant.fitness import refuse_unfit_for_dp
from feddl_torch.privacy.integers import IntegerSum
from feddl_torch.privacy.plan import Collection
from feddl_torch.randomness import derive_seed

_CLIENTS_TO_TRY = 20


class LocalFederation(Federation):
    def __init__(self, clients: Sequence[Data], engine: Engine, dropout_rate: float) -> None:
        self.population = check_clients("clients", clients)
        self.engine = engine
        self.dropout_rate = dropout_rate
        self._clients = clients
        self._enrolled = tuple(clients) if type(clients) is list else None

    def roster(self, request: Request) -> SimulatedRoster:
        return SimulatedRoster(request, self._clients)

    def listed_sizes(self) -> list[int]:
        return listed_sizes(self._clients)

    def collect(self, request: Request, cohort: Sequence[int], collection: Collection) -> None:
        self._collect_from(self._staying(request, cohort), request, cohort, collection)

    def _collect_from(
        self, staying: Sequence[int], request: Request, cohort: Sequence[int], collection: Collection
    ) -> None:
        reducer, uploads_of = collection.reducer, partial(self._uploads, request, collection)
        with request.training():
            if isinstance(reducer, IntegerSum) and reducer.masked:
                simulate_secure_sum(request, cohort, staying, reducer, uploads_of)
            else:
                for block in uploads_of(staying):
                    reducer.add(block)

    def _staying(self, request: Request, cohort: Sequence[int]) -> Sequence[int]:
        """The clients that do not drop out. Each one's fate depends on no other client and on no data."""
        if not (bar := self.dropout_rate * 2**63):
            return cohort
        return [client for client in cohort if derive_seed(request.seed, "dropout", request.round, client) >= bar]

    def _uploads(self, request: Request, collection: Collection, senders: Sequence[int]) -> Iterator[Block]:
        if request.private and self._enrolled:
            refuse_moved_clients(self._enrolled, self._clients, senders)
        return uploads(request, self.engine, collection, senders, members(request, self._clients, senders))

    def refuse_unfit_for_dp(self, request: Request, *, per_example: bool) -> None:
        tried = range(min(self.population, _CLIENTS_TO_TRY))
        refuse_unfit_for_dp(request, lambda: members(request, self._clients, tried), per_example=per_example)

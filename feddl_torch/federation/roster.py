"""The simulated clients, each read only when it is needed."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import torch

from feddl_torch import checks
from feddl_torch.data.reader import Data
from feddl_torch.engine.request import Client, Member, Request
from feddl_torch.errors import SettingError
from feddl_torch.trainer import batching_of


def check_clients(name: str, clients: Sequence[Data]) -> int:
    """The number of clients. No client is read."""
    wanted = "a sequence of data sets, such as fdl.partition(dataset, clients=100) returns"
    if isinstance(clients, (torch.utils.data.TensorDataset, torch.Tensor)):
        raise SettingError(f"{name} must be {wanted}, not one {type(clients).__name__}")
    return checks.indexed_length(name, clients, wanted=wanted)


def _is_lazy(clients: Sequence[Data]) -> bool:
    return type(clients) not in (list, tuple)


def listed_sizes(clients: Sequence[Data]) -> list[int]:
    """Every client's number of examples, or none where that would read lazy clients."""
    return [] if _is_lazy(clients) else [len(data) if hasattr(data, "__len__") else 0 for data in clients]


def refuse_moved_clients(enrolled: Sequence[Data], clients: Sequence[Data], ids: Iterable[int]) -> None:
    """New data may take a client's place, but another client's may not."""
    new = {id(clients[client]) for client in ids if client < len(clients) and clients[client] is not enrolled[client]}
    if new and not new.isdisjoint(map(id, enrolled)):
        raise SettingError("the list of clients was reordered, but privacy is accounted by position; leave its order")


def _size_of(data: Data) -> int:
    try:
        return checks.indexed_length("its data", data, empty=True)
    except SettingError as error:
        raise SettingError(f"{error}. To split one data set among clients, use fdl.partition") from None


def members(request: Request, clients: Sequence[Data], ids: Iterable[int]) -> Iterator[Member]:
    """Those of the clients that have data."""
    for client_id in ids:
        size = 0
        try:
            if _is_lazy(clients):
                with Client(request, Member(client_id, None)).isolate_loading(clients):
                    data = clients[client_id]
            else:
                data = clients[client_id]
            size = _size_of(data)
        except Exception as error:
            request.failures.handle(client_id, error)
        if size:
            if request.private and _is_lazy(clients):
                # Outside the `try`, since a rejected data set is a configuration error and not a client's failure.
                request.get_data_state(data)
            yield Member(client_id, data)


@dataclass(frozen=True)
class SimulatedRoster:
    """What the clients would declare for one request."""

    request: Request
    clients: Sequence[Data]

    def __post_init__(self) -> None:
        # A roster is created before its round is charged.
        if self.request.private and self.request.round == 1:
            self.request.check_shared_state([self.clients] if _is_lazy(self.clients) else self.clients)

    def sizes(self, clients: Iterable[int]) -> dict[int, int]:
        return {member.id: len(member.data) for member in members(self.request, self.clients, clients)}

    def batching(self, client: int, size: int) -> tuple[int, int]:
        return batching_of(self.request.trainer, size)

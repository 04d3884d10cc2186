"""Clients of one size, for an audit or a forecast of `RecordDP` that has no data."""

from collections.abc import Iterable
from typing import NamedTuple

from feddl_torch import checks
from feddl_torch.errors import SettingError
from feddl_torch.trainer import ClientTrainer, batching_of


class Rows(NamedTuple):
    """A `Roster` of clients that are all alike."""

    size: int = 1
    batch_size: int | None = None
    epochs: int = 1

    def sizes(self, clients: Iterable[int]) -> dict[int, int]:
        return dict.fromkeys(clients, self.size)

    def batching(self, client: int, size: int) -> tuple[int, int]:
        return batching_of(ClientTrainer(batch_size=self.batch_size, epochs=self.epochs), size)


def checked_rows(rows: int | None, batch_size: int | None, epochs: int, *, most: int) -> Rows | None:
    if rows is None:
        if (batch_size, epochs) != (None, 1):
            raise SettingError("batch_size and epochs matter to RecordDP alone, which needs rows")
        return None
    return Rows(
        checks.integer("rows", rows, high=most),
        checks.optional_integer("batch_size", batch_size),
        checks.integer("epochs", epochs, high=10**6),
    )

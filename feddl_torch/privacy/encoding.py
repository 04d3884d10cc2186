"""A client's half of a round, for modes in which an update is changed before it leaves."""

from collections.abc import Callable, Iterable, Iterator, Sequence

import torch
from torch import Tensor

from feddl_torch.blocks import Block, dense_block
from feddl_torch.precision import full_precision
from feddl_torch.privacy.clipping import Clip
from feddl_torch.privacy.figures import Figures, taken_losses, with_columns
from feddl_torch.reducers import Screen
from feddl_torch.tally import Tally
from feddl_torch.weights import Layout


def upload_block(layout: Layout, rows: Tensor, weights: Sequence[float], clients: Sequence[int]) -> Block:
    """A block over flat rows, each an update and any further columns."""
    block = dense_block(layout, rows[:, : layout.size].split(layout.sizes, dim=1), weights, clients)
    columns = rows[:, layout.size :]
    return with_columns(block, columns.to(layout.device, layout.dtype)) if columns.shape[1] else block


class Encoder:
    """Turns updates into uploads: clipped or held below `limit`, with `figures`, and given `noise(client, row)`.

    With `blanks`, a client without a usable update sends zero, of weight 0, since silence would tell on its data.
    """

    def __init__(
        self,
        layout: Layout,
        tally: Tally,
        *,
        clip: Clip | None = None,
        limit: float | None = None,
        figures: Figures | None = None,
        noise: Callable[[int, Tensor], None] | None = None,
        blanks: bool = True,
    ) -> None:
        self._layout, self._tally, self._clip, self._noise = layout, tally, clip, noise
        self._blanks, self._figures = blanks, figures
        self._screen = Screen(layout, tally, limit=limit)

    def uploads(self, blocks: Iterable[Block], senders: Sequence[int]) -> Iterator[Block]:
        layout, silent = self._layout, set(senders if self._blanks else ())
        for block in blocks:
            for formed in block.formed(layout):
                with full_precision(layout.device):
                    uploads = [self._upload(rows, squares) for rows, squares in self._screen.passed(formed)]
                for upload in uploads:
                    silent.difference_update(upload.clients)
                    yield upload
        width = layout.size + (self._figures.width if self._figures else 0)
        for client in sorted(silent):
            yield self._noised(torch.zeros(1, width, dtype=layout.dtype, device=layout.device), [0.0], [client])

    def _upload(self, block: Block, squares: Tensor) -> Block:
        values = block.rows()
        if self._clip is not None:
            scales = self._clip.scales(squares, values.dtype, self._tally).expand_as(squares)
            for tensor, column in zip(values.split(self._layout.sizes, dim=1), scales.T, strict=True):
                tensor.mul_(column[:, None])
        if self._figures and self._figures.width:
            columns = self._figures.columns(taken_losses(self._tally, block.clients), squares)
            values = torch.cat([values, columns.to(values.dtype)], dim=1)
        return self._noised(values, block.weights, block.clients)

    def _noised(self, values: Tensor, weights: Sequence[float], clients: Sequence[int]) -> Block:
        if self._noise is not None:
            for client, row in zip(clients, values, strict=True):
                self._noise(client, row)
        return upload_block(self._layout, values, weights, clients)


class ColumnSender:
    """Appends `columns(clients)` to updates, as they are or as `first` has encoded them."""

    def __init__(
        self, layout: Layout, columns: Callable[[Sequence[int]], Tensor], first: Encoder | ColumnSender | None = None
    ) -> None:
        self._layout, self._columns, self._first = layout, columns, first

    def uploads(self, blocks: Iterable[Block], senders: Sequence[int]) -> Iterator[Block]:
        for block in self._first.uploads(blocks, senders) if self._first else blocks:
            yield with_columns(block, self._columns(block.clients).to(self._layout.device, self._layout.dtype))

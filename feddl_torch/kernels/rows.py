"""Norms and scaled sums of all of a block's matrices at once, where torch would launch kernels for each.

The kernels find the matrices through a table of addresses. Importing this needs Triton.
"""

from collections.abc import Sequence
from functools import lru_cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from feddl_torch.kernels import OPTIONS

ROWS, WIDTH = 4, 1024


@triton.jit
def _piece(table: tl.tensor, pieces: tl.tensor, WIDTH: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's matrix, its row stride, and the columns that it takes: where they lie and which exist."""
    matrix = tl.load(pieces + 2 * tl.program_id(0))
    columns = tl.load(pieces + 2 * tl.program_id(0) + 1) + tl.arange(0, WIDTH)
    values = tl.load(table + 3 * matrix).to(tl.pointer_type(tl.float32))
    return matrix, tl.load(table + 3 * matrix + 1), columns, values + columns, columns < tl.load(table + 3 * matrix + 2)


@triton.jit(do_not_specialize=["count"])
def squares_kernel(
    table: tl.tensor, pieces: tl.tensor, out: tl.tensor, count: tl.tensor, ROWS: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    _, stride, _columns, values, inside = _piece(table, pieces, WIDTH)
    rows = tl.program_id(1) * ROWS + tl.arange(0, ROWS).to(tl.int64)
    wanted = inside[None, :] & (rows[:, None] < count)
    tile = tl.load(values[None, :] + rows[:, None] * stride, wanted, 0.0).to(tl.float64)
    tl.store(out + rows * tl.num_programs(0) + tl.program_id(0), tl.sum(tile * tile, 1), rows < count)


@triton.jit(do_not_specialize=["pieces"])
def gather_kernel(
    squares: tl.tensor, starts: tl.tensor, out: tl.tensor, pieces: tl.tensor, WIDTH: tl.constexpr
) -> None:
    """Adds up one row's pieces of one matrix in a fixed order, which atomic sums would not have."""
    matrix, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    start, end = tl.load(starts + matrix), tl.load(starts + matrix + 1)
    total = tl.zeros((WIDTH,), tl.float64)
    while start < end:
        own = start + tl.arange(0, WIDTH)
        total += tl.load(squares + row * pieces + own, own < end, 0.0)
        start += WIDTH
    tl.store(out + row * tl.num_programs(0) + matrix, tl.sum(total, 0))


@triton.jit(do_not_specialize=["count", "row_step", "matrix_step"])
def sum_kernel(
    table: tl.tensor,
    pieces: tl.tensor,
    totals: tl.tensor,
    scales: tl.tensor,
    count: tl.tensor,
    row_step: tl.tensor,
    matrix_step: tl.tensor,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
) -> None:
    matrix, stride, columns, values, inside = _piece(table, pieces, WIDTH)
    sums, first = tl.zeros((ROWS, WIDTH), tl.float32), 0
    while first < count:
        rows = first + tl.arange(0, ROWS).to(tl.int64)[:, None]
        factors = tl.load(scales + rows * row_step + matrix * matrix_step, rows < count, 0.0)
        sums += factors * tl.load(values[None, :] + rows * stride, inside[None, :] & (rows < count), 0.0)
        first += ROWS
    total = tl.load(totals + matrix).to(tl.pointer_type(tl.float32)) + columns
    tl.store(total, tl.load(total, inside) + tl.sum(sums, 0), inside)


@lru_cache(maxsize=32)
def _pieces(widths: tuple[int, ...], device: torch.device) -> tuple[Tensor, Tensor]:
    """Each piece's matrix and first column, and each matrix's first piece."""
    counts = (torch.tensor(widths) + WIDTH - 1) // WIDTH
    starts, matrices = torch.cat([counts.new_zeros(1), counts.cumsum(0)]), torch.repeat_interleave(counts)
    columns = (torch.arange(len(matrices)) - starts[matrices]) * WIDTH
    return torch.stack([matrices, columns], dim=1).to(device), starts.to(device)


class Matrices:
    """Float32 `[rows, width]` matrices with dense rows, on one device. `None` stands for one of no width."""

    def __init__(self, matrices: Sequence[Tensor | None]) -> None:
        self._matrices, first = matrices, next(own for own in matrices if own is not None)
        self._rows, self._device = len(first), first.device
        table = [(0, 0, 0) if own is None else (own.data_ptr(), own.stride(0), own.shape[1]) for own in matrices]
        self._table = self._on_device([entry for entries in table for entry in entries])
        self._widths = tuple(width for _, _, width in table)
        self._pieces, self._starts = _pieces(self._widths, self._device)

    def _on_device(self, integers: list[int]) -> Tensor:
        return torch.tensor(integers).to(self._device, non_blocking=True)

    def norms(self) -> Tensor:
        """The `[rows, matrices]` norms, worked in float64."""
        rows, pieces, matrices = self._rows, len(self._pieces), len(self._matrices)
        squares, sums = (self._table.new_empty(rows, width, dtype=torch.float64) for width in (pieces, matrices))
        with torch.cuda.device_of(sums):
            squares_kernel[pieces, triton.cdiv(rows, ROWS)](
                self._table, self._pieces, squares, rows, ROWS, WIDTH, **OPTIONS
            )
            gather_kernel[matrices, rows](squares, self._starts, sums, pieces, WIDTH, **OPTIONS)
        return sums.sqrt_()

    def add_to(self, totals: Sequence[Tensor], scales: Tensor) -> None:
        """Add each matrix's rows to its own dense total, under `[rows, matrices]` or `[rows, 1]` scales."""
        # The kernel writes through bare addresses.
        assert all(total.numel() >= width for total, width in zip(totals, self._widths, strict=True))
        assert {(own.dtype, own.device, own.is_contiguous()) for own in totals} == {(torch.float32, self._device, True)}
        addresses = self._on_device([total.data_ptr() for total in totals])
        steps = scales.expand(self._rows, len(totals)).stride()
        with torch.cuda.device_of(scales):
            sum_kernel[(len(self._pieces),)](
                self._table, self._pieces, addresses, scales, self._rows, *steps, ROWS, WIDTH, **OPTIONS
            )

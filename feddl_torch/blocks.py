"""Several clients' updates as the rows of a `[clients, values]` matrix, held in one part for each tensor."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property, partial
from typing import TYPE_CHECKING, Protocol
from weakref import WeakKeyDictionary

import torch
from torch import Tensor

from feddl_torch.kernels import proven
from feddl_torch.precision import full_precision
from feddl_torch.products import add_product
from feddl_torch.weights import Layout, copy_all

if TYPE_CHECKING:
    from feddl_torch.kernels.rows import Matrices

# A float32 sum of many more rows would round each new one by a noticeable share of the clip norm.
MOST_ROWS = 512
# The norm of a tensor with this many values is found a quick way, to within SLACK, and is then raised by SLACK.
# The margin is the same for every kind of part, so that it cannot depend on who shares a client's block.
LARGE = 1024
SLACK = 5e-5

_FLOAT32_ROUNDING = 2.0**-24
# However 256 float32 squares are summed and rooted, the norm is within 130 roundings of the truth.
_PIECE = 256
_LARGEST_FACTOR = 1e15
_CPU_BLOCK_BYTES, _GPU_BLOCK_BYTES = 2**23, 2**29
_margin_cache: WeakKeyDictionary[Layout, Tensor] = WeakKeyDictionary()


class Part(Protocol):
    """One tensor's share of every row."""

    def norms(self) -> Tensor:
        """Each row's float64 norm, exact unless the tensor is `LARGE`. Not finite where `SLACK` may not be enough."""

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        """Add the sum of the scaled rows to the flat `total`."""

    def rows(self) -> Tensor:
        """The `[clients, values]` matrix."""

    def select(self, clients: Tensor) -> Part:
        """A copy with only these rows."""


@dataclass
class Dense:
    """Rows that are stored as they are."""

    values: Tensor

    def norms(self) -> Tensor:
        # One long float32 sum reads up to 1% low and a float64 one is slow, so short pieces are combined.
        clients, width = self.values.shape
        pieces, rest = divmod(width, _PIECE)
        if width < LARGE:
            return self.exact_norms()
        head = self.values[:, :-rest] if rest else self.values
        norms = torch.linalg.vector_norm(head.view(clients, pieces, _PIECE), dim=2)
        return Dense(torch.cat([norms, self.values[:, -rest:]], dim=1) if rest else norms).exact_norms()

    def exact_norms(self) -> Tensor:
        norms: Tensor = torch.linalg.vector_norm(self.values, dim=1, dtype=torch.float64)
        return norms

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        if len(self.values) == 1:
            total.addcmul_(self.values[0], scales)
        else:
            total.addmv_(self.values.T, scales)

    def rows(self) -> Tensor:
        return self.values

    def select(self, clients: Tensor) -> Dense:
        return Dense(self.values.index_select(0, clients))


def _float64_grams(factors: Tensor) -> Tensor:
    # On a CPU a few clients at a time, so that the float64 copy stays in the cache.
    clients = len(factors) if factors.is_cuda else max(2, 2**19 // factors[0].numel())
    return torch.cat([wide @ wide.mT for wide in map(Tensor.double, factors.split(clients))])


@dataclass
class Factored:
    """Rows that are sums of outer products, `left[k].T @ right[k]`, and are never formed.

    A linear layer's update has this form: `left` holds its output gradients and `right` its inputs.
    """

    left: Tensor
    right: Tensor

    def norms(self) -> Tensor:
        if self.left.shape[1] == 1:
            # A single term cannot cancel.
            lefts, rights = (Dense(factor[:, 0].double()).exact_norms() for factor in (self.left, self.right))
            return torch.where(torch.maximum(lefts, rights) < _LARGEST_FACTOR, lefts * rights, torch.nan)
        left_gram, right_gram = _float64_grams(self.left), _float64_grams(self.right)
        norms = torch.linalg.vecdot(left_gram.flatten(1), right_gram.flatten(1)).sqrt()
        lefts, rights = left_gram.diagonal(0, 1, 2).sqrt(), right_gram.diagonal(0, 1, 2).sqrt()
        # Summing the terms rounds each partial sum, which is far larger than the norm if the terms cancel.
        sizes = lefts * rights
        terms = sizes.sum(1)
        error = _FLOAT32_ROUNDING * (sizes.count_nonzero(1) * (terms + norms) / 2 + 3 * terms)
        sound = (error <= SLACK * norms) & (torch.maximum(lefts, rights).amax(1) < _LARGEST_FACTOR)
        return torch.where(sound, norms, torch.nan)

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        scaled = (self.left * scales[:, None, None]).flatten(0, 1)
        add_product(total.view(scaled.shape[1], -1), scaled.T, self.right.flatten(0, 1))

    def rows(self) -> Tensor:
        # One product for each row, from fresh copies: a batched one could round by the number of rows or by alignment.
        rows = self.left.new_empty(len(self.left), self.left.shape[2] * self.right.shape[2])
        for row, left, right in zip(rows, self.left, self.right, strict=True):
            row.copy_((left.clone().T @ right.clone()).view(-1))
        return rows

    def select(self, clients: Tensor) -> Factored:
        return Factored(self.left.index_select(0, clients), self.right.index_select(0, clients))


@dataclass
class TableRows:
    """Updates to a table that touch few of its rows: client `owners[i]` adds `values[i]` to row `places[i]`.

    No pair of client and row comes twice.
    """

    clients: int
    table_rows: int
    owners: Tensor
    places: Tensor
    values: Tensor

    def norms(self) -> Tensor:
        squares = Dense(self.values).norms().square()
        return squares.new_zeros(self.clients).index_add_(0, self.owners, squares).sqrt()

    def add_to(self, total: Tensor, scales: Tensor) -> None:
        total.view(self.table_rows, -1).index_add_(0, self.places, self.values * scales[self.owners, None])

    def rows(self) -> Tensor:
        tables = self.values.new_zeros(self.clients, self.table_rows, self.values.shape[1])
        tables[self.owners, self.places] = self.values
        return tables.flatten(1)

    def select(self, clients: Tensor) -> TableRows:
        renumbered = self.owners.new_full((self.clients,), -1)
        renumbered[clients] = torch.arange(len(clients), device=clients.device)
        kept = (owners := renumbered[self.owners]) >= 0
        return TableRows(len(clients), self.table_rows, owners[kept], self.places[kept], self.values[kept])


def _checked_matrices(device: torch.device) -> tuple[type[Matrices], bool]:
    from feddl_torch.kernels.rows import Matrices

    # Small integers, whose sums are exact.
    values = (torch.arange(7 * 3000, device=device) % 11).float().view(7, -1)
    parts, total = values.split([2, 2998], dim=1), torch.ones_like(values[0])
    matrices = Matrices(parts)
    matrices.add_to(total.split([2, 2998]), values[:, :1])
    norms = torch.stack([Dense(part).exact_norms() for part in parts], dim=1)
    right = torch.equal(total, 1 + (values * values[:, :1]).sum(0))
    return Matrices, right and torch.allclose(matrices.norms(), norms, rtol=1e-12)


@cache
def device_matrices(device: torch.device) -> type[Matrices] | None:
    """A GPU's way to take all dense parts at once, if it has given the known answer on this device."""
    if device.type != "cuda":
        return None
    return proven(partial(_checked_matrices, device), "Updates will be clipped and summed a tensor at a time")


def _plain_matrix(part: Part) -> Tensor | None:
    values = part.values if isinstance(part, Dense) else None
    return values if values is not None and values.dtype == torch.float32 and values.stride(1) == 1 else None


@dataclass
class Block:
    """Updates in the order and dtype of a `Layout`. A block is valid only until its maker makes the next."""

    parts: Sequence[Part]
    weights: Sequence[float]
    clients: Sequence[int]

    def __len__(self) -> int:
        return len(self.weights)

    def finite_rows(self, margins: Tensor) -> Iterator[tuple[Block, Tensor]]:
        """Blocks of the rows without NaN or infinity, with bounds on their `[clients, tensors]` squared norms.

        The other rows are left out, since a scale of zero would not remove a NaN.
        """
        squares = self._norms(margins.device).mul_(margins).square_()
        if math.isfinite(squares.sum()):
            yield self, squares
            return
        sound = squares.sum(1).isfinite()
        if sound.any():
            yield self.select(sound.nonzero()[:, 0]), squares[sound]
        for doubtful in (~sound).nonzero():
            row = self.select(doubtful)
            parts = [Dense(part.rows()) for part in row.parts]
            squares = torch.stack([part.exact_norms() for part in parts], dim=1).mul_(margins).square_()
            if squares.sum().isfinite():
                yield Block(parts, row.weights, row.clients), squares

    def _norms(self, device: torch.device) -> Tensor:
        if not (device_matrices(device) and self._fused):
            return torch.stack([part.norms() for part in self.parts], dim=1)
        matrices, others = self._fused
        norms = matrices.norms()
        for position in others:
            norms[:, position] = self.parts[position].norms()
        return norms

    @cached_property
    def _fused(self) -> tuple[Matrices, list[int]] | None:
        """The parts that a GPU takes at once, and the positions of the others."""
        plain = list(map(_plain_matrix, self.parts))
        first = next((matrix for matrix in plain if matrix is not None and matrix.numel()), None)
        if first is None or (kind := device_matrices(first.device)) is None:
            return None
        return kind(plain), [position for position, matrix in enumerate(plain) if matrix is None]

    def select(self, clients: Tensor) -> Block:
        rows = clients.tolist()
        parts = [part.select(clients) for part in self.parts]
        return Block(parts, [self.weights[row] for row in rows], [self.clients[row] for row in rows])

    def formed(self, layout: Layout) -> Iterator[Block]:
        """The same rows with every value formed, in blocks of bounded size."""
        for rows in torch.arange(len(self), device=layout.device).split(max(1, _rows_that_fit(layout))):
            some = self if len(rows) == len(self) else self.select(rows)
            with full_precision(layout.device):
                parts = [Dense(part.rows()) for part in some.parts]
            yield Block(parts, some.weights, some.clients)

    def add_to(self, totals: Sequence[Tensor], scales: Tensor) -> None:
        """Add the rows to one flat total for each tensor, under `[clients, tensors]` or `[clients, 1]` scales."""
        others: Sequence[int] = range(len(self.parts))
        if device_matrices(scales.device) and self._fused:
            matrices, others = self._fused
            matrices.add_to(totals, scales)
        columns = [scales[:, 0]] * len(self.parts) if scales.shape[1] == 1 else scales.T.contiguous().unbind()
        # In reverse, since the parts whose norms were computed last are still in the cache.
        for position in reversed(others):
            self.parts[position].add_to(totals[position], columns[position])

    def rows(self) -> Tensor:
        return torch.cat([part.rows() for part in self.parts], dim=1)


def _rows_that_fit(layout: Layout) -> int:
    budget = _GPU_BLOCK_BYTES if layout.device.type == "cuda" else _CPU_BLOCK_BYTES
    return min(256, budget // (layout.size * layout.dtype.itemsize))


def norm_margins(layout: Layout) -> Tensor:
    """What `Block.finite_rows` multiplies each tensor's norm by. Cached, since DP-SGD needs it at each step."""
    if layout not in _margin_cache:
        margins = [1 + SLACK if size >= LARGE else 1.0 for size in layout.sizes]
        _margin_cache[layout] = torch.tensor(margins, dtype=torch.float64).to(layout.device, non_blocking=True)
    return _margin_cache[layout]


def dense_block(
    layout: Layout, tensors: Sequence[Tensor], weights: Sequence[float], clients: Sequence[int] | None = None
) -> Block:
    """A block over tensors that hold one update for each weight. They are not copied if they need not be."""

    def rows(tensor: Tensor, size: int) -> Tensor:
        if tensor.dtype != layout.dtype or tensor.device != layout.device or tensor.requires_grad:
            tensor = tensor.detach().to(layout.device, layout.dtype)
        return tensor.reshape(len(weights), size)

    parts = [Dense(rows(tensor, size)) for tensor, size in zip(tensors, layout.sizes, strict=True)]
    return Block(parts, weights, range(len(weights)) if clients is None else clients)


class BlockBuilder:
    """Gathers single updates into blocks, so that small models pay the cost of a call once for many."""

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        self._capacity = _rows_that_fit(layout)
        self._storage: Tensor | None = None
        self._row_views: list[list[Tensor]] = []
        self._weights: list[float] = []
        self._clients: list[int] = []

    def add(self, tensors: Sequence[Tensor], weight: float, client: int = 0) -> Block | None:
        """Take one update as `Layout.arrange` gives it, and return a block when one is full."""
        layout, row = self._layout, len(self._weights)
        if self._capacity < 4:
            return dense_block(layout, tensors, [weight], [client])
        if self._storage is None:
            self._storage = torch.empty(self._capacity, layout.size, dtype=layout.dtype, device=layout.device)
        if row == len(self._row_views):
            self._row_views.append(layout.split(self._storage[row]))
        copy_all(self._row_views[row], tensors)
        self._weights.append(weight)
        self._clients.append(client)
        return self.flush() if row + 1 == self._capacity else None

    def flush(self) -> Block | None:
        """The updates that are still waiting, if any."""
        weights, clients, self._weights, self._clients = self._weights, self._clients, [], []
        if self._storage is None or not weights:
            return None
        parts = self._storage[: len(weights)].split(self._layout.sizes, dim=1)
        return Block([Dense(values) for values in parts], weights, clients)

"""Uploads as integers, which is what a secure sum adds. Each scale is chosen so that no sum can wrap."""

import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from feddl_torch.blocks import Block
from feddl_torch.reducers import Reducer
from feddl_torch.secagg.masks import Integers
from feddl_torch.secagg.settings import SumTerms
from feddl_torch.team import Team

Reals = NDArray[np.float64]


def narrowest_type(largest_sum: float) -> type[np.int32] | type[np.int64]:
    return np.int32 if largest_sum < 2**31 else np.int64


class Codec(ABC):
    """How a client writes its upload as `length` integers, and how the server reads their sum."""

    length: int
    dtype: type[np.int32] | type[np.int64]

    @abstractmethod
    def encode(self, client: int, row: Reals, *, blank: bool) -> Integers:
        """It may overwrite `row`."""

    @abstractmethod
    def decode(self, total: Integers) -> Reals: ...


class MeanCodec(Codec):
    """A weighted mean of values below `LIMIT`. The weights are public, and share out 2^32 among the cohort."""

    LIMIT = 1e9
    dtype = np.int64

    def __init__(self, size: int, weights: Mapping[int, int]) -> None:
        self.length = size + 1
        whole = sum(weights.values())
        self._weights = {client: -(-weight * 2**32 // whole) for client, weight in weights.items()}

    def encode(self, client: int, row: Reals, *, blank: bool) -> Integers:
        weight = 0 if blank else self._weights.get(client, 0)
        integers = np.full(self.length, weight, np.int64)
        integers[:-1] = np.rint(np.multiply(row, weight, out=row), out=row)
        return integers

    def decode(self, total: Integers) -> Reals:
        return total[:-1] / float(total[-1] or 1)


class SumCodec(Codec):
    """The sum of a cohort's values of at most `bound`, over `divisor`. Rounding towards zero lengthens no row."""

    def __init__(self, size: int, cohort: int, bound: float, *, divisor: int, noised: bool) -> None:
        self.length, self._divisor = size, divisor
        # With 1024 sqrt(size) steps, rounding moves a row by less than a thousandth of the bound.
        # Without noise, the bound may be far above any real update.
        self.dtype = narrowest_type(2 * cohort * 1024 * math.sqrt(size)) if noised else np.int64
        self._half = np.iinfo(self.dtype).max // 2 + 1
        self._scale = min((self._half - 1) // cohort, 2**48) / bound

    def encode(self, client: int, row: Reals, *, blank: bool) -> Integers:
        return np.multiply(row, self._scale, out=row).astype(self.dtype)

    def decode(self, total: Integers) -> Reals:
        # A client that breaks the bound could put the sum where it wraps, and another's update would then swing it
        # past any noise. Honest sums keep to half of the range, so the rest is folded back, which has no jump.
        values = total.astype(np.float64)
        folded: Reals = 2 * values.clip(-self._half, self._half) - values
        return folded / (self._scale * self._divisor)


class IntegerSum(Reducer):
    """The sum of encoded uploads. `add` finds it in the open, and `take` has it from the protocol."""

    def __init__(self, codec: Codec, terms: SumTerms, device: torch.device, *, masked: bool) -> None:
        self.codec, self.terms, self.masked, self._device = codec, terms, masked, device
        self.form = terms, codec.length, codec.dtype
        self._total: Integers = np.zeros(codec.length, codec.dtype)
        self._survivors = 0

    @property
    def aborted(self) -> bool:
        return self._survivors < self.terms.min_survivors

    def encoded(self, block: Block) -> Iterator[tuple[int, Integers]]:
        for client, weight, row in zip(block.clients, block.weights, block.rows().cpu(), strict=True):
            yield client, self.codec.encode(client, row.double().numpy(), blank=not weight)

    def add(self, block: Block) -> None:
        for _, integers in self.encoded(block):
            self.take(integers, 1)

    def take(self, total: Integers, survivors: int) -> None:
        self._total += total
        self._survivors += survivors

    def combine(self, team: Team) -> None:
        self._survivors = sum(count for (count,) in team.exchange([self._survivors]))
        team.sum_to_leader(total := torch.from_numpy(self._total).to(team.device))
        self._total = total.cpu().numpy()

    def result(self) -> Tensor:
        return torch.from_numpy(self.codec.decode(self._total)).to(self._device)

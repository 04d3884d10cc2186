"""DP-SGD's steps, where each example's row has the columns of some figures beside its gradient."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from torch import Tensor

from feddl_torch.blocks import Block
from feddl_torch.privacy.dp_sgd import NoisySteps
from feddl_torch.privacy.figures import ClippedRows, Figures


@dataclass(frozen=True, kw_only=True)
class FiguredSteps(NoisySteps):
    """`noised_columns` has those of each step so far. Nothing else of the figures is kept."""

    client: int
    figures: Figures
    noised_columns: list[Tensor] = field(default_factory=list)

    def gradient(self, examples: Iterable[Block]) -> Tensor:
        rows = ClippedRows(self.layout, self.tally, self.clip, self.figures, norm_name="gradient_norm")
        for block in examples:
            rows.add(block)
        if self.tally.losses is not None:
            rows.add_losses(self.tally.losses.pop(self.client, []))
        total = self._noised_mean(rows.result(), self.figures.row_norm)
        self.noised_columns.append(total[self.layout.size :].clone())
        return total[: self.layout.size].to(self.layout.dtype)

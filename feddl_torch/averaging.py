"""An average of the released models. It is made of published values alone, so it costs no privacy."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn

from feddl_torch.replica import replicate_model
from feddl_torch.weights import copy_all, copy_modes, named_tensors, plain_name


@dataclass(frozen=True)
class Average:
    """The mean of `count` models, each weighing `decay` times as much as the next. The first weights are not in it."""

    decay: float
    count: int = 0
    tensors: Mapping[str, Tensor] = field(default_factory=dict)

    @torch.no_grad()
    def including(self, newest: Mapping[str, Tensor]) -> Average:
        count = self.count + 1
        share = 1 / count if self.decay == 1 else (1 - self.decay) / (1 - self.decay**count)
        tensors = {}
        for name, new in newest.items():
            if new.is_floating_point():
                old = self.tensors.get(name, new)
                # An infinity that stays as it is, as in an attention mask, must not become NaN.
                tensors[name] = torch.where(old == new, new, old.lerp(new, share))
        return Average(self.decay, count, tensors)

    def as_model(self, model: nn.Module) -> nn.Module:
        """A copy of the model with the averaged values."""
        copied = copy_modes(replicate_model(model).value, model)
        targets = {plain_name(name): tensor for name, tensor in named_tensors(copied).items()}
        copy_all([targets[name] for name in self.tensors], list(self.tensors.values()))
        return copied

"""The copy of the global model that clients train, one after another."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn

from feddl_torch.precision import at_least_float32
from feddl_torch.randomness import global_streams_preserved
from feddl_torch.replica import replicate_model
from feddl_torch.weights import Masters, named_tensors, trainable


class LocalModel:
    """Clients never touch the user's model.

    Attributes:
        tensors: The copy's parameters and buffers, by name.
        sources: The global model's.
    """

    def __init__(self, source: nn.Module) -> None:
        self.replica = replicate_model(source)
        self.module = self.replica.value
        self.sources = named_tensors(source)
        self.tensors = named_tensors(self.module)
        self.trainable_names = list(trainable(source))

    @torch.no_grad()
    def take_delta(self, buffer_names: list[str], masters: Masters) -> dict[str, Tensor]:
        """New minus old, in float32 or wider. It reuses the copy's memory, so it lasts until the next reset."""
        now = named_tensors(self.module)
        delta = {name: masters.of(now[name]).detach().sub_(self.sources[name]) for name in self.trainable_names}
        return delta | {name: buffer_change(now[name], self.sources[name]) for name in buffer_names}


@contextmanager
def caller_state_preserved(model: nn.Module, device: torch.device) -> Iterator[None]:
    """Put back the global random streams and the model's gradients.

    A `loss` that calls the global model, as a teacher say, would leave clients' raw gradients on it.
    """
    gradients = [(parameter, parameter.grad) for parameter in model.parameters()]
    try:
        for parameter, _ in gradients:
            parameter.grad = None
        with global_streams_preserved(device):
            yield
    finally:
        for parameter, gradient in gradients:
            parameter.grad = gradient


def buffer_change(new: Tensor, old: Tensor) -> Tensor:
    """New minus old. An infinity that stays as it is, as in an attention mask, gives zero."""
    wide = at_least_float32(old.dtype) if old.is_floating_point() else torch.int64
    return torch.where(new == old, 0, new.to(wide) - old.to(wide))

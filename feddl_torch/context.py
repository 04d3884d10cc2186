"""What a trainer may know about the client that it is training."""

from functools import cached_property

import torch
from torch import Tensor, nn

from feddl_torch.randomness import derive_seed
from feddl_torch.weights import Masters


class Context:
    """One client's part in one round.

    Attributes:
        round: The round, counted from 1.
        client_id: The client's position in `clients`, or -1 while public data is evaluated.
        device: Where the model and the batches are.
    """

    def __init__(self, *, round: int, client_id: int, seed: int, model: nn.Module, device: torch.device) -> None:
        self._round = round
        self.device = device
        self._client_id = client_id
        self._seed = seed
        self._model = model
        self._masters = Masters()
        self._step_losses: list[Tensor] = []

    @property
    def round(self) -> int:
        return self._round

    @property
    def client_id(self) -> int:
        return self._client_id

    def seed_for(self, purpose: str) -> int:
        """A seed that depends on nothing but the run's seed, the round, the client and the purpose."""
        return derive_seed(self._seed, purpose, self.round, self.client_id)

    @cached_property
    def random_key(self) -> int:
        """The key of the counter-based random numbers in `loss`."""
        return self.seed_for("loss")

    @cached_property
    def generator(self) -> torch.Generator:
        """A CPU generator of this client's own."""
        return torch.Generator().manual_seed(self.seed_for("generator"))

    @cached_property
    def global_parameters(self) -> dict[str, Tensor]:
        """A copy of the trainable parameters that the round began with, by name."""
        parameters = self._model.named_parameters()
        return {name: parameter.detach().clone() for name, parameter in parameters if parameter.requires_grad}

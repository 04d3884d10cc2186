"""What the modes that protect whole clients share: one event for every turn, and the noise that it needs."""

import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor, nn

from feddl_torch.errors import SettingError
from feddl_torch.privacy.accounting import Event
from feddl_torch.privacy.clipping import Clip
from feddl_torch.privacy.encoding import Encoder
from feddl_torch.privacy.ledger import Charges, Cost
from feddl_torch.privacy.modes.private import PrivatePlan
from feddl_torch.privacy.plan import Roster, RunShape
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.settings import Privacy
from feddl_torch.tally import Tally

_FEW_CLIENTS = 50
HOPELESS_NOISE_TO_SIGNAL = 20


class ClientLevelPlan(PrivatePlan):
    """Protects whole clients. Each turn costs the same `event`, and client 0 has the most turns.

    So its account alone is kept, and the others follow from the rotation.
    """

    name: str
    remedy = "raise clients_per_round or epsilon, or train fewer parameters"
    event: Event
    multiplier: float

    def __init__(self, model: nn.Module, shape: RunShape, settings: Privacy) -> None:
        super().__init__(model, shape, settings, shape.population)

    @property
    @abstractmethod
    def _sensitivity(self) -> float:
        """Of an update with its figures, at the place where the noise is added."""

    @property
    def noise_std(self) -> float:
        return self.settings.noise_std or self.multiplier * self._sensitivity

    @property
    @abstractmethod
    def mean_noise_std(self) -> float:
        """The standard deviation on each value of the mean update."""

    def _calibrate(self, event: Callable[[float], Event]) -> None:
        self.multiplier = self._multiplier(self._sensitivity, event, self.turns(0, self.shape.rounds or 1))
        self.event = event(self.multiplier)

    def _encoder(self, tally: Tally, clip: Clip, noise: Callable[[int, Tensor], None] | None = None) -> Encoder:
        self._ask_for_losses(tally)
        return Encoder(self.layout, tally, clip=clip, figures=self.figures, noise=noise)

    def _uniform_cohort(self, mode: str) -> int:
        """The fixed number that the sum of clipped updates is divided by."""
        if self.shape.weighting == "examples":
            raise SettingError(f"{mode} weighs all clients the same; leave out weighting='examples'")
        if self.shape.cohort is None:
            raise SettingError(f"{mode} needs clients_per_round=, the fixed number that the sum is divided by")
        return self.shape.cohort

    def _next_charges(self) -> Charges:
        entries = self.ledger.entries
        return {0: (self.event, self.turns(0, entries + 1) - self.turns(0, entries))}

    def turn_cost(self, client: int, roster: Roster) -> Cost:
        return self.event, 1

    def offer(self) -> Privacy:
        return replace(super().offer(), epsilon=None, noise_std=None, noise_multiplier=self.multiplier)

    def restore(self, entries: Sequence[Charges]) -> None:
        # One account stands for all clients only while every turn costs the same.
        for event in {event for charges in entries for event, _ in charges.values()}:
            if not math.isclose(event.rdp(2.0), self.event.rdp(2.0), rel_tol=1e-4):
                raise SettingError("the run's ledger has other noise than these settings give; restore them")
        super().restore(entries)

    def client_epsilon(self, client: int) -> float:
        turns = self.turns(client, self.ledger.entries)
        return math.inf if self._noiseless else self.ledger.cost({self.event: turns})

    @property
    def noise_to_signal(self) -> float:
        """The norm of a round's noise over the largest norm that its signal can have."""
        return self.mean_noise_std * math.sqrt(self.layout.size) / self.clip_norm

    def _noise_ratio(self, update: Tensor) -> float:
        return self.noise_to_signal

    def _noise_advice(self) -> str:
        return (
            f"The noise-to-signal ratio of a round is at least {self.noise_to_signal:.3g}; to lower it, {self.remedy}."
        )

    def summary(self, rounds_left: int) -> str:
        wanted = self.ledger.cost({self.event: self.turns(0, self.ledger.entries + rounds_left)})
        final = self._spending(min(wanted, self.ledger.budget or math.inf))
        return (
            f"{self.name} with noise multiplier {self.multiplier:.4g}: the whole run will spend {final}.\n"
            + self._noise_advice()
        )

    def concerns(self) -> list[str]:
        concerns = []
        population = self.shape.population
        if self.noise_to_signal > HOPELESS_NOISE_TO_SIGNAL:
            concerns.append(f"The model is unlikely to learn. {self._noise_advice()}")
        if population and population < _FEW_CLIENTS and self.noise_std:
            concerns.append(
                f"Hiding a whole client among {population} takes a great deal of noise. To protect the people "
                "in a few large data sets, use RecordDP."
            )
        return concerns + super().concerns()

    def report(self) -> PrivacyReport:
        sampling = "no amplification: each client is taken to add one update to every round"
        if self.rotation:
            turns = self.turns(0, self.ledger.entries)
            sampling = f"no amplification: cohorts rotate in public, and no client has had more than {turns} turns"
        return replace(
            super().report(),
            noise_multiplier=self.multiplier,
            noise_std=self.noise_std,
            unit="all the data of any one client",
            adjacency="that client's data is present or blank; the roster and clients' sizes are public",
            sampling=sampling,
        )

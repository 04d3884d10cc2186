"""`CentralDP(correlated=BLT())`: DP-FTRL. The whole run is one Gaussian release, and the first round pays for it."""

import math
import secrets
from collections.abc import Sequence
from dataclasses import replace

from torch import Tensor, nn

from feddl_torch.errors import BudgetError, SettingError
from feddl_torch.keystream import Keystream, derive_key
from feddl_torch.privacy import blt
from feddl_torch.privacy.accounting import GaussianEvent
from feddl_torch.privacy.modes.central import CentralPlan
from feddl_torch.privacy.plan import Roster, RunShape
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.settings import BLT, CentralDP


class CorrelatedPlan(CentralPlan):
    """Cohorts rotate by ledger entry, so the ledger enforces the separation of a client's turns, and the horizon.

    Attributes:
        parameters: Those that were given, or else the optimised ones.
        key: With `salts`, it gives all of the run's noise. A run folder puts a lasting one in its place.
        salts: A public random text for each ledger entry. So a copy of a run that goes on never repeats its noise.
    """

    name = "Central DP, correlated noise,"

    def __init__(self, model: nn.Module, shape: RunShape, settings: CentralDP) -> None:
        assert settings.correlated is not None
        if shape.rounds is None or shape.rounds > blt.MOST_ROUNDS:
            raise SettingError(
                f"correlated noise is made for a planned run; give rounds= of at most {blt.MOST_ROUNDS:,}"
            )
        self.horizon = rounds = shape.rounds
        # Where someone else chooses the clients, one of them may be in every round.
        population, cohort = (shape.population, shape.cohort) if shape.population and shape.cohort else (1, 1)
        self._separation, self._most_turns = population // cohort, -(-rounds * cohort // population)
        self._pattern = rounds, self._separation, self._most_turns
        self._own_choice = settings.correlated.decays is None
        self.key = secrets.randbits(256)
        self.salts: list[str] = []
        super().__init__(model, shape, replace(settings, sampling="rotate"))
        self._use(blt.optimised(*self._pattern) if self._own_choice else settings.correlated)

    def take_up(self, parameters: BLT | None, salts: Sequence[str]) -> None:
        """Call it before a resume. The optimum is so flat that another processor finds other parameters."""
        self.salts = list(salts)
        if parameters and self._own_choice:
            self._use(parameters)

    def _use(self, parameters: BLT) -> None:
        decays, scales = parameters.decays, parameters.scales
        assert decays is not None
        assert scales is not None
        # The parameters become settings, so that a resume and a site are held to the same ones.
        self.parameters, self.settings = parameters, replace(self.settings, correlated=parameters)
        self._run_sensitivity = math.sqrt(blt.squared_sensitivity(decays, scales, *self._pattern))
        self._surviving_share = math.sqrt(blt.final_variance(decays, scales, self.horizon) / self.horizon)
        self._calibrate(lambda multiplier: GaussianEvent(multiplier / self._run_sensitivity, 1.0))
        width = self.layout.size + self.figures.width
        self._noise = blt.CorrelatedNoise(parameters, width, self.layout.device, self._draws)

    def binding_settings(self) -> dict[str, float | str | None]:
        return super().binding_settings() | {"rounds": self.horizon}

    def turns(self, client: int, entries: int) -> int:
        """A client's first turn pays for all of them."""
        return min(super().turns(client, entries), 1)

    @property
    def pays_ahead(self) -> bool:
        return True

    @property
    def mean_noise_std(self) -> float:
        """That of independent noise which would leave as much in the last model."""
        return self.noise_std * self._surviving_share

    def affords_round(self) -> bool:
        return self.ledger.entries < self.horizon and super().affords_round()

    def charge(self, roster: Roster | None) -> None:
        if self.ledger.entries >= self.horizon:
            raise BudgetError(
                f"the correlated noise was paid for {self.horizon} rounds, and all have been charged; "
                "to train for longer, start again with more rounds"
            )
        self.salts[self.ledger.entries :] = [secrets.token_hex(16)]
        super().charge(roster)

    def _draws(self, entry: int) -> Keystream:
        if self.settings.seed is not None:
            return Keystream.for_entry(self.settings.seed, "noise", entry)
        return Keystream(derive_key(self.key, "correlated noise", entry, self.salts[entry - 1]))

    def _add_noise(self, total: Tensor) -> None:
        self._noise.add(total, self.ledger.entries, std=self.noise_std, divisor=self._divisor)

    def _comparison_with_client_clipping(self) -> tuple[str, ...]:
        return ()

    def report(self) -> PrivacyReport:
        report = super().report()
        turns = f"no client has more than {self._most_turns} turns, at least {self._separation} rounds apart"
        return replace(
            report,
            trusted=f"{report.trusted}; and anyone who holds both the run's folder and its noise_key, if it has them",
            mechanism=f"{report.mechanism}, less a part of earlier rounds' noise (DP-FTRL with buffered linear "
            f"Toeplitz noise). The whole run is one Gaussian release with multiplier "
            f"{self.multiplier / self._run_sensitivity:.4g}",
            sampling=f"no amplification: cohorts rotate in public, and {turns}" if self.rotation else report.sampling,
        ).with_note(f"Epsilon is that of all {self.horizon} planned rounds. The first round pays for them.")

"""What all private plans share: a ledger, calibration, secret streams and the frame of the report."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace

from torch import Tensor, nn

from feddl_torch.errors import SettingError
from feddl_torch.keystream import Keystream
from feddl_torch.privacy import pld
from feddl_torch.privacy.accounting import Event, smallest_multiplier
from feddl_torch.privacy.adaptive import AdaptiveNorm
from feddl_torch.privacy.buffers import refuse_running_statistics
from feddl_torch.privacy.figures import Figures
from feddl_torch.privacy.ledger import Charges, Cost, Ledger
from feddl_torch.privacy.plan import Plan, Roster, RunShape
from feddl_torch.privacy.report import PrivacyReport, rounded_up
from feddl_torch.privacy.sampling import Rotation
from feddl_torch.privacy.settings import AutoClip, Privacy, default_delta
from feddl_torch.tally import Tally
from feddl_torch.weights import trainable

_ROUNDS_IF_UNPLANNED = 100
_ACCOUNTANTS = {
    "rdp": "Rényi DP, with the analysis of Opacus",
    "pld": "privacy loss distributions, with dp-accounting; Rényi DP where that gives less",
}


class PrivatePlan(Plan, ABC):
    """Protects each of `units`. With a `rotation`, cohorts are public and amplify nothing."""

    settings: Privacy
    private = True

    def __init__(self, model: nn.Module, shape: RunShape, settings: Privacy, units: int | None) -> None:
        super().__init__(model, shape)
        refuse_running_statistics(model)
        self.settings, self._units = settings, units
        self.ledger = Ledger(settings.delta or default_delta(units), settings.epsilon, settings.accountant)
        if settings.accountant == "pld":
            pld.library()
        self.rotation = Rotation(shape.population, shape.cohort) if shape.population and shape.cohort else None
        self._noiseless = 0 in (settings.noise_multiplier, settings.noise_std)
        self._auto = settings.clip_norm if isinstance(settings.clip_norm, AutoClip) else None
        self.adaptive = AdaptiveNorm(self._auto.start) if self._auto else None
        self._weights = list(trainable(model).values())

    @property
    def clip_norm(self) -> float:
        """That of the round in progress, or else of the next."""
        norm = self.adaptive.norm if self.adaptive else self.settings.clip_norm
        assert isinstance(norm, float)
        return norm

    @property
    def figures(self) -> Figures:
        return Figures(self.clip_norm, self.settings.train_loss, self._auto)

    @property
    def upload_width(self) -> int:
        return self.layout.size + self.figures.width

    @abstractmethod
    def _next_charges(self) -> Charges:
        """What the next round costs, as far as that is known before it begins."""

    @abstractmethod
    def turn_cost(self, client: int, roster: Roster) -> Cost:
        """What each of its turns costs this client."""

    @property
    def rounds_charged(self) -> int:
        return self.ledger.entries

    def offer(self) -> Privacy:
        return replace(self.settings, delta=self.ledger.delta, seed=None)

    def binding_settings(self) -> dict[str, float | str | None]:
        ledger = self.ledger
        return {
            "seed": None if self.settings.seed is None else "given",
            # A folder without this line reads as None.
            "accountant": None if ledger.accountant == "rdp" else ledger.accountant,
            "delta": float(f"{ledger.delta:.12g}"),
            "rounds": self.shape.rounds if ledger.budget else None,
        }

    def take_turn(self, client: int, roster: Roster) -> None:
        """At a site, in place of `charge`."""
        self.ledger.charge({client: self.turn_cost(client, roster)})

    @property
    def epsilon(self) -> float:
        return math.inf if self._noiseless else self.ledger.epsilon

    def affords_round(self) -> bool:
        return self.ledger.affords(self._next_charges())

    def charge(self, roster: Roster | None) -> None:
        self.ledger.charge(self._next_charges())

    def restore(self, entries: Sequence[Charges]) -> None:
        """Take up what an earlier process has spent."""
        self.ledger.replay(entries)

    def draw(self, public_seed: int) -> list[int]:
        assert self.rotation is not None
        return self.rotation.cohort(self.ledger.entries)

    def turns(self, client: int, entries: int) -> int:
        return self.rotation.turns(client, entries) if self.rotation else entries

    def _multiplier(self, sensitivity: float, event: Callable[[float], Event], times: int) -> float:
        """The noise multiplier that the settings ask for, where the whole run makes `times` such events."""
        settings = self.settings
        if settings.noise_std is not None:
            return settings.noise_std / sensitivity
        if settings.noise_multiplier is not None:
            return settings.noise_multiplier
        if settings.epsilon is None or self.shape.rounds is None:
            raise SettingError("epsilon= needs rounds=, the number of rounds to spread the budget over")
        return smallest_multiplier(settings.epsilon, self.ledger.delta, event, times, settings.accountant)

    def _stream(self, purpose: str, client: int | None = None) -> Keystream:
        label = purpose if client is None else f"{purpose}/{client}"
        return Keystream.for_entry(self.settings.seed, label, self.ledger.entries)

    def _ask_for_losses(self, tally: Tally) -> None:
        if self.settings.train_loss:
            tally.losses = {}

    def post_process(self, released: Tensor) -> tuple[Tensor, dict[str, float]]:
        figures, adaptive, found = self.figures, self.adaptive, {}
        update = released[: self.layout.size]
        columns = released[self.layout.size :].nan_to_num(0, 0, 0).tolist() if figures.width else []
        if figures.loss and (loss := figures.mean_loss(columns)) is not None:
            found["train_loss"] = loss
        if figures.auto and adaptive:
            excess = figures.excess(columns)
            found.update(clip_norm=figures.clip_norm, clipped_share=1 - figures.auto.quantile - excess)
            adaptive = adaptive.after(excess, figures.auto)
            if figures.auto.max_noise and not self._noiseless:
                rounds = max(self.shape.rounds or _ROUNDS_IF_UNPLANNED, self.ledger.entries)
                adaptive = adaptive.knowing(self.server_gain * self._noise_ratio(update))
                adaptive = adaptive.capped(self._weights, rounds, figures.auto.max_noise)
        if adaptive and adaptive.norm < figures.clip_norm / 2 and not self._noiseless:
            # The norm was far too high, and the noise with it. One such update could ruin the model.
            update.zero_()
        else:
            self._denoise(update)
            adaptive = adaptive and adaptive.noised_at(figures.clip_norm)
        self.adaptive = adaptive
        return update, found

    def _noise_ratio(self, update: Tensor) -> float:
        """A bound on the norm of a round's noise, over the clip norm: here the whole released update."""
        return float(update.norm()) / self.clip_norm

    def _denoise(self, update: Tensor) -> None:
        """Post-process this round's update in place."""

    def _spending(self, epsilon: float) -> str:
        seeded = "" if self.settings.seed is None else " (seeded: for simulation only)"
        return f"epsilon {rounded_up(epsilon)} at delta {rounded_up(self.ledger.delta)}{seeded}"

    def concerns(self) -> list[str]:
        if self._units and self.ledger.delta * self._units >= 1:
            unit = "record" if self.per_example else "client's data"
            return [f"delta={self.ledger.delta:g} would allow publishing a whole {unit}; lower it."]
        return []

    def report(self) -> PrivacyReport:
        secure, terms, notes = self.shape.secure, self.sum_terms, []
        if secure and terms:
            notes.append(
                f"Secure aggregation shows a server that follows the protocol only sums of {terms.min_survivors} or "
                f"more of a round's {terms.cohort} clients, while at most {terms.colluders} of them collude with it."
                + ("" if secure.masks else " This run skipped the masks, so it only simulates that.")
            )
        if auto := self._auto:
            ceiling = " up to a ceiling" if auto.max_noise and not self._noiseless else ""
            notes.append(
                f"The clip norm follows the {auto.quantile:g} quantile of the norms{ceiling}, and the noise follows "
                f"it; the latest values are shown. Epsilon covers each round's norm and clipped share, which take "
                f"{auto.share:.1%} of the budget."
            )
        if loss := self.settings.train_loss:
            notes.append(
                f"Epsilon covers each round's noised training loss, a mean of losses that are clipped to "
                f"[{loss.low:g}, {loss.high:g}]. It takes {loss.share:.1%} of the budget."
            )
        return PrivacyReport(
            epsilon=self.epsilon,
            delta=self.ledger.delta,
            rounds=self.ledger.entries,
            clip_norm=self.clip_norm,
            covers=f"every model released in {self.ledger.entries} rounds",
            accountant=_ACCOUNTANTS[self.ledger.accountant],
            secret_randomness=self.settings.seed is None,
            not_covered=(
                "the initial weights",
                "tuning runs",
                "evaluation on private data",
                "diagnostics",
                "errors shown to the operator",
                "state that user code shares through files, extensions or other processes",
            ),
            notes=tuple(notes),
        )

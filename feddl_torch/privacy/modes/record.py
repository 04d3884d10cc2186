"""`RecordDP`: each client trains by DP-SGD, and has an account of its own."""

import math
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor, nn

from feddl_torch.errors import SettingError
from feddl_torch.privacy.accounting import GaussianEvent
from feddl_torch.privacy.clipping import Clip
from feddl_torch.privacy.dp_sgd import NoisySteps
from feddl_torch.privacy.encoding import ColumnSender
from feddl_torch.privacy.figured_steps import FiguredSteps
from feddl_torch.privacy.figures import ColumnMean
from feddl_torch.privacy.integers import MeanCodec
from feddl_torch.privacy.ledger import Charges
from feddl_torch.privacy.modes.private import PrivatePlan
from feddl_torch.privacy.plan import Collection, Roster, RunShape
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.settings import RecordDP
from feddl_torch.tally import Tally


class _Turn(NamedTuple):
    event: GaussianEvent
    steps: int
    size: int


def _charges(turns: dict[int, _Turn]) -> Charges:
    return {client: (turn.event, turn.steps) for client, turn in turns.items()}


class RecordPlan(PrivatePlan):
    per_example = True

    def __init__(self, model: nn.Module, shape: RunShape, settings: RecordDP) -> None:
        super().__init__(model, shape, settings, sum(shape.listed_sizes()) or None)
        self._charged: dict[int, _Turn] = {}
        self._last_turns: dict[int, _Turn] = {}
        self._multipliers: dict[tuple[float, int], float] = {}

    def _calibrated(self, rate: float, steps: int) -> float:
        if (rate, steps) not in self._multipliers:
            event = partial(GaussianEvent, sample_rate=rate)
            self._multipliers[rate, steps] = self._multiplier(self.figures.row_norm, event, steps)
        return self._multipliers[rate, steps]

    def _next_turns(self, roster: Roster | None) -> dict[int, _Turn]:
        assert self.rotation is not None
        cohort = self.rotation.cohort(self.ledger.entries + 1)
        if not (self.shape.remote and self.ledger.entries < (self.shape.rounds or 0)):
            return self._turns_of(cohort, roster)
        turns: dict[int, _Turn] = {}
        for client in cohort:
            with suppress(SettingError):
                own = self._turns_of([client], roster)
                turns |= own if self.ledger.affords(_charges(own)) else {}
        return turns

    def _turns_of(self, clients: Sequence[int], roster: Roster | None) -> dict[int, _Turn]:
        if roster is None:
            return {client: self._last_turns[client] for client in clients if client in self._last_turns}
        sizes = roster.sizes(clients)
        return {client: self._turn(client, size, *roster.batching(client, size)) for client, size in sizes.items()}

    def _turn(self, client: int, size: int, batch: int, steps: int) -> _Turn:
        """The noise is set at a client's first turn, for all of its turns."""
        if client in self._last_turns:
            multiplier = self._last_turns[client].event.noise_multiplier
        else:
            multiplier = self._calibrated(batch / size, steps * max(1, self.turns(client, self.shape.rounds or 1)))
        return _Turn(GaussianEvent(multiplier, batch / size), steps, size)

    def _next_charges(self) -> Charges:
        return _charges(self._next_turns(None))

    def charge(self, roster: Roster | None) -> None:
        self._charge(self._next_turns(roster))

    def turn_cost(self, client: int, roster: Roster) -> tuple[GaussianEvent, int]:
        turn = self._turns_of([client], roster)[client]
        return turn.event, turn.steps

    def take_turn(self, client: int, roster: Roster) -> None:
        self._charge(self._turns_of([client], roster))

    def _charge(self, turns: dict[int, _Turn]) -> None:
        self.ledger.charge(_charges(turns))
        self._charged = turns
        self._last_turns.update(turns)

    def restore(self, entries: Sequence[Charges]) -> None:
        super().restore(entries)
        for charges in entries:
            for client, (event, steps) in charges.items():
                assert isinstance(event, GaussianEvent)
                self._last_turns[client] = _Turn(event, steps, size=0)

    def client_epsilon(self, client: int) -> float:
        return math.inf if self._noiseless else self.ledger.client_epsilon(client)

    def collection(self, tally: Tally, cohort: Sequence[int], roster: Roster | None) -> Collection:
        steps = {
            client: NoisySteps(
                event=turn.event,
                count=turn.steps,
                size=turn.size,
                clip=Clip(self.clip_norm),
                layout=self.layout,
                tally=tally,
                batches=self._stream("batches", client),
                noise=self._stream("noise", client),
            )
            for client, turn in self._charged.items()
        }
        collection = super().collection(tally, cohort, roster)
        if not (figures := self.figures).width:
            return collection._replace(dp_sgd=steps)
        self._ask_for_losses(tally)
        figured = {client: FiguredSteps(**vars(own), client=client, figures=figures) for client, own in steps.items()}

        def columns(clients: Sequence[int]) -> Tensor:
            """Each client's mean over its steps, in clip norms, so that a secure sum can hold it."""
            means = torch.stack([torch.stack(figured[client].noised_columns).mean(0) for client in clients])
            return (means / figures.clip_norm).clamp(-MeanCodec.LIMIT / 2, MeanCodec.LIMIT / 2)

        reducer, uniform = collection.reducer, self.shape.weighting == "uniform"
        if not self.sum_terms:
            reducer = ColumnMean(reducer, self.layout, figures.width, uniform=uniform)
        return Collection(reducer, ColumnSender(self.layout, columns, collection.encoder), figured)

    def post_process(self, released: Tensor) -> tuple[Tensor, dict[str, float]]:
        released[self.layout.size :] *= self.clip_norm
        return super().post_process(released)

    def summary(self, rounds_left: int) -> str:
        if (budget := self.settings.epsilon) is not None:
            return f"Record-level DP: each client's noise is calibrated to spend {self._spending(budget)}."
        return f"Record-level DP with noise multiplier {self._calibrated(1.0, 1):.4g}: small clients spend the most."

    def report(self) -> PrivacyReport:
        report, clip_norm, client = super().report(), self.clip_norm, self.ledger.most_spent
        report = replace(
            report,
            unit="any one row of a client's data",
            covers=f"all that its client sent and {report.covers}",
            adjacency="that row is present or blank; the roster and each client's number of rows are public",
            trusted="nobody but the client that holds the row",
            mechanism=f"DP-SGD: each example's gradient is clipped to norm {clip_norm:g}, and each batch's sum gets "
            "Gaussian noise",
            sampling="secret Poisson batches within each client; no amplification from cohorts",
            not_covered=("several rows of one person, or copies of one row at several clients", *report.not_covered),
        )
        if client is None or client not in self._last_turns:
            return report
        multiplier, rate = self._last_turns[client].event
        return replace(
            report, noise_multiplier=multiplier, noise_std=multiplier * self.figures.row_norm, sample_rate=rate
        ).with_note(
            f"Epsilon is that of client {client}, which has spent the most. It has noise multiplier "
            f"{multiplier:.4g} and sample rate {rate:.4g}."
        )

"""A real site's own check of the privacy that it is offered, and its own account of what it has spent."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import NamedTuple

from torch import nn

from feddl_torch.errors import BudgetError, SettingError
from feddl_torch.privacy.ledger import Charges, Cost
from feddl_torch.privacy.modes import make_plan
from feddl_torch.privacy.modes.private import PrivatePlan
from feddl_torch.privacy.plan import Plan, Roster, RunShape
from feddl_torch.privacy.report import PrivacyReport, rounded_up
from feddl_torch.privacy.settings import CentralDP, DistributedDP, LocalDP, Privacy, RecordDP, default_delta
from feddl_torch.secagg import SecureAggregation

_NO_DP, _RECORD = "no DP", "RecordDP"
_CENTRAL, _DISTRIBUTED, _ZERO, _LOCAL = "CentralDP", "DistributedDP", "LocalDP(adjacency='zero')", "LocalDP"
# The guarantees that give each one. Other sites know their share of distributed noise, and none of central noise.
_ENOUGH = {
    _CENTRAL: (_CENTRAL, _ZERO, _LOCAL),
    _DISTRIBUTED: (_DISTRIBUTED, _ZERO, _LOCAL),
    _ZERO: (_ZERO, _LOCAL),
    _LOCAL: (_LOCAL,),
    _RECORD: (_RECORD,),
}
_COVERS = {_CENTRAL: "every released model", _DISTRIBUTED: "every sum that the coordinator saw"}


def _guarantee(privacy: Privacy | None) -> str:
    if isinstance(privacy, LocalDP):
        return _LOCAL if privacy.adjacency == "replace" else _ZERO
    return next((mode.__name__ for mode in (CentralDP, DistributedDP, RecordDP) if isinstance(privacy, mode)), _NO_DP)


class RunTerms(NamedTuple):
    """What a coordinator says of its run.

    Attributes:
        charged: The rounds that have been charged so far.
        taken: The turns that this site may have had in them.
    """

    run: str
    client: int
    shape: RunShape
    privacy: Privacy | None
    seeded: bool
    charged: int
    taken: int


class Book:
    """What a site has spent under one `guarantee`. This one lasts as long as the process.

    Attributes:
        runs: Each run that the site has joined, with the turns that it has paid for ahead.
        torn: A last entry could not be read, and has yet to be counted.
    """

    def __init__(self) -> None:
        self.guarantee: str | None = None
        self.costs: list[Cost] = []
        self.runs: dict[str, int] = {}
        self.torn = False

    def append(self, cost: Cost) -> None:
        self.costs.append(cost)
        self.torn = False

    def note(self, guarantee: str, run: str, paid_ahead: int) -> None:
        self.guarantee, self.runs[run] = guarantee, paid_ahead

    def close(self) -> None: ...


class SiteAccount:
    """Nothing that a coordinator sends can make a site add less noise, or spend more, than `own` allows."""

    plan: Plan

    def __init__(self, own: Privacy | None, secure: SecureAggregation | None, book: Book) -> None:
        self.own, self._secure, self._book = own, secure, book
        self._joined = False

    def accept(self, model: nn.Module, terms: RunTerms, roster: Roster) -> Plan:
        """The plan to follow under these terms. Raises `SettingError` if they give less than this site asks."""
        own, book, offered = self.own, self._book, terms.privacy
        guarantee = _guarantee(offered)
        self._refuse_weaker_kind(offered)
        if book.guarantee not in (None, guarantee) and (self._joined or book.costs or book.guarantee == _NO_DP):
            raise SettingError(
                f"this site's ledger is for {book.guarantee}, and the run has {guarantee}. One epsilon cannot cover "
                "both; join again with another run_dir"
            )
        if isinstance(offered, RecordDP) and not (own and own.delta):
            # Only the site knows in time how many rows it has.
            rows = roster.sizes([terms.client])[terms.client]
            offered = replace(offered, delta=min(offered.delta or 1, default_delta(rows)))
        # A coordinator's seed would let it take the noise out again.
        plan = make_plan(model, terms.shape, offered and replace(offered, seed=own.seed if own else None))
        self._refuse_weaker_sum(plan)
        self._model, self._terms, self._roster = model, terms, roster
        if isinstance(plan, PrivatePlan):
            self._refuse_less_noise(plan)
            unrecorded = self._open_ledger(plan)
            self._refuse_overspending(plan)
            if unrecorded:
                book.append(self._cost(plan, unrecorded))
        self.plan, self._joined = plan, True
        book.note(guarantee, terms.run, book.runs.get(terms.run, 0))
        if terms.charged:
            self.pay_ahead(terms.charged)
        return plan

    def _refuse_weaker_kind(self, offered: Privacy | None) -> None:
        if (own := self.own) is None:
            return
        wanted, found = _guarantee(own), _guarantee(offered)
        if offered is None or found not in _ENOUGH[wanted]:
            raise _less(f"its run has {found}, and this site asks for {wanted}")
        if not isinstance(own.clip_norm, float):
            return
        if not isinstance(offered.clip_norm, float):
            raise _less(
                f"its clip_norm adapts, and this site's is {own.clip_norm:g}; clip_norm='auto' would allow that"
            )
        if offered.clip_norm > own.clip_norm:
            raise _less(f"its clip_norm is {offered.clip_norm:g}, and this site's is {own.clip_norm:g}")

    def _refuse_weaker_sum(self, plan: Plan) -> None:
        secure, found = plan.shape.secure, plan.sum_terms
        if secure and not secure.masks:
            raise _less("it skips the masks of secure aggregation")
        if self._secure and not found:
            raise _less("its run has no secure aggregation")
        if found and (self._secure or isinstance(self.own, DistributedDP)):
            wanted = (self._secure or SecureAggregation()).terms(found.cohort)
            if found.colluders < wanted.colluders:
                raise _less(f"it allows for {found.colluders} colluders, and this site for {wanted.colluders}")
            if self._secure and found.min_survivors < wanted.min_survivors:
                raise _less(f"it unmasks sums of {found.min_survivors} sites, and this site of {wanted.min_survivors}")

    def _refuse_less_noise(self, plan: PrivatePlan) -> None:
        own, terms = self.own, self._terms
        # This also fixes the noise, at the coordinator's delta.
        plan.turn_cost(terms.client, self._roster)
        if isinstance(own, CentralDP) and own.sampling == "rotate" and plan.report().sample_rate < 1:
            raise _less("it counts on secret cohorts, and this site asks for sampling='rotate'")
        if own is None or own.epsilon is not None:
            return
        wanted = make_plan(self._model, terms.shape, own)
        assert isinstance(wanted, PrivatePlan)
        if self._whole_divergence(plan) > self._whole_divergence(wanted) * (1 + 1e-9):
            raise _less("its noise is less than this site's noise_multiplier or noise_std")

    def _whole_divergence(self, plan: PrivatePlan) -> float:
        """A measure of all of this site's turns that depends on no delta and no accountant."""
        turns = max(1, plan.turns(self._terms.client, self._terms.shape.rounds or 1))
        event, times = self._cost(plan, turns)
        return times * event.rdp(2.0)

    def _open_ledger(self, plan: PrivatePlan) -> int:
        """Count all that the site has spent, and return the turns of it that the book lacks."""
        own, book, terms, ledger = self.own, self._book, self._terms, plan.ledger
        if own is not None:
            ledger.delta = own.delta or min(ledger.delta, default_delta(None))
        ledger.budget, ledger.journal = own.epsilon if own else None, self._journal
        unrecorded = int(book.torn)
        if terms.run not in book.runs and not plan.pays_ahead:
            # A site that has lost its ledger, or never had one, takes the coordinator's word for its earlier turns.
            unrecorded += min(terms.taken, plan.turns(terms.client, terms.charged))
        costs = [*book.costs, self._cost(plan, unrecorded)] if unrecorded else book.costs
        ledger.replay({terms.client: cost} for cost in costs)
        # Seeded noise is drawn by entry, so a line that stands for several turns counts as that many.
        ledger.entries = sum(-(-times // self._cost(plan, 1)[1]) for _, times in costs)
        return unrecorded

    @property
    def needs_size(self) -> bool:
        """Whether the run uses the site's number of examples. If not, the site keeps it to itself."""
        privacy = self._terms.privacy
        weighted = privacy is None or (isinstance(privacy, CentralDP) and privacy.clip == "aggregate")
        return self.plan.per_example or (weighted and self._terms.shape.weighting != "uniform")

    def _journal(self, charges: Charges) -> None:
        self._book.append(charges[self._terms.client])

    def _cost(self, plan: PrivatePlan, turns: int) -> Cost:
        event, times = plan.turn_cost(self._terms.client, self._roster)
        return event, times * turns

    def _turns_due(self, plan: PrivatePlan, charged: int) -> int:
        """Those of the whole run that have not been paid for, or have not passed."""
        terms = self._terms
        whole = plan.turns(terms.client, max(terms.shape.rounds or 0, charged))
        return whole - (self._book.runs.get(terms.run, 0) if plan.pays_ahead else plan.turns(terms.client, charged))

    def _refuse_overspending(self, plan: PrivatePlan) -> None:
        ledger, due = plan.ledger, self._turns_due(plan, self._terms.charged)
        if not ledger.affords({self._terms.client: self._cost(plan, max(due, 0))}):
            raise _less(
                f"its run would take this site past its budget of epsilon={ledger.budget:g} at delta={ledger.delta:g}, "
                f"of which {rounded_up(ledger.epsilon)} is spent"
            )

    def raise_noise(self, multiplier: float | None) -> None:
        """Under `RecordDP`, add at least the noise that the coordinator has accounted for this site."""
        plan, terms = self.plan, self._terms
        if multiplier and terms.privacy and isinstance(plan, PrivatePlan) and plan.per_example:
            event, _ = plan.turn_cost(terms.client, self._roster)
            if multiplier > event._asdict()["noise_multiplier"]:
                louder = replace(terms.privacy, epsilon=None, noise_std=None, noise_multiplier=multiplier)
                self.accept(self._model, terms._replace(privacy=louder, charged=terms.shape.rounds or 0), self._roster)

    def pay(self, charged: int) -> None:
        """Charge a turn before any training. Raises `BudgetError` if the budget has no room for it."""
        self.pay_ahead(charged)
        if isinstance(self.plan, PrivatePlan) and not self.plan.pays_ahead:
            with _own_budget(self.plan):
                self.plan.take_turn(self._terms.client, self._roster)

    def pay_ahead(self, charged: int) -> None:
        """Where cohorts are secret or noise is correlated, every site pays for the whole run once it has begun."""
        plan, terms, book = self.plan, self._terms, self._book
        if isinstance(plan, PrivatePlan) and plan.pays_ahead and (due := self._turns_due(plan, charged)) > 0:
            with _own_budget(plan):
                plan.ledger.charge({terms.client: self._cost(plan, due)})
            book.note(_guarantee(terms.privacy), terms.run, book.runs[terms.run] + due)

    def settle(self, charged: int) -> None:
        """A run may have gone on for longer than it said. What it has spent is spent, whatever the budget."""
        if isinstance(self.plan, PrivatePlan):
            self.plan.ledger.budget = None
            self.pay_ahead(charged)

    def summary(self) -> str:
        if not isinstance(self.plan, PrivatePlan):
            return "No differential privacy."
        return f"The run has {self._book.guarantee}; epsilon is {rounded_up(self.plan.epsilon)} so far."

    def report(self) -> PrivacyReport:
        plan, guarantee = self.plan, _guarantee(self._terms.privacy)
        report = plan.report()
        if not isinstance(plan, PrivatePlan):
            return report
        if not (plan.per_example or plan.pays_ahead):
            turns = sum(times for _, times in self._book.costs)
            report = replace(report, sampling=f"no amplification: this site has been charged for {turns} turns")
        notes = PrivatePlan.report(plan).notes
        if guarantee in _COVERS:
            notes += ("This epsilon rests on the coordinator doing what it told this site.",)
        if len(self._book.runs) > 1:
            notes += (f"Epsilon adds up all {len(self._book.runs)} runs in this site's ledger.",)
        return replace(
            report,
            covers=_COVERS.get(guarantee, "all that this site sent"),
            secret_randomness=not self._terms.seeded if guarantee == _CENTRAL else report.secret_randomness,
            not_covered=(*report.not_covered, "whether and when this site joins"),
            notes=notes,
        )


@contextmanager
def _own_budget(plan: PrivatePlan) -> Iterator[None]:
    try:
        yield
    except BudgetError:
        raise BudgetError(f"another turn would pass its budget of epsilon={plan.ledger.budget:g}") from None


def _less(reason: str) -> SettingError:
    return SettingError(f"the coordinator offers less privacy than this site accepts: {reason}")

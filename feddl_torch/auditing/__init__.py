"""An empirical lower bound on epsilon, from canaries that go through real sessions."""

import math
import warnings
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
from rich.console import Console
from rich.progress import track

from feddl_torch import checks
from feddl_torch.auditing import attacks
from feddl_torch.auditing.bound import Trials, ceiling, rehearsed_outcome
from feddl_torch.auditing.canaries import Stage
from feddl_torch.auditing.result import AuditReport
from feddl_torch.auditing.rows import Rows, checked_rows
from feddl_torch.errors import FedDLWarning, SettingError
from feddl_torch.privacy.plan import RunShape
from feddl_torch.privacy.settings import Privacy, RecordDP
from feddl_torch.randomness import derive_seed
from feddl_torch.secagg import SecureAggregation

_DEFAULT_CANARIES = 8000
# With fewer, a quarter of the noise at epsilon 1 is often missed.
_ENOUGH_CANARIES = 1500
_REHEARSAL_SHARE = 1 / 4
_DEFAULT_SECONDS, _MOST_SECONDS = 20, 3600


def audit(
    privacy: Privacy,
    *,
    population: int,
    rounds: int,
    clients_per_round: int | None = None,
    secure_aggregation: SecureAggregation | None = None,
    rows: int | None = None,
    batch_size: int | None = None,
    epochs: int = 1,
    canaries: int | None = None,
    confidence: float = 0.95,
    seed: int | None = None,
) -> AuditReport:
    """Try to refute the epsilon that a `Session` with these settings reports. It needs no model and no data.

    Args:
        privacy: The settings to audit. Their `seed` is not used.
        population: The number of clients.
        rounds: As for `Session`, like `clients_per_round` and `secure_aggregation`.
        rows: Each client's number of rows. `RecordDP` needs it, and alone takes it.
        batch_size: The trainer's, under `RecordDP`, like `epochs`. By default, all rows.
        canaries: How many to use. By default 8,000, or as many as take about 20 seconds on one core.
        confidence: The least probability that the bound is not above the true epsilon.
        seed: Makes the audit repeatable. Without it, the runs use secret keys as real ones do.
    """
    checks.instance("privacy", privacy, Privacy)
    population = checks.integer("population", population, high=10**7)
    confidence = checks.number("confidence", confidence, low=0.5, high=1, exclusive=True)
    asked = _DEFAULT_CANARIES if canaries is None else checks.integer("canaries", canaries, low=8, high=10**6)
    seed = checks.optional_integer("seed", seed, low=0)
    each_client = checked_rows(rows, batch_size, epochs, most=10**7)
    if isinstance(privacy, RecordDP) != (each_client is not None):
        raise SettingError("an audit of RecordDP needs rows, each client's number of them; no other takes rows")
    shape = RunShape(
        population=population,
        clients_per_round=checks.optional_integer("clients_per_round", clients_per_round),
        rounds=checks.integer("rounds", rounds, high=10**4),
        secure=checks.optional_instance("secure_aggregation", secure_aggregation, SecureAggregation),
    )
    stage = Stage(privacy, shape, each_client or Rows(), most_per_run=math.ceil(asked * _REHEARSAL_SHARE))
    runs = math.ceil(asked / stage.per_run)
    if canaries is None:
        runs = max(2, min(runs, int(_DEFAULT_SECONDS / stage.seconds)))
    if (seconds := runs * stage.seconds) > _MOST_SECONDS:
        raise SettingError(
            f"this audit would take about {seconds / 3600:.2g} hours, and the limit is one; "
            "lower canaries, rounds or population"
        )
    return _audit(stage, runs, confidence, seed)


def _audit(stage: Stage, runs: int, confidence: float, seed: int | None) -> AuditReport:
    coins = np.random.default_rng(seed).random((runs, stage.per_run)) < 0.5
    trials, console = [], Console(stderr=True)
    with warnings.catch_warnings():
        # Advice on how well a run would learn is beside the point here.
        warnings.simplefilter("ignore", FedDLWarning)
        for run in track(range(runs), "Auditing", console=console, transient=True, disable=not console.is_terminal):
            own_seed = None if seed is None else derive_seed(seed, "audit", run)
            seen, signals, claim = stage.run(run, coins[run], own_seed)
            trials.append(Trials(coins[run], attacks.scores(seen, signals)))
    rehearsals = math.ceil(runs * _REHEARSAL_SHARE)
    outcome = rehearsed_outcome(_joined(trials[:rehearsals]), _joined(trials[rehearsals:]), claim.delta, confidence)
    counted, lower_bound = outcome.canaries, outcome.lower_bound(claim.delta, confidence)
    drawn = round(counted * stage.drawn_share(claim.sample_rate))
    report = AuditReport(
        lower_bound=lower_bound,
        claimed_epsilon=claim.epsilon,
        delta=claim.delta,
        confidence=confidence,
        highest_possible=max(lower_bound, ceiling(counted, drawn, claim.delta, confidence)),
        canaries=counted,
        drawn=drawn,
        guesses=outcome.guesses,
        correct=outcome.correct,
        runs=runs,
        observed="all that each client sent" if stage.reads_uploads else "every released model",
    )
    return replace(report, notes=tuple(_notes(stage, report)))


def _joined(trials: Sequence[Trials]) -> Trials:
    scores = {attack: np.concatenate([own.scores[attack] for own in trials]) for attack in trials[0].scores}
    return Trials(np.concatenate([own.coins for own in trials]), scores)


def _notes(stage: Stage, report: AuditReport) -> Iterator[str]:
    drawn, highest = report.drawn, report.highest_possible
    if 1 < highest <= report.claimed_epsilon:
        yield "Audit the same settings at epsilon 1."
    elif highest <= min(1, report.claimed_epsilon) < ceiling(report.canaries, drawn, 0, report.confidence):
        yield "Delta alone could explain the right guesses; audit at a smaller delta."
    if drawn < _ENOUGH_CANARIES:
        remedy = f"Each run holds {stage.per_run:,}; ask for 4,000 canaries, or audit fewer rounds."
        if drawn < report.canaries / 2:
            remedy = f"Only about {drawn:,} were ever drawn; audit a smaller population, or ask for more canaries."
        yield f"So few canaries show only gross faults, and may not show that the noise is too small. {remedy}"
    if stage.secure and stage.claim_covers_uploads:
        yield (
            "The claim covers each client's own upload, which the secure sum hid from the attacks. An audit without "
            "secure aggregation is far sharper."
        )

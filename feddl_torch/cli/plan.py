"""`feddl plan`."""

import math
import re
import textwrap
from itertools import groupby
from typing import Annotated

from typer import Option

from feddl_torch import checks
from feddl_torch.auditing.rows import checked_rows
from feddl_torch.cli.flags import naming_flags
from feddl_torch.cli.forecast import Forecast, Job, forecasts, warn_as_a_session
from feddl_torch.errors import SettingError
from feddl_torch.privacy.accounting import MOST_STEPS, GaussianEvent, calibrate, epsilon_of
from feddl_torch.privacy.modes.client_level import HOPELESS_NOISE_TO_SIGNAL
from feddl_torch.privacy.report import rounded_up
from feddl_torch.privacy.settings import default_delta

_GROWTH = (1, 2, 4, 10)


@naming_flags
def plan(
    population: Annotated[int, Option(help="How many clients there are.")],
    clients_per_round: Annotated[int, Option(help="How many take part in a round, on average.")],
    rounds: Annotated[int, Option(help="Rounds of training.")],
    epsilon: Annotated[float | None, Option(help="Find the noise for this budget.")] = None,
    noise_multiplier: Annotated[float | None, Option(help="Find the epsilon for this noise.")] = None,
    delta: Annotated[float | None, Option(help="By default min(1e-5, population^-1.1).")] = None,
    parameters: Annotated[
        int | None, Option(help="The model's trainable parameters. Compares the modes, and larger cohorts.")
    ] = None,
    rows: Annotated[int | None, Option(help="Each client's rows. Adds RecordDP to the comparison.")] = None,
    batch_size: Annotated[int | None, Option(help="For RecordDP. By default, all rows.")] = None,
    epochs: Annotated[int, Option(help="For RecordDP: passes in each round.")] = 1,
) -> None:
    """Work out a run's epsilon or noise, and each mode's noise-to-signal ratio, without any data."""
    checks.integer("--population", population, high=10**15)
    rate = checks.integer("--clients-per-round", clients_per_round, high=population) / population
    checks.integer("--rounds", rounds, high=MOST_STEPS)
    chosen_delta = delta
    delta = checks.number("--delta", default_delta(population) if delta is None else delta, high=1, exclusive=True)
    each_client = checked_rows(rows, batch_size, epochs, most=10**12)
    if parameters is not None:
        checks.integer("--parameters", parameters, high=10**13)
    elif each_client:
        raise SettingError("--rows is for comparing the modes, which needs --parameters")
    if epsilon is not None and noise_multiplier is None:
        # Rounded up, so that the multiplier as printed stays within the budget.
        multiplier = float(rounded_up(calibrate(epsilon=epsilon, delta=delta, sample_rate=rate, steps=rounds)))
    elif noise_multiplier is not None and epsilon is None:
        multiplier = checks.number("--noise-multiplier", noise_multiplier)
    else:
        raise SettingError("give exactly one of --epsilon and --noise-multiplier")
    spent = epsilon_of({GaussianEvent(multiplier, rate): rounds}, delta)
    if parameters is not None and not 0 < spent < math.inf:
        raise SettingError(f"this noise gives epsilon {spent:g}, at which modes cannot be compared; give --epsilon")
    job = Job(parameters or 1, population, rounds, epsilon or spent, chosen_delta, each_client)
    warn_as_a_session(job, clients_per_round, multiplier)
    figures = {
        "epsilon": rounded_up(spent),
        "delta": rounded_up(delta),
        "noise multiplier": f"{multiplier:.12g}",
        "noise on the mean": f"{rounded_up(multiplier / clients_per_round)} x clip_norm",
        "sample rate": f"{rate:.4g}",
    }
    for name, value in figures.items():
        print(f"{name:<19}{value}")
    print("This holds for CentralDP in a Session: a trusted server, and cohorts drawn in secret.")
    if parameters is None:
        print("Add --parameters to compare the noise of all modes, and of larger cohorts.")
    else:
        _compare(job, clients_per_round)


def _compare(job: Job, cohort: int) -> None:
    cohorts = sorted({min(factor * cohort, job.population) for factor in _GROWTH})
    columns = [forecasts(job, size) for size in cohorts]
    by_mode = {mode: [column[mode] for column in columns] for mode in columns[0]}
    table = {"clients a round": [f"{size:,} " for size in cohorts]}
    table |= {mode: list(map(_cell, row)) for mode, row in by_mode.items()}
    left, width = max(map(len, table)), 2 + max(len(cell) for cells in table.values() for cell in cells)
    print(
        f"\nNoise-to-signal ratio of a round, for {job.parameters:,} parameters at epsilon {rounded_up(job.epsilon)}\n"
    )
    for name, cells in table.items():
        print((name.ljust(left) + "".join(cell.rjust(width) for cell in cells)).rstrip())
    notes = ["The ratio is the norm of the noise over the largest norm that the update can have. Lower is better."]
    notes.append("For correlated noise it is that of independent noise which would leave as much in the last model.")
    if len(cohorts) > 1:
        notes.append("The larger cohorts have the same rounds and epsilon, so each client takes more turns.")
    if any(cell.endswith("!") for cells in table.values() for cell in cells):
        notes.append("! The model is unlikely to learn: raise the population or epsilon, or train fewer parameters.")
    if job.rows:
        notes.append("RecordDP protects one row, and the others a whole client. Its default delta counts all rows.")
    else:
        notes.append("Add --rows for RecordDP.")
    for mode, row in by_mode.items():
        refused = [(size, own) for size, own in zip(cohorts, row, strict=True) if isinstance(own, str)]
        # Reasons that differ only in their figures are given for the smallest cohort.
        for _, alike in groupby(refused, key=lambda pair: re.sub(r"[\d.,]", "", pair[1])):
            size, reason = next(alike)
            notes.append(f"{mode} refuses a cohort of {size:,}: {reason}.")
    print("", *(textwrap.fill(note, 100, subsequent_indent="  ") for note in notes), sep="\n")


def _cell(forecast: Forecast) -> str:
    if isinstance(forecast, str):
        return "refused "
    digits = f"{forecast:#.3g}"
    if 100 <= float(digits) < 1e9:
        digits = f"{float(digits):,.0f}"
    return digits + ("!" if forecast > HOPELESS_NOISE_TO_SIGNAL else " ")

"""`feddl audit`."""

from dataclasses import fields
from enum import StrEnum
from typing import Annotated, Any

from typer import Exit, Option

from feddl_torch import auditing
from feddl_torch.cli.flags import naming_flags
from feddl_torch.errors import SettingError
from feddl_torch.privacy.settings import HOSVD, CentralDP, DistributedDP, LocalDP, Privacy, RecordDP
from feddl_torch.secagg import SecureAggregation

# Bad options end with 1 or 2.
_REFUTED, _INCONCLUSIVE = 3, 4


class Mode(StrEnum):
    central = "central"
    local = "local"
    distributed = "distributed"
    record = "record"


_SETTINGS: dict[Mode, type[Privacy]] = {
    Mode.central: CentralDP,
    Mode.local: LocalDP,
    Mode.distributed: DistributedDP,
    Mode.record: RecordDP,
}


@naming_flags
def audit(
    population: Annotated[int, Option(help="How many clients there are.")],
    rounds: Annotated[int, Option(help="Rounds of training.")],
    clients_per_round: Annotated[int | None, Option(help="How many take part in a round. By default, all.")] = None,
    mode: Annotated[Mode, Option(help="The privacy mode.")] = Mode.central,
    epsilon: Annotated[float | None, Option(help="The budget. Give this or one of the next two.")] = None,
    noise_multiplier: Annotated[float | None, Option(help="The noise over the sensitivity.")] = None,
    noise_std: Annotated[float | None, Option(help="The noise's standard deviation.")] = None,
    clip_norm: Annotated[float, Option(help="The L2 bound.")] = 1.0,
    delta: Annotated[float | None, Option(help="By default min(1e-5, n^-1.1), for n clients or rows.")] = None,
    clip: Annotated[str | None, Option(help="Central: client or aggregate.")] = None,
    sampling: Annotated[str | None, Option(help="Central: poisson or rotate.")] = None,
    per_tensor: Annotated[bool, Option("--per-tensor", help="Central: clip each tensor.")] = False,
    hosvd: Annotated[bool, Option("--hosvd", help="Central: denoise the updates.")] = False,
    adjacency: Annotated[str | None, Option(help="Local: replace or zero.")] = None,
    rows: Annotated[int | None, Option(help="Record: each client's rows.")] = None,
    batch_size: Annotated[int | None, Option(help="Record: by default, all rows.")] = None,
    epochs: Annotated[int, Option(help="Record: passes in each round.")] = 1,
    secure_aggregation: Annotated[bool, Option("--secure-aggregation", help="Use a secure sum.")] = False,
    canaries: Annotated[int | None, Option(help="By default 8,000, or as many as take about 20 seconds.")] = None,
    confidence: Annotated[float, Option(help="That the bound is not above the true epsilon.")] = 0.95,
    seed: Annotated[int | None, Option(help="Makes the audit repeatable.")] = None,
) -> None:
    """Attack real runs with canary clients, for a lower bound on epsilon.

    Exits with 3 if it refutes the claim, and with 4 if it could not have.
    """
    options: dict[str, Any] = {
        "clip_norm": clip_norm,
        "epsilon": epsilon,
        "noise_multiplier": noise_multiplier,
        "noise_std": noise_std,
        "delta": delta,
        "clip": clip,
        "sampling": sampling,
        "per_tensor": per_tensor or None,
        "hosvd": HOSVD() if hosvd else None,
        "adjacency": adjacency,
    }
    given = {name: value for name, value in options.items() if value is not None}
    if foreign := given.keys() - {field.name for field in fields(_SETTINGS[mode])}:
        raise SettingError(f"--{min(foreign).replace('_', '-')} does not apply to --mode {mode.value}; leave it out")
    report = auditing.audit(
        _SETTINGS[mode](**given),
        population=population,
        rounds=rounds,
        clients_per_round=clients_per_round,
        secure_aggregation=SecureAggregation() if secure_aggregation else None,
        rows=rows,
        batch_size=batch_size,
        epochs=epochs,
        canaries=canaries,
        confidence=confidence,
        seed=seed,
    )
    print(report)
    raise Exit(_REFUTED if report.refuted else _INCONCLUSIVE if report.inconclusive else 0)

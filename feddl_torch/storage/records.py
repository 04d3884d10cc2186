"""The ledger and the history as JSON Lines."""

import hashlib
import json
import math
from contextlib import suppress
from dataclasses import asdict
from typing import Any, NamedTuple

from feddl_torch.errors import StorageError
from feddl_torch.history import RoundRecord
from feddl_torch.nests import map_leaves
from feddl_torch.privacy.accounting import GaussianEvent
from feddl_torch.privacy.ledger import Charges
from feddl_torch.privacy.skellam import SkellamEvent

_MECHANISMS: dict[str, Any] = {"gaussian": GaussianEvent, "skellam": SkellamEvent}
_UNREADABLE = (ValueError, TypeError, KeyError, AttributeError)


def strict_json(value: Any, indent: int | None = None) -> bytes:
    """JSON has no infinity or NaN, so they become the strings that `float` reads."""
    plain = map_leaves(lambda leaf: str(leaf) if isinstance(leaf, float) and not math.isfinite(leaf) else leaf, value)
    return f"{json.dumps(plain, indent=indent)}\n".encode()


def chained_check(previous: str, fields: object) -> str:
    """It covers the line before, so a line that was lost or moved shows too."""
    return hashlib.sha256(f"{previous}{json.dumps(fields, sort_keys=True)}".encode()).hexdigest()[:16]


def ledger_line(charges: Charges, previous: str, salt: str | None = None) -> tuple[bytes, str]:
    """An entry's line, and its check for the next line to cover."""
    names = {kind: name for name, kind in _MECHANISMS.items()}
    rows = [
        {"client": client, "times": times, "mechanism": names[type(event)], **event._asdict()}
        for client, (event, times) in charges.items()
        if times
    ]
    fields = {"charges": rows, **({"salt": salt} if salt else {})}
    check = chained_check(previous, fields)
    return f"{json.dumps({**fields, 'check': check})}\n".encode(), check


class SavedLedger(NamedTuple):
    """The whole entries, which fill the first `intact` bytes and end with `check`. A torn one may follow.

    Under correlated noise, each has one of the `salts`.
    """

    entries: list[Charges]
    intact: int
    check: str
    torn: bool
    salts: list[str]


def read_ledger(content: bytes, first_check: str) -> SavedLedger:
    entries: list[Charges] = []
    salts: list[str] = []
    intact, check = 0, first_check
    for line in content.splitlines(keepends=True):
        if line.strip() or not line.endswith(b"\n"):
            if (read := _entry(line, check)) is None:
                break
            entries.append(read[0])
            check = read[1]
            salts += [read[2]] if read[2] else []
        intact += len(line)
    rest = content[intact:].strip()
    # One write can tear only one record.
    if b"\n" in rest or rest.count(b'"check"') > 1:
        raise StorageError(f"entry {len(entries) + 1} of its ledger is damaged or missing")
    return SavedLedger(entries, intact, check, bool(rest), salts)


def _entry(line: bytes, previous: str) -> tuple[Charges, str, str | None] | None:
    try:
        fields = json.loads(line)
        if not line.endswith(b"\n") or (check := fields.pop("check")) != chained_check(previous, fields):
            return None
    except _UNREADABLE:
        return None
    # A whole line that is not understood must not pass for a torn one.
    with suppress(*_UNREADABLE):
        heads = [(row.pop("client"), row.pop("times"), row.pop("mechanism"), row) for row in fields["charges"]]
        charges = {client: (_MECHANISMS[name](**row), times) for client, times, name, row in heads}
        if len(charges) == len(heads):
            return charges, check, fields.get("salt")
    raise StorageError("its ledger has an entry that needs a later feddl_torch")


def history_line(record: RoundRecord) -> bytes:
    return strict_json(asdict(record))


def read_history(content: bytes) -> dict[int, RoundRecord]:
    """The records that can be read, by round."""
    records = {}
    for line in content.splitlines():
        with suppress(*_UNREADABLE):
            fields = json.loads(line)
            records[int(fields["round"])] = RoundRecord(
                round=int(fields["round"]),
                epsilon=float(fields["epsilon"]),
                aborted=bool(fields["aborted"]),
                metrics=map_leaves(float, fields["metrics"]),
                private_metrics=map_leaves(float, fields.get("private_metrics", {})),
                client_metrics={
                    int(client): map_leaves(float, own) for client, own in fields["client_metrics"].items()
                },
                diagnostics=map_leaves(
                    lambda leaf: float(leaf) if isinstance(leaf, str) else leaf, fields["diagnostics"]
                ),
            )
    return records

"""What a run folder holds, read and checked. Reading changes nothing and needs no lock."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from feddl_torch.errors import StorageError, warn
from feddl_torch.history import RoundRecord
from feddl_torch.privacy.ledger import Ledger
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.settings import BLT
from feddl_torch.storage.checkpoint import unpack
from feddl_torch.storage.files import explained
from feddl_torch.storage.identity import Identity
from feddl_torch.storage.records import SavedLedger, chained_check, read_history, read_ledger

FORMAT = 1
# In the order of reading: beside a live run, the ledger is then never older than what it has paid for.
FILES = RUN, HISTORY, CHECKPOINT, LEDGER = "run.json", "history.jsonl", "checkpoint.safetensors", "ledger.jsonl"


@dataclass(frozen=True)
class SavedRun:
    """A run as its last checkpoint left it. `state` is `None` if no round was finished.

    Attributes:
        id: It covers the binding settings, and the ledger and the checkpoint are tied to it.
        start: A digest of the weights that the run began with.
        key_check: Recognises the key of its correlated noise.
        mended: A last line that the ledger's file has lost, from the checkpoint's copy. `ledger` includes it.
    """

    path: Path
    identity: Identity
    nonce: str
    id: str
    seed: int | None
    start: str
    key_check: str | None
    ledger: SavedLedger
    state: dict[str, Any] | None
    history: list[RoundRecord]
    mended: bytes = b""

    def noise_parameters(self) -> BLT | None:
        """Those of its correlated noise."""
        decays, scales = (self.identity.settings.get(f"privacy.correlated.{name}") for name in ("decays", "scales"))
        return BLT(decays=json.loads(str(decays)), scales=json.loads(str(scales))) if decays else None

    def privacy_report(self) -> PrivacyReport | None:
        """The checkpoint's report, raised by what the ledger has been charged since."""
        if self.state is None:
            return None
        report, entries = PrivacyReport(**self.state["report"]), self.ledger.entries
        settings, charged = self.identity.settings, len(entries) + self.ledger.torn
        if charged <= report.rounds:
            return report
        ledger = Ledger(report.delta, None, "pld" if settings.get("privacy.accountant") else "rdp")
        ledger.replay(entries)
        epsilon, budget = max(report.epsilon, ledger.epsilon), settings.get("privacy.epsilon")
        # A torn entry counts as one more turn of every client. Under correlated noise, the first has paid for all.
        if self.ledger.torn and not self.noise_parameters():
            ledger.replay([{client: cost for charges in entries for client, cost in charges.items()}])
            epsilon = max(epsilon, ledger.epsilon)
            if isinstance(budget, float):
                # No round passes the budget, and under RecordDP a newcomer's one turn may take all of it.
                epsilon = budget if settings["privacy"] == "RecordDP" else min(epsilon, budget)
        later = f"Epsilon includes {charged - report.rounds} more charged round(s) that have released no model."
        return replace(report, epsilon=epsilon, rounds=charged).with_note(later)


def run_id(nonce: str, identity: Identity) -> str:
    return chained_check(nonce, identity.binding())


def read_files(path: Path) -> dict[str, bytes]:
    with explained(path):
        return {name: (path / name).read_bytes() for name in FILES if (path / name).exists()}


def read_run(folder: str | os.PathLike[str]) -> SavedRun:
    path = Path(folder).expanduser()
    if (saved := parse_run(path, read_files(path))) is None:
        raise StorageError(
            f"{path} is not a run folder, as it has no {RUN}; name the run_dir of a Session that has begun"
        )
    return saved


def parse_run(path: Path, files: Mapping[str, bytes]) -> SavedRun | None:
    """`None` for a folder in which no run has begun."""
    if not any(files.values()):
        return None
    try:
        return _parsed(path, files)
    except StorageError as error:
        raise StorageError(
            f"the run in {path} cannot be opened: {error}. Nothing was changed; restore that file from a copy. "
            "A new run on the same data would spend privacy on top of this one's"
        ) from None


def _parsed(path: Path, files: Mapping[str, bytes]) -> SavedRun:
    try:
        run = json.loads(files[RUN])
        if run["format"] != FORMAT:
            raise StorageError(f"its {RUN} has format {run['format']!r}, which needs a later feddl_torch")
        identity = Identity(dict(run["settings"]), dict(run["details"]))
        head = path, identity, run["nonce"], run["id"], run["seed"], run["start"], run.get("key_check")
        if run["id"] != run_id(run["nonce"], identity):
            raise ValueError
    except ValueError, KeyError, TypeError:
        raise StorageError(f"its {RUN} is damaged or missing") from None
    if LEDGER not in files:
        raise StorageError("its ledger is missing")
    ledger, records = read_ledger(files[LEDGER], run["id"]), read_history(files.get(HISTORY, b""))
    state = unpack(files[CHECKPOINT]) if CHECKPOINT in files else None
    if state is None and records:
        raise StorageError("its checkpoint is missing")
    if state is None:
        return SavedRun(*head, ledger, None, [])
    if state["id"] != run["id"]:
        raise StorageError("its checkpoint is that of another run")
    paid_for = max(state["report"]["rounds"], *records, 0) if state["report"]["mechanism"] else 0
    mended = state["entry"].encode() if ledger.torn and len(ledger.entries) + 1 == state["report"]["rounds"] else b""
    if mended:
        ledger = read_ledger(files[LEDGER][: ledger.intact] + mended, run["id"])
    if len(ledger.entries) < paid_for:
        raise StorageError(f"its ledger has {len(ledger.entries)} entries, though {paid_for} rounds were charged")
    identity.settings["rounds"] = state["rounds"]
    ((finished, last),) = read_history(state["record"].encode()).items()
    records[finished] = last
    if lost := [round for round in range(1, finished) if round not in records]:
        warn(f"The history in {path} has lost {len(lost)} rounds, from round {lost[0]}. They are kept without metrics.")
    history = [records.get(round) or RoundRecord(round=round, epsilon=last.epsilon) for round in range(1, finished + 1)]
    return SavedRun(*head, ledger, state, history, mended)

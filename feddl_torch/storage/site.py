"""A real site's folder: its ledger, which outlasts restarts and runs."""

import json
import secrets
from pathlib import Path

from feddl_torch.errors import StorageError
from feddl_torch.privacy.ledger import Cost
from feddl_torch.privacy.site import Book
from feddl_torch.storage.files import AppendedFile, explained, locked, replace_file
from feddl_torch.storage.records import ledger_line, read_ledger, strict_json

FORMAT = 1
SITE, LEDGER = "site.json", "site-ledger.jsonl"


class FolderBook(Book):
    """Holds the folder's lock until it is closed. An entry is on the disk before it counts."""

    def __init__(self, path: Path) -> None:
        super().__init__()
        self._last = ""
        self._path, self._lock = path, locked(path, "each site needs a run_dir of its own")
        with explained(path):
            try:
                self._open(path / SITE, path / LEDGER)
            except (StorageError, ValueError, KeyError, TypeError) as error:
                self.close()
                cause = error if isinstance(error, StorageError) else f"its {SITE} is damaged"
                raise StorageError(
                    f"the site's ledger in {path} cannot be opened: {cause}. Nothing was changed; restore that file "
                    "from a copy. A new run_dir would forget the privacy that has been spent"
                ) from None

    def _open(self, site: Path, ledger: Path) -> None:
        if not site.exists():
            if ledger.exists() and ledger.stat().st_size:
                raise StorageError(f"its {SITE} is missing")
            # The ledger comes first, so that a site without one has always lost it.
            replace_file(ledger, b"")
            self._nonce = secrets.token_hex(8)
            self._save()
        saved = json.loads(site.read_bytes())
        if saved["format"] != FORMAT:
            raise StorageError(f"its {SITE} has format {saved['format']!r}, which needs a later feddl_torch")
        if not ledger.exists():
            raise StorageError("its ledger is missing")
        self._nonce, self.guarantee = saved["nonce"], saved["guarantee"]
        self.runs = {run: int(paid) for run, paid in dict(saved["runs"]).items()}
        content, mended = ledger.read_bytes(), b""
        read = read_ledger(content, self._nonce)
        # A line that was counted may stand for a whole run, so only its copy can say what it cost.
        if read.torn and len(read.entries) + 1 == saved["entries"]:
            mended = f"{saved.get('last', '')}\n".encode()
            content = content[: read.intact] + mended
            read = read_ledger(content, self._nonce)
        if len(read.entries) < saved["entries"]:
            raise StorageError(f"its ledger has {len(read.entries)} entries, though {saved['entries']} were charged")
        self.costs, self.torn = [cost for charges in read.entries for cost in charges.values()], read.torn
        self._file, self._check = AppendedFile(ledger, read.intact - len(mended)), read.check
        self._last = content[: read.intact].decode().rstrip().rpartition("\n")[2]
        if mended:
            self._file.append(mended)

    def _save(self) -> None:
        fields = {"nonce": self._nonce, "guarantee": self.guarantee, "entries": len(self.costs), "runs": self.runs}
        replace_file(self._path / SITE, strict_json({"format": FORMAT, **fields, "last": self._last}, indent=1))

    def append(self, cost: Cost) -> None:
        line, check = ledger_line({0: cost}, self._check)
        self._file.append(line)
        self._check, self._last = check, line.decode().rstrip()
        super().append(cost)
        # The count shows a ledger that has lost whole lines.
        self._save()

    def note(self, guarantee: str, run: str, paid_ahead: int) -> None:
        super().note(guarantee, run, paid_ahead)
        self._save()

    def close(self) -> None:
        self._lock.release()

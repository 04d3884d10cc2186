"""Keeps a session in its run folder, and brings it back from there."""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import asdict
from pathlib import Path

from feddl_torch import checks
from feddl_torch.errors import BudgetError, SettingError, StorageError, warn
from feddl_torch.federation.base import Federation
from feddl_torch.history import RoundRecord
from feddl_torch.interrupts import interrupts_deferred
from feddl_torch.privacy.modes.correlated import CorrelatedPlan
from feddl_torch.privacy.modes.private import PrivatePlan
from feddl_torch.privacy.plan import Plan, Roster
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.server import Server
from feddl_torch.storage.describing import digest
from feddl_torch.storage.folder import RunFolder
from feddl_torch.storage.identity import Identity, of_model, of_run, of_trainer
from feddl_torch.storage.keys import key_check, key_for_new_run, key_of_saved_run, key_path
from feddl_torch.storage.saved import FILES, SavedRun, parse_run
from feddl_torch.trainer import ClientTrainer
from feddl_torch.weights import trainable


class Keeper:
    """Without a run folder, nothing is kept.

    Attributes:
        saved: The run that the folder held, until it has been resumed.
        nonce: Tells this run from all others. A resume keeps it.
    """

    path: Path | None = None

    def __init__(self) -> None:
        self.saved: SavedRun | None = None
        self.nonce = secrets.token_hex(8)

    def uninterrupted(self) -> AbstractContextManager[None]:
        return nullcontext()

    def resume(self, server: Server, roster: Roster | None) -> None:
        """Load `saved`, if it is this run."""

    def confirm_resumed(self, server: Server) -> None:
        """Check that the script has not undone the resume since."""

    def begin_round(self, server: Server, seed: int) -> None:
        """From here on, a charge reaches the disk before it counts."""

    def commit(self, server: Server, record: RoundRecord, report: Callable[[], PrivacyReport]) -> None:
        """Make a round's model last, before anything is published of it."""

    def publish(self, history: Sequence[RoundRecord], *, amended: bool = False) -> None: ...

    def close(self) -> None:
        """Let other processes have the folder, until the next round."""


class FolderKeeper(Keeper):
    """Of several ranks only the leader has the folder, and the others resume from what it reads there."""

    path: Path
    _key_check: str | None = None

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        federation: Federation,
        parts: Identity,
        *,
        seed: int | None,
        uncovered: Mapping[str, bool],
    ) -> None:
        """`parts` are the model and trainer before any round. `uncovered` is what the history holds beyond epsilon."""
        super().__init__()
        self.path, self._federation = checks.path("run_dir", run_dir).resolve(), federation
        self._parts, self._own_seed, self._uncovered = parts, seed, uncovered
        self._start_and_resumed: tuple[str, str] | None = None
        with federation.all_or_none():
            self._folder = RunFolder(self.path) if federation.leads else None
            files = self._folder.read() if self._folder else {}
        try:
            self.saved = parse_run(self.path, federation.from_leader(files, FILES))
        except StorageError:
            self.close()
            raise

    def _identity(self, server: Server) -> Identity:
        federation = self._federation
        others = {**federation.binding_settings(), "dropout_rate": federation.dropout_rate, "seed": self._own_seed}
        # A private run's report must go on saying what its history holds.
        return of_run(server, others | dict(self._uncovered if server.plan.private else {})) | self._parts

    def resume(self, server: Server, roster: Roster | None) -> None:
        saved, plan = self.saved, server.plan
        assert saved is not None
        try:
            self._prepare(plan, saved)
            identity = self._identity(server)
            # Only a budget depends on how long the run was meant to be, and it has an entry of its own.
            if (plan.shape.rounds or 0) >= len(saved.history):
                identity.settings.pop("rounds", None)
            identity.refuse_other(saved.identity, str(self.path))
            if self._folder:
                self._folder.reopen(saved)
            self._attach_ledger(plan)
            if isinstance(plan, PrivatePlan):
                _restore_spending(plan, saved, roster)
        except BaseException:
            self.close()
            raise
        if saved.state is not None:
            server.load_state(saved.state["server"])
            self._start_and_resumed = saved.start, _weights(server)
        self.saved, self.nonce, self._key_check = None, saved.nonce, saved.key_check

    def _prepare(self, plan: Plan, saved: SavedRun) -> None:
        """Give the plan what it must know of the saved run before the two are compared."""

    def _attach_ledger(self, plan: Plan) -> None:
        if self._folder and isinstance(plan, PrivatePlan):
            plan.ledger.journal = self._folder.charge

    def uninterrupted(self) -> AbstractContextManager[None]:
        return interrupts_deferred()

    def confirm_resumed(self, server: Server) -> None:
        if self._start_and_resumed is None:
            return
        (start, resumed), now = self._start_and_resumed, _weights(server)
        if now == start != resumed:
            raise SettingError("the resumed weights were overwritten by the first ones; load those before the Session")
        self._start_and_resumed = None
        if now != resumed:
            warn("The weights were changed after the run was resumed. Initialise a model before making its Session.")
        if any("initial_lr" in group for group in server.optimizer_settings()):
            warn("A scheduler's state is not saved. Give the Session a server_schedule instead.")

    def begin_round(self, server: Server, seed: int) -> None:
        self.confirm_resumed(server)
        if self._folder and not self._folder.begun:
            drawn_seed = seed if self._own_seed is None else None
            self._folder.create(self._identity(server), self.nonce, drawn_seed, _weights(server), self._key_check)
            self._attach_ledger(server.plan)

    def commit(self, server: Server, record: RoundRecord, report: Callable[[], PrivacyReport]) -> None:
        if self._folder:
            state = {"server": server.state(), "rounds": server.plan.shape.rounds}
            self._folder.commit(state | {"report": asdict(report())}, record)

    def publish(self, history: Sequence[RoundRecord], *, amended: bool = False) -> None:
        if self._folder:
            (self._folder.rewrite_history if amended else self._folder.publish)(history)

    def close(self) -> None:
        if self._folder:
            self._folder.release()


class CorrelatedKeeper(FolderKeeper):
    """Correlated noise goes on from earlier rounds', so a resume needs its parameters, its salts and its key."""

    def __init__(
        self,
        run_dir: str | os.PathLike[str],
        federation: Federation,
        parts: Identity,
        *,
        seed: int | None,
        uncovered: Mapping[str, bool],
        key_file: Path | None,
    ) -> None:
        """A seeded run has no `key_file`."""
        super().__init__(run_dir, federation, parts, seed=seed, uncovered=uncovered)
        self._unread_key = key_file

    def _prepare(self, plan: Plan, saved: SavedRun) -> None:
        _correlated(plan).take_up(saved.noise_parameters(), saved.ledger.salts)

    def _attach_ledger(self, plan: Plan) -> None:
        if folder := self._folder:
            correlated = _correlated(plan)
            correlated.ledger.journal = lambda charges: folder.charge(charges, correlated.salts[-1])

    def begin_round(self, server: Server, seed: int) -> None:
        # The key is read only now, so that a run whose key is lost or deleted still opens and exports.
        if self._folder and (file := self._unread_key) and server.plan.affords_round():
            key = key_of_saved_run(file, self.nonce, self._key_check) if self._folder.begun else key_for_new_run(file)
            _correlated(server.plan).key, self._unread_key, self._key_check = key, None, key_check(key, self.nonce)
        super().begin_round(server, seed)


def make_keeper(
    run_dir: str | os.PathLike[str] | None,
    noise_key: str | os.PathLike[str] | None,
    federation: Federation,
    server: Server,
    trainer: ClientTrainer,
    *,
    seed: int | None,
    uncovered: Mapping[str, bool],
) -> Keeper:
    correlated = isinstance(server.plan, CorrelatedPlan)
    if noise_key is not None and not (correlated and run_dir is not None):
        raise SettingError("noise_key serves only correlated noise in a run_dir; leave it out")
    if run_dir is None:
        return Keeper()
    parts = of_model(server.model) | of_trainer(trainer, server.model, server.plan.shape.rounds or 0)
    if not correlated:
        return FolderKeeper(run_dir, federation, parts, seed=seed, uncovered=uncovered)
    key_file = key_path(noise_key, run_dir) if _correlated(server.plan).settings.seed is None else None
    return CorrelatedKeeper(run_dir, federation, parts, seed=seed, uncovered=uncovered, key_file=key_file)


def _correlated(plan: Plan) -> CorrelatedPlan:
    assert isinstance(plan, CorrelatedPlan)
    return plan


def _restore_spending(plan: PrivatePlan, saved: SavedRun, roster: Roster | None) -> None:
    plan.restore(saved.ledger.entries)
    if saved.ledger.torn:
        # A round that the budget has no room for was never begun.
        with suppress(BudgetError):
            plan.charge(roster)
    if lost := plan.ledger.entries - (saved.state["report"]["rounds"] if saved.state else 0):
        warn(f"Resuming after a crash: {lost} charged round(s) released no model, and their privacy stays spent.")


def _weights(server: Server) -> str:
    return digest(trainable(server.model).values())

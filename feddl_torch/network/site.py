"""A site's life: check the run's terms, join, and do each task until the final model comes."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace
from threading import Event, Lock
from typing import Literal

from torch import nn

from feddl_torch.data.reader import Data
from feddl_torch.engine.dispatch import Engine
from feddl_torch.engine.request import Failures, Member, Request
from feddl_torch.engine.widths import Population
from feddl_torch.errors import BudgetError, NetworkError, ProtocolError, SettingError, WarnOnce
from feddl_torch.history import RoundRecord
from feddl_torch.local_model import caller_state_preserved
from feddl_torch.network.link import Link
from feddl_torch.network.messages import Declaration, Departure, Fault, Refusal, Results, Run, Task
from feddl_torch.network.segments import Parcel
from feddl_torch.network.shipping import Cargo
from feddl_torch.participant import uploads
from feddl_torch.participant.evaluation import evaluate
from feddl_torch.participant.fitness import refuse_broken_trainer, refuse_own_loop, refuse_unfit_for_dp
from feddl_torch.privacy.buffers import refuse_running_statistics
from feddl_torch.privacy.integers import IntegerSum
from feddl_torch.privacy.plan import RunShape
from feddl_torch.privacy.settings import RecordDP
from feddl_torch.privacy.site import RunTerms, SiteAccount
from feddl_torch.progress import showing_progress
from feddl_torch.secagg import Phase, SumClient
from feddl_torch.tally import Tally
from feddl_torch.trainer import ClientTrainer, batching_of
from feddl_torch.weights import Layout, all_finite

# Sites that are threads of one process share its random streams, so they train in turn.
_TRAINING = Lock()


@dataclass(frozen=True)
class _Roster:
    """This site's true size and steps, beside the weights that the coordinator has named."""

    trainer: ClientTrainer
    weights: dict[int, int]

    def sizes(self, clients: Iterable[int]) -> dict[int, int]:
        return {client: self.weights[client] for client in clients}

    def batching(self, client: int, size: int) -> tuple[int, int]:
        return batching_of(self.trainer, size)


class Site:
    _run: Run

    def __init__(
        self,
        link: Link,
        model: nn.Module,
        trainer: ClientTrainer,
        data: Data,
        validation: Data | None,
        account: SiteAccount,
        failures: Failures,
    ) -> None:
        self._link, self._model, self._trainer, self._account = link, model, trainer, account
        self._data, self._validation, self._failures = data, validation, failures
        self._cargo, self._warn_once = Cargo(model), WarnOnce()
        self._checked = False
        self._loaded: str | None = None
        self._secure: tuple[SumClient, dict[int, int]] | None = None
        self._reason: Literal["model", "privacy", "stopped"] = "stopped"

    def work(self, progress: bool | None) -> None:
        if own := self._account.own:
            # Before any contact, so that a failure which the data causes looks like a site that was never started.
            refuse_running_statistics(self._model)
            self._try_own_work(0, per_example=isinstance(own, RecordDP))
        try:
            self._join()
            summary = f"Joined as site {self._run.client + 1} of {self._run.population}. {self._account.summary()}"
            with showing_progress(progress, summary, 0, self._run.rounds) as show, self._link.heartbeats() as busy:
                while not self._step(show, busy):
                    busy.clear()
        except BaseException as error:
            if not isinstance(error, NetworkError):
                self._link.mention("POST", "leave", Departure(reason=self._reason))
            raise

    @contextmanager
    def _refusing(self, reason: Literal["model", "privacy"]) -> Iterator[None]:
        """An error in here is what the coordinator is told."""
        self._reason = reason
        yield
        self._reason = "stopped"

    def _join(self) -> None:
        while True:
            try:
                return self._link.tell("POST", "join", self._accept(self._link.get("run", Run)))
            except Refusal as refusal:
                if refusal.fault != Fault.NOT_JOINED:
                    raise NetworkError(f"the coordinator did not let this site join: {refusal}") from None

    def _accept(self, run: Run | None) -> Declaration:
        if run is None or run.client >= run.population:
            raise NetworkError("the url does not lead to a coordinator")
        self._run, self._link.patience, self._secure = run, run.patience, None
        with self._refusing("model"):
            self._cargo.refuse_other(run.model)
        size, validates = len(self._data), self._validation is not None
        roster = _Roster(self._trainer, {run.client: size})
        with self._refusing("privacy"):
            shape = RunShape(
                population=run.population,
                clients_per_round=run.clients_per_round,
                rounds=run.rounds,
                weighting=run.weighting,
                secure=run.secure,
                watched=run.watched,
            )
            terms = RunTerms(run.name, run.client, shape, run.privacy.settings, run.seeded, run.charged, run.taken)
            plan = self._account.accept(self._model, terms, roster)
        if not self._checked:
            self._engine, self._checked = Engine("auto" if plan.per_example else "sequential"), True
            if plan.private and not self._account.own:
                self._try_own_work(run.client, per_example=plan.per_example)
        batch_size, steps = roster.batching(run.client, size) if plan.per_example else (1, 1)
        examples = size if self._account.needs_size else 1
        return Declaration(run=run.name, examples=examples, batch_size=batch_size, steps=steps, validates=validates)

    def _try_own_work(self, client: int, *, per_example: bool) -> None:
        """Once, and on the site's own weights: on a coordinator's, whether this fails would tell it of the data."""
        member = Member(client, self._data)
        with self._request(1, 0, Layout(self._model, buffers=False), private=True) as request:
            if per_example:
                refuse_own_loop(request)
            refuse_broken_trainer(request, member, per_example=per_example)
            refuse_unfit_for_dp(request, lambda: [member], per_example=per_example)

    def _step(self, show: Callable[[RoundRecord], None], busy: Event) -> bool:
        """Do one task, and tell whether it was the last."""
        task = None
        try:
            if (task := self._link.get("task", Task)) is None:
                return False
            busy.set()
            if task.kind == "finish":
                self._load(task)
                self._account.settle(task.charged)
                self._link.mention("DELETE", f"tasks/{task.id}")
                return True
            if (answer := self._answer(task)) is not None:
                self._link.upload(task.id, answer)
                if task.kind == "train":
                    show(RoundRecord(round=task.round, epsilon=self._account.plan.epsilon))
                return False
        except (Refusal, ProtocolError, BudgetError) as error:
            if isinstance(error, Refusal) and error.fault == Fault.NOT_JOINED:
                self._join()
                return False
            if task is None or (task.kind == "finish" and getattr(error, "fault", None) != Fault.NO_SUCH_TASK):
                raise NetworkError(f"the coordinator does not follow the protocol: {error}") from None
            self._warn_once(type(error).__name__ + str(error)[:20], f"This site missed round {task.round}: {error}.")
        self._decline(task)
        return False

    def _decline(self, task: Task) -> None:
        try:
            self._link.tell("DELETE", f"tasks/{task.id}")
        except Refusal as refusal:
            if refusal.fault not in (Fault.NO_SUCH_TASK, Fault.NOT_JOINED):
                raise NetworkError(f"the coordinator does not follow the protocol: {refusal}") from None

    def _answer(self, task: Task) -> Parcel | None:
        if task.kind == "begin":
            self._account.pay_ahead(task.charged)
            return None
        if task.kind == "train":
            return self._train(task)
        content = self._evaluate(task) if task.kind == "evaluate" else self._secure_step(task)
        return None if content is None else Parcel.of_bytes(content, self._run.segment_bytes)

    def _secure_step(self, task: Task) -> bytes:
        if task.kind == "invite":
            plan, client = self._account.plan, self._run.client
            if not plan.sum_terms or client not in task.weights:
                raise ProtocolError("it was invited to a secure sum that the run does not have")
            roster = _Roster(self._trainer, task.weights)
            reducer = plan.collection(Tally(plan.layout.device), list(task.weights), roster).reducer
            assert isinstance(reducer, IntegerSum)
            self._secure = SumClient(client, *reducer.form), task.weights
        if self._secure is None or self._secure[0].phase in (Phase.INPUT, Phase.OVER):
            raise ProtocolError("a step of secure aggregation came out of order")
        return self._secure[0].respond(task.message)

    def _train(self, task: Task) -> Parcel | None:
        # Whether to mask follows from the terms that were checked, and never from a task.
        secure, client = self._secure if self._account.plan.sum_terms else None, self._run.client
        if self._account.plan.sum_terms and not (secure and secure[0].phase == Phase.INPUT):
            raise ProtocolError("it was asked for an update outside a secure sum")
        self._load(task)
        with self._refusing("privacy"):
            self._account.raise_noise(task.noise_multiplier)
        plan, weights = self._account.plan, secure[1] if secure else {client: 1}
        plan.adopt(task.announcement)
        with self._working(task) as request, request.training():
            self._engine.begin_round(replace(request, gradients=plan.per_example), Population())
            self._account.pay(task.charged)
            collection = plan.collection(request.tally, list(weights), _Roster(self._trainer, weights))
            block = next(uploads(request, self._engine, collection, [client], [Member(client, self._data)]), None)
            if request.tally.left_out:
                self._warn_once("diverged", "An update or an example's gradient was not finite, and counted as zero.")
            if block is None:
                return None
            if secure and isinstance(collection.reducer, IntegerSum):
                _, integers = next(collection.reducer.encoded(block))
                return Parcel.of_bytes(secure[0].respond(task.message, integers), self._run.segment_bytes)
            update = block.rows()[0]
        if not all_finite([update]):
            self._warn_once("diverged", "An update was not finite, and was not sent.")
            return None
        return Parcel(update.bfloat16() if self._run.bfloat16 else update, self._run.segment_bytes)

    def _evaluate(self, task: Task) -> bytes | None:
        if self._validation is None:
            return None
        self._load(task)
        with self._working(task) as request:
            for _, metrics in evaluate(request, [Member(self._run.client, self._validation)]):
                try:
                    return Results(examples=len(self._validation), metrics=metrics).encode()
                except ValueError:
                    raise SettingError("a site shares up to 200 metrics, with names of 1 to 100 characters") from None
        return None

    def _load(self, task: Task) -> None:
        if task.model is None:
            raise ProtocolError("a task names no model")
        if task.model != self._loaded:
            self._link.download(task.id, self._cargo.packed, self._run.segment_bytes, task.model)
            self._cargo.unpack()
            self._loaded = task.model

    def _working(self, task: Task) -> AbstractContextManager[Request]:
        plan = self._account.plan
        return self._request(task.round, task.seed, plan.layout, private=plan.private)

    @contextmanager
    def _request(self, round: int, seed: int, layout: Layout, *, private: bool) -> Iterator[Request]:
        with _TRAINING, caller_state_preserved(self._model, layout.device):
            yield Request(
                round=round,
                seed=seed,
                model=self._model,
                layout=layout,
                private=private,
                trainer=self._trainer,
                failures=self._failures,
                tally=Tally(layout.device),
            )

"""A round's work, as tasks for real sites."""

import secrets
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from feddl_torch.engine.request import Request
from feddl_torch.errors import ProtocolError, SettingError, WarnOnce
from feddl_torch.federation.base import Federation
from feddl_torch.network.attendance import Attendance
from feddl_torch.network.credentials import LiveRoster
from feddl_torch.network.hub import Assignment, Hub, Seat
from feddl_torch.network.messages import Activity, Declaration, Offer, Results, Run, Status, Task, TaskKind
from feddl_torch.network.options import Options
from feddl_torch.network.routes import LONGEST_MESSAGE, Routes
from feddl_torch.network.segments import LONGEST_HEADER, Form, Parcel
from feddl_torch.network.serving import Limits, Listener
from feddl_torch.network.shipping import Cargo
from feddl_torch.participant.evaluation import Metrics
from feddl_torch.privacy.integers import IntegerSum
from feddl_torch.privacy.plan import Collection, Plan
from feddl_torch.secagg import Phase, SumServer, secure_sum
from feddl_torch.server import Server
from feddl_torch.storage.describing import digest
from feddl_torch.weights import all_finite, raw_bytes

# Enough for the shares of 1,024 neighbours, and for any site's metrics.
_SMALL_ANSWER = 2**17


@dataclass(frozen=True)
class DeclaredRoster:
    """What the sites had declared when a round began."""

    declared: Mapping[int, Declaration]

    def sizes(self, clients: Iterable[int]) -> dict[int, int]:
        return {client: self.declared[client].examples for client in clients if client in self.declared}

    def batching(self, client: int, size: int) -> tuple[int, int]:
        return self.declared[client].batch_size, self.declared[client].steps


class RemoteFederation(Federation):
    _plan: Plan
    _server: Server
    _cargo: Cargo
    _roster: DeclaredRoster

    def __init__(self, options: Options) -> None:
        roster = LiveRoster(options.credentials)
        enrolled = roster.current().sites
        names = list(enrolled if options.sites is None else options.sites)
        if not names or len(set(names) & set(enrolled)) < len(names):
            raise SettingError(f"sites must name different sites of the roster in {options.credentials}")
        if (options.min_sites or 0) > len(names):
            raise SettingError(f"min_sites={options.min_sites} is more than the {len(names)} sites of the run")
        self.population, self.watched, self._options = len(names), not options.secret_traffic, options
        self._hub = hub = Hub(roster, names, options.deadline, options.patience)
        self._activity: Activity
        self._activity, self._round, self._shows_turns = "starting", 0, False
        self._begun = self.closed = False
        self._attendance = Attendance(hub, options)
        self._warn_once = WarnOnce()
        body_bytes = max(options.segment_bytes + LONGEST_HEADER, LONGEST_MESSAGE)
        limits = Limits(4 * len(names) + 64, body_bytes, options.patience)
        app = Routes(hub, self._terms, self.status).app()
        self.listener = Listener(app, options.host, options.port, options.certificate, options.key, limits)

    @property
    def announced(self) -> bool:
        return self._hub.run is not None

    def binding_settings(self) -> dict[str, object]:
        # Privacy is accounted by position on the roster.
        return {"clients.sites": digest(site.name for site in self._hub.sites), "clients.watched": self.watched}

    def refuse_unfit_plan(self, plan: Plan) -> None:
        if plan.shape.secure and not plan.shape.secure.masks:
            raise SettingError("SecureAggregation(masks=False) hides nothing, and is only for simulations")
        if plan.shape.secure and self._options.bfloat16:
            raise SettingError("a secure sum takes integers, so it cannot take bfloat16 updates")

    def announce(self, server: Server, run: str, diagnostics: bool) -> None:
        if self.closed or (self.announced and server is self._server):
            return
        plan, shape = server.plan, server.plan.shape
        self._server, self._plan, self._cargo = server, plan, Cargo(server.model)
        self._charged_before = self._plan.rounds_charged
        self._shows_turns = diagnostics or self.watched
        terms = Run(
            name=run,
            client=0,
            model=self._cargo.description(),
            privacy=Offer.of(plan.offer()),
            secure=shape.secure,
            population=self.population,
            clients_per_round=shape.clients_per_round,
            rounds=shape.rounds or 1,
            weighting=shape.weighting,
            watched=self.watched,
            seeded=plan.settings is not None and plan.settings.seed is not None,
            bfloat16=self._options.bfloat16,
            segment_bytes=self._options.segment_bytes,
            patience=self._options.patience,
        )
        self.listener.call(self._hub.announce(terms))

    @property
    def _taken(self) -> int:
        return sum(site.taken for site in self._hub.sites)

    def _terms(self, site: Seat) -> Run:
        assert self._hub.run is not None
        earlier = self._plan.turns(site.id, self._charged_before)
        own = {"client": site.id, "charged": self._plan.rounds_charged, "taken": earlier + site.taken}
        return self._hub.run.model_copy(update=own)

    def status(self) -> Status:
        rounds, sites = self._hub.run.rounds if self._hub.run else 0, self._hub.site_statuses(turns=self._shows_turns)
        return Status(round=self._round, rounds=rounds, activity=self._activity, sites=sites)

    def await_clients(self) -> None:
        self._activity = "waiting for sites"
        self._attendance.wait(self._plan.sum_terms, self._round)
        self._activity = "between rounds"

    def roster(self, request: Request) -> DeclaredRoster | None:
        """The round keeps to this, whoever joins again meanwhile."""
        if not self.announced:
            return None
        enrolled = self._hub.enrolled()
        self._roster = DeclaredRoster({site.id: declared for site in enrolled if (declared := site.declared)})
        return self._roster

    def collect(self, request: Request, cohort: Sequence[int], collection: Collection) -> None:
        self._activity, self._round = "in a round", request.round
        if self._plan.pays_ahead and not self._begun:
            # All sites pay now, so that no ledger shows who was drawn.
            self._tell_all(self._task("begin"))
        self._begun, taken = True, self._taken
        if isinstance(reducer := collection.reducer, IntegerSum):
            answered = self._collect_securely(request, cohort, collection, reducer)
        else:
            answered = self._collect_plainly(request, cohort, collection)
        self._activity = "between rounds"
        if answered and not reducer.aborted:
            self._attendance.fruitless = 0
        elif reducer.aborted or (self._taken > taken and not self._plan.secret_cohorts):
            # Where cohorts are secret, nothing that can be seen, such as a stop, may depend on who answered.
            self._attendance.fruitless += 1
        self._attendance.count(request.round, cohort, answered, may_name=self._shows_turns)

    def _collect_plainly(self, request: Request, cohort: Sequence[int], collection: Collection) -> set[int]:
        model, answered = self._parcel(request.model), set()
        dtype = torch.bfloat16 if self._options.bfloat16 else request.layout.dtype
        form = Form(dtype, self._plan.upload_width, model.form.segment_bytes)
        tasks = {
            client: self._training(request, client, collection, model, form)
            for client in self._able(cohort, collection)
        }
        for client, update in self._exchange(tasks):
            if not all_finite([update]):
                tasks[client].objection = "the update has NaN or infinite values"
                continue
            declared = self._roster.declared.get(client) or self._hub.sites[client].declared
            weight = declared.examples if declared else 1
            collection.reducer.add(self._plan.upload_block(update, weight, client))
            answered.add(client)
        return answered

    def _collect_securely(
        self, request: Request, cohort: Sequence[int], collection: Collection, reducer: IntegerSum
    ) -> set[int]:
        server, model = SumServer(cohort, *reducer.form), self._parcel(request.model)
        able, uniform = set(self._able(cohort, collection)), self._plan.shape.weighting == "uniform"
        weights = dict.fromkeys(cohort, 1) if uniform else self._roster.sizes(cohort)
        tasks: dict[int, Assignment] = {}

        def assignment(client: int, message: bytes) -> Assignment:
            if server.phase == Phase.INPUT:
                form = self._bytes(server.vector_bytes + _SMALL_ANSWER)
                return self._training(request, client, collection, model, form, message=message)
            invited = server.phase == Phase.KEYS
            task = self._task("invite" if invited else "secure", message=message, weights=weights if invited else {})
            return Assignment(task, reply=self._bytes(_SMALL_ANSWER), shorter=True, once=not invited)

        def exchange(messages: Mapping[int, bytes]) -> Iterator[tuple[int, bytes]]:
            tasks.clear()
            tasks.update({client: assignment(client, messages[client]) for client in able.intersection(messages)})
            for client, answer in self._exchange(tasks):
                yield client, bytes(raw_bytes(answer))

        def refused(client: int, error: ProtocolError) -> None:
            tasks[client].objection = str(error)

        try:
            total = secure_sum(server, exchange, refused)
        except ProtocolError as error:
            self._warn_once("false share", f"A round was aborted: {error}.")
            return set()
        if total is not None:
            reducer.take(total, len(server.survivors))
        return server.survivors

    def _able(self, cohort: Sequence[int], collection: Collection) -> list[int]:
        """Those who are not revoked, and had declared in time whatever their charge or their weight depends on."""
        known = collection.dp_sgd if self._plan.per_example else self._roster.declared if self._plan.sum_terms else None
        enrolled = {site.id for site in self._hub.enrolled()}
        return [client for client in cohort if client in enrolled and (known is None or client in known)]

    def _training(
        self, request: Request, client: int, collection: Collection, model: Parcel, form: Form, message: bytes = b""
    ) -> Assignment:
        noise = collection.dp_sgd[client].event.noise_multiplier if collection.dp_sgd else None
        work = {"seed": request.seed, "model": model.checksum, "announcement": self._plan.announcement()}
        task = self._task("train", noise_multiplier=noise, message=message, **work)
        declared = self._roster.declared[client] if collection.dp_sgd else None
        secure = bool(message)
        return Assignment(task, model, form, shorter=secure, once=secure or self._plan.private, declared=declared)

    def shared_metrics(self, request: Request) -> dict[int, tuple[int, Metrics]]:
        willing = [site.id for site in self._hub.sites if site.declared and site.declared.validates]
        if self.closed or not willing:
            return {}
        self._round, model, results = request.round, self._parcel(request.model), {}
        task = self._task("evaluate", seed=request.seed, model=model.checksum)
        tasks = {client: Assignment(task, model, self._bytes(_SMALL_ANSWER), shorter=True) for client in willing}
        for client, answer in self._exchange(tasks):
            try:
                shared = Results.decode(bytes(raw_bytes(answer)))
                results[client] = shared.examples, shared.metrics
            except ProtocolError as error:
                tasks[client].objection = str(error)
        return dict(sorted(results.items()))

    def finish(self) -> None:
        """Send the final model to the sites that are there, and stop serving."""
        if self.closed:
            return
        if self.announced:
            self._activity, model = "finishing", self._parcel(self._server.averaged_model())
            self._tell_all(self._task("finish", model=model.checksum), model)
        self.stop()

    def stop(self) -> None:
        """Sites go on waiting, as they do after a crash."""
        if not self.closed:
            self.closed = True
            self.listener.call(self._hub.close())
            self.listener.stop()
            self._hub.spool.close()

    def _tell_all(self, task: Task, model: Parcel | None = None) -> None:
        list(self._exchange({site.id: Assignment(task, model) for site in self._hub.enrolled()}))

    def _exchange(self, assignments: Mapping[int, Assignment]) -> Iterator[tuple[int, Tensor]]:
        return self._hub.exchange(self.listener.loop, assignments)

    def _task(self, kind: TaskKind, **fields: Any) -> Task:
        return Task(
            id=secrets.token_hex(16), kind=kind, round=self._round or 1, charged=self._plan.rounds_charged, **fields
        )

    def _parcel(self, model: nn.Module) -> Parcel:
        """It lasts until the next. A site that is still reading an earlier one finds that its checksum fails."""
        return Parcel(self._cargo.pack(model), self._options.segment_bytes)

    def _bytes(self, most: int) -> Form:
        return Form(torch.uint8, most, self._options.segment_bytes)

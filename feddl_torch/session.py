"""A federated training run. `Session.step` is the round."""

import os
import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Literal

import torch
from torch import nn

from feddl_torch import checks
from feddl_torch.data.reader import Data
from feddl_torch.engine.dispatch import Engine, EngineName
from feddl_torch.engine.request import Failures, Request
from feddl_torch.engine.widths import Population
from feddl_torch.errors import SettingError, warn
from feddl_torch.evaluation import Evaluation, evaluate_public
from feddl_torch.federation.base import Sites
from feddl_torch.federation.choice import make_federation
from feddl_torch.history import RoundRecord
from feddl_torch.keeper import make_keeper
from feddl_torch.local_model import caller_state_preserved
from feddl_torch.preflight import Preflight
from feddl_torch.privacy.modes import make_plan
from feddl_torch.privacy.plan import Roster, RunShape
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.settings import Privacy
from feddl_torch.privacy.switch import PrivacySwitch, Switched
from feddl_torch.progress import showing_progress
from feddl_torch.randomness import derive_seed, global_streams_preserved, run_seed
from feddl_torch.reducers import AggregationRule, Reducer
from feddl_torch.secagg import SecureAggregation
from feddl_torch.server import OptimizerFactory, Server, ServerOptions
from feddl_torch.tally import Tally
from feddl_torch.team import own_device
from feddl_torch.trainer import ClientTrainer
from feddl_torch.weights import device_of


class Session(Switched):
    """Trains `model` in place on the data of `clients`.

    Args:
        model: Any module.
        trainer: What each client does.
        clients: A sequence of map-style data sets. A client is read only when it is drawn. Or `RemoteClients`.
        rounds: How many rounds `run` trains, and how many a privacy budget is spread over.
        clients_per_round: The cohort's size; under Poisson sampling, its expected size. By default, all clients.
        privacy: `CentralDP`, `LocalDP`, `DistributedDP` or `RecordDP`. No DP by default.
        secure_aggregation: Show the server only each cohort's sum. Off by default, except under `DistributedDP`.
        weighting: By examples, except where each client's update is clipped, and all weigh the same.
        aggregation: `rule(updates[k, d], weights[k]) -> [d]`, in place of the weighted mean.
        server_optimizer: `lambda parameters: torch.optim.X(parameters, ...)`, fed the negated mean update.
        server_schedule: A function of the round, such as a `Schedule`, that multiplies the server's learning rate.
        average_decay: Evaluate and export an average of the rounds' models, each weighing this much of the next.
        test_data: Public data to evaluate the global model on.
        eval_every: By default up to 20 times a run. The last round is always evaluated.
        validation_clients: Data sets to evaluate where they live. Epsilon does not cover the results.
        device: Move the model there first.
        engine: `"auto"` batches clients wherever that gives the sequential engine's result.
        max_width: The most clients, or examples under `RecordDP`, in one batched step. By default, what fits in memory.
        compile: Compile the batched step with Inductor.
        seed: For batch order, augmentation, dropout and, without DP, cohorts. Never for noise.
        dropout_rate: The chance that a client who was drawn leaves before it has sent its update.
        on_client_error: `"raise"` names the client; `"skip"` treats it as a dropout.
        diagnostics: Record training loss, norms, cohort sizes and timings. By default, only without DP.
        run_dir: A folder for the ledger, checkpoint and history. A run that is already there is resumed.
        noise_key: Under correlated noise, a file outside `run_dir` for the key that a resume needs.
        progress: By default, in a terminal or notebook.
        distributed: Under `torchrun`, share each round among the processes. If false, each trains alone.
    """

    def __init__(
        self,
        model: nn.Module,
        trainer: ClientTrainer,
        clients: Sequence[Data] | Sites,
        *,
        rounds: int,
        clients_per_round: int | None = None,
        privacy: Privacy | None = None,
        secure_aggregation: SecureAggregation | None = None,
        weighting: Literal["examples", "uniform"] | None = None,
        aggregation: AggregationRule | None = None,
        server_optimizer: OptimizerFactory | None = None,
        server_schedule: Callable[[int], float] | None = None,
        average_decay: float | None = None,
        test_data: Data | None = None,
        eval_every: int | None = None,
        validation_clients: Sequence[Data] | None = None,
        device: str | torch.device | None = None,
        engine: EngineName = "auto",
        max_width: int | None = None,
        compile: bool = False,
        seed: int | None = None,
        dropout_rate: float = 0.0,
        on_client_error: Literal["raise", "skip"] = "raise",
        diagnostics: bool | None = None,
        run_dir: str | os.PathLike[str] | None = None,
        noise_key: str | os.PathLike[str] | None = None,
        progress: bool | None = None,
        distributed: bool = True,
    ) -> None:
        self._model = checks.instance("model", model, nn.Module)
        self._trainer = checks.instance("trainer", trainer, ClientTrainer)
        checks.choice("engine", engine, ("auto", "batched", "sequential"))
        self._engine = Engine(
            "sequential" if isinstance(clients, Sites) else engine,
            max_width=checks.optional_integer("max_width", max_width),
            compile=checks.flag("compile", compile),
        )
        self._rounds = checks.integer("rounds", rounds)
        if device is not None:
            model.to(checks.device(own_device(device)))
        self._federation = federation = make_federation(
            clients,
            self._engine,
            checks.number("dropout_rate", dropout_rate, high=1),
            device_of(model),
            distributed=checks.flag("distributed", distributed),
        )
        self._shape = RunShape(
            population=federation.population,
            clients_per_round=checks.optional_integer("clients_per_round", clients_per_round),
            rounds=self._rounds,
            weighting=checks.choice("weighting", weighting, ("examples", "uniform", None)),
            aggregation=checks.optional_function("aggregation", aggregation, "rule(updates, weights)"),
            secure=checks.optional_instance("secure_aggregation", secure_aggregation, SecureAggregation),
            remote=isinstance(clients, Sites),
            watched=federation.watched,
            listed_sizes=federation.listed_sizes,
        )
        self._server_options = ServerOptions(server_optimizer, server_schedule, average_decay)
        if validation_clients is not None and isinstance(clients, Sites):
            raise SettingError("real sites evaluate with join(validation=...); leave out validation_clients")
        self._evaluation = Evaluation(test_data, validation_clients, eval_every, self._rounds)
        self._preflight = Preflight(federation, self._engine, test_data)
        self._seed = run_seed(seed)
        self._failures = Failures(skip=checks.choice("on_client_error", on_client_error, ("raise", "skip")) == "skip")
        self._diagnostics = None if diagnostics is None else checks.flag("diagnostics", diagnostics)
        self._progress = None if progress is None else checks.flag("progress", progress)
        self._history: list[RoundRecord] = []
        self._switch = PrivacySwitch(privacy)
        self._privacy = privacy
        self._server = Server(model, make_plan(model, self._shape, privacy), self._server_options)
        federation.refuse_unfit_plan(self._server.plan)
        uncovered = {"diagnostics": bool(diagnostics), "validation_clients": validation_clients is not None}
        self._keeper = make_keeper(
            run_dir, noise_key, federation, self._server, trainer, seed=seed, uncovered=uncovered
        )
        # A run that may have been made private by the switch waits for the switch to be set.
        if (saved := self._keeper.saved) and (privacy or saved.identity.settings.get("privacy.clip") != "aggregate"):
            self._resume()

    def step(self) -> RoundRecord:
        """Train one round. If it fails the model stays as it was, and privacy that was charged stays spent."""
        server, federation = self._current_server(), self._federation
        self._await_clients()
        with self._keeper.uninterrupted(), caller_state_preserved(self._model, server.plan.layout.device):
            request = self._preflight.agreed(self._request(self.round + 1), server, self._population)
            started = time.perf_counter()

            roster = self._charge(request)
            cohort = federation.cohort(partial(server.plan.draw, derive_seed(request.seed, "cohort", request.round)))
            reducer = self._collect(request, cohort, roster)
            release = partial(server.release, reducer, request.tally)
            update = None if reducer.aborted else federation.released(release, server.plan.layout)
            with ExitStack() as undo_on_failure, federation.all_or_none():
                private_metrics = undo_on_failure.enter_context(server.applying(update, request.round))
                record = RoundRecord(
                    round=request.round,
                    epsilon=server.plan.epsilon,
                    aborted=reducer.aborted,
                    private_metrics=private_metrics,
                    diagnostics=self._diagnostics_of(request.tally, cohort, started),
                )
                evaluated = self._evaluate_own(record)
                self._commit(record)
            self._history.append(record)
            self._publish(record, evaluated)
        if self._is_last(record.round):
            federation.finish()
        return record

    def _charge(self, request: Request) -> Roster | None:
        """Pay for the round, on the disk too, before any client is contacted. Returns what the clients declared."""
        self._seed, roster = request.seed, self._federation.roster(request)
        self._switch.lock()
        with self._federation.all_or_none():
            self._keeper.begin_round(self._server, request.seed)
            self._server.begin_round(roster)
        return roster

    def _collect(self, request: Request, cohort: list[int], roster: Roster | None) -> Reducer:
        with self._federation.all_or_none():
            collection = self._server.plan.collection(request.tally, cohort, roster)
        self._federation.collect(request, cohort, collection)
        return collection.reducer

    def _diagnostics_of(self, tally: Tally, cohort: list[int], started: float) -> dict[str, float]:
        if not (tally.diagnostics and self.leads):
            return {}
        return tally.means() | {"cohort_size": len(cohort), "seconds": time.perf_counter() - started}

    def _is_last(self, round: int) -> bool:
        return round >= self._rounds or not self._server.plan.affords_round()

    def _evaluate_own(self, record: RoundRecord) -> Request | None:
        """If this round is evaluated, add the results on data at hand, and return the request for the sites'."""
        if record.round % self._evaluation.every and not self._is_last(record.round):
            return None
        self._evaluation.add_own(request := self._evaluation_request(record.round), record)
        return request

    def _commit(self, record: RoundRecord) -> None:
        self._keeper.commit(self._server, record, self.privacy_report)

    def _publish(self, record: RoundRecord, evaluated: Request | None) -> None:
        # Sites see a model only once it is committed.
        if evaluated and self._evaluation.add_shared(evaluated, record, self._federation):
            self._commit(record)
        with self._federation.all_or_none():
            self._keeper.publish(self._history)

    def run(self, on_round: Callable[[RoundRecord], object] | None = None) -> list[RoundRecord]:
        """Train the remaining rounds, calling `on_round` with each record, and return the history."""
        checks.optional_function("on_round", on_round, "on_round(record)")
        plan, population = self._current_server().plan, self._federation.population
        summary = (
            f"{plan.layout.parameter_count:,} parameters, {population:,} client{'s' * (population > 1)}. "
            + (f"Going on after round {self.round}. " if self.round else "")
            + plan.summary(max(0, self._rounds - self.round))
        )
        progress = showing_progress(self.leads and self._progress, summary, self.round, self._rounds)
        with closing(self._keeper), progress as show:
            with self._federation.all_or_none():
                self._keeper.confirm_resumed(self._server)
            while self.round < self._rounds:
                if not plan.affords_round():
                    self._stop_early()
                    break
                # Outside the round, so that Ctrl-C ends a wait for sites at once.
                self._await_clients()
                with self._keeper.uninterrupted():
                    record = self.step()
                    show(record)
                    with self._federation.all_or_none():
                        if on_round is not None:
                            on_round(record)
            self._announce()
            self._federation.finish()
        return self.history

    def _announce(self) -> None:
        self._federation.announce(self._server, self._keeper.nonce, self._keeps_diagnostics)

    def _await_clients(self) -> None:
        self._announce()
        self._federation.await_clients()

    @property
    def _keeps_diagnostics(self) -> bool:
        return not self._server.plan.private if self._diagnostics is None else self._diagnostics

    def _stop_early(self) -> None:
        warn(f"Stopping after round {self.round} of {self._rounds}: the next would pass the budget.")
        # The round that should have been the last one failed, so this one was not evaluated as the last.
        if self._history and not (record := self._history[-1]).metrics:
            with caller_state_preserved(self._model, self._server.plan.layout.device):
                self._evaluation.add_own(request := self._evaluation_request(record.round), record)
                self._evaluation.add_shared(request, record, self._federation)
            self._commit(record)
            self._keeper.publish(self._history, amended=True)

    def evaluate(self, data: Data) -> dict[str, float]:
        """The trainer's metrics for `averaged_model` on a data set."""
        checks.indexed_length("data", data)
        return evaluate_public(self._evaluation_request(max(self.round, 1)), data)

    def privacy_report(self) -> PrivacyReport:
        """The guarantee so far. It prints as plain words."""
        plan = self._current_server().plan
        report = plan.report()
        if plan.private and self._diagnostics:
            report = report.with_note("Diagnostics are on. Epsilon does not cover them, so keep the history private.")
        if plan.private and self._evaluation.on_clients:
            report = report.with_note("Epsilon does not cover the history's results on validation clients.")
        return report

    def client_epsilon(self, client: int) -> float:
        """The epsilon that the client at this position has spent so far. `epsilon` is the largest of them."""
        position = checks.integer("client", client, low=0, high=self._federation.population - 1)
        return self._current_server().plan.client_epsilon(position)

    @property
    def leads(self) -> bool:
        """Whether this process should print and save: false on all ranks but 0 of a shared run."""
        return self._federation.leads

    @property
    def model(self) -> nn.Module:
        if self._switch.enabled:
            self._resume()
        return self._model

    @property
    def averaged_model(self) -> nn.Module:
        """What is evaluated and exported: under `average_decay` a copy with the average, and otherwise `model`."""
        self._resume()
        return self._server.averaged_model()

    @property
    def run_dir(self) -> Path | None:
        return self._keeper.path

    @property
    def round(self) -> int:
        """The number of finished rounds."""
        self._resume()
        return len(self._history)

    @property
    def history(self) -> list[RoundRecord]:
        self._resume()
        return list(self._history)

    @property
    def epsilon(self) -> float:
        """The epsilon spent so far. Infinite without DP."""
        return self._current_server().plan.epsilon

    @property
    def engine(self) -> str:
        """What has trained clients so far: `"batched"`, `"sequential"` or `"mixed"`. Until then, the setting."""
        return self._engine.name

    def _current_server(self) -> Server:
        """The server for the privacy that is asked for now. Once training has begun, that cannot change."""
        if (privacy := self._wanted_privacy()) != self._privacy:
            self._server = Server(self._model, make_plan(self._model, self._shape, privacy), self._server_options)
            self._privacy = privacy
        if saved := self._keeper.saved:
            with global_streams_preserved(self._server.plan.layout.device):
                roster = self._federation.roster(self._request(len(saved.history) + 1))
                self._keeper.resume(self._server, roster)
            self._history, self._seed = saved.history, self._seed if saved.seed is None else saved.seed
            self._evaluation.on_clients |= any(record.client_metrics for record in saved.history)
            self._switch.lock()
        return self._server

    def _resume(self) -> None:
        if self._keeper.saved:
            self._current_server()

    @cached_property
    def _population(self) -> Population:
        cohort, federation = self._shape.cohort or 0, self._federation
        return Population(
            get_sizes=federation.listed_sizes,
            cohort_size=cohort / federation.processes,
            sample_rate=cohort / federation.population,
            is_poisson=self._server.plan.secret_cohorts,
        )

    def _evaluation_request(self, round: int) -> Request:
        return replace(self._request(round), model=self._server.averaged_model())

    def _request(self, round: int) -> Request:
        plan = self._server.plan
        return Request(
            round=round,
            seed=self._seed,
            model=self._model,
            layout=plan.layout,
            private=plan.private,
            trainer=self._trainer,
            failures=self._failures,
            tally=Tally(plan.layout.device, diagnostics=self._keeps_diagnostics),
        )

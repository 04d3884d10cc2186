"""Fine-tuning of the global model on one client's data. Nothing reaches the server, and no epsilon covers it."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace

import torch
from torch import nn

from feddl_torch import checks
from feddl_torch.data.reader import Data
from feddl_torch.engine.request import Client, Failures, Member, Request
from feddl_torch.errors import DivergenceError, SettingError
from feddl_torch.federation.roster import check_clients, members
from feddl_torch.history import pooled
from feddl_torch.local_model import LocalModel, caller_state_preserved
from feddl_torch.participant.evaluation import Metrics, evaluate
from feddl_torch.randomness import run_seed
from feddl_torch.tally import Tally
from feddl_torch.trainer import ClientTrainer, validate
from feddl_torch.weights import Layout, copy_modes


@dataclass(frozen=True)
class ClientComparison:
    """One client's number of held-out examples, and the metrics of the global model and of its own on them."""

    examples: int
    shared: Metrics
    personalized: Metrics


@dataclass(frozen=True)
class Comparison:
    """The global model against personalised ones. It prints as a table. No epsilon covers its figures.

    Attributes:
        shared: The global model's metrics, pooled over clients and weighted by their held-out examples.
        personalized: The same for each client's own model.
        clients: The results of each client that has held-out examples, by its position.
    """

    shared: Metrics
    personalized: Metrics
    clients: dict[int, ClientComparison] = field(repr=False)

    def __str__(self) -> str:
        rows = [("metric", "shared", "personalized", "clients up", "clients down")]
        for name in self.shared | self.personalized:
            both = (client for client in self.clients.values() if name in client.shared and name in client.personalized)
            changes = [client.personalized[name] - client.shared[name] for client in both]
            means = [f"{metrics[name]:.4g}" if name in metrics else "-" for metrics in (self.shared, self.personalized)]
            up, down = sum(change > 0 for change in changes), sum(change < 0 for change in changes)
            rows.append((str(name), means[0], means[1], f"{up:,}", f"{down:,}"))
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:], strict=True)]) for row in rows
        )


def personalize(model: nn.Module, trainer: ClientTrainer, data: Data, *, seed: int | None = None) -> nn.Module:
    """A copy of `model`, trained on `data` as client 0 would train it in round 1. Without examples, a plain copy.

    The copy can reveal `data`: no epsilon covers it. Without a `seed`, shuffling and dropout are fresh each time.
    """
    size = checks.indexed_length("data", data, empty=True)
    with _requested(model, trainer, seed) as request:
        local = LocalModel(model)
        _fine_tune(request, local, Member(0, data) if size else None)
    return copy_modes(local.module, model)


def compare_personalized(
    model: nn.Module,
    trainer: ClientTrainer,
    clients: Sequence[Data],
    held_out: Sequence[Data],
    *,
    seed: int | None = None,
) -> Comparison:
    """Evaluate `model`, and a copy that is fine-tuned on `clients[i]`, on each `held_out[i]`. No copy is kept.

    A client without training examples keeps the global model. One without held-out examples is left out.
    """
    count, held_out_count = check_clients("clients", clients), check_clients("held_out", held_out)
    if count != held_out_count:
        raise SettingError(f"held_out must have one data set for each of the {count} clients, not {held_out_count}")
    results = {}
    with _requested(model, trainer, seed) as request:
        local = LocalModel(model)
        tuned = replace(request, model=local.module)
        for member, shared in evaluate(request, members(request, held_out, range(count))):
            _fine_tune(request, local, next(members(request, clients, [member.id]), None))
            [(_, personalized)] = evaluate(tuned, [member])
            results[member.id] = ClientComparison(len(member.data), shared, personalized)
    if not results:
        raise SettingError("every data set in held_out is empty, so there is nothing to compare on")
    return Comparison(
        shared=pooled((client.examples, client.shared) for client in results.values()),
        personalized=pooled((client.examples, client.personalized) for client in results.values()),
        clients=results,
    )


@contextmanager
def _requested(model: nn.Module, trainer: ClientTrainer, seed: int | None) -> Iterator[Request]:
    """A first round's request, whose work leaves the global random streams and the model's gradients alone."""
    layout = Layout(model, buffers=True)
    validate(checks.instance("trainer", trainer, ClientTrainer))
    with caller_state_preserved(model, layout.device), torch.enable_grad():
        yield Request(
            round=1,
            seed=run_seed(seed),
            model=model,
            layout=layout,
            trainer=trainer,
            failures=Failures(skip=False),
            private=False,
            tally=Tally(layout.device),
        )


def _fine_tune(request: Request, local: LocalModel, member: Member | None) -> None:
    """Make `local` the global model plus the member's update, which is how a trainer's own `delta` takes effect."""
    local.replica.reset()
    if member is None:
        return
    client = Client(request, member)
    with request.failures.of(member.id), client.isolate() as trainer:
        delta = trainer.delta(local.replica.reset(client.context.seed_for), member.data)
        try:
            changes = dict(zip(request.layout.names, request.layout.arrange(delta), strict=True))
        except SettingError as error:
            raise SettingError(f"what delta returns does not fit the model: {error}") from None
    local.replica.reset()
    for name in changes.keys() & delta.keys():
        tensor = local.tensors[name].detach()
        tensor.copy_(tensor + changes[name].detach().to(tensor.device))
    if not all(local.tensors[name].isfinite().all() for name in local.trainable_names):
        raise DivergenceError(
            f"fine-tuning gave client {member.id} NaN or infinite weights; lower lr, or check its data"
        )

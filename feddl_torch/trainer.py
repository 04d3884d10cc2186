"""What a client does with its data."""

import copy
import itertools
import math
import secrets
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, fields
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.data import default_collate

from feddl_torch import checks, classification
from feddl_torch.context import Context
from feddl_torch.counter_random import CounterRandom, RandomFunctionGate, derive_step_key
from feddl_torch.data.reader import Data, Reader, batch_orders
from feddl_torch.errors import SettingError
from feddl_torch.local_model import LocalModel
from feddl_torch.nests import map_leaves, to_device
from feddl_torch.randomness import ClientStreams, global_streams_preserved
from feddl_torch.replica import replicate_attributes, replicate_model
from feddl_torch.weights import Layout, device_of, trainable


@dataclass(eq=False)
class ClientTrainer:
    """Local training. Subclass it and override what differs, most often `loss`.

    Each client trains with its own copy of the trainer and of all that it holds, so what a client changes on
    `self` reaches no other client. The framework sets train and eval mode, and moves batches to the device.

    Attributes:
        lr: The learning rate, or a function from the round (counted from 1) to it. While a client trains,
            `self.lr` is the number for that round.
        epochs: Passes over the client's data in each round.
        batch_size: `None` means all of the client's data.
        max_steps: Stop after this many batches.
        momentum: For SGD. It starts from zero in each round.
        weight_decay: For SGD.
        proximal_mu: FedProx: adds `proximal_mu / 2` times the squared distance from the global weights.
        shuffle: Draw a new order for each epoch.
        autocast: Run `loss` under bfloat16 autocast in training. Weights and updates stay in float32.
    """

    lr: float | Callable[[int], float] = 0.1
    epochs: int = 1
    batch_size: int | None = 32
    max_steps: int | None = None
    momentum: float = 0.0
    weight_decay: float = 0.0
    proximal_mu: float = 0.0
    shuffle: bool = True
    autocast: bool = False

    def __post_init__(self) -> None:
        validate(self)

    @property
    def context(self) -> Context:
        """The `round`, `client_id`, `generator` and `global_parameters` of the client that is training."""
        context = _context_of(self)
        if context is None:
            raise SettingError("self.context exists only while a client trains; call trainer.delta(model, data)")
        return context

    def loss(self, model: nn.Module, batch: Any) -> Tensor:
        """The scalar to minimise. By default, cross-entropy on `(inputs, labels)`, or `model(**batch).loss`."""
        return classification.default_loss(model, batch)

    def optimizer(self, parameters: list[Tensor]) -> torch.optim.Optimizer:
        """A new optimiser for one client's round. By default, SGD from the constructor's values."""
        lr = learning_rate(self, 1)
        return torch.optim.SGD(parameters, lr=lr, momentum=self.momentum, weight_decay=self.weight_decay)

    def collate(self, examples: list[Any]) -> Any:
        """Make one batch from a list of examples."""
        return default_collate(examples)

    def batches(self, data: Data) -> Iterator[Any]:
        """One epoch of batches, on the device."""
        context = _context_of(self)
        for batch in host_batches(self, data):
            yield batch if context is None else to_device(batch, context.device)

    def train(self, model: nn.Module, data: Data) -> None:
        """Change `model` in place. By default, `epochs` passes of `loss` over `self.batches(data)`."""
        if _context_of(self) is None:
            ClientTrainer.train(bind(self, _lone_context(replicate_model(model).value)), model.train(), data)
            return
        parameters = trainable(model)
        masters = {name: self.context._masters.of(parameter) for name, parameter in parameters.items()}
        optimizer = own_optimizer(self, list(masters.values()))
        takes_sparse = _takes_sparse_gradients(optimizer)

        def backward(batch: Any) -> Tensor:
            self.context._masters.write_back(parameters.values())
            loss = backpropagate(self, model, list(parameters.values()), batch)
            for name, master in masters.items():
                gradient = parameters[name].grad
                if gradient is not None and gradient.is_sparse and not takes_sparse:
                    gradient = gradient.to_dense()
                if self.proximal_mu:
                    gradient = with_proximal(gradient, master, self.context.global_parameters[name], self.proximal_mu)
                master.grad = None if gradient is None else gradient.to(master.dtype)
            return loss

        wants_closure = checks.needs_closure(optimizer)
        epochs = (batch for _ in range(self.epochs) for batch in self.batches(data))
        for batch in itertools.islice(epochs, self.max_steps):
            if wants_closure:
                optimizer.step(partial(backward, batch))  # type: ignore[arg-type]
            else:
                backward(batch)
                optimizer.step()
        self.context._masters.write_back(parameters.values())

    def evaluate(self, model: nn.Module, data: Data) -> dict[str, float]:
        """Any metrics. By default the mean `loss`, and `accuracy` if the model is a classifier."""
        size = checks.indexed_length("the data to evaluate", data)
        return classification.loss_and_accuracy(model, self.loss, reader(self, data), size, self.batch_size or size)

    def delta(
        self, model: nn.Module, data: Data, *, round: int = 1, client_id: int = 0, seed: int | None = None
    ) -> dict[str, Tensor]:
        """Train a copy of `model`, and return `{name: new - old}` for its trainable parameters and changed buffers.

        The keywords fill in `self.context`. Without a `seed`, shuffling and dropout are fresh each time.
        """
        layout = Layout(model, buffers=True)
        local = LocalModel(model)
        with global_streams_preserved(layout.device), torch.enable_grad():
            if _context_of(self) is None:
                context = _lone_context(model, round, client_id, seed)
                trainer = bind(replicate_attributes(self).reset(context.seed_for), context)
                with ClientStreams(context.seed_for("global"), layout.device).for_everything():
                    delta = trained_delta(trainer, local, data, layout.buffer_names)
            else:
                delta = trained_delta(self, local, data, layout.buffer_names)
        return {name: change for name, change in delta.items() if name in local.trainable_names or change.any()}


def validate(trainer: ClientTrainer) -> None:
    for name in ("DIFFERENTIAL_PRIVACY", "DP_OPTIONS"):
        if hasattr(trainer, name):
            raise SettingError(f"{name} does nothing on a trainer; set it on the Session")
    if hasattr(trainer, "fit") and not any(overrides(trainer, method) for method in ("loss", "train", "delta")):
        raise SettingError("the trainer's fit would never be called; name it train(self, model, data)")
    for field in fields(trainer):
        # The constructor's default hides a plain class attribute of the same name.
        declared, value = getattr(type(trainer), field.name, None), getattr(trainer, field.name, None)
        if isinstance(declared, (int, float)) and value is field.default and declared != value:
            raise SettingError(f"the class attribute {field.name} is ignored; pass {field.name}= to the constructor")
    if not callable(trainer.lr):
        checks.number("lr", trainer.lr)
    checks.integer("epochs", trainer.epochs)
    checks.optional_integer("batch_size", trainer.batch_size)
    checks.optional_integer("max_steps", trainer.max_steps)
    for name in ("momentum", "weight_decay", "proximal_mu"):
        checks.number(name, getattr(trainer, name))
    checks.flag("shuffle", trainer.shuffle)
    checks.flag("autocast", trainer.autocast)


def learning_rate(trainer: ClientTrainer, round: int) -> float:
    return checks.number(f"lr({round})", trainer.lr(round)) if callable(trainer.lr) else trainer.lr


def steps_of(trainer: ClientTrainer, size: int) -> int:
    steps = trainer.epochs * math.ceil(size / (trainer.batch_size or size))
    return int(min(steps, trainer.max_steps or steps))


def batching_of(trainer: ClientTrainer, size: int) -> tuple[int, int]:
    """The batch size for this many examples, and the steps of a round."""
    return int(min(size, trainer.batch_size or size)), steps_of(trainer, size)


def own_optimizer(trainer: ClientTrainer, parameters: list[Tensor]) -> torch.optim.Optimizer:
    optimizer = checks.instance("what optimizer returns", trainer.optimizer(list(parameters)), torch.optim.Optimizer)
    if overrides(trainer, "optimizer"):
        held = checks.held_ids(optimizer)
        if held.isdisjoint(map(id, parameters)) or not held.isdisjoint(map(id, trainer.context._model.parameters())):
            raise SettingError("optimizer must optimise the parameters that it is given, and not the global model's")
    return optimizer


def _takes_sparse_gradients(optimizer: torch.optim.Optimizer) -> bool:
    if type(optimizer) is torch.optim.SGD:
        return not any(group["weight_decay"] or group["momentum"] or group["fused"] for group in optimizer.param_groups)
    return isinstance(optimizer, torch.optim.SparseAdam)


def training_loss(trainer: ClientTrainer, model: nn.Module, batch: Any) -> Tensor:
    with torch.autocast(trainer.context.device.type, torch.bfloat16) if trainer.autocast else nullcontext():
        return trainer.loss(model, batch)


def backpropagate(trainer: ClientTrainer, model: nn.Module, parameters: Sequence[Tensor], batch: Any) -> Tensor:
    """Leave one batch's gradients on the parameters, and return its loss."""
    torch.clear_autocast_cache()
    for parameter in parameters:
        parameter.grad = None
    context, data_rng_state = trainer.context, torch.get_rng_state()
    random = CounterRandom(derive_step_key(context.random_key, len(context._step_losses)), context.device)
    with RandomFunctionGate(random):
        loss = training_loss(trainer, model, batch)
    with random if random.may_recompute else nullcontext():
        loss.backward()
    # The data set's random transforms do not depend on the draws in between, so batches can be read ahead.
    torch.set_rng_state(data_rng_state)
    if all(parameter.grad is None for parameter in parameters):
        raise SettingError("loss does not depend on the model that it is given; use its `model` argument")
    context._step_losses.append(loss.detach())
    return loss


def overrides(trainer: ClientTrainer, method: str) -> bool:
    return getattr(getattr(trainer, method), "__func__", None) is not getattr(ClientTrainer, method)


def bind[Trainer: ClientTrainer](trainer: Trainer, context: Context) -> Trainer:
    """A shallow copy of the trainer, for one client."""
    bound = copy.copy(trainer)
    vars(bound)["_feddl_context"] = context
    bound.lr = learning_rate(trainer, context.round)
    return bound


def _context_of(trainer: ClientTrainer) -> Context | None:
    return vars(trainer).get("_feddl_context")


def _lone_context(model: nn.Module, round: int = 1, client_id: int = 0, seed: int | None = None) -> Context:
    seed = secrets.randbits(128) if seed is None else seed
    return Context(round=round, client_id=client_id, seed=seed, model=model, device=device_of(model))


def reader(trainer: ClientTrainer, data: Data) -> Reader:
    return Reader(data, trainer.collate if overrides(trainer, "collate") else None)


def host_batches(trainer: ClientTrainer, data: Data) -> Iterable[Any]:
    """One epoch of batches, wherever the data set keeps them."""
    context = _context_of(trainer)

    def generator() -> torch.Generator:
        return torch.default_generator if context is None else context.generator

    orders = batch_orders(len(data), trainer.batch_size, generator if trainer.shuffle else None)
    return map(reader(trainer, data).read, orders)


def trained_delta(trainer: ClientTrainer, local: LocalModel, data: Data, buffer_names: list[str]) -> dict[str, Tensor]:
    """Train one client, on a trainer that is bound to it."""
    module = local.replica.reset(trainer.context.seed_for)
    has_data = checks.indexed_length("a client's data", data, empty=True)
    returned: object = trainer.train(module, data) if has_data else None  # type: ignore[func-returns-value]
    if isinstance(returned, nn.Module) and returned is not module:
        raise SettingError("train returned another model, which would be ignored; it must change `model` in place")
    delta = local.take_delta(buffer_names, trainer.context._masters)
    if returned is not None and trainer.lr and _holds_weights(returned, delta):
        raise SettingError("train returned weights, which would be ignored; it must change `model` in place")
    return delta


def _holds_weights(returned: object, delta: dict[str, Tensor]) -> bool:
    """Whether `train` gave back a model's worth of arrays, and left its own model as it was."""
    sizes: list[int] = []
    map_leaves(lambda leaf: sizes.append(math.prod(leaf.shape)) if getattr(leaf, "ndim", 0) else None, returned)
    enough = sum(sizes) >= sum(change.numel() for change in delta.values() if change.ndim)
    return bool(sizes) and enough and not any(change.any() for change in delta.values())


@torch.no_grad()
def with_proximal(gradient: Tensor | None, weights: Tensor, start: Tensor, mu: float) -> Tensor:
    """The gradient with FedProx's term, `mu * (weights - start)`."""
    pull = (weights - start).mul_(mu)
    return pull if gradient is None else pull.add_(gradient)

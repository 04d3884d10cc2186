"""What makes a run the same run. Code is not compared, so a bug can be fixed before a resume."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from torch import Tensor, nn

from feddl_torch.errors import SettingError
from feddl_torch.server import Server
from feddl_torch.storage.describing import Describer, Plain, digest, hidden
from feddl_torch.trainer import ClientTrainer, learning_rate
from feddl_torch.weights import plain_name, trainable

_BINDING = ("privacy", "secure_aggregation", "clients", "diagnostics", "validation_clients")
_RATES_IN_A_DIGEST, _MOST_RATES = 50, 10_000


class Identity(NamedTuple):
    """`settings` are for people to read, and `details` only to compare."""

    settings: dict[str, Plain]
    details: dict[str, Plain]

    def __or__(self, other: Identity) -> Identity:
        return Identity(self.settings | other.settings, self.details | other.details)

    def binding(self) -> dict[str, Plain]:
        """The settings that the guarantee rests on."""
        return {name: value for name, value in self.settings.items() if name.startswith(_BINDING) and value is not None}

    def refuse_other(self, saved: Identity, place: str) -> None:
        """Any other name that only one side has is let pass, since a new version of a library adds attributes."""
        now, then = self.details | self.settings, saved.details | saved.settings
        binding = self.binding() | saved.binding()
        for name in (*binding, *(name for name in now if name in then)):
            if not _same(now.get(name), then.get(name)):
                harmless = (
                    "" if name in binding else " If the difference is harmless, delete that line of its run.json."
                )
                raise SettingError(
                    f"{place} holds another run: its {name} is {then.get(name)!r}, and this one's is "
                    f"{now.get(name)!r}. Restore the setting to resume that run, or name a new run_dir.{harmless}"
                )


def _same(now: Plain, then: Plain) -> bool:
    """Another version may have hidden other values."""
    return now == then or hidden(now) == then or now == hidden(then)


def of_run(server: Server, others: Mapping[str, object]) -> Identity:
    """The plan and the server's options, with `others` that they do not hold."""
    plan, shape, describe = server.plan, server.plan.shape, Describer()
    options = {
        "privacy": plan.settings,
        "secure_aggregation": shape.secure,
        "clients": shape.population,
        "clients_per_round": shape.cohort,
        "weighting": shape.weighting,
        "aggregation": shape.aggregation,
        "server_optimizer": server.optimizer_name,
        "server_schedule": server.options.schedule,
        "average_decay": server.options.average_decay,
        "rounds": shape.rounds,
        **others,
    }
    settings = {key: plain for name, value in options.items() for key, plain in describe(name, value)}
    for position, group in enumerate(server.first_optimizer_settings):
        settings.update(describe.parts(f"server_optimizer[{position}]", group))
    settings |= {f"privacy.{name}": value for name, value in plan.binding_settings().items()}
    details: dict[str, Plain] = {"digest of the clients' sizes": digest(shape.listed_sizes())}
    if server.options.schedule:
        details |= _of_schedule("server_schedule", server.step_size, shape.rounds or 0)
    return Identity(settings, details)


def of_trainer(trainer: ClientTrainer, model: nn.Module, rounds: int) -> Identity:
    describe = Describer(skipped=[*model.modules(), *model.parameters(), *model.buffers()])
    settings: dict[str, Plain] = {"trainer": type(trainer).__name__, **dict(describe.parts("trainer", vars(trainer)))}
    classes = type(trainer).__mro__[: type(trainer).__mro__.index(ClientTrainer)]
    inherited = {name: value for kind in reversed(classes) for name, value in vars(kind).items()}
    details = dict(describe.parts("trainer", {k: v for k, v in inherited.items() if k not in vars(trainer)}))
    if callable(trainer.lr):
        details |= _of_schedule("trainer.lr", partial(learning_rate, trainer), rounds)
    return Identity(settings, details)


def _of_schedule(name: str, schedule: Callable[[int], float], rounds: int) -> dict[str, Plain]:
    rates = [f"{schedule(round):.6g}" for round in range(1, min(rounds, _MOST_RATES) + 1)]
    details: dict[str, Plain] = {f"{name}({round})": rate for round, rate in enumerate(rates[:10], 1)}
    for start in range(0, len(rates), _RATES_IN_A_DIGEST):
        some = rates[start : start + _RATES_IN_A_DIGEST]
        details[f"{name}({start + 1} to {start + len(some)})"] = digest(some)
    return details


def of_model(model: nn.Module) -> Identity:
    """The values of trainable weights and saved buffers are no part of it, since the checkpoint replaces them."""
    describe = Describer(skipped=[*model.modules(), *model.state_dict(keep_vars=True).values()])
    details: dict[str, Plain] = {}
    for name, module in model.named_modules():
        if not hasattr(module, "_orig_mod"):
            label = f"model.{plain_name(name)}".rstrip(".")
            details[f"{label}'s class"] = type(module).__name__
            # A hook such as weight normalisation's leaves a tensor that is made from trainable ones.
            parts = {k: v for k, v in vars(module).items() if not (isinstance(v, Tensor) and module._forward_pre_hooks)}
            details.update(describe.parts(label, parts | module._buffers))
    for name, parameter in model.named_parameters():
        frozen = "trainable" if parameter.requires_grad else f"frozen with values {digest([parameter])}"
        details[f"model.{plain_name(name)}"] = f"{parameter.dtype} {tuple(parameter.shape)}, {frozen}"
    layers = [name for name in details if name.endswith("'s class")]
    details["model's list of layers and tensors"] = digest(sorted([*layers, *map(plain_name, model.state_dict())]))
    count = sum(parameter.numel() for parameter in trainable(model).values())
    return Identity({"model": details["model's class"], "model's trainable values": count}, details)

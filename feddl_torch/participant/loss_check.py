"""Whether a trainer's loss is a plain mean over examples, as DP-SGD needs."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from feddl_torch.engine.request import Client, Example, Member, Request
from feddl_torch.engine.sequential import compute_gradients
from feddl_torch.errors import SettingError, one_line
from feddl_torch.local_model import LocalModel
from feddl_torch.nests import signature, to_device
from feddl_torch.trainer import reader

_CANDIDATES, _EXAMPLES = 64, 16
_REMEDY = (
    "RecordDP takes each example's gradient alone, so loss must be a plain mean over examples. Compute one loss for "
    "each example (reduction='none', with any class weights), and return their .mean(). Sums, means over all tokens "
    "of a batch, pairwise losses and batch statistics do not fit"
)


class _WeightedMeans(TorchFunctionMode):
    """Notices class weights, which a few examples cannot show when a class is rare."""

    found = False

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        if func in (F.cross_entropy, F.nll_loss) and options.get("reduction") == "mean":
            weights = options.get("weight")
            self.found |= weights is not None and not args[1].is_floating_point() and len(weights.unique()) > 1
        return func(*args, **options)


def refuse_unfit_loss(request: Request, local: LocalModel, members: list[Member]) -> None:
    examples, one_shape = _some_examples(request, members)
    fault_in = partial(_fault_of_loss, request, local, members[0].id, one_shape)
    # A fault of the loss shows in both halves. One odd row, such as one with an ignored label, does not.
    halves = (examples[::2], examples[1::2]) if len(examples) >= 4 else ()
    if (fault := fault_in(examples)) and all(map(fault_in, halves)):
        raise SettingError(f"{fault}. {_REMEDY}")


def _fault_of_loss(
    request: Request, local: LocalModel, client_id: int, one_shape: bool, examples: list[Any]
) -> str | None:
    """Compare a batch's gradient with the mean of its examples' gradients."""

    def gradient(examples: list[Any], draws: int) -> Tensor:
        client = Client(request, Member(client_id, Example(examples, -1, draws)))
        with client.isolate() as trainer:
            for module in local.replica.reset(client.context.seed_for).modules():
                # Without dropout, except that cuDNN can differentiate a recurrent layer only in train mode.
                module.training = isinstance(module, nn.RNNBase)
            batch = to_device(reader(trainer, examples).read(range(len(examples))), request.layout.device)
            return torch.cat([part.flatten().float() for part in compute_gradients(trainer, local, batch)])

    try:
        with _WeightedMeans() as weighted:
            together = gradient(examples, 0)
        # A loss with random draws of its own differs from itself too.
        spread = max((gradient(examples, -draws) - together).norm() for draws in (1, 2))
    except Exception:
        # The real run reports the error, under the policy that the user chose.
        return None
    if weighted.found:
        return "class weights cancel in the mean of a batch of one"
    if not together.isfinite().all():
        return None
    coarse = request.trainer.autocast or torch.is_autocast_enabled(request.layout.device.type)
    coarse = coarse or any(parameter.element_size() < 4 for parameter in local.module.parameters())
    # Equal draws fit a loss that draws once for a batch, and fresh ones a loss that draws for each example.
    for fresh in (0, 1):
        mean, norms = torch.zeros_like(together), 0.0
        for position, example in enumerate(examples):
            try:
                alone = gradient([example], fresh * position) / len(examples)
            except Exception as error:
                return f"loss fails on a batch of one, as a bare .squeeze() makes it do ({one_line(error)})"
            mean, norms = mean.add_(alone), norms + float(alone.norm())
        if norms < 1e-4 * together.norm():
            return "loss has no gradient on a batch of one"
        # Padding may rightly change a batch of several shapes.
        if not one_shape or (mean - together).norm() <= (0.05 if coarse else 2e-3) * norms + 4 * spread:
            return None
    return "a batch's gradient is not the mean of its examples' gradients"


def _some_examples(request: Request, members: list[Member]) -> tuple[list[Any], bool]:
    """From all over the clients' data, which may be sorted, and whether they have one shape."""
    by_shape: dict[Hashable, list[Any]] = defaultdict(list)
    for turn in range(_CANDIDATES):
        member = members[turn % len(members)]
        with suppress(Exception), Client(request, member).isolate() as trainer:
            example = member.data[int(turn * 0.618034 % 1 * len(member.data))]
            by_shape[signature(trainer.collate([example]), values=False)].append(example)
    most = max(by_shape.values(), key=len, default=[])
    if len(most) >= _EXAMPLES // 4:
        return most[:_EXAMPLES], True
    return [same[0] for same in by_shape.values()][:_EXAMPLES], False

"""Short batches share one masked step wherever examples meet only in sums."""

from dataclasses import replace

import pytest
import torch
from engine_cases import (
    CASES,
    Case,
    assert_engines_agree,
    compute_cross_entropy,
    create_hidden_case,
)


def get_batch_sizes(case, sizes=(3, 4, 6)):
    """The batch sizes of the steps that ran, after a check that their updates are right."""
    steps = assert_engines_agree(*case.create_job(sizes, batch_size=None, epochs=1), case.tolerance)
    return sorted(slots.batch[0].shape[1] for slots in set(steps))


@pytest.mark.parametrize(
    "name",
    [
        "low rank",
        "dropout",
        "rsample",
        "batch norm 1d",
        "batch norm 2d",
        "convnext",
        "sparse table",
        "transformer",
        "lstm",
        "ignored token labels",
        "division by len(batch)",
        "class weights, smoothed",
        "squared error",
        "kl divergence",
        "unread string field",
        "adam",
        "bert sequence, lora",
        "gpt-2 sequence",
        "gpt-2 causal",
    ],
)
def test_unequal_clients_share_one_step(name):
    assert get_batch_sizes(CASES[name]) == [6]


def create_loss_case(reduce):
    """`reduce` maps the examples' losses to a scalar."""
    return Case(methods={"loss": lambda _, model, batch: reduce(compute_cross_entropy(model, batch, reduction="none"))})


UNMASKABLE_CASES = {
    **{name: CASES[name] for name in ("contrastive", "maximum over examples", "mixup", "scale_grad_by_freq")},
    "square root of the size": CASES["division by sqrt(len(batch))"],
    "softmax over examples": create_hidden_case(lambda x: x.softmax(0)),
    "cumulative sum over examples": create_hidden_case(lambda x: x.cumsum(0)),
    "last example": create_hidden_case(lambda x: x * x[-1]),
    "reversed examples": create_hidden_case(lambda x: x * x.flip(0)),
    "rolled examples": create_hidden_case(lambda x: x * x.roll(1, 0)),
    "size minus one": create_loss_case(lambda losses: losses.sum() / (len(losses) - 1)),
}


@pytest.mark.parametrize("case", UNMASKABLE_CASES.values(), ids=UNMASKABLE_CASES)
def test_each_batch_size_has_its_own_step_if_examples_meet_outside_sums(case):
    assert get_batch_sizes(case) == [3, 4, 6]


SIZE_DEPENDENT_REDUCTIONS = {
    "branch": lambda losses: losses.mean() * (5 if len(losses) == 3 else 1),
    "lower bound": lambda losses: losses.sum() / max(len(losses), 4),
    "first examples": lambda losses: losses[:4].sum(),
    "variance": lambda losses: losses.var(),
    "squared mean": lambda losses: losses.mean().square(),
    "weights by index": lambda losses: (losses * torch.arange(len(losses))).mean(),
    "linspace weights": lambda losses: (losses * torch.linspace(0, 1, len(losses))).mean(),
    "sum of ones": lambda losses: losses.sum() / torch.ones(len(losses)).sum(),
    "size as a tensor": lambda losses: losses.sum() / torch.tensor(len(losses)),
    "all pairs": lambda losses: (losses[:, None] - losses).square().mean(),
    "offset in a sum": lambda losses: losses.mean() * (losses + 1).sum(),
}


@pytest.mark.parametrize("reduce", SIZE_DEPENDENT_REDUCTIONS.values(), ids=SIZE_DEPENDENT_REDUCTIONS)
def test_size_dependent_loss_is_exact_with_or_without_a_mask(reduce):
    assert 6 in get_batch_sizes(create_loss_case(reduce))


def test_padding_gives_no_nan_gradient_where_zeros_would():
    case = replace(CASES["mlp"], methods={"loss": lambda _, model, batch: model(batch[0].abs().log()).square().mean()})
    assert get_batch_sizes(case) == [6]

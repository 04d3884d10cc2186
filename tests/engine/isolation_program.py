"""The isolation property. As a program, it runs the trials under `torchrun` and saves this rank's updates."""

import copy
import math
import os
import random
import sys
import warnings
from functools import partial
from pathlib import Path
from unittest import mock

import torch
from engine_cases import CASES, Case, LazyClients, create_images, create_text_model, create_tokens, create_vectors
from torch import nn
from torch.utils.data import TensorDataset

import feddl_torch as fdl
from feddl_torch.engine.dispatch import Engine

CLIENT_SIZES = (7, 4, 5, 8, 9, 3, 4, 12, 6, 8, 4, 11, 7, 5, 8, 3, 10, 4)
NO_NOISE = {"clip_norm": 1.0, "noise_multiplier": 0}
create_central_dp = partial(fdl.CentralDP, **NO_NOISE)


def create_boundary_job():
    """Pre-activations at zero turn a difference in rounding into another ReLU mask."""
    model = nn.Sequential(nn.Linear(200, 33), nn.ReLU(), nn.Linear(33, 3))
    weight, bias = model[0].weight.detach().double(), model[0].bias.detach().double()

    def create_dataset(size):
        inputs, labels = create_vectors(size, (200,), torch.float64).tensors
        return TensorDataset((inputs - (inputs @ weight.T + bias) @ torch.linalg.pinv(weight).T).float(), labels)

    return Case(lambda: model, create_dataset, settings={"lr": 2.0}).create_job(CLIENT_SIZES)


def create_odd_model(hidden_size=51):
    """Odd sizes leave rows unaligned, and a CPU's scalar code rounds these activations unlike its vector code."""
    layers = nn.Linear(6, hidden_size), nn.GELU(), nn.Linear(hidden_size, 13), nn.SiLU(), nn.Linear(13, 7)
    return nn.Sequential(*layers, nn.Sigmoid(), nn.Linear(7, 3))


def create_three_channel_cnn():
    """In bfloat16, one of oneDNN's grouped convolutions reads the neighbouring group if each has 3 channels."""
    return nn.Sequential(nn.Conv2d(3, 5, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(5, 3))


def create_strided_cnn():
    layers = nn.Conv2d(2, 5, 3, padding=1), nn.ELU(), nn.MaxPool2d(2), nn.Conv2d(5, 7, 2, stride=2), nn.GroupNorm(1, 7)
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(7, 3))


_CASES = {
    "odd sizes": Case(create_odd_model),
    "odd sizes, split among threads": Case(partial(create_odd_model, 1531)),
    "cnn": Case(create_strided_cnn, create_images),
    "bfloat16 cnn": Case(
        create_three_channel_cnn, partial(create_vectors, shape=(3, 6, 6)), settings={"autocast": True}
    ),
    "dense table": Case(partial(create_text_model, row_count=40), create_tokens, settings={"momentum": 0.5}),
    **{
        name: CASES[name] for name in ("sparse table", "dropout", "autocast", "transformer", "adam", "adafactor", "gru")
    },
}
JOBS = {"relu boundary": create_boundary_job} | {
    name: partial(case.create_job, CLIENT_SIZES) for name, case in _CASES.items()
}


class FailingDataset(TensorDataset):
    def __getitem__(self, index):
        raise OSError("unreadable example")


def corrupt_inputs(inputs, labels, value, index):
    """The last example gets `value` if it is floating-point, and otherwise `index`."""
    inputs = inputs.clone()
    inputs[-1] = value if inputs.is_floating_point() else index
    return TensorDataset(inputs, labels)


MUTATIONS = {
    "blank": lambda inputs, labels: TensorDataset(torch.zeros_like(inputs), labels),
    "reshape": lambda inputs, labels: TensorDataset(inputs[..., :-1], labels),
    "NaN or negative index": partial(corrupt_inputs, value=math.nan, index=-1),
    "Inf or index of another slot": partial(corrupt_inputs, value=math.inf, index=2005),
    "1e30 or huge index": partial(corrupt_inputs, value=1e30, index=2**40),
    "bad label": lambda inputs, labels: TensorDataset(inputs, labels + 3),
    "exception": FailingDataset,
}
# The sizes of listed clients are public.
LAZY_MUTATIONS = MUTATIONS | {
    "remove": lambda inputs, labels: [],
    "shorten": lambda inputs, labels: TensorDataset(inputs[:1], labels[:1]),
    "lengthen": lambda inputs, labels: TensorDataset(torch.cat([inputs] * 5), torch.cat([labels] * 5)),
}


def split_rows(block):
    """Each row is formed alone, so that the product of low-rank factors does not depend on the block's size."""
    indices = torch.arange(len(block.clients), device=block.rows().device)
    return [torch.cat([part.select(index).rows()[0] for part in block.parts]).cpu() for index in indices.split(1)]


def run_round(model, trainer, clients, **options):
    options = {"rounds": 1, "seed": 0, "on_client_error": "skip"} | options
    with warnings.catch_warnings(action="ignore", category=fdl.FedDLWarning):
        fdl.Session(copy.deepcopy(model), trainer, clients, **options).run()


def collect_updates(model, trainer, clients, **options):
    """The updates of one round by client id, before clipping. No DP mode shows them through the public API."""
    updates, train = {}, Engine.train

    def record_blocks(*args):
        for block in train(*args):
            updates.update(zip(block.clients, split_rows(block), strict=True))
            yield block

    with mock.patch.object(Engine, "train", record_blocks):
        run_round(model, trainer, clients, **options)
    return updates


def run_trials(job, *, lazy, seed=0, mode=create_central_dp, **options):
    """The updates for the original clients and for two sets of mutated ones, each with the mutated ids.

    Every mutation occurs once. The privacy seed, which decides a Poisson cohort, differs between trials.
    """
    (model, trainer, clients), generator = job, random.Random(seed)
    mutations = list((LAZY_MUTATIONS if lazy else MUTATIONS).values())
    generator.shuffle(mutations)
    trials = []
    for index, selected in enumerate([[], mutations[::2], mutations[1::2]]):
        mutated = dict(zip(generator.sample(range(len(clients)), len(selected)), selected, strict=True))
        datasets = [mutated[id](*data.tensors) if id in mutated else data for id, data in enumerate(clients)]
        datasets, privacy = LazyClients(datasets) if lazy else datasets, mode(seed=index)
        trials.append((collect_updates(model, trainer, datasets, privacy=privacy, **options), list(mutated)))
    return trials


def find_changed_clients(trials, *, is_sampled=False):
    """The ids of clients that were not mutated, and whose update differs in any bit."""
    (expected, _), changed = trials[0], set()
    for actual, mutated in trials[1:]:
        ids = (expected.keys() & actual.keys() if is_sampled else set(range(len(CLIENT_SIZES)))) - set(mutated)
        assert len(ids) >= 4
        assert all(expected[id].any() and expected[id].isfinite().all() for id in ids)
        changed |= {id for id in ids if actual[id].numpy().tobytes() != expected[id].numpy().tobytes()}
    return changed


if __name__ == "__main__":
    torch.manual_seed(0)
    results = [run_trials(create_boundary_job(), lazy=lazy, engine="batched") for lazy in (False, True)]
    torch.save(results, Path(sys.argv[1], f"{os.environ['RANK']}.pt"))

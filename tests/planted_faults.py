"""Faults that an audit must find, and the modes to plant them in. Run it for the table in docs/audit.md."""

import argparse
from contextlib import contextmanager, nullcontext
from unittest import mock

import numpy as np
import torch

import feddl_torch as fdl
from feddl_torch.keystream import Keystream
from feddl_torch.privacy import blt
from feddl_torch.privacy.clipping import Clip
from feddl_torch.privacy.modes.distributed import Grid
from feddl_torch.privacy.skellam import Skellam


@contextmanager
def no_clipping():
    def ones(self, squares, dtype, tally):
        return torch.ones(len(squares), 1, dtype=dtype)

    # The real rounding would draw for ever, as it accepts no update that is too long.
    def rounded(self, row, stream):
        return np.rint(row * self.scale).astype(np.int64)

    with (
        mock.patch.object(Clip, "scales", ones),
        mock.patch.object(Grid, "rounded", rounded),
        np.errstate(all="ignore"),
    ):
        yield


@contextmanager
def quarter_of_the_noise():
    normals, draws, skellam = Keystream.normals, blt._normals, Skellam.__init__
    with (
        mock.patch.object(Keystream, "normals", lambda *arguments, **options: normals(*arguments, **options) / 4),
        mock.patch.object(blt, "_normals", lambda *arguments: draws(*arguments) / 4),
        mock.patch.object(Skellam, "__init__", lambda self, variance: skellam(self, variance / 16)),
    ):
        yield


def same_noise_each_round():
    """For seeded audits."""
    real = Keystream.for_entry
    return mock.patch.object(
        Keystream, "for_entry", lambda seed, purpose, entry: real(seed, purpose, 1 if "noise" in purpose else entry)
    )


FAULTS = {
    "No fault": nullcontext,
    "No clipping": no_clipping,
    "A quarter of the noise": quarter_of_the_noise,
    "The same noise each round": same_noise_each_round,
}

BUDGET = {"clip_norm": 0.5, "epsilon": 1.0}
EVERYONE = {"population": 500, "rounds": 4}
A_TENTH = {"population": 1000, "clients_per_round": 100, "rounds": 40}
SITES = {"population": 2, "rounds": 4, "rows": 1000}
SECURE = {"secure_aggregation": fdl.SecureAggregation()}
MODES = {
    "central": (fdl.CentralDP(**BUDGET), EVERYONE),
    "per_tensor": (fdl.CentralDP(**BUDGET, per_tensor=True), EVERYONE),
    "hosvd": (fdl.CentralDP(**BUDGET, hosvd=fdl.HOSVD()), EVERYONE),
    "aggregate": (fdl.CentralDP(**BUDGET, clip="aggregate"), {"population": 4, "rounds": 2, "canaries": 2000}),
    "secure": (fdl.CentralDP(**BUDGET), EVERYONE | SECURE),
    "poisson": (fdl.CentralDP(**BUDGET), A_TENTH),
    "rotate": (fdl.CentralDP(**BUDGET, sampling="rotate"), A_TENTH),
    "correlated": (fdl.CentralDP(**BUDGET, correlated=fdl.BLT()), A_TENTH),
    "auto": (fdl.CentralDP(**BUDGET | {"clip_norm": "auto"}), EVERYONE),
    "train_loss": (fdl.CentralDP(**BUDGET, train_loss=fdl.PrivateMean(high=1.0)), EVERYONE),
    "distributed": (fdl.DistributedDP(**BUDGET), EVERYONE),
    "local": (fdl.LocalDP(**BUDGET), EVERYONE),
    "local, zero": (fdl.LocalDP(**BUDGET, adjacency="zero"), EVERYONE),
    "local, rotating": (fdl.LocalDP(**BUDGET), A_TENTH),
    "local, secure": (fdl.LocalDP(**BUDGET, adjacency="zero"), EVERYONE | SECURE),
    "record": (fdl.RecordDP(**BUDGET), SITES),
    "record, batches": (fdl.RecordDP(**BUDGET), SITES | {"batch_size": 100}),
    "record, secure": (fdl.RecordDP(**BUDGET), SITES | SECURE),
}


def audit(mode, fault, seed=0, **changes):
    privacy, shape = MODES[mode]
    with FAULTS[fault]():
        return fdl.audit(privacy, **shape | changes, seed=seed)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("modes", nargs="*", default=list(MODES))
    parser.add_argument("--seeds", type=int, default=3)
    arguments = parser.parse_args()
    print("| Mode |", " | ".join(FAULTS), "|\n|---|" + "--:|" * len(FAULTS))
    for mode in arguments.modes:
        bounds = [[audit(mode, fault, seed).lower_bound for seed in range(arguments.seeds)] for fault in FAULTS]
        print(f"| {mode} |", " | ".join(f"{min(own):.2f} to {max(own):.2f}" for own in bounds), "|", flush=True)

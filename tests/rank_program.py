"""What each process of `test_ranks.py` runs. Alone, it gives the results to compare with."""

import copy
import json
import os
import signal
import sys
import warnings
from pathlib import Path

import torch
from support import Push, labelled, mlp, push_session, pushing
from torch import nn

import feddl_torch as fdl

RANK = int(os.environ.get("RANK", 0))


def trained(sizes=(30, 1, 4, 0, 9, 9, 2, 5), batchnorm=False, resumed=False, **options):
    torch.manual_seed(0)
    clients = labelled(sizes)
    torch.manual_seed(RANK)
    model = nn.Sequential(nn.Linear(6, 6).requires_grad_(False), nn.Dropout(0.2), mlp(width=64))
    if batchnorm:
        model.insert(0, nn.Sequential(nn.Unflatten(1, (2, 3)), nn.BatchNorm1d(2), nn.Flatten()))
    trainer = fdl.ClientTrainer(batch_size=4)
    options |= {"rounds": 3, "seed": 1 + RANK * (not resumed), "test_data": clients[0]}
    session = fdl.Session(model, trainer, clients, **options)
    if resumed:
        session.step()
        nn.init.zeros_(model[-1][0].weight)
        session = fdl.Session(copy.deepcopy(model), trainer, clients, **options)
    last = session.run()[-1]
    last.diagnostics.pop("seconds", None)
    state = torch.cat([value.flatten().double() for value in session.model.state_dict().values()])
    return {
        "state": state.tolist(),
        "epsilon": session.epsilon,
        "aborted": [record.aborted for record in session.history],
        "metrics": last.metrics | last.private_metrics,
        "diagnostics": last.diagnostics,
    }


def dp(**settings):
    return fdl.CentralDP(**{"clip_norm": 0.1, "epsilon": 50, "seed": 3, **settings})


def error_of(session):
    try:
        session.run()
    except Exception as error:
        return [type(error).__name__, str(error), session.model.w.tolist()]


class FailsToEvaluate(Push):
    def evaluate(self, model, data):
        return {"ratio": 1 / (1 - RANK)}


def results():
    yield "fedavg", trained(batchnorm=True, clients_per_round=6, server_optimizer=torch.optim.Adam)
    yield "rule", trained(aggregation=lambda updates, weights: (updates * weights[:, None]).median(0).values)
    yield "one client", trained(sizes=[5], aggregation=lambda updates, weights: updates.mean(0))
    yield "client clipping", trained(privacy=dp(hosvd=fdl.HOSVD()), clients_per_round=5, diagnostics=True)
    yield "aggregate clipping", trained(privacy=dp(clip="aggregate"), clients_per_round=1)
    yield "large cohort", trained(sizes=[2] * 600, privacy=dp())
    noise, unmasked = {"clip_norm": 0.1, "epsilon": 50, "seed": 3}, fdl.SecureAggregation(masks=False)
    yield "local", trained(privacy=fdl.LocalDP(**noise), dropout_rate=0.2, diagnostics=True)
    yield "local rule", trained(privacy=fdl.LocalDP(**noise), aggregation=lambda updates, weights: updates[3])
    yield "distributed", trained(privacy=fdl.DistributedDP(**noise), secure_aggregation=unmasked, engine="sequential")
    yield "record", trained(privacy=fdl.RecordDP(**noise), clients_per_round=5)
    figures = {"clip_norm": fdl.AutoClip(start=0.2), "train_loss": fdl.PrivateMean(high=3)}
    served = {"server_schedule": fdl.Schedule(rounds=3), "average_decay": 0.5}
    yield "figures", trained(privacy=dp(accountant="pld", **figures), clients_per_round=5, **served)
    yield "local figures", trained(privacy=fdl.LocalDP(**noise | figures))
    yield "record figures", trained(privacy=fdl.RecordDP(**noise | figures), clients_per_round=5)
    yield "secure figures", trained(privacy=dp(**figures), secure_aggregation=unmasked, dropout_rate=0.1)
    yield "aborts", trained(sizes=[3, 1, 4, 2] * 2, secure_aggregation=unmasked, dropout_rate=0.4)
    try:
        trained(secure_aggregation=fdl.SecureAggregation())
    except fdl.SettingError as error:
        yield "masks", str(error)
    # Each rank has a folder of its own, as on separate machines. Only the leader's is used.
    kept = {"run_dir": Path(sys.argv[1], f"run{RANK}"), "server_optimizer": torch.optim.Adam}
    yield "resumed", trained(privacy=dp(hosvd=fdl.HOSVD()), resumed=True, **kept)
    kept["run_dir"] = Path(sys.argv[1], f"correlated{RANK}")
    yield (
        "correlated",
        trained(privacy=dp(correlated=fdl.BLT(), **figures), clients_per_round=4, resumed=True, **kept | served),
    )
    kept |= {"run_dir": Path(sys.argv[1], f"keyed{RANK}"), "noise_key": Path(sys.argv[1], f"key{RANK}")}
    yield (
        "keyed",
        [trained(privacy=dp(correlated=fdl.BLT(), seed=None), resumed=True, **kept), kept["noise_key"].exists()],
    )
    yield "secret noise", trained(privacy=dp(seed=None))
    yield "bad client", error_of(push_session([pushing([1, 1], 9), pushing([1, 1, 1])]))
    yield (
        "bad evaluation",
        error_of(push_session([pushing([1, 1])], trainer=FailsToEvaluate(), test_data=pushing([1, 1]))),
    )
    yield "different settings", error_of(push_session([pushing([1, 1])], rounds=1 + RANK))
    alone = push_session([pushing([RANK, 1])], distributed=False)
    yield "alone", [alone.step().round, alone.model.w.tolist(), alone.leads]


class Dies(Push):
    def loss(self, model, batch):
        if RANK == 1 and self.context.round == 2:
            os.kill(os.getpid(), signal.SIGKILL)
        return super().loss(model, batch)


if __name__ == "__main__":
    warnings.simplefilter("ignore", fdl.FedDLWarning)
    found = dict(results())
    Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(found))
    push_session([pushing([1, 1])] * 4, trainer=Dies(), rounds=3).run()

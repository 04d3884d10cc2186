"""A coordinator and four sites as real processes, which may be killed and started again.

    python site_program.py FOLDER MODE:KILLS...

Children are forked, since a fresh interpreter would spend seconds on importing torch.
"""

import json
import os
import random
import signal
import socket
import sys
import traceback
import warnings
from pathlib import Path

import torch
from support import flat, labelled
from torch import nn

import feddl_torch as fdl
from feddl_torch.network import coordinator, link, site
from feddl_torch.storage.saved import read_run

NAMES = ("ant", "bee", "cat", "dog")
ROUNDS = 8
MODES = {
    "plain": {},
    "secure": {"secure_aggregation": fdl.SecureAggregation()},
    "distributed": {"privacy": fdl.DistributedDP(clip_norm=1, epsilon=5)},
    "record": {"privacy": fdl.RecordDP(clip_norm=1, epsilon=5), "secure_aggregation": fdl.SecureAggregation()},
}
TRAINER = fdl.ClientTrainer(lr=0.2, batch_size=4, epochs=2, momentum=0.5)


def model(seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(6, 100), nn.Tanh(), nn.Dropout(0.3), nn.Linear(100, 3))


def clients():
    torch.manual_seed(1)
    return labelled([7, 12, 20, 9])


def coordinate(folder, mode, host, port, patience):
    serving = {"host": host, "port": port, "patience": patience, "segment_bytes": 1024, "wait": 300}
    with fdl.RemoteClients(folder / "credentials", **serving) as remote:
        fdl.Session(model(), TRAINER, remote, rounds=ROUNDS, seed=5, run_dir=folder / "run", **MODES[mode]).run()


def take_part(folder, mode, url, position):
    name, data = NAMES[position], clients()[position]
    options = {"credentials": folder / f"credentials/sites/{name}.json", "run_dir": folder / name, "wait": 300}
    final, report = fdl.join(url, model(seed=9), TRAINER, data, privacy=MODES[mode].get("privacy"), **options)
    (folder / f"{name}.json").write_text(json.dumps({"weights": flat(final).tolist(), "epsilon": report.epsilon}))


def die_in(owner, method, calls):
    """SIGKILL this process, once a method that is called in mid-round has returned so often."""
    original, left = getattr(owner, method), iter(range(calls, -1, -1))

    def dying(*args):
        result = original(*args)
        if not next(left):
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, method, dying)


def fork(work, death):
    if child := os.fork():
        return child
    try:
        if death:
            die_in(*death)
        work()
        os._exit(0)
    except BaseException:
        traceback.print_exc()
        os._exit(1)


def summary(folder, mode, kills):
    saved = read_run(folder / "run")
    simulated = fdl.Session(model(), TRAINER, clients(), rounds=ROUNDS, seed=5, engine="sequential", **MODES[mode])
    simulated.run()
    weights = saved.state["server"]["model"]
    return {
        "kills": kills,
        "rounds": len(saved.history),
        "aborted": sum(record.aborted for record in saved.history),
        "charged": len(saved.ledger.entries),
        "epsilon": saved.privacy_report().epsilon,
        "weights": torch.cat([weights[name].flatten() for name in model().state_dict()]).tolist(),
        "simulated": flat(simulated.model).tolist(),
        "sites": [json.loads((folder / f"{name}.json").read_text()) for name in NAMES],
    }


def main(folder, mode, lives):
    """Each of the first `lives` processes of the coordinator and of two sites is killed."""
    fdl.issue_credentials(folder / "credentials", NAMES)
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    draw, kills = random.Random(0), {"coordinator": 0, "ant": 0, "bee": 0}

    def start(name):
        doomed = kills.get(name, lives) < lives
        if name == "coordinator":
            death = doomed and (coordinator.Hub, "_judge", draw.randrange(5, 10))
            return fork(lambda: coordinate(folder, mode, "127.0.0.1", port, 20), death)
        # In training, or between two segments of an update.
        death = doomed and draw.choice([(site, "uploads", 1), (link.Parcel, "pieces", draw.randrange(3, 9))])
        return fork(lambda: take_part(folder, mode, f"https://127.0.0.1:{port}", NAMES.index(name)), death)

    running = {start(name): name for name in ("coordinator", *NAMES)}
    try:
        while running:
            child, status = os.wait()
            name = running.pop(child)
            if status:
                assert os.waitstatus_to_exitcode(status) == -signal.SIGKILL
                kills[name] += 1
                running[start(name)] = name
    finally:
        for child in running:
            os.kill(child, signal.SIGKILL)
    return summary(folder, mode, kills)


if __name__ == "__main__":
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", fdl.FedDLWarning)
    os.environ["no_proxy"] = "*"
    # Whatever training imports is then imported once.
    fdl.Session(model(), TRAINER, clients(), rounds=1, engine="sequential", **MODES["record"]).run()
    jobs = [job.split(":") for job in sys.argv[2:]]
    print(json.dumps([main(Path(sys.argv[1], mode + lives), mode, int(lives)) for mode, lives in jobs]))

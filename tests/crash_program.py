"""Kills real training processes, and checks their run folder after each. `python crash_program.py FOLDER KILLS`.

The processes are forks of this one, which saves importing torch for each.
"""

import json
import os
import random
import resource
import signal
import sys
import time
import traceback
import warnings
from collections import Counter
from pathlib import Path

import torch
from support import flat, labelled, mlp

import feddl_torch as fdl
from feddl_torch.storage.folder import RunFolder
from feddl_torch.storage.saved import read_run

BUDGET, ROUNDS = 5.0, 30
MODES = [fdl.CentralDP, fdl.LocalDP, fdl.DistributedDP, fdl.RecordDP]


def session_in(folder, mode):
    return fdl.Session(
        mlp(),
        fdl.ClientTrainer(batch_size=4),
        labelled([4, 6] * 4),
        rounds=ROUNDS,
        clients_per_round=4,
        privacy=mode(clip_norm=1.0, epsilon=BUDGET),
        server_optimizer=torch.optim.Adam,
        engine="sequential",
        run_dir=folder,
    )


def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)


def at_a_line_of_storage(count):
    def trace(frame, event, argument):
        nonlocal count
        if not frame.f_code.co_filename.endswith(("files.py", "folder.py")):
            return None
        if (count := count - 1) < 0:
            die()
        return trace

    sys.settrace(trace)


def inside_a_write(method, name, calls, reach):
    """The system writes only up to a file size limit, and then signals."""
    original = getattr(RunFolder, method)

    def limited(folder, *args):
        nonlocal calls
        if (calls := calls - 1) < 0:
            size = (folder.path / name).stat().st_size if name else 0
            resource.setrlimit(resource.RLIMIT_FSIZE, (size + reach,) * 2)
        original(folder, *args)

    signal.signal(signal.SIGXFSZ, die)
    setattr(RunFolder, method, limited)


DEATHS = {
    "at a random moment": lambda draw: (
        signal.signal(signal.SIGALRM, die),
        signal.setitimer(signal.ITIMER_REAL, draw.uniform(0.001, 0.15)),
    ),
    "at a line of storage": lambda draw: at_a_line_of_storage(draw.randrange(450)),
    "inside the ledger": lambda draw: inside_a_write(
        "charge", "ledger.jsonl", draw.randrange(3), draw.randrange(1, 40)
    ),
    "inside the checkpoint": lambda draw: inside_a_write("commit", None, draw.randrange(3), draw.randrange(1, 4000)),
    "inside the history": lambda draw: inside_a_write(
        "publish", "history.jsonl", draw.randrange(3), draw.randrange(1, 80)
    ),
}


def attempt(folder, mode, death):
    """What one process published, and whether it was killed."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            death()
            session = session_in(folder, mode)
            session.run(lambda record: os.write(writing, f"{record.round} {flat(session.model).sum()}\n".encode()))
            os._exit(0)
        except BaseException:
            traceback.print_exc()
            os._exit(1)
    os.close(writing)
    with open(reading) as pipe:
        published = [(int(line.split()[0]), float(line.split()[1])) for line in pipe]
    status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
    assert status in (0, -signal.SIGKILL)
    return published, bool(status)


def check(folder, published):
    if not (folder / "run.json").exists():
        assert not published
        return
    saved = read_run(folder)
    rounds = [round for round, _ in published]
    assert rounds == sorted(set(rounds))
    assert [record.round for record in saved.history] == list(range(1, len(saved.history) + 1))
    assert len(saved.ledger.entries) >= len(saved.history) >= max(rounds, default=0)
    if saved.history:
        assert saved.history[-1].epsilon <= saved.privacy_report().epsilon <= BUDGET
    if rounds and len(saved.history) == rounds[-1]:
        weights = torch.cat([tensor.flatten() for tensor in saved.state["server"]["model"].values()])
        assert float(weights.sum()) == published[-1][1]


def main(root, wanted):
    torch.set_num_threads(1)
    warnings.simplefilter("ignore", fdl.FedDLWarning)
    for mode in MODES:
        session_in(None, mode).step()
    draw, kills, runs, started = random.Random(0), Counter(), [], time.time()
    while kills.total() < wanted:
        folder, mode, published, killed = root / str(len(runs)), MODES[len(runs) % len(MODES)], [], True
        while killed:
            name, seed = draw.choice(list(DEATHS)), draw.random()
            spared = kills.total() >= wanted or (len(runs) < len(MODES) and kills.total() >= 10 * (len(runs) + 1))
            new, killed = attempt(folder, mode, lambda: spared or DEATHS[name](random.Random(seed)))  # noqa: B023
            kills[name] += killed
            check(folder, published := published + new)
        saved = read_run(folder)
        runs.append([len(saved.history), len(saved.ledger.entries), saved.privacy_report().epsilon])
    print(json.dumps({"kills": kills, "runs": runs, "seconds": time.time() - started}))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))

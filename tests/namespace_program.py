"""A run across network namespaces, with packet loss and two partitions. It needs root on Linux, and is not in CI.

    python tests/namespace_program.py plain|secure|distributed|record

Each party has a namespace of its own, and this process carries their packets between TUN devices.
"""

import ctypes
import fcntl
import os
import random
import select
import struct
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import torch
from site_program import NAMES, coordinate, fork, summary, take_part

import feddl_torch as fdl

LOSS, PATIENCE = 0.05, 8
# After this round, these sites are cut off for twice the coordinator's patience.
PARTITIONS = {2: {"ant"}, 5: set(NAMES)}
CLONE_NEWNET, TUNSETIFF, BARE_TUN = 0x40000000, 0x400454CA, 0x1001


def enter_new_namespace():
    if ctypes.CDLL(None).unshare(CLONE_NEWNET):
        sys.exit("Error: making a network namespace needs root")


def device(name, address, peer):
    descriptor = os.open("/dev/net/tun", os.O_RDWR)
    fcntl.ioctl(descriptor, TUNSETIFF, struct.pack("16sH22x", name.encode(), BARE_TUN))
    subprocess.run(["ip", "address", "add", address, "peer", peer, "dev", name], check=True)
    subprocess.run(["ip", "link", "set", "dev", name, "up"], check=True)
    return descriptor


def main(folder, mode):
    fdl.issue_credentials(folder / "credentials", NAMES, hosts=["10.0.0.1"])
    wires, children = {}, []
    for position, name in enumerate(NAMES):
        enter_new_namespace()
        wires[name] = device("wire", f"10.0.1.{position + 1}", "10.0.0.1")
        children.append(fork(lambda at=position: take_part(folder, mode, "https://10.0.0.1:8443", at), None))
    enter_new_namespace()
    trunk = device("wire", "10.0.0.1", "10.0.1.0/24")
    children.append(fork(lambda: coordinate(folder, mode, "10.0.0.1", 8443, PATIENCE), None))
    history, partitions, cut, heals, packets = folder / "run/history.jsonl", dict(PARTITIONS), set(), 0, Counter()
    while children:
        if history.exists() and (sites := partitions.pop(len(history.read_bytes().splitlines()), None)):
            cut, heals = sites, time.monotonic() + 2 * PATIENCE
        for source in select.select([trunk, *wires.values()], [], [], 0.05)[0]:
            packet = os.read(source, 2**16)
            if packet[0] >> 4 == 4:
                name = NAMES[packet[19 if source == trunk else 15] - 1]
                fate = (
                    "cut"
                    if name in cut and time.monotonic() < heals
                    else "lost"
                    if random.random() < LOSS
                    else "passed"
                )
                packets[fate] += 1
                if fate == "passed":
                    os.write(wires[name] if source == trunk else trunk, packet)
        child, status = os.waitpid(-1, os.WNOHANG)
        assert not status
        children = [other for other in children if other != child]
    run = summary(folder, mode, None)
    assert not partitions
    assert all(site["weights"] == run["weights"] for site in run["sites"])
    print({name: run[name] for name in ("rounds", "aborted", "charged", "epsilon")}, dict(packets))
    print("Every site has the final model, at epsilon", [site["epsilon"] for site in run["sites"]])


if __name__ == "__main__":
    torch.set_num_threads(1)
    os.environ["no_proxy"] = "*"
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), sys.argv[1])

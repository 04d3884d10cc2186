"""Real federation on loopback, with real TLS and separate processes. It needs Linux."""

import argparse
import multiprocessing
import os
import socket
import ssl
import statistics
import tempfile
import time
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import torch
from measuring import hardware, medians, peak_megabytes, publish
from torch import nn
from torch.utils.data import TensorDataset
from workloads import MODELS

import feddl_torch as fdl
from feddl_torch.network.credentials import Credential, read
from feddl_torch.network.link import Link
from feddl_torch.network.messages import Declaration, Run, Task
from feddl_torch.network.segments import Parcel

CPU = torch.device("cpu")
PROCESSES = multiprocessing.get_context("spawn")


class Vector(nn.Module):
    def __init__(self, values):
        super().__init__()
        self.values = nn.Parameter(torch.zeros(values))


def tiny():
    return nn.Linear(10, 2), fdl.ClientTrainer(), TensorDataset(torch.randn(8, 10), torch.randint(2, (8,)))


@contextmanager
def federation(count, work, *arguments, processes=1, **options):
    """`count` sites, which are threads of a few processes that each run `work(url, credential files, ...)`."""
    with tempfile.TemporaryDirectory() as folder:
        files = fdl.issue_credentials(folder, [f"site-{number}" for number in range(count)])
        with fdl.RemoteClients(folder, port=0, min_sites=count, wait=600, patience=120, **options) as clients:
            shares = [(clients.url, files[start::processes], *arguments) for start in range(processes)]
            children = [PROCESSES.Process(target=work, args=share, daemon=True) for share in shares]
            for child in children:
                child.start()
            yield clients
        for child in children:
            child.join()
            assert child.exitcode == 0


def in_threads(work, files):
    torch.set_num_threads(1)
    with ThreadPoolExecutor(len(files)) as pool:
        list(pool.map(work, files))


def tiny_sites(url, files):
    in_threads(lambda file: fdl.join(url, *tiny(), credentials=file), files)


def senders(url, files, values, timings=None):
    """Sites that do not train. They send updates of ones and, if there are `timings`, fetch the model too."""
    update, model = torch.ones(values), torch.empty(4 * values, dtype=torch.uint8)

    def send(file):
        link = Link(url, read(Credential, file), wait=600)
        run = link.get("run", Run)
        link.patience = run.patience
        link.tell("POST", "join", Declaration(run=run.name))
        while (task := link.get("task", Task)) is None or task.kind != "finish":
            if task:
                start = time.perf_counter()
                if timings:
                    link.download(task.id, model, run.segment_bytes, task.model)
                middle = time.perf_counter()
                link.upload(task.id, Parcel(update, run.segment_bytes))
                if timings:
                    timings.put((middle - start, time.perf_counter() - middle))
        link.mention("DELETE", f"tasks/{task.id}")

    in_threads(send, files)


def small_rounds(count, processes, rounds):
    with federation(count, tiny_sites, processes=processes) as clients:
        session = fdl.Session(*tiny()[:2], clients, rounds=rounds + 3)
        milliseconds = medians({"round": session.step}, CPU, rounds)["round"]
        sites = clients.status()["sites"]
    answered, missed = (sum(site[count] for site in sites) for count in ("answered", "missed"))
    return {"sites": count, "ms a round, with training": milliseconds, "updates": answered, "lost": missed}


def bare_sender(port, authority, nbytes):
    payload = bytes(torch.ones(nbytes // 4).numpy().data)
    connection = socket.create_connection(("127.0.0.1", port))
    with ssl.create_default_context(cafile=authority).wrap_socket(connection, server_hostname="127.0.0.1") as stream:
        while stream.recv(1):
            stream.sendall(payload)


@contextmanager
def bare_tls(nbytes):
    """A function that moves the bytes from another process to this one, with nothing but the ssl module."""
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0)) as listening:
        fdl.issue_credentials(folder, ["unused"])
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        context.load_cert_chain(Path(folder, "server.pem"), Path(folder, "server.key"))
        arguments = listening.getsockname()[1], Path(folder, "authority.pem"), nbytes
        PROCESSES.Process(target=bare_sender, args=arguments, daemon=True).start()
        with context.wrap_socket(listening.accept()[0], server_side=True) as stream:
            buffer = memoryview(bytearray(nbytes))

            def move():
                start, received = time.perf_counter(), 0
                stream.sendall(b".")
                while received < nbytes:
                    received += stream.recv_into(buffer[received:])
                return time.perf_counter() - start

            yield move


def transfer(name, values, rounds):
    """An upload lasts from the site's first checksum until the coordinator has added the update to its sum."""
    timings, model = PROCESSES.SimpleQueue(), Vector(values)
    with federation(1, senders, values, timings) as clients, bare_tls(4 * values) as bare:
        session = fdl.Session(model, fdl.ClientTrainer(), clients, rounds=rounds + 1)
        turns = [(session.step() and timings.get(), bare()) for _ in range(rounds)]
    assert model.values.min() == model.values.max() == rounds
    seconds = zip(*((*ours, theirs) for ours, theirs in turns), strict=True)
    down, up, stream = (4 * values / 1e6 / statistics.median(each) for each in seconds)
    speeds = {"bare TLS MB/s": stream, "update MB/s": up, "% of bare": 100 * up / stream, "model MB/s": down}
    return {"update": name, "MB": 4 * values / 1e6, **speeds}


def memory(count, values):
    with federation(count, senders, values) as clients:
        session = fdl.Session(model := Vector(values), fdl.ClientTrainer(), clients, rounds=3)
        peak = peak_megabytes(lambda: (session.step(), session.step()), CPU)
        assert not any(site["missed"] for site in clients.status()["sites"])
    assert (model.values - 2).abs().max() < 1e-5
    return {"sites that upload at once": count, "MB uploaded a round": count * values * 4e-6, "peak MB": peak}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["rounds", "sites", "transfer", "huge", "memory"])
    parser.add_argument("--json", help="also write the results to this file")
    args = parser.parse_args()
    os.environ["no_proxy"] = "127.0.0.1"
    warnings.filterwarnings("ignore", "Waiting")
    resnet = sum(parameter.numel() for parameter in MODELS["resnet18"]().parameters())
    jobs = {
        "rounds": lambda: [small_rounds(3, processes=3, rounds=100)],
        "sites": lambda: [small_rounds(500, processes=4, rounds=10)],
        "transfer": lambda: [transfer("ResNet-18", resnet, rounds=21)],
        "huge": lambda: [transfer("above 2 GiB", 560_000_000, rounds=1)],
        "memory": lambda: [memory(count, resnet) for count in (2, 16, 128)],
    }
    tables = {name: job() for name, job in jobs.items() if args.only in (None, name)}
    publish({"hardware": hardware(CPU)}, tables, args.json)


if __name__ == "__main__":
    main()

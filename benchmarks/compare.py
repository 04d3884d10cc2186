"""This project beside pfl-research, Opacus, Flower's functions and the floor, on one device, in one run."""

import argparse
import json
import os
import signal
import socket
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from itertools import batched
from pathlib import Path
from typing import Any, NamedTuple

import torch
from measuring import cell, hardware, publish
from workloads import AGGREGATIONS, CIFAR, DP_SGD, GPU_AGGREGATIONS, SECURE_ROUNDS, SEPARATE, SIMULATIONS, STANDARD

HERE = Path(__file__).resolve().parent

type Row = dict[str, Any]
JOBS_PER_WORKER = 9


class Contender(NamedTuple):
    """`implementation` is the name that `contenders.prepare` takes."""

    implementation: str
    is_peer: bool = False
    process_count: int = 1
    cpu_only: bool = False


# NCCL needs one GPU for each process. Flower's functions and secure aggregation run on the host.
CONTENDERS = {
    "pfl": Contender("pfl", is_peer=True),
    "pfl-x2": Contender("pfl", is_peer=True, process_count=2, cpu_only=True),
    "flower": Contender("flower", is_peer=True, cpu_only=True),
    "opacus-hooks": Contender("hooks"),
    "opacus-ghost": Contender("ghost"),
    "opacus-loader": Contender("loader"),
    "sequential": Contender("sequential"),
    "stacked": Contender("stacked"),
    "feddl": Contender("feddl"),
    "feddl-x2": Contender("feddl", process_count=2, cpu_only=True),
    "32-bit": Contender("int32", cpu_only=True),
    "64-bit": Contender("int64", cpu_only=True),
    "floor": Contender("floor"),
}


class Table(NamedTuple):
    """Each of `ratios` is the best time among its peers over the time of its last contender."""

    jobs: list[str]
    contenders: list[str]
    ratios: dict[str, tuple[list[str], str]]


def define_tables(device: str) -> dict[str, Table]:
    on_cpu, pfl = device == "cpu", ["pfl", "pfl-x2"]
    return {
        "simulation": Table(
            list(SIMULATIONS),
            [*pfl, "sequential", "feddl", "feddl-x2", "floor"],
            {"ratio": (pfl, "feddl"), "ratio x2": (pfl, "feddl-x2")},
        ),
        "aggregation": Table(
            [*AGGREGATIONS, *([] if on_cpu else GPU_AGGREGATIONS)],
            ["flower", "pfl", "stacked", "feddl", "floor"],
            {
                "ratio to pfl": (["pfl"], "feddl"),
                "ratio to Flower": (["flower"], "feddl"),
                "stacked to pfl": (["pfl"], "stacked"),
            },
        ),
        "DP-SGD": Table(
            list(DP_SGD),
            ["opacus-hooks", "opacus-ghost", "opacus-loader", "feddl", "floor"],
            {"ratio": (["opacus-hooks", "opacus-ghost"], "feddl"), "ratio to DataLoader": (["opacus-loader"], "feddl")},
        ),
        "masking": Table(
            ["Masking"],
            ["flower", "32-bit", "64-bit"],
            {"ratio, 32 bits": (["flower"], "32-bit"), "ratio, 64 bits": (["flower"], "64-bit")},
        ),
        "secure rounds": Table(list(SECURE_ROUNDS) if on_cpu else [], ["feddl"], {}),
    }


class WorkerGroup:
    """One process with all the threads, or several that share them and communicate over loopback."""

    def __init__(self, stack: ExitStack, python: str, process_count: int, device: str) -> None:
        environment = {
            **os.environ,
            "PYTHONPATH": os.pathsep.join([str(HERE.parent), os.environ.get("PYTHONPATH", "")]),
        }
        if device == "cpu":
            environment["CUDA_VISIBLE_DEVICES"] = ""
        if process_count > 1:
            with socket.create_server(("127.0.0.1", 0)) as probe:
                port = probe.getsockname()[1]
            environment |= {
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": str(port),
                "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
                "WORLD_SIZE": str(process_count),
                "TORCHELASTIC_RUN_ID": "benchmark",
                "OMP_NUM_THREADS": str(max(1, torch.get_num_threads() // process_count)),
            }
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True, "start_new_session": True}
        ranks = [{**environment, "RANK": str(rank), "LOCAL_RANK": str(rank)} for rank in range(process_count)]
        self.workers = [subprocess.Popen([python, HERE / "contenders.py", device], env=rank, **pipes) for rank in ranks]
        for worker in self.workers:
            # The whole process group, since pfl forks samplers that would outlive their worker.
            stack.callback(os.killpg, worker.pid, signal.SIGKILL)

    def send_command(self, *command: str) -> None:
        self.command = command
        for worker in self.workers:
            print(json.dumps(command), file=worker.stdin, flush=True)

    def receive_replies(self) -> list[Any]:
        lines = [worker.stdout.readline() for worker in self.workers]
        if not all(lines):
            sys.exit(f"Error: a worker failed on {self.command}")
        # Lets the worker's threads stop spinning before the next one is timed.
        time.sleep(0.05)
        return [json.loads(line) for line in lines]

    def run_command(self, *command: str) -> list[Any]:
        self.send_command(*command)
        return self.receive_replies()


def measure_job(job: str, table: Table, groups: dict[str, WorkerGroup], args: argparse.Namespace) -> Row:
    """Median milliseconds, ratios and peak megabytes. The contenders alternate round by round."""
    for name, group in groups.items():
        group.send_command("prepare", CONTENDERS[name].implementation, job)
    for group in groups.values():
        group.receive_replies()
    round_count = args.warm_up + args.repeats
    rounds = [{name: max(group.run_command("time")) for name, group in groups.items()} for _ in range(round_count)]
    times = {name: statistics.median(timings[name] for timings in rounds[args.warm_up :]) for name in groups}
    row: Row = {"job": job, **times}
    for column, (peers, contender) in table.ratios.items():
        if (peer_times := [times[peer] for peer in peers if peer in times]) and contender in times:
            row[column] = min(peer_times) / times[contender]
    if "feddl" in groups:
        row["feddl first round"] = rounds[0]["feddl"]
    row |= {f"{name} MB": groups[name].run_command("memory")[0] for name in ("feddl", "pfl") if name in groups}
    print(", ".join(f"{column}: {cell(value)}" for column, value in row.items()), file=sys.stderr)
    return row


def measure_table(table: Table, args: argparse.Namespace) -> list[Row]:
    jobs = [job for job in table.jobs if any(text in job for text in args.only)]
    names = [name for name in table.contenders if name in args.contenders]
    if not (jobs and names):
        return []
    rows = []
    # pfl forks samplers for each job that never exit, so workers are replaced before memory runs out.
    for group_jobs in batched(jobs, JOBS_PER_WORKER, strict=False):
        with ExitStack() as stack:
            groups = {}
            for name in names:
                python = args.peers if CONTENDERS[name].is_peer else sys.executable
                groups[name] = WorkerGroup(stack, python, CONTENDERS[name].process_count, args.device)
            rows += [measure_job(job, table, groups, args) for job in group_jobs]
    return rows


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peers", help="the Python of an environment with benchmarks/peers.txt, for pfl and Flower")
    parser.add_argument("--only", nargs="+", help="only the jobs whose name contains one of these texts")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="default: all")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--warm-up", type=int, default=5, help="rounds before the timed ones, to trace new shapes")
    parser.add_argument("--repeats", type=int, default=5, help="timed rounds")
    parser.add_argument("--json", help="also write the results to this file")
    args = parser.parse_args()
    if args.warm_up < 1 or args.repeats < 1:
        parser.error(f"--warm-up and --repeats must be at least 1, not {args.warm_up} and {args.repeats}")
    if args.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU, and torch.cuda.is_available() is False")
        args.contenders = [name for name in args.contenders if not CONTENDERS[name].cpu_only]
        args.only = args.only or [*STANDARD, *SEPARATE, *CIFAR, *GPU_AGGREGATIONS]
    args.only = args.only or [""]
    if not args.peers and (peers := [name for name in args.contenders if CONTENDERS[name].is_peer]):
        parser.error(f"--peers is required for {', '.join(peers)}; pass it, or select others with --contenders")
    return args


def main() -> None:
    args = parse_arguments()
    tables = {name: measure_table(table, args) for name, table in define_tables(args.device).items()}
    if not any(tables.values()):
        sys.exit(f"Error: no job matches --only {args.only} with --contenders {args.contenders}")
    facts: Row = {"hardware": hardware(torch.device(args.device))}
    for label, jobs in {"Subsets": STANDARD, "TensorDatasets": SEPARATE}.items():
        rows = [row for row in tables["simulation"] if row["job"] in jobs]
        if len(rows) == len(jobs):
            for column in (name for name in rows[0] if "ratio" in name):
                mean = statistics.geometric_mean(row[column] for row in rows)
                facts[f"geometric mean of the four MNIST jobs on {label}, {column}"] = mean
    publish(facts, tables, args.json)


if __name__ == "__main__":
    main()

"""Timers, peak memory and tables for the benchmarks."""

import argparse
import ctypes
import gc
import json
import platform
import re
import statistics
import sys
import time
from pathlib import Path

import torch


def milliseconds(work, device):
    """The time of one call. On CUDA it is the time between two events, so queued kernels count."""
    if device.type == "cuda":
        start, stop = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        torch.cuda.synchronize(device)
        stream = torch.cuda.current_stream(device)
        start.record(stream)
        work()
        stop.record(stream)
        stop.synchronize()
        return start.elapsed_time(stop)
    start = time.perf_counter()
    work()
    return 1000 * (time.perf_counter() - start)


def medians(works, device, repeats, warm_up=2):
    """The median time of each work. They take turns, so a slow spell of the machine hits all alike."""
    times = [{name: milliseconds(work, device) for name, work in works.items()} for _ in range(warm_up + repeats)]
    return {name: statistics.median(turn[name] for turn in times[warm_up:]) for name in works}


def process_megabytes(field):
    return int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def peak_megabytes(work, device):
    """The most memory that a call holds beyond what was held before it. On a CPU this needs Linux."""
    gc.collect()
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 2**20
    if sys.platform != "linux":
        return None
    # Hand freed memory back, or the call would reuse it unseen, and then restart the high-water mark.
    ctypes.CDLL(None).malloc_trim(0)
    Path("/proc/self/clear_refs").write_text("5")
    before = process_megabytes("VmRSS")
    work()
    return process_megabytes("VmHWM") - before


def hardware(device):
    if device.type == "cuda":
        name = torch.cuda.get_device_name(device)
    else:
        info = Path("/proc/cpuinfo").read_text() if sys.platform == "linux" else ""
        model = re.search(r"model name\s*: (.*)", info)
        name = f"{model[1] if model else platform.machine()}, {torch.get_num_threads()} threads"
    return f"{name}, torch {torch.__version__}"


def cell(value):
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.1f}"
    return f"{value:,}" if isinstance(value, int) else value


def print_table(rows):
    lines = [list(rows[0]), *([cell(value) for value in row.values()] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    textual = [isinstance(value, str) for value in rows[0].values()]
    lines.insert(1, ["-" * (width - 1) + ("-" if text else ":") for width, text in zip(widths, textual, strict=True)])
    for line in lines:
        cells = zip(line, widths, textual, strict=True)
        print("|", " | ".join(value.ljust(width) if text else value.rjust(width) for value, width, text in cells), "|")


def publish(facts, tables, json_path=None):
    """Print the facts and each list of rows as a Markdown table, and save them as JSON if there is a path."""
    for name, value in facts.items():
        print(f"{name}: {cell(value)}")
    for rows in filter(None, tables.values()):
        print()
        print_table(rows)
    if json_path:
        Path(json_path).write_text(json.dumps(facts | tables, indent=1), encoding="utf-8")


def accuracy_options(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--data-dir", default="data", help="where the data sets are kept or downloaded")
    parser.add_argument("--runs", type=int, default=3, help="unseeded runs of each setting")
    parser.add_argument("--only", default="", help="only the settings that contain this text")
    return parser.parse_args()


def publish_accuracy(jobs, args):
    """Repeat each chosen job, which gives its accuracy in percent and its epsilon."""
    rows = []
    for name, job in jobs.items():
        if args.only in name:
            scores, epsilons = zip(*(job() for _ in range(args.runs)), strict=True)
            figures = {"mean %": statistics.mean(scores), "lowest": min(scores), "highest": max(scores)}
            rows.append({"setting": name, "epsilon": epsilons[0], **figures})
            print(rows[-1], file=sys.stderr)
    if not rows:
        sys.exit(f"Error: no setting contains {args.only!r}")
    publish({"runs of each": args.runs}, {"rows": rows})

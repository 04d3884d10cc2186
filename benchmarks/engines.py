"""Milliseconds a round on the sequential engine and the default one, on any device. No peer is needed."""

import argparse
import warnings

from contenders import feddl_simulation
from measuring import hardware, medians, publish
from workloads import SIMULATIONS

from feddl_torch import checks


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", default="", help="only the jobs whose name contains this text")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--repeats", type=int, default=9)
    parser.add_argument("--json", help="also write the results to this file")
    args = parser.parse_args()
    device, rows = checks.device(args.device), []
    warnings.filterwarnings("ignore", "Hiding a whole client")
    for job in filter(lambda name: args.only in name, SIMULATIONS):
        rounds = {
            engine: feddl_simulation(SIMULATIONS[job], engine=engine, device=device)
            for engine in ("sequential", "auto")
        }
        times = medians(rounds, device, args.repeats, warm_up=5)
        rows.append({"job": job, **times, "ratio": times["sequential"] / times["auto"]})
    publish({"hardware": hardware(device)}, {"rows": rows}, args.json)


if __name__ == "__main__":
    main()

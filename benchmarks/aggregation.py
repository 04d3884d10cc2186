"""What DP adds to one round's aggregation: every client's `Aggregator.add`, then `step`."""

import argparse
import itertools
import pkgutil
import sys
import warnings

import torch
from contenders import feddl_aggregation, stacked_aggregation
from measuring import hardware, medians, peak_megabytes, publish
from workloads import MODELS, random_updates, stacked

import feddl_torch as fdl
from feddl_torch import checks

PIPELINES = {
    "FedAvg": None,
    "+ clipping": fdl.CentralDP(clip_norm=1.0, noise_multiplier=0),
    "+ noise": fdl.CentralDP(clip_norm=1.0, noise_multiplier=1.0),
    "+ HOSVD": fdl.CentralDP(clip_norm=1.0, noise_multiplier=1.0, hosvd=fdl.HOSVD(rank=8)),
}


def read_bandwidth(device):
    """Bytes a millisecond, from summing a tensor that no cache can hold."""
    values = torch.ones(2**27, device=device)
    return values.nbytes / medians({"sum": values.sum}, device, repeats=7)["sum"]


def measure(name, cohort, device, repeats, bandwidth, stack):
    model = fdl.fix_batchnorm((MODELS.get(name) or pkgutil.resolve_name(name))()).to(device)
    updates = random_updates(model, cohort, device)
    values = sum(tensor.numel() for tensor in updates[0].values())
    aggregation = feddl_aggregation
    if stack:
        aggregation, updates = stacked_aggregation, stacked(updates)
    times = medians({label: aggregation(model, updates, dp) for label, dp in PIPELINES.items()}, device, repeats)
    for label, privacy in PIPELINES.items():
        yield {
            "model": name,
            "values": values,
            "cohort": cohort,
            "pipeline": label,
            "ms": times[label],
            "ms over FedAvg": times[label] - times["FedAvg"],
            "peak MB": peak_megabytes(lambda dp=privacy: aggregation(model, updates, dp)(), device),
            "% of bandwidth": 100 * 4 * values * cohort / times[label] / bandwidth,
        }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model",
        nargs="+",
        default=["cnn", "mlp", "resnet18"],
        help=f"{', '.join(MODELS)}, or module:function that returns your own (BatchNorm becomes GroupNorm)",
    )
    parser.add_argument("--cohort", nargs="+", type=int, default=[10, 100])
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--stacked", action="store_true", help="call add_stacked once, in place of each add")
    parser.add_argument("--repeats", type=int, default=7)
    parser.add_argument("--json", help="also write the results to this file")
    args = parser.parse_args()
    device = checks.device(args.device)
    for name, value in [("--repeats", args.repeats), *(("--cohort", cohort) for cohort in args.cohort)]:
        checks.integer(name, value)
    sys.path.append("")
    for name in set(args.model) - set(MODELS):
        try:
            pkgutil.resolve_name(name)
        except (ImportError, AttributeError, ValueError) as error:
            sys.exit(f"Error: --model {name} is neither built in nor an importable module:function ({error})")
    # Advice about learning does not apply to random updates.
    warnings.simplefilter("ignore", fdl.FedDLWarning)
    bandwidth = read_bandwidth(device)
    cases = itertools.product(args.model, args.cohort)
    rows = [
        row for name, cohort in cases for row in measure(name, cohort, device, args.repeats, bandwidth, args.stacked)
    ]
    publish({"hardware": hardware(device), "read bandwidth in GB/s": bandwidth / 1e6}, {"rows": rows}, args.json)


if __name__ == "__main__":
    try:
        main()
    except fdl.FedDLError as error:
        sys.exit(f"Error: {error}")

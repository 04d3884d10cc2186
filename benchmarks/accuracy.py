"""Test accuracy of the recipe, the CNN example and a low-rank task. A run of all settings redraws docs/accuracy.svg."""

import importlib
import re
import statistics
import subprocess
import sys
import tempfile
from collections import defaultdict
from functools import cache, partial
from pathlib import Path

import torch
from matplotlib import rc_context
from matplotlib.figure import Figure
from measuring import accuracy_options, publish_accuracy

import feddl_torch as fdl

ROOT = Path(__file__).parents[1]
EXAMPLE = ROOT / "examples" / "mnist_dp" / "train.py"
sys.path.insert(0, str(EXAMPLE.parent))
recipe = importlib.import_module("recipe")

FULL = "--clients 6000 --clients-per-round 300 --rounds 200"
SETTINGS = [
    "--clients-per-round 300 --clip-norm 0.35 --server-momentum 0.75",
    "--epsilon 4",
    "--epsilon 4 --hosvd",
    "--no-dp",
    "--dp-c 0.3 --dp-noise-std 0.005",
    "--dp-c 0.3 --dp-noise-std 0.01",
    "--dp-c 1 --dp-noise-std 0.1",
    "--dp-c 1 --dp-noise-std 0.5",
    "--dataset mnist --clients 6000 --clients-per-round 300 --rounds 400 --no-dp --server-momentum 0.9",
]
# The points of the plot: each method's epsilons on each data set.
CURVES = {
    "mnist": {
        "recipe": (1, 2, 8),
        "recipe, HOSVD": (2,),
        "recipe, record level": (3,),
        "CNN": (1, 2, 8),
        "CNN, HOSVD": (1, 2, 8),
    },
    "fashion-mnist": {"recipe": (1, 2, 8), "recipe, HOSVD": (2,), "recipe, record level": (3,), "CNN": (2,)},
}
features_of = cache(recipe.load)


def run_example(options, data_dir):
    folder = ["--data-dir", data_dir] if "--dataset" in options else []
    with tempfile.TemporaryDirectory() as output:
        command = [sys.executable, EXAMPLE, *options.split(), *folder, "--output", output]
        result = subprocess.run(command, capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    epsilon = re.search(r"epsilon = (\S+)", result.stdout)
    return float(re.search(r"Test accuracy: ([\d.]+)%", result.stdout)[1]), epsilon[1] if epsilon else "no DP"


def run_point(dataset, method, epsilon, data_dir):
    if method.startswith("CNN"):
        return run_example(
            f"--dataset {dataset} {FULL} --epsilon {epsilon}" + " --hosvd" * ("HOSVD" in method), data_dir
        )
    train, test = features_of(dataset, data_dir)
    level, hosvd = "record" if "record" in method else "client", fdl.HOSVD() if "HOSVD" in method else None
    session = recipe.make_session(train, epsilon, level=level, hosvd=hosvd, progress=False)
    session.run()
    return 100 * session.evaluate(test)["accuracy"], session.epsilon


def run_low_rank_task(hosvd):
    """A linear classifier of 300 features into 30 classes, whose true weights have rank 2."""
    generator = torch.Generator().manual_seed(0)
    inputs, down, up = (torch.randn(shape, generator=generator) for shape in [(22_000, 300), (300, 2), (2, 30)])
    labels = (inputs @ down @ torch.nn.functional.normalize(up, dim=0)).argmax(1)
    train, test = (
        torch.utils.data.TensorDataset(*pair) for pair in zip(inputs.split(20_000), labels.split(20_000), strict=True)
    )
    session = fdl.Session(
        torch.nn.Linear(300, 30),
        fdl.ClientTrainer(lr=2.0, batch_size=10),
        fdl.partition(train, clients=2000),
        rounds=100,
        clients_per_round=200,
        privacy=fdl.CentralDP(clip_norm=3.0, epsilon=8.0, hosvd=hosvd),
        test_data=test,
        progress=False,
    )
    return 100 * session.run()[-1].metrics["accuracy"], "8"


def plot(scores, path):
    """`scores` has the accuracies of each (data set, method, epsilon). A bar spans the lowest to the highest."""
    figure = Figure(figsize=(9, 3.8), layout="constrained")
    colours = {method: f"C{index}" for index, method in enumerate(CURVES["mnist"])}
    for panel, (dataset, curves) in zip(figure.subplots(1, len(CURVES)), CURVES.items(), strict=True):
        for method, epsilons in curves.items():
            runs = [scores[dataset, method, epsilon] for epsilon in epsilons]
            marker = "x" if "HOSVD" in method else "s" if "record" in method else "o"
            panel.plot(epsilons, list(map(statistics.mean, runs)), marker=marker, color=colours[method], label=method)
            panel.vlines(epsilons, list(map(min, runs)), list(map(max, runs)), color=colours[method])
        panel.set(title=dataset, xscale="log", xlabel="epsilon", ylabel="test accuracy, %")
        panel.set_xticks([1, 2, 3, 8], ["1", "2", "3", "8"])
        panel.minorticks_off()
        panel.grid(alpha=0.3)
    figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=len(colours))
    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, metadata={"Date": None})


def main():
    args = accuracy_options(__doc__)
    scores = defaultdict(list)

    def run_and_keep(*point):
        accuracy, epsilon = run_point(*point, args.data_dir)
        scores[point].append(accuracy)
        return accuracy, epsilon

    jobs = {
        f"{dataset}: {method} at {epsilon}": partial(run_and_keep, dataset, method, epsilon)
        for dataset, curves in CURVES.items()
        for method, epsilons in curves.items()
        for epsilon in epsilons
    }
    jobs |= {f"`{options}`": partial(run_example, options, args.data_dir) for options in SETTINGS}
    jobs["low-rank task"] = partial(run_low_rank_task, None)
    jobs["low-rank task with HOSVD"] = partial(run_low_rank_task, fdl.HOSVD())
    publish_accuracy(jobs, args)
    if not args.only:
        plot(scores, ROOT / "docs" / "accuracy.svg")


if __name__ == "__main__":
    main()

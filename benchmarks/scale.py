"""Memory and time as the cohort, the rounds, the population and the model grow. Each case has a fresh process."""

import argparse
import json
import subprocess
import sys
import tempfile
import time

import torch
from measuring import hardware, medians, milliseconds, peak_megabytes, process_megabytes, publish
from workloads import cnn, digits, resnet18

import feddl_torch as fdl
from feddl_torch.privacy.hosvd import denoise

CPU = torch.device("cpu")
PRIVACY = fdl.CentralDP(clip_norm=1.0, epsilon=8.0)


class LazyDigits:
    def __init__(self, population):
        self.population, self.digits = population, digits()

    def __len__(self):
        return self.population

    def __getitem__(self, client):
        return torch.utils.data.Subset(self.digits, range(client % 5999 * 10, client % 5999 * 10 + 10))


def session(clients, cohort, rounds):
    trainer = fdl.ClientTrainer(batch_size=10)
    return fdl.Session(
        cnn(), trainer, clients, rounds=rounds, clients_per_round=cohort, privacy=PRIVACY, progress=False
    )


def peak(cohort, rounds):
    session(LazyDigits(10**6), cohort, rounds).run()
    yield f"Peak memory of the process, {rounds:,} rounds of {cohort:,} clients", process_megabytes("VmHWM"), "MB"


def population():
    clients = {size: LazyDigits(size) for size in (10**6, 10**3)}
    start = time.perf_counter()
    million = session(clients[10**6], 100, 100)
    yield "Making a Session of a million lazy clients, with calibration", 1000 * (time.perf_counter() - start), "ms"
    start = time.perf_counter()
    million.step()
    yield "Its first round", 1000 * (time.perf_counter() - start), "ms"
    for size, value in medians({10**6: million.step, 10**3: session(clients[10**3], 100, 100).step}, CPU, 15).items():
        yield f"A round of 100 clients from {size:,}", value, "ms"


def keeping():
    """The job of the MNIST example, and a tiny one in which the folder is most of a round."""
    train, test = fdl.datasets.mnist_sample()

    def example(run_dir):
        trainer, clients = fdl.ClientTrainer(lr=2.0, batch_size=10), fdl.partition(train, 2000)
        # With these seeds both draw the same cohorts.
        options = {"clients_per_round": 200, "privacy": fdl.CentralDP(clip_norm=1.0, epsilon=4.0, seed=0), "seed": 0}
        return fdl.Session(cnn(), trainer, clients, rounds=100, test_data=test, run_dir=run_dir, **options)

    def tiny(run_dir, done):
        model, clients = torch.nn.Linear(2, 2), [[(torch.zeros(2), 0)]] * 100
        options = {"clients_per_round": 1, "privacy": PRIVACY, "run_dir": run_dir}
        run = fdl.Session(model, fdl.ClientTrainer(), clients, rounds=10**4, **options)
        for _ in range(done):
            run.step()
        return run

    with tempfile.TemporaryDirectory(dir=".") as folder:
        runs = {"without": example(None), "with": example(f"{folder}/example")}
        turns = [{name: milliseconds(run.step, CPU) for name, run in runs.items()} for _ in range(100)]
        for name in runs:
            yield f"A round of the MNIST example {name} a run_dir", sum(turn[name] for turn in turns[5:]) / 95, "ms"
        works = {done: tiny(f"{folder}/{done}", done).step for done in (10, 5000)}
        for done, value in medians(works, CPU, 100).items():
            yield f"A tiny round with a run_dir, after {done:,} rounds", value, "ms"


def large_model():
    model = torch.nn.Sequential(torch.nn.Embedding(50_257, 768), *(torch.nn.Linear(768, 9216) for _ in range(12)))
    update = {name: torch.randn_like(parameter) for name, parameter in model.named_parameters()}
    size = sum(tensor.nbytes for tensor in update.values()) / 2**20

    def work():
        aggregator = fdl.Aggregator(model, privacy=PRIVACY, clients_per_round=10_000, rounds=2)
        for _ in range(2):
            for _ in range(3):
                aggregator.add(update)
            aggregator.step()

    yield (
        "Aggregating 124M parameters, beyond the model and one update",
        peak_megabytes(work, CPU) / size,
        "model sizes",
    )


def hosvd():
    tensors = [torch.randn_like(parameter) for parameter in resnet18().parameters() if parameter.ndim > 1]
    works = {
        "a full SVD": lambda: [torch.linalg.svd(tensor.flatten(1), full_matrices=False) for tensor in tensors],
        "HOSVD at rank 8": lambda: [denoise(tensor, 0.9, fdl.HOSVD()) for tensor in tensors],
    }
    for name, value in medians(works, CPU, 5, warm_up=1).items():
        yield f"Every tensor of ResNet-18 through {name}", value, "ms"


def evaluation():
    run, data = session(LazyDigits(1000), 100, 1), fdl.datasets.mnist_sample()[0]

    @torch.no_grad()
    def plain():
        return sum(
            (run.model(images).argmax(1) == labels).sum() for images, labels in torch.utils.data.DataLoader(data, 500)
        )

    for name, value in medians(
        {"Session.evaluate": lambda: run.evaluate(data), "a DataLoader loop": plain}, CPU, 5
    ).items():
        yield f"Evaluating 10,000 digits with {name}", value, "ms"


def commands():
    lines = {
        "`import torch`": ["-c", "import torch"],
        "`feddl plan`": [
            "-m",
            "feddl_torch",
            "plan",
            "--population=1000",
            "--clients-per-round=100",
            "--rounds=100",
            "--epsilon=1",
        ],
    }
    works = {name: lambda line=line: subprocess.check_output([sys.executable, *line]) for name, line in lines.items()}
    for name, value in medians(works, CPU, 3, warm_up=1).items():
        yield f"{name}, from start to end", value, "ms"


CASES = [
    lambda: peak(100, 3),
    lambda: peak(10_000, 3),
    lambda: peak(20, 20),
    lambda: peak(20, 2000),
    *(population, keeping, large_model, hosvd, evaluation, commands),
]


def main():
    parser = argparse.ArgumentParser(description=f"{__doc__} It needs Linux.")
    parser.add_argument("--case", type=int, help=argparse.SUPPRESS)
    if (case := parser.parse_args().case) is not None:
        print(json.dumps(list(CASES[case]())))
        return
    outputs = (subprocess.check_output([sys.executable, __file__, f"--case={case}"]) for case in range(len(CASES)))
    rows = [dict(zip(("case", "figure", "unit"), row, strict=True)) for output in outputs for row in json.loads(output)]
    publish({"hardware": hardware(CPU)}, {"rows": rows})


if __name__ == "__main__":
    main()

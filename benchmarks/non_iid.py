"""Accuracy on MNIST when clients differ: personalisation under label skew, and robust rules under poisoning."""

import argparse
import itertools
import secrets
import statistics
import sys

import torch
from measuring import publish
from torch.utils.data import random_split

import feddl_torch as fdl

CLIENTS, POISONED = 50, 10
SPLITS = {
    "dirichlet-0.1": {"scheme": "dirichlet", "alpha": 0.1},
    "dirichlet-0.5": {"scheme": "dirichlet", "alpha": 0.5},
    "iid": {},
}
RULES = {
    "mean": lambda updates, weights: weights @ updates / weights.sum(),
    "fdl.median": fdl.median,
    "fdl.TrimmedMean(0.2)": fdl.TrimmedMean(0.2),
}
ATTACKS = {"none": 1, "flipped": -1, "flipped, times 10": -10}


def dealt(train, split):
    return fdl.partition(train, CLIENTS, min_size=50, seed=secrets.randbits(32), **SPLITS[split])


def trained(clients, rounds, aggregation=None):
    session = fdl.Session(
        fdl.models.mnist_cnn(),
        fdl.ClientTrainer(lr=0.1, batch_size=10, max_steps=2),
        clients,
        rounds=rounds,
        aggregation=aggregation,
        server_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1.0, momentum=0.9),
    )
    session.run()
    return session


def attacked(rule, factor):
    """The rule sees what it would if the first clients scaled their own `delta`, and the engine stays batched."""

    def aggregation(updates, weights):
        assert len(updates) == CLIENTS, "a client was left out, so rows no longer match positions"
        updates[:POISONED] *= factor
        return rule(updates, weights)

    return aggregation


def personalization(train, test, split, runs):
    results = []
    for _ in range(runs):
        clients, held_out = zip(*(random_split(data, [0.8, 0.2]) for data in dealt(train, split)), strict=True)
        model, tuner = trained(clients, rounds=100).model, fdl.ClientTrainer(lr=0.02, max_steps=10)
        results.append(fdl.compare_personalized(model, tuner, clients, held_out))
        print(f"{split}\n{results[-1]}", file=sys.stderr)
    gains = [100 * (result.personalized["accuracy"] - result.shared["accuracy"]) for result in results]
    changes = [c.personalized["accuracy"] - c.shared["accuracy"] for result in results for c in result.clients.values()]
    yield {
        "split": split,
        "global %": 100 * statistics.mean(result.shared["accuracy"] for result in results),
        "personalised %": 100 * statistics.mean(result.personalized["accuracy"] for result in results),
        "lowest gain": min(gains),
        "highest gain": max(gains),
        "% of clients up": 100 * statistics.fmean(change > 0 for change in changes),
        "% down": 100 * statistics.fmean(change < 0 for change in changes),
    }


def poisoning(train, test, split, runs):
    for attack, rule in itertools.product(ATTACKS, RULES):
        scores = []
        for _ in range(runs):
            session = trained(dealt(train, split), rounds=150, aggregation=attacked(RULES[rule], ATTACKS[attack]))
            scores.append(100 * session.evaluate(test)["accuracy"])
            print(f"{split}, {attack}, {rule}: {scores[-1]:.2f}", file=sys.stderr)
        figures = {"mean %": statistics.mean(scores), "lowest": min(scores), "highest": max(scores)}
        yield {"split": split, "attack": attack, "rule": rule, **figures}


def main():
    tables = {"personalization": personalization, "poisoning": poisoning}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=tables)
    parser.add_argument("--data-dir", default="data", help="where MNIST is kept or downloaded")
    parser.add_argument("--runs", type=int, default=3, help="unseeded runs of each setting")
    parser.add_argument("--splits", nargs="+", choices=SPLITS, default=list(SPLITS), help="how digits are dealt")
    args = parser.parse_args()
    if args.runs < 1:
        parser.error("--runs must be at least 1")
    train, test = fdl.datasets.mnist(args.data_dir)
    rows = [row for split in args.splits for row in tables[args.table](train, test, split, args.runs)]
    publish({"runs of each": args.runs}, {"rows": rows})


if __name__ == "__main__":
    main()

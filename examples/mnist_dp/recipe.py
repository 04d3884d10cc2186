"""The most accurate private classifier here: a linear model on fixed features, which use no data."""

import argparse
import sys

import torch
from features import features
from torch.utils.data import TensorDataset

import feddl_torch as fdl

DATASETS = {"mnist": fdl.datasets.mnist, "fashion-mnist": fdl.datasets.fashion_mnist}
ROUNDS = 100


def load(dataset, data_dir, *, validate=False):
    """Features to train on and to score on. To `validate`, the latter are a sixth of the training set."""
    train, held_out = (part.tensors for part in DATASETS[dataset](data_dir))
    if validate:
        order = torch.randperm(len(train[0]), generator=torch.Generator().manual_seed(0))
        train, held_out = ([tensor[rows] for tensor in train] for rows in order.tensor_split([len(order) * 5 // 6]))
    # Slant and size say nothing about a digit, but much about a garment.
    return [TensorDataset(features(x, straighten=dataset == "mnist"), y) for x, y in (train, held_out)]


def make_session(train, epsilon, *, level="client", hosvd=None, **options):
    """Each round uses a fifth of the data: that share of the clients of 10 examples, or of one client's records."""
    model = torch.nn.Linear(train.tensors[0].shape[1], 10, bias=False)
    torch.nn.init.zeros_(model.weight)

    # The norm is so small that all but the well-classified are clipped, and the server's rate sets the step.
    budget = {"clip_norm": 0.1, "epsilon": epsilon, "delta": 1e-5, "accountant": "pld"}
    if level == "client":
        privacy = fdl.CentralDP(hosvd=hosvd, **budget)
        clients = fdl.partition(train, clients=len(train) // 10)
        trainer, cohort, step = fdl.ClientTrainer(lr=10.0, batch_size=10), len(clients) // 5, 60
    else:
        privacy = fdl.RecordDP(**budget)
        clients = [train]
        trainer, cohort, step = fdl.ClientTrainer(lr=1.0, batch_size=len(train) // 5, max_steps=1), 1, 600

    return fdl.Session(
        model,
        trainer,
        clients,
        rounds=ROUNDS,
        clients_per_round=cohort,
        privacy=privacy,
        # Less noise allows longer steps.
        server_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=step * epsilon**0.75, momentum=0.75),
        server_schedule=fdl.Schedule(rounds=ROUNDS, warmup=30, cooldown=0),
        average_decay=0.9,
        **options,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--dataset", choices=DATASETS, default="mnist")
    add("--data-dir", default="data", help="where the data set is kept or downloaded (default: data)")
    add("--epsilon", type=float, default=2.0, help="the privacy budget (default: 2)")
    add("--level", choices=["client", "record"], default="client", help="what epsilon protects (default: client)")
    add("--validate", action="store_true", help="for tuning: score on held-out training data, not on the test set")
    add("--output", help="the folder for the results (default: a new one in ./runs)")
    args = parser.parse_args()
    if not 0 < args.epsilon <= 100:
        sys.exit(f"Error: --epsilon must be above 0 and at most 100, not {args.epsilon:g}")

    print("Computing features...", file=sys.stderr)
    train, held_out = load(args.dataset, args.data_dir, validate=args.validate)
    session = make_session(train, args.epsilon, level=args.level, test_data=held_out, eval_every=10, progress=True)
    folder = fdl.results_folder(args.output)
    history = session.run()
    print(f"{'Validation' if args.validate else 'Test'} accuracy: {history[-1].metrics['accuracy']:.2%}")
    print(session.privacy_report())
    print("Saved", ", ".join(map(str, fdl.save_results(session, folder))))


if __name__ == "__main__":
    try:
        main()
    except (fdl.FedDLError, OSError) as error:
        sys.exit(f"Error: {error}")

"""Five hospitals train a tumour classifier together, and protect each patient with record-level DP."""

import argparse
import statistics
import sys

import torch
import torch.nn.functional as F
from sklearn.datasets import load_breast_cancer
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import train_test_split
from torch.utils.data import Subset, TensorDataset

import feddl_torch as fdl

SITE_SIZES = (240, 150, 90, 54, 35)
# Fixed before any patient is read. A mean or a deviation of the sites' rows would leak outside epsilon.
PUBLIC_RANGES = {
    "radius": (5, 25),
    "texture": (10, 40),
    "perimeter": (40, 160),
    "area": (0, 2000),
    "smoothness": (0.05, 0.2),
    "compactness": (0, 0.5),
    "concavity": (0, 0.5),
    "concave points": (0, 0.2),
    "symmetry": (0.1, 0.4),
    "fractal dimension": (0.04, 0.12),
}


class TumourTrainer(fdl.ClientTrainer):
    def loss(self, model, batch):
        features, malignant = batch
        return F.binary_cross_entropy_with_logits(model(features)[:, 0], malignant)

    def evaluate(self, model, data):
        scored = [(model(features)[:, 0], malignant) for features, malignant in self.batches(data)]
        scores, malignant = (torch.cat(column).cpu() for column in zip(*scored, strict=True))
        return {"auroc": roc_auc_score(malignant, scores)}


def patients():
    """Each measurement's mean and worst value in a sample, with its public range mapped to -1 to 1."""
    table = load_breast_cancer()
    columns = dict(zip(table.feature_names, torch.tensor(table.data, dtype=torch.float32).T, strict=True))
    features = [
        (2 * (columns[f"{kind} {name}"] - low) / (high - low) - 1).clamp(-1, 1)
        for kind in ("mean", "worst")
        for name, (low, high) in PUBLIC_RANGES.items()
    ]
    return TensorDataset(torch.stack(features, dim=1), torch.tensor(table.target == 0, dtype=torch.float32))


def sites(data, seed):
    """Each site's training rows and held-out rows. Every part has both diagnoses, which AUROC needs."""
    labels, rest = data.tensors[1].numpy(), list(range(len(data)))
    for size in SITE_SIZES:
        own = rest
        if size < len(rest):
            own, rest = train_test_split(rest, train_size=size, stratify=labels[rest], random_state=seed)
        parts = train_test_split(own, test_size=0.35, stratify=labels[own], random_state=seed)
        yield [Subset(data, part) for part in parts]


def trained(clients, held_out, epsilon):
    model = torch.nn.Linear(2 * len(PUBLIC_RANGES), 1)
    torch.nn.init.zeros_(model.weight)
    session = fdl.Session(
        model,
        TumourTrainer(lr=0.5, batch_size=32, max_steps=2, epochs=2),
        clients,
        rounds=10,
        privacy=None if epsilon is None else fdl.RecordDP(clip_norm=1.0, epsilon=epsilon),
        validation_clients=held_out,
        eval_every=10,
        progress=False,
    )
    return session, [metrics["auroc"] for metrics in session.run()[-1].client_metrics.values()]


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--epsilon", type=float, default=1.0, help="each patient's budget in one run (default: 1)")
    parser.add_argument("--repeats", type=int, default=20, help="random splits to average over (default: 20)")
    args = parser.parse_args()
    if args.repeats < 1:
        sys.exit("Error: --repeats must be at least 1")

    data, results = patients(), {"together, DP": [], "alone, DP": [], "alone, no DP": []}
    for seed in range(args.repeats):
        clients, held_out = zip(*sites(data, seed), strict=True)
        session, together = trained(clients, held_out, args.epsilon)
        results["together, DP"].append(together)
        for name, epsilon in (("alone, DP", args.epsilon), ("alone, no DP", None)):
            pairs = zip(clients, held_out, strict=True)
            results[name].append([trained([own], [test], epsilon)[1][0] for own, test in pairs])

    print(f"AUROC on each site's held-out patients, as the mean of {args.repeats} splits")
    print("site  patients", *(f"{name:>13}" for name in results))
    for site, size in enumerate(SITE_SIZES):
        means = (statistics.mean(run[site] for run in runs) for runs in results.values())
        print(f"{site:>4}  {size:>8}", *(f"{mean:>13.3f}" for mean in means))
    print(f"\nThe last run together. Each run spends its own epsilon.\n{session.privacy_report()}")


if __name__ == "__main__":
    try:
        main()
    except fdl.FedDLError as error:
        sys.exit(f"Error: {error}")

"""Test accuracy on all of MNIST under each privacy mode, at epsilon 3 and delta 1e-5."""

import math
import warnings
from functools import partial

import torch
from measuring import accuracy_options, publish_accuracy

import feddl_torch as fdl

BUDGET = {"epsilon": 3.0, "delta": 1e-5}
# The integers are the same with masks and without.
UNMASKED = fdl.SecureAggregation(masks=False)


def linear():
    model = torch.nn.Sequential(torch.nn.AvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(196, 10))
    torch.nn.init.zeros_(model[2].weight)
    return model


def devices(train, privacy, rounds=200, model=fdl.models.mnist_cnn, **options):
    """6,000 clients of 10 digits, 300 a round."""
    trainer, clients = fdl.ClientTrainer(lr=2.0, batch_size=10), fdl.partition(train, 6000)
    return fdl.Session(model(), trainer, clients, rounds=rounds, clients_per_round=300, privacy=privacy, **options)


def distributed(train):
    return devices(train, fdl.DistributedDP(clip_norm=0.3, **BUDGET), secure_aggregation=UNMASKED)


def central_with_distributed_variance(train):
    """All 300 clients add a share of the noise, though fewer would do for the guarantee."""
    terms = UNMASKED.terms(300)
    honest_std = distributed(train).privacy_report().noise_std
    std = honest_std * math.sqrt(300 / (terms.min_survivors - terms.colluders)) / 300
    return devices(train, fdl.CentralDP(clip_norm=0.3, noise_std=std, delta=1e-5, sampling="rotate"))


def dp_fedavg(train, model):
    privacy = fdl.LocalDP(clip_norm=0.1, adjacency="zero", **BUDGET)
    return devices(train, privacy, rounds=20, model=model, secure_aggregation=UNMASKED)


def sites(train, count):
    """One epoch a round. The learning rate falls over the last 24, and weight decay forgets old noise."""
    trainer = fdl.ClientTrainer(
        lr=lambda round: 0.1 * min(1, (41 - round) / 24), momentum=0.9, weight_decay=5e-4, batch_size=512
    )
    privacy = fdl.RecordDP(clip_norm=1.0, **BUDGET)
    return fdl.Session(fdl.models.mnist_cnn(), trainer, fdl.partition(train, count), rounds=40, privacy=privacy)


SETTINGS = {
    "CentralDP": lambda train: devices(train, fdl.CentralDP(clip_norm=1.0, **BUDGET)),
    "CentralDP, rotation": lambda train: devices(train, fdl.CentralDP(clip_norm=0.3, sampling="rotate", **BUDGET)),
    "DistributedDP": distributed,
    "Central noise of DistributedDP's variance": central_with_distributed_variance,
    "LocalDP": lambda train: devices(train, fdl.LocalDP(clip_norm=0.1, **BUDGET), rounds=20),
    "DP-FedAvg recipe": lambda train: dp_fedavg(train, fdl.models.mnist_cnn),
    "DP-FedAvg recipe, linear model": lambda train: dp_fedavg(train, linear),
    "RecordDP, 1 client": lambda train: sites(train, 1),
    "RecordDP, 5 clients": lambda train: sites(train, 5),
}


def accuracy(setting, train, test):
    session = setting(train)
    session.run()
    return 100 * session.evaluate(test)["accuracy"], session.epsilon


def main():
    args = accuracy_options(__doc__)
    warnings.filterwarnings("ignore", "The model is unlikely to learn")
    train, test = fdl.datasets.mnist(args.data_dir)
    publish_accuracy({name: partial(accuracy, setting, train, test) for name, setting in SETTINGS.items()}, args)


if __name__ == "__main__":
    main()

"""What each way to more accuracy gains on MNIST, at epsilon 2 unless a setting gives another."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from measuring import accuracy_options, publish_accuracy
from torch import nn

import feddl_torch as fdl

ROUNDS = 100
BUDGET = {"epsilon": 2.0, "delta": 1e-5}


def zero_linear():
    layer = nn.Linear(784, 10)
    for parameter in layer.parameters():
        nn.init.zeros_(parameter)
    return nn.Sequential(nn.Flatten(), layer)


def mlp():
    return nn.Sequential(nn.Flatten(), nn.Linear(784, 32), nn.ReLU(), nn.Linear(32, 10))


class Job(NamedTuple):
    trainer: fdl.ClientTrainer
    clients: int
    options: dict
    model: Callable = fdl.models.mnist_cnn
    on_sample: bool = False


def devices(clip_norm, lr=2.0, session=None, **privacy):
    """6,000 clients of 10 digits, 200 a round."""
    privacy = fdl.CentralDP(clip_norm=clip_norm, **BUDGET | privacy)
    options = {"rounds": ROUNDS, "clients_per_round": 200, "privacy": privacy, **(session or {})}
    return Job(fdl.ClientTrainer(lr=lr, batch_size=10), 6000, options)


def sample(clip_norm, model=fdl.models.mnist_cnn, **settings):
    """The README's job: 2,000 clients of 5 digits from the bundled sample."""
    return devices(clip_norm, **settings)._replace(clients=2000, model=model, on_sample=True)


def sites(clip_norm):
    """Two sites, which take five steps of DP-SGD a round."""
    options = {"rounds": 60, "privacy": fdl.RecordDP(clip_norm=clip_norm, **BUDGET)}
    return Job(fdl.ClientTrainer(lr=0.3, batch_size=256, max_steps=5), 2, options)


def clipping(name, job, middle):
    """Three fixed norms, and the adaptive one from 100 times above and below the middle one."""
    fixed = {f"fixed at {norm:g}": norm for norm in (middle / 2, middle, middle * 2)}
    auto = {f"auto from {start:g}": fdl.AutoClip(start=start) for start in (middle * 100, middle / 100)}
    return {f"clipping, {name}: {label}": job(norm) for label, norm in (fixed | auto).items()}


MOMENTUM = {"server_optimizer": partial(torch.optim.SGD, lr=1.0, momentum=0.9)}
SETTINGS = {
    **clipping("lr 0.5", partial(devices, lr=0.5), 1),
    **clipping("lr 2", devices, 2),
    "clipping, lr 2: the median with no ceiling": devices(fdl.AutoClip(quantile=0.5, max_noise=None)),
    **clipping("records", sites, 5),
    **clipping("README", partial(sample, epsilon=4.0), 1),
    **clipping("CNN at epsilon 8", partial(sample, lr=0.1, epsilon=8.0), 0.5),
    **clipping("MLP", partial(sample, model=mlp, epsilon=1.0), 0.25),
    **clipping("MLP with momentum", partial(sample, model=mlp, lr=0.5, session=MOMENTUM), 0.05),
    **clipping("linear", partial(sample, model=zero_linear, epsilon=1.0), 0.25),
    **{f"rotation: correlated, norm {norm}": devices(norm, correlated=fdl.BLT()) for norm in (0.5, 1, 2)},
    **{f"rotation: independent, norm {norm}": devices(norm, sampling="rotate") for norm in (0.25, 0.5, 1)},
    "Poisson: plain": devices(2),
    "Poisson: pld": devices(2, accountant="pld"),
    "Poisson: average": devices(2, session={"average_decay": 0.9}),
    "Poisson: schedule": devices(2, session={"server_schedule": fdl.Schedule(rounds=ROUNDS, cooldown=50)}),
    "Poisson: private loss": devices(2, train_loss=fdl.PrivateMean(high=3.0)),
}


def accuracy(job, mnist):
    train, test = fdl.datasets.mnist_sample() if job.on_sample else mnist
    session = fdl.Session(job.model(), job.trainer, fdl.partition(train, job.clients), **job.options)
    session.run()
    return 100 * session.evaluate(test)["accuracy"], session.epsilon


def main():
    args = accuracy_options(__doc__)
    mnist = fdl.datasets.mnist(args.data_dir)
    publish_accuracy({name: partial(accuracy, job, mnist) for name, job in SETTINGS.items()}, args)


if __name__ == "__main__":
    main()

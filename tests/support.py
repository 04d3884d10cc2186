"""Small models and clients whose results can be worked out by hand."""

import logging
import os
import socket
import sys
from unittest import mock

import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

import feddl_torch as fdl
from feddl_torch.privacy.accounting import ORDERS

LOOPBACK = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0", "OMP_NUM_THREADS": "1"}

# Tiny populations and heavy noise are on purpose in these tests.
toy_privacy = pytest.mark.filterwarnings("ignore:Hiding a whole client", "ignore:The model is unlikely to learn")


class Unguarded(logging.Filter):
    """Holds a `value` that clients' code can change under DP, since logging objects are never reset."""

    def __init__(self, value):
        super().__init__()
        self.value = value


class Point(nn.Module):
    """One vector of weights, at first zero."""

    def __init__(self, size=2, dtype=torch.float32):
        super().__init__()
        self.w = nn.Parameter(torch.zeros(size, dtype=dtype))


class Push(fdl.ClientTrainer):
    """With lr=1, each step adds the batch's mean row to a Point."""

    def loss(self, model, batch):
        return -(batch[0] * model.w).sum(1).mean()


def pushing(row, examples=1):
    """A client whose update under `Push(lr=1)` is `row`."""
    return TensorDataset(torch.tensor([row], dtype=torch.float32).repeat(examples, 1))


def push_session(clients, *, model=None, trainer=None, rounds=1, **options):
    return fdl.Session(model or Point(), trainer or Push(lr=1.0, batch_size=None), clients, rounds=rounds, **options)


def labelled(sizes, shape=(6,), classes=3):
    return [TensorDataset(torch.randn(size, *shape), torch.randint(classes, (size,))) for size in sizes]


def mlp(inputs=6, width=24, classes=3):
    return nn.Sequential(nn.Linear(inputs, width), nn.Tanh(), nn.Linear(width, classes))


def flat(model):
    return torch.cat([parameter.detach().flatten() for parameter in model.parameters()]).cpu()


def close(found, expected, tolerance=1e-5):
    expected = torch.as_tensor(expected, dtype=torch.float64).cpu()
    torch.testing.assert_close(found.detach().cpu().double(), expected, rtol=tolerance, atol=tolerance)


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return str(server.getsockname()[1])


def import_opacus():
    with mock.patch.object(logging, "basicConfig"):
        import opacus
    return opacus


def gaussian_epsilon(multiplier, rate, steps):
    """By Opacus's own accountant, at a delta of 1e-5."""
    accountant = import_opacus().accountants.RDPAccountant()
    accountant.history = [(multiplier, rate, steps)]
    return accountant.get_epsilon(1e-5, alphas=[order for order in ORDERS if order <= 64])

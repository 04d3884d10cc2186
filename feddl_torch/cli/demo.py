"""`feddl demo`."""

from pathlib import Path
from typing import Annotated

import torch
from typer import Option

from feddl_torch import datasets, models
from feddl_torch.data.partition import partition
from feddl_torch.privacy.settings import CentralDP
from feddl_torch.report.results import results_folder, save_results
from feddl_torch.session import Session
from feddl_torch.trainer import ClientTrainer


def demo(
    rounds: Annotated[int, Option(help="Rounds of training.")] = 100,
    epsilon: Annotated[float, Option(help="The privacy budget of the whole run.")] = 4.0,
    device: Annotated[str, Option(help="cpu, cuda or cuda:N.")] = "cpu",
    output: Annotated[Path | None, Option(help="The folder for the results. By default a new one in ./runs.")] = None,
) -> None:
    """Train a digit classifier on 2,000 clients, with client-level DP. Nothing is downloaded."""
    train, test = datasets.mnist_sample()
    session = Session(
        models.mnist_cnn(),
        ClientTrainer(lr=2.0, batch_size=10),
        partition(train, clients=2000),
        rounds=rounds,
        clients_per_round=300,
        privacy=CentralDP(clip_norm=0.35, epsilon=epsilon),
        server_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1.0, momentum=0.75),
        test_data=test,
        device=device,
        distributed=False,
        progress=True,
    )
    folder = results_folder(output)
    history = session.run()
    print(f"Test accuracy: {history[-1].metrics['accuracy']:.2%}\n{session.privacy_report()}")
    print("Saved", ", ".join(map(str, save_results(session, folder))))

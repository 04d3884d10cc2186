"""One round of each job, written for each contender. A function here returns the call that is timed.

Run as a program, this is one worker of `compare.py`. Peers are imported only in their own environment.
"""

import asyncio
import gc
import json
import sys
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import torch
import torch.nn.functional as F
from masking import feddl_masking, flower_masking
from measuring import milliseconds, peak_megabytes
from torch import Tensor, nn
from torch.utils.data import DataLoader, Subset, TensorDataset, default_collate
from workloads import (
    AGGREGATIONS,
    BATCH_SIZE,
    DP_SGD,
    DP_SGD_BATCH,
    DP_SGD_EXAMPLES,
    GPU_AGGREGATIONS,
    SECURE_ROUNDS,
    SIMULATIONS,
    Workload,
    digits,
    pad_texts,
    random_clients,
    random_updates,
    stacked,
)

import feddl_torch as fdl
from feddl_torch.keystream import Keystream
from feddl_torch.privacy.noise import add_gaussian_noise

LR = 0.01
NOISE = 0.01
PRIVACY = fdl.CentralDP(clip_norm=1.0, noise_multiplier=NOISE)


class AdamTrainer(fdl.ClientTrainer):
    def optimizer(self, parameters):
        return torch.optim.Adam(parameters, lr=self.lr)


class LoopTrainer(fdl.ClientTrainer):
    def train(self, model, data):
        optimizer = torch.optim.SGD(model.parameters(), lr=self.lr)
        for inputs, labels in self.batches(data):
            optimizer.zero_grad()
            F.cross_entropy(model(inputs), labels).backward()
            optimizer.step()


class PaddingTrainer(fdl.ClientTrainer):
    def collate(self, examples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
        return pad_texts(examples)


def get_trainer_class(workload: Workload) -> type[fdl.ClientTrainer]:
    if workload.padded_text:
        return PaddingTrainer
    return AdamTrainer if workload.adam else LoopTrainer if workload.custom_loop else fdl.ClientTrainer


def feddl_simulation(workload, device, **options):
    session = fdl.Session(
        workload.model(),
        get_trainer_class(workload)(lr=workload.lr, batch_size=BATCH_SIZE),
        workload.clients(),
        rounds=10**6,
        clients_per_round=workload.cohort,
        privacy=fdl.CentralDP(clip_norm=workload.clip_norm, noise_multiplier=NOISE),
        device=device,
        **options,
    )
    return session.step


def feddl_aggregation(model, updates, privacy=PRIVACY):
    aggregator = fdl.Aggregator(model, privacy=privacy, clients_per_round=len(updates))

    def work():
        for update in updates:
            aggregator.add(update)
        aggregator.step()

    return work


def stacked_aggregation(model, stack, privacy=PRIVACY):
    weights = [1.0] * len(next(iter(stack.values())))
    aggregator = fdl.Aggregator(model, privacy=privacy, clients_per_round=len(weights))

    def work():
        aggregator.add_stacked(stack, weights)
        aggregator.step()

    return work


def feddl_dp_sgd(model):
    trainer, privacy = fdl.ClientTrainer(lr=LR, batch_size=DP_SGD_BATCH), fdl.RecordDP(clip_norm=1, noise_multiplier=1)
    return fdl.Session(model, trainer, [Subset(digits(), range(DP_SGD_EXAMPLES))], rounds=10**6, privacy=privacy).step


def opacus_dp_sgd(model, mode, through_loader=False):
    """Its noise is not secure. It is quickest when its Poisson batches are gathered without the DataLoader."""
    from opacus import PrivacyEngine

    device = next(model.parameters()).device
    images, labels = (tensor.to(device) for tensor in digits()[:DP_SGD_EXAMPLES])
    criterion = torch.nn.CrossEntropyLoss()
    model, optimizer, *wrapped, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), lr=LR),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(images, labels), batch_size=DP_SGD_BATCH),
        noise_multiplier=1,
        max_grad_norm=1,
        grad_sample_mode=mode,
    )
    loss = wrapped[0] if wrapped else criterion

    def gathered():
        for positions in loader.batch_sampler:
            batch = torch.tensor(positions, device=device)
            yield images.index_select(0, batch), labels.index_select(0, batch)

    def work():
        for inputs, targets in loader if through_loader else gathered():
            optimizer.zero_grad()
            loss(model(inputs), targets).backward()
            optimizer.step()

    return work


def floor_dp_sgd(model):
    """Ordinary SGD on as many examples, with secure noise and no clipping."""
    device = next(model.parameters()).device
    images, labels = (tensor.to(device) for tensor in digits()[:DP_SGD_EXAMPLES])
    optimizer, stream = torch.optim.SGD(model.parameters(), lr=LR), Keystream.for_entry(None, "noise", 0)

    def work():
        for batch in torch.randperm(DP_SGD_EXAMPLES, device=device).split(DP_SGD_BATCH):
            optimizer.zero_grad()
            F.cross_entropy(model(images.index_select(0, batch)), labels.index_select(0, batch)).backward()
            for parameter in model.parameters():
                add_gaussian_noise(parameter.grad.view(-1), stream, std=1 / DP_SGD_BATCH)
            optimizer.step()

    return work


def secure_round(mode):
    """All that 100 clients and the server do, training included, for 1,001,000 parameters and 10% dropout."""
    return fdl.Session(
        torch.nn.Linear(1000, 1000),
        fdl.ClientTrainer(lr=LR, batch_size=BATCH_SIZE),
        random_clients(100, lambda each: torch.randn(each, 1000), each=BATCH_SIZE),
        rounds=10**6,
        privacy=mode and mode(clip_norm=1.0, noise_multiplier=1.0),
        secure_aggregation=fdl.SecureAggregation(),
        dropout_rate=0.1,
        seed=0,
    ).step


def has_transforms(data) -> bool:
    while isinstance(data, Subset):
        data = data.dataset
    return not isinstance(data, (TensorDataset, list))


def read_columns(data, device: torch.device) -> tuple[Tensor, ...]:
    """All inputs and labels of one client, on `device`."""
    if isinstance(data, TensorDataset):
        return tuple(tensor.to(device) for tensor in data.tensors)
    return tuple(tensor.to(device) for tensor in default_collate([data[index] for index in range(len(data))]))


def make_padded_batches(examples: list, batch_size: int, device: torch.device) -> list[dict[str, Tensor]]:
    batches = (pad_texts(examples[start : start + batch_size]) for start in range(0, len(examples), batch_size))
    return [{name: tensor.to(device) for name, tensor in batch.items()} for batch in batches]


def compute_loss(module: nn.Module, *columns: Tensor, **fields: Tensor) -> Tensor:
    """The loss of a Hugging Face batch in `fields`, or of the inputs and labels in `columns`."""
    return module(**fields).loss if fields else F.cross_entropy(module(columns[0]), columns[1].long())


def pfl_parts(module, optimizer=torch.optim.SGD, clip_norm=1.0):
    from pfl.model.pytorch import PyTorchModel
    from pfl.privacy import CentrallyAppliedPrivacyMechanism, GaussianMechanism

    module.train()
    module.loss = partial(compute_loss, module)
    module.metrics = lambda *columns, **fields: {}
    model = PyTorchModel(module, optimizer, torch.optim.SGD(module.parameters(), lr=1.0))
    return model, CentrallyAppliedPrivacyMechanism(GaussianMechanism(clip_norm, NOISE))


def make_pfl_loader(workload: Workload, clients: list, device: torch.device) -> Callable:
    """A function from a client's index to its pfl data set.

    Data without transforms is batched, padded and moved to `device` once, outside the timed rounds.
    """
    from pfl.data.dataset import Dataset

    class PaddedTexts(Dataset):
        def __init__(self, examples: list) -> None:
            super().__init__((torch.empty(len(examples)),))
            self.padded_batches = make_padded_batches(examples, BATCH_SIZE, device)

        def iter(self, batch_size: int | None) -> Iterator[dict[str, Tensor]]:
            return iter(self.padded_batches)

    if has_transforms(clients[0]):
        return lambda index: Dataset(read_columns(clients[index], device))
    if workload.padded_text:
        return [PaddedTexts(examples) for examples in clients].__getitem__
    datasets = [Dataset(read_columns(data, device)) for data in clients]
    for dataset in datasets:
        # Fills pfl's cache of batch slices.
        next(dataset.iter(BATCH_SIZE))
    return datasets.__getitem__


def pfl_simulation(workload, device):
    from pfl.aggregate.simulate import SimulatedBackend
    from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
    from pfl.callback.base import TrainingProcessCallback
    from pfl.data import FederatedDataset, get_user_sampler
    from pfl.hyperparam import NNTrainHyperParams
    from pfl.metrics import Metrics

    class OneRound(TrainingProcessCallback):
        def after_central_iteration(self, *args, **kwargs):
            return True, Metrics()

    # pfl expects asyncio to make a loop on demand, which it does not.
    asyncio.set_event_loop(asyncio.new_event_loop())
    optimizer = torch.optim.Adam if workload.adam else torch.optim.SGD
    model, mechanism = pfl_parts(workload.model(), optimizer, workload.clip_norm)
    clients = workload.clients()
    users = list(range(len(clients)))
    # The sizes let pfl balance its workers.
    sizes = {user: len(clients[user]) for user in users}
    load_client = make_pfl_loader(workload, clients, device)
    data = FederatedDataset(load_client, get_user_sampler("minimize_reuse", users), sizes)
    return partial(
        FederatedAveraging().run,
        # It evaluates only in the first round, which is a warm-up.
        NNAlgorithmParams(10**6, 10**6, train_cohort_size=workload.cohort or len(users), val_cohort_size=None),
        SimulatedBackend(data, data, [mechanism]),
        model,
        NNTrainHyperParams(local_batch_size=BATCH_SIZE, local_num_epochs=1, local_learning_rate=workload.lr),
        callbacks=[OneRound()],
        send_metrics_to_platform=False,
    )


def pfl_aggregation(module, updates):
    from pfl.aggregate.base import SumAggregator
    from pfl.stats import MappedVectorStatistics

    model, central = pfl_parts(module)
    mechanism, aggregator = central.underlying_mechanism, SumAggregator()

    def work():
        total = None
        for update in updates:
            clipped, _ = mechanism.constrain_sensitivity(MappedVectorStatistics(dict(update)))
            total = aggregator.accumulate(accumulated=total, user_stats=clipped)
        total, _ = mechanism.add_noise(total, cohort_size=len(updates))
        total.average()
        model.apply_model_update(total)

    return work


def flower_aggregation(model, updates):
    """Flower's functions on plain arrays, without its serialisation and without starting anything."""
    from flwr.server.strategy.aggregate import aggregate
    from flwr.supercore.differential_privacy import add_gaussian_noise_inplace, clip_inputs_inplace

    weights = [parameter.detach().numpy() for parameter in model.parameters()]
    arrays = [[tensor.numpy() for tensor in update.values()] for update in updates]

    def work():
        for update in arrays:
            clip_inputs_inplace(update, 1.0)
        mean = aggregate([(update, 1) for update in arrays])
        add_gaussian_noise_inplace(mean, NOISE / len(arrays))
        for weight, change in zip(weights, mean, strict=True):
            weight += change

    return work


def floor_simulation(workload, device):
    """One ordinary forward and backward pass over a round's examples, in batches of 250."""
    model, clients = workload.model().to(device).train(), workload.clients()[: workload.cohort]
    if workload.padded_text:
        batches = make_padded_batches([example for data in clients for example in data], 250, device)
        losses = [partial(compute_loss, model, **batch) for batch in batches]
    else:
        columns = zip(*(read_columns(data, device) for data in clients), strict=True)
        batches = zip(*(torch.cat(column).split(250) for column in columns), strict=True)
        losses = [partial(compute_loss, model, *batch) for batch in batches]

    def work():
        for loss in losses:
            loss().backward()

    return work


def floor_aggregation(model, updates):
    """One read of the input."""
    return torch.cat([tensor.flatten() for update in updates for tensor in update.values()]).sum


def prepare(contender, job, device):
    torch.manual_seed(0)
    if job in SIMULATIONS:
        sequential = partial(feddl_simulation, engine="sequential")
        simulations = {
            "feddl": feddl_simulation,
            "sequential": sequential,
            "pfl": pfl_simulation,
            "floor": floor_simulation,
        }
        return simulations[contender](SIMULATIONS[job], device)
    if job in DP_SGD:
        model = DP_SGD[job]().to(device)
        loaded = partial(opacus_dp_sgd, mode="ghost", through_loader=True)
        others = {"feddl": feddl_dp_sgd, "floor": floor_dp_sgd, "loader": loaded}
        return others.get(contender, partial(opacus_dp_sgd, mode=contender))(model)
    if job in SECURE_ROUNDS:
        return secure_round(SECURE_ROUNDS[job])
    if job == "Masking":
        return flower_masking() if contender == "flower" else feddl_masking(contender)
    make_model, cohort = (AGGREGATIONS | GPU_AGGREGATIONS)[job]
    model = make_model().to(device)
    aggregations = {
        "feddl": feddl_aggregation,
        "stacked": lambda model, updates: stacked_aggregation(model, stacked(updates)),
        "pfl": pfl_aggregation,
        "flower": flower_aggregation,
        "floor": floor_aggregation,
    }
    return aggregations[contender](model, random_updates(model, cohort, device))


def serve(device):
    """Answer one JSON command a line, with one line."""
    warnings.simplefilter("ignore")
    replies, sys.stdout = sys.stdout, sys.stderr
    work = None
    for line in sys.stdin:
        command, *arguments = json.loads(line)
        answer = None
        if command == "prepare":
            work = None
            # Otherwise the next sampler that pfl forks would finalize the previous job's.
            gc.collect()
            work = prepare(*arguments, device)
        else:
            answer = {"time": milliseconds, "memory": peak_megabytes}[command](work, device)
        print(json.dumps(answer), file=replies, flush=True)


if __name__ == "__main__":
    serve(torch.device(sys.argv[1]))

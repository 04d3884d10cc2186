"""The models and jobs that the benchmarks time. A simulation is one local epoch in batches of 10, under central DP."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import Subset, TensorDataset

import feddl_torch as fdl

BATCH_SIZE = 10
VOCABULARY_SIZE = 2000


def mlp():
    return nn.Sequential(
        nn.Flatten(), nn.Linear(784, 200), nn.ReLU(), nn.Linear(200, 200), nn.ReLU(), nn.Linear(200, 10)
    )


def resnet18(classes=1000):
    import torchvision

    return fdl.fix_batchnorm(torchvision.models.resnet18(num_classes=classes))


MODELS = {"cnn": fdl.models.mnist_cnn, "mlp": mlp, "resnet18": resnet18}


def build_cifar_cnn() -> nn.Module:
    """The model of pfl's CIFAR-10 benchmark."""
    return nn.Sequential(
        *(nn.Conv2d(3, 32, 3), nn.ReLU(), nn.Conv2d(32, 64, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Dropout(0.25)),
        *(nn.Flatten(), nn.Linear(12_544, 128), nn.ReLU(), nn.Dropout(0.5), nn.Linear(128, 10)),
    )


class ResidualBlock(nn.Module):
    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.layers = nn.Sequential(
            *(nn.Conv2d(channel_count, channel_count, 3, padding=1), nn.GroupNorm(4, channel_count), nn.ReLU()),
            *(nn.Conv2d(channel_count, channel_count, 3, padding=1), nn.GroupNorm(4, channel_count)),
        )

    def forward(self, inputs: Tensor) -> Tensor:
        return torch.relu(inputs + self.layers(inputs))


def build_residual_cnn() -> nn.Module:
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 3, stride=2, padding=1), nn.GroupNorm(4, 16), nn.ReLU(), ResidualBlock(16)),
        *(nn.Conv2d(16, 32, 3, stride=2, padding=1), nn.GroupNorm(4, 32), nn.ReLU(), ResidualBlock(32)),
        *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(32, 10)),
    )


class TextClassifier(nn.Module):
    def __init__(self, vocabulary, width, encoder):
        super().__init__()
        self.table, self.encoder, self.head = (
            nn.Embedding(vocabulary, width, padding_idx=0),
            encoder,
            nn.Linear(width, 10),
        )

    def forward(self, tokens):
        return self.head(self.encoder(self.table(tokens)).mean(1))


def build_transformer(layer_count: int) -> nn.Module:
    layers = (
        nn.TransformerEncoderLayer(64, nhead=4, dim_feedforward=128, batch_first=True) for _ in range(layer_count)
    )
    return TextClassifier(VOCABULARY_SIZE, 64, nn.Sequential(*layers))


def build_lora_bert() -> nn.Module:
    """A small BERT classifier with random weights, of which only rank-4 adapters and the head train."""
    import peft
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
    config = transformers.BertConfig(vocab_size=VOCABULARY_SIZE, max_position_embeddings=64, num_labels=10, **sizes)
    adapters = peft.LoraConfig(task_type="SEQ_CLS", r=4, target_modules=["query", "value"])
    return peft.get_peft_model(transformers.BertForSequenceClassification(config), adapters)


class Recurrent(nn.LSTM):
    def forward(self, inputs):
        return super().forward(inputs)[0]


class LoraLanguageModel(nn.Module):
    """A small GPT-2 with random weights, of which only rank-4 adapters train."""

    def __init__(self):
        import peft
        import transformers

        super().__init__()
        sizes = {"vocab_size": 1000, "n_embd": 128, "n_layer": 2, "n_head": 4, "bos_token_id": 0, "eos_token_id": 0}
        config = transformers.GPT2Config(**sizes, use_cache=False)
        adapters = peft.LoraConfig(r=4, target_modules=["c_attn"], fan_in_fan_out=True)
        self.model = peft.get_peft_model(transformers.GPT2LMHeadModel(config), adapters)

    def forward(self, tokens):
        return self.model(input_ids=tokens).logits[:, -1]


@functools.cache
def digits():
    """60,000 digits, as in MNIST: the bundled 10,000 six times over."""
    return TensorDataset(*(torch.cat([tensor] * 6) for tensor in fdl.datasets.mnist_sample()[0].tensors))


def equal_digits(clients, each):
    return fdl.partition(Subset(digits(), range(clients * each)), clients)


def make_separate_digits(sizes: Iterable[int]) -> list[TensorDataset]:
    """One `TensorDataset` with its own storage for each client, as with one file per client."""
    sizes = list(sizes)
    chunks = zip(*(tensor.split(sizes) for tensor in digits()[: sum(sizes)]), strict=True)
    return [TensorDataset(images.clone(), labels.clone()) for images, labels in chunks]


def sample_unequal_sizes(client_count: int) -> list[int]:
    return np.random.default_rng(0).integers(3, 43, client_count, endpoint=True).tolist()


def sample_long_tailed_sizes(client_count: int) -> list[int]:
    """Log-normal sizes with a median of 10, from 1 to a few hundred."""
    return np.random.default_rng(0).lognormal(np.log(10), 1.3, client_count).round().clip(1).astype(int).tolist()


def make_token_clients(sizes: Iterable[int], length: int = 16) -> list[TensorDataset]:
    return [TensorDataset(torch.randint(VOCABULARY_SIZE, (size, length)), torch.randint(10, (size,))) for size in sizes]


def make_text_clients(sizes: Iterable[int]) -> list[list[dict[str, Tensor]]]:
    """Tokenized texts of 4 to 32 tokens, without padding."""

    def make_example(length: int) -> dict[str, Tensor]:
        return {"input_ids": torch.randint(1, VOCABULARY_SIZE, (length,)), "labels": torch.randint(10, ())}

    return [[make_example(length) for length in torch.randint(4, 33, (size,)).tolist()] for size in sizes]


def pad_texts(examples: list[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Pad to the batch's longest text, as Hugging Face's `DataCollatorWithPadding` does."""
    input_ids = pad_sequence([example["input_ids"] for example in examples], batch_first=True)
    labels = torch.stack([example["labels"] for example in examples])
    return {"input_ids": input_ids, "attention_mask": (input_ids != 0).long(), "labels": labels}


def unequal_digits():
    """40 clients with Dirichlet shares of 3,000 digits, held to between 1 and 600 each."""
    sizes = (np.random.default_rng(0).dirichlet([0.3] * 40) * 3000).astype(int).clip(1, 600)
    return [Subset(digits(), range(end - size, end)) for size, end in zip(sizes, sizes.cumsum(), strict=True)]


def random_clients(clients, make_inputs, each=20):
    return [TensorDataset(make_inputs(each), torch.randint(10, (each,))) for _ in range(clients)]


def texts(clients, vocabulary, length):
    return random_clients(clients, lambda each: torch.randint(vocabulary, (each, length)))


def augmented_digits():
    """torchvision's own MNIST class, which makes and transforms one PIL image at a time."""
    from torchvision import datasets, transforms

    data = datasets.MNIST.__new__(datasets.MNIST)
    images, data.targets = digits()[:2000]
    data.data, data.target_transform = (images[:, 0] * 0.3081 + 0.1307).mul(255).round().byte(), None
    data.transform = transforms.Compose([transforms.RandomCrop(28, padding=2), transforms.ToTensor()])
    return fdl.partition(data, 100)


def build_tabular_network() -> nn.Module:
    blocks = ((nn.Linear(size, 128), nn.LayerNorm(128), nn.SiLU(), nn.Dropout(0.1)) for size in (40, 128, 128))
    return nn.Sequential(*(layer for block in blocks for layer in block), nn.Linear(128, 10))


def build_sensor_network() -> nn.Module:
    first = nn.Conv1d(6, 32, 7, padding=3), nn.ReLU(), nn.MaxPool1d(2)
    return nn.Sequential(
        *first, nn.Conv1d(32, 32, 5), nn.ReLU(), nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(32, 10)
    )


class RecurrentGRU(nn.GRU):
    def forward(self, inputs):
        return super().forward(inputs)[0]


def build_convnext() -> nn.Module:
    from torchvision.models.convnext import CNBlockConfig, ConvNeXt

    return ConvNeXt([CNBlockConfig(24, 48, 1), CNBlockConfig(48, None, 2)], stochastic_depth_prob=0.1, num_classes=10)


def build_vision_transformer() -> nn.Module:
    from torchvision.models import VisionTransformer

    model = VisionTransformer(32, 8, num_layers=2, num_heads=4, hidden_dim=48, mlp_dim=96, num_classes=10)
    nn.init.normal_(model.heads.head.weight, std=0.02)
    return model


def make_random_clients(sizes: np.ndarray, *shape: int) -> list[TensorDataset]:
    return [TensorDataset(torch.randn(size, *shape), torch.randint(10, (size,))) for size in sizes.tolist()]


class Workload(NamedTuple):
    """`cohort=None` is every client in every round, so that all contenders get the same work."""

    model: Callable
    clients: Callable
    cohort: int | None = None
    adam: bool = False
    custom_loop: bool = False
    padded_text: bool = False
    lr: float = 0.01
    clip_norm: float = 1.0


cnn = fdl.models.mnist_cnn
STANDARD = {
    "CNN, 300 of 6,000 clients, 1 step": Workload(cnn, lambda: equal_digits(6000, 10), 300),
    "CNN, 100 of 1,000 clients, 6 steps": Workload(cnn, lambda: equal_digits(1000, 60), 100),
    "MLP, 300 of 6,000 clients, 1 step": Workload(mlp, lambda: equal_digits(6000, 10), 300),
    "MLP, 100 of 1,000 clients, 6 steps": Workload(mlp, lambda: equal_digits(1000, 60), 100),
}
SEPARATE = {
    "CNN, 300 of 6,000 TensorDatasets, 1 step": Workload(cnn, lambda: make_separate_digits([10] * 6000), 300),
    "CNN, 100 of 1,000 TensorDatasets, 6 steps": Workload(cnn, lambda: make_separate_digits([60] * 1000), 100),
    "MLP, 300 of 6,000 TensorDatasets, 1 step": Workload(mlp, lambda: make_separate_digits([10] * 6000), 300),
    "MLP, 100 of 1,000 TensorDatasets, 6 steps": Workload(mlp, lambda: make_separate_digits([60] * 1000), 100),
}
UNEQUAL = {
    "CNN, 120 clients of 3 to 43 examples": Workload(cnn, lambda: make_separate_digits(sample_unequal_sizes(120))),
    "Residual CNN, 120 clients of 3 to 43 examples": Workload(
        build_residual_cnn, lambda: make_separate_digits(sample_unequal_sizes(120))
    ),
    "Transformer, 80 clients of 3 to 43 examples": Workload(
        lambda: build_transformer(1), lambda: make_token_clients(sample_unequal_sizes(80))
    ),
    "CNN, 150 clients of long-tailed sizes": Workload(cnn, lambda: make_separate_digits(sample_long_tailed_sizes(150))),
    "LoRA BERT, masked text, 40 clients of 3 to 43 examples": Workload(
        build_lora_bert, lambda: make_text_clients(sample_unequal_sizes(40)), padded_text=True
    ),
}
CIFAR = {
    "CIFAR-10 CNN, 50 of 1,000 clients, 5 steps": Workload(
        build_cifar_cnn,
        lambda: random_clients(1000, lambda each: torch.randn(each, 3, 32, 32), each=50),
        50,
        lr=0.1,
        clip_norm=0.4,
    )
}
VARIED = {
    "CNN, 40 clients of 1 to 600 examples": Workload(cnn, unequal_digits),
    "CNN with Adam, 100 clients": Workload(cnn, lambda: equal_digits(100, 20), adam=True),
    "CNN with torchvision transforms, 100 clients": Workload(cnn, augmented_digits),
    "CNN with an overridden train, 100 clients": Workload(cnn, lambda: equal_digits(100, 20), custom_loop=True),
    "GroupNorm ResNet-18, 8 clients": Workload(
        lambda: resnet18(10), lambda: random_clients(8, lambda each: torch.randn(each, 3, 32, 32))
    ),
    "Transformer, 50 clients": Workload(lambda: build_transformer(2), lambda: texts(50, 2000, 16)),
    "Embedding model, 100 clients": Workload(
        lambda: TextClassifier(20_000, 64, nn.Tanh()), lambda: texts(100, 20_000, 32)
    ),
    "LSTM, 50 clients": Workload(
        lambda: TextClassifier(2000, 128, Recurrent(128, 128, batch_first=True)), lambda: texts(50, 2000, 20)
    ),
    "LoRA GPT-2, 30 clients": Workload(LoraLanguageModel, lambda: texts(30, 1000, 16)),
}
generate = np.random.default_rng
HELD_OUT = {
    "Tabular MLP, 200 clients of Zipf sizes": Workload(
        build_tabular_network, lambda: make_random_clients((3 * generate(1).zipf(1.8, 200)).clip(max=400), 40)
    ),
    "Conv1d, 60 clients of 8 or 75 examples": Workload(
        build_sensor_network, lambda: make_random_clients(generate(2).choice([8, 75], 60, p=[0.7, 0.3]), 6, 128)
    ),
    "GRU, 80 clients of geometric sizes": Workload(
        lambda: TextClassifier(VOCABULARY_SIZE, 48, RecurrentGRU(48, 48, batch_first=True)),
        lambda: make_token_clients(generate(3).geometric(1 / 18, 80).tolist(), 12),
    ),
    "ConvNeXt, 60 clients of Poisson sizes": Workload(
        build_convnext, lambda: make_random_clients(1 + generate(4).poisson(16, 60), 3, 32, 32)
    ),
    "Vision transformer, 100 clients of 1 to 15 examples": Workload(
        build_vision_transformer, lambda: make_random_clients(generate(5).integers(1, 16, 100), 3, 32, 32)
    ),
}
SIMULATIONS = STANDARD | SEPARATE | UNEQUAL | CIFAR | VARIED | HELD_OUT
AGGREGATIONS = {"32 updates of ResNet-18": (resnet18, 32), "1,000 updates of the CNN": (cnn, 1000)}
# Stacked, these take 4.7 GB in each worker.
GPU_AGGREGATIONS = {"100 updates of ResNet-18": (resnet18, 100)}
DP_SGD = {"DP-SGD, CNN": cnn, "DP-SGD, MLP": mlp}
DP_SGD_EXAMPLES, DP_SGD_BATCH = 10_240, 256
SECURE_ROUNDS = {
    "Secure round, no DP": None,
    "Secure round, CentralDP": fdl.CentralDP,
    "Secure round, LocalDP": fdl.LocalDP,
    "Secure round, DistributedDP": fdl.DistributedDP,
}


def random_updates(model, cohort, device):
    """One ordinary dict of separately allocated tensors for each client.

    On a CPU, updates repeat after 1.5 GB, which no cache holds either.
    """
    shapes = {name: parameter.shape for name, parameter in model.named_parameters() if parameter.requires_grad}
    update_bytes = 4 * sum(shape.numel() for shape in shapes.values())
    distinct = cohort if device.type == "cuda" else min(cohort, max(1, int(1.5e9 / update_bytes)))
    pool = [{name: torch.randn(shape, device=device) / 100 for name, shape in shapes.items()} for _ in range(distinct)]
    return [pool[client % distinct] for client in range(cohort)]


def stacked(updates):
    return {name: torch.stack([update[name] for update in updates]) for name in updates[0]}

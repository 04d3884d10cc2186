"""Models, data and trainers that the engine's tests share, and the functions that run them.

Model libraries are imported on first use, so that `isolation_program.py` starts quickly.
"""

import copy
import random
from collections import UserDict
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from pkgutil import resolve_name
from unittest import mock

import numpy as np
import torch
import torch.nn.functional as F
from support import mlp
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.checkpoint import checkpoint
from torch.utils.data import TensorDataset

import feddl_torch as fdl
from feddl_torch.engine.slots import Slots

EQUAL_SIZES, UNEQUAL_SIZES = (8, 8, 8), (1, 4, 6, 9)
VOCABULARY_SIZE = 40


class LambdaModule(nn.Module):
    """Its forward pass is `function(self, inputs)`."""

    def __init__(self, function, **attributes):
        super().__init__()
        self.function = function
        for name, value in attributes.items():
            setattr(self, name, value)

    def forward(self, inputs):
        return self.function(self, inputs)


class LazyClients:
    """Declares no client sizes."""

    def __init__(self, datasets):
        self.datasets = datasets

    def __len__(self):
        return len(self.datasets)

    def __getitem__(self, index):
        return self.datasets[index]


class AugmentedDataset(TensorDataset):
    def __getitem__(self, index):
        inputs, label = super().__getitem__(index)
        return inputs + torch.randn(6) * random.random() + np.random.normal(), label


def create_vectors(size, shape=(6,), dtype=torch.float32):
    return TensorDataset(torch.randn(size, *shape, dtype=dtype), torch.randint(3, (size,)))


def create_images(size):
    return create_vectors(size, (2, 8, 8))


def create_tokens(size, length=5, vocabulary_size=VOCABULARY_SIZE):
    return TensorDataset(torch.randint(vocabulary_size, (size, length)), torch.randint(3, (size,)))


def create_clients(sizes=UNEQUAL_SIZES, create_dataset=create_vectors):
    return [create_dataset(size) for size in sizes]


def create_trainer(settings=None, **attributes):
    return type("Trainer", (fdl.ClientTrainer,), attributes)(**{"batch_size": 4, **(settings or {})})


def compute_cross_entropy(model, batch, **options):
    return F.cross_entropy(model(batch[0]), batch[1], **options)


def create_scaled_trainer(get_scale):
    """Its loss is the cross-entropy times `get_scale(trainer)`."""
    return create_trainer(loss=lambda self, model, batch: compute_cross_entropy(model, batch) * get_scale(self))


def compute_updates(model, trainer, clients, engine, seed=0, **options):
    """One round's `[clients, values]` updates in order of client id, and the session."""
    results = []

    def record_updates(updates, weights):
        results.append(updates.cpu().clone())
        return updates.mean(0)

    options |= {"rounds": 1, "aggregation": record_updates, "engine": engine, "seed": seed}
    session = fdl.Session(copy.deepcopy(model), trainer, clients, **options)
    session.run()
    return results[0], session


@contextmanager
def record_steps():
    """Yields a list that receives the `Slots` of each batched step."""
    steps, run_step = [], Slots.step
    with mock.patch.object(Slots, "step", lambda slots: steps.append(slots) or run_step(slots)):
        yield steps


def assert_updates_close(actual, expected, tolerance=2e-5):
    """The bound on each row's relative error covers updates that are far smaller than `tolerance`."""
    assert expected.any()
    if tolerance < 1e-3:
        torch.testing.assert_close(actual, expected, rtol=tolerance, atol=tolerance)
    assert actual.shape == expected.shape
    assert ((actual - expected).norm(dim=-1) <= max(tolerance, 1e-3) * expected.norm(dim=-1)).all()


def assert_engines_agree(model, trainer, clients, tolerance=2e-5, **options):
    """Returns the batched steps that ran."""
    expected, sequential = compute_updates(model, trainer, clients, "sequential", **options)
    with record_steps() as steps:
        actual, batched = compute_updates(model, trainer, clients, "batched", **options)
    assert batched.engine == "batched"
    assert_updates_close(actual, expected, tolerance)
    buffers = (list(session.model.buffers()) for session in (batched, sequential))
    torch.testing.assert_close(*buffers, rtol=tolerance, atol=tolerance)
    return steps


@dataclass(frozen=True)
class Case:
    """`methods` override those of `ClientTrainer`, and `settings` go to its constructor."""

    create_model: Callable = mlp
    create_dataset: Callable = create_vectors
    methods: dict = field(default_factory=dict)
    settings: dict = field(default_factory=dict)
    tolerance: float = 2e-5
    unequal_sizes: tuple = UNEQUAL_SIZES

    def create_job(self, sizes=None, **settings):
        trainer = create_trainer(self.settings | settings, **self.methods)
        return self.create_model(), trainer, create_clients(sizes or self.unequal_sizes, self.create_dataset)


def create_wide_model(*middle):
    """Wide enough for low-rank updates."""
    return nn.Sequential(nn.Linear(6, 96), *middle, nn.Linear(96, 96), nn.ReLU(inplace=True), nn.Linear(96, 3))


def create_layered_model(function, **attributes):
    layers = {"first": nn.Linear(6, 64), "middle": nn.Linear(64, 64), "last": nn.Linear(64, 3)}
    return LambdaModule(function, **layers, **attributes)


def create_forward_case(function, **attributes):
    return Case(lambda: create_layered_model(function, **copy.deepcopy(attributes)))


def create_hidden_case(function):
    """`function` maps the `[examples, 64]` hidden activations."""
    return Case(lambda: nn.Sequential(nn.Linear(6, 64), LambdaModule(lambda _, x: function(x)), nn.Linear(64, 3)))


def create_modified_case(modify, create_model=create_wide_model):
    def create_modified_model():
        modify(model := create_model())
        return model

    return Case(create_modified_model)


def keep_attribute_within_step(model, inputs):
    model.hidden = model.first(inputs)
    return model.last(model.hidden.tanh()) + model.hidden.square().mean()


def scale_without_gradient(model, inputs):
    with torch.no_grad():
        scale = model.middle(model.first(inputs)).sigmoid()
    return model.last(model.middle(model.first(inputs)) * scale)


def register_tensor_hook(hidden):
    if hidden.requires_grad:
        hidden.register_hook(lambda gradient: gradient.clamp(-0.01, 0.01))
    return hidden


class ReverseGradient(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs, scale):
        context.scale = scale
        return inputs.view_as(inputs)

    @staticmethod
    def backward(context, gradient):
        return gradient * -context.scale, None


class SurrogateSign(torch.autograd.Function):
    @staticmethod
    def forward(context, inputs):
        context.save_for_backward(inputs)
        return inputs.sign()

    @staticmethod
    def backward(context, gradient):
        return gradient / (1 + context.saved_tensors[0].square())


def write_through_slice(hidden):
    hidden[:, ::2].mul_(2)
    hidden.view(len(hidden), 8, 8)[:, 0] = 1
    return hidden.tanh()


def write_through_transpose(hidden):
    hidden.T[:8].mul_(-2)
    hidden.view(-1, 8, 8).diagonal(dim1=1, dim2=2).add_(1)
    return hidden.tanh()


def write_to_contiguous_alias(hidden):
    hidden.contiguous().relu_()
    return hidden


def write_to_contiguous_copy(hidden):
    return hidden.view(-1, 8, 8).mT.contiguous().relu_().flatten(1) + hidden


def sample_latent(hidden):
    return torch.distributions.Normal(hidden, F.softplus(hidden) + 0.1).rsample()


def create_aliased_model():
    model = create_layered_model(lambda m, x: m.last(m.first(x)) + 1e-3 * m.aliases[0].square().sum() * x[:, :3])
    model.aliases = [model.first.weight]
    return model


def create_batch_norm_model():
    return nn.Sequential(nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 3))


VECTOR_CASES = {
    "mlp": Case(),
    "low rank": Case(create_wide_model),
    "low rank, one step": Case(create_wide_model, settings={"batch_size": None}),
    "layer norm": Case(lambda: create_wide_model(nn.LayerNorm(96), nn.GELU())),
    "rms norm": Case(lambda: create_wide_model(nn.RMSNorm(96), nn.PReLU())),
    "batch norm 1d": Case(create_batch_norm_model, unequal_sizes=(3, 4, 7, 11)),
    "dropout": Case(lambda: create_wide_model(nn.Dropout(0.3), nn.AlphaDropout(0.2), nn.Dropout(0.1, inplace=True))),
    "transposed dropout": create_hidden_case(lambda x: F.dropout(x.T, 0.3).T),
    "noise": create_hidden_case(lambda x: x + torch.randn_like(x) + torch.rand(64, device=x.device)),
    "stochastic depth": create_hidden_case(lambda x: x * x.new_empty(len(x), 1).bernoulli_(0.7)),
    "rsample": create_hidden_case(sample_latent),
    "transposed tanh": create_hidden_case(lambda x: x.T.tanh().T),
    "sliced tanh": create_hidden_case(lambda x: x[:, :32].tanh().repeat(1, 2) * x[0, 0].tanh()),
    "weight norm": Case(lambda: create_wide_model(nn.utils.parametrizations.weight_norm(nn.Linear(96, 96)))),
    "tied weights": create_modified_case(
        lambda m: setattr(m[3], "weight", m[1].weight), lambda: create_wide_model(nn.Linear(96, 96), nn.Tanh())
    ),
    "frozen layer": create_modified_case(lambda m: m[0].requires_grad_(False)),
    "reused layer": create_forward_case(lambda m, x: m.last(m.middle(m.middle(m.first(x)).tanh()))),
    "unused layer": create_forward_case(lambda m, x: m.last(m.first(x))),
    "branch on batch size": create_forward_case(
        lambda m, x: m.last(m.middle(m.first(x)) if len(x) == 4 else m.first(x))
    ),
    "direct weight use": create_forward_case(lambda m, x: m.last(m.middle(m.first(x)) @ m.middle.weight)),
    "weight use at one batch size": create_forward_case(
        lambda m, x: m.last(m.middle(m.first(x)) + (m.middle.weight[0] if len(x) == 2 else 0))
    ),
    "attribute within a step": create_forward_case(keep_attribute_within_step),
    "aliased parameter list": Case(create_aliased_model),
    "detach": create_forward_case(lambda m, x: m.last(m.middle(m.first(x)) * m.middle(m.first(x)).detach())),
    "no_grad": create_forward_case(scale_without_gradient),
    "checkpoint": create_forward_case(
        lambda m, x: m.last(checkpoint(lambda y: F.dropout(m.first(y).tanh(), 0.2), x, use_reentrant=False))
    ),
    "forward hook": create_modified_case(
        lambda m: m[1].register_forward_hook(lambda layer, _, output: output * 2 + layer.weight.mean())
    ),
    "forward pre-hook": create_modified_case(lambda m: m[1].register_forward_pre_hook(lambda _, args: args[0].sin())),
    "backward hook": create_modified_case(
        lambda m: m[2].register_full_backward_hook(lambda _, inputs, outputs: (inputs[0] * 3,)), mlp
    ),
    "tensor hook": create_hidden_case(register_tensor_hook),
    "gradient reversal": create_hidden_case(lambda x: ReverseGradient.apply(x, 0.5).tanh()),
    "surrogate gradient": create_hidden_case(SurrogateSign.apply),
    "write through a slice": create_hidden_case(write_through_slice),
    "write through a transpose": create_hidden_case(write_through_transpose),
    "contiguous alias": create_hidden_case(write_to_contiguous_alias),
    "contiguous copy": create_hidden_case(write_to_contiguous_copy),
    "torch.compile": Case(lambda: torch.compile(mlp(), backend="eager")),
    "autocast": Case(
        lambda: create_wide_model()[:2], settings={"autocast": True}, tolerance=4 * torch.finfo(torch.bfloat16).eps
    ),
    "bfloat16 weights, low rank": Case(
        lambda: create_wide_model()[:2].bfloat16(),
        partial(create_vectors, dtype=torch.bfloat16),
        tolerance=4 * torch.finfo(torch.bfloat16).eps,
    ),
    "random transforms": Case(
        lambda: create_wide_model(nn.Dropout(0.2)),
        lambda size: AugmentedDataset(*create_vectors(size).tensors),
        settings={"epochs": 2},
    ),
}


def create_cnn(*middle, **options):
    layers = nn.Conv2d(2, 8, 3, **options), *middle, nn.AdaptiveAvgPool2d(2), nn.Flatten(), nn.Linear(32, 3)
    return nn.Sequential(*layers)


def create_deep_cnn():
    return create_cnn(
        nn.Conv2d(8, 96, 3, stride=3),
        nn.Conv2d(96, 96, (3, 2), stride=(1, 2), padding=(1, 0)),
        nn.GroupNorm(4, 96),
        nn.ReLU(inplace=True),
        nn.Conv2d(96, 96, 1, bias=False),
        nn.Conv2d(96, 8, 1),
    )


def create_two_head_model():
    """`.contiguous()` copies the features in plain PyTorch, and would alias them if they were channels-last."""

    def forward(model, images):
        features = model.convolution(images)
        tokens = F.relu(features.permute(0, 2, 3, 1).contiguous(), inplace=True)
        return model.token_head(tokens).mean((1, 2)) + model.map_head(features.tanh().flatten(1))

    return LambdaModule(forward, convolution=nn.Conv2d(2, 4, 3), token_head=nn.Linear(4, 3), map_head=nn.Linear(144, 3))


_IMAGE_MODELS = {
    "pooling": lambda: create_cnn(nn.ReLU(inplace=True), nn.MaxPool2d(2, 1), nn.AvgPool2d(2, ceil_mode=True)),
    "groups": lambda: create_cnn(nn.Conv2d(8, 8, 3, groups=8, padding="same", bias=False), groups=2, dilation=2),
    "reflection padding": lambda: create_cnn(nn.Conv2d(8, 8, (1, 3), stride=(2, 1)), padding=1, padding_mode="reflect"),
    "group norm": lambda: create_cnn(nn.GroupNorm(2, 8), nn.SiLU(), nn.Dropout2d(0.2), nn.Dropout(0.2)),
    "batch norm 2d": lambda: create_cnn(nn.BatchNorm2d(8), nn.Tanh()),
    "frozen convolution": lambda: create_cnn(nn.Conv2d(8, 8, 1).requires_grad_(False)),
    "transposed convolution": lambda: create_cnn(nn.ConvTranspose2d(8, 8, 2), nn.InstanceNorm2d(8), nn.Tanh()),
    "deep cnn": create_deep_cnn,
    "deep cnn, channels last": lambda: create_deep_cnn().to(memory_format=torch.channels_last),
    "convnext": lambda: create_cnn(
        resolve_name("torchvision.models.convnext:CNBlock")(8, 0.5, stochastic_depth_prob=0.3)
    ),
    "contiguous feature map": create_two_head_model,
    "contiguous feature map, channels last": lambda: create_two_head_model().to(memory_format=torch.channels_last),
    "view of a feature map": lambda: LambdaModule(
        lambda m, x: m.last(m.convolution(x).view(len(x), -1)), convolution=nn.Conv2d(2, 2, 5), last=nn.Linear(32, 3)
    ),
}
IMAGE_CASES = {name: Case(create_model, create_images) for name, create_model in _IMAGE_MODELS.items()} | {
    "mnist cnn": Case(fdl.models.mnist_cnn, partial(create_vectors, shape=(1, 28, 28))),
    "conv1d": Case(
        lambda: nn.Sequential(nn.Conv1d(2, 4, 3, stride=2), nn.ELU(), nn.MaxPool1d(2), nn.Flatten(), nn.Linear(8, 3)),
        partial(create_vectors, shape=(2, 9)),
    ),
    "conv3d": Case(
        lambda: nn.Sequential(nn.Conv3d(2, 3, 2), nn.Tanh(), nn.AvgPool3d(2), nn.Flatten(), nn.Linear(3, 3)),
        partial(create_vectors, shape=(2, 3, 3, 3)),
    ),
}


def create_text_model(middle=None, row_count=300, **options):
    return LambdaModule(
        lambda m, x: m.last(m.middle(m.table(x)).mean(1)),
        table=nn.Embedding(row_count, 16, **options),
        middle=middle or nn.Tanh(),
        last=nn.Linear(16, 3),
    )


def create_tied_text_model():
    model = LambdaModule(lambda m, x: m.head(m.table(x).mean(1)), table=nn.Embedding(300, 16), head=nn.Linear(16, 300))
    model.head.weight = model.table.weight
    return model


def create_recurrent_model(layer_class, **options):
    def forward(model, inputs):
        outputs, state = model.cell(inputs)
        return outputs[..., -16:] + sum(part[-1].mean() for part in (state if layer_class is nn.LSTM else [state]))

    return create_text_model(LambdaModule(forward, cell=layer_class(16, 48, **options)))


def create_attention_model(mask, dropout):
    def forward(_, inputs):
        heads = inputs.unflatten(2, (2, 8)).transpose(1, 2)
        # The boolean mask hides every key from some queries.
        masks = {"boolean": inputs[:, None, :, :5] > 0.5, "additive": inputs[0, :, :5]}
        options = {"dropout_p": dropout, "is_causal": mask == "causal", "scale": 0.3 if mask == "no" else None}
        outputs = F.scaled_dot_product_attention(heads, heads.sin(), heads, masks.get(mask), **options)
        return outputs.transpose(1, 2).flatten(2)

    return create_text_model(LambdaModule(forward))


def create_tagged_tokens(size):
    """Each example has its own number of ignored labels."""
    labels = torch.randint(3, (size, 5)).masked_fill(torch.arange(5) > torch.randint(5, (size, 1)), -100)
    return TensorDataset(torch.randint(VOCABULARY_SIZE, (size, 5)), labels)


def collate_padded_mapping(self, examples):
    tokens = pad_sequence([tokens for tokens, _ in examples], batch_first=True)
    tokens = F.pad(tokens, (0, 4 - tokens.shape[1]))
    return UserDict(tokens=tokens, labels=torch.tensor([label for _, label in examples]), task="topic", mask=None)


_TEXT_MODELS = {
    "sparse table": partial(create_text_model, row_count=2000),
    "padding_idx": partial(create_text_model, row_count=2000, padding_idx=3),
    "negative padding_idx": partial(create_text_model, padding_idx=-298),
    "scale_grad_by_freq": partial(create_text_model, scale_grad_by_freq=True),
    "dense table": partial(create_text_model, row_count=VOCABULARY_SIZE, padding_idx=3),
    "sparse gradients": partial(create_text_model, sparse=True),
    "frozen table": partial(create_text_model, _freeze=True),
    "tied table": create_tied_text_model,
    "two lookups": lambda: LambdaModule(
        lambda m, x: m.table(x).mean(1) * m.table(x[:, 0]).relu_(), table=nn.Embedding(2000, 3)
    ),
    "cross attention": lambda: create_text_model(
        LambdaModule(
            lambda m, x: F.dropout(m.attention(x, x.cos(), x.sin())[0]),
            attention=nn.MultiheadAttention(16, 2, dropout=0.2),
        )
    ),
    "transformer": lambda: create_text_model(nn.TransformerEncoderLayer(16, 2, 256, batch_first=True)),
    "attention, no mask": partial(create_attention_model, "no", 0.0),
    "attention, causal mask": partial(create_attention_model, "causal", 0.3),
    "attention, boolean mask": partial(create_attention_model, "boolean", 0.3),
    "attention, additive mask": partial(create_attention_model, "additive", 0.0),
}
_RECURRENT_MODELS = {
    "rnn": lambda: create_text_model(LambdaModule(lambda m, x: m.cell(x)[0], cell=nn.RNN(16, 16, batch_first=True))),
    "gru": partial(create_recurrent_model, nn.GRU, bias=False, batch_first=True),
    "lstm": partial(create_recurrent_model, nn.LSTM, batch_first=True),
    "bidirectional gru over examples": partial(create_recurrent_model, nn.GRU, bidirectional=True),
    "two-layer lstm": partial(create_recurrent_model, nn.LSTM, num_layers=2, batch_first=True),
}
TEXT_CASES = {
    **{name: Case(create_model, create_tokens) for name, create_model in _TEXT_MODELS.items()},
    **{
        name: Case(create_model, partial(create_tokens, length=2), unequal_sizes=(2, 4, 6))
        for name, create_model in _RECURRENT_MODELS.items()
    },
    "ignored token labels": Case(
        lambda: nn.Sequential(nn.Embedding(VOCABULARY_SIZE, 8), nn.Linear(8, 3)),
        create_tagged_tokens,
        {"loss": lambda self, model, batch: F.cross_entropy(model(batch[0]).flatten(0, 1), batch[1].flatten())},
    ),
    "ignored token labels, smoothed": Case(
        lambda: nn.Sequential(nn.Embedding(VOCABULARY_SIZE, 8), nn.Linear(8, 3)),
        create_tagged_tokens,
        {"loss": lambda self, model, batch: F.cross_entropy(model(batch[0]).mT, batch[1], label_smoothing=0.1)},
    ),
    "mapping from collate": Case(
        partial(create_text_model, padding_idx=0),
        lambda size: [(torch.randint(VOCABULARY_SIZE, (2 + index % 3,)), index % 3) for index in range(size)],
        {
            "collate": collate_padded_mapping,
            "loss": lambda self, model, batch: F.cross_entropy(model(batch["tokens"]), batch["labels"]),
        },
    ),
}


def compute_mixup_loss(self, model, batch):
    inputs = batch[0].lerp(batch[0][torch.randperm(len(batch[0]), device=batch[0].device)], 0.2)
    return F.cross_entropy(model(inputs), batch[1])


def compute_proximal_loss(self, model, batch):
    distances = (weight - self.context.global_parameters[name] for name, weight in model.named_parameters())
    return compute_cross_entropy(model, batch) + sum(distance.square().sum() for distance in distances)


def compute_focal_loss(self, model, batch):
    losses = compute_cross_entropy(model, batch, reduction="none")
    return ((1 - (-losses).exp()) ** 2 * losses).mean()


def compute_gradient_penalty(self, model, batch):
    inputs = batch[0].clone().requires_grad_()
    loss = F.cross_entropy(model(inputs), batch[1])
    return loss + torch.autograd.grad(loss, inputs, create_graph=True)[0].square().sum()


_LOSSES = {
    "sum": lambda self, model, batch: compute_cross_entropy(model, batch, reduction="sum", label_smoothing=0.1),
    "division by len(batch)": lambda self, model, batch: (
        compute_cross_entropy(model, batch, reduction="sum") / len(batch[0])
    ),
    "division by sqrt(len(batch))": lambda self, model, batch: (
        compute_cross_entropy(model, batch, reduction="sum") / len(batch[0]) ** 0.5
    ),
    "class weights, smoothed": lambda self, model, batch: compute_cross_entropy(
        model, batch, weight=torch.tensor([1.0, 2, 5], device=batch[0].device), label_smoothing=0.1
    ),
    "class weights for each example": lambda self, model, batch: compute_cross_entropy(
        model, batch, weight=torch.tensor([1.0, 2, 5], device=batch[0].device), label_smoothing=0.1, reduction="none"
    ).mean(),
    "soft labels": lambda self, model, batch: F.cross_entropy(model(batch[0]), batch[0][:, :3].softmax(1)),
    "focal": compute_focal_loss,
    "squared error": lambda self, model, batch: F.mse_loss(model(batch[0]), batch[0][:, :3]),
    "huber": lambda self, model, batch: F.huber_loss(model(batch[0]), batch[0][:, :3]),
    "binary cross-entropy": lambda self, model, batch: F.binary_cross_entropy(
        model(batch[0]).sigmoid(), F.one_hot(batch[1], 3).float()
    ),
    "kl divergence": lambda self, model, batch: F.kl_div(
        model(batch[0]).log_softmax(1), batch[0][:, :3].softmax(1), reduction="batchmean"
    ),
    "contrastive": lambda self, model, batch: (model(batch[0]) @ model(batch[0]).T).logsumexp(1).mean(),
    "maximum over examples": lambda self, model, batch: compute_cross_entropy(model, batch, reduction="none").max(),
    "mixup": compute_mixup_loss,
    "gradient penalty": compute_gradient_penalty,
    "weight penalty": lambda self, model, batch: (
        compute_cross_entropy(model, batch)
        + 0.01 * sum(p.square().sum() for p in model.parameters() if isinstance(p, nn.Parameter) and p.requires_grad)
    ),
    "proximal term in loss": compute_proximal_loss,
}
LOSS_CASES = {name: Case(methods={"loss": loss}) for name, loss in _LOSSES.items()} | {
    "unread string field": Case(
        create_dataset=lambda size: [
            {"features": torch.randn(6), "label": index % 3, "path": f"scan_{index}.png"} for index in range(size)
        ],
        methods={"loss": lambda self, model, batch: F.cross_entropy(model(batch["features"]), batch["label"])},
    ),
}


class RebindingSGD(torch.optim.SGD):
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data = parameter.data - self.defaults["lr"] * parameter.grad


def create_optimizer_case(create_optimizer, **settings):
    """In float64, since adaptive optimizers amplify the rounding of gradients near zero."""
    dataset, methods = partial(create_vectors, dtype=torch.float64), {"optimizer": create_optimizer}
    return Case(lambda: mlp().double(), dataset, methods, settings, tolerance=1e-8)


def repeat_batches_by_client(self, data):
    for batch in fdl.ClientTrainer.batches(self, data):
        yield from [batch] * (1 + self.context.client_id % 3)


_SETTINGS = [
    {"epochs": 30, "max_steps": 40, "lr": 0.01},
    {"momentum": 0.9, "epochs": 2},
    {"momentum": 0.9, "proximal_mu": 1.0, "batch_size": None},
    {"weight_decay": 0.1},
    {"proximal_mu": 0.5, "epochs": 2},
    {"max_steps": 2, "shuffle": False},
    {"batch_size": 1},
]
_OPTIMIZERS = {
    "adam": lambda self, parameters: torch.optim.Adam(parameters, lr=0.01, weight_decay=0.1),
    "adamw": lambda self, parameters: torch.optim.AdamW(parameters, lr=self.lr / 10, betas=(0.8, 0.9)),
    "amsgrad": lambda self, parameters: torch.optim.Adam(parameters, lr=0.01, amsgrad=True),
    "nesterov": lambda self, parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, nesterov=True),
    "dampening": lambda self, parameters: torch.optim.SGD(parameters, lr=0.1, momentum=0.9, dampening=0.5),
    "parameter groups": lambda self, parameters: torch.optim.AdamW(
        [{"params": parameters[2:], "lr": 0.1, "weight_decay": 0}, {"params": parameters[:1]}]
    ),
    "lr by client": lambda self, parameters: torch.optim.Adam(parameters, lr=0.01 * (1 + self.context.client_id)),
    "rmsprop": lambda self, parameters: torch.optim.RMSprop(parameters),
    "adafactor": lambda self, parameters: torch.optim.Adafactor(parameters),
    "rebinding optimizer": lambda self, parameters: RebindingSGD(parameters, lr=0.01),
}
TRAINER_CASES = {
    **{
        ", ".join(f"{name}={value}" for name, value in settings.items()): replace(
            create_forward_case(lambda m, x: m.last(m.middle(m.first(x).tanh())), unused=nn.Linear(2, 2)),
            settings=settings,
        )
        for settings in _SETTINGS
    },
    **{name: create_optimizer_case(optimizer, epochs=2) for name, optimizer in _OPTIMIZERS.items()},
    "adam with proximal_mu": create_optimizer_case(_OPTIMIZERS["adam"], proximal_mu=0.1),
    "rmsprop with proximal_mu": create_optimizer_case(_OPTIMIZERS["rmsprop"], proximal_mu=0.1),
    "adam with a branch on batch size": replace(
        create_optimizer_case(_OPTIMIZERS["adam"], epochs=2),
        create_model=lambda: VECTOR_CASES["branch on batch size"].create_model().double(),
    ),
    "overridden batches": Case(create_wide_model, methods={"batches": repeat_batches_by_client}),
}


def create_bert(model_class):
    sizes = {"hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}
    config = model_class.config_class(vocab_size=VOCABULARY_SIZE, max_position_embeddings=16, num_labels=3, **sizes)
    return model_class(config)


def create_gpt2(model_class):
    tokens = {"vocab_size": VOCABULARY_SIZE, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
    return model_class(model_class.config_class(n_positions=16, n_embd=8, n_layer=1, n_head=2, num_labels=3, **tokens))


def create_hugging_face_case(create_base, class_name, head, *, side="right", lora=False):
    """`collate` pads each batch to its longest example, as a tokenizer does."""

    def create_model():
        model, peft = create_base(resolve_name(f"transformers:{class_name}")), resolve_name("peft")
        options = {"task_type": head, "fan_in_fan_out": create_base is create_gpt2, "init_lora_weights": False}
        return peft.get_peft_model(model, peft.LoraConfig(r=2, lora_dropout=0.1, **options)) if lora else model

    def create_example():
        tokens = torch.randint(1, VOCABULARY_SIZE, (int(torch.randint(3, 8, ())),))
        labels = {"SEQ_CLS": torch.randint(3, ()), "TOKEN_CLS": torch.randint(3, tokens.shape), "CAUSAL_LM": tokens}
        return {"input_ids": tokens, "labels": labels[head]}

    def collate(self, examples):
        pad = partial(pad_sequence, batch_first=True, padding_side=side)
        tokens, labels = pad([each["input_ids"] for each in examples]), [each["labels"] for each in examples]
        labels = torch.stack(labels) if head == "SEQ_CLS" else pad(labels, padding_value=-100)
        batch = {"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels}
        return resolve_name("transformers:BatchEncoding")(batch)

    methods = {"collate": collate}
    return Case(create_model, lambda size: [create_example() for _ in range(size)], methods, unequal_sizes=(2, 4, 6))


_create_bert_case = partial(create_hugging_face_case, create_bert)
_create_gpt2_case = partial(create_hugging_face_case, create_gpt2)
HUGGING_FACE_CASES = {
    "bert sequence": _create_bert_case("BertForSequenceClassification", "SEQ_CLS"),
    "bert sequence, lora": _create_bert_case("BertForSequenceClassification", "SEQ_CLS", lora=True),
    "bert token, left": _create_bert_case("BertForTokenClassification", "TOKEN_CLS", side="left"),
    "gpt-2 sequence": _create_gpt2_case("GPT2ForSequenceClassification", "SEQ_CLS"),
    "gpt-2 causal": _create_gpt2_case("GPT2LMHeadModel", "CAUSAL_LM"),
    "gpt-2 causal, left, lora": _create_gpt2_case("GPT2LMHeadModel", "CAUSAL_LM", side="left", lora=True),
}

CASES = VECTOR_CASES | IMAGE_CASES | TEXT_CASES | LOSS_CASES | TRAINER_CASES | HUGGING_FACE_CASES

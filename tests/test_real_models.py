"""Models as their libraries make them train to the weights that a plain PyTorch loop gives."""

import copy
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import peft
import pytest
import torch
import torch.nn.functional as F
import torchvision
import transformers
from support import Unguarded, close, flat, labelled, mlp, toy_privacy
from torch import nn
from torch._subclasses.fake_tensor import is_fake
from torch.nn.utils.rnn import pack_sequence, pad_sequence
from torch.utils.data import TensorDataset, default_collate

import feddl_torch as fdl

pytestmark = [toy_privacy, pytest.mark.filterwarnings("ignore:Training clients one at a time")]

SIZES, STEPS, LR, CLIP, VOCABULARY = (3, 3, 3, 3, 2), 2, 0.1, 0.01, 23
MODES = {
    "plain": None,
    "central": fdl.CentralDP(clip_norm=CLIP, noise_multiplier=0),
    "record": fdl.RecordDP(clip_norm=CLIP, noise_multiplier=0),
}


def cross_entropy(model, batch):
    return F.cross_entropy(model(batch[0]), batch[1])


def own_loss(model, batch):
    return model(**batch).loss


def squared_error(model, batch):
    return F.mse_loss(model(batch[0]), batch[1])


@dataclass
class Case:
    """`loss` is what the plain loop minimises. The trainer is told of it only if it is not a default."""

    model: nn.Module
    clients: list
    loss: Callable = cross_entropy
    collate: Callable = default_collate
    sgd: dict = field(default_factory=dict)
    engine: str = "batched"

    def session(self, privacy=None, **options):
        methods = {} if self.loss in (cross_entropy, own_loss) else {"loss": staticmethod(self.loss)}
        methods |= {} if self.collate is default_collate else {"collate": staticmethod(self.collate)}
        trainer = type("Trainer", (fdl.ClientTrainer,), methods)(lr=LR, epochs=STEPS, batch_size=None, **self.sgd)
        return fdl.Session(self.model, trainer, self.clients, privacy=privacy, seed=0, **{"rounds": 1} | options)


def trained(model):
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def vector(tensors):
    return torch.cat([tensor.detach().to_dense().flatten() for tensor in tensors])


def clipped(row):
    return row * min(1, CLIP / row.double().norm())


def expected_update(case, mode):
    """One round, by hand."""
    total, examples = 0, sum(map(len, case.clients))
    for data in case.clients:
        model = copy.deepcopy(case.model).train()
        parameters = trained(model)
        optimizer = torch.optim.SGD(parameters, lr=LR, **case.sgd)
        batches = [[example] for example in data] if mode == "record" else [list(data)]
        for _ in range(STEPS):
            rows = [vector(torch.autograd.grad(case.loss(model, case.collate(batch)), parameters)) for batch in batches]
            gradient = sum(map(clipped, rows)) / len(rows) if mode == "record" else rows[0]
            for parameter, piece in zip(parameters, gradient.split([p.numel() for p in parameters]), strict=True):
                parameter.grad = piece.view_as(parameter)
            optimizer.step()
        delta = vector(parameters) - vector(trained(case.model))
        total += clipped(delta) / len(case.clients) if mode == "central" else delta * len(data) / examples
    return total


def assert_trains_as_by_hand(case, mode, tolerance=2e-3, **options):
    expected, start = expected_update(case, mode), vector(trained(case.model))
    case.session(MODES[mode], **options).run()
    assert (vector(trained(case.model)) - start - expected).norm() < tolerance * expected.norm()


def words(length):
    return torch.randint(1, VOCABULARY, (length,))


def clients_of(example):
    return [[example(position) for position in range(size)] for size in SIZES]


def sentences(length=lambda position: 5):
    return clients_of(lambda position: (words(length(position)), torch.randint(3, ())))


class Reader(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.head = nn.Embedding(VOCABULARY, 8), nn.Linear(8, 3)
        self.lstm = nn.LSTM(8, 8, num_layers=2, batch_first=True)

    def forward(self, tokens):
        if isinstance(tokens, torch.Tensor):
            return self.head(self.lstm(self.table(tokens))[0][:, -1])
        return self.head(self.lstm(tokens._replace(data=self.table(tokens.data)))[1][0][-1])


def packed(examples):
    tokens, labels = zip(*examples, strict=True)
    return pack_sequence(tokens, enforce_sorted=False), torch.stack(labels)


def padded(examples):
    """What a tokenizer's `pad` gives: a BatchEncoding with a mask."""
    tokens = pad_sequence([example["input_ids"] for example in examples], batch_first=True)
    labels = torch.stack([example["labels"] for example in examples])
    return transformers.BatchEncoding({"input_ids": tokens, "attention_mask": (tokens > 0).long(), "labels": labels})


def sparse(**sgd):
    model = nn.Sequential(nn.Embedding(VOCABULARY, 4, sparse=True), nn.Flatten(), nn.Linear(20, 3))
    return Case(model, sentences(), sgd=sgd)


def bert():
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    steady = {"hidden_dropout_prob": 0, "attention_probs_dropout_prob": 0}
    config = transformers.BertConfig(vocab_size=VOCABULARY, max_position_embeddings=8, num_labels=3, **sizes, **steady)
    clients = clients_of(lambda position: {"input_ids": words(3 + position), "labels": torch.randint(3, ())})
    return Case(transformers.BertForSequenceClassification(config), clients, own_loss, padded, engine="auto")


def gpt2():
    steady = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(vocab_size=VOCABULARY, n_positions=8, n_embd=16, n_layer=1, n_head=2, **steady)
    clients = clients_of(lambda position: dict.fromkeys(("input_ids", "labels"), words(6)))
    return Case(transformers.GPT2LMHeadModel(config), clients, own_loss)


def lora(dtype=torch.float32):
    case = gpt2()
    config = peft.LoraConfig(r=2, lora_alpha=64, fan_in_fan_out=True, task_type="CAUSAL_LM")
    case.model = peft.get_peft_model(case.model.to(dtype), config)
    return case


def regression():
    inputs = [torch.randn(size, 6) for size in SIZES]
    return Case(mlp(classes=1), [TensorDataset(rows, rows.sum(1, keepdim=True)) for rows in inputs], squared_error)


CASES = {
    "LSTM": lambda: Case(Reader(), sentences()),
    "packed LSTM": lambda: Case(Reader(), sentences(lambda position: 2 + position), collate=packed, engine="auto"),
    "sparse embedding": sparse,
    "sparse embedding, momentum and decay": partial(sparse, momentum=0.5, weight_decay=0.01),
    "sparse bag": lambda: Case(nn.EmbeddingBag(VOCABULARY, 3, sparse=True), sentences(), engine="auto"),
    "BERT, padded by collate": bert,
    "GPT-2, tied": gpt2,
    "LoRA": lora,
    "regression": regression,
}


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", CASES)
def test_a_round_gives_what_a_plain_loop_gives(name, mode):
    case = CASES[name]()
    assert_trains_as_by_hand(case, mode, engine=case.engine)


@pytest.mark.parametrize("name", CASES)
def test_the_sequential_engine_gives_what_a_plain_loop_gives(name):
    assert_trains_as_by_hand(CASES[name](), "plain", engine="sequential")


@pytest.mark.parametrize("name", CASES)
def test_evaluate_gives_the_models_loss(name):
    case = CASES[name]()
    metrics = case.session().evaluate(case.clients[0])
    loss = case.loss(case.model.eval(), case.collate(list(case.clients[0])))
    assert metrics["loss"] == pytest.approx(loss.item())
    assert ("accuracy" in metrics) == (name not in ("GPT-2, tied", "LoRA", "regression"))


def resnet():
    model = torchvision.models.resnet18(num_classes=3)
    # These hold 94% of the weights, and would take as much of the time.
    for stage in (model.layer3, model.layer4):
        stage.requires_grad_(False)
    return Case(model, labelled([8, 4], (3, 16, 16)))


def test_resnet_18_with_batchnorm():
    case = resnet()
    # Two steps through BatchNorm on so few images would blow rounding up.
    copies = [copy.deepcopy(case.model) for _ in case.clients]
    for model, data in zip(copies, case.clients, strict=True):
        cross_entropy(model, data.tensors).backward()
        torch.optim.SGD(model.parameters(), lr=0.01).step()
    fdl.Session(case.model, fdl.ClientTrainer(lr=0.01), case.clients, rounds=1).run()
    for name, found in case.model.state_dict().items():
        first, second = (model.state_dict()[name] for model in copies)
        assert torch.allclose(found.float(), (2 * first + second) / 3, atol=1e-4), name


@pytest.mark.parametrize(("mode", "how"), [("central", "group"), ("record", "freeze")])
def test_resnet_18_under_dp_after_the_one_call_fix(mode, how):
    case = resnet()
    with pytest.raises(fdl.SettingError, match="fix_batchnorm"):
        case.session(MODES[mode])
    case.model, case.clients = fdl.fix_batchnorm(case.model, how), labelled([2, 1], (3, 16, 16))
    assert_trains_as_by_hand(case, mode, tolerance=0.02)


def test_sparse_embeddings_with_adam_sparse_adam_and_fedprox():
    def update(optimizer, sparse, **settings):
        torch.manual_seed(0)
        trainer = fdl.ClientTrainer(epochs=2, **settings)
        trainer.optimizer = optimizer
        return trainer.delta(nn.EmbeddingBag(VOCABULARY, 3, sparse=sparse), sentences()[0])["weight"]

    dense = update(torch.optim.Adam, False)
    close(update(torch.optim.Adam, True), dense)
    close(update(torch.optim.SparseAdam, True), dense)
    close(update(torch.optim.SGD, True, proximal_mu=500), update(torch.optim.SGD, False, proximal_mu=500))


def test_tied_embeddings_stay_tied_and_are_noised_once():
    case = gpt2()
    head, start = case.model.lm_head.weight, case.model.lm_head.weight.detach().clone()
    case.session(fdl.CentralDP(clip_norm=CLIP, noise_std=1.0, seed=0)).run()
    assert case.model.lm_head.weight is case.model.transformer.wte.weight is head
    assert (head - start).std().item() == pytest.approx(1, abs=0.15)


def test_under_lora_only_the_adapters_are_copied_sent_and_noised(engine):
    case, shared = lora(), Unguarded([])
    before = copy.deepcopy(case.model.state_dict())
    adapters = {name for name in before if "lora_" in name}
    assert fdl.ClientTrainer().delta(case.model, case.clients[0]).keys() == adapters

    def loss(model, batch):
        output = model(**batch)
        frozen = [weight for name, weight in model.named_parameters() if name not in adapters]
        # The batched engine also calls `loss` on fake tensors, which have no memory.
        shared.value.extend(torch._C._is_cow_tensor(weight) for weight in frozen if not is_fake(weight))
        return output.loss

    case.loss = loss
    case.session(fdl.CentralDP(clip_norm=CLIP, noise_std=0.1), engine=engine, rounds=2).run()
    assert {name for name, now in case.model.state_dict().items() if not torch.equal(now, before[name])} == adapters
    assert set(shared.value) == {True}


@pytest.mark.parametrize("mode", MODES)
def test_lora_on_a_bfloat16_base(mode):
    assert_trains_as_by_hand(lora(torch.bfloat16), mode, tolerance=0.05)


@pytest.mark.parametrize("mode", MODES)
def test_bfloat16_weights_learn(mode):
    case = gpt2()
    case.clients = [case.clients[0][:1]] * 2
    case.model.bfloat16()
    session = case.session(MODES[mode], rounds=4)
    before = session.evaluate(case.clients[0])["loss"]
    session.run()
    assert session.evaluate(case.clients[0])["loss"] < before - 0.005
    assert {parameter.dtype for parameter in case.model.parameters()} == {torch.bfloat16}


def compile_in_place(model, backend):
    model.compile(backend=backend)
    return model


def compile_a_forward(model, backend):
    model[2].forward = torch.compile(model[2].forward, backend=backend)
    return model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrap", [torch.compile, compile_in_place, compile_a_forward])
def test_a_compiled_model_trains_its_copies_and_is_not_compiled_again(wrap, mode, engine):
    torch.compiler.reset()
    case, graphs = Case(mlp(), labelled([3] * 2)), []
    case.model[0].requires_grad_(False)
    expected = vector(trained(case.model)) + expected_update(case, mode)
    case.model = wrap(case.model, backend=lambda graph, inputs: graphs.append(graph) or graph)
    session = case.session(MODES[mode], rounds=4, engine=engine)
    session.step()
    close(vector(trained(case.model)), expected, 1e-6)
    first_round = len(graphs)
    session.run()
    # RecordDP also tries whole batches, in eval mode, before the first round.
    assert len(graphs) == first_round <= (3 if mode == "record" else 1)
    # The batched engine traces the original module.
    assert graphs or wrap is not torch.compile or engine == "batched"


def test_the_default_loss_reads_the_logits_of_a_hugging_face_output():
    model, data = bert().model, sentences()[0]
    tokens, labels = default_collate(data)
    close(fdl.ClientTrainer().loss(model, (tokens, labels)), model(tokens, labels=labels).loss.item())


@pytest.mark.parametrize(("make", "message"), [(lambda: gpt2().model, "add 'labels'"), (mlp, "unexpected keyword")])
def test_a_dict_batch_that_gives_no_loss_is_refused_with_the_remedy(make, message):
    with pytest.raises(fdl.SettingError, match=rf"input_ids.*{message}.*override ClientTrainer\.loss"):
        fdl.ClientTrainer().delta(make(), [{"input_ids": words(4)}])


@pytest.mark.parametrize("mode", MODES)
def test_float64_and_channels_last_weights_keep_their_form(mode, engine):
    model = nn.Sequential(nn.Conv2d(2, 4, 3), nn.Tanh(), nn.Conv2d(4, 3, 2), nn.Flatten())
    model.double().to(memory_format=torch.channels_last)[0].requires_grad_(False)
    clients = [TensorDataset(data.tensors[0].double(), data.tensors[1]) for data in labelled(SIZES, (2, 4, 4))]
    assert_trains_as_by_hand(Case(model, clients), mode, 1e-12 if mode == "plain" else 1e-4, engine=engine)
    for layer in model[::2]:
        assert layer.weight.dtype == torch.float64
        assert layer.weight.is_contiguous(memory_format=torch.channels_last)


@pytest.mark.parametrize("mode", MODES)
def test_very_unequal_clients_and_a_last_batch_of_one(mode):
    clients, models = labelled([1, 2, 9, 9, 129]), [mlp()]
    models.append(copy.deepcopy(models[0]))
    start = flat(models[0])
    privacy = MODES[mode] and type(MODES[mode])(clip_norm=1.0, noise_multiplier=0, seed=0)
    for model, engine in zip(models, ("batched", "sequential"), strict=True):
        fdl.Session(
            model, fdl.ClientTrainer(batch_size=8), clients, rounds=1, privacy=privacy, engine=engine, seed=0
        ).run()
    close(flat(models[0]), flat(models[1]))
    assert (flat(models[0]) - start).norm() > 0.01

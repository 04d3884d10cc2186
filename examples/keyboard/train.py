"""Next-word prediction: LoRA adapters on a pretrained language model, with client-level DP, then personalisation."""

import argparse
import math
import random
import sys
from pathlib import Path

import peft
import texts
import torch
import torch.nn.functional as F
import transformers
from torch.utils.data import ConcatDataset, Subset, TensorDataset

import feddl_torch as fdl

WINDOW = 32
# A test client fine-tunes on its first windows, and is scored on its last.
PERSONAL_WINDOWS, SCORED_WINDOWS = 24, 8


class NextWordTrainer(fdl.ClientTrainer):
    def loss(self, model, batch):
        tokens, following = batch
        return F.cross_entropy(model(tokens, use_cache=False).logits.flatten(0, 1), following.flatten())

    def evaluate(self, model, data):
        sums = torch.zeros(3)
        for tokens, following in self.batches(data):
            logits, following = model(tokens, use_cache=False).logits.flatten(0, 1), following.flatten()
            hits = logits.topk(3).indices == following[:, None]
            sums += torch.stack(
                [F.cross_entropy(logits, following, reduction="sum"), hits[:, 0].sum(), hits.sum()]
            ).cpu()
        return dict(zip(("loss", "top_1", "top_3"), (sums / (len(data) * WINDOW)).tolist(), strict=True))


class PersonalTrainer(NextWordTrainer):
    def optimizer(self, parameters):
        return torch.optim.Adam(parameters, lr=self.lr)


def windows(tokenizer, text):
    """Runs of tokens, each with the tokens that follow. Layout is dropped, as it is easy to learn and is not words."""
    tokens = torch.tensor(tokenizer(" ".join(text.split()), verbose=False)["input_ids"], dtype=torch.long)
    count = max(0, len(tokens) - 1) // WINDOW
    return TensorDataset(*(tokens[shift : shift + count * WINDOW].view(count, WINDOW) for shift in (0, 1)))


def split(clients, test_count, seed):
    """The clients that train, then the earlier and the later text of the test clients, which never do."""
    needed = PERSONAL_WINDOWS + SCORED_WINDOWS
    long = [position for position, data in enumerate(clients) if len(data) >= needed]
    if not long or len(clients) < 2:
        sys.exit(
            f"Error: it takes two clients with over {WINDOW} tokens, and one of them with over {needed * WINDOW:,}"
        )
    tested = random.Random(seed).sample(long, min(test_count, len(long), len(clients) // 2))
    return (
        [data for position, data in enumerate(clients) if position not in tested],
        [Subset(clients[position], range(PERSONAL_WINDOWS)) for position in tested],
        [Subset(clients[position], range(len(clients[position]))[-SCORED_WINDOWS:]) for position in tested],
    )


def with_adapters(name):
    """The tokenizer, and the frozen model with adapters where PEFT puts them for its kind."""
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
        base = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    except (OSError, ValueError) as error:
        sys.exit(f"Error: cannot load the model {name}: {error}")
    for layer in base.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0
    transposed = any(isinstance(layer, transformers.Conv1D) for layer in base.modules())
    return tokenizer, peft.get_peft_model(base, peft.LoraConfig(r=4, lora_alpha=8, fan_in_fan_out=transposed))


def arguments():
    parser = argparse.ArgumentParser(
        description=__doc__, allow_abbrev=False, formatter_class=argparse.ArgumentDefaultsHelpFormatter
    )
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name on Hugging Face, or a folder")
    parser.add_argument("--texts", type=Path, help="a folder with a .txt file for each client, in place of the plays")
    parser.add_argument("--epsilon", type=float, default=4.0, help="each client's budget")
    parser.add_argument("--rounds", type=int, default=16, help="rounds of training")
    parser.add_argument("--clients-per-round", type=int, default=75, help="the expected cohort")
    parser.add_argument("--test-clients", type=int, default=12, help="clients to hold out and personalise for")
    parser.add_argument("--server-lr", type=float, default=0.015, help="for the server's Adam")
    parser.add_argument("--device", default="cpu", help="such as cuda")
    parser.add_argument("--seed", type=int, default=1, help="for the split, adapters and batches, and never the noise")
    args = parser.parse_args()
    if args.test_clients < 1 or not 0 < args.server_lr < math.inf:
        parser.error("--test-clients and --server-lr must be above 0")
    return args


def main():
    args = arguments()
    found = texts.roles() if args.texts is None else texts.files(args.texts)
    torch.manual_seed(args.seed)
    tokenizer, model = with_adapters(args.model)
    usable = [data for text in found if len(data := windows(tokenizer, text))]
    clients, earlier, later = split(usable, args.test_clients, args.seed)
    print(f"{len(clients):,} clients train, {len(later)} test, and {len(found) - len(usable):,} have too little text.")

    session = fdl.Session(
        model,
        NextWordTrainer(lr=1.0, batch_size=1, max_steps=1),
        clients,
        rounds=args.rounds,
        clients_per_round=min(args.clients_per_round, len(clients)),
        privacy=fdl.CentralDP(clip_norm=0.1, epsilon=args.epsilon),
        server_optimizer=lambda parameters: torch.optim.Adam(parameters, lr=args.server_lr, betas=(0.7, 0.99)),
        device=args.device,
        seed=args.seed,
    )
    pretrained = session.evaluate(ConcatDataset(later))
    session.run()
    print(session.privacy_report())

    comparison = fdl.compare_personalized(
        model, PersonalTrainer(lr=0.002, batch_size=4), earlier, later, seed=args.seed
    )
    print(f"\nOn the test clients' later text:\n{comparison}\n\n{'model':<14}perplexity  top 1  top 3")
    results = {"pretrained": pretrained, "shared, DP": comparison.shared, "personalised": comparison.personalized}
    for name, metrics in results.items():
        print(f"{name:<14}{math.exp(metrics['loss']):>10.1f}{metrics['top_1']:>7.1%}{metrics['top_3']:>7.1%}")


if __name__ == "__main__":
    try:
        main()
    except fdl.FedDLError as error:
        sys.exit(f"Error: {error}")

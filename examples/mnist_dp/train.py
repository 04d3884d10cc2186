"""Train a digit classifier on thousands of simulated clients, with client-level differential privacy."""

import argparse
import sys

import torch
import torch.nn.functional as F

import feddl_torch as fdl


class DigitTrainer(fdl.ClientTrainer):
    def loss(self, model, batch):
        images, labels = batch
        return F.cross_entropy(model(images), labels)


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("--dataset", choices=["sample", "mnist", "fashion-mnist"], default="sample", help="default: the bundled sample")
    add("--data-dir", help="where mnist or fashion-mnist is kept or downloaded (default: data)")
    add("--clients", type=int, default=2000)
    add("--clients-per-round", type=int, help="default: a tenth of the clients")
    add("--rounds", type=int, default=100)
    add("--lr", type=float, help="the clients' learning rate (default: 2 with DP, 0.3 without)")
    add("--server-momentum", type=float, default=0.0)
    add("--device", default="cpu")
    add("--output", help="the folder for the results (default: a new one in ./runs)")
    add("--run-dir", help="keep the run in this folder, and resume it from there; the results go there too")
    add("--epsilon", type=float, help="the privacy budget (default: 4)")
    add("--clip-norm", type=float, help="the bound on each client's update (default: 1)")
    add("--hosvd", action="store_true", help="denoise the noised updates")
    add("--no-dp", action="store_true")

    group = parser.add_argument_group("DP_OPTIONS", "Any of these clips and noises the mean, in place of --epsilon.")
    fields = [
        group.add_argument("--dp-c", dest="C", type=float),
        group.add_argument("--dp-noise-std", dest="noiseStd", type=float),
        group.add_argument("--dp-use-svd", dest="useSvd", action="store_true", default=None),
        group.add_argument("--dp-truncation-rank", dest="truncationRank", type=int),
        group.add_argument("--dp-unfold-mode", dest="unfoldMode", type=int),
        group.add_argument("--dp-seed", dest="seed", type=int),
    ]
    args = parser.parse_args()
    args.dp_options = {field.dest: value for field in fields if (value := getattr(args, field.dest)) is not None}
    if (args.epsilon is not None or args.clip_norm is not None or args.hosvd) + args.no_dp + bool(args.dp_options) > 1:
        sys.exit("Error: choose one of --epsilon (with --clip-norm and --hosvd), --no-dp and the --dp-... options")
    if args.data_dir and args.dataset == "sample":
        sys.exit("Error: --data-dir needs --dataset mnist or --dataset fashion-mnist")
    return args


def main(args):
    if args.dataset == "sample":
        train, test = fdl.datasets.mnist_sample()
    else:
        load = fdl.datasets.mnist if args.dataset == "mnist" else fdl.datasets.fashion_mnist
        train, test = load(args.data_dir or "data")

    privacy = None
    if not (args.no_dp or args.dp_options):
        epsilon = 4.0 if args.epsilon is None else args.epsilon
        clip_norm = 1.0 if args.clip_norm is None else args.clip_norm
        privacy = fdl.CentralDP(clip_norm=clip_norm, epsilon=epsilon, hosvd=fdl.HOSVD() if args.hosvd else None)
    if not 0 <= args.server_momentum < 1:
        sys.exit("Error: --server-momentum must be at least 0 and below 1")

    # Clipping shortens the clients' steps, so a private run wants a far higher learning rate.
    lr = args.lr if args.lr is not None else 0.3 if args.no_dp else 2.0
    session = fdl.Session(
        fdl.models.mnist_cnn(),
        DigitTrainer(lr=lr, epochs=1, batch_size=10),
        fdl.partition(train, clients=args.clients),
        rounds=args.rounds,
        clients_per_round=max(1, args.clients // 10) if args.clients_per_round is None else args.clients_per_round,
        privacy=privacy,
        server_optimizer=lambda parameters: torch.optim.SGD(parameters, lr=1.0, momentum=args.server_momentum),
        test_data=test,
        device=args.device,
        run_dir=args.run_dir,
        progress=True,
    )
    if args.dp_options:
        session.DIFFERENTIAL_PRIVACY = True
        session.DP_OPTIONS = args.dp_options

    if not session.leads:  # Under torchrun, only rank 0 prints and saves.
        session.run()
        return
    folder = args.run_dir if args.run_dir and not args.output else fdl.results_folder(args.output)
    history = session.run()
    print(f"Test accuracy: {history[-1].metrics['accuracy']:.2%}")
    print(session.privacy_report())
    print("Saved", ", ".join(map(str, fdl.save_results(session, folder))))


if __name__ == "__main__":
    try:
        main(parse_arguments())
    except (fdl.FedDLError, OSError) as error:
        sys.exit(f"Error: {error}")

"""Three sites train a digit classifier over HTTPS, and each protects every one of its rows.

With no role, it starts a coordinator and three sites on this machine. On real hosts, start each role by itself.
"""

import argparse
import os
import subprocess
import sys
from pathlib import Path

import feddl_torch as fdl

SITES = ("north", "east", "west")


def privacy(args):
    return fdl.RecordDP(clip_norm=1.0, epsilon=args.epsilon, delta=1e-5)


def trainer():
    return fdl.ClientTrainer(lr=0.2, momentum=0.9, batch_size=256, epochs=1)


def digits(args):
    return fdl.datasets.mnist(args.data_dir) if args.data_dir else fdl.datasets.mnist_sample()


def coordinate(args, clients):
    session = fdl.Session(
        fdl.models.mnist_cnn(),
        trainer(),
        clients,
        rounds=args.rounds,
        privacy=privacy(args),
        test_data=digits(args)[1],
        run_dir=args.folder / "coordinator",
        progress=True,
    )
    print(f"Test accuracy: {session.run()[-1].metrics['accuracy']:.1%}")
    print(session.privacy_report())


def coordinator(args):
    with fdl.RemoteClients(args.folder / "credentials", host=args.host, port=args.port) as clients:
        coordinate(args, clients)


def site(args):
    # A real site reads its own data here.
    data = fdl.partition(digits(args)[0], clients=len(SITES))[SITES.index(args.name)]
    _, report = fdl.join(
        args.url,
        fdl.models.mnist_cnn(),
        trainer(),
        data,
        credentials=args.folder / "credentials" / "sites" / f"{args.name}.json",
        privacy=privacy(args),
        run_dir=args.folder / args.name,
    )
    print(f"Site {args.name} has the final model, and has spent {report.headline()}")


def everything(args):
    if not (args.folder / "credentials").exists():
        fdl.issue_credentials(args.folder / "credentials", SITES)
    # Fetched once, before three processes want it.
    digits(args)
    environment = os.environ | {"no_proxy": "127.0.0.1", "OMP_NUM_THREADS": str(max(1, os.cpu_count() // len(SITES)))}
    with fdl.RemoteClients(args.folder / "credentials", port=0, min_sites=len(SITES), wait=120) as clients:
        command = [sys.executable, __file__, *sys.argv[1:], "--folder", args.folder, "site", clients.url]
        sites = [subprocess.Popen([*command, name], env=environment) for name in SITES]
        try:
            coordinate(args, clients)
            if any([process.wait(60) for process in sites]):  # noqa: C419
                sys.exit("Error: a site failed")
        finally:
            for process in sites:
                process.kill()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="for credentials, ledgers and the model; a run there is resumed")
    parser.add_argument("--data-dir", help="train on all of MNIST, kept or downloaded there")
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--epsilon", type=float, default=4.0)
    parser.set_defaults(role=everything)
    roles = parser.add_subparsers()
    (serving := roles.add_parser("coordinator")).set_defaults(role=coordinator)
    serving.add_argument("--host", default="127.0.0.1", help="0.0.0.0 lets other machines in")
    serving.add_argument("--port", type=int, default=8443)
    (joining := roles.add_parser("site")).set_defaults(role=site)
    joining.add_argument("url")
    joining.add_argument("name", choices=SITES)
    args = parser.parse_args()
    if args.folder is None and args.role is not everything:
        parser.error("a role needs --folder")
    privacy(args)
    args.folder = args.folder or fdl.results_folder()
    args.role(args)


if __name__ == "__main__":
    try:
        main()
    except fdl.FedDLError as error:
        sys.exit(f"Error: {error}")

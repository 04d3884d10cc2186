"""Time and extra memory of `fdl.median` and `fdl.TrimmedMean`, beside torch's ways to find a median."""

import argparse
from functools import partial

import torch
from measuring import hardware, medians, peak_megabytes, publish

import feddl_torch as fdl


def in_pieces(middle):
    """`middle` gets about 2**18 values at a time, each coordinate as one row, and the count of clients."""

    def rule(updates):
        pieces = updates.split(2**18 // len(updates), dim=1)
        return torch.cat([middle(piece.T.contiguous(), len(updates)) for piece in pieces])

    return rule


OURS = {"fdl.median": fdl.median, "fdl.TrimmedMean": fdl.TrimmedMean()}
TORCHS = {
    "median (lower)": lambda updates: updates.median(dim=0).values,
    "topk": in_pieces(lambda rows, n: rows.topk(n // 2 + 1, sorted=False)[0].topk(2, largest=False)[0].mean(1)),
    "kthvalue": in_pieces(lambda rows, n: (rows.kthvalue(n // 2)[0] + rows.kthvalue(n // 2 + 1)[0]) / 2),
    "sort": in_pieces(lambda rows, n: rows.sort()[0][:, n // 2 - 1 : n // 2 + 1].mean(1)),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=torch.device, default="cpu")
    device = parser.parse_args().device
    rows = []
    for clients, size in [(100, 26_010), (1000, 26_010), (100, 2_000_000)]:
        updates = torch.randn(clients, size, device=device)
        rules = OURS if device.type == "cpu" and size > 10**6 else OURS | TORCHS
        times = medians({name: partial(rule, updates) for name, rule in rules.items()}, device, repeats=3, warm_up=1)
        memory = peak_megabytes(partial(fdl.median, updates), device)
        timings = {f"{name} ms": times.get(name) for name in OURS | TORCHS}
        rows.append({"clients": clients, "parameters": size, **timings, "fdl.median MB": memory})
    publish({"hardware": hardware(device)}, {"rows": rows})


if __name__ == "__main__":
    main()

"""What a secure sum costs one client: its CPU time and the bytes that it sends, over all four phases.

`feddl_masking` and `flower_masking` return the masking step alone. Flower is imported only in its own environment.
"""

import argparse
import random
import secrets
import statistics
import sys
import time
from collections import Counter

import numpy as np
import torch
from measuring import hardware, publish

import feddl_torch as fdl
from feddl_torch import checks
from feddl_torch.secagg import SecureAggregation, SumClient, SumServer, secure_sum
from feddl_torch.secagg.masks import apply_masks

VALUES = 1_000_000
NEIGHBOURS = 28


def quantised(dtype, values=VALUES):
    return np.random.default_rng(0).integers(2**22, size=values, dtype=dtype)


def mask_keys():
    """The self mask's key and one for each neighbour, with whether to add it. Agreeing on them is not timed."""
    return [(secrets.token_bytes(32), position % 2 == 0) for position in range(1 + NEIGHBOURS)]


def feddl_masking(dtype):
    vector, masks = quantised(dtype), mask_keys()

    def work():
        # A client masks a copy, and leaves its caller's vector alone.
        apply_masks(vector.copy(), masks)

    return work


def flower_masking():
    """The calls of Flower's `secaggplus_mod` for this step. Its default modulus is 2^32, and it computes in int64."""
    from flwr.common.secure_aggregation.ndarrays_arithmetic import (
        parameters_addition,
        parameters_mod,
        parameters_subtraction,
    )
    from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen

    vector, masks, modulus = quantised(np.int32), mask_keys(), 2**32

    def work():
        arrays = [vector]
        for key, added in masks:
            apply = parameters_addition if added else parameters_subtraction
            arrays = apply(arrays, pseudo_rand_gen(key, modulus, [vector.shape]))
        parameters_mod(arrays, modulus)

    return work


def measure(cohort, values, dtype, whole_up_to):
    """The median client of a real secure sum in which nobody drops out."""
    terms = SecureAggregation().terms(cohort)
    if cohort > whole_up_to:
        # A client deals only with its neighbours, so its work is the same in a sum of just those.
        terms = terms._replace(cohort=terms.degree + 1, min_survivors=terms.degree + 1)
    ids, vector = random.sample(range(cohort), terms.cohort), quantised(dtype, values)
    clients, seconds, sent = {}, Counter(), Counter()

    def exchange(outgoing):
        for client, message in outgoing.items():
            start = time.thread_time()
            if client not in clients:
                clients[client] = SumClient(client, terms, values, dtype)
            reply = clients[client].respond(message, vector)
            seconds[client] += time.thread_time() - start
            sent[client] += len(reply)
            yield client, reply

    if not np.array_equal(secure_sum(SumServer(ids, terms, values, dtype), exchange), vector * len(ids)):
        sys.exit(f"Error: the secure sum of {len(ids)} clients is wrong")
    return {
        "cohort": cohort,
        "clients run": len(ids),
        "degree": terms.degree,
        "threshold": terms.threshold,
        "CPU ms": 1000 * statistics.median(seconds.values()),
        "bytes sent": max(sent.values()),
        "bytes beyond the vector": max(sent.values()) - vector.nbytes,
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cohort", nargs="+", type=int, default=[10, 100, 1000, 10_000])
    parser.add_argument("--values", type=int, default=VALUES)
    parser.add_argument("--dtype", choices=["int32", "int64"], default="int32")
    parser.add_argument(
        "--whole-up-to", type=int, default=100, help="of a larger cohort, run only one client and its neighbours"
    )
    parser.add_argument("--json", help="also write the results to this file")
    args = parser.parse_args()
    checks.integer("--values", args.values)
    rows = [measure(cohort, args.values, args.dtype, args.whole_up_to) for cohort in args.cohort]
    facts = {"hardware": hardware(torch.device("cpu")), "values": args.values, "dtype": args.dtype}
    publish(facts, {"rows": rows}, args.json)


if __name__ == "__main__":
    try:
        main()
    except fdl.FedDLError as error:
        sys.exit(f"Error: {error}")

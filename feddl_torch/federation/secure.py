"""Simulated clients that go through the real protocol of secure aggregation, with real keys, shares and masks."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from feddl_torch.blocks import Block
from feddl_torch.engine.request import Request
from feddl_torch.privacy.integers import IntegerSum
from feddl_torch.randomness import derive_seed
from feddl_torch.secagg import Phase, SumClient, SumServer, secure_sum


def simulate_secure_sum(
    request: Request,
    cohort: Sequence[int],
    staying: Sequence[int],
    reducer: IntegerSum,
    uploads: Callable[[Sequence[int]], Iterable[Block]],
) -> None:
    server = SumServer(cohort, *reducer.form)
    clients = {client: SumClient(client, *reducer.form) for client in cohort}
    # A dropout leaves in any phase up to the one in which it would send its update.
    leaves = {
        client: derive_seed(request.seed, "leaves", request.round, client) % (Phase.INPUT + 1)
        for client in set(cohort).difference(staying)
    }

    def exchange(messages: Mapping[int, bytes]) -> Iterator[tuple[int, bytes]]:
        present = sorted(client for client in messages if leaves.get(client) != server.phase)
        if server.phase != Phase.INPUT:
            yield from ((client, clients[client].respond(messages[client])) for client in present)
            return
        for block in uploads(present):
            for client, integers in reducer.encoded(block):
                yield client, clients[client].respond(messages[client], integers)

    if (total := secure_sum(server, exchange)) is not None:
        reducer.take(total, len(server.survivors))

"""When a session's model is evaluated, and on what."""

import math
from collections.abc import Sequence

from feddl_torch import checks
from feddl_torch.data.reader import Data
from feddl_torch.engine.request import Member, Request
from feddl_torch.federation.base import Federation
from feddl_torch.federation.roster import check_clients, members
from feddl_torch.history import RoundRecord
from feddl_torch.participant.evaluation import Metrics, evaluate
from feddl_torch.randomness import global_streams_preserved

_PUBLIC_DATA = -1


def evaluate_public(request: Request, data: Data) -> Metrics:
    with global_streams_preserved(request.layout.device):
        return next(evaluate(request, [Member(_PUBLIC_DATA, data)]))[1]


class Evaluation:
    """Fills records with the results of a request's model.

    Attributes:
        on_clients: Whether the history has, or will have, results on clients' own data.
    """

    def __init__(
        self, test_data: Data | None, validation_clients: Sequence[Data] | None, every: int | None, rounds: int
    ) -> None:
        if test_data is not None:
            checks.indexed_length("test_data", test_data)
        if validation_clients is not None:
            check_clients("validation_clients", validation_clients)
        self.test_data, self._clients = test_data, validation_clients
        self.every = checks.optional_integer("eval_every", every) or math.ceil(rounds / 20)
        self.on_clients = validation_clients is not None

    def add_own(self, request: Request, record: RoundRecord) -> None:
        """The results on data that is at hand."""
        if self.test_data is not None:
            record.metrics.update(evaluate_public(request, self.test_data))
        if self._clients is not None:
            results = evaluate(request, members(request, self._clients, range(len(self._clients))))
            with request.guarded():
                record.add_validation({member.id: (len(member.data), metrics) for member, metrics in results})

    def add_shared(self, request: Request, record: RoundRecord, federation: Federation) -> bool:
        """The results that real sites choose to share. Returns whether there were any."""
        record.add_validation(shared := federation.shared_metrics(request))
        self.on_clients |= bool(shared)
        return bool(shared)

"""Which federation a session's clients need."""

from collections.abc import Sequence

import torch

from feddl_torch.data.reader import Data
from feddl_torch.engine.dispatch import Engine
from feddl_torch.errors import SettingError
from feddl_torch.federation.base import Federation, Sites
from feddl_torch.federation.local import LocalFederation
from feddl_torch.federation.ranks import RankFederation
from feddl_torch.team import process_count


def make_federation(
    clients: Sequence[Data] | Sites, engine: Engine, dropout_rate: float, device: torch.device, *, distributed: bool
) -> Federation:
    shared = distributed and process_count() > 1
    if not isinstance(clients, Sites):
        if shared:
            return RankFederation(clients, engine, dropout_rate, device)
        return LocalFederation(clients, engine, dropout_rate)
    if shared:
        raise SettingError("a coordinator is one process; start it without torchrun")
    if dropout_rate:
        raise SettingError("dropout_rate simulates dropouts, and real sites have their own; leave it out")
    return clients._federation()

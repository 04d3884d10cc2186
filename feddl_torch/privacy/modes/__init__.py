"""One plan for each privacy mode."""

from dataclasses import replace

from torch import nn

from feddl_torch.errors import SettingError
from feddl_torch.privacy.modes.central import CentralPlan
from feddl_torch.privacy.modes.correlated import CorrelatedPlan
from feddl_torch.privacy.modes.distributed import DistributedPlan
from feddl_torch.privacy.modes.local import LocalPlan
from feddl_torch.privacy.modes.record import RecordPlan
from feddl_torch.privacy.plan import Plan, RunShape
from feddl_torch.privacy.settings import BLT, CentralDP, DistributedDP, LocalDP, Privacy, RecordDP
from feddl_torch.secagg import SecureAggregation


def make_plan(model: nn.Module, shape: RunShape, privacy: Privacy | None) -> Plan:
    match privacy:
        case None:
            return Plan(model, shape)
        case CentralDP(correlated=BLT()):
            return CorrelatedPlan(model, shape, privacy)
        case CentralDP():
            return CentralPlan(model, shape, privacy)
        case LocalDP():
            return LocalPlan(model, shape, privacy)
        case DistributedDP():
            return DistributedPlan(model, replace(shape, secure=shape.secure or SecureAggregation()), privacy)
        case RecordDP():
            return RecordPlan(model, shape, privacy)
    found = f"the class {privacy.__name__}" if isinstance(privacy, type) else type(privacy).__name__
    raise SettingError(f"privacy must be an instance of CentralDP, LocalDP, DistributedDP or RecordDP, not {found}")

"""Federated training with differential privacy, native to PyTorch."""

from feddl_torch import analytics, datasets, models
from feddl_torch.aggregator import Aggregator
from feddl_torch.auditing import audit
from feddl_torch.auditing.result import AuditReport
from feddl_torch.data.partition import partition
from feddl_torch.errors import (
    BudgetError,
    ClientError,
    DataUnavailableError,
    DivergenceError,
    FedDLError,
    FedDLWarning,
    MissingExtraError,
    NetworkError,
    ProtocolError,
    SettingError,
    StorageError,
    UnknownAttributeError,
    WorkerError,
)
from feddl_torch.history import RoundRecord
from feddl_torch.network import RemoteClients, issue_credentials, join
from feddl_torch.personalization import compare_personalized, personalize
from feddl_torch.privacy.accounting import RDPAccountant, calibrate
from feddl_torch.privacy.buffers import fix_batchnorm
from feddl_torch.privacy.noise import analytic_gaussian
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.settings import BLT, HOSVD, AutoClip, CentralDP, DistributedDP, LocalDP, PrivateMean, RecordDP
from feddl_torch.report.export import export
from feddl_torch.report.plot import plot_history
from feddl_torch.report.results import results_folder, save_results
from feddl_torch.robust import TrimmedMean, median
from feddl_torch.schedule import Schedule
from feddl_torch.secagg import SecureAggregation
from feddl_torch.session import Session
from feddl_torch.trainer import ClientTrainer

__all__ = [
    "BLT",
    "HOSVD",
    "Aggregator",
    "AuditReport",
    "AutoClip",
    "BudgetError",
    "CentralDP",
    "ClientError",
    "ClientTrainer",
    "DataUnavailableError",
    "DistributedDP",
    "DivergenceError",
    "FedDLError",
    "FedDLWarning",
    "LocalDP",
    "MissingExtraError",
    "NetworkError",
    "PrivacyReport",
    "PrivateMean",
    "ProtocolError",
    "RDPAccountant",
    "RecordDP",
    "RemoteClients",
    "RoundRecord",
    "Schedule",
    "SecureAggregation",
    "Session",
    "SettingError",
    "StorageError",
    "TrimmedMean",
    "UnknownAttributeError",
    "WorkerError",
    "analytic_gaussian",
    "analytics",
    "audit",
    "calibrate",
    "compare_personalized",
    "datasets",
    "export",
    "fix_batchnorm",
    "issue_credentials",
    "join",
    "median",
    "models",
    "partition",
    "personalize",
    "plot_history",
    "results_folder",
    "save_results",
]

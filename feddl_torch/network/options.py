"""A coordinator's settings, once they have been checked."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True, kw_only=True)
class Options:
    """`RemoteClients` explains each."""

    credentials: Path
    certificate: Path
    key: Path
    sites: Sequence[str] | None
    host: str
    port: int
    deadline: float
    patience: float
    wait: float
    min_sites: int | None
    secret_traffic: bool
    bfloat16: bool
    segment_bytes: int

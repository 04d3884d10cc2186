"""Real federation: a coordinator and its sites on separate machines, over HTTPS.

These are the public names. The other modules need the extra `network`, and are imported on first use.
"""

import os
from collections.abc import Sequence
from contextlib import AbstractContextManager, closing
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch
from torch import nn

from feddl_torch import checks
from feddl_torch.data.reader import Data
from feddl_torch.engine.request import Failures
from feddl_torch.errors import SettingError, needing
from feddl_torch.federation.base import Federation, Sites
from feddl_torch.network.options import Options
from feddl_torch.privacy.report import PrivacyReport
from feddl_torch.privacy.settings import Privacy
from feddl_torch.privacy.site import Book, SiteAccount
from feddl_torch.secagg import SecureAggregation
from feddl_torch.storage.site import FolderBook
from feddl_torch.trainer import ClientTrainer, validate

FilePath = str | os.PathLike[str]
_DAY = 86_400


def needing_extra() -> AbstractContextManager[None]:
    return needing("real sites need the extra `network`: pip install '.[network]' in a clone")


def _names(name: str, value: Sequence[str]) -> list[str]:
    if isinstance(value, str) or not (isinstance(value, Sequence) and all(isinstance(each, str) for each in value)):
        raise SettingError(f"{name} must be a list of names, not {value!r}")
    return list(value)


def issue_credentials(
    folder: FilePath,
    sites: Sequence[str] = (),
    *,
    hosts: Sequence[str] = (),
    revoke: Sequence[str] = (),
    authority: FilePath | None = None,
) -> list[Path]:
    """Make or change a folder of credentials, as `feddl credentials` does, and return the new sites' files.

    Args:
        hosts: The names and addresses by which sites reach the coordinator. Loopback is always among them.
        revoke: Sites that a coordinator is to refuse from now on, also one that is running.
        authority: Your organisation's CA certificate, or `"system"`, in place of a new authority.
    """
    with needing_extra():
        from feddl_torch.network.credentials import issue
    names = _names("sites", sites), _names("hosts", hosts), _names("revoke", revoke)
    return issue(checks.path("folder", folder), *names, None if authority is None else os.fspath(authority))


class RemoteClients(Sites):
    """The sites of a real federation, for `Session(model, trainer, clients)`. It serves HTTPS once it is made.

    Args:
        credentials: The folder that `feddl credentials` made.
        host: The address to listen on. `"0.0.0.0"` lets other machines in.
        port: 0 takes a free one.
        sites: Those of the roster who take part, in the order of their client ids. By default, all.
        deadline: Seconds that a round waits for updates. Under secure aggregation each step has as long.
        patience: Seconds of silence after which a site counts as gone, and a connection as stalled.
        min_sites: No round begins with fewer online. By default half, or what secure aggregation needs.
        wait: Seconds to wait for that many, before `NetworkError`.
        secret_traffic: Assert that nobody sees who is drawn, so that `CentralDP` may claim amplification.
        bfloat16: Sites round their updates to bfloat16, which halves their uploads.
        segment_bytes: The most values, in bytes, that one request or response carries.
        certificate: The server's certificate chain, if it is your organisation's own.
        key: Its private key.
    """

    def __init__(
        self,
        credentials: FilePath,
        *,
        host: str = "127.0.0.1",
        port: int = 8443,
        sites: Sequence[str] | None = None,
        deadline: float = 600.0,
        patience: float = 30.0,
        min_sites: int | None = None,
        wait: float = _DAY,
        secret_traffic: bool = False,
        bfloat16: bool = False,
        segment_bytes: int = 2**23,
        certificate: FilePath | None = None,
        key: FilePath | None = None,
    ) -> None:
        with needing_extra():
            from feddl_torch.network.coordinator import RemoteFederation
            from feddl_torch.network.credentials import CERTIFICATE, KEY
            from feddl_torch.network.messages import LARGEST_SEGMENT, SMALLEST_SEGMENT
        folder = checks.path("credentials", credentials)
        if not checks.instance("host", host, str):
            raise SettingError("host is empty; to listen on every address, say host='0.0.0.0'")
        segment_bytes = checks.integer("segment_bytes", segment_bytes, low=SMALLEST_SEGMENT, high=LARGEST_SEGMENT)
        options = Options(
            credentials=folder,
            certificate=folder / CERTIFICATE if certificate is None else checks.path("certificate", certificate),
            key=folder / KEY if key is None else checks.path("key", key),
            sites=None if sites is None else _names("sites", sites),
            host=host,
            port=checks.integer("port", port, low=0, high=65535),
            deadline=checks.number("deadline", deadline, exclusive=True),
            patience=checks.number("patience", patience, low=0.1, high=_DAY),
            wait=checks.number("wait", wait),
            min_sites=checks.optional_integer("min_sites", min_sites),
            secret_traffic=checks.flag("secret_traffic", secret_traffic),
            bfloat16=checks.flag("bfloat16", bfloat16),
            # No value is cut in two.
            segment_bytes=segment_bytes - segment_bytes % 8,
        )
        self._remote, self._host = RemoteFederation(options), host

    @property
    def url(self) -> str:
        """Where a site on this machine finds the coordinator."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self._host, self._host)
        return f"https://{f'[{host}]' if ':' in host else host}:{self._remote.listener.port}"

    def __len__(self) -> int:
        return self._remote.population

    def status(self) -> dict[str, Any]:
        """What `feddl status` shows."""
        return self._remote.status().model_dump()

    def close(self) -> None:
        """End the run here: send the sites the model as it is, and stop serving. The last round does this itself."""
        self._remote.finish()

    def __enter__(self) -> RemoteClients:
        return self

    def __exit__(self, error: type[BaseException] | None, *_: object) -> None:
        """After an error the sites are left waiting, so that the run can be resumed."""
        try:
            if error is None:
                self.close()
        finally:
            self._remote.stop()

    def _federation(self) -> Federation:
        if self._remote.closed or self._remote.announced:
            raise SettingError("these RemoteClients have served another session; close them, and make new ones")
        return self._remote


class SiteResult(NamedTuple):
    model: nn.Module
    report: PrivacyReport


def join(
    url: str,
    model: nn.Module,
    trainer: ClientTrainer,
    data: Data,
    *,
    credentials: FilePath,
    privacy: Privacy | None = None,
    secure_aggregation: SecureAggregation | None = None,
    validation: Data | None = None,
    run_dir: FilePath | None = None,
    device: str | torch.device | None = None,
    on_client_error: Literal["raise", "skip"] = "skip",
    wait: float = _DAY,
    progress: bool | None = None,
) -> SiteResult:
    """Take part in a run as one site. Returns `model` with the final weights, and this site's privacy report.

    Args:
        credentials: This site's file from `feddl credentials`.
        privacy: The least that this site accepts. Its `epsilon` is a budget for all runs in `run_dir` together.
            By default the site follows the coordinator, even without DP.
        secure_aggregation: Refuse a run without it, or with weaker thresholds.
        validation: Data whose metrics are shared with the coordinator. Epsilon does not cover them.
        run_dir: A folder for this site's ledger.
        on_client_error: `"skip"` warns here of an error in the trainer, and goes on.
        wait: Seconds to go on trying while the coordinator cannot be reached.
    """
    with needing_extra():
        from feddl_torch.network.credentials import Credential, read
        from feddl_torch.network.link import Link
        from feddl_torch.network.site import Site
    checks.instance("model", model, nn.Module)
    validate(checks.instance("trainer", trainer, ClientTrainer))
    checks.indexed_length("data", data)
    if validation is not None:
        checks.indexed_length("validation", validation)
    checks.optional_instance("privacy", privacy, Privacy)
    checks.optional_instance("secure_aggregation", secure_aggregation, SecureAggregation)
    failures = Failures(skip=checks.choice("on_client_error", on_client_error, ("raise", "skip")) == "skip")
    if device is not None:
        model.to(checks.device(device))
    credential = read(Credential, checks.path("credentials", credentials))
    with (
        closing(Link(url, credential, checks.number("wait", wait))) as link,
        closing(Book() if run_dir is None else FolderBook(checks.path("run_dir", run_dir))) as book,
    ):
        account = SiteAccount(privacy, secure_aggregation, book)
        Site(link, model, trainer, data, validation, account, failures).work(progress)
        report = account.report()
    if validation is not None and report.mechanism:
        report = report.with_note("Epsilon does not cover the metrics that this site shared on its validation data.")
    return SiteResult(model, report)

"""A site's connection to its coordinator. It only dials out, and it tries again while there is hope."""

import random
import secrets
import ssl
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any

import httpx
import torch

from feddl_torch.errors import NetworkError, ProtocolError, SettingError, WarnOnce, one_line
from feddl_torch.network import messages
from feddl_torch.network.credentials import Credential
from feddl_torch.network.messages import Fault, Message, Refusal, printable
from feddl_torch.network.segments import Form, Parcel, SegmentReader, checksum_of_all

_LONGEST_RESPONSE = 2**24
_FIRST_PAUSE, _LONGEST_PAUSE = 0.05, 5.0
_PASSING = (Fault.STALLED, Fault.DAMAGED, Fault.UNAVAILABLE)
_FATAL = (Fault.UNKNOWN, Fault.FORBIDDEN, Fault.OTHER_PROTOCOL)


class Link:
    """Each call raises `Refusal` for what the site can get over, and `NetworkError` for what it cannot.

    Attributes:
        patience: How long the coordinator bears a silence.
    """

    def __init__(self, url: str, credential: Credential, wait: float) -> None:
        try:
            address = httpx.URL(url)
        except httpx.InvalidURL, TypeError:
            address = httpx.URL()
        if address.scheme != "https" or not address.host:
            raise SettingError(f"url must be like https://coordinator.example.org:8443, not {url!r}")
        self.patience, self._url, self._wait, self._warn_once = 30.0, url, wait, WarnOnce()
        # The global generator belongs to the user.
        self._jitter = random.SystemRandom()
        tls = credential.tls()
        headers = {
            messages.PROTOCOL_HEADER: messages.PROTOCOL,
            messages.INSTANCE_HEADER: secrets.token_hex(16),
            "accept-encoding": "identity",
        }
        try:
            self._http = httpx.Client(
                base_url=address, auth=(credential.name, credential.token), verify=tls, headers=headers
            )
        except httpx.InvalidURL, ValueError, ImportError:
            # Without the cause, which can hold a proxy's password.
            raise SettingError(
                "one of https_proxy, http_proxy, all_proxy and no_proxy (or its upper-case form) cannot be used. "
                "A proxy is like http://host:port, SOCKS needs the package httpx[socks], and no_proxy takes "
                "IPv6 addresses only bare, without a range or brackets"
            ) from None

    def close(self) -> None:
        self._http.close()

    def get[Kind: Message](self, path: str, kind: type[Kind]) -> Kind | None:
        content = self._persist(lambda: self._once("GET", path, _content))
        try:
            return kind.decode(content) if content else None
        except ProtocolError as error:
            raise NetworkError(f"the answer from {self._url} is not a coordinator's: {error}") from None

    def tell(self, method: str, path: str, message: Message | None = None) -> None:
        self._persist(lambda: self._once(method, path, _content, content=message and message.encode()))

    def mention(self, method: str, path: str, message: Message | None = None) -> None:
        """One attempt, for what is no great loss."""
        with suppress(httpx.HTTPError, Refusal, NetworkError):
            self._once(method, path, _content, content=message and message.encode())

    def download(self, task: str, vector: torch.Tensor, segment_bytes: int, checksum: str) -> None:
        """Fill a vector of bytes with a task's model."""
        form = Form(torch.uint8, len(vector), segment_bytes)

        def fetch(index: int) -> str:
            place = vector.numpy().data[form.span(index)]

            def store(response: httpx.Response) -> str:
                claimed: str = response.headers.get(messages.CHECKSUM_HEADER, "")
                reader = SegmentReader(form, index, claimed)
                for start, values in map(reader.feed, response.iter_raw()):
                    place[start : start + len(values)] = values
                reader.finish()
                return claimed

            return self._persist(lambda: self._once("GET", f"tasks/{task}/model/{index}", store))

        if checksum_of_all([fetch(index) for index in range(form.segments)]) != checksum:
            raise Refusal(Fault.INVALID, "the model's segments are not those of its task")

    def upload(self, task: str, parcel: Parcel) -> None:
        """Every attempt at a segment sends the same bytes."""

        def send(index: int) -> None:
            path = f"tasks/{task}/answer/{index}?values={parcel.form.values}"
            headers = {
                "content-length": str(parcel.file_size(index)),
                messages.CHECKSUM_HEADER: parcel.checksum_of(index),
            }
            self._persist(lambda: self._once("PUT", path, _content, content=parcel.pieces(index), headers=headers))

        for index in range(parcel.form.segments):
            send(index)

    @contextmanager
    def heartbeats(self) -> Iterator[threading.Event]:
        """While the event is set, tell the coordinator that the site lives."""
        busy, over = threading.Event(), threading.Event()

        def beat() -> None:
            while not over.wait(self.patience / 4):
                if busy.is_set():
                    self.mention("POST", "heartbeat")

        thread = threading.Thread(target=beat, daemon=True)
        thread.start()
        try:
            yield busy
        finally:
            over.set()
            thread.join()

    def _once[T](self, method: str, path: str, read: Callable[[httpx.Response], T], **options: Any) -> T:
        with self._http.stream(method, path, timeout=self.patience, **options) as response:
            if response.is_success:
                return read(response)
            status, text = response.status_code, printable(_content(response).decode(errors="replace"))
        fault = next((fault for fault in Fault if fault.value == status), None)
        if status >= 500 or status == 429:
            raise Refusal(Fault.UNAVAILABLE, text)
        if fault is None or fault in _FATAL:
            raise NetworkError(f"{self._url} refused this site: {text} (HTTP {status})")
        raise Refusal(fault, text)

    def _persist[T](self, attempt: Callable[[], T]) -> T:
        began, pause = time.monotonic(), _FIRST_PAUSE
        while True:
            try:
                return attempt()
            except Refusal as refusal:
                if refusal.fault not in _PASSING:
                    raise
                cause = str(refusal)
            except httpx.HTTPError as error:
                if untrusted := _failed_verification(error):
                    raise NetworkError(
                        f"the certificate of {self._url} is not trusted: {untrusted.verify_message}. The url must name "
                        "a --host of `feddl credentials`, and the credential must be from this coordinator's folder"
                    ) from None
                cause = one_line(error)
            if (waited := time.monotonic() - began) >= self._wait:
                raise NetworkError(f"{self._url} could not be reached for {self._wait:g} seconds: {cause}")
            if waited > self.patience:
                self._warn_once(cause, f"Still trying to reach {self._url}: {cause}")
            time.sleep(pause * self._jitter.uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE, self.patience / 4)


def _content(response: httpx.Response) -> bytes:
    content = bytearray()
    for piece in response.iter_raw():
        content += piece
        if len(content) > _LONGEST_RESPONSE:
            raise NetworkError(f"a message from the coordinator has more than {_LONGEST_RESPONSE:,} bytes")
    return bytes(content)


def _failed_verification(error: BaseException | None) -> ssl.SSLCertVerificationError | None:
    while error is not None and not isinstance(error, ssl.SSLCertVerificationError):
        error = error.__cause__ or error.__context__
    return error

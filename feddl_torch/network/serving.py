"""HTTPS on a thread of its own, with limits on each connection."""

import asyncio
import errno
import math
import socket
import ssl
import threading
import time
from collections.abc import Callable, Coroutine
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, cast

import uvicorn
from starlette.types import ASGIApp
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol
from uvicorn.server import ServerState

from feddl_torch.errors import NetworkError, SettingError
from feddl_torch.network.messages import Fault

LONGEST_HEAD = 2**14
# So many connections past the limit are told why. The rest are closed.
_TOLD_OF_THE_LIMIT = 16


class Limits(NamedTuple):
    connections: int
    body_bytes: int
    idle_seconds: float


class _Limited(HttpToolsProtocol):
    """uvicorn alone waits for ever on a request that stalls, and takes a head of any size."""

    def __init__(self, limits: Limits, **options: Any) -> None:
        super().__init__(**options)
        # It would show who was drawn. Config's own switch changes the logger of the whole process.
        self.access_log = False
        self._limits, self._moved = limits, time.monotonic()
        self._in_head, self._receiving, self._head_bytes, self._body_bytes = True, True, 0, 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._watchdog = self.loop.call_later(self._limits.idle_seconds / 4, self._watch)
        if len(self.connections) > self._limits.connections:
            self._refuse(Fault.UNAVAILABLE, f"the coordinator has its limit of {self._limits.connections} connections")

    def connection_lost(self, error: Exception | None) -> None:
        self._watchdog.cancel()
        super().connection_lost(error)

    def _watch(self) -> None:
        idle = self._limits.idle_seconds
        if time.monotonic() - self._moved > idle:
            if self.flow.write_paused or self.transport.is_closing():
                self.transport.abort()
            elif self._receiving:
                self._refuse(Fault.STALLED, f"the request has stalled for {idle:g} seconds")
        self._watchdog = self.loop.call_later(idle / 4, self._watch)

    def data_received(self, data: bytes | memoryview) -> None:
        if not self._receiving:
            self._receiving, self._moved = True, time.monotonic()
        if self._in_head:
            # Only what fits is parsed. A head's time runs from its first byte, so it cannot be trickled.
            room, data = LONGEST_HEAD - self._head_bytes, memoryview(data)
            self._head_bytes += len(data[:room])
            super().data_received(data[:room])
            if self._in_head and self._head_bytes >= LONGEST_HEAD:
                self._refuse(Fault.HEAD_TOO_LARGE, f"a request's head may have {LONGEST_HEAD:,} bytes")
            data = data[room:]
        if data and not self.transport.is_closing():
            # Counted here, so that the framing and the trailers of a chunked body count too.
            self._moved, self._body_bytes = time.monotonic(), self._body_bytes + len(data)
            if self._body_bytes > self._limits.body_bytes:
                self._refuse(Fault.TOO_LARGE, f"a request's body may have {self._limits.body_bytes:,} bytes")
            else:
                super().data_received(data)

    def on_message_begin(self) -> None:
        self._receiving, self._moved = True, time.monotonic()
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        self._in_head, self._head_bytes, self._body_bytes = False, 0, 0
        super().on_headers_complete()

    def on_message_complete(self) -> None:
        self._in_head, self._receiving = True, False
        super().on_message_complete()

    def pause_writing(self) -> None:
        self._moved = time.monotonic()
        super().pause_writing()

    def _refuse(self, fault: Fault, message: str) -> None:
        if self.transport.is_closing():
            return
        if self.cycle:
            self.cycle.disconnected = True
            self.cycle.message_event.set()
        head = f"HTTP/1.1 {fault.value} {fault.name}\r\ncontent-length: {len(message)}\r\nconnection: close\r\n\r\n"
        self.transport.write(f"{head}{message}".encode())
        self.transport.close()


class _Buffered(asyncio.BufferedProtocol):
    """TLS decrypts into one buffer that all connections share, and not into new bytes for each record."""

    def __init__(self, protocol: Callable[[], _Limited], buffer: memoryview) -> None:
        self._http, self._buffer = protocol(), buffer
        for event in ("connection_made", "connection_lost", "pause_writing", "resume_writing"):
            setattr(self, event, getattr(self._http, event))

    def get_buffer(self, sizehint: int) -> memoryview:
        return self._buffer

    def buffer_updated(self, nbytes: int) -> None:
        self._http.data_received(self._buffer[:nbytes])


class Listener:
    """Listens from the moment that it is made, so that a fault shows in the caller's thread."""

    def __init__(self, app: ASGIApp, host: str, port: int, certificate: Path, key: Path, limits: Limits) -> None:
        config = uvicorn.Config(
            app,
            http="httptools",
            ws="none",
            log_config=None,
            proxy_headers=False,
            ssl_certfile=certificate,
            ssl_keyfile=key,
            ssl_ciphers="ECDHE+AESGCM:ECDHE+CHACHA20",
            timeout_keep_alive=math.ceil(limits.idle_seconds),
        )
        try:
            config.load()
        except (OSError, ssl.SSLError) as error:
            raise SettingError(f"{certificate} and {key} are not a certificate and its key as PEM: {error}") from None
        try:
            family = socket.AF_INET6 if ":" in host else socket.AF_INET
            self._socket = socket.create_server((host, port), family=family, backlog=config.backlog)
        except OSError as error:
            advice = "; close the RemoteClients that has it, or name another port" * (error.errno == errno.EADDRINUSE)
            raise NetworkError(f"cannot listen on {host} port {port}: {error.strerror or error}{advice}") from None
        self._socket.setblocking(False)
        self.port: int = self._socket.getsockname()[1]
        # uvicorn's own server would wait on sites when it stops, and puts no limit on handshakes.
        self._state, self.loop = ServerState(), (config.get_loop_factory() or asyncio.new_event_loop)()
        self._thread = threading.Thread(target=self.loop.run_forever, daemon=True)
        self._thread.start()
        http = partial(_Limited, limits, config=config, server_state=self._state, app_state={})
        protocol = partial(_Buffered, http, memoryview(bytearray(2**19)))
        self._shake_hands = partial(
            self.loop.connect_accepted_socket, protocol, ssl=config.ssl, ssl_handshake_timeout=limits.idle_seconds
        )
        self._handshakes: dict[asyncio.Task[None], None] = {}
        self._accepting = asyncio.run_coroutine_threadsafe(self._accept(limits.connections), self.loop)

    async def _accept(self, limit: int) -> None:
        """Connections count from before their handshake, or a flood would use up the descriptors that files need."""
        while True:
            try:
                connection, _ = await self.loop.sock_accept(self._socket)
            except OSError:
                await asyncio.sleep(0.1)
                continue
            if len(self._state.connections) >= limit + _TOLD_OF_THE_LIMIT:
                connection.close()
            else:
                self._handshakes[self.loop.create_task(self._secure(connection))] = None
            if len(self._handshakes) > limit // 4:
                self._handshakes.pop(oldest := next(iter(self._handshakes)))
                self.loop.call_soon(oldest.cancel)
            await asyncio.sleep(0)

    async def _secure(self, connection: socket.socket) -> None:
        try:
            with suppress(OSError):
                connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await self._shake_hands(connection)
        finally:
            self._handshakes.pop(cast("asyncio.Task[None]", asyncio.current_task()), None)

    def call[T](self, coroutine: Coroutine[Any, Any, T]) -> T:
        return asyncio.run_coroutine_threadsafe(coroutine, self.loop).result()

    def stop(self) -> None:
        self.call(self._hang_up())
        self.loop.call_soon_threadsafe(self.loop.stop)
        self._thread.join()
        self.loop.close()
        self._socket.close()

    async def _hang_up(self) -> None:
        self._accepting.cancel()
        await asyncio.sleep(0.001)
        for handshake in self._handshakes:
            handshake.cancel()
        for connection in list(self._state.connections):
            connection.transport.abort()
        if others := asyncio.all_tasks() - {asyncio.current_task()}:
            await asyncio.wait(others, timeout=5)
        await asyncio.sleep(0)

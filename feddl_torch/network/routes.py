"""The coordinator's HTTP interface. Every route but `/health` authenticates before it reads a body."""

import asyncio
import base64
import re
from collections.abc import AsyncIterator, Callable
from contextlib import suppress

from starlette.applications import Starlette
from starlette.requests import ClientDisconnect, Request
from starlette.responses import PlainTextResponse, Response, StreamingResponse
from starlette.routing import Route

from feddl_torch.errors import FedDLError, ProtocolError
from feddl_torch.network import messages
from feddl_torch.network.credentials import OPERATOR
from feddl_torch.network.hub import Hub, Seat
from feddl_torch.network.messages import Declaration, Departure, Fault, Message, Refusal, Run, Status
from feddl_torch.network.segments import LONGEST_HEADER

LONGEST_MESSAGE = 2**12
_LONGEST_HOLD = 20.0


class Routes:
    """`terms` gives the run as one site is to see it."""

    def __init__(self, hub: Hub, terms: Callable[[Seat], Run], status: Callable[[], Status]) -> None:
        self._hub, self._terms, self._status = hub, terms, status
        self._hold = min(_LONGEST_HOLD, hub.patience / 3)

    def app(self) -> Starlette:
        routes = [
            Route("/task", self.task),
            Route("/tasks/{task}/answer/{index}", self.answer, methods=["PUT"]),
            Route("/tasks/{task}/model/{index}", self.model),
            Route("/tasks/{task}", self.decline, methods=["DELETE"]),
            Route("/heartbeat", self.heartbeat, methods=["POST"]),
            Route("/run", self.run),
            Route("/join", self.join, methods=["POST"]),
            Route("/leave", self.leave, methods=["POST"]),
            Route("/status", self.status),
            Route("/health", self.health),
        ]
        app = Starlette(routes=routes, exception_handlers=dict.fromkeys([Refusal, ClientDisconnect, 404, 405], _refuse))
        app.router.redirect_slashes = False
        return app

    def _authenticated(self, request: Request) -> str:
        name = token = ""
        with suppress(ValueError):
            pair = base64.b64decode(request.headers.get("authorization", "").removeprefix("Basic "), validate=True)
            name, token = pair.decode().split(":")
        try:
            roster = self._hub.roster.current()
        except FedDLError:
            raise Refusal(Fault.UNAVAILABLE, "the coordinator cannot read its roster") from None
        if not roster.admits(name, token):
            raise Refusal(Fault.UNKNOWN, "the credential is missing, wrong or revoked")
        if (spoken := request.headers.get(messages.PROTOCOL_HEADER)) != messages.PROTOCOL:
            if site := self._hub.by_name.get(name):
                self._hub.leave(site, "", "protocol")
            raise Refusal(
                Fault.OTHER_PROTOCOL,
                f"the coordinator speaks protocol {messages.PROTOCOL}, not {spoken}; install one version on both sides",
            )
        return name

    def _site(self, request: Request) -> tuple[Seat, str]:
        if (site := self._hub.by_name.get(name := self._authenticated(request))) is None:
            raise Refusal(Fault.FORBIDDEN, f"{name} is not one of this run's sites")
        return site, request.headers.get(messages.INSTANCE_HEADER, "")

    def _joined(self, request: Request) -> Seat:
        site, instance = self._site(request)
        self._hub.heard(site, instance)
        return site

    async def health(self, request: Request) -> Response:
        return PlainTextResponse("ok\n", headers={"connection": "close"})

    async def status(self, request: Request) -> Response:
        if self._authenticated(request) != OPERATOR:
            raise Refusal(Fault.FORBIDDEN, f"the status is for the holder of {OPERATOR}.json")
        return _json(self._status())

    async def run(self, request: Request) -> Response:
        site, _ = self._site(request)
        with suppress(asyncio.TimeoutError):
            await asyncio.wait_for(self._hub.announced.wait(), self._hold)
        if self._hub.run is None:
            raise Refusal(Fault.UNAVAILABLE, "the coordinator's session has not begun")
        return _json(self._terms(site))

    async def join(self, request: Request) -> Response:
        site, instance = self._site(request)
        declared = await _message(request, Declaration)
        if not instance or declared.batch_size > declared.examples:
            raise Refusal(Fault.MALFORMED, "a site must name its process, and have at least one batch of examples")
        self._hub.join(site, instance, declared)
        return Response(status_code=204)

    async def leave(self, request: Request) -> Response:
        self._hub.leave(*self._site(request), (await _message(request, Departure)).reason)
        return Response(status_code=204)

    async def heartbeat(self, request: Request) -> Response:
        self._joined(request)
        return Response(status_code=204)

    async def task(self, request: Request) -> Response:
        await self._hub.await_task(site := self._joined(request), self._hold)
        # It may have been revoked or replaced meanwhile, and waiting is no sign of life.
        seen = site.seen
        self._joined(request).seen = seen
        task = self._hub.hand_out(site)
        return _json(task) if task else Response(status_code=204)

    async def decline(self, request: Request) -> Response:
        self._hub.decline(self._joined(request), request.path_params["task"])
        return Response(status_code=204)

    async def model(self, request: Request) -> Response:
        parcel = self._hub.held(self._joined(request), request.path_params["task"]).model
        if parcel is None or (index := _number(request.path_params["index"])) >= parcel.form.segments:
            raise Refusal(Fault.NO_SUCH_TASK, "this task has no such segment of a model")

        async def pieces() -> AsyncIterator[bytes | memoryview]:
            for piece in parcel.pieces(index):
                yield piece

        headers = {"content-length": str(parcel.file_size(index)), messages.CHECKSUM_HEADER: parcel.checksum_of(index)}
        return StreamingResponse(pieces(), headers=headers | _UNCACHED, media_type="application/octet-stream")

    async def answer(self, request: Request) -> Response:
        site, path = self._joined(request), request.path_params
        assert self._hub.run is not None
        _require_length(request, self._hub.run.segment_bytes + LONGEST_HEADER)
        values, checksum = _number(request.query_params.get("values")), request.headers.get(messages.CHECKSUM_HEADER)
        assignment = await self._hub.receive(
            site, path["task"], values, _number(path["index"]), checksum or "", request.stream()
        )
        await self._hub.complete(self._joined(request), assignment)
        return Response(status_code=204)


_UNCACHED = {"cache-control": "no-store"}


def _json(message: Message) -> Response:
    return Response(message.encode(), headers=_UNCACHED, media_type="application/json")


def _number(text: str | None) -> int:
    if not re.fullmatch("[0-9]{1,18}", text or ""):
        raise Refusal(
            Fault.MALFORMED, "a request must give its length, and any segment and count of values, as numbers"
        )
    return int(text or 0)


def _require_length(request: Request, limit: int) -> None:
    if (length := _number(request.headers.get("content-length"))) > limit:
        raise Refusal(Fault.TOO_LARGE, f"this request may have {limit:,} bytes, and has {length:,}")


async def _message[Kind: Message](request: Request, kind: type[Kind]) -> Kind:
    _require_length(request, LONGEST_MESSAGE)
    try:
        return kind.decode(await request.body())
    except ProtocolError as error:
        raise Refusal(Fault.MALFORMED, str(error)) from None


async def _refuse(request: Request, error: Exception) -> Response:
    refusal = error if isinstance(error, Refusal) else Refusal(Fault.MALFORMED, "the request is cut short or unknown")
    # A stranger keeps no connection, and an oversized body is not read to its end.
    closing = refusal.fault in (Fault.UNKNOWN, Fault.TOO_LARGE) or refusal is not error
    return PlainTextResponse(str(refusal), refusal.fault.value, {"connection": "close"} if closing else None)

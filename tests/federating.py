"""A coordinator and its sites on loopback, with real TLS. Here they are threads; `site_program.py` has processes."""

import json
import socket
import ssl
import threading
import time
from concurrent.futures import Future

import httpx
import pytest
import safetensors.torch
import torch
from support import Point, Push, push_session
from xxhash import xxh3_128

import feddl_torch as fdl

NAMES = ("ant", "bee", "cat")
# Sites that stay away, and heavy noise, are on purpose in these tests.
troubled = pytest.mark.filterwarnings("ignore::feddl_torch.FedDLWarning")
# Threads share the global random streams, which the batched engine notices.
threaded = pytest.mark.filterwarnings("ignore:Training clients one at a time")


def results(futures):
    return [future.result(60) for future in futures]


def in_background(function, *args, **options):
    future = Future()

    def work():
        try:
            future.set_result(function(*args, **options))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return future


def until(condition):
    for _ in range(6000):
        if found := condition():
            return found
        time.sleep(0.005)
    raise TimeoutError


class Network:
    def __init__(self, folder, names=NAMES):
        self.folder, self.names, self._opened = folder / "credentials", names, []
        fdl.issue_credentials(self.folder, names)

    def file(self, name):
        return self.folder / ("operator.json" if name == "operator" else f"sites/{name}.json")

    def serve(self, **options):
        self.clients = fdl.RemoteClients(self.folder, **{"port": 0, "deadline": 30, "wait": 30} | options)
        self.url, self.port = self.clients.url, int(self.clients.url.rsplit(":")[-1])
        self._opened.append(self.clients._remote.stop)
        return self.clients

    def session(self, serving=None, **options):
        return push_session(self.serve(**serving or {}), **options)

    def crash(self):
        self.clients._remote.stop()

    def join(self, name, data, *, model=None, trainer=None, **options):
        options = {"credentials": self.file(name), "wait": 10} | options
        trainer = trainer or Push(lr=1.0, batch_size=None)
        return in_background(fdl.join, self.url, model or Point(), trainer, data, **options)

    def join_all(self, clients, **options):
        return [self.join(name, data, **options) for name, data in zip(self.names, clients, strict=False)]

    def state(self, name):
        return next(site for site in self.clients.status()["sites"] if site["name"] == name)

    def tls(self):
        return ssl.create_default_context(cafile=self.folder / "authority.pem")

    def connect(self):
        raw = socket.create_connection(("127.0.0.1", self.port), timeout=20)
        connection = self.tls().wrap_socket(raw, server_hostname="127.0.0.1")
        self._opened.append(connection.close)
        return connection

    def by_hand(self, name, **options):
        site = ByHand(self, name, **options)
        self._opened.append(site.close)
        return site

    def close(self):
        for close in reversed(self._opened):
            close()


def segment(values):
    """The body and headers of a segment, made by safetensors itself."""
    checksum = xxh3_128(values.view(torch.uint8).numpy()).hexdigest()
    return {"content": safetensors.torch.save({"values": values}), "headers": {"feddl-checksum": checksum}}


class ByHand(httpx.Client):
    """A site that is written from docs/protocol.md, and can get things wrong."""

    def __init__(self, network, name, claims=None, instance="1"):
        token = json.loads(network.file(name).read_text())["token"]
        headers = {"feddl-protocol": "1", "feddl-instance": instance}
        super().__init__(
            base_url=network.url, auth=(claims or name, token), verify=network.tls(), headers=headers, timeout=30
        )

    def join(self, **declared):
        self.terms = self.get("/run").raise_for_status().json()
        self.post("/join", json={"run": self.terms["name"], **declared}).raise_for_status()
        return self

    def task(self):
        for _ in range(8):
            if (response := self.get("/task").raise_for_status()).status_code == 200:
                return response.json()
        raise TimeoutError

    def answer(self, task, values, index=0, count=None, **changes):
        values = torch.as_tensor(values, dtype=getattr(values, "dtype", torch.float32))
        path = f"/tasks/{task['id']}/answer/{index}?values={count or len(values)}"
        return self.put(path, **segment(values) | changes)

    def decline(self, task):
        self.delete(f"/tasks/{task['id']}").raise_for_status()

    def head(self, line, **headers):
        """A request's head as bytes, for a bare connection."""
        request = next(self.auth.auth_flow(self.build_request("GET", "/", headers=headers)))
        return b"\r\n".join([f"{line} HTTP/1.1".encode(), *map(b": ".join, request.headers.raw), b"", b""])

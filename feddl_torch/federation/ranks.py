"""Simulated clients, shared out among the processes of a `torchrun` job. All ranks are trusted."""

import hashlib
import heapq
import platform
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import Tensor, nn

from feddl_torch.data.reader import Data
from feddl_torch.engine.dispatch import Engine
from feddl_torch.engine.program import get_kernel_settings
from feddl_torch.engine.request import Request
from feddl_torch.errors import SettingError
from feddl_torch.federation.local import LocalFederation
from feddl_torch.precision import at_least_float32
from feddl_torch.privacy.plan import Collection, Plan
from feddl_torch.team import Team
from feddl_torch.weights import Layout, model_tensors, raw_bytes


def split_by_work(sizes: dict[int, int], workers: int) -> list[list[int]]:
    """Give each client, from the largest down, to the worker that has the fewest examples so far."""
    shares: list[list[int]] = [[] for _ in range(workers)]
    loads = [(0, worker) for worker in range(workers)]
    for client in sorted(sizes, key=sizes.__getitem__, reverse=True):
        load, worker = loads[0]
        shares[worker].append(client)
        heapq.heapreplace(loads, (load + sizes[client], worker))
    return shares


def _digest(text: str) -> int:
    return int.from_bytes(hashlib.sha256(text.encode()).digest()[:7], "little")


class RankFederation(LocalFederation):
    """Rank 0 alone draws the cohort, sees the sum and adds the noise. Every rank applies the released update."""

    def __init__(self, clients: Sequence[Data], engine: Engine, dropout_rate: float, device: torch.device) -> None:
        super().__init__(clients, engine, dropout_rate)
        self._team = Team(device)
        self.processes, self.leads = self._team.size, self._team.rank == 0

    def refuse_unfit_plan(self, plan: Plan) -> None:
        if plan.shape.secure and plan.shape.secure.masks:
            raise SettingError("ranks trust each other, so under torchrun use SecureAggregation(masks=False)")

    def all_or_none(self) -> AbstractContextManager[None]:
        return self._team.all_or_none()

    def agree(self, request: Request, settings: Callable[[Request], str]) -> Request:
        own = [_digest(settings(request)), _digest(_checksum(request.model)), request.seed]
        all_settings, checksums, seeds = zip(*self._team.exchange(own), strict=True)
        if len(set(all_settings)) > 1:
            raise SettingError("the ranks' sessions differ; run one script on all, or give each distributed=False")
        # Ranks start from different random weights, and `on_round` may change a model on one of them.
        if len(set(checksums)) > 1:
            for tensor in model_tensors(request.model):
                tensor.detach().copy_(self._team.broadcast(tensor.detach().contiguous()))
        return replace(request, seed=seeds[0])

    def from_leader(self, files: Mapping[str, bytes], names: Sequence[str]) -> Mapping[str, bytes]:
        team, received = self._team, {}
        sizes = team.exchange([len(files[name]) if name in files else -1 for name in names])[0]
        for name, size in zip(names, sizes, strict=True):
            if size >= 0:
                # One more byte, since a tensor cannot be made from none.
                own = torch.frombuffer(bytearray(files.get(name, bytes(size)) + b"."), dtype=torch.uint8)
                received[name] = bytes(raw_bytes(team.broadcast(own.to(team.device))[:-1]))
        return received

    def cohort(self, draw: Callable[[], list[int]]) -> list[int]:
        team = self._team
        with team.all_or_none():
            drawn = [] if team.rank else draw()
        size = team.exchange([len(drawn)])[0][0]
        return team.broadcast(torch.tensor(drawn or [0] * size, device=team.device)).tolist() if size else []

    def collect(self, request: Request, cohort: Sequence[int], collection: Collection) -> None:
        share = self._own_share(request, self._staying(request, cohort))
        with self._team.all_or_none():
            self._collect_from(share, request, cohort, collection)
        collection.reducer.combine(self._team)
        request.tally.combine(self._team)

    def _own_share(self, request: Request, cohort: Sequence[int]) -> list[int]:
        team, sizes = self._team, [0] * -(-len(cohort) // self._team.size)
        if not cohort:
            return []
        if request.private and self._ranks_differ(request.layout.device):
            # Unlike ranks round differently, so a client's rank must not depend on the cohort.
            return [client for client in cohort if client % team.size == team.rank]
        with team.all_or_none():
            measured = cohort[team.rank :: team.size]
            found = self.roster(request).sizes(measured)
            sizes[: len(measured)] = [found.get(client, 0) for client in measured]
        in_order = (size for column in zip(*team.exchange(sizes), strict=True) for size in column)
        return split_by_work(dict(zip(cohort, in_order, strict=False)), team.size)[team.rank]

    def _ranks_differ(self, device: torch.device) -> bool:
        hardware = torch.cuda.get_device_name(device) if device.type == "cuda" else _describe_cpu()
        digests = self._team.exchange([_digest(repr((hardware, torch.__version__, get_kernel_settings())))])
        return len({digest for (digest,) in digests}) > 1

    def released(self, release: Callable[[], Tensor], layout: Layout) -> Tensor:
        with self._team.all_or_none():
            update = layout.scratch("received") if self._team.rank else release()
        width = self._team.exchange([len(update)])[0][0]
        return self._team.broadcast(update if len(update) == width else update.new_empty(width))


def _describe_cpu() -> str:
    """Math libraries also select kernels by vendor and cache size, so only one host counts as one kind of CPU."""
    return f"{platform.node()} {torch.backends.cpu.get_cpu_capability()}"


def _checksum(model: nn.Module) -> str:
    sums = [tensor.detach().sum(dtype=at_least_float32(tensor.dtype)).double() for tensor in model_tensors(model)]
    return str(torch.stack(sums).tolist())

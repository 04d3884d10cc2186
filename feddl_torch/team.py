"""The processes that train together under `torchrun`. Only plain tensors pass between them."""

import atexit
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from feddl_torch.errors import WorkerError, one_line

_MESSAGE_BYTES = 400


def _joined() -> bool:
    return dist.is_available() and dist.is_initialized()


def _launched() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def process_count() -> int:
    return dist.get_world_size() if _joined() else int(os.environ["WORLD_SIZE"]) if _launched() else 1


def own_device(device: str | torch.device) -> str | torch.device:
    """Under `torchrun`, plain `"cuda"` means the GPU of this process's local rank."""
    return f"cuda:{os.environ['LOCAL_RANK']}" if str(device) == "cuda" and _launched() else device


class Team:
    """Every rank must make the same calls in the same order. Rank 0 leads."""

    def __init__(self, device: torch.device) -> None:
        if not _joined():
            on_gpu = device.type == "cuda"
            self._call(dist.init_process_group, "nccl" if on_gpu else "gloo", device_id=device if on_gpu else None)
            atexit.register(lambda: dist.destroy_process_group() if _joined() else None)
        self.device = device
        self.rank, self.size = dist.get_rank(), dist.get_world_size()

    def _call(self, collective: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        try:
            collective(*args, **kwargs)
        except RuntimeError as error:
            raise WorkerError(f"a worker was lost, so the job ends ({one_line(error)})") from error

    def broadcast(self, tensor: Tensor) -> Tensor:
        """Overwrite a contiguous tensor with the leader's."""
        self._call(dist.broadcast, tensor, 0)
        return tensor

    def sum_to_leader(self, tensor: Tensor) -> None:
        """The leader's tensor becomes the sum. The others' become undefined."""
        self._call(dist.reduce, tensor, 0)

    def exchange(self, values: Sequence[Any], dtype: torch.dtype = torch.int64) -> list[list[Any]]:
        """Every rank's values, by rank. All give equally many."""
        own = torch.tensor(values, dtype=dtype, device=self.device)
        gathered = [torch.empty_like(own) for _ in range(self.size)]
        self._call(dist.all_gather, gathered, own)
        return torch.stack(gathered).tolist()

    def rows_to_leader(self, rows: Tensor) -> list[Tensor]:
        """On the leader, every rank's rows. Their number may differ."""
        counts = [count for (count,) in self.exchange([len(rows)])]
        if self.rank:
            if len(rows):
                self._call(dist.send, rows.contiguous(), 0)
            return []
        received = {rank: rows.new_empty(count, *rows.shape[1:]) for rank, count in enumerate(counts) if rank and count}
        for rank, buffer in received.items():
            self._call(dist.recv, buffer, rank)
        return [rows, *received.values()]

    @contextmanager
    def all_or_none(self) -> Iterator[None]:
        """If the body raises on one rank it raises on all, so none is left waiting. It must not use the team."""
        try:
            yield
        except Exception as error:
            self._first_failure(one_line(error))
            raise
        if failure := self._first_failure(""):
            raise WorkerError(failure)

    def _first_failure(self, own: str) -> str:
        if not any(failed for (failed,) in self.exchange([bool(own)])):
            return ""
        messages = self.exchange(list(own.encode(errors="replace")[:_MESSAGE_BYTES].ljust(_MESSAGE_BYTES)), torch.uint8)
        texts = (bytes(message).decode(errors="replace").strip() for message in messages)
        return next(f"rank {rank} failed with {text}" for rank, text in enumerate(texts) if text)

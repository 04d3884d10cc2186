"""Moves the examples that clients will read to the GPU ahead of their steps, in one transfer for many clients.

Nothing is kept between rounds, so a write to a data set, by any route, is always seen.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from itertools import groupby, islice

import torch
from torch import Tensor

from feddl_torch.engine.batching import Batch
from feddl_torch.engine.scheduler import Job
from feddl_torch.engine.slots import upload
from feddl_torch.memory import working_bytes


def stage_batches(jobs: Iterator[Job], device: torch.device) -> Iterator[Job]:
    """The same jobs. On CUDA, the batches of as many as fill a step become rows of one table on the device."""
    for job in jobs:
        yield from _stage([job, *islice(jobs, job.steps[0].width - 1)], device) if device.type == "cuda" else [job]


def _stage(jobs: list[Job], device: torch.device) -> list[Job]:
    groups: dict[Hashable, list[Batch]] = defaultdict(list)
    remaining_bytes = working_bytes(device)
    for job in jobs:
        for batch, slots in zip(job.batches, job.steps, strict=True):
            if batch.indices and (remaining_bytes := remaining_bytes - slots.batch_bytes) >= 0:
                groups[slots].append(batch)
    for batches in groups.values():
        runs = [list(run) for _, run in groupby(batches, lambda batch: id(batch.tensors))]
        indices = [[index for batch in run for index in batch.indices or ()] for run in runs]
        columns = zip(*(run[0].tensors for run in runs), strict=True)
        tables, start = tuple(_gather_column(column, indices, device) for column in columns), 0
        for batch in batches:
            end = start + len(batch.indices or ())
            batch.tensors, batch.indices, start = tables, list(range(start, end)), end
    return jobs


@torch.no_grad()
def _gather_column(sources: Sequence[Tensor], indices: list[list[int]], device: torch.device) -> Tensor:
    first, sizes = sources[0], list(map(len, indices))
    table = torch.empty(sum(sizes), *first.shape[1:], dtype=first.dtype, device=first.device, pin_memory=first.is_cpu)
    index = upload([index for run in indices for index in run], first.device)
    for source, rows, out in zip(sources, index.split(sizes), table.split(sizes), strict=True):
        torch.index_select(source.to(first.device), 0, rows, out=out)
    return table.to(device, non_blocking=True)

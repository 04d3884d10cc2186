"""Who is there, and which task each site has. State changes only on the server's event loop."""

import asyncio
import math
import queue
import time
from collections.abc import AsyncIterator, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from torch import Tensor

from feddl_torch.network.credentials import LiveRoster
from feddl_torch.network.messages import Declaration, Fault, Reason, Refusal, Run, SiteState, SiteStatus, Task
from feddl_torch.network.segments import Form, Parcel
from feddl_torch.network.spool import Spool, Upload

_TICK = 0.05


@dataclass(eq=False)
class Assignment:
    """One task of one site.

    Attributes:
        reply: The form of its answer. With `shorter`, it may have fewer values.
        once: A site that restarts does not get it again, since a second answer would spend more privacy.
        declared: If set, it holds only for a site that has declared this.
        holder: The site's process that was given it.
        objection: Why a whole answer was refused.
    """

    task: Task
    model: Parcel | None = None
    reply: Form | None = None
    shorter: bool = False
    once: bool = False
    declared: Declaration | None = None
    holder: str | None = None
    upload: Upload | None = None
    state: Literal["awaited", "whole", "dropped"] = "awaited"
    objection: str | None = None
    judged: asyncio.Event = field(default_factory=asyncio.Event)


@dataclass(eq=False)
class Seat:
    """One place on the roster.

    Attributes:
        instance: Names the process that has joined for it.
        taken: The training tasks that it was given.
    """

    id: int
    name: str
    instance: str | None = None
    declared: Declaration | None = None
    seen: float = -math.inf
    reason: Reason | None = None
    assignment: Assignment | None = None
    taken: int = 0
    answered: int = 0
    missed: int = 0
    wake: asyncio.Event = field(default_factory=asyncio.Event)


class Hub:
    """Requests reach it on the event loop. `exchange` is for the thread that runs the round."""

    def __init__(self, roster: LiveRoster, names: list[str], deadline: float, patience: float) -> None:
        self.roster, self.deadline, self.patience = roster, deadline, patience
        self.sites = [Seat(position, name) for position, name in enumerate(names)]
        self.by_name = {site.name: site for site in self.sites}
        self.run: Run | None = None
        self.announced_at, self.announced = math.inf, asyncio.Event()
        self.spool, self._changed, self.closing = Spool(), asyncio.Event(), False
        self._whole: queue.SimpleQueue[tuple[Seat, Assignment] | None] = queue.SimpleQueue()

    async def announce(self, run: Run) -> None:
        """Sites that joined under other terms must join again."""
        self.run, self.announced_at = run, time.monotonic()
        for site in self.sites:
            site.instance = site.declared = None
        self.announced.set()

    def enrolled(self) -> list[Seat]:
        """The sites that have not been revoked."""
        digests = self.roster.last_good().sites
        return [site for site in self.sites if digests.get(site.name)]

    def online(self, site: Seat) -> bool:
        return site.instance is not None and time.monotonic() - site.seen <= self.patience

    def join(self, site: Seat, instance: str, declared: Declaration) -> None:
        if self.run is None or declared.run != self.run.name:
            raise Refusal(Fault.NOT_JOINED, "the terms of the run have changed")
        if site.instance != instance:
            self._interrupt(site)
        site.instance, site.declared, site.reason, site.seen = instance, declared, None, time.monotonic()

    def leave(self, site: Seat, instance: str, reason: Reason) -> None:
        """A process that never joined cannot take a running one's place by leaving."""
        if site.instance == instance or not self.online(site):
            self._interrupt(site)
            site.instance, site.reason = None, reason

    def _interrupt(self, site: Seat) -> None:
        """The site's process has ended, and what it had uploaded is of no use."""
        if (assignment := site.assignment) and assignment.holder and assignment.state == "awaited":
            if assignment.once:
                self._drop(assignment)
            elif assignment.upload:
                assignment.upload.discard()
                assignment.upload = None
        site.wake.set()

    def _drop(self, assignment: Assignment) -> None:
        if assignment.state == "awaited":
            assignment.state = "dropped"
            if assignment.upload:
                assignment.upload.discard()
            self._changed.set()

    def heard(self, site: Seat, instance: str) -> None:
        if site.instance is None:
            raise Refusal(Fault.NOT_JOINED, "this site has not joined the run")
        if site.instance != instance:
            raise Refusal(Fault.FORBIDDEN, f"another process has since joined with the credential of {site.name}")
        site.seen = time.monotonic()

    async def await_task(self, site: Seat, seconds: float) -> None:
        if not (self.closing or (site.assignment and site.assignment.state == "awaited")):
            site.wake.clear()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(site.wake.wait(), seconds)

    def hand_out(self, site: Seat) -> Task | None:
        if self.closing:
            raise Refusal(Fault.UNAVAILABLE, "the coordinator is stopping")
        if (assignment := site.assignment) and assignment.declared not in (None, site.declared):
            self._drop(assignment)
        if assignment is None or assignment.state != "awaited":
            return None
        site.taken += assignment.holder is None and assignment.task.kind == "train"
        assignment.holder = site.instance
        return assignment.task

    def held(self, site: Seat, task_id: str) -> Assignment:
        assignment = site.assignment
        ours = assignment and (assignment.task.id, assignment.holder) == (task_id, site.instance)
        if not (assignment and ours) or assignment.state == "dropped":
            raise Refusal(Fault.NO_SUCH_TASK, "this site has no such task: it was not drawn, or the round is over")
        return assignment

    def decline(self, site: Seat, task_id: str) -> None:
        self._drop(self.held(site, task_id))

    async def receive(
        self, site: Seat, task_id: str, values: int, index: int, checksum: str, pieces: AsyncIterator[bytes]
    ) -> Assignment:
        """Store one segment."""
        assignment = self.held(site, task_id)
        if (form := assignment.reply) is None or values > form.values:
            raise Refusal(Fault.TOO_LARGE, f"this task takes no answer of {values:,} values")
        if assignment.upload is None and (values == form.values or (assignment.shorter and values)):
            assignment.upload = Upload(self.spool, form._replace(values=values))
        if (upload := assignment.upload) is None or values != upload.form.values or index >= upload.form.segments:
            raise Refusal(Fault.MALFORMED, f"the answer to this task has no segment {index} of {values:,} values")
        await upload.receive(index, checksum, pieces)
        return assignment

    async def complete(self, site: Seat, assignment: Assignment) -> None:
        """If an answer is whole, hand it to the round, once, and wait to hear whether it counts."""
        if not (assignment.upload and assignment.upload.whole):
            return
        if assignment.state == "awaited":
            assignment.state = "whole"
            self._whole.put((site, assignment))
            self._changed.set()
        await assignment.judged.wait()
        if assignment.objection:
            raise Refusal(Fault.INVALID, assignment.objection)

    def exchange(
        self, loop: asyncio.AbstractEventLoop, assignments: Mapping[int, Assignment]
    ) -> Iterator[tuple[int, Tensor]]:
        """Yield each whole answer, which lasts until the next. To refuse one, set its `objection` meanwhile."""
        whole = self._whole = queue.SimpleQueue()
        supervising = asyncio.run_coroutine_threadsafe(self._supervise(assignments), loop)
        supervising.add_done_callback(lambda _: whole.put(None))
        try:
            while answer := whole.get():
                site, assignment = answer
                assert assignment.upload is not None
                yield site.id, self.spool.read(assignment.upload)
                loop.call_soon_threadsafe(self._judge, assignment)
            supervising.result()
        finally:
            supervising.cancel()
            asyncio.run_coroutine_threadsafe(self._conclude(assignments), loop).result()

    def _judge(self, assignment: Assignment) -> None:
        if assignment.upload:
            assignment.upload.discard()
        assignment.judged.set()

    async def _supervise(self, assignments: Mapping[int, Assignment]) -> None:
        """Wait for those who are still heard from, up to the deadline."""
        self.spool.clear(max((each.reply.nbytes for each in assignments.values() if each.reply), default=0))
        for client, assignment in assignments.items():
            self.sites[client].assignment = assignment
            self.sites[client].wake.set()
        end, sites = time.monotonic() + self.deadline, [self.sites[client] for client in assignments]
        while not self.closing and time.monotonic() < end and any(map(self._expected, sites)):
            self._changed.clear()
            with suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._changed.wait(), _TICK)
        for assignment in assignments.values():
            self._drop(assignment)

    def _expected(self, site: Seat) -> bool:
        # After a restart, sites need a moment to find the coordinator again.
        heard = time.monotonic() - max(site.seen, self.announced_at) <= self.patience
        return heard and not site.reason and site.assignment is not None and site.assignment.state == "awaited"

    async def _conclude(self, assignments: Mapping[int, Assignment]) -> None:
        for assignment in assignments.values():
            self._drop(assignment)
            if not assignment.judged.is_set():
                assignment.objection = "the round went on without this answer"
                self._judge(assignment)
            # A repeated last segment still gets its verdict, but the weights are not kept for it.
            assignment.model = None

    async def close(self) -> None:
        self.closing = True
        self.announced.set()
        for site in self.sites:
            site.wake.set()

    def site_statuses(self, *, turns: bool) -> list[SiteStatus]:
        enrolled = set(self.enrolled())

        def state(site: Seat) -> SiteState:
            if site not in enrolled or site.reason:
                return "left" if site in enrolled else "revoked"
            if not self.online(site):
                return "silent" if site.instance else "never seen"
            return "working" if turns and site.assignment and site.assignment.state == "awaited" else "online"

        return [
            SiteStatus(
                name=site.name,
                state=state(site),
                reason=site.reason,
                answered=site.answered if turns else None,
                missed=site.missed if turns else None,
            )
            for site in self.sites
        ]

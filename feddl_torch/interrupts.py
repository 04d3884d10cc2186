"""Ctrl-C and SIGTERM wait for the round in progress, which has already been paid for."""

import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from types import FrameType
from typing import Any


class _Deferral:
    def __init__(self) -> None:
        self._process = os.getpid()
        self._received: list[int] = []
        handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
        self.previous: dict[int, Any] = {n: old for n, old in handlers.items() if old not in (None, signal.SIG_IGN)}

    def __call__(self, number: int, frame: FrameType | None) -> None:
        self._received.append(number)
        if os.getpid() != self._process:
            # A forked child, such as a loader's worker, has no round to finish.
            signal.signal(number, self.previous[number])
            signal.raise_signal(number)
        elif len(self._received) > 1:
            self.deliver(frame)
        else:
            # Not `print`, which a signal may have interrupted.
            with suppress(OSError):
                os.write(2, b"\nStopping once this round is saved. Interrupt again to stop now.\n")

    def deliver(self, frame: FrameType | None) -> None:
        received, self._received = self._received, []
        for number in dict.fromkeys(received):
            if not callable(handler := self.previous[number]):
                raise SystemExit(128 + number)
            handler(number, frame)


@contextmanager
def interrupts_deferred() -> Iterator[None]:
    """The first signal takes its usual effect when the outermost of these blocks ends, and a second one at once.

    An error in the block goes first.
    """
    deferral = _Deferral()
    nested = any(isinstance(handler, _Deferral) for handler in deferral.previous.values())
    if nested or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        for number in deferral.previous:
            signal.signal(number, deferral)
        yield
    finally:
        for number, handler in deferral.previous.items():
            if signal.getsignal(number) is deferral:
                signal.signal(number, handler)
    deferral.deliver(None)

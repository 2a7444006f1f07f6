"""The one thread that analyses: neither jedi nor the analysis is thread-safe. Urgent work goes first."""

from __future__ import annotations

import asyncio
import threading
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from pathlib import Path
from typing import Any, TypeVar

# The analysis recurses thousands of frames deep, and some systems give a thread only 128 KB.
STACK_BYTES = 128 * 1024 * 1024

T = TypeVar("T")


class Urgency(IntEnum):
    AWAITED = 0  # someone is looking at the place where the answer will appear
    DECORATION = 1  # hints and lenses, which editors ask for by themselves
    ACTIONS = 2  # asked for at every move of the cursor, and each fix takes a rehearsal
    BACKGROUND = 3


class _Abandoned(BaseException):
    """Not an Exception, so that nothing in the analysis takes it for a fault."""


@dataclass(eq=False)
class _Job:
    work: Callable[[], Any]
    urgency: Urgency
    subject: Path | None
    future: asyncio.Future[Any]
    must_yield: bool = False


class Worker:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[_Job] = []  # oldest first, with the running one
        self._running: _Job | None = None
        # The size applies to every thread started while it is set.
        usual = threading.stack_size(STACK_BYTES)
        try:
            threading.Thread(target=self._work, name="analysis", daemon=True).start()
        finally:
            threading.stack_size(usual)

    def run(self, work: Callable[[], T], urgency: Urgency, subject: Path | None = None) -> asyncio.Future[T]:
        """Cancelling the future drops the work. It may be abandoned at a checkpoint and begun again.

        More urgent work interrupts it, unless both have the same `subject`: the file whose analysis is all
        that it does, and which the other would only have to start over.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        job = _Job(work, urgency, subject, future)
        with self._changed:
            running = self._running
            if running and urgency < running.urgency and (subject is None or subject != running.subject):
                running.must_yield = True
            self._waiting.append(job)
            self._changed.notify()
        future.add_done_callback(lambda _: self._remove(job))
        return future

    def checkpoint(self) -> None:
        """For the running work to call often."""
        if self._running is not None and self._running.must_yield:
            raise _Abandoned

    def _work(self) -> None:
        while True:
            self._work_once()  # in a frame of its own, which keeps no old analysis alive while it waits

    def _work_once(self) -> None:
        with self._changed:
            self._running = None
            self._changed.wait_for(lambda: self._waiting)
            job = self._running = min(self._waiting, key=lambda job: job.urgency)
            job.must_yield = False
        try:
            self._finish(job, job.future.set_result, job.work())
        except _Abandoned:
            pass
        except BaseException as error:
            self._finish(job, job.future.set_exception, error)

    def _finish(self, job: _Job, settle: Callable[[Any], None], outcome: object) -> None:
        def deliver() -> None:
            if not job.future.done():
                settle(outcome)

        self._remove(job)
        job.future.get_loop().call_soon_threadsafe(deliver)

    def _remove(self, job: _Job) -> None:
        with self._changed:
            job.must_yield = True
            if job in self._waiting:
                self._waiting.remove(job)

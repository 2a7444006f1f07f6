"""The one thread that analyses: neither jedi nor the analysis is thread-safe. Urgent work goes first."""

from __future__ import annotations

import asyncio
import sys
import threading
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from enum import IntEnum
from importlib import import_module
from typing import Any, TypeVar

from gradsight.engine.analysis import Underway
from gradsight.interp.stack import with_deep_stack
from gradsight.lsp.garbage import Collector

# The analysis recurses thousands of frames deep, and some systems give a thread only 128 KB.
STACK_BYTES = 128 * 1024 * 1024
# A collection stops every thread, so it waits for a pause in which the user is likely to be reading.
IDLE_SECONDS = 2.0
SLEEP_SECONDS = 60.0
# A shorter pause, for when a job has left much garbage. The editor's follow-up requests come within it.
QUIET_SECONDS = 0.2
# Loaded when idle, so that the first edit neither waits for them nor gets a version installed since.
_LOADED_WHEN_IDLE = (
    "gradsight.engine.entries",
    "gradsight.ide.hover",
    "gradsight.ide.hints",
    "gradsight.ide.lenses",
)

T = TypeVar("T")


class Urgency(IntEnum):
    AWAITED = 0  # someone is looking at the place where the answer will appear
    DECORATION = 1  # hints and lenses, which editors ask for by themselves
    ACTIONS = 2  # asked for at every move of the cursor, and each fix takes an analysis
    BACKGROUND = 3


class _Abandoned(BaseException):
    """Not an Exception, so that no `except Exception` in the analysis catches it."""


@dataclass(eq=False)
class _Job:
    work: Callable[[], Any]
    urgency: Urgency
    future: asyncio.Future[Any]
    is_dropped: bool = False
    is_ready: Callable[[], bool] = lambda: True  # false while it needs the result of an interrupted job


def _depth() -> int:
    return sum(1 for _ in traceback.walk_stack(sys._getframe()))


class Worker:
    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._waiting: list[_Job] = []  # oldest first
        self._running: list[_Job] = []  # each has interrupted the one before it
        self.collector = Collector()
        # The size applies to every thread started while it is set.
        usual = threading.stack_size(STACK_BYTES)
        try:
            threading.Thread(target=with_deep_stack, args=[self._work], name="analysis", daemon=True).start()
        finally:
            threading.stack_size(usual)

    def run(self, work: Callable[[], T], urgency: Urgency) -> asyncio.Future[T]:
        """Cancelling the future drops the work, at its next checkpoint if it has begun.

        More urgent work runs inside a checkpoint.
        """
        future: asyncio.Future[T] = asyncio.get_running_loop().create_future()
        job = _Job(work, urgency, future)
        with self._changed:
            self._waiting.append(job)
            self._changed.notify()
        future.add_done_callback(lambda _: self._drop(job))
        return future

    def checkpoint(self) -> None:
        """Run more urgent jobs, and stop if this one was dropped. The running job calls it often."""
        running = self._running[-1]
        while not running.is_dropped and self._waiting and (job := self._take(running)):
            # Raise the recursion limit by the interrupted job's depth, so that this job gets its full stack.
            limit = sys.getrecursionlimit()
            sys.setrecursionlimit(limit + _depth())
            self._do(job)
            sys.setrecursionlimit(limit)
        if running.is_dropped:
            raise _Abandoned
        self.collector.at_checkpoint()

    def make_room(self) -> None:
        """Collect garbage if it is due. The running job calls this before it allocates much memory."""
        self.collector.before_analysis(is_awaited=self._running[-1].urgency is Urgency.AWAITED)

    def _work(self) -> None:
        while True:
            if not self._gets_work(QUIET_SECONDS):
                self.collector.when_busy()
            pause = IDLE_SECONDS
            while not self._gets_work(pause):
                for module in _LOADED_WHEN_IDLE:
                    import_module(module)
                self.collector.when_idle()
                pause = SLEEP_SECONDS
            self._do(self._take(None))  # a variable for the job would keep an old analysis alive

    def _gets_work(self, seconds: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: bool(self._waiting), seconds)

    def _take(self, interrupted: _Job | None) -> _Job | None:
        with self._changed:
            first = min((job.urgency for job in self._waiting), default=None)
            if first is None or (interrupted and interrupted.urgency <= first):
                return None
            # If the most urgent jobs are not ready, take none: the interrupted job must finish what they
            # need.
            if job := next((job for job in self._waiting if job.urgency == first and job.is_ready()), None):
                self._waiting.remove(job)
            return job

    def _do(self, job: _Job | None) -> None:
        if job is None:
            return
        self._running.append(job)
        try:
            self._finish(job, job.future.set_result, job.work())
        except _Abandoned:
            pass
        except Underway as needed:
            job.is_ready = needed.is_over
            with self._changed:
                self._waiting[:0] = [] if job.is_dropped else [job]
        except BaseException as error:
            self._finish(job, job.future.set_exception, error)
        self._running.pop()

    def _finish(self, job: _Job, settle: Callable[[Any], None], outcome: object) -> None:
        def deliver() -> None:
            if not job.future.done():
                settle(outcome)

        job.future.get_loop().call_soon_threadsafe(deliver)

    def _drop(self, job: _Job) -> None:
        with self._changed:
            job.is_dropped = True
            if job in self._waiting:
                self._waiting.remove(job)

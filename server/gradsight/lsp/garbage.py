"""When the server collects cycles.

Each edit leaves a whole trace as garbage. Python's collector is off during an analysis, so its own schedule
would let dozens of traces pile up, and then pause the server in the middle of a request.
"""

from __future__ import annotations

import gc
import sys

# How far the heap may grow, as a share of what was alive last time.
GROWTH_WHEN_IDLE = 0.1
GROWTH_WHEN_BUSY = 0.25
# The answers that follow from one analysis go out first.
JOBS_OF_GRACE = 4


class Collector:
    def __init__(self) -> None:
        self._alive = sys.getallocatedblocks()
        self._jobs_overdue = 0

    def when_idle(self) -> None:
        if self._has_grown(GROWTH_WHEN_IDLE):
            self._collect()

    def after_job(self) -> None:
        self._jobs_overdue += self._has_grown(GROWTH_WHEN_BUSY)
        if self._jobs_overdue > JOBS_OF_GRACE:
            self._collect()

    def _has_grown(self, share: float) -> bool:
        return sys.getallocatedblocks() >= self._alive * (1 + share)  # always, where Python counts no blocks

    def _collect(self) -> None:
        gc.collect()
        self._alive, self._jobs_overdue = sys.getallocatedblocks(), 0

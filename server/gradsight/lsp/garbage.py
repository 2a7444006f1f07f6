"""When the server collects cycles.

Each edit leaves a whole trace as garbage. Python's collector is off during an analysis, so its own schedule
would let dozens of traces pile up, and then pause the server in the middle of a request.
"""

from __future__ import annotations

import gc
import math
import sys
from collections.abc import Callable

# How far the heap may grow, as a share of what was alive last time.
GROWTH_WHEN_IDLE = 0.1
GROWTH_WHEN_BUSY = 0.25
# While the user waits for an answer, collect only once the heap has grown by this much, about 30 MB.
BLOCKS_OF_GRACE = 300_000
# A heap of about 250 MB is crowded: an analysis that has grown it by 10 MB then takes the caches' memory.
CROWDED_BLOCKS = 2_200_000
LARGE_ANALYSIS_BLOCKS = 100_000
CHECKPOINTS_PER_LOOK = 16  # counting the blocks takes a while


class Collector:
    def __init__(self) -> None:
        self._alive = self._old = sys.getallocatedblocks()  # after a full collection, and after any
        self.release: Callable[[], None] = lambda: None  # drops what is kept only to save time
        self._crowded_at = math.inf
        self._checkpoints = 0
        self._has_made_room = False  # in the running analysis

    def when_idle(self) -> None:
        if _has_reached(self._alive * (1 + GROWTH_WHEN_IDLE)):
            self._collect()

    def when_busy(self) -> None:
        if _has_reached(self._alive * (1 + GROWTH_WHEN_BUSY)):
            self._collect()

    def before_analysis(self, is_awaited: bool) -> None:
        if is_awaited and _has_reached(self._old + BLOCKS_OF_GRACE):
            self._collect_young()  # the traces of the last edits are among those
        if not is_awaited or _has_reached(CROWDED_BLOCKS):
            self.when_busy()
        self._expect_growth()
        self._has_made_room = False

    def at_checkpoint(self) -> None:
        """Python seldom gives memory back, so make room before the heap reaches a new peak."""
        self._checkpoints += 1
        if not self._checkpoints % CHECKPOINTS_PER_LOOK and sys.getallocatedblocks() > self._crowded_at:
            self.release()
            if self._has_made_room:
                self._collect_young()
            else:
                self._collect()
            self._expect_growth()
            self._has_made_room = True

    def _expect_growth(self) -> None:
        self._crowded_at = max(CROWDED_BLOCKS, sys.getallocatedblocks() + LARGE_ANALYSIS_BLOCKS)

    def _collect(self) -> None:
        gc.collect()
        self._alive = self._old = sys.getallocatedblocks()

    def _collect_young(self) -> None:
        """Search only what was made since the last collection."""
        gc.collect(0)
        self._old = sys.getallocatedblocks()


def _has_reached(blocks: float) -> bool:
    return not 0 < sys.getallocatedblocks() < blocks  # some Pythons always report 0 blocks

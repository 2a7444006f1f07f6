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
# While the user waits for an answer, collect only if the heap has also grown by this much, about 50 MB.
BLOCKS_OF_GRACE = 500_000
# A heap of about 200 MB is crowded: an analysis that has grown it by 20 MB then takes the caches' memory.
CROWDED_BLOCKS = 1_700_000
LARGE_ANALYSIS_BLOCKS = 200_000
CHECKPOINTS_PER_LOOK = 64  # counting the blocks takes a while


class Collector:
    def __init__(self) -> None:
        self._alive = sys.getallocatedblocks()
        self.release: Callable[[], None] = lambda: None  # drops what is kept only to save time
        self._crowded_at = math.inf
        self._checkpoints = 0
        self._has_made_room = False  # in the running analysis

    def before_analysis(self, is_awaited: bool) -> None:
        self.when_busy(is_awaited)
        self._expect_growth()
        self._has_made_room = False

    def at_checkpoint(self) -> None:
        """Python seldom gives memory back, so make room before the heap reaches a new peak."""
        self._checkpoints += 1
        if not self._checkpoints % CHECKPOINTS_PER_LOOK and sys.getallocatedblocks() > self._crowded_at:
            self.release()
            if self._has_made_room:
                gc.collect(0)  # searches only what was made since then
            else:
                self._collect()
            self._expect_growth()
            self._has_made_room = True

    def _expect_growth(self) -> None:
        self._crowded_at = max(CROWDED_BLOCKS, sys.getallocatedblocks() + LARGE_ANALYSIS_BLOCKS)

    def when_idle(self) -> None:
        self._collect_beyond(self._alive * GROWTH_WHEN_IDLE)

    def when_busy(self, is_awaited: bool) -> None:
        self._collect_beyond(max(self._alive * GROWTH_WHEN_BUSY, BLOCKS_OF_GRACE if is_awaited else 0))

    def _collect_beyond(self, growth: float) -> None:
        blocks = sys.getallocatedblocks()
        if blocks >= self._alive + growth or not blocks:  # some Pythons always report 0 blocks
            self._collect()

    def _collect(self) -> None:
        gc.collect()
        self._alive = sys.getallocatedblocks()

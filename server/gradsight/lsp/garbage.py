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
# While the user waits for an answer, collect only if the heap has also grown by this much, about 50 MB.
BLOCKS_OF_GRACE = 500_000


class Collector:
    def __init__(self) -> None:
        self._alive = sys.getallocatedblocks()

    def when_idle(self) -> None:
        self._collect_beyond(self._alive * GROWTH_WHEN_IDLE)

    def when_busy(self, is_awaited: bool) -> None:
        self._collect_beyond(max(self._alive * GROWTH_WHEN_BUSY, BLOCKS_OF_GRACE if is_awaited else 0))

    def _collect_beyond(self, growth: float) -> None:
        blocks = sys.getallocatedblocks()
        if blocks >= self._alive + growth or not blocks:  # some Pythons always report 0 blocks
            gc.collect()
            self._alive = sys.getallocatedblocks()

"""A large analysis gets the memory of the server's caches, and only in a crowded heap."""

import sys

import pytest

from gradsight.lsp import garbage

GROWTH = 20_000


@pytest.mark.parametrize(
    ("room", "growths", "releases"),
    [(0, [GROWTH // 4], 0), (0, [2 * GROWTH, 0, 2 * GROWTH], 2), (10 * GROWTH, [2 * GROWTH] * 2, 0)],
    ids=["a small analysis", "a large one", "a large one with room"],
)
def test_the_caches_are_released(room, growths, releases, monkeypatch):
    collector, released, held = garbage.Collector(), [], []
    collector.release = lambda: released.append(True)
    monkeypatch.setattr(garbage, "CROWDED_BLOCKS", sys.getallocatedblocks() + room)
    monkeypatch.setattr(garbage, "LARGE_ANALYSIS_BLOCKS", GROWTH)
    collector.before_analysis(is_awaited=False)
    for growth in growths:
        held += [object() for _ in range(growth)]
        for _ in range(garbage.CHECKPOINTS_PER_LOOK):
            collector.at_checkpoint()
    assert len(released) == releases

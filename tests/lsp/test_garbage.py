"""A large analysis gets the memory of the server's caches, and only in a crowded heap."""

from types import SimpleNamespace

import pytest

from gradsight.lsp import garbage
from gradsight.lsp.garbage import CROWDED_BLOCKS, LARGE_ANALYSIS_BLOCKS

MUCH = LARGE_ANALYSIS_BLOCKS + 1


@pytest.mark.parametrize(
    ("start", "growths", "expected"),
    [
        (CROWDED_BLOCKS, [MUCH // 2], []),
        (CROWDED_BLOCKS - 3 * MUCH, [MUCH, MUCH], []),
        (CROWDED_BLOCKS, [MUCH, 0, MUCH], ["release", "all", "release", "young"]),
    ],
    ids=["a small analysis", "a large one with room", "a large one"],
)
def test_the_caches_are_released_and_the_whole_heap_is_searched_once(start, growths, expected, monkeypatch):
    blocks, done = [start], []
    monkeypatch.setattr(garbage, "sys", SimpleNamespace(getallocatedblocks=lambda: sum(blocks)))
    monkeypatch.setattr(
        garbage, "gc", SimpleNamespace(collect=lambda *age: done.append("young" if age else "all"))
    )
    collector = garbage.Collector()
    collector.release = lambda: done.append("release")
    collector.before_analysis(is_awaited=False)
    for growth in growths:
        blocks.append(growth)
        for _ in range(garbage.CHECKPOINTS_PER_LOOK):
            collector.at_checkpoint()
    assert done == expected

"""What hover and inlay hints both read from the values that a name had."""

from __future__ import annotations

from pathlib import Path

from gradsight.domain import shapes
from gradsight.domain.choices import tensor_behind
from gradsight.domain.tensors import Snapshot
from gradsight.domain.trace import ObservedValue, Trace
from gradsight.engine.analysis import Analysis


def traces_of(analysis: Analysis, path: Path) -> list[Trace]:
    return [trace for root in analysis.roots(path) if (trace := analysis.trace(root))]


def is_loss(*values: Snapshot) -> bool:
    return any((value.loss and value.loss.function) or value.tensor.is_differentiated for value in values)


def verdict_on(values: list[Snapshot]) -> str:
    kinds = {
        "scalar" if shapes.is_single(v.shape) else "not a scalar" if shapes.has_many(v.shape) else "unknown"
        for v in values
    }
    return kinds.pop() if len(kinds) == 1 else "depends" if {"scalar", "not a scalar"} <= kinds else "unknown"


def shapes_of(values: list[Snapshot]) -> list[str]:
    """One for each rank."""
    by_rank: dict[int | None, shapes.Shape] = {}
    for value in values:
        rank = shapes.rank(value.shape)
        by_rank[rank] = shapes.common(by_rank.get(rank, value.shape), value.shape)
    return [shapes.render(shape) for shape in sorted(by_rank.values(), key=len)]


def tells_shape(values: list[Snapshot]) -> bool:
    return any(value.shape not in (shapes.ANY, shapes.ANY_BATCH) for value in values)


def reductions_of(values: list[Snapshot]) -> list[str]:
    return sorted(
        {v.loss.reduction if v.loss else "none" if shapes.has_many(v.shape) else "unknown" for v in values}
    )


def most_telling(seen: list[ObservedValue]) -> list[Snapshot]:
    """What a real caller passes says more than an argument that was made up."""
    values = [observed.snapshot for observed in seen if observed.snapshot]
    values += [Snapshot.of(t) for s in seen if not s.snapshot and (t := tensor_behind(s.value))]
    known = [value for value in values if verdict_on([value]) != "unknown"]
    are_stand_ins = all(s.entry.function is not None for s in seen if s.snapshot and s.snapshot not in known)
    return known if known and are_stand_ins else values

"""What hover and inlay hints both read from the values that a name had."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from pathlib import Path

from gradsight.domain import shapes
from gradsight.domain.choices import tensor_behind
from gradsight.domain.guards import UNSURE
from gradsight.domain.tensors import Snapshot, Tensor
from gradsight.domain.trace import ObservedValue, Trace
from gradsight.domain.values import Unknown
from gradsight.engine.analysis import Analysis
from gradsight.libraries.torch.operands import may_be_tensor

MAX_CALLERS = 4  # files whose analysis an answer may wait for, beside that of the open file
MAX_CALLER_STEPS = 100_000  # a few seconds; once the analyses have taken that many, no caller is added


def traces_of(analysis: Analysis, path: Path) -> Iterator[Trace]:
    """The file's own, then those of the nearest files that run its code. Each is made when it is needed."""
    if own := analysis.trace(path):
        yield own
    steps = own.steps if own else 0
    for caller in analysis.roots(path)[1 : 1 + MAX_CALLERS]:
        if steps < MAX_CALLER_STEPS and (trace := analysis.trace(caller)):
            steps += trace.steps
            yield trace


def observed_at(traces: list[Trace], node: ast.AST) -> list[ObservedValue]:
    return [observed for trace in traces for observed in trace.observed.get(node, ())]


def is_reached(traces: list[Trace], node: ast.AST) -> bool:
    return any(node in trace.observed for trace in traces)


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


def snapshot_of(observed: ObservedValue) -> Snapshot | None:
    """None for what is surely no tensor. An unknown value may have turned out to be one only later."""
    value = observed.value
    if observed.snapshot is not None:
        return observed.snapshot
    if tensor := tensor_behind(value):
        return Snapshot.of(tensor)
    if isinstance(value, Unknown) and may_be_tensor(value) and value.blind_spot:
        return Snapshot.of(Tensor(value.shape, value.blind_spot.site, UNSURE))
    return None


def snapshots(seen: list[ObservedValue]) -> list[Snapshot]:
    return [value for observed in seen if (value := snapshot_of(observed))]


def most_telling(seen: list[ObservedValue]) -> list[Snapshot]:
    """What a real caller passes says more than a stand-in argument."""
    values = [(observed.entry, value) for observed in seen if (value := snapshot_of(observed))]
    informed = {entry for entry, value in values if verdict_on([value]) != "unknown"}
    return [value for entry, value in values if not informed or entry in informed or entry.function is None]

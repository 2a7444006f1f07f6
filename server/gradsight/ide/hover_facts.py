"""What hover and inlay hints both read from the values that a name had."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from gradsight.diagnostics.certainty import at_defaults
from gradsight.domain import shapes
from gradsight.domain.choices import tensor_behind
from gradsight.domain.guards import ASSUMED, UNSURE, TooComplex
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Snapshot, Tensor
from gradsight.domain.trace import Entry, ObservedValue, Trace
from gradsight.domain.values import Unknown
from gradsight.engine.analysis import Analysis
from gradsight.flow.terms import reductions_in, terms_of
from gradsight.libraries.torch.operands import may_be_tensor

MAX_CALLERS = 4  # files whose analysis an answer may wait for, beside that of the open file
MAX_CALLER_STEPS = 100_000  # a few seconds' worth; no more callers are analysed after that
MAX_LATER_STEPS = 300_000


def traces_of(analysis: Analysis, path: Path) -> Iterator[tuple[Path, Trace]]:
    """The file's own trace, then those of the nearest files that run its code, each made on demand."""
    if own := analysis.trace(path):
        yield path, own
    steps = 0
    for caller in analysis.roots(path)[1 : 1 + MAX_CALLERS]:
        if steps < MAX_CALLER_STEPS and (trace := analysis.trace(caller)):
            steps += trace.steps
            yield caller, trace


def traces_under_other_configs(
    analysis: Analysis, traces: dict[Path, Trace], is_reached: bool
) -> Iterator[Trace]:
    """Traces under further configs, for a loss that the likeliest configs leave unknown."""
    steps = 0
    for path, first in traces.items():
        later = analysis.later_traces(path, is_reached)
        while steps + first.steps < MAX_LATER_STEPS and (trace := next(later, None)):
            steps += trace.steps
            yield trace


def observed_at(traces: list[Trace], node: ast.AST) -> list[ObservedValue]:
    """The values seen at `node`, without runs on which an inferred type is wrong and nothing is known."""
    seen = [observed for trace in traces for observed in trace.observed.get(node, ())]
    return [observed for observed in seen if observed.guard & ASSUMED] or seen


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
    """The shapes as text, merged into one for each rank."""
    by_rank: dict[int | None, shapes.Shape] = {}
    for value in values:
        rank = shapes.rank(value.shape)
        by_rank[rank] = shapes.common(by_rank.get(rank, value.shape), value.shape)
    return [shapes.render(shape) for shape in sorted(by_rank.values(), key=len)]


def tells_shape(values: list[Snapshot]) -> bool:
    return any(not shapes.is_blank(value.shape) for value in values)


def reductions_of(values: list[Snapshot]) -> list[str]:
    return sorted(
        {v.loss.reduction if v.loss else "none" if shapes.has_many(v.shape) else "unknown" for v in values}
    )


def reductions_by_terms(seen: list[ObservedValue], traces: list[Trace]) -> list[str]:
    """The reductions of these values. A scalar's comes from its terms, if they tell."""
    found: set[str] = set()
    for observed in seen:
        if (value := snapshot_of(observed)) is None:
            continue
        told = {"unknown"}
        if shapes.is_single(value.shape):
            trace = trace_of(observed.entry, traces)
            told = reductions_in(terms_of(trace, observed.entry, value, observed.guard))
        found.update(told if told.isdisjoint(("unknown", "none")) else reductions_of([value]))
    return sorted(found)


def trace_of(entry: Entry, traces: list[Trace]) -> Trace:
    return next(trace for trace in traces if entry in trace.entries)


def snapshot_of(observed: ObservedValue) -> Snapshot | None:
    """The value as a tensor, or None if it surely is none. An unknown may prove to be one only later."""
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


class Telling(NamedTuple):
    """The most informative values at a place, and the conditions under which they hold."""

    seen: list[ObservedValue]
    defaults: tuple[str, ...] = ()  # the options that have their defaults on these runs
    is_partial: bool = False  # another script passes something unknown


def most_telling(seen: list[ObservedValue], traces: list[Trace]) -> Telling:
    """The values from the entries that know whether it is a scalar, at least under the defaults."""
    by_entry: dict[Entry, list[ObservedValue]] = {}
    for observed in seen:
        if snapshot_of(observed):
            by_entry.setdefault(observed.entry, []).append(observed)
    known = [_known(own, trace_of(entry, traces)) for entry, own in by_entry.items()]
    if any(known):
        chosen = [telling for telling in known if telling]
        defaults = dict.fromkeys(name for telling in chosen for name in telling.defaults)
        lost = (entry for entry, telling in zip(by_entry, known, strict=True) if not telling)
        is_partial = any(entry.function is None for entry in lost)
        return Telling(
            [observed for telling in chosen for observed in telling.seen], (*defaults,), is_partial
        )
    # What a real caller passes says more than a stand-in argument.
    informed = [e for e, own in by_entry.items() if e.function is None or not all(map(_is_unknown, own))]
    return Telling([observed for entry in informed or by_entry for observed in by_entry[entry]])


def _known(seen: list[ObservedValue], trace: Trace) -> Telling | None:
    if verdict_on(snapshots(seen)) != "unknown":
        return Telling(seen)
    lost = any_of(observed.guard for observed in seen if _is_unknown(observed))
    with suppress(TooComplex):
        runs = any_of(observed.guard for observed in seen)
        needed: list[str] = []
        for rank in sorted(lost.ranks() & trace.logic.defaults.keys()):
            narrowed, names = at_defaults(trace, runs, {rank})
            if lost & runs:
                runs, needed = narrowed, needed + names
        if not lost & runs:
            return Telling([observed for observed in seen if not _is_unknown(observed)], (*needed,))
    return None


def _is_unknown(observed: ObservedValue) -> bool:
    return verdict_on(snapshots([observed])) == "unknown"

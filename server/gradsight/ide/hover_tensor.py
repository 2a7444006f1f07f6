"""The one line of hover on any tensor: what holds each time the code gets there."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import reduce
from itertools import takewhile
from pathlib import Path
from typing import TypeVar

from gradsight.domain import caveats, shapes
from gradsight.domain.guards import TooComplex
from gradsight.domain.shapes import Dim, Shape
from gradsight.domain.sightings import Sighting
from gradsight.domain.symbols import Symbol
from gradsight.domain.trace import Trace
from gradsight.ide.hover_phrases import either
from gradsight.syntax.files import Site

MAX_SHAPES = 2  # more shapes than this are merged into one
_UNKNOWN, _REST = "?", "…"

Axis = tuple[str, str]  # its name and its size, either of which may be empty
_OPEN: Axis = ("", _REST)
T = TypeVar("T")


def describe(site: Site, traces: dict[Path, Trace]) -> str | None:
    """The line, from the file's own analysis or else from the first analysed caller that knows more."""
    node, path = site.node, site.file.path
    best: list[str] = []
    for script, trace in traces.items():
        seen = trace.sightings.by_node.get(node, [])
        if node in trace.sightings.not_tensors:
            return None
        if not seen or not all(_is_tensor(trace, sighting) for sighting in seen):
            continue
        is_real = all(sighting.entry.function is None for sighting in seen)
        if is_real and not trace.sightings.unfollowed.isdisjoint(_around(site)):
            continue  # other calls, which did not run, may pass other tensors
        if (facts := _facts(trace, seen)) and (is_real or not best):
            best = [
                *facts,
                *_conditions(trace, seen),
                *([f"as run by {script.name}"] if script != path else []),
            ]
            if is_real:
                break
    return " · ".join(best) or None


def _around(site: Site) -> Iterator[ast.AST]:
    node: ast.AST = site.node
    while node in site.file.parents:
        yield (node := site.file.parents[node])


def _is_tensor(trace: Trace, seen: Sighting) -> bool:
    """Whether the value surely is a tensor. Its uses prove that only if the code never tests what it is."""
    if (value := seen.unproven) is None:
        return not seen.caveats & caveats.PRESENCE
    is_none = value.symbol.tests.get("none")
    is_asked = value in trace.sightings.asked_about
    return value.kind == "tensor" and not is_asked and not (is_none and is_none & seen.guard)


def _shared(values: Iterable[T]) -> T | None:
    found = set(values)
    return found.pop() if len(found) == 1 else None


def _facts(trace: Trace, seen: list[Sighting]) -> list[str]:
    doubted = 0
    for sighting in seen:
        doubted |= sighting.caveats
    for entry, since, changing in trace.sightings.stale:
        if any(sighting.entry is entry and sighting.serial > since for sighting in seen):
            doubted |= changing
    parts = []
    if not doubted & caveats.RANK and (found := _shapes(trace, seen, not doubted & caveats.SIZES)):
        parts.append(f"shape {either(found)}{' if batched' if doubted & caveats.BATCHED else ''}")
    if not doubted & caveats.DTYPE and (dtype := _shared(sighting.dtype for sighting in seen)):
        parts.append(f"`{dtype}`")
    requires_grad = _shared(map(_requires_grad, seen))
    if not doubted & caveats.GRAD and requires_grad is not None:
        parts.append("requires grad" if requires_grad else "does not require grad")
    return parts


def _requires_grad(seen: Sighting) -> bool | None:
    """None if unsure: the unseen caller of a function may have frozen weights, or turned grad mode off."""
    with suppress(TooComplex):
        if not seen.guard & seen.grad:
            return False
        if seen.entry.function is None and seen.guard.implies(seen.grad):
            return True
    return None


def _conditions(trace: Trace, seen: list[Sighting]) -> Iterator[str]:
    configs = (c.name for c in trace.configs if c.is_chosen and any(s.guard & c.runs for s in seen))
    if config := next(configs, None):
        yield f"under {config}"
    if any(sighting.entry in trace.at_defaults for sighting in seen):
        yield "at the options' defaults"


def _shapes(trace: Trace, seen: list[Sighting], has_sizes: bool) -> list[str]:
    """One shape for each rank, with the sizes that always agree. Too many ranks are merged into one."""
    by_rank: dict[int | None, list[Axis]] = {}
    for shape, names in dict.fromkeys((s.shape, tuple(s.names.items())) for s in seen):
        axes = _axes(trace, shape, dict(names), has_sizes)
        rank = None if _OPEN in axes else len(axes)
        by_rank[rank] = _common(by_rank.get(rank, axes), axes)
    forms = sorted(by_rank.values(), key=len)
    if None in by_rank or len(forms) > MAX_SHAPES:
        forms = [reduce(_common, forms)]
    return [_rendered(axes) for axes in forms if _OPEN not in axes or set(axes) - {_OPEN, ("", "")}]


def _common(left: list[Axis], right: list[Axis]) -> list[Axis]:
    if len(left) == len(right) and _OPEN not in (*left, *right):
        return _agreed(left, right)
    least = min(len(axes) - (_OPEN in axes) for axes in (left, right))
    head = _agreed(left, right)
    tail = _agreed(left[::-1], right[::-1])[: least - len(head)]
    return [*head, _OPEN, *reversed(tail)]


def _agreed(left: list[Axis], right: list[Axis]) -> list[Axis]:
    """What the axes at the start have in common, up to a stretch of unknown length."""
    pairs = takewhile(lambda pair: _OPEN not in pair, zip(left, right, strict=False))
    return [(a[0] if a[0] == b[0] else "", a[1] if a[1] == b[1] else "") for a, b in pairs]


def _axes(trace: Trace, shape: Shape, names: dict[int, str], has_sizes: bool) -> list[Axis]:
    marks: dict[Dim, Axis] = {}
    sizes = {axis: shapes.size_at(shape, axis) for axis in names}
    for axis, name in names.items():
        size, mark = sizes[axis], Symbol(trace.logic)
        marks[mark] = name, str(size) if isinstance(size, int) and has_sizes else ""
        shape = shapes.replace(shape, axis, mark)
    return [marks.get(dim) or _axis(trace, dim, has_sizes) for dim in shape]


def _axis(trace: Trace, dim: Dim, has_sizes: bool) -> Axis:
    if isinstance(dim, shapes.Rest):
        return _OPEN
    if isinstance(dim, Symbol) and has_sizes and dim not in trace.sightings.guessed_sizes:
        is_named = dim.is_batch_size or dim in trace.sightings.options
        return dim.name.lstrip("-").replace("-", "_") if is_named else "", ""
    return "", str(dim) if isinstance(dim, int) and dim >= 0 and has_sizes else ""


def _rendered(axes: list[Axis]) -> str:
    parts = ["=".join(filter(None, axis)) or _UNKNOWN for axis in axes]
    return f"({', '.join(parts)}{',' if len(axes) == 1 else ''})"

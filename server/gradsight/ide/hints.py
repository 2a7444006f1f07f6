"""Inlay hints: a loss's shape and reduction, after the name that it is assigned to."""

from __future__ import annotations

import ast
from pathlib import Path

from gradsight.diagnostics.losses import is_gathered
from gradsight.domain import shapes
from gradsight.domain.events import Bind
from gradsight.domain.trace import ObservedValue, Trace
from gradsight.engine.analysis import Analysis
from gradsight.ide.hover_facts import (
    is_loss,
    most_telling,
    observed_at,
    reductions_by_terms,
    shapes_of,
    snapshots,
    traces_of,
    verdict_on,
)
from gradsight.ide.hover_text import Hint
from gradsight.syntax.files import Site


def hints(analysis: Analysis, path: Path) -> list[Hint]:
    traces = [trace for _, trace in traces_of(analysis, path)]
    targets = {
        event.at.site
        for trace in traces
        for event in trace.all(Bind)
        if event.at.site.file.path == path and isinstance(getattr(event.at.site.node, "ctx", None), ast.Store)
    }
    found = []
    for site in targets:
        seen = most_telling(observed_at(traces, site.node), traces).seen
        if is_loss(*snapshots(seen)) and _is_assigned(site) and (label := _label(seen, traces)):
            found.append(Hint(site.span, label))
    return sorted(found)


def _is_assigned(target: Site) -> bool:
    """False for the target of a loop or a comprehension, where a hint would be in the way."""
    around = (
        node for node in target.file.ancestors(target.node) if not isinstance(node, ast.Tuple | ast.List)
    )
    return isinstance(next(around), ast.Assign | ast.AnnAssign | ast.AugAssign | ast.NamedExpr)


def _label(seen: list[ObservedValue], traces: list[Trace]) -> str:
    """The hint's text. Empty if the shape is unknown, since "unknown" would only clutter the line."""
    values = snapshots(seen)
    if verdict_on(values) == "unknown":
        return ""
    many = [value for value in values if shapes.has_many(value.shape)]
    if any(is_gathered(value) for value in many):
        sizes = ["one per GPU"]
    else:
        sizes = ["scalar"] * any(shapes.is_single(value.shape) for value in values) + shapes_of(many)
    reductions = reductions_by_terms(seen, traces)
    return " or ".join(sizes) + ("" if "unknown" in reductions else f" · {' or '.join(reductions)}")

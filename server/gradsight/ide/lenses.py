"""Where the probe is offered: at each backward."""

from __future__ import annotations

from pathlib import Path

from gradsight.domain.events import Backward, NonTensorBackward
from gradsight.engine.analysis import Analysis
from gradsight.ide.hover_facts import traces_of
from gradsight.syntax.files import Site
from gradsight.syntax.text import Span


def backward_calls(analysis: Analysis, path: Path) -> list[Span]:
    """One for each line."""
    spans = {
        site.span
        for trace in traces_of(analysis, path)
        for event in (*trace.all(Backward), *trace.all(NonTensorBackward))
        if not (isinstance(event, Backward) and event.is_implied)
        for site in (event.at.site, *filter(_calls_a_wrapper, event.at.callers))
        if site.file.path == path
    }
    return sorted({span.start.line: span for span in sorted(spans, reverse=True)}.values())


def _calls_a_wrapper(call: Site) -> bool:
    """As `engine.backward(loss)` does, where the project defines that method itself."""
    callee = getattr(call.node, "func", None)
    return "backward" in getattr(callee, "attr", getattr(callee, "id", ""))

"""Where the probe is offered: at each backward."""

from __future__ import annotations

from pathlib import Path

from gradsight.domain.events import Backward, NonTensorBackward
from gradsight.ide.analysis import Analysis
from gradsight.ide.hover_facts import traces_of
from gradsight.source.text import Span


def backward_calls(analysis: Analysis, path: Path) -> list[Span]:
    """One for each line."""
    spans = {
        event.at.site.span
        for trace in traces_of(analysis, path)
        for event in (*trace.all(Backward), *trace.all(NonTensorBackward))
        if event.at.site.file.path == path and not (isinstance(event, Backward) and event.is_implied)
    }
    return sorted({span.start.line: span for span in sorted(spans, reverse=True)}.values())

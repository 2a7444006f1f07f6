"""Where the probe is offered: at each backward."""

from __future__ import annotations

from pathlib import Path

from gradsight.domain.events import Backward, Bind, NonTensorBackward
from gradsight.domain.trace import Trace
from gradsight.engine.analysis import Analysis
from gradsight.ide.hover_facts import traces_of
from gradsight.syntax.files import Site
from gradsight.syntax.text import Span


def backward_calls(analysis: Analysis, path: Path) -> list[Span]:
    """The backward calls in the file, at most one for each line."""
    sites = [site for _, trace in traces_of(analysis, path) for site in backward_sites(trace)]
    spans = {site.span for site in sites if site.file.path == path}
    return sorted({span.start.line: span for span in sorted(spans, reverse=True)}.values())


def backward_sites(trace: Trace) -> list[Site]:
    """The backward calls of a trace in any file, and the calls that pass a loss on to them."""
    sites = [event.at.site for event in trace.all(NonTensorBackward)]
    distinct = {(e.at.site, e.at.callers): e for e in trace.all(Backward) if not e.is_implied}
    return sites + [site for event in distinct.values() for site in (event.at.site, *_wrapper_calls(event))]


def _wrapper_calls(event: Backward) -> list[Site]:
    """The calls that hand a finished loss on to its backward, as `engine.backward(loss)` does."""
    if not event.at.callers:
        return []
    losses = {root.value.tensor for root in event.roots}
    todo = list(losses)
    while todo:  # a wrapper often scales or averages what it gets
        tensor = todo.pop()
        if len(tensor.terms) == 1 and (term := tensor.terms[0]) not in losses and term.loss:
            losses.add(term)
            todo.append(term)
    named = (bind.at.site for bind in event.at.entry.all(Bind) if bind.value.tensor in losses)
    holders = {site.scope for site in (*named, *(loss.site for loss in losses))}
    return [call for call in event.at.callers if call.scope in holders]

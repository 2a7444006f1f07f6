"""What hover says on an optimizer: what it holds, and which backward calls feed it."""

from __future__ import annotations

from gradsight.diagnostics.phrases import listed
from gradsight.domain.trace import Trace
from gradsight.domain.values import Instance
from gradsight.flow.optimizers import Feed, Holding, holding_of
from gradsight.ide.hover_phrases import title_of
from gradsight.libraries.torch.optimizers import is_optimizer
from gradsight.syntax.files import Site

MAX_FEEDS = 6


def describe(site: Site, traces: list[Trace]) -> list[str] | None:
    held = [
        holding
        for trace in traces
        for optimizer, entry in dict.fromkeys((s.value, s.entry) for s in trace.observed.get(site.node, ()))
        if isinstance(optimizer, Instance) and is_optimizer(optimizer)
        if (holding := holding_of(trace, entry, optimizer))
    ]
    if not held:
        return None
    # A helper may get several optimizers. Prefer those that a script makes to those of uncalled functions.
    real = [holding for holding in held if holding.is_real] or held
    told = list(dict.fromkeys(tuple(_lines(holding)) for holding in real))
    lines = [f"{title_of(site)}: {told[0][0]}", *told[0][1:]]
    for first, *rest in told[1:3]:
        lines += [f"Or: {first}", *rest]
    return lines


def _lines(holding: Holding) -> list[str]:
    count = "" if holding.tensors is None else f" ({holding.tensors} tensor{'s' * (holding.tensors != 1)})"
    more = ", and perhaps more" if holding.is_partial else ""
    what = f"{listed(holding.names)}{count}{more}" if holding.names else "parameters that are out of sight"
    lines = [f"{holding.kind}, which holds {what}", *map(_fed_by, holding.feeds[:MAX_FEEDS])]
    if len(holding.feeds) > MAX_FEEDS:
        lines.append(f"And by {len(holding.feeds) - MAX_FEEDS} more.")
    if not holding.feeds:
        lines.append("No backward feeds it." if holding.is_complete else "No backward in sight feeds it.")
    elif holding.unfed and holding.is_complete:
        lines.append(f"No backward feeds {listed(holding.unfed)}.")
    return lines + [f"This holds when {' and '.join(holding.conditions)}."] * bool(holding.conditions)


def _fed_by(feed: Feed) -> str:
    return f"Fed by {feed.loss.quoted(40)}, {feed.loss.place()}, which trains {listed(feed.names)}."

"""A `forward` that its own file never calls is presumed to be trained. Its real callers can refute that.

Without this, moving a module into a file of its own could bring a finding.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from gradsight.diagnostics.findings import Finding
from gradsight.diagnostics.inputs import has_layers, rests_on_input
from gradsight.diagnostics.writes import WriteSite
from gradsight.domain.events import Backward, Write
from gradsight.domain.guards import UNSURE
from gradsight.domain.trace import Trace
from gradsight.syntax.text import Span


@dataclass(frozen=True)
class Presumptions:
    """The places of writes, as one analysis saw them."""

    presumed: frozenset[Span] = frozenset()  # harmful, but only to a presumed backward
    harmless: frozenset[Span] = frozenset()  # a real backward passed through them unharmed
    before_layers: frozenset[Span] = frozenset()  # harmful only if the network's input requires grad
    behind_layers: frozenset[Span] = frozenset()  # may be harmful whatever the input
    trains: bool = False

    def is_refuted(self, finding: Finding, others: Iterable[Presumptions]) -> bool:
        """Whether real callers show the write to be harmless. `others` come from all the file's roots."""
        span, seen = finding.span, [self, *others]
        if span not in self.presumed:
            return False
        # If the project trains, and nothing feeds this network from another layer, its input is plain data.
        gets_data = (
            any(other.trains for other in seen)
            and any(span in other.before_layers for other in seen)
            and not any(span in other.behind_layers for other in seen)
        )
        return gets_data or any(span in other.harmless for other in seen)


def presumptions_of(trace: Trace) -> Presumptions:
    backwards = trace.all(Backward)
    real = [event for event in backwards if not event.is_implied]
    writes = {write.at.site: write for write in trace.all(Write)}
    harmful, confirmed, before, behind = (set[Span]() for _ in range(4))
    for event in backwards:
        for clash in event.overwritten:
            span = _span(trace, clash.write)
            harmful.add(span)
            if not event.is_implied:
                confirmed.add(span)
            if span in behind or not rests_on_input(event, clash):
                behind.add(span)
            elif has_layers(event):
                before.add(span)
    passed = {
        node.site
        for event in real
        for node, runs in event.reached.items()
        if node.site in writes and runs & ~UNSURE
    }
    return Presumptions(
        frozenset(harmful - confirmed),
        frozenset({_span(trace, writes[site]) for site in passed} - harmful),
        frozenset(before),
        frozenset(behind),
        bool(real),
    )


def _span(trace: Trace, write: Write) -> Span:
    """The span that a finding for this write would underline."""
    site = write.at.site
    return WriteSite(
        site, write.operation, write.switch, in_container=site in trace.container_calls
    ).underlined.span

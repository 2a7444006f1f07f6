"""A `forward` that its own file never calls is presumed to be trained. A real caller knows better.

Without this, moving a module into a file of its own could bring a finding.
"""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from gradsight.diagnostics.findings import Finding
from gradsight.domain.events import Backward, Write
from gradsight.domain.guards import UNSURE
from gradsight.domain.trace import Trace
from gradsight.syntax.text import Span


@dataclass(frozen=True)
class Presumptions:
    """The places of writes, as one analysis saw them."""

    presumed: frozenset[Span] = frozenset()  # that do harm, but only to a backward that is presumed
    harmless: frozenset[Span] = frozenset()  # that a real backward went through, and that can harm none

    def is_refuted(self, finding: Finding, others: Iterable[Presumptions]) -> bool:
        return finding.span in self.presumed and any(finding.span in other.harmless for other in others)


def presumptions_of(trace: Trace) -> Presumptions:
    written = {write.at.site for write in trace.all(Write)}
    real = [event for event in trace.all(Backward) if not event.is_implied]
    harmful = {clash.write.at.site for event in trace.all(Backward) for clash in event.overwritten}
    confirmed = {clash.write.at.site for event in real for clash in event.overwritten}
    passed = {
        node.site
        for event in real
        for node, runs in event.reached.items()
        if node.site in written and runs & ~UNSURE
    }
    return Presumptions(
        frozenset(site.span for site in harmful - confirmed),
        frozenset(site.span for site in passed - harmful),
    )

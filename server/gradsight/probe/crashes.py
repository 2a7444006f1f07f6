"""The finding for a crash that no rule of its own covers."""

from __future__ import annotations

from textwrap import shorten

from gradsight.diagnostics.certainty import Verdict
from gradsight.diagnostics.findings import Finding
from gradsight.probe.causes import is_set_up_at_fault
from gradsight.probe.places import site_at
from gradsight.probe.report import Report
from gradsight.project.files import Project
from gradsight.rules.uncaught_error import RULE, UncaughtError

MAX_CALLERS = 5
MAX_QUOTED = 300  # characters


def uncaught_error(report: Report, project: Project) -> Finding | None:
    error = report.error
    if error is None or report.ending != "crashed" or is_set_up_at_fault(report):
        return None
    places = list(dict.fromkeys(error.stack))[: 1 + MAX_CALLERS]  # a recursion repeats them
    sites = list(filter(None, (site_at(project, place) for place in places)))
    # The parser skips a line with a syntax error, so the underline would land on another line.
    if not sites or "SyntaxError" in error.types:
        return None
    quoted = shorten(error.message, MAX_QUOTED, placeholder="…").removesuffix(".") or error.types[0]
    verdict = Verdict(True, observed_error=quoted)
    return RULE.report(UncaughtError(sites[0], verdict, error.types[0], tuple(sites[1:])))

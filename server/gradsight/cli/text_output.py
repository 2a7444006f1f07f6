"""Findings as text for people."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import TYPE_CHECKING

from gradsight.cli.reports import ShownFinding
from gradsight.cli.survey import Survey
from gradsight.cli.terminal import Terminal, counted, width_of
from gradsight.engine.settings import SEVERITIES
from gradsight.syntax.text import Span, UnreadableSource, split_lines

if TYPE_CHECKING:
    from gradsight.probe.trial_results import Trial
    from gradsight.probe.trial_runs import Edits

MAX_EXCERPT_LINES = 4
MAX_CODE_WIDTH = 160


def print_concise(terminal: Terminal, report: ShownFinding) -> None:
    _print_heading(terminal, report, f" {report.finding.message}")


def print_full(terminal: Terminal, report: ShownFinding, trials: Mapping[Edits, Trial] | None = None) -> None:
    """The finding, its code, the related lines and the fixes, and then an empty line."""
    _print_heading(terminal, report)
    terminal.paragraph("  ", report.finding.message)
    _print_excerpt(terminal, report, report.finding.span, "^", report.severity)
    for related in report.finding.related:
        terminal.print("  ", (f"{report.place(related.span)}:", "margin"), f" {related.message}")
        _print_excerpt(terminal, report, related.span, "-", "margin")
    for index, fix in enumerate(report.fixes):
        lead = f"  {' or' if index else 'fix'} ({'safe' if fix.safe else 'unsafe'}): "
        terminal.paragraph((lead, "good"), fix.title)
        if trials:
            trial = trials[fix.edits]
            style = {True: "good", False: "bad", None: "warning"}[trial.runs]
            terminal.paragraph(("      trial: ", style), trial.reason)
    terminal.print()


def print_summary(terminal: Terminal, found: Survey, file_count: int) -> None:
    counts = Counter[str](report.severity for report in found.reports)
    present = [name for name in SEVERITIES if counts[name]]
    listed = ", ".join(counted(counts[name], name) for name in present)
    unchecked, failing, callers = (
        len({problem.path for problem in problems})
        for problems in (found.problems, found.crashes, found.unchecked_roots)
    )
    rest = f", {unchecked} not checked in full" if unchecked else ""
    rest += f", {failing} failing in imported code" if failing else ""
    rest += f", {counted(callers, 'calling file')} not checked in full" if callers else ""
    files = counted(file_count, "file")
    if listed or not rest:
        terminal.print((listed or "No findings", next(iter(present), "good")), f" in {files}{rest}.")
    else:  # "No findings" would suggest that all is well
        terminal.print((f"{files}{rest}.", "bold"))


def _print_heading(terminal: Terminal, report: ShownFinding, rest: str = "") -> None:
    kind = f"{report.severity} [{report.finding.rule}]"
    terminal.print((f"{report.place(report.finding.span)}:", "bold"), " ", (kind, report.severity), rest)


def _print_excerpt(terminal: Terminal, report: ShownFinding, span: Span, mark: str, style: str) -> None:
    try:
        lines = split_lines(report.project.text(span.path))[span.start.line - 1 : span.end.line]
    except UnreadableSource:
        return
    codes = [line.rstrip() for line in lines[:MAX_EXCERPT_LINES]]
    indent = min((_indent(code) for code in codes if code), default=0)
    number = report.place(span).span.start.line
    for index, code in enumerate(codes):
        start = _indent(code) if index else span.start.column - 1
        end = span.end.column - 1 if span.start.line + index == span.end.line else len(code)
        lead, marked, rest = _clipped(code[indent:start], code[start:end], code[end:])
        terminal.print((f"  {number + index:>5} | ", "margin"), lead + marked + rest)
        if marked or not index:
            underline = mark * max(width_of(marked), 1)
            terminal.print((f"  {'':>5} | ", "margin"), " " * width_of(lead), (underline, style))
    if len(lines) > len(codes):
        terminal.print((f"  {'...':>5} |", "margin"))


def _indent(code: str) -> int:
    return len(code) - len(code.lstrip())


def _clipped(lead: str, marked: str, rest: str) -> tuple[str, str, str]:
    """Shorten a long line around its marked part. A generated file may have lines of any length."""
    if len(lead + marked + rest) <= MAX_CODE_WIDTH:
        return lead, marked, rest
    side = MAX_CODE_WIDTH // 4
    lead = lead if len(lead) <= side else f"...{lead[-side:]}"
    if len(marked) > 2 * side:
        return lead, marked[: 2 * side], "..."
    return lead, marked, rest if len(rest) <= side else f"{rest[:side]}..."

"""Findings for code hosts: GitHub's workflow commands, and SARIF 2.1.0."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from urllib.parse import quote

from gradsight import __version__
from gradsight.cli.reports import Problem, ShownFinding, ShownPlace, shown
from gradsight.diagnostics.findings import Fix
from gradsight.ide import rule_pages
from gradsight.project.files import read_bytes
from gradsight.syntax.notebook_files import lines_in_file
from gradsight.syntax.printing import printable
from gradsight.syntax.text import UnreadableSource

_SCHEMA = "https://docs.oasis-open.org/sarif/sarif/v2.1.0/errata01/os/schemas/sarif-schema-2.1.0.json"
_BASE = "%SRCROOT%"


class _Checkout:
    """Places as a code host sees them: from the top of the checkout, and in a notebook's JSON."""

    def __init__(self) -> None:
        workspace = Path(os.path.realpath(os.environ.get("GITHUB_WORKSPACE") or "."))
        self.top = workspace if Path.cwd().is_relative_to(workspace) else Path.cwd()
        self._notebooks: dict[Path, dict[int, list[int]]] = {}

    def name(self, path: Path) -> str:
        return shown(path, self.top)

    def line(self, place: ShownPlace) -> int:
        path, start, _ = place.span
        if place.cell is None:
            return start.line
        if path not in self._notebooks:
            try:
                self._notebooks[path] = lines_in_file(read_bytes(path))
            except UnreadableSource:  # it came from stdin
                self._notebooks[path] = {}
        lines = self._notebooks[path].get(place.cell, [])
        return lines[start.line - 1] if start.line <= len(lines) else 1


def as_github(reports: Sequence[ShownFinding], problems: Sequence[Problem]) -> str:
    checkout, commands = _Checkout(), []
    for report in reports:
        finding, place = report.finding, report.place(report.finding.span)
        path, start, end = place.span
        where = {"file": checkout.name(path), "line": checkout.line(place)}
        if place.cell is None:
            where["endLine"] = end.line
            if start.line == end.line:  # GitHub takes columns only within one line
                where |= {"col": start.column, "endColumn": end.column}
        lines = [f"{place}: {finding.message}"]  # the job's log omits the location, so repeat it
        lines += [f"{report.place(each.span)}: {each.message}" for each in finding.related]
        lines += [f"Fix: {fix.title}" for fix in report.fixes[:1]]
        level = "notice" if report.severity == "hint" else report.severity
        commands.append(_command(level, {"title": f"gradsight ({finding.rule})", **where}, lines))
    for path, cause, at, _ in problems:
        properties = {"title": "gradsight", "file": checkout.name(path)}
        line = {"line": checkout.line(at)} if at else {}
        commands.append(_command("error", {**properties, **line}, [f"{shown(path)}: {cause}"]))
    return "".join(commands)


def _command(level: str, properties: Mapping[str, object], lines: list[str]) -> str:
    def escaped(text: object, special: str) -> str:
        return printable("".join(f"%{ord(sign):02X}" if sign in special else sign for sign in str(text)))

    listed = ",".join(name + "=" + escaped(value, "%\r\n:,") for name, value in properties.items())
    return f"::{level} {listed}::" + escaped("\n".join(lines), "%\r\n") + "\n"


def as_sarif(reports: Sequence[ShownFinding], problems: Sequence[Problem]) -> str:
    checkout, summaries = _Checkout(), rule_pages.summaries()
    rules = [
        {
            "id": rule,
            "shortDescription": {"text": summary},
            "fullDescription": {"text": summary},
            "help": dict.fromkeys(("text", "markdown"), _without_placeholders(rule_pages.body(rule))),
        }
        for rule, summary in summaries.items()
    ]
    # An error means that the run failed, and GitHub then takes none of its results. SARIF has the
    # warning for results that are valid but may be incomplete.
    succeeded = not any(problem.is_failure for problem in problems)
    notifications = [
        {
            "level": "error" if is_failure else "warning",
            "message": _message(cause),
            "locations": [
                _location(checkout, place)
                if place
                else {"physicalLocation": {"artifactLocation": _artifact(checkout, path)}}
            ],
        }
        for path, cause, place, is_failure in problems
    ]
    run = {
        "tool": {"driver": {"name": "gradsight", "version": __version__, "rules": rules}},
        "invocations": [{"executionSuccessful": succeeded, "toolExecutionNotifications": notifications}],
        "originalUriBaseIds": {_BASE: {"uri": checkout.top.as_uri().removesuffix("/") + "/"}},
        "columnKind": "unicodeCodePoints",
        "results": [_result(checkout, report, list(summaries)) for report in reports],
    }
    return json.dumps({"$schema": _SCHEMA, "version": "2.1.0", "runs": [run]}, indent=2) + "\n"


def _result(checkout: _Checkout, report: ShownFinding, rules: list[str]) -> dict[str, object]:
    finding = report.finding
    # An edit within a cell is no edit of the notebook's JSON.
    fixes = [fix for fix in report.fixes if all(report.place_of_edit(e).cell is None for e in fix.edits)]
    return {
        "ruleId": finding.rule,
        "ruleIndex": rules.index(finding.rule),
        "level": "note" if report.severity == "hint" else report.severity,
        "message": _message(finding.message),
        "locations": [_location(checkout, report.place(finding.span))],
        "relatedLocations": [
            {"id": number, **_location(checkout, report.place(each.span)), "message": _message(each.message)}
            for number, each in enumerate(finding.related, 1)
        ],
        "fixes": [_fix(checkout, fix) for fix in fixes],
    }


def _fix(checkout: _Checkout, fix: Fix) -> dict[str, object]:
    changes = [
        {
            "artifactLocation": _artifact(checkout, path),
            "replacements": [
                {
                    "deletedRegion": _region(ShownPlace(edit.span, None)),
                    "insertedContent": {"text": edit.text},
                }
                for edit in fix.edits
                if edit.span.path == path
            ],
        }
        for path in sorted({edit.span.path for edit in fix.edits})
    ]
    return {
        "description": _message(fix.title),
        "artifactChanges": changes,
        "properties": {"applicability": "safe" if fix.safe else "unsafe"},
    }


def _location(checkout: _Checkout, place: ShownPlace) -> dict[str, object]:
    physical = {"artifactLocation": _artifact(checkout, place.span.path), "region": _region(place)}
    if place.cell is None:
        return {"physicalLocation": physical}
    return {
        "physicalLocation": {**physical, "region": {"startLine": checkout.line(place)}},
        "logicalLocations": [{"name": f"cell {place.cell}, line {place.span.start.line}"}],
    }


def _artifact(checkout: _Checkout, path: Path) -> dict[str, str]:
    name = checkout.name(path)
    if os.path.isabs(name):
        return {"uri": path.as_uri()}
    return {"uri": quote(os.fsencode(name)), "uriBaseId": _BASE}


def _region(place: ShownPlace) -> dict[str, int]:
    _, start, end = place.span
    return {
        "startLine": start.line,
        "startColumn": start.column,
        "endLine": end.line,
        "endColumn": end.column,
    }


def _message(text: str) -> dict[str, str]:
    if "](" in text:  # `losses[0](x)` would be read as a link
        text = text.replace("\\", "\\\\").replace("[", "\\[").replace("]", "\\]")
    return {"text": _without_placeholders(text)}


def _without_placeholders(text: str) -> str:
    return text.replace("{", "{{").replace("}", "}}")

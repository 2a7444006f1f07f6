"""Which findings the settings and the `# gradsight: ignore` comments leave, and how grave each is."""

from __future__ import annotations

import ast
import re
from collections.abc import Callable, Iterable, Iterator
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

from gradsight.diagnostics.findings import Finding, Severity
from gradsight.engine.settings import Settings, rule_names, unknown
from gradsight.project.files import Project
from gradsight.syntax.files import SourceFile
from gradsight.syntax.text import Edit, Position, Span, UnreadableSource

_STRING_OR_COMMENT = re.compile(
    r"""#[^\n]*|('''|\"\"\")(?:\\.|[^\\])*?\1|(['"])(?:\\.|[^\\\n])*?\2""",
    re.S,
)
_DIRECTIVE = re.compile(r"#\s*gradsight\s*:\s*([\w-]+)(?:\s*\[([^\]#]*)(\]?))?")
_DIRECTIVES = ("ignore", "ignore-file")
_MEANT_AS_DIRECTIVE = ("ign", "igo", "ing", "disable", "noqa", "skip", "off")  # other words start prose


class Reported(NamedTuple):
    finding: Finding  # as the analysis made it, and so fit for `verified_fixes`
    severity: Severity  # as the settings have it


class _Comment(NamedTuple):
    span: Span
    directive: str
    rules: tuple[str, ...] | None  # None for all
    is_closed: bool  # its list of rules has its `]`
    target: int  # the line that it is about

    def names(self, rule: str) -> bool:
        return self.rules is None or rule in self.rules


def reported(
    findings: Iterable[Finding], project: Project, settings_of: Callable[[Path], Settings]
) -> list[Reported]:
    """`exclude` is not applied here, since a file that is named outright is checked all the same."""
    kept = []
    for finding in findings:
        settings = settings_of(finding.span.path)
        if settings.is_enabled(finding.rule) and not _is_silenced(finding, project):
            kept.append(Reported(finding, settings.severity.get(finding.rule, finding.severity)))
    return kept


def comment_problems(project: Project, path: Path) -> list[tuple[Span, str]]:
    """The comments for gradsight that are misspelt, and so silence nothing."""
    problems = []
    for comment in _comments_in(project, path):
        if comment.directive not in _DIRECTIVES:
            if comment.directive.lower().startswith(_MEANT_AS_DIRECTIVE):
                problems.append((comment.span, unknown("comment", comment.directive, _DIRECTIVES)))
        elif not comment.is_closed:
            problems.append((comment.span, "the list of rules lacks its `]`"))
        else:
            valid = rule_names()
            wrong = (name for name in comment.rules or () if name not in valid)
            problems += [(comment.span, unknown("rule", name, valid)) for name in wrong]
    return problems


def silencing_edit(finding: Finding, project: Project) -> Edit:
    """Adds the finding's rule to its statement's comment, or adds the comment."""
    file, line = project.file(finding.span.path), finding.span.start.line
    lines = _statement_lines(file, line)
    for comment in _comments(file, file.text):
        if comment.directive == "ignore" and comment.target in lines and comment.rules and comment.is_closed:
            end = comment.span.end
            listed = file.lines[end.line - 1][: end.column - 2].rstrip(", ")
            at = Position(end.line, len(listed) + 1)
            return Edit(Span(file.path, at, at), f", {finding.rule}")
    # No comment can follow a backslash, or stand inside a string.
    in_string = {
        n for start, end, text in _tokens(file) if text[0] != "#" for n in range(start.line, end.line)
    }
    free = (n for n in (line, *lines) if n not in in_string and not file.lines[n - 1].endswith("\\"))
    line = next(free, lines[-1])
    code = file.lines[line - 1]
    span = Span(file.path, Position(line, len(code.rstrip()) + 1), Position(line, len(code) + 1))
    return Edit(span, f"  # gradsight: ignore[{finding.rule}]")


def _is_silenced(finding: Finding, project: Project) -> bool:
    comments = [
        comment for comment in _comments_in(project, finding.span.path) if comment.names(finding.rule)
    ]
    if not comments:
        return False
    lines = _statement_lines(project.file(finding.span.path), finding.span.start.line)
    return any(
        comment.directive == "ignore-file" or (comment.directive == "ignore" and comment.target in lines)
        for comment in comments
    )


def _comments_in(project: Project, path: Path) -> list[_Comment]:
    try:
        return _comments(project.file(path), text) if "gradsight" in (text := project.text(path)) else []
    except UnreadableSource:
        return []


@lru_cache(maxsize=8)
def _comments(file: SourceFile, _text: str) -> list[_Comment]:
    """`_text` is only a cache key: after an edit to comments, the same `SourceFile` holds the new text."""
    found = []
    for start, _, text in _tokens(file):
        for match in _DIRECTIVE.finditer(text) if text[0] == "#" else ():
            first, last = (Position(start.line, start.column + offset) for offset in match.span())
            rules = None if match[2] is None else tuple(match[2].replace(",", " ").split())
            span = Span(file.path, first, last)
            found.append(_Comment(span, match[1], rules, match[3] != "", _code_line(file, start)))
    return found


def _tokens(file: SourceFile) -> Iterator[tuple[Position, Position, str]]:
    """The strings and comments. Unlike `tokenize`, this gets past broken lines and magics."""
    text, line, seen = "\n".join(file.lines), 1, 0

    def position(offset: int) -> Position:
        nonlocal line, seen
        line, seen = line + text.count("\n", seen, offset), offset
        return Position(line, offset - text.rfind("\n", 0, offset))

    for match in _STRING_OR_COMMENT.finditer(text):
        yield position(match.start()), position(match.end()), match[0]


def _code_line(file: SourceFile, comment: Position) -> int:
    """A comment is about its own line, or if it stands alone about the code right below it."""
    line = comment.line
    if not file.lines[line - 1][: comment.column - 1].strip("\ufeff \t\f"):
        line += 1
        while line <= len(file.lines) and file.lines[line - 1].lstrip().startswith("#"):
            line += 1
    return line


def _statement_lines(file: SourceFile, line: int) -> range:
    """The lines of the innermost statement at `line`. Of a compound statement, only its header counts."""
    lines = range(line, line + 1)
    for node in ast.walk(file.tree):
        if isinstance(node, ast.stmt) and node.lineno <= line <= (last := node.end_lineno or node.lineno):
            inner = (child for child in ast.walk(node) if isinstance(child, ast.stmt) and child is not node)
            body = min((child.lineno for child in inner), default=last + 1)
            if line < body:
                lines = range(node.lineno, body)
    return lines

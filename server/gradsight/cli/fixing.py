"""Applying fixes to texts in memory, and then saving them.

Only fixes that have nothing to do with each other go in together, and they are verified on the very text that
they make. So none can overlap or undo another.
"""

from __future__ import annotations

import ast
import os
import re
import stat
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path

from gradsight.cli.progress import progress_bar
from gradsight.cli.saving import Unwritable, encoded_like, replace_file, require_unchanged
from gradsight.cli.selection import Selection
from gradsight.cli.survey import Survey, survey
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.engine.analysis import Analysis
from gradsight.engine.suppressions import reported
from gradsight.engine.trials import Change, joined_edits
from gradsight.engine.verification import Proposal, Verifier
from gradsight.project.files import Project, read_bytes, text_of
from gradsight.syntax.configs import is_config, source_file
from gradsight.syntax.files import SourceFile
from gradsight.syntax.line_maps import LineMap
from gradsight.syntax.notebooks import is_notebook
from gradsight.syntax.text import Edit, Position, UnreadableSource, apply_edits, split_lines

MAX_ROUNDS = 10
MAX_STEPS_IN_ROUND = 2_000

_Identity = tuple[str, Path, Position]  # a finding's rule and place


class Fixer:
    def __init__(self, selection: Selection, piped: Mapping[Path, bytes], unsafe: bool) -> None:
        self.selection, self.unsafe = selection, unsafe
        self._selected, self._piped = set(selection.files), piped
        self.contents: dict[Path, bytes] = {}  # as they were read
        self.texts: dict[Path, str] = {}  # as they are now
        self.applied: list[set[Path]] = []  # the files of each fix
        self.refused: dict[Path, str] = {}  # those with a fix that cannot go in, and why

    @property
    def changed(self) -> list[Path]:
        return sorted(set[Path]().union(*self.applied))

    def fix(self, found: Survey) -> Survey:
        """Fix in rounds, since one fix may reveal another fault. Returns what is left."""
        for _ in range(MAX_ROUNDS):
            count = len(self.applied)
            fixable = (report for report in found.reports if self._preferred(report.fixes))
            projects = {found.scripts[report.finding]: report.project for report in fixable}
            with progress_bar("Fixing", len(projects)) as advance:
                for script, project in projects.items():
                    self._fix_script(project.with_texts(self.texts), script)
                    advance(0)
            if len(self.applied) == count:
                break
            found = survey(self.selection, self._piped, self.texts)
        return found

    def _preferred(self, fixes: list[Fix]) -> Fix | None:
        return next((fix for fix in fixes if fix.safe or self.unsafe), None)

    def _fix_script(self, project: Project, script: Path) -> None:
        passed_over: set[_Identity] = set()
        for _ in range(MAX_STEPS_IN_ROUND):
            analysis = Analysis(project)
            own = [f for f in analysis.outcome(script).findings if f.span.path in self._selected]
            wanted = (each.finding for each in reported(own, project, self.selection.configuration.of))
            findings = [finding for finding in wanted if _identity(finding) not in passed_over]
            verifier, chosen = Verifier(analysis, script), {}
            for finding, fixes in verifier.fixes(findings).items():
                if (fix := self._preferred(fixes)) and self._may_edit(project, fix):
                    chosen[finding] = fix
                else:
                    passed_over.add(_identity(finding))
            if not chosen:
                return
            together = verifier.apart(chosen)
            while len(together) > 1 and not (
                verifier.work_together(together) and self._edited(project, together, {})
            ):
                together = together[: len(together) // 2]
            if texts := self._edited(project, together, self.refused):
                project = project.with_texts(texts)
                self.texts.update(texts)
                self.applied += [{edit.span.path for edit in fix.edits} for _, fix in together]
                passed_over = _moved(passed_over, LineMap(_edits_of(together)))
            else:
                passed_over.add(_identity(together[0][0]))

    def _may_edit(self, project: Project, fix: Fix) -> bool:
        for path in {edit.span.path for edit in fix.edits}:
            try:
                self._admit(project.file(path))
            except (Unwritable, UnreadableSource) as error:
                self.refused[path] = str(error)
                return False
        return True

    def _edited(self, project: Project, fixes: list[Proposal], refused: dict[Path, str]) -> dict[Path, str]:
        """The new texts, or none if any of them could not be saved."""
        texts, edits = {}, _edits_of(fixes)
        for path in {edit.span.path for edit in edits}:
            try:
                own = _with_local_line_ends(project.file(path), [e for e in edits if e.span.path == path])
                texts[path] = apply_edits(project.text(path), own)
                encoded_like(path, self.contents[path], texts[path])
                if not _compiles(source_file(path, texts[path])):
                    raise Unwritable("it would not compile after the fix")
            except (Unwritable, UnreadableSource) as error:
                refused[path] = str(error)
                return {}
        return texts

    def _admit(self, file: SourceFile) -> None:
        path = file.path
        if path in self.contents:
            return
        if path in self.refused:
            raise Unwritable(self.refused[path])
        is_within = is_config(path) and self.selection.holds(path)
        if path not in self._selected and not (is_within and not self.selection.configuration.excludes(path)):
            raise Unwritable("it is not among the files being checked")
        if not _compiles(file):
            raise Unwritable("it has a syntax error")
        if path not in self._piped and not self.selection.holds(path):
            raise Unwritable("it is a link to a file outside the given paths")
        if path not in self._piped and not _is_writable(path):
            raise Unwritable("it is read-only")
        content = self._piped[path] if path in self._piped else read_bytes(path)
        if text_of(path, content) != file.text:
            raise Unwritable("it changed while it was being checked")
        self.contents[path] = content

    def new_content(self, path: Path) -> bytes:
        return encoded_like(path, self.contents[path], self.texts[path])

    def save(self) -> bool:
        """Whether all was saved. `applied` is left with the fixes that were."""
        count = len(self.applied)
        self._for_each_file(lambda path: require_unchanged(path, self.contents[path]))
        self._for_each_file(lambda path: replace_file(path, self.contents[path], self.new_content(path)))
        return len(self.applied) == count

    def _for_each_file(self, action: Callable[[Path], None]) -> None:
        dropped: set[Path] = set()
        for path in self.changed:
            try:
                if path not in dropped:
                    action(path)
            except Unwritable as error:
                self.refused[path] = str(error)
                dropped.add(path)
                # A fix that spans several files is dropped in all of them.
                while tied := [paths for paths in self.applied if paths & dropped]:
                    dropped.update(*tied)
                    self.applied = [paths for paths in self.applied if paths not in tied]


def _is_writable(path: Path) -> bool:
    """The root user may write to any file, but one with no write permission is not meant to change."""
    return os.access(path, os.W_OK) and bool(
        path.stat().st_mode & (stat.S_IWUSR | stat.S_IWGRP | stat.S_IWOTH)
    )


def _edits_of(fixes: list[Proposal]) -> list[Edit]:
    return joined_edits(Change.of(fix) for _, fix in fixes)


def _identity(finding: Finding) -> _Identity:
    return finding.rule, finding.span.path, finding.span.start


def _moved(identities: set[_Identity], lines: LineMap) -> set[_Identity]:
    return {(rule, path, Position(lines.after(path, at), at.column)) for rule, path, at in identities}


def _with_local_line_ends(file: SourceFile, edits: list[Edit]) -> list[Edit]:
    """In a file with mixed line endings, give inserted lines the ending of the line that they go into."""
    if is_notebook(file.path):
        return edits
    lines = split_lines(file.text)

    def localised(edit: Edit) -> Edit:
        line = "".join(lines[edit.span.start.line - 1 : edit.span.start.line])
        ending = line[len(line.rstrip("\r\n")) :] or file.newline
        return Edit(edit.span, re.sub(r"\r\n|\r|\n", ending, edit.text))

    return [localised(edit) for edit in edits]


def _compiles(file: SourceFile) -> bool:
    """Whether it compiles. Parsing is not enough: a repeated keyword argument, for one, parses."""
    if file.syntax_error:
        return False
    # A notebook's cells are compiled apart, so each may start with a `__future__` import.
    parts = [[node] for node in file.tree.body] if file.notebook else [file.tree.body]
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            for body in parts:
                compile(ast.Module(body, []), "", "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    except (SyntaxError, ValueError, RecursionError):
        return False
    return True

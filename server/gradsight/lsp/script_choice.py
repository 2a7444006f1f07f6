"""Which script a probe runs, where several reach the file from which it is started."""

from __future__ import annotations

import asyncio
import threading
from pathlib import Path
from typing import NamedTuple

from lsprotocol import types

from gradsight.diagnostics.findings import Finding
from gradsight.engine.suppressions import reported
from gradsight.lsp.client import member
from gradsight.lsp.connection import REFUSED, Connection, without_links
from gradsight.lsp.documents import Document
from gradsight.lsp.snapshot import WorkspaceSnapshot
from gradsight.probe.request import Lines
from gradsight.probe.scripts import likeliest, runs_itself, scripts_reaching
from gradsight.syntax.printing import relative

MAX_OFFERED = 10
POLL_SECONDS = 0.1


class Candidates(NamedTuple):
    path: Path  # the file that they reach
    root: Path
    scripts: list[Path]  # the likeliest, which are offered
    others: tuple[Path, ...] = ()  # scripts that are accepted if the user chose one earlier
    is_by_finding: bool = False  # the scripts were picked because a finding comes from them


def candidates(
    snapshot: WorkspaceSnapshot, document: Document, path: Path, at: Lines | None, wants_all: bool = False
) -> Candidates:
    """`at` is the backward or the finding that the probe is about. It analyses, so it is for the worker."""
    analysis = snapshot.view(document).analysis
    project, entry = analysis.project, snapshot.settings(document.path).probe.entry
    is_own = runs_itself(project, path)
    usual = [path] if is_own else [entry] if entry else []
    if document.is_untitled or document.is_notebook:
        return Candidates(path, project.root, [path])
    if usual and at is None and not wants_all:
        return Candidates(path, project.root, usual)
    scripts = list(dict.fromkeys([*usual, *scripts_reaching(project, path)]))
    if wants_all or len(scripts) < 2:
        return Candidates(path, project.root, scripts)
    shown = {s: list(reported(analysis.outcome(s).findings, project, snapshot.settings)) for s in scripts}
    there = [s for s in scripts if at and any(at.overlaps(one) for f, _ in shown[s] for one in _lines(f))]
    in_file = [
        script
        for script in (() if is_own else scripts)
        if any(one.path == path for f, severity in shown[script] if severity != "hint" for one in _lines(f))
    ]
    among = there or in_file or scripts
    best = usual if usual and usual[0] in among else likeliest(project, among)
    return Candidates(path, project.root, best, tuple(among), bool(there or in_file))


def _lines(finding: Finding) -> list[Lines]:
    return [Lines.of(span) for span in (finding.span, *(related.span for related in finding.related))]


class ScriptChoices:
    """The choice for each file. It lasts as long as the server."""

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._chosen: dict[Path, Path] = {}  # by the user
        self._implied: dict[Path, Path] = {}  # by a finding; probe the same script after the fix

    def forget(self, path: Path) -> None:
        self._chosen.pop(path, None)
        self._implied.pop(path, None)

    async def choose(self, among: Candidates, cancel: threading.Event) -> Path | None:
        """None if the question is dismissed, or the probe is cancelled first."""
        path, scripts = among.path, among.scripts
        if (chosen := self._chosen.get(path)) in (*scripts, *among.others):
            return chosen
        if (implied := self._implied.get(path)) in scripts:
            return implied
        if len(scripts) == 1:
            if among.is_by_finding:
                self._chosen.pop(path, None)
                self._implied[path] = scripts[0]
            return scripts[0]
        if script := await self._ask(among, cancel):
            self._chosen[path] = script
        return script

    async def _ask(self, among: Candidates, cancel: threading.Event) -> Path | None:
        offered = {relative(script, among.root): script for script in among.scripts[:MAX_OFFERED]}
        message = f"gradsight: several scripts reach {among.path.name}. Which one should the probe run?"
        if len(among.scripts) > MAX_OFFERED:
            message += " For one that is not listed, name it in the setting gradsight.probe.entry."
        question = {
            "type": types.MessageType.Info.value,
            "message": without_links(message),
            "actions": [{"title": title} for title in offered],
        }
        answer = self._connection.request(types.WINDOW_SHOW_MESSAGE_REQUEST, question)
        while not (answer.done() or cancel.is_set()):
            await asyncio.wait([answer], timeout=POLL_SECONDS)
        if answer.cancel() or cancel.is_set():
            return None
        if answer.result() is REFUSED:  # the editor cannot ask, so take the likeliest script
            return among.scripts[0]
        return offered.get(str(member(answer.result(), "title")))

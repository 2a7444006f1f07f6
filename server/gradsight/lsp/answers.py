"""What each feature answers for one snapshot. Runs on the worker."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path

from lsprotocol import types

from gradsight.diagnostics.findings import Fix
from gradsight.engine.coverage import Cause
from gradsight.engine.crashes import crashes_elsewhere, told
from gradsight.engine.suppressions import comment_problems, silencing_edit
from gradsight.ide import remembered
from gradsight.ide.actions_call import suggested_call
from gradsight.lsp.conversion import Placed
from gradsight.lsp.documents import Document
from gradsight.lsp.snapshot import Shown, Source, WorkspaceSnapshot
from gradsight.project.files import read_bytes
from gradsight.syntax.parsing import OtherRelease
from gradsight.syntax.text import Position, Span, UnreadableSource, decode

PROBE = "gradsight.probe"
TRY_FIXES = "gradsight.tryFixes"
CANCEL_PROBE = "gradsight.cancelProbe"
SHOW_FLOW = "gradsight.showFlow"  # the client runs this one
QUICK_FIX = types.CodeActionKind.QuickFix


def diagnostics(snapshot: WorkspaceSnapshot, path: Path, sources: Iterable[Source]) -> list[Placed]:
    found = [_diagnostic(shown) for shown in snapshot.shown_in(path, sources)]
    document = snapshot.documents.get(path)
    if document is None or not document.python_buffers or snapshot.is_excluded(path):
        return found
    analysis, convert = snapshot.view(document)
    # Say what was not checked, or the file would look clean. Other tools already underline syntax errors.
    shortfalls = [each for each in snapshot.check(path).shortfalls if each.cause is not Cause.SYNTAX_ERROR]
    found[:0] = [
        convert.remark(each.span, each.message, types.DiagnosticSeverity.Information)
        if each.span
        else convert.notice(document, each.message)
        for each in shortfalls
    ]
    if any(each.cause not in (Cause.CUTOFF, Cause.CONFIG) for each in shortfalls):
        return found
    found += _crashes(snapshot, document)
    if cause := _undecodable(document):
        found.insert(0, convert.notice(document, f"This file will not run as saved: {cause}"))
    found += _other_python(snapshot, document)
    misspelt = comment_problems(analysis.project, path)
    return found + [convert.remark(span, text, types.DiagnosticSeverity.Warning) for span, text in misspelt]


def _diagnostic(shown: Shown) -> Placed:
    return shown.view.convert.diagnostic(shown.finding, shown.severity, shown.remark)


def _crashes(snapshot: WorkspaceSnapshot, document: Document) -> list[Placed]:
    """Diagnostics in the script that point to findings in other files which will make it raise."""
    (analysis, convert), placed = snapshot.view(document), []
    shown = {each.finding: each for each in snapshot.check(document.path).shown if each.severity != "hint"}
    for _, span, finding in crashes_elsewhere(document.path, shown, analysis.outcome(document.path).calls):
        cause = _diagnostic(shown[finding])
        message = told(finding, f"{finding.span.path.name}:{finding.span.start.line}")
        message = message[0].upper() + message[1:]
        remark = (
            convert.remark(span, message, types.DiagnosticSeverity.Error)
            if span
            else convert.notice(document, message)
        )
        remark.diagnostic.severity = cause.diagnostic.severity
        convert.relate(remark.diagnostic, finding.span, "the finding")
        placed.append(remark)
    return placed


def _other_python(snapshot: WorkspaceSnapshot, document: Document) -> list[Placed]:
    """Report a statement that was skipped as another Python's syntax. No other tool may underline it."""
    analysis, convert = snapshot.view(document)
    file = analysis.project.file(document.path)
    if not isinstance(file.syntax_error, OtherRelease) or not file.broken_lines:
        return []
    line = file.syntax_error.lineno or 1
    if file.notebook:  # its errors count lines within the cell, and name the cell
        return [convert.notice(document, f"Line {line} was not checked: {file.syntax_error.msg}")]
    if line not in file.broken_lines or line > len(file.lines):
        return []
    span = Span(file.path, Position(line, 1), Position(line, len(file.lines[line - 1]) + 1))
    message = f"This statement was not checked: {file.syntax_error.msg}"
    return [convert.remark(span, message, types.DiagnosticSeverity.Information)]


def _undecodable(document: Document) -> str:
    """Why Python cannot decode the saved file, or "". An editor may show such a file without complaint."""
    if document.is_notebook or not os.path.isfile(document.path):
        return ""
    try:
        content = read_bytes(document.path)
    except UnreadableSource:
        return ""
    try:
        decode(content)
    except UnreadableSource as error:
        return str(error)
    return ""


def hover_at(
    snapshot: WorkspaceSnapshot, document: Document, params: types.HoverParams
) -> types.Hover | None:
    analysis, convert = snapshot.view(document)
    position = convert.from_client(document, params.text_document.uri, params.position)
    on_tensors = snapshot.configuration.editor_settings(document.path).hover.tensors
    found = remembered.hover(analysis, document.path, position, on_tensors)
    if snapshot.probed:
        found = snapshot.probed.hover(found, document.path, position)
    return convert.hover(found) if found else None


def inlay_hints(
    snapshot: WorkspaceSnapshot, document: Document, params: types.InlayHintParams
) -> list[types.InlayHint]:
    if not snapshot.settings(document.path).inlay_hints:
        return []
    analysis, convert = snapshot.view(document)
    found = remembered.hints(analysis, document.path)
    if snapshot.probed:
        found = snapshot.probed.hints(found, document.path)
    placed = ((convert.location(hint.span), hint.label) for hint in found)
    return [
        types.InlayHint(place.range.end, label, types.InlayHintKind.Type, padding_left=True)
        for place, label in placed
        if place.uri == params.text_document.uri and params.range.start <= place.range.end <= params.range.end
    ]


def code_lenses(
    snapshot: WorkspaceSnapshot, document: Document, uri: str, is_probing: bool, shows_flow: bool
) -> list[types.CodeLens]:
    if not snapshot.settings(document.path).code_lens:
        return []
    analysis, convert = snapshot.view(document)
    spans = remembered.backward_calls(analysis, document.path)
    found = []
    for span, place in ((span, place) for span in spans if (place := convert.location(span)).uri == uri):
        command = _probe_command(place, snapshot.probed.lens_title(span) if snapshot.probed else None)
        cancel = types.Command("Cancel the probe", CANCEL_PROBE)
        found.append(types.CodeLens(place.range, cancel if is_probing else command))
        if shows_flow:  # the flow is worked out only when a view asks for it
            show = types.Command("Show the flow", SHOW_FLOW, arguments=[_target(place)])
            found.append(types.CodeLens(place.range, show))
    return found


def _target(place: types.Location) -> dict[str, object]:
    start = place.range.start
    return {"uri": place.uri, "position": {"line": start.line, "character": start.character}}


def _probe_command(place: types.Location, title: str | None = None) -> types.Command:
    return types.Command(title or "Probe: run up to here", PROBE, arguments=[_target(place)])


def code_actions(
    snapshot: WorkspaceSnapshot, document: Document, params: types.CodeActionParams, sources: Iterable[Source]
) -> list[types.CodeAction | types.Command]:
    """The actions for every finding on the selected lines, those under the cursor first."""
    analysis, convert = snapshot.view(document)
    uri, selection, only = params.text_document.uri, params.range, params.context.only
    start, end = (convert.from_client(document, uri, at) for at in (selection.start, selection.end))
    # Code action kinds form a tree whose root is the empty kind, so asking for that asks for all.
    wants_all = not only or types.CodeActionKind.Empty in only
    if not wants_all and QUICK_FIX not in (only or ()):
        return []
    selected = [s for s in snapshot.shown_in(document.path, sources) if _on_lines(s.finding.span, start, end)]
    selected.sort(key=lambda shown: not (shown.finding.span.start <= end and start <= shown.finding.span.end))
    actions = [action for shown in selected for action in _fixes(snapshot, shown)]
    actions += [_silence(shown) for shown in {shown.finding.rule: shown for shown in selected}.values()]
    if wants_all:
        calls = [s for s in remembered.backward_calls(analysis, document.path) if _on_lines(s, start, end)]
        if span := next(iter([*calls, *(shown.finding.span for shown in selected)]), None):
            probe = _probe_command(convert.location(span), None if calls else "Probe: run two steps")
            return [*actions, *_trial_commands(snapshot, selected), probe]
    return [*actions]


def _on_lines(span: Span, start: Position, end: Position) -> bool:
    # A selection of whole lines ends at the start of the next one.
    last_line = end.line - 1 if end.column == 1 and end.line > start.line else end.line
    return span.start.line <= last_line and start.line <= span.end.line


def _fixes(snapshot: WorkspaceSnapshot, shown: Shown) -> list[types.CodeAction]:
    mended, edit = [_diagnostic(shown).diagnostic], shown.view.convert.workspace_edit

    def title(fix: Fix) -> str:
        trial = snapshot.trials.get(fix.edits)
        return f"{fix.title} [PyTorch: {trial.summary}]" if trial else fix.title

    return [
        types.CodeAction(title(fix), QUICK_FIX, mended, is_preferred=index == 0, edit=edit(fix.edits))
        for index, fix in enumerate(snapshot.fixes(shown))
    ]


def _trial_commands(snapshot: WorkspaceSnapshot, selected: list[Shown]) -> list[types.Command]:
    mendable, commands = [shown for shown in selected if snapshot.fixes(shown)], []
    for shown in mendable:
        finding, place = shown.finding, shown.view.convert.location(shown.finding.span)
        which = f" for {finding.rule}" if len(mendable) > 1 else ""
        target = {**_target(place), "rule": finding.rule}
        commands.append(types.Command(f"Try the fixes{which} with PyTorch", TRY_FIXES, arguments=[target]))
    return commands


def _silence(shown: Shown) -> types.CodeAction:
    analysis, convert = shown.view
    return types.CodeAction(
        f"Silence {shown.finding.rule} here with a comment",
        QUICK_FIX,
        [_diagnostic(shown).diagnostic],
        edit=convert.workspace_edit([silencing_edit(shown.finding, analysis.project)]),
    )


def call_at(
    snapshot: WorkspaceSnapshot, document: Document, uri: str, position: types.Position
) -> str | None:
    analysis, convert = snapshot.view(document)
    try:
        file = analysis.project.file(document.path)
    except UnreadableSource:
        return None
    return suggested_call(file, convert.from_client(document, uri, position).line)

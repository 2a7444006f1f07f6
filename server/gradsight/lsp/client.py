"""The editor at the other end: what it can do, and whether it still lives."""

from __future__ import annotations

import asyncio
import os
import sys
from dataclasses import dataclass
from enum import Enum
from typing import Any

from lsprotocol import types

HEARTBEAT_SECONDS = 1.0


def member(value: Any, dotted: str) -> Any:
    """What lies at "a.b.c" in a JSON value, or None."""
    for key in dotted.split("."):
        value = value.get(key) if isinstance(value, dict) else None
    return value


def items(value: Any, dotted: str) -> list[Any]:
    found = member(value, dotted)
    return found if isinstance(found, list) else []


def _preferred(offered: list[Any], otherwise: Enum) -> Any:
    """The client's first choice among the values of that enumeration which the server knows."""
    known = [kind.value for kind in type(otherwise)]
    return next((name for name in offered if name in known), otherwise)


@dataclass(frozen=True)
class Dialect:
    """What was agreed with the client at start-up."""

    encoding: str = types.PositionEncodingKind.Utf16
    markdown: bool = False
    related_information: bool = False
    code_descriptions: bool = False
    action_literals: bool = False  # a code action may carry its edit, and need not be a command
    preferred_actions: bool = False
    applies_edits: bool = False
    versioned_edits: bool = False
    gives_configuration: bool = False
    registers_configuration: bool = False
    watches_files: bool = False
    refreshes_hints: bool = False
    refreshes_lenses: bool = False
    shows_progress: bool = False
    shows_flow: bool = False  # it has a view for the lens to open
    shows_documents: bool = False
    opens_settings: bool = False

    @classmethod
    def of(cls, capabilities: Any, options: Any = None) -> Dialect:
        def has(dotted: str) -> bool:
            return member(capabilities, dotted) not in (None, False)

        formats = items(capabilities, "textDocument.hover.contentFormat")
        return cls(
            _preferred(items(capabilities, "general.positionEncodings"), types.PositionEncodingKind.Utf16),
            markdown=_preferred(formats, types.MarkupKind.PlainText) == types.MarkupKind.Markdown,
            related_information=has("textDocument.publishDiagnostics.relatedInformation"),
            code_descriptions=has("textDocument.publishDiagnostics.codeDescriptionSupport"),
            action_literals=has("textDocument.codeAction.codeActionLiteralSupport"),
            preferred_actions=has("textDocument.codeAction.isPreferredSupport"),
            applies_edits=has("workspace.applyEdit"),
            versioned_edits=has("workspace.workspaceEdit.documentChanges"),
            gives_configuration=has("workspace.configuration"),
            registers_configuration=has("workspace.didChangeConfiguration.dynamicRegistration"),
            watches_files=has("workspace.didChangeWatchedFiles.dynamicRegistration"),
            refreshes_hints=has("workspace.inlayHint.refreshSupport"),
            refreshes_lenses=has("workspace.codeLens.refreshSupport"),
            shows_progress=has("window.workDoneProgress"),
            shows_flow=member(options, "showsFlow") is True,
            shows_documents=has("window.showDocument.support"),
            opens_settings=member(options, "opensSettings") is True,
        )


async def death_of(process: int) -> None:
    """Return once the process has ended. Never if it was not visible at all, as from a container."""
    was_seen, was_parent = _is_alive(process), os.getppid() == process
    # A dead parent that nobody has reaped still has its process id, so check the parent id too.
    while not was_seen or (_is_alive(process) and (not was_parent or os.getppid() == process)):
        await asyncio.sleep(HEARTBEAT_SECONDS)


if sys.platform == "win32":

    def _is_alive(process: int) -> bool:
        # Here os.kill would signal the process rather than ask about it.
        import _winapi

        try:
            handle = _winapi.OpenProcess(_winapi.SYNCHRONIZE, False, process)
        except (OSError, OverflowError) as error:
            return isinstance(error, PermissionError)
        try:
            return _winapi.WaitForSingleObject(handle, 0) == _winapi.WAIT_TIMEOUT
        finally:
            _winapi.CloseHandle(handle)

else:

    def _is_alive(process: int) -> bool:
        try:
            os.kill(process, 0)
        except (OSError, OverflowError) as error:
            return isinstance(error, PermissionError)
        return True

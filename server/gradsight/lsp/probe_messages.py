"""The message that a probe from the editor ends with, and its buttons."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from lsprotocol import types

from gradsight.lsp.client import member
from gradsight.lsp.connection import REFUSED, Connection, without_links
from gradsight.lsp.probe_plans import Aim, Marked
from gradsight.lsp.session import Session

OPEN_SETTING = "gradsight/openSetting"
_KINDS = {"passed": types.MessageType.Info, "failed": types.MessageType.Error}


class Ending(NamedTuple):
    """What the user is told of a run."""

    text: str
    kind: types.MessageType = types.MessageType.Warning
    marked: Marked | None = None  # the line that a button jumps to
    setting: str = ""  # a setting that may let the run get further
    retry: Aim | None = None  # with a batch in place of the data that was missing


def of_verdict(verdict: str, script: str, reason: str) -> Ending:
    """The verdict comes before the reason, since an editor may show only the first few words."""
    outcome = {"passed": "passed:", "failed": "found a fault:"}.get(verdict, "was inconclusive.")
    kind = _KINDS.get(verdict, types.MessageType.Warning)
    return Ending(f"gradsight: the probe of {script} {outcome} {reason}", kind)


def show(session: Session, ending: Ending, probe: Callable[..., Awaitable[object]]) -> None:
    """Returns at once, since the user may never answer. `probe` takes the fields of an `Aim`."""
    connection, dialect = session.connection, session.dialect
    buttons: dict[str, Callable[[], Awaitable[object] | None]] = {}
    if ending.retry:
        buttons["Probe with this batch"] = partial(probe, *ending.retry)
    if ending.marked and dialect.shows_documents:
        buttons[f"Go to {ending.marked.name}"] = partial(_go_to, connection, ending.marked.location)
    if ending.setting and dialect.opens_settings:
        asked = {"setting": ending.setting}
        buttons[f"Set gradsight.{ending.setting}"] = partial(connection.notify, OPEN_SETTING, asked)

    async def ask() -> None:
        actions = [{"title": title} for title in buttons]
        question = {"type": ending.kind.value, "message": without_links(ending.text), "actions": actions}
        answer = await connection.request(types.WINDOW_SHOW_MESSAGE_REQUEST, question)
        if answer is REFUSED:
            connection.show(ending.kind, ending.text)
        elif (press := buttons.get(str(member(answer, "title")))) and (work := press()) is not None:
            await work

    if buttons:
        connection.spawn(ask())
    else:
        connection.show(ending.kind, ending.text)


def _go_to(connection: Connection, place: types.Location) -> Awaitable[object]:
    # Place the cursor and select nothing, or the next keystroke would replace the selection.
    cursor = {"line": place.range.start.line, "character": place.range.start.character}
    shown = {"uri": place.uri, "takeFocus": True, "selection": {"start": cursor, "end": cursor}}
    return connection.request(types.WINDOW_SHOW_DOCUMENT, shown)

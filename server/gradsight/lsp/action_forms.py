"""Code actions in the form that the client has declared: with their edits, or as commands that send them."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import attrs
from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams

from gradsight.lsp.client import Dialect, member
from gradsight.lsp.documents import Documents
from gradsight.lsp.session import Session

APPLY_FIX = "gradsight.applyFix"

Action = types.CodeAction | types.Command


def fingerprint(documents: Documents) -> str:
    """A hash that changes with the text of any open file."""
    return str(hash(frozenset(document.buffers for document in documents.by_path.values())))


def as_declared(actions: Iterable[Action], dialect: Dialect, texts: str) -> list[Action]:
    """`texts` is the fingerprint of what the actions were made for."""

    def fitted(action: types.CodeAction) -> Action:
        if not dialect.action_literals:
            return types.Command(action.title, APPLY_FIX, arguments=[{"edit": action.edit, "texts": texts}])
        return action if dialect.preferred_actions else attrs.evolve(action, is_preferred=None)

    return [fitted(action) if isinstance(action, types.CodeAction) else action for action in actions]


async def apply_fix(session: Session, given: dict[str, Any]) -> bool:
    """Whether the editor made the edit. If not, the user has been told why."""
    if not isinstance(given.get("edit"), dict):
        raise JsonRpcInvalidParams(f"{APPLY_FIX} needs the argument that its code action came with.")
    if not session.dialect.applies_edits:
        reason = "this editor takes no edits from a language server. `gradsight check --fix` can make them"
    elif given.get("texts") != fingerprint(session.documents):
        reason = "the code has changed since it was offered. Ask for the fixes again"
    else:
        answer = await session.connection.request(types.WORKSPACE_APPLY_EDIT, {"edit": given["edit"]})
        if member(answer, "applied") is True:
            return True
        reason = member(answer, "failureReason") or "the editor refused the edit"
    session.connection.show(types.MessageType.Warning, f"gradsight: the fix was not applied: {reason}.")
    return False

"""workspace/executeCommand."""

from __future__ import annotations

from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams

from gradsight.lsp import answers
from gradsight.lsp.action_forms import APPLY_FIX, apply_fix
from gradsight.lsp.answers import CANCEL_PROBE, PROBE, TRY_FIXES
from gradsight.lsp.cache import page_uri
from gradsight.lsp.client import member
from gradsight.lsp.session import Outdated, Session
from gradsight.lsp.worker import Urgency

if TYPE_CHECKING:
    from gradsight.lsp.probing import Probing

EXPLAIN = "gradsight.explain"
SUGGEST_CALL = "gradsight.suggestCall"
FLOW = "gradsight.flow"
COMMANDS = [PROBE, CANCEL_PROBE, EXPLAIN, SUGGEST_CALL, TRY_FIXES, FLOW]


class Commands:
    def __init__(self, session: Session) -> None:
        self._session = session
        self._probing: Probing | None = None

    @property
    def is_probing(self) -> bool:
        return self._probing is not None and self._probing.is_running

    def stop(self) -> None:
        if self._probing is not None:
            self._probing.stop()

    def cancel_progress(self, token: object) -> None:
        if self._probing is not None and token == self._probing.token:
            self._probing.cancel()

    async def execute(self, params: types.ExecuteCommandParams) -> object:
        given = params.arguments[0] if params.arguments else {}
        if not isinstance(given, dict):
            raise JsonRpcInvalidParams(f"{params.command} takes one object.")
        if params.command == APPLY_FIX:
            return await apply_fix(self._session, given)
        if params.command == PROBE:
            position = None if given.get("position") is None else _position(given, PROBE)
            uri, call, asks = _text(given, "uri"), _text(given, "call"), given.get("ask") is True
            return await self._started().run(uri, call, position, asks, _text(given, "batch"))
        if params.command == TRY_FIXES:
            position = None if given.get("position") is None else _position(given, TRY_FIXES)
            return await self._started().try_fixes(_text(given, "uri"), position, _text(given, "rule"))
        if params.command == CANCEL_PROBE:
            return self._probing is not None and self._probing.cancel()
        if params.command == EXPLAIN:
            return _explain(_text(given, "query"))
        if params.command == SUGGEST_CALL:
            return await self._suggest_call(given)
        if params.command == FLOW:
            return await self._flow(given)
        raise JsonRpcInvalidParams(f"There is no command {params.command}. There are {', '.join(COMMANDS)}.")

    def _started(self) -> Probing:
        if self._probing is None:
            from gradsight.lsp.probing import Probing  # imported late: most sessions never probe

            self._probing = Probing(self._session)
        return self._probing

    async def _suggest_call(self, given: dict[str, Any]) -> str | None:
        position, uri = _position(given, SUGGEST_CALL), _text(given, "uri")
        with suppress(Outdated):
            question = partial(answers.call_at, uri=uri, position=position)
            return await self._session.ask(uri, question, Urgency.AWAITED)
        return None

    async def _flow(self, given: dict[str, Any]) -> dict[str, object] | None:
        from gradsight.lsp.flow_view import flow_view  # it loads the layout library

        uri, form = _text(given, "uri"), _text(given, "format") or "tree"
        if form not in ("tree", "svg"):
            raise JsonRpcInvalidParams('"format" must be "tree" or "svg".')
        position = None if given.get("position") is None else _position(given, FLOW)
        question = partial(flow_view, uri=uri, position=position, is_svg=form == "svg")
        while True:  # retry until the answer is for the latest text
            with suppress(Outdated):
                return await self._session.ask(uri, question, Urgency.DECORATION)


def _position(given: dict[str, Any], command: str) -> types.Position:
    try:
        return types.Position(member(given, "position.line"), member(given, "position.character"))
    except (TypeError, ValueError):
        raise JsonRpcInvalidParams(f"{command} needs a position.") from None


def _text(given: dict[str, Any], key: str) -> str:
    value = given.get(key)
    if value is not None and not isinstance(value, str):
        raise JsonRpcInvalidParams(f'"{key}" must be a string.')
    return (value or "").strip()


def _explain(query: str) -> list[dict[str, str | None]]:
    from gradsight.ide import rule_pages  # imported late, as it loads the rules

    summaries = rule_pages.summaries()
    rules = rule_pages.rules_for(query) if query else list(summaries)
    return [{"rule": rule, "summary": summaries[rule], "uri": page_uri(rule)} for rule in rules]

"""Which mismatches of size or dtype are real, and not a mix of branches that no run of the program takes."""

from __future__ import annotations

import ast
from collections.abc import Callable, Hashable, Iterator
from typing import TypeVar

from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Premise
from gradsight.diagnostics.phrases import listed
from gradsight.domain.guards import ASSUMED, UNSURE, Guard, Origin
from gradsight.domain.mismatches import Mismatch
from gradsight.domain.trace import Trace
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name

M = TypeVar("M", bound=Mismatch)
_CATCHING = frozenset("RuntimeError ValueError IndexError AssertionError Exception BaseException".split())
_EXPECTING = frozenset("raises assertRaises assertRaisesRegex suppress".split())


def verdicts(trace: Trace, kind: type[M], key: Callable[[M], Hashable]) -> Iterator[tuple[M, Verdict]]:
    """The real mismatches of one kind, with their verdicts. `key` separates different faults at one place."""
    tallies: dict[Hashable, Tally[M]] = {}
    for event in trace.all(kind):
        if _is_plausible(trace, event) and not any(map(_is_expected, (event.at.site, *event.at.callers))):
            tallies.setdefault(key(event), Tally(trace)).add(event.at, event.at.guard, event)
    for tally in tallies.values():
        for event, verdict in tally.verdicts():
            if not _has_plain_conditions(trace, event, verdict) or _may_be_for_another_script(trace, event):
                continue
            if event.defaults:
                names = list(dict.fromkeys(event.defaults))
                has = "has its default" if len(names) == 1 else "have their defaults"
                verdict = verdict.given(Premise.DEFAULTS, f"{listed(names)} {has}")
            # Calls that fit leave no event, so on some runs this code may be reached and not fail.
            is_shared = event.at.callers and _open_ranks(event, event.at.context)
            yield event, verdict._replace(is_certain=False) if is_shared else verdict


def _has_plain_conditions(trace: Trace, event: Mismatch, verdict: Verdict) -> bool:
    """Whether the fault has at most one condition. Options may be meant to be changed together."""
    premises = [condition.premise for condition in verdict.conditions]
    if premises == [Premise.DEFAULTS] and any(trace.logic.options_changed_on(verdict.runs)):
        return False
    return not premises or (event.at.entry.function is None and len(premises) == 1)


def _may_be_for_another_script(trace: Trace, event: Mismatch) -> bool:
    """Whether a config was guessed for a script that does not train, which may not support its model."""
    is_guessed = any(use.is_guess and use.runs & event.at.guard for use in trace.configs)
    return is_guessed and not real_backwards(event.at.entry)


def _open_ranks(event: Mismatch, runs: Guard) -> set[int]:
    """The variables of the branches that lead here, without those of checks such as `assert`."""
    settled = event.alive.ranks() | event.at.entry.guard.ranks() | {ASSUMED.rank, UNSURE.rank}
    return runs.ranks() - settled


def _is_plausible(trace: Trace, event: Mismatch) -> bool:
    """False if it needs several changed options, or unknown conditions that may exclude each other."""
    changed = set(trace.logic.options_changed_on(event.at.guard))
    if len(changed) > (event.at.entry.function is None):
        return False
    built, called = (
        {rank for rank in _open_ranks(event, runs) if trace.logic.origins.get(rank) in (None, Origin.OPAQUE)}
        for runs in (event.built, event.at.guard)
    )
    return not built or called <= built


def _is_expected(site: Site) -> bool:
    """Whether the code around `site` tries the call to see if it raises."""
    node: ast.AST = site.node
    parents = site.file.parents
    while node in parents and not isinstance(node, ast.FunctionDef | ast.Lambda):
        inner, node = node, parents[node]
        if isinstance(node, ast.With) and any(callee_name(i.context_expr) in _EXPECTING for i in node.items):
            return True
        if isinstance(node, ast.Try) and inner in node.body and any(map(_swallows, node.handlers)):
            return True
    return False


def _swallows(handler: ast.ExceptHandler) -> bool:
    names = {getattr(node, "id", "") for node in ast.walk(handler.type)} if handler.type else _CATCHING
    return not _CATCHING.isdisjoint(names) and not isinstance(handler.body[-1], ast.Raise)

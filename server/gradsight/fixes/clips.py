"""Fixes to gradient clipping."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.gates import Gate, Reason, side_by_side
from gradsight.fixes import moves, rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, assigned, callee_name, receiver, statement_of


def before_step(clip: Site, steps: Sequence[Site], gates: Sequence[Gate], unscales: bool) -> Fix | None:
    """Move the clip before all the steps. With `unscales`, insert `scaler.unscale_(optimizer)` before it."""
    scaler, optimizer = receiver(steps[0]), argument(steps[0], 0, "optimizer")
    lead = [f"{scaler.text}.unscale_({optimizer.text})"] if unscales and scaler and optimizer else []
    anchor = _first_holder(steps)
    if anchor and gates and assigned(clip.statement):
        # The norm must still be there on the passes that do not step, and for the test of the step.
        if any(gate.reason in (Reason.COUNT, Reason.UNKNOWN) for gate in gates):
            return None
        anchor = _first_holder([gates[0].statement, anchor])
    if anchor is None or (unscales and anchor.node is not steps[0].statement):
        return None
    edits = moves.moved([moves.with_its_condition(clip)], anchor, is_after=False, lead=lead)
    return Fix(
        f"Move the clip between the backward and the step{', behind `unscale_`' if lead else ''}", edits
    )


def _first_holder(calls: Sequence[Site]) -> Site | None:
    """The first statement that holds one of the calls, in the innermost block that holds them all."""
    first = statement_of(calls[0])
    for call in calls[1:]:
        if (pair := side_by_side(first, call)) is None:
            return None
        first = min(pair, key=lambda statement: statement.node.lineno)
    return first


def listed(iterator: Site) -> Fix | None:
    if isinstance(iterator.node, ast.GeneratorExp):
        _, start, end = iterator.span
        parent = iterator.file.parents[iterator.node]
        if isinstance(parent, ast.Call) and iterator.at(parent).span.end == end:
            return None  # as in `f(p for p in ps)`, the generator has no brackets of its own
        opening = rewrites.between(iterator, start, start._replace(column=start.column + 1), "[")
        closing = rewrites.between(iterator, end._replace(column=end.column - 1), end, "]")
        return Fix("Make it a list", (opening, closing))
    return Fix("Make it a list", (rewrites.before(iterator, "list("), rewrites.after(iterator, ")")))


def of_optimizer(clip: Site, step: Site, made: Site | None) -> Fix | None:
    """Make the clip use the optimizer's parameters, by repeating its argument if that is valid here."""
    given, held = argument(clip, 0, "parameters"), made and argument(made, 0, "params")
    optimizer = argument(step, 0, "optimizer") or receiver(step)
    if given is None or optimizer is None or step.scope is not clip.scope:
        return None
    if held and callee_name(held.node) == "parameters" and moves.means_the_same(held, clip):
        return Fix(f"Clip {held.quoted()}", (rewrites.replace(given, held.text),))
    code = f"[p for g in {optimizer.text}.param_groups for p in g[{rewrites.quote(clip.file, 'params')}]]"
    return Fix(f"Clip the parameters of `{optimizer.text}`", (rewrites.replace(given, code),))

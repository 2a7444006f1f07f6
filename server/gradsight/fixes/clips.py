"""Fixes to gradient clipping."""

from __future__ import annotations

import ast

from gradsight.diagnostics.findings import Fix
from gradsight.fixes import moves, rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, callee_name, receiver, statement_of


def before_step(clip: Site, step: Site, unscales: bool) -> Fix:
    """Move the clip before the step. With `unscales`, insert `scaler.unscale_(optimizer)` before it."""
    scaler, optimizer = receiver(step), argument(step, 0, "optimizer")
    lead = [f"{scaler.text}.unscale_({optimizer.text})"] if unscales and scaler and optimizer else []
    edits = moves.moved([moves.with_its_condition(clip)], statement_of(step), is_after=False, lead=lead)
    return Fix(
        f"Move the clip between the backward and the step{', behind `unscale_`' if lead else ''}", edits
    )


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

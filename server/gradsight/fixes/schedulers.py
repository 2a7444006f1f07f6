"""Fixes to when a scheduler is made and stepped."""

from __future__ import annotations

import ast

from gradsight.diagnostics.findings import Fix
from gradsight.fixes import blocks, moves, rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import assigned, callee_name, siblings, statement_of


def _behind(training: Site, own: Site) -> Site:
    """The statement after which the scheduler should step. A scaler's `update()` stays next to its step."""
    statement = statement_of(training)
    block = siblings(statement)
    following = block[block.index(statement.statement) + 1 :][:1]
    is_update = following and callee_name(getattr(following[0], "value", following[0])) == "update"
    return training.at(following[0]) if is_update and following[0] is not own.node else statement


def moved_behind(step: Site, training: Site, title: str) -> Fix:
    """Move the scheduler's step after `training`: an optimizer's step, or a loop or call that makes many."""
    statement = moves.with_its_condition(step)
    if statement.node in training.file.ancestors(training.node):
        statement = statement_of(step)
    return Fix(title, moves.moved([statement], _behind(training, statement), is_after=True))


def stepped_behind(made: Site, training: Site, unit: str) -> Fix | None:
    targets = assigned(made.statement)
    if len(targets) != 1 or not isinstance(targets[0], ast.Name | ast.Attribute):
        return None
    code = f"{made.at(targets[0]).text}.step()"
    edits = blocks.added(_behind(training, made), [code], is_after=True)
    is_visible = moves.means_the_same(made.at(targets[0]), training)
    return Fix(f"Call `{code}` once for each {unit}", edits) if is_visible else None


def given_metric(step: Site, loss: Site) -> Fix | None:
    if not isinstance(step.node, ast.Call) or step.node.args or step.node.keywords:
        return None
    closing = step.span.end._replace(column=step.span.end.column - 1)
    title = f"Pass {loss.quoted()} (check that it is the metric to watch)"
    return Fix(title, (rewrites.between(step, closing, closing, loss.text),))


def made_anew(made: Site, replacement: Site) -> Fix | None:
    statement, anchor = statement_of(made), statement_of(replacement)
    if not assigned(statement.node) or not assigned(anchor.node) or statement.scope is not anchor.scope:
        return None
    edits = blocks.added(anchor, moves.lines_of(statement), is_after=True)
    return Fix("Make the scheduler anew for the new optimizer (check its length)", edits)

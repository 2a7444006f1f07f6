"""Fixes to the training step: where gradients are cleared, and when and how weights change."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.findings import Fix
from gradsight.fixes import blocks, rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, assigned, receiver, siblings, statement_of


def cleared_by_hand(weight: Site, update: Site) -> Fix:
    code = f"{weight.text}.grad = None"
    return Fix(f"Insert `{code}` after the update", rewrites.line_after(statement_of(update), code))


def cleared_before(optimizer: Site, step: Site, backward: Site) -> Fix | None:
    """Clear before the statement in the step's block that leads to the backward."""
    code, block = f"{optimizer.text}.zero_grad()", siblings(statement_of(step))
    start = next((node for node in backward.file.ancestors(backward.node) if node in block), None)
    title = f"Insert `{code}` before the backward"
    return Fix(title, rewrites.line_before(step.at(start), code)) if start else None


def cleared(optimizer: Site, step: Site, backward: Site | None, has_closure: bool) -> Fix:
    code, statement = f"{optimizer.text}.zero_grad()", statement_of(step)
    start = backward and statement_of(backward)
    if start and (has_closure or start.node in siblings(statement)):
        return Fix(f"Insert `{code}` before the backward", rewrites.line_before(start, code))
    return Fix(f"Insert `{code}` after the step", rewrites.line_after(statement, code))


def reordered(backward: Site, clear: Site, step: Site) -> Iterator[Fix]:
    first, second, third = map(statement_of, (backward, clear, step))
    if not first.scope is second.scope is third.scope:
        return
    if third.node in siblings(first) and third.node.lineno < first.node.lineno:
        yield Fix(
            f"Move {third.quoted(30)} behind the backward", rewrites.move_after(third, first), group="order"
        )
    yield Fix(f"Move {second.quoted(30)} behind the step", rewrites.move_after(second, third), group="order")


def cleared_first(backward: Site, clear: Site) -> Fix | None:
    first, second = statement_of(backward), statement_of(clear)
    edits = rewrites.line_before(first, second.text), rewrites.drop_line(second)
    is_possible = first.node in siblings(second) and all(edits)
    return Fix(f"Move {second.quoted(30)} before the backward", edits[0] + edits[1]) if is_possible else None


def backward_before(step: Site, loss: Site) -> Fix | None:
    code = f"{loss.text}.backward()"
    edits = rewrites.line_before(statement_of(step), code)
    return Fix(f"Insert `{code}`", edits) if loss.scope is step.scope else None


def step_after(backward: Site, optimizer: Site) -> Fix | None:
    code = f"{optimizer.text}.step()"
    edits = rewrites.line_after(statement_of(backward), code)
    return Fix(f"Insert `{code}`", edits) if optimizer.scope is backward.scope else None


def skipped_unless_tensor(backward: Site, loss: Site) -> Fix | None:
    """Insert a `continue` for a loss that is no tensor. Not in a `while` loop: it may skip the counter."""
    statement = statement_of(backward)
    loop, indent = backward.file.parents[statement.node], rewrites.indent_of(statement)
    if not isinstance(loop, ast.For) or statement.node not in loop.body or indent is None:
        return None
    torch, imports = rewrites.torch_name(backward.file)
    skip = f"{backward.file.newline}{indent}{blocks.indent_unit(indent)}continue"
    edits = rewrites.line_before(statement, f"if not {torch}.is_tensor({loss.text}):{skip}")
    title = "Skip the batches that have no loss (check what the rest of the pass does)"
    return Fix(title, edits + imports) if isinstance(loss.node, ast.Name) else None


def stepped_later(early_step: Site, backward: Site, next_step: Site) -> Fix | None:
    """Move the early step after the backward, and pass `inputs=` so that its gradients stay the same."""
    step, anchor, owner = statement_of(early_step), statement_of(backward), receiver(next_step)
    block = siblings(step)
    if owner is None or anchor.node not in block or next_step.statement not in block:
        return None
    # A step with an argument is `scaler.step(optimizer)`, which is not handled.
    if step.node.lineno > anchor.node.lineno or argument(next_step, 0) is not None:
        return None
    key = rewrites.quote(step.file, "params")
    limit = rewrites.add_argument(
        backward, f"inputs=[p for g in {owner.text}.param_groups for p in g[{key}]]"
    )
    move = rewrites.move_after(step, anchor)
    title = f"Move {step.quoted(30)} behind the backward, and limit that to the parameters of `{owner.text}`"
    return Fix(title, move + limit) if move and limit else None


def under_no_grad(statement: Site) -> Fix | None:
    indent, file, node = rewrites.indent_of(statement), statement.file, statement.node
    binds_name = not all(isinstance(target, ast.Subscript) for target in assigned(node))
    if (
        indent is None
        or binds_name
        or not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr)
    ):
        return None
    torch, imports = rewrites.torch_name(file)
    opening = f"with {torch}.no_grad():{file.newline}{indent}{blocks.indent_unit(indent)}"
    edits = [rewrites.before(statement, opening)]
    if not blocks.has_long_string(statement):
        edits += blocks.indented([statement], node.lineno + 1, indent)
    return Fix(f"Do it under `{torch}.no_grad()`", (*edits, *imports))

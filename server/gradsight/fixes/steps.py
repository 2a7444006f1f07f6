"""Fixes to the training step: when and how weights change."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.gates import Gate, Reason, side_by_side
from gradsight.fixes import blocks, rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, assigned, receiver, siblings, statement_of


def behind_backward(step: Site, work: Site) -> Fix | None:
    """Move a step from above `work`, which is the backward or a later change of its gradients."""
    pair = side_by_side(step, work)
    if pair is None or pair[0].node is not step.statement or pair[0].node.lineno >= pair[1].node.lineno:
        return None
    return Fix(f"Move {pair[0].quoted(30)} behind the backward", rewrites.move_after(*pair), group="order")


def backward_before(step: Site, loss: Site, gates: Sequence[Gate]) -> Fix | None:
    """Each pass of an accumulation needs the backward, and not only the one that steps."""
    code, anchor = f"{loss.text}.backward()", statement_of(step)
    if counts := [gate.statement for gate in gates if gate.reason is Reason.COUNT]:
        anchor = counts[0]
    is_known = all(gate.reason is not Reason.UNKNOWN for gate in gates)
    edits = rewrites.line_before(anchor, code)
    return Fix(f"Insert `{code}`", edits) if is_known and loss.scope is anchor.scope else None


def step_after(backward: Site, optimizer: Site) -> Fix | None:
    code = f"{optimizer.text}.step()"
    statement = statement_of(backward)
    # A later `continue` may be there to skip the step, or only what follows it.
    is_known = blocks.last_of_pass(statement).node is siblings(statement)[-1]
    edits = rewrites.line_after(statement, code)
    return Fix(f"Insert `{code}`", edits) if is_known and optimizer.scope is backward.scope else None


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

"""Where gradients are cleared: before a step's first backward, or behind the step."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.cycles import Cycle
from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.gates import Reason, holders, side_by_side
from gradsight.fixes import blocks, moves, rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import siblings, statement_of


def _before(cycle: Cycle, code: Site) -> Site | None:
    """The statement in front of which `code` would drop all gradients but those meant for the step."""
    if any(gate.reason in (Reason.COUNT, Reason.UNKNOWN) for gate in cycle.gates):
        return None
    if cycle.is_closure:
        anchor = next(reversed(holders(cycle.start)), None)
    else:
        pair = side_by_side(cycle.start, cycle.end)
        anchor = pair[0] if pair and pair[0].node.lineno < pair[1].node.lineno else None
    if anchor is None or any(anchor in holders(stray) for stray in cycle.strays):
        return None
    return anchor if moves.is_valid_at(code, anchor) else None


def _behind(cycle: Cycle, step: Site, keeps: set[Reason]) -> Site | None:
    """The statement behind which a clear runs whenever the step has run or was skipped.

    `keeps` are the reasons for which a pass without a step should keep its gradients.
    """
    if cycle.strays or cycle.is_closure:
        return None
    gates = list(cycle.gates)
    if counts := [index for index, gate in enumerate(gates) if gate.reason is Reason.COUNT]:
        # Within an accumulation, a failed batch or a warm-up leaves the other batches' gradients alone.
        keeps = keeps | {Reason.SETTING, Reason.PHASE}
        outer, gates = gates[: counts[-1]], gates[counts[-1] + 1 :]
        if any(gate.reason in (Reason.DATA, Reason.UNKNOWN) for gate in outer):
            return None
    skips = [index for index, gate in enumerate(gates) if gate.reason not in keeps]
    if not skips:
        return statement_of(step)
    anchor = gates[skips[0]].statement
    is_left = any(gate.is_exit or gate.reason is Reason.UNKNOWN for gate in gates[skips[0] :])
    is_reached = counts and not is_left and not blocks.may_skip(anchor.node)
    return anchor if is_reached and anchor.scope is step.scope else None


def inserted(cycle: Cycle, owner: Site, step: Site, is_by_hand: bool) -> Fix | None:
    code = f"{owner.text}.grad = None" if is_by_hand else f"{owner.text}.zero_grad()"
    before, behind = _before(cycle, owner), _behind(cycle, step, {Reason.SETTING})
    is_plain = not is_by_hand and not cycle.gates and cycle.start.statement in siblings(statement_of(step))
    if behind and not (before and is_plain) and moves.is_valid_behind(owner, behind):
        place = "update" if is_by_hand else "step"
        return Fix(f"Insert `{code}` after the {place}", rewrites.line_after(behind, code))
    place = "training backward" if cycle.strays else "backward"
    return before and Fix(f"Insert `{code}` before the {place}", rewrites.line_before(before, code))


def moved(cycle: Cycle, clear: Site, step: Site) -> Iterator[Fix]:
    statement, name = moves.with_its_condition(clear), statement_of(clear).quoted(30)
    if statement.scope is not step.scope or not isinstance(clear.statement, ast.Expr):
        return
    # A clear above the backward loses gradients only if they are meant to outlast a pass without a step.
    is_above = clear.scope is cycle.start.scope and clear.node.lineno < cycle.start.node.lineno
    behind = _behind(cycle, step, {Reason.SETTING} if is_above else set())
    if behind and moves.is_valid_behind(clear, behind):
        edits = rewrites.move_after(statement_of(clear), behind)
        yield Fix(f"Move {name} behind the step", edits, group="order")
    if before := _before(cycle, clear):
        yield Fix(f"Move {name} before the backward", moves.moved([statement], before, False), group="order")

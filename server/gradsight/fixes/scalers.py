"""Fixes to the order of a gradient scaler's calls."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from gradsight.diagnostics.findings import Fix
from gradsight.fixes import blocks, moves, rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, callee_name, receiver, siblings, statement_of


def _unscaling(call: Site) -> str | None:
    scaler, optimizer = receiver(call), argument(call, 0, "optimizer")
    return f"{scaler.text}.unscale_({optimizer.text})" if scaler and optimizer else None


def is_above(code: Site, other: Site) -> bool:
    return code.scope is other.scope and code.node.lineno < other.node.lineno


def unscaled_first(clip: Site, call: Site) -> Fix | None:
    """Unscale before the clip. `call` is the `step` or `unscale_` that now follows it."""
    code, anchor = _unscaling(call), statement_of(clip)
    if code is None or clip.scope is not call.scope:
        return None
    if callee_name(call.node) == "unscale_":
        anchor = moves.in_block_of(clip, call) or anchor
        return Fix("Unscale before the clip", moves.moved([statement_of(call)], anchor, is_after=False))
    return Fix(f"Insert `{code}` before the clip", rewrites.line_before(anchor, code))


def clipped_at_step(clip: Site, step: Site) -> Fix | None:
    """Move a clip from each pass of an accumulation to the step, since `unscale_` may run only once."""
    if (code := _unscaling(step)) is None or callee_name(step.node) != "step":
        return None
    edits = moves.moved([moves.with_its_condition(clip)], statement_of(step), is_after=False, lead=[code])
    return Fix(f"Move the clip to the step, behind `{code}`", edits)


def stepped_by_scaler(steps: Sequence[Site], scaling: Site, has_update: bool) -> Fix | None:
    """Let the scaler make all the steps of one backward, since its `update()` must follow the last."""
    scaler, optimizers = receiver(scaling), list(filter(None, map(receiver, steps)))
    if scaler is None or len(optimizers) != len(steps):
        return None
    if any(argument(step, 0, "closure") or step.scope is not scaling.scope for step in steps):
        return None
    codes = [f"{scaler.text}.step({optimizer.text})" for optimizer in optimizers]
    edits, title = tuple(map(rewrites.replace, steps, codes)), ", ".join(f"`{code}`" for code in codes)
    if has_update:
        return Fix(f"Use {title}", edits)
    update, last = f"{scaler.text}.update()", statement_of(steps[-1])
    added = rewrites.line_after(last, update) if all(s.statement in siblings(last) for s in steps) else ()
    return Fix(f"Use {title} and `{update}`", (*edits, *added)) if added else None


def scaled(backward: Site, call: Site) -> Fix | None:
    loss, scaler = receiver(backward), receiver(call)
    if loss is None or scaler is None or backward.scope is not call.scope:
        return None
    edits = rewrites.before(loss, f"{scaler.text}.scale("), rewrites.after(loss, ")")
    return Fix(f"Scale the loss with `{scaler.text}.scale`", edits)


def updated_after(step: Site) -> Fix | None:
    """Insert `update()` after the scaler's last step in the block, since one update serves all optimizers."""
    scaler, statement = receiver(step), statement_of(step)
    if scaler is None:
        return None
    block = siblings(statement)
    calls = (step.at(node) for each in block for node in ast.walk(each) if isinstance(node, ast.Call))
    steps = [
        call
        for call in calls
        if callee_name(call.node) == "step"
        and (owner := receiver(call))
        and blocks.mentions(owner.node, [scaler])
    ]
    last = moves.in_block_of(steps[-1], step) or statement
    code = f"{scaler.text}.update()"
    return Fix(f"Insert `{code}` after the step", blocks.added(last, [code], is_after=True))


def updated_on_exit(test: Site, call: Site) -> Fix | None:
    """Make the branch that skips the step call `update()` too."""
    branch, scaler = test.file.parents.get(test.node), receiver(call)
    if not isinstance(branch, ast.If) or scaler is None or test.scope is not call.scope:
        return None
    code, last = f"{scaler.text}.update()", test.at(branch.body[-1])
    if isinstance(last.node, ast.Return | ast.Continue):
        return Fix(f"Insert `{code}` where the step is skipped", rewrites.line_before(last, code))
    inner = [each for each in branch.body if callee_name(getattr(each, "value", each)) == "update"]
    edits = moves.moved([test.at(inner[0])], test.at(branch), is_after=True) if len(inner) == 1 else ()
    return Fix(f"Call `{code}` also where the step is skipped", edits)


def unscaled_at_step(unscale: Site, step: Site, clip: Site | None) -> Fix | None:
    """Move `unscale_` to just before the step. A clip that runs as often as it does moves with it."""
    statement, anchor = moves.with_its_condition(unscale), statement_of(step)
    together, block = [statement], siblings(statement_of(unscale))
    if clip is not None and clip.scope is step.scope:
        inner = moves.in_block_of(clip, step)
        parent = unscale.file.parents[statement_of(unscale).node]
        if inner and inner.node in siblings(anchor):
            anchor = inner
        elif isinstance(parent, ast.If) and clip.statement in block:
            together = [unscale.at(parent)]
        elif (own := moves.in_block_of(clip, unscale)) and own.node in block and statement.node in block:
            together = [
                unscale.at(each) for each in block[block.index(statement.node) : block.index(own.node) + 1]
            ]
    title = "Move `unscale_` to the step"
    return Fix(title, moves.moved(together, anchor, is_after=False)) if together else None


def updated_at_step(update: Site, step: Site) -> Fix:
    edits = moves.moved([statement_of(update)], statement_of(step), is_after=True)
    return Fix(f"Move {update.quoted(30)} behind the step", edits)

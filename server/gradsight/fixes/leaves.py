"""Fixes that give a tensor the gradient that the program reads."""

from __future__ import annotations

import ast

from gradsight.diagnostics.findings import Fix
from gradsight.fixes import blocks, rewrites
from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import (
    assigned,
    assigned_value,
    callee_name,
    is_same_expression,
    siblings,
    statement_of,
)


def _definition(making: Site) -> tuple[Site, Site] | None:
    """The target and the value of `target = making`."""
    statement = statement_of(making)
    targets, value = assigned(statement.node), assigned_value(statement)
    if len(targets) != 1 or value is None or value.node is not making.node:
        return None
    return (making.at(targets[0]), value) if isinstance(targets[0], ast.Name | ast.Attribute) else None


def updated_in_place(making: Site) -> Fix | None:
    """`w = w - step` becomes `w -= step` under `no_grad`, so that `w` stays the leaf."""
    definition, node, statement = _definition(making), making.node, statement_of(making)
    indent = rewrites.indent_of(statement)
    if definition is None or indent is None or not isinstance(node, ast.BinOp):
        return None
    target, step = definition[0], making.at(node.right)
    sign = {ast.Add: "+", ast.Sub: "-"}.get(type(node.op))
    reads_grad = any(isinstance(part, ast.Attribute) and part.attr == "grad" for part in ast.walk(node.right))
    if not (sign and reads_grad and is_same_expression(node.left, target.node)):
        return None
    torch, imports = rewrites.torch_name(making.file)
    newline = making.file.newline
    lines = [f"{target.text} {sign}= {step.text}", f"{target.text}.grad = None"]
    if _clears_later(statement, target):
        lines.pop()
    body = "".join(f"{newline}{indent}{blocks.indent_unit(indent)}{line}" for line in lines)
    edit = rewrites.replace(statement, f"with {torch}.no_grad():{body}")
    is_one_line = node.lineno == node.end_lineno
    return (
        Fix(f"Update {target.quoted(30)} in place, under `no_grad`", (edit, *imports))
        if is_one_line
        else None
    )


def _clears_later(statement: Site, target: Site) -> bool:
    block = siblings(statement)
    for later in block[block.index(statement.statement) + 1 :]:
        is_clear = callee_name(getattr(later, "value", later)) == "zero_" or any(
            isinstance(each, ast.Attribute) and each.attr == "grad" for each in assigned(later)
        )
        if is_clear and blocks.mentions(later, [target]):
            return True
    return False


def hides_its_leaf(making: Site) -> bool:
    """Whether no variable holds the original leaf, as after `x = x.cuda()` or `x = Parameter(w).cuda()`."""
    definition = _definition(making)
    parts = (getattr(node, "arg", "") or getattr(node, "attr", "") for node in ast.walk(making.node))
    is_made_here = not {"requires_grad", "requires_grad_", "Parameter"}.isdisjoint(parts)
    return definition is not None and (is_made_here or blocks.mentions(making.node, definition[:1]))


def made_leaf(making: Site) -> Fix | None:
    if _definition(making) is None:
        return None
    title = "Make it a leaf: `.detach().requires_grad_()` (check that no gradient must flow further back)"
    return Fix(title, rewrites.suffixed(making, ".detach().requires_grad_()"))


def retained(tensor: Site, making: Site, backward: Site | None) -> Fix | None:
    definition = _definition(making)
    if (
        definition is not None
        and making.scope is tensor.scope
        and is_same_expression(definition[0].node, tensor.node)
    ):
        edits = rewrites.line_after(statement_of(making), f"{tensor.text}.retain_grad()")
    elif backward is not None and backward.scope is tensor.scope and _is_bound_at(tensor, backward):
        edits = rewrites.line_before(statement_of(backward), f"{tensor.text}.retain_grad()")
    else:
        return None
    return Fix(f"Keep its gradient: `{tensor.text}.retain_grad()`", edits)


def _is_bound_at(tensor: Site, moment: Site) -> bool:
    """Whether the expression `tensor` already names the same tensor at the earlier place `moment`."""
    root = tensor.node
    while isinstance(root, ast.Attribute):
        root = root.value
    if not isinstance(root, ast.Name):
        return False
    stores = (access.node for access in variables.accesses(tensor.at(root)) if not access.reads)
    return not any(moment.node.lineno <= store.lineno < tensor.node.lineno for store in stores)


def required_in_time(tensor: Site, backward: Site) -> Fix | None:
    """Insert `requires_grad_()` before the first use of the variable's latest value."""
    if not isinstance(tensor.node, ast.Name) or backward.scope is not tensor.scope:
        return None
    end = backward.span.end.line
    earlier = [access for access in variables.accesses(tensor) if access.node.lineno <= end]
    stores = [index for index, access in enumerate(earlier) if not access.reads]
    reads = [access.node for access in earlier[stores[-1] + 1 if stores else 0 :] if not access.is_deferred]
    if not reads or not _is_bound_at(tensor, backward):
        return None
    code = f"{tensor.text}.requires_grad_()"
    return Fix(
        f"Insert `{code}` before the forward", rewrites.line_before(statement_of(tensor.at(reads[0])), code)
    )


def sliced_afterwards(call: Site, tensor: Site) -> Fix | None:
    """`grad(y, x[:, 0])[0]` becomes `grad(y, x)[0][:, 0]`."""
    node, result = tensor.node, call.file.parents[call.node]
    if not isinstance(node, ast.Subscript) or not isinstance(result, ast.Subscript):
        return None
    if (
        call.file.parents[call.file.parents[node]] is not call.node
        and call.file.parents[node] is not call.node
    ):
        return None
    whole = tensor.at(node.value)
    index = tensor.file.text_between(whole.span.end, tensor.span.end)
    if not index.startswith("[") or len(getattr(call.file.parents[node], "elts", [node])) > 1:
        return None
    edits = (rewrites.replace(tensor, whole.text), rewrites.after(call.at(result), index))
    return Fix(f"Differentiate by {whole.quoted(30)}, and slice the result", edits)


def cleared_to_none(read: Site) -> Fix | None:
    """`w.grad.zero_()`, which fails without a gradient, becomes `w.grad = None`."""
    statement = statement_of(read)
    if not isinstance(statement.node, ast.Expr) or callee_name(statement.node.value) != "zero_":
        return None
    code = f"{read.text} = None"
    return Fix(f"Clear it with `{code}`", (rewrites.replace(statement, code),))


def moved(early: Site, anchor: Site) -> Fix | None:
    first, second = statement_of(early), statement_of(anchor)
    # The read may stand in a block of its own, such as a loop over the parameters.
    around = (second.node, *second.file.ancestors(second.node))
    block = siblings(first)
    last = next((node for node in around if node in block), None) if first.file is second.file else None
    if not isinstance(last, ast.stmt) or last.lineno <= first.node.lineno:
        return None
    between = block[block.index(first.statement) + 1 : block.index(last) + 1]
    targets = [first.at(target) for target in assigned(first.node)]
    if any(blocks.mentions(node, targets) for node in between):
        return None
    title = f"Move {first.quoted(30)} behind {first.at(last).quoted(30)}"
    return Fix(title, rewrites.move_after(first, first.at(last)))

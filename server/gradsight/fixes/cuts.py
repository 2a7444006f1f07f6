"""Fixes that put a value back into the graph."""

from __future__ import annotations

import ast

from gradsight.diagnostics.assignments import name_of
from gradsight.diagnostics.findings import Fix
from gradsight.domain.tensors import Cut
from gradsight.fixes import blocks, derivatives, flows, origins, rewrites
from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import (
    argument,
    assigned,
    assigned_value,
    callee_name,
    is_same_expression,
    receiver,
    siblings,
    statement_of,
)
from gradsight.syntax.text import Edit


def removed(cut: Cut) -> Fix | None:
    site, node = cut.site, cut.site.node
    if any(getattr(part, "attr", "") == "numpy" for part in ast.walk(site.statement)):
        return None  # the statement also calls `.numpy()`, which cuts the graph anyway
    if cut.how in ("detach", "data", "item", "float") and _is_also_recorded(site):
        return None  # the value is logged too, perhaps for files that the trial does not run
    if cut.how == "sample" and isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute):
        edit = Edit(rewrites.name_span(site.at(node.func)), "rsample")
        return Fix("Draw with `rsample`, which keeps the graph", (edit,))
    if cut.how in ("detach", "data", "item"):
        # In `a.item() + b.item()`, every `.item()` has to go.
        twins = [
            site.at(other)
            for other in ast.walk(site.statement)
            if type(other) is type(node)
            and isinstance(other, ast.Call | ast.Attribute)
            and getattr(getattr(other, "func", other), "attr", "") == cut.how
        ]
        chosen = [twin for twin in twins if cut.how == "item" or twin == site]
        edits = tuple(edit for twin in chosen for edit in rewrites.drop_method(twin))
        return Fix(f"Remove `.{cut.how}{'' if cut.how == 'data' else '()'}`", edits)
    if cut.how in derivatives.CUTS:
        return derivatives.with_graphs([site])
    if cut.how == "no_grad":
        return _switched_back(site)
    if isinstance(node, ast.Compare):
        return _softened(site)
    if cut.how == "checkpoint":
        given = argument(site, None, "use_reentrant")
        edits = (
            (rewrites.replace(given, "False"),)
            if given
            else rewrites.add_argument(site, "use_reentrant=False")
        )
        return Fix("Pass `use_reentrant=False`", edits)
    if cut.how == "torch.tensor of a list" and isinstance(node, ast.Call) and node.args:
        torch, imports = rewrites.torch_name(site.file)
        data = site.at(node.args[0])
        return Fix(
            "Join them with `torch.stack`", (rewrites.replace(site, f"{torch}.stack({data.text})"), *imports)
        )
    if cut.how in ("torch.tensor", "Variable", "float") and isinstance(node, ast.Call) and node.args:
        data = site.at(node.args[0])
        return Fix(
            "Use the tensor itself",
            (
                rewrites.replace(
                    site,
                    data.text
                    if isinstance(data.node, ast.Name | ast.Call | ast.Attribute)
                    else f"({data.text})",
                ),
            ),
        )
    return None


def unwrapped(made: Site, cut: Cut, backward: Site) -> Fix | None:
    """`Variable(loss.data, requires_grad=True)` becomes `loss`."""
    if cut.site == made:
        return removed(cut)
    node = cut.site.node.func if isinstance(cut.site.node, ast.Call) else cut.site.node
    if argument(made, 0) == cut.site and isinstance(node, ast.Attribute):
        if cut.how not in ("detach", "data", "item") or not isinstance(node.value, ast.Name | ast.Call):
            return None
        return Fix("Use the tensor itself", (rewrites.replace(made, made.at(node.value).text),))
    mended, unmarked = removed(cut), _without_wrapper(made) or _without_mark(backward)
    if mended is None or not unmarked or made.statement is cut.site.statement:
        return None
    return Fix(f"{mended.title}, and do not set `requires_grad`", mended.edits + unmarked)


def _without_wrapper(made: Site) -> rewrites.Edits:
    """`Variable(torch.tensor(total), requires_grad=True)` becomes `total`."""
    inner = made
    while callee_name(inner.node) in ("Variable", "tensor") and (given := argument(inner, 0)):
        inner = given
    if inner == made or not isinstance(inner.node, ast.Name):
        return ()
    statement = statement_of(made)
    if assigned_value(statement) == made and is_same_expression(assigned(statement.node), [inner.node]):
        return blocks.deleted(statement)
    return (rewrites.replace(made, inner.text),)


def _without_mark(backward: Site) -> rewrites.Edits:
    """Drop `loss.requires_grad_()`, or `loss.requires_grad = True`, which raises on a non-leaf."""
    loss, block = receiver(backward), siblings(statement_of(backward))
    for node in reversed(block[: block.index(backward.statement)]) if loss else ():
        call = node.value if isinstance(node, ast.Expr) else None
        for mark in (*assigned(node), getattr(call, "func", None)):
            if isinstance(mark, ast.Attribute) and mark.attr in ("requires_grad", "requires_grad_"):
                if loss and is_same_expression(mark.value, loss.node):
                    return blocks.deleted(backward.at(node))
    return ()


def _softened(comparison: Site) -> Fix | None:
    """`sigmoid(scores) > 0.5` becomes `sigmoid(scores)`."""
    node = comparison.node
    if (
        not isinstance(node, ast.Compare)
        or len(node.ops) > 1
        or not isinstance(node.ops[0], ast.Gt | ast.GtE)
    ):
        return None
    left, threshold = comparison.at(node.left), getattr(node.comparators[0], "value", None)
    values = [assigned_value(each) for each in origins.definitions(left)] or [left]
    if not isinstance(threshold, float) or not 0 < threshold < 1:
        return None
    if not all(value and callee_name(value.node) in ("sigmoid", "softmax") for value in values):
        return None
    title = "Train on the probabilities, without the threshold"
    return Fix(title, (rewrites.replace(comparison, left.text),))


def _switched_back(switch: Site) -> Fix | None:
    """Turn a bare `set_grad_enabled(False)` into a `with` around the rest of its function."""
    statement, function = statement_of(switch), switch.scope
    if not isinstance(function, ast.FunctionDef) or statement.node not in function.body[:-1]:
        return None
    switches = [node for node in ast.walk(function) if callee_name(node) == "set_grad_enabled"]
    indent = rewrites.indent_of(statement)
    rest = [switch.at(node) for node in function.body[function.body.index(switch.statement) + 1 :]]
    if switches != [switch.node] or not isinstance(statement.node, ast.Expr) or indent is None:
        return None
    if any(map(blocks.has_long_string, rest)):
        return None
    opening = rewrites.before(switch, "with "), rewrites.after(switch, ":")
    edits = opening + blocks.indented(rest, statement.span.end.line + 1, indent)
    return Fix(f"Switch grad mode back when `{function.name}` ends", edits)


def thawed(optimizer: Site) -> Fix | None:
    """Unfreeze the part that the optimizer is given, such as `model.fc`, since that is meant to train."""
    listing = argument(optimizer, 0, "params")
    part = receiver(listing) if listing and callee_name(listing.node) == "parameters" else None
    if part is None or not isinstance(part.node, ast.Attribute):
        return None
    if name_of(part.node.value) and flows.is_receiver(part.at(part.node.value)):
        return None  # `self.model` may be the whole model
    code = f"{part.text}.requires_grad_(True)"
    return Fix(
        f"Unfreeze what the optimizer holds: `{code}`", rewrites.line_before(statement_of(optimizer), code)
    )


def _is_also_recorded(site: Site) -> bool:
    """Whether the variable that gets this value is, besides its other use, kept in some object's log."""
    uses = [
        site.file.parents[access.node]
        for target in assigned(site.statement)
        for access in variables.accesses(site.at(target))
        if access.reads
    ]
    logs = [log for use in uses for log in _stored_in(use)]
    return len(uses) > 1 and any(isinstance(part, ast.Attribute) for log in logs for part in ast.walk(log))


def _stored_in(use: ast.AST) -> list[ast.expr]:
    if isinstance(use, ast.Call) and isinstance(use.func, ast.Attribute):
        return [use.func.value] if use.func.attr in ("append", "add", "update", "put") else []
    if isinstance(use, ast.AugAssign):
        return [use.target]
    return assigned(use)

"""Fixes that make a loss and the activation before it fit each other."""

from __future__ import annotations

import ast

from gradsight.diagnostics.findings import Fix
from gradsight.fixes import rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.text import Edit


def swapped(first: Site, second: Site) -> Fix:
    edits = (rewrites.replace(first, second.text), rewrites.replace(second, first.text))
    return Fix("Swap the arguments: the prediction comes first", edits)


def renamed(call: Site, names: dict[str, str]) -> Fix:
    callee = call.node.func if isinstance(call.node, ast.Call) else None
    if not isinstance(callee, ast.Attribute) or callee.attr not in names:
        return Fix("", ())
    edit = Edit(rewrites.name_span(call.at(callee)), names[callee.attr])
    return Fix(f"Use `{names[callee.attr]}`", (edit,), group="input")


def other_activation(function: str, call: Site) -> Fix:
    """In place of the softmax or sigmoid at `call`, the activation that the loss `function` needs."""
    if function in ("nll_loss", "ctc_loss", "kl_div"):
        return renamed(call, {"softmax": "log_softmax"})
    node = call.node
    if not isinstance(node, ast.Call) or getattr(node.func, "attr", "") not in ("softmax", "sigmoid"):
        return Fix("", ())
    is_method = not node.args or isinstance(node.args[0], ast.Constant | ast.UnaryOp)
    edits = rewrites.drop_method(call) if is_method else (rewrites.replace(call, call.at(node.args[0]).text),)
    return Fix("Remove the activation", edits, group="input")

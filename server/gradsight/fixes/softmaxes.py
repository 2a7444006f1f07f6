"""Fixes for a softmax over the wrong axis, or over a single logit."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import NamedTuple

from gradsight.diagnostics.findings import Fix
from gradsight.domain.formulas import Formula
from gradsight.fixes import rewrites
from gradsight.fixes.singular_points import code_of
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, callee_name
from gradsight.syntax.text import Edit

_SIGMOIDS = {"softmax": "sigmoid", "Softmax": "Sigmoid"}
_BINARY = {"cross_entropy": "binary_cross_entropy_with_logits", "CrossEntropyLoss": "BCEWithLogitsLoss"}


class Softmax(NamedTuple):
    """Where the axis is chosen: the call, or the constructor of the module."""

    site: Site
    dim: Site | None
    is_implicit: bool

    @classmethod
    def of(cls, formula: Formula) -> Softmax:
        is_implicit = formula.get(1, "dim", "axis") is None
        if formula.layer is not None:
            return cls(formula.layer, argument(formula.layer, 0, "dim"), is_implicit)
        return cls(formula.site, code_of(formula, 1, "dim", "axis"), is_implicit)


def _is_literal(node: ast.AST) -> bool:
    return isinstance(node.operand if isinstance(node, ast.UnaryOp) else node, ast.Constant)


def _over(softmax: Softmax, axis: int) -> rewrites.Edits:
    """Set `dim`. One that is given as a variable is left alone, since it may be right for other callers."""
    if softmax.dim is not None:
        return (rewrites.replace(softmax.dim, str(axis)),) if _is_literal(softmax.dim.node) else ()
    is_named = callee_name(softmax.site.node) in ("softmax", "log_softmax", "Softmax", "LogSoftmax")
    return rewrites.add_argument(softmax.site, f"dim={axis}") if softmax.is_implicit and is_named else ()


def over_axis(softmaxes: Sequence[Softmax], axis: int) -> Fix | None:
    edits = [_over(softmax, axis) for softmax in softmaxes]
    return Fix(f"Normalise over `dim={axis}`", sum(edits, ())) if all(edits) else None


def _renamed(call: Site, names: dict[str, str]) -> rewrites.Edits:
    callee = call.node.func if isinstance(call.node, ast.Call) else None
    if not isinstance(callee, ast.Attribute) or callee.attr not in names:
        return ()
    return (Edit(rewrites.name_span(call.at(callee)), names[callee.attr]),)


def as_sigmoid(softmax: Softmax) -> Fix | None:
    renaming = _renamed(softmax.site, _SIGMOIDS)
    dropped = rewrites.drop_argument(softmax.site, softmax.dim.node) if softmax.dim else ()
    if not renaming or not (dropped or softmax.is_implicit) or argument(softmax.site, None, "dtype"):
        return None
    return Fix("Use a sigmoid for one logit", renaming + dropped)


def as_binary_loss(chosen_at: Site, calls: Sequence[Site]) -> Fix | None:
    """Switch to BCE with logits. Flattening both sides fits labels of shape `(N,)` and `(N, 1)` alike."""
    edits, node = _renamed(chosen_at, _BINARY), chosen_at.node
    if not edits or not isinstance(node, ast.Call) or len(node.args) > 2 * (chosen_at in calls):
        return None
    if any(
        key.arg != "reduction" or getattr(key.value, "value", "") not in ("mean", "sum")
        for key in node.keywords
    ):
        return None
    for call in calls:
        logits, labels = argument(call, 0), argument(call, 1)
        if logits is None or labels is None:
            return None
        edits += rewrites.suffixed(logits, ".flatten()") + rewrites.suffixed(labels, ".flatten().float()")
    return Fix("Use binary cross-entropy with logits (check that the labels are 0 and 1)", edits)

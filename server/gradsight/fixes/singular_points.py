"""Fixes that keep an operation away from the point at which its derivative is not finite."""

from __future__ import annotations

import ast

from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.phrases import named
from gradsight.domain.formulas import Formula, Keyword
from gradsight.fixes import rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, callee_name, receiver
from gradsight.syntax.text import Edit

FLOOR = "1e-12"
MARGIN = "1e-6"  # large enough that 1 - 1e-6 is not 1 in float32


def code_of(formula: Formula, position: int, *names: str) -> Site | None:
    """The code of an argument. Positions count as in `torch.clamp(x, lo)`, even for `x.clamp(lo)`."""
    site, node = formula.site, formula.site.node
    if isinstance(node, ast.BinOp):
        return site.at((node.left, node.right)[position]) if position < 2 else None
    if not isinstance(node, ast.Call) or callee_name(node).removesuffix("_") != formula.operation:
        return None
    is_method = len(node.args) < sum(not isinstance(given, Keyword) for given in formula.arguments)
    if is_method and not position:
        return receiver(site)
    return argument(site, position - is_method, *names)


def floored(operand: Site) -> Fix:
    return rewrites.appending(
        f"Keep {named(operand)} above zero: `.clamp_min({FLOOR})`", operand, f".clamp_min({FLOOR})"
    )


def raised_floor(bound: Site) -> Fix:
    return Fix(f"Clamp to {FLOOR}, not to zero", (rewrites.replace(bound, FLOOR),))


def without_zeros(divisor: Site) -> Fix | None:
    """Replace the divisor's zeros with 1. Those elements are masked out later; a clamp would change signs."""
    if any(isinstance(node, ast.Call) and callee_name(node) != "abs" for node in ast.walk(divisor.node)):
        return None
    suffix = f".masked_fill({rewrites.as_operand(divisor)} == 0, 1)"
    return rewrites.appending(f"Replace the zeros of {named(divisor)} first", divisor, suffix)


def tightened(low: Site | None, high: Site | None) -> Fix:
    edits: list[Edit] = []
    for bound, sign in ((low, "+"), (high, "-")):
        if bound is not None:
            is_sum = isinstance(bound.node, ast.BinOp)  # such as `1 - 1e-12`, which rounds to 1
            text = ("-1" if sign == "+" else "1") if is_sum else rewrites.as_operand(bound)
            edits.append(rewrites.replace(bound, f"{text} {sign} {MARGIN}"))
    return Fix(f"Clamp {MARGIN} further in", tuple(edits))


def inside_one(operand: Site) -> Fix:
    return rewrites.appending(f"Clamp {MARGIN} further in", operand, f".clamp(-1 + {MARGIN}, 1 - {MARGIN})")


def as_log_softmax(logarithm: Site, softmax: Site) -> Fix | None:
    """`log(softmax(scores))` becomes `log_softmax(scores)`."""
    callee = softmax.node.func if isinstance(softmax.node, ast.Call) else None
    if (
        not isinstance(callee, ast.Attribute)
        or callee.attr != "softmax"
        or callee_name(logarithm.node) != "log"
    ):
        return None
    renaming = Edit(rewrites.name_span(softmax.at(callee)), "log_softmax")
    if receiver(logarithm) == softmax:
        removal = rewrites.drop_method(logarithm)
    elif logarithm.span.start.line == logarithm.span.end.line:
        removal = (
            rewrites.between(logarithm, logarithm.span.start, softmax.span.start),
            rewrites.between(logarithm, softmax.span.end, logarithm.span.end),
        )
    else:
        return None
    return Fix("Use `log_softmax`", (renaming, *removal)) if removal else None

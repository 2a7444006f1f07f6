"""Fixes to the gradient that a backward is given."""

from __future__ import annotations

import ast

from gradsight.diagnostics.backwards import BackwardSite
from gradsight.diagnostics.findings import Fix
from gradsight.domain import shapes
from gradsight.domain.shapes import Shape
from gradsight.fixes import rewrites
from gradsight.syntax.files import Site


def of_ones(backward: BackwardSite) -> Fix | None:
    """In place of the gradient that is given, or else as a new argument of `autograd.grad`."""
    output, given = backward.loss, backward.gradient
    if output is None or not isinstance(output.node, ast.Name):
        return None
    torch, imports = rewrites.torch_name(output.file)
    ones = f"{torch}.ones_like({output.text})"
    edits: rewrites.Edits = ()
    if given is not None:
        edits = (rewrites.replace(given, ones),)
    elif backward.function == "autograd.grad" and backward.roots == 1:
        edits = rewrites.add_argument(backward.call, f"grad_outputs={ones}")
    return Fix("Pass a gradient of ones: the same as `.sum()`", edits and edits + imports)


def reshaped(gradient: Site, shape: Shape) -> Fix:
    wanted = shapes.render(shape)
    edits = rewrites.suffixed(gradient, f".reshape({wanted})") if isinstance(gradient.node, ast.expr) else ()
    return Fix(f"Reshape the gradient to {wanted}", edits, safe=True, group="shape")


def dropped(call: Site, gradient: Site) -> Fix:
    return Fix("Drop the gradient: a scalar needs none", rewrites.drop_argument(call, gradient.node))

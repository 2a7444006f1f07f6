"""Fixes to the gradient that a backward is given."""

from __future__ import annotations

import ast

from gradsight.diagnostics.backwards import BackwardSite
from gradsight.diagnostics.findings import Fix
from gradsight.domain import shapes
from gradsight.domain.shapes import Shape
from gradsight.fixes import rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, callee_name


def of_ones(backward: BackwardSite) -> Fix | None:
    """Pass `ones_like(output)`, in place of the given gradient or as a new argument of `autograd.grad`."""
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


def reshaped(gradient: Site, shape: Shape, doubt: str) -> Fix:
    """It is safe unless there is a `doubt` to check."""
    wanted = shapes.render(shape)
    title = f"Reshape the gradient to {wanted}" + (f" (check {doubt})" if doubt else "")
    return Fix(title, _appended(gradient, f".reshape({wanted})"), safe=not doubt, group="shape")


def reshaped_as(gradient: Site, output: Site | None) -> Fix | None:
    """Use `reshape_as`, for a backward whose output's shape differs from call to call."""
    if output is None or not isinstance(output.node, ast.Name):
        return None
    title = f"Give the gradient the shape of {output.quoted()} (check every caller)"
    return Fix(title, _appended(gradient, f".reshape_as({output.text})"), group="shape")


def _appended(gradient: Site, suffix: str) -> rewrites.Edits:
    return rewrites.suffixed(gradient, suffix) if isinstance(gradient.node, ast.expr) else ()


def is_of_ones(made_at: Site) -> bool:
    """Whether the call makes only ones, like `torch.ones(1)` or `torch.FloatTensor([1])`."""
    name, data = callee_name(made_at.node), argument(made_at, 0)
    if data is not None and name.lower().endswith("tensor") and isinstance(data.node, ast.List):
        parts = (node for node in ast.walk(data.node) if not isinstance(node, ast.List | ast.Load))
        return all(isinstance(node, ast.Constant) and node.value == 1 for node in parts)
    return name in ("ones", "ones_like", "new_ones")


def dropped(call: Site, gradient: Site) -> Fix:
    return Fix("Drop the gradient: a scalar needs none", rewrites.drop_argument(call, gradient.node))

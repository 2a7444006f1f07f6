"""Giving an expression another dtype."""

from __future__ import annotations

import ast

from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.phrases import named
from gradsight.fixes import rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name

# The earlier casts that each cast may replace. `x.long().float()` must keep `.long()`, which truncates.
_REPLACEABLE = {"float": ("double",), "double": ("float",), "long": ("float", "double", "int")}


def cast(code: Site, method: str, check: str = "") -> Fix:
    """Append a cast such as `.float()`, or replace a last cast that it would only undo."""
    title, node = f"Cast {named(code)} with `.{method}()`" + (f" (check {check})" if check else ""), code.node
    if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) and not node.args:
        if callee_name(node) in _REPLACEABLE[method]:
            name = rewrites.name_span(code.at(node.func))
            return Fix(title, (rewrites.between(code, name.start, name.end, method),))
    return rewrites.appending(title, code, f".{method}()")

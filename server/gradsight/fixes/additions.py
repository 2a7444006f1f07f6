"""Turning a `=` that overwrites a loss into an addition."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.findings import Fix
from gradsight.domain import shapes
from gradsight.domain.events import Bind
from gradsight.fixes import rewrites


def additions(first: Bind, second: Bind, value: ast.expr, can_add: bool) -> Iterator[Fix]:
    """`value` is what `second` assigns. Without `can_add`, there may be nothing to add it to."""
    site = second.at.site
    gap = site.file.text_between(site.span.end, site.at(value).span.start)
    equals = site.span.end._replace(column=site.span.end.column + gap.index("="))
    if isinstance(value, ast.UnaryOp) and isinstance(value.op, ast.UAdd) and gap.endswith("="):
        end = equals._replace(column=equals.column + 2)
        yield Fix("`=+` stands for `+=`", (rewrites.between(site, equals, end, "+="),))
    elif can_add:
        # `+=` cannot make the total any larger.
        if not shapes.has_many(second.value.shape) or first.value.shape == second.value.shape:
            yield Fix("Add to it: `+=`", (rewrites.between(site, equals, equals, "+"),), group="add")
        edit = rewrites.before(site.at(value), f"{site.text} + ")
        yield Fix(f"Add to it: `{site.text} = {site.text} + …`", (edit,), group="add")

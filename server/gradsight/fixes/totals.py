"""Fixes that make a lost term part of the total loss."""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterator

from gradsight.diagnostics.assignments import name_of
from gradsight.diagnostics.findings import Fix
from gradsight.fixes import rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import assigned, siblings, statement_of


def assigned_to(variable: Site, expression: Site) -> Fix:
    return Fix(f"Assign it to `{variable.text}`", (rewrites.before(expression, f"{variable.text} = "),))


def continued(term: Site) -> Fix | None:
    """Join a stray line such as `+ term` to the assignment above it."""
    first, block = term.node, siblings(statement_of(term))
    while isinstance(first, ast.BinOp):
        first = first.left
    has_sign = isinstance(first, ast.UnaryOp) and isinstance(first.op, ast.UAdd | ast.USub)
    if not has_sign or term.at(first).span.start != statement_of(term).span.start:
        return None
    place = block.index(term.statement)
    above = (each for each in reversed(block[:place]) if not _is_arithmetic(each))
    targets = assigned(start) if isinstance(start := next(above, None), ast.Assign) else []
    if len(targets) != 1 or not isinstance(targets[0], ast.Name | ast.Attribute):
        return None
    total = term.at(targets[0]).text
    return Fix(f"Make it a term of `{total}`", (rewrites.before(term, f"{total} = {total} "),))


def _is_arithmetic(statement: ast.AST) -> bool:
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.BinOp | ast.UnaryOp)


def accumulated(target: Site, has_total: bool, fits_in_place: bool) -> Iterator[Fix]:
    """`total = term` becomes `total += term`. Without an earlier total to add to, only `=+` is mended."""
    if not isinstance(target.statement, ast.Assign):
        return
    value = target.at(target.statement.value)
    gap = target.file.text_between(target.span.end, value.span.start)
    equals = target.span.end._replace(column=target.span.end.column + gap.index("="))
    if isinstance(value.node, ast.UnaryOp) and isinstance(value.node.op, ast.UAdd) and gap.endswith("="):
        end = equals._replace(column=equals.column + 2)
        yield Fix("`=+` stands for `+=`", (rewrites.between(target, equals, end, "+="),))
    elif has_total:
        if fits_in_place:
            yield Fix("Add to it: `+=`", (rewrites.between(target, equals, equals, "+"),), group="add")
        edit = rewrites.before(value, f"{target.text} + ")
        yield Fix(f"Add to it: `{target.text} = {target.text} + …`", (edit,), group="add")


def added_to_sum(term: Site, trained: Collection[str]) -> Fix | None:
    """Add the term to the next sum of loss terms in its block, or else to the only weighted loss there."""
    block = siblings(statement_of(term))
    sums, products = list[ast.BinOp](), list[ast.BinOp]()
    for statement in block[block.index(term.statement) + 1 :]:
        total = statement.value if isinstance(statement, ast.Assign | ast.AnnAssign | ast.Return) else None
        if isinstance(total, ast.BinOp) and any(name_of(node) in trained for node in ast.walk(total)):
            if isinstance(total.op, ast.Add):
                sums.append(total)
            elif isinstance(total.op, ast.Mult) and any(name_of(t) in trained for t in assigned(statement)):
                products.append(total)
    # With several products, each may be a separate loss, so none is chosen.
    for total in sums[:1] or (products if len(products) == 1 else []):
        return Fix(f"Add {term.quoted()} to the sum", (rewrites.after(term.at(total), f" + {term.text}"),))
    return None

"""Moving whole statements to another block."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from gradsight.fixes import blocks, rewrites
from gradsight.syntax.files import FunctionNode, Site, own_nodes
from gradsight.syntax.navigation import siblings, statement_of
from gradsight.syntax.text import Position


def with_its_condition(code: Site) -> Site:
    """The statement of `code`, together with any `if` around it that holds nothing else."""
    statement = statement_of(code)
    while isinstance(parent := code.file.parents[statement.node], ast.If):
        if parent.body != [statement.node] or parent.orelse or rewrites.indent_of(code.at(parent)) is None:
            break
        statement = code.at(parent)
    return statement


def lines_of(statement: Site) -> list[str]:
    """The statement's lines, dedented and with their comments. Empty if they cannot be moved."""
    indent = rewrites.indent_of(statement)
    if indent is None or blocks.has_long_string(statement):
        return []
    lines = statement.file.lines[statement.node.lineno - 1 : statement.span.end.line]
    return [line.removeprefix(indent) for line in lines]


def means_the_same(code: Site, place: Site) -> bool:
    """Whether `code` would mean the same at `place`: its names are global, or the `self` of one class."""
    if code.scope is place.scope or code.file is not place.file:
        return code.scope is place.scope
    scopes, parents = (code.scope, place.scope), code.file.parents
    names = {node.id for node in ast.walk(code.node) if isinstance(node, ast.Name)}
    functions = [scope for scope in scopes if isinstance(scope, FunctionNode)]
    homes = {parents[function] for function in functions}
    if not all(isinstance(home, ast.Module | ast.ClassDef) for home in homes):
        return False
    firsts = {parameter.arg for function in functions for parameter in function.args.args[:1]}
    if len(functions) == 2 and len(homes) == len(firsts) == 1 and isinstance(homes.pop(), ast.ClassDef):
        names -= firsts
    nodes = [node for function in functions for node in own_nodes(function)]
    bound = {node.id for node in nodes if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    return names.isdisjoint(bound | {node.arg for node in nodes if isinstance(node, ast.arg)})


def moved(
    statements: Sequence[Site], anchor: Site, is_after: bool, lead: Sequence[str] = ()
) -> rewrites.Edits:
    """Move consecutive statements next to `anchor`, with the lines of `lead` in front of them."""
    first, last, lines = statements[0], statements[-1], statements[0].file.lines
    texts = [lines_of(statement) for statement in statements]
    holds_anchor = any(each.node in (anchor.node, *anchor.file.ancestors(anchor.node)) for each in statements)
    if (
        not all(texts)
        or not all(means_the_same(each, anchor) for each in statements)
        or holds_anchor
        or first.node.lineno == 1
    ):
        return ()
    placed = blocks.added(anchor, [*lead, *(line for text in texts for line in text)], is_after)
    if not placed or len(siblings(first)) == len(statements):
        return ()
    start = Position(first.node.lineno - 1, len(lines[first.node.lineno - 2]) + 1)
    end = Position(last.span.end.line, len(lines[last.span.end.line - 1]) + 1)
    return rewrites.between(first, start, end), *placed


def in_block_of(code: Site, other: Site) -> Site | None:
    """The statement that holds `code` in the innermost block that also holds `other`."""
    around = {other.node, *other.file.ancestors(other.node)}
    for node in (code.node, *code.file.ancestors(code.node)):
        if isinstance(node, ast.stmt) and not around.isdisjoint(siblings(code.at(node))):
            return code.at(node)
    return None

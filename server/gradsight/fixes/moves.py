"""Moving whole statements to another block."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from gradsight.diagnostics.gates import side_by_side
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


def is_valid_at(code: Site, place: Site) -> bool:
    """Whether the names in `code` have the same values in front of the earlier statement `place`."""
    names = _names(code.node, ast.Load)
    if code.scope is place.scope:
        return names.isdisjoint(_names_on(range(place.node.lineno, code.node.lineno), code.scope, ast.Store))
    if isinstance(place.scope, FunctionNode) and place.at(place.scope).scope is code.scope:  # a closure
        parameters = {node.arg for node in own_nodes(place.scope) if isinstance(node, ast.arg)}
        return names.isdisjoint(parameters | _names(place.scope, ast.Store))
    return means_the_same(code, place)


def is_valid_behind(code: Site, statement: Site) -> bool:
    """False if the statement holds `code` and sets one of its names, as a loop over optimizers does."""
    is_inside = statement.node in code.file.ancestors(code.statement)
    return not is_inside or _names(code.node, ast.Load).isdisjoint(_names(statement.node, ast.Store))


def _names(code: ast.AST, use: type[ast.expr_context]) -> set[str]:
    """The names that are used in this way, without the variables of comprehensions."""
    nodes = list(ast.walk(code))
    targets = (
        part for node in nodes if isinstance(node, ast.comprehension) for part in ast.walk(node.target)
    )
    names = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, use)}
    return names - {node.id for node in targets if isinstance(node, ast.Name)}


def _names_on(lines: range, scope: ast.AST, use: type[ast.expr_context]) -> set[str]:
    names = (node for node in own_nodes(scope) if isinstance(node, ast.Name))
    return {node.id for node in names if isinstance(node.ctx, use) and node.lineno in lines}


def _keeps_its_values(statements: Sequence[Site], anchor: Site, is_after: bool) -> bool:
    """Whether the move takes no statement above what it needs, or below what needs it."""
    first, last = statements[0], statements[-1]
    if first.scope is not anchor.scope:
        return not any(_names(each.node, ast.Store) for each in statements)
    place = anchor.span.end.line + 1 if is_after else anchor.node.lineno
    is_upwards = place <= first.node.lineno
    lines = range(place, first.node.lineno) if is_upwards else range(last.span.end.line + 1, place)
    own, passed = (ast.Load, ast.Store) if is_upwards else (ast.Store, ast.Load)
    crossed = _names_on(lines, first.scope, passed)
    return all(_names(each.node, own).isdisjoint(crossed) for each in statements)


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
        or not _keeps_its_values(statements, anchor, is_after)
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
    pair = side_by_side(code, other)
    return pair[0] if pair else None

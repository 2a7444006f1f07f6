"""From one place in the syntax tree to its parts and its neighbours."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from itertools import takewhile

from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.outline import statements
from gradsight.syntax.per_file import once_per_file
from gradsight.syntax.text import Position


def receiver(call: Site) -> Site | None:
    node = call.node
    return (
        call.at(node.func.value)
        if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute)
        else None
    )


def argument(call: Site, position: int | None, *names: str) -> Site | None:
    node = call.node
    if not isinstance(node, ast.Call):
        return None
    if position is not None and position < len(node.args):
        is_placed = not any(isinstance(arg, ast.Starred) for arg in node.args[: position + 1])
        return call.at(node.args[position]) if is_placed else None
    return next((call.at(keyword.value) for keyword in node.keywords if keyword.arg in names), None)


def operands(site: Site) -> list[Site]:
    """The parts of an operation that may be tensors."""
    node = site.node
    parts: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    elif isinstance(node, ast.AugAssign | ast.Subscript):
        parts = [node.value]
    elif isinstance(node, ast.Call):
        parts = list(node.args)
    elif isinstance(node, ast.Tuple | ast.List | ast.Dict):
        parts = node.values if isinstance(node, ast.Dict) else node.elts
    return [site.at(part) for part in parts if not isinstance(part, ast.Constant | ast.Starred)]


def inputs(operation: Site) -> list[Site]:
    """An operation's inputs in order of evaluation. For a call, the first is its receiver or callee."""
    node = operation.node
    parts: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        parts = [node.left, node.right]
    elif isinstance(node, ast.AugAssign):
        parts = [node.target, node.value]
    elif isinstance(node, ast.Call) and not any(isinstance(part, ast.Starred) for part in node.args):
        first = node.func.value if isinstance(node.func, ast.Attribute) else node.func
        named = takewhile(lambda keyword: keyword.arg, node.keywords)
        parts = [first, *node.args, *(keyword.value for keyword in named)]
    return list(map(operation.at, parts))


def name_start(site: Site) -> Position:
    """Where the last name of `a.b.c` starts, or where any other expression starts."""
    _, start, end = site.span
    return (
        Position(end.line, end.column - len(site.node.attr))
        if isinstance(site.node, ast.Attribute)
        else start
    )


def nodes_on_line(tree: ast.AST, line: int) -> Iterator[tuple[ast.AST, ast.AST]]:
    """Each node that touches a line, with its parent, without a walk through the whole file."""
    for child in ast.iter_child_nodes(tree):
        decorators = getattr(child, "decorator_list", None)
        first = decorators[0].lineno if decorators else getattr(child, "lineno", line)
        if first <= line <= getattr(child, "end_lineno", line):
            yield child, tree
            yield from nodes_on_line(child, line)


def statement_of(site: Site) -> Site:
    return site.at(site.statement)


def siblings(statement: Site) -> list[ast.stmt]:
    return _blocks(statement.file).get(statement.node, [])


def shares_block(statement: Site, nodes: Iterable[ast.AST]) -> bool:
    """Whether one of `nodes` is among the statement's siblings."""
    blocks, block = _blocks(statement.file), siblings(statement)
    return any(blocks.get(node) is block for node in nodes)


@once_per_file
def _blocks(file: SourceFile) -> dict[ast.AST, list[ast.stmt]]:
    owners = (file.tree, *statements(file.tree, nested=True))
    blocks = (getattr(owner, name, []) for owner in owners for name in ("body", "orelse", "finalbody"))
    return {statement: block for block in blocks for statement in block}


def callee_name(node: ast.AST) -> str:
    """`f` of `f(...)` and of `a.b.f(...)`. Empty for anything else."""
    callee = node.func if isinstance(node, ast.Call) else None
    return callee.attr if isinstance(callee, ast.Attribute) else getattr(callee, "id", "")


def is_same_expression(left: object, right: object) -> bool:
    """Whether two trees are alike, whatever their layout, and whether they are read or assigned to."""
    if isinstance(left, ast.AST) and type(left) is type(right):
        parts = (name for name in left._fields if name != "ctx")
        return all(is_same_expression(getattr(left, name), getattr(right, name)) for name in parts)
    if isinstance(left, list) and isinstance(right, list):
        return len(left) == len(right) and all(map(is_same_expression, left, right))
    return type(left) is type(right) and left == right


def assigned(node: ast.AST) -> list[ast.expr]:
    """The targets of `a = b = value` or `a: T = value`. Empty for anything else, even `a += value`."""
    if isinstance(node, ast.AnnAssign):
        return [node.target] if node.value else []
    return node.targets if isinstance(node, ast.Assign) else []


def assigned_value(statement: Site) -> Site | None:
    """The right-hand side of any kind of assignment."""
    node = statement.node
    value = node.value if isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign) else None
    return statement.at(value) if value else None

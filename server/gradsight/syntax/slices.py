"""Backward slices: the calls in a function on whose results some expressions may depend."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from weakref import WeakKeyDictionary

from gradsight.syntax.files import own_nodes, targets_of

_ADDING = frozenset({"append", "extend", "update"})
_WITHOUT_FLOW = ast.Name | ast.Attribute | ast.Constant | ast.expr_context  # most nodes; skipped for speed


class Slicer:
    """Finds the calls behind a value in one scope. It ignores statement order, so it may find too many."""

    def __init__(self, scope: ast.AST) -> None:
        self.calls: list[ast.Call | ast.Expr] = []  # and the statements that are nothing but a call
        self._sources: dict[str, list[ast.expr]] = {}
        returned = [scope.body] if isinstance(scope, ast.Lambda) else []
        for node in own_nodes(scope):
            if isinstance(node, _WITHOUT_FLOW):
                continue
            if isinstance(node, ast.Call) or (
                isinstance(node, ast.Expr) and isinstance(node.value, ast.Call)
            ):
                self.calls.append(node)
            elif isinstance(node, ast.Return) and node.value:
                returned.append(node.value)
            for target, value in _flows(node):
                for variable in _written(target):
                    self._sources.setdefault(variable, []).append(value)
        self.behind_result = self.calls_behind(returned)

    def calls_behind(self, starts: Iterable[ast.expr]) -> set[ast.AST]:
        found: set[ast.AST] = set()
        todo, sources = list(starts), dict(self._sources)
        while todo:
            for node in ast.walk(todo.pop()):
                if isinstance(node, ast.Call):
                    found.add(node)
                todo += sources.pop(_variable(node), ())
        return found


_SLICERS: WeakKeyDictionary[ast.AST, Slicer] = WeakKeyDictionary()


def slicer_of(scope: ast.AST) -> Slicer:
    if scope not in _SLICERS:
        _SLICERS[scope] = Slicer(scope)
    return _SLICERS[scope]


def _flows(node: ast.AST) -> Iterator[tuple[ast.expr, ast.expr]]:
    match node:
        case ast.Call(ast.Attribute(container, method), arguments) if method in _ADDING:
            yield from ((container, argument) for argument in arguments)
        case ast.For(target, value) | ast.comprehension(target, value):
            yield target, value
        case ast.Assign() | ast.AugAssign() | ast.AnnAssign() | ast.NamedExpr() if node.value:
            yield from ((target, node.value) for target in targets_of(node))


def _written(target: ast.expr) -> Iterator[str]:
    if isinstance(target, ast.Subscript | ast.Starred):
        yield from _written(target.value)
    elif isinstance(target, ast.Tuple | ast.List):
        yield from (variable for part in target.elts for variable in _written(part))
    elif variable := _variable(target):
        yield variable


def _variable(node: ast.AST) -> str:
    """An attribute counts by its last name alone."""
    return (
        node.id if isinstance(node, ast.Name) else f".{node.attr}" if isinstance(node, ast.Attribute) else ""
    )

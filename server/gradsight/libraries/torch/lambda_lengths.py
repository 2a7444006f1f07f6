"""The length of a schedule that is written as a function, such as `lambda step: 1 - step / total`."""

from __future__ import annotations

import ast

from gradsight.domain.values import Function, Value
from gradsight.interp.core import expressions
from gradsight.interp.state import Frame, Interpreter
from gradsight.syntax.files import own_nodes
from gradsight.syntax.navigation import callee_name

_PLAIN = (ast.Name, ast.Attribute, ast.Subscript, ast.Constant, ast.BinOp, ast.operator, ast.expr_context)


def length_of(run: Interpreter, function: Value | None) -> Value | None:
    if not isinstance(function, Function) or (divisor := _divisor(function)) is None:
        return None
    frame, here, context = run.frame, run.here, run.context
    run.frame = Frame(function.scope, frame.trail, caller=frame, callers=frame.callers)
    length = expressions.evaluate(run, divisor)
    run.frame, run.here, run.context = frame, here, context
    return length


def _divisor(function: Function) -> ast.expr | None:
    """What the count is divided by, if that is its only use and the function has no variables of its own."""
    nodes, parents = list(own_nodes(function.node)), function.scope.file.parents
    parameters = [node.arg for node in nodes if isinstance(node, ast.arg)]
    names = [node for node in nodes if isinstance(node, ast.Name)]
    uses = [node for node in names if node.id in parameters]
    if len(parameters) != 1 or len(uses) != 1 or any(isinstance(node.ctx, ast.Store) for node in names):
        return None
    count: ast.AST = uses[0]
    while isinstance(parent := parents[count], ast.BinOp) and _keeps_unit(parent, count):
        count = parent
    if not isinstance(parent, ast.BinOp) or not isinstance(parent.op, ast.Div) or parent.left is not count:
        return None
    outer = parents[parent]
    if isinstance(outer, ast.BinOp) and isinstance(outer.op, ast.Div | ast.FloorDiv | ast.Mult):
        if not _keeps_unit(outer, parent):
            return None
    is_plain = all(isinstance(node, _PLAIN) or callee_name(node) == "len" for node in ast.walk(parent.right))
    return parent.right if is_plain else None


def _keeps_unit(operation: ast.BinOp, operand: ast.AST) -> bool:
    """Whether the operation still counts steps, as `step + 1` and `math.pi * step` do."""
    other = operation.right if operation.left is operand else operation.left
    if isinstance(operation.op, ast.Add | ast.Sub):
        return isinstance(other, ast.Constant)
    return isinstance(operation.op, ast.Mult) and isinstance(other, ast.Attribute) and other.attr == "pi"

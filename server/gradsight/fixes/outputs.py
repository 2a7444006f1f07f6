"""Code that only shows a value: in a text, on the terminal or in a log."""

from __future__ import annotations

import ast
import re

from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import assigned, callee_name

_FUNCTIONS = frozenset({"print", "str", "repr", "format"})
_METHODS = frozenset("format info debug warning error".split())
_CURVES = frozenset("log log_dict add_scalar add_scalars log_metric".split())
_DECIMALS = re.compile(r"%[-+ .\d]*[efg]")
# Methods and attributes that do not modify an array.
_PURE = frozenset("mean sum min max std round item tolist flatten ravel squeeze argmax shape T".split())


def _plots(call: ast.AST) -> bool:
    """Whether the call plots one number, like `writer.add_scalar("loss", loss)` but not `torch.log(x)`."""
    if not isinstance(call, ast.Call) or not isinstance(call.func, ast.Attribute) or not call.args:
        return False
    is_labelled = isinstance(call.args[0], ast.Constant | ast.JoinedStr | ast.Dict)
    return call.func.attr in _CURVES and (is_labelled or call.func.attr != "log")


def wants_number(node: ast.AST) -> bool:
    """Whether the node plots a value or formats it as a number, as `logger.info("%.4f", loss)` does."""
    if isinstance(node, ast.FormattedValue):
        return node.conversion == -1 and bool(getattr(node.format_spec, "values", None))
    if not isinstance(node, ast.BinOp | ast.Call):
        return False
    first = node.left if isinstance(node, ast.BinOp) else next(iter(node.args), None)
    text = first.value if isinstance(first, ast.Constant) and isinstance(first.value, str) else ""
    return _plots(node) or bool(_DECIMALS.search(text))


def shows(parent: ast.AST, value: ast.AST) -> bool:
    """Whether `parent` turns its part `value` into text."""
    if isinstance(parent, ast.BinOp):
        return isinstance(parent.op, ast.Mod) and isinstance(getattr(parent.left, "value", None), str)
    if isinstance(parent, ast.Call) and value is not parent.func:
        if not isinstance(parent.func, ast.Attribute):
            return callee_name(parent) in _FUNCTIONS
        # Require a literal text, because `metric.error(a, b)` logs nothing.
        has_text = any(isinstance(part, ast.Constant) for part in (parent.func.value, *parent.args[:1]))
        return (
            (parent.func.attr in _METHODS and has_text) or _plots(parent) or parent.func.attr == "set_postfix"
        )
    return isinstance(parent, ast.FormattedValue)


def is_only_shown(code: Site, may_be_named: bool = True) -> bool:
    """Whether the value of `code` ends in a text, at once or through one variable."""
    parents = code.file.parents
    node: ast.AST = code.node
    while not shows(parent := parents[node], node):
        if isinstance(parent, ast.Attribute) and parent.attr in _PURE:
            node = parents[parent] if getattr(parents[parent], "func", None) is parent else parent
        elif isinstance(parent, ast.BinOp | ast.UnaryOp | ast.Tuple | ast.Subscript | ast.keyword):
            node = parent
        elif may_be_named and [type(target) for target in assigned(parent)] == [ast.Name]:
            variable = code.at(assigned(parent)[0])
            found = variables.accesses(variable)
            reads = [code.at(access.node) for access in found if access.reads]
            # An array shares its tensor's memory, so a write to it would reach the graph.
            targets = (parents[access.node] for access in found if not access.reads)
            return (
                bool(reads)
                and not any(isinstance(target, ast.AugAssign | ast.Subscript) for target in targets)
                and variables.is_local(variable)
                and all(is_only_shown(read, may_be_named=False) for read in reads)
            )
        else:
            return False
    return True

"""Whether the None that an error complains of is the one that a read of `.grad` gave."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator

from gradsight.diagnostics.none_uses import use_of
from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name

MAX_HOPS = 6
_WHOLE_STATEMENTS = (ast.Expr, ast.Assign, ast.Return)
_MISSING_ATTRIBUTE = re.compile(r"'NoneType' object has no attribute '(\w+)'")


def is_source(read: Site, callers: tuple[Site, ...], crash: Site, error: str) -> bool:
    """Whether the None from `read` caused `error` at `crash`. `callers` led to `read`, outermost first."""
    suspects = list(_suspects(crash, error))
    use = use_of(read, callers)
    if use is not None and use.error and use.site in suspects:
        return True
    return any(read in _sources(suspect, MAX_HOPS) for suspect in suspects)


def _suspects(crash: Site, error: str) -> Iterator[Site]:
    """The operands that may have been None. Before Python 3.11, `crash` is the whole statement."""
    missing = _MISSING_ATTRIBUTE.search(error)
    for node in ast.walk(crash.node):
        found: list[ast.expr] = []
        if missing and isinstance(node, ast.Attribute) and node.attr == missing[1]:
            found = [node.value]
        elif isinstance(node, ast.Call) and (node is crash.node or type(crash.node) in _WHOLE_STATEMENTS):
            found = [*node.args, *(keyword.value for keyword in node.keywords)]
            # In `x.add(y)`, a missing `add` is about `x`, so the arguments are no suspects.
            found = [] if missing and callee_name(node) == missing[1] else found
        elif missing:
            continue
        elif isinstance(node, ast.BinOp | ast.AugAssign | ast.Compare):
            left, right = _sides(node)
            found = [left] * ("'NoneType' and" in error) + [right] * ("'NoneType' and" not in error)
        elif isinstance(node, ast.UnaryOp):
            found = [node.operand] if "unary" in error else []
        elif isinstance(node, ast.Subscript):
            found = [node.value] if "'NoneType' object" in error else []
        elif isinstance(node, ast.FormattedValue):
            found = [node.value] if node.format_spec else []
        yield from map(crash.at, found)


def _sides(node: ast.BinOp | ast.AugAssign | ast.Compare) -> tuple[ast.expr, ast.expr]:
    if isinstance(node, ast.AugAssign):
        return node.target, node.value
    return node.left, node.right if isinstance(node, ast.BinOp) else node.comparators[0]


def _sources(code: Site, hops: int) -> Iterator[Site]:
    """`code`, and the expressions that its value may come from, through variables and lists."""
    yield code
    node = code.node
    parts: list[ast.expr] = []
    if isinstance(node, ast.List | ast.Tuple):
        parts = node.elts
    elif isinstance(node, ast.ListComp | ast.GeneratorExp):
        parts = [node.elt]
    elif isinstance(node, ast.Subscript | ast.DictComp):
        parts = [node.value]
    elif isinstance(node, ast.Name):
        parts = list(_assigned_to(code))
    for part in parts if hops else ():
        yield from _sources(code.at(part), hops - 1)


def _assigned_to(name: Site) -> Iterator[ast.expr]:
    """The values that the name gets from the nearest assignment above, and from any `append` since."""
    parents = name.file.parents
    for around in name.file.ancestors(name.node):
        for loop in getattr(around, "generators", ()):
            if getattr(loop.target, "id", None) == getattr(name.node, "id", ""):
                yield loop.iter
                return
    earlier = [access for access in variables.accesses(name) if access.node.lineno < name.node.lineno]
    for access in reversed(earlier):
        parent = parents[access.node]
        if not access.reads:
            if isinstance(parent, ast.Assign | ast.For):
                yield parent.value if isinstance(parent, ast.Assign) else parent.iter
            return
        call = parents[parent]
        if isinstance(call, ast.Call) and call.func is parent and callee_name(call) == "append":
            yield from call.args

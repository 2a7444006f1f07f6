"""The folders that a file adds to `sys.path`, read from its syntax tree."""

from __future__ import annotations

import ast
from typing import NamedTuple

from gradsight.syntax.outline import statements

THIS_FILE = "<file>"  # starts a path that is computed from `__file__`
MAX_LENGTH = 400
_UNCHANGED = frozenset("abspath realpath normpath resolve absolute as_posix str fspath expanduser".split())
_JOINS = frozenset({"join", "joinpath", "Path", "PurePath"})


class AddedFolder(NamedTuple):
    path: str  # from `THIS_FILE`, or else from the working directory
    comes_first: bool


def added_folders(tree: ast.Module) -> tuple[AddedFolder, ...]:
    """The folders added to `sys.path`, also through a helper of the file, as in `add_path(folder)`."""
    variables: dict[str, str | None] = {"__file__": THIS_FILE}
    helpers: dict[str, bool] = {}
    found: list[AddedFolder] = []
    for statement in statements(tree, nested=True):
        if isinstance(statement, ast.FunctionDef) and statement.args.args:
            for part in statements(statement):
                for folder, comes_first in _additions(part, {}):
                    if getattr(folder, "id", "") == statement.args.args[0].arg:
                        helpers[statement.name] = comes_first
        for folder, comes_first in _additions(statement, helpers):
            if (path := _path(folder, variables)) is not None:
                found.append(AddedFolder(path, comes_first))
        if isinstance(statement, ast.Assign) and isinstance(name := statement.targets[0], ast.Name):
            variables[name.id] = _path(statement.value, variables)
    return tuple(dict.fromkeys(found))


def _is_search_path(node: ast.expr) -> bool:
    return isinstance(node, ast.Attribute) and node.attr == "path" and _name(node.value) == "sys"


def _name(node: ast.expr) -> str:
    return getattr(node, "id", "") or getattr(node, "attr", "")


def _items(node: ast.expr) -> list[ast.expr]:
    return node.elts if isinstance(node, ast.List | ast.Tuple) else []


def _additions(statement: ast.AST, helpers: dict[str, bool]) -> list[tuple[ast.expr, bool]]:
    if isinstance(statement, ast.AugAssign) and _is_search_path(statement.target):
        return [(item, False) for item in _items(statement.value)]
    if isinstance(statement, ast.Assign) and _is_search_path(statement.targets[0]):
        if isinstance(total := statement.value, ast.BinOp):
            return [(item, side is total.left) for side in (total.left, total.right) for item in _items(side)]
    if not (isinstance(statement, ast.Expr) and isinstance(call := statement.value, ast.Call) and call.args):
        return []
    name, last = _name(call.func), call.args[-1]
    if isinstance(call.func, ast.Attribute) and _is_search_path(call.func.value):
        # Position 0 is the script's own folder.
        is_first = name == "insert" and getattr(call.args[0], "value", None) == 0
        items = _items(last) if name == "extend" else [last] if name in ("append", "insert") else []
        return [(item, is_first) for item in items]
    return [(call.args[0], helpers.get(name, False))] if name in helpers or name == "addsitedir" else []


def _path(node: ast.expr, variables: dict[str, str | None]) -> str | None:
    def of(*parts: ast.expr, between: str = "/", then: str = "") -> str | None:
        texts = [text for part in parts if (text := _path(part, variables)) is not None]
        joined = between.join(texts) + then
        return joined if len(texts) == len(parts) and len(joined) < MAX_LENGTH else None

    if isinstance(node, ast.Constant):
        return node.value if isinstance(node.value, str) else None
    if isinstance(node, ast.Name):
        return variables.get(node.id)
    if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Add | ast.Div):
        return of(node.left, node.right, between="/" if isinstance(node.op, ast.Div) else "")
    if isinstance(node, ast.JoinedStr):
        return of(
            *(part.value if isinstance(part, ast.FormattedValue) else part for part in node.values),
            between="",
        )
    if isinstance(node, ast.Attribute):
        return (
            of(node.value, then="/..")
            if node.attr == "parent"
            else {"pardir": "..", "sep": "/"}.get(node.attr)
        )
    if isinstance(node, ast.Subscript) and type(index := getattr(node.slice, "value", None)) is int:
        if isinstance(node.value, ast.Attribute) and node.value.attr == "parents" and index < 20:
            return of(node.value.value, then="/.." * (index + 1))
        if isinstance(node.value, ast.Call) and _name(node.value.func) == "split" and index == 0:
            return (
                of(*node.value.args, then="/..")
                if _name(getattr(node.value.func, "value", node)) == "path"
                else None
            )
    if not isinstance(node, ast.Call):
        return None
    name = _name(node.func)
    if name in ("getcwd", "cwd"):
        return "."
    is_method = isinstance(node.func, ast.Attribute) and (name == "joinpath" or not node.args)
    operands = [getattr(node.func, "value"), *node.args] if is_method else node.args  # noqa: B009
    if operands and (name in _UNCHANGED or name in _JOINS or name == "dirname"):
        return of(*operands, then="/.." if name == "dirname" else "")
    return None

"""From an instruction that ran to the code that it stands for."""

from __future__ import annotations

import ast
from collections.abc import Callable
from pathlib import Path

from gradsight.probe.instructions import Place
from gradsight.project.files import Project
from gradsight.syntax.files import Located, Site
from gradsight.syntax.navigation import callee_name
from gradsight.syntax.notebooks import is_notebook
from gradsight.syntax.text import UnreadableSource

Wanted = Callable[[Located], bool]
_OPERATIONS = (ast.Call, ast.BinOp, ast.AugAssign, ast.Subscript, ast.Compare, ast.UnaryOp)


def calling(*names: str) -> Wanted:
    return lambda node: isinstance(node, ast.Call) and callee_name(node) in names


def is_write(node: Located) -> bool:
    if isinstance(node, ast.Subscript):
        return isinstance(node.ctx, ast.Store)
    name = getattr(getattr(node, "func", None), "attr", "")
    return isinstance(node, ast.AugAssign) or name.endswith("_") or name == "step"


def site_at(project: Project, place: Place, wanted: Wanted | None = None) -> Site | None:
    """The code at `place`. If Python gave no columns, `wanted` picks among the nodes of the line."""
    try:
        file = project.file(place.path)
    except UnreadableSource:
        return None
    around = _around(file.tree, place.line)
    same_end = [n for n in around if (n.end_lineno, n.end_col_offset) == (place.end_line, place.end_column)]
    exact = [node for node in same_end if (node.lineno, node.col_offset) == (place.line, place.column)]
    # For a method call over several lines, Python's position starts at the method's name.
    tails = [node for node in same_end if isinstance(node, ast.Call | ast.Attribute)]
    simple = [node for node in around if not hasattr(node, "body") or isinstance(node, ast.expr)]
    chosen = [node for node in simple if wanted is not None and wanted(node)]
    operations = [node for node in simple if isinstance(node, _OPERATIONS)]
    starting = [node for node in operations if node.lineno == place.line]
    node = next(
        iter([*exact[::-1], *tails[::-1], *chosen, *starting, *operations, *simple, *around[::-1]]), None
    )
    return Site(file, _header(node)) if node is not None else None


def line_name(project: Project, path: Path, line: int) -> str:
    """A line's name in a message. A notebook runs as one text, but its user counts lines by cell."""
    try:
        notebook = project.file(path).notebook if is_notebook(path) else None
    except UnreadableSource:
        notebook = None
    if notebook is None:
        return f"{path.name}:{line}"
    cell = notebook.cell_at(line)
    return f"line {line - cell.first_line + 1} of cell {cell.number} in {path.name}"


def _around(tree: ast.AST, line: int) -> list[Located]:
    """The nodes that cover a line, the outer ones first."""
    found: list[ast.AST] = [tree]
    for node in found:
        found += [
            child
            for child in ast.iter_child_nodes(node)
            if _first_line(child, line) <= line <= (getattr(child, "end_lineno", None) or line)
        ]
    return [node for node in found if isinstance(node, ast.expr | ast.stmt)]


def _first_line(node: ast.AST, otherwise: int) -> int:
    return int(getattr(next(iter(getattr(node, "decorator_list", ())), node), "lineno", otherwise))


def _header(node: Located) -> Located:
    """The header of an `if`, `for` or the like, since Python 3.11 reports the whole statement for it."""
    if isinstance(node, ast.If | ast.While | ast.Assert | ast.IfExp):
        return node.test
    if isinstance(node, ast.For):
        return node.iter
    if isinstance(node, ast.With):
        return node.items[0].context_expr
    return node

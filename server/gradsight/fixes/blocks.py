"""Edits of whole lines."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from itertools import pairwise

from gradsight.fixes import rewrites
from gradsight.syntax.files import FunctionNode, Site
from gradsight.syntax.navigation import is_same_expression, siblings
from gradsight.syntax.text import Position


def has_long_string(code: Site) -> bool:
    """Whether the code has a multi-line string, which indenting would change."""
    texts = (node for node in ast.walk(code.node) if isinstance(node, ast.Constant | ast.JoinedStr))
    return any(node.lineno != node.end_lineno for node in texts)


def indent_unit(indent: str) -> str:
    return "\t" if "\t" in indent else "    "


def indented(statements: Sequence[Site], first_line: int, indent: str) -> rewrites.Edits:
    """One level more for each line from `first_line` to the end of the statements."""
    last = statements[-1]
    lines = range(first_line, last.span.end.line + 1)
    starts = (Position(line, 1) for line in lines if last.file.lines[line - 1].strip())
    return tuple(rewrites.between(last, start, start, indent_unit(indent)) for start in starts)


def added(statement: Site, lines: Sequence[str], is_after: bool) -> rewrites.Edits:
    """Insert whole lines before or after the line of `statement`, which may hold others, as in `a(); b()`."""
    block, file = siblings(statement), statement.file
    lead = file.lines[block[0].lineno - 1][: statement.at(block[0]).span.start.column - 1]
    line = statement.span.end.line if is_after else statement.node.lineno
    is_split = any(each.lineno <= line - (not is_after) < (each.end_lineno or 0) for each in block)
    if lead.strip() or is_split or not lines:
        return ()
    text = file.newline.join(lead + each for each in lines)
    place = Position(line, len(file.lines[line - 1]) + 1 if is_after else 1)
    text = file.newline + text if is_after else text + file.newline
    return (rewrites.between(statement, place, place, text),)


def mentions(code: ast.AST, variables: Sequence[Site]) -> bool:
    return any(is_same_expression(node, each.node) for node in ast.walk(code) for each in variables)


def last_of_pass(statement: Site) -> Site:
    """The last statement of the block that runs whenever `statement` does."""
    block = siblings(statement)
    rest = block[block.index(statement.statement) :]
    ends = (last for last, following in pairwise(rest) if may_skip(following))
    return statement.at(next(ends, rest[-1]))


def may_skip(node: ast.AST) -> bool:
    """Whether it may skip the rest of the pass. A conditional `break` is harmless: no pass follows it."""
    return isinstance(node, ast.Break) or _goes_on_elsewhere(node, in_inner_loop=False)


def _goes_on_elsewhere(node: ast.AST, in_inner_loop: bool) -> bool:
    if isinstance(node, ast.Return) or (isinstance(node, ast.Continue) and not in_inner_loop):
        return True
    in_inner_loop |= isinstance(node, ast.For | ast.While)
    parts = () if isinstance(node, ast.expr | FunctionNode) else ast.iter_child_nodes(node)
    return any(_goes_on_elsewhere(part, in_inner_loop) for part in parts)


def deleted(statement: Site) -> rewrites.Edits:
    """Delete the statement and its comment. No edits if it shares its line, or is alone in its block."""
    first, last, lines = statement.node.lineno, statement.span.end.line, statement.file.lines
    if rewrites.indent_of(statement) is None or len(siblings(statement)) == 1 or first == 1:
        return ()
    start, end = Position(first - 1, len(lines[first - 2]) + 1), Position(last, len(lines[last - 1]) + 1)
    return (rewrites.between(statement, start, end),)

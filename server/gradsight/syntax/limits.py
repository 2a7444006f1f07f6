"""How large and how deep a file may be. docs/limits.md states these, and a test compares."""

from __future__ import annotations

import ast
import re
import sys
from itertools import accumulate, islice

from gradsight.syntax.text import UnreadableSource

MAX_CODE_BYTES = 4_000_000
MAX_TOKENS = 1_000_000  # Python's parser needs up to half a kilobyte for each
MAX_BRACKETS = 200  # Python's own
MAX_INDENTS = 99  # Python's own
MAX_TREE_DEPTH = 1_000  # the parser's limit varies by Python release; all accept this depth
MAX_BROKEN_STATEMENTS = 500

_SAFE_DEPTH = 5 * MAX_TREE_DEPTH  # counting operators overestimates the depth
_LINKS = "+-*/%@&|^<>.(["
_CHAIN_SIGN = re.compile(r"[-+*/%@&|^.()\[\]{},;=]|<(?=<)|>(?=>)|(?<!\\)\n|\b(?:and|or)\b")

TOO_LARGE = f"it is larger than {MAX_CODE_BYTES // 1_000_000} MB"
TOO_MANY_TOKENS = f"it has more than {MAX_TOKENS:,} tokens (words, numbers, punctuation and line breaks)"
TOO_DEEP = f"a chain of operators, calls or `elif`s is nested more than {MAX_TREE_DEPTH:,} deep"


_LONG_STRING = r'"""[^"\\]*(?:(?:\\.|"(?!""))[^"\\]*)*(?:""")?'
_SHORT_STRING = r'"[^"\\\n]*(?:\\.[^"\\\n]*)*"?'
_STRINGS = [form for double in (_LONG_STRING, _SHORT_STRING) for form in (double, double.replace('"', "'"))]
_COMMENT_OR_STRING = re.compile("|".join([r"#[^\n]*", *_STRINGS]), re.S)


def check_text(text: str) -> None:
    if len(text) > MAX_CODE_BYTES:
        raise UnreadableSource(TOO_LARGE)
    if len(text) > MAX_TOKENS and any(islice(re.finditer(r"\w+|\S|\n", text), MAX_TOKENS, None)):
        raise UnreadableSource(TOO_MANY_TOKENS)
    if (at := text.find("\0")) >= 0:
        line = text.count("\n", 0, at) + 1
        raise UnreadableSource(f"line {line} holds a NUL byte, which Python does not allow in source code")
    if sys.version_info < (3, 11) and _may_overflow_stack(text):
        raise UnreadableSource(TOO_DEEP)


def _fields(text: str, found: re.Match[str]) -> str:
    """Keep an f-string, which can hold code. Drop any other string or comment."""
    return found[0] if found[0][0] != "#" and text[found.start() - 1] in "fF" else ""


def _may_overflow_stack(text: str) -> bool:
    """Python 3.10 builds a tree by recursion in C, with no check: a long enough sum kills the process."""
    if sum(map(text.count, _LINKS)) < _SAFE_DEPTH:
        return False
    links, inner = 0, 0  # in the expression so far, and in the deepest of its brackets
    deepest, around = 0, list[tuple[int, int, int]]()
    for sign in _CHAIN_SIGN.findall(_COMMENT_OR_STRING.sub(lambda found: _fields(text, found), text)):
        if sign in "([{":
            around.append((links + 1, inner, deepest))
            links = inner = deepest = 0
        elif sign in ")]}" and around:
            depth = max(deepest, links + inner)
            links, inner, deepest = around.pop()
            inner = max(inner, depth)
        elif sign in _LINKS:
            links += 1
        elif sign != "\n" or not around:
            links, inner, deepest = 0, 0, max(deepest, links + inner)
        if links + inner > _SAFE_DEPTH:
            return True
    return False


def check_error(error: SyntaxError) -> None:
    """Refuse a file that hits one of the parser's limits. It reports them as syntax errors."""
    if "too many nested parentheses" in error.msg:
        raise UnreadableSource(f"brackets are nested more than {MAX_BRACKETS} deep at line {error.lineno}")
    if "too many levels of indentation" in error.msg:
        raise too_many_indents(error.lineno or 1)


def too_many_indents(line: int) -> UnreadableSource:
    return UnreadableSource(f"blocks are nested more than {MAX_INDENTS} deep at line {line}")


def check_depth(tree: ast.Module, lines: list[str]) -> None:
    ends = [0, *accumulate(map(len, lines))]
    todo: list[tuple[ast.AST, int]] = [(tree, 0)]
    while todo:
        node, depth = todo.pop()
        for child in ast.iter_child_nodes(node):
            if isinstance(child, ast.expr | ast.stmt):
                if depth >= MAX_TREE_DEPTH:
                    raise UnreadableSource(f"{TOO_DEEP} at line {child.lineno}")
                first = (getattr(child, "decorator_list", None) or (child,))[0].lineno
                # Each level takes a character at least, so short code is not worth walking.
                if depth + ends[min(child.end_lineno or 0, len(lines))] - ends[first - 1] >= MAX_TREE_DEPTH:
                    todo.append((child, depth + 1))
            else:
                todo.append((child, depth))

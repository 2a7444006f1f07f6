"""The part of a file that has to do with some of its lines."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterable

from gradsight.syntax.files import SourceFile
from gradsight.syntax.outline import Declaration


class Excerpts:
    def __init__(self, file: SourceFile) -> None:
        self._file = file
        self._at_line: dict[int, ast.stmt] = {}
        self._uses: dict[ast.stmt, list[ast.stmt]] = {}
        self._users: dict[ast.stmt, list[ast.stmt]] = {}
        named: dict[str, list[ast.stmt]] = {}
        for node in file.tree.body:
            if isinstance(node, Declaration):
                named.setdefault(node.name, []).append(node)
        for node in file.tree.body:
            self._at_line.update(dict.fromkeys(_lines_of(node), node))
            code = "\n".join(file.code_lines[number - 1] for number in _lines_of(node))
            self._uses[node] = [
                used for word in set(re.findall(r"\w+", code)) for used in named.get(word, ())
            ]
            for used in self._uses[node]:
                self._users.setdefault(used, []).append(node)
        self._actions = [node for node in file.tree.body if not isinstance(node, Declaration)]

    def around(self, lines: Iterable[int]) -> str:
        """The text without the functions and classes that nothing on `lines` uses or is used by.

        Each line that stays keeps its number.
        """
        users = _closure((self._at_line[line] for line in lines if line in self._at_line), self._users)
        kept = [
            number for node in _closure([*users, *self._actions], self._uses) for number in _lines_of(node)
        ]
        text = [""] * max(kept, default=0)
        for number in kept:
            text[number - 1] = self._file.lines[number - 1]
        return self._file.newline.join([*text, ""])


def _lines_of(node: ast.stmt) -> range:
    first = (getattr(node, "decorator_list", None) or [node])[0].lineno
    return range(first, (node.end_lineno or first) + 1)


def _closure(start: Iterable[ast.stmt], edges: dict[ast.stmt, list[ast.stmt]]) -> set[ast.stmt]:
    found = set(start)
    todo = list(found)
    while todo:
        new = set(edges.get(todo.pop(), ())) - found
        found |= new
        todo += new
    return found

"""Functions whose bodies are dropped after parsing, and parsed again when something reads them.

A tree takes some forty times the memory of its text, and a script runs few of the functions that it imports.
"""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsight.syntax.outline import Outline
from gradsight.syntax.parsing import parse_definition


class FoldedFunction(ast.FunctionDef):
    """Reading its `body` turns it back into a plain `ast.FunctionDef`. Until then it is empty in `vars`."""

    source: str
    on_unfold: Callable[[ast.FunctionDef], None]

    @property
    def body(self) -> list[ast.stmt]:  # type: ignore[override]
        body, on_unfold = self.peek(), self.on_unfold
        del self.source, self.on_unfold
        self.__class__ = ast.FunctionDef  # type: ignore[assignment]
        vars(self)["body"] = body
        on_unfold(self)
        return body

    def peek(self) -> list[ast.stmt]:
        """A copy of the body, for a reader that keeps none of its nodes."""
        return parse_definition(self.source, self.lineno).body


def header(function: ast.AST) -> list[ast.AST]:
    """Its decorators, parameters and annotations."""
    fields = (getattr(function, field) for field in function._fields if field != "body")
    parts = (part for value in fields for part in (value if isinstance(value, list) else [value]))
    return [part for part in parts if isinstance(part, ast.AST)]


def may_name(function: ast.FunctionDef, name: str) -> bool:
    """False only if its body surely lacks the identifier. Outside ASCII, one has several spellings."""
    return (
        not isinstance(function, FoldedFunction) or name in function.source or not function.source.isascii()
    )


def fold(
    outline: Outline, lines: list[str], on_unfold: Callable[[ast.FunctionDef], None]
) -> list[ast.FunctionDef]:
    """Nothing may hold a node of a body yet. The outline does hold nested definitions, so those stay."""
    scopes, folded = set(outline.parents.values()), []
    for function in outline.parents:
        if type(function) is not ast.FunctionDef or function in scopes or not function.end_lineno:
            continue
        if function.lineno < function.body[0].lineno < function.end_lineno:  # one line is not worth it
            own = lines[function.lineno - 1 : function.end_lineno]
            own[-1] = own[-1].encode()[: function.end_col_offset].decode()
            function.body = []
            function.__class__ = FoldedFunction
            vars(function).update(source="\n".join(own), on_unfold=on_unfold)
            folded.append(function)
    return folded

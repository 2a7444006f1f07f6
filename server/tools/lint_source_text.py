"""Keep source text, line counts and gradsight's own messages out of its decisions.

Text may be quoted, hashed, stored and parsed. It may not be compared, searched, split or counted. The lint
follows it through variables, slices, f-strings, string methods, and the package's own functions.
"""

from __future__ import annotations

import argparse
import ast
import re
import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

PACKAGE = Path(__file__).parents[1] / "gradsight"

# A folder, a file, or a file and a function in it. An entry that excuses nothing is an error.
EXEMPT = {
    "syntax/": "it turns text into trees and positions",
    "fixes/": "an edit must fit the text around it",
    "engine/suppressions.py": "a suppression is a comment",
    "probe/causes.py": "it reads the error of the user's program, which is no message of ours",
    **dict.fromkeys(
        ["cli/ci_output.py:_message", "ide/hover_text.py"],
        "it escapes finished text for display",
    ),
    **dict.fromkeys(
        ["cli/saving.py:encoded_like", "cli/fixing.py:_with_local_line_ends"],
        "it keeps a fixed file's encoding and line ends",
    ),
    **dict.fromkeys(
        ["lsp/answers.py:_other_python", "lsp/conversion.py:from_client"],
        "it keeps a position inside the text",
    ),
    **dict.fromkeys(
        [
            "cli/fixing.py:_admit",
            "lsp/disk.py:is_saved",
            "lsp/observed.py:is_outdated",
            "project/confined_jedi.py:_drop_old_trees",
            "project/confined_jedi.py:_read_through_project",
            "project/files.py:_text",
            "project/files.py:is_on_disk",
            "project/parsed.py",
        ],
        "it asks whether a whole file has changed, or how much memory it takes",
    ),
}

_FIELDS = {"text", "lines", "code_lines", "message"}
_GETTERS = set(
    "text text_of text_between code_of quoted unparse dump get_source_segment get_docstring".split()
)
_KEEPING = set("strip lstrip rstrip lower upper replace removeprefix removesuffix encode join format".split())
_COLLECTING = set("str list tuple set frozenset sorted reversed enumerate zip next iter".split())
_EXAMINING = set(
    "startswith endswith find rfind index rindex count split rsplit splitlines partition rpartition "
    "isidentifier isdigit isalpha isalnum isspace isupper islower".split()
)
_SEARCHING = set("search match fullmatch findall finditer sub subn split count index".split())
_BUILTIN_METHODS = {name for kind in (str, list, dict, set, re.Pattern) for name in dir(kind)}
_LINE_NUMBERS = {"lineno", "end_lineno", "line", "end_line"}

Function = ast.FunctionDef | ast.AsyncFunctionDef


class Offence(NamedTuple):
    path: str
    line: int
    function: str
    what: str


def _called(call: ast.Call) -> str:
    return str(getattr(call.func, "attr", None) or getattr(call.func, "id", ""))


def _is_line_number(node: ast.expr) -> bool:
    match node:
        case ast.BinOp(left, _, right):
            return _is_line_number(left) or _is_line_number(right)
        case ast.BoolOp(_, values):
            return any(map(_is_line_number, values))
    return isinstance(node, ast.Attribute) and node.attr in _LINE_NUMBERS


class _Body:
    """A function with those nested in it, or the rest of a module, and which of its variables hold text."""

    def __init__(self, path: str, function: Function | None, nodes: list[ast.AST]) -> None:
        self.path, self.function, self.nodes = path, function, nodes
        self.name = function.name if function else ""
        self.is_method = bool(function and [arg for arg in function.args.args if arg.arg in ("self", "cls")])
        self.texts: set[str] = set()
        self.returns_text = False


class _TextFlow:
    def __init__(self, sources: Mapping[str, str]) -> None:
        self.bodies = [body for path, text in sources.items() for body in _bodies(path, ast.parse(text))]
        uses = Counter(body.name for body in self.bodies)
        self.functions = {(body.path, body.name): body for body in self.bodies if body.function}
        self.unique = {body.name: body for body in self.bodies if body.function and uses[body.name] == 1}
        known = -1
        while known < (known := sum(len(body.texts) + body.returns_text for body in self.bodies)):
            for body in self.bodies:
                self._spread(body)

    def _callee(self, body: _Body, call: ast.Call) -> _Body | None:
        name = _called(call)
        if isinstance(call.func, ast.Attribute) and name in _BUILTIN_METHODS:
            return None
        found = self.functions.get((body.path, name)) or self.unique.get(name)
        return None if found and found.is_method and isinstance(call.func, ast.Name) else found

    def _spread(self, body: _Body) -> None:
        for node in body.nodes:
            match node:
                case ast.Assign(targets, value):
                    for target in targets:
                        self._bind(body, target, value)
                case (
                    ast.AnnAssign(target, _, ast.expr() as value)
                    | ast.AugAssign(target, _, value)
                    | ast.NamedExpr(target, value)
                    | ast.For(target, value)
                    | ast.comprehension(target, value)
                ):
                    self._bind(body, target, value)
                case ast.Return(ast.expr() as value):
                    body.returns_text |= self.is_text(body, value)
                case ast.Call(_, arguments, keywords) if (
                    callee := self._callee(body, node)
                ) and callee.function:
                    names = [arg.arg for arg in callee.function.args.args[callee.is_method :]]
                    given = [*zip(names, arguments, strict=False), *((k.arg, k.value) for k in keywords)]
                    callee.texts.update(name for name, value in given if name and self.is_text(body, value))

    def _bind(self, body: _Body, target: ast.expr, value: ast.expr) -> None:
        match target, value:
            case ast.Tuple(targets), ast.Tuple(values) | ast.Call(ast.Name("zip"), values):
                for part, item in zip(targets, values, strict=False):
                    self._bind(body, part, item)
            case ast.Tuple([_, part]), ast.Call(ast.Name("enumerate"), [items, *_]):
                self._bind(body, part, items)
            case ast.Tuple(targets), _:
                for part in targets:
                    self._bind(body, part, value)
            case ast.Name(name), _ if self.is_text(body, value):
                body.texts.add(name)

    def is_text(self, body: _Body, node: ast.expr) -> bool:
        parts: list[ast.expr] = []
        match node:
            case ast.Name(name):
                return name in body.texts
            case ast.Attribute(_, name):
                return name in _FIELDS
            case ast.Call() if _called(node) in _GETTERS:
                return True
            case ast.Call(ast.Attribute(owner, name), arguments) if name in _KEEPING:
                parts = [owner, *arguments]
            case ast.Call(ast.Name(name), arguments) if name in _COLLECTING:
                parts = arguments
            case ast.Call() if callee := self._callee(body, node):
                return callee.returns_text
            case ast.BinOp(left, _, right) | ast.IfExp(_, left, right):
                parts = [left, right]
            case ast.JoinedStr(values) | ast.BoolOp(_, values) | ast.List(values) | ast.Set(values):
                parts = values
            case (
                ast.Subscript(part)
                | ast.Starred(part)
                | ast.FormattedValue(part)
                | ast.NamedExpr(_, part)
                | ast.ListComp(part)
                | ast.SetComp(part)
                | ast.GeneratorExp(part)
            ):
                parts = [part]
        return any(self.is_text(body, part) for part in parts)

    def misuse(self, body: _Body, node: ast.AST) -> str:
        def has_text(*parts: ast.expr) -> bool:
            return any(self.is_text(body, part) for part in parts)

        match node:
            case ast.Compare(_, [ast.Is() | ast.IsNot()]):
                return ""
            case ast.Compare(left, _, others) if has_text(left, *others):
                return "compares or searches text"
            case ast.Match(subject) if has_text(subject):
                return "compares text"
            case ast.Call(ast.Attribute(owner, name)) if name in _EXAMINING and has_text(owner):
                return f"examines text with `{name}`"
            case ast.Call(ast.Attribute(_, name), arguments) if name in _SEARCHING and has_text(*arguments):
                return f"passes text to `{name}`"
            case ast.Call(ast.Attribute(_, "get"), [key, *_]) | ast.Subscript(_, key, ast.Load()) if has_text(
                key
            ):
                return "looks text up"
            case ast.Call(ast.Name("len"), [measured]) if has_text(measured):
                return "measures text"
            case ast.BinOp(left, ast.Sub(), right) if _is_line_number(left) and _is_line_number(right):
                return "counts lines"
        return ""


def _bodies(path: str, tree: ast.Module) -> Iterator[_Body]:
    rest: list[ast.AST] = [tree]
    for node in rest:
        for child in ast.iter_child_nodes(node):
            if isinstance(child, Function):
                yield _Body(path, child, list(ast.walk(child)))
            else:
                rest.append(child)
    yield _Body(path, None, rest)


def offences(sources: Mapping[str, str]) -> list[Offence]:
    flow = _TextFlow(sources)
    found = {
        Offence(body.path, getattr(node, "lineno", 0), body.name, what)
        for body in flow.bodies
        for node in body.nodes
        if (what := flow.misuse(body, node))
    }
    return sorted(found)


def complaints(sources: Mapping[str, str], exempt: Mapping[str, str]) -> list[str]:
    said, needed = [], set()
    for path, line, function, what in offences(sources):
        excuses = exempt.keys() & {path.partition("/")[0] + "/", path, f"{path}:{function}"}
        needed |= excuses
        if not excuses:
            said.append(f"{path}:{line}: {function or 'the module'} {what}")
    return said + [f"the exemption of {place} is not needed" for place in exempt if place not in needed]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("package", type=Path, nargs="?", default=PACKAGE)
    package = parser.parse_args().package
    sources = {
        path.relative_to(package).as_posix(): path.read_text("utf-8") for path in package.rglob("*.py")
    }
    said = complaints(sources, EXEMPT)
    print(*said or ["No decision rests on source text."], sep="\n")
    return int(bool(said))


if __name__ == "__main__":
    sys.exit(main())

"""Parsing that survives half-typed code: a broken statement costs that statement and no more."""

from __future__ import annotations

import ast
import warnings
from dataclasses import dataclass, field, replace
from typing import cast

from gradsight.syntax import dialects, limits, outline
from gradsight.syntax.logical_lines import Scanner, Statement, first_word
from gradsight.syntax.repair import Repair
from gradsight.syntax.text import UnreadableSource

# What must stand before and after a statement for it to be parsed on its own.
_SURROUNDINGS = {
    "elif": ("if _: pass\n", ""),
    "else": ("if _: pass\n", ""),
    "except": ("try: pass\n", ""),
    "finally": ("try: pass\n", ""),
    "try": ("", "\nfinally: pass"),
    "@": ("", "\ndef _(): pass"),
}


@dataclass
class Parsed:
    tree: ast.Module
    error: SyntaxError | None = None  # the first one
    broken_lines: set[int] = field(default_factory=set)  # where `...` stands for unknown code


class OtherRelease(SyntaxError):
    """The statement was written for another Python."""


class BeyondRepair(UnreadableSource):
    """The syntax errors are too many, or too tangled, to leave anything that could be analysed."""

    def __init__(self, error: SyntaxError) -> None:
        super().__init__(error)
        self.error = error

    def __str__(self) -> str:
        return describe(self.error)


def parse(lines: list[str]) -> Parsed:
    """Parse lines that have no line ends. Repairs keep every other line at its position."""
    text = "\n".join(lines)
    limits.check_text(text)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outcome = _attempt(text)
        parsed = Parsed(outcome) if isinstance(outcome, ast.Module) else _repaired(lines, outcome)
    limits.check_depth(parsed.tree, lines)
    _empty_docstrings(parsed.tree)
    return parsed


def parse_definition(source: str, line: int) -> ast.FunctionDef:
    """Parse again a function of a valid file. Only the columns of its first line differ from the file's."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        tree = ast.parse("\n" * (line - 1) + source.lstrip())
    _empty_docstrings(tree)
    return cast(ast.FunctionDef, tree.body[0])


def _empty_docstrings(tree: ast.Module) -> None:
    """A string that is a statement does nothing. Without its words, no reader can take it for a key."""
    for node in outline.statements(tree, nested=True):
        if type(node) is ast.Expr and type(node.value) is ast.Constant and type(node.value.value) is str:
            node.value.value = ""


def describe(error: SyntaxError) -> str:
    return f"syntax error at line {error.lineno or 1}: {error.msg}"


def _attempt(text: str) -> ast.Module | SyntaxError:
    try:
        return ast.parse(text + "\n")
    except SyntaxError as error:
        return error.with_traceback(None)
    except UnicodeError as error:
        raise UnreadableSource("it holds half of a surrogate pair, which is no character") from error
    except (RecursionError, MemoryError) as error:  # the parser raises either when its stack is full
        raise UnreadableSource(f"{limits.TOO_DEEP}, or it does not fit in memory") from error


def _repaired(lines: list[str], error: SyntaxError) -> Parsed:
    limits.check_error(error)
    blamed = (error.lineno or 1) - 1
    # The error is nearly always where the parser says. If repairing that fails, check every statement.
    for doubted in (range(blamed - 1, blamed + 1), range(len(lines))):
        repair = Repair(lines, _is_valid)
        statements: list[Statement] = []
        broken: list[Statement] = []
        for statement in Scanner(lines, _is_valid).statements(doubted):
            if statement.is_broken:
                broken.append(statement)
            if statement.is_broken or statement.word == "except":  # placeholders do not mix with `except*`
                statement = _downgraded(statement, repair.lines)
            if len(broken) > limits.MAX_BROKEN_STATEMENTS:
                first = _explained(error, broken)
                first.msg += f" (more than {limits.MAX_BROKEN_STATEMENTS} statements do not parse)"
                raise BeyondRepair(first)
            statements.append(statement)
        repair.mend(statements)
        outcome = _attempt("\n".join(repair.lines))
        if isinstance(outcome, ast.Module):
            return Parsed(outcome, _explained(error, broken), repair.broken_lines)
    raise BeyondRepair(_explained(error, broken))


def _is_valid(code: str, opens: bool) -> bool:
    word = first_word(code)
    before, after = _SURROUNDINGS.get(word, ("", ""))
    block = "" if not opens else "\n case _: pass" if word == "match" else "\n  pass"
    forms = [f"{before}{code}{block}{after}", *([f"match _:\n {code}{block}"] if word == "case" else [])]
    return any(isinstance(_attempt(form), ast.Module) for form in forms)


def _downgraded(statement: Statement, lines: list[str]) -> Statement:
    """Rewrite newer syntax in `lines`, where that loses nothing that the analysis needs."""
    code = dialects.in_older_syntax(statement.code)
    if code is None or not _is_valid(code, statement.opens):
        return statement
    lead = lines[statement.first].removesuffix(statement.code.partition("\n")[0])
    lines[statement.first : statement.last + 1] = (lead + code).split("\n")
    return replace(statement, code=code, is_broken=False)


def _explained(error: SyntaxError, broken: list[Statement]) -> SyntaxError:
    """A better error than the parser's, for another Python release's syntax or an unclosed string."""
    if not broken:
        return error
    first = broken[0]
    place = (error.filename, first.first + 1, len(first.indent) + 1, None)
    if first.first < (error.lineno or 1) and (cause := dialects.cause(first.code)):
        return OtherRelease(cause, place)
    if first.last + 1 < (error.lineno or 1) and any(first.code.count(q) % 2 for q in ('"""', "'''")):
        return SyntaxError("unterminated triple-quoted string literal", place)
    return error

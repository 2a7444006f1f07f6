"""Putting placeholders where statements are broken or do not fit their block.

In a placeholder `...` stands for unknown code. It binds what the broken code may have bound, and every
other line stays at its position.
"""

from __future__ import annotations

import keyword
import re
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

from gradsight.syntax import limits
from gradsight.syntax.logical_lines import HEADER_WORDS, Statement, width

_LONGEST_TARGET = 300
_MOST_DECORATORS = 100
_TARGET = re.compile(r"([^=]*?)(?:[-+*/@%|&^]|//|\*\*|<<|>>)?(?:=(?!=)|\Z)")
_NAMED = re.compile(r"(?:async\s+)?\w+\s+(\w+)")
_LOOP_TARGET = re.compile(r"(?:async\s+)?for\s+(.*?)(?:\sin\b|\si?\Z|\Z)", re.S)
_ALIAS = re.compile(r"\bas\s+(\w+)|(\w+)\s*:=")
# For each clause, the clauses that may come just before it.
_FOLLOWS = {
    "elif": ("if", "elif"),
    "else": ("if", "elif", "for", "while", "except"),
    "except": ("try", "except"),
    "finally": ("try", "except", "try-else"),
}


class Repair:
    def __init__(self, lines: list[str], is_valid: Callable[[str, bool], bool]) -> None:
        self.lines = list(lines)
        self.is_valid = is_valid
        self.broken_lines: set[int] = set()  # counted from 1

    def mend(self, statements: list[Statement]) -> None:
        self._block(_with_strays_indented(statements), "", 0)

    def _block(self, statements: list[Statement], level: str, depth: int) -> None:
        if depth > limits.MAX_INDENTS:
            raise limits.too_many_indents(statements[0].first + 1)
        groups = list(_siblings(statements, level))
        before = ""  # the clause that the last sibling was
        for index, (head, body) in enumerate(groups):
            after = groups[index + 1][0] if index + 1 < len(groups) else None
            if not _same_level(head.indent, level):
                self._forget([head, *body], level)
                before = ""
                continue
            # What is indented under a statement that is complete has lost its header.
            strays = [] if head.word != "@" and (head.opens or _may_become(head)) else body
            if head.word == "@" and (target := _decorated(groups, index, level)):
                before = "@"
                if head.is_broken:
                    self._put(head, head, level + "@...")
                    self.broken_lines.add(target.first + 1)  # the decorator may be `no_grad`
            elif head.word in HEADER_WORDS or (body and not strays):
                own = [] if strays else body
                before = self._compound(head, own, level, before, None if strays else after, depth)
            else:
                self._simple(head, level, is_last=after is None and not strays)
                before = ""
            if strays:
                self._forget(strays, level)
                before = ""

    def _simple(self, head: Statement, level: str, is_last: bool) -> None:
        word = head.word
        if head.is_broken and (word == "yield" or (word in ("return", "raise") and is_last)):
            self._put(head, head, f"{level}{word} ...")
        elif head.is_broken or head.opens or word == "@" or self._is_case(head):
            self._forget([head], level)

    def _compound(
        self,
        head: Statement,
        body: list[Statement],
        level: str,
        before: str,
        after: Statement | None,
        depth: int,
    ) -> str:
        word = _clause(head, before)
        inner = _level_of(body, level)
        if head.word == "match" and head.opens and not head.is_broken and self._cases(body, inner, depth):
            return ""
        if head.word in ("match", "case") and body:
            self._forget([head, *body], level)
            return ""
        if word == "try" and not _handles(after, level):
            self._put(head, head, level + ("if True:" if body else "..."))
            word = "if" if body else ""
        elif head.is_broken or word != head.word or head.opens != bool(body):
            self._put(head, head, level + self._header(word, head.code) + ("" if body else " ..."))
        if body:
            self._block(body, inner, depth + 1)
        return "try-else" if word == "else" and before == "except" else word

    def _cases(self, body: list[Statement], level: str, depth: int) -> bool:
        """Mend the block of a `match`, which may hold nothing but cases."""
        for head, inner in _siblings(body, level):
            fits = self._is_case(head) and _same_level(head.indent, level)
            if not fits or head.is_broken or head.opens != bool(inner):
                self._put(head, head, level + "case _ if ...:" + ("" if inner else " ..."))
            if inner:
                self._block(inner, _level_of(inner, level), depth + 2)
        return bool(body)

    def _is_case(self, head: Statement) -> bool:
        """`case` may also be the name of a variable."""
        return head.word == "case" and not self.is_valid(f"pass; {head.code}", False)

    def _header(self, word: str, code: str) -> str:
        if word in ("def", "class"):
            name = found[1] if (found := _NAMED.match(code)) and _is_name(found[1]) else "_"
            return f"def {name}(*_, **__):" if word == "def" else f"class {name}(...):"
        if word == "for":
            target = _LOOP_TARGET.match(code[:_LONGEST_TARGET])
            header = f"for {' '.join(target[1].split()) if target else '_'} in ...:"
            return header if "#" not in header and self.is_valid(header, True) else "for _ in ...:"
        if word == "with":
            return f"with {', '.join(f'... as {name}' for name in _aliases(code)) or '...'}:"
        return f"{word}:" if word in ("else", "try", "finally") else f"{word} ...:"

    def _forget(self, statements: list[Statement], level: str) -> None:
        targets = dict.fromkeys(target for statement in statements for target in self._targets(statement))
        self._put(statements[0], statements[-1], level + " = ".join([*targets, "..."]))

    def _targets(self, statement: Statement) -> Iterator[str]:
        code = statement.code[:_LONGEST_TARGET]
        yield from _aliases(code)
        if statement.word in ("def", "class", "type"):
            if (named := _NAMED.match(code)) and _is_name(named[1]):
                yield named[1]
        elif found := _TARGET.match(code):
            target = " ".join(found[1].split())
            for form in (target, target.partition(":")[0]):  # the second is without its annotation
                if form and "#" not in form and self.is_valid(f"({form}) = ...", False):
                    yield f"({form})"
                    break

    def _put(self, first: Statement, last: Statement, placeholder: str) -> None:
        self.lines[first.first : last.last + 1] = [placeholder, *[""] * (last.last - first.first)]
        self.broken_lines.update(range(first.first + 1, last.last + 2))


def _with_strays_indented(statements: list[Statement]) -> list[Statement]:
    """Indent a line that was typed too far left, so that it does not cut its block in two."""
    mended = list(statements)
    for index in range(1, len(statements) - 1):
        above, stray, below = statements[index - 1 : index + 2]
        if width(stray.indent) < width(below.indent) and not stray.opens and not _may_become(stray):
            fits = width(below.indent) <= width(above.indent) or (
                above.opens and width(stray.indent) <= width(above.indent)
            )
            if fits and (stray.is_broken or stray.last + 1 == below.first):
                mended[index] = replace(stray, indent=below.indent, is_broken=True)
    return mended


def _siblings(statements: list[Statement], level: str) -> Iterator[tuple[Statement, list[Statement]]]:
    """Each statement of a block with those indented under it."""
    start = 0
    while start < len(statements):
        head, end = statements[start], start + 1
        outer = max(width(level), width(head.indent))
        while end < len(statements) and width(statements[end].indent) > outer:
            end += 1
        yield head, statements[start + 1 : end]
        start = end


def _level_of(body: list[Statement], outer: str) -> str:
    """A block's indentation: its first line's, unless that is broken or more lines stand further left."""
    counts = Counter(statement.indent for statement in body if len(statement.indent) > len(outer))
    if not counts:
        return outer + " "
    first, leftmost = next(iter(counts)), min(counts, key=width)
    return leftmost if body[0].is_broken or counts[leftmost] > counts[first] else first


def _same_level(indent: str, level: str) -> bool:
    """Whether Python takes two indentations as equal: they must agree for any width of a tab."""
    return len(indent) == len(level) and width(indent) == width(level)


def _may_become(statement: Statement) -> list[str]:
    """The headers that a statement is, or is the first letters of."""
    if statement.word in HEADER_WORDS:
        return [statement.word] if statement.is_broken else []
    letters = statement.code.partition("#")[0].strip().removeprefix("async ")
    return [word for word in HEADER_WORDS if word.startswith(letters)] if letters else []


def _clause(head: Statement, before: str) -> str:
    """The kind of header that `head` can be after the clause `before`."""
    words = [head.word] if head.word in HEADER_WORDS else _may_become(head)
    allowed = ("def", "class") if before == "@" else ("except", "finally") if before == "try" else None
    for word in words:
        if (before in _FOLLOWS[word] if word in _FOLLOWS else True) and word in (allowed or words):
            return word
    # An unknown `if` runs its block on some runs only, and an unknown `with` may switch gradients off.
    return allowed[0] if allowed else "if" if words else "with"


def _decorated(groups: list[tuple[Statement, list[Statement]]], index: int, level: str) -> Statement | None:
    """The definition that the decorators from `index` on lead up to."""
    for at in range(index, min(index + _MOST_DECORATORS, len(groups))):
        head, body = groups[at]
        if not _same_level(head.indent, level) or head.word != "@" or body:
            return head if head.word in ("def", "class") and _same_level(head.indent, level) else None
    return None


def _handles(statement: Statement | None, level: str) -> bool:
    return statement is not None and statement.word in ("except", "finally") and statement.indent == level


def _aliases(code: str) -> list[str]:
    return [name for found in _ALIAS.finditer(code) if _is_name(name := found[1] or found[2])]


def _is_name(word: str) -> bool:
    return word.isidentifier() and not keyword.iskeyword(word)

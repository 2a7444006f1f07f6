"""Iterators that give their items only once.

The interpreter holds most of them as lists, which can be read again. This is the record of which ones have
been read to the end. Only reads that surely reach the end count, so `next`, `zip` and `any` do not.
"""

from __future__ import annotations

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, TypeVar

from gradsight.domain.choices import options
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.step_events import Spent
from gradsight.domain.values import Value
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name

if TYPE_CHECKING:
    from gradsight.interp.state import Interpreter

_READ_ALL = frozenset({"sum", "min", "max", "list", "tuple", "set", "sorted", "dict"})
V = TypeVar("V", bound=Value)


@dataclass
class OneShot:
    made_at: Site
    sources: Sequence[Value]  # the iterators that it consumes, as `filter` does its argument
    reads: tuple[Spent, ...] = ()
    spent: Guard = FALSE


def mark(run: Interpreter, iterator: V, sources: Sequence[Value] = (), site: Site | None = None) -> V:
    run.one_shots[iterator] = OneShot(site or run.here, sources)
    return iterator


def spent(run: Interpreter, value: Value) -> tuple[Spent, ...]:
    """The earlier reads that leave nothing in `value`, on the runs at this point."""
    found: list[Spent] = []
    for guard, option in options(value, run.pc):
        if (record := run.one_shots.get(option)) is not None:
            inherited = spent(run, record.sources[0]) if len(record.sources) == 1 else ()
            found += (read._replace(guard=read.guard & guard) for read in (*record.reads, *inherited))
    return tuple(read for read in found if read.guard)


def use_up(run: Interpreter, value: Value, site: Site | None = None, runs: Guard | None = None) -> None:
    for guard, option in options(value, run.pc if runs is None else runs):
        if (record := run.one_shots.get(option)) is not None and (first := guard & ~record.spent):
            record.reads += (Spent(first, record.made_at, site or run.here),)
            record.spent |= first
            for source in record.sources:
                use_up(run, source, site, first)


def note_loop(run: Interpreter, loop: Site, source: Value) -> None:
    """Mark `source` as used up after a loop, unless the loop is lazy, as in `map` or a generator."""
    node = loop.node
    if source not in run.one_shots or isinstance(node, ast.Call):
        return
    if not isinstance(node, ast.GeneratorExp) or callee_name(loop.file.parents.get(node, node)) in _READ_ALL:
        use_up(run, source, loop.at(node.iter) if isinstance(node, ast.For) else loop)

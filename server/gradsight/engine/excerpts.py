"""For hover on a line that no entry reached: run the statements that lead to it, and nothing else."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from contextlib import suppress

from gradsight.domain.guards import TooComplex
from gradsight.domain.trace import Entry, Trace
from gradsight.interp import excerpts
from gradsight.interp.budget import BUDGET
from gradsight.interp.core import statements
from gradsight.interp.stack import with_deep_stack
from gradsight.interp.state import Interpreter
from gradsight.libraries.library import Libraries
from gradsight.project.files import Project
from gradsight.syntax.files import FunctionNode, Site

MAX_STEPS = 50_000
_OUTERMOST = FunctionNode | ast.ClassDef | ast.For | ast.While


def trace_to(project: Project, site: Site) -> Trace:
    """Run from the start of the loop or function around `site`. jedi infers the values from before that."""
    run = Interpreter(project, Libraries(), site.file, BUDGET)
    run.watched, run.entry = frozenset({site.file.path}), Entry(site)
    run.trace.entries.append(run.entry)
    run.share(MAX_STEPS)

    def interpret() -> None:
        excerpts.enter(run, site)
        for statement in (*reversed(list(_preceding(site))), site.statement):
            pc, alive = run.pc, run.alive
            statements.exec_block(run, [statement])
            if not run.pc:  # this statement ended every run, so go on regardless
                run.pc, run.alive = pc, alive

    with suppress(TooComplex, RecursionError):
        with_deep_stack(interpret)
    return run.trace


def _preceding(site: Site) -> Iterator[ast.stmt]:
    """The statements before `site`, last first, without the tests of the branches that it lies in."""
    inner: ast.AST = site.statement
    for outer in site.file.ancestors(inner):
        for _, block in ast.iter_fields(outer):
            if isinstance(inner, ast.stmt) and isinstance(block, list) and inner in block:
                yield from reversed(block[: block.index(inner)])
        if isinstance(outer, _OUTERMOST):
            return
        inner = outer

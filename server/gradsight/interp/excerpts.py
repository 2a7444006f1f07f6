"""Running a piece of a function without what comes before it."""

from __future__ import annotations

import ast

from gradsight.domain.shapes import ANY_BATCH
from gradsight.domain.symbols import Symbol
from gradsight.domain.values import Scope, Unknown
from gradsight.interp.core import imports, statements
from gradsight.interp.state import Frame, Interpreter
from gradsight.syntax.files import FunctionNode, Site, own_nodes


def enter(run: Interpreter, site: Site) -> None:
    """Switch to a frame in which the module's names are known, and each variable around `site` is unknown."""
    module = imports.load(run, imports.module_at(run, site.file.path))
    scope = Scope(site.file, module, run.pc)
    caller = run.frame
    run.frame = Frame(scope, caller.trail.child(site.node), caller=caller, callers=caller.callers)
    functions = [node for node in site.file.ancestors(site.node) if isinstance(node, FunctionNode)]
    nodes = [node for function in functions for node in own_nodes(function)]
    bound = {_bound_by(node) for node in nodes}
    if module and not functions:  # at module level, the names bound only under `__main__`
        bound = {_bound_by(node) for node in own_nodes(site.file.tree) if _bound_by(node) not in module.names}
    for name in sorted(bound - {""}):
        scope.names[name] = Unknown(Symbol(run.logic, name), from_caller=True, shape=ANY_BATCH)
    statements.exec_block(run, [node for node in nodes if isinstance(node, ast.Import | ast.ImportFrom)])


def _bound_by(node: ast.AST) -> str:
    if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
        return node.id
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        return node.name
    return node.arg if isinstance(node, ast.arg) else ""

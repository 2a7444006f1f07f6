"""What the code around an event shows: where its values come from, and which caller is to blame."""

from __future__ import annotations

import ast

from gradsight.domain.trace import Moment
from gradsight.syntax import variables
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.navigation import assigned_value, statement_of
from gradsight.syntax.outline import statements
from gradsight.syntax.per_file import once_per_file

_CONVERSIONS = ("to", "cuda", "float", "long", "view", "reshape", "squeeze", "unsqueeze", "flatten")


def beside(at: Moment, other: Moment) -> Site:
    """The statement or call that leads to `at`, in the innermost function that leads to both moments."""
    way = (*at.callers, at.site)
    shared = 0
    while shared < min(len(at.callers), len(other.callers)) and way[shared] == other.callers[shared]:
        shared += 1
    return way[shared]


def is_passed_in(code: Site) -> bool:
    """Whether the variables in `code` all come from parameters of its function, as the caller gave them."""
    scope = code.scope
    if not isinstance(scope, ast.FunctionDef):
        return False
    spec = scope.args
    parameters = {parameter.arg for parameter in (*spec.posonlyargs, *spec.args, *spec.kwonlyargs)}
    todo, seen = [code.node], set[str]()
    while todo:
        for node in ast.walk(todo.pop()):
            if not isinstance(node, ast.Name) or isinstance(code.file.parents[node], ast.Attribute):
                continue
            if node.id not in seen:
                seen.add(node.id)
                written = (code.at(use.node) for use in variables.accesses(code.at(node)) if not use.reads)
                values = [assigned_value(statement_of(each)) for each in written]
                if bool(values) == (node.id in parameters) or not all(values):
                    return False
                todo += [value.node for value in values if value]
    return bool(seen & parameters)


def uncalled(near: Site, method: str) -> Site | None:
    """A statement such as `optimizer.step`, which has no effect, in the function of `near`."""
    scope = near.scope
    found = (near.at(node) for node in _bare_attributes(near.file, scope) if node.attr == method)
    own = (site for site in found if site.scope is scope)
    return min(own, key=lambda site: len(list(site.file.ancestors(site.node))), default=None)


@once_per_file
def _bare_attributes(file: SourceFile, scope: ast.AST) -> list[ast.Attribute]:
    values = (node.value for node in statements(scope, nested=True) if isinstance(node, ast.Expr))
    return [value for value in values if isinstance(value, ast.Attribute)]


def comes_from_loop(code: Site, loop: Site) -> bool:
    """Whether `code` is an item of that `for` loop, or a part or a converted copy of one."""
    targets = set(ast.walk(loop.node.target)) if isinstance(loop.node, ast.For) else set()
    todo, seen, is_item = [code.node], set[str](), False
    while todo:
        node = todo.pop()
        if isinstance(node, ast.Tuple):
            todo += node.elts
        elif isinstance(node, ast.Subscript):
            todo.append(node.value)
        elif (
            isinstance(node, ast.Call)
            and isinstance(node.func, ast.Attribute)
            and node.func.attr in _CONVERSIONS
        ):
            todo.append(node.func.value)
        elif not isinstance(node, ast.Name):
            return False
        elif node.id not in seen:
            seen.add(node.id)
            written = [access.node for access in variables.accesses(code.at(node)) if not access.reads]
            values = [assigned_value(statement_of(code.at(each))) for each in written if each not in targets]
            if not written or not all(values):
                return False
            is_item |= not targets.isdisjoint(written)
            todo += [value.node for value in values if value]
    return is_item

"""What a piece of code refers to and stores, from one pass over its syntax tree."""

from __future__ import annotations

import ast
import re
import sys
from collections.abc import Iterable
from typing import NamedTuple

from gradsight.syntax.files import FunctionNode, targets_of
from gradsight.syntax.folding import FoldedFunction, header
from gradsight.syntax.outline import statements

ANY_ATTRIBUTE = "*"  # called by a name that is computed, as in `getattr(self, name)()`
ANY_MODULE = "*"
_IMPORTERS = frozenset({"import_module", "__import__"})
_DOTTED = re.compile(r"[A-Za-z_][\w.:]{0,200}")
_LEAVES = frozenset({ast.Load, ast.Store, ast.Del, str, int, bool, type(None)})


class Facts(NamedTuple):
    """What some code refers to and stores, including its nested functions and its annotations.

    Each field is sorted. Sets would take five times the memory, and a project has thousands of these.
    """

    references: tuple[str, ...] = ()  # dotted names that are read: `np.random.rand`, `helper`
    attributes: tuple[str, ...] = ()  # read on anything: `step` in `self.optimizers[0].step()`
    stores: tuple[str, ...] = ()  # attributes that are assigned
    functions: tuple[str, ...] = ()  # that it defines
    modules: tuple[str, ...] = ()  # imported by string; `f"models.{name}"` gives "models.*"
    texts: tuple[str, ...] = ()  # the strings that could name a module, such as "nets.small"


def facts_of(nodes: Iterable[ast.AST], outer_names: frozenset[str] | None = None) -> Facts:
    """With `outer_names`, a name that the code binds is taken as local unless it is one of those."""
    references: set[str] = set()
    attributes: set[str] = set()
    stores: set[str] = set()
    bound: set[str] = set()
    functions: set[str] = set()
    texts: set[str] = set()
    calls: list[ast.Call] = []
    fetched: list[ast.Assign] = []
    todo = [node for node in nodes if type(node) not in _LEAVES]
    while todo:
        node = todo.pop()
        if type(node) is ast.Name:
            (references if type(node.ctx) is ast.Load else bound).add(node.id)
        elif type(node) is ast.Constant:
            if type(node.value) is str and _DOTTED.fullmatch(node.value):
                texts.add(node.value)
        elif type(node) is ast.Attribute:
            if type(node.ctx) is not ast.Load:
                stores.add(node.attr)
                todo.append(node.value)
                continue
            root, path = _chain(node)
            attributes.update(path)
            if type(root) is ast.Name:
                references.add(".".join([root.id, *path]))
            elif type(root) not in _LEAVES:
                todo.append(root)
        elif type(node) is FoldedFunction:
            functions.add(node.name)
            todo += [*header(node), *node.peek()]
        else:
            if type(node) is ast.arg:
                bound.add(node.arg)
            elif type(node) is ast.FunctionDef:
                functions.add(node.name)
            elif type(node) is ast.Call:
                calls.append(node)
            elif type(node) is ast.Assign and _is_builtin(node.value, "getattr"):
                fetched.append(node)
            for part in vars(node).values():
                if type(part) is list:
                    todo += [child for child in part if type(child) not in _LEAVES]
                elif type(part) not in _LEAVES:
                    todo.append(part)
    _add_dynamic(calls, fetched, attributes, stores)
    if outer_names is not None:
        local = bound - outer_names
        references = {dotted for dotted in references if dotted.partition(".")[0] not in local}
    imports = (call for call in calls if call.args and _callee(call) in _IMPORTERS)
    modules = {_module_pattern(call.args[0]) for call in imports}
    found = (references, attributes, stores, functions, modules, texts)
    return Facts(*(tuple(sorted(map(sys.intern, names))) for names in found))


def _callee(call: ast.Call) -> str | None:
    return getattr(call.func, "id", None) or getattr(call.func, "attr", None)


def _module_pattern(name: ast.expr) -> str:
    """`f"models.{name}"` as `models.*`."""
    if isinstance(name, ast.Constant):
        return str(name.value)
    start: ast.expr = name
    while not isinstance(start, ast.Constant):
        if isinstance(start, ast.BinOp):
            start = start.left
        elif isinstance(start, ast.JoinedStr) and start.values:
            start = start.values[0]
        elif (
            isinstance(start, ast.Call)
            and isinstance(start.func, ast.Attribute)
            and _callee(start) == "format"
        ):
            start = start.func.value
        else:
            is_own = getattr(getattr(start, "value", start), "id", "") in ("__name__", "__package__")
            return "." * is_own + ANY_MODULE
    package, dot, _ = str(start.value).partition("{")[0].partition("%")[0].rpartition(".")
    return package + dot + ANY_MODULE


def free_names(function: FunctionNode) -> set[str]:
    """The dotted names that a function's body takes from outside, to read them or to change them."""
    body = function.body if isinstance(function.body, list) else [function.body]
    spec = function.args
    parameters = (*spec.posonlyargs, *spec.args, *spec.kwonlyargs, spec.vararg, spec.kwarg)
    local = {parameter.arg for parameter in parameters if parameter}
    # Only plain assignments count, since a comprehension's variable hides nothing outside it.
    assigned = (target for node in statements(function) for target in targets_of(node))
    names = (node for target in assigned for node in ast.walk(target) if isinstance(node, ast.Name))
    local.update(name.id for name in names if isinstance(name.ctx, ast.Store))
    parts = statements(function, nested=True)
    declared = {name for node in parts if isinstance(node, ast.Global | ast.Nonlocal) for name in node.names}
    local -= declared
    return declared | {name for name in facts_of(body).references if name.partition(".")[0] not in local}


def _chain(node: ast.expr) -> tuple[ast.expr, list[str]]:
    """`f().a.b` as the call and `["a", "b"]`."""
    path = []
    while type(node) is ast.Attribute:
        path.append(node.attr)
        node = node.value
    return node, path[::-1]


def _is_builtin(node: ast.expr, name: str) -> bool:
    return isinstance(node, ast.Call) and getattr(node.func, "id", "") == name and len(node.args) > 1


def _add_dynamic(
    calls: list[ast.Call], fetched: list[ast.Assign], attributes: set[str], stores: set[str]
) -> None:
    """Add the attributes that `getattr` and `setattr` name. A computed name counts only if it is called."""
    for call in calls:
        for builtin, names in (("getattr", attributes), ("setattr", stores)):
            if _is_builtin(call, builtin) and isinstance(name := call.args[1], ast.Constant):
                names.add(str(name.value))
    callees = set(map(_callee, calls))
    called = [call.func for call in calls if _is_builtin(call.func, "getattr")]
    for assignment in fetched:
        if any((getattr(t, "id", "") or getattr(t, "attr", "")) in callees for t in assignment.targets):
            called.append(assignment.value)
    if any(isinstance(fetch, ast.Call) and not isinstance(fetch.args[1], ast.Constant) for fetch in called):
        attributes.add(ANY_ATTRIBUTE)

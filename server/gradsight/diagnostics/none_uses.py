"""What Python or PyTorch does with a `.grad` that is None, by the code around the read."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from itertools import takewhile
from typing import NamedTuple

from gradsight.diagnostics.imported import comes_from
from gradsight.libraries.unknown_calls import LOGGING_METHODS
from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name, siblings, statement_of
from gradsight.syntax.per_file import own_nodes_in

MAX_HOPS = 4  # variables, calls and returns through which the None is followed
_LISTING = ("cat", "stack")
_NOT_FOR_TENSORS_ONLY = ("is_tensor", "save", "typename")
_TESTS = ast.Compare | ast.BoolOp | ast.If | ast.IfExp | ast.While | ast.Assert | ast.comprehension
_CONDITIONAL = ast.If | ast.IfExp | ast.BoolOp | ast.Try | ast.While


class NoneUse(NamedTuple):
    site: Site
    error: str = ""  # a part of the message; empty where the None is only stored or shown
    is_handed_on: bool = False  # it goes to code that is not followed, which may handle a None


def use_of(code: Site, callers: tuple[Site, ...], hops: int = 0) -> NoneUse | None:
    """How the None that `code` gives is used. Returns None if the program tests for it."""
    node, parents = code.node, code.file.parents
    parent = parents[node]
    if isinstance(parent, ast.Attribute):
        return NoneUse(code, f"'NoneType' object has no attribute '{parent.attr}'")
    if isinstance(parent, ast.Subscript) and parent.value is node:
        is_read = isinstance(parent.ctx, ast.Load)
        wording = "is not subscriptable" if is_read else "does not support item assignment"
        return NoneUse(code, f"'NoneType' object {wording}")
    if isinstance(parent, ast.BinOp | ast.AugAssign):
        is_text = isinstance(parent.op, ast.Mod)
        return NoneUse(code, "" if is_text else "unsupported operand type(s)")
    if isinstance(parent, ast.UnaryOp) and not isinstance(parent.op, ast.Not):
        return NoneUse(code, "bad operand type for unary")
    if isinstance(parent, ast.FormattedValue):
        return NoneUse(code, "unsupported format string" if parent.format_spec else "")
    if isinstance(parent, ast.Call):
        return _as_argument(code, code.at(parent), callers, hops)
    if isinstance(parent, ast.Return) and callers and hops < MAX_HOPS:
        if callee_name(callers[-1].node) == getattr(code.scope, "name", None):
            return use_of(callers[-1], callers[:-1], hops + 1)
    if isinstance(parent, ast.List | ast.ListComp | ast.Tuple):
        user = parents[parent]
        if (
            isinstance(user, ast.Call)
            and callee_name(user) in _LISTING
            and comes_from(code.at(user), ("torch",))
        ):
            return NoneUse(code, "NoneType")
    if isinstance(parent, ast.Assign) and isinstance(parent.targets[0], ast.Name) and hops < MAX_HOPS:
        target = code.at(parent.targets[0])
        found = variables.accesses(target)
        start = next((i for i, access in enumerate(found) if access.node is target.node), len(found))
        return _of_variable(target, found[start + 1 :], siblings(statement_of(target)), callers, hops + 1)
    if _is_tested(code) or _tests_for_none(code):
        return None
    return NoneUse(code, is_handed_on=not isinstance(parent, ast.Assign))


def _tests_for_none(code: Site) -> bool:
    """Whether its scope does so anywhere."""
    tests = own_nodes_in(code.file, code.scope, ast.Compare)
    return any(isinstance(test.ops[0], ast.Is | ast.IsNot) for test in tests)


def _as_argument(code: Site, call: Site, callers: tuple[Site, ...], hops: int) -> NoneUse | None:
    name, node = callee_name(call.node), call.node
    if not isinstance(node, ast.Call) or name in ("isinstance", "type", "hasattr", "getattr"):
        return None
    if name == "append" or name in LOGGING_METHODS:
        return None if name == "append" and _tests_for_none(code) else NoneUse(code)
    if comes_from(call, ("torch",)):
        is_input = node.args[0] is code.node and name not in _NOT_FOR_TENSORS_ONLY
        return NoneUse(code, "NoneType") if is_input else None
    if name in ("add_", "sub_", "copy_"):
        return NoneUse(code, "NoneType")
    if hops < MAX_HOPS and (parameter := _parameter_for(code, node)):
        function = code.file.parents[code.file.parents[parameter.node]]
        body = getattr(function, "body", [])
        return _of_variable(parameter, variables.accesses(parameter), body, (*callers, call), hops + 1)
    return NoneUse(code, is_handed_on=True)


def _parameter_for(given: Site, call: ast.Call) -> Site | None:
    """The parameter that receives `given`, if the callee is a plain function of the same file."""
    name = getattr(call.func, "id", None)
    found = [node for node in given.file.tree.body if isinstance(node, ast.FunctionDef) and node.name == name]
    if len(found) != 1 or found[0].decorator_list or any(isinstance(part, ast.Starred) for part in call.args):
        return None
    pairs = zip(call.args, (*found[0].args.posonlyargs, *found[0].args.args), strict=False)
    return next((given.at(parameter) for part, parameter in pairs if part is given.node), None)


def _of_variable(
    variable: Site,
    later: Sequence[variables.Access],
    block: list[ast.stmt],
    callers: tuple[Site, ...],
    hops: int,
) -> NoneUse | None:
    """The first read of the variable that raises, among those that run whenever `block` does."""
    if any(_is_tested(variable.at(access.node)) for access in later):
        return None
    uses = []
    for access in takewhile(lambda access: access.reads, later):
        read = variable.at(access.node)
        around = list(read.file.ancestors(read.node))
        way = around[: next((i + 1 for i, node in enumerate(around) if node in block), 0)]
        if access.is_deferred or not way or any(isinstance(node, _CONDITIONAL) for node in way):
            return NoneUse(read, is_handed_on=True)
        uses.append(use_of(read, callers, hops))
        if uses[-1] is None or uses[-1].error:
            return uses[-1]
    return uses[-1] if uses else NoneUse(variable, is_handed_on=True)


def _is_tested(read: Site) -> bool:
    parent = read.file.parents[read.node]
    return isinstance(parent.op, ast.Not) if isinstance(parent, ast.UnaryOp) else isinstance(parent, _TESTS)

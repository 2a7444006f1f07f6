"""Whether the result of a call goes nowhere, by the syntax.

The tape shows that no backward reached it, but the interpreter may have lost sight of it, or have left out
the branch that uses it. So this follows it through variables, operations, tuples, dicts and returns, and
gives up at anything else.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.domain.trace import Trace
from gradsight.syntax.files import Located, Site
from gradsight.syntax.navigation import assigned, callee_name, receiver, siblings
from gradsight.syntax.variables import accesses, is_local

MAX_STEPS = 400
_METADATA = frozenset({"shape", "size", "dtype", "device", "ndim", "dim"})
_CUTS = frozenset({"detach", "data", "item", "argmax", "argmin", "numpy", "tolist"})
_PASS_ON = ast.BinOp | ast.UnaryOp | ast.IfExp | ast.Starred | ast.keyword | ast.ListComp | ast.GeneratorExp

Keys = tuple[object, ...]  # the indices and dict keys under which the result lies in a value


class Follower:
    def __init__(self, trace: Trace, cuts_lose: bool) -> None:
        self._containers = trace.container_calls  # a Sequential returns only its last layer's result
        self._layer_calls = {call.at.site for call in trace.weights.calls if call.module.cls.site is None}
        self._cuts_lose = cuts_lose  # whether a result that is only detached counts as lost
        self._seen: set[tuple[Site, tuple[Site, ...], Keys]] = set()
        self.returns_to: set[Site] = set()

    def is_lost(self, site: Site, callers: tuple[Site, ...], keys: Keys = ()) -> bool:
        if (site, callers, keys) in self._seen:
            return True
        self._seen.add((site, callers, keys))
        node, parent = site.node, site.file.parents.get(site.node)
        if len(self._seen) > MAX_STEPS:
            return False
        if isinstance(parent, ast.Expr):
            return True
        if isinstance(parent, ast.Return | ast.Lambda):
            return self._is_lost_by_caller(callers, keys)
        if isinstance(parent, ast.AugAssign):
            return self._is_lost_in(site.at(parent.target), callers, ())
        if isinstance(parent, ast.Assign | ast.AnnAssign):
            return all(self._is_lost_in(site.at(target), callers, keys) for target in assigned(parent))
        if isinstance(parent, ast.Attribute) and parent.attr in _METADATA | _CUTS:
            return parent.attr in _METADATA or self._cuts_lose
        if isinstance(parent, ast.Call):
            if callee_name(parent) == "print":
                return True
            # A call whose result is dropped may keep its arguments, unless it is a layer or an `F.` function.
            if isinstance(site.file.parents[parent], ast.Expr):
                return site.at(parent) in self._layer_calls or _is_functional(site.at(parent))
            return self.is_lost(site.at(parent), callers)
        if isinstance(parent, ast.Subscript) and parent.value is node and keys:
            if isinstance(parent.slice, ast.Constant):
                return parent.slice.value != keys[0] or self.is_lost(site.at(parent), callers, keys[1:])
        if isinstance(parent, ast.Tuple | ast.List | ast.Dict):
            key = _key_in(parent, node)
            return self.is_lost(site.at(parent), callers, () if key is None else (key, *keys))
        return isinstance(parent, _PASS_ON | ast.Attribute | ast.Subscript) and self.is_lost(
            site.at(parent), callers
        )

    def _is_lost_by_caller(self, callers: tuple[Site, ...], keys: Keys) -> bool:
        if not callers or not isinstance(callers[-1].node, ast.Call):
            return False
        self.returns_to.add(callers[-1])
        return self.is_lost(callers[-1], callers[:-1], () if callers[-1] in self._containers else keys)

    def _is_lost_in(self, target: Site, callers: tuple[Site, ...], keys: Keys) -> bool:
        node = target.node
        if isinstance(node, ast.Tuple | ast.List):
            is_placed = keys and not any(isinstance(part, ast.Starred) for part in node.elts)
            if is_placed and isinstance(index := keys[0], int) and index < len(node.elts):
                return self._is_lost_in(target.at(node.elts[index]), callers, keys[1:])
            return all(self._is_lost_in(target.at(part), callers, ()) for part in node.elts)
        if not isinstance(node, ast.Name) or not is_local(target):
            return False
        found = accesses(target)
        if any(access.is_deferred or not isinstance(access.node, ast.Name) for access in found):
            return False
        parents = target.file.parents
        reads = {a.node for a in found if a.reads or isinstance(parents[a.node], ast.AugAssign)}
        later = (part for code in _code_after(target, node.id) for part in ast.walk(code))
        return all(self.is_lost(target.at(part), callers, keys) for part in later if part in reads)


def _is_functional(call: Site) -> bool:
    name = getattr(getattr(receiver(call), "node", None), "id", "")
    origins = call.file.outline.imports.get(name, ())
    return any((*origin.module, origin.member)[:3] == ("torch", "nn", "functional") for origin in origins)


def _key_in(literal: ast.Tuple | ast.List | ast.Dict, item: Located) -> object:
    if isinstance(literal, ast.Dict):
        pairs = zip(literal.keys, literal.values, strict=True)
        return next(
            (key.value for key, value in pairs if value is item and isinstance(key, ast.Constant)), None
        )
    is_placed = not any(isinstance(part, ast.Starred) for part in literal.elts)
    return next((index for index, part in enumerate(literal.elts) if part is item and is_placed), None)


def _code_after(target: Site, name: str) -> Iterator[ast.expr | ast.stmt]:
    """The statements that may run before the variable is surely assigned again."""
    scope, may_skip = target.scope, False
    for node in (target.statement, *target.file.ancestors(target.statement)):
        if node is scope:
            return
        if not isinstance(node, ast.stmt):
            continue
        if isinstance(node, ast.For | ast.While) or hasattr(node, "handlers"):
            yield node
        block = siblings(target.at(node))
        for later in block[block.index(node) + 1 :] if block else ():
            yield later
            names = (part for whole in assigned(later) for part in getattr(whole, "elts", [whole]))
            if not may_skip and any(getattr(part, "id", "") == name for part in names):
                return
            may_skip |= any(isinstance(part, ast.Break | ast.Continue) for part in ast.walk(later))

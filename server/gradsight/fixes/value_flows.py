"""Where the numbers of a value go, even under `no_grad`, where the tape shows nothing."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from gradsight.fixes.flows import Flow, Stack, is_plain_call, is_receiver
from gradsight.libraries.unknown_calls import LOGGING_METHODS
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.navigation import assigned, callee_name, receiver, shares_block, statement_of
from gradsight.syntax.variables import accesses

_METADATA = frozenset("shape size numel dim ndim dtype device len".split())


class ValueFlow(Flow):
    """Follows values instead of graphs. To be safe, any call may return or keep any of its arguments."""

    def __init__(self, source: Site, callers: Stack, files: Iterable[SourceFile]) -> None:
        self.operations: dict[ast.AST, Site] = {}  # those that take the value, or something computed from it
        super().__init__([source], callers, files)

    def _users(self, code: Site, stack: Stack) -> Iterator[tuple[Site, Stack]]:
        node, parents = code.node, code.file.parents
        parent = parents[node]
        if isinstance(parent, ast.keyword):
            parent = parents[parent]
        if isinstance(parent, ast.Return | ast.Yield | ast.Lambda):
            yield from self._returned(code, stack)
        elif isinstance(parent, ast.For | ast.comprehension) and parent.iter is node:
            yield from self._bound(code.at(parent.target), stack)
        elif isinstance(parent, ast.Assign | ast.AnnAssign | ast.AugAssign) and parent.value is node:
            for target in [parent.target] if isinstance(parent, ast.AugAssign) else assigned(parent):
                yield from self._bound(code.at(target), stack, isinstance(parent, ast.AugAssign))
        elif (
            isinstance(parent, ast.expr)
            and (callee_name(parent) or getattr(parent, "attr", "")) not in _METADATA
        ):
            user = self.operations[parent] = code.at(parent)
            if isinstance(parent, ast.NamedExpr):
                yield from self._bound(code.at(parent.target), stack)
            elif isinstance(parent, ast.Call) and parent.func is not node and (keeper := _keeper(user)):
                yield from self._bound(keeper, stack, in_place=True)
            yield user, stack

    def _bound(self, target: Site, stack: Stack, in_place: bool = False) -> Iterator[tuple[Site, Stack]]:
        """Skip reads of a newer value: a validation often reuses the variables of the training."""
        reads = super()._bound(target, stack, in_place)
        if not isinstance(target.node, ast.Name):
            return reads
        return ((read, callers) for read, callers in reads if not _has_new_value(read, target))


def _has_new_value(read: Site, target: Site) -> bool:
    """Whether the variable is always reassigned before the loop comes round to the earlier `read`."""
    if read.scope is not target.scope or read.span.start >= target.span.start:
        return False
    around, shared = [read.node, *read.file.ancestors(read.node)], set(target.file.ancestors(target.node))
    loop = next((node for node in around if node in shared and isinstance(node, ast.For | ast.While)), None)
    for access in accesses(target):
        store = target.at(access.node)
        statement, is_whole = store.statement, isinstance(getattr(store.node, "ctx", None), ast.Store)
        if not is_whole or store.span.start >= read.span.start or statement is read.statement:
            continue
        is_inside = loop is None or loop in store.file.ancestors(store.node)
        if isinstance(statement, ast.For):
            comes_first = statement in around
        else:
            comes_first = bool(assigned(statement)) and shares_block(statement_of(store), around)
        if is_inside and comes_first:
            return True
    return False


def _keeper(call: Site) -> Site | None:
    """The object of a method that is called only for its effect, such as a list or a replay buffer."""
    owner = receiver(call)
    if owner is None or not isinstance(call.file.parents[call.node], ast.Expr) or is_receiver(owner):
        return None
    return None if callee_name(call.node) in LOGGING_METHODS or is_plain_call(call) else owner

"""Whether a variable's value may still be read. It errs towards yes, and counts code that no run entered."""

from __future__ import annotations

import ast
from collections.abc import Sequence

from gradsight.syntax.files import Site
from gradsight.syntax.navigation import assigned
from gradsight.syntax.variables import Access, accesses, variable_name

_SIMPLE = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Expr | ast.Return
_REPEATING = ast.ListComp | ast.SetComp | ast.DictComp | ast.GeneratorExp
_BLOCKS = ("body", "orelse", "finalbody")


class Liveness:
    """Where one variable is live. `variable` is a name or a parameter in that variable's scope."""

    def __init__(self, variable: Site) -> None:
        self._file, self._scope, self._name = variable.file, variable.scope, variable_name(variable)
        found = accesses(variable)
        self.mentions = [access.node for access in found]
        uses = [access for access in found if self._is_use(access.node)]
        self.is_captured = any(self._runs_later(access) for access in uses)
        self._uses = [access.node for access in uses]
        self._around_uses = {node for use in self._uses for node in (use, *self._file.ancestors(use))}

    def _is_use(self, node: ast.expr) -> bool:
        is_target = isinstance(getattr(node, "ctx", None), ast.Store)
        return not is_target or isinstance(self._file.parents[node], ast.AugAssign)

    def _runs_later(self, access: Access) -> bool:
        return access.is_deferred or any(isinstance(n, ast.GeneratorExp) for n in self._around(access.node))

    def _around(self, node: ast.AST) -> list[ast.AST]:
        ancestors = list(self._file.ancestors(node))
        return ancestors[: ancestors.index(self._scope)]

    def outlives(self, running: Site) -> bool:
        """Whether the value may be read once `running`, an expression of this scope, has got its operands."""
        statement, around = running.statement, self._around(running.node)
        own = set(ast.walk(running.node))
        if self.is_captured or isinstance(self._scope, ast.Lambda):
            return True
        if any(use not in own and statement in self._file.ancestors(use) for use in self._uses):
            return True
        repeats = isinstance(statement, ast.While) or any(isinstance(node, _REPEATING) for node in around)
        if repeats and statement in self._around_uses:
            return True
        # An exception may skip an assignment, and a handler or a context manager may then let the code go on.
        may_skip = any(hasattr(n, "handlers") or isinstance(n, ast.With | ast.AsyncWith) for n in around)
        if not may_skip and (self._rebinds(statement) or isinstance(statement, ast.Return)):
            return False
        return self._is_read_after(statement, may_skip)

    def is_rebound_to(self, running: Site) -> bool:
        """As in `x = f(x)`, where nothing runs between the call and the assignment."""
        statement = running.statement
        return getattr(statement, "value", None) is running.node and self._rebinds(statement)

    def _rebinds(self, statement: ast.stmt) -> bool:
        targets = [statement.target] if isinstance(statement, ast.For) else assigned(statement)
        names = (part for target in targets for part in getattr(target, "elts", [target]))
        return any(isinstance(part, ast.Name) and part.id == self._name for part in names)

    def _is_read_after(self, statement: ast.stmt, may_skip: bool) -> bool:
        inner: ast.AST = statement
        for outer in (*self._around(statement), self._scope):
            block = next((b for name in _BLOCKS if inner in (b := getattr(outer, name, ()))), None)
            rest = block[block.index(inner) + 1 :] if block else []
            if outer is self._scope and self._around_uses.isdisjoint(rest):
                return False
            if may_skip and any(node in self._around_uses for node in rest):
                return True
            if not may_skip and (is_read := self._is_read_first(rest)) is not None:
                return is_read
            may_skip |= any(map(_jumps, rest))
            later = (*getattr(outer, "handlers", ()), *getattr(outer, "finalbody", ()))
            if not isinstance(outer, ast.If) and block is not getattr(outer, "orelse", None):
                later += tuple(getattr(outer, "orelse", ()))
            if any(node in self._around_uses for node in later) or self._is_read_in_next_pass(outer):
                return True
            inner = outer
        return False

    def _is_read_in_next_pass(self, loop: ast.AST) -> bool:
        if isinstance(loop, ast.While) and loop.test in self._around_uses:
            return True
        if not isinstance(loop, ast.While | ast.For | ast.AsyncFor) or self._rebinds(loop):
            return False
        return bool(self._is_read_first(loop.body))

    def _is_read_first(self, block: Sequence[ast.stmt]) -> bool | None:
        """True if the block may read the value, False if it surely replaces it first, and else None."""
        may_skip = False
        for statement in block:
            found = self._of_statement(statement)
            if found or (found is False and not may_skip):
                return found
            if found is False:
                return None
            may_skip |= _jumps(statement)
        return None

    def _of_statement(self, node: ast.stmt) -> bool | None:
        if isinstance(node, ast.With) and self._around_uses.isdisjoint(node.items):
            return self._is_read_first(node.body) or None  # it may swallow an exception
        if isinstance(node, ast.If) and node.test not in self._around_uses:
            sides = [self._is_read_first(node.body), self._is_read_first(node.orelse)]
            return True if True in sides else False if sides == [False, False] else None
        if isinstance(node, ast.For) and self._around_uses.isdisjoint((node.iter, node.target, *node.orelse)):
            return (not self._rebinds(node) and self._is_read_first(node.body)) or None
        if node in self._around_uses:
            return True
        return False if isinstance(node, _SIMPLE) and self._rebinds(node) else None


def _jumps(statement: ast.stmt) -> bool:
    return any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(statement))

"""Who can see a tensor's memory. It runs only in the trial of a fix.

The interpreter forgets aliases freely, which at worst misses a bug. Calling a fix safe needs the opposite, so
here any use counts as an escape unless it is known not to be one. Memory is followed only if an operation in
sight made it, and only through variables, followed calls and views. It escapes once it is put into a
container, an attribute or unknown code.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.replacements import Allocation, Holder
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    Bound,
    Const,
    Dict,
    External,
    Function,
    Scope,
    Seq,
    Slice,
    Unknown,
    Value,
    is_number,
)
from gradsight.syntax.files import FunctionNode, Site

if TYPE_CHECKING:
    from gradsight.interp.state import Frame, Interpreter

# A value in one of these statements does not escape: it is assigned, returned, tested or dropped.
_PLAIN_STATEMENTS = ast.Assign | ast.AnnAssign | ast.AugAssign | ast.Return | ast.Expr
_TESTS = ast.If | ast.While | ast.Assert
_TRANSPARENT = ast.keyword | ast.Starred | ast.FormattedValue
_PLAIN_DECORATORS = ("staticmethod", "classmethod")
_PLAIN_KINDS = ("int", "float", "str", "object")  # "object" is a device, a dtype or a `grad_fn`


def allocations_of(tensor: Tensor | None) -> tuple[Allocation, ...]:
    """The allocations that the tensor's memory may be. Empty if it comes from out of sight."""
    return (tensor.storage.data_of or tensor).storage.allocations if tensor else ()


def _parts(values: Iterable[Value], seen: set[Value] | None = None) -> Iterator[Value]:
    """The values, with their options, items and bound arguments. Attributes have escaped already."""
    seen = set() if seen is None else seen
    for value in values:
        for _, option in options(value):
            if option not in seen:
                seen.add(option)
                yield option
                yield from _parts(_held(option), seen)


def _held(value: Value) -> Sequence[Value]:
    if isinstance(value, Seq):
        return value.values
    if isinstance(value, Slice):
        return value.start, value.stop, value.step
    return (*value.args, *(value.kwargs or {}).values()) if isinstance(value, Bound) else ()


def _allocations(values: Iterable[Value]) -> list[Allocation]:
    return [each for part in _parts(values) for each in allocations_of(tensor_behind(part))]


class EscapeAnalysis:
    def __init__(self, run: Interpreter) -> None:
        self._run = run
        self.evaluated: set[ast.AST] = set()
        self._operands: dict[tuple[Frame, ast.AST], list[Value]] = {}  # of unfinished expressions
        self._followed: dict[tuple[Frame | None, ast.AST], set[Value]] = {}  # operands known not to escape
        self._wrapped: set[Function] = set()  # functions wrapped by a call, as in `functools.cache(function)`

    def allocate(self, tensor: Tensor) -> None:
        tensor.storage.allocations = (Allocation(mode_switched_at=self._run.modes.grad_switched_at),)

    def may_alias(self, result: Tensor, source: Tensor) -> None:
        """For an operation that gives back its operand if there is nothing to do, as `.to()` does."""
        result.storage.allocations = allocations_of(source)

    def escape(self, values: Iterable[Value], site: Site | None = None) -> None:
        for allocation in _allocations(values):
            allocation.escaped_at = allocation.escaped_at or site or self._run.here
            self._note_sharing(allocation, site or self._run.here)

    def _note_sharing(self, allocation: Allocation, site: Site) -> None:
        if self._run.loop is not None:
            allocation.shared_in_loop[site] = None

    def only_read(self, values: Iterable[Value]) -> None:
        """The running call keeps none of these."""
        self._followed.setdefault((self._run.frame, self._run.here.node), set()).update(values)

    def operands(self, node: ast.AST) -> list[Value]:
        """The operands of `node` that are evaluated so far. For a method call, the first is the receiver."""
        return self._operands.get((self._run.frame, node), [])

    def note_value(self, node: ast.expr, value: Value) -> None:
        run = self._run
        site, frame = run.site(node), run.frame
        self.evaluated.add(node)
        given, followed = self._operands.pop((frame, node), []), self._followed.pop((frame, node), set())
        parent = site.file.parents.get(node)
        while isinstance(parent, _TRANSPARENT):
            parent = site.file.parents[parent]
        if isinstance(node, ast.Attribute) and isinstance(parent, ast.Call) and parent.func is node:
            self._operands[frame, parent] = given
            return
        if isinstance(node, ast.Call) and isinstance(value, Function) and value in given:
            self._wrapped.add(value)
        self._note_operation(site, [each for each in given if each not in followed], value)
        if isinstance(parent, ast.Return | ast.Lambda):
            self._note_return(site.at(parent), value)
        elif isinstance(parent, ast.expr) and not isinstance(parent, ast.NamedExpr):
            self._operands.setdefault((frame, parent), []).append(value)
        elif not isinstance(parent, _PLAIN_STATEMENTS | _TESTS):
            self.escape([value], site)

    def note_update(self, statement: Site, target: Value, operand: Value, result: Value) -> None:
        """For `target += operand`."""
        if not all(tensor_behind(option) or is_number(option) for _, option in options(target)):
            self.escape([operand], statement)
        self._note_operation(statement, [target, operand], result)

    def _note_operation(self, site: Site, given: list[Value], result: Value) -> None:
        """Operands escape unless the whole result is in sight. A call that gives None may keep them."""
        if not _allocations(given):
            return
        is_method = isinstance(site.node, ast.Call) and isinstance(site.node.func, ast.Attribute)
        is_for_container = is_method and any(isinstance(part, Seq | Dict) for _, part in options(given[0]))
        may_hide = any(isinstance(part, Seq) for part in _parts(given))
        storages = {tensor.storage for part in _parts(given) if (tensor := tensor_behind(part))}

        def is_in_sight(part: Value) -> bool:
            if tensor := tensor_behind(part):
                return bool(allocations_of(tensor)) or tensor.storage in storages
            if isinstance(part, Seq):
                return part.gap is None or not may_hide
            if isinstance(part, Unknown):
                return part.kind in _PLAIN_KINDS
            if isinstance(part, Const):
                return part.value is not None or not isinstance(site.node, ast.Call)
            return isinstance(part, Slice | External)

        is_display = isinstance(site.node, ast.Tuple | ast.List) and getattr(result, "gap", True) is None
        if is_for_container or not (is_display or all(map(is_in_sight, _parts([result])))):
            self.escape(given, site)

    def _note_return(self, statement: Site, value: Value) -> None:
        function = self._run.frame.function
        if function is not None and self._is_wrapped(function):
            self.escape([value], function.definition)  # a cache may keep it
        for allocation in _allocations([value]):
            allocation.returned_by[statement] = None

    def note_binding(self, target: Site, value: Value, scope: Scope, is_parameter: bool = False) -> None:
        self.evaluated.add(target.node)
        frame = self._run.frame
        for _, option in options(value):
            if tensor := tensor_behind(option):
                for allocation in allocations_of(tensor):
                    self._note_sharing(allocation, target)
                    allocation.holders.append(
                        Holder(
                            target, option, scope, frame, frame.function, scope is frame.scope, is_parameter
                        )
                    )
            else:
                self.escape([option], target)

    def note_call(self, frame: Frame) -> None:
        """`frame` has just been entered, with its arguments bound."""
        assert frame.function is not None
        function = frame.function
        handed = self._followed.setdefault((frame.caller, frame.callers[-1].node), set())
        for name, value in frame.scope.names.items():
            handed.update((value, *(option for _, option in options(value))))
            if self._is_wrapped(function):
                self.escape([value], function.definition)
            elif _allocations([value]):
                self.note_binding(_parameter(function.definition, str(name)), value, frame.scope, True)

    def _is_wrapped(self, function: Function) -> bool:
        names = (getattr(node, "id", "") for node in getattr(function.node, "decorator_list", ()))
        return function in self._wrapped or any(name not in _PLAIN_DECORATORS for name in names)


def _parameter(function: Site, name: str) -> Site:
    assert isinstance(function.node, FunctionNode)
    parameters = (node for node in ast.iter_child_nodes(function.node.args) if isinstance(node, ast.arg))
    return function.at(next(node for node in parameters if node.arg == name))

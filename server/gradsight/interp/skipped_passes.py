"""Marking the facts about tensors that a loop's skipped passes might have changed."""

from __future__ import annotations

import ast
from collections.abc import Hashable
from functools import lru_cache

from gradsight.domain import caveats, shapes
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.sightings import StaleFacts
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Choice, Const, Instance, Seq, Unknown, Value, integer
from gradsight.interp.state import Change, Interpreter
from gradsight.syntax.variables import stored_names

MAX_ITEMS = 4  # of a list that a loop carries, such as a cache of keys and values
_NAMES_MADE = ("names made",)  # a key among the attributes of an object

Changes = dict[Hashable, Change]


def changes_since(run: Interpreter, start: int) -> Changes:
    """The first change to each variable or container since `start`, which holds its original value."""
    found: Changes = {}
    for change in run.changes[start:]:
        found.setdefault((id(change[0]), change[1]) if isinstance(change, tuple) else change, change)
    return found


def note(run: Interpreter, loop: ast.AST, changes: Changes, since: int | None) -> None:
    """Record what a loop's skipped passes may change. `changes` are those of the last pass that ran.

    If that was the only pass, it began at `since`. If two ran, they already show what varies inside the loop,
    and only its results are in doubt.
    """
    changing = 0
    for change in changes.values():
        if not isinstance(change, tuple):
            continue
        table, key, old = change
        if old is None or (new := table.get(key)) is None or new is old:
            continue
        if isinstance(loop, ast.While) and None not in (counts := {integer(old), integer(new)}):
            changing |= caveats.SIZES if len(counts) > 1 else 0
        earlier = [_facts(run, tensor) for tensor in _tensors(run, old)]
        for tensor in _tensors(run, new) if earlier else ():
            differences = _differences(run, earlier, tensor)
            changing, tensor.caveats = changing | differences, tensor.caveats | differences
    if since is not None and (changing := changing | (caveats.SIZES if _slices_by_pass(loop) else 0)):
        run.trace.sightings.stale.append(StaleFacts(run.entry, since, changing))


def note_made_name(run: Interpreter, owner: Instance) -> None:
    """Count the attributes that a loop sets under computed names. Skipping passes makes the count unknown."""
    if run.loop is not None and not lacks_attributes(owner):
        owner.attributes.setdefault(_NAMES_MADE, Const(0))
        run.store(owner.attributes, _NAMES_MADE, Const(len(owner.attributes)), owner.born)


def lacks_attributes(owner: Instance) -> bool:
    """Whether skipped passes of a loop would have given the object more attributes."""
    count = owner.attributes.get(_NAMES_MADE)
    return count is not None and any(isinstance(option, Unknown) for _, option in options(count))


def doubt(value: Value, since: int, depth: int = 0) -> None:
    """Drop the proven shape of tensors made after `since`: skipped code may have replaced them."""
    if tensor := tensor_behind(value):
        if tensor.serial >= since and not tensor.is_parameter:
            tensor.proven_shape = shapes.ANY
    elif type(value) is Choice:
        for _, option in value.options:
            doubt(option, since, depth)
    elif type(value) is Seq and value.kind == "tuple" and depth < 2:
        for _, item in value.items:
            doubt(item, since, depth + 1)


def doubt_carried(run: Interpreter, loop: ast.AST, changes: Changes, since: int) -> None:
    """Doubt the variables that a loop's skipped passes would have reassigned. The loop began at `since`."""
    names = run.frame.scope.names
    for change in changes.values():
        if not isinstance(change, tuple):
            continue
        table, key, old = change
        new = table.get(key)
        if isinstance(new, Unknown) and new.kind == "array" and isinstance(old, Unknown):
            new.shape = shapes.common(old.shape, new.shape)
        elif new is not None and type(new) is not Const:
            doubt(new, since)
            if isinstance(new, Tensor) and isinstance(old, Tensor) and new.exact_dtype != old.exact_dtype:
                new.caveats |= caveats.UNPROVEN_DTYPE
    for name in _assigned(loop):
        if name in names and (id(names), name) not in changes:
            doubt(names[name], 0)  # only a skipped pass may take the branch that assigns it


def doubt_picked(run: Interpreter, loop: ast.AST, since: int) -> None:
    """Doubt the variables that are assigned under an `if`. Each may really come from another pass."""
    names = run.frame.scope.names
    for name in _assigned_under_if(loop) & names.keys():
        doubt(names[name], since)


@lru_cache(maxsize=64)
def _assigned_under_if(loop: ast.AST) -> frozenset[str]:
    return frozenset().union(*(_assigned(node) for node in ast.walk(loop) if isinstance(node, ast.If)))


@lru_cache(maxsize=64)
def _assigned(loop: ast.AST) -> frozenset[str]:
    return frozenset(stored_names(ast.walk(loop)))


@lru_cache(maxsize=64)
def _slices_by_pass(loop: ast.AST) -> bool:
    """Whether it has a slice such as `[:t]`, for a variable `t` of the loop."""
    if not isinstance(loop, ast.For):
        return False
    bounds = (node for node in ast.walk(loop) if isinstance(node, ast.Slice))
    return any(_variables(loop.target) & _variables(bound) for bound in bounds)


def _variables(tree: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}


def _tensors(run: Interpreter, value: Value, depth: int = 0) -> list[Tensor]:
    found = []
    for _, option in options(value, run.pc):
        if tensor := tensor_behind(option):
            found.append(tensor)
        elif type(option) is Seq and depth < 2:
            for _, item in option.items[:MAX_ITEMS]:
                found += _tensors(run, item, depth + 1)
    return found


def _differences(run: Interpreter, earlier: list[dict[int, object]], tensor: Tensor) -> int:
    """The caveats for the facts in which `tensor` differs from all the tensors that it replaces."""
    if (own := _facts(run, tensor)) in earlier:
        return 0
    return sum(caveat for caveat, fact in own.items() if all(fact != facts[caveat] for facts in earlier))


def _facts(run: Interpreter, tensor: Tensor) -> dict[int, object]:
    return {
        caveats.RANK: shapes.rank(tensor.shape),
        caveats.SIZES: [dim if isinstance(dim, int) else None for dim in tensor.shape],
        caveats.DTYPE: tensor.exact_dtype,
        caveats.GRAD: bool(tensor.grad & run.pc),
    }

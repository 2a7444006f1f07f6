"""Writing down recipes and names. The callers do so only where `run.watched` is set."""

from __future__ import annotations

import ast
from collections.abc import Iterable

from gradsight.domain.applications import Loaded
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import TRUE
from gradsight.domain.recipes import Name, Operand, Recipe
from gradsight.domain.shapes import Dim
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Choice, Const, Seq, Unknown, Value, constant, integer
from gradsight.interp.state import Interpreter, snapshot

MAX_NAMES = 6  # of one value
_NAMED = frozenset({Tensor, Unknown, Choice})
SCALING = {"mul": "mul", "multiply": "mul", "div": "div", "divide": "div", "true_divide": "div"}


def operand(value: Value) -> Operand:
    return tuple.__new__(Operand, (value, snapshot(value), TRUE))  # faster than `Operand(...)`


def note_recipe(
    run: Interpreter,
    operation: str,
    operands: Iterable[Operand],
    result: Value,
    option: Value | None = None,
    is_loss: bool = False,
    in_place: bool = False,
) -> None:
    recipes, made, callers = run.trace.recipes, operand(result), run.frame.callers
    operation, given = SCALING.get(operation, operation), tuple(operands)
    recipes.made[made.state] = Recipe(
        operation, run.here, callers, run.pc, given, made, option, is_loss, in_place
    )
    if operation in SCALING:
        recipes.factors.setdefault((run.here, callers), []).append(given)


def note_arithmetic(run: Interpreter, name: str, operands: tuple[Value, ...], result: Value) -> None:
    """Record arithmetic on plain numbers that count loop passes or were read out of the graph."""
    counted = run.trace.recipes.counted
    if isinstance(result, Const):
        if not counted.isdisjoint(operands):
            counted.add(result)
    elif isinstance(result, Unknown) and result.cut and result.tensor is None:
        note_recipe(run, "div" if name == "truediv" else name, map(operand, operands), result)


def note_counter(run: Interpreter, value: Value) -> None:
    """Mark a loop counter. If a costly loop runs only once, its counter would look like a constant."""
    counter = value.items[0][1] if type(value) is Seq and value.kind == "tuple" and value.items else value
    if integer(counter) is not None:
        run.trace.recipes.counted.add(counter)


def note_batch(run: Interpreter, value: Value, size: Dim = None, has_own_collation: bool = False) -> None:
    loaded = Loaded(value, size, has_own_collation)
    run.trace.applications.batches.setdefault((run.here, run.frame.callers), loaded)


def note_overwrite(run: Interpreter, value: Value) -> None:
    if (before := operand(value)).seen:
        run.trace.recipes.overwritten[before.state] = before.seen


def note_name(run: Interpreter, target: ast.expr, value: Value, key: Value | None = None) -> None:
    if type(value) not in _NAMED:
        return
    text = constant(key) if key else getattr(target, "id", None) or getattr(target, "attr", None)
    if not isinstance(text, str):
        return
    for _, option in options(value, run.pc):
        if tensor_behind(option) or (type(option) is Unknown and option.cut):
            names = run.trace.recipes.names.setdefault(operand(option).state, [])
            if len(names) < MAX_NAMES:
                names.append(Name(text, run.site(target), key is not None))

"""`with` statements."""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsight.domain.choices import options
from gradsight.domain.guards import ASSUMED, FALSE, UNSURE
from gradsight.domain.values import NONE, Class, Instance, Unknown, Value
from gradsight.interp.core import calls, expressions, iteration, statements
from gradsight.interp.state import Interpreter

CATCHING = Class("context that catches")


def exec_with(run: Interpreter, node: ast.With, index: int = 0) -> None:
    if index == len(node.items):
        statements.exec_block(run, node.body)
        return
    item = node.items[index]

    def body(entered: Value) -> None:
        if item.optional_vars is not None:
            statements.assign(run, item.optional_vars, entered)
        exec_with(run, node, index + 1)

    manager = expressions.evaluate(run, item.context_expr)
    run.at(item.context_expr)
    within(run, manager, body)


def within(run: Interpreter, manager: Value, body: Callable[[Value], None]) -> None:
    """Run `body` inside a context manager."""
    if any(isinstance(option, iteration.Generator) for _, option in options(manager, run.pc)):
        run.each(manager, lambda option: _around(run, option, body))
    else:
        _around(run, manager, body)


def _around(run: Interpreter, manager: Value, body: Callable[[Value], None]) -> Value:
    if isinstance(manager, iteration.Generator):
        yielded: list[Value] = []

        def at_yield(value: Value) -> None:
            yielded.append(value)
            body(value)

        manager.drive(at_yield)
        if not yielded and run.pc:
            body(run.unknown_here())
        return NONE
    before, grad = run.pc, run.modes.grad
    is_modelled = True

    def enter(option: Value) -> Value:
        nonlocal is_modelled
        if _has_protocol(option):
            return calls.call_method(run, option, "__enter__")
        if not isinstance(option, Unknown) or option.kind in ("", "broken"):
            # It may switch grad mode off.
            is_modelled = False
            run.modes.grad &= ~run.pc | (UNSURE if getattr(option, "kind", "") else ASSUMED)
        return option

    def leave(option: Value) -> Value:
        return calls.call_method(run, option, "__exit__", NONE, NONE, NONE) if _has_protocol(option) else NONE

    entered = run.each(manager, enter)
    managers = (option for _, option in options(manager, before))
    if any(isinstance(option, Instance) and option.cls.derives_from(CATCHING) for option in managers):
        _as_try(run, lambda: body(entered))
    else:
        body(entered)
    after, run.pc = run.pc, before  # also the runs that returned or raised leave the block
    run.each(manager, leave)
    if not is_modelled:
        run.modes.grad = grad
    run.pc = after
    return NONE


def _as_try(run: Interpreter, body: Callable[[], None]) -> None:
    """Run `body` as if in a `try` that catches everything: runs that raise go on after the block."""
    outer, run.raised = run.raised, FALSE
    run.try_depth += 1
    body()
    run.try_depth -= 1
    run.pc, run.alive, run.raised = run.pc | run.raised, run.alive | run.raised, outer


def _has_protocol(manager: Value) -> bool:
    return isinstance(manager, Instance) and manager.cls.find("__enter__") is not None

"""Code that reads files, parses names or sets up logging can take any number of steps, and teaches nothing.

Such a call into another file gets few steps. What it spends elsewhere, as on building a model, is free.
In a script with very many options, every other file is treated so, unless it is handed a loss.
"""

from __future__ import annotations

from collections.abc import Callable

from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import KNOWN, TooComplex
from gradsight.domain.values import Call, Function, Instance, Value
from gradsight.interp.state import Interpreter, Patience

PATIENCE = 400


def follow(run: Interpreter, function: Function, call: Call, enter: Callable[[], Value]) -> Value | None:
    """The result of `enter`, or None if the call is not worth following."""
    outer, start = run.patience, run.steps
    if _is_plumbing(run, function, call):
        if function.node in run.tiresome or (outer is not None and start > outer.calls_until):
            return None
        # The outermost call may go on after its callees are cut off, to return the loader that it builds.
        patience = outer or Patience(start + PATIENCE, run.last_step)
        result = _within(run, patience, patience.calls_until + (0 if outer else PATIENCE), function, enter)
        if result is None and function.name == "__init__" and isinstance(made := call.get(0), Instance):
            made.attributes.clear()  # the rest of the constructor may have changed any of them
        return result
    if outer is None:
        return enter()
    last_step, run.last_step, run.patience = run.last_step, outer.last_step_outside, None
    try:
        return enter()
    finally:
        outer.calls_until += run.steps - start
        run.patience, run.last_step = outer, min(last_step + run.steps - start, outer.last_step_outside)


def _within(
    run: Interpreter, patience: Patience, limit: int, function: Function, enter: Callable[[], Value]
) -> Value | None:
    flow, outer, allowance, last_step = run.flow(), run.patience, run.allowance, run.last_step
    start, calls_until = run.steps, patience.calls_until
    run.patience, run.last_step = patience, min(limit, last_step)
    try:
        result = enter()
        if run.pc and not run.try_depth and run.pc is flow.pc & run.alive:
            run.pc, run.alive = flow.pc, flow.alive  # its checks of arguments would only tangle later guards
        return result
    except TooComplex:
        run.resume(flow)
        if run.steps - start > PATIENCE // 2:
            run.tiresome.add(function.node)
        return None
    finally:
        free = patience.calls_until - calls_until if outer else 0
        run.patience, run.allowance = outer, allowance
        run.last_step = min(last_step + free, patience.last_step_outside)


def _is_plumbing(run: Interpreter, function: Function, call: Call) -> bool:
    file = function.scope.file
    is_hurried = run.trace.is_at_defaults and run.entry.function is None
    if file is run.script or not (is_hurried or run.library.is_plumbing(file, function.node)):
        return False
    given = (tensor_behind(option) for value in call.values for _, option in options(value))
    return not any(tensor and (tensor.loss or tensor.grad & KNOWN) for tensor in given)

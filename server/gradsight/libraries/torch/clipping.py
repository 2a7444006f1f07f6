"""Gradient clipping."""

from __future__ import annotations

from functools import partial

from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import TRUE, Guard
from gradsight.domain.shapes import SCALAR
from gradsight.domain.step_events import Clip
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Call, Seq, Value
from gradsight.interp import one_shots
from gradsight.interp.core import iteration
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import function


def total_norm(run: Interpreter) -> Value:
    return Tensor(SCALAR, run.here, dtype="float")


def clip(run: Interpreter, call: Call, is_by_value: bool = False, unscales: bool = False) -> Value:
    given = call.get(0, "parameters") or run.unknown()
    found: dict[Tensor, Guard] = {}
    is_partial = False
    for there, source in options(given, run.pc):
        is_listed = isinstance(source, Seq | iteration.Generator)
        listed = iteration.elements(run, source) if is_listed else Seq("list", [(there, source)])
        is_partial |= listed.gap is not None
        for inner, item in listed.items:
            for guard, option in options(item, there if inner is TRUE else there & inner):
                if tensor := tensor_behind(option):
                    found[tensor] = found[tensor] | guard if tensor in found else guard
                is_partial |= not isinstance(option, Tensor)
    limit, spent = call.get(1, "max_norm", "clip_value"), one_shots.spent(run, given)
    run.emit(Clip(run.moment(), is_by_value, found, is_partial, limit, spent, unscales))
    one_shots.use_up(run, given)
    return total_norm(run)


for _home in ("torch.nn.utils", "torch.nn.utils.clip_grad"):
    function(f"{_home}.clip_grad_norm_", f"{_home}.clip_grad_norm", spreads=False)(clip)
    function(f"{_home}.clip_grad_value_", spreads=False)(partial(clip, is_by_value=True))

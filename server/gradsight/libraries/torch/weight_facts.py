"""Recording what the rules on weights read. See `domain/weights.py`."""

from __future__ import annotations

import ast
from itertools import takewhile

from gradsight.domain.choices import options
from gradsight.domain.guards import Guard
from gradsight.domain.symbols import next_serial
from gradsight.domain.tensors import Snapshot, Tensor
from gradsight.domain.values import NO, Call, Choice, Dict, Instance, Seq, Unknown, Value, constant
from gradsight.domain.weights import Handover, IdleFreeze, ModuleCall, Store
from gradsight.interp.state import Interpreter

FLAG = "requires_grad"
# Torch lets a program set any attribute on a tensor, so these raise nothing.
_LIKE_THE_FLAG = frozenset(
    (
        "require_grad require_grads requires_grads required_grad requires_grad_ require_grad_ requiresGrad "
        "requires_gradient require_gradient requires_gradients requires_gard require_gard reguires_grad"
    ).split()
)
_HOLDERS = frozenset({Instance, Seq, Dict, Choice, Tensor})


def note_assignment(run: Interpreter, owner: Value, name: str, new: Value) -> None:
    facts = run.trace.weights
    if name in _LIKE_THE_FLAG or (name == FLAG and isinstance(owner, Instance | Unknown)):
        if not constant(new, True):
            facts.freezes.append(IdleFreeze(run.moment(), owner, name, next_serial()))
    elif isinstance(owner, Instance) and type(new) in _HOLDERS:
        facts.stores.append(Store(run.moment(), owner, name, new, owner.attributes.get(name), next_serial()))


def note_call(run: Interpreter, module: Instance, call: Call) -> None:
    is_evaluating = any(mode is NO for _, mode in options(module.attributes.get("training", module), run.pc))
    made = ModuleCall(run.moment(), module, run.modes.grad, is_evaluating, len(call.values))
    run.trace.weights.calls.append(made)


def note_parameter(run: Interpreter, parameter: Tensor, data: Tensor) -> None:
    """Record `nn.Parameter(data)`. A `.to()` chained right onto it starts from the device of `data`."""
    run.trace.weights.wrapped[parameter] = data
    if data.device == "cpu" and isinstance(run.here.file.parents.get(run.here.node), ast.Attribute):
        parameter.device = "cpu"


def note_handover(
    run: Interpreter, optimizer: Instance, held: dict[Tensor, Guard], is_partial: bool, is_empty: bool = False
) -> None:
    facts = run.trace.weights
    given = [(guard, Snapshot.of(tensor)) for tensor, guard in held.items()]
    latest = facts.listings[-1].at.site.statement if facts.listings else None
    listings = list(takewhile(lambda each: each.at.site.statement is latest, reversed(facts.listings)))
    facts.handovers.append(
        Handover(
            run.moment(), optimizer, given, is_partial, is_empty, listings, run.try_depth > 0, next_serial()
        )
    )

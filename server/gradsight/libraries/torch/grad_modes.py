"""`no_grad`, `autocast` and their kin, as blocks, decorators and switches."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field, replace
from functools import partial

from gradsight.domain.choices import boolean
from gradsight.domain.guards import FALSE, TRUE, Guard
from gradsight.domain.mode_events import IdleSwitch
from gradsight.domain.tape import Modes
from gradsight.domain.values import NONE, YES, Call, Function, Instance, Native, Value
from gradsight.interp.core import calls, iteration, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import NAMES, define_class, function, method, native
from gradsight.libraries.standard import NULL_CONTEXT
from gradsight.syntax.files import Site

SWITCH = define_class("torch.autograd.grad_mode._DecoratorContextManager")


@dataclass
class _Switch:
    mode: str  # the field of Modes
    value: Guard
    site: Site
    earlier: list[Modes] = field(default_factory=list)


def _turn(run: Interpreter, switch: _Switch | None) -> None:
    if switch is None:  # a subclass of the user's own
        return
    switch.earlier.append(replace(run.modes))
    setattr(run.modes, switch.mode, run.pc.select(switch.value, getattr(run.modes, switch.mode)))
    if switch.mode == "grad":
        run.modes.grad_switched_at = switch.site


def _turn_back(run: Interpreter, switch: _Switch | None) -> None:
    if switch is not None and switch.earlier:
        earlier = switch.earlier.pop()
        setattr(
            run.modes,
            switch.mode,
            run.pc.select(getattr(earlier, switch.mode), getattr(run.modes, switch.mode)),
        )
        run.modes.grad_switched_at = earlier.grad_switched_at


def _make(kind: str, run: Interpreter, call: Call) -> Value:
    first = call.get(0, "mode")
    is_bare_decorator = isinstance(first, Function | Native)
    wanted = TRUE if is_bare_decorator else operators.truth(run, first or YES)
    if kind == "hooks":
        return Instance(SWITCH, run.pc, run.here, state=_Switch("hooked", TRUE, run.here))
    values = {"no_grad": FALSE, "enable_grad": TRUE, "inference_mode": ~wanted, "set_grad_enabled": wanted}
    switch = _Switch("grad", values[kind], run.here)
    made = Instance(SWITCH, run.pc, run.here, state=switch)
    if kind in ("no_grad", "inference_mode") and not is_bare_decorator:
        _note_if_idle(run, ~switch.value)
    if kind == "set_grad_enabled":
        _turn(run, switch)  # it takes effect when it is made
        made.attributes["is_on"] = YES
    return _decorate(run, made, call) if is_bare_decorator else made


def _note_if_idle(run: Interpreter, turns_off: Guard) -> None:
    """Note a `no_grad()` that is never entered: a bare statement, or `with no_grad() and other:`."""
    parents, node = run.here.file.parents, run.here.node
    parent = parents.get(node)
    is_dropped = (
        isinstance(parent, ast.BoolOp) and isinstance(parent.op, ast.And) and node is not parent.values[-1]
    )
    if (is_dropped or isinstance(parent, ast.Expr)) and (idle := turns_off & run.modes.grad & run.pc):
        run.emit(IdleSwitch(run.moment(idle), "and" if is_dropped else "statement"))


def note_volatile(run: Interpreter, flag: Value | None) -> None:
    """Before 0.4, this flag of a tensor did the work of `no_grad`."""
    if flag is not None and (idle := operators.truth(run, flag) & run.modes.grad & run.pc):
        run.emit(IdleSwitch(run.moment(idle), "volatile"))


def autocast(run: Interpreter, enabled: Guard) -> Instance:
    return Instance(SWITCH, run.pc, run.here, state=_Switch("autocast", enabled, run.here))


def _autocast(position: int, run: Interpreter, call: Call) -> Value:
    """`enabled` is at `position`: the forms for one device take no device type."""
    return autocast(run, operators.truth(run, call.get(position, "enabled") or YES))


@method(SWITCH, "__enter__")
def _enter(run: Interpreter, manager: Instance, call: Call) -> Value:
    if not manager.attributes.pop("is_on", None):
        _turn(run, manager.state)
    return NONE


@method(SWITCH, "__exit__")
def _exit(run: Interpreter, manager: Instance, call: Call) -> Value:
    _turn_back(run, manager.state)
    return NONE


@method(SWITCH, "__call__")
def _decorate(run: Interpreter, manager: Instance, call: Call) -> Value:
    if manager.attributes.pop("is_on", None):
        _turn_back(run, manager.state)
    inner = call.get(0) or NONE

    def wrapper(run: Interpreter, later: Call) -> Value:
        _turn(run, manager.state)
        before = run.pc
        result = calls.call_value(run, inner, later)
        if isinstance(result, iteration.Generator):
            result = iteration.elements(run, result)  # its body runs in this mode, its consumer does not
        after, run.pc = run.pc, before
        _turn_back(run, manager.state)
        run.pc = after
        return result

    return Native(getattr(inner, "name", "decorated"), wrapper, spreads=False)


for _kind in ("no_grad", "enable_grad", "inference_mode", "set_grad_enabled"):
    for _home in ("torch", "torch.autograd", "torch.autograd.grad_mode"):
        NAMES[f"{_home}.{_kind}"] = native(_kind, partial(_make, _kind), spreads=False)
for _home in ("torch", "torch.amp", "torch.amp.autocast_mode"):
    NAMES[f"{_home}.autocast"] = native("autocast", partial(_autocast, 2), spreads=False)
for _home in ("torch.cuda.amp", "torch.cpu.amp", "torch.cuda.amp.autocast_mode"):
    NAMES[f"{_home}.autocast"] = native("autocast", partial(_autocast, 0), spreads=False)
for _name in (
    "autograd.detect_anomaly",
    "autograd.set_detect_anomaly",
    "profiler.record_function",
    "cuda.device",
    "cuda.stream",
    "autograd.profiler.record_function",
    "nn.attention.sdpa_kernel",
    "backends.cuda.sdp_kernel",
    "backends.cudnn.flags",
    "random.fork_rng",
):
    NAMES[f"torch.{_name}"] = NULL_CONTEXT
for _name in ("saved_tensors_hooks", "save_on_cpu", "allow_mutation_on_saved_tensors"):
    NAMES[f"torch.autograd.graph.{_name}"] = native(_name, partial(_make, "hooks"), spreads=False)
function("torch.is_grad_enabled")(lambda run, call: boolean(run.settle(run.modes.grad)))

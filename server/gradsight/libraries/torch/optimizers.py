"""Optimizers."""

from __future__ import annotations

from collections import defaultdict
from functools import partial

from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.events import OptimizerMade, Step, Write
from gradsight.domain.guards import FALSE, TRUE, UNSURE, Guard
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import NO, NONE, Call, Const, Dict, Instance, Seq, Value, is_none
from gradsight.interp import one_shots
from gradsight.interp.builtins import containers
from gradsight.interp.core import calls, iteration, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import define_class, does_nothing, field, method, put
from gradsight.libraries.torch import weight_facts
from gradsight.libraries.torch.holdings import holdings
from gradsight.libraries.torch.modules import clear_gradients

OPTIMIZER = define_class("torch.optim.Optimizer")
for _name in (
    "SGD Adam AdamW Adamax Adagrad Adadelta Adafactor ASGD LBFGS Muon NAdam RAdam RMSprop Rprop SparseAdam"
).split():
    define_class(f"torch.optim.{_name}", OPTIMIZER)


def is_optimizer(value: Value | None) -> bool:
    return isinstance(value, Instance) and value.cls.derives_from(OPTIMIZER)


@method(OPTIMIZER, "__init__")
def _init(run: Interpreter, optimizer: Instance, call: Call) -> Value:
    groups = run.each(call.get(0, "params") or run.unknown(), partial(_groups, run))
    put(run, optimizer, "param_groups", groups)
    # A fused step writes the parameters without raising their version.
    optimizer.state = UNSURE if call.more_kwargs else ~operators.truth(run, call.get(None, "fused") or NO)
    made = run.emit(OptimizerMade(run.moment(), optimizer, parameters_of(run, optimizer) or {}))
    if run.watched:
        made.is_partial, made.holdings = _is_partial(groups), holdings(run, {})
    is_empty = isinstance(given := call.get(0, "params"), Seq) and not (given.items or given.gap)
    if not isinstance(given, Tensor):  # torch refuses a lone tensor, and does not take its rows
        weight_facts.note_handover(run, optimizer, made.parameters, _is_partial(groups), is_empty)
    return NONE


def _groups(run: Interpreter, params: Value) -> Seq:
    """An optimizer is given either groups, or the parameters of its one group."""
    groups = containers.copy_of(run, iteration.elements(run, params), "list")
    one_shots.use_up(run, params)
    if not any(isinstance(option, Dict) for item in groups.values for _, option in options(item, run.pc)):
        groups = containers.new_list(run, [containers.new_dict(run, {"params": groups})])
    for group in groups.values:
        _with_hyperparameters(run, group)
    return groups


def _with_hyperparameters(run: Interpreter, group: Value) -> Value:
    for _, option in options(group, run.pc):
        if isinstance(option, Dict):
            option.is_open = True
            if isinstance(alone := option.entries.get(("const", "params")), Tensor):
                containers.set_key(run, option, Const("params"), containers.new_list(run, [alone]))
            elif isinstance(alone, Seq) and alone in run.one_shots:
                one_shots.use_up(run, alone)
                containers.set_key(run, option, Const("params"), containers.copy_of(run, alone, "list"))
    return group


@method(OPTIMIZER, "add_param_group")
def _add_group(run: Interpreter, optimizer: Instance, call: Call) -> Value:
    group = _with_hyperparameters(run, call.get(0, "param_group") or run.unknown())
    calls.call_method(run, field(run, optimizer, "param_groups"), "append", group)
    weight_facts.note_handover(run, optimizer, parameters_of(run, optimizer) or {}, _is_partial(group))
    return NONE


def parameters_of(run: Interpreter, optimizer: Instance) -> dict[Tensor, Guard] | None:
    """The parameters in sight, or None if there is none."""
    found: dict[Tensor, Guard] = {}

    def collect(value: Value, there: Guard, depth: int) -> None:
        for guard, option in options(value, there):
            if tensor := tensor_behind(option):
                found[tensor] = found[tensor] | guard if tensor in found else guard
            elif isinstance(option, Seq) and depth < 3:
                for inner, item in option.items:
                    runs = guard if inner is TRUE else guard & inner
                    if type(item) is Tensor and item not in found:
                        found[item] = runs
                    else:
                        collect(item, runs, depth + 1)
            elif isinstance(option, Dict) and depth < 3:
                collect(option.entries.get(("const", "params"), NONE), guard, depth + 1)

    collect(field(run, optimizer, "param_groups"), TRUE, 0)
    return found or None


@method(OPTIMIZER, "zero_grad")
def _zero_grad(run: Interpreter, optimizer: Instance, call: Call) -> Value:
    return clear_gradients(run, optimizer, parameters_of(run, optimizer))


def _is_partial(value: Value, depth: int = 0) -> bool:
    """Whether groups of parameters may have more than those in sight."""
    for _, option in options(value):
        if isinstance(option, Seq) and depth < 3:
            others = (item for _, item in option.items if type(item) is not Tensor)
            if option.gap or any(_is_partial(item, depth + 1) for item in others):
                return True
        elif isinstance(option, Dict) and depth < 3:
            if _is_partial(option.entries.get(("const", "params"), NONE), depth + 1):
                return True
        elif not isinstance(option, Tensor):
            return True
    return False


def may_hold_more(optimizer: Value) -> bool:
    return not isinstance(optimizer, Instance) or _is_partial(optimizer.attributes.get("param_groups", NONE))


def step_event(run: Interpreter, optimizer: Value, guard: Guard = TRUE) -> Step:
    if not isinstance(optimizer, Instance):
        return Step(run.moment(guard), optimizer, None)
    event = Step(run.moment(guard), optimizer, parameters_of(run, optimizer))
    event.is_partial = _is_partial(optimizer.attributes.get("param_groups", NONE))
    return event


def step(run: Interpreter, optimizer: Value, call: Call) -> Value:
    closure = call.get(0, "closure")
    loss: Value = NONE
    if closure is not None and not is_none(closure):
        mode, run.modes.grad = run.modes.grad, TRUE
        loss = calls.call_value(run, closure, Call([]))
        run.modes.grad = mode
        if isinstance(optimizer, Instance) and optimizer.cls.name.endswith("LBFGS"):
            run.each(loss, lambda option: run.library.convert(run, "closure", option) or option)
    event = run.emit(step_event(run, optimizer))
    event.has_closure = not is_none(closure)
    counted = getattr(optimizer, "state", None) or FALSE
    alike: dict[tuple[Guard, Guard], list[Tensor]] = defaultdict(list)
    for tensor, there in (event.parameters or {}).items():
        alike[there, tensor.has_gradient].append(tensor)
    writes: dict[Guard, Write] = {}
    for (there, has_gradient), tensors in alike.items():
        # A parameter without a gradient is left alone.
        if guard := there & has_gradient & counted & run.pc:
            if guard not in writes:
                writes[guard] = Write(run.moment(guard), "step")
            for tensor in tensors:
                tensor.storage.writes.append(writes[guard])
    return loss


method(OPTIMIZER, "step")(step)
does_nothing(OPTIMIZER, "load_state_dict")
method(OPTIMIZER, "state_dict")(lambda run, optimizer, call: run.unknown_here())

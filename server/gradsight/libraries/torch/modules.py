"""`nn.Module`: what it holds, how it is called, and its modes."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial

from gradsight.domain.choices import narrow, options
from gradsight.domain.events import Clear
from gradsight.domain.guards import ASSUMED, FALSE, TRUE, UNSURE, Guard
from gradsight.domain.shapes import ANY
from gradsight.domain.tensors import Snapshot, Tensor
from gradsight.domain.values import (
    NO,
    NONE,
    YES,
    Bound,
    Call,
    Class,
    Const,
    Function,
    Instance,
    Seq,
    Unknown,
    Value,
    constant,
    is_none,
    pack,
)
from gradsight.domain.weights import Listing
from gradsight.interp import one_shots, skipped_passes
from gradsight.interp.builtins import containers
from gradsight.interp.core import attributes, calls, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import (
    NAMES,
    define_class,
    does_nothing,
    first_argument,
    function,
    method,
    native,
    put,
)
from gradsight.libraries.torch import (
    creation,
    lineages,
    parameter_counts,
    replacements,
    summaries,
    train_modes,
    weight_facts,
)

MODULE = define_class("torch.nn.Module", None, "torch.jit.ScriptModule")
MODULE.attributes["training"] = YES
MOVES = ("to", "cuda", "cpu", "float", "double", "half", "bfloat16", "type", "share_memory", "to_empty")
MAX_HELD = 4_000
MAX_LISTED = 16
# Among the attributes of a module with unknown parts, this key says that a program has walked through those.
WALKED = ("walked",)
_HOOKS = ("register_forward_hook", "register_forward_pre_hook")
_HANDLE = Class("torch.utils.hooks.RemovableHandle")


def is_module(value: Value | None) -> bool:
    """A class with `forward` and a base that is out of sight is taken to be one too."""
    if not isinstance(value, Instance):
        return False
    return value.cls.derives_from(MODULE) or (value.cls.opaque and value.cls.find("forward") is not None)


def weights_of(run: Interpreter, module: Unknown) -> Tensor:
    """One tensor that stands for all the parameters of a module that is out of sight."""
    if module.weights is None:
        module.weights = creation.parameter(run, ANY, tensors=None)
        module.weights.grad, module.weights.born = ASSUMED | UNSURE, TRUE
    return module.weights


@dataclass
class Contents:
    """What a module holds, each with its dotted name (None if unknown) and the runs on which it is there."""

    modules: list[tuple[Guard, str | None, Value]] = field(default_factory=list)
    parameters: list[tuple[Guard, str | None, Value]] = field(default_factory=list)
    is_partial: bool = False

    def tensors(self) -> dict[Tensor, Guard]:
        return {value: guard for guard, _, value in self.parameters if isinstance(value, Tensor)}


def members(module: Instance) -> Iterator[tuple[Guard, str | None, Value]]:
    for name, value in list(module.attributes.items()):
        if type(value) is not Const:
            yield TRUE, name if isinstance(name, str) else None, value
    held = module.payload
    if isinstance(held, Seq):
        for index, (guard, value) in enumerate(held.items):
            yield guard, None if held.gap else str(index), value
    elif held is not None:
        for key, value in held.entries.items():
            yield TRUE, constant(held.keys[key]), value


def _is_setting(value: Value) -> bool:
    if type(value) is Unknown:
        return bool(value.kind) or value.symbol.has_default
    return type(value) is not Instance and type(value) is not Tensor


def contents(run: Interpreter, root: Instance, recurse: bool = True) -> Contents:
    found = Contents()
    held: dict[Value, tuple[Guard, str | None]] = {root: (TRUE, "")}
    places: dict[Value, int] = {}  # torch lists a module's own parameters before those of its children

    def visit(module: Instance, there: Guard, prefix: str | None) -> None:
        start = len(held) - 1
        found.is_partial |= module.cls.opaque or bool(getattr(module.payload, "gap", None))
        may_hold_layers = (
            module.cls.site is not None or module.state is None
        )  # a plain layer has only settings
        for outer, name, member in members(module):
            if all(_is_setting(option) for _, option in options(member)):
                continue  # which spares the work on their guards
            path = None if prefix is None or name is None else f"{prefix}{name}"
            for guard, value in options(member, there & outer):
                if may_hold_layers and isinstance(value, Unknown) and not _is_setting(value):
                    found.is_partial, value, path = True, weights_of(run, value), None
                if not (is_module(value) or (isinstance(value, Tensor) and value.is_parameter)):
                    continue
                # The same layer may be held in one place on some runs and in another on the rest.
                known, first_path = held.get(value, (FALSE, path))
                if (new := guard & ~known) & run.pc and len(held) < MAX_HELD:
                    places.setdefault(value, len(held) if path is None else start)
                    held[value] = (known | new, first_path)
                    if recurse and isinstance(value, Instance):
                        visit(value, new, path and f"{path}.")

    visit(root, TRUE, "")
    run.steps += len(held) // 8
    for value, (guard, name) in held.items():
        (found.parameters if isinstance(value, Tensor) else found.modules).append((guard, name, value))
    found.parameters.sort(key=lambda row: places[row[2]])
    return found


def _walk(run: Interpreter, root: Instance) -> Contents:
    found = contents(run, root)
    for _, _, part in found.modules:
        if isinstance(part, Instance) and part.cls.opaque:
            part.attributes[WALKED] = YES
    return found


def may_thaw(run: Interpreter, model: Value) -> None:
    """Code that is not followed gets the model before it trains, so what is frozen need not stay so."""
    for guard, option in options(model, run.pc):
        for tensor in contents(run, option).tensors() if isinstance(option, Instance) else ():
            tensor.grad |= run.settle(guard) & UNSURE


def _listing(
    run: Interpreter, rows: list[tuple[Guard, str | None, Value]], named: bool, is_partial: bool
) -> Seq:
    made = containers.new_list(run)
    for guard, name, value in rows:
        label = run.unknown("str") if name is None else Const(name)
        made.items.append((run.settle(guard), pack(label, value) if named else value))
    if is_partial:
        # An unnamed or opaque row may stand for many, so no position after it is known.
        vague = (
            index
            for index, (_, name, value) in enumerate(rows)
            if name is None or (isinstance(value, Instance) and value.cls.opaque)
        )
        made.gap = (next(vague, len(rows)), len(rows))
    return made


for _prefix in ("", "named_"):

    @method(MODULE, f"{_prefix}parameters")
    def _parameters(run: Interpreter, module: Instance, call: Call, named: bool = bool(_prefix)) -> Value:
        found = contents(run, module, constant(call.get(None, "recurse"), True))
        listing = Listing(run.moment(), module, list(found.tensors()), found.is_partial)
        run.trace.weights.listings.append(listing)
        if run.watched:
            parameter_counts.note_listing(run, listing.tensors, named)
        return one_shots.mark(run, _listing(run, found.parameters, named, found.is_partial))

    @method(MODULE, f"{_prefix}modules")
    def _modules(run: Interpreter, module: Instance, call: Call, named: bool = bool(_prefix)) -> Value:
        found = _walk(run, module)
        return _listing(run, found.modules, named, found.is_partial)

    @method(MODULE, f"{_prefix}children")
    def _children(run: Interpreter, module: Instance, call: Call, named: bool = bool(_prefix)) -> Value:
        found = contents(run, module, recurse=False)
        if found.is_partial:
            return run.unknown_here()
        made = _listing(run, found.modules[1:], named, False)
        made.gap = (0, len(made.items)) if skipped_passes.lacks_attributes(module) else None
        return made


@method(MODULE, "__call__")
def call_module(run: Interpreter, module: Instance, call: Call) -> Value:
    if module.cls.site is not None and module.born is not run.pc and not run.pc.implies(module.born):
        run.trace.unbound_runs.add(run.pc & ~module.born)
    summarised = partial(
        summaries.summarised, run, module, call, partial(_call_with_hooks, run, module, call)
    )
    return noted_call(run, module, call, partial(train_modes.called, run, module, call, summarised))


def noted_call(run: Interpreter, module: Instance, call: Call, compute: Callable[[], Value]) -> Value:
    """Record a call of `module`, whose result `compute` gives."""
    weight_facts.note_call(run, module, call)
    if run.audit is not None:
        replacements.note_module_call(run, module, call.values)
    result = compute()
    if run.audit is not None:
        replacements.note_module_call(run, module, [result])
    if run.watched and len(call.args) > 1 and not module.returned:
        module.returned = [
            Snapshot.of(v) for _, v in options(result, run.pc) if isinstance(v, Tensor) and v.loss
        ]
    return result


def _call_with_hooks(run: Interpreter, module: Instance, call: Call) -> Value:
    for guard, hook in _hooks(module, "register_forward_pre_hook"):
        returned = run.branch(
            guard, partial(calls.call_value, run, hook, Call([module, pack(*call.args)])), lambda: NONE
        )
        if isinstance(returned, Tensor) or (isinstance(returned, Seq) and returned.kind == "tuple"):
            call = call.with_args(*(returned.values if isinstance(returned, Seq) else [returned]))
        elif not is_none(returned):  # it may replace the arguments
            call = call.with_args(
                *(run.library.call_unknown(run, run.unknown(), Call([returned])) for _ in call.args)
            )
    result = calls.call_value(run, attributes.get_attribute(run, module, "forward"), call)
    for guard, hook in _hooks(module, "register_forward_hook"):
        result = run.branch(
            guard, partial(_run_hook, run, hook, module, call, result), partial(narrow, result, run.pc)
        )
    return result


def _run_hook(run: Interpreter, hook: Value, module: Instance, call: Call, output: Value) -> Value:
    returned = calls.call_value(run, hook, Call([module, pack(*call.args), output]))
    return run.each(returned, lambda option: output if is_none(option) else option)


def _hooks(module: Instance, kind: str) -> list[tuple[Guard, Value]]:
    hooks = module.attributes.get((kind,))  # under a key that no code can name
    return list(hooks.items) if isinstance(hooks, Seq) else []


def runs_only_its_forward(module: Instance) -> bool:
    """Whether a call runs the `forward` of its class and nothing else."""
    return module.attributes.keys().isdisjoint(("forward", *((kind,) for kind in _HOOKS)))


def _register_hook(kind: str, run: Interpreter, module: Instance, call: Call) -> Value:
    hooks = module.attributes.setdefault((kind,), Seq("list", [], module.born))
    hook = call.get(0, "hook")
    is_callable = isinstance(hook, Function | Bound) or (
        isinstance(hook, Instance) and hook.cls.find("__call__")
    )
    has_options = any(constant(call.kwargs.get(name, NO), True) for name in ("prepend", "with_kwargs"))
    if not isinstance(hooks, Seq) or hook is None or not is_callable or has_options:
        if run.audit is not None:
            replacements.note_name(run, kind)
        return run.library.call_unknown(run, run.unknown_here(), call)
    index = len(hooks.items)
    hooks.items.append((run.pc, hook))

    def remove(run: Interpreter, _: Call) -> Value:
        hooks.items[index] = (hooks.items[index][0] & ~run.pc, hook)
        return NONE

    return Instance(_HANDLE, run.pc, attributes={"remove": native("remove", remove)})


def _moved(name: str, run: Interpreter, module: Instance, call: Call) -> Value:
    if run.audit is not None:
        replacements.note_name(run, name)
    return module


for _kind in _HOOKS:
    method(MODULE, _kind)(partial(_register_hook, _kind))
for _move in MOVES:
    method(MODULE, _move)(partial(_moved, _move))
does_nothing(MODULE, "__init__", "reset_parameters", "flatten_parameters", "compile")
method(MODULE, "_get_name")(lambda run, module, call: Const(module.cls.name.rpartition(".")[2]))
method(MODULE, "buffers", "named_buffers")(lambda run, module, call: run.unknown_here())


@method(MODULE, "load_state_dict")
def _load_state_dict(run: Interpreter, module: Instance, call: Call) -> Value:
    train_modes.note_loaded(run)
    run.trace.weights.loaded.add(module)
    if run.watched and run.backward_calls:
        steps = run.steps  # a watched run must meet the same bounds as any other
        for tensor in contents(run, module).tensors():
            lineages.note_update(run, tensor, None)
        run.steps = steps
    return NONE


@method(MODULE, "state_dict")
def _state_dict(run: Interpreter, module: Instance, call: Call) -> Value:
    """The state dict's tensors share the parameters' memory, and are detached."""
    made = containers.new_dict(run, {})
    made.is_open = True  # buffers are left out
    for _, name, tensor in contents(run, module).parameters[:MAX_LISTED] if not call.values else ():
        if name is not None and isinstance(tensor, Tensor):
            containers.set_key(run, made, Const(name), creation.detach(run, tensor, "state_dict"))
    return made


@method(MODULE, "train")
def _train(run: Interpreter, module: Instance, call: Call) -> Value:
    mode = call.get(0, "mode") or YES
    run.entry.infers |= mode is not YES
    before, held = run.pc, contents(run, module)
    for guard, _, part in held.modules:
        run.pc = before & guard
        if isinstance(part, Instance) and run.pc:
            run.store(part.attributes, "training", mode, part.born, unbound=YES)
    run.pc = before
    train_modes.note_switch(run, module, held)
    return module


method(MODULE, "eval")(lambda run, module, call: calls.call_method(run, module, "train", NO))


@method(MODULE, "requires_grad_")
def _requires_grad(run: Interpreter, module: Instance, call: Call) -> Value:
    wanted = operators.truth(run, call.get(0, "requires_grad") or YES)
    for tensor in contents(run, module).tensors():
        creation.set_requires_grad(run, tensor, wanted)
    return module


def clear_gradients(run: Interpreter, owner: Value, parameters: dict[Tensor, Guard] | None) -> Value:
    for tensor, guard in (parameters or {}).items():
        tensor.has_gradient &= ~(guard & run.pc)
    run.emit(Clear(run.moment(), owner, parameters))
    return NONE


@method(MODULE, "zero_grad")
def _zero_grad(run: Interpreter, module: Instance, call: Call) -> Value:
    found = contents(run, module)
    clear_gradients(run, module, found.tensors())
    return clear_gradients(run, module, None) if found.is_partial else NONE


@method(MODULE, "get_submodule", "get_parameter", "get_buffer", spreads=True)
def _by_path(run: Interpreter, module: Instance, call: Call) -> Value:
    path = constant(call.get(0, "target"))
    if not isinstance(path, str):
        return run.library.call_unknown(run, run.unknown_here(), Call([module]))
    found: Value = module
    for name in filter(None, path.split(".")):
        is_index = name.isdecimal() and isinstance(containers.payload(found), Seq)
        found = (
            attributes.subscript(run, found, Const(int(name[:9])))
            if is_index
            else attributes.get_attribute(run, found, name)
        )
    return found


@method(MODULE, "apply")
def _apply(run: Interpreter, module: Instance, call: Call) -> Value:
    for guard, _, part in _walk(run, module).modules:
        if call.args:
            run.branch(guard, partial(calls.call_value, run, call.args[0], Call([part])), lambda: NONE)
    return module


@method(MODULE, "register_buffer", "register_parameter", "add_module", "register_module")
def register(run: Interpreter, module: Instance, call: Call) -> Value:
    name, value = call.get(0, "name") or NONE, call.get(1, "tensor", "param", "module") or NONE
    if isinstance(value, Tensor):
        value.device = "model"
    if isinstance(constant(name), str):
        weight_facts.note_assignment(run, module, constant(name), value)
    put(run, module, constant(name) or str(len(module.attributes)), value)
    skipped_passes.note_made_name(run, module)
    return NONE


_RETURN_THEIR_ARGUMENT = (
    "torch.jit.script torch.jit.trace torch.jit.ignore torch.jit.unused torch.jit.export "
    "torch.jit.script_method "
    "torch.distributed.fsdp.fully_shard torch.distributed._composable.fsdp.fully_shard"
)
function(*_RETURN_THEIR_ARGUMENT.split(), spreads=False)(first_argument)
function("torch.jit.is_scripting", "torch.jit.is_tracing", "torch.onnx.is_in_onnx_export")(
    lambda run, call: NO
)


def _reparametrize(tensors: int, run: Interpreter, call: Call) -> Value:
    if run.watched:
        parameter_counts.note_reparametrized(call, tensors)
    return first_argument(run, call)


# A weight norm splits the weight into its direction and its length.
for _name, _tensors in (("weight_norm", 2), ("spectral_norm", 1), ("orthogonal", 1)):
    for _home in ("parametrizations.", "")[: 1 if _name == "orthogonal" else 2]:
        function(f"torch.nn.utils.{_home}{_name}", spreads=False)(partial(_reparametrize, _tensors))


@function("torch.compile", spreads=False)
def _compile(run: Interpreter, call: Call) -> Value:
    return call.get(0, "model") or NAMES["torch.compile"]

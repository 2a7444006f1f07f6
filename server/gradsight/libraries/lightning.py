"""Lightning: the methods of a `LightningModule`, and the loop in which a `Trainer` calls its hooks."""

from __future__ import annotations

from functools import partial

from gradsight.domain.choices import join, options
from gradsight.domain.events import NonTensorBackward, Step
from gradsight.domain.guards import ASSUMED, FALSE, KNOWN, UNSURE, Guard
from gradsight.domain.shapes import ANY_BATCH
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    NO,
    NONE,
    YES,
    Call,
    Class,
    Const,
    Descriptor,
    Dict,
    Function,
    Instance,
    Seq,
    Unknown,
    Value,
    constant,
    is_integer,
    is_none,
    is_number,
)
from gradsight.index.effects import Effect
from gradsight.interp import recording
from gradsight.interp.builtins import containers
from gradsight.interp.core import attributes, calls, iteration, loops, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries import attribute_updates
from gradsight.libraries.registry import define_class, does_nothing, first_argument, method, native, put
from gradsight.libraries.returned_losses import for_each_return
from gradsight.libraries.torch import backward
from gradsight.libraries.torch.creation import set_requires_grad
from gradsight.libraries.torch.modules import MODULE, may_thaw
from gradsight.libraries.torch.operands import as_tensor, is_tensor
from gradsight.libraries.torch.optimizers import is_optimizer, parameters_of, step_event

LIGHTNING_MODULE = define_class("lightning.LightningModule", MODULE, "pytorch_lightning.LightningModule")
LIGHTNING_MODULE.attributes["automatic_optimization"] = YES
TRAINER = define_class("lightning.Trainer", None, "pytorch_lightning.Trainer")
CALLBACK = define_class("lightning.Callback", None, "pytorch_lightning.Callback")
_HYPERPARAMETERS = Class("lightning.AttributeDict", opaque=True)
_TOGGLED = Class("lightning.LightningModule.toggled_optimizer")
# The hooks that run once before the first batch, in order, with their extra arguments.
START_HOOKS = {"setup": ["fit"], "on_fit_start": [], "on_train_start": [], "on_train_epoch_start": []}
_BUILDING_HOOKS = ("setup", "configure_model", "configure_sharded_model")
MINOR_HOOK_STEPS = 3_000  # for a hook that does not train: enough to reset a state, not to sample images
# What these do to the batch, and to clearing and stepping, is not followed.
_BATCH_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")
_GRADIENT_HOOKS = ("on_before_optimizer_step", "on_before_zero_grad", "optimizer_step", "optimizer_zero_grad")

does_nothing(LIGHTNING_MODULE, "log", "log_dict", "print", "clip_gradients")
does_nothing(TRAINER, "test", "validate")
for _cls in (LIGHTNING_MODULE, CALLBACK):
    does_nothing(_cls, *START_HOOKS, "on_train_batch_start", "on_train_batch_end")
    does_nothing(_cls, "on_before_backward", "on_after_backward", "on_train_epoch_end")
method(_HYPERPARAMETERS, "update", spreads=True)(attribute_updates.update)


@method(LIGHTNING_MODULE, "save_hyperparameters")
def _save_hyperparameters(run: Interpreter, module: Instance, call: Call) -> Value:
    given = call.get(0)
    if given is not None and not isinstance(given, Const | Dict):
        put(run, module, "hparams", given)  # a namespace or a config
        return NONE
    saved = module.attributes.get("hparams")
    if not (isinstance(saved, Instance) and saved.cls is _HYPERPARAMETERS):
        put(run, module, "hparams", saved := Instance(_HYPERPARAMETERS, run.pc))
    arguments = given if isinstance(given, Dict) else _constructor_arguments(run, module)
    for _, key, value in containers.entries(run, arguments):
        if isinstance(key, Const):
            put(run, saved, key.value, value)
    return NONE


def _constructor_arguments(run: Interpreter, module: Instance) -> Dict:
    """The arguments of all running constructors of `module`. A subclass's override those of its base."""
    found, frame = containers.new_dict(run, {}), run.frame
    while frame.function is not None and frame.receiver is module and frame.caller is not None:
        spec, names = frame.function.node.args, frame.scope.names
        for parameter in (*spec.args[1:], *spec.kwonlyargs):
            containers.set_key(run, found, Const(parameter.arg), names.get(parameter.arg) or run.unknown())
        if spec.kwarg is not None and isinstance(more := names.get(spec.kwarg.arg), Dict):
            containers.update(run, found, more)
        frame = frame.caller
    return found


@method(_HYPERPARAMETERS, "__getitem__", "get", spreads=True)
def _hyperparameter(run: Interpreter, saved: Instance, call: Call) -> Value:
    name = constant(call.get(0))
    return attributes.get_attribute(run, saved, name) if isinstance(name, str) else run.unknown_here()


@method(_HYPERPARAMETERS, "__setitem__", spreads=True)
def _set_hyperparameter(run: Interpreter, saved: Instance, call: Call) -> Value:
    change = containers.new_dict(run)
    containers.set_key(run, change, call.get(0) or NONE, call.get(1) or NONE)
    return attribute_updates.update(run, saved, Call([change]))


def _load(run: Interpreter, call: Call) -> Value:
    """Keyword arguments take the place of the settings that were saved or parsed."""
    return calls.call_value(run, call.args[0], Call([], call.kwargs, more_kwargs=True))


LIGHTNING_MODULE.attributes["load_from_checkpoint"] = Descriptor(
    "classmethod", native("load_from_checkpoint", _load, arity=1, spreads=False)
)


def _set_trained(is_trained: Value, mode: str, run: Interpreter, module: Instance, call: Call) -> Value:
    calls.call_method(run, module, "requires_grad_", is_trained)
    calls.call_method(run, module, mode)
    return module


method(LIGHTNING_MODULE, "freeze")(partial(_set_trained, NO, "eval"))
method(LIGHTNING_MODULE, "unfreeze")(partial(_set_trained, YES, "train"))


@method(LIGHTNING_MODULE, "backward")
def _backward(run: Interpreter, module: Instance, call: Call) -> Value:
    return backward.wrapped_backward(run, call.get(0, "loss") or NONE, call)


@method(LIGHTNING_MODULE, "manual_backward")
def _manual_backward(run: Interpreter, module: Instance, call: Call) -> Value:
    if ("listeners", module, run.entry) not in run.memo:
        run.entry.complete = False  # the rest of the loop is out of sight
    _call_hook(run, module, "on_before_backward", *call.args[:1])
    calls.call_value(run, attributes.get_attribute(run, module, "backward"), call)
    return _call_hook(run, module, "on_after_backward")


def _listed(run: Interpreter, configured: Value) -> Value:
    """The optimizers in any of the forms that `configure_optimizers` may return."""
    if isinstance(configured, Seq) and configured.items and isinstance(configured.values[0], Seq):
        configured = configured.values[0]  # the schedulers follow

    def optimizer_in(entry: Value) -> Value:
        return containers.lookup(run, entry, Const("optimizer")) if isinstance(entry, Dict) else entry

    if isinstance(configured, Seq):
        made = containers.copy_of(run, configured, "list")
        made.items = [(guard, run.each(entry, optimizer_in)) for guard, entry in configured.items]
        return made
    if isinstance(configured, Dict) or is_optimizer(configured):
        return containers.new_list(run, [optimizer_in(configured)])
    return run.unknown()


def _all_optimizers(run: Interpreter, module: Instance) -> Value:
    key = ("optimizers", module, run.entry)
    if key not in run.memo:
        # Lightning asks once, before the loop and on every run.
        pc, loop, here = run.pc, run.loop, run.here
        run.pc, run.loop = run.memo.get(("fit", module, run.entry), pc) & run.alive, None
        run.memo[key] = run.each(
            calls.call_method(run, module, "configure_optimizers"), partial(_listed, run)
        )
        run.pc, run.loop, run.here, run.context = pc & run.alive, loop, here, pc & run.alive
    optimizers: Value = run.memo[key]
    return optimizers


@method(LIGHTNING_MODULE, "optimizers")
def _optimizers(run: Interpreter, module: Instance, call: Call) -> Value:
    def unwrapped(listed: Value) -> Value:
        found = listed.values if isinstance(listed, Seq) and listed.gap is None else [listed]
        if not all(is_optimizer(option) for value in found for _, option in options(value, run.pc)):
            run.entry.complete = False  # what is stepped may be a scheduler
        return found[0] if len(found) == 1 else listed

    run.memo["has asked for optimizers", module, run.entry] = True
    return run.each(_all_optimizers(run, module), unwrapped)


@method(LIGHTNING_MODULE, "toggle_optimizer", spreads=True)
def _toggle(run: Interpreter, module: Instance, call: Call) -> Value:
    """Freezes the parameters that only the other optimizers own."""
    current = call.get(0, "optimizer")
    own = parameters_of(run, current) if isinstance(current, Instance) else None
    earlier = run.memo.setdefault(("toggled", module), {})
    # If an unknown module's parameters are among `own`, they may overlap with another optimizer's.
    is_known = all(tensor.grad & KNOWN or not tensor.grad for tensor in own or ())
    for other in iteration.elements(run, _all_optimizers(run, module)).values if own else ():
        for _, option in options(other, run.pc):
            for tensor in (parameters_of(run, option) if isinstance(option, Instance) else None) or ():
                if own and tensor not in own:
                    earlier.setdefault(tensor, tensor.grad)
                    set_requires_grad(run, tensor, FALSE if is_known else tensor.grad & (ASSUMED | UNSURE))
    return NONE


@method(LIGHTNING_MODULE, "untoggle_optimizer")
def _untoggle(run: Interpreter, module: Instance, call: Call) -> Value:
    for tensor, grad in run.memo.get(("toggled", module), {}).items():
        set_requires_grad(run, tensor, grad)
    return NONE


@method(LIGHTNING_MODULE, "toggled_optimizer")
def _toggled(run: Interpreter, module: Instance, call: Call) -> Value:
    return Instance(_TOGGLED, run.pc, state=(module, call.get(0, "optimizer") or NONE))


for _special, _name in (("__enter__", "toggle_optimizer"), ("__exit__", "untoggle_optimizer")):

    @method(_TOGGLED, _special)
    def _around_block(run: Interpreter, manager: Instance, call: Call, name: str = _name) -> Value:
        module, optimizer = manager.state
        return calls.call_method(run, module, name, optimizer)


@method(TRAINER, "__init__")
def _init_trainer(run: Interpreter, trainer: Instance, call: Call) -> Value:
    put(run, trainer, "callbacks", _as_list(run, call.get(None, "callbacks") or NONE))
    return NONE


def _as_list(run: Interpreter, callbacks: Value) -> Value:
    if is_none(callbacks):
        return containers.new_list(run)
    is_single = isinstance(callbacks, Instance) and callbacks.payload is None
    return containers.new_list(run, [callbacks]) if is_single else callbacks


# Before 2.0, the command line could hold the trainer's settings.
TRAINER.attributes["add_argparse_args"] = Descriptor("staticmethod", native("add", first_argument))
TRAINER.attributes["from_argparse_args"] = Descriptor("classmethod", native("from", _load, 1, spreads=False))


def is_task(value: Value | None) -> bool:
    held = options(value) if value else []
    return any(isinstance(task, Instance) and task.cls.derives_from(LIGHTNING_MODULE) for _, task in held)


@method(TRAINER, "fit")
def _fit(run: Interpreter, trainer: Instance, call: Call) -> Value:
    return _fit_each(run, trainer, call)


def _fit_each(run: Interpreter, trainer: Instance | None, call: Call) -> Value:
    def train(module: Value) -> Value:
        if isinstance(module, Instance) and is_task(module):
            module.is_stand_in = True  # hooks that are not followed may set it up
            fit(run, module, trainer)
        return NONE

    return run.each(call.get(0, "model") or NONE, train)


def fit_by_unknown_trainer(run: Interpreter, call: Call) -> Value:
    return _fit_each(run, None, call)


def _own_callbacks(run: Interpreter, module: Instance, trainer: Instance | None) -> list[Instance]:
    lists = [trainer.attributes.get("callbacks") if trainer else None]
    if isinstance(module.cls.find("configure_callbacks"), Function):
        lists.append(_as_list(run, calls.call_method(run, module, "configure_callbacks")))
    found = [value for listed in lists if listed for value in iteration.elements(run, listed).values]
    return [option for value in found for _, option in options(value, run.pc) if isinstance(option, Instance)]


def _call_hook(run: Interpreter, module: Instance, name: str, *args: Value) -> Value:
    """On the callbacks and then on the module, where the user has written it."""
    here = run.here
    trainer, callbacks = run.memo.get(("listeners", module, run.entry), (NONE, []))
    for owner, first in (*((callback, [trainer, module]) for callback in callbacks), (module, [])):
        if not isinstance(hook := owner.cls.find(name), Function):
            continue
        outside = run.allowance, run.is_inert
        if name not in _BUILDING_HOOKS and not run.call_graph.own_effects(hook.definition) & Effect.GRADIENTS:
            run.allowance, run.is_inert = min(run.allowance, run.steps + MINOR_HOOK_STEPS), True
        try:
            calls.call_method(run, owner, name, *first, *args)
        finally:
            run.allowance, run.is_inert = outside
    run.here, run.context = here, run.pc
    return NONE


def fit(run: Interpreter, module: Instance, trainer: Instance | None = None) -> None:
    step = module.cls.find("training_step")
    if not isinstance(step, Function):
        return
    callbacks = _own_callbacks(run, module, trainer)
    run.memo["listeners", module, run.entry] = trainer or NONE, callbacks
    run.memo["fit", module, run.entry] = run.pc
    for owner in (module, *callbacks):
        if owner.cls.opaque or any(owner.cls.find(name) for name in _GRADIENT_HOOKS):
            run.entry.complete = False
    _start(run, module, callbacks)
    is_data = not any(module.cls.find(name) for name in _BATCH_HOOKS)

    def one_batch(index: Value) -> None:
        batch = Unknown(run.symbols.child((module, "batch")), shape=ANY_BATCH, is_data=is_data)
        if run.watched:
            recording.note_batch(run, batch)
        for name in _BATCH_HOOKS:
            device = [run.unknown_here(key="device")] if name == "transfer_batch_to_device" else []
            _call_hook(run, module, name, batch, *device, Const(0))
        _call_hook(run, module, "on_train_batch_start", batch, index)
        arguments = [batch, index][: len(step.node.args.args) - 1 if step.node.args.vararg is None else 2]
        # Before 2.0, Lightning looks for a parameter of this name, and takes a step for each optimizer.
        if "optimizer_idx" in (parameter.arg for parameter in step.node.args.args):
            _step_each_optimizer(run, module, arguments)
        else:
            _training_step(run, module, Call(arguments))
        _call_hook(run, module, "on_train_batch_end", run.unknown_here(), batch, index)
        if trainer is None:
            _doubt_carried_graphs(run, module)

    loops.over(run, step.definition, iteration.counting(run, Const(0), None), one_batch)
    _call_hook(run, module, "on_train_epoch_end")
    if ("has asked for optimizers", module, run.entry) not in run.memo and not run.entry.all(Step):
        run.entry.complete = False  # a hook that is not followed may step them


def _start(run: Interpreter, module: Instance, callbacks: list[Instance]) -> None:
    """Run the hooks that come before the first batch. They may add layers, or freeze some."""
    run.modes.grad |= run.pc
    for name, words in START_HOOKS.items():
        _call_hook(run, module, name, *map(Const, words))
        if name == "setup":
            for later in _BUILDING_HOOKS[1:]:
                _call_hook(run, module, later)
            if isinstance(module.cls.find("configure_optimizers"), Function):
                _all_optimizers(run, module)
    if any(callback.cls.opaque for callback in callbacks):  # such as one that derives from BaseFinetuning
        may_thaw(run, module)


def _doubt_carried_graphs(run: Interpreter, module: Instance) -> None:
    """A trainer that is out of sight may have a callback that detaches what one batch leaves for the next."""
    for name, value in list(module.attributes.items()):
        if any(isinstance(option, Tensor) and not option.is_leaf for _, option in options(value, run.pc)):
            doubted = join([(ASSUMED, value), (~ASSUMED, run.unknown())])
            run.store(module.attributes, name, doubted, module.born)


def _step_each_optimizer(run: Interpreter, module: Instance, arguments: list[Value]) -> None:
    listed = iteration.elements(run, _all_optimizers(run, module))
    # An optimizer that exists on only some runs may come from a failed `try`, so the index is unknown.
    if listed.gap is not None or not all(run.pc.implies(guard) for guard, _ in listed.items):
        _training_step(run, module, Call(arguments, {"optimizer_idx": run.unknown_here("int")}))
        return
    run.entry.complete = False  # Lightning steps them
    for index, optimizer in enumerate(listed.values):
        calls.call_method(run, module, "toggle_optimizer", optimizer)
        _training_step(run, module, Call(arguments, {"optimizer_idx": Const(index)}))


def _training_step(run: Interpreter, module: Instance, call: Call) -> None:
    def is_automatic() -> Guard:
        return operators.truth(run, attributes.get_attribute(run, module, "automatic_optimization"))

    def handle(result: Value, kind: str) -> Value:
        return run.branch(is_automatic(), partial(_differentiate, run, module, kind, result), lambda: NONE)

    for_each_return(run, module, "training_step", call, handle)
    if is_automatic() & run.pc:
        run.entry.complete = False  # Lightning clears and steps
    _untoggle(run, module, Call([]))
    run.memo.pop(("toggled", module), None)


def _automatic_step(run: Interpreter, module: Instance) -> list[Step]:
    """The step that Lightning takes with the module's only optimizer, unless a hook takes it over."""
    listed = run.memo.get(("optimizers", module, run.entry))
    if not isinstance(listed, Seq) or len(listed.items) != 1 or listed.gap:
        return []
    if isinstance(module.cls.find("optimizer_step"), Function):
        return []
    held = options(listed.values[0], run.pc)
    return [step_event(run, option, guard) for guard, option in held]


def _differentiate(run: Interpreter, module: Instance, kind: str, result: Value) -> Value:
    if isinstance(table := containers.payload(result), Dict):
        loss = containers.lookup(run, table, Const("loss"))
        return run.each(loss, partial(_differentiate, run, module, kind))
    if module.cls.find("training_step_end") is not None:
        kind = "implied"  # before 2.0, that hook turns the result into the loss
    if kind != "implied" and (is_number(result) or isinstance(result, Seq)):
        name = result.kind if isinstance(result, Seq) else "int" if is_integer(result) else "float"
        run.emit(NonTensorBackward(run.moment(), result, name, is_returned=True))
    elif is_tensor(result) and (tensor := as_tensor(run, result)):
        context = run.context
        optimizer = run.unknown_here(key="optimizer")
        _call_hook(run, module, "on_before_zero_grad", optimizer)
        _call_hook(run, module, "on_before_backward", tensor)
        run.context = context
        if isinstance(module.cls.find("backward"), Function):
            calls.call_method(run, module, "backward", tensor)
        else:
            event = backward.differentiate(run, kind, [(tensor, None)], names={"self": module})
            event.framework_steps = _automatic_step(run, module) if run.watched else []
        _call_hook(run, module, "on_after_backward")
        _call_hook(run, module, "on_before_optimizer_step", optimizer)
    return NONE

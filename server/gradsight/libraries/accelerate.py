"""Accelerate and Lightning Fabric, which wrap the parts of a training loop that the user writes."""

from __future__ import annotations

from dataclasses import dataclass
from functools import partial

from gradsight.domain.choices import boolean, options
from gradsight.domain.events import NotTaken
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.values import NONE, Call, Class, Const, Descriptor, Instance, Value, pack
from gradsight.interp.core import attributes, calls, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import define_class, does_nothing, first_argument, method, native, put
from gradsight.libraries.standard import NULL_CONTEXT
from gradsight.libraries.torch import backward, clipping, grad_modes, optimizers

ACCELERATOR = define_class("accelerate.Accelerator")
FABRIC = define_class("lightning.Fabric", None, "lightning_fabric.Fabric")
_ACCUMULATE = Class("accelerate.Accelerator.accumulate")

does_nothing(
    ACCELERATOR,
    *"print log wait_for_everyone save_state load_state save_model init_trackers end_training".split(),
    *"register_for_checkpointing clip_grad_value_ unscale_gradients".split(),
)
does_nothing(FABRIC, *"__init__ print log log_dict barrier seed_everything save".split())
method(ACCELERATOR, "no_sync", "main_process_first", "local_main_process_first")(
    lambda *_: Instance(NULL_CONTEXT)
)
method(FABRIC, "no_backward_sync", "init_module", "init_tensor", "rank_zero_first")(
    lambda *_: Instance(NULL_CONTEXT)
)
method(ACCELERATOR, "unwrap_model")(lambda run, _, call: first_argument(run, call))
method(FABRIC, "setup_module", "to_device")(lambda run, _, call: first_argument(run, call))
method(ACCELERATOR, "clip_grad_norm_")(lambda run, _, call: clipping.clip(run, call, unscales=True))
method(FABRIC, "clip_gradients")(lambda run, _, call: clipping.total_norm(run))


@method(ACCELERATOR, "autocast")
@method(FABRIC, "autocast")
def _autocast(run: Interpreter, wrapper: Instance, call: Call) -> Value:
    """Whether autocast is on is unknown, because `accelerate launch` may choose the precision."""
    return grad_modes.autocast(run, run.symbols.child("mixed precision").is_truthy())


@method(ACCELERATOR, "backward")
@method(FABRIC, "backward")
def _backward(run: Interpreter, wrapper: Instance, call: Call) -> Value:
    return backward.wrapped_backward(run, call.get(0, "loss", "tensor") or NONE, call)


@method(FABRIC, "setup", "setup_optimizers", "setup_dataloaders")
def _hand_back(run: Interpreter, wrapper: Instance, call: Call) -> Value:
    given = [*call.args, *(call.kwargs[key] for key in ("module", "scheduler") if key in call.kwargs)]
    if call.more_args or not given:
        return run.library.call_unknown(run, run.unknown_here(), call)
    return given[0] if len(given) == 1 else pack(*given)


@method(FABRIC, "launch")
def _launch(run: Interpreter, fabric: Instance, call: Call) -> Value:
    return calls.call_value(run, call.args[0], call.with_args(fabric, *call.args[1:])) if call.args else NONE


@dataclass
class _Block:
    """One pass through `with accelerator.accumulate(...)`."""

    waits: Guard  # the runs on which it surely only accumulates
    cleared: set[Instance]


@method(ACCELERATOR, "__init__")
def _init(run: Interpreter, accelerator: Instance, call: Call) -> Value:
    if (steps := call.get(None, "gradient_accumulation_steps")) is not None:
        put(run, accelerator, "gradient_accumulation_steps", steps)
    return NONE


method(ACCELERATOR, "accumulate")(lambda run, accelerator, call: Instance(_ACCUMULATE, state=accelerator))


@method(_ACCUMULATE, "__enter__")
def _enter(run: Interpreter, manager: Instance, call: Call) -> Value:
    accelerator, key = manager.state, ("has accumulated", manager.state, run.entry)
    steps = accelerator.attributes.get("gradient_accumulation_steps", Const(1))
    waits = FALSE if key in run.memo else operators.truth(run, operators.compare(run, "gt", steps, Const(1)))
    run.may_assume(waits, run.here, wording="`gradient_accumulation_steps` is above 1")
    run.memo[key], run.memo["accumulating", accelerator] = True, _Block(waits, set())
    return NONE


@method(_ACCUMULATE, "__exit__")
def _exit(run: Interpreter, manager: Instance, call: Call) -> Value:
    run.memo["accumulating", manager.state] = None
    return NONE


@method(ACCELERATOR, "sync_gradients")
def _is_due(run: Interpreter, accelerator: Instance, call: Call) -> Value:
    run.entry.accumulation_flags.add(run.here.node)
    block: _Block | None = run.memo.get(("accumulating", accelerator))
    waits = block.waits if block is not None and block.cleared else FALSE
    return boolean(run.settle(~waits & attributes.symbol_of(run, accelerator).child("due").is_truthy()))


ACCELERATOR.attributes["sync_gradients"] = Descriptor("property", ACCELERATOR.attributes["sync_gradients"])


@method(ACCELERATOR, "prepare", "prepare_model", "prepare_optimizer", "prepare_data_loader")
def _prepare(run: Interpreter, accelerator: Instance, call: Call) -> Value:
    for value in call.args:
        for _, option in options(value, run.pc):
            if isinstance(option, Instance) and optimizers.is_optimizer(option):
                for name in ("zero_grad", "step"):
                    handler = partial(_when_due, name, accelerator, option)
                    option.attributes[name] = native(name, handler, spreads=False)
    return _hand_back(run, accelerator, call)


def _when_due(name: str, accelerator: Instance, optimizer: Instance, run: Interpreter, call: Call) -> Value:
    """A prepared optimizer steps and clears only on the last pass of an accumulation.

    If the loop steps and then clears, that is modelled as doing both on every pass. If it clears first, the
    last pass throws away the accumulated gradients, so the first pass is modelled as one that does not step.
    """
    block: _Block | None = run.memo.get(("accumulating", accelerator))
    action = partial(calls.call_value, run, attributes.special(run, optimizer, name) or NONE, call)
    if block is not None and name == "zero_grad":
        block.cleared.add(optimizer)
    if block is None or name != "step" or optimizer not in block.cleared:
        return action()

    def wait() -> Value:
        run.emit(NotTaken(run.moment(), [run.here], is_ruled_out=False))
        return NONE

    return run.branch(block.waits, wait, action)

"""Apex and DeepSpeed, and the optimizers of other packages."""

from __future__ import annotations

from gradsight.domain.values import NONE, Call, Class, Instance, Value, is_none, pack
from gradsight.interp.core import calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import (
    NAMES,
    define_class,
    does_nothing,
    first_argument,
    function,
    method,
)
from gradsight.libraries.torch import backward, optimizers, parallel, scalers
from gradsight.libraries.torch.modules import MODULE

_SCALED = Class("apex.amp.scale_loss")
_ENGINE = Class("deepspeed.DeepSpeedEngine", MODULE.order)
_OPTIMIZERS = (
    "transformers.AdamW transformers.Adafactor apex.optimizers.FusedAdam apex.optimizers.FusedLAMB "
    "apex.optimizers.FusedSGD deepspeed.ops.adam.FusedAdam deepspeed.ops.adam.DeepSpeedCPUAdam "
    "bitsandbytes.optim.Adam8bit bitsandbytes.optim.AdamW8bit bitsandbytes.optim.PagedAdamW8bit "
    "torch.distributed.optim.ZeroRedundancyOptimizer"
).split()


def _init_optimizer(run: Interpreter, optimizer: Instance, call: Call) -> Value:
    """Pass unknown keywords, so that a step may or may not raise the parameters' versions, as if fused."""
    init = optimizers.OPTIMIZER.attributes["__init__"]
    return calls.call_value(run, init, Call([optimizer, *call.args], call.kwargs, call.more_args, True))


for _name in _OPTIMIZERS:
    method(define_class(_name, optimizers.OPTIMIZER), "__init__")(_init_optimizer)

NAMES["apex.parallel.DistributedDataParallel"] = parallel.DISTRIBUTED
function("apex.parallel.convert_syncbn_model", spreads=False)(first_argument)


@function("apex.amp.initialize", spreads=False)
def _initialize_amp(run: Interpreter, call: Call) -> Value:
    """Apex patches the model so that layers work on cast copies of their inputs, as under autocast."""
    models, given = call.get(0, "models") or run.unknown(), call.get(1, "optimizers")
    run.modes.autocast |= run.pc
    return models if given is None or is_none(given) else pack(models, given)


@function("apex.amp.scale_loss", spreads=False)
def _scale_loss(run: Interpreter, call: Call) -> Value:
    loss = call.get(0, "loss") or run.unknown()
    return Instance(_SCALED, run.pc, state=run.each(loss, lambda option: scalers.scale(run, option)))


method(_SCALED, "__enter__")(lambda run, manager, call: manager.state)
does_nothing(_SCALED, "__exit__")


@function("deepspeed.initialize", spreads=False)
def _initialize_deepspeed(run: Interpreter, call: Call) -> Value:
    """The engine, its optimizer, its loader and its scheduler."""
    engine = Instance(_ENGINE, run.pc, run.here, {"module": call.get(1, "model") or run.unknown()})
    return pack(engine, *(run.unknown_here(key=index) for index in range(3)))


method(_ENGINE, "forward")(parallel.call_wrapped)


@method(_ENGINE, "backward")
def _backward(run: Interpreter, engine: Instance, call: Call) -> Value:
    run.entry.complete = False  # its config says when the engine steps and clears
    # DeepSpeed's second argument is not a gradient, so positional arguments are dropped.
    return backward.wrapped_backward(run, call.get(0, "loss") or NONE, Call([], call.kwargs))


does_nothing(_ENGINE, "step", "save_checkpoint")

"""Lightning, which runs backward on what `training_step` returns."""

from __future__ import annotations

import ast

from gradsight.domain.choices import narrow
from gradsight.domain.guards import FALSE
from gradsight.domain.shapes import ANY_BATCH
from gradsight.domain.values import NONE, YES, Call, Const, Dict, Function, Instance, Seq, Unknown, Value
from gradsight.interp.builtins import containers
from gradsight.interp.core import attributes, calls, loops, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.records import NAMESPACE
from gradsight.libraries.registry import define_class, does_nothing, method, put
from gradsight.libraries.torch import backward
from gradsight.libraries.torch.creation import set_requires_grad
from gradsight.libraries.torch.modules import MODULE
from gradsight.libraries.torch.operands import as_tensor, is_tensor
from gradsight.libraries.torch.optimizers import parameters_of
from gradsight.syntax.files import Site, own_nodes

LIGHTNING_MODULE = define_class("lightning.LightningModule", MODULE, "pytorch_lightning.LightningModule")
LIGHTNING_MODULE.attributes["automatic_optimization"] = YES
TRAINER = define_class("lightning.Trainer", None, "pytorch_lightning.Trainer")
does_nothing(LIGHTNING_MODULE, "log", "log_dict", "print")
does_nothing(TRAINER, "__init__", "test", "validate")


@method(LIGHTNING_MODULE, "save_hyperparameters")
def _save_hyperparameters(run: Interpreter, module: Instance, call: Call) -> Value:
    put(
        run,
        module,
        "hparams",
        Instance(NAMESPACE, run.pc, attributes=dict(run.frame.scope.names), is_stand_in=True),
    )
    return NONE


@method(LIGHTNING_MODULE, "manual_backward")
def _manual_backward(run: Interpreter, module: Instance, call: Call) -> Value:
    run.entry.complete = False  # hooks out of sight may step, clear or toggle
    return backward.wrapped_backward(run, call.get(0, "loss") or NONE, call)


@method(LIGHTNING_MODULE, "optimizers")
def _optimizers(run: Interpreter, module: Instance, call: Call) -> Value:
    key = ("optimizers", module, run.entry)
    if key not in run.memo:
        configured = calls.call_method(run, module, "configure_optimizers")
        if isinstance(configured, Seq) and configured.items and isinstance(configured.values[0], Seq):
            configured = configured.values[0]  # the schedulers follow
        if isinstance(configured, Seq) and len(configured.items) == 1:
            configured = configured.values[0]
        run.memo[key] = configured if isinstance(configured, Instance | Seq) else run.unknown()
    optimizers: Value = run.memo[key]
    return optimizers


@method(LIGHTNING_MODULE, "toggle_optimizer", spreads=True)
def _toggle(run: Interpreter, module: Instance, call: Call) -> Value:
    """Freezes the parameters that only the other optimizers own."""
    current, everyone = call.get(0, "optimizer"), _optimizers(run, module, call)
    own = parameters_of(run, current) if isinstance(current, Instance) else None
    earlier = run.memo["toggled", module] = {}
    for other in everyone.values if isinstance(everyone, Seq) and own else ():
        for tensor in (parameters_of(run, other) if isinstance(other, Instance) else None) or ():
            if own and tensor not in own and tensor not in earlier:
                earlier[tensor] = tensor.grad
                set_requires_grad(run, tensor, FALSE)
    return NONE


@method(LIGHTNING_MODULE, "untoggle_optimizer")
def _untoggle(run: Interpreter, module: Instance, call: Call) -> Value:
    for tensor, grad in run.memo.pop(("toggled", module), {}).items():
        set_requires_grad(run, tensor, grad)
    return NONE


@method(TRAINER, "fit", spreads=True)
def _fit(run: Interpreter, trainer: Instance, call: Call) -> Value:
    module = call.get(0, "model")
    if isinstance(module, Instance) and module.cls.derives_from(LIGHTNING_MODULE):
        module.is_stand_in = True  # its hooks set it up out of sight
        fit(run, module)
    return NONE


def fit(run: Interpreter, module: Instance) -> None:
    step = module.cls.find("training_step")
    if not isinstance(step, Function):
        return
    returns = [node for node in own_nodes(step.node) if isinstance(node, ast.Return) and node.value]
    site = Site(step.scope.file, returns[0].value if len(returns) == 1 and returns[0].value else step.node)
    extras = len(step.node.args.args) - 2

    def differentiate(result: Value) -> Value:
        if isinstance(result, Dict):
            return run.each(containers.lookup(run, result, Const("loss")), differentiate)
        if is_tensor(result) and (loss := as_tensor(run, result)):
            run.here = site
            backward.differentiate(run, "lightning" if len(returns) == 1 else "implied", [(loss, None)])
        return NONE

    def one_step(batch: Value) -> None:
        numbers = [Unknown(run.symbols.child((module, index)), "int") for index in range(extras)]
        result = calls.call_method(run, module, "training_step", batch, *numbers)
        is_automatic = operators.truth(run, attributes.get_attribute(run, module, "automatic_optimization"))
        run.context = run.pc
        _untoggle(run, module, Call([]))
        run.branch(is_automatic, lambda: run.each(narrow(result, run.pc), differentiate), lambda: NONE)

    # Hooks out of sight may reset what a step carries over, unless the class has none.
    has_hooks = any(
        str(name).startswith("on_train_batch") for base in module.cls.order for name in base.attributes
    )
    batches = [
        Unknown(run.symbols.child((module, "batch")), shape=ANY_BATCH) for _ in range(1 if has_hooks else 2)
    ]
    loops.over(run, Site(step.scope.file, step.node), containers.new_list(run, list(batches)), one_step)

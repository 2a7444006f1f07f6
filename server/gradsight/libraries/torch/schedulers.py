"""Learning-rate schedulers."""

from __future__ import annotations

import ast
from functools import partial

from gradsight.domain.choices import options
from gradsight.domain.step_events import SchedulerMade, SchedulerStep
from gradsight.domain.values import (
    NONE,
    Bound,
    Call,
    Class,
    Descriptor,
    Function,
    Instance,
    Seq,
    Value,
    constant,
    is_none,
)
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import define_class, does_nothing, field, method, named_arguments, put
from gradsight.libraries.torch.lambda_lengths import length_of

SCHEDULER = define_class("torch.optim.lr_scheduler.LRScheduler")
# The arguments that give the length of a schedule or of one stage. The length of a cycle does not count.
_LENGTHS = "T_max total_steps epochs steps_per_epoch total_iters step_size milestones num_training_steps"
# Each one's parameters, as far as the last that matters.
_SIGNATURES = {
    "StepLR": "optimizer step_size",
    "MultiStepLR": "optimizer milestones",
    "ConstantLR": "optimizer factor total_iters",
    "LinearLR": "optimizer start_factor end_factor total_iters",
    "PolynomialLR": "optimizer total_iters",
    "CosineAnnealingLR": "optimizer T_max",
    "OneCycleLR": "optimizer max_lr total_steps epochs steps_per_epoch",
    "LambdaLR": "optimizer lr_lambda",
    "SequentialLR": "optimizer schedulers",
    "ChainedScheduler": "schedulers optimizer",
    **dict.fromkeys(
        "MultiplicativeLR ExponentialLR CyclicLR CosineAnnealingWarmRestarts".split(), "optimizer"
    ),
}


def made(run: Interpreter, scheduler: Value) -> SchedulerMade | None:
    event: SchedulerMade | None = run.memo.get(("scheduler", scheduler))
    return event


def _init(signature: str, run: Interpreter, scheduler: Instance, call: Call) -> Value:
    given = named_arguments(call, signature)
    optimizer = given.get("optimizer") or run.unknown()
    put(run, scheduler, "optimizer", optimizer)
    # Ignore the length arguments of a user's subclass, which may mean something else by them.
    names = set(signature.split() if scheduler.cls.site is None else ()).intersection(_LENGTHS.split())
    lengths = {name: value for name, value in given.items() if name in names and not is_none(value)}
    if scheduler.cls.site is None and (length := length_of(run, given.get("lr_lambda"))) is not None:
        lengths["lr_lambda"] = length
    own = run.memo["scheduler", scheduler] = run.emit(
        SchedulerMade(run.moment(), scheduler, optimizer, lengths)
    )
    own.is_constant = _ignores_count(given.get("lr_lambda")) or constant(given.get("factor")) == 1
    for _, children in options(given.get("schedulers", NONE)):
        for child in children.values if isinstance(children, Seq) else ():
            for event in filter(None, (made(run, option) for _, option in options(child))):
                event.is_handed_on = True
                # The last stage is the one that lasts to the end.
                own.lengths = event.lengths if event.at.guard is own.at.guard else {}
    return NONE


def _ignores_count(factors: Value | None) -> bool:
    """As in `lambda step: 1`, or a list of such functions, one for each parameter group."""
    functions = factors.values if isinstance(factors, Seq) else [factors]
    return all(isinstance(each, Function) and isinstance(each.node.body, ast.Constant) for each in functions)


def define_scheduler(name: str, signature: str) -> Class:
    cls = define_class(name, SCHEDULER)
    method(cls, "__init__")(partial(_init, signature))
    return cls


method(SCHEDULER, "__init__")(partial(_init, "optimizer"))
PLATEAU = define_scheduler("torch.optim.lr_scheduler.ReduceLROnPlateau", "optimizer")
for _name, _signature in _SIGNATURES.items():
    define_scheduler(f"torch.optim.lr_scheduler.{_name}", _signature)
does_nothing(SCHEDULER, "load_state_dict")
method(SCHEDULER, "state_dict", "get_last_lr", "get_lr")(lambda run, scheduler, call: run.unknown_here())


@method(SCHEDULER, "step", spreads=True)
def _step(run: Interpreter, scheduler: Instance, call: Call) -> Value:
    on_plateau, is_open = scheduler.cls.derives_from(PLATEAU), call.more_args or call.more_kwargs
    given = call.get(0, "metrics" if on_plateau else "epoch")
    if on_plateau:
        run.library.convert(run, "float", given or NONE)
    if (event := made(run, scheduler)) is not None:
        is_positioned = on_plateau or is_open or not is_none(given)
        lacks_metric = on_plateau and given is None and not is_open
        optimizer = field(run, scheduler, "optimizer")
        run.emit(SchedulerStep(run.moment(), event, optimizer, is_positioned, lacks_metric))
    return NONE


_STEP = SCHEDULER.attributes["step"]


@method(SCHEDULER, "step")
def _look_up_step(run: Interpreter, scheduler: Instance, call: Call) -> Value:
    """`step` is modelled as a property, to notice when it is passed on as a callback."""
    own = made(run, scheduler)
    for event in [own] if own else run.entry.all(SchedulerMade):  # an unknown scheduler may be a copy of any
        event.is_step_looked_up = True
    return Bound(_STEP, (scheduler,))


SCHEDULER.attributes["step"] = Descriptor("property", SCHEDULER.attributes["step"])

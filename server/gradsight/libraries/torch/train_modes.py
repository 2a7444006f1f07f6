"""Recording the modes in which modules run.

Only the outermost call of a module is an event. The layers inside it note their modes in a list, which a
summary of a call can copy.
"""

from __future__ import annotations

import ast
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from gradsight.domain import shapes
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import FALSE, TRUE, Guard
from gradsight.domain.mode_events import (
    Comparison,
    ForcedDropout,
    Forward,
    LayerUse,
    ModeSwitch,
    WeightsLoaded,
)
from gradsight.domain.symbols import next_serial
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Event
from gradsight.domain.values import NO, YES, Call, Const, Dict, Function, Instance, Seq, Unknown, Value
from gradsight.index.effects import Effect
from gradsight.interp.builtins import containers
from gradsight.interp.core import operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch import modules
from gradsight.libraries.torch.holdings import frames
from gradsight.syntax.navigation import argument

MAX_RESULT_DEPTH = 2
# The layers that drop values, with the attribute that holds the probability.
_DROPPING = {f"torch.nn.Dropout{suffix}": "p" for suffix in ("", "1d", "2d", "3d")}
_DROPPING |= {f"torch.nn.{name}": "dropout" for name in ("LSTM", "GRU", "RNN")}
_RATE = ("dropout rate",)  # the key of an attribute that no code can name
# The position and the default of `dropout`, for the layers that keep no such attribute here.
_ATTENTION = {
    "MultiheadAttention": (2, 0.0),
    "TransformerEncoderLayer": (3, 0.1),
    "TransformerDecoderLayer": (3, 0.1),
}
_NORMS = frozenset(
    f"torch.nn.{name}" for name in ("BatchNorm1d", "BatchNorm2d", "BatchNorm3d", "SyncBatchNorm")
)
_FRAMEWORK = "lightning.LightningModule"


@dataclass
class _Running:
    """What the outermost call of a module has done so far."""

    depth: int = 0
    uses: list[LayerUse] = field(default_factory=list)


def _running(run: Interpreter) -> _Running:
    if (found := run.memo.get("running modules")) is None:
        found = run.memo["running modules"] = _Running()
    return found


def layer_uses(run: Interpreter) -> list[LayerUse]:
    """The dropout and batch norm layers that have run so far in the outermost module call."""
    return _running(run).uses


def emit_outside_modules(run: Interpreter, event: Event) -> None:
    """Emit only outside module calls. Inside one, an event would keep the call from being summarised."""
    if not _running(run).depth:
        run.emit(event)


def _is_training(run: Interpreter, module: Instance) -> Guard:
    mode = module.attributes.get("training", YES)
    return TRUE if mode is YES else FALSE if mode is NO else run.settle(operators.truth(run, mode))


def _exceeds(value: Value | None, least: float) -> Guard:
    """The runs on which `value > least`. An option counts with its default, to keep guards small."""

    def number(option: Value) -> object:
        if isinstance(option, Unknown):
            return option.symbol.default if option.symbol.has_default and not option.offset else None
        return option.value if isinstance(option, Const) else None

    held = ((guard, number(option)) for guard, option in options(value or NO))
    return any_of(guard for guard, n in held if isinstance(n, int | float) and n > least)


def note_layer(name: str, module: Instance, call: Call) -> None:
    """Remember an attention layer's dropout rate. A transformer stack takes that of the layer it copies."""
    rate: Value | None = None
    if name in _ATTENTION and not (call.more_args or call.more_kwargs):
        position, default = _ATTENTION[name]
        rate = call.get(position, "dropout") or Const(default)
    elif name in ("TransformerEncoder", "TransformerDecoder"):
        layer = call.get(0, "encoder_layer", "decoder_layer")
        rate = layer.attributes.get(_RATE) if isinstance(layer, Instance) else None
    if rate is not None:
        module.attributes[_RATE] = rate


def _use_of(run: Interpreter, module: Instance) -> LayerUse | None:
    name, settings = module.cls.name, module.attributes
    if name in _NORMS:
        tracks = settings.get("track_running_stats")
        kind, matters = "batch norm", FALSE if isinstance(tracks, Const) and not tracks.value else TRUE
    elif name in _DROPPING:
        kind, matters = "dropout", _exceeds(settings.get(_DROPPING[name]), 0)
        if "num_layers" in settings:  # it drops only between layers
            matters &= _exceeds(settings["num_layers"], 1)
    elif _RATE in settings and module.cls.site is None:
        kind, matters = "dropout", _exceeds(settings[_RATE], 0)
    else:
        return None
    runs = matters & run.pc
    return LayerUse(module, module.site or run.here, kind, runs, _is_training(run, module)) if runs else None


def called(run: Interpreter, module: Instance, call: Call, interpret: Callable[[], Value]) -> Value:
    use = _use_of(run, module)
    if use is not None and use.kind == "dropout" and _is_built_for_the_call(run, module):
        _note_forced(run, use.runs & use.training, is_functional=False)
        use = None
    return _noted(run, module, call, use, interpret)


def _is_built_for_the_call(run: Interpreter, layer: Instance) -> bool:
    """As in `nn.Dropout(0.5)(x)`."""
    return layer.site is not None and layer.site.node is getattr(run.here.node, "func", None)


def functional_dropout(run: Interpreter, call: Call, interpret: Callable[[], Value]) -> Value:
    """`F.dropout` and its kin, which belong to the module whose method is running."""
    drops = _exceeds(call.get(1, "p") or YES, 0) & run.pc
    if not drops or call.more_args or call.more_kwargs:
        return interpret()
    if call.get(2, "training") is None:
        _note_forced(run, drops, is_functional=True)
        return interpret()
    owner, given = run.frame.receiver, argument(run.here, 2, "training")
    is_own_mode = (
        given is not None and isinstance(given.node, ast.Attribute) and given.node.attr == "training"
    )
    if not (is_own_mode and isinstance(owner, Instance) and modules.is_module(owner)):
        return interpret()
    training = run.settle(operators.truth(run, call.get(2, "training") or YES))
    return _noted(run, owner, call, LayerUse(owner, run.here, "dropout", drops, training), interpret)


def _receivers(run: Interpreter) -> Iterator[Value | None]:
    """The `self` of each running function, innermost first. None for a function that is not a method."""
    return (frame.receiver if frame.function and frame.function.owner else None for frame in frames(run))


def _note_forced(run: Interpreter, drops: Guard, is_functional: bool) -> None:
    owner = next(filter(None, _receivers(run)), None)
    if isinstance(owner, Instance) and modules.is_module(owner):
        if forced := drops & ~_is_training(run, owner):
            run.emit(ForcedDropout(run.moment(forced), owner, is_functional))


def _noted(
    run: Interpreter, module: Instance, call: Call, use: LayerUse | None, interpret: Callable[[], Value]
) -> Value:
    running = _running(run)
    is_outermost = not running.depth
    if is_outermost:
        running.uses = []
        position, first, event = len(run.entry.events), next_serial(), _forward(run, module, call)
    if use is not None:
        running.uses.append(use)
    running.depth += 1
    try:
        result = interpret()
    finally:
        running.depth -= 1
    if not is_outermost:
        return result
    results = _tensors(result)
    event.layers, event.made = running.uses, range(first, next_serial())
    event.outputs = [tensor.node for tensor in results if tensor.node is not None and tensor.grad]
    drops = any(isinstance(inner, ForcedDropout) for inner in run.entry.events[position:])
    if event.layers or drops or (event.outputs and event.training is not TRUE):
        event.length = len(run.entry.events) - position
        run.entry.events.insert(position, event)
    elif len(call.args) > 1 and len(results) == 1 and shapes.is_single(results[0].shape):
        run.emit(Comparison(event.at))
    return result


def _forward(run: Interpreter, module: Instance, call: Call) -> Forward:
    receivers = list(_receivers(run))
    methods = sum(1 for _ in takewhile(modules.is_module, receivers))
    owners = (owner for owner in (module, *receivers) if isinstance(owner, Instance))
    is_managed = any(base.name == _FRAMEWORK for owner in owners for base in owner.cls.ancestors)
    modes, training = run.modes, _is_training(run, module)
    inputs = tuple(call.values)
    return Forward(
        run.moment(), module, training, modes.grad, modes.grad_switched_at, inputs, methods, is_managed
    )


def _tensors(value: Value, depth: int = 0) -> list[Tensor]:
    found = []
    for _, option in options(value):
        if tensor := tensor_behind(option):
            found.append(tensor)
        elif depth < MAX_RESULT_DEPTH:
            held = containers.payload(option)
            parts = held.values if isinstance(held, Seq) else []
            parts += held.entries.values() if isinstance(held, Dict) else ()
            found += (tensor for part in parts for tensor in _tensors(part, depth + 1))
    return found


def note_switch(run: Interpreter, module: Instance, held: modules.Contents) -> None:
    """After `train()` or `eval()` has set the mode of all that `module` holds."""
    if _running(run).depth:
        # An event would keep the call from being summarised. A layer that it switches is seen as it runs.
        return
    parts = [part for _, _, part in held.modules if isinstance(part, Instance)]
    steps = run.steps
    # torch calls each child's own `train`, which may keep some layers as they are.
    overriding = (
        p for p in parts[1:] if "train" in p.attributes or isinstance(p.cls.find("train"), Function)
    )
    unsure = frozenset(inner for part in overriding for _, _, inner in modules.contents(run, part).modules)
    run.steps = steps
    training = _is_training(run, module)
    run.emit(ModeSwitch(run.moment(), module, frozenset(parts), training, unsure, tuple(held.tensors())))


def note_unknown_switch(run: Interpreter) -> None:
    emit_outside_modules(run, ModeSwitch(run.moment()))


def note_unfollowed(run: Interpreter, function: Function) -> None:
    if _running(run).depth or run.is_inert:
        return
    key = ("switches modes", function.node, len(run.live_classes))
    if key not in run.memo:
        run.memo[key] = run.may(Effect.MODE_SWITCH, function.definition)
    if run.memo[key]:
        note_unknown_switch(run)


def note_loaded(run: Interpreter) -> None:
    emit_outside_modules(run, WeightsLoaded(run.moment()))


def note_comparison(run: Interpreter, name: str, operands: list[Value]) -> None:
    if name in ("eq", "ne", "sub") and len(operands) == 2:
        if not any(isinstance(operand, Const) for operand in operands):
            emit_outside_modules(run, Comparison(run.moment(), is_difference=name == "sub"))

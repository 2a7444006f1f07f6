"""The errors of optimizers, clips, scalers and schedulers."""

from __future__ import annotations

import re
import sys
from typing import TYPE_CHECKING, Any, Iterator
from weakref import ref

import torch

from .. import places
from ..patching import Function, wrap
from ..tape import ByIdentity, operation_of
from .calls import Failure

if TYPE_CHECKING:
    from ..training import Training

_SCALER = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
_PLATEAU = torch.optim.lr_scheduler.ReduceLROnPlateau
_NO_METRIC = re.compile(r"(ReduceLROnPlateau\.)?step\(\) missing 1 required positional argument: 'metrics'")
_BREACHES = {
    "unscale_() has already been called": "UNSCALED_TWICE",
    "unscale_() is being called after step()": "UNSCALED_AFTER_STEP",
    "step() has already been called": "STEPPED_TWICE",
    "No inf checks were recorded prior to update": "IDLE_UPDATE",
    "No inf checks were recorded for this optimizer": "UNSCALED_TOO_EARLY",
    "but _scale is None": "UNSCALED_BACKWARD",
}
_schedulers = ByIdentity()  # to where each was made
_scaler_calls = ByIdentity()  # from an optimizer to its last `unscale_` or `step`
_listed: list[Any] = []  # the module whose parameters were last asked for, weakly


def install() -> None:
    def scheduler_made(original: Function, scheduler: Any, /, *args: Any, **keywords: Any) -> None:
        original(scheduler, *args, **keywords)
        _schedulers.set(scheduler, places.here(sys._getframe()))

    def scaler_called(original: Function, scaler: Any, /, optimizer: Any, *args: Any, **keywords: Any) -> Any:
        result = original(scaler, optimizer, *args, **keywords)
        if scaler._enabled:
            _scaler_calls.set(optimizer, places.here(sys._getframe()))
        return result

    def listed(original: Function, module: Any, /, *args: Any, **keywords: Any) -> Any:
        _listed[:] = [ref(module)]
        return original(module, *args, **keywords)

    for kind in (_PLATEAU, torch.optim.lr_scheduler.OneCycleLR):
        wrap(kind, "__init__", scheduler_made)
    for name in ("unscale_", "step"):
        wrap(_SCALER, name, scaler_called)
    wrap(torch.nn.Module, "named_parameters", listed)


def explain(run: Training, failure: Failure) -> None:
    for explain_one in (_of_optimizer, _of_clip, _of_scaler, _of_scheduler):
        explain_one(run, failure)


def _of_optimizer(run: Training, failure: Failure) -> None:
    adding = failure.variables("add_param_group")
    if adding is not None and "can't optimize a non-leaf Tensor" in failure.error:
        made = operation_of(adding["param"].grad_fn)
        is_moved = made is not None and made.name in ("to", "cuda")
        failure.send("non-leaf", {"made": made and made.place}, is_moved=is_moved)
    elif "optimizer got an empty parameter list" in failure.error and failure.variables("__init__"):
        module = _listed[0]() if _listed else None
        weights = [] if module is None else list(module.parameters())
        if module is None or any(weight.requires_grad for weight in weights):
            failure.send("no-parameters", is_frozen=None)
            return
        attribute, layer = ("", None) if weights else next(_hidden_layers(module), ("", None))
        links = {"layer": run.modules.get(layer)}
        failure.send("no-parameters", links, is_frozen=bool(weights), attribute=attribute)


def _hidden_layers(module: Any) -> Iterator[tuple[str, Any]]:
    """The layers kept in plain lists, tuples or dicts, each with the container's attribute name."""
    for owner in module.modules():
        for attribute, value in vars(owner).items():
            if type(value) in (list, tuple, dict) and attribute != "_modules":
                for part in value.values() if isinstance(value, dict) else value:
                    if isinstance(part, torch.nn.Module) and list(part.parameters()):
                        yield attribute, part


def _has_gradients(optimizers: Any) -> bool:
    groups = (group for optimizer in optimizers for group in optimizer.param_groups)
    return any(weight.grad is not None for group in groups for weight in group["params"])


def _of_clip(run: Training, failure: Failure) -> None:
    clip = failure.variables("clip_grad_value_")
    if clip is not None and clip.get("grads") == []:
        has_gradients = _has_gradients(optimizer for optimizer, _ in run.optimizers.items())
        is_iterator = isinstance(clip["parameters"], Iterator)
        failure.send("empty-clip", has_gradients=has_gradients, is_iterator=is_iterator, steps=run.steps)


def _of_scaler(run: Training, failure: Failure) -> None:
    breach = next((name for words, name in _BREACHES.items() if words in failure.error), None)
    calls = filter(None, map(failure.variables, ("step", "unscale_", "update")))
    call = next((each for each in calls if isinstance(each.get("self"), _SCALER)), None)
    if breach is None or call is None:
        return
    optimizer, backward = call.get("optimizer"), run.last_backward
    has_gradients = _has_gradients([optimizer] if optimizer else (one for one, _ in run.optimizers.items()))
    links = {"earlier": _scaler_calls.get(optimizer), "backward": backward.stack if backward else None}
    failure.send("scaler-order", links, breach=breach, has_gradients=has_gradients)


def _of_scheduler(run: Training, failure: Failure) -> None:
    if _NO_METRIC.fullmatch(failure.error):
        made = [place for scheduler, place in _schedulers.items() if isinstance(scheduler, _PLATEAU)]
        if made:
            backward = run.last_backward.stack if run.last_backward else None
            failure.send("no-metric", {"made": made[-1], "backward": backward})
    elif failure.error.startswith("Tried to step") and (call := failure.variables("get_lr")):
        failure.send("overrun", {"made": _schedulers.get(call["self"])}, length=call["self"].total_steps)

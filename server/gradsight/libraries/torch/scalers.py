"""The gradient scaler."""

from __future__ import annotations

from functools import partial

from gradsight.domain.choices import boolean, options
from gradsight.domain.guards import FALSE
from gradsight.domain.step_events import Scaler, ScalerCall
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import NONE, YES, Call, Const, Instance, Value, constant
from gradsight.interp.core import calls, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import define_class, does_nothing, method, named_arguments
from gradsight.libraries.torch import creation, optimizers, parallel
from gradsight.libraries.torch.operands import as_tensor

SCALER = define_class("torch.GradScaler")
_SETTINGS = "init_scale growth_factor backoff_factor growth_interval enabled"


def _init(own_device: str, run: Interpreter, instance: Instance, call: Call) -> Value:
    given = named_arguments(call, _SETTINGS if own_device else f"device {_SETTINGS}")
    wanted = given.get("enabled") or (run.unknown_here() if call.more_kwargs or call.more_args else YES)
    devices = options(given.get("device") or Const(own_device or "cuda"), run.pc)
    on_cuda = any_of(guard for guard, device in devices if constant(device) == "cuda")
    off = on_cuda & ~parallel.gpus(run).exceeds(0) if on_cuda else FALSE
    enabled = run.settle(operators.truth(run, wanted) & ~off)
    needs_gpu = bool(off) or not all(isinstance(device, Const) for _, device in devices)
    run.memo["scaler", instance] = Scaler(instance, enabled, needs_gpu)
    _note(run, instance, "__init__")
    return NONE


method(SCALER, "__init__")(partial(_init, ""))
for _device in ("cuda", "cpu"):
    _variant = define_class(
        f"torch.{_device}.amp.GradScaler", SCALER, f"torch.{_device}.amp.grad_scaler.GradScaler"
    )
    method(_variant, "__init__")(partial(_init, _device))
does_nothing(SCALER, "load_state_dict")
method(SCALER, "state_dict")(lambda run, instance, call: run.unknown_here())


def _note(
    run: Interpreter, instance: Instance, name: str, optimizer: Value | None = None, scaled: Value = NONE
) -> None:
    if (scaler := run.memo.get(("scaler", instance))) is not None:
        held = optimizers.parameters_of(run, optimizer) if isinstance(optimizer, Instance) else None
        tensor = scaled if isinstance(scaled, Tensor) else None
        run.emit(ScalerCall(run.moment(), scaler, name, optimizer, held, tensor))


def scale(run: Interpreter, loss: Value) -> Value:
    tensor = as_tensor(run, loss)
    return loss if tensor is None else creation.copy(run, tensor, tensor.dtype)


@method(SCALER, "scale", spreads=True)
def _scale(run: Interpreter, instance: Instance, call: Call) -> Value:
    scaled = scale(run, call.get(0, "outputs") or NONE)
    _note(run, instance, "scale", scaled=scaled)
    return scaled


@method(SCALER, "unscale_", spreads=True)
def _unscale(run: Interpreter, instance: Instance, call: Call) -> Value:
    _note(run, instance, "unscale_", call.get(0, "optimizer") or run.unknown())
    return NONE


@method(SCALER, "step", spreads=True)
def _step(run: Interpreter, instance: Instance, call: Call) -> Value:
    optimizer = call.get(0, "optimizer") or NONE
    _note(run, instance, "step", optimizer)
    return calls.call_method(run, optimizer, "step")


@method(SCALER, "update")
def _update(run: Interpreter, instance: Instance, call: Call) -> Value:
    # `update(new_scale)` does not need an earlier `step` or `unscale_`.
    _note(run, instance, "set_scale" if call.values else "update")
    return NONE


@method(SCALER, "get_scale")
def _get_scale(run: Interpreter, instance: Instance, call: Call) -> Value:
    _note(run, instance, "get_scale")
    return run.unknown_here("float")


@method(SCALER, "is_enabled")
def _is_enabled(run: Interpreter, instance: Instance, call: Call) -> Value:
    scaler: Scaler | None = run.memo.get(("scaler", instance))
    return run.unknown_here() if scaler is None else boolean(run.settle(scaler.enabled))

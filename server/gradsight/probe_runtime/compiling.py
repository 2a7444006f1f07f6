"""Switches `torch.compile` off, except where one of torch's own operators is built on it."""

from __future__ import annotations

import functools
import sys
from typing import Any

import torch
from torch.overrides import _get_current_function_mode_stack, handle_torch_function

from . import channel
from .patching import Function, wrap

# `cond`, `while_loop`, `flex_attention` and the like need their functions captured as graphs.
_BUILT_ON_IT = ("torch._higher_order_ops.", "torch.nn.attention.")


def install(tracer: type) -> None:
    def higher_order_operator(compiled: Function, /, *args: Any, **keywords: Any) -> Any:
        """Show the call to the tracer as one operation. It is off inside, or Dynamo would trace it."""
        if any(isinstance(mode, tracer) for mode in _get_current_function_mode_stack()):
            return handle_torch_function(higher_order_operator, (), compiled, *args, **keywords)
        return compiled(*args, **keywords)

    def compile(original: Function, model: Any = None, **options: Any) -> Any:
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if caller.startswith(_BUILT_ON_IT) and options.get("fullgraph") and model is not None:
            return functools.partial(higher_order_operator, original(model, **options))
        return _eagerly(original, model)

    wrap(torch, "compile", compile)


def _eagerly(compile: Function, model: Any = None) -> Any:
    """Leave the model uncompiled. Compiling would take minutes, and hide the source lines."""
    channel.note("torch.compile was switched off: the program ran eagerly.")
    if model is None:
        return functools.partial(_eagerly, compile)
    if not isinstance(model, torch.nn.Module):
        return model
    wrapper = compile(model, backend="eager")  # keeps `_orig_mod` and the state_dict keys
    wrapper.forward = model.__call__
    return wrapper

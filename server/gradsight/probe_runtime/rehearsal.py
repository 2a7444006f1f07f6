"""Running one node of a graph ahead of the backward, where nothing can notice.

Autograd's engine runs hooks, fills `.grad` and frees the graph. A direct call of a node does none of it.
"""

from __future__ import annotations

import builtins
import dis
import functools
import math
import threading
from types import CodeType
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .patching import Function, wrap
from .tape import has_values, storage_key, tensors_in

_PASS_THROUGH = {"torch.nn.modules._functions.BackwardHookFunction", "torch.nn.parallel.distributed._DDPSink"}
_COPIES = "torch.nn.parallel._functions"  # DataParallel's, between devices
_PLAIN = (bool, int, float, str, type(None), torch.dtype, torch.device, torch.Tensor, torch.nn.Parameter)
_BUILTINS = {"abs", "bool", "float", "int", "len", "max", "min", "range", "tuple"}
_STORES = ("STORE_ATTR", "STORE_GLOBAL", "DELETE_ATTR", "DELETE_GLOBAL", "IMPORT_NAME")
_READS = {"saved_tensors", "needs_input_grad", "shape", "dtype", "device", "ndim", "T", "float", "type"}
_NO_MATHS = {"backward", "requires_grad_", "retain_grad", "detach_", "from_file", "record_stream", "rename_"}


class Refused(Exception):
    """The message names the obstacle, such as "a checkpoint", to complete a sentence."""


class _State(threading.local):
    is_running = False


state = _State()


def check_saved(tensor: torch.Tensor, version: int) -> None:
    if tensor._version != version:
        raise Refused("an overwritten tensor")
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise Refused("a subclass of Tensor")
    if has_values(tensor) and tensor.numel() and not tensor.untyped_storage().size():
        raise Refused("a weight that only a hook loads")  # as in FSDP; reading it would crash


def install(own_unpack: Function) -> None:
    """Refuse other saved-tensor hooks during a rehearsal: a checkpoint's would rerun the forward pass."""

    def guarded(unpack: Function) -> Function:
        if unpack == own_unpack or getattr(unpack, "__qualname__", "").startswith("save_on_cpu."):
            return unpack
        is_checkpoint = getattr(unpack, "__module__", "") == "torch.utils.checkpoint"

        @functools.wraps(unpack)
        def checked(packed: Any) -> Any:
            if state.is_running:
                raise Refused("a checkpoint" if is_checkpoint else "a hook on saved tensors")
            return unpack(packed)

        return checked

    autograd = torch._C._autograd
    wrap(
        autograd, "_push_saved_tensors_default_hooks", lambda push, pack, unpack: push(pack, guarded(unpack))
    )
    wrap(autograd.SavedTensor, "register_hooks", lambda add, on, pack, unpack: add(on, pack, guarded(unpack)))


def rehearse(node: Any, gradients: list[Any]) -> list[Any]:
    """The gradient for each edge that leads to a node, shaped and cast as the engine would do it."""
    edges = node.next_functions
    state.is_running = True
    try:
        if hasattr(node, "_forward_cls"):
            results = _of_function(node, gradients)
        elif type(node).__name__ == "CppFunction":
            raise Refused("TorchScript or a C++ extension")
        else:
            results = [
                result for result, edge in zip(_listed(node(*gradients)), edges) if edge[0] is not None
            ]
    finally:
        state.is_running = False
    edges = [edge for edge in edges if edge[0] is not None]
    if len(results) != len(edges):
        raise Refused(node.name())
    return [None if result is None else _fitted(result, *edge) for result, edge in zip(results, edges)]


def may_run_backward(node: Any) -> bool:
    kind = getattr(node, "_forward_cls", None)
    return kind is not None and not (_passes_through(kind) or kind.__module__ == _COPIES)


def _passes_through(kind: Any) -> bool:
    return f"{kind.__module__}.{kind.__name__}" in _PASS_THROUGH


def _listed(results: Any) -> list[Any]:
    return list(results) if isinstance(results, tuple) else [results]


def _fitted(gradient: Any, node: Any, index: int) -> Any:
    wanted = node._input_metadata[index]
    if type(gradient) is not torch.Tensor:
        raise Refused("a subclass of Tensor")
    if list(gradient.shape) != list(wanted.shape):
        gradient = gradient.sum_to_size(wanted.shape)
    if gradient.is_complex() and not wanted.dtype.is_complex:
        gradient = gradient.real
    return gradient.to(getattr(wanted, "device", gradient.device), wanted.dtype)


def _of_function(node: Any, gradients: list[Any]) -> list[Any]:
    kind = node._forward_cls
    if _passes_through(kind):
        needed = node.needs_input_grad[-len(gradients) :]
        return [gradient for gradient, is_needed in zip(gradients, needed) if is_needed]
    what = (
        "a checkpoint" if kind.__module__ == "torch.utils.checkpoint" else f"the backward of {kind.__name__}"
    )
    if kind.__module__ == _COPIES:
        gradients = [
            torch.zeros(given.shape, dtype=given.dtype, device=given.device) if gradient is None else gradient
            for gradient, given in zip(gradients, node._input_metadata)
        ]
        results = node.apply(*gradients)
    elif all(map(has_values, gradients)) and _only_computes(kind, vars(node)):
        copies = [gradient.clone() for gradient in gradients]
        with _WithoutEffect(copies, what):
            results = node.apply(*copies)
    else:
        raise Refused(what)
    return [result for result, is_needed in zip(_listed(results), node.needs_input_grad) if is_needed]


def _only_computes(kind: Any, context: dict[str, Any]) -> bool:
    """Whether a Function's backward can reach nothing but numbers, tensors and torch's operations."""
    function = kind.backward
    while getattr(function, "__globals__", {}).get("__name__", "").startswith("torch."):
        function = getattr(function, "__wrapped__", None)  # once_differentiable, custom_bwd
    code = getattr(function, "__code__", None)
    if code is None or code.co_freevars or getattr(kind, "clear_saved_tensors_on_access", False):
        return False
    if any(isinstance(constant, CodeType) for constant in code.co_consts):
        return False
    if not _is_plain((*context.values(), function.__defaults__, function.__kwdefaults__)):
        return False
    for instruction in dis.get_instructions(code):
        name = instruction.argval
        if instruction.opname in _STORES:
            return False
        if instruction.opname == "LOAD_GLOBAL":
            value = function.__globals__.get(name, builtins)
            is_module = any(value is module for module in (torch, torch.nn.functional, math))
            if not (is_module or _is_plain(value) or (value is builtins and name in _BUILTINS)):
                return False
        elif instruction.opname in ("LOAD_ATTR", "LOAD_METHOD") and not (name in context or _is_maths(name)):
            return False
    return True


def _is_plain(value: Any) -> bool:
    return all(map(_is_plain, value)) if type(value) in (tuple, torch.Size) else type(value) in _PLAIN


def _is_maths(name: str) -> bool:
    if name in _NO_MATHS or name.startswith("_"):
        return False
    if name in _READS or hasattr(math, name) or isinstance(vars(torch).get(name), torch.dtype):
        return True
    is_operation = hasattr(torch._C._VariableFunctions, name) or callable(getattr(torch.Tensor, name, None))
    return is_operation and hasattr(torch.ops.aten, name)


class _WithoutEffect(TorchDispatchMode):
    """Stops an operation that would draw random numbers, or write to a tensor that was there before."""

    def __init__(self, own: list[Any], what: str) -> None:
        super().__init__()
        self._own, self._what = {storage_key(tensor): tensor for tensor in own}, what

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        keywords, declared = keywords or {}, function._schema.arguments
        given = {**dict(zip((argument.name for argument in declared), args)), **keywords}
        written = [given.get(each.name) for each in declared if each.alias_info and each.alias_info.is_write]
        if "running_mean" in given or torch.Tag.nondeterministic_seeded in function.tags:
            raise Refused(self._what)
        if any(storage_key(tensor) not in self._own for tensor in tensors_in(written)):
            raise Refused(self._what)
        result = function(*args, **keywords)
        old = {storage_key(tensor) for tensor in tensors_in(given.values())}
        self._own.update(
            (storage_key(new), new) for new in tensors_in([result]) if storage_key(new) not in old
        )
        return result

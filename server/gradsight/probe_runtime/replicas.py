"""DataParallel on one device: split the batch, run the replicas in turn, and gather their outputs."""

from __future__ import annotations

import contextlib
import sys
from typing import Any, Iterator

import torch

from . import channel, losses, places
from .patching import Function, wrap
from .tape import KEY, Operation
from .training import Training


def install(run: Training, device: str, replicas: int) -> None:
    if replicas < 2:
        return

    def has_real_gpus() -> bool:
        return device == "cuda" and torch.cuda.device_count() >= replicas

    def make(
        original: Function,
        wrapper: Any,
        module: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
    ) -> None:
        if has_real_gpus():
            original(wrapper, module, device_ids or list(range(replicas)), output_device, dim)
            return
        original(wrapper, module, [0] if device == "cuda" else None, None, dim)
        # DataParallel does not set these two when there is no GPU.
        wrapper.dim, wrapper.device_ids = dim, list(range(replicas) if device_ids is None else device_ids)

    def forward(original: Function, wrapper: Any, /, *args: Any, **keywords: Any) -> Any:
        if has_real_gpus():
            return _marked(run, original(wrapper, *args, **keywords))
        return _in_turn(
            run, wrapper.module, args, keywords, min(replicas, len(wrapper.device_ids)), wrapper.dim
        )

    def once(
        original: Function,
        module: Any,
        inputs: Any,
        device_ids: Any = None,
        output_device: Any = None,
        dim: int = 0,
        module_kwargs: Any = None,
    ) -> Any:
        if has_real_gpus():
            return original(module, inputs, device_ids, output_device, dim, module_kwargs)
        args = inputs if isinstance(inputs, tuple) else () if inputs is None else (inputs,)
        return _in_turn(
            run, module, args, module_kwargs or {}, min(replicas, len(device_ids or range(replicas))), dim
        )

    wrap(torch.nn.DataParallel, "__init__", make)
    wrap(torch.nn.DataParallel, "forward", forward)
    wrap(torch.nn.parallel, "data_parallel", once)


def _in_turn(run: Training, module: Any, args: Any, keywords: Any, count: int, dim: int) -> Any:
    if count < 2:
        return module(*args, **keywords)
    channel.send("simulated", replicas=count)
    shares = _scatter((args, keywords), count, dim)
    # Each replica but the first has buffers of its own, copied before any of them runs.
    buffers = [{}, *(_copied_buffers(module) for _ in shares[1:])]
    outputs = []
    for (own_args, own_keywords), own_buffers in zip(shares, buffers):
        with _swapped(own_buffers):
            outputs.append(module(*own_args, **own_keywords))
    return _gather(run, outputs, dim)


def _copied_buffers(module: Any) -> dict[Any, Any]:
    return {
        (id(part), name): (part, buffer.clone())
        for part in module.modules()
        for name, buffer in part._buffers.items()
        if buffer is not None
    }


@contextlib.contextmanager
def _swapped(buffers: dict[Any, Any]) -> Iterator[None]:
    before = {key: part._buffers[key[1]] for key, (part, _) in buffers.items()}
    for (_, name), (part, buffer) in buffers.items():
        part._buffers[name] = buffer
    try:
        yield
    finally:
        for key, (part, _) in buffers.items():
            part._buffers[key[1]] = before[key]


def _scatter(value: Any, count: int, dim: int) -> list[Any]:
    """As in torch, a small batch gives fewer shares, and what is no tensor goes to all."""
    if isinstance(value, torch.Tensor):
        return [share.clone() for share in value.chunk(count, dim)]  # chunks would share one version
    if isinstance(value, dict) and value:
        return [type(value)(items) for items in zip(*(_scatter(item, count, dim) for item in value.items()))]
    if isinstance(value, (tuple, list)) and value:
        shares = zip(*(_scatter(item, count, dim) for item in value))
        kind: Any = type(value)
        return [kind(*share) if hasattr(value, "_fields") else kind(share) for share in shares]
    return [value] * count


def _gather(run: Training, outputs: list[Any], dim: int) -> Any:
    first, kind = outputs[0], type(outputs[0])
    if isinstance(first, torch.Tensor):
        if first.dim() > 0:
            return torch.cat(outputs, dim)
        return _mark(run, torch.stack(outputs), losses.reduction_of(first.grad_fn))
    if first is None:
        return None
    if isinstance(first, dict):
        return kind((key, _gather(run, [output[key] for output in outputs], dim)) for key in first)
    parts = [_gather(run, list(same), dim) for same in zip(*outputs)]  # raises for a number, as torch does
    return kind(*parts) if hasattr(first, "_fields") else kind(parts)


def _mark(run: Training, gathered: torch.Tensor, reduction: str) -> torch.Tensor:
    operation = Operation("DataParallel", places.here(sys._getframe()))
    operation.is_gather, operation.shape, operation.reduction = True, tuple(gathered.shape), reduction
    if gathered.grad_fn is None:
        run.origins.set(gathered, operation)
    else:
        node: Any = gathered.grad_fn
        node.metadata[KEY] = operation
    return gathered


def _marked(run: Training, output: Any) -> Any:
    """Mark the outputs of a real DataParallel that were a scalar on each GPU."""
    if isinstance(output, (dict, tuple, list)):
        for part in output.values() if isinstance(output, dict) else output:
            _marked(run, part)
    elif isinstance(output, torch.Tensor) and getattr(output.grad_fn, "unsqueezed_scalar", False):
        _mark(run, output, losses.reduction_of(output.grad_fn.next_functions[0][0]))  # type: ignore[union-attr]
    return output

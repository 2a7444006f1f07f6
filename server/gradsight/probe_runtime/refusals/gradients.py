"""Gradients that autograd never filled: a `.grad` that is None, and an input that `autograd.grad` refuses."""

from __future__ import annotations

import sys
from collections import deque
from types import FrameType
from typing import TYPE_CHECKING, Any, NamedTuple
from weakref import ref

import torch

from .. import channel, places
from ..patching import Function, wrap
from ..places import Place
from ..tape import parents, walk
from .calls import Failure, made_at

if TYPE_CHECKING:
    from ..training import BackwardCall, Training

MAX_READS = 32


class _Read(NamedTuple):
    backwards: int  # how many backward calls came before the read
    facts: dict[str, Any]


_reads: dict[Place, _Read] = {}  # the user's reads of `.grad` that gave None, latest last
_clears: deque[tuple[Any, Place | None]] = deque(maxlen=8)  # an optimizer or a module, weakly


def install() -> None:
    def zero_grad(original: Function, owner: Any, /, *args: Any, **keywords: Any) -> Any:
        _clears.appendleft((ref(owner), places.here(sys._getframe())))
        return original(owner, *args, **keywords)

    wrap(torch.optim.Optimizer, "zero_grad", zero_grad)
    wrap(torch.nn.Module, "zero_grad", zero_grad)


def note_read(run: Training, tensor: torch.Tensor, gradient: Any, frame: FrameType) -> Any:
    """Gives back `gradient`, which `frame` has just read from `tensor`."""
    if (gradient is None or _reads) and places.is_users(frame):
        place = places.of_frame(frame, frame.f_code)
        if place not in _reads or _reads[place].backwards != run.backwards:
            _reads.pop(place, None)
            try:
                if gradient is None:
                    with torch._C.DisableTorchFunction():
                        _reads[place] = _Read(run.backwards, _absence(run, tensor, places.stack(frame)))
            except Exception:
                channel.own_error()
    return gradient


def _absence(run: Training, tensor: torch.Tensor, stack: list[Place]) -> dict[str, Any]:
    cause, is_input, last = None, False, run.last_backward
    if not tensor.requires_grad:
        reason, cause = "NOT_REQUIRED", _cut_at(run, tensor)
    elif not tensor.is_leaf and not tensor.retains_grad:
        reason, cause = "NON_LEAF", made_at(tensor)
        leaves = (getattr(node, "variable", None) for node in walk([tensor.grad_fn]))
        is_input = not any(isinstance(leaf, torch.nn.Parameter) for leaf in leaves)
    elif last is None or not run.has_reached(tensor):
        reason = "UNUSED" if last else "EARLY"
    else:
        cause = next((at for owner, at in _clears if _holds(owner(), tensor)), None)
        # `autograd.grad` fills no `.grad`, so a read after it is still early.
        reason = "EARLY" if cause is None and last.function == "grad" else "CLEARED"
    backward = last.stack if last else []
    return {"stack": stack, "reason": reason, "cause": cause, "backward": backward, "is_input": is_input}


def _cut_at(run: Training, tensor: torch.Tensor) -> Place | None:
    cut = run.origins.get(tensor)
    return cut.place if cut else None


def _holds(owner: Any, tensor: torch.Tensor) -> bool:
    groups = (group["params"] for group in getattr(owner, "param_groups", ()))
    weights = owner.parameters() if isinstance(owner, torch.nn.Module) else (w for g in groups for w in g)
    return any(weight is tensor for weight in weights)


def explain_none(failure: Failure) -> None:
    """Send the recent `.grad` reads that gave None. The syntax tree tells later which one failed."""
    if _reads:
        failure.send("none-gradient", reads=[read.facts for read in _reads.values()][::-1][:MAX_READS])


def explain_input(run: Training, call: BackwardCall, error: str) -> bool:
    is_unused = "not have been used in the graph" in error
    if call.function != "grad" or not (is_unused or "does not require grad" in error):
        return False
    nodes = set(walk(root.grad_fn for root in call.roots))
    used = {id(getattr(node, "variable", None)) for node in nodes} | set(map(id, call.roots))
    for index, tensor in enumerate(call.inputs):
        if not isinstance(tensor, torch.Tensor):
            continue
        if not tensor.requires_grad:
            reason, cause = "NOT_REQUIRED", _cut_at(run, tensor)
        elif is_unused and tensor.grad_fn not in nodes and id(tensor) not in used:
            reason, cause = "COPY" if _is_made_from(tensor.grad_fn, nodes) else "UNUSED", made_at(tensor)
        else:
            continue
        facts = {"reason": reason, "index": index, "inputs": len(call.inputs), "in_backward": True}
        places.send_fault("unreached-input", [*call.stack], error, {"cause": cause}, **facts)
        return True
    return False


def _is_made_from(node: Any, graph: set[Any]) -> bool:
    while node is not None and node not in graph:
        sources = parents(node)
        node = sources[0] if len(sources) == 1 else None
    return node is not None

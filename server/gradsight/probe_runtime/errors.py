"""Which fault an error of PyTorch's stands for. It counts only if the program does not catch it."""

from __future__ import annotations

import sys
from typing import TYPE_CHECKING, Any

import torch

from . import channel, device_errors, losses, places
from .places import Place
from .refusals import functions, gradients, layers, steps, targets
from .refusals.calls import Failure
from .saves import ERROR, HarmfulWrite
from .tape import Operation, operation_of, storage_key, tensors_in, walk

if TYPE_CHECKING:
    from .training import BackwardCall, Training

_READS = {"item": "item", "__bool__": "bool", "__float__": "float", "__int__": "int", "__format__": "format"}
_READS.update({"__getitem__": "index", "numpy": "numpy", "__array__": "numpy"})
before_loss, note_gradient_read = targets.before_loss, gradients.note_read


def install() -> None:
    """Keeps the little that an error's own frames do not show."""
    for part in (functions, gradients, steps):
        part.install()


def of_operation(run: Training, operation: Operation, args: Any, keywords: Any, error: str) -> None:
    stack: list[Any] = places.stack(sys._getframe())
    tensors = tensors_in([*args, *keywords.values()])
    how = _READS.get(operation.name)
    if not tensors:
        return
    first = tensors[0]
    if "its base or another view of its base has been modified inplace" in error:
        write = next(
            filter(None, (run.saves.last_write.get(storage_key(tensor)) for tensor in tensors)), None
        )
        at = [write.place] if write else stack
        places.send_fault("leaf-write", at, error, {"used": stack[:1]}, target="base", is_trained=False)
    elif "leaf Variable that requires grad" in error or "is being modified inplace" in error:
        base = first if first._base is None else first._base
        is_trained = isinstance(base, torch.nn.Parameter) or (base.is_leaf and base.grad is not None)
        target = "parameter" if isinstance(base, torch.nn.Parameter) else "leaf"
        if "leaf Variable" not in error:
            target = "view"
        HarmfulWrite(operation.name, run.modules).send(
            "leaf-write", error, {}, target=target, is_trained=is_trained
        )
    elif operation.reduction:
        run.losses.check_call(operation, args, keywords, error)
        if places.latest_error != error:
            targets.explain(Failure.here(error), operation, args, keywords)
    elif how is not None and _is_bad_read(how, first, error):
        links, facts = losses.origin(first, run.origins.get(first))
        places.send_fault("read", stack, error, links, how=how, is_float=first.is_floating_point(), **facts)
    else:  # explain now: DataParallel re-raises a replica's error without its frames
        layers.explain(run, Failure.here(error))


def _is_bad_read(how: str, tensor: torch.Tensor, error: str) -> bool:
    if how == "index":
        return tensor.dim() == 0
    return "requires grad" in error if how == "numpy" else tensor.numel() > 1


def of_backward(run: Training, call: BackwardCall, error: str) -> None:
    def send(kind: str, index: int = 0, links: Any = (), **more: Any) -> None:
        facts = {"function": call.function, "index": index, "roots": len(call.roots), "in_backward": True}
        has_gradient = any(gradient is not None for gradient in call.gradients)
        links = {**dict(links), "returned": _returned(call, index)}
        places.send_fault(kind, [*call.stack], error, links, has_gradient=has_gradient, **facts, **more)

    for index, (root, gradient) in enumerate(zip(call.roots, call.gradients)):
        if "only for scalar outputs" in error and gradient is None and root.numel() != 1:
            links, facts = losses.origin(root, None)
            return send("non-scalar", index, links, **facts)
        if "Mismatch in shape" in error and gradient is not None and gradient.shape != root.shape:
            return send("gradient-shape", index, shape=list(root.shape), gradient=list(gradient.shape))
        if "does not require grad and does not have a grad_fn" in error and not root.requires_grad:
            cut = run.origins.get(root)
            return send("detached", index, {"cut": cut and cut.place}, cut=cut.name if cut else "")
    if "a second time" in error:
        operations = map(operation_of, walk(root.grad_fn for root in call.roots))
        freed = [operation for operation in operations if operation and operation.freed_by]
        shared = next((operation for operation in freed if operation.has_saved), freed[0] if freed else None)
        place, steps, function = shared.freed_by if shared and shared.freed_by else (None, run.steps, "")
        links = {"shared": shared and shared.place, "freed": place}
        return send("twice", 0, links, freed_by=function, stepped_since=run.steps > steps, carried=_carried())
    if ERROR in error:
        return run.saves.report_unseen(error, call.stack)
    if gradients.explain_input(run, call, error) or functions.explain(call, error):
        return None
    if "for the MPS device" in error or (run.device == "mps" and "MPS" in error):
        return None  # a kernel that PyTorch lacks there
    is_of_the_set_up = any(words in error for words in ("memory", "CUDA", "cuDNN", "CUBLAS", "NCCL", "gloo"))
    return None if is_of_the_set_up else send("backward-fails")


def _returned(call: BackwardCall, index: int) -> Place | None:
    """Where the user's code last computed a loss that a framework then differentiates."""
    operations = map(operation_of, walk([root.grad_fn for root in call.roots[index : index + 1]]))
    return next((op.place for op in operations if op and op.place and op.place != call.place), None)


def _carried() -> list[tuple[str, str]]:
    """The variables at the backward that hold a graph."""
    frame = next(filter(places.is_users, places.frames()), None)
    found = []
    for name, value in frame.f_locals.items() if frame else ():
        parts = value if type(value) is tuple else (value,)
        if parts and all(isinstance(part, torch.Tensor) and part.grad_fn and part.dim() for part in parts):
            found.append((name, "tuple" if parts is value else "tensor"))
    return found


def _of_refusal(run: Training, error: BaseException, stack: list[Place]) -> None:
    failure = Failure.of(error, stack)
    if not stack or failure.error == places.latest_error:
        return
    if device_errors.has_failed(error):
        if "device-side assert" in failure.error:
            targets.explain_assert(failure.error)
    elif isinstance(error, (AttributeError, TypeError)) and "NoneType" in failure.error:
        gradients.explain_none(failure)
    else:
        layers.explain(run, failure)
        steps.explain(run, failure)


def of_uncaught(run: Training, error: BaseException, stack: list[Place]) -> None:
    """Explain the errors that the tracer never saw: raised outside its mode, or inside a transform."""
    try:
        _of_refusal(run, error, stack)
    except Exception:
        channel.own_error()
    if str(error).startswith(ERROR) and str(error) != run.saves.reported:
        run.saves.report_unseen(str(error), stack)
    if isinstance(error, IndexError) and "invalid index of a 0-dim tensor" in str(error) and stack:
        places.send_fault("read", [*stack], str(error), how="index")
    if not (
        isinstance(error, AttributeError) and "object has no attribute 'backward'" in str(error) and stack
    ):
        return
    value: Any = getattr(error, "obj", None)
    items = (
        value.items() if isinstance(value, dict) else enumerate(value) if type(value) in (list, tuple) else ()
    )
    keys = [
        key for key, item in items if isinstance(item, torch.Tensor) and item.grad_fn and item.numel() == 1
    ]
    facts: dict[str, Any] = {
        "keys": keys,
        "holds_only_losses": bool(keys) and len(keys) == len(value),
        "is_dict": isinstance(value, dict),
    }
    places.send_fault("non-tensor", [*stack], str(error), type=str(error).split("'")[1], **facts)

"""A custom `Function` whose backward is not the derivative of its forward.

Many disagree on purpose: a straight-through estimator, a surrogate for a spike, a gradient reversal or clip.
So only a smooth forward is judged, and only a linear backward that does more than pass its gradient on.
The test calls the user's code again, so it waits for the end of the run.
"""

from __future__ import annotations

import inspect
import sys
import time
from typing import TYPE_CHECKING, Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from .. import places
from ..patching import Function
from ..places import Place
from ..tape import has_values
from ..unseen import unseen
from .check import Backward, Check

if TYPE_CHECKING:
    from ..training import Training

MAX_ELEMENTS = 1 << 20
MAX_FUNCTIONS = 16
MAX_OPERATIONS = 100  # a longer forward is a solver, whose backward holds only at its fixed point
MAX_SECONDS = 3.0
_STEP = 1e-6
_TOLERANCE = 0.05
_DIRECTIONS = 4
_PLAIN = (bool, int, float, str, type(None), torch.Size, torch.dtype)
_STEPWISE = set(
    "round floor ceil trunc frac sign sgn heaviside gt ge lt le eq ne where masked_fill clamp clamp_min "
    "clamp_max hardtanh relu threshold max min amax amin maximum minimum argmax argmin topk sort bucketize "
    "searchsorted floor_divide remainder fmod nan_to_num".split()
)


class _Operations(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        self.names.append(function.overloadpacket.__name__.rstrip("_"))
        return function(*args, **(keywords or {}))


class Functions(Check):
    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self._calls: dict[
            Any, tuple[Place | None, list[Any]]
        ] = {}  # the first of each class, with its arguments
        self._passed_over: set[Any] = set()
        self._trained: set[Any] = set()

    def install(self) -> None:
        original = vars(torch.autograd.Function)["apply"].__func__

        def apply(kind: Any, /, *args: Any, **keywords: Any) -> Any:
            if (kind.__module__, kind.__name__) == ("torch.utils.checkpoint", "CheckpointFunction"):
                with self.run.checks.idle_weights.checkpoint(args):
                    return original(kind, *args, **keywords)
            if kind not in self._calls and kind not in self._passed_over and torch.is_grad_enabled():
                with unseen():
                    self._keep(kind, args, keywords)
            return original(kind, *args, **keywords)

        torch.autograd.Function.apply = classmethod(apply)  # type: ignore[assignment,method-assign]

    def _keep(self, kind: Any, args: Any, keywords: Any) -> None:
        tensors = [each for each in args if isinstance(each, torch.Tensor)]
        if torch._C._get_tracing_state() or not any(tensor.requires_grad for tensor in tensors):
            return
        is_plain = not keywords and all(has_values(each) or type(each) in _PLAIN for each in args)
        is_small = is_plain and sum(tensor.numel() for tensor in tensors) <= MAX_ELEMENTS
        if is_small and len(self._calls) < MAX_FUNCTIONS and _backward_of(kind):
            copies = [
                a.detach().clone().requires_grad_(a.requires_grad) if has_values(a) else a for a in args
            ]
            self._calls[kind] = places.here(sys._getframe()), copies
        else:
            self._passed_over.add(kind)

    def after_backward(self, backward: Backward) -> None:
        if self._calls.keys() - self._trained:
            self._trained.update(getattr(node, "_forward_cls", None) for node in backward.nodes)

    def conclude(self, has_finished: bool) -> None:
        distributed, deadline = torch.distributed, time.monotonic() + MAX_SECONDS
        if distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1:
            return  # the function may wait for the other processes
        for kind, (place, args) in list(self._calls.items()):
            if kind in self._trained and time.monotonic() < deadline:
                try:
                    found = _disagreement(kind.apply, args)
                except Exception:  # it has no kernel for doubles, say
                    continue
                if found is not None:
                    links = {"applied": place}
                    places.send_fault(
                        "wrong-derivative", [_backward_of(kind)], "", links, name=kind.__name__, **found
                    )


def _backward_of(kind: Any) -> Place | None:
    return places.of_function(inspect.unwrap(kind.backward))


def _is_float(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()


def _results(apply: Function, args: list[Any]) -> list[torch.Tensor]:
    """Apply the function to copies of `args`, since it may work in place."""
    result = apply(*(each.clone() if isinstance(each, torch.Tensor) else each for each in args))
    return list(filter(_is_float, result if isinstance(result, tuple) else (result,)))


def _disagreement(apply: Function, given: list[Any]) -> dict[str, Any] | None:
    random = torch.Generator("cpu").manual_seed(0)

    def like(tensor: torch.Tensor) -> torch.Tensor:
        return torch.randn(tensor.shape, generator=random, dtype=torch.float64, device="cpu").to(
            tensor.device
        )

    args = [a.detach().double().requires_grad_(a.requires_grad) if _is_float(a) else a for a in given]
    wanted = [index for index, each in enumerate(args) if _is_float(each) and each.requires_grad]

    def gradients(seeds: list[torch.Tensor]) -> Any:
        with torch.enable_grad():
            pairs = [
                (out, seed.clone()) for out, seed in zip(_results(apply, args), seeds) if out.requires_grad
            ]
            outputs, seeds = map(list, zip(*pairs))
            return torch.autograd.grad(outputs, [args[index] for index in wanted], seeds, allow_unused=True)

    with torch.enable_grad():
        results = _results(apply, args)
    if any(each.dtype != torch.float64 for each in results):
        return None
    seeds = [like(each) * each.requires_grad for each in results]
    with _Operations() as operations:
        found = gradients(seeds)
    if len(operations.names) > MAX_OPERATIONS or _STEPWISE.intersection(operations.names):
        return None
    inputs = [each for each in args if _is_float(each)]
    if any(out.shape == each.shape and torch.equal(out, each) for out in results for each in inputs):
        return None  # an identity is there only for its backward

    def slope(index: int, direction: torch.Tensor, step: float) -> float:
        moved = ([*args[:index], args[index] + h * direction, *args[index + 1 :]] for h in (step, -step))
        above, below = (_results(apply, each) for each in moved)
        return sum(float(((a - b) * seed).sum()) for a, b, seed in zip(above, below, seeds)) / (2 * step)

    # An argument that only the backward reads is there to change the gradient, as in feedback alignment.
    if not all(slope(index, like(each), _STEP) for index, each in enumerate(args) if _is_float(each)):
        return None
    for index, gradient, doubled in zip(wanted, found, gradients([-2 * seed for seed in seeds])):
        if gradient is None or not gradient.any() or not torch.allclose(-2 * gradient, doubled):
            continue
        if any(gradient.shape == seed.shape and torch.equal(gradient, seed) for seed in seeds):
            continue
        directions = [like(gradient) for _ in range(_DIRECTIONS)]
        claimed = [float((gradient * direction).sum()) for direction in directions]
        fine, coarse = ([slope(index, each, step) for each in directions] for step in (_STEP, 10 * _STEP))
        if _distance(fine, coarse) < _TOLERANCE / 100 and _distance(fine, claimed) > _TOLERANCE:
            if not _is_rescaled_line(args[index], results, _distance(fine, claimed, is_scaled=True)):
                return {"position": index, "share": _distance(fine, claimed)}
    return None


def _is_rescaled_line(given: torch.Tensor, results: list[Any], distance: float) -> bool:
    """A gradient that is only scaled or reversed, of a function that only scales."""
    ratios = [out / given for out in results if out.shape == given.shape]
    return distance < _TOLERANCE and any(torch.allclose(each.min(), each.max()) for each in ratios)


def _distance(true: list[float], other: list[float], is_scaled: bool = False) -> float:
    """The error relative to the true slopes. With `is_scaled`, a common factor is ignored."""
    left, right = (torch.tensor(each, dtype=torch.float64, device="cpu") for each in (true, other))
    if is_scaled:
        right = right * (left @ right) / (right @ right)
    return float((left - right).norm() / left.norm())

"""Several means whose gradients are added up for one step, undivided."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from .. import places
from ..places import Place
from ..tape import Operation, operation_of, parents
from ..unseen import unseen
from .check import Backward, Check, Step, gradient_size

if TYPE_CHECKING:
    from ..training import Training


class Accumulation(Check):
    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self._last: tuple[list[Place], Place | None] | None = None  # a backward's stack, and its mean's place
        self._sample: tuple[Any, float | None] | None = None  # a weight, and the size of its gradient then
        self._is_sum = False
        self._is_kept = False  # that gradient was still there when the next backward began

    def before_backward(self) -> None:
        if self._sample is not None:
            self._is_kept = self._is_unchanged()

    def _is_unchanged(self) -> bool:
        return (
            self._sample is not None
            and bool(self._sample[1])
            and self._sample[1] == gradient_size(self._sample[0])
        )

    def after_backward(self, backward: Backward) -> None:
        call = backward.call
        is_plain = len(call.roots) == 1 and call.gradients[0] is None and self.run.optimizers.entries
        mean = _mean_of(self.run.checks.scalers.unscaled(call.roots[0]).grad_fn) if is_plain else None
        weight = next((leaf for leaf in backward.leaves if isinstance(leaf, torch.nn.Parameter)), None)
        if mean is None or weight is None:
            self._forget()
            return
        is_same = self._last == (call.stack, mean.place) and self._sample and self._sample[0] is weight
        self._is_sum = bool(is_same) and self._is_kept
        self._last, self._sample = (call.stack, mean.place), (weight, gradient_size(weight))

    def before_use(self, step: Place | None = None) -> None:
        """A clip, scaler or step uses the gradients. Report, unless the program has rescaled them."""
        with unseen():
            if self._is_sum and self._last and self._is_unchanged():
                stack, mean = self._last
                if self.run.losses.is_new("accumulation", *stack[:1]):
                    places.send_fault("accumulation", [*stack], "", {"returned": mean, "step": step})
        self._forget()

    def before_step(self, step: Step) -> None:
        self.before_use(step.place)

    def _forget(self) -> None:
        self._last, self._sample, self._is_sum = None, None, False


def _mean_of(node: Any) -> Operation | None:
    """The mean behind a scalar, looking past steps that keep its value, like a framework's `/ 1`."""
    root = operation_of(node)
    while (operation := operation_of(node)) is not None and root is not None and root.value is not None:
        if operation.value is None or (operation is not root and operation.value != root.value):
            return None
        if operation.reduction or node.name().startswith("MeanBackward"):
            return operation if operation.reduction in ("", "mean", "batchmean") else None
        if len(parents(node)) != 1:
            return None
        (node,) = parents(node)
    return None

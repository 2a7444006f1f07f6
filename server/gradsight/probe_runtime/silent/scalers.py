"""A `GradScaler`: the steps that it skips, and who uses gradients while they are scaled."""

from __future__ import annotations

import math
import sys
from typing import TYPE_CHECKING, Any

import torch

from .. import channel, places
from ..patching import Function, wrap
from ..places import Place
from ..tape import ByIdentity, operation_of
from ..unseen import unseen
from .check import Backward, Check, Step, gradient_size, weights_of

if TYPE_CHECKING:
    from ..training import Training

# A scaler halves its scale until the gradients are finite. If they are not at this scale, they never will be.
HOPELESS_SCALE = 2.0**-8
MAX_SKIPS = 48  # in a row, for a scale that falls too slowly
_RECENT_STEPS = 6  # a skipped optimizer is expected to retry within this many steps of others
_SCALED_LIMIT = 1e-3  # a clip's limit above this share of the scale may have been multiplied by it


class Scalers(Check):
    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self._losses = ByIdentity()  # from a scaled loss to the original
        self._scale = 1.0
        self._scaling: Place | None = None
        self._scaled: dict[int, Place | None] = {}  # weights with scaled gradients, and their backward
        self._plain: dict[int, Place | None] = {}  # the same for weights with unscaled gradients
        self._sample: tuple[Any, float | None] | None = None  # a scaled gradient's weight, and its size
        self._clips: list[tuple[list[Place], set[int]]] = []  # of scaled gradients, since the last backward
        self._has_shown_scale = False  # after `get_scale()`, the program may rescale by itself
        self._is_inside = False
        self._skips = (
            ByIdentity()
        )  # from an optimizer to how many of its steps were skipped in a row, and when

    def install(self) -> None:
        def scale(original: Function, scaler: Any, /, outputs: Any) -> Any:
            scaled = original(scaler, outputs)
            with unseen():
                pairs = zip(outputs, scaled) if isinstance(scaled, (list, tuple)) else [(outputs, scaled)]
                for given, made in pairs:
                    operation = operation_of(getattr(made, "grad_fn", None))
                    if operation is not None and made is not given:
                        operation.is_scaling, self._scaling = True, operation.place
                        self._scale = float(scaler._scale)
                        self._losses.set(made, given)
            return scaled

        def get_scale(original: Function, scaler: Any, /) -> Any:
            self._has_shown_scale = True
            return original(scaler)

        def unscale(original: Function, scaler: Any, /, optimizer: Any) -> Any:
            self.run.checks.accumulation.before_use()
            result = original(scaler, optimizer)
            if scaler._enabled:
                with unseen():
                    self._unscaled(optimizer)
            return result

        def step(original: Function, scaler: Any, /, optimizer: Any, *args: Any, **keywords: Any) -> Any:
            if not scaler._enabled:
                return original(scaler, optimizer, *args, **keywords)
            self._is_inside = True
            try:
                result = original(scaler, optimizer, *args, **keywords)
            finally:
                self._is_inside = False
            with unseen():
                self._unscaled(optimizer)  # a fused step does that itself
                found = scaler._per_optimizer_states[id(optimizer)]["found_inf_per_device"]
                self._count(optimizer, is_skipped=any(map(bool, found.values())))
            return result

        scaler = getattr(torch.amp, "GradScaler", None) or torch.cuda.amp.GradScaler
        wrap(scaler, "scale", scale)
        wrap(scaler, "get_scale", get_scale)
        wrap(scaler, "unscale_", unscale)
        wrap(scaler, "step", step)

    def unscaled(self, loss: torch.Tensor) -> torch.Tensor:
        own: torch.Tensor | None = self._losses.get(loss)
        return loss if own is None else own

    @property
    def is_suspicious(self) -> bool:  # type: ignore[override]
        """Whether a step was skipped lately. One optimizer may step while another's are skipped."""
        return any(
            self.run.steps - at_step < _RECENT_STEPS for _, (count, at_step) in self._skips.items() if count
        )

    def has_skipped(self, optimizer: Any) -> bool:
        return bool(self._skips.get(optimizer) and self._skips.get(optimizer)[0])

    def _count(self, optimizer: Any, is_skipped: bool) -> None:
        count = (self._skips.get(optimizer) or (0,))[0] + 1 if is_skipped else 0
        self._skips.set(optimizer, (count, self.run.steps))
        if not is_skipped:
            return
        channel.send("skipped step")
        is_hopeless = self._scale <= HOPELESS_SCALE
        self.run.after_skipped_step(weights_of(optimizer), is_hopeless)
        if is_hopeless or count >= MAX_SKIPS:
            self.run.stopping.stop()

    def after_backward(self, backward: Backward) -> None:
        keys, place = backward.keys, backward.call.place
        self._clips = [clip for clip in self._clips if clip[1].isdisjoint(keys)]
        if any(operation.is_scaling for operation in backward.operations):
            self._scaled.update(dict.fromkeys(keys, place))
            self._plain = {key: at for key, at in self._plain.items() if key not in self._scaled}
            weight = next((leaf for leaf in backward.leaves if isinstance(leaf, torch.nn.Parameter)), None)
            self._sample = None if weight is None else (weight, gradient_size(weight))
        elif not any(gradient is not None for gradient in backward.call.gradients):
            self._plain.update(dict.fromkeys(keys.difference(self._scaled), place))

    def _is_as_scaled(self, keys: set[int]) -> bool:
        """Whether the gradients are still scaled: the program has neither divided nor cleared them."""
        if self._sample is None or id(self._sample[0]) not in keys & self._scaled.keys() or self._scale <= 1:
            return False
        weight, size = self._sample
        return bool(size) and math.isfinite(size or 0) and size == gradient_size(weight)

    def before_clip(self, weights: list[Any], limit: float, stack: list[Place]) -> None:
        keys = set(map(id, weights))
        if limit < self._scale * _SCALED_LIMIT and self._is_as_scaled(keys):
            self._clips.append((stack, keys))

    def _unscaled(self, optimizer: Any) -> None:
        keys, here = set(map(id, weights_of(optimizer))), places.here(sys._getframe())
        scaled = [self._scaled.pop(key) for key in keys if key in self._scaled]
        plain = [self._plain.pop(key) for key in keys if key in self._plain]
        for stack, clipped in self._clips:
            if scaled and clipped & keys:
                self._report("SCALED_CLIP", stack, scaled[0], here)
        if plain and not scaled and self._scale > 1 and not self._has_shown_scale:
            self._report("UNSCALED_BACKWARD", plain[:1], here, here)

    def before_step(self, step: Step) -> None:
        if self._is_inside:
            return
        keys = set(map(id, step.weights))
        # Another optimizer may be told the scale in a way of its own.
        is_plain = type(step.optimizer).__module__.startswith("torch.optim.")
        if is_plain and not hasattr(step.optimizer, "grad_scale") and self._is_as_scaled(keys):
            backward = next(self._scaled[key] for key in keys if key in self._scaled)
            self._report("SCALED_STEP", [step.place], backward, None)
        self._plain = {key: at for key, at in self._plain.items() if key not in keys}

    def _report(self, breach: str, at: list[Any], other: Place | None, step: Place | None) -> None:
        if at and self.run.losses.is_new(breach, at[0]):
            links = {"other": other, "step": step, "scaling": self._scaling}
            places.send_fault("scaler", at, "", links, breach=breach)

"""Gradient clips that change no step."""

from __future__ import annotations

import sys
import weakref
from types import GeneratorType
from typing import TYPE_CHECKING, Any, Iterator

import torch

from .. import places
from ..patching import Function, wrap
from ..places import Place
from ..tape import ByIdentity
from ..unseen import unseen
from .check import Backward, Check, Step, has_gradient

if TYPE_CHECKING:
    from ..training import Training

_ONLY_MEASURES = 1e6  # a limit so high is there for the norm that the call returns
MAX_ITERATORS = 64


class _Clip:
    """All the calls from one place."""

    def __init__(self, is_early: bool) -> None:
        self.is_early = is_early  # the first came before any backward
        self.calls = 0
        self.limit = 0.0
        self.matters = False
        self.keys: set[int] = set()
        self.stale: list[tuple[Any, Any]] = []  # weights with the gradients that the last call found, weakly
        self.is_last = False  # no backward or step has come since the last call
        self.beside: list[tuple[Place | None, Place | None]] = []  # steps of other weights right after it
        self.missed: list[tuple[Place | None, Place | None]] = []  # backward and step of its own weights


class Clips(Check):
    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self._clips: dict[tuple[Place, ...], _Clip] = {}
        self._read: dict[int, tuple[Any, Place | None]] = {}  # iterators, with where they were first read
        self._applied = ByIdentity()  # weights that no backward has reached since their step
        self._reached: dict[int, Place | None] = {}
        self._stepped: set[int] = set()  # weights that were in a step, with a gradient or without
        self._clipped: set[int] = set()  # weights clipped since their last step
        self._unclipped: list[tuple[set[int], Place | None, Place | None]] = []  # the latest unclipped steps
        self._is_inside = False

    def install(self) -> None:
        def clip(original: Function, parameters: Any, *args: Any, **keywords: Any) -> Any:
            if self._is_inside:
                return original(parameters, *args, **keywords)
            is_spent = self._is_spent(parameters)
            weights = [parameters] if isinstance(parameters, torch.Tensor) else list(parameters)
            with unseen():
                limit = float(
                    args[0] if args else keywords.get("max_norm", keywords.get("clip_value", "inf"))
                )
                if limit < _ONLY_MEASURES and is_spent and not weights:
                    self._report_spent(parameters)
                elif limit < _ONLY_MEASURES and any(weight.requires_grad for weight in weights):
                    self._note(weights, limit)
                self._note_read(parameters)
            self._is_inside = True
            try:  # an empty generator is passed on, since torch warns of it
                return original(weights or parameters, *args, **keywords)
            finally:
                self._is_inside = False

        def made(original: Function, optimizer: Any, /, *args: Any, **keywords: Any) -> None:
            self._note_read(args[0] if args else keywords.get("params"))
            original(optimizer, *args, **keywords)

        for owner in (torch.nn.utils, torch.nn.utils.clip_grad):
            for name in ("clip_grad_norm_", "clip_grad_value_", "clip_grads_with_norm_"):
                wrap(owner, name, clip)
        wrap(torch.optim.Optimizer, "__init__", made)

    def _note_read(self, weights: Any) -> None:
        if (
            isinstance(weights, Iterator)
            and id(weights) not in self._read
            and len(self._read) < MAX_ITERATORS
        ):
            self._read[id(weights)] = weights, places.here(sys._getframe())

    def _is_spent(self, weights: Any) -> bool:
        """Whether an iterator was read before. One that is merely empty, as for a frozen model, is not."""
        return id(weights) in self._read or (isinstance(weights, GeneratorType) and weights.gi_frame is None)

    def _report_spent(self, weights: Any) -> None:
        stack = places.stack(sys._getframe())
        if stack and self.run.losses.is_new("spent", stack[0]):
            places.send_fault("spent-clip", [*stack], "", {"read": self._read.get(id(weights), (0, None))[1]})

    def _note(self, weights: list[Any], limit: float) -> None:
        stack, keys = places.stack(sys._getframe()), set(map(id, weights))
        self.run.checks.accumulation.before_use()
        self.run.checks.scalers.before_clip(weights, limit, stack)
        clip = self._clips.setdefault(tuple(stack), _Clip(keys.isdisjoint(self._reached)))
        clip.calls, clip.keys, clip.limit, clip.is_last = clip.calls + 1, keys, limit, True
        if any(self._is_fresh(weight) for weight in weights):
            clip.matters = True
            self._clipped |= keys
        elif not clip.matters:
            clip.stale = [(weakref.ref(w), weakref.ref(w.grad)) for w in weights if has_gradient(w)]
            reached = keys & self._reached.keys()  # the others may be a part that trains only later
            clip.missed += [(backward, step) for own, backward, step in self._unclipped if own & reached][-1:]

    def _is_fresh(self, weight: Any) -> bool:
        """Whether no step has used this gradient yet. It may also be assigned, or come from a checkpoint."""
        if weight.grad is None:
            return False
        applied = self._applied.get(weight)
        if applied is None:
            return True
        is_same = applied[0]() is weight.grad and applied[1] == weight.grad._version
        return not is_same and has_gradient(weight)

    def after_backward(self, backward: Backward) -> None:
        self._reached.update(dict.fromkeys(backward.keys, backward.call.place))
        for clip in self._clips.values():
            clip.is_last = False
        for key in backward.keys.intersection(self._applied.entries):
            self._applied.entries.pop(key, None)

    def before_step(self, step: Step) -> None:
        keys = set(map(id, step.weights))
        backward = next((self._reached[key] for key in keys if key in self._reached), None)
        if backward and keys.isdisjoint(self._clipped):
            self._unclipped = [*self._unclipped[-8:], (keys, backward, step.place)]
            for clip in self._clips.values():
                if clip.is_last and keys.isdisjoint(clip.keys):
                    clip.beside.append((step.place, self.run.optimizer_places.get(step.optimizer)))
        for clip in self._clips.values():
            kept = ((weight(), gradient()) for weight, gradient in clip.stale)
            clip.matters |= any(id(w) in keys and g is not None and w.grad is g for w, g in kept)
            clip.is_last = False
        self._clipped -= keys
        self._stepped |= keys

    def after_step(self, step: Step) -> None:
        for weight in step.weights:
            if weight.grad is not None:
                self._applied.set(weight, (weakref.ref(weight.grad), weight.grad._version))

    @property
    def is_suspicious(self) -> bool:  # type: ignore[override]
        return any(not clip.matters and clip.calls < 3 for clip in self._clips.values())

    def conclude(self, has_finished: bool) -> None:
        for stack, clip in self._clips.items():
            if clip.matters or not stack:
                continue
            self.run.losses.evidence("ineffective-clipping", stack[0])
            # A part that has its own steps, and no gradient yet, may start to train after the probe stops.
            may_train_later = clip.keys & self._stepped and clip.keys.isdisjoint(self._reached)
            if may_train_later and not has_finished:
                continue
            if len(clip.beside) == clip.calls > 1:
                step, optimizer = clip.beside[0]
                links = {"step": step, "optimizer": optimizer}
                places.send_fault("other-clip", [*stack], "", links, clip_limit=clip.limit)
            elif len(clip.missed) > 1 and not clip.beside:
                links = dict(zip(("backward", "step"), clip.missed[0]))
                facts = {"is_early": clip.is_early, "clip_limit": clip.limit}
                places.send_fault("misplaced-clip", [*stack], "", links, **facts)

"""A `sample()` that goes on into a layer, where only `rsample()` could train its distribution."""

from __future__ import annotations

import functools
import sys
from typing import TYPE_CHECKING, Any, Iterator

import torch
from torch.distributions import Distribution

from .. import places
from ..patching import Function, wrap
from ..places import Place
from ..tape import ByIdentity, Operation, has_values, operation_of, tensors_in
from ..unseen import unseen
from .check import Backward, Check, parameters_behind

if TYPE_CHECKING:
    from ..training import Training

_LAYERS = {"linear", "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "matmul", "addmm"}
_PLAIN = set(
    "tanh sigmoid clamp add __add__ __radd__ mul __mul__ __rmul__ div __truediv__ view reshape flatten "
    "squeeze unsqueeze to float".split()
)
MAX_DRAWS = 64  # at one place, between two backward calls


class _Draws:
    """The `sample()` calls at one place."""

    def __init__(self, place: Place | None) -> None:
        self.place, self.count = place, 0
        self.weights: set[int] = set()  # the parameters behind the distribution
        self.used_at: Place | None = None  # the layer, if a backward has passed it
        self.is_used = self.is_scored = False  # in the backward that has just run
        self.is_in_one_loss = False  # one backward both used and scored it
        self.is_meant = False


class Samples(Check):
    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self.marked = ByIdentity()
        self._draws: dict[Place | None, _Draws] = {}
        self._distributions = ByIdentity()  # to the draws from them
        self._has_weighted_score = False  # a `log_prob` is weighted by a reward, as in REINFORCE
        self._depth = 0

    def install(self) -> None:
        def around(note: Function) -> Function:
            def wrapper(original: Function, /, *args: Any, **keywords: Any) -> Any:
                self._depth += 1
                try:
                    result = original(*args, **keywords)
                finally:
                    self._depth -= 1
                if not self._depth and args and torch.is_grad_enabled():
                    with unseen():
                        note(result, *args, *keywords.values())
                return result

            return wrapper

        kinds = {kind for kind in vars(torch.distributions).values() if isinstance(kind, type)}
        for kind in (kind for kind in kinds if issubclass(kind, Distribution)):
            for name, note in (("sample", self._drawn), ("log_prob", self._scored)):
                if name in vars(kind):
                    wrap(kind, name, around(note))
        for owner in (torch.distributions, torch.distributions.kl):
            wrap(owner, "kl_divergence", around(self._compared))

    def _drawn(self, sample: Any, distribution: Any, *_: Any) -> None:
        if not distribution.has_rsample or not has_values(sample) or sample.requires_grad:
            return
        place = places.here(sys._getframe())
        draws = self._draws.setdefault(place, _Draws(place))
        nodes = [tensor.grad_fn for tensor in _tensors_of(distribution) if tensor.grad_fn is not None]
        if nodes and draws.count < MAX_DRAWS:
            draws.count += 1
            draws.weights = draws.weights or set(map(id, parameters_behind(nodes)))
            self.marked.set(sample, draws)
            self._distributions.set(distribution, draws)

    def _scored(self, score: Any, distribution: Any, value: Any = None) -> None:
        draws = self._distributions.get(distribution)
        if not has_values(score) or score.grad_fn is None:
            return
        if self._draws and not self._has_weighted_score:
            score.grad_fn.register_prehook(self._weigh)
        if draws is not None and self.marked.get(value) is not draws:
            draws.is_meant = True  # it is fitted to data, and the sample only serves as the next input
        self._compared(score, distribution)

    def _compared(self, result: Any, distribution: Any, *_: Any) -> None:
        draws, operation = self._distributions.get(distribution), operation_of(result.grad_fn)
        if draws is not None and operation is not None:
            operation.when_trained += (functools.partial(setattr, draws, "is_scored", True),)

    def _weigh(self, gradients: Any) -> None:
        """Note a weighted `log_prob`. A reward weights each sample differently, unlike an entropy term."""
        with unseen():
            for weights in filter(has_values, gradients):
                is_batch = weights.dim() > 0 and len(weights) > 1
                self._has_weighted_score |= not is_batch or not 0 != weights.min() == weights.max()

    def follow(self, operation: Operation, args: Any, result: torch.Tensor) -> None:
        draws = next(filter(None, map(self.marked.get, tensors_in(args))), None)
        if draws is None or self._depth or not torch.is_grad_enabled():
            return
        if operation.name in _LAYERS:
            operation.when_trained += (functools.partial(self._use, draws, operation.place),)
        elif operation.name in ("cat", "concat") or (operation.name in _PLAIN and not result.requires_grad):
            self.marked.set(result, draws)
        elif result.requires_grad:
            draws.is_meant = True  # a score or a straight-through estimator, written by hand

    def _use(self, draws: _Draws, place: Place | None) -> None:
        draws.is_used, draws.used_at = True, draws.used_at or place

    def after_backward(self, backward: Backward) -> None:
        for draws in self._draws.values():
            draws.is_in_one_loss |= draws.is_used and draws.is_scored
            draws.is_used, draws.is_scored, draws.count = False, False, 0

    def conclude(self, has_finished: bool) -> None:
        idle = self.run.checks.idle_weights
        for draws in self._draws.values():
            if draws.used_at is None or draws.is_meant or self._has_weighted_score:
                continue
            self.run.losses.evidence("detached-loss", draws.place)
            if draws.is_in_one_loss or (draws.weights and all(map(idle.is_idle, draws.weights))):
                links = {"used": draws.used_at}
                places.send_fault("cut", [draws.place], "", links, how="sample", is_term=False)


def _tensors_of(distribution: Any) -> Iterator[torch.Tensor]:
    for value in vars(distribution).values():
        if isinstance(value, Distribution):
            yield from _tensors_of(value)
        elif isinstance(value, torch.Tensor):
            yield value

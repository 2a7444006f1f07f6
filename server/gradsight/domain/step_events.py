"""The events around an optimizer's step: clipping, the gradient scaler and schedulers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

from gradsight.domain.guards import Guard
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Event
from gradsight.domain.values import Instance, Value
from gradsight.syntax.files import Site


class Spent(NamedTuple):
    """An iterator has given all its items."""

    guard: Guard
    made_at: Site
    used_at: Site


@dataclass(eq=False)
class Clip(Event):
    is_by_value: bool  # `clip_grad_value_`; false for `clip_grad_norm_`
    parameters: dict[Tensor, Guard]  # the parameters that are in sight
    is_partial: bool  # it may also be given parameters that are out of sight
    limit: Value | None
    spent: tuple[Spent, ...] = ()  # if the parameters come from an iterator that was read before
    unscales: bool = False  # it unscales first, as `accelerator.clip_grad_norm_` does


class Scaler(NamedTuple):
    """What a gradient scaler was made with."""

    instance: Instance
    enabled: Guard
    needs_gpu: bool  # it turns itself off without one


@dataclass(eq=False)
class ScalerCall(Event):
    scaler: Scaler
    method: str  # "__init__", "scale", "unscale_", "step", "update", "set_scale" or "get_scale"
    optimizer: Value | None = None
    parameters: dict[Tensor, Guard] | None = None  # of the optimizer, if any are in sight
    scaled: Tensor | None = None  # what `scale` returns, if that is one tensor


@dataclass(eq=False)
class SchedulerMade(Event):
    scheduler: Instance
    optimizer: Value
    lengths: dict[str, Value]  # the arguments that count its steps, by name
    is_handed_on: bool = False  # it is given to another scheduler, such as SequentialLR
    is_constant: bool = False  # its steps may change nothing
    is_step_looked_up: bool = False  # the program reads its `.step`, so a callback may call it


@dataclass(eq=False)
class SchedulerStep(Event):
    made: SchedulerMade
    optimizer: Value
    is_positioned: bool  # `step` gets an epoch or a metric, so the number of calls does not matter
    lacks_metric: bool = False

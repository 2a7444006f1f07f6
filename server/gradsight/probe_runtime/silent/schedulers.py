"""Schedulers that step too early, or for an optimizer that has been replaced."""

from __future__ import annotations

import sys
import weakref
from typing import TYPE_CHECKING, Any

import torch

from .. import places
from ..patching import Function, wrap
from ..places import Place
from ..tape import ByIdentity
from ..unseen import unseen
from .check import Check, Step, weights_of

if TYPE_CHECKING:
    from ..training import Training


class _Schedule:
    def __init__(self, place: Place | None, optimizer: Any) -> None:
        self.place, self.optimizer = place, weakref.ref(optimizer)
        self.first_step: Place | None = None  # where the optimizer first stepped
        self.steps: list[Place | None] = []
        self.early = 0  # scheduler steps before the optimizer's first
        self.at_step = 0  # the optimizer's step count at the scheduler's last step


class Schedulers(Check):
    def __init__(self, run: Training) -> None:
        super().__init__(run)
        self._schedules = ByIdentity()  # by scheduler
        self._all: list[_Schedule] = []  # also of those that the program has dropped
        self._first_steps = ByIdentity()  # of each optimizer, the place
        self._depth = 0  # nested calls are ignored: a constructor steps, and so does SequentialLR

    def install(self) -> None:
        def inside(original: Function, /, *args: Any, **keywords: Any) -> Any:
            self._depth += 1
            try:
                return original(*args, **keywords)
            finally:
                self._depth -= 1

        def made(original: Function, scheduler: Any, /, *args: Any, **keywords: Any) -> None:
            inside(original, scheduler, *args, **keywords)
            with unseen():
                if hasattr(scheduler, "optimizer") and not self._depth:
                    self._all.append(_Schedule(places.here(sys._getframe()), scheduler.optimizer))
                    self._schedules.set(scheduler, self._all[-1])

        def step(original: Function, scheduler: Any, /, *args: Any, **keywords: Any) -> Any:
            result = inside(original, scheduler, *args, **keywords)
            if self._schedules.get(scheduler):
                with unseen():
                    self._note(scheduler, is_plain=not (self._depth or args or keywords))
            return result

        for kind in set(filter(_is_scheduler, vars(torch.optim.lr_scheduler).values())):
            for name, wrapper in (("__init__", made), ("step", step)):
                if name in vars(kind):
                    wrap(kind, name, wrapper)

    def _note(self, scheduler: Any, is_plain: bool) -> None:
        schedule, place = self._schedules.get(scheduler), places.here(sys._getframe())
        schedule.steps = [*schedule.steps[:2], place if is_plain else None]
        if not is_plain:
            return
        optimizer, run = scheduler.optimizer, self.run
        count = run.optimizers.get(optimizer) or 0
        schedule.early += not count and not run.backwards and not run.checks.scalers.has_skipped(optimizer)
        length = getattr(scheduler, "total_steps", None) or getattr(scheduler, "T_max", None)
        # The run shows only that the two step counts diverge. Proving the wrong unit is left to the analysis.
        if length and (scheduler.last_epoch > length or count - schedule.at_step > 1):
            run.losses.evidence("scheduler-misuse", place)
        schedule.at_step = count

    def after_step(self, step: Step) -> None:
        if self._first_steps.get(step.optimizer) is None:
            self._first_steps.set(step.optimizer, step.place)
        for schedule in self._all:
            if schedule.optimizer() is step.optimizer:
                schedule.first_step = schedule.first_step or step.place

    def conclude(self, has_finished: bool) -> None:
        for schedule in self._all:
            optimizer, first_step = schedule.optimizer(), schedule.first_step
            if not schedule.steps:
                if has_finished and first_step:
                    self.run.losses.evidence("scheduler-misuse", schedule.place)
            elif schedule.steps[0] is None:
                continue
            elif first_step is None:
                self._report_replaced(optimizer, schedule)
            elif schedule.early == 1:  # several early steps are a resume from a checkpoint
                places.send_fault("early-schedule", schedule.steps[:1], "", {"step": first_step})

    def _report_replaced(self, old: Any, schedule: _Schedule) -> None:
        keys = set(map(id, weights_of(old)))
        if not keys:
            return
        scheduled = (each.optimizer() for each in self._all)
        # A wrapper shares its groups, and so its learning rate, with the optimizer inside it.
        groups = {id(group) for each in scheduled for group in getattr(each, "param_groups", ())}
        for new, step in self._first_steps.items():
            is_scheduled = any(id(group) in groups for group in new.param_groups)
            has_old_rate = [g.get("lr") for g in new.param_groups] == [g.get("lr") for g in old.param_groups]
            if keys <= set(map(id, weights_of(new))) and not is_scheduled and not has_old_rate:
                links = {"made": schedule.place, "new": self.run.optimizer_places.get(new), "step": step}
                places.send_fault("replaced-optimizer", schedule.steps[:1], "", links)
                return


def _is_scheduler(value: Any) -> bool:
    return isinstance(value, type) and hasattr(value, "step") and hasattr(value, "get_last_lr")

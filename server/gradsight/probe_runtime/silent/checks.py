"""All the checks for silent faults, as one."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import torch

from ..tape import Operation
from ..unseen import unseen
from .accumulation import Accumulation
from .broadcasts import Broadcasts
from .check import Backward, Check, Step
from .clips import Clips
from .derivatives import Derivatives
from .functions import Functions
from .idle_weights import IdleWeights
from .samples import Samples
from .scalers import Scalers
from .schedulers import Schedulers
from .stray_weights import StrayWeights
from .train_modes import TrainModes

if TYPE_CHECKING:
    from ..training import Training

PATIENT_STEPS = 6  # a suspicious check keeps the run going up to this many steps
_SOFTMAXES = {"softmax", "log_softmax"}


class Checks:
    def __init__(self, run: Training) -> None:
        self._run = run
        self.scalers, self.accumulation = Scalers(run), Accumulation(run)
        self.idle_weights, self.functions = IdleWeights(run), Functions(run)
        self.broadcasts, self.derivatives, self.samples = Broadcasts(run), Derivatives(run), Samples(run)
        self.modes = TrainModes(run)
        self._all: list[Check] = [self.scalers, self.accumulation, self.idle_weights, self.functions]
        self._all += [self.broadcasts, self.derivatives, self.samples, self.modes]
        self._all += [StrayWeights(run), Clips(run), Schedulers(run)]

    def install(self) -> None:
        for check in self._all:
            check.install()

    @property
    def want_more_steps(self) -> bool:
        is_early = self._run.steps < PATIENT_STEPS
        return self.scalers.is_suspicious or (is_early and any(check.is_suspicious for check in self._all))

    def after_operation(self, operation: Operation, args: Any, keywords: Any, result: torch.Tensor) -> None:
        """Runs for every operation, so call a check only while it is following something."""
        if self.broadcasts.marked.entries or operation.name in Broadcasts.ARITHMETIC:
            self.broadcasts.follow(operation, args, keywords, result)
        if self.derivatives.marked.entries:
            self.derivatives.follow(operation, args, result)
        if self.samples.marked.entries:
            self.samples.follow(operation, args, result)
        if self.modes.evaluated.entries:
            self.modes.follow(operation, keywords, result)
        if operation.name in _SOFTMAXES:
            self._run.losses.check_softmax(operation, args, keywords, result)

    def after_backward(self, backward: Backward) -> None:
        with unseen():
            for operation in backward.operations:
                if operation.when_trained:
                    actions, operation.when_trained = operation.when_trained, ()
                    for action in actions:
                        action()
            for check in self._all:
                check.after_backward(backward)

    def before_step(self, step: Step) -> None:
        with unseen():
            for check in self._all:
                check.before_step(step)

    def after_step(self, step: Step) -> None:
        with unseen():
            for check in self._all:
                check.after_step(step)

    def conclude(self, has_finished: bool) -> None:
        for check in self._all:
            with unseen():
                check.conclude(has_finished)
        self.idle_weights.report()

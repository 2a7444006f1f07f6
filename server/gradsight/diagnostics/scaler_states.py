"""A gradient scaler's state machine, run over the trace with a guard for each state."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import NamedTuple

from gradsight.diagnostics.clip_effects import only_measures
from gradsight.diagnostics.timelines import MAX_NODES, some_of
from gradsight.domain.choices import options
from gradsight.domain.events import Backward, Clear, Escape, GradientAccess, Step
from gradsight.domain.guards import FALSE, TRUE, Guard
from gradsight.domain.step_events import Clip, Scaler, ScalerCall
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Entry, Event, Trace
from gradsight.domain.values import Const, External, Unknown, Value


class Breach(Enum):
    SCALED_CLIP = auto()
    SCALED_STEP = auto()
    UNSCALED_BACKWARD = auto()
    UNSCALED_TWICE = auto()
    UNSCALED_AFTER_STEP = auto()
    STEPPED_TWICE = auto()
    UNSCALED_TOO_EARLY = auto()  # `unscale_` comes before the backward
    IDLE_UPDATE = auto()


class Slip(NamedTuple):
    """`event` is out of order on the runs of `guard`, because of `earlier`."""

    breach: Breach
    event: Event
    guard: Guard
    earlier: Event | None
    later: Event | None = None  # the step that a clip is for


class _State:
    """The runs that are in one state, each with the event that put them there."""

    def __init__(self) -> None:
        self.since: list[tuple[Guard, Event]] = []

    def enter(self, runs: Guard, event: Event) -> None:
        self.leave(runs)
        self.since.append((runs, event))

    def leave(self, runs: Guard) -> None:
        """Take `runs` out of the state. An oversized guard is dropped: that can only lose findings."""
        left = ((guard & ~runs, event) for guard, event in self.since)
        self.since = [
            (guard, event) for guard, event in left if guard and not guard.is_larger_than(MAX_NODES)
        ]

    def on(self, runs: Guard) -> list[tuple[Guard, Event]]:
        return [(both, event) for guard, event in self.since if (both := guard & runs)]


@dataclass
class _Optimizer:
    value: Value
    parameters: set[Tensor] = field(default_factory=set)  # empty if they are out of sight
    scaled: _State = field(default_factory=_State)  # it has gradients from a scaled backward
    plain: _State = field(default_factory=_State)  # it has gradients from an unscaled backward
    clipped: _State = field(default_factory=_State)  # its gradients were clipped while scaled
    cleared: _State = field(default_factory=_State)  # it has no gradients
    unscaled: _State = field(default_factory=_State)
    stepped: _State = field(default_factory=_State)

    def may_hold(self, parameters: dict[Tensor, Guard] | None) -> bool:
        return not parameters or not self.parameters or not self.parameters.isdisjoint(parameters)

    def forget_gradients(self, runs: Guard) -> None:
        for state in (self.scaled, self.plain, self.clipped, self.cleared):
            state.leave(runs)


def _starts_from(backward: Backward, tensor: Tensor) -> bool:
    return tensor.node in backward.reached or any(root.value.tensor is tensor for root in backward.roots)


class Machine:
    """Tracks one scaler through one entry, on the runs on which it is enabled."""

    def __init__(self, trace: Trace, entry: Entry, scaler: Scaler) -> None:
        self.trace, self.entry, self.scaler = trace, entry, scaler
        self.optimizers: dict[Value, _Optimizer] = {}
        for event in entry.events:
            if isinstance(event, Step | ScalerCall) and event.optimizer is not None:
                known = self.optimizers.setdefault(event.optimizer, _Optimizer(event.optimizer))
                known.parameters.update(event.parameters or ())
        self.fed = {leaf for event in entry.all(Backward) for leaf in event.leaves}
        self.scalings = [event for event in entry.all(ScalerCall) if event.method == "scale"]
        self.tracked = self._at_stake()
        self.has_asked = any(event.method == "get_scale" for event in trace.all(ScalerCall))
        self.idle = _State()  # no `unscale_` or `step` since the last `update`
        self.has_scaled = False  # `scale` was called since the last `update`
        # Since then, the program got the scale from `get_scale`, a scaled constant or a scaled gradient.
        self.knows_scale = False

    def _at_stake(self) -> list[_Optimizer]:
        """The optimizers that the scaler is given, or whose gradients it scales. No other can slip."""
        calls = [call for call in self.entry.all(ScalerCall) if call.scaler.instance is self.scaler.instance]
        given, scaled = {call.optimizer for call in calls}, [call.scaled for call in calls if call.scaled]
        backwards = [e for e in self.entry.all(Backward) if any(_starts_from(e, each) for each in scaled)]
        return [
            known
            for known in self.optimizers.values()
            if known.value in given or any(self._feeds(event, known) for event in backwards)
        ]

    def slips(self) -> Iterator[Slip]:
        for event in self.entry.events:
            if not isinstance(event, ScalerCall | Backward | Clip | Step | Clear | GradientAccess | Escape):
                continue
            if not (runs := event.at.guard & self.scaler.enabled):
                continue
            if isinstance(event, ScalerCall):
                yield from self._call(event, runs)
            elif isinstance(event, Backward):
                yield from self._backward(event, runs)
            elif isinstance(event, Step):
                known = self.optimizers[event.optimizer]
                # A hook may unscale the gradients, and an update by hand may use only their signs.
                if not self.trace.has_gradient_hooks and not isinstance(event.optimizer, Tensor):
                    yield from (Slip(Breach.SCALED_STEP, event, *found) for found in known.scaled.on(runs))
                known.forget_gradients(runs)
            else:
                self._change(event, runs)

    def _call(self, call: ScalerCall, runs: Guard) -> Iterator[Slip]:
        is_own = call.scaler.instance is self.scaler.instance
        if call.optimizer is not None:
            if is_own:
                yield from self._check(call, self.optimizers[call.optimizer], runs)
            for known in self.tracked:
                if known.may_hold(call.parameters):
                    known.scaled.leave(runs)
                    known.plain.leave(runs)
        elif is_own and call.method == "get_scale":
            self.knows_scale = True
        elif is_own and call.method == "scale":
            self.has_scaled = True
            self.knows_scale |= call.scaled is not None and call.scaled.node is None
        elif is_own:
            if call.method == "update":
                yield from (Slip(Breach.IDLE_UPDATE, call, *found) for found in self.idle.on(runs))
            self._forget_stages(runs)
            self.idle.enter(runs, call)
            for known in self.tracked if call.method == "__init__" else ():
                known.cleared.enter(runs, call)
            self.has_scaled = self.knows_scale = False

    def _check(self, call: ScalerCall, known: _Optimizer, runs: Guard) -> Iterator[Slip]:
        """Check and record a call of `unscale_` or `step`."""
        is_step = call.method == "step"
        again = Breach.STEPPED_TWICE if is_step else Breach.UNSCALED_AFTER_STEP
        yield from (Slip(again, call, *found) for found in known.stepped.on(runs))
        yield from (Slip(Breach.UNSCALED_BACKWARD, event, g, call) for g, event in known.plain.on(runs))
        for guard, clip in known.clipped.on(runs):
            yield Slip(
                Breach.SCALED_CLIP, clip, guard, next((e for _, e in known.scaled.on(guard)), None), call
            )
        if is_step:
            known.stepped.enter(runs, call)
            known.unscaled.leave(runs)
        else:
            yield from (Slip(Breach.UNSCALED_TWICE, call, *found) for found in known.unscaled.on(runs))
            known.unscaled.enter(runs, call)
        known.clipped.leave(runs)
        self.idle.leave(runs)

    def _backward(self, event: Backward, runs: Guard) -> Iterator[Slip]:
        if event.function in ("implied", "autograd.grad"):
            self.knows_scale |= self.has_scaled and not event.is_implied
            return
        feeding = [(known, self._feeds(event, known) & runs) for known in self.tracked]
        own, other = FALSE, FALSE
        for call in self.scalings if any(fed for _, fed in feeding) else ():
            if call.scaled is None or _starts_from(event, call.scaled):
                is_sure = call.scaled is not None and call.scaler.instance is self.scaler.instance
                own, other = (own | call.at.guard, other) if is_sure else (own, other | call.at.guard)
        # A framework, an explicit gradient or a factor from `get_scale` may scale it too.
        if event.function == "wrapper" or self.knows_scale or any(root.gradient for root in event.roots):
            other = TRUE
        for known, fed in feeding:
            if fed:
                for guard, early in known.unscaled.on(fed & own):
                    if known.cleared.on(guard):
                        yield Slip(Breach.UNSCALED_TOO_EARLY, early, guard, event)
                known.scaled.enter(fed & own, event)
                # What is added after `unscale_` is not divided.
                unscaled = any_of(guard for guard, _ in known.unscaled.on(fed))
                known.plain.enter(fed & ~own & ~other & ~unscaled, event)
            known.cleared.leave(runs)

    def _feeds(self, event: Backward, known: _Optimizer) -> Guard:
        """The runs on which the backward feeds the optimizer. An unknown one must be the only one."""
        if not self.fed.isdisjoint(known.parameters):
            return some_of(guard for leaf, guard in event.leaves.items() if leaf in known.parameters)
        owners = {clear.owner for clear in self.entry.all(Clear)}
        owners |= {call.optimizer for call in self.entry.all(ScalerCall) if call.optimizer}
        used = [each for each in self.optimizers.values() if each.parameters or each.value in owners]
        return TRUE if used == [known] else FALSE

    def _change(self, event: Clip | Clear | GradientAccess | Escape, runs: Guard) -> None:
        gets_scaler = isinstance(event, Escape) and (
            self.scaler.instance in event.objects or not self.entry.complete
        )
        self.knows_scale |= self.has_scaled and isinstance(event, GradientAccess)
        if gets_scaler:
            self._forget_stages(runs)
            self.idle.leave(runs)
        for known in self.tracked:
            if isinstance(event, Clip):
                if known.may_hold(event.parameters) and self._is_for_true_gradients(event):
                    known.clipped.enter(any_of(guard for guard, _ in known.scaled.on(runs)), event)
            elif isinstance(event, Clear):
                if known.may_hold(event.parameters):
                    known.forget_gradients(runs)
                if event.owner is known.value:
                    known.cleared.enter(runs, event)
            elif isinstance(event, GradientAccess):
                known.plain.leave(runs)  # the backward may have been for this read
                if event.changes:
                    known.forget_gradients(runs)
            elif gets_scaler or known.value in event.objects:
                known.forget_gradients(runs)

    def _is_for_true_gradients(self, clip: Clip) -> bool:
        """Whether the clip is meant for unscaled gradients: its threshold was not multiplied by the scale."""
        if clip.unscales or clip.limit is None or only_measures(clip):
            return False
        if not clip.parameters and len(self.optimizers) > 1:
            return False
        return all(self._is_plain(limit) for _, limit in options(clip.limit, clip.at.guard))

    def _is_plain(self, limit: Value) -> bool:
        if isinstance(limit, Unknown):
            is_computed = self.has_asked or limit in self.trace.formulas
            return limit.symbol.has_default or (not is_computed and limit.tensor is None)
        return isinstance(limit, Const | External)

    def _forget_stages(self, runs: Guard) -> None:
        for known in self.tracked:
            known.unscaled.leave(runs)
            known.stepped.leave(runs)

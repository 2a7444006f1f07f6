"""Whether gradient clipping can affect a step, and if not, which backward and step it misses."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradsight.diagnostics.passes import waiting
from gradsight.diagnostics.timelines import MAX_NODES
from gradsight.domain.choices import options
from gradsight.domain.events import Backward, Clear, Escape, GradientAccess, NotTaken, Step
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.shapes import ANY
from gradsight.domain.step_events import Clip
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Entry, Event
from gradsight.domain.values import NONE, Const, External, Unknown, Value
from gradsight.index.effects import Effect
from gradsight.libraries.torch.optimizers import may_hold_more
from gradsight.syntax.navigation import inputs, siblings, statement_of

NO_LIMIT = 1e6  # a threshold this high is never meant to be reached
UNLIKELY_LIMIT = 100  # the same, for a clip whose returned norm the code uses


def is_norm_used(clip: Clip) -> bool:
    return not isinstance(clip.at.site.file.parents.get(clip.at.site.node), ast.Expr)


def only_measures(clip: Clip) -> bool:
    for _, limit in options(clip.limit, clip.at.guard) if clip.limit else ():
        number = limit.value if isinstance(limit, Const) else None
        number = limit.symbol.default if isinstance(limit, Unknown) else number
        # A constant from a library, such as `math.inf`, counts as no limit.
        if isinstance(limit, External) or (
            isinstance(number, int | float) and number >= (UNLIKELY_LIMIT if is_norm_used(clip) else NO_LIMIT)
        ):
            return True
    return False


def is_cleared_at_once(clip: Clip) -> bool:
    """Whether the very next statement clears every clipped gradient, so that nothing can use them."""
    events, block = clip.at.entry.events, siblings(statement_of(clip.at.site))
    clear = next(iter(events[events.index(clip) + 1 :]), None)
    if not isinstance(clear, Clear) or not clip.parameters or not clip.at.guard.implies(clear.at.guard):
        return False
    following = block[block.index(clip.at.site.statement) + 1 :][:1]
    is_next = (
        following == [clear.at.site.statement] and getattr(following[0], "value", None) is clear.at.site.node
    )
    return is_next and clip.parameters.keys() <= (clear.parameters or {}).keys()


class Missed(NamedTuple):
    """A step that applies the gradients of a backward unclipped."""

    backward: Backward
    step: Step


class Clips:
    """The events of one entry that bear on its clips."""

    def __init__(self, entry: Entry) -> None:
        self.entry = entry
        steppers = {step.optimizer for step in entry.all(Step)}
        owners = {clear.owner for clear in entry.all(Clear)}
        # An unknown object that has `step()` but never `zero_grad()` is taken for a scheduler, as long as
        # every `zero_grad()` is called on something that also steps.
        schedulers = {each for each in steppers - owners if isinstance(each, Unknown)}
        skipped = set(waiting(entry, Effect.STEP | Effect.BACKWARD))
        self.events: list[Event] = [
            event
            for event in entry.events
            if isinstance(event, Clip | Clear | GradientAccess)
            or (
                isinstance(event, Step)
                and not (event.optimizer in schedulers and owners and owners <= steppers)
            )
            or (isinstance(event, Backward) and event.function not in ("implied", "autograd.grad"))
            or (isinstance(event, Escape) and event.at.loop is not None)
            or event in skipped
        ]
        self.fed = {leaf for event in self.events if isinstance(event, Backward) for leaf in event.leaves}
        self.optimizers: dict[Value, set[Tensor]] = {}
        self.partly_known = [step.parameters for step in entry.all(Step) if may_hold_more(step.optimizer)]
        for step in self.events:
            if isinstance(step, Step):
                self.optimizers.setdefault(step.optimizer, set()).update(step.parameters or ())

    def may_matter(self, clip: Clip) -> bool:
        """Whether, on any run, there is a gradient to clip which something uses before it is cleared."""
        index = self.events.index(clip)
        # Wrap around to the start: an uncalled function, or a loop that was left early, may run again.
        after = [*self.events[index + 1 :], *self.events[:index]]
        shares = [(owner, self._share(clip, held)) for owner, held in self.optimizers.items()]
        if all(share is None for _, share in shares):
            shares = [(NONE, set(clip.parameters))]  # they may be updated by hand, with no optimizer
        return any(
            _is_used(owner, share, after, self._filled(clip, owner, share, after[::-1]))
            for owner, share in shares
            if share is not None
        )

    def _share(self, clip: Clip, held: set[Tensor]) -> set[Tensor] | None:
        """The clipped parameters that an optimizer holds. Empty if unknown, and None if it has none."""
        if not held or not clip.parameters:
            return set(clip.parameters)
        if both := held & clip.parameters.keys():
            return both
        # The weights of an unknown module may be those of another unknown one, or of a part of it.
        is_in_sight = not clip.is_partial and all(each.shape != ANY for each in held)
        is_in_sight &= all(held.isdisjoint(parameters or ()) for parameters in self.partly_known)
        return None if is_in_sight or self._are_apart(clip) else set()

    def _are_apart(self, clip: Clip) -> bool:
        """Whether the clip covers exactly one optimizer's parameters, and so none of another's."""
        return any(held == clip.parameters.keys() for held in self.optimizers.values())

    def _filled(self, clip: Clip, owner: Value, share: set[Tensor], before: list[Event]) -> Guard:
        """The runs on which there may be a gradient at the clip. `before` has the latest event first."""
        filled, runs = FALSE, clip.at.guard
        for event in before:
            if not runs or runs.is_larger_than(MAX_NODES):
                break
            if isinstance(event, Clear) and _clears(event, owner, share):
                runs &= ~event.at.guard
            elif self._may_fill(event, owner, share):
                filled, runs = filled | (runs & event.at.guard), runs & ~event.at.guard
        return filled | runs if runs.is_larger_than(MAX_NODES) else filled

    def _may_fill(self, event: Event, owner: Value, share: set[Tensor]) -> bool:
        if isinstance(event, Backward):
            return self.fed.isdisjoint(share) or not share.isdisjoint(event.leaves)
        if isinstance(event, NotTaken):
            return Effect.BACKWARD in event.effects
        if isinstance(event, GradientAccess):
            return event.changes
        return isinstance(event, Escape) and (bool(event.nodes) or _is_exposed(event, owner, share))

    def _neighbours(self, clip: Clip, is_after: bool) -> Iterator[Event]:
        """The events before or after the clip that share a run with it, the nearest first."""
        index = self.events.index(clip)
        events = self.events[index + 1 :] if is_after else self.events[:index][::-1]
        return (event for event in events if event.at.guard & clip.at.guard)

    def _concerns(self, clip: Clip, event: Event) -> bool:
        if isinstance(event, Step):
            return self._share(clip, self.optimizers[event.optimizer]) is not None
        return isinstance(event, Backward) and self._may_fill(event, NONE, set(clip.parameters))

    def missed_later(self, clip: Clip) -> Missed | None:
        """The backward and step that both follow the clip, if that is the next step of its parameters."""
        last = next(self._neighbours(clip, is_after=False), None)
        if isinstance(last, Backward) and self._concerns(clip, last) and is_norm_used(clip):
            return None  # it measures the gradients of that backward
        following = self._neighbours(clip, is_after=True)
        step = next((e for e in following if isinstance(e, Step) and self._concerns(clip, e)), None)
        missed = self._missed(step) if isinstance(step, Step) else None
        return missed if missed and self.events.index(missed.backward) > self.events.index(clip) else None

    def missed_earlier(self, clip: Clip) -> Missed | None:
        last = next((e for e in self._neighbours(clip, is_after=False) if self._concerns(clip, e)), None)
        return self._missed(last) if isinstance(last, Step) else None

    def missed_beside(self, clip: Clip) -> Missed | None:
        """The backward and step around the clip, if that step holds none of the clipped parameters."""
        last, following = (
            next((e for e in self._neighbours(clip, side) if isinstance(e, Step | Backward)), None)
            for side in (False, True)
        )
        if (
            not isinstance(last, Backward)
            or not isinstance(following, Step)
            or self._concerns(clip, following)
        ):
            return None
        return self._missed(following)

    def _missed(self, step: Step) -> Missed | None:
        """The backward whose gradients `step` applies unclipped. None if a clip or a clear comes between."""
        held = self.optimizers[step.optimizer]
        for event in reversed(self.events[: self.events.index(step)]):
            if not event.at.guard & step.at.guard:
                continue
            if isinstance(event, Backward) and self._may_fill(event, step.optimizer, held):
                return Missed(event, step)
            if isinstance(event, Clip) and self._share(event, held) is not None:
                return None
            if isinstance(event, Clear) and _clears(event, step.optimizer, held):
                return None
        return None

    def finds_no_gradient(self, clip: Clip) -> bool:
        """Whether every `.grad` is surely None."""
        for event in self._neighbours(clip, is_after=False) if not clip.is_partial else ():
            if isinstance(event, Clear) and clip.at.guard.implies(event.at.guard):
                # With an argument, such as `set_to_none=False`, `zero_grad` may leave zeros.
                if (
                    len(inputs(event.at.site)) == 1
                    and clip.parameters.keys() <= (event.parameters or {}).keys()
                ):
                    return True
            elif self._may_fill(event, NONE, set(clip.parameters)):
                return False
        return not clip.is_partial and self.entry.function is None


def _clears(clear: Clear, owner: Value, share: set[Tensor]) -> bool:
    if clear.owner is owner:
        return True
    cleared = set(clear.parameters or filter(None, [getattr(clear.owner, "weights", None)]))
    return bool(share) and share <= cleared


def _is_exposed(escape: Escape, owner: Value, share: set[Tensor]) -> bool:
    return owner in escape.objects or not share.isdisjoint(escape.parameters)


def _may_use(event: Event, owner: Value, share: set[Tensor]) -> bool:
    if isinstance(event, Step):
        return event.optimizer is owner
    if isinstance(event, NotTaken):
        return Effect.STEP in event.effects
    if isinstance(event, GradientAccess):
        return event.leaf is None or not share or event.leaf in share
    return isinstance(event, Escape) and _is_exposed(event, owner, share)


def _is_used(owner: Value, share: set[Tensor], after: list[Event], runs: Guard) -> bool:
    for event in after:
        if not runs or runs.is_larger_than(MAX_NODES):
            return bool(runs)
        if isinstance(event, Clear) and _clears(event, owner, share):
            runs &= ~event.at.guard
        elif _may_use(event, owner, share) and runs & event.at.guard:
            return True
    return False

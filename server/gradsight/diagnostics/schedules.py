"""How a scheduler's steps line up with those of its optimizer."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from functools import cached_property
from typing import NamedTuple

from gradsight.diagnostics.frames import beside
from gradsight.diagnostics.mentions import Code
from gradsight.diagnostics.passes import passes, shared_depth, waiting
from gradsight.diagnostics.schedule_lengths import Lengths, Unit
from gradsight.diagnostics.timelines import without
from gradsight.domain.choices import options
from gradsight.domain.events import Backward, Escape, NotTaken, OptimizerMade, Step
from gradsight.domain.guards import Guard, Origin
from gradsight.domain.step_events import SchedulerMade, SchedulerStep
from gradsight.domain.trace import Entry, Event, LoopPass, Trace
from gradsight.domain.values import Instance, Seq, Unknown, Value, integer
from gradsight.index.effects import Effect
from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import assigned, callee_name, is_same_expression

_WHOLE_RUN = frozenset({"T_max", "total_steps", "epochs", "num_training_steps"})
_RATE_READS = ("get_last_lr", "get_lr", "param_groups")


class Mismatch(NamedTuple):
    step: SchedulerStep
    update: Step
    unit: Unit
    depth: int  # of the loop in which it should be stepped, counted from where it is made


def schedules(trace: Trace, entry: Entry) -> list[Schedule]:
    """A `Schedule` for each scheduler that the entry makes or steps."""
    found = dict.fromkeys([*entry.all(SchedulerMade), *(step.made for step in entry.all(SchedulerStep))])
    return [Schedule(trace, entry, made) for made in found if not made.is_handed_on]


class Schedule:
    def __init__(self, trace: Trace, entry: Entry, made: SchedulerMade) -> None:
        self.trace, self.entry, self.made = trace, entry, made
        self.events = entry.events[entry.events.index(made) :] if made.at.entry is entry else entry.events
        self.steps = [step for step in entry.all(SchedulerStep) if step.made is made]
        self.optimizers = {option for _, option in options(made.optimizer, made.at.guard)}
        self.updates = [
            event
            for event in self.events
            if isinstance(event, Step)
            and event.optimizer in self.optimizers
            and event.at.guard & made.at.guard
            if self.loops(event)
        ]
        kinds = {cls.name.rpartition(".")[2] for cls in made.scheduler.cls.order if cls.site is None}
        self.needs_metric, self.ends_with_error = "ReduceLROnPlateau" in kinds, "OneCycleLR" in kinds

    def loops(self, event: Event) -> list[LoopPass]:
        """The loop passes around the event that began after the scheduler was made."""
        return passes(event.at)[shared_depth(event.at, self.made.at) :]

    def unit(self, update: Step) -> Unit | None:
        return Lengths(self.trace, self.loops(update)).unit(self.made.lengths)

    def work_in(self, update: Step, depth: int) -> Site:
        """The statement or inner loop, in the loop at `depth`, that leads to the optimizer's step."""
        loops, way = self.loops(update), (*update.at.callers, update.at.site)
        loop = loops[depth - 1].loop
        site = next((site for site in way if site.scope is loop.scope), update.at.site)
        inner = (each.loop for each in loops[depth:] if each.loop.scope is site.scope)
        return next(inner, site)

    @cached_property
    def _is_whole(self) -> bool:
        """Whether every step of this scheduler and its optimizer is in the trace."""
        entry, scheduler = self.entry, self.made.scheduler
        if not (entry.complete and entry.finished) or waiting(entry, Effect.STEP):
            return False
        # Lightning calls more of a module's hooks than the analysis does.
        if any(callee_name(event.at.site.node) == "manual_backward" for event in entry.all(Backward)):
            return False
        return not any(_holds(value, scheduler) for escape in entry.all(Escape) for value in escape.objects)

    def is_idle(self) -> bool:
        """Whether the optimizer trains in a loop, and the scheduler is stepped only afterwards or never."""
        made, entry = self.made, self.entry
        if not self.updates or made.is_constant or made.at.entry is not entry or not self._is_whole:
            return False
        if made.scheduler.cls.site is not None and any(
            "step" in c.attributes for c in made.scheduler.cls.order if c.site
        ):
            return False
        if "last_epoch" in made.scheduler.attributes:
            return False  # the code sets `last_epoch` by hand
        if self.steps:
            last = self.events.index(entry.all(Step)[-1])
            is_late = all(not self.loops(step) and self.events.index(step) > last for step in self.steps)
            # A script with a single pass over a loader may be a demo of one epoch.
            loops = self.loops(self.updates[0])
            is_late &= len(loops) > 1 or _is_range(loops[0].loop)
            return is_late and len(self.steps) == 1 and made.at.loop is None and entry.function is None
        # A `step()` on an unknown object may be this scheduler's.
        if made.is_step_looked_up or any(
            (isinstance(e, Step) and isinstance(e.optimizer, Unknown))
            or (isinstance(e, Escape) and callee_name(e.at.site.node) == "step" and _may_be_scheduler(e))
            for e in self.events
        ):
            return False
        # An option may choose among several schedulers, and a function's caller may step this one.
        has_rival = any(
            other.is_step_looked_up and (other.at.site == made.at.site or _shares_optimizer(other, made))
            for other in self.trace.all(SchedulerMade)
        )
        return _is_only_inspected(made.at.site) or (not has_rival and entry.function is None)

    def mismatch(self) -> Mismatch | None:
        """The mismatch, if the scheduler steps per batch but its length counts epochs, or the reverse."""
        if not self.made.lengths or not self.steps or any(step.is_positioned for step in self.steps):
            return None
        if not self.made.lengths.keys().isdisjoint(self.made.scheduler.attributes):
            return None  # the code sets the length by hand
        pairs = [(step, update) for step in self.steps if (update := self._update_beside(step))]
        if not pairs:
            return None
        step, update = pairs[0]
        own, loops, unit = self.loops(step), self.loops(update), self.unit(update)
        if unit is None or not unit.loops or not own:
            return None
        depth = max(unit.loops) + 1
        # The length of a stage or a warm-up may equal a loop's bound by chance.
        is_proven = unit.is_traced or not _WHOLE_RUN.isdisjoint(self.made.lengths)
        if unit.loops == {0} and len(own) > 1 and not unit.has_rest:
            is_shown = is_proven and self._is_per_batch(step, loops[0].loop)
            return Mismatch(step, update, unit, 1) if is_shown else None
        is_proven = len(unit.loops) > 1 or "steps_per_epoch" in self.made.lengths or unit.is_traced
        is_rare = all(len(self.loops(each)) < depth for each in self.steps) and len(own) < len(loops)
        # A warm-up of `len(loader)` steps counts batches too, so stepping it per epoch is also wrong.
        is_shown = is_rare and is_proven and self._is_whole and self._repeats(update, len(own))
        return Mismatch(step, update, unit, len(loops)) if is_shown else None

    def _update_beside(self, step: SchedulerStep) -> Step | None:
        """An optimizer step in the same loop pass as `step`, or in a loop inside that pass."""
        depth = len(passes(step.at))
        inside = (each for each in self.updates if shared_depth(each.at, step.at) == depth)
        return next((each for each in inside if each.at.guard & step.at.guard), None)

    def _repeats(self, event: Step | SchedulerStep, depth: int) -> bool:
        """Whether it comes more than once in a pass of the loop at `depth`."""
        around = self.loops(event)[depth - 1].number
        same: list[Event] = [*self.updates] if isinstance(event, Step) else [*self.steps]
        inside = [
            each
            for each in same
            if each.at.site == event.at.site and around in (loop.number for loop in passes(each.at))
        ]
        counts = self.trace.loop_lengths.get(self.loops(event)[-1].number, ())
        is_long = any((integer(count) or 3) > 2 for count in counts)
        is_periodic = any(Origin.PERIODIC in self.trace.logic.origins_of(each.at.guard) for each in inside)
        return len({each.at.loop and each.at.loop.number for each in inside}) > 1 or (is_periodic and is_long)

    def _is_per_batch(self, step: SchedulerStep, epochs: Site) -> bool:
        """Whether the scheduler steps with each optimizer step, and no step count ends the training early."""
        loop = self.loops(step)[-1].loop
        for update in self.updates:
            if (
                update.at.loop
                and update.at.loop.loop == loop
                and (runs := update.at.guard & step.made.at.guard)
            ):
                paired = [each.at.guard for each in self.steps if each.at.loop is update.at.loop]
                if _has_own_count(self.trace, runs, paired):
                    return False
        # Accelerate skips both steps while it accumulates, so an inner `range` loop may count micro-batches.
        if _is_range(loop) and any(event.function == "wrapper" for event in self.entry.all(Backward)):
            return False
        is_direct = any(update.at.loop is step.at.loop for update in self.updates)
        return is_direct and self._repeats(step, 1) and not _is_bounded_inside(epochs, loop)

    def steps_beside_replacement(self) -> Iterator[tuple[SchedulerStep, OptimizerMade, Step, Guard]]:
        """The scheduler's steps in loops where a new optimizer has replaced the one that it was made for."""
        if not self.steps or not (self.entry.complete and self.entry.finished):
            return
        known = {each.optimizer: each for each in self.trace.all(OptimizerMade)}
        scheduled = {o for each in self.trace.all(SchedulerMade) for _, o in options(each.optimizer)}
        escaped = {value for escape in self.entry.all(Escape) if escape.at.loop for value in escape.objects}
        for step in self.steps:
            for guard, optimizer in options(step.optimizer, step.at.guard):
                if (old := known.get(optimizer)) is None or optimizer in escaped:
                    continue
                for other in self.entry.all(Step):
                    new = known.get(other.optimizer)
                    if new is None or other.optimizer in scheduled or not step.at.loop:
                        continue
                    if shared_depth(step.at, other.at) == len(passes(step.at)) and self._replaces(new, old):
                        since = self.events[self.events.index(new) :] if new in self.events else self.events
                        own = [e.at.guard for e in since if isinstance(e, Step) and e.optimizer is optimizer]
                        if not any(isinstance(e, NotTaken) and e in self._waiting for e in since):
                            yield step, new, other, without(guard & other.at.guard, own)

    @cached_property
    def _waiting(self) -> set[NotTaken]:
        return set(waiting(self.entry, Effect.STEP))

    def _replaces(self, new: OptimizerMade, old: OptimizerMade) -> bool:
        """Whether `new` replaces `old`. A wrapper does not, nor one that shares its `param_groups`."""
        if new is old:
            return False
        if not all(isinstance(e.optimizer, Instance) and e.optimizer.cls.site is None for e in (new, old)):
            return False
        if not _groups(new.optimizer).isdisjoint(_groups(old.optimizer)):
            return False
        has_stepped = any(step.optimizer is old.optimizer for step in self.trace.all(Step))
        targets = [assigned(site.statement) for site in (beside(new.at, old.at), beside(old.at, new.at))]
        direct = [assigned(each.at.site.statement) for each in (new, old)]
        is_rebound = [bool(pair[0]) and is_same_expression(*pair) for pair in (targets, direct)]
        if new.parameters.keys().isdisjoint(old.parameters):
            # One line may make an optimizer for each of several networks.
            return all(is_rebound) and new.at.site != old.at.site
        # An optimizer that never steps may only hold a schedule, whose rate the code copies.
        return any(is_rebound) or not (has_stepped or any(self._code.reads(*_RATE_READS)))

    @cached_property
    def _code(self) -> Code:
        return Code(self.trace)

    def first_steps_reversed(self) -> tuple[SchedulerStep, Step] | None:
        """The scheduler's and the optimizer's first steps, if one pass has them in that order."""
        if not self.steps or not self.updates or self.made.is_constant:
            return None
        step, update = self.steps[0], self.updates[0]
        if (
            step.is_positioned
            or not self.loops(step)
            or shared_depth(step.at, update.at) < len(passes(step.at))
        ):
            return None
        for event in self.entry.events[: self.entry.events.index(step)]:
            if isinstance(event, Step) and (event.optimizer in self.optimizers or not event.parameters):
                return None
            if isinstance(event, NotTaken) and Effect.STEP in event.effects and event.at.loop:
                # With gradient accumulation both steps are in one branch, so skipping it keeps their order.
                if not _begins_with(event, step, update):
                    return None
            if isinstance(event, Escape) and event.at.loop and not self.optimizers.isdisjoint(event.objects):
                return None
        return step, update


def _begins_with(skipped: NotTaken, step: SchedulerStep, update: Step) -> bool:
    """Whether the branch holds both steps, and that of the scheduler under no further condition."""
    statements = {site.node for site in skipped.branch}
    way = (*update.at.callers, update.at.site)
    holds_update = any(not statements.isdisjoint(site.file.ancestors(site.node)) for site in way)
    return holds_update and step.at.site.statement in statements


def _has_own_count(trace: Trace, runs: Guard, steps: list[Guard]) -> bool:
    """Whether the optimizer steps without the scheduler for another reason than an option."""
    left = runs
    for guard in steps:
        left &= ~guard
    own = (left.ranks() - runs.ranks()) if left else set()
    return not steps or any(trace.logic.origins.get(rank) is not Origin.OPTION for rank in own)


def _is_range(loop: Site) -> bool:
    return isinstance(loop.node, ast.For) and callee_name(loop.node.iter) == "range"


def _is_bounded_inside(epochs: Site, batches: Site) -> bool:
    """As in `for epoch in range(n)` around `if step >= n: return`, where `n` counts batches."""
    source = getattr(epochs.node, "iter", None)
    bounds = (
        [node for node in ast.walk(source) if isinstance(node, ast.Name | ast.Attribute)] if source else []
    )
    branches = (node for node in ast.walk(batches.node) if isinstance(node, ast.If))
    exits = (node for node in branches if isinstance(node.body[-1], ast.Break | ast.Return))
    return any(
        is_same_expression(part, bound)
        for node in exits
        for test in ast.walk(node.test)
        if isinstance(test, ast.Compare)
        for part in (test.left, *test.comparators)
        for bound in bounds
    )


def _groups(optimizer: Value) -> set[Value]:
    held = optimizer.attributes.get("param_groups") if isinstance(optimizer, Instance) else None
    forms = [form for _, form in options(held)] if held else []
    return {group for form in forms if isinstance(form, Seq) for group in form.values}


def _holds(value: Value, scheduler: Instance) -> bool:
    members = getattr(value, "attributes", None) or getattr(value, "members", {})
    return any(option is scheduler for held in (value, *members.values()) for _, option in options(held))


def _may_be_scheduler(step: Escape) -> bool:
    """Whether the result of this `step()` is dropped, unlike that of an RL environment's `step()`."""
    return isinstance(step.at.site.file.parents.get(step.at.site.node), ast.Expr)


def _shares_optimizer(one: SchedulerMade, other: SchedulerMade) -> bool:
    return not {o for _, o in options(one.optimizer)}.isdisjoint(o for _, o in options(other.optimizer))


def _is_only_inspected(made: Site) -> bool:
    """Whether the scheduler is kept in a local variable, and only attributes other than `step` are read."""
    statement, parents = made.statement, made.file.parents
    targets = assigned(statement)
    if len(targets) != 1 or not isinstance(targets[0], ast.Name) or parents.get(made.node) is not statement:
        return False
    variable = made.at(targets[0])
    uses = (parents[access.node] for access in variables.accesses(variable) if access.reads)
    return variables.is_local(variable) and all(
        isinstance(use, ast.Attribute) and use.attr != "step" for use in uses
    )

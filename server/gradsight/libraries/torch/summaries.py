"""Summaries at the `nn.Module` boundary: a call that repeats an earlier one is replayed, not interpreted.

The twelve blocks of a transformer are called from one line, and so is the whole model on each pass of the
training loop. The first such call shows which functions run. The second is recorded: its results, its part of
the tape, its events and the modes of its layers. A later one whose module, arguments and globals have the
same fingerprint gets a copy of that, attached to its own input and parameters. A call with any other effect,
such as changing its inputs, is never summarised.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass, field
from operator import is_
from typing import NamedTuple

from gradsight.domain.events import Append, Escape, NotTaken, Read, Reduction, Write
from gradsight.domain.fingerprints import Fingerprint, Unreadable
from gradsight.domain.mode_events import LayerUse
from gradsight.domain.replay import Template
from gradsight.domain.symbols import next_serial
from gradsight.domain.tensors import Storage, Tensor
from gradsight.domain.trace import Event
from gradsight.domain.values import Call, Function, Instance, Value
from gradsight.interp.free_names import outer_values
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch import train_modes

MIN_STEPS = 100  # for a cheaper call, interpreting is faster than comparing fingerprints
MAX_SUMMARIES = 8  # per place; each different module or input needs its own
MAX_FAILURES = 2  # calls that were not recorded, before a place is always interpreted

_REPLAYED = frozenset({Write, Reduction, Escape, Append, Read})
_Outcome = tuple[Value, list[Event], list[LayerUse]]


class _Counts(NamedTuple):
    """What a replay adds to the interpreter's counters, so that it goes on just as after the real call."""

    steps: int
    tests: int
    type_mixups: int

    @classmethod
    def of(cls, run: Interpreter) -> _Counts:
        return cls(run.steps, run.tests, run.trace.type_mixups)


@dataclass
class _ModuleSummary:
    given: Fingerprint
    outcome: Template
    cost: _Counts
    # Set if the module had been called before: the guards may then hold variables that belong to it alone.
    only_for: Instance | None


@dataclass
class _Place:
    """The calls of one class of module through one chain of calls, on the same runs and in the same modes."""

    functions: dict[Function, None] = field(default_factory=dict)
    summaries: list[_ModuleSummary] = field(default_factory=list)
    failures: int = 0
    last_call: int = 0  # the serial number at the latest call


@dataclass
class _Calls:
    places: dict[Hashable, _Place] = field(default_factory=dict)
    called: set[Instance] = field(default_factory=set)
    recording_since: int = 0  # the serial number at which the innermost recording began


def summarised(run: Interpreter, module: Instance, call: Call, interpret: Callable[[], Value]) -> Value:
    if not run.budget.uses_summaries or run.audit or module.cls.site is None:
        return interpret()
    calls: _Calls = run.memo.get("summaries") or run.memo.setdefault("summaries", _Calls())
    is_fresh = module not in calls.called
    calls.called.add(module)
    control = (
        run.entry,
        run.pc,
        run.context,
        run.alive,
        run.try_depth,
        run.loop is None,
        *vars(run.modes).values(),
    )
    key = (module.cls, run.frame.trail, run.here.node, control)
    if (place := calls.places.get(key)) is None:
        return _first_call(run, calls.places.setdefault(key, _Place(last_call=next_serial())), interpret)
    # If the last call here was outside the current recording, the enclosing module's summary will cover this
    # call, so it needs none of its own.
    is_covered, place.last_call = place.last_call < calls.recording_since, next_serial()
    if place.failures >= MAX_FAILURES or (is_covered and not place.summaries):
        return interpret()
    try:
        given = _fingerprint(run, place, module, call)
    except Unreadable:
        place.failures = MAX_FAILURES
        return interpret()
    for summary in place.summaries:
        if summary.only_for in (None, module) and summary.given.matches(given):
            if run.steps + 4 * summary.cost.steps > run.allowance:  # near the budget, a callee may be cut off
                return interpret()
            if run.entered is not None:
                run.entered.update(place.functions)
            return _replay(run, summary, given)
    if len(place.summaries) >= MAX_SUMMARIES:
        place.failures += 1
        return interpret()
    outer = calls.recording_since
    calls.recording_since = outer if place.failures else place.last_call
    try:
        return _record(run, place, module, call, given, None if is_fresh else module, interpret)
    finally:
        calls.recording_since = outer


def _first_call(run: Interpreter, place: _Place, interpret: Callable[[], Value]) -> Value:
    first_step, first_event = run.steps, len(run.entry.events)
    result = _noting_functions(run, place.functions, interpret)
    repeated = (event for event in run.entry.events[first_event:] if type(event) is not NotTaken)
    place.failures = 0 if run.steps - first_step >= MIN_STEPS and _can_replay(repeated) else MAX_FAILURES
    return result


def _can_replay(events: Iterable[Event]) -> bool:
    return _REPLAYED.issuperset(map(type, events))


def _fingerprint(run: Interpreter, place: _Place, module: Instance, call: Call) -> Fingerprint:
    outer = [outer_values(run, function) for function in place.functions]
    return Fingerprint((module, call.args, call.kwargs, call.more_args, call.more_kwargs, outer))


def _noting_functions(
    run: Interpreter, entered: dict[Function, None], interpret: Callable[[], Value]
) -> Value:
    outer, run.entered = run.entered, entered
    try:
        return interpret()
    finally:
        run.entered = outer
        if outer is not None:
            outer.update(entered)


def _surroundings(run: Interpreter) -> tuple[object, ...]:
    """The interpreter state that a call must leave unchanged to be summarised, besides its own inputs."""
    trace, modes = run.trace, vars(run.modes).values()
    counts = len(run.memo), len(run.modules), len(trace.cutoffs), len(trace.assumptions), run.logic.next_rank
    return (run.pc, run.alive, run.raised, *counts, *modes)


def _versions(given: Fingerprint) -> dict[int, int]:
    return {id(value): len(value.writes) for value in given.objects if type(value) is Storage}


def _record(
    run: Interpreter,
    place: _Place,
    module: Instance,
    call: Call,
    given: Fingerprint,
    only_for: Instance | None,
    interpret: Callable[[], Value],
) -> Value:
    before, versions, counts = _surroundings(run), _versions(given), _Counts.of(run)
    first_event, first_serial = len(run.entry.events), next_serial()
    uses = train_modes.layer_uses(run)
    first_use = len(uses)
    entered: dict[Function, None] = {}
    result = _noting_functions(run, entered, interpret)
    made, events = range(first_serial, next_serial()), run.entry.events[first_event:]
    known = {function.node for function in place.functions}
    try:
        if (
            _surroundings(run) != before
            or not _can_replay(events)
            or not known.issuperset(function.node for function in entered)
            or _versions(given) != versions
            or not _is_unchanged(given, _fingerprint(run, place, module, call))
        ):
            raise Unreadable
        outcome = Template((result, events, uses[first_use:]), _outside(run, given), versions, made)
    except Unreadable:
        if new := [function for function in entered if function.node not in known]:
            place.functions.update(dict.fromkeys(new))
            place.summaries.clear()  # their fingerprints lack the globals that the new functions read
        place.failures += 1
        return result
    cost = _Counts(*(now - then for now, then in zip(_Counts.of(run), counts, strict=True)))
    place.summaries.append(_ModuleSummary(given, outcome, cost, only_for))
    return result


def _is_unchanged(before: Fingerprint, after: Fingerprint) -> bool:
    return before.matches(after) and all(map(is_, before.objects, after.objects))


def _outside(run: Interpreter, given: Fingerprint) -> list[object]:
    """The objects from before the call that its outcome may refer to."""
    return given.objects if run.loop is None else [*given.objects, run.loop]


def _replay(run: Interpreter, summary: _ModuleSummary, given: Fingerprint) -> Value:
    outcome: _Outcome = summary.outcome.build(_outside(run, given))
    result, events, uses = outcome
    train_modes.layer_uses(run).extend(uses)
    if run.watched and run.modes.grad:
        run.trace.graphed.update(value for value in given.objects if type(value) is Tensor)
    run.entry.events += events
    run.steps += summary.cost.steps
    run.tests += summary.cost.tests
    run.trace.type_mixups += summary.cost.type_mixups
    run.trace.summaries_used += 1
    return result

"""Training that goes on in eval mode, because nothing calls `train()` after a validation.

Only a few passes of a long loop are analysed, so the pass after a validation may have been skipped. The last
pass then stands in for it, starting in the mode in which it ended.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradsight.diagnostics.forwards import Forwards, switch_way, way_to
from gradsight.diagnostics.timelines import some_of, without
from gradsight.domain.events import Backward, Clear, Step
from gradsight.domain.guards import Guard
from gradsight.domain.mode_events import Forward, LayerUse, ModeSwitch, PassesLeftOut
from gradsight.domain.trace import Moment
from gradsight.domain.values import Instance
from gradsight.index.effects import Effect
from gradsight.syntax.files import FunctionNode, Site

MAX_LAYERS = 3  # layers checked for each call: the first, a middle one and the last


class Lapse(NamedTuple):
    switch: ModeSwitch
    validations: list[Forward]
    training: Forward
    backward: Backward
    layers: list[LayerUse]
    has_trained: bool  # the layer trained in training mode before the switch
    runs: Guard
    context: Guard  # the runs that get to the switch and to the training


class _Training(NamedTuple):
    forward: Forward
    backward: Backward
    step: Step


def lapses(forwards: Forwards) -> Iterator[Lapse]:
    entry = forwards.entry
    if not any(switch.parts and ~switch.training for switch in entry.all(ModeSwitch)):
        return
    found = (_training(forwards, forward) for forward in forwards.all if forward.layers)
    trainings = [training for training in found if training and not training.forward.is_managed]
    if not trainings or forwards.waits_to_call("train"):
        return
    for training in trainings:
        forward = training.forward
        here = forwards.position[forward]
        for use in _some([use for use in forward.layers if use.runs & ~use.training]):
            runs = use.runs & ~use.training
            if switch := forwards.last_switch(use.layer, here, runs):
                yield from _lapse(forwards, trainings, training, use, switch, here, runs)
    for end in entry.all(PassesLeftOut):
        for training in trainings:
            if _lies_in(training.forward.at, end):
                yield from _on_the_next_pass(forwards, trainings, training, end)


def _some(uses: list[LayerUse]) -> list[LayerUse]:
    return uses if len(uses) <= MAX_LAYERS else [uses[0], uses[len(uses) // 2], uses[-1]]


def _training(forwards: Forwards, forward: Forward) -> _Training | None:
    """The backward and step that train on this forward. None for an adversarial attack: it has no step."""
    for backward in forwards.backwards[forward]:
        weights = {leaf for leaf in backward.leaves if leaf.is_parameter}
        for event in forwards.entry.events[forwards.position[backward] :] if weights else ():
            if isinstance(event, Step) and not weights.isdisjoint(event.parameters or weights):
                return _Training(forward, backward, event)
            if isinstance(event, Clear) and event.at.guard is backward.at.guard:
                weights -= set(event.parameters or weights)
            if not weights or (isinstance(event, ModeSwitch) and event.training):
                break
    return None


def _lies_in(at: Moment, end: PassesLeftOut) -> bool:
    loop = at.loop
    while loop is not None and loop.number != end.last:
        loop = loop.outer
    return loop is not None


def _on_the_next_pass(
    forwards: Forwards, trainings: list[_Training], training: _Training, end: PassesLeftOut
) -> Iterator[Lapse]:
    here, last = forwards.position[training.forward], forwards.position[end]
    start = next(i for i, event in enumerate(forwards.entry.events) if _lies_in(event.at, end))
    first = forwards.position[trainings[0].forward]
    for use in _some(training.forward.layers):
        runs = use.runs & end.at.guard
        switch = forwards.last_switch(use.layer, last, runs)
        if (
            switch is None
            or forwards.position[switch] < here
            or any(forwards.switches(use.layer, start, here))
        ):
            continue
        # Each pass may make a new model, as in cross-validation.
        is_new = any(weight.serial > end.last for weight in switch.parameters)
        # A branch that the first pass skips, such as `if epoch > 0`, may undo the switch.
        unsure = (forwards.position[e] for e in forwards.waiting if Effect.MODE_SWITCH in e.effects)
        is_undone = any(
            place < first or place > forwards.position[switch] for place in unsure if place < last
        )
        if _recurs(switch, end) and not is_new and not is_undone:
            yield from _lapse(forwards, trainings, training, use, switch, last, runs & ~switch.training)


def _recurs(switch: ModeSwitch, end: PassesLeftOut) -> bool:
    """Whether the switch also happens before the last pass, unlike one under `if epoch == epochs - 1`."""
    return end.passes == 1 or _is_periodic(switch, end.at.site)


def _is_periodic(switch: ModeSwitch, loop: Site) -> bool:
    """Whether the switch is under a test like `step % n == 0`, and not one for a particular `step`."""
    tests = [test for site in way_to(switch.at) for test in _tests_around(site, loop)]
    for test in tests:
        tests += test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else ()
    counters = {name for test in tests for counted in _remainders(test) for name in _variables(counted)}
    return bool(counters) and not any(
        isinstance(node, ast.Compare)
        and isinstance(node.ops[0], ast.Eq | ast.GtE)
        and counters & _variables(node)
        for test in tests
        if not _remainders(test)
        for node in ast.walk(test)
    )


def _remainders(test: ast.expr) -> list[ast.expr]:
    return [
        node.left for node in ast.walk(test) if isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mod)
    ]


def _variables(code: ast.expr) -> set[str]:
    """The names in `code`. `self.step` counts as `step`, not as `self`."""
    owners = {node.value for node in ast.walk(code) if isinstance(node, ast.Attribute)}
    names = (
        getattr(node, "id", "") or getattr(node, "attr", "") for node in ast.walk(code) if node not in owners
    )
    return set(filter(None, names))


def _tests_around(site: Site, loop: Site) -> Iterator[ast.expr]:
    for node in site.file.ancestors(site.node):
        if node is loop.node or isinstance(node, FunctionNode):
            return
        if isinstance(node, ast.If):
            yield node.test


def _lapse(
    forwards: Forwards,
    trainings: list[_Training],
    training: _Training,
    use: LayerUse,
    switch: ModeSwitch,
    end: int,
    runs: Guard,
) -> Iterator[Lapse]:
    """The lapse, if `training` runs in the mode that `switch` set and that still holds at event `end`."""
    start, layer = forwards.position[switch], use.layer
    if not switch.parameters or len(switch.parts or ()) == 1:  # switching a single layer is deliberate
        return
    validations = [
        forward
        for forward in forwards.all
        if start < forwards.position[forward] < end and not forwards.backwards[forward]
        if any(other.layer is layer for other in forward.layers)
    ]
    earlier = [
        (other, mode)
        for other in trainings
        if forwards.position[other.forward] < start
        for mode in other.forward.layers
        if mode.layer is layer
    ]
    if earlier and not earlier[-1][1].training & runs:
        return
    # With no validation in sight, the switch may start a new phase on purpose, unless it is periodic.
    if not validations and not (earlier and switch.at.loop and _is_periodic(switch, switch.at.loop.loop)):
        return
    if not earlier and not _is_incidental(forwards, switch, training, use):
        return
    held = training.step.parameters
    is_same = any(
        other.forward.at.site == training.forward.at.site and other.step.optimizer is training.step.optimizer
        for other, _ in earlier
    )
    # A new loop that both predicts and trains after one `eval()` adapts the model at test time.
    loop = training.forward.at.loop
    if earlier and not is_same and loop and not (switch.at.loop and switch.at.loop.lies_in(loop.loop)):
        if validations and all(each.at.loop and each.at.loop.lies_in(loop.loop) for each in validations):
            return
    reached = [weight for weight in switch.parameters if weight in training.backward.leaves]
    stepped = [weight for weight in reached if held is None or weight in held]
    # A second stage may train only a head, and leave the rest in `eval()` on purpose.
    if not stepped or (
        not is_same and (len(stepped) < len(reached) or not all(w.grad for w in switch.parameters))
    ):
        return
    layers = [other for other in training.forward.layers if other.layer in (switch.parts or ())]
    context = training.forward.at.guard & switch.at.guard & forwards.entry.events[end].at.guard
    if validations:
        context &= some_of(each.at.guard for each in validations)
    spared = _spared_by(forwards, switch, layer) & training.forward.at.guard
    runs, context = runs & ~spared, context | spared
    yield Lapse(
        switch, validations, training.forward, training.backward, layers, bool(earlier), runs, context
    )


def _spared_by(forwards: Forwards, switch: ModeSwitch, layer: Instance) -> Guard:
    """The runs on which the same call switches another module, as in `(ema if use_ema else net).eval()`."""
    at = switch.at
    same_call = (
        other.at.guard
        for other in forwards.entry.all(ModeSwitch)
        if (other.at.site, other.at.callers) == (at.site, at.callers) and other.at.loop is at.loop
        if other.parts is None or layer in other.parts
    )
    return without(at.context, same_call)


def _is_incidental(forwards: Forwards, switch: ModeSwitch, training: _Training, use: LayerUse) -> bool:
    """For an `eval()` before the first step: whether it belongs to a validation, and changes the mode."""
    earlier = forwards.switches(use.layer, 0, forwards.position[switch])
    before = (event for event in earlier if event.at.guard & switch.at.guard)
    if any(isinstance(event, ModeSwitch) and event.parts and not event.training for event in before):
        return False
    callers, at = switch_way(switch)[:-1], training.forward.at
    has_returned = callers != at.callers[: len(callers)]
    is_in_loop = switch.at.loop is not None and at.loop is not None and at.loop.lies_in(switch.at.loop.loop)
    is_conditional = switch.at.loop is not None and any(_tests_around(switch.at.site, switch.at.loop.loop))
    return has_returned or (is_in_loop and is_conditional)

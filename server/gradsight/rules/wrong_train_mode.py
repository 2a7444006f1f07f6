"""Dropout or batch norm runs in the wrong mode: `eval()` while training, or `train()` while scoring.

`eval()` turns dropout off and makes batch norm use its running statistics, and it lasts until `train()`.
`no_grad` does neither. The rule finds three mistakes, if it can see such a layer:

- A validation leaves the model in `eval()`, and the training goes on in that mode.
- A metric is computed in training mode, so it is random, and validation changes batch norm's statistics.
- `F.dropout` without `training=` drops values in a module that is in `eval()`.

Wrong:

```python
net = nn.Sequential(nn.Dropout(0.2), model)
for _ in range(3):
    optimizer.zero_grad()
    F.cross_entropy(net(x), y).backward()
    optimizer.step()
    net.eval()
    with torch.no_grad():
        print((net(x).argmax(1) == y).sum())
```

Right:

```python
net = nn.Sequential(nn.Dropout(0.2), model)
for _ in range(3):
    net.train()
    optimizer.zero_grad()
    F.cross_entropy(net(x), y).backward()
    optimizer.step()
    net.eval()
    with torch.no_grad():
        print((net(x).argmax(1) == y).sum())
```

It does not report:

- A frozen part in `eval()`, or a model that is in `eval()` from the first step on.
- A forward in training mode whose output is unused, or is used for training, as pseudo-labels are.
- A forward with a graph between a step's `zero_grad()` and its backward, even if the backward leaves it out.
- Dropout that is on by choice: Monte Carlo dropout, or `F.dropout(x, training=True)`.
- A model that Lightning runs, since Lightning sets the mode itself.

Fixes: insert `train()` or `eval()`, or pass `training=self.training`. Each changes the numbers, so all
are unsafe.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from gradsight.diagnostics.backwards import real_backwards
from gradsight.diagnostics.certainty import judge
from gradsight.diagnostics.findings import Fix, Role
from gradsight.diagnostics.forwards import Forwards, call_way, switch_way, way_to
from gradsight.diagnostics.frames import beside
from gradsight.diagnostics.lapses import lapses
from gradsight.diagnostics.phrases import cited
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.timelines import some_of
from gradsight.domain.events import Backward
from gradsight.domain.mode_events import ForcedDropout, Forward, LayerUse, ModeSwitch
from gradsight.domain.trace import Trace
from gradsight.fixes import modes
from gradsight.fixes.scores import fate_of
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import receiver

Kind = Literal["left in eval", "scored", "predicted", "functional", "built in forward"]


@dataclass(frozen=True)
class WrongMode(Fault):
    """The site is the `eval()` that is not undone, the forward call, or the dropout."""

    kind: Kind
    layers: tuple[str, ...] = ()  # "dropout", "batch norm" or both
    layer: Site | None = None  # one such layer
    switch: Site | None = None  # the `train()` or `eval()` that set the mode
    use: Site | None = None  # the training's forward call, or the metric
    caller: Site | None = None
    # For the fixes:
    module: Site | None = None
    stretch: Site | None = None  # the statement that needs the other mode
    training_follows: bool = False  # more training follows, with no `train()` before it
    shared_switch: Site | None = None  # the `set_grad_enabled`, if the same call also trains


def detect(trace: Trace) -> Iterator[WrongMode]:
    for entry in trace.entries:
        forwards = Forwards(entry)
        yield from _forced_dropouts(trace, forwards)
        if any(forward.layers for forward in forwards.all):
            yield from _left_in_eval(trace, forwards)
            yield from _scored_in_training(trace, forwards)


def _kinds(uses: list[LayerUse]) -> tuple[str, ...]:
    return tuple(sorted({use.kind for use in uses}, reverse=True))


def _module(forward: Forward, call: Site) -> Site | None:
    return modes.module_in(call, is_method=call != forward.at.site)


def _forced_dropouts(trace: Trace, forwards: Forwards) -> Iterator[WrongMode]:
    seen: set[Site] = set()
    for event in forwards.entry.all(ForcedDropout):
        at, here = event.at, forwards.position[event]
        if at.site in seen:
            continue
        seen.add(at.site)
        around = [f for f in forwards.all if f.at.site in at.callers]
        if any(forward.is_managed or forwards.is_repeated(forward) for forward in around):
            continue
        if switch := forwards.last_switch(event.module, here, at.guard):
            if verdict := judge(trace, at.guard, at.guard):
                kind: Kind = "functional" if event.is_functional else "built in forward"
                yield WrongMode(at.site, verdict, kind, switch=switch_way(switch)[-1])


def _left_in_eval(trace: Trace, forwards: Forwards) -> Iterator[WrongMode]:
    seen: set[Site] = set()
    for lapse in lapses(forwards):
        way, forward = switch_way(lapse.switch), lapse.training
        if way[-1] in seen or not (verdict := judge(trace, lapse.runs, lapse.context)):
            continue
        if (
            not lapse.has_trained
        ):  # only a metric shows that this is a validation, not deliberate training in `eval()`
            fates = [fate_of(forwards, each) for each in lapse.validations[-2:]]
            if any(fate.trains for fate in fates) or not any(fate.scored_at for fate in fates):
                continue
        seen.add(way[-1])
        call, switched = call_way(forward, lapse.backward.at.site, way[-1])[-1], receiver(way[-1])
        module = switched if switched and switched.scope is call.scope else _module(forward, call)
        yield WrongMode(
            way[-1],
            verdict,
            "left in eval",
            _kinds(lapse.layers),
            lapse.layers[0].site,
            use=call,
            caller=beside(lapse.switch.at, forward.at),
            module=module,
            stretch=modes.stretch_around(call, module, way),
        )


def _scored_in_training(trace: Trace, forwards: Forwards) -> Iterator[WrongMode]:
    groups: dict[tuple[Site, ...], list[Forward]] = {}
    for forward in forwards.all:
        if forward.training and forward.layers and not (forward.is_managed or forwards.backwards[forward]):
            groups.setdefault(way_to(forward.at), []).append(forward)
    reported: set[object] = set()
    for group in groups.values():
        fault = next(filter(None, (_scored(trace, forwards, each, group) for each in group)), None)
        # One `eval()` serves all the calls of a block.
        if fault is not None and fault.stretch not in reported:
            reported.add(fault.stretch)
            yield fault


def _scored(trace: Trace, forwards: Forwards, forward: Forward, group: list[Forward]) -> WrongMode | None:
    at, here = forward.at, forwards.position[forward]
    # If some layers of a kind are in `eval()`, the user has set that kind on purpose.
    frozen = {use.kind for use in forward.layers if not use.training}
    layers = [use for use in forward.layers if use.kind not in frozen]
    if (
        not layers
        or not _is_evaluation(forwards, forward)
        or not _is_left_training(forwards, forward, layers[0])
    ):
        return None
    runs = forward.training & some_of(use.runs & use.training for use in layers)
    verdict = judge(trace, runs, at.guard & ~forward.grad or at.guard)
    if verdict is None or forwards.is_repeated(forward):
        return None
    fate = fate_of(forwards, forward)
    backwards = real_backwards(forwards.entry)
    goes_on = [e for e in backwards if forwards.position[e] > here or _share_a_loop(e, forward)]
    use = fate.scored_at or (None if goes_on else fate.decided_at)
    if use is None or (fate.is_sampled and "dropout" in _kinds(layers)):
        return None
    if any(fate_of(forwards, each).trains for each in group):
        return None
    way = call_way(forward, forward.grad_switched_at)
    module, switch = _module(forward, way[-1]), forwards.last_switch(layers[0].layer, here, verdict.runs)
    trainings = [other for other in forwards.all if forwards.backwards[other]]
    is_shared = any(other.at.site == at.site for other in trainings)
    apart = tuple(site for event in (*backwards, *filter(None, [switch])) for site in way_to(event.at))
    training_follows = bool(goes_on) and not _switches_back(forwards, forward, switch)
    return WrongMode(
        way[-1],
        verdict,
        "scored" if fate.scored_at else "predicted",
        _kinds(layers),
        layers[0].site,
        switch_way(switch)[-1] if switch else None,
        use,
        way[-2] if len(way) > 1 else None,
        None if is_shared or (frozen and training_follows) else module,  # `train()` would thaw frozen layers
        modes.stretch_around(way[-1], module, apart),
        training_follows,
        forward.grad_switched_at if is_shared else None,
    )


def _share_a_loop(backward: Backward, forward: Forward) -> bool:
    loop = forward.at.loop
    while loop is not None and loop.outer is not None:
        loop = loop.outer
    return loop is not None and backward.at.loop is not None and backward.at.loop.lies_in(loop.loop)


def _switches_back(forwards: Forwards, forward: Forward, switch: ModeSwitch | None) -> bool:
    """Whether the next pass of the loop around `forward` starts with the same `train()`."""
    loop = switch.at.loop if switch else None
    is_last = not any(isinstance(e, Backward) and e.at.loop is forward.at.loop for e in forwards.entry.events)
    return loop is not None and forward.at.loop is not None and forward.at.loop.lies_in(loop.loop) and is_last


def _is_evaluation(forwards: Forwards, forward: Forward) -> bool:
    """False if the call tries out a new model, may get an unseen backward, or reruns the training batch."""
    entry, at = forwards.entry, forward.at
    if not forwards.knows_weights(forward):
        return False
    if forward.outputs and (not entry.complete or not entry.finished or forwards.escapes(forward)):
        return False
    if forward.outputs and forwards.prepares_a_step(forward):
        return False  # more likely a loss that the backward leaves out
    twins = (f for f in forwards.all if f.inputs == forward.inputs and f.at.site != at.site)
    if any(twin.module is forward.module and twin.at.site.statement is at.site.statement for twin in twins):
        return False  # two calls on one input measure the noise on purpose
    trainings = [other for other in forwards.all if forwards.backwards[other]]
    if forward.outputs and (not trainings or any(other.at.site == at.site for other in trainings)):
        return not real_backwards(entry) or way_to(at) not in (way_to(other.at) for other in trainings)
    return not any(
        other.at.loop is at.loop and other.inputs[:1] == forward.inputs[:1] and at.loop for other in trainings
    )


def _is_left_training(forwards: Forwards, forward: Forward, use: LayerUse) -> bool:
    """Whether the mode is surely the one that the model was built or trained in, and was not asked for."""
    here, layer = forwards.position[forward], use.layer
    trainings = [f for f in forwards.all if forwards.backwards[f] and any(u.layer is layer for u in f.layers)]
    start = max((forwards.position[f] for f in trainings if forwards.position[f] < here), default=0)
    if forwards.waits_to_call("eval"):
        return False
    switches = [e for e in forwards.switches(layer, 0, here) if e.at.guard & forward.at.guard]
    if any(layer in event.unsure for event in switches if isinstance(event, ModeSwitch)):
        return False
    if not switches or forwards.position[switches[0]] < start:
        if any(isinstance(event, ModeSwitch) and event.parts for event in switches):
            return True
        # A base class out of sight may have loaded the model in `eval()`, as `from_pretrained` does.
        is_plain = (
            not (forward.module.cls.opaque and forward.module.cls.site) and not forward.module.is_stand_in
        )
        return is_plain and (bool(start) or forward.module.born.implies(forwards.entry.guard))
    switch = forwards.last_switch(layer, here, forward.at.guard)
    if switch is None:
        return False
    # A second loop over batches in each epoch is a validation, even after an explicit `train()`.
    epoch, batches = switch.at.loop, forward.at.loop
    if epoch and batches and batches.outer is epoch and switch.module is not layer:
        if any(f.at.loop and f.at.loop.outer is epoch for f in trainings):
            return True
    # A `train()` that no training relies on is there for this call, as in Monte Carlo dropout.
    served = (forwards.last_switch(layer, forwards.position[f], f.at.guard) for f in trainings)
    return not switch.training or any(other and other.at.site == switch.at.site for other in served)


def _effects(fault: WrongMode, dropout: str, norm: str) -> str:
    return " and ".join(dropout if kind == "dropout" else norm for kind in fault.layers)


def render(fault: WrongMode) -> Wording:
    code, when = fault.site.quoted(40), fault.verdict.when
    layer = Link(fault.layer, "this layer depends on the mode")
    if fault.kind == "left in eval":
        training = cited(fault.use, fault.site) if fault.use else "the training"
        effects = _effects(fault, "dropout is off", "batch norm keeps its old statistics")
        return Wording(
            f"{code} is not undone{when}, so {training} goes on training in evaluation mode: {effects}.",
            [
                Link(fault.use, "this trains in evaluation mode", Role.USE),
                Link(fault.caller, "the validation runs from here", Role.CALLER),
                layer,
            ],
        )
    if fault.kind in ("functional", "built in forward"):
        why = (
            "`training` defaults to `True`"
            if fault.kind == "functional"
            else "a new layer is in training mode"
        )
        return Wording(
            f"{code} still drops values after `eval()`{when}, because {why}. So the results are random.",
            [Link(fault.switch, "the module is put in evaluation mode here")],
        )
    result = "a metric" if fault.kind == "scored" else "predictions"
    effects = _effects(
        fault, "dropout makes the result random", "batch norm uses and learns from these batches"
    )
    return Wording(
        f"{code} computes {result} in training mode{when}: {effects}. Call `eval()` first.",
        [
            Link(fault.use, "the result is used here", Role.USE),
            Link(fault.switch, "the mode is set here"),
            Link(fault.caller, "it runs from here", Role.CALLER),
            layer,
        ],
    )


def fixes(fault: WrongMode) -> Iterator[Fix | None]:
    if fault.kind == "functional":
        yield modes.following_the_module(fault.site)
    elif fault.shared_switch and fault.switch:
        yield modes.following_grad_mode(fault.switch, fault.shared_switch)
    elif fault.module and fault.stretch and fault.kind == "left in eval":
        yield modes.trained_again(fault.module, fault.stretch)
    elif fault.module and fault.stretch:
        if not fault.training_follows:
            yield modes.evaluated(fault.module, fault.stretch, restores=False)
        yield modes.evaluated(fault.module, fault.stretch, restores=True)


RULE = Rule(name="wrong-train-mode", page=__doc__, detect=detect, render=render, fixes=fixes, shows_late=True)

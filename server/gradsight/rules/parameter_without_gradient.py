"""An optimizer holds a trainable layer that no loss reaches, so it keeps its initial values.

The layer is never called, its result is dropped or overwritten, or it runs inside a reentrant `checkpoint`
none of whose inputs requires grad. PyTorch warns of the last with "None of the inputs have
requires_grad=True. Gradients will be None". `DistributedDataParallel` waits for a gradient of every
parameter, and on the second step raises "Expected to have finished reduction in the prior iteration before
starting a new one". Those two are warnings. Otherwise it is a hint, since a spare layer does no harm.

A layer does not count if it is frozen, if its weights are read directly or tied, or if some option, task or
later epoch may use it. The probe cannot tell an unused layer from one that only later batches use, so it
gives a hint. It warns if no optimizer gets any gradient in six steps.

Wrong:

```python
head = nn.Linear(3, 3)
optimizer.add_param_group({"params": head.parameters()})
F.cross_entropy(model(x), y).backward()
optimizer.step()
```

Right:

```python
head = nn.Linear(3, 3)
optimizer.add_param_group({"params": head.parameters()})
F.cross_entropy(head(model(x)), y).backward()
optimizer.step()
```

Fixes: assign a result that is thrown away, `use_reentrant=False`, freeze the layer, remove it, or
`find_unused_parameters=True`. All are unsafe: the first two change what is trained, and the others keep
a layer out of the loss that may have been meant to be in it.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.certainty import Verdict, judge
from gradsight.diagnostics.findings import Fix, Premise, Role
from gradsight.diagnostics.idle_layers import IdleLayer, idle_layers
from gradsight.diagnostics.phrases import cited, listed, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.weights import Weights
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Cut
from gradsight.domain.trace import Trace
from gradsight.fixes import cuts, layers
from gradsight.rules import detached_loss, unused_loss
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument

DDP_ERROR = "Expected to have finished reduction in the prior iteration before starting a new one"
CHECKPOINT_WARNING = "None of the inputs have requires_grad=True. Gradients will be None"


@dataclass(frozen=True)
class IdleParameters(Fault):
    """Parameters that got no gradient in the probe's run."""

    names: tuple[str, ...]
    step: Site | None


@dataclass(frozen=True)
class UnusedLayer(Fault):
    """A layer that no loss reaches. The site is the variable or attribute that it is assigned to."""

    call: Site | None  # a call of the layer whose result reaches no loss
    optimizer: Site | None
    wrapper: Site | None  # the DistributedDataParallel that raises
    is_mentioned: bool


@dataclass(frozen=True)
class CutByCheckpoint(Fault):
    optimizer: Site | None


@dataclass(frozen=True)
class IdleOptimizer(Fault):
    """In the probe's run no optimizer had a gradient to apply."""

    backward: Site
    step: Site


NoGradient = IdleParameters | IdleOptimizer | UnusedLayer | CutByCheckpoint


def detect(trace: Trace) -> Iterator[NoGradient]:
    weights = Weights(trace)
    if not weights.reached:
        return
    yield from _checkpoints(weights)
    layers = list(idle_layers(weights))
    # A loss that is dropped or cut off leaves its layers without a gradient, and has its own finding.
    if any(layer.calls for layer in layers) and (
        any(unused_loss.detect(trace)) or any(detached_loss.detect(trace))
    ):
        layers = [layer for layer in layers if not layer.calls]
    yield from filter(None, (_unused(weights, layer) for layer in layers))


def _checkpoints(weights: Weights) -> Iterator[CutByCheckpoint]:
    for at, modules in weights.facts.checkpoints:
        # Count only runs that train something. On the others, `detached-loss` reports the whole loss.
        trains = any_of(
            runs
            for event in weights.backwards
            if event.at.entry is at.entry
            for runs in event.leaves.values()
        )
        for tensor in weights.tensors_of(*modules):
            if weights.may_be_held(tensor) and weights.is_trainable(tensor):
                reached = any_of(event.leaves[tensor] for event in weights.reached.get(tensor, ()))
                context = at.context & weights.may_be_held(tensor) & trains
                if verdict := judge(weights.trace, at.guard & context & ~reached, context):
                    made = weights.optimizer_of([tensor])
                    yield CutByCheckpoint(at.site, verdict._replace(is_certain=False), made)
                    break


def _unused(weights: Weights, layer: IdleLayer) -> UnusedLayer | None:
    exists = layer.tensors[0].born
    wrapper, verdict = _failing_wrapper(weights, layer)
    if verdict is None:
        # No finding if `find_unused_parameters` allows it. Nor if a layer under DDP is named but never
        # called: only DDP would mind, and it does not raise here.
        is_expected = any(each.tolerates_unused & each.at.guard for each in layer.replications)
        if is_expected or (layer.replications and layer.is_mentioned and not layer.calls):
            return None
        verdict = weights.on_runs(exists & weights.may_be_held(layer.tensors[0]))
    call = layer.calls[0].at.site if layer.calls else None
    made = weights.optimizer_of(layer.tensors)
    return verdict and UnusedLayer(layer.definition, verdict, call, made, wrapper, layer.is_mentioned)


def _failing_wrapper(weights: Weights, layer: IdleLayer) -> tuple[Site | None, Verdict | None]:
    for at, wrapper, tolerates_unused in layer.replications:
        runs = at.guard & layer.tensors[0].born
        if at.loop and (verdict := judge(weights.trace, runs & ~tolerates_unused, runs)):
            return wrapper.site, verdict.given(Premise.DATA, "a second step begins")
    return None, None


def render(fault: NoGradient) -> Wording:
    if isinstance(fault, IdleParameters):
        they_are, them = ("it is", "it") if len(fault.names) == 1 else ("they are", "them")
        problem = (
            f"{listed(fault.names)} got no gradient in this run, though {they_are} trainable: "
            f"no loss that was differentiated depends on {them}."
        )
        return Wording(problem, [Link(fault.step, "this step passes over them", Role.USE)])
    if isinstance(fault, IdleOptimizer):
        problem = (
            "None of this optimizer's weights got a gradient in this run, so nothing is trained: "
            f"the loss of the backward at {fault.backward.place(fault.site)} does not depend on them."
        )
        links = [Link(fault.backward, "the backward"), Link(fault.step, "the step", Role.USE)]
        return Wording(problem, links, level="warning")
    if isinstance(fault, CutByCheckpoint):
        problem = (
            f"The layers in {named(argument(fault.site, 0), 'this checkpoint')} get no gradient"
            f"{fault.verdict.when}: the checkpoint is reentrant (`use_reentrant`), and none of its inputs "
            "requires grad. "
            f'PyTorch only warns "{CHECKPOINT_WARNING}".'
        )
        return Wording(
            problem, [Link(fault.optimizer, "this optimizer holds them", Role.USE)], level="warning"
        )
    why = "no loss uses it" if fault.is_mentioned else "nothing uses it"
    if fault.call is not None:
        why = f"the result of {cited(fault.call, fault.site)} reaches no loss"
    links = [
        Link(fault.call, "this result is lost"),
        Link(fault.optimizer, "this optimizer holds it", Role.USE),
        Link(fault.wrapper, "this wrapper waits for its gradient", Role.USE),
    ]
    problem = f"{named(fault.site)} is trainable but never gets a gradient: {why}."
    if fault.wrapper:
        return Wording(problem, links, DDP_ERROR, "`DistributedDataParallel`", "warning")
    return Wording(problem, links)


def fixes(fault: NoGradient) -> Iterator[Fix | None]:
    if isinstance(fault, CutByCheckpoint):
        yield cuts.removed(Cut("checkpoint", fault.site))
    elif isinstance(fault, UnusedLayer):
        yield fault.call and layers.result_kept(fault.call)
        yield layers.frozen(fault.site)
        yield None if fault.is_mentioned else layers.removed(fault.site)
        yield fault.wrapper and layers.with_search_for_unused(fault.wrapper)


RULE = Rule(
    name="parameter-without-gradient",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    level="hint",
    explains=(DDP_ERROR, CHECKPOINT_WARNING),
    follows_from=("unused-loss", "detached-loss", "step-order", "parameter-not-optimized"),
)

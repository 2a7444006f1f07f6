"""A weight gets gradients but is never updated, or one that should be frozen keeps training.

`parameters()` lists only the modules and `nn.Parameter`s that are attributes at that moment. It misses layers
in a plain list or dict, a plain tensor that requires grad, a layer that is made in `forward` or after the
optimizer, and `nn.Parameter(...)` followed by arithmetic or a copying `.to()`. An optimizer may also hold the
wrong network, or a model that `torch.load` then replaces, or lack a loss's own parameters or classifier. The
optimizer itself raises if it gets a computed tensor ("can't optimize a non-leaf Tensor") or nothing
("optimizer got an empty parameter list"). One tensor has to be in a list, or
"params argument given to the optimizer should be an iterable".

`module.requires_grad = False` and a misspelt `p.require_grad = False` only set an attribute that nothing
reads. That is a hint where no optimizer holds the weights.

Passing only some networks to the optimizer is fine, as with a teacher, critic or backbone. So are updates by
hand.

Wrong:

```python
model.extras = [nn.Linear(3, 3), nn.Linear(3, 3)]
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
F.cross_entropy(model.extras[1](model.extras[0](model(x))), y).backward()
optimizer.step()
```

Right:

```python
model.extras = nn.ModuleList([nn.Linear(3, 3), nn.Linear(3, 3)])
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
F.cross_entropy(model.extras[1](model.extras[0](model(x))), y).backward()
optimizer.step()
```

Fixes: `nn.ModuleList`, `nn.ModuleDict` or `nn.Parameter`, move the operation inside `nn.Parameter`, make the
optimizer later, give it the right parameters, make a leaf, or freeze with `requires_grad_(False)`. A layer
that is made in `forward` has no fix. All are unsafe, because each changes what is trained.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from dataclasses import dataclass

from gradsight.diagnostics.certainty import Tally, Verdict
from gradsight.diagnostics.findings import Fix, Premise, Role
from gradsight.diagnostics.mentions import names_in
from gradsight.diagnostics.phrases import cited, named
from gradsight.diagnostics.rule import Fault, Link, Rule, Wording
from gradsight.diagnostics.unoptimized import (
    Cause,
    Stray,
    hidden_weights,
    is_a_copy,
    may_register_unseen,
    strays,
)
from gradsight.diagnostics.weights import Weights, alternatives
from gradsight.diagnostics.wrong_networks import mismatch, reloads
from gradsight.domain.events import Backward
from gradsight.domain.guards import FALSE, KNOWN
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Trace
from gradsight.domain.values import Instance, Unknown
from gradsight.domain.weights import Handover, IdleFreeze
from gradsight.fixes import layers
from gradsight.libraries.torch.modules import is_module
from gradsight.rules import backward_twice
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import assigned

NON_LEAF = "can't optimize a non-leaf Tensor"
EMPTY = "optimizer got an empty parameter list"
_OFF_THE_CPU = "the device is not the CPU"


@dataclass(frozen=True)
class StrayWeight(Fault):
    """A weight that no optimizer gets. The site is where it is stored, or else where it is made."""

    cause: Cause
    optimizer: Site | None
    made: tuple[Site, ...] = ()  # the code that makes it, outermost call first
    has_modules: bool = True  # false if the container holds only bare parameters
    raises: str = ""  # the error, if the optimizer gets no weights or a backward runs twice


@dataclass(frozen=True)
class WrongNetwork(Fault):
    backward: Site
    network: Site | None  # the name of the one that gets the gradients
    twin: Site | None  # another optimizer of the same parameters


@dataclass(frozen=True)
class ReloadedModel(Fault):
    """A model that is replaced after its optimizer was made. The site is the reassigned variable."""

    optimizer: Site


@dataclass(frozen=True)
class NonLeaf(Fault):
    computed_at: Site
    is_moved: bool


@dataclass(frozen=True)
class NoParameters(Fault):
    is_frozen: bool | None  # the model has some, but none requires grad; None where the probe cannot tell


@dataclass(frozen=True)
class IneffectiveFreeze(Fault):
    is_module: bool
    optimizer: Site | None


NotOptimized = StrayWeight | WrongNetwork | ReloadedModel | NonLeaf | NoParameters | IneffectiveFreeze


def detect(trace: Trace) -> Iterator[NotOptimized]:
    weights = Weights(trace)
    yield from filter(None, (_freeze(weights, freeze) for freeze in trace.weights.freezes))
    if not trace.weights.handovers and not weights.backwards:
        return
    faults: list[NotOptimized] = [*_non_leaves(weights), *_empty(weights)]
    faults = faults or [_stray(weights, stray) for stray in strays(weights)]
    if not faults and (found := mismatch(weights)):
        network = _name_of(weights, found.network)
        faults.append(WrongNetwork(found.optimizer, found.verdict, found.backward, network, found.twin))
    yield from faults or (ReloadedModel(target, verdict, made) for made, target, verdict in reloads(weights))


def _stray(weights: Weights, stray: Stray) -> StrayWeight:
    cause, site, verdict, optimizer, made, has_modules = stray
    freed = (clash.node.site for event in weights.backwards for clash in event.refreed)
    if cause is Cause.COMPUTED and any(operation.statement is site.statement for operation in freed):
        verdict = verdict.given(Premise.DATA, "a second backward reaches it")
        return StrayWeight(site, verdict, cause, optimizer, made, raises=backward_twice.ERROR)
    return StrayWeight(site, verdict, cause, optimizer, made, has_modules)


def _name_of(weights: Weights, network: Instance) -> Site | None:
    stores = (store.at.site for store in weights.facts.stores if network in alternatives(store.value))
    if (stored := next(stores, None)) is not None or network.site is None:
        return stored
    statement, around = (
        network.site.statement,
        {network.site.node, *network.site.file.ancestors(network.site.node)},
    )
    for target in assigned(statement):
        values = getattr(statement, "value", None)
        pairs = zip(getattr(target, "elts", [target]), getattr(values, "elts", [values]), strict=False)
        return next((network.site.at(name) for name, value in pairs if value in around), None)
    return None


def _non_leaves(weights: Weights) -> Iterator[NonLeaf]:
    tally = Tally[tuple[Site, Tensor, Cause]](weights.trace)
    for handover in weights.facts.handovers:
        for there, seen in handover.given if not handover.in_try else ():
            if seen.node is not None and seen.node.edges and (cause := is_a_copy(weights, seen.tensor)):
                runs = there & seen.grad & handover.at.guard
                # `.to(device)` copies only on some devices, so judge it on those runs.
                context = handover.at.context & there if cause is Cause.MOVED else None
                tally.add(
                    handover.at,
                    runs if runs & KNOWN else FALSE,
                    (handover.at.site, seen.tensor, cause),
                    context,
                )
    for (site, tensor, cause), verdict in tally.verdicts():
        if not any(weights.code.reads("retain_grad")):  # torch accepts a non-leaf that retains its grad
            yield NonLeaf(site, _given(verdict, cause), tensor.site, cause is Cause.MOVED)


def _given(verdict: Verdict, cause: Cause) -> Verdict:
    return verdict.given(Premise.BRANCH, _OFF_THE_CPU) if cause is Cause.MOVED else verdict


def _empty(weights: Weights) -> Iterator[StrayWeight | NoParameters]:
    tally = Tally[Handover](weights.trace)
    for handover in weights.facts.handovers:
        tally.add(handover.at, handover.at.guard if _is_surely_empty(weights, handover) else FALSE, handover)
    for handover, verdict in tally.verdicts():
        listing = handover.listings[0]
        owners = {part: None for part in weights.parts_of(listing.module) if isinstance(part, Instance)}
        hidden = [stray for stray, _ in hidden_weights(weights, owners)] if not listing.tensors else []
        for stray in hidden:
            given, made = _given(verdict, stray.cause), handover.at.site
            yield StrayWeight(stray.site, given, stray.cause, made, stray.made, stray.has_modules, EMPTY)
        if not hidden and not _has_computed_tensors(weights, owners):
            yield NoParameters(handover.at.site, verdict, bool(listing.tensors))


def _is_surely_empty(weights: Weights, handover: Handover) -> bool:
    """Whether the optimizer gets the empty `parameters()` of a module that was fully analysed."""
    if not handover.is_empty or handover.in_try or len(handover.listings) != 1:
        return False
    listing, entry = handover.listings[0], handover.at.entry
    if listing.is_partial:
        return False
    if any(tensor.grad for tensor in listing.tensors) or any(c.entry is entry for c in weights.trace.cutoffs):
        return False
    if listing.tensors and any(weights.code.reads("named_parameters", "named_modules")):
        return False  # code may unfreeze a parameter by a name that is not modelled
    is_direct = listing.at.site.statement is handover.at.site.statement
    parts = (part for part in weights.parts_of(listing.module) if isinstance(part, Instance))
    return (is_direct or listing.at.site.scope is handover.at.site.scope) and not any(
        map(may_register_unseen, parts)
    )


def _has_computed_tensors(weights: Weights, owners: dict[Instance, None]) -> bool:
    """Whether a module stores a non-leaf. One from `.to()` or the like may be the parameter itself."""
    values = (
        option
        for store in weights.facts.stores
        if store.owner in owners
        for option in alternatives(store.value)
    )
    return any(isinstance(value, Tensor) and not value.is_leaf for value in values)


def _freeze(weights: Weights, freeze: IdleFreeze) -> IneffectiveFreeze | None:
    target = freeze.target
    if isinstance(target, Instance):
        if not is_module(target) or target.cls.find(freeze.name) or _reads_own_flag(target, freeze.name):
            return None
    is_layer = isinstance(target, Unknown) and target.is_layer
    whole = target.weights or target if isinstance(target, Unknown) and is_layer else target
    tensors = [tensor for tensor in weights.tensors_of(whole) if weights.is_trainable(tensor)]
    if not isinstance(freeze.at.site.node, ast.Attribute) or not tensors:
        return None
    later = (event for event in weights.trace.all(Backward) if event.first_node > freeze.serial)
    if not any(event.leaves.get(tensor, FALSE) & freeze.at.guard for event in later for tensor in tensors):
        return None
    verdict, optimizer = weights.on_runs(freeze.at.guard), weights.optimizer_of(tensors)
    return verdict and IneffectiveFreeze(freeze.at.site, verdict, is_layer or is_module(target), optimizer)


def _reads_own_flag(module: Instance, name: str) -> bool:
    nodes = (node for site in module.cls.sites for node in ast.walk(site.node))
    reads = (node for node in nodes if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Load))
    return any(node.attr == name and names_in([node.value]) == {"self"} for node in reads)


_STRAYS = {
    Cause.PLAIN_CONTAINER: "{name} is a plain Python container, so `parameters()` leaves out its {parts}.",
    Cause.COMPUTED: "{name} is computed from an `nn.Parameter`, so `parameters()` leaves it out.",
    Cause.MOVED: "Off the CPU, {name} is a copy of its `nn.Parameter`, so `parameters()` leaves it out.",
    Cause.PLAIN_TENSOR: "{name} requires grad but is no `nn.Parameter`, so `parameters()` leaves it out.",
    Cause.MADE_IN_FORWARD: "{name} is made during the forward pass, too late for {optimizer}.",
    Cause.MADE_LATE: "{name} is made after {optimizer} has taken the parameters.",
    Cause.LEFT_OUT: "{name} is an `nn.Parameter` that {optimizer} is not given.",
    Cause.LEFT_OUT_CLASSIFIER: "{name} has a `Linear` layer that {optimizer} is not given.",
}


def _stray_wording(fault: StrayWeight) -> Wording:
    place = f" ({fault.optimizer.place(fault.site)})" if fault.optimizer else ""
    parts = "layers" if fault.has_modules else "parameters"
    problem = _STRAYS[fault.cause].format(
        name=named(fault.site), parts=parts, optimizer=f"the optimizer{place}"
    )
    if not fault.raises:
        is_plural = fault.cause is Cause.PLAIN_CONTAINER
        problem += " They get gradients and are" if is_plural else " It gets gradients and is"
        problem += " never updated."
    operation = fault.made[-1] if fault.cause in (Cause.COMPUTED, Cause.MOVED) else None
    links = [
        Link(operation, "this gives a plain tensor"),
        Link(fault.optimizer, "this optimizer does not get it", Role.USE),
    ]
    return Wording(problem, links, fault.raises)


def render(fault: NotOptimized) -> Wording:
    match fault:
        case StrayWeight():
            return _stray_wording(fault)
        case WrongNetwork():
            holds = f"none of the weights that {cited(fault.backward, fault.site)} reaches"
            if fault.twin is not None:
                holds = f"the same weights as the one at {fault.twin.place(fault.site)}"
            problem = (
                f"This optimizer holds {holds}, "
                f"while {named(fault.network, 'another network')} gets gradients and is never updated."
            )
            links = [
                Link(fault.network, "no optimizer holds this"),
                Link(fault.backward, "it gets its gradients here", Role.USE),
                Link(fault.twin, "this optimizer has the same weights"),
            ]
            return Wording(problem, links)
        case ReloadedModel():
            place = fault.optimizer.place(fault.site)
            problem = (
                f"{named(fault.site)} is loaded anew after the optimizer ({place}) has taken the old model's "
                f"parameters, so the loaded one is never updated{fault.verdict.when}."
            )
            return Wording(problem, [Link(fault.optimizer, "this optimizer has the old model", Role.USE)])
        case NonLeaf():
            kind = "a copy" if fault.is_moved else "computed from another tensor"
            given = cited(fault.computed_at, fault.site)
            problem = f"The optimizer is given {given}, which is {kind} and so no leaf."
            return Wording(problem, [Link(fault.computed_at, "the result of this is no leaf")], NON_LEAF)
        case NoParameters(is_frozen=None):
            return Wording("The optimizer is given no parameters.", (), EMPTY)
        case NoParameters():
            why = (
                "every weight of the module is frozen"
                if fault.is_frozen
                else "the module has registered none"
            )
            return Wording(f"The optimizer is given no parameters: {why}.", (), EMPTY)
        case IneffectiveFreeze():
            why = "a module has no such flag" if fault.is_module else "the flag is spelled `requires_grad`"
            outcome = "go on being trained" if fault.optimizer else "still get gradients"
            problem = f"Setting {named(fault.site)} freezes nothing, because {why}. The weights {outcome}."
            links = [Link(fault.optimizer, "this optimizer updates them", Role.USE)]
            return Wording(problem, links, level="warning" if fault.optimizer else "hint")


def fixes(fault: NotOptimized) -> Iterator[Fix | None]:
    match fault:
        case StrayWeight(cause=Cause.PLAIN_CONTAINER):
            yield layers.registered(fault.site, fault.has_modules)
        case StrayWeight(cause=Cause.COMPUTED | Cause.MOVED):
            yield layers.wrapped_last(fault.made[0])
        case StrayWeight(cause=Cause.PLAIN_TENSOR):
            yield layers.as_parameter(fault.site)
        case StrayWeight(cause=Cause.MADE_LATE) if fault.optimizer:
            yield layers.made_later(fault.optimizer, fault.made)
            yield layers.added_to(fault.optimizer, fault.site)
        case StrayWeight(cause=Cause.LEFT_OUT) if fault.optimizer:
            yield layers.added_to(fault.optimizer, fault.site, is_tensor=True)
        case StrayWeight(cause=Cause.LEFT_OUT_CLASSIFIER) if fault.optimizer:
            yield layers.added_to(fault.optimizer, fault.site)
        case WrongNetwork() if fault.network:
            yield layers.on_network(fault.site, fault.network)
        case ReloadedModel():
            yield layers.made_later(fault.optimizer, (fault.site,))
        case NonLeaf():
            yield layers.made_a_leaf(fault.computed_at)
        case IneffectiveFreeze():
            yield layers.really_frozen(fault.site, fault.is_module)


RULE = Rule(
    name="parameter-not-optimized",
    page=__doc__,
    detect=detect,
    render=render,
    fixes=fixes,
    causes=("backward-twice",),
    explains=(NON_LEAF, EMPTY, "params argument given to the optimizer should be an iterable"),
)

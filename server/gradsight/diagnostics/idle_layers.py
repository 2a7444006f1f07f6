"""The trainable layers that no loss reaches, where the tape and the syntax both show it."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from gradsight.diagnostics.completeness import shows_every_backward
from gradsight.diagnostics.lost_results import Follower
from gradsight.diagnostics.mentions import is_upkeep, takes_parts_by_name
from gradsight.diagnostics.weights import Weights, alternatives, children, is_weight
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Class, Instance, Value
from gradsight.domain.weights import ModuleCall, Replication
from gradsight.libraries.torch.modules import is_module
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, assigned, is_same_expression
from gradsight.syntax.variables import accesses


@dataclass(eq=False)
class _Slot:
    """One attribute, across all instances of a class, or one variable.

    Instances are judged together: a long loop over blocks is only sampled, so one block may just look unused.
    """

    definition: Site
    cls: Class | None
    name: str
    owners: dict[Instance, None] = field(default_factory=dict)
    layers: dict[Value, None] = field(default_factory=dict)


class IdleLayer(NamedTuple):
    definition: Site  # the variable or attribute that it is assigned to
    tensors: list[Tensor]
    calls: list[ModuleCall]  # the calls of it, none of whose results reaches a loss
    is_mentioned: bool
    replications: list[Replication]


def idle_layers(weights: Weights) -> Iterator[IdleLayer]:
    if any(entry.is_being_typed for entry in weights.trace.entries):
        return
    slots = [*_attributes(weights), *_variables(weights)]
    for slot in slots:
        _drop_listed_uses(weights, slot)
        tensors = weights.tensors_of(*slot.layers)
        if not tensors or not weights.differentiated.isdisjoint(tensors):
            continue
        wrappers = {replication.wrapper for replication in weights.facts.replications}
        around = {wrapper for wrapper in wrappers if tensors[0] in weights.parts_of(wrapper)}
        replications = [each for each in weights.facts.replications if each.wrapper in around]
        if not _is_meant_to_train(weights, slot, tensors, bool(replications)):
            continue
        if any(other is not slot and not slot.layers.keys().isdisjoint(other.layers) for other in slots):
            continue  # the layer is also stored under another name
        if (found := _mentions(weights, slot)) is None:
            continue
        mentions, calls = list(found), _calls(weights, slot)
        uses = (mention for mention in mentions if not is_upkeep(mention))
        if all(any(_leads_to(use, call.at.site) for call in calls) for use in uses):
            graphed = [call for call in calls if call.grad_mode & call.at.guard]
            # A layer that only runs under `no_grad` may be a teacher. That is a fault only under DDP.
            if (graphed or replications or not calls) and _are_lost(weights, graphed, bool(replications)):
                yield IdleLayer(slot.definition, tensors, graphed, bool(mentions), replications)


def _drop_listed_uses(weights: Weights, slot: _Slot) -> None:
    """Remove from the slot the instances whose layer is trained without being named, as through `children()`.

    Instances that are made by the same call are removed together.
    """
    layers = {owner: alternatives(owner.attributes.get(slot.name)) for owner in slot.owners}
    used = {
        owner.site
        for owner in (layers if len({owner.site for owner in layers}) > 1 else ())
        if not weights.differentiated.isdisjoint(weights.tensors_of(*layers[owner]))
    }
    if used and (mentions := _mentions(weights, slot)) is not None and not any(mentions):
        slot.owners = {owner: None for owner in slot.owners if owner.site not in used}
        slot.layers = {
            layer: None for owner in slot.owners for layer in layers[owner] if layer in slot.layers
        }


def _attributes(weights: Weights) -> list[_Slot]:
    slots: dict[tuple[Class, str], _Slot] = {}
    owners = dict.fromkeys(store.owner for store in weights.facts.stores)
    for module in weights.optimized_modules:  # a deep copy has attributes, but no recorded assignments
        owners[module] = None
    for store in weights.facts.stores:
        if isinstance(store.at.site.node, ast.Attribute) and store.owner.cls.site is not None:
            key = store.owner.cls, store.name
            slots.setdefault(key, _Slot(store.at.site, *key))
    for owner in owners:
        for name, value in owner.attributes.items():
            if isinstance(name, str) and (slot := slots.get((owner.cls, name))) is not None:
                if layers := [part for part in alternatives(value) if is_module(part) or is_weight(part)]:
                    slot.owners[owner] = None
                    slot.layers.update(dict.fromkeys(layers))
    return [slot for slot in slots.values() if slot.layers]


def _variables(weights: Weights) -> list[_Slot]:
    slots: dict[Site, _Slot] = {}
    for module in dict.fromkeys(listing.module for listing in weights.facts.listings):
        if module.site is not None and isinstance(module.site.node, ast.Call):
            targets = assigned(module.site.statement)
            if (
                len(targets) == 1
                and isinstance(name := targets[0], ast.Name)
                and _is_whole_value(module.site)
            ):
                slot = slots.setdefault(module.site, _Slot(module.site.at(name), None, name.id))
                slot.layers[module] = None
    return list(slots.values())


def _is_whole_value(made: Site) -> bool:
    """Whether the call is all that its statement assigns, apart from `.to(device)` or the like."""
    value = getattr(made.statement, "value", None)
    while value is not made.node and isinstance(value, ast.Call) and isinstance(value.func, ast.Attribute):
        value = value.func.value
    return value is made.node


def _is_meant_to_train(weights: Weights, slot: _Slot, tensors: list[Tensor], is_replicated: bool) -> bool:
    """Whether the layer is trainable and in an optimizer, beside weights that do get a gradient."""
    if not all(map(weights.is_trainable, tensors)) or all(_is_empty(weights, tensor) for tensor in tensors):
        return False
    if not is_replicated and (_is_inherited(slot) or not any(map(weights.may_be_held, tensors))):
        return False
    if modules := [owner for owner in slot.owners if is_module(owner)]:
        beside = weights.tensors_of(*modules)
    else:
        given = ([seen.tensor for _, seen in handover.given] for handover in weights.facts.handovers)
        beside = [tensor for group in given if tensors[0] in group for tensor in group]
    return any(tensor in weights.reached for tensor in beside)


def _is_inherited(slot: _Slot) -> bool:
    """Whether a base class makes the layer, so that another subclass may be the one to use it."""
    around = set(slot.definition.file.ancestors(slot.definition.node))
    return slot.cls is not None and any(base.node in around for base in slot.cls.sites[1:])


def _is_empty(weights: Weights, tensor: Tensor) -> bool:
    """Whether the parameter has no elements. Such a one only serves to look up the module's device."""
    return 0 in tensor.shape or (tensor in weights.facts.wrapped and not argument(tensor.site, 0, "data"))


def _mentions(weights: Weights, slot: _Slot) -> Iterable[Site] | None:
    """All the code that may get at the layer. None if there may be more."""
    definition = slot.definition
    value = getattr(definition.statement, "value", None)
    if not isinstance(value, ast.Call | ast.IfExp) or assigned(definition.statement) != [definition.node]:
        return None
    if slot.cls is None:
        found = accesses(definition)
        return [definition.at(access.node) for access in found if access.reads]
    # A base class from a library has code out of sight, which may read the attribute.
    if any(base.opaque or (not base.site and "forward" in base.attributes) for base in slot.cls.order):
        return None
    if takes_parts_by_name(slot.cls) or weights.code.is_spelled(slot.cls, slot.name):
        return None
    return weights.code.mentions(slot.cls, slot.name)


def _calls(weights: Weights, slot: _Slot) -> list[ModuleCall]:
    """The calls of the layer or, for a container such as `ModuleList`, of its members."""
    layers = dict(slot.layers)
    for layer in slot.layers:
        if isinstance(layer, Instance) and layer.payload is not None and layer not in weights.calls:
            layers.update(dict.fromkeys(children(layer)))
    return [call for layer in layers for call in weights.calls.get(layer, ())]


def _leads_to(mention: Site, call: Site) -> bool:
    """Whether the mention is the callee, or the container in `for layer in mention: layer(x)`."""
    node, parent = call.node, mention.file.parents[mention.node]
    if not isinstance(node, ast.Call):
        return False
    if mention.node is node.func or (isinstance(parent, ast.Subscript) and parent is node.func):
        return True
    if not isinstance(parent, ast.For) or parent not in call.file.ancestors(node):
        return False
    reads = [part for part in ast.walk(parent) if is_same_expression(part, parent.target)]
    return set(reads) == {parent.target, node.func}


def _are_lost(weights: Weights, calls: list[ModuleCall], is_replicated: bool) -> bool:
    follower = Follower(weights.trace, cuts_lose=is_replicated)
    if not all(follower.is_lost(call.at.site, call.at.callers) for call in calls):
        return False
    if not follower.returns_to:
        return True
    # These callers drop the result, but one in code that was not analysed may use it.
    entries = {call.at.entry for call in calls}
    if not all(map(shows_every_backward, entries)) or any(c.entry in entries for c in weights.trace.cutoffs):
        return False
    callees = [site.node.func for site in follower.returns_to if isinstance(site.node, ast.Call)]
    untaken = (site.node for event in weights.code.untaken for site in event.branch)
    others = (part.func for node in untaken for part in ast.walk(node) if isinstance(part, ast.Call))
    return not any(is_same_expression(other, callee) for other in others for callee in callees)

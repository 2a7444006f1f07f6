"""The weights that get gradients and no update, each with the cause that shows it to be a mistake.

That nothing updates a weight is no fault by itself: a teacher, a critic or a backbone is left out on purpose.
"""

from __future__ import annotations

import ast
from collections.abc import Iterator
from enum import Enum, auto
from itertools import chain
from typing import NamedTuple

from gradsight.diagnostics.certainty import Verdict
from gradsight.diagnostics.completeness import why_a_step_may_be_unseen
from gradsight.diagnostics.mentions import names_in
from gradsight.diagnostics.neglect import LISTS_WEIGHTS, may_be_added_later, when_neglected
from gradsight.diagnostics.weights import Weights, alternatives, children, in_plain_container
from gradsight.domain.events import LossCall
from gradsight.domain.guards import FALSE, TRUE
from gradsight.domain.tape import reach
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Entry
from gradsight.domain.values import Instance, Value
from gradsight.domain.weights import Handover, Store
from gradsight.libraries.torch.modules import is_module
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, assigned, callee_name

_REGISTERS = frozenset({"setattr", "__setattr__", "add_module", "register_module", "_modules", "__dict__"})
_ENLISTS = LISTS_WEIGHTS | _REGISTERS | {"ModuleList", "ModuleDict", "ParameterList", "Sequential"}
_SETS_WEIGHTS = frozenset({"weight", "load_state_dict", "data", "copy_", "from_pretrained"})
_MAY_RETURN_SELF = frozenset(
    "to cuda cpu type type_as float double half bfloat16 contiguous pin_memory as_tensor asarray".split()
)
_DEFAULT_DEVICE = ("set_default_device", "set_default_tensor_type")
_BLANK = frozenset("zeros ones rand randn empty full".split())


class Cause(Enum):
    PLAIN_CONTAINER = auto()
    COMPUTED = auto()  # the attribute is the result of an operation on the parameter
    MOVED = auto()  # the attribute is `parameter.to(device)`, which is a copy except on the CPU
    PLAIN_TENSOR = auto()  # it requires grad, and is no `nn.Parameter`
    MADE_IN_FORWARD = auto()
    MADE_LATE = auto()
    LEFT_OUT = auto()
    LEFT_OUT_CLASSIFIER = auto()  # a `Linear` inside a loss module


class Stray(NamedTuple):
    cause: Cause
    site: Site
    verdict: Verdict
    optimizer: Site | None
    made: tuple[Site, ...] = ()  # the code that makes the weight, outermost call first
    has_modules: bool = True


def strays(weights: Weights) -> list[Stray]:
    found = list(_unregistered(weights))
    if any(leaf.is_parameter and leaf not in weights.held for leaf in weights.reached):
        found += chain(
            _made_late(weights), _made_in_forward(weights), _left_out(weights), _classifiers(weights)
        )
    return list({stray.site.statement: stray for stray in reversed(found)}.values())


def _optimizer_around(weights: Weights, module: Value) -> Site | None:
    roots = (listing for listing in weights.facts.listings if module in weights.parts_of(listing.module))
    return weights.optimizer_of(tensor for listing in roots for tensor in listing.tensors)


def is_a_copy(weights: Weights, result: Tensor) -> Cause | None:
    """Why a tensor with a history is surely not the leaf that it was computed from."""
    name = callee_name(result.site.node)
    if name not in _MAY_RETURN_SELF:
        return Cause.COMPUTED
    if not result.terms:
        return None
    source = result.terms[0]
    data = weights.facts.wrapped.get(source, source)
    if (data.dtype, result.dtype) == ("float", "other float"):
        return Cause.COMPUTED
    if not source.is_leaf and (earlier := is_a_copy(weights, source)):
        return earlier
    is_moved = (data.device, result.device) == ("cpu", "model")
    return Cause.MOVED if is_moved and not any(weights.code.reads(*_DEFAULT_DEVICE)) else None


def hidden_weights(weights: Weights, owners: dict[Instance, None]) -> Iterator[tuple[Stray, list[Tensor]]]:
    """The weights that these modules keep where `parameters()` does not look, not yet judged."""
    slots: dict[Site, list[Store]] = {}
    for store in weights.facts.stores:
        if store.owner in owners and isinstance(store.at.site.node, ast.Attribute):
            kept = alternatives(store.owner.attributes.get(store.name))
            if any(option in kept for option in alternatives(store.value)):
                slots.setdefault(store.at.site, []).append(store)
    for site, stores in slots.items():
        values = [option for store in stores for option in alternatives(store.value)]
        parts = [part for value in values for part in in_plain_container(value)]
        if (tensors := weights.tensors_of(*parts)) and not _is_hidden_on_purpose(weights, stores[0], parts):
            has_modules = any(map(is_module, parts))
            yield Stray(Cause.PLAIN_CONTAINER, site, Verdict(False), None, (), has_modules), tensors
        for value in values:
            leaf = value.terms[0] if isinstance(value, Tensor) and value.terms else value
            if isinstance(leaf, Tensor) and leaf.is_leaf and _is_plain_weight(weights, leaf, stores[0]):
                yield Stray(Cause.PLAIN_TENSOR, site, Verdict(False), None, (leaf.site,)), [leaf]
            elif isinstance(value, Tensor) and (source := _only_source(weights, value, site)):
                if cause := is_a_copy(weights, value):
                    yield (
                        Stray(cause, site, Verdict(False, runs=value.born), None, (source.site, value.site)),
                        [source],
                    )


def _is_plain_weight(weights: Weights, leaf: Tensor, store: Store) -> bool:
    """Whether `__init__` makes it like `torch.randn(n, requires_grad=True)`, and it is no state or input."""
    if leaf.is_parameter or not argument(leaf.site, None, "requires_grad") or store.at.loop:
        return False
    places = {each.at.site for each in weights.facts.stores if (each.owner, each.name) == store[1:3]}
    derivatives = (event for event in weights.backwards if event.function == "autograd.grad")
    is_input = any(node.leaf is leaf for event in derivatives for node in event.reached)
    is_kept = leaf.site.statement is store.at.site.statement and len(places) == 1
    return _is_blank(leaf) and is_kept and not is_input and _is_in_constructor(leaf.site)


def _only_source(weights: Weights, value: Tensor, stored_at: Site) -> Tensor | None:
    """The `nn.Parameter` that the same function has made and computed the value from."""
    if value.is_leaf or value.node is None or value.site.scope is not stored_at.scope:
        return None
    history = reach([(TRUE, value.node)])
    leaves = [node.leaf for node in history if node.leaf is not None]
    if len(leaves) == 1 and leaves[0] in weights.facts.wrapped and leaves[0].site.scope is stored_at.scope:
        return leaves[0]
    return None


def _is_hidden_on_purpose(weights: Weights, store: Store, parts: list[Value]) -> bool:
    """A list around one whole network is the usual way to keep it out of `parameters()`."""
    if any(map(weights.is_only_evaluated, parts)):
        return True
    if weights.facts.loaded.issuperset(parts):
        return True  # pretrained teachers or critics
    own = [part for value in alternatives(store.value) for part in in_plain_container(value)]
    value = getattr(store.at.site.statement, "value", None)
    if len(own) == 1 and isinstance(own[0], Instance) and len(getattr(value, "elts", ())) == 1:
        is_made_here = own[0].site is not None and own[0].site.statement is store.at.site.statement
        return not is_made_here or own[0].cls.site is not None or own[0].cls.opaque
    return False


def may_register_unseen(module: Instance) -> bool:
    return module.is_stand_in or not _REGISTERS.isdisjoint(names_in(site.node for site in module.cls.sites))


def _unregistered(weights: Weights) -> Iterator[Stray]:
    owners = dict(weights.optimized_modules)
    if weights.has_unseen_optimizer:  # even an unknown optimizer only gets what `parameters()` lists
        called = (module for module in weights.calls if not weights.is_only_evaluated(module))
        owners.update((module, None) for module in called if isinstance(module, Instance))
    for stray, tensors in hidden_weights(weights, owners):
        if stray.cause is Cause.MOVED:
            # On the CPU the parameter stays itself, and the optimizer has it.
            copied, held = stray.verdict.runs, weights.held.get(tensors[0], FALSE)
            arrivals = (
                event.leaves[tensors[0]] & copied & ~held for event in weights.reached.get(tensors[0], ())
            )
            verdict = next(filter(None, map(weights.on_runs, arrivals)), None)
        else:
            verdict = when_neglected(weights, tensors)
        if verdict is None or _is_registered_elsewhere(weights, stray, tensors):
            continue
        # A branch that a setting turns off may register the weights, or give them to an optimizer.
        name = getattr(stray.site.node, "attr", "")
        behind = (names for event in weights.code.untaken for names in weights.code.names_behind(event))
        if not any(name in names and not _ENLISTS.isdisjoint(names) for names in behind):
            owner = next(store.owner for store in weights.facts.stores if store.at.site == stray.site)
            yield stray._replace(verdict=verdict, optimizer=_optimizer_around(weights, owner))


def _is_registered_elsewhere(weights: Weights, stray: Stray, tensors: list[Tensor]) -> bool:
    """Whether the container's layers are also registered in a module, so that it is not to blame."""
    if stray.cause is not Cause.PLAIN_CONTAINER:
        return False
    values = (
        option for s in weights.facts.stores if s.at.site == stray.site for option in alternatives(s.value)
    )
    members = {part for value in values for part in in_plain_container(value)}
    inside = {part for member in members for part in weights.parts_of(member)}
    others = {store.owner for store in weights.facts.stores if is_module(store.owner)}
    others.update(call.module for call in weights.facts.calls if call.module.cls.opaque)
    others.update(listing.module for listing in weights.facts.listings)
    is_slice = any(
        isinstance(m, Instance) and m.site and isinstance(m.site.node, ast.Subscript) for m in members
    )
    return is_slice or any(tensors[0] in weights.parts_of(other) for other in others - inside)


def _stepped_after(weights: Weights, tensors: list[Tensor], earlier: list[Tensor]) -> Handover | None:
    """The optimizer that was given `earlier` before `tensors` were made, and that steps once they train."""
    first, wanted = min(tensor.serial for tensor in tensors), set(earlier)
    entries = {event.at.entry for tensor in tensors for event in weights.reached.get(tensor, ())}
    for handover in reversed(weights.facts.handovers):
        if handover.serial < first and any(seen.tensor in wanted for _, seen in handover.given):
            steps = (step for step in weights.steps if step.optimizer is handover.optimizer)
            # A framework takes its steps out of sight.
            is_stepped = any(step.at.entry in entries for step in steps)
            return handover if is_stepped or any(not entry.complete for entry in entries) else None
    return None


def _is_fresh(weights: Weights, layer: Value, site: Site) -> bool:
    """Whether the layer is new. A fixed filter or a pretrained critic is left untrained on purpose."""
    parts = [part for part in weights.parts_of(layer) if isinstance(part, Instance)]
    if weights.is_only_evaluated(layer) or any(part.cls.opaque for part in parts):
        return False
    is_copy = any(callee_name(tensor.site.node) == "deepcopy" for tensor in weights.tensors_of(layer))
    code = [base.node for part in parts for base in part.cls.sites]
    code += [site.scope] if isinstance(site.scope, ast.FunctionDef) else []
    return _SETS_WEIGHTS.isdisjoint(names_in(code)) and not is_copy


def _made_late(weights: Weights) -> Iterator[Stray]:
    stores = {option: store for store in weights.facts.stores for option in alternatives(store.value)}
    # Each layer that may have been made after its optimizer, with weights that this optimizer holds.
    candidates: dict[Value, list[Tensor]] = {}
    for layer, kept in stores.items():
        if any(tensor in weights.held for tensor in weights.tensors_of(*alternatives(kept.old))):
            candidates[layer] = weights.tensors_of(*alternatives(kept.old))
    replacing = set(candidates)
    for layer, kept in stores.items():  # including layers that a later assignment replaced
        if kept.owner in weights.optimized_modules and kept.at.loop:
            candidates.setdefault(layer, list(weights.held))
    for listing in {each.module: each for each in reversed(weights.facts.listings)}.values():
        for part in list(weights.parts_of(listing.module))[1:]:
            if listing.module in weights.optimized_modules:
                candidates.setdefault(part, listing.tensors)
    told: set[Value] = set()
    for layer, earlier in candidates.items():
        tensors, store = weights.tensors_of(layer), stores.get(layer)
        if not tensors or not told.isdisjoint(tensors) or not (verdict := when_neglected(weights, tensors)):
            continue
        handover = _stepped_after(weights, tensors, earlier)
        if handover is None or (store is not None and store.serial < handover.serial):
            continue
        told.update(tensors)
        made = getattr(layer, "site", None) or tensors[0].site
        site, callers = (store.at.site, store.at.callers) if store else (made, ())
        if (layer in replacing or _is_fresh(weights, layer, site)) and not may_be_added_later(weights):
            cause = Cause.MADE_IN_FORWARD if _is_in_forward(weights, callers) else Cause.MADE_LATE
            if cause is Cause.MADE_IN_FORWARD or not _has_made_up_order(handover.at.entry):
                yield Stray(cause, site, verdict, handover.at.site, (*callers, site))


def _has_made_up_order(entry: Entry) -> bool:
    """Whether the entry is an uncalled method, for which the order of the class's methods is a guess."""
    start = entry.function
    return start is not None and any(
        isinstance(node, ast.ClassDef) for node in (start.node, *start.file.ancestors(start.node))
    )


def _is_in_forward(weights: Weights, callers: tuple[Site, ...]) -> bool:
    trained = (call for call in weights.facts.calls if call.module in weights.optimized_modules)
    return any(call.at.site in callers for call in trained)


def _made_in_forward(weights: Weights) -> Iterator[Stray]:
    """Layers and parameters that are made anew on each call of a method, and stored nowhere."""
    classes = {site.node for module in weights.optimized_modules for site in module.cls.sites}
    made: dict[Value, tuple[Site, tuple[Site, ...]]] = {
        tensor: (tensor.site, ()) for tensor, data in weights.facts.wrapped.items() if _is_blank(data)
    }
    for call in weights.facts.calls:
        if (site := call.module.site) is not None and call.module not in weights.optimized_modules:
            if site.scope is call.at.site.scope:
                made.setdefault(call.module, (site, call.at.callers))
    for layer, (site, callers) in made.items():
        tensors = weights.tensors_of(layer)
        if not tensors or not weights.listed.isdisjoint(tensors):
            continue
        is_method = site.file.parents.get(site.scope) in classes and not _is_in_constructor(site)
        if (is_method or _is_in_forward(weights, callers)) and _is_fresh(weights, layer, site):
            handover = _stepped_after(weights, tensors, list(weights.held))
            if handover and (verdict := when_neglected(weights, tensors)):
                yield Stray(Cause.MADE_IN_FORWARD, site, verdict, handover.at.site)


def _is_blank(data: Tensor) -> bool:
    """Whether the tensor starts as noise, a constant or one number, and so is no fixed filter or table."""
    name, arguments = callee_name(data.site.node), getattr(data.site.node, "args", ())
    is_sized = name in ("Tensor", "FloatTensor") and len(arguments) > 1  # one argument may be data
    return name in _BLANK or is_sized or data.shape in ((), (1,))


def _is_in_constructor(site: Site) -> bool:
    return getattr(site.scope, "name", "") == "__init__"


def _left_out(weights: Weights) -> Iterator[Stray]:
    """Newly initialised parameters of a script or a loss module that no optimizer has."""
    owners = {option: store for store in weights.facts.stores for option in alternatives(store.value)}
    for tensor, data in weights.facts.wrapped.items():
        targets = assigned(tensor.site.statement) if isinstance(tensor.site.node, ast.Call) else []
        if len(targets) != 1 or getattr(tensor.site.statement, "value", None) is not tensor.site.node:
            continue
        if not _is_blank(data) or not (verdict := when_neglected(weights, [tensor])):
            continue
        store, target = owners.get(tensor), tensor.site.at(targets[0])
        if store is None:
            is_free = isinstance(target.node, ast.Name) and tensor not in weights.listed
        else:
            is_free = _is_criterion(weights, store.owner) or not is_module(store.owner)
        events = weights.reached[tensor]
        trained = [leaf for leaf in events[0].leaves if leaf in weights.held]
        if is_free and trained and not any(why_a_step_may_be_unseen(event.at.entry) for event in events):
            if events[0].at.loop and not _is_touched(weights, target) and not may_be_added_later(weights):
                yield Stray(Cause.LEFT_OUT, target, verdict, weights.optimizer_of(trained))


def _classifiers(weights: Weights) -> Iterator[Stray]:
    """Loss modules that take a cross-entropy over their own new `Linear`, which no optimizer has."""
    losses = weights.trace.all(LossCall)
    classifying = {
        call.at.callers[-1] for call in losses if call.function == "cross_entropy" and call.at.callers
    }
    for module in dict.fromkeys(call.module for call in weights.facts.calls if call.at.site in classifying):
        layers = [part for part in children(module) if weights.tensors_of(part)]
        if len(layers) != 1 or not isinstance(layer := layers[0], Instance) or module.site is None:
            continue
        targets, tensors = assigned(module.site.statement), weights.tensors_of(module)
        is_own = layer.cls.name == "torch.nn.Linear" and layer.site and _is_in_constructor(layer.site)
        if not is_own or len(targets) != 1 or not all(call.arguments > 1 for call in weights.calls[module]):
            continue
        holders = (store.owner for store in weights.facts.stores if module in alternatives(store.value))
        is_loaded = not weights.facts.loaded.isdisjoint((module, layer))
        if any(map(is_module, holders)) or is_loaded or not _is_fresh(weights, module, module.site):
            continue
        if not all(map(weights.is_trainable, tensors)) or not (verdict := when_neglected(weights, tensors)):
            continue
        events = weights.reached.get(tensors[0], [])
        trained = [leaf for event in events if event.at.loop for leaf in event.leaves if leaf in weights.held]
        is_whole = not any(why_a_step_may_be_unseen(event.at.entry) for event in events)
        # Code outside the class may give the layer its weights.
        names = (str(name) for name, value in module.attributes.items() if value is layer)
        uses = (use for name in names for use in weights.code.mentions(module.cls, name))
        is_private = all(
            use.file.parents.get(use.scope) in {site.node for site in module.cls.sites} for use in uses
        )
        if trained and is_whole and is_private and not may_be_added_later(weights):
            yield Stray(
                Cause.LEFT_OUT_CLASSIFIER, module.site.at(targets[0]), verdict, weights.optimizer_of(trained)
            )


def _is_criterion(weights: Weights, module: Instance) -> bool:
    """Whether the module is a loss: it has no layers, is in no model, and takes several arguments."""
    calls, parts = weights.calls.get(module, []), weights.parts_of(module)
    has_layers = any(part is not module and is_module(part) and weights.tensors_of(part) for part in parts)
    is_part = any(module in alternatives(s.value) and is_module(s.owner) for s in weights.facts.stores)
    is_trained = bool(calls) and not weights.is_only_evaluated(module)
    return is_trained and all(call.arguments > 1 for call in calls) and not (has_layers or is_part)


def _is_touched(weights: Weights, target: Site) -> bool:
    """Whether some code may update the parameter by hand, as through `.data`, `.grad` or `add_`."""
    name = getattr(target.node, "attr", "")
    uses = [use for use in weights.code.reads(name) if use.scope is not target.scope]
    if isinstance(target.node, ast.Name):
        named = (node for node in ast.walk(target.scope) if isinstance(node, ast.Name))
        uses = [target.at(node) for node in named if node.id == target.node.id and node is not target.node]
    for use in uses:
        parent = use.file.parents[use.node]
        member = getattr(parent, "attr", "")
        is_stored = (
            isinstance(getattr(parent, "ctx", None), ast.Store) or getattr(parent, "target", 0) is use.node
        )
        if member in ("data", "grad") or member.endswith("_") or is_stored:
            return True
    return False

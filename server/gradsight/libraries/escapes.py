"""What a call that cannot be followed can reach, and what must be forgotten about it."""

from __future__ import annotations

import builtins
from dataclasses import dataclass, field

from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.events import Escape
from gradsight.domain.guards import ASSUMED, TRUE, UNSURE, Guard
from gradsight.domain.shapes import ANY
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    NONE,
    Bound,
    Call,
    Choice,
    Const,
    Dict,
    External,
    Function,
    Instance,
    Seq,
    Unknown,
    Value,
)
from gradsight.index.effects import Effect
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch import dtype_sources, modules, optimizers, replacements

MAX_GATHERED = 200


@dataclass
class Reachable:
    """What a call can get at through its arguments."""

    tensors: list[tuple[Guard, Tensor]] = field(default_factory=list)
    objects: list[Instance] = field(default_factory=list)
    mutable: list[Seq | Dict] = field(default_factory=list)
    seen: set[Value] = field(default_factory=set)

    def add(self, value: Value, there: Guard = TRUE, depth: int = 0) -> Reachable:
        if type(value) is Const or value in self.seen or depth > 3 or len(self.seen) > MAX_GATHERED:
            return self
        if type(value) is Choice:
            for guard, option in options(value, there):
                self.add(option, guard, depth)
            return self
        self.seen.add(value)
        if tensor := tensor_behind(value):
            self.tensors.append((there, tensor))
        elif type(value) is Seq:
            self.mutable.append(value)
            for guard, item in value.items:
                if type(item) is not Const:
                    self.add(item, there & guard, depth + 1)
        elif type(value) is Dict:
            self.mutable.append(value)
            for item in value.entries.values():
                self.add(item, there, depth + 1)
        elif type(value) is Instance:
            self.objects.append(value)
            if not modules.is_module(value) and not optimizers.is_optimizer(value):
                for part in (value.payload or NONE, *value.attributes.values()):
                    self.add(part, there, depth + 1)
        return self


def forget(run: Interpreter, callee: Value, call: Call, reachable: Reachable) -> None:
    owner = callee.owner if isinstance(callee, Unknown) else None
    if owner is not None and not call.values:
        reachable.add(owner)  # a method without arguments can only be about its object
    elif isinstance(owner, Instance) and owner.cls.opaque:
        reachable.objects.append(owner)  # an inherited method, out of sight
    for value in reachable.seen if run.entry.complete else ():
        callback = value.function if type(value) is Bound else value
        if (
            type(callback) is Function
            and run.entry.complete
            and not (callback is value and _is_harmless(run, callback))
        ):
            run.skip(callback)  # it may be called at any time from now on
    for container in reachable.mutable:
        if isinstance(container, Dict):
            container.is_open = True
        elif container.kind != "tuple":
            container.open()
    unknowns = [value for value in reachable.seen if type(value) is Unknown]
    for value in unknowns if isinstance(callee, (External, Function)) else ():
        value.is_data = False  # it may be made to require grad
    parameters = [value.weights for value in unknowns if value.weights]
    for instance in reachable.objects:
        parts: list[Value] = [instance]
        if optimizers.is_optimizer(instance):
            parameters += optimizers.parameters_of(run, instance) or ()
        elif modules.is_module(instance):
            found = modules.contents(run, instance)
            held, parts = list(found.tensors()), [part for _, _, part in found.modules]
            parameters += held
            if run.audit is not None:
                replacements.note_exposed(run, parts)
            if instance is not getattr(callee, "owner", None):
                dtype_sources.cast_module(run, instance, "")
            for tensor in held if instance is not getattr(callee, "owner", None) else ():
                tensor.grad = (tensor.grad & ASSUMED) | UNSURE  # it may be frozen or thawed
                tensor.proven_shape = ANY  # its layer may be replaced, too
        for part in parts if isinstance(callee, Function) and run.loop is not None else ():
            if isinstance(part, Instance) and part.cls.site is not None:
                _forget_results(run, part)
    nodes = [t.node for guard, t in reachable.tensors if t.node is not None and guard & t.grad & run.pc]
    if nodes or parameters or run.loop is not None:
        run.emit(Escape(run.moment(), nodes, parameters, list(reachable.seen)))


def _is_harmless(run: Interpreter, callback: Function) -> bool:
    """Whether a callback cannot train: it captures no object and names no method of a live class."""
    graph, imported = run.call_graph, callback.scope.file.outline.imports
    captured = (name for name, *_ in graph.free_names(callback.node) if name not in imported)
    if not all(hasattr(builtins, name) for name in captured):
        return False
    if not all(isinstance(default, Const) for default in callback.defaults.values()):
        return False
    used = graph.facts(callback.node).attributes
    names_method = any(cls.find(name) for cls in run.live_classes for name in used)
    return not names_method and not graph.may(Effect.GRADIENTS, [callback.definition])


def _forget_results(run: Interpreter, instance: Instance) -> None:
    """Forget the tensors stored on an earlier pass, which the skipped method would have replaced."""
    for name, value in list(instance.attributes.items()):
        if isinstance(value, Tensor) and value.node is not None and value.node.edges:
            run.store(instance.attributes, name, run.unknown(), instance.born)

"""Arguments and instances for code that nothing in sight calls."""

from __future__ import annotations

import ast
from collections.abc import Callable

from gradsight.domain.choices import narrow
from gradsight.domain.shapes import ANY_BATCH
from gradsight.domain.symbols import Symbol
from gradsight.domain.tape import Modes
from gradsight.domain.values import (
    MISSING,
    Call,
    Class,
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
from gradsight.interp.core import attributes, calls, expressions, imports
from gradsight.interp.state import Frame, Interpreter
from gradsight.project import inference
from gradsight.syntax.files import Site
from gradsight.syntax.outline import statements

_PLAIN_TYPES = {"int": "int", "float": "float", "str": "str"}


def arguments(run: Interpreter, function: Function, skip: int, use_defaults: bool = True) -> Call:
    """Unknown arguments for `function`, leaving out the first `skip`."""
    spec, call = function.node.args, Call([])
    for index, parameter in enumerate([*spec.posonlyargs, *spec.args, *spec.kwonlyargs][skip:], skip):
        default = function.defaults.get(parameter.arg) if use_defaults else None
        is_constructor = function.name == "__init__"
        value: Value
        if (given := function.attributes.get(("argument", parameter.arg))) is not None:
            value = given
        elif isinstance(default, Const) and (default.value is not None or is_constructor):
            value = run.option(parameter.arg, default.value)
        elif default is None or isinstance(default, Const):
            value = _unknown_argument(run, function, parameter)
        else:
            value = default
        if index < len(spec.posonlyargs) + len(spec.args):
            call.args.append(value)
        else:
            call.kwargs[parameter.arg] = value
    if function.name != "__init__" or not use_defaults:
        call.more_args, call.more_kwargs = spec.vararg is not None, spec.kwarg is not None
    return call


def set_argument(function: Function, name: str, value: Value) -> None:
    """What a framework is known to pass. It is kept under a key that no code can name."""
    function.attributes["argument", name] = value


def _unknown_argument(run: Interpreter, function: Function, parameter: ast.arg) -> Unknown:
    kind = _PLAIN_TYPES.get(getattr(parameter.annotation, "id", ""), "")
    value = Unknown(Symbol(run.logic, parameter.arg), kind, from_caller=True, shape=ANY_BATCH)
    value.is_setting = function.name == "__init__"
    if parameter.annotation is not None and not kind:
        value.lookup = _once(lambda: _from_annotation(run, function, parameter))
    return value


def _once(find: Callable[[], Value | None]) -> Callable[[Call], Value | None]:
    found: list[Value | None] = []

    def lookup(_: Call) -> Value | None:
        if not found:
            found.append(None)
            found[0] = find()
        return found[0]

    return lookup


def _from_annotation(run: Interpreter, function: Function, parameter: ast.arg) -> Value | None:
    """Some instance of the annotated class. Its constructor's defaults prove nothing about it."""
    here, frame = run.here, run.frame
    run.frame = Frame(function.scope, frame.trail, caller=frame, callers=frame.callers)
    nodes = _names_in(parameter.annotation)
    named = [expressions.evaluate(run, node) for node in nodes]
    run.frame, run.here = frame, Site(function.scope.file, parameter)
    found: Value | None = None
    classes = [value for value in named if isinstance(value, Class)]
    if any(_is_hidden(run, function, node, value) for node, value in zip(nodes, named, strict=True)):
        definition = inference.annotated_class(run.project, run.here)
        cls = definition and imports.member(run, imports.module_at(run, definition.path), definition.name)
        if isinstance(cls, Class):
            found = instance(run, cls, use_defaults=False)
    elif len(classes) == 1 and classes[0].site is None:
        found = run.library.stand_in(run, classes[0])
    elif len(classes) == 1 and all(_is_optional(value) for value in named[:-1]):
        found = instance(run, classes[0], use_defaults=False)
    run.here = here
    return found


def _is_hidden(run: Interpreter, function: Function, node: ast.expr, named: Value) -> bool:
    """Whether a name in an annotation may be a class that takes jedi to find: installed, or typing-only."""
    if isinstance(named, External):
        return inference.is_installed(run.project, named.dotted)
    while isinstance(node, ast.Attribute):
        node = node.value
    return isinstance(named, Unknown) and getattr(node, "id", "") in function.scope.file.outline.imports


def _is_optional(named: Value) -> bool:
    return isinstance(named, External) and named.dotted in ("typing.Optional", "typing_extensions.Optional")


def _names_in(annotation: ast.AST | None) -> list[ast.expr]:
    if isinstance(annotation, ast.Constant) and isinstance(annotation.value, str):
        try:
            return _names_in(ast.parse(annotation.value, mode="eval").body)
        except (SyntaxError, ValueError):
            return []
    if isinstance(annotation, ast.Name | ast.Attribute):
        return [annotation]
    return (
        [name for part in ast.iter_child_nodes(annotation) for name in _names_in(part)] if annotation else []
    )


def instance(run: Interpreter, cls: Class, use_defaults: bool = True, given: Call | None = None) -> Instance:
    """`given` has the arguments that are known, by name or else the first few."""
    made = calls.blank_instance(run, cls)
    initializer = cls.find("__init__")
    if initializer is not None:
        call = Call([], more_kwargs=not use_defaults)
        if isinstance(initializer, Function):
            call = (
                _completed(run, initializer, given) if given else arguments(run, initializer, 1, use_defaults)
            )
            if use_defaults and not given:
                call.kwargs.update(_forwarded_options(run, cls, initializer))
        calls.call_value(run, attributes.bind(run, initializer, made), call)
    made.is_stand_in = True
    if isinstance(made.payload, Dict):
        made.payload.is_open = True
    elif made.payload is not None and made.payload.kind == "list":
        made.payload.open()
    # Other methods, or code out of sight, may have run since.
    for name, value in list(made.attributes.items()):
        if isinstance(value, Const) and isinstance(name, str) and _setters(cls, name):
            del made.attributes[name]
        elif isinstance(value, Const) and value.value is None:
            made.attributes[name] = Unknown(Symbol(run.logic, str(name)), from_caller=True)
        elif isinstance(value, Seq) and value.kind != "tuple" and not value.items:
            value.open()
        elif isinstance(value, Dict) and not value.entries:
            value.is_open = True
    return made


def _forwarded_options(run: Interpreter, cls: Class, initializer: Function) -> dict[str, Value]:
    """The settings of the base class that a caller can reach through a constructor's `**kwargs`."""
    spec = initializer.node.args
    inherited = (base.attributes.get("__init__") for base in cls.ancestors)
    base = next((found for found in inherited if found and found is not initializer), None)
    if spec.kwarg is None or not isinstance(base, Function):
        return {}
    nodes = list(ast.walk(initializer.node))
    forwarding = [
        node
        for node in nodes
        if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "__init__"
        if any(key.arg is None and getattr(key.value, "id", "") == spec.kwarg.arg for key in node.keywords)
    ]
    if len(forwarding) != 1 or any(isinstance(part, ast.Starred) for part in forwarding[0].args):
        return {}
    taken = {node.arg for node in nodes if isinstance(node, ast.arg | ast.keyword)}
    taken |= {node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str)}
    # `Base.__init__(self, ...)` passes the receiver, and `super().__init__(...)` does not.
    is_bound = isinstance(getattr(forwarding[0].func, "value", None), ast.Call)
    free = [*base.node.args.args[len(forwarding[0].args) + is_bound :], *base.node.args.kwonlyargs]
    defaults = {part.arg: base.defaults.get(part.arg) for part in free if part.arg not in taken}
    return {
        name: run.option(name, value.value) for name, value in defaults.items() if isinstance(value, Const)
    }


def _completed(run: Interpreter, initializer: Function, given: Call) -> Call:
    spec, kwargs = initializer.node.args, dict(given.kwargs)
    for parameter in (*spec.args[1 + len(given.args) :], *spec.kwonlyargs):
        if parameter.arg not in initializer.defaults and parameter.arg not in kwargs:
            kwargs[parameter.arg] = _unknown_argument(run, initializer, parameter)
    return Call(given.args, kwargs)


def _setters(cls: Class, name: str) -> list[Function]:
    """The methods, other than the constructor, that assign to the attribute `name`."""
    return [
        method
        for base in cls.order
        for method in base.attributes.values()
        if isinstance(method, Function)
        and method.name != "__init__"
        and name in method.scope.file.assigned_attributes(method.node)
    ]


def _adds_to(method: Function, name: str) -> bool:
    parts = statements(method.node, nested=True)
    return any(isinstance(part, ast.AugAssign) and getattr(part.target, "attr", "") == name for part in parts)


def run_setup(run: Interpreter, owner: Instance, name: str) -> None:
    """Before an attribute is first read, run the one method that gives it its value."""
    setters = _setters(owner.cls, name)
    frame: Frame | None = run.frame
    while frame is not None:
        if frame.function in setters:
            return
        frame = frame.caller
    if len(setters) != 1 or ("setup", owner, setters[0], run.entry) in run.memo:
        return
    method = setters[0]
    run.memo["setup", owner, method, run.entry] = True
    # A method that trains, or that does `+=` on the attribute, is not one that initialises it.
    if _adds_to(method, name) or run.call_graph.may(Effect.GRADIENTS, [method.definition], owner.cls.sites):
        return
    pc, loop, modes = run.pc, run.loop, run.modes
    run.pc, run.loop, run.modes = run.entry.guard & run.alive, None, Modes()
    calls.call_value(run, attributes.bind(run, method, owner), arguments(run, method, 1))
    run.pc, run.loop, run.modes = (pc & run.alive) or pc, loop, modes
    if isinstance(narrow(owner.attributes.get(name, MISSING), run.pc), Const):
        del owner.attributes[name]  # the method may not have run, so leave the value unknown

"""`importlib` and `inspect`: code that finds or looks at other code."""

from __future__ import annotations

from functools import partial, reduce

from gradsight.domain.choices import boolean
from gradsight.domain.values import (
    NO,
    NONE,
    YES,
    Bound,
    Call,
    Class,
    Descriptor,
    External,
    Function,
    Instance,
    Native,
    Unknown,
    Value,
    key_of,
    pack,
)
from gradsight.interp.builtins import containers
from gradsight.interp.core import attributes, by_name, calls, imports, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries import paths
from gradsight.libraries.registry import function, method, native


@function("importlib.import_module")
def _import_module(run: Interpreter, call: Call) -> Value:
    return by_name.import_module(run, call.get(0, "name") or NONE, call.get(1, "package") or NONE)


@function("pydoc.locate", "pkgutil.resolve_name", arity=1)
def _locate(run: Interpreter, call: Call) -> Value:
    return by_name.with_name(run, call.args[0], partial(by_name.resolve, run))


@function("imp.load_source")
def _load_source(run: Interpreter, call: Call) -> Value:
    def load(text: str) -> Value:
        path = paths.module_file(run, text)
        return imports.module_at(run, path) if path else run.unknown_here()

    return by_name.with_name(run, paths.text_of(run, call.get(1, "location", "path") or NONE), load)


_LOADER = Class("importlib.machinery.ModuleSpec", opaque=True)  # it stands for the spec and its loader
method(_LOADER, "load_module")(lambda run, loader, call: loader.state)
method(_LOADER, "exec_module")(lambda *_: NONE)  # a module runs when it is first used
_LOADER.attributes["loader"] = Descriptor("property", Native("loader", lambda run, call: call.args[0]))
function("importlib.util.spec_from_file_location", "importlib.machinery.SourceFileLoader")(
    lambda run, call: Instance(_LOADER, run.pc, state=_load_source(run, call))
)


@function("importlib.util.module_from_spec", arity=1)
def _module_from_spec(run: Interpreter, call: Call) -> Value:
    spec = call.args[0]
    return spec.state if isinstance(spec, Instance) and spec.cls is _LOADER else run.unknown_here()


@function("operator.attrgetter", arity=1)
def _attrgetter(run: Interpreter, call: Call) -> Value:
    def read(run: Interpreter, later: Call) -> Value:
        def follow(dotted: str) -> Value:
            return reduce(partial(attributes.get_attribute, run), dotted.split("."), later.args[0])

        return by_name.with_name(run, call.args[0], follow)

    return native("attrgetter", read, 1) if len(call.args) == 1 else run.unknown_here()


@function("operator.itemgetter", arity=1)
def _itemgetter(run: Interpreter, call: Call) -> Value:
    def read(run: Interpreter, later: Call) -> Value:
        items = [attributes.subscript(run, later.args[0], key) for key in call.args]
        return items[0] if len(items) == 1 else pack(*items)

    return native("itemgetter", read, 1)


function("types.MethodType", arity=2)(lambda run, call: Bound(call.args[0], (call.args[1],)))


def _is_kind(kind: type, run: Interpreter, call: Call) -> Value:
    # A `Native` may model a function or a class, so the answer is unknown for it too.
    if isinstance(value := call.args[0], Unknown | External | Native):
        return boolean(run.symbols.child((kind, key_of(value))).is_truthy())
    return YES if isinstance(value, kind) else NO


for _name, _kind in (("isfunction", Function), ("isclass", Class), ("ismodule", imports.Module)):
    function(f"inspect.{_name}", arity=1)(partial(_is_kind, _kind))


@function("inspect.getmembers", arity=1)
def _getmembers(run: Interpreter, call: Call) -> Value:
    if not isinstance(call.args[0], imports.Module):
        return run.unknown_here()
    members, wanted = by_name.members(run, call.args[0]), call.get(1, "predicate")
    rows = containers.new_list(run)
    for guard, name, value in containers.entries(run, members):
        verdict = operators.truth(run, calls.call_value(run, wanted, Call([value])) if wanted else YES)
        containers.append(run, rows, pack(name, value), guard & verdict)
    if members.is_open:
        rows.open()
    return rows


_SIGNATURE = Class("inspect.Signature", opaque=True)


@function("inspect.signature", arity=1)
def _signature(run: Interpreter, call: Call) -> Value:
    """Only the names of the parameters, by which a factory picks its arguments."""
    subject: Value = call.args[0]
    bound = 0
    if isinstance(subject, Class) and not subject.find("__new__"):
        subject, bound = subject.find("__init__") or NONE, 1
    elif isinstance(subject, Bound) and subject.kwargs is None:
        bound, subject = len(subject.args), subject.function
    # A nested function may be a decorator's wrapper, for which `inspect` gives the wrapped signature.
    if not isinstance(subject, Function) or subject.scope.parent is not None:
        return run.unknown_here()
    spec = subject.node.args
    listed = (*spec.posonlyargs, *spec.args, spec.vararg, *spec.kwonlyargs, spec.kwarg)
    names = [parameter.arg for parameter in listed if parameter][bound:]
    parameters = containers.new_dict(run, {name: run.unknown_here(key=name) for name in names})
    return Instance(_SIGNATURE, run.pc, attributes={"parameters": parameters})

"""The table from each library name to the code that models it."""

from __future__ import annotations

from collections.abc import Callable

from gradsight.domain.choices import narrow
from gradsight.domain.values import MISSING, NONE, Call, Class, Instance, Native, Value
from gradsight.interp.state import Interpreter

Handler = Callable[[Interpreter, Call], Value]
Method = Callable[[Interpreter, Instance, Call], Value]

NAMES: dict[str, Value] = {}
# By top-level package: the models of names that follow a pattern, too many to list.
FAMILIES: dict[str, Callable[[str], Value | None]] = {}


def find(dotted: str) -> Value | None:
    """A class is also found by a longer path: torch.nn.modules.loss.MSELoss is torch.nn.MSELoss."""
    if dotted in NAMES:
        return NAMES[dotted]
    *path, name = dotted.split(".")
    if path and path[0] in FAMILIES and (found := FAMILIES[path[0]](dotted)) is not None:
        return found
    if not name.lstrip("_")[:1].isupper():
        return None
    shorter = (".".join([*path[:length], name]) for length in range(len(path) - 1, 0, -1))
    return next((NAMES[candidate] for candidate in shorter if candidate in NAMES), None)


def native(name: str, handler: Handler, arity: int = 0, spreads: bool = True) -> Native:
    """With fewer than `arity` positional arguments in sight, the result is unknown."""

    def checked(run: Interpreter, call: Call) -> Value:
        if len(call.args) >= arity:
            return handler(run, call)
        return run.library.call_unknown(run, run.unknown_here(), call)

    return Native(name, checked if arity else handler, spreads)


def function(*names: str, arity: int = 0, spreads: bool = True) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        for name in names:
            NAMES[name] = native(name, handler, arity, spreads)
        return handler

    return register


def define_class(name: str, base: Class | None = None, *aliases: str, payload_kind: str = "") -> Class:
    cls = Class(name, base.order if base else [], payload_kind=payload_kind)
    for dotted in (name, *aliases):
        NAMES[dotted] = cls
    return cls


def method(cls: Class, *names: str, spreads: bool = False) -> Callable[[Method], Method]:
    def register(handler: Method) -> Method:
        def on_instance(run: Interpreter, call: Call) -> Value:
            if type(first := call.args[0]) is Instance:
                return handler(run, first, call.rest)

            def apply(receiver: Value) -> Value:
                return (
                    handler(run, receiver, call.rest)
                    if isinstance(receiver, Instance)
                    else run.unknown_here()
                )

            return run.each(call.args[0], apply)

        for name in names:
            cls.attributes[name] = native(name, on_instance, 1, spreads)
        return handler

    return register


def does_nothing(cls: Class, *names: str) -> None:
    method(cls, *names)(lambda *_: NONE)


def first_argument(run: Interpreter, call: Call) -> Value:
    return call.values[0] if call.values else run.unknown_here("object")


def field(run: Interpreter, instance: Instance, name: str) -> Value:
    """An attribute that the constructor of a library class stored."""
    found = narrow(instance.attributes.get(name, MISSING), run.pc)
    return run.unknown_here(key=name) if found is MISSING else found


def put(run: Interpreter, instance: Instance, name: str, value: Value) -> None:
    run.store(instance.attributes, name, value, instance.born)


def named_arguments(call: Call, signature: str) -> dict[str, Value]:
    """The arguments that were passed, by the names in the space-separated `signature`."""
    return {**dict(zip(signature.split(), call.args, strict=False)), **call.kwargs}

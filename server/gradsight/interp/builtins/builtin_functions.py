"""Python's built-in functions and types."""

from __future__ import annotations

import builtins
import collections.abc
import numbers
from collections.abc import Callable
from functools import partial

from gradsight.domain.choices import boolean, options
from gradsight.domain.guards import FALSE, TRUE, Guard
from gradsight.domain.tape import any_of
from gradsight.domain.values import (
    MISSING,
    NONE,
    Bound,
    Call,
    Class,
    Const,
    Descriptor,
    Dict,
    External,
    Function,
    Instance,
    Native,
    Seq,
    Slice,
    Super,
    Unknown,
    Value,
    constant,
    is_number,
    key_of,
    pack,
)
from gradsight.interp import one_shots, skipped_passes
from gradsight.interp.builtins import container_methods, containers, texts
from gradsight.interp.builtins.enum_members import has_own_text, membership
from gradsight.interp.core import attributes, by_name, calls, iteration, operators
from gradsight.interp.state import MAX_CHOICE_NODES, Interpreter

Handler = Callable[[Interpreter, Call], Value]
BUILTINS: dict[str, Value] = {name: External(f"builtins.{name}") for name in dir(builtins)}
TYPES: dict[str, Class] = {}
LIST_NODE = Class("list node", payload_kind="list")  # OmegaConf's ListConfig, modelled as a list


_ABSTRACT_TYPES: dict[str, type] = {
    "Iterable": collections.abc.Iterable,
    "Sequence": collections.abc.Sequence,
    "Mapping": collections.abc.Mapping,
    "Number": numbers.Number,
    "Integral": numbers.Integral,
    "List": list,
    "Tuple": tuple,
    "Dict": dict,
}


def builtin(*names: str, arity: int = 1, spreads: bool = True) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        def checked(run: Interpreter, call: Call) -> Value:
            return handler(run, call) if len(call.args) >= arity else run.unknown_here()

        for name in names:
            BUILTINS[name] = Native(name, checked, spreads)
        return handler

    return register


def _type(name: str, make: Handler, payload_kind: str = "", spreads: bool = True) -> None:
    TYPES[name] = BUILTINS[name] = Class(
        name, construct=Native(name, make, spreads), payload_kind=payload_kind
    )


def _number(kind: str) -> Handler:
    def make(run: Interpreter, call: Call) -> Value:
        value = call.get(0) or Const(0)
        if isinstance(value, Const):
            try:
                number = container_methods.bounded(run, getattr(builtins, kind)(value.value))
            except (TypeError, ValueError, OverflowError):
                return run.unknown_here(kind)
            number = Const(number.value, value.varying) if isinstance(number, Const) else number
            run.trace.formulas[number] = (kind, value, NONE)
            return number
        if isinstance(value, Unknown) and value.kind == kind:
            return value
        result = run.library.convert(run, kind, value) or _derived(run, kind, value, kind)
        run.trace.formulas[result] = (kind, value, NONE)
        return result

    return make


def _derived(run: Interpreter, key: str, value: Value, kind: str) -> Unknown:
    return Unknown(run.symbols.child((key, key_of(value))), kind, cut=getattr(value, "cut", None))


def _text(run: Interpreter, call: Call) -> Value:
    value = call.get(0) or Const("")
    if has_own_text(run, value):
        return _derived(run, "str", value, "str")
    if isinstance(value, Const):
        return container_methods.bounded(run, str(value.value))
    if isinstance(value, Instance) and value.cls.site is None and "__str__" in value.cls.attributes:
        return calls.call_method(run, value, "__str__")
    if isinstance(value, Unknown) and (value.kind == "str" or texts.is_text(value)):
        return value
    text = texts.computed(run, "str", str, value) if isinstance(value, Unknown) else None
    return text or _derived(run, "str", value, "str")


def _collect(kind: str) -> Handler:
    def make(run: Interpreter, call: Call) -> Value:
        if not call.args:
            return containers.new_list(run, kind=kind)
        made = containers.copy_of(run, iteration.elements(run, call.args[0]), kind)
        one_shots.use_up(run, call.args[0])
        made.uniform &= not isinstance(call.args[0], Unknown)
        return made

    return make


def _dict(run: Interpreter, call: Call) -> Value:
    made = containers.new_dict(run)
    made.is_registry &= not call.values
    container_methods.fill(run, made, call)
    return made


def _fill_payload(run: Interpreter, call: Call) -> Value:
    container = containers.payload(call.args[0]) if call.args else None
    if isinstance(container, Dict):
        container_methods.fill(run, container, call.rest)
    elif isinstance(container, Seq) and len(call.args) > 1:
        containers.extend(run, container, iteration.elements(run, call.args[1]))
    return NONE


def class_of(run: Interpreter, value: Value) -> Class | None:
    if isinstance(value, Instance):
        return value.cls
    if isinstance(value, Const):
        if (found := membership(run, value)) is not None:
            return found.cls
        return TYPES.get(type(value.value).__name__, TYPES["object"])
    if isinstance(value, (Seq, Dict)):
        return TYPES[value.kind if isinstance(value, Seq) else "dict"]
    if isinstance(value, (Function, Bound, Class)):
        return TYPES["type" if isinstance(value, Class) else "object"]
    return run.library.class_of(value) or (TYPES.get(value.kind) if isinstance(value, Unknown) else None)


_type("int", _number("int"))
_type("float", _number("float"))
_type("bool", lambda run, call: boolean(operators.truth(run, call.get(0) or NONE)))
_type("str", _text)
_type("object", lambda run, call: Instance(TYPES["object"]))
_type(
    "type",
    lambda run, call: class_of(run, call.get(0) or NONE) or _derived(run, "type", call.get(0) or NONE, ""),
)
_type(
    "slice",
    lambda run, c: Slice(*[*c.args, NONE][:3]) if len(c.args) > 1 else Slice(NONE, c.get(0) or NONE, NONE),
)
_type("dict", _dict, "dict", spreads=False)
_type("set", _collect("set"))
_type("list", _collect("list"), "list")
_type("tuple", _collect("tuple"), "tuple")
TYPES["bool"].ancestors = [TYPES["int"]]
for _name in ("dict", "list", "tuple"):
    TYPES[_name].attributes["__init__"] = Native("__init__", _fill_payload, spreads=False)


def _new(run: Interpreter, call: Call) -> Value:
    cls = call.get(0)
    is_plain = isinstance(cls, Class) and not any(base.construct for base in cls.order)
    return calls.blank_instance(run, cls) if is_plain and isinstance(cls, Class) else run.unknown_here()


NEW = Native("__new__", _new)


def _unbound(name: str, run: Interpreter, call: Call) -> Value:
    """`dict.get(table, key)`, which a class may also name as its own `__getattr__`."""
    method = container_methods.method(containers.payload(call.args[0]), name) if call.args else None
    return calls.call_value(run, method, call.rest) if method else run.unknown_here()


_PLAIN_METHODS = ("get", "pop", "update", "setdefault", "keys", "values", "items")
# Kept out of `dict`'s class attributes, where they would be found before an instance's own items.
DICT_METHODS = {
    name: Native(name, partial(_unbound, name), spreads=False)
    for name in ("__getitem__", "__setitem__", "__delitem__", "__contains__", *_PLAIN_METHODS)
}


def _is_subclass(run: Interpreter, value: Value, cls: Class | None, wanted: Value) -> Guard:
    if isinstance(wanted, Seq):
        run.spend(len(wanted.items))
        return any_of(_is_subclass(run, value, cls, option) for option in wanted.values)
    if cls is TYPES["list"] and isinstance(value, Seq) and wanted in (cls, LIST_NODE):
        # Copies do not track the ListConfig mark exactly, so a mismatch is unknown and not false.
        if (wanted is LIST_NODE) == (value in run.memo.get(LIST_NODE, ())):
            return TRUE
    elif cls is not None and isinstance(wanted, Class):
        if cls.derives_from(wanted) or wanted is TYPES["object"]:
            return TRUE
        if not cls.opaque or wanted.site is not None:
            return FALSE
    if isinstance(wanted, External) and cls is not None and cls.derives_from(TYPES["dict"]):
        if wanted.dotted.rpartition(".")[2] in ("Mapping", "MutableMapping", "Dict"):
            return TRUE
    if isinstance(wanted, External) and cls is not None and cls.name in TYPES and cls.name != "object":
        abstract = _ABSTRACT_TYPES.get(wanted.dotted.rpartition(".")[2])
        if abstract is not None:
            return TRUE if issubclass(getattr(builtins, cls.name), abstract) else FALSE
        if not wanted.dotted.startswith(("typing.", "collections.", "numbers.", "builtins.")):
            return FALSE
    if isinstance(wanted, Native) and wanted.name == "functools.partial":
        if isinstance(value, (Class, Function, Const, Instance)):
            return FALSE
    return run.symbols.child(("isinstance", key_of(value), key_of(wanted))).is_truthy()


@builtin("isinstance", arity=2)
def _isinstance(run: Interpreter, call: Call) -> Value:
    value = call.args[0]
    holds = _is_subclass(run, value, class_of(run, value), call.args[1])
    if run.loop is not None:
        answers = run.memo.setdefault(("isinstance", run.here.node, run.frame.callers), set())
        # If a call ran out of steps, assume that it returns the same type as on the earlier passes.
        if isinstance(value, Unknown) and run.steps > run.allowance and answers in ({TRUE}, {FALSE}):
            (holds,) = answers
        answers.add(holds)
    return boolean(holds)


@builtin("issubclass", arity=2)
def _issubclass(run: Interpreter, call: Call) -> Value:
    cls = call.args[0]
    return boolean(_is_subclass(run, cls, cls if isinstance(cls, Class) else None, call.args[1]))


@builtin("callable")
def _callable(run: Interpreter, call: Call) -> Value:
    value = call.args[0]
    if isinstance(value, (Unknown, External, Instance)):
        return boolean(attributes.has_attribute(run, value, "__call__"))
    return Const(isinstance(value, (Function, Native, Bound, Class)))


@builtin("len")
def _len(run: Interpreter, call: Call) -> Value:
    value = call.args[0]
    if isinstance(value, Instance) and (method := attributes.special(run, value, "__len__")):
        return calls.call_value(run, method, Call([]))
    if isinstance(container := containers.payload(value), (Seq, Dict)):
        return containers.length(run, container)
    if isinstance(value, Const) and isinstance(value.value, str):
        return Const(len(value.value))
    if (size := run.library.convert(run, "len", value)) is not None:
        return size
    if not isinstance(value, Unknown):
        return _derived(run, "len", value, "int")
    default = value.symbol.default
    symbol = (
        value.symbol.derived("len", len(default)) if isinstance(default, tuple) else value.symbol.child("len")
    )
    symbol.whole = True
    return Unknown(symbol, "int")


def length(run: Interpreter, value: Value) -> Value:
    return calls.call_value(run, BUILTINS["len"], Call([value]))


def _extreme(name: str) -> Handler:
    def choose(run: Interpreter, call: Call) -> Value:
        values = call.args if len(call.args) > 1 else [call.args[0]]
        plain = [container_methods.plain(value) for value in values]
        # round(1, -10**9) would compute for ever.
        if MISSING not in plain and not call.kwargs and (name != "round" or len(plain) == 1):
            try:
                return container_methods.lift(run, getattr(builtins, name)(*plain))
            except (TypeError, ValueError, OverflowError):
                pass
        if all(is_number(value) for value in values):
            return _derived(run, name, pack(*values), "float")
        return run.library.call_unknown(run, External(f"operator.{name}"), Call([pack(*values)]))

    return choose


for _name in ("min", "max", "round"):
    builtin(_name)(_extreme(_name))
builtin("abs")(lambda run, call: operators.unary(run, "abs", call.args[0]))
builtin("pow", arity=2)(lambda run, call: operators.binary(run, "pow", call.args[0], call.args[1]))
builtin("iter")(lambda run, call: iteration.Iterator(call.args[0]))
builtin("next")(lambda run, call: iteration.next_item(run, call.args[0]))
builtin("open")(lambda run, call: run.unknown_here("object"))
for _name in ("property", "staticmethod", "classmethod"):
    builtin(_name)(partial(lambda kind, run, call: Descriptor(kind, call.args[0], call.get(1)), _name))


def _quantifier(wanted: bool) -> Handler:
    def decide(run: Interpreter, call: Call) -> Value:
        seq = iteration.elements(run, call.args[0])
        truths = [(guard, operators.truth(run, item)) for guard, item in seq.items]
        found = FALSE
        for guard, holds in truths:
            found |= guard & (holds if wanted else ~holds)
            if found.is_larger_than(MAX_CHOICE_NODES):
                return boolean(run.unknown_here().symbol.is_truthy())
        if seq.gap:
            found |= run.unknown_here().symbol.is_truthy()
        return boolean(run.manageable(found if wanted else ~found))

    return decide


builtin("any")(_quantifier(True))
builtin("all")(_quantifier(False))


@builtin("getattr", arity=2)
def _getattr(run: Interpreter, call: Call) -> Value:
    return by_name.attribute(run, call.args[0], call.args[1], call.get(2))


@builtin("hasattr", arity=2)
def _hasattr(run: Interpreter, call: Call) -> Value:
    return boolean(by_name.has_attribute(run, call.args[0], call.args[1]))


builtin("globals", arity=0)(lambda run, call: by_name.own_names(run))
builtin("locals", arity=0)(lambda run, call: by_name.local_names(run))
builtin("dir")(lambda run, call: by_name.listed_names(run, call.args[0]))
builtin("eval")(lambda run, call: by_name.evaluate(run, call))
builtin("__import__")(lambda run, call: by_name.import_statement(run, call))


@builtin("setattr", arity=3, spreads=False)
def _setattr(run: Interpreter, call: Call) -> Value:
    owner, name, value = call.args[:3]
    if isinstance(constant(name), str):
        attributes.set_attribute(run, owner, constant(name), value)
        if isinstance(owner, Instance) and isinstance(value, Instance):
            skipped_passes.note_made_name(run, owner)
        return NONE
    for _, option in options(owner, run.pc):
        if isinstance(option, Instance):
            for key, old in list(option.attributes.items()):
                if isinstance(old, Const):
                    run.store(option.attributes, key, run.unknown(), option.born)
            run.store(option.attributes, key_of(name), value, option.born)
    return NONE


@builtin("vars")
def _vars(run: Interpreter, call: Call) -> Value:
    return attributes.get_attribute(run, call.args[0], "__dict__")


@builtin("super", arity=0)
def _super(run: Interpreter, call: Call) -> Value:
    function = run.frame.function
    cls, receiver = call.args[:2] if len(call.args) > 1 else (function and function.owner, run.frame.receiver)
    if isinstance(receiver, Instance) and function and function.owner and not isinstance(cls, Class):
        cls = function.owner  # a decorator has rebound the class's name
    return Super(cls, receiver) if isinstance(cls, Class) and receiver is not None else run.unknown_here()


@builtin("exit", "quit", arity=0)
def leave(run: Interpreter, call: Call) -> Value:
    run.fail()
    return NONE

"""Computing with text. Text made from options keeps the value that it has at their defaults."""

from __future__ import annotations

import ast
import re
import string
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from gradsight.domain.choices import join
from gradsight.domain.guards import TRUE, Guard
from gradsight.domain.symbols import Symbol
from gradsight.domain.values import (
    MISSING,
    Call,
    Choice,
    Const,
    Dict,
    Instance,
    Native,
    Seq,
    Slice,
    Unknown,
    Value,
    constant,
    key_of,
)
from gradsight.interp.builtins import container_methods
from gradsight.interp.builtins.enum_members import has_own_text
from gradsight.interp.state import Interpreter
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument

MAX_SOURCES = 4  # options in one text; a longer one is a message or a folder's name
_METHODS = frozenset(
    (
        "lower upper casefold strip lstrip rstrip startswith endswith split rsplit replace find rfind count "
        "title capitalize isdigit partition rpartition removeprefix removesuffix join format"
    ).split()
)
_GIVE_TEXT = frozenset(
    "lower upper casefold strip lstrip rstrip replace title capitalize join format".split()
)
_CONVERSION = re.compile(r"%(?:\(([^()]*)\))?([-#+ *.\d]*)[hlL]?(.)", re.DOTALL)
_ERRORS = (TypeError, ValueError, LookupError, AttributeError, ArithmeticError)


def computed(
    run: Interpreter, key: Hashable, function: Callable[..., object], *operands: Value
) -> Value | None:
    """`function` of constants and of options' defaults. None if an operand is neither, or if it fails."""
    sources: dict[Symbol, None] = {}
    given = [_at_defaults(operand, sources) for operand in operands]
    if any(value is MISSING for value in given) or len(sources) > MAX_SOURCES:
        return None
    try:
        result = function(*given)
    except _ERRORS:
        return None
    if not sources:
        return container_methods.lift(run, result)
    if isinstance(result, (str, list, tuple)) and len(result) > container_methods.MAX_TEXT:
        return None
    default = tuple(result) if isinstance(result, list) else result
    symbol = next(iter(sources)).derived((key, *map(key_of, operands)), default)
    return Unknown(
        symbol, type(result).__name__ if type(result) in (str, int) else "", sources=tuple(sources)
    )


def _at_defaults(value: Value, sources: dict[Symbol, None], is_item: bool = False) -> object:
    if isinstance(value, Const):
        return value.value
    if isinstance(value, Unknown) and not value.offset:
        default = value.symbol.default
        if type(default) in (str, int) or (value.sources and type(default) is tuple):
            sources.update(dict.fromkeys(value.sources or [value.symbol]))
            return default
    if isinstance(value, Seq) and not (value.gap or is_item) and all(g is TRUE for g, _ in value.items):
        items = tuple(_at_defaults(item, sources, is_item=True) for item in value.values)
        return MISSING if any(item is MISSING for item in items) else items
    return MISSING


def at_default(run: Interpreter, text: Unknown) -> Value:
    """The constant that computed text is while its options keep their defaults, and else the text itself."""
    kept: Guard = TRUE
    for source in text.sources:
        kept &= source.equals(source.default)
    clauses = (f"`{source.name}` is {source.default!r}" for source in text.sources)
    run.may_assume(kept, run.here, wording=" and ".join(clauses))
    return join([(kept, container_methods.lift(run, text.symbol.default)), (~kept, text)])


def is_text(value: Value) -> bool:
    if isinstance(value, Unknown):
        return isinstance(value.symbol.default, str)
    return isinstance(value, Const) and isinstance(value.value, str)


def method(text: Value, name: str) -> Value | None:
    if isinstance(text, Unknown) and name not in _METHODS:
        return None
    return Native(name, lambda run, call: _call_method(run, text, name, call))


def _call_method(run: Interpreter, text: Value, name: str, call: Call) -> Value:
    count = len(call.args)
    if name == "format" and isinstance(text, Const):
        _read_formatted(run, text.value, call)

    def apply(receiver: str, *given: object) -> object:
        # `replace`, `format` and `join` can multiply lengths, so refuse inputs that could give a huge result.
        multiplies = len(receiver) * len(str(given)) > 100 * container_methods.MAX_TEXT
        if (multiplies and name in ("replace", "format", "join")) or (name == "format" and ":" in receiver):
            raise ValueError
        return getattr(receiver, name)(*given[:count], **dict(zip(call.kwargs, given[count:], strict=True)))

    is_known = name in _METHODS and not (call.more_args or call.more_kwargs)
    result = computed(run, (name, *call.kwargs), apply, text, *call.values) if is_known else None
    if isinstance(text, Unknown) and isinstance(result, Unknown) and name in ("lower", "upper", "strip"):
        if result.symbol.default == text.symbol.default:
            return text  # so that tests of the two agree
    return result or run.unknown_here("str" if name in _GIVE_TEXT else "")


def read_as_number(run: Interpreter, value: Value, how: str, code: Site | None) -> None:
    """A format such as `.3f` reads a tensor as a number. `code` is the tensor's expression, if known."""
    here = run.here
    run.here = code or here
    run.each(value, lambda option: run.library.convert(run, how, option) or option)
    run.here = here


def formatted(run: Interpreter, call: Call) -> Value:
    """The built-in `format`."""
    if constant(call.get(1)):
        read_as_number(run, call.args[0], "format", _written(run, call, 0, ""))
    return run.unknown_here("str")


def _written(run: Interpreter, call: Call, position: int | None, name: str) -> Site | None:
    is_direct = isinstance(run.here.node, ast.Call) and len(run.here.node.args) == len(call.args)
    return argument(run.here, position, name) if is_direct else None


def _read_formatted(run: Interpreter, pattern: str, call: Call) -> None:
    try:
        fields = [field for field in string.Formatter().parse(pattern) if field[1] is not None]
    except ValueError:
        return
    unnamed = 0
    for _, path, spec, conversion in fields:
        name, *members = (path or "").split(".")
        position = unnamed if not name else int(name) if name.isdecimal() and len(name) < 4 else None
        unnamed += (not name) + (spec or "").count("{}")  # a nested field takes an argument of its own
        value = call.get(position, name)
        for member in members:
            value = value.attributes.get(member) if isinstance(value, Instance) else None
        if value is not None and not conversion and re.sub("{.*?}", "", spec or ""):
            read_as_number(run, value, "format", None if members else _written(run, call, position, name))


def read_interpolated(run: Interpreter, pattern: Value, given: Value) -> None:
    """The numbers that `pattern % given` asks for."""
    if not isinstance(text := constant(pattern), str):
        return
    node = run.here.node
    written = node.right if isinstance(node, ast.BinOp) else None
    values: dict[object, Value] = {0: given}
    codes: dict[object, ast.expr | None] = {0: written}
    if isinstance(given, Seq) and given.kind == "tuple":
        is_exact = not given.gap and all(run.pc.implies(guard) for guard, _ in given.items)
        values = dict(enumerate(given.values)) if is_exact else {}
        is_listed = isinstance(written, ast.Tuple) and not any(type(e) is ast.Starred for e in written.elts)
        codes = dict(enumerate(getattr(written, "elts", ()))) if is_listed else {}
    elif isinstance(given, Dict):
        values = {constant(given.keys.get(key)): value for key, value in given.entries.items()}
        pairs = zip(written.keys, written.values, strict=True) if isinstance(written, ast.Dict) else ()
        codes = {key.value: value for key, value in pairs if isinstance(key, ast.Constant)}
    position = 0
    for name, size, kind in _CONVERSION.findall(text):
        position += size.count("*")
        if kind in "diueEfFgG" and (key := name or position) in values:
            code = codes.get(key)
            read_as_number(run, values[key], "percent", run.here.at(code) if code else None)
        position += kind != "%"


def item(run: Interpreter, whole: Value, index: Value) -> Value | None:
    """A letter or slice of a text, or a part of one that has been split."""
    if not (is_text(whole) or (isinstance(whole, Unknown) and whole.sources)):
        return None
    if isinstance(index, Slice):
        bounds = (index.start, index.stop, index.step)
        return computed(run, "slice", lambda text, *given: text[slice(*given)], whole, *bounds)
    return computed(run, "item", lambda text, at: text[at], whole, index)


def arithmetic(run: Interpreter, name: str, left: Value, right: Value) -> Value | None:
    if not is_text(left) or name not in ("add", "mod"):
        return None
    return computed(run, name, _interpolate if name == "mod" else str.__add__, left, right)


def _interpolate(pattern: str, values: Any) -> object:
    # Allow only `%s` and `%d`: a width such as `%999999999d` could make the result huge.
    if set(re.findall("%(.)", pattern)) - set("sd%"):
        raise ValueError
    return pattern % values


def concatenated(run: Interpreter, parts: Sequence[Value]) -> Value | None:
    """An f-string without formats. One part may differ between runs, as an option with choices does."""
    choices = [part for part in parts if type(part) is Choice]
    if len(choices) > 1 or not all(is_text(option) for choice in choices for _, option in choice.options):
        return None

    def add(given: list[Value]) -> Value:
        if any(isinstance(part, Seq) or has_own_text(run, part) for part in given):
            return run.unknown_here("str")
        text = computed(run, "text", lambda *values: "".join(map(str, values)), *given)
        return text or Unknown(run.symbols.child(("text", *map(key_of, given))), "str")

    is_known = all(_at_defaults(part, {}) is not MISSING for part in parts if type(part) is not Choice)
    return run.spread(list(parts), add) if is_known else None

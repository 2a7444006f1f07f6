"""The methods of lists, dicts and strings."""

from __future__ import annotations

from collections.abc import Callable

from gradsight.domain.choices import boolean
from gradsight.domain.guards import TRUE
from gradsight.domain.values import (
    MISSING,
    NONE,
    Call,
    Const,
    Dict,
    Native,
    Seq,
    Unknown,
    Value,
    integer,
    key_of,
    pack,
)
from gradsight.interp.builtins import containers, texts
from gradsight.interp.core import iteration
from gradsight.interp.state import Interpreter

MAX_TEXT = 10_000
MAX_NUMBER = 2**64


def method(value: Value, name: str) -> Value | None:
    if isinstance(value, Seq):
        return Native(name, lambda run, call: _list_method(run, value, name, call), spreads=False)
    if isinstance(value, Dict):
        return Native(name, lambda run, call: _dict_method(run, value, name, call), spreads=False)
    return texts.method(value, name) if texts.is_text(value) else None


def _list_method(run: Interpreter, seq: Seq, name: str, call: Call) -> Value:
    first = call.get(0) or NONE
    if name in ("append", "add"):
        containers.note_append(run, seq, first)
        containers.append(run, seq, first)
    elif name in ("extend", "update"):
        _for_each(run, first, lambda more: containers.extend(run, seq, iteration.elements(run, more)))
    elif name == "insert" and integer(first) is not None and (integer(first) == 0 or seq.gap is None):
        containers.append(run, seq, call.get(1) or NONE, index=integer(first))
    elif name == "clear":
        containers.clear(run, seq)
    elif name == "copy":
        return containers.copy_of(run, seq, seq.kind)
    elif name == "pop":
        return _pop(run, seq, call.get(0) or Const(-1))
    elif name == "reverse" and run.covers(seq.born):
        flipped = containers.reverse(run, seq)
        seq.items, seq.gap = flipped.items, flipped.gap
    elif name == "sort":
        seq.gap = (0, len(seq.items))  # the items stay, in an order that is not known
    elif name in ("insert", "remove", "reverse", "popleft", "appendleft", "discard"):
        run.library.call_unknown(run, run.unknown_here(), Call([seq, *call.args]))
        containers.forget(run, seq)
        return run.unknown_here()
    elif name == "__getitem__":
        return run.each(first, lambda index: containers.item(run, seq, index))
    elif name == "__len__":
        return containers.length(run, seq)
    elif name == "__iter__":
        return seq
    else:
        return run.unknown_here()
    return NONE


def _pop(run: Interpreter, seq: Seq, index: Value) -> Value:
    taken = run.each(index, lambda at: containers.item(run, seq, at))
    form, wanted = containers.present(run, seq), integer(index)
    at = None if wanted is None else containers.position(form, wanted)
    if at is None or any(guard is not TRUE for guard, _ in form.items):
        containers.forget(run, seq)
        return taken
    at = [place for place, (guard, _) in enumerate(seq.items) if guard & run.pc][at]
    guard, value = seq.items[at]
    seq.items[at] = (guard & ~run.pc, value)
    seq.length = None
    return taken


def _dict_method(run: Interpreter, table: Dict, name: str, call: Call) -> Value:
    first = call.get(0) or NONE
    if name in ("keys", "__iter__"):
        return containers.keys(run, table)
    if name in ("values", "items"):
        rows = containers.entries(run, table)
        items = [(guard, pack(key, value) if name == "items" else value) for guard, key, value in rows]
        view = Seq("list", items, run.pc)
        if table.is_open:
            view.items = items or [(TRUE, run.unknown_here())]
            view.open()
        return view
    if name in ("get", "pop", "setdefault", "__getitem__"):
        default = None if name == "__getitem__" else call.get(1) or NONE
        found = run.each(first, lambda key: containers.lookup(run, table, key, default))
        if name in ("pop", "setdefault"):
            containers.set_key(run, table, first, MISSING if name == "pop" else found)
        return found
    if name == "update":
        fill(run, table, call)
    elif name == "__setitem__":
        containers.set_key(run, table, first, call.get(1) or NONE)
    elif name == "__delitem__":
        containers.set_key(run, table, first, MISSING)
    elif name == "__contains__":
        return run.each(first, lambda key: boolean(containers.has_key(run, table, key)))
    elif name == "clear":
        for key in list(table.keys.values()):
            containers.set_key(run, table, key, MISSING)
    elif name == "copy":
        made = containers.new_dict(run)
        containers.update(run, made, table)
        return made
    elif name == "__len__":
        return containers.length(run, table)
    else:
        return run.unknown_here()
    return NONE


def fill(run: Interpreter, table: Dict, call: Call) -> None:
    """`dict(source, **more)` and `dict.update`."""

    def add(source: Value) -> None:
        if isinstance(other := containers.payload(source), Dict):
            containers.update(run, table, other)
            return
        if isinstance(source, Unknown):
            # It may replace any value that is there.
            for _, key, old in containers.entries(run, table):
                if isinstance(old, Const):
                    containers.set_key(run, table, key, Unknown(source.symbol.child(key_of(key))))
            table.is_open = True
            return
        pairs = iteration.elements(run, source)
        table.is_open |= pairs.gap is not None
        before = run.pc
        for guard, pair in pairs.items:
            run.pc = before & guard
            if run.pc:
                containers.set_key(run, table, *iteration.unpack(run, pair, 2))
        run.pc = before

    if call.args:
        _for_each(run, call.args[0], add)
    table.is_open |= call.more_kwargs
    for name, value in call.kwargs.items():
        containers.set_key(run, table, Const(name), value)


def _for_each(run: Interpreter, value: Value, action: Callable[[Value], None]) -> None:
    def act(option: Value) -> Value:
        action(option)
        return NONE

    run.each(value, act)


def plain(value: Value) -> object:
    """The Python value of a constant or a flat tuple of constants, or else MISSING."""
    if isinstance(value, Seq) and value.gap is None:
        parts = [item.value for guard, item in value.items if guard is TRUE and isinstance(item, Const)]
        return tuple(parts) if len(parts) == len(value.items) else MISSING
    return value.value if isinstance(value, Const) else MISSING


def lift(run: Interpreter, result: object) -> Value:
    if not isinstance(result, (list, tuple)):
        return bounded(run, result)
    if len(result) > containers.MAX_ITEMS:
        return run.unknown_here()
    return containers.new_list(run, [lift(run, part) for part in result], type(result).__name__)


def bounded(run: Interpreter, result: object) -> Value:
    """A constant, or an unknown if it is very large. That keeps every operation on constants fast."""
    if type(result) is int:
        if abs(result) > MAX_NUMBER:
            return run.unknown_here("int", hash(result))
    elif isinstance(result, (str, bytes)) and len(result) > MAX_TEXT:
        return run.unknown_here("str" if isinstance(result, str) else "", hash(result))
    return Const(result)

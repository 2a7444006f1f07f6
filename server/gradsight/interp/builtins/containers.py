"""Reading and changing lists, tuples and dicts whose items differ between runs."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable
from itertools import islice

from gradsight.domain.choices import is_bound, join, narrow, options, tensor_behind
from gradsight.domain.events import Append
from gradsight.domain.guards import FALSE, TRUE, UNSURE, Guard
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    MISSING,
    Call,
    Choice,
    Const,
    Dict,
    Instance,
    Seq,
    Slice,
    Unknown,
    Value,
    constant,
    integer,
    is_integer,
    is_none,
    is_number,
    key_of,
)
from gradsight.interp.builtins import texts
from gradsight.interp.core import by_name, calls, imports
from gradsight.interp.state import Interpreter, snapshot

MAX_ITEMS = 256
MAX_UNDECIDED = 3
MAX_ALIKE = 16
MAX_COMPARED = 6  # keys that an unknown one is compared with


def payload(value: Value) -> Value:
    """The list or dict that an instance acts as, or else the value itself."""
    return value.payload if isinstance(value, Instance) and value.payload is not None else value


def new_list(run: Interpreter, values: list[Value] | None = None, kind: str = "list") -> Seq:
    return Seq(kind, [(TRUE, value) for value in values] if values else [], run.pc, made=run.steps)


def new_dict(run: Interpreter, items: dict[str, Value] | None = None) -> Dict:
    made = Dict(born=run.pc, is_registry=run.importing > 0 and items is None)
    for name, value in (items or {}).items():
        set_key(run, made, Const(name), value)
    return made


def copy_of(run: Interpreter, source: Seq, kind: str) -> Seq:
    return Seq(kind, list(source.items), run.pc, source.gap, source.length, source.uniform, run.steps)


def present(run: Interpreter, seq: Seq) -> Seq:
    """`seq` without the items that are absent on all current runs."""
    if _is_decided(seq):
        return seq
    settled = [(run.settle(guard), value) for guard, value in seq.items]
    gap = seq.gap and tuple(sum(1 for guard, _ in settled[:end] if guard) for end in seq.gap)
    items = [item for item in settled if item[0]]
    return Seq(seq.kind, items, seq.born, (gap[0], gap[1]) if gap else None, seq.length, seq.uniform)


def distinct(members: Seq) -> Seq:
    """The items of a set, which holds all that was added to it, without the repeats."""
    merged: dict[object, tuple[Guard, Value]] = {}
    for guard, value in members.items:
        earlier = merged.get(key := value.value if type(value) is Const else value)
        merged[key] = (guard, value) if earlier is None else (earlier[0] | guard, earlier[1])
    result = Seq("set", list(merged.values()), members.born, uniform=members.uniform)
    # Unknown items may equal each other, so there is no telling how many are left.
    if members.gap or (len(merged) > 1 and any(type(item) in (Unknown, Seq, Choice) for item in merged)):
        result.open()
    return result


def _is_decided(seq: Seq) -> bool:
    return not [guard for guard, _ in seq.items if guard is not TRUE]


def decided(run: Interpreter, seq: Seq, action: Callable[[Seq], Value]) -> Value:
    """Apply `action` to each form that `seq` takes, with no item in doubt."""
    if _is_decided(seq):
        return action(seq)
    seq = present(run, seq)
    doubtful = [index for index, (guard, _) in enumerate(seq.items) if guard is not TRUE]
    if not doubtful:
        return action(seq)
    if len({seq.items[index][0] for index in doubtful}) > MAX_UNDECIDED:
        head, tail = seq.gap or (len(seq.items), 0)
        head, tail = min(head, doubtful[0]), max(tail, doubtful[-1] + 1)
        return action(Seq(seq.kind, seq.items[:head] + seq.items[tail:], gap=(head, head)))
    return run.branch(seq.items[doubtful[0]][0], *[lambda: decided(run, seq, action)] * 2)


def length(run: Interpreter, container: Seq | Dict) -> Value:
    seq = keys(run, container) if isinstance(container, Dict) else container

    def measure(form: Seq) -> Value:
        if form.gap is None and form.kind != "set" and not _grows_unseen(run, seq):
            return Const(len(form.items))
        size = Unknown(run.symbols.child(_length_key(container, seq)), "int")
        size.least = 1 if form.items else 0
        return size

    return seq.length or decided(run, seq, measure)


def _length_key(container: Seq | Dict, items: Seq) -> Hashable:
    return "len", container, len(items.items)


def _grows_unseen(run: Interpreter, seq: Seq) -> bool:
    """Whether the list may be longer than it looks, because a loop that was run only once fills it."""
    if run.lone_pass is None:
        return False
    first_step, first_change = run.lone_pass
    return seq.made <= first_step and any(change is seq for change in run.changes[first_change:])


def append(run: Interpreter, seq: Seq, value: Value, guard: Guard = TRUE, index: int | None = None) -> None:
    if run.loop is not None:
        run.changes.append(seq)
    seq.length, seq.uniform = None, False
    if len(seq.items) >= MAX_ITEMS:
        seq.open()
        return
    if not run.covers(seq.born):
        guard &= run.pc
    seq.items.insert(len(seq.items) if index is None else index, (guard, value))
    if seq.gap and index is not None:
        seq.gap = (min(seq.gap[0], index), seq.gap[1] + 1)


def note_append(run: Interpreter, seq: Seq, value: Value) -> None:
    for guard, tensor in _tensors_in(value, run.pc) if run.loop else ():
        if tensor.grad and (seen := snapshot(tensor)):
            beside = [
                t
                for there, held in seq.items[-2:]
                if guard.implies(there)
                for _, t in _tensors_in(held, guard)
            ]
            run.emit(Append(run.moment(guard), seen, seq, beside))


def _tensors_in(value: Value, within: Guard) -> list[tuple[Guard, Tensor]]:
    """A tensor, or those in a record of one step such as `{"loss": loss}`."""
    found = []
    for guard, option in options(value, within):
        held = payload(option)
        parts = (
            held.values
            if isinstance(held, Seq)
            else held.entries.values()
            if isinstance(held, Dict)
            else [held]
        )
        for there, part in (pair for item in parts for pair in options(item, guard)):
            if (tensor := tensor_behind(part)) and (tensor is part or tensor.is_differentiated):
                found.append((there, tensor))
    return found


def extend(run: Interpreter, seq: Seq, more: Seq) -> None:
    start = len(seq.items)
    for guard, value in list(more.items):
        append(run, seq, value, guard)
    if more.gap:
        seq.gap = (seq.gap[0] if seq.gap else start + more.gap[0], min(start + more.gap[1], len(seq.items)))


def clear(run: Interpreter, seq: Seq) -> None:
    if run.covers(seq.born):
        seq.items, seq.gap = [], None
    else:
        seq.items = [(guard & ~run.pc, value) for guard, value in seq.items]
    seq.length = None


def forget(run: Interpreter, seq: Seq) -> None:
    """Items were taken out or moved, and it is not known which."""
    clear(run, seq)
    append(run, seq, run.unknown())
    seq.gap = (0, len(seq.items))


def position(seq: Seq, index: int) -> int | None:
    """Where `seq[index]` is among the known items."""
    head, tail = seq.gap or (len(seq.items), 0)
    if index < 0:
        return index + len(seq.items) if index + len(seq.items) >= tail else None
    if index < head:
        return index
    total = integer(seq.length)
    return position(seq, index - total) if total is not None and index < total else None


def item(run: Interpreter, seq: Seq, index: Value) -> Value:
    def pick(form: Seq) -> Value:
        if isinstance(index, Slice):
            return _slice(run, form, index)
        at = (
            position(form, int(index.value))
            if isinstance(index, Const) and isinstance(index.value, int)
            else None
        )
        if at is None and form.items and _is_last(form, index):
            at = len(form.items) - 1
        if at is None and isinstance(index, Unknown) and index.offset < 0:
            if index.symbol is run.symbols.children.get(_length_key(seq, seq)):
                at = position(form, index.offset)  # `items[len(items) - 1]`
        if at is None and (stored := _just_stored(run, seq, index)) is not None:
            return stored
        if at is None:
            return _like(run.unknown_here(key=key_of(index)), form.values, form.gap is None)
        return narrow(form.items[at][1], run.pc)

    return decided(run, seq, pick)


def _like(part: Unknown, known: Iterable[Value], is_typical: bool) -> Unknown:
    """Give an unknown item the kind of the known items: if those are numbers, so is this one.

    `is_typical` says that code out of sight is unlikely to have added items of another kind.
    """
    values = [
        value for item in islice(known, MAX_ALIKE) for _, value in options(item) if value is not MISSING
    ]
    if is_typical and values and all(map(is_number, values)):
        part.kind = "int" if all(map(is_integer, values)) else "float"
    others = [value for value in values if not (is_number(value) or getattr(value, "is_setting", False))]
    is_vague = all(isinstance(value, Unknown) and value.tensor is None for value in others)
    part.is_setting = is_vague and len(others) < len(values)
    return part


def _is_last(seq: Seq, index: Value) -> bool:
    size = seq.length
    if not (isinstance(index, Unknown) and isinstance(size, Unknown)):
        return False
    return index.symbol is size.symbol and index.offset == size.offset - 1


def _slice(run: Interpreter, seq: Seq, window: Slice) -> Value:
    bounds = [None if is_none(part) else integer(part) for part in (window.start, window.stop, window.step)]
    start, stop, step = bounds
    known = all(is_none(p) or integer(p) is not None for p in (window.start, window.stop, window.step))
    if known and step != 0 and seq.gap is None:
        return new_list(run, seq.values[start:stop:step], seq.kind)
    made = new_list(run, kind=seq.kind)
    if known and seq.gap and step in (None, 1):
        head, tail = seq.gap
        first = position(seq, start) if start else 0
        last = len(seq.items) if stop is None else stop if 0 <= stop <= head else position(seq, stop)
        if first is not None and last is not None:
            made.items = seq.items[first:last]
            if (start or 0) >= 0 and (stop is None or stop < 0):
                made.gap = (head - first, tail - first)
            return made
    if seq.gap and is_none(window.start) and is_none(window.stop) and step == -1:
        return reverse(run, seq)
    parts = (part for value in seq.values for part in (value.values if isinstance(value, Seq) else [value]))
    if any(getattr(part, "is_parameter", False) for part in parts):
        # Which of them it holds is not known, and a loop over it may freeze or thaw any.
        return Seq(
            seq.kind, [(guard & UNSURE, item) for guard, item in seq.items], run.pc, (0, len(seq.items))
        )
    return run.library.call_unknown(run, run.unknown_here(), Call([copy_of(run, seq, "tuple")]))


def reverse(run: Interpreter, seq: Seq) -> Seq:
    made = copy_of(run, seq, seq.kind)
    made.items.reverse()
    made.gap = seq.gap and (len(seq.items) - seq.gap[1], len(seq.items) - seq.gap[0])
    return made


def set_item(run: Interpreter, seq: Seq, index: Value, new: Value) -> None:
    wanted = integer(index)
    live = [at for at, (guard, _) in enumerate(seq.items) if guard & run.pc]
    form = present(run, seq)
    at = position(form, wanted) if wanted is not None and all(g is TRUE for g, _ in form.items) else None
    if at is None:
        forget(run, seq)
        append(run, seq, new, index=0)
        if isinstance(index, (Const, Unknown)) and is_integer(index):
            run.memo["stored item"] = _place(run, seq, index), run.pc, new
        return
    guard, old = seq.items[live[at]]
    seq.items[live[at]] = (guard, new if run.covers(seq.born) else join([(run.pc, new), (~run.pc, old)]))


def _place(run: Interpreter, seq: Seq, index: Value) -> tuple[object, ...]:
    return seq, key_of(index), run.frame.scope, run.loop and run.loop.number, list(seq.items)


def _just_stored(run: Interpreter, seq: Seq, index: Value) -> Value | None:
    """What `seq[index] = …` has put there in this pass, though its position is not known."""
    place, runs, stored = run.memo.get("stored item", ((None,), FALSE, MISSING))
    is_same = place[0] is seq and place == _place(run, seq, index) and run.pc.implies(runs)
    return narrow(stored, run.pc) if is_same else None


def keys(run: Interpreter, table: Dict) -> Seq:
    items = [(guard, table.keys[key]) for key, value in table.entries.items() if (guard := is_bound(value))]
    return present(run, Seq("list", items, gap=(len(items), len(items)) if table.is_open else None))


def entries(run: Interpreter, table: Dict) -> list[tuple[Guard, Value, Value]]:
    found = []
    for key, value in list(table.entries.items()):
        if type(value) is not Choice and value is not MISSING:
            found.append((TRUE, table.keys[key], value))
        elif guard := run.settle(is_bound(value)):
            found.append((guard, table.keys[key], narrow(value, run.pc)))
    return found


def set_key(run: Interpreter, table: Dict, key: Value, new: Value) -> None:
    if type(key) is Choice:
        run.each(key, lambda option: _put(run, table, option, new))
    else:
        _put(run, table, key, new)


def _put(run: Interpreter, table: Dict, key: Value, new: Value) -> Value:
    hashed = key_of(key)
    if hashed not in table.keys:
        table.keys[hashed] = key
        table.is_open |= type(key) is Unknown
        if run.loop is not None:
            run.changes.append(table)
    run.store(table.entries, hashed, new, table.born)
    return new


def update(run: Interpreter, table: Dict, source: Dict) -> None:
    table.is_open |= source.is_open
    for guard, key, value in entries(run, source):
        before, run.pc = run.pc, run.pc & guard
        set_key(run, table, key, value)
        run.pc = before


def has_key(run: Interpreter, table: Dict, key: Value) -> Guard:
    hashed = _registered(run, table, key)
    found = is_bound(table.entries.get(hashed))
    if (
        found is not TRUE
        and texts.is_text(key)
        and isinstance(key, Unknown)
        and len(table.entries) > MAX_COMPARED
    ):
        for guard, name in options(likely_values(run, key)):
            found |= guard & is_bound(table.entries.get(key_of(name)))
    if found is not TRUE and isinstance(key, Unknown) and len(table.entries) <= MAX_COMPARED:
        for guard, known, _ in entries(run, table):
            if isinstance(known, Const):
                found |= guard & key.symbol.equals(known.value)
    in_doubt = table.is_open or (isinstance(key, Unknown) and len(table.entries) > MAX_COMPARED)
    if found is not TRUE and (in_doubt or (table.is_registry and found is FALSE)):
        found |= run.symbols.child(("in", table, hashed)).is_truthy()
    return found


def lookup(run: Interpreter, table: Dict, key: Value, default: Value | None = None) -> Value:
    hashed = _registered(run, table, key)
    if isinstance(key, Unknown) and hashed not in table.entries:
        known = [name.value for name in table.keys.values() if isinstance(name, Const)]
        if default is None and (chosen := by_name.chosen_code(run, table, key)) is not None:
            return chosen
        split = likely_values(run, key, known)
        if split is not key:
            return run.each(
                split, lambda k: run.unknown_here() if k is key else lookup(run, table, k, default)
            )

    def absent() -> Value:
        if table.factory is not None and default is None and not table.is_open:
            made = calls.call_value(run, table.factory, Call([]))
            set_key(run, table, key, made)
            return made
        if default is None and getattr(table.factory, "payload_kind", "") == "list":
            # Under a key that may equal an earlier one, the list may hold items already.
            listed = new_list(run)
            listed.open()
            set_key(run, table, key, listed)
            return listed
        if (
            default is None
            or table.is_open
            or (isinstance(key, Unknown) and (table.entries or table.is_registry))
        ):
            is_typical = default is None and (not table.is_open or Unknown in map(type, table.keys.values()))
            return _like(Unknown(run.symbols.child((table, hashed))), table.entries.values(), is_typical)
        return default

    stored = table.entries.get(hashed)
    return run.branch(is_bound(stored), lambda: narrow(stored or MISSING, run.pc), absent)


def likely_values(run: Interpreter, option: Unknown, known: list[object] | None = None) -> Value:
    """Split an option into its default, the values in `known` if they are few, and itself for the rest."""
    symbol = option.symbol
    if option.sources:
        return texts.at_default(run, option)
    if not symbol.has_default or option.offset or not isinstance(symbol.default, str):
        return option
    names = dict.fromkeys([symbol.default, *(known if known and len(known) <= MAX_COMPARED else [])])
    parts: list[tuple[Guard, Value]] = [(symbol.equals(n), Const(n)) for n in names if isinstance(n, str)]
    rest = TRUE
    for guard, name in parts:
        run.may_assume(guard, run.here, wording=f"`{symbol.name}` is {constant(name)!r}")
        rest &= ~guard
    return join([*parts, (rest, option)])


def _registered(run: Interpreter, table: Dict, key: Value) -> Hashable:
    hashed = key_of(key)
    name = key.symbol.default if isinstance(key, Unknown) else constant(key)
    # Run the registrations even for a key that is there: another import may replace it.
    if table.is_registry and not table.factory and isinstance(name, str):
        imports.run_registrations(run, name)
    return hashed

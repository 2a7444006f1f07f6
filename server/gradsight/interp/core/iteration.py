"""What iterating over a value gives."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from gradsight.domain.choices import join, narrow, options
from gradsight.domain.guards import TRUE, Guard
from gradsight.domain.shapes import ANY_BATCH, Shape
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    MISSING,
    NONE,
    Call,
    Choice,
    Const,
    Dict,
    Instance,
    Seq,
    Slice,
    Unknown,
    Value,
    integer,
    pack,
)
from gradsight.interp import recording
from gradsight.interp.builtins import containers, texts
from gradsight.interp.core import attributes, by_name, calls, imports, operators
from gradsight.interp.state import MAX_CHOICE_NODES, Interpreter

MAX_LISTED = 32


@dataclass(eq=False, slots=True)
class Generator(Value):
    """A generator that has not started. `drive` runs it, and hands each value it yields to a consumer."""

    drive: Callable[[Callable[[Value], None]], None]


@dataclass(eq=False, slots=True)
class Iterator(Value):
    source: Value
    taken: int = 0


def samples(make: Callable[[int], Value], size: Value | None = None) -> Seq:
    """A list of similar items. A long or unknown one keeps only the first, the second and the last."""
    total = integer(size)
    if total is not None and total <= MAX_LISTED:
        return Seq("list", [(TRUE, make(index)) for index in range(total)], uniform=True)
    return Seq("list", [(TRUE, make(index)) for index in (0, 1, -1)], TRUE, (2, 2), size, uniform=True)


def counting(run: Interpreter, start: Value, size: Value | None, step: int = 1) -> Seq:
    """`start`, `start + step`, ... for `size` items."""

    def number(index: int) -> Value:
        passes: Value = Const(index)
        if index < 0:
            passes = operators.binary(run, "sub", size or run.unknown("int"), Const(1))
            if isinstance(passes, Unknown):
                passes = Unknown(passes.symbol, "int", passes.offset, least=2)
        if step != 1:
            passes = operators.binary(run, "mul", passes, Const(step))
        return operators.binary(run, "add", passes, start)

    return samples(number, size)


def elements(run: Interpreter, value: Value) -> Seq:
    if isinstance(value, Seq):
        found = containers.present(run, value)
        return containers.distinct(found) if value.kind == "set" else found
    if isinstance(value, Dict):
        return containers.keys(run, value)
    if isinstance(value, Choice):
        return _of_choice(run, value)
    if isinstance(value, Unknown) and value.sources and isinstance(value.symbol.default, tuple):
        parts = texts.at_default(run, value)
        return elements(run, run.each(parts, lambda part: run.unknown_here() if part is value else part))
    if isinstance(value, imports.Names):
        return elements(run, by_name.members(run, value.module))
    if isinstance(value, Iterator):
        return elements(run, value.source if not value.taken else run.unknown_here())
    if isinstance(value, Generator):
        collected = containers.new_list(run)
        value.drive(lambda item: containers.append(run, collected, item))
        return containers.present(run, collected)
    if isinstance(value, Instance):
        source = own_iterator(run, value)
        if source is not value:
            return elements(run, source)
    if isinstance(value, Const) and isinstance(value.value, str) and len(value.value) <= MAX_LISTED:
        return containers.new_list(run, [Const(letter) for letter in value.value])
    if (modelled := run.library.elements(run, value)) is not None:
        return modelled
    whole = value if isinstance(value, Unknown) else run.unknown_here()
    size = Unknown(whole.symbol.child("len"), "int")

    def element(_: int) -> Value:
        part = attributes.part_of(run, whole, "element")
        if part.tensor is None and not part.kind:
            part.shape = ANY_BATCH  # what is looped over is most often a loader
            if run.watched:
                recording.note_batch(run, part)
        return part

    return samples(element, size)


def own_iterator(run: Interpreter, value: Value) -> Value:
    """What an instance's `__iter__` gives; for anything else, the value itself."""
    if not isinstance(value, Instance):
        return value
    if (method := attributes.special(run, value, "__iter__")) is not None:
        source = calls.call_value(run, method, Call([]))
        is_instance = any(isinstance(v, Instance) and v.cls is value.cls for _, v in options(source))
        return run.unknown_here() if is_instance else source
    return containers.payload(value)


def _of_choice(run: Interpreter, choice: Choice) -> Seq:
    forms = []
    for guard, option in options(choice, run.pc):
        if option is not MISSING:
            before, run.pc = run.pc, guard
            forms.append((guard, elements(run, option)))
            run.pc = before
    if not forms:
        return elements(run, run.unknown_here())
    # The items at one index, from all options, share a pass of the loop.
    width = max(len(form.items) for _, form in forms)
    items = []
    for index in range(width):
        there = [(guard & f.items[index][0], f.items[index][1]) for guard, f in forms if index < len(f.items)]
        # A list with a gap may be longer than it looks, so it takes part in the later passes too.
        there += [(guard, run.unknown()) for guard, f in forms if f.gap and index >= len(f.items)]
        if (present := any_of(guard for guard, _ in there)).is_larger_than(MAX_CHOICE_NODES):
            return _one_after_another(run, forms)
        items.append((run.settle(present), join(there)))
    gaps = [form.gap for _, form in forms if form.gap]
    gap = (min(gap[0] for gap in gaps), max(gap[1] for gap in gaps)) if gaps else None
    uniform = all(form.uniform for _, form in forms)
    return Seq("list", [item for item in items if item[0]], gap=gap, uniform=uniform)


def _one_after_another(run: Interpreter, forms: list[tuple[Guard, Seq]]) -> Seq:
    """Give each option's items their own passes. That takes more passes, but keeps each guard small."""
    items = [(run.settle(guard & inner), item) for guard, form in forms for inner, item in form.items]
    made = Seq("list", [item for item in items if item[0]])
    if any(form.gap for _, form in forms):
        made.gap = (0, len(made.items))
    return made


def unpack(run: Interpreter, value: Value, count: int, star: int | None = None) -> list[Value]:
    """The values for `count` targets, of which the one at `star` takes a list."""

    def from_option(option: Value) -> Value:
        if isinstance(option, Tensor) and star is None and _may_be_batch(option.shape):
            # Nobody unpacks a batch into its samples, so the code probably expects another value here.
            option = run.library.call_unknown(run, run.unknown_here(), Call([option]))
        if isinstance(option, Unknown) and option.kind != "tensor":
            indices = [index if star is None or index <= star else index - count for index in range(count)]
            places = [Const(index) for index in indices]
            has_default = option.sources and star is None
            return pack(
                *(
                    (has_default and texts.item(run, option, at)) or attributes.item_of(run, option, at)
                    for at in places
                )
            )
        return containers.decided(run, elements(run, option), from_items)

    def from_items(seq: Seq) -> Value:
        size = len(seq.items)
        if star is not None:
            after = count - star - 1
            rest = containers.item(run, seq, Slice(Const(star), Const(-after or None), NONE))
            ends = [containers.item(run, seq, Const(index)) for index in (*range(star), *range(-after, 0))]
            return pack(*ends[:star], rest, *ends[star:])
        if seq.gap is None and size != count:
            return pack(*(run.unknown() for _ in range(count)))
        places = [containers.position(seq, index) for index in range(count)]
        places = [containers.position(seq, i - count) if at is None else at for i, at in enumerate(places)]
        return pack(
            *(run.unknown_here(key=i) if at is None else seq.values[at] for i, at in enumerate(places))
        )

    if count > containers.MAX_ITEMS:
        return [run.unknown() for _ in range(count)]
    if type(value) is Seq and star is None and value.gap is None and len(value.items) == count:
        if all(guard is TRUE and type(item) is not Choice for guard, item in value.items):
            return value.values
    rows = [(g, row) for g, row in options(run.each(value, from_option)) if isinstance(row, Seq)]
    if not rows:
        return [run.unknown() for _ in range(count)]
    return [narrow(join([(guard, row.items[i][1]) for guard, row in rows]), run.pc) for i in range(count)]


def _may_be_batch(shape: Shape) -> bool:
    return len(shape) > 1 and not isinstance(shape[0], int)


def next_item(run: Interpreter, value: Value) -> Value:
    iterator = value if isinstance(value, Iterator) else Iterator(value)
    seq = elements(run, iterator.source)
    # A sampled source makes new items each time, so its first stands for any.
    index = 0 if seq.uniform or isinstance(iterator.source, Generator) else iterator.taken
    iterator.taken += 1
    return containers.item(run, seq, Const(index))

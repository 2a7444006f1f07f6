"""The built-in functions that make or consume iterables."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gradsight.domain.choices import fuse, join, narrow, options, widen
from gradsight.domain.guards import TRUE, UNSURE, Guard
from gradsight.domain.symbols import next_serial
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    Call,
    Const,
    Seq,
    Unknown,
    Value,
    integer,
    is_none,
    pack,
)
from gradsight.interp import one_shots
from gradsight.interp.builtins import containers, texts
from gradsight.interp.builtins.builtin_functions import builtin
from gradsight.interp.core import calls, iteration, loops, operators
from gradsight.interp.state import Interpreter

MAX_PARTIAL_SUMS = 3


@builtin("range")
def _range(run: Interpreter, call: Call) -> Value:
    start, stop, stride = (
        (Const(0), call.args[0], Const(1)) if len(call.args) == 1 else [*call.args, Const(1)][:3]
    )
    step, first, last = integer(stride), integer(start), integer(stop)
    if step and first is not None and last is not None:
        made = iteration.counting(run, start, Const(max(0, -((first - last) // step))), step)
        if step == 1:
            run.trace.formulas[made] = ("sub", stop, start)
        return made
    if step == -1:
        rising = _range(run, Call([operators.binary(run, "add", end, Const(1)) for end in (stop, start)]))
        return containers.reverse(run, rising) if isinstance(rising, Seq) else rising
    if step == 1:
        return iteration.counting(
            run, start, stop if first == 0 else operators.binary(run, "sub", stop, start)
        )
    return iteration.samples(lambda index: Unknown(run.unknown().symbol, "int", least=1) if index else start)


@builtin("enumerate")
def _enumerate(run: Interpreter, call: Call) -> Value:
    source, start = iteration.own_iterator(run, call.args[0]), call.get(1, "start") or Const(0)
    if isinstance(source, iteration.Generator):
        return iteration.Generator(lambda consumer: source.drive(_counted(run, start, consumer)))
    seq = containers.copy_of(run, iteration.elements(run, source), "list")
    last = iteration.counting(run, start, seq.length).values[-1] if seq.gap else start
    certain = seq.gap[0] if seq.gap else len(seq.items)
    for index, (guard, item) in enumerate(seq.items):
        number: Value = operators.binary(run, "add", start, Const(index))
        if index >= certain:
            number = last if index == len(seq.items) - 1 and index else run.unknown("int")
        seq.items[index] = (guard, pack(number, item))
        certain = certain if guard is TRUE else min(certain, index + 1)
    return seq


def _counted(run: Interpreter, start: Value, consumer: Callable[[Value], None]) -> Callable[[Value], None]:
    counts = [start]

    def count(item: Value) -> None:
        number = counts.pop()
        counts.append(Unknown(run.unknown("int").symbol, "int", least=1, varying=run.steps))
        consumer(pack(number, item))

    return count


@builtin("zip", arity=0)
def _zip(run: Interpreter, call: Call) -> Value:
    seqs = [iteration.elements(run, value) for value in call.args]
    closed = [seq for seq in seqs if seq.gap is None]
    if not seqs:
        return run.unknown_here() if call.more_args else containers.new_list(run)
    lead = (
        min(closed, key=lambda seq: len(seq.items)) if closed else min(seqs, key=lambda seq: len(seq.items))
    )
    made = containers.copy_of(run, lead, "list")
    made.uniform = all(seq.uniform for seq in seqs)
    guards = [guard for guard, _ in lead.items]
    is_aligned = [seq.gap == lead.gap and [guard for guard, _ in seq.items] == guards for seq in seqs]
    for index, (guard, own) in enumerate(lead.items):
        at = index if lead.gap is None or index < lead.gap[0] else index - len(lead.items)
        row = containers.new_list(run, kind="tuple")
        for seq, aligned in zip(seqs, is_aligned, strict=True):
            row.items.append(
                (TRUE, own if seq is lead else seq.items[index][1] if aligned else _item(run, seq, at))
            )
        if call.more_args:
            row.open()
        made.items[index] = (guard, row)
    return made


def _item(run: Interpreter, seq: Seq, index: int) -> Value:
    return containers.item(run, seq, Const(index))


@builtin("reversed")
def _reversed(run: Interpreter, call: Call) -> Value:
    return containers.reverse(run, iteration.elements(run, call.args[0]))


@builtin("sorted")
def _sorted(run: Interpreter, call: Call) -> Value:
    made = containers.copy_of(run, iteration.elements(run, call.args[0]), "list")
    is_constant = not call.kwargs and all(isinstance(item, Const) for item in made.values)
    if is_constant and (ordered := texts.computed(run, "sorted", sorted, made)) is not None:
        return ordered
    made.gap = (0, len(made.items))
    return made


@builtin("map", arity=2)
def _map(run: Interpreter, call: Call) -> Value:
    made = containers.new_list(run)

    def body(row: Value) -> None:
        containers.append(
            run, made, calls.call_value(run, call.args[0], Call(iteration.elements(run, row).values))
        )

    loops.over(run, run.here, _zip(run, call.rest), body)
    return made


@builtin("filter", arity=2)
def _filter(run: Interpreter, call: Call) -> Value:
    made = containers.copy_of(run, iteration.elements(run, call.args[1]), "list")
    for index, (guard, item) in enumerate(made.items):
        verdict = item if is_none(call.args[0]) else calls.call_value(run, call.args[0], Call([item]))
        made.items[index] = (guard & operators.truth(run, verdict), item)
    made.length = None
    return one_shots.mark(run, made, call.args[1:2])


@builtin("sum")
def _sum(run: Interpreter, call: Call) -> Value:
    total = call.get(1, "start") or Const(0)
    seq = iteration.elements(run, call.args[0])
    first_new = next_serial()
    has_many = sum(guard is not TRUE for guard, _ in seq.items) > MAX_PARTIAL_SUMS
    for guard, item in seq.items:
        if has_many and isinstance(total, Tensor) and (term := _scalar_term(run, guard, item)):
            guard, item = TRUE, term
        add = partial(operators.binary, run, "add", total, item)
        total = run.branch(guard, add, partial(narrow, total, run.pc))
        total = _fused(run, total, first_new) if has_many else total
    if seq.gap and isinstance(total, Const):
        return run.unknown_here("float" if seq.items else "")
    return total


def _scalar_term(run: Interpreter, guard: Guard, item: Value) -> Tensor | None:
    """Turn a scalar that may be absent into one that is always there, but may pass no gradient back."""
    parts = options(item, guard & run.pc)
    if (
        guard is TRUE
        or not parts
        or not all(isinstance(part, Tensor) and not part.shape for _, part in parts)
    ):
        return None
    return widen([(there & UNSURE, part) for there, part in parts]).tensor


def _fused(run: Interpreter, total: Value, first_new: int) -> Value:
    """Partial sums as one tensor. The newest comes first, since it is made of the others."""
    parts = sorted(options(total, run.pc), key=lambda part: -getattr(part[1], "serial", 0))
    return join(fuse(parts, first_new)) if len(parts) > 1 else total

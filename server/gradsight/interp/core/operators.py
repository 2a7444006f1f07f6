"""Arithmetic, comparison and truth."""

from __future__ import annotations

import operator
from functools import reduce
from typing import Any

from gradsight.domain.choices import boolean, options
from gradsight.domain.guards import FALSE, TRUE, Guard, Origin
from gradsight.domain.shapes import ANY, broadcast
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    MISSING,
    Call,
    Choice,
    Class,
    Const,
    Dict,
    External,
    Instance,
    Native,
    Seq,
    Unknown,
    Value,
    integer,
    is_none,
    is_number,
    key_of,
)
from gradsight.interp import recording
from gradsight.interp.builtins import container_methods, containers, texts
from gradsight.interp.core import attributes, by_name, calls, imports, iteration, sight
from gradsight.interp.state import Interpreter

MAX_FILLED_NODES = 400  # of the guard that says whether a list or dict has items
MIRRORED = {"lt": "gt", "gt": "lt", "le": "ge", "ge": "le", "eq": "eq", "ne": "ne"}


def truth(run: Interpreter, value: Value) -> Guard:
    """The runs on which `value` is true."""
    if isinstance(value, Const):
        return TRUE if value.value else FALSE
    if isinstance(value, Choice):
        before, found = run.pc, FALSE
        for guard, option in value.options:
            if option is not MISSING and guard & before:
                run.pc = guard & before
                found |= guard & truth(run, option)
        run.pc = before
        return found
    if (converted := run.library.convert(run, "bool", value)) is not None:
        return truth(run, converted)
    if isinstance(value, Unknown):
        if value.offset or value.least is not None:
            return ~_compare_unknown("eq", value, 0)
        return value.symbol.is_truthy()
    if isinstance(value, External):
        return run.symbols.child(value.dotted).is_truthy()
    if isinstance(value, Instance) and (method := attributes.special(run, value, "__bool__")):
        return truth(run, calls.call_value(run, method, Call([])))
    container = containers.payload(value)
    if isinstance(container, (Seq, Dict)):
        seq = iteration.elements(run, container)
        unseen = run.symbols.child(("filled", container)).is_truthy() if seq.gap else FALSE
        return _has_items(run, seq) | unseen
    return TRUE


def _has_items(run: Interpreter, seq: Seq) -> Guard:
    """Unknown once it depends on too many conditions, since each further item may double the guard."""
    found = FALSE
    for guard, _ in seq.items:
        found |= guard
        if found.is_larger_than(MAX_FILLED_NODES):
            is_sure = any(run.pc.implies(there) for there, _ in seq.items)
            return TRUE if is_sure else run.symbols.child(found).is_truthy()
    return found


def unary(run: Interpreter, name: str, operand: Value) -> Value:
    def apply(value: Value) -> Value:
        if (result := run.library.operator(run, name, [value], False)) is not None:
            return result
        if isinstance(value, Unknown):
            symbol = value.symbol.child((name, value.offset))
            result = Unknown(symbol, value.kind, cut=value.cut, is_setting=value.is_setting)
        else:
            result = _fold(run, name, value) or run.unknown_here()
        if run.watched:
            recording.note_arithmetic(run, name, (value,), result)
        return result

    return sight.note(run, run.each(operand, apply), [operand])


def binary(run: Interpreter, name: str, left: Value, right: Value, in_place: bool = False) -> Value:
    if type(left) is not Choice and type(right) is not Choice:
        result = _binary(run, name, left, right, in_place)
    else:
        result = run.spread([left, right], lambda pair: _binary(run, name, pair[0], pair[1], in_place))
    return sight.note(run, result, (left, right)) if run.watched else result


def _pass_of(value: Value) -> int:
    return value.varying if type(value) is Const or type(value) is Unknown else 0


def _binary(run: Interpreter, name: str, left: Value, right: Value, in_place: bool) -> Value:
    varying = max(_pass_of(left), _pass_of(right))
    if name == "mod" and _pass_of(left):
        symbol = run.symbols.child(("mod", varying, key_of(left), key_of(right)))
        symbol.origin, symbol.whole, symbol.least = Origin.PERIODIC, True, 0
        return Unknown(symbol, "int")
    if name == "mod":
        texts.read_interpolated(run, left, right)
    if name in ("add", "mod") and (text := texts.arithmetic(run, name, left, right)) is not None:
        return text
    if type(left) is Const and (folded := _fold(run, name, left, right)) is not None:
        if isinstance(folded, Const):
            folded.varying = varying
            run.trace.formulas[folded] = (name, left, right)
        if run.watched:
            recording.note_arithmetic(run, name, (left, right), folded)
        return folded
    if in_place and run.watched:
        recording.note_overwrite(run, left)
    if (result := run.library.operator(run, name, [left, right], in_place)) is not None:
        return result
    if not (isinstance(left, (Const, Unknown)) and isinstance(right, (Const, Unknown))):
        if (result := _overloaded(run, name, left, right, in_place)) is not None:
            return result
        if (result := _on_containers(run, name, left, right, in_place)) is not None:
            return result
        operands = [containers.copy_of(run, v, "tuple") if isinstance(v, Seq) else v for v in (left, right)]
        return run.library.call_unknown(run, External(f"operator.{name}"), Call(operands))
    result = _symbolic(run, name, left, right, varying)
    run.trace.formulas[result] = (name, left, right)
    if run.watched:
        recording.note_arithmetic(run, name, (left, right), result)
    return result


def _fold(run: Interpreter, name: str, *operands: Value) -> Value | None:
    values: list[Any] = []
    for operand in operands:
        if type(operand) is not Const:
            return None
        values.append(operand.value)
    has_text = isinstance(values[0], (str, bytes)) or isinstance(values[-1], (str, bytes))
    grows_fast = name in ("pow", "lshift") and isinstance(values[-1], int) and abs(values[-1]) > 64
    if grows_fast or (has_text and name not in ("add", *MIRRORED)):
        return run.unknown_here("str" if has_text else "float")
    try:
        result = getattr(operator, name)(*values)
    except (ArithmeticError, TypeError, ValueError):
        return run.unknown_here()
    return container_methods.lift(run, result)


def _overloaded(run: Interpreter, name: str, left: Value, right: Value, in_place: bool) -> Value | None:
    name = name.rstrip("_")
    ways = [(left, f"__i{name}__", right)] if in_place else []
    for owner, special, other in [*ways, (left, f"__{name}__", right), (right, f"__r{name}__", left)]:
        if isinstance(owner, Instance) and (method := attributes.special(run, owner, special)):
            return calls.call_value(run, method, Call([other]))
    return None


def _on_containers(run: Interpreter, name: str, left: Value, right: Value, in_place: bool) -> Value | None:
    first, second = containers.payload(left), containers.payload(right)
    if name == "add" and isinstance(first, Seq) and (in_place or isinstance(second, (Seq, Unknown))):
        mutates = in_place and first.kind == "list"
        if not mutates and isinstance(second, Unknown) and second.kind == "array":
            return None
        total = first if mutates else containers.copy_of(run, first, first.kind)
        more = iteration.elements(run, second)
        for value in more.values if mutates else ():
            containers.note_append(run, total, value)
        containers.extend(run, total, more)
        return left if mutates else total
    if name == "add" and isinstance(first, Unknown) and isinstance(second, Seq) and first.kind != "array":
        total = containers.copy_of(run, iteration.elements(run, first), second.kind)
        containers.extend(run, total, second)
        return total
    if name == "mul" and isinstance(second, Seq):
        first, second = second, first
    if name == "mul" and isinstance(first, Seq) and isinstance(second, (Const, Unknown)):
        times = integer(second)
        exact = times is not None and times * len(first.items) <= iteration.MAX_LISTED
        total = containers.new_list(run, kind=first.kind)
        for _ in range(min(times or 0, iteration.MAX_LISTED) if exact else 2):
            containers.extend(run, total, first)
        if not exact:
            total.gap = (len(first.items), len(first.items))
            total.length = second if len(first.items) == 1 else None
        return total
    if name == "or_" and isinstance(first, Dict) and isinstance(second, Dict):
        merged = first if in_place else containers.new_dict(run)
        containers.update(run, merged, first)
        containers.update(run, merged, second)
        return merged
    return None


def _symbolic(
    run: Interpreter, name: str, left: Const | Unknown, right: Const | Unknown, varying: int
) -> Value:
    if name == "add" and isinstance(left, Const) and is_number(left):
        left, right = right, left
    unknowns = [value for value in (left, right) if isinstance(value, Unknown)]
    kinds = {_kind_of(left), _kind_of(right)}
    kind = "str" if "str" in kinds else "array" if "array" in kinds else ""
    if kinds <= {"int", "float", "bool"}:
        kind = "float" if "float" in kinds or name == "truediv" else "int"
    shift = integer(right) if name in ("add", "sub") else None
    if shift is not None and isinstance(left, Unknown):
        shift = shift if name == "add" else -shift
        least = None if left.least is None else left.least + shift
        result = Unknown(left.symbol, kind, left.offset + shift, least)
    else:
        key = (name, key_of(left), key_of(right))
        default = _fold(run, name, _default(left), _default(right))
        symbol = unknowns[0].symbol
        result = Unknown(
            symbol.derived(key, default.value) if isinstance(default, Const) else symbol.child(key)
        )
        result.kind = kind
        result.symbol.whole = kind == "int"
        if name == "mul":
            result.symbol.many = unknowns[0].symbol.many or unknowns[-1].symbol.many
    run.library.note_arithmetic(name, left, right, result)
    result.varying = varying
    result.cut = unknowns[0].cut or unknowns[-1].cut
    result.from_caller = unknowns[0].from_caller or unknowns[-1].from_caller
    result.shape, result.is_setting = ANY, True
    if sized := [value for value in unknowns if not value.is_number]:
        result.shape = ANY if name == "matmul" else reduce(broadcast, [value.shape for value in sized])
        result.is_data = sized[0].is_data and sized[-1].is_data
        result.is_setting = sized[0].is_setting and sized[-1].is_setting
    return result


def _kind_of(value: Const | Unknown) -> str:
    return value.kind if isinstance(value, Unknown) else type(value.value).__name__


def _default(value: Const | Unknown) -> Value:
    if isinstance(value, Unknown) and isinstance(value.symbol.default, (int, float)):
        return Const(value.symbol.default + value.offset)
    return value


def compare(run: Interpreter, name: str, left: Value, right: Value) -> Value:
    if type(left) is Choice or type(right) is Choice:
        return run.spread([left, right], lambda pair: compare(run, name, *pair))
    if name in ("is", "is not"):
        holds = _same(run, left, right)
    elif name in ("in", "not in"):
        holds = _contains(run, right, left)
    elif (result := run.library.operator(run, name, [left, right], False)) is not None:
        return result
    else:
        holds = _relation(run, name, left, right)
    return boolean(~holds if "not" in name else holds)


def _same(run: Interpreter, left: Value, right: Value) -> Guard:
    if isinstance(left, Const) and isinstance(right, Const):
        return TRUE if type(left.value) is type(right.value) and left.value == right.value else FALSE
    if left is right or isinstance(left, (Unknown, External)) or isinstance(right, (Unknown, External)):
        return _relation(run, "eq", left, right)
    return FALSE


def _relation(run: Interpreter, name: str, left: Value, right: Value) -> Guard:
    if name == "ne":
        return ~_relation(run, "eq", left, right)
    for owner, other in ((left, right), (right, left)) if name == "eq" else ():
        if isinstance(owner, Instance) and isinstance(equal := owner.cls.find("__eq__"), Native):
            if not isinstance(other, Unknown):
                return truth(run, calls.call_value(run, equal, Call([owner, other])))
    if isinstance(right, Unknown) and not isinstance(left, Unknown):
        return _relation(run, MIRRORED[name], right, left)
    if isinstance(left, Const) and isinstance(right, Const):
        if name == "eq" and _skipped_past(left, right):
            return run.unknown_here(key=left.varying).symbol.is_truthy()
        return truth(run, _fold(run, name, left, right) or run.unknown_here())
    if isinstance(left, Unknown) and isinstance(right, Const):
        return _compare_unknown(name, left, right.value)
    if isinstance(left, Unknown) and isinstance(right, Unknown) and left.symbol is right.symbol:
        return TRUE if getattr(operator, name)(left.offset, right.offset) else FALSE
    if isinstance(left, Unknown):
        if name in ("le", "ge"):
            return ~_relation(run, "gt" if name == "le" else "lt", left, right)
        return left.symbol.child((name, left.offset, key_of(right))).is_truthy()
    if name == "eq" and (decided := _equal_objects(run, left, right)) is not None:
        return decided
    return run.symbols.child((name, key_of(left), key_of(right))).is_truthy()


def _skipped_past(counter: Const, wanted: Const) -> bool:
    """Whether a skipped pass of a loop would have made the counter equal `wanted`."""
    return bool(counter.varying) and type(wanted.value) is int and 1 < wanted.value < counter.value


def _equal_objects(run: Interpreter, left: Value, right: Value) -> Guard | None:
    if left is right or key_of(left) == key_of(right):
        return TRUE
    if isinstance(left, Seq) and isinstance(right, Seq):
        left, right = containers.present(run, left), containers.present(run, right)
        if left.gap or right.gap or any(guard is not TRUE for guard, _ in left.items + right.items):
            return None
        if len(left.items) != len(right.items):
            return FALSE
        pairs = list(zip(left.values, right.values, strict=True))
        if not all(isinstance(part, (Const, Unknown)) for pair in pairs for part in pair):
            return None
        return ~any_of(~_relation(run, "eq", *pair) for pair in pairs)
    if is_none(left) or is_none(right):
        return FALSE
    for one, other in ((left, right), (right, left)):
        if isinstance(one, Instance) and isinstance(one.payload, Dict) and isinstance(other, Const):
            if not one.cls.opaque and not one.cls.find("__eq__"):
                return FALSE  # a section of a config is no text or number
    if any(isinstance(value, (Instance, External)) for value in (left, right)):
        return None
    return FALSE if type(left) is not type(right) or isinstance(left, Class) else None


def _compare_unknown(name: str, value: Unknown, other: object) -> Guard:
    if other is None:
        return FALSE if value.kind or value.offset else value.symbol.is_none()
    if isinstance(other, bool) or not isinstance(other, (int, float)) or other != other:
        if name == "eq":
            return value.symbol.equals(other)
        return value.symbol.child((name, other)).is_truthy()
    if value.least is not None and value.least > other:
        return TRUE if name in ("gt", "ge") else FALSE
    bound = other - value.offset
    if name == "eq":
        return value.symbol.equals(bound)
    above = value.symbol.exceeds(bound, or_equal=name in ("ge", "lt"))
    return above if name in ("gt", "ge") else ~above


def _contains(run: Interpreter, container: Value, wanted: Value) -> Guard:
    if isinstance(container, Instance) and (method := attributes.special(run, container, "__contains__")):
        return truth(run, calls.call_value(run, method, Call([wanted])))
    if isinstance(container, imports.Names):
        return by_name.has_attribute(run, container.module, wanted)
    container = containers.payload(container)
    if isinstance(container, Dict):
        return containers.has_key(run, container, wanted)
    if isinstance(container, Const) and isinstance(wanted, Const):
        return TRUE if str(wanted.value) in str(container.value) else FALSE
    if isinstance(container, Seq) and container.gap is None and not isinstance(wanted, Tensor):
        return any_of(
            guard & narrowed & _relation(run, "eq", wanted, option)
            for guard, item in container.items
            for narrowed, option in options(item)
        )
    if isinstance(container, Unknown) and isinstance(text := container.symbol.default, str):
        if isinstance(wanted, Const):
            return container.symbol.derived(("in", wanted.value), str(wanted.value) in text).is_truthy()
    return run.symbols.child(("in", key_of(container), key_of(wanted))).is_truthy()

"""Sizes that are known up to a factor, such as `2 * hidden`, or `512 * h * w` for unknown `h` and `w`."""

from __future__ import annotations

import math
from collections.abc import Sequence

from gradsight.domain import shapes
from gradsight.domain.guards import Origin
from gradsight.domain.shapes import Dim
from gradsight.domain.symbols import Symbol
from gradsight.domain.values import Unknown, Value, integer

MAX_FORMULA = 80
_SIGNS = {"add": "+", "sub": "-", "mul": "*", "floordiv": "//"}


def factored(dim: Dim) -> tuple[Symbol | None, int]:
    """`2 * hidden` as `(hidden, 2)`. A unit of None means some unknown multiple of the factor."""
    if isinstance(dim, Symbol):
        return dim.multiple or (dim, 1)
    return None, dim if isinstance(dim, int) else 1


def note_formula(value: Value) -> str:
    """Spell a constant, an option, an argument or its attribute. Other values may vary, and give ""."""
    if not isinstance(value, Unknown):
        return "" if (number := integer(value)) is None else str(number)
    symbol = value.symbol
    if not symbol.formula and not value.varying:
        if isinstance(value.owner, Unknown) and value.from_caller and (owner := note_formula(value.owner)):
            symbol.formula = f"{owner}.{value.name}"
        elif symbol.name.lstrip("-").replace("-", "_").isidentifier() and (
            value.from_caller or symbol.has_default
        ):
            symbol.formula = symbol.name.lstrip("-").replace("-", "_")
    return f"({symbol.formula} + {value.offset})" if symbol.formula and value.offset else symbol.formula


def note_arithmetic(name: str, left: Value, right: Value, result: Unknown) -> None:
    if name not in _SIGNS or any(isinstance(v, Unknown) and v.symbol is result.symbol for v in (left, right)):
        return
    parts = note_formula(left), note_formula(right)
    if all(parts) and len(text := f"({parts[0]} {_SIGNS[name]} {parts[1]})") < MAX_FORMULA:
        result.symbol.formula = text
    for size, times in ((left, integer(right)), (right, integer(left))) if name == "mul" else ():
        if isinstance(size, Unknown) and not size.offset and size.kind != "float" and times and times > 0:
            unit, factor = factored(size.symbol)
            result.symbol.multiple = unit, factor * times


def is_steady(dim: Dim) -> bool:
    return isinstance(dim, Symbol) and (bool(dim.formula) or dim.is_batch_size)


def default_of(dim: Dim) -> int | None:
    """The size while all options have their defaults."""
    if isinstance(dim, Symbol):
        return dim.default if dim.origin is Origin.OPTION and type(dim.default) is int else None
    return dim if isinstance(dim, int) else None


def shifted(size: Symbol, offset: int) -> Dim:
    """A size such as `seq_len + 1`, if it follows from an option."""
    base, offset = (size.shift[0], size.shift[1] + offset) if size.shift else (size, offset)
    if (default := default_of(base)) is None or min(default, default + offset) < 2:
        return None
    if not offset:
        return base
    found = base.derived(("shifted", offset), default + offset)
    found.shift, found.whole = (base, offset), True
    found.formula = base.formula and f"({base.formula} {'+' if offset > 0 else '-'} {abs(offset)})"
    return found


def _size(root: Symbol, parts: Sequence[Dim], unit: Symbol | None, factor: int, default: int | None) -> Dim:
    if factor == 1 and (unit is not None or default is None):
        return unit
    name = next((dim.name for dim in parts if isinstance(dim, Symbol) and dim.has_default), "")
    size = root.child(("multiple", unit, factor, default, name))
    size.multiple, size.many = (unit, factor), factor > 1
    if default is not None:
        size.name, size.origin, size.default = name, Origin.OPTION, default
    return size


def _defaults(dims: Sequence[Dim]) -> list[int]:
    found = [default for dim in dims if (default := default_of(dim)) is not None]
    return found if len(found) == len(dims) else []


def product(root: Symbol, dims: Sequence[Dim]) -> Dim:
    """The product of sizes. Results are cached under `root`, so equal products are the same symbol."""
    if (count := shapes.count(tuple(dims))) is not None:
        return count
    if len(others := [dim for dim in dims if dim != 1]) == 1 and isinstance(others[0], Symbol):
        return others[0]
    units = [factored(dim)[0] for dim in dims if not isinstance(dim, int)]
    factor, defaults = math.prod(factored(dim)[1] for dim in dims), _defaults(dims)
    unit = units[0] if len(units) == 1 else None
    return _size(root, dims, unit, factor, math.prod(defaults) if defaults else None) if factor > 0 else None


def total(root: Symbol, dims: Sequence[Dim]) -> Dim:
    if all(isinstance(dim, int) for dim in dims):
        return sum(_defaults(dims))
    units, defaults = {factored(dim)[0] for dim in dims}, _defaults(dims)
    unit = units.pop() if len(units) == 1 else None
    factor = sum(factored(dim)[1] for dim in dims) if unit is not None else 1
    return _size(root, dims, unit, factor, sum(defaults) if defaults else None)


def differ(left: Dim, right: Dim) -> bool:
    """Whether two sizes are unequal, whatever the unknowns are."""
    if isinstance(left, int) and isinstance(right, int):
        return left != right and min(left, right) >= 0
    if isinstance(right, int):
        left, right = right, left
    unit, factor = factored(right)
    if isinstance(left, int):
        return (left > 0 and bool(left % factor)) or (left == 1 and shapes.is_surely_many(right))
    return is_steady(unit) and factored(left)[0] is unit and factored(left)[1] != factor


def describe(dim: Dim) -> str:
    if isinstance(dim, int):
        return str(dim)
    unit, factor = factored(dim)
    if unit is None or not is_steady(unit):
        return f"{factor} * ?" if factor > 1 else "?"
    name = unit.formula or unit.name
    return f"{factor} * {name}" if factor > 1 else name


def render(shape: shapes.Shape) -> str:
    parts = [
        describe(dim) if isinstance(dim, Symbol) else shapes.render((dim,)).strip("(,)") for dim in shape
    ]
    return f"({', '.join(parts)}{',' if shapes.rank(shape) == 1 else ''})"

"""Which loops a schedule's length counts: `epochs * len(loader)` counts both the epochs and the batches."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from gradsight.domain.choices import options
from gradsight.domain.trace import LoopPass, Trace
from gradsight.domain.values import Const, Seq, Unknown, Value, integer, key_of

MAX_DEPTH = 6  # levels of a formula that are followed


class Unit(NamedTuple):
    """A schedule's length, as a product of loop bounds."""

    loops: frozenset[int] = frozenset()  # the depths of the loops whose bounds are factors
    has_rest: bool = False  # it has a further factor, which may be above one
    is_exact: bool = True  # nothing was added, taken off or divided
    is_traced: bool = False  # a factor is the very value that bounds a loop, and not just an equal number


_OTHER = Unit(has_rest=True)


class Lengths:
    """Relates lengths to one nest of loops, which is given outermost first."""

    def __init__(self, trace: Trace, loops: Sequence[LoopPass]) -> None:
        self.formulas = trace.formulas
        self.counts = [trace.loop_lengths.get(each.number, ()) for each in loops]
        self.bounds = [[end for count in counts for end in self._ends(count)] for counts in self.counts]

    def _ends(self, count: Value, depth: int = 0) -> Iterator[Value]:
        """The count itself and, for a resumed loop that runs `end - start` times, also `end`."""
        for _, option in options(count):
            yield option
            name, left, _ = self.formulas.get(option, ("", option, option))
            if name in ("add", "sub") and depth < MAX_DEPTH:
                yield from self._ends(left, depth + 1)

    def unit(self, lengths: Mapping[str, Value]) -> Unit | None:
        """The loops that the scheduler's length arguments count. None if that cannot be told."""
        if "total_steps" not in lengths and {"epochs", "steps_per_epoch"} <= lengths.keys():
            return _product(self._of(lengths["epochs"]), self._of(lengths["steps_per_epoch"]))
        given = next((v for name, v in lengths.items() if name not in ("epochs", "steps_per_epoch")), None)
        return self._of(given) if given else None

    def _of(self, value: Value, depth: int = 0) -> Unit | None:
        parts = [option for _, option in options(value)]
        if len(parts) == 1 and isinstance(parts[0], Seq) and parts[0].items:
            parts = parts[0].values  # a list of milestones
        units = {self._of_one(part, depth) for part in parts}
        if None in units or len({(unit.loops, unit.has_rest) for unit in units if unit}) != 1:
            return None
        return min(filter(None, units), key=lambda unit: (unit.is_exact, unit.is_traced))

    def _of_one(self, value: Value, depth: int) -> Unit | None:
        if own := [
            index for index, bounds in enumerate(self.bounds) if any(_is_same(value, b) for b in bounds)
        ]:
            is_exact = any(key_of(value) == key_of(count) for count in self.counts[own[0]])
            return Unit(frozenset(own), False, is_exact, True) if len(own) == 1 else None
        if value in self.formulas and depth < MAX_DEPTH:
            name, left, right = self.formulas[value]
            computed = self._of_formula(name, left, right, depth + 1)
            if computed is None or computed.loops:
                return computed
        size = integer(value) or 0
        if equal := [
            index for index, counts in enumerate(self.counts) if size > 1 and size in map(integer, counts)
        ]:
            return Unit(frozenset(equal)) if len(equal) == 1 else None
        number = (
            value.value if isinstance(value, Const) else getattr(getattr(value, "symbol", None), "default", 2)
        )
        if isinstance(number, float | int) and 0 < number <= 1 and (isinstance(value, Const) or number < 1):
            return Unit(is_exact=number == 1)
        return _OTHER

    def _of_formula(self, name: str, left: Value, right: Value, depth: int) -> Unit | None:
        first = self._of(left, depth)
        if name in ("int", "float", "ceil", "floor"):
            return first
        second = self._of(right, depth)
        if first is None or second is None:
            return None
        if name == "mul":
            return _product(first, second)
        if name == "add" and not first.loops:
            first, second, right = second, first, left
        if name == "sub" or (name in ("floordiv", "truediv") and not second.loops):
            return first._replace(is_exact=False)
        if name == "add":
            # A sum with an unknown may be of any size.
            is_small = isinstance(right, Const) or second.loops == first.loops
            return first._replace(is_exact=False, has_rest=first.has_rest or not is_small)
        return None if first.loops or second.loops else _OTHER


def _product(first: Unit | None, second: Unit | None) -> Unit | None:
    if first is None or second is None or first.loops & second.loops:
        return None
    return Unit(
        first.loops | second.loops,
        first.has_rest or second.has_rest,
        first.is_exact and second.is_exact,
        first.is_traced or second.is_traced,
    )


def _is_same(value: Value, bound: Value) -> bool:
    if isinstance(value, Unknown) and isinstance(bound, Unknown):
        return value.symbol is bound.symbol
    return value is bound and (integer(value) or 0) > 1

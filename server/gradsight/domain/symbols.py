"""Symbols: values that the analysis cannot know but can recognise, so that tests of them correlate."""

from __future__ import annotations

import operator
from collections.abc import Hashable
from dataclasses import dataclass, field
from itertools import count, islice

from gradsight.domain.guards import FALSE, TRUE, Guard, Logic, Origin

NO_DEFAULT = object()
MAX_RELATED_TESTS = 64  # relating a test to all earlier ones is costly, so later tests stay independent
next_serial = count().__next__  # orders symbols, storages, nodes and tensors by age
_NUMBER = (int, float)


@dataclass(eq=False, slots=True)
class Symbol:
    logic: Logic
    name: str = ""
    origin: Origin = Origin.OPAQUE
    default: object = NO_DEFAULT
    is_stuck: bool = False  # an option that no command line moves from its default
    whole: bool = False  # an integer
    many: bool = False  # as a size, it is above one in ordinary use
    is_batch_size: bool = False  # of a DataLoader's batches
    least: float | None = None
    formula: str = ""  # for a size that never changes: its spelling, such as "(hidden * 2)"
    multiple: tuple[Symbol | None, int] | None = None  # for a size: (unit, factor), see `multiples.py`
    shift: tuple[Symbol, int] | None = None  # for a size: (base, offset), as in `seq_len + 1`
    serial: int = field(default_factory=next_serial)
    # Most symbols get neither, and two empty tables would double their size.
    _children: dict[Hashable, Symbol] | None = None
    _tests: dict[Hashable, Guard] | None = None

    @property
    def children(self) -> dict[Hashable, Symbol]:
        if self._children is None:
            self._children = {}
        return self._children

    @property
    def tests(self) -> dict[Hashable, Guard]:
        if self._tests is None:
            self._tests = {}
        return self._tests

    def child(self, key: Hashable) -> Symbol:
        """The symbol for the result of the operation `key` on this one. It is the same each time."""
        found = (children := self._children or self.children).get(key)
        if found is None:
            found = children[key] = Symbol(self.logic)
        return found

    def derived(self, key: Hashable, default: object) -> Symbol:
        """A child that is an option too, because its default follows from this one's."""
        child = self.child(key)
        child.name, child.origin, child.default = self.name, self.origin, default
        return child

    @property
    def has_default(self) -> bool:
        return self.default is not NO_DEFAULT

    def is_none(self) -> Guard:
        if self.whole or (self.has_default and self.default is not None):
            return FALSE
        return self._test("none", self.default is None)

    def is_truthy(self) -> Guard:
        if self.whole or type(self.default) in _NUMBER:
            return ~self.equals(0)
        return ~self.is_none() & self._test("truthy", self.has_default and bool(self.default))

    def equals(self, constant: object) -> Guard:
        if constant is None:
            return self.is_none()
        if isinstance(constant, bool) or (type(self.default) is bool and constant in (0, 1)):
            return self.is_truthy() if constant else ~self.is_truthy() & ~self.is_none()
        if isinstance(constant, _NUMBER):
            return self.exceeds(constant, or_equal=True) & ~self.exceeds(constant)
        key = ("equals", constant)
        if key not in self.tests:
            guard = self.is_truthy() if constant else ~self.is_truthy()
            for other, taken in list(islice(self.tests.items(), MAX_RELATED_TESTS)):
                if isinstance(other, tuple) and other[0] == "equals":
                    guard &= ~taken
            self.tests[key] = guard & self._variable(self.default == constant)
        return self.tests[key]

    def exceeds(self, bound: float, or_equal: bool = False) -> Guard:
        """Each new threshold is placed between its neighbours, so `n > 2` implies `n > 1`."""
        if or_equal and isinstance(bound, int) and (self.whole or type(self.default) is not float):
            bound, or_equal = bound - 1, False
        passes = operator.ge if or_equal else operator.gt
        if self.least is not None and passes(self.least, bound):
            return TRUE
        key = ("exceeds", bound, not or_equal)
        if key not in self.tests:
            known = sorted(
                k for k in islice(self.tests, MAX_RELATED_TESTS) if isinstance(k, tuple) and k[0] == "exceeds"
            )
            lower = next((self.tests[k] for k in reversed(known) if k < key), TRUE)
            higher = next((self.tests[k] for k in known if k > key), FALSE)
            by_default = isinstance(self.default, _NUMBER) and passes(self.default, bound)
            self.tests[key] = higher | (lower & self._variable(by_default))
        return self.tests[key]

    def _test(self, key: str, by_default: bool) -> Guard:
        if key not in (tests := self.tests):
            tests[key] = self._variable(by_default)
        return tests[key]

    def _variable(self, by_default: bool) -> Guard:
        if self.has_default and self.origin is Origin.OPTION and self.logic.keeps_default(self.name):
            return TRUE if by_default else FALSE
        guard = self.logic.variable(by_default if self.has_default else None)
        self.logic.origins[guard.rank] = self.origin
        if self.has_default:
            self.logic.names[guard.rank] = self.name
        if self.is_stuck:
            self.logic.stuck.add(guard.rank)
        return guard

"""Fingerprints: everything that a call can read from its inputs, without the identities of the objects.

Each object is replaced by the order in which it was found. Two calls with the same fingerprint do the same
thing, each to its own objects.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import fields
from enum import Enum
from functools import cache
from operator import attrgetter
from types import FunctionType, NoneType
from typing import Any

from gradsight.domain.blind_spots import BlindSpot
from gradsight.domain.guards import FALSE, Guard
from gradsight.domain.symbols import Symbol
from gradsight.domain.tape import edges_to, formula_of
from gradsight.domain.tensors import Cut, Domain, Loss, Tensor
from gradsight.domain.values import (
    Bound,
    Choice,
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
    Unknown,
    Value,
)
from gradsight.syntax.files import Site

MAX_OBJECTS = 20_000

# Types that a fingerprint holds as they are: they are immutable, or only their identity matters.
ATOMS = frozenset(
    {NoneType, bool, int, float, str, FunctionType, Guard, type(FALSE), Site, BlindSpot, Cut, Domain, Loss}
    | {Value, Native, External, Symbol}
)
_OBJECTS = frozenset(
    {Tensor, Function, Class, Unknown, Choice, Seq, Dict, Slice, Bound, Descriptor, Instance}
)
_LINK = object()
# Fields left out of a fingerprint, since only hover, a loop's widening or a backward reads them.
_UNREAD = {"blind_spot", "returned", "made", "serial", "has_gradient", "gradient", "is_differentiated"}
_UNREAD |= {"making", "lineage", "formula"}
_TENSOR_LINKS = {"node", "storage", "base", "seen_version", "piece", "terms", "negated", "detached_from"}


class Unreadable(Exception):
    """The values hold something that no fingerprint covers."""


@cache
def _reader(kind: type) -> Callable[[object], tuple[object, ...]]:
    left_out = _UNREAD | _TENSOR_LINKS if kind is Tensor else _UNREAD
    return reader_of([field.name for field in fields(kind) if field.name not in left_out])


def reader_of(names: Sequence[str]) -> Callable[[object], tuple[object, ...]]:
    """Like `attrgetter`, but it gives a tuple for one name too."""
    return attrgetter(*names) if len(names) > 1 else lambda value: (getattr(value, names[0]),)


class Fingerprint:
    def __init__(self, roots: Iterable[object]) -> None:
        self.marks: list[object] = []  # the objects' contents, with `_LINK` for each reference to an object
        self.links: list[int] = []  # for each reference, the index of its target in `objects`
        self.objects: list[Any] = []
        self._positions: dict[int, int] = {}  # index in `objects`, by `id`
        self._read: set[object] = set()  # objects whose contents are already marked or queued
        self._todo: list[Any] = []
        self._add(roots)
        while self._todo:
            if len(self.objects) > MAX_OBJECTS:
                raise Unreadable
            self._expand(self._todo.pop())

    def matches(self, other: Fingerprint) -> bool:
        return self.links == other.links and self.marks == other.marks

    def _link(self, value: object) -> None:
        count = len(self.objects)
        self.links.append(position := self._positions.setdefault(id(value), count))
        if position == count:
            self.objects.append(value)

    def _add(self, values: Iterable[Any]) -> None:
        mark = self.marks.append
        for value in values:
            kind = type(value)
            if kind in ATOMS:
                mark(value)
            elif kind is Const:
                mark((type(value.value), value.value, bool(value.varying), value.counts_elements))
            elif kind in _OBJECTS:
                mark(_LINK)
                self._link(value)
                if value not in self._read:
                    self._read.add(value)
                    self._todo.append(value)
            elif kind is dict:
                mark(tuple(value))
                self._add(value.values())
            elif isinstance(value, (list, tuple)):
                mark((kind, len(value)))
                self._add(value)
            elif isinstance(value, Enum):
                mark(value)
            else:
                raise Unreadable

    def _expand(self, value: Any) -> None:
        kind: type = type(value)
        if kind is Tensor:
            self._expand_tensor(value)
        elif kind is Function:
            self.marks.append(value)
            self._add([value.attributes])
        elif kind is Class:
            self.marks.append(value)
            shared = (part for base in value.order if base.site for part in base.attributes.values())
            self._add([[part for part in shared if type(part) is not Function]])
        else:
            self.marks.append(kind)
            self._add(_reader(kind)(value))

    def _expand_tensor(self, tensor: Tensor) -> None:
        if tensor.node is None or tensor.base is not None:
            edges_to(tensor, tensor.grad)  # as any use would, give a leaf its node and update a view's
        storage, node = tensor.storage, tensor.node
        is_stale = tensor.base is not None and tensor.seen_version != len(storage.writes)
        self.marks += _reader(Tensor)(tensor), tensor.is_leaf, is_stale, bool(node and node.edges)
        self.marks += len(tensor.terms), storage.gradient_of, storage.data_of
        self._add([tensor.base])
        # Operations only refer to these and never read their contents, so a link is enough.
        linked = storage, node, formula_of(tensor), tensor.piece, tensor.detached_from, tensor.lineage
        for part in (*linked, *tensor.terms):
            self.marks.append(part is None)
            if part is not None:
                self._link(part)

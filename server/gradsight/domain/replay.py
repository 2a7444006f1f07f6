"""Replaying a call: copy its results and its part of the tape, and attach them to another call's inputs."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields, is_dataclass
from enum import Enum
from functools import cache, partial
from itertools import islice, repeat
from typing import Any

from gradsight.domain.events import Write
from gradsight.domain.fingerprints import ATOMS, Unreadable, reader_of
from gradsight.domain.guards import Logic
from gradsight.domain.lineage import Lineage
from gradsight.domain.symbols import Symbol, next_serial
from gradsight.domain.tensors import Node, Saved, Snapshot, Storage, Tensor
from gradsight.domain.trace import Entry, LoopPass
from gradsight.domain.values import Class, Const, Function, Unknown

_SHARED = (ATOMS - {Symbol}) | {Const, Class, Entry, Logic}
_AGES: dict[type, str] = dict.fromkeys((Tensor, Storage, Symbol), "serial")
_AGES |= dict.fromkeys((Node, Saved, Write, Lineage), "order")


@cache
def _layout(kind: type) -> tuple[tuple[str, ...], Callable[[object], tuple[object, ...]]]:
    """The names of a dataclass's fields, and a function that reads them all."""
    names = tuple(field.name for field in fields(kind))
    return names, reader_of(names)


def _exhaust(calls: Iterator[object]) -> None:
    deque(calls, maxlen=0)


class Template:
    """A recipe for copying a call's outcome. Each object and each field value in it has a numbered slot.

    `given` are the call's inputs, and `made` the serial numbers of the objects that it created. `versions`
    has the write count of each input storage, by `id`. A copy's versions are relative to the write counts of
    its own inputs.
    """

    def __init__(self, value: object, given: Sequence[object], versions: Mapping[int, int], made: range):
        self._made, self._given = made, len(given)
        self._constants: list[Any] = [None] * len(given)  # by slot; None where each copy has its own value
        self._objects: list[tuple[int, type]] = []
        self._serials: list[tuple[int, int]] = []
        self._counts: list[tuple[int, int, int]] = []  # versions: (slot, the storage's slot, writes to add)
        self._containers: list[tuple[int, Callable[[Iterable[Any]], object], list[int]]] = []  # inner first
        # With the next two lists, the steps `setattr(owner, field, part)`.
        self._owners: list[int] = []
        self._fields: list[str] = []
        self._parts: list[int] = []
        self._saves: list[int] = []  # slots of the `Saved` records to add to the inputs' storages

        self._slots = {id(each): slot for slot, each in enumerate(given)}
        self._own = set(range(len(given)))
        self._versions = versions
        # Objects whose fields are still to be added. A graph may be too deep for recursion.
        self._todo: list[Any] = []
        self._root = self._add(value)
        while self._todo:
            self._add_fields(self._todo.pop())
        del self._slots, self._own, self._versions

    def build(self, given: Sequence[object]) -> Any:
        shift = next_serial() - self._made.start
        _exhaust(islice(iter(next_serial, None), len(self._made)))
        table: list[Any] = [*given, *self._constants[self._given :]]
        at = table.__getitem__
        for slot, kind in self._objects:
            table[slot] = object.__new__(kind)
        for slot, serial in self._serials:
            table[slot] = serial + shift
        for slot, storage, more in self._counts:
            table[slot] = len(table[storage].writes) + more
        for slot, make, parts in self._containers:
            table[slot] = make(map(at, parts))
        _exhaust(map(setattr, map(at, self._owners), self._fields, map(at, self._parts)))
        for saved in map(at, self._saves):
            saved.storage.saves.append(saved)
        return table[self._root]

    def _own_slot(self) -> int:
        self._own.add(slot := len(self._constants))
        self._constants.append(None)
        return slot

    def _shared_slot(self, value: object) -> int:
        self._constants.append(value)
        return len(self._constants) - 1

    def _add_all(self, values: Iterable[object]) -> list[int]:
        known = self._slots.get
        return [self._add(value) if (slot := known(id(value))) is None else slot for value in values]

    def _add(self, value: Any) -> int:
        kind = type(value)
        if kind in _SHARED or isinstance(value, Enum):
            slot = self._shared_slot(value)
        elif isinstance(value, tuple):
            slot = self._add_tuple(value)
        elif kind is list:
            slot = self._add_container(list, self._add_all(value))
        elif kind is dict:
            slot = self._add_container(partial(_keyed, tuple(value)), self._add_all(value.values()))
        elif kind in _AGES and getattr(value, _AGES[kind]) not in self._made:
            if kind is not Symbol:
                raise Unreadable  # it is older than the call, but not in the fingerprint
            slot = self._shared_slot(value)
        elif kind is object or (is_dataclass(kind) and kind is not Function):
            self._objects.append((slot := self._own_slot(), kind))
            self._todo += () if kind is object else (value,)
        else:
            raise Unreadable
        self._slots[id(value)] = slot
        return slot

    def _add_container(self, make: Callable[[Iterable[Any]], object], parts: list[int]) -> int:
        self._containers.append((slot := self._own_slot(), make, parts))
        return slot

    def _add_tuple(self, value: tuple[object, ...]) -> int:
        parts = self._add_all(value)
        if type(value) is LoopPass:
            if value.number not in self._made:
                raise Unreadable
            parts[value._fields.index("number")] = self._add_serial(value.number)
        elif type(value) is Snapshot:
            parts[value._fields.index("version")] = self._add_count(value.version, value.tensor.storage)
        if self._own.isdisjoint(parts):
            return self._shared_slot(value)
        return self._add_container(partial(tuple.__new__, type(value)), parts)

    def _add_serial(self, serial: int) -> int:
        self._serials.append((slot := self._own_slot(), serial))
        return slot

    def _add_count(self, writes: int, storage: Storage) -> int:
        if (then := self._versions.get(id(storage))) is None:
            return self._shared_slot(writes)
        self._counts.append((slot := self._own_slot(), self._slots[id(storage)], writes - then))
        return slot

    def _add_fields(self, value: Any) -> None:
        kind: type = type(value)
        if kind is Unknown and value.lookup is not None:
            raise Unreadable
        names, read = _layout(kind)
        slot, parts = self._slots[id(value)], self._add_all(read(value))
        if kind in _AGES:
            parts[names.index(_AGES[kind])] = self._add_serial(getattr(value, _AGES[kind]))
        if kind is Tensor and value.base is not None:
            parts[names.index("seen_version")] = self._add_count(value.seen_version, value.storage)
        elif kind is Saved and id(value.storage) in self._versions:
            parts[names.index("version")] = self._add_count(value.version, value.storage)
            self._saves += [slot] if value.is_sure else []
        self._owners += repeat(slot, len(names))
        self._fields += names
        self._parts += parts


def _keyed(keys: tuple[object, ...], values: Iterable[object]) -> dict[object, object]:
    return dict(zip(keys, values, strict=True))

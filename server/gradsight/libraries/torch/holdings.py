"""What the program's variables hold at a backward, from which its modules get their names."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping

from gradsight.domain.events import Held, Holdings
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Choice, Dict, Instance, Scope, Seq, Unknown, Value, constant
from gradsight.interp.state import Frame, Interpreter

MAX_HELD = 20_000
_HOLDERS = frozenset({Instance, Seq, Dict, Choice, Unknown})


def holdings(run: Interpreter, extra: Mapping[Hashable, Value]) -> Holdings:
    """Copy what the variables hold now, since the program may replace layers and rebind names later."""
    found = Holdings([(scope, _relevant(scope.names)) for scope in _scopes(run)])
    found.variables.append((None, dict(extra)))
    todo = [value for _, names in found.variables for value in names.values()]
    for value in todo:
        if type(value) is Choice:
            todo += (option for _, option in value.options)
        elif isinstance(value, (Instance, Seq, Dict)) and value not in found.objects:
            if len(found.objects) >= MAX_HELD:
                break
            held = found.objects[value] = _held(value)
            todo += (*held.attributes.values(), *held.entries.values(), *(item for _, item in held.items))
    return found


def frames(run: Interpreter) -> Iterator[Frame]:
    """Innermost first."""
    frame: Frame | None = run.frame
    while frame is not None:
        yield frame
        frame = frame.caller


def _scopes(run: Interpreter) -> list[Scope]:
    outermost_first = list(frames(run))[::-1]
    return list(dict.fromkeys(scope for frame in outermost_first for scope in _enclosing(frame.scope)))


def _enclosing(scope: Scope | None) -> Iterator[Scope]:
    while scope is not None:
        yield scope
        scope = scope.parent


def _relevant(table: Mapping[Hashable, Value]) -> dict[Hashable, Value]:
    return {
        name: value
        for name, value in table.items()
        if type(value) in _HOLDERS or (type(value) is Tensor and value.is_leaf)
    }


def _held(value: Instance | Seq | Dict) -> Held:
    attributes = _relevant(value.attributes) if isinstance(value, Instance) else {}
    inside = value.payload if isinstance(value, Instance) else value
    if isinstance(inside, Seq):
        return Held(attributes, {}, list(inside.items), inside.gap)
    if inside is None:
        return Held(attributes, {}, [], None)
    entries = _relevant(inside.entries).items()
    return Held(attributes, {constant(inside.keys.get(key), key): item for key, item in entries}, [], None)

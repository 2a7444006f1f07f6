"""The parameters of a measured backward, grouped to the largest module with one answer."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from gradsight.flow.model import Group, Link, Status
from gradsight.probe.flow_terms import Locator, MeasuredTerm, stop_of
from gradsight.probe.measurements import Cause, Leaf, Measurement, Name

TOLERANCE = 0.01  # how far the terms' gradients may miss the total; TF32 has only three digits
_NO_SUM: Cause = ("something that makes them differ from the real gradient, such as a module's hook", None)


class MeasuredGroup(NamedTuple):
    group: Group
    obstacles: list[Cause]  # what kept its terms from being measured


class _Answer(NamedTuple):
    status: Status
    links: tuple[tuple[int, Status], ...]  # (the term's index, its status)
    optimizer: int | None
    is_left_out: bool


def measured_groups(measured: Measurement, terms: list[MeasuredTerm], locate: Locator) -> list[MeasuredGroup]:
    """The groups of a measured backward. A non-parameter counts only if it is updated: most are inputs."""
    rows: list[_Row] = [(name, None, None) for name in measured.unused]
    for number, leaf in enumerate(measured.leaves):
        if leaf.is_parameter or (leaf.outcome and leaf.outcome.is_updated):
            name = leaf.name or ("unnamed tensors", f"[{number}]")
            rows.append((name, _answer(leaf, terms), leaf))
    order = {name: at for at, name in enumerate(measured.modules)}
    rows.sort(key=lambda row: next((order[n] for n in _prefixes(row[0]) if n in order), len(order)))
    alike: dict[tuple[Name, _Answer], list[tuple[Name, list[Leaf]]]] = {}
    for name, answer, leaves in _largest(rows, 1, measured):
        alike.setdefault((_pattern(name), answer), []).append((name, leaves))
    patterns = [pattern for pattern, _ in alike]
    found = []
    for (pattern, answer), members in alike.items():
        size = sum(len(leaves) for _, leaves in members)
        covered = sum(_pattern(name[: len(pattern)]) == pattern for name, _, _ in rows) if members[1:] else 0
        if size == covered and patterns.count(pattern) == 1:  # merge, as into `layers[*].attention`
            span_of, members = members[0][0], [(pattern, [leaf for _, leaves in members for leaf in leaves])]
        else:
            span_of = ()
        for name, leaves in members:
            place = next(filter(None, map(measured.modules.get, _prefixes(span_of or name))), None)
            site = place and locate(place)
            count = sum(leaf.is_parameter for leaf in leaves)
            group = Group("".join(name), site.span if site else None, count, answer.status)
            found.append(_filled(group, answer, leaves, measured, terms, locate))
    return found


_Row = tuple[Name, _Answer | None, Leaf | None]


def _prefixes(name: Name) -> Iterator[Name]:
    return (name[:length] for length in range(len(name), 0, -1))


def _pattern(name: Name) -> Name:
    return tuple("[*]" if part[1:-1].isdigit() and part[0] == "[" else part for part in name)


def _largest(
    rows: list[_Row], length: int, measured: Measurement
) -> Iterator[tuple[Name, _Answer, list[Leaf]]]:
    by_prefix: dict[Name, list[_Row]] = {}
    for row in rows:
        by_prefix.setdefault(row[0][:length], []).append(row)
    for prefix, inside in by_prefix.items():
        answers = {answer for _, answer, _ in inside}
        is_object = prefix not in measured.modules and any(n[:length] == prefix for n in measured.modules)
        if (len(answers) > 1 or is_object) and any(len(name) > length for name, _, _ in inside):
            yield from _largest(inside, length + 1, measured)
        else:
            for answer in filter(None, answers):
                yield prefix, answer, [leaf for _, own, leaf in inside if leaf and own == answer]


def _answer(leaf: Leaf, terms: list[MeasuredTerm]) -> _Answer | None:
    outcome = leaf.outcome
    status = (
        Status.UNKNOWN if outcome is None else Status.TRAINED if outcome.is_updated else Status.NOT_OPTIMIZED
    )
    links = []
    for index, (_, parts) in enumerate(terms):
        if not parts.isdisjoint(leaf.parts):
            links.append((index, status))
        elif stops := [leaf.stops[part] for part in parts if part in leaf.stops]:
            links.append((index, Status.CUT if any(stops) else Status.FROZEN))
    if not links:
        return None
    if not leaf.parts:
        status = Status.CUT if any(leaf.stops.values()) else Status.FROZEN
    is_left_out = any(_square(leaf, parts) is None for _, parts in terms if not parts.isdisjoint(leaf.parts))
    return _Answer(status, tuple(links), outcome.optimizer if outcome else None, is_left_out)


def _square(leaf: Leaf, parts: frozenset[int]) -> float | None:
    """The squared norm of the gradient that one term gives the leaf."""
    if parts.issuperset(leaf.parts):
        return leaf.square
    if not parts.isdisjoint(leaf.left_out):
        return None
    return abs(sum(product for pair, product in leaf.products.items() if parts.issuperset(pair)))


def _norm(squares: list[float | None]) -> float | None:
    return None if None in squares else math.sqrt(sum(filter(None, squares)))


def _filled(
    group: Group,
    answer: _Answer,
    leaves: list[Leaf],
    measured: Measurement,
    terms: list[MeasuredTerm],
    locate: Locator,
) -> MeasuredGroup:
    reaching = [index for index, status in answer.links if status not in (Status.CUT, Status.FROZEN)]
    norms = {index: _norm([_square(leaf, terms[index].parts) for leaf in leaves]) for index in reaching}
    obstacles = []
    if answer.is_left_out:
        obstacles = list(dict.fromkeys(cause for leaf in leaves for cause in leaf.left_out.values()))
    elif len(reaching) > 1:
        residual = math.sqrt(sum(leaf.residual or 0 for leaf in leaves))
        if residual > max(TOLERANCE, 8 * measured.eps) * sum(filter(None, norms.values())):
            obstacles = [_NO_SUM]
    if obstacles or answer.is_left_out:  # shares make sense only if every term was measured
        norms = {}
    links = []
    for index, status in answer.links:
        term, parts = terms[index]
        causes = (leaves[0].stops.get(part) for part in sorted(parts) if status is Status.CUT)
        links.append(
            Link(term.name, status, stop_of(next(filter(None, causes), None), locate), norms.get(index))
        )
    moved = {leaf.outcome.moved if leaf.outcome else None for leaf in leaves}
    optimizer = measured.optimizers.get(answer.optimizer or 0)
    filled = replace(
        group,
        links=tuple(links),
        cut=next((link.cut for link in links if link.cut), None) if group.status is Status.CUT else None,
        optimizers=(optimizer[0],) if optimizer else (),
        gradient_norm=_norm([leaf.square for leaf in leaves]) if reaching else 0.0,
        moved=True if True in moved else None if None in moved else False,
    )
    return MeasuredGroup(filled, obstacles)

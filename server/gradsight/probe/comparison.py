"""Whether two runs had the same gradients.

A parameter that an optimizer holds is compared at each step, and also after the backward before it, since
clipping would hide a constant factor. So a gradient that is cleared unused does not count. Other tensors are
compared at each backward.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import Literal, NamedTuple

from gradsight.probe.gradients import Moment, Sketch
from gradsight.probe.report import Report

Gradients = Literal["same", "differ", "unknown"]
TOLERANCE = 1e-4  # relative to a gradient's norm; in half precision, that dtype's eps
_ROUNDINGS = 8  # an error up to this times eps times the largest gradient may be rounding
_DRIFT = 100  # times the tolerance: how far steps may amplify an earlier rounding error
_MOMENTS = {"backward": "backward", "grad": "`autograd.grad` call", "step": "optimizer step"}


class Comparison(NamedTuple):
    gradients: Gradients
    why: str  # a clause


class _Pair(NamedTuple):
    """One tensor's gradient, at an index into each run's moments."""

    reference: int
    other: int
    key: str


def compare(reference: Report, other: Report) -> Comparison:
    if reference.own_errors or other.own_errors:
        return Comparison("unknown", "part of a run was not observed")
    have_finished = reference.ending == other.ending == "finished"
    found = [
        comparison
        for process in dict.fromkeys(moment.process for moment in reference.moments)
        for comparison in _of_process(_own(reference, process), _own(other, process), have_finished)
    ]
    order: list[Gradients] = ["differ", "unknown", "same"]
    nothing = Comparison("unknown", "the two runs have no gradient to compare")
    return min(found, key=lambda each: order.index(each.gradients), default=nothing)


def _own(report: Report, process: str) -> list[Moment]:
    return [moment for moment in report.moments if moment.process == process]


def _of_process(ours: list[Moment], theirs: list[Moment], have_finished: bool) -> Iterator[Comparison]:
    pairs, are_all_paired = _paired(ours, theirs, have_finished)
    largest = [max(map(_norm, moment.gradients.values()), default=0.0) for moment in ours]
    compared: set[int] = set()
    first_rounding = len(ours)
    for pair in sorted(pairs):
        one, two = ours[pair.reference], theirs[pair.other]
        first, second = one.gradients.get(pair.key), two.gradients.get(pair.key)
        if first is None and second is None:
            continue
        compared.add(pair.reference)
        if first == second and first is not None and first.values and not first.non_finite:
            continue
        if one.seed != two.seed:
            yield Comparison(
                "unknown", "the program is not repeatable: it gives torch another seed each time"
            )
            return
        has_drifted = any(moment.kind == "step" for moment in ours[first_rounding : pair.reference])
        gradients, how = _judged(first, second, max(one.eps, two.eps), largest[pair.reference], has_drifted)
        first_rounding = min(first_rounding, pair.reference)
        if gradients != "same":
            yield Comparison(
                gradients, f"at {_moment_name(theirs, pair.other)}, {_name(pair.key, two, one)} {how}"
            )
        if gradients == "differ":
            return
    if not are_all_paired:
        yield Comparison("unknown", "the two runs do not make the same backward calls and steps")
    if compared:
        yield Comparison("same", "")


def _paired(ours: list[Moment], theirs: list[Moment], have_finished: bool) -> tuple[set[_Pair], bool]:
    """What to compare, and whether that covers both runs for as long as both ran."""
    our_steps, their_steps = _steps(ours), _steps(theirs)
    stepped = our_steps.keys() & their_steps.keys()
    pairs, is_complete = set[_Pair](), True
    for key in stepped:
        for (step, backward), (their_step, their_backward) in zip(
            our_steps[key], their_steps[key], strict=False
        ):
            pairs.add(_Pair(step, their_step, key))
            if backward is not None and their_backward is not None:
                pairs.add(_Pair(backward, their_backward, key))
        is_complete &= not have_finished or len(our_steps[key]) == len(their_steps[key])
    our_calls, their_calls = _calls(ours, stepped), _calls(theirs, stepped)
    if not any(keys for _, _, keys in (*our_calls, *their_calls)):
        return pairs, is_complete
    if have_finished and len(our_calls) != len(their_calls):
        return pairs, False
    found = set[_Pair]()
    for (index, site, keys), (their_index, their_site, their_keys) in zip(
        our_calls, their_calls, strict=False
    ):
        if site != their_site:
            return pairs, False
        found.update(
            _Pair(index, their_index, key) for key in (keys | their_keys) - stepped | keys & their_keys
        )
    return pairs | found, is_complete


def _steps(moments: list[Moment]) -> dict[str, list[tuple[int, int | None]]]:
    """For each tensor its steps, each with the backward that last added to the gradient that it uses."""
    steps: dict[str, list[tuple[int, int | None]]] = {}
    latest: dict[str, int] = {}
    for index, moment in enumerate(moments):
        for key, gradient in moment.gradients.items():
            if moment.kind == "step":
                backward = latest.pop(key, None)
                steps.setdefault(key, []).append((index, backward if gradient else None))
            else:
                latest[key] = index
    return steps


def _calls(moments: list[Moment], stepped: set[str]) -> list[tuple[int, tuple[str, int], set[str]]]:
    """Each backward: its index, a key for its place, and the gradients that are not compared at a step."""
    last_step = max((index for index, moment in enumerate(moments) if moment.kind == "step"), default=-1)
    numbers: dict[str, int] = {}
    return [
        (
            index,
            (moment.kind, numbers.setdefault(moment.place, len(numbers))),
            moment.gradients.keys() - (stepped if index < last_step else set()),
        )
        for index, moment in enumerate(moments)
        if moment.kind != "step"
    ]


def _norm(gradient: Sketch | None) -> float:
    return math.hypot(*gradient.values) if gradient else 0.0


def _judged(
    first: Sketch | None, second: Sketch | None, eps: float, largest: float, has_drifted: bool
) -> tuple[Gradients, str]:
    if first is None or second is None:
        return "differ", f"has a gradient only {'with' if first is None else 'without'} the fix"
    if not (first.values and second.values and math.isfinite(_norm(first) + _norm(second))):
        return "unknown", "has a gradient that cannot be read"
    if first.shape != second.shape:
        return "differ", "has a gradient of another shape"
    if first.non_finite != second.non_finite:
        which = "in other places" if first.non_finite and second.non_finite else ""
        which = which or f"only {'without' if first.non_finite else 'with'} the fix"
        return "differ", f"has a gradient with NaN or Inf {which}"
    eps = max(eps, first.eps, second.eps)
    error, norm = math.dist(first.values, second.values), max(_norm(first), _norm(second))
    tolerance = max(TOLERANCE, eps) * norm
    if error <= tolerance:
        return (
            ("unknown", "has a gradient with NaN or Inf in both runs") if first.non_finite else ("same", "")
        )
    if error <= _ROUNDINGS * eps * largest or (has_drifted and error <= _DRIFT * tolerance):
        return "unknown", "has a gradient that differs by no more than rounding could explain"
    return "differ", "has another gradient"


def _name(key: str, *moments: Moment) -> str:
    if name := next((moment.names[key] for moment in moments if key in moment.names), ""):
        return f"`{name}`"
    kind, _, number = key.rpartition(" ")
    if kind.startswith("tensor"):
        return f"a leaf of shape {kind.removeprefix('tensor ')}"
    return f"its input {number}" if kind == "result" else "a parameter outside any module"


def _moment_name(moments: list[Moment], index: int) -> str:
    kind = moments[index].kind
    return f"{_MOMENTS[kind]} {sum(moment.kind == kind for moment in moments[: index + 1])}"

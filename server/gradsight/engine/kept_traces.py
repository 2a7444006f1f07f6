"""Which traces are kept: within one state of a project, and from one to the next."""

from __future__ import annotations

from collections.abc import Container, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from gradsight.domain.trace import Setup
from gradsight.engine.outcomes import Outcome
from gradsight.project import inference
from gradsight.project.files import Project
from gradsight.project.observations import Recorded
from gradsight.syntax.layouts import Layout
from gradsight.syntax.text import UnreadableSource

MAX_TRACES = 24
MAX_WEIGHT = 400_000  # interpreter steps plus guard nodes; each takes about 200 bytes
MAX_CROWDED_WEIGHT = 40_000  # while a large analysis needs the memory

Start = tuple[Path, Setup]
Traces = dict[Start, Recorded[Outcome]]


def surplus(traces: Traces, needed: Container[Start], is_crowded: bool) -> list[Start]:
    """The traces to drop. The `needed` ones always stay, and then the most recently used that fit."""
    found, room, places = [], MAX_CROWDED_WEIGHT if is_crowded else MAX_WEIGHT, MAX_TRACES
    for start in sorted(traces, key=lambda start: start in needed)[::-1]:
        trace = traces[start].value.trace
        weight = trace.steps + trace.logic.size if trace else 0
        if start in needed or (weight <= room and places > 0):
            room, places = room - weight, places - 1
        else:
            found.append(start)
    return found


def carried_over(project: Project, traces: Traces, supersedes: bool) -> Traces:
    """The traces whose files are unchanged. With `supersedes`, also those whose files were only reformatted.

    Those are moved to the new positions, and the rest are dissolved. All traces come from one state of the
    project, so a file that several share is moved once.
    """
    before = {start: project.texts_before(known.observations) for start, known in traces.items()}
    changed = {path: old for texts in before.values() for path, old in texts.items()}
    layouts: dict[Path, Layout] = {}
    for path, old in changed.items():
        if supersedes and path.suffix == ".py" and isinstance(old, str):
            with suppress(UnreadableSource):
                if layout := project.lay_out(path, old):
                    layouts[path] = layout
    kept = Traces()
    for start, known in traces.items():
        if not before[start]:
            kept[start] = known
        elif before[start].keys() <= layouts.keys() and (
            moved := _moved(project, known, before[start], layouts)
        ):
            kept[start] = moved
        elif supersedes and known.value.trace:
            known.value.trace.dissolve()
    return kept


def _moved(
    project: Project, known: Recorded[Outcome], edited: Iterable[Path], layouts: Mapping[Path, Layout]
) -> Recorded[Outcome] | None:
    """The trace at its new positions. The rules must run again, as findings hold positions and quote code."""
    trace, script = known.value.trace, known.value.script
    if trace is None or (observations := inference.follow_layouts(known.observations, layouts)) is None:
        return None
    for path in edited:
        observations.update(project.record(partial(project.text, path)).observations)
    outcome = Outcome(is_watched=True, script=script)
    trace.unjudged = set()
    outcome.take(project.file(script), trace)
    return Recorded(outcome, observations)

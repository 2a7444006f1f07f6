"""The traces that one state of a project hands on to the next."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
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

Traces = dict[tuple[Path, Setup], Recorded[Outcome]]


def carried_over(project: Project, traces: Traces, may_move: bool) -> Traces:
    """Those whose code is as it was. With `may_move`, also if it is laid out anew: they follow it.

    All of them rest on the texts of one state, so a file that several share is moved once.
    """
    before = {start: project.texts_before(known.observations) for start, known in traces.items()}
    changed = {path: old for texts in before.values() for path, old in texts.items()}
    layouts: dict[Path, Layout] = {}
    for path, old in changed.items():
        if may_move and path.suffix == ".py" and isinstance(old, str):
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
    return kept


def _moved(
    project: Project, known: Recorded[Outcome], edited: Iterable[Path], layouts: Mapping[Path, Layout]
) -> Recorded[Outcome] | None:
    """Not judged, since findings have places and quote the code."""
    trace, script = known.value.trace, known.value.script
    if trace is None or (observations := inference.follow_layouts(known.observations, layouts)) is None:
        return None
    for path in edited:
        observations.update(project.record(partial(project.text, path)).observations)
    outcome = Outcome(is_watched=True, script=script)
    trace.unjudged = set()
    outcome.take(project.file(script), trace)
    return Recorded(outcome, observations)

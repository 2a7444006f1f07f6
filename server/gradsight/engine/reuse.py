"""Each file's judged outcome in the disk cache."""

from __future__ import annotations

from functools import cache
from pathlib import Path

import gradsight.engine.questions  # noqa: F401
from gradsight.engine.coverage import Cause
from gradsight.engine.outcomes import Outcome
from gradsight.project import records, tally
from gradsight.project.cache import converter
from gradsight.project.files import Project
from gradsight.project.observations import Recorded
from gradsight.project.tally import Work

# These may come from the state of the process, such as its memory.
_PASSING = (Cause.REFUSED, Cause.INTERNAL_ERROR)


def recalled(project: Project, path: Path) -> Recorded[Outcome] | None:
    """The outcome of an earlier run, if all that it read is as it was. It has no trace."""
    if project.cache.folder is None:
        return None
    leave_out_traces()
    known = records.recall(project, Outcome, str(path))
    if known is not None:
        tally.current().saved.update({Work.ANALYSIS: 1, Work.STEP: known.value.coverage.steps})
    return known


def keep(project: Project, path: Path, known: Recorded[Outcome]) -> None:
    if project.cache.folder and is_repeatable(known.value) and records.is_saved(project, known.observations):
        leave_out_traces()
        records.keep(project, str(path), known)


def is_repeatable(outcome: Outcome) -> bool:
    return not any(shortfall.cause in _PASSING for shortfall in outcome.shortfalls)


@cache
def leave_out_traces() -> None:
    from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

    made, omit = converter(), override(omit=True)
    made.register_structure_hook(Outcome, make_dict_structure_fn(Outcome, made, trace=omit, is_watched=omit))
    made.register_unstructure_hook(
        Outcome, make_dict_unstructure_fn(Outcome, made, trace=omit, is_watched=omit)
    )

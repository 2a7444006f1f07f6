"""Each file's judged outcome in the disk cache."""

from __future__ import annotations

from functools import cache
from pathlib import Path

from gradsight.engine.coverage import Cause
from gradsight.engine.outcomes import Outcome
from gradsight.project import records, tally
from gradsight.project.cache import converter
from gradsight.project.files import Project
from gradsight.project.observations import Recorded

# These may come from the state of the process, such as its memory.
_PASSING = (Cause.REFUSED, Cause.INTERNAL_ERROR)


def recalled_by_key(project: Project, key: str) -> Recorded[Outcome] | None:
    """The outcome of an earlier run, if all that it read is as it was. It has no trace."""
    if project.cache.folder is None:
        return None
    _leave_out_traces()
    return records.recall(project, Outcome, key)


def keep_by_key(project: Project, key: str, known: Recorded[Outcome]) -> None:
    if project.cache.folder and not any(each.cause in _PASSING for each in known.value.shortfalls):
        _leave_out_traces()
        records.keep(project, key, known)


def recalled(project: Project, path: Path) -> Recorded[Outcome] | None:
    if known := recalled_by_key(project, str(path)):
        tally.current().recalled.add(path)
    return known


def keep(project: Project, path: Path, known: Recorded[Outcome]) -> None:
    if project.cache.folder and records.is_saved(project, known.observations):
        keep_by_key(project, str(path), known)


@cache
def _leave_out_traces() -> None:
    from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

    made, omit = converter(), override(omit=True)
    made.register_structure_hook(Outcome, make_dict_structure_fn(Outcome, made, trace=omit, is_watched=omit))
    made.register_unstructure_hook(
        Outcome, make_dict_unstructure_fn(Outcome, made, trace=omit, is_watched=omit)
    )

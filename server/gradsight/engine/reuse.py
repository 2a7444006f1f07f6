"""Caching on disk each file's outcome, and answers such as hovers that were read from its trace."""

from __future__ import annotations

import sys
from functools import cache, partial
from importlib import import_module
from pathlib import Path
from typing import TypeVar

from gradsight.engine.coverage import Cause
from gradsight.engine.outcomes import Outcome
from gradsight.interp.stack import with_deep_stack
from gradsight.project import configs, inference, listings, records, search_path, tally  # noqa: F401
from gradsight.project.cache import converter
from gradsight.project.files import Project
from gradsight.project.observations import Recorded

# These causes may be temporary, as a lack of memory is, so such outcomes are not cached.
_PASSING = (Cause.REFUSED, Cause.INTERNAL_ERROR)
_LIBRARIES = "gradsight.libraries.library"

T = TypeVar("T")


def is_lasting(outcome: Outcome) -> bool:
    return not any(each.cause in _PASSING for each in outcome.shortfalls)


def recall(project: Project, kind: type[T], key: str) -> Recorded[T] | None:
    """Read a cache entry. Checking it may need the libraries' questions, so a miss loads them and retries."""
    look_up = partial(records.recall, project, kind, key)
    known = with_deep_stack(look_up)  # it indexes the files that have changed
    if known is None and project.cache.folder and _LIBRARIES not in sys.modules:
        project.checkpoint()
        import_module(_LIBRARIES)
        return with_deep_stack(look_up)
    return known


def recalled_by_key(project: Project, key: str) -> Recorded[Outcome] | None:
    """The outcome of an earlier run, if all that it read is as it was. It has no trace."""
    if project.cache.folder is None:
        return None
    _leave_out_traces()
    return recall(project, Outcome, key)


def keep_by_key(project: Project, key: str, known: Recorded[Outcome]) -> None:
    if project.cache.folder and is_lasting(known.value):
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

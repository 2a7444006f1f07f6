"""Results in the disk cache, each with the observations that it depends on.

An entry holds each question and a hash of its answer, and is valid while the project gives the same answers.
Questions about one file's text are asked only if that text has changed.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from enum import Enum
from functools import cache, lru_cache
from itertools import starmap
from pathlib import PurePath
from types import GenericAlias
from typing import Any, TypeVar, get_type_hints

from gradsight.project.cache import converter, digest
from gradsight.project.files import Project
from gradsight.project.observations import (
    ABOUT_ONE_TEXT,
    ABOUT_TRACES,
    QUESTIONS,
    Observations,
    Question,
    Recorded,
    name_of,
)

T = TypeVar("T")


@dataclass(frozen=True)
class _Entry:
    answers: dict[str, str]  # in the order in which they were asked
    # For each file that was not read in full, the answers about its text. As JSON, since few are ever read.
    parts: dict[str, str]
    value: Any


class NotPlainData(Exception):
    """A question or an answer that cannot be written down."""


def recall(project: Project, kind: type[T], key: str) -> Recorded[T] | None:
    entry = project.cache.get(_Entry, _full_key(project, kind, key))
    if entry is None:
        return None
    observations = Observations()

    def holds(spelling: str, expected: str) -> bool:
        if spelling not in project.spelled:
            if (question := _question(spelling)) is None:
                return False
            answer = project.observe_unrecorded(question)
            project.spelled[spelling] = _digest_of(project, question, answer), {question: answer}
        found, observation = project.spelled[spelling]
        if found == expected:
            observations.update(observation)
            return True
        return spelling in entry.parts and all(starmap(holds, json.loads(entry.parts[spelling]).items()))

    if not all(starmap(holds, entry.answers.items())):
        return None
    return Recorded(converter().structure(entry.value, kind), observations)


def keep(project: Project, key: str, recorded: Recorded[Any]) -> None:
    if project.cache.folder is None:
        return
    whole_answers, parts = dict[str, str](), dict[str, dict[str, str]]()
    try:
        for question, answer in recorded.observations.items():
            if question[0] in ABOUT_TRACES:
                continue
            answers = whole_answers
            if question[0] in ABOUT_ONE_TEXT and question != (whole := (Project._text, question[1])):
                answers[_spelling(whole)] = _digest_of(project, whole, project.observe_unrecorded(whole))
                if whole in recorded.observations:
                    continue
                answers = parts.setdefault(_spelling(whole), {})
            answers[_spelling(question)] = _digest_of(project, question, answer)
    except NotPlainData:
        return
    entry = _Entry(whole_answers, {file: json.dumps(part) for file, part in parts.items()}, recorded.value)
    project.cache.put(_full_key(project, type(recorded.value), key), entry)


def is_saved(project: Project, observations: Observations) -> bool:
    """Whether all the text that was read is on disk. What is being typed is not worth an entry."""
    return not project.unsaved or all(
        map(project.is_on_disk, project.texts_in(observations) & project.unsaved.keys())
    )


def _full_key(project: Project, kind: type, key: str) -> str:
    return repr((kind.__qualname__, key, project.root, project.src, project.interpreter))


@lru_cache(maxsize=1 << 14)
def _spelling(question: Question) -> str:
    ask, *arguments = question
    if name_of(ask) in QUESTIONS:
        spelling = json.dumps([name_of(ask), *converter().unstructure(arguments, _parameters(ask))])
        if _question(spelling) == question:
            return spelling
    raise NotPlainData(question)


def _question(spelling: str) -> Question | None:
    """Parse a stored question. None unless it is registered, so a cache entry cannot run other code."""
    try:
        return _parsed(spelling)
    except KeyError:
        return None


@lru_cache(maxsize=1 << 14)
def _parsed(spelling: str) -> Question:
    name, *arguments = json.loads(spelling)
    ask = QUESTIONS[name]
    return (ask, *converter().structure(arguments, _parameters(ask)))


@cache
def _parameters(ask: Callable[..., object]) -> Any:
    hints, code = get_type_hints(ask), ask.__code__
    return GenericAlias(tuple, tuple(hints[name] for name in code.co_varnames[1 : code.co_argcount]))


def _digest_of(project: Project, question: Question, answer: object) -> str:
    if (found := project.digests.get(question)) is None:
        found = project.digests[question] = digest(_canonical(answer))[:24]
    return found


def _canonical(value: object) -> str:
    """The same for equal data in any process, whatever order its sets are in there."""
    if isinstance(value, str):
        return f"{len(value)}:{value}"
    if value is None or isinstance(value, int | float | bytes | Enum | PurePath):
        return repr(value)
    if isinstance(value, tuple | list):
        parts = [_canonical(item) for item in value]
    elif isinstance(value, set | frozenset):
        parts = sorted(map(_canonical, value))
    elif isinstance(value, dict):
        parts = [_canonical(item) for item in value.items()]
    elif is_dataclass(value):
        parts = [_canonical(getattr(value, field.name)) for field in fields(value) if field.compare]
    else:
        raise NotPlainData(value)
    return f"{type(value).__name__}({','.join(parts)})"

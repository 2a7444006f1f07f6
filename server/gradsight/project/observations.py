"""What a result rests on: the questions that it asked about the project, with their answers.

A result holds in a later state of the project if that state gives the same answers.
"""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")
Ask = TypeVar("Ask", bound=Callable[..., object])
Question = tuple[Any, ...]  # the function that answers, and its arguments
Observations = dict[Question, object]
_UNASKED = object()
MAX_DERIVED = 100_000  # derived results kept in one state
MAX_SHARED = 10_000  # derived results kept for later states

QUESTIONS: dict[str, Callable[..., object]] = {}  # all that an entry of the disk cache may ask
ABOUT_ONE_TEXT: set[Callable[..., object]] = set()
ABOUT_TRACES: set[Callable[..., object]] = set()


def name_of(ask: Callable[..., object]) -> str:
    return f"{ask.__module__.rpartition('.')[2]}.{ask.__qualname__}"


def question(ask: Ask) -> Ask:
    """Marks a function for `observe`, whose annotated arguments and whose answer are plain data.

    A result that asked an unmarked one is not kept on disk.
    """
    QUESTIONS[name_of(ask)] = ask
    return ask


def question_about_one_text(ask: Ask) -> Ask:
    """Marks a question that depends only on one file's text, so it is not asked again until that changes."""
    ABOUT_ONE_TEXT.add(ask)
    return question(ask)


def question_about_traces(ask: Ask) -> Ask:
    """Marks a question whose answer affects only whether a trace can be reused, and never a finding."""
    ABOUT_TRACES.add(ask)
    return ask


@dataclass(frozen=True)
class Recorded(Generic[T]):
    value: T
    observations: Observations


class Observer:
    def __init__(self, earlier: Observer | None = None) -> None:
        self._answers: Observations = {}
        self._recording: Observations | None = None
        self._derived: dict[Hashable, Recorded[Any]] = {}  # known to be valid in this state
        # The most recently used results of any state. They are checked before use in this one.
        self._shared: OrderedDict[Hashable, Recorded[Any]] = earlier._shared if earlier else OrderedDict()
        # For the disk cache: the hash of each answer, and by a question's stored form its hash and
        # observation.
        self.digests: dict[Question, str] = {}
        self.spelled: dict[str, tuple[str, Observations]] = {}

    def observe(self, ask: Callable[..., T], *arguments: Hashable) -> T:
        """`ask(self, *arguments)`, cached per state. What `ask` itself observes is not recorded."""
        question = (ask, *arguments)
        answer = self._answers.get(question, _UNASKED)
        if answer is _UNASKED:
            answer = self.observe_unrecorded(question)
        if self._recording is not None:
            self._recording[question] = answer
        return cast(T, answer)

    def observe_unrecorded(self, question: Question) -> object:
        answer = self._answers.get(question, _UNASKED)
        if answer is _UNASKED:
            recording, self._recording = self._recording, None
            try:
                answer = self._answers[question] = question[0](self, *question[1:])
            finally:
                self._recording = recording
        return answer

    def derived(self, key: Hashable, compute: Callable[[], T]) -> T:
        """`compute()`, cached across analyses and states. Each caller inherits its observations."""
        if (known := self._derived.get(key)) is None:
            known = self._shared.pop(key, None)
            if known is None or not self.agrees_with(known.observations):
                known = self.record(compute)
            if len(self._derived) >= MAX_DERIVED:
                self._derived.clear()
            if len(self._shared) >= MAX_SHARED:
                self._shared.popitem(last=False)
            self._derived[key] = self._shared[key] = known
        self.rest_on(known.observations)
        return cast(T, known.value)

    def record(self, compute: Callable[[], T]) -> Recorded[T]:
        outer, observations = self._recording, Observations()
        self._recording = observations
        try:
            return Recorded(compute(), observations)
        finally:
            self._recording = outer

    def rest_on(self, observations: Observations) -> None:
        """Add the observations of a reused result to the result that is being recorded."""
        if self._recording is not None:
            self._recording.update(observations)

    def agrees_with(self, observations: Observations) -> bool:
        """Whether all answers still hold. Asking in the original order stops at the first that changed."""
        return all(self.observe_unrecorded(asked) == answer for asked, answer in observations.items())

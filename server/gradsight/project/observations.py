"""What a result rests on: the questions that it asked about the project, with their answers.

A result holds in a later state of the project if that state gives the same answers.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

T = TypeVar("T")
Observations = dict[tuple[Any, ...], object]  # by the function that answers, and its arguments
_UNASKED = object()


@dataclass(frozen=True)
class Recorded(Generic[T]):
    value: T
    observations: Observations


class Observer:
    def __init__(self) -> None:
        self._answers: Observations = {}
        self._recording: Observations | None = None

    def observe(self, ask: Callable[..., T], *arguments: Hashable) -> T:
        """`ask(self, *arguments)`, asked once per state. Its answer is recorded, not how it got there."""
        question = (ask, *arguments)
        answer = self._answers.get(question, _UNASKED)
        if answer is _UNASKED:
            recording, self._recording = self._recording, None
            try:
                answer = self._answers[question] = ask(self, *arguments)
            finally:
                self._recording = recording
        if self._recording is not None:
            self._recording[question] = answer
        return cast(T, answer)

    def record(self, compute: Callable[[], T]) -> Recorded[T]:
        outer, observations = self._recording, Observations()
        self._recording = observations
        try:
            return Recorded(compute(), observations)
        finally:
            self._recording = outer

    def agrees_with(self, observations: Observations) -> bool:
        """They are asked in their first order, so none is asked that a changed answer has made pointless."""
        return all(self.observe(*question) == answer for question, answer in observations.items())

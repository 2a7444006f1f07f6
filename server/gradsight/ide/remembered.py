"""Hovers, hints and lenses from the disk cache. The analysis is loaded only for those that are not there."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from gradsight.engine.analysis import Analysis
from gradsight.ide.hover_text import Hint, Hover
from gradsight.ide.hovered_names import hovered_name
from gradsight.syntax.text import Position, Span


@dataclass(frozen=True)
class _Hovered:
    hover: Hover | None


@dataclass(frozen=True)
class _Hinted:
    hints: list[Hint]


@dataclass(frozen=True)
class _Backwards:
    calls: list[Span]


def hover(analysis: Analysis, path: Path, position: Position, on_tensors: bool) -> Hover | None:
    def work_out() -> _Hovered:
        from gradsight.ide.hover import hover

        with analysis.focus_on(path):
            return _Hovered(hover(analysis, path, position, on_tensors))

    name = hovered_name(analysis.project, path, position)
    return name and analysis.remembered(_Hovered, repr((name.span, on_tensors)), work_out).hover


def hints(analysis: Analysis, path: Path) -> list[Hint]:
    def work_out() -> _Hinted:
        from gradsight.ide.hints import hints

        return _Hinted(hints(analysis, path))

    return analysis.remembered(_Hinted, str(path), work_out).hints


def backward_calls(analysis: Analysis, path: Path) -> list[Span]:
    def work_out() -> _Backwards:
        from gradsight.ide.lenses import backward_calls

        return _Backwards(backward_calls(analysis, path))

    return analysis.remembered(_Backwards, str(path), work_out).calls

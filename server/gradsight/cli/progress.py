"""A progress bar on stderr, for long runs on a terminal."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from gradsight.cli.terminal import Terminal

if TYPE_CHECKING:
    from rich.progress import Progress

QUIET_SECONDS = 1.0
REDRAW_SECONDS = 0.1


@contextmanager
def progress_bar(title: str, total: int) -> Iterator[Callable[[int], None]]:
    """Yields a function to call after each step, with the number of steps to add to `total`.

    The bar is erased at the end.
    """
    terminal, due = Terminal(sys.stderr), time.monotonic() + QUIET_SECONDS
    bar: Progress | None = None
    done = 0

    def advance(more: int) -> None:
        nonlocal bar, due, done, total
        done, total = done + 1, total + more
        if not terminal.is_interactive or time.monotonic() < due:
            return
        due = time.monotonic() + REDRAW_SECONDS
        if bar is None:
            bar = _bar(terminal)
            bar.add_task(title, total=total, completed=done)
            bar.start()
        bar.update(bar.task_ids[0], total=total, completed=done, refresh=True)

    try:
        yield advance
    finally:
        if bar is not None:
            bar.stop()


def _bar(terminal: Terminal) -> Progress:
    from rich.progress import BarColumn, MofNCompleteColumn, Progress

    return Progress(
        "{task.description}",
        BarColumn(),
        MofNCompleteColumn(),
        console=terminal.console,
        transient=True,
        auto_refresh=False,  # it would start a thread, and workers may be forked later
        redirect_stdout=False,
        redirect_stderr=False,
    )

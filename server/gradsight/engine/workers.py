"""Worker processes, each with an analysis of the same project. If a task kills one, only that task fails."""

from __future__ import annotations

import gc
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

from gradsight.engine.analysis import Analysis
from gradsight.index.files import FileIndex
from gradsight.project import tally
from gradsight.project.cache import Cache
from gradsight.project.files import Project
from gradsight.project.indexes import index_of

if TYPE_CHECKING:
    from concurrent.futures import ProcessPoolExecutor

KEPT_CHARACTERS = 6_000_000  # more than a server keeps: each file of a large package imports much of it
MIN_SHARED_INDEXES = 100  # files; for fewer, starting the workers twice does not pay

T = TypeVar("T")
Task = TypeVar("Task")


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


_analysis: Analysis  # of a worker


def _start_worker(
    root: Path,
    unsaved: dict[Path, str],
    src: tuple[Path, ...],
    python: Path | None,
    cache: Cache,
    indexes: dict[Path, tuple[str, FileIndex]],
) -> None:
    import multiprocessing

    def end_with_parent() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    global _analysis
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=end_with_parent, daemon=True).start()
    _analysis = Analysis(Project(root, unsaved, src=src, interpreter=python, cache=cache))
    _analysis.project.keep_parsed(KEPT_CHARACTERS)
    _analysis.project.indexes = indexes
    gc.disable()


def _in_worker(work: Callable[[Analysis, Task], T], task: Task) -> tuple[T, tally.WorkCounts]:
    with tally.tallied() as counts:
        return _after_collecting(work, _analysis, task), counts


def _after_collecting(work: Callable[[Analysis, Task], T], analysis: Analysis, task: Task) -> T:
    """Collect the last task's garbage cycles, freeze the rest so that it is not searched again, and run."""
    gc.collect()
    gc.freeze()
    analysis.make_room = partial(gc.collect, 0)  # searches only what was made since the last time
    try:
        return work(analysis, task)
    finally:
        gc.disable()  # parso switches it on


def _indexed(analysis: Analysis, path: Path) -> tuple[str, FileIndex] | None:
    with suppress(Exception):  # the file's analysis will hit the same error, and report it
        index_of(analysis.project, path)
    return analysis.project.indexes.get(path)


class Workers:
    """A pool of worker processes. With fewer than two, the work is done in this process."""

    def __init__(self, project: Project) -> None:
        self._project, self._count = project, 1
        self._analysis = Analysis(project)
        project.keep_parsed(KEPT_CHARACTERS)
        self._pool: ProcessPoolExecutor | None = None
        self._collected = gc.isenabled()
        gc.freeze()
        gc.disable()

    def grow_to(self, count: int) -> None:
        if count > self._count:
            self._stop()
            self._count = count

    def share_indexes(self, paths: Sequence[Path]) -> None:
        """Index each file once and restart the workers with the indexes, or each would redo most of them."""
        if self._count > 1 and len(paths) >= MIN_SHARED_INDEXES:
            for path, known in self.each(_indexed, paths, None):
                if known:
                    self._project.indexes[path] = known
            self._stop()

    def each(
        self, work: Callable[[Analysis, Task], T], tasks: Sequence[Task], on_crash: T
    ) -> Iterator[tuple[Task, T]]:
        left = dict.fromkeys(tasks)
        if self._count > 1 and tasks:
            for task, result in self._spread(work, tasks):
                del left[task]
                yield task, result
        for task in left:
            if self._count <= 1:
                yield task, _after_collecting(work, self._analysis, task)
            else:  # a worker died, so run the tasks one at a time to find the culprit
                yield next(self._spread(work, [task]), (task, on_crash))

    def _spread(self, work: Callable[[Analysis, Task], T], tasks: Sequence[Task]) -> Iterator[tuple[Task, T]]:
        from concurrent.futures import BrokenExecutor, as_completed

        try:
            self._pool = self._pool or self._start()
            futures = {self._pool.submit(_in_worker, work, task): task for task in tasks}
        except BrokenExecutor:
            return self._stop()
        except (OSError, NotImplementedError):  # no processes or no semaphores are to be had
            self._count = 1
            return self._stop()
        try:
            for future in as_completed(futures):
                result, counts = future.result()
                tally.current().add(counts)
                yield futures[future], result
        except BrokenExecutor:
            self._stop()

    def _start(self) -> ProcessPoolExecutor:
        import multiprocessing
        from concurrent.futures import ProcessPoolExecutor

        can_fork = sys.platform == "linux" and threading.active_count() == 1
        context: Any = multiprocessing.get_context("fork" if can_fork else "spawn")
        project = self._project
        return ProcessPoolExecutor(
            self._count,
            context,
            _start_worker,
            (project.root, project.unsaved, project.src, project.interpreter, project.cache, project.indexes),
        )

    def _stop(self) -> None:
        if self._pool is not None:
            # After Ctrl-C, nobody wants to wait for the running tasks.
            for process in list((self._pool._processes or {}).values()):
                process.kill()
            # One may have been sending a result. While this end is open, the pool waits for the rest forever.
            self._pool._result_queue._writer.close()  # type: ignore[attr-defined]
            self._pool.shutdown(cancel_futures=True)
            self._pool = None

    def close(self) -> None:
        self._stop()
        gc.freeze()  # the last task's garbage then counts as old, and starts no collection
        gc.unfreeze()
        if self._collected:
            gc.enable()

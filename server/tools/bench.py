"""Measure gradsight beside its peers, and print the ratios. Run it on an idle machine.

Usage: python server/tools/bench.py [--timm CLONE] [--rounds N] [--edits N] [ROW...]

Each figure is a median. Peers take turns with gradsight, so that a change in load touches both.
No figure gains from gradsight's disk cache unless its line says so.
"""

from __future__ import annotations

import argparse
import ast
import compileall
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import mean, median
from typing import NamedTuple

import bench_inputs as inputs
import gradsight
from bench_client import Editor
from gradsight.project.cache import FOLDER_VARIABLE

GRADSIGHT = [sys.executable, "-m", "gradsight"]
UNCACHED = [*GRADSIGHT, "check", "--no-cache"]
TIMM_BACKWARD = "_loss.backward("


class Cost(NamedTuple):
    cpu: float  # of all its processes
    wall: float
    megabytes: float  # the peak of the largest one


def show(work: str, ours: float, theirs: float, unit: str, peer: str, target: float) -> None:
    verdict = "holds" if ours / theirs <= target else "MISSED"
    figures = f"{ours:.4g} {unit}; {peer} {theirs:.4g} {unit}"
    print(f"{work}: {figures}; ratio {ours / theirs:.2f}, at most {target}: {verdict}")


def empty_cache() -> None:
    shutil.rmtree(os.environ[FOLDER_VARIABLE], ignore_errors=True)


def milliseconds(action: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    action(*arguments)
    return (time.perf_counter() - start) * 1000


def cost(command: list[str], folder: Path) -> Cost:
    start = time.perf_counter()
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        raise SystemExit(f"{command} failed")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, peak)


def median_costs(rounds: int, *runs: tuple[list[str], Path]) -> list[Cost]:
    table = [[cost(*run) for run in runs] for _ in range(rounds)]
    return [Cost(*map(median, zip(*column, strict=True))) for column in zip(*table, strict=True)]


def right_hover(editor: Editor, at: str, expected: str) -> None:
    if expected not in (answer := editor.hover(at)):
        raise SystemExit(f"hover gave {answer}, without {expected!r}")


def hover(options: argparse.Namespace, scratch: Path) -> None:
    script = scratch / "train.py"
    script.write_text(inputs.SCRIPT)
    variables = {
        "PYTHONPATH": str(inputs.installed("jedi-language-server==0.47.0")),
        "VIRTUAL_ENV": sys.prefix,
    }
    peer = [sys.executable, "-c", "from jedi_language_server.cli import cli; cli()"]
    servers = [
        ([*GRADSIGHT, "server"], {}, "loss.backward"),
        (peer, variables, "criterion(outputs"),
    ]
    starts: list[list[float]] = [[], []]
    edits: list[list[float]] = [[], []]
    for _ in range(options.rounds + 1):  # the first fills the peer's cache
        for index, (command, environment, at) in enumerate(servers):
            empty_cache()
            start = time.perf_counter()
            with closing(Editor(command, scratch, script, environment)) as editor:
                right_hover(editor, at, "CrossEntropyLoss")
                starts[index].append((time.perf_counter() - start) * 1000)
                for name in ("MultiMarginLoss", "CrossEntropyLoss") * 10:
                    time.sleep(0.05)
                    start = time.perf_counter()
                    editor.edit(f"{inputs.SCRIPT.replace('CrossEntropyLoss', name)}# {start}\n")
                    right_hover(editor, at, name)
                    edits[index].append((time.perf_counter() - start) * 1000)
    name = "jedi-language-server"
    show(
        "Start to first right hover, empty cache",
        median(starts[0][1:]),
        median(starts[1][1:]),
        "ms",
        name,
        0.6,
    )
    show("Edit to right hover", median(edits[0]), median(edits[1]), "ms", name, 0.25)


def repository(options: argparse.Namespace, scratch: Path) -> None:
    root = inputs.timm_repository(options.timm)
    if root is None:
        print("timm's repository is out of reach: name a clone with --timm")
        return
    with closing(Editor([*GRADSIGHT, "server"], root, root / "train.py", {})) as editor:
        original, ours, parses, memory = editor.text, [], [], []

        def edit(number: int) -> None:
            """Every other text has a bug. The save passes over the debounce."""
            call = "_loss.item().backward(" if number % 2 else TIMM_BACKWARD
            editor.edit(f"{original.replace(TIMM_BACKWARD, call)}edit = {number}\n")
            editor.save()
            editor.await_diagnostics(number % 2)

        for number in range(1, options.edits + 1):
            ours.append(milliseconds(edit, number))
            memory.append(editor.megabytes)
            parses.append(milliseconds(ast.parse, original))
    show("Edit to diagnostics in timm's train.py", median(ours), median(parses), "ms", "ast.parse", 25)
    # Only some edits wait for the collector, which the median hides.
    print(f"  mean: {mean(ours):.4g} ms; ratio {mean(ours) / mean(parses):.2f}")
    tenth = max(len(memory) // 10, 1)
    show(f"Peak memory over {len(memory)} edits", max(memory), 150, "MB", "the limit", 1)
    show(
        "Memory in their last tenth",
        median(memory[-tenth:]),
        median(memory[tenth : 2 * tenth]),
        "MB",
        "the second",
        1.1,
    )


def check(options: argparse.Namespace, scratch: Path) -> None:
    folder = scratch / "package"  # outside this project, whose .gitignore would hide it
    subprocess.run(["cp", "-R", inputs.installed("timm==1.0.32", "--no-deps"), folder], check=True)
    pyrefly = [
        str(Path(sys.executable).with_name("pyrefly")),
        "check",
        "--python-interpreter-path",
        sys.executable,
        "timm",
    ]
    cached = [*GRADSIGHT, "check", "timm"]
    filling = cost(cached, folder)
    runs = ([*cached, "--no-cache"], cached, pyrefly)
    ours, warm, theirs = median_costs(options.rounds, *((command, folder) for command in runs))
    show("Check of timm with --no-cache, CPU time", ours.cpu, theirs.cpu, "s", "pyrefly", 2)
    print(f"  wall time: {ours.wall:.2f} s on {os.cpu_count()} cores; pyrefly {theirs.wall:.2f} s")
    print(
        f"  filling an empty cache, once: {filling.cpu:.2f} s of CPU time, {filling.wall:.2f} s of wall time"
    )
    print(f"  with a warm cache: {warm.cpu:.2f} s of CPU time, {warm.wall:.2f} s of wall time")


def growth(options: argparse.Namespace, scratch: Path) -> None:
    for work, sizes in (("the files", [(60, 4), (600, 4)]), ("the length", [(1, 50), (1, 500)])):
        folders = [inputs.generated(scratch / f"{files}x{parts}", files, parts) for files, parts in sizes]
        small, large = median_costs(options.rounds, *((UNCACHED, folder) for folder in folders))
        show(f"Ten times {work}, CPU time", large.cpu, small.cpu, "s", "once", 12)
        show(f"Ten times {work}, memory", large.megabytes, small.megabytes, "MB", "once", 12)


def findings(options: argparse.Namespace, scratch: Path) -> None:
    counts = (50, 100, 200, 400)
    folders = [inputs.faulty(scratch / str(count), count) for count in counts]
    costs = median_costs(options.rounds, *((UNCACHED, folder) for folder in folders))
    show("Eight times the findings in a script, CPU time", costs[-1].cpu, costs[0].cpu, "s", "once", 12)
    print("  " + ", ".join(f"{count}: {each.cpu:.2f} s" for count, each in zip(counts, costs, strict=True)))


def main() -> None:
    rows = {row.__name__: row for row in (hover, check, growth, findings, repository)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; default: all")
    parser.add_argument("--timm", default=os.environ.get("TIMM", inputs.TIMM_URL), help="a clone of timm")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--edits", type=int, default=2_000)
    options = parser.parse_args()
    if unknown := set(options.rows) - rows.keys():
        parser.error(f"no such row: {', '.join(unknown)}")
    compileall.compile_dir(Path(gradsight.__file__).parent, quiet=1)  # as pip does for an installed package
    for name in options.rows or rows:
        with tempfile.TemporaryDirectory() as scratch, tempfile.TemporaryDirectory() as cache:
            os.environ[FOLDER_VARIABLE] = os.path.join(cache, "gradsight")
            rows[name](options, Path(scratch).resolve())
        sys.stdout.flush()


if __name__ == "__main__":
    main()

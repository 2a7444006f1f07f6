"""Measure gradsight beside its peers on real repositories, and print the ratios. Run it on an idle machine.

Their code is read, never run. docs/figures.md says what each row does.
"""

from __future__ import annotations

import argparse
import ast
import compileall
import math
import os
import shutil
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median
from typing import NamedTuple

import bench_editing
import bench_inputs as inputs
import gradsight
from gradsight.project.cache import FOLDER_VARIABLE

CHECK = [sys.executable, "-m", "gradsight", "check"]
QUANTILES = {"the lower quartile": 0.25, "the median": 0.5, "the upper quartile": 0.75, "the slowest": 1}


class Cost(NamedTuple):
    cpu: float  # of all its processes
    wall: float
    megabytes: float  # the peak of the largest one


def cost(command: list[str], folder: Path, shows_stderr: bool = False) -> Cost:
    start, stderr = time.perf_counter(), None if shows_stderr else subprocess.DEVNULL
    process = subprocess.Popen(command, cwd=folder, stdout=subprocess.DEVNULL, stderr=stderr)
    _, status, usage = os.wait4(process.pid, 0)
    process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode not in (0, 1):
        raise SystemExit(f"{command} failed")
    peak = usage.ru_maxrss / (1e6 if sys.platform == "darwin" else 1e3)
    return Cost(usage.ru_utime + usage.ru_stime, time.perf_counter() - start, peak)


def median_costs(rounds: int, *runs: tuple[list[str], Path]) -> list[Cost]:
    """The median cost of each command. They take turns, so that a change in load affects all alike."""
    table = [[cost(*run) for run in runs] for _ in range(rounds)]
    return [Cost(*map(median, zip(*column, strict=True))) for column in zip(*table, strict=True)]


def last_forward(path: Path) -> ast.FunctionDef | None:
    functions = (node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.FunctionDef))
    return max((node for node in functions if node.name == "forward"), key=lambda f: f.lineno, default=None)


def check(options: argparse.Namespace) -> None:
    folder = Path(inputs.SCRATCH.name).resolve() / "package"
    shutil.copytree(inputs.installed("timm==1.0.32", "--no-deps"), folder)
    pyrefly = [inputs.pyrefly(), "check", "--python-interpreter-path", sys.executable, "timm"]
    ours = {"With an empty cache": cost([*CHECK, "--statistics", "timm"], folder, shows_stderr=True)}
    ours["Again"], theirs = median_costs(options.rounds, ([*CHECK, "timm"], folder), (pyrefly, folder))

    def after_change(path: Path) -> Cost:
        forward = last_forward(path)
        assert forward
        text = bench_editing.with_scaled_input(path.read_text(encoding="utf-8"), forward, 2)
        path.write_text(text, encoding="utf-8")
        return cost([*CHECK, "timm"], folder)

    models = folder / "timm" / "models"
    changed = {
        path.name: after_change(path) for path in sorted(models.glob("[a-z]*.py")) if last_forward(path)
    }
    ranked = sorted(changed, key=changed.__getitem__)
    for part, share in QUANTILES.items():
        name = ranked[math.ceil(share * (len(ranked) - 1))]
        ours[f"After a change in one of {len(ranked)} model files: {part}, {name}"] = changed[name]
    print(f"| Check of timm | CPU time | Wall time | Ratio to pyrefly's {theirs.cpu:.1f} s of CPU time |")
    for work, each in ours.items():
        print(f"| {work} | {each.cpu:.1f} s | {each.wall:.1f} s | {each.cpu / theirs.cpu:.2f} |")


def growth(options: argparse.Namespace) -> None:
    scratch = Path(inputs.SCRATCH.name).resolve()
    folders = {
        "files": [inputs.generated(scratch / f"files{n}", n, 4, 1) for n in (60, 600)],
        "lines": [inputs.generated(scratch / f"lines{n}", 1, n, 2) for n in (50, 500)],
        "findings": [inputs.faulty(scratch / f"findings{n}", n) for n in (50, 500)],
        "lines and findings": [
            inputs.generated(scratch / f"both{n}", 1, n, math.ceil(n / 4)) for n in (50, 500)
        ],
    }
    print("| Ten times the | CPU time | Ratio | Memory | Ratio |")
    for work, pair in folders.items():
        small, large = median_costs(options.rounds, *(([*CHECK, "--no-cache"], folder) for folder in pair))
        print(
            f"| {work} | {small.cpu:.1f} s to {large.cpu:.1f} s | {large.cpu / small.cpu:.1f} | "
            f"{small.megabytes:.0f} MB to {large.megabytes:.0f} MB | "
            f"{large.megabytes / small.megabytes:.1f} |"
        )


def main() -> None:
    rows = {row.__name__: row for row in (bench_editing.hover, bench_editing.memory, check, growth)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", metavar="ROW", help=f"any of {', '.join(rows)}; default: all")
    parser.add_argument("--clones", type=Path, help="holds a git clone of each repository, as owner+name")
    parser.add_argument("--only", default="", help="for hover: a pattern for the repositories' names")
    parser.add_argument("--edits", type=int, default=3, help="for hover: of each kind")
    parser.add_argument("--keystrokes", type=int, default=2_000, help="for memory")
    parser.add_argument("--rounds", type=int, default=3, help="for check and growth")
    options = parser.parse_args()
    chosen = options.rows or rows
    if unknown := set(chosen) - rows.keys():
        parser.error(f"no such row: {', '.join(unknown)}")
    if options.clones is None and {"hover", "memory"} & set(chosen):
        parser.error("hover and memory need --clones, or with make, CLONES=FOLDER")
    compileall.compile_dir(Path(gradsight.__file__).parent, quiet=1)  # as pip does for an installed package
    for name in chosen:
        with tempfile.TemporaryDirectory() as cache:
            os.environ[FOLDER_VARIABLE] = os.path.join(cache, "gradsight")
            rows[name](options)
        sys.stdout.flush()


if __name__ == "__main__":
    main()

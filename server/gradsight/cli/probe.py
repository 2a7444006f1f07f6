"""`gradsight probe`."""

from __future__ import annotations

import argparse
import json
import math
import os
import re
import sys
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from gradsight.cli import probe_output
from gradsight.cli.selection import CommandConfiguration
from gradsight.cli.status import CLEAN, FOUND, INCONCLUSIVE, WrongUse
from gradsight.cli.terminal import Terminal, note
from gradsight.engine.analysis import Analysis
from gradsight.engine.settings import DEVICES, Settings, why_no_expression
from gradsight.probe.coverage import Coverage
from gradsight.probe.entry import request_for, statement_at
from gradsight.probe.interpreter import NoInterpreter, find_interpreter
from gradsight.probe.report import Report
from gradsight.probe.request import DEFAULT_TIMEOUT, Lines, Request
from gradsight.probe.result import Result, result_of
from gradsight.probe.runner import Prober
from gradsight.probe.trial_results import limit_note, trials_of
from gradsight.probe.trial_runs import plan_trials, run_trials, subjects_of
from gradsight.project.files import Project, root_of
from gradsight.syntax.printing import relative
from gradsight.syntax.text import UnreadableSource

_STATUS = {"passed": CLEAN, "failed": FOUND, "inconclusive": INCONCLUSIVE}


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1, not {text!r}")
    return int(text)


def _seconds(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number of seconds above 0, not {text!r}")


class _Line(NamedTuple):
    file: str
    cell: int | None
    line: int


def _line(text: str) -> _Line:
    """Parse FILE:LINE. For a notebook that is `train.ipynb:cell 3:2`, or `train.ipynb:3:2`."""
    number = r"([1-9][0-9]{0,8})"
    if match := re.fullmatch(rf"(.+\.ipynb):(?:cell ?)?{number}:{number}", text, re.I):
        return _Line(match[1], int(match[2]), int(match[3]))
    if match := re.fullmatch(rf"(.+):{number}", text):
        return _Line(match[1], None, int(match[2]))
    raise argparse.ArgumentTypeError(f"expected FILE:LINE, such as train.py:42, not {text!r}")


def _expression(text: str) -> str:
    if problem := why_no_expression(text):
        raise argparse.ArgumentTypeError(problem)
    return text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [FILE | -m MODULE] [options] [-- ARGS]"
    parser.epilog = "What follows `--` goes to the script. The files that it writes are thrown away."
    add = parser.add_argument
    add("file", nargs="?", metavar="FILE", help="a script or notebook (default: the configured entry)")
    add("-m", dest="module", metavar="MODULE", help="run a module, as `python -m` does")
    add(
        "--call",
        metavar="EXPRESSION",
        help="import the file, evaluate this, and run a backward from the result",
    )
    add(
        "--until",
        type=_line,
        metavar="FILE:LINE",
        help="run on until the backward on that line has run, with its step",
    )
    add(
        "--batch",
        type=_expression,
        metavar="EXPRESSION",
        help="make every DataLoader yield this, and open no dataset; torch, nn and F are defined",
    )
    add("--python", metavar="PATH", help="default: the active environment's, the project's .venv, then PATH")
    add("--device", choices=DEVICES, help="default: auto, which is CUDA, else MPS, else the CPU")
    add("--replicas", type=_count, metavar="N", help="imitate DataParallel over N devices")
    add("--timeout", type=_seconds, metavar="SECONDS", help=f"default: {DEFAULT_TIMEOUT:g}")
    add(
        "--try-fixes",
        action="store_true",
        help="also run each fix, and compare its gradients with those of the maths as written",
    )
    add("--output-format", choices=("full", "json"), default="full", help="default: full")


def run(arguments: argparse.Namespace) -> int:
    folder, configuration = Path.cwd(), CommandConfiguration(None, None)
    given = Path(os.path.abspath(arguments.file)) if arguments.file else None
    settings = configuration.of(given or folder / "_")
    script = _script(arguments, given, settings)
    root = root_of(script) if script and not script.is_relative_to(folder) else folder
    project = Project(
        min(root, root_of(script or folder / "_"), key=lambda p: len(p.parts)), src=settings.src
    )
    analysis = Analysis(project, filter(None, [script]))
    until = arguments.until and _until(arguments.until, project)
    name = relative(script, folder) if script else arguments.module
    nothing = Coverage(script, f"Script: {name}. Backward calls that ran: none.")
    try:
        python = find_interpreter(arguments.python, folder, script and script.parent)
        request = replace(_request(arguments, settings, analysis, python, script), until=until)
    except NoInterpreter as error:
        if arguments.python:
            raise WrongUse(f"--python: {error}") from error
        reason = f"No Python was found: {error}. Name one that has PyTorch with --python."
        report, result = None, Result("inconclusive", reason, coverage=nothing)
    except UnreadableSource as error:
        reason = f"{arguments.file} cannot be run: {error}."
        report, result = None, Result("inconclusive", reason, coverage=nothing)
    else:
        report = _follow(request)
        result = result_of(report, analysis, configuration.of)
    tried = _try_fixes(report, result, analysis) if arguments.try_fixes and report else probe_output.Tried()
    if arguments.output_format == "json":
        print(json.dumps(probe_output.as_json(result, report, tried, project), indent=2))
    else:
        probe_output.print_full(Terminal(sys.stdout), result, tried, project)
    return _STATUS[result.verdict]


def _script(arguments: argparse.Namespace, given: Path | None, settings: Settings) -> Path | None:
    if arguments.module:
        if given:
            raise WrongUse("give a file or -m, not both; the script's own arguments go after `--`")
        return None
    script = given or settings.probe.entry
    if script is None:
        raise WrongUse("name a file or -m MODULE, or set `entry` in [tool.gradsight.probe]")
    if not os.path.isfile(script):
        cause = "it is a folder; name the script in it" if os.path.isdir(script) else "no such file"
        raise WrongUse(f"{arguments.file or script}: {cause}")
    return script


def _until(given: _Line, project: Project) -> Lines:
    path, line = Path(os.path.abspath(given.file)), given.line
    if not os.path.isfile(path):
        raise WrongUse(f"--until: {given.file}: no such file")
    try:
        file = project.file(path)
    except UnreadableSource as error:
        raise WrongUse(f"--until: {given.file}: {error}") from error
    if notebook := file.notebook:
        cell = next((cell for cell in notebook.cells if cell.number == given.cell), None)
        line += cell.first_line - 1 if cell else 0
        if cell is None or notebook.cell_at(line) != cell:
            raise WrongUse(f"--until: name a cell with code and a line of it, as {given.file}:CELL:LINE")
    return statement_at(project, path, line)


def _request(
    arguments: argparse.Namespace, settings: Settings, analysis: Analysis, python: Path, script: Path | None
) -> Request:
    flags = {name: getattr(arguments, name) for name in ("device", "replicas", "timeout", "batch")}
    settings = settings.overridden({"probe": {**flags, "args": arguments.args or None}}, Path.cwd())
    target = script or arguments.module
    return request_for(analysis, target, settings, python, Path.cwd(), arguments.call, bool(arguments.args))


def _follow(request: Request) -> Report:
    """The program's own output goes to stderr."""

    def show(text: str) -> None:
        try:
            sys.stderr.write(text)
            sys.stderr.flush()
        except (OSError, ValueError, AttributeError):
            pass  # stderr is closed

    _tell(f"probing with {request.python}")
    report = Prober().run(request, on_output=show)
    if report.output and not report.output.endswith("\n"):
        show("\n")
    return report


def _try_fixes(report: Report, result: Result, analysis: Analysis) -> probe_output.Tried:
    """Run each fix. The program's output is not shown, since it would only repeat the probe's."""

    def run_one(request: Request, which: str) -> Report:
        _tell(f"running {which}")
        return Prober().run(request)

    subjects = subjects_of(result, analysis)
    plan = plan_trials(report, subjects, analysis.project)
    trials = trials_of(plan, run_trials(plan, run_one), analysis.project)
    result.notes += limit_note(plan) if trials else ["There was no fix to try."]
    return probe_output.Tried(trials, {s.finding: s.fixes for s in subjects if s.status != "confirmed"})


def _tell(progress: str) -> None:
    if sys.stderr is not None and sys.stderr.isatty():
        note(progress)

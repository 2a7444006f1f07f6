"""`gradsight check`."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Mapping
from pathlib import Path

from gradsight.cli import text_output
from gradsight.cli.reports import shown
from gradsight.cli.selection import CommandConfiguration, Selection
from gradsight.cli.status import CLEAN, FOUND, WrongUse
from gradsight.cli.survey import Survey, survey
from gradsight.cli.terminal import Terminal, counted, note
from gradsight.project.cache import Cache, cache_folder
from gradsight.project.files import MAX_NOTEBOOK_BYTES
from gradsight.project.tally import tallied

STDIN = "-"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] [PATH ...]"
    add = parser.add_argument
    add("paths", nargs="*", metavar="PATH", help='files or folders (default: "."), or "-" for stdin')
    formats = ["full", "concise", "json", "github", "sarif"]
    add("--output-format", choices=formats, default="full", help="default: full")
    for flag, purpose in (("--select", "report only these rules"), ("--ignore", "do not report these rules")):
        add(flag, action="extend", type=_names, metavar="RULES", help=f"{purpose}, separated by commas")
    add("--fix", action="store_true", help="apply the fixes that keep the maths as written")
    add("--unsafe-fixes", action="store_true", help="with --fix or --diff: also those that choose for you")
    add("--diff", action="store_true", help="show what --fix would change, and write nothing")
    add("--force-exclude", action="store_true", help="apply `exclude` to the paths named here too")
    add("--stdin-filename", metavar="PATH", help="the file that stdin stands for")
    add("--no-cache", action="store_true", help="neither read nor write the disk cache")
    add("--statistics", action="store_true", help="say on stderr what was analysed, cut off and cached")


def _names(listed: str) -> list[str]:
    if names := listed.replace(",", " ").split():
        return names
    raise argparse.ArgumentTypeError("it needs a rule's name; `gradsight explain` lists them")


def run(arguments: argparse.Namespace) -> int:
    try:
        os.getcwd()
    except FileNotFoundError:
        raise WrongUse("the working directory no longer exists") from None
    configuration = CommandConfiguration(arguments.select, arguments.ignore)
    piped = _read_stdin(arguments.paths, arguments.stdin_filename)
    given, cache = (
        list(piped) or _given(arguments.paths),
        Cache(None if arguments.no_cache else cache_folder()),
    )
    selection = Selection(given, configuration, arguments.force_exclude, cache)
    if not selection.files:
        note("no Python files found")
    with tallied() as tally:
        found = survey(selection, piped, {})
        status = _report(arguments, selection, piped, found)
    if arguments.statistics:
        from gradsight.cli.statistics import print_statistics

        sys.stdout.flush()
        print_statistics(found, len(selection.files), tally, cache.folder)
    return status


def _report(
    arguments: argparse.Namespace, selection: Selection, piped: Mapping[Path, bytes], found: Survey
) -> int:
    if arguments.diff:
        return _show_diff(arguments, selection, piped, found)
    # When fixing stdin, the fixed text goes to stdout, so the findings go to stderr.
    terminal = Terminal(sys.stderr if piped and arguments.fix else sys.stdout)
    if arguments.fix:
        found = _fix(arguments, selection, piped, found, terminal)
    _print_problems(found)
    _print_findings(arguments, selection, found, terminal)
    return CLEAN if found.is_clean else FOUND


def _read_stdin(names: list[str], filename: str | None) -> dict[Path, bytes]:
    if STDIN not in names and filename is None:
        return {}
    if set(names) - {STDIN}:
        raise WrongUse("stdin cannot be checked together with other paths")
    if os.path.isdir(path := Path(os.path.abspath(STDIN if filename is None else filename))):
        raise WrongUse(f"--stdin-filename: {shown(path)} is a folder")
    content = sys.stdin.buffer.read(MAX_NOTEBOOK_BYTES + 1)
    if len(content) > MAX_NOTEBOOK_BYTES:
        raise WrongUse(f"stdin holds more than {MAX_NOTEBOOK_BYTES // 1_000_000} MB")
    return {path: content}


def _given(names: list[str]) -> list[Path]:
    if missing := [name for name in names if not os.path.exists(name)]:
        raise WrongUse(*(f"{name}: no such file or folder" for name in missing))
    return [Path(os.path.abspath(name)) for name in names or ["."]]


def _fix(
    arguments: argparse.Namespace,
    selection: Selection,
    piped: Mapping[Path, bytes],
    found: Survey,
    terminal: Terminal,
) -> Survey:
    from gradsight.cli.fixing import Fixer

    fixer = Fixer(selection, piped, arguments.unsafe_fixes)
    left = fixer.fix(found)
    for path, content in piped.items():
        sys.stdout.buffer.write(fixer.new_content(path) if fixer.applied else content)
    if not piped and not fixer.save():
        left = survey(selection, piped, {})
    _print_refusals(fixer.refused)
    if fixer.applied:
        said = (
            f"Applied {counted(len(fixer.applied), 'fix', 'fixes')} in {counted(len(fixer.changed), 'file')}."
        )
        if arguments.output_format in ("full", "concise"):
            terminal.print((said, "good"))
        elif not piped:
            note(said)
    return left


def _show_diff(
    arguments: argparse.Namespace, selection: Selection, piped: Mapping[Path, bytes], found: Survey
) -> int:
    from gradsight.cli.diff_output import print_diff
    from gradsight.cli.fixing import Fixer

    fixer = Fixer(selection, piped, arguments.unsafe_fixes)
    left = fixer.fix(found)
    for path in fixer.changed:
        print_diff(Terminal(sys.stdout), path, fixer.contents[path], fixer.new_content(path))
    sys.stdout.flush()
    _print_problems(found)
    _print_refusals(fixer.refused)
    terminal = Terminal(sys.stderr)
    fixes, files = counted(len(fixer.applied), "fix", "fixes"), counted(len(fixer.changed), "file")
    rest = f", leaving {counted(len(left.reports), 'finding')}" if left.reports else ""
    terminal.print(f"Would apply {fixes} in {files}{rest}." if fixer.applied else f"Nothing to fix{rest}.")
    _print_offer(arguments, left, terminal)
    return CLEAN if found.is_clean else FOUND


def _print_refusals(refused: Mapping[Path, str]) -> None:
    for path, cause in sorted(refused.items()):
        note(f"{shown(path)}: a fix was not applied: {cause}")


def _print_problems(found: Survey) -> None:
    for problem in found.problems:
        note(f"{shown(problem.path)}: {problem.cause}")
    for problem in found.unchecked_roots:
        note(f"{shown(problem.path)}, which can run the checked code: {problem.cause}")
    for problem in found.crashes:
        note(f"{problem.place or shown(problem.path)}: {problem.cause}")
    for text in found.misspelt:
        note(text)


def _print_findings(
    arguments: argparse.Namespace, selection: Selection, found: Survey, terminal: Terminal
) -> None:
    if arguments.output_format == "json":
        from gradsight.cli.machine_output import as_json

        terminal.stream.write(as_json(found.reports))
    elif arguments.output_format in ("github", "sarif"):
        from gradsight.cli.ci_output import as_github, as_sarif

        render = as_github if arguments.output_format == "github" else as_sarif
        terminal.stream.write(render(found.reports, [*found.problems, *found.crashes]))
    else:
        print_one = text_output.print_full if arguments.output_format == "full" else text_output.print_concise
        for report in found.reports:
            print_one(terminal, report)
        _print_offer(arguments, found, terminal)
        text_output.print_summary(terminal, found, len(selection.files))


def _print_offer(arguments: argparse.Namespace, found: Survey, terminal: Terminal) -> None:
    """Says which flags would fix more."""
    is_fixing = arguments.fix or arguments.diff
    fixable = [report.fixes for report in found.reports if report.fixes]
    safe = sum(any(fix.safe for fix in fixes) for fixes in fixable)
    offers = [f"{safe} fixable with `--fix`"] if safe and not is_fixing else []
    if len(fixable) > safe and not (is_fixing and arguments.unsafe_fixes):
        offers.append(f"{len(fixable) - safe} {'more' if offers else 'fixable'} with `--fix --unsafe-fixes`")
    if offers:
        terminal.print(f"{', '.join(offers)}.")

"""The `gradsight` command."""

from __future__ import annotations

import argparse
import atexit
import gc
import importlib
import io
import os
import sys
from collections.abc import Sequence
from contextlib import suppress

from gradsight import __version__
from gradsight.cli.status import FOUND, INTERRUPTED, WRONG_USE, WrongUse

# Each is a module here with `add_arguments` and `run`. Only the one that runs is loaded.
COMMANDS = {
    "check": "find faults in Python files and notebooks, without running them",
    "flow": "show the terms of each loss, and which parameters they train",
    "probe": "run a script for two steps, and report what backward really does",
    "explain": "show a rule's page, or find it from PyTorch's error message",
    "server": "run the language server over stdio",
}


def main(argv: Sequence[str] | None = None) -> int:
    _prepare_streams()
    atexit.register(gc.freeze)  # or Python would search all that was analysed for garbage as it exits
    try:
        try:
            return _run(list(sys.argv[1:] if argv is None else argv))
        finally:
            if not sys.stdout.closed:
                sys.stdout.flush()
    except KeyboardInterrupt:
        return INTERRUPTED
    except BrokenPipeError:
        _drop_output()
        return FOUND
    except WrongUse as error:
        _complain(*error.args)
        return WRONG_USE
    except OSError as error:  # such as a full disk
        _complain(str(error))
        _drop_output()
        return WRONG_USE


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # closed by whoever started this
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")


def _run(words: list[str]) -> int:
    if not words or words[0] not in COMMANDS:
        overview = _overview()
        overview.parse_args(words)
        overview.print_help(sys.stderr)
        return WRONG_USE
    name, *words = words
    command = importlib.import_module(f"gradsight.cli.{name}")
    description = f"{COMMANDS[name][0].upper()}{COMMANDS[name][1:]}."
    parser = argparse.ArgumentParser(prog=f"gradsight {name}", description=description, allow_abbrev=False)
    command.add_arguments(parser)
    if name == "probe":  # what follows `--` is the script's
        split = words.index("--") if "--" in words else len(words)
        parser.set_defaults(args=words[split + 1 :])
        words = words[:split]
    # Allow flags between paths, unless there is a `--`, which `parse_intermixed_args` mishandles.
    is_mixed = name == "check" and "--" not in words
    status: int = command.run(parser.parse_intermixed_args(words) if is_mixed else parser.parse_args(words))
    return status


def _overview() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gradsight",
        description="Shows what loss.backward() will do before the job runs.",
        epilog="`gradsight COMMAND --help` lists a command's flags.",
        allow_abbrev=False,
    )
    parser.add_argument("--version", action="version", version=f"gradsight {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, summary in COMMANDS.items():
        commands.add_parser(name, help=summary)
    return parser


def _complain(*problems: str) -> None:
    from gradsight.cli.terminal import note

    with suppress(OSError):
        for problem in problems:
            note(problem)


def _drop_output() -> None:
    """Discard output that cannot be written, or Python would try again at exit and complain."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())

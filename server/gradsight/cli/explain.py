"""`gradsight explain`."""

from __future__ import annotations

import argparse
import sys

from gradsight.cli.status import CLEAN, WrongUse
from gradsight.cli.terminal import Terminal
from gradsight.engine.settings import unknown
from gradsight.ide import rule_pages


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [RULE | ERROR | -]"
    purpose = 'a rule, an error message, a traceback, or "-" for stdin (default: list the rules)'
    parser.add_argument("words", nargs="*", metavar="RULE", help=purpose)


def run(arguments: argparse.Namespace) -> int:
    terminal, summaries = Terminal(sys.stdout), rule_pages.summaries()
    if not arguments.words:
        column = max(map(len, summaries)) + 2
        for rule, summary in summaries.items():
            terminal.paragraph((rule.ljust(column), "bold"), summary)
        return CLEAN
    text = (
        sys.stdin.buffer.read().decode(errors="replace")
        if arguments.words == ["-"]
        else " ".join(arguments.words)
    )
    rules = rule_pages.rules_for(text)
    if not rules and len(text.split()) == 1:
        raise WrongUse(unknown("rule", text.strip(), summaries))
    if not rules:
        raise WrongUse("no rule explains that message; `gradsight explain` lists the rules")
    others = ", ".join(f"`{rule}`" for rule in rules[1:])
    terminal.markdown(rule_pages.page(rules[0]) + (f"\nSee also {others}.\n" if others else ""))
    return CLEAN

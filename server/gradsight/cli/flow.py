"""`gradsight flow`."""

from __future__ import annotations

import argparse
import json
import os
import sys
from collections.abc import Iterable
from pathlib import Path

from gradsight.cli.reports import place_in, shown
from gradsight.cli.selection import CommandConfiguration, Selection
from gradsight.cli.status import CLEAN, FOUND, WrongUse
from gradsight.cli.terminal import Terminal, note
from gradsight.engine.analysis import Analysis
from gradsight.flow.as_json import flows_as_json
from gradsight.flow.as_mermaid import flows_as_mermaid
from gradsight.flow.locations import Locate, Location
from gradsight.flow.model import Flow
from gradsight.flow.of_file import NO_BACKWARD, flows_of_file
from gradsight.flow.tree import tree_of
from gradsight.project.cache import Cache, cache_folder
from gradsight.project.files import Project
from gradsight.syntax.text import Span


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "None of the code is run. `gradsight probe` adds the numbers."
    add = parser.add_argument
    add("file", metavar="FILE", help="a script, a module or a notebook")
    add("--output-format", choices=("full", "json", "mermaid", "svg"), default="full", help="default: full")


def run(arguments: argparse.Namespace) -> int:
    if not os.path.isfile(arguments.file):
        cause = "it is a folder; name a file in it" if os.path.isdir(arguments.file) else "no such file"
        raise WrongUse(f"{arguments.file}: {cause}")
    path = Path(os.path.abspath(arguments.file))
    selection = Selection([path], CommandConfiguration(None, None), False, Cache(cache_folder()))
    ((project, _),) = selection.projects({})
    flows, problems = flows_of_file(Analysis(project, [path]), path)
    for text in problems or ([] if flows else [NO_BACKWARD]):
        note(f"{shown(path)}: {text}")
    if arguments.output_format == "json":
        print(json.dumps(flows_as_json(flows, locator(project)), indent=2))
    elif arguments.output_format == "mermaid":
        sys.stdout.write(flows_as_mermaid(flows, locator(project)))
    elif arguments.output_format == "svg":
        from gradsight.flow.as_svg import flows_as_svg  # only this needs the layout library

        sys.stdout.write(flows_as_svg(flows, locator(project), problems).text)
    else:
        print_trees(Terminal(sys.stdout), flows, project)
    return FOUND if problems else CLEAN


def locator(project: Project) -> Locate:
    def locate(span: Span) -> Location:
        inside, cell = place_in(project, span)
        return Location(shown(inside.path), inside.start.line, cell)

    return locate


def print_trees(terminal: Terminal, flows: Iterable[Flow], project: Project) -> None:
    """Print the flows with an empty line between them."""
    for index, flow in enumerate(flows):
        if index:
            terminal.print()
        for line in tree_of(flow, locator(project)):
            terminal.print(*line.parts)

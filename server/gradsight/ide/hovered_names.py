"""The name under the pointer."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import NamedTuple

from gradsight.fixes import rewrites
from gradsight.project.files import Project
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.navigation import nodes_on_line
from gradsight.syntax.text import Position, Span, UnreadableSource


class Name(NamedTuple):
    site: Site
    span: Span  # of the last part of a dotted name
    call: Site | None  # the call, if the name is being called


def hovered_name(project: Project, path: Path, position: Position) -> Name | None:
    try:
        return _name_at(project.file(path), position)
    except (UnreadableSource, RecursionError):
        return None


def _name_at(file: SourceFile, position: Position) -> Name | None:
    for node, parent in nodes_on_line(file.tree, position.line):
        if isinstance(node, ast.Name | ast.Attribute | ast.arg):
            site = Site(file, node)
            span = rewrites.name_span(site)
            if isinstance(node, ast.arg):
                span = span._replace(end=Position(span.start.line, span.start.column + len(node.arg)))
            if span.start <= position < span.end:
                is_called = isinstance(parent, ast.Call) and parent.func is node
                return Name(
                    site, span, site.at(parent) if isinstance(parent, ast.Call) and is_called else None
                )
        elif isinstance(node, ast.Constant) and isinstance(parent, ast.Subscript) and parent.slice is node:
            span = file.span(node)  # the key of `losses["total"]`
            if span.start <= position < span.end:
                return Name(Site(file, parent), span, None)
    return None

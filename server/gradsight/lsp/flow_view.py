"""The flows of an open file, as a picture or a tree with the places that it leads to. Runs on the worker."""

from __future__ import annotations

from lsprotocol import types

from gradsight.flow.as_svg import flows_as_svg
from gradsight.flow.captions import Caption
from gradsight.flow.locations import Locate, Location
from gradsight.flow.model import Flow
from gradsight.flow.of_file import NO_BACKWARD, flows_of_file
from gradsight.flow.tree import Line, tree_of
from gradsight.lsp.documents import Document
from gradsight.lsp.snapshot import WorkspaceSnapshot
from gradsight.syntax.printing import printable, relative
from gradsight.syntax.text import Span


def flow_view(
    snapshot: WorkspaceSnapshot, document: Document, uri: str, position: types.Position | None, is_svg: bool
) -> dict[str, object]:
    analysis, convert = snapshot.view(document)
    flows, problems = flows_of_file(analysis, document.path)
    if snapshot.probed:
        flows = snapshot.probed.flows(flows, document.path)

    def locate(span: Span) -> Location:
        cell, inside = convert.in_cell(span)
        return Location(relative(span.path, analysis.project.root), inside.start.line, cell)

    if is_svg:
        text, spans = flows_as_svg(flows, locate, problems, is_themed_outside=True)
        places: list[Span | None] = [*spans]
    else:
        lines = _trees(flows, problems, locate)
        text = "\n".join("".join(printable(part.text) for part in line.parts) for line in lines)
        places = [line.span for line in lines]
    line = convert.from_client(document, uri, position).line if position else 0
    asked = [
        flow.caller or flow.span  # the place that the flow's title links to
        for flow in flows
        for span in (flow.span, flow.caller)
        if span and span.path == document.path and span.start.line <= line <= span.end.line
    ]
    return {
        "text": text,
        "places": [span and convert.location(span) for span in places],
        "focus": places.index(asked[0]) if asked else None,
    }


def _trees(flows: list[Flow], problems: list[str], locate: Locate) -> list[Line]:
    notes = [[Line([Caption(text)])] for text in problems or ([] if flows else [NO_BACKWARD])]
    blocks = [*notes, *(tree_of(flow, locate) for flow in flows)]
    return [line for block in blocks for line in (Line([]), *block)][1:]

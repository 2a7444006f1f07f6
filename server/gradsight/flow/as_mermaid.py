"""Flows as one Mermaid flowchart."""

from __future__ import annotations

import re
from collections.abc import Iterable

from gradsight.flow import captions
from gradsight.flow.diagram import diagram_of
from gradsight.flow.locations import Locate
from gradsight.flow.model import Flow
from gradsight.syntax.printing import printable

# Outlines only, so that the page's theme chooses the fill and the text.
_OUTLINES = {
    "trained": "stroke:#2da44e",
    "not-optimized": "stroke:#bf8700",
    "frozen": "stroke:#8c959f,stroke-dasharray:2 3",
    "cut": "stroke:#e5484d,stroke-dasharray:6 4",
    "unknown": "stroke:#bf8700,stroke-dasharray:2 3",
}
_ARROWS = {"cut": "-.-x", "frozen": "-.-", "unknown": "-.->"}
# Even between quotes, Mermaid reads HTML, Markdown, maths, icons, directives and `direction LR`. So all but
# plainly harmless characters are escaped, including a leading list marker and a `_` at a word's edge.
_SPECIAL = re.compile(r"[^A-Za-z0-9 _.,=()/+-]|^[^A-Za-z]|(?<![A-Za-z0-9])_|_(?![A-Za-z0-9])|(?<=direction) ")


def flows_as_mermaid(flows: Iterable[Flow], locate: Locate) -> str:
    lines, styles, count = ["flowchart LR"], [], 0
    for number, flow in enumerate(flows, 1):
        boxes, arrows = diagram_of(flow, locate)
        ids = {box: f"b{number}n{index}" for index, box in enumerate(boxes)}
        title = "".join(part.text for part in captions.title(flow, locate))
        lines += [f"  subgraph b{number} [{_label([title])}]", "    direction LR"]
        for box in boxes:
            lines.append(f"    {ids[box]}[{_label([box.name, *(row.caption.text for row in box.rows)])}]")
            styles += [f"  style {ids[box]} {_OUTLINES[box.kind]}"] if box.kind in _OUTLINES else []
        for arrow in arrows:
            label = f"|{_label([arrow.stop.how])}|" if arrow.stop else ""
            lines.append(f"    {ids[arrow.start]} {_ARROWS.get(arrow.kind, '-->')}{label} {ids[arrow.end]}")
            styles += [f"  linkStyle {count} {_OUTLINES['cut']}"] if arrow.kind == "cut" else []
            count += 1
        if remarks := captions.remarks(flow):
            lines.append(f"    b{number}remarks>{_label(remark.text for remark in remarks)}]")
        lines.append("  end")
    return "\n".join([*lines, *styles, ""])


def _label(lines: Iterable[str]) -> str:
    escaped = (_SPECIAL.sub(lambda found: f"#{ord(found[0])};", printable(line)) for line in lines)
    return f'"{"<br>".join(escaped) or " "}"'

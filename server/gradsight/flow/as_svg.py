"""Flows as one SVG, for a file and for the editor's view.

Attributes give the light colours, which any viewer shows. Classes let a style sheet give others.
"""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import NamedTuple
from xml.etree.ElementTree import Element, SubElement, tostring

from gradsight.flow import captions
from gradsight.flow.captions import Caption
from gradsight.flow.diagram import Arrow, Box, Row, diagram_of
from gradsight.flow.layout import Frame, laid_out
from gradsight.flow.locations import Locate
from gradsight.flow.model import Flow
from gradsight.flow.of_file import NO_BACKWARD
from gradsight.syntax.printing import printable
from gradsight.syntax.text import Span

# The font is monospaced so that a text's width is known without measuring it.
FONTS = "ui-monospace, Menlo, Consolas, 'DejaVu Sans Mono', 'Liberation Mono', monospace"
FONT_SIZE, CELL, LINE = 12, 7.3, 16
MARGIN, PADDING = 12, 8
BOX_CELLS, LIST_CELLS, PROSE_CELLS = 22, 44, 56  # line widths, in characters
MAX_ROW_LINES = 4  # the tooltip has the rest
_COLOURS = {  # light, dark
    "page": ("#ffffff", "#1f1f1f"),
    "card": ("#f6f8fa", "#2a2a2a"),
    "plain": ("#1f2328", "#e0e0e0"),
    "dim": ("#59636e", "#a6a6a6"),
    "margin": ("#0969da", "#4daafc"),
    "good": ("#1a7f37", "#89d185"),
    "warning": ("#8a5c00", "#e2c08d"),
    "bad": ("#cf222e", "#ff7b72"),
}
_STROKES = {  # a colour and dashes, so that colour is never the only sign
    "term": ("margin", "none"),
    "optimizer": ("dim", "none"),
    "update": ("dim", "none"),
    "trained": ("good", "none"),
    "not-optimized": ("warning", "none"),
    "frozen": ("dim", "2 3"),
    "cut": ("bad", "6 4"),
    "unknown": ("warning", "2 3"),
}


class Picture(NamedTuple):
    text: str  # ASCII
    places: list[Span]  # each `data-place` is an index into these


def flows_as_svg(
    flows: Sequence[Flow], locate: Locate, notes: Sequence[str] = (), is_themed_outside: bool = False
) -> Picture:
    svg = Element("svg", {"xmlns": "http://www.w3.org/2000/svg", "font-family": FONTS})
    if not is_themed_outside:
        rules = (
            f".fill-{name}{{fill:{dark}}}.stroke-{name}{{stroke:{dark}}}"
            for name, (_, dark) in _COLOURS.items()
        )
        SubElement(svg, "style").text = f"@media (prefers-color-scheme:dark){{{''.join(rules)}}}"
    _add(svg, "rect", width="100%", height="100%", **_paint(fill="page"))
    sheet = _Sheet(locate)
    for note in notes or ([] if flows else [NO_BACKWARD]):
        sheet.prose(svg, Caption(f"{note[0].upper()}{note[1:]}.", "warning"))
    for flow in flows:
        sheet.flow(svg, flow)
    width, height = sheet.right + MARGIN, sheet.bottom + MARGIN
    svg.attrib |= {"font-size": f"{FONT_SIZE}", "width": f"{width}", "height": f"{height}"}
    svg.set("viewBox", f"0 0 {width} {height}")
    return Picture(tostring(svg, "us-ascii").decode() + "\n", list(sheet.places))


class _Sheet:
    """Draws from the top down."""

    def __init__(self, locate: Locate) -> None:
        self.locate = locate
        self.places: dict[Span, int] = {}
        self.right = self.bottom = MARGIN
        self._ids: dict[Box, str] = {}

    def flow(self, svg: Element, flow: Flow) -> None:
        if self.bottom > MARGIN:
            _add(
                svg,
                "line",
                x2="100%",
                y1=self.bottom + LINE,
                y2=self.bottom + LINE,
                opacity=0.3,
                **_paint(stroke="dim"),
            )
            self.bottom += 2 * LINE
        whole = _add(svg, "g", **{"class": "flow"})
        title = "".join(part.text for part in captions.title(flow, self.locate))
        self.prose(
            self._part(whole, "heading", printable(title), flow.caller or flow.span),
            Caption(title, "bold"),
            MAX_ROW_LINES,
        )
        for remark in captions.remarks(flow):
            self.prose(whole, remark)
        diagram = diagram_of(flow, self.locate)
        self._ids |= {box: f"{index}" for index, box in enumerate(diagram.boxes, len(self._ids))}
        rows = {box: _rows(box) for box in diagram.boxes}
        top = self.bottom + LINE + 2 * PADDING
        frames = {
            box: frame._replace(x=frame.x + MARGIN, y=frame.y + top)
            for box, frame in laid_out(diagram, _sizes(rows)).items()
        }
        for column, x in {box.column: frame.x for box, frame in frames.items()}.items():
            _write(whole, [column], "dim", x, self.bottom + PADDING)
        for arrow in diagram.arrows:
            others = sorted(
                (each.start for each in diagram.arrows if each.end is arrow.end), key=frames.__getitem__
            )
            entry = (others.index(arrow.start) + 1) / (len(others) + 1)
            self._arrow(whole, arrow, frames[arrow.start], frames[arrow.end], entry)
        for box in sorted(frames, key=frames.__getitem__):  # keyboard focus follows this order
            self._box(whole, box, rows[box], frames[box])

    def prose(self, parent: Element, caption: Caption, limit: int | None = None) -> None:
        lines = _wrapped(caption.text, PROSE_CELLS, limit)
        _write(parent, lines, caption.style, MARGIN, self.bottom)
        self.right = max(self.right, MARGIN + _width(lines))
        self.bottom += LINE * len(lines) + 2

    def _box(self, parent: Element, box: Box, rows: list[tuple[Row, list[str]]], frame: Frame) -> None:
        part = self._part(parent, f"box {box.kind}", box.tip, box.span)
        part.set("data-box", self._ids[box])
        colour, dashes = _STROKES[box.kind]
        paint = {**_paint("card", colour), "stroke-width": 1.5, "stroke-dasharray": dashes}
        _add(part, "rect", **frame._asdict(), rx=6, **paint)
        y = frame.y + PADDING
        for row, lines in rows:
            tip = row.tip or printable(row.caption.text)
            holder = self._part(part, "row", tip, row.span) if row.span or row.tip else part
            _write(holder, lines, row.caption.style, frame.x + PADDING, y)
            y += LINE * len(lines)
        self.right = max(self.right, frame.x + frame.width)
        self.bottom = max(self.bottom, frame.y + frame.height)

    def _arrow(self, parent: Element, arrow: Arrow, start: Frame, end: Frame, entry: float) -> None:
        """`entry` is where the arrow meets the end box's side, from 0 (top) to 1 (bottom)."""
        part = self._part(parent, f"arrow {arrow.kind}", arrow.tip, arrow.stop.span if arrow.stop else None)
        part.attrib |= {"data-start": self._ids[arrow.start], "data-end": self._ids[arrow.end]}
        part.attrib.pop("tabindex", None)  # a row of the box leads to the same place
        colour, dashes = _STROKES[arrow.kind]
        if arrow.share is not None and arrow.share < captions.FAINT_SHARE:
            colour = "warning"
        x0, y0 = start.x + start.width, start.y + start.height // 2
        x1, y1 = end.x - 9, end.y + round(end.height * entry)
        middle, thickness = (x0 + x1) // 2, 1.5 if arrow.share is None else round(0.6 + 3 * arrow.share, 1)
        line = {"stroke-width": thickness, "stroke-dasharray": dashes, **_paint(stroke=colour)}
        _add(part, "path", d=f"M{x0} {y0}C{middle} {y0} {middle} {y1} {x1} {y1}", **line)
        if arrow.kind in ("cut", "frozen"):
            tip = (
                f"M{x1 - 4} {y1 - 5}l10 10m0 -10l-10 10" if arrow.kind == "cut" else f"M{x1 + 2} {y1 - 5}v10"
            )
            _add(part, "path", d=tip, **{"stroke-width": 2.5, **_paint(stroke=colour)})
        else:
            _add(part, "path", d=f"M{x1} {y1 - 4.5}l8 4.5l-8 4.5z", **_paint(fill=colour))

    def _part(self, parent: Element, classes: str, tip: str, span: Span | None) -> Element:
        part = _add(parent, "g", **{"class": classes})
        SubElement(part, "title").text = tip
        if span is not None:
            index = self.places.setdefault(span, len(self.places))
            part.attrib |= {"data-place": f"{index}", "tabindex": "0", "role": "link"}
        return part


def _rows(box: Box) -> list[tuple[Row, list[str]]]:
    rows = [Row(Caption(box.name, "bold")), *box.rows]
    listed = (_cells(printable(row.caption.text)) for row in rows if row.tip)
    room = min(max(BOX_CELLS, max(listed, default=0)), LIST_CELLS)
    return [(row, _wrapped(row.caption.text, room, MAX_ROW_LINES)) for row in rows]


def _sizes(rows: dict[Box, list[tuple[Row, list[str]]]]) -> dict[Box, tuple[int, int]]:
    """The boxes of a column are equally wide, so that no arrow passes behind one."""
    lines = {box: [line for _, wrapped in inner for line in wrapped] for box, inner in rows.items()}
    widths: dict[str, int] = {}
    for box in lines:
        widths[box.column] = max(widths.get(box.column, _width([box.column])), _width(lines[box]))
    return {box: (widths[box.column] + 2 * PADDING, LINE * len(lines[box]) + 2 * PADDING) for box in lines}


def _wrapped(text: str, room: int, limit: int | None) -> list[str]:
    """Broken between words, else after the parts of a name or a path, else anywhere."""
    lines = [""]
    for word in re.findall(r"\S+ *|\s", printable(text)):
        for part in [word] if _cells(word.rstrip()) <= room else re.split(r"(?<=[._/(\[])", word):
            for piece in [part] if _cells(part.rstrip()) <= room else part:
                if _cells(lines[-1] + piece.rstrip()) > room:
                    lines.append("")
                lines[-1] += piece
    lines = [line.rstrip() for line in lines]
    return (
        lines if limit is None or len(lines) <= limit else [*lines[: limit - 1], lines[limit - 1][:-1] + "…"]
    )


def _cells(text: str) -> int:
    return sum(1 + (unicodedata.east_asian_width(sign) in "WF") for sign in text)


def _width(lines: Iterable[str]) -> int:
    return round(CELL * max(map(_cells, lines)))


def _write(parent: Element, lines: list[str], style: str, x: int, top: int) -> None:
    paint = _paint(fill=style if style in _COLOURS else "plain")
    paint |= {"font-weight": "bold"} if style == "bold" else {}
    for index, line in enumerate(lines):
        _add(parent, "text", x=x, y=top + LINE * index + FONT_SIZE, **paint).text = line


def _paint(fill: str = "", stroke: str = "") -> dict[str, str]:
    chosen = {side: name for side, name in (("fill", fill), ("stroke", stroke)) if name}
    classes = " ".join(f"{side}-{name}" for side, name in chosen.items())
    return {"class": classes, "fill": "none", **{side: _COLOURS[name][0] for side, name in chosen.items()}}


def _add(parent: Element, tag: str, **attributes: object) -> Element:
    return SubElement(parent, tag, {name: str(value) for name, value in attributes.items()})

"""A flow as boxes and arrows, which Mermaid and the SVG both draw."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, replace
from typing import NamedTuple

from gradsight.flow import captions
from gradsight.flow.captions import Caption
from gradsight.flow.locations import Locate
from gradsight.flow.model import Flow, Group, Link, Status, Stop, Term
from gradsight.syntax.printing import printable
from gradsight.syntax.text import Span

MAX_APART = 6  # with more groups than this, those with equal answers share a box
TERMS, PARAMETERS, OPTIMIZERS = COLUMNS = ("terms", "parameters", "optimizers")


class Row(NamedTuple):
    caption: Caption
    span: Span | None = None  # where a click leads, if not to the box's own place
    tip: str = ""


@dataclass(frozen=True, eq=False)
class Box:
    column: str
    kind: str  # a status, "term" or "optimizer"
    name: str
    span: Span | None
    rows: list[Row]
    tip: str  # all that is known of it, in lines


class Arrow(NamedTuple):
    start: Box
    end: Box
    kind: str  # a status, or "update"
    tip: str
    stop: Stop | None = None
    share: float | None = None


class Diagram(NamedTuple):
    boxes: list[Box]
    arrows: list[Arrow]


def diagram_of(flow: Flow, locate: Locate) -> Diagram:
    terms = {term.name: _term(term, locate) for term in flow.terms}
    optimizers = {
        name: Box(OPTIMIZERS, "optimizer", name, span, _place(span, locate), _tip(name, span, [], locate))
        for name, span in {
            **{name: None for group in flow.groups for name in group.optimizers},
            **{each.name: each.span for each in flow.optimizers},
        }.items()
    }
    alike: dict[Hashable, list[Group]] = {}
    for index, group in enumerate(flow.groups):
        alike.setdefault(_answer(group) if len(flow.groups) > MAX_APART else index, []).append(group)
    boxes, arrows = [], []
    for groups in alike.values():
        first = groups[0]
        boxes.append(box := _group(first, locate) if len(groups) == 1 else _folded(groups, locate))
        if len(alike) > MAX_APART and first.terms:  # say which terms, as their boxes may be off screen
            box.rows.insert(1, Row(Caption(f"from {', '.join(first.terms)}")))
        for link in (link for link in first.links if link.term in terms):
            stop = captions.stop_of(link, first) if link.status is Status.CUT else None
            said = captions.of_stop(stop, locate) if stop else captions.of_status(link.status)
            shares = [share for group in groups if (share := _share(link.term, group)) is not None]
            tip = printable(f"{link.term} to {box.name}: {said.text}")
            arrows.append(
                Arrow(terms[link.term], box, link.status.value, tip, stop, max(shares, default=None))
            )
        for name in first.optimizers:
            arrows.append(Arrow(box, optimizers[name], "update", printable(f"{name} updates {box.name}")))
    return Diagram([*terms.values(), *boxes, *optimizers.values()], arrows)


def _answer(group: Group) -> Hashable:
    """The key by which groups share a box: all that the box would say about each."""
    links = tuple((link.term, link.status, link.cut, captions.is_faint(link, group)) for link in group.links)
    return group.status, group.cut, group.optimizers, group.moved, links


def _share(term: str, group: Group) -> float | None:
    link = next(link for link in group.links if link.term == term)
    return captions.share_of(link, group) if term in group.terms else None


def _term(term: Term, locate: Locate) -> Box:
    facts = captions.of_term(term, locate)
    rows = [*_place(term.span, locate), *_rows(facts, term.cut)]
    kind = Status.CUT.value if term.cut else "term"
    return Box(TERMS, kind, term.name, term.span, rows, _tip(term.name, term.span, facts, locate))


def _group(group: Group, locate: Locate) -> Box:
    rows = _rows(captions.of_group(group, locate), group.cut)
    for link in group.links:
        if facts := _news(link, group, locate):
            rows += _rows([_of_link(link, facts[-1:])], captions.stop_of(link, group))
    return Box(PARAMETERS, group.status.value, group.name, group.span, rows, _group_tip(group, locate))


def _folded(groups: list[Group], locate: Locate) -> Box:
    first, counts = groups[0], [group.tensors for group in groups]
    tensors = None if None in counts else sum(filter(None, counts))
    links = tuple(replace(link, gradient_norm=None) for link in first.links)
    whole = replace(first, name=f"{len(groups)} alike", tensors=tensors, links=links, gradient_norm=None)
    box = _group(replace(whole, span=None), locate)
    for link in first.links:
        if captions.is_faint(link, first):
            box.rows.append(Row(Caption(f"{link.term}: under {captions.FAINT_SHARE:.1%} in each", "warning")))
    for group in groups:
        measured = "" if (norm := captions.norm_of(group)) is None else f", norm {norm:.2g}"
        box.rows.append(Row(Caption(f"• {group.name}{measured}"), group.span, _group_tip(group, locate)))
    return box


def _news(link: Link, group: Group, locate: Locate) -> list[Caption]:
    """The link's captions, unless the group's own rows say the same."""
    facts = captions.of_link(link, group, locate)
    is_only_feeder = group.terms == [link.term] and group.gradient_norm is not None
    return [] if is_only_feeder or facts == captions.of_group(group, locate)[:1] else facts


def _of_link(link: Link, facts: list[Caption]) -> Caption:
    said = ", ".join(fact.text for fact in facts)
    return Caption(f"{link.term}: {said}", facts[-1].style) if facts else Caption(link.term)


def _rows(facts: list[Caption], stop: Stop | None) -> list[Row]:
    return [Row(fact, stop.span if stop and fact.style == "bad" else None) for fact in facts]


def _place(span: Span | None, locate: Locate) -> list[Row]:
    return [Row(Caption(str(locate(span)), "dim"))] if span else []


def _group_tip(group: Group, locate: Locate) -> str:
    links = (_of_link(link, captions.of_link(link, group, locate)) for link in group.links)
    facts = [*captions.of_group(group, locate), *(Caption(f"from {link.text}") for link in links)]
    facts += (Caption(f"updated by {name}") for name in group.optimizers)
    return _tip(group.name, group.span, facts, locate)


def _tip(name: str, span: Span | None, facts: list[Caption], locate: Locate) -> str:
    lines = [f"{name} ({locate(span)})" if span else name, *(fact.text for fact in facts)]
    return "\n".join(map(printable, lines))

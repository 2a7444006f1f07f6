"""The terms of a loss in a hover: a table of them, and what each trains."""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import takewhile
from typing import NamedTuple

from gradsight.domain import shapes
from gradsight.domain.trace import ObservedValue, Trace
from gradsight.flow.backwards import flow_of_loss
from gradsight.flow.model import Flow, Status, Term
from gradsight.flow.terms import TracedTerm, terms_among
from gradsight.ide.hover_facts import trace_of
from gradsight.ide.hover_text import Table, code
from gradsight.syntax.files import Site

MAX_ROWS = 8
MAX_GROUPS = 4  # groups that one cell lists
MAX_CASES = 12  # passes and branches of one loss that are read
_NUMBER = re.compile(r"-?[\d.]+(e-?\d+)?")


class Breakdown(NamedTuple):
    table: Table | None = None
    notes: tuple[str, ...] = ()  # shown below the table
    trains: str = ""  # what the loss trains, if it is a scalar with one term


def breakdown(site: Site, seen: list[ObservedValue], traces: list[Trace]) -> Breakdown:
    """The terms of the loss as one entry saw them, a script's if there is one."""
    known = [observed for observed in seen if observed.snapshot]
    if not known:
        return Breakdown()
    entry = min((observed.entry for observed in known), key=lambda entry: entry.function is not None)
    trace = trace_of(entry, traces)
    losses = [(o.snapshot, o.guard) for o in known if o.entry is entry and o.snapshot][:MAX_CASES]
    terms = terms_among(trace, entry, losses)
    # Terms that never share a run are alternatives, not a sum.
    is_sum = any(a.repeats or (a is not b and a.runs & b.runs) for a in terms[:MAX_ROWS] for b in terms)
    is_scalar = all(shapes.is_single(loss.shape) for loss, _ in losses)
    if not is_sum and (len(terms) > 1 or not is_scalar or terms[0].term.has_gradient is False):
        return Breakdown()
    loss, runs = next((case for case in losses if trace.logic.happens_by_default(case[1])), losses[0])
    flow = flow_of_loss(trace, site.file.path, entry, loss)
    # The flow is drawn for that value, and with the options at their defaults.
    drawn = [each for each in terms if each.runs & runs]
    drawn = [each for each in drawn if trace.logic.happens_by_default(each.runs & runs)] or drawn
    if not is_sum:
        trains = _trains(terms[0], drawn, flow)
        return Breakdown(trains="" if trains == "unknown" else trains)
    shown = _largest(terms)
    rows = [(_name(each), _weight(each), _reduction(each), _trains(each, drawn, flow)) for each in shown]
    header: tuple[str, ...] = ("term", "weight", "reduction", "trains")
    width = len(header) if any(row[-1] != "unknown" for row in rows) else len(header) - 1
    table = Table(header[:width], tuple(row[:width] for row in rows))
    return Breakdown(table, tuple(_notes(terms, shown)))


def _largest(terms: list[TracedTerm]) -> list[TracedTerm]:
    """The terms that fit in the table, in code order. Cut and growing ones win, then large weights."""
    if len(terms) <= MAX_ROWS:
        return terms

    def rank(at: int) -> tuple[bool, bool, bool, float]:
        each = terms[at]
        size = 1 if each.size is None else abs(each.size)
        return not each.term.cut, not each.term.grows_with_batch, each.is_optional, -size

    return [terms[at] for at in sorted(sorted(range(len(terms)), key=rank)[: MAX_ROWS - 1])]


def _name(each: TracedTerm) -> str:
    when = ", added up in a loop" * each.repeats + ", on some runs" * each.is_optional
    return f"{code(each.term.name)}, {each.site.place()}{when}"


def _weight(each: TracedTerm) -> str:
    term = each.term
    text = _number_or_code(term.weight) + (f" = {term.weight_value}" if term.weight_value else "")
    return (
        text
        if each.inner_weight in ("1", "-1")
        else f"{text}, and {_number_or_code(each.inner_weight)} inside it"
    )


def _number_or_code(weight: str) -> str:
    return weight if _NUMBER.fullmatch(weight) or weight == "varies" else code(weight)


def _reduction(each: TracedTerm) -> str:
    term = each.term
    first = term.reduction + (f" over {_axes(term.over)}" if term.over else "")
    inner = [step.how + (f" over {_axes(step.over)}" if step.over else "") for step in each.steps[1:]]
    return ", of a ".join([first, *inner]) + ": grows with the batch" * bool(term.grows_with_batch)


def _axes(over: str) -> str:
    words, parenthesis, shape = over.partition("(")
    return words + (code(parenthesis + shape) if parenthesis else "")


def _trains(each: TracedTerm, drawn: list[TracedTerm], flow: Flow | None) -> str:
    term = each.term
    if term.cut:
        return f"nothing: cut by {code(term.cut.how)}"
    if term.has_gradient is False:
        return "nothing: it has no gradient"
    name = _name_in(flow, term, drawn) if flow else None
    if flow is None or name is None:
        return "unknown"
    links = [(group.name, link.status) for group in flow.groups for link in group.links if link.term == name]
    trained, idle, unknown = (
        [group for group, status in links if status is wanted]
        for wanted in (Status.TRAINED, Status.NOT_OPTIMIZED, Status.UNKNOWN)
    )
    parts = [_modules(trained)] if trained else ["nothing"] if flow.is_complete else []
    if unknown:
        parts.append(f"perhaps {_modules(unknown)}")
    elif trained and not flow.is_complete:
        parts.append("perhaps more")
    if idle:
        parts.append(f"reaches {_modules(idle)} with no step")
    return "; ".join(parts) or "unknown"


def _name_in(flow: Flow, term: Term, drawn: list[TracedTerm]) -> str | None:
    """The term's name in `flow`. That may differ, since a flow with fewer terms needs shorter names."""
    if not any(each.term is term for each in drawn):
        return None
    there = [other.name for other in flow.terms if other.span == term.span]
    if len(there) == 1 == sum(each.term.span == term.span for each in drawn):
        return there[0]
    return term.name if any(other.name == term.name for other in flow.terms) else None


def _modules(names: list[str]) -> str:
    """The names as text. Many parts of one network become, say, "5 parts of `model.encoder`"."""
    networks: dict[str, list[list[str]]] = {}
    for name in names:
        path = re.split(r"(?=[.\[])", name)
        networks.setdefault("".join(path[: 1 + (path[0] == "self")]), []).append(path)
    phrases = []
    for paths in networks.values():
        if len(names) > MAX_GROUPS and len(paths) > 2:
            common = takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False))
            phrases.append(f"{len(paths)} parts of {code(''.join(parts[0] for parts in common))}")
        else:
            phrases += (code("".join(path)) for path in paths)
    return _listed(phrases)


def _listed(names: list[str]) -> str:
    shown = names if len(names) <= MAX_GROUPS else names[: MAX_GROUPS - 1]
    more = len(names) - len(shown)
    return ", ".join(shown) + (f" and {more} more" if more else "")


def _notes(terms: list[TracedTerm], shown: list[TracedTerm]) -> Iterator[str]:
    if more := len(terms) - len(shown):
        yield f"And {more} more terms, of {len(terms)} in all."
    live = [each for each in terms if each.term.has_gradient is not False]
    growing = [each for each in live if each.term.grows_with_batch]
    steady = [e for e in live if e.term.grows_with_batch is False and any(e.runs & g.runs for g in growing)]
    if steady:
        grows = f"{_named(growing)} {'grow' if growing[1:] else 'grows'} with the batch"
        stays = f"{_named(steady)} {'do' if steady[1:] else 'does'} not"
        yield f"{grows} and {stays}, so the batch size changes their balance."


def _named(terms: list[TracedTerm]) -> str:
    return _listed([code(each.term.name) for each in terms])

"""The terms of a loss: its parts under the user's names, with one term for a line that repeats."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from itertools import combinations
from typing import NamedTuple, TypeVar

from gradsight.domain.guards import KNOWN, Guard, TooComplex
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Cut, Snapshot
from gradsight.domain.trace import Entry, Trace
from gradsight.flow import weights
from gradsight.flow.model import Stop, Term
from gradsight.flow.parts import Splitter
from gradsight.flow.reductions import Step
from gradsight.flow.term_names import MAX_CODE, Named, Piece, name_terms
from gradsight.syntax.files import Site

T = TypeVar("T", bound=Hashable)
MAX_COMPARED = 64  # pieces of one term that are compared
MAX_WRITTEN = 3  # weights of one value that are written out
_SPELLED = {
    "data": ".data",
    "frozen": "requires_grad=False",
    "no_grad": "no_grad",
    "discrete sample": ".sample()",
    "torch.tensor of a list": "torch.tensor()",
    **{name: f"{name}()" for name in ("float", "int", "Variable", "checkpoint", "torch.tensor")},
}


class TracedTerm(NamedTuple):
    term: Term
    # The term's value as it entered the sum, one for each loop pass that adds it. If `term.cut` is set, the
    # value before the cut.
    values: tuple[Snapshot, ...]
    site: Site
    runs: Guard  # the runs on which the loss has this term
    overall: tuple[str, ...] = ()  # its reductions, counting a division of the whole loss too
    steps: tuple[Step, ...] = ()  # its means and sums, the outermost first
    inner_weight: str = "1"  # the factor inside the named value: `-0.5` in `kl = -0.5 * total`
    size: float | None = None  # the inner weight times the outer one
    repeats: bool = False
    is_optional: bool = False  # some of the runs lack it


def terms_of(trace: Trace, entry: Entry, loss: Snapshot, runs: Guard) -> list[TracedTerm]:
    """The terms of `loss` on `runs`, in the order of the code."""
    return terms_among(trace, entry, [(loss, runs)])


def terms_among(trace: Trace, entry: Entry, losses: list[tuple[Snapshot, Guard]]) -> list[TracedTerm]:
    """The terms of one loss, given its values on several passes or branches."""
    trace.logic.overflows = 0
    try:
        return _terms(Splitter(trace.recipes, entry), losses)
    except TooComplex:
        loss, runs = losses[0]
        site = loss.tensor.site
        return [TracedTerm(Term(site.quoted(MAX_CODE)[1:-1], site.span), (loss,), site, runs, ("unknown",))]


def _terms(splitter: Splitter, losses: list[tuple[Snapshot, Guard]]) -> list[TracedTerm]:
    pieces = [
        Piece.of(splitter, part, case)
        for case, (loss, runs) in enumerate(losses)
        for part in splitter.parts(loss, runs)
    ]
    return [_traced(named, losses) for named in name_terms(splitter.recipes, pieces)]


def reductions_in(terms: list[TracedTerm]) -> set[str]:
    """The reductions of the whole loss: `mixed` if terms of the same run differ."""
    known = [(each.runs, how) for each in terms for how in each.overall if how != "unknown"]
    by_kind = {how: any_of(runs for runs, other in known if other == how) for _, how in known}
    is_one_term = len(terms) == 1
    if not is_one_term and any(a & b for a, b in combinations(by_kind.values(), 2)):
        return {"mixed"}
    return {how for each in terms for how in each.overall}


def _agreed(values: Iterable[T], otherwise: T) -> T:
    found = set(values)
    return found.pop() if len(found) == 1 else otherwise


def _traced(named: Named, losses: list[tuple[Snapshot, Guard]]) -> TracedTerm:
    pieces = named.pieces
    weight, value = _weight(pieces)
    stops = [_stop(piece) for piece in pieces]
    has_gradient = _agreed((flows for flows, _, _ in stops), None)
    own = {piece.reduced.divided(piece.inner) for piece in pieces}
    steps = pieces[0].reduced.steps
    is_alike = len({tuple((step.how, step.over) for step in p.reduced.steps) for p in pieces}) == 1
    site = named.site
    term = Term(
        named.name,
        site.span,
        weight,
        value,
        "unknown" if "unknown" in own else _agreed(own, "mixed"),
        steps[0].over if steps and is_alike else "",
        _agreed((piece.reduced.grows_under(piece.inner + piece.outer) for piece in pieces), None),
        has_gradient,
        stops[0][1] if has_gradient is False else None,
    )
    values = {(seen.tensor, seen.version): seen for _, _, seen in stops if seen}
    inner = [piece.overall_inner for piece in pieces]
    present = [any_of(p.part.runs for p in pieces if p.case == case) for case in range(len(losses))]
    return TracedTerm(
        term,
        tuple(values.values()),
        site,
        any_of(present),
        tuple(sorted({piece.reduced.divided(piece.inner + piece.outer) for piece in pieces})),
        steps if is_alike else (),
        _agreed(map(weights.written, inner), "1"),
        _agreed((weights.product(own + p.outer) for own, p in zip(inner, pieces, strict=True)), None),
        named.repeats,
        any(not runs.implies(has) for (_, runs), has in zip(losses, present, strict=True)),
    )


def _weight(pieces: list[Piece]) -> tuple[str, str]:
    """The weight as written, and its value if that says more. Repeated uses add up their weights."""
    sums: list[list[Piece]] = []
    for piece in pieces:
        same = (uses for uses in sums[-MAX_COMPARED:] if _is_same_value(uses[0], piece))
        if (uses := next(same, None)) is None:
            sums.append([piece])
        elif not any(use.stage is piece.stage for use in uses):
            uses.append(piece)
    texts = dict.fromkeys(
        " + ".join(weights.written(use.outer) for use in uses).replace("+ -", "- ") for uses in sums
    )
    products = ([weights.product(use.outer) for use in uses] for uses in sums)
    number = _agreed((None if None in each else sum(filter(None, each)) for each in products), None)
    is_literal = all(factor.is_literal for piece in pieces for factor in piece.outer)
    text = " or ".join(texts)
    if len(texts) > 2 or any(len(uses) > MAX_WRITTEN for uses in sums):
        return "varies" if number is None else f"{number:.6g}", ""
    return text, "" if number is None or is_literal else f"{number:.6g}"


def _is_same_value(first: Piece, second: Piece) -> bool:
    is_same = first.case == second.case and first.stage.value.state == second.stage.value.state
    return is_same and bool(first.part.runs & second.part.runs)


def _stop(piece: Piece) -> tuple[bool | None, Stop | None, Snapshot | None]:
    """Whether gradient flows through the term, where it stops, and the term's value before that."""
    stages = piece.stages
    dead = next((at for at, stage in enumerate(stages) if not stage.has_gradient), None)
    if dead is None:
        is_sure = all(s.value.seen and (s.runs & KNOWN).implies(s.value.seen.grad) for s in stages)
        return (True if is_sure and piece.part.runs & KNOWN else None), None, piece.stage.value.seen
    seen, number = stages[dead].value.seen, stages[dead].value.value
    # A later `+=` clears `tensor.cut`, so look in the lineage too.
    cut = seen.tensor.cut or (seen.lineage and seen.lineage.cut) if seen else getattr(number, "cut", None)
    # Nothing is cut where all that a term uses is frozen.
    stop = stop_at(cut) if cut and cut.how != "frozen" else None
    return False, stop, stages[min(piece.level, max(dead - 1, 0)) if stop else dead].value.seen


def stop_at(cut: Cut) -> Stop:
    return Stop(cut.site.span, _SPELLED.get(cut.how, f".{cut.how}()"))

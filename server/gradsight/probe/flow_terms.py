"""The terms of a measured loss. Those that the analysis also found get its names."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from gradsight.flow.model import Stop, Term
from gradsight.probe.instructions import Place
from gradsight.probe.measurements import Cause, Part, Step
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import assigned
from gradsight.syntax.text import Span

MAX_CODE = 40  # characters of a term that has no name
_CUTS = {"data": ".data", **{how: how for how in ("no_grad", "inference_mode", "inputs=")}}

Locator = Callable[[Place], Site | None]


class MeasuredTerm(NamedTuple):
    term: Term
    parts: frozenset[int]


def stop_of(cause: Cause | None, locate: Locator) -> Stop | None:
    site = cause and cause[1] and locate(cause[1])
    if not cause or not site:
        return None
    how = cause[0]
    return Stop(site.span, _CUTS.get(how) or (site.quoted(MAX_CODE)[1:-1] if "__" in how else f".{how}()"))


def measured_terms(
    parts: list[Part], static: Sequence[Term], backward: Site, locate: Locator
) -> list[MeasuredTerm]:
    own = [_own_term(part, parts, backward, locate) for part in parts]
    twins = _twins(parts, own, static, locate)
    found: list[MeasuredTerm] = []
    for index, part in enumerate(parts):
        if (twin := twins.get(index)) is not None:
            same = [other for other in range(len(parts)) if twins.get(other) is twin]
            if index == same[0]:
                term = _with_numbers(twin, [parts[other] for other in same], locate)
                found.append(MeasuredTerm(term, frozenset(same)))
        elif not _is_literal(part, locate):
            found.append(MeasuredTerm(own[index], frozenset([index])))
    return _told_apart(found)


def _twins(parts: list[Part], own: list[Term], static: Sequence[Term], locate: Locator) -> dict[int, Term]:
    """The analysis's term for each part, by place. Terms at one place are told apart by name or by order."""
    spans = [_spans([step.stack[0] for step in part.steps], locate) for part in parts]
    twins: dict[int, Term] = {}
    for span in dict.fromkeys(term.span for term in static):
        terms = [term for term in static if term.span == span and term.has_gradient is not False]
        free = [index for index in range(len(parts)) if index not in twins]
        there = [index for index in free if span in spans[index]]
        made = {tuple(s.stack) for i in there for s in parts[i].steps if span in _spans(s.stack[:1], locate)}
        if len(terms) == len(made) == 1:  # one value, which may enter the sum twice
            twins |= dict.fromkeys(there, terms[0])
            continue
        named = {index: term for index in there for term in terms if term.name == own[index].name}
        if len(set(named.values())) == len(named):
            twins |= named
            there, terms = [i for i in there if i not in named], [t for t in terms if t not in named.values()]
        if len(there) == len(terms):
            twins |= zip(there, terms, strict=True)
        elif len(terms) == 1 and not there:  # the analysis did not take that sum apart
            twins |= {index: terms[0] for index in free if span in _spans(parts[index].around, locate)}
    live = [index for index, part in enumerate(parts) if part.has_gradient]
    terms = [term for term in static if term.has_gradient is not False]
    if len(live) == len(terms) == 1:
        twins[live[0]] = terms[0]
    idle = [index for index, part in enumerate(parts) if not part.has_gradient and index not in twins]
    idle = [index for index in idle if not _is_literal(parts[index], locate)]
    terms = [term for term in static if term.has_gradient is False]
    if len(idle) == len(terms) == 1:
        return twins | {idle[0]: terms[0]}
    for term in terms:
        same = [i for i in idle if own[i].name == term.name or (term.cut and own[i].cut == term.cut)]
        if len(same) == 1 and same[0] not in twins:
            twins[same[0]] = term
    return twins


def _spans(places: list[Place], locate: Locator) -> set[Span]:
    return {site.span for site in map(locate, places) if site}


def _with_numbers(twin: Term, parts: list[Part], locate: Locator) -> Term:
    """The analysis's term with the run's numbers, which win: the run may have had other options."""
    has_gradient = any(part.has_gradient for part in parts)
    cut = None if has_gradient else twin.cut or stop_of(parts[0].cut, locate)
    term = replace(twin, value=sum(part.value for part in parts), has_gradient=has_gradient, cut=cut)
    part = parts[0]
    step = next((step for step in part.steps if twin.span in _spans(step.stack[:1], locate)), None)
    if step is None or len(parts) > 1:
        return term
    is_divided = part.reduction == "sum" and part.steps[-1].weight != step.weight
    is_finer = is_divided or (part.reduction, twin.reduction) == ("mean", "batchmean")
    if part.reduction not in ("unknown", twin.reduction) and (twin.reduction == "unknown" or not is_finer):
        term = replace(term, reduction=part.reduction, over="", grows_with_batch=None)
    if part.weight is None:
        return term
    if not _is_number(twin.weight):
        return replace(term, weight_value=_number(step.weight))
    is_same = _number(float(twin.weight)) == _number(step.weight)
    return term if is_same else replace(term, weight=_number(step.weight))


def _is_number(text: str) -> bool:
    try:
        float(text)
    except ValueError:
        return False
    return True


def _number(weight: float) -> str:
    return f"{weight:.6g}"


def _own_term(part: Part, parts: list[Part], backward: Site, locate: Locator) -> Term:
    whole = [step for step in reversed(part.steps) if step.is_whole] or part.steps[::-1]
    step, name = next(((step, name) for step in whole if (name := _name(step, locate))), (None, ""))
    if step is None and whole:
        step = whole[0]
    if step is None:
        site = _operand(part, parts, locate) or next(filter(None, map(locate, part.added)), backward)
        code = site.quoted(MAX_CODE)[1:-1]
        name = code if _operand(part, parts, locate) or not part.added else f"part of {code}"
    else:
        site = locate(step.stack[0]) or backward
        name = name or (_as_added(step, part, locate) or site).quoted(MAX_CODE)[1:-1]
    weight = "varies" if part.weight is None else _number(step.weight if step else part.weight)
    facts = part.reduction, "", None, part.has_gradient, stop_of(part.cut, locate), part.value
    return Term(name, site.span, weight, "", *facts)


def _name(step: Step, locate: Locator) -> str:
    """The variable or key that gets its result, also through the calls that return it."""
    for site in map(locate, step.stack):
        if site is None:
            break
        parent = site.file.parents.get(site.node)
        if parent is not None and (targets := assigned(parent)):
            target = targets[0]
            key = target.slice if isinstance(target, ast.Subscript) else None
            return _text_of(key) or site.at(target).quoted(MAX_CODE)[1:-1]
        if isinstance(parent, ast.Dict) and site.node in parent.values:
            return _text_of(parent.keys[parent.values.index(site.node)])
        if not isinstance(parent, ast.Return | ast.Lambda):
            break
    return ""


def _text_of(key: ast.AST | None) -> str:
    return key.value if isinstance(key, ast.Constant) and isinstance(key.value, str) else ""


def _as_added(step: Step, part: Part, locate: Locator) -> Site | None:
    """If the part was computed inside a helper: the helper's call, as it stands in the sum."""
    depth = len(part.added)
    is_inside = 0 < depth < len(step.stack) and step.stack[len(step.stack) - depth + 1 :] == part.added[1:]
    return locate(step.stack[-depth]) if is_inside else None


def _operand(part: Part, parts: list[Part], locate: Locator) -> Site | None:
    """The code for a part that no operation with a graph made."""
    site = locate(part.added[0]) if part.added else None
    if site is None or not isinstance(site.node, ast.BinOp | ast.AugAssign):
        return None
    node = site.node
    sides = [node.left, node.right] if isinstance(node, ast.BinOp) else [node.target, node.value]
    if part.is_tensor:
        return site.at(sides[part.operand])
    # Torch sees `2 + loss` as `loss + 2`, so the number is the side that no other part accounts for.
    others = [other for other in parts if other is not part]
    places = [place for other in others for step in other.steps for place in step.stack]
    made = list(filter(None, map(locate, places + [place for other in others for place in other.around])))
    targets = [target for each in made for target in assigned(each.file.parents[each.node])]
    variables = {target.id for target in targets if isinstance(target, ast.Name)}
    numbers = [
        side
        for side in sides
        if not (isinstance(side, ast.Name) and side.id in variables) and all(e.node is not side for e in made)
    ]
    literals = [side for side in numbers if isinstance(side, ast.Constant)]
    return site.at((literals or numbers)[0]) if literals or len(numbers) == 1 else None


def _is_literal(part: Part, locate: Locator) -> bool:
    """Whether the part is a literal, like the `1e-8` in `loss + 1e-8`."""
    site = None if part.is_tensor else _operand(part, [], locate)
    return site is not None and isinstance(site.node, ast.Constant)


def _told_apart(terms: list[MeasuredTerm]) -> list[MeasuredTerm]:
    counts: Counter[str] = Counter()
    found = []
    for term, parts in terms:
        name = term.name
        while counts[name]:
            counts[term.name] += 1
            name = f"{term.name} #{counts[term.name]}"
        counts[name] += 1
        found.append(MeasuredTerm(replace(term, name=name), parts))
    return found

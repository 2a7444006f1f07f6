"""Which parts of a loss are one term, and what the user calls it.

A name stands for the variable's own value: in `kl = -0.5 * total`, the `-0.5` is no weight of `kl`.
"""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, field
from itertools import takewhile

from gradsight.domain.recipes import Name, Recipe, Recipes, State
from gradsight.domain.tape import any_of
from gradsight.flow.parts import Part, Splitter, Stage
from gradsight.flow.reductions import Reduced, reduced
from gradsight.flow.weights import Factor
from gradsight.syntax.files import Site, own_nodes, targets_of
from gradsight.syntax.navigation import callee_name

MAX_CODE = 40  # characters of a term that has no name


@dataclass(eq=False)
class Piece:
    """A part of a loss, and which stage on its path counts as the term."""

    part: Part
    stages: list[Stage]
    reduced: Reduced
    case: int  # the index of its loss, where several passes are described together
    level: int = 0

    @classmethod
    def of(cls, splitter: Splitter, part: Part, case: int) -> Piece:
        return cls(part, part.stages, reduced(splitter, part), case)

    @property
    def stage(self) -> Stage:
        return self.stages[self.level]

    @property
    def outer(self) -> list[Factor]:
        return [factor for stage in reversed(self.stages[self.level :]) for factor in stage.factors]

    @property
    def overall_inner(self) -> list[Factor]:
        """The factors within the term that multiply all of it, unlike the sign in `1 - overlap`."""
        stages = takewhile(lambda stage: not stage.is_summand, reversed(self.stages[: self.level]))
        return [factor for stage in stages for factor in stage.factors if not self.reduced.counts(factor)]

    @property
    def inner(self) -> list[Factor]:
        return [factor for stage in reversed(self.stages[: self.level]) for factor in stage.factors]


@dataclass(eq=False)
class Named:
    pieces: list[Piece]
    site: Site  # where it gets its name
    name: str = ""
    candidates: list[Name] = field(default_factory=list)  # the innermost first

    @property
    def repeats(self) -> bool:
        first = self.pieces[0]
        return any(
            piece.case == first.case
            and piece.part.last.value.state != first.part.last.value.state
            and piece.part.runs & first.part.runs
            for piece in self.pieces
        )


def place_of(recipes: Recipes, stage: Stage) -> Site:
    """Where its value was made."""
    if recipe := recipes.made.get(stage.value.state):
        return recipe.site
    if seen := stage.value.seen:
        return seen.tensor.site
    cut = getattr(stage.value.value, "cut", None)
    assert cut is not None  # a number that was not cut from a tensor is never a part
    site: Site = cut.site
    return site


def name_terms(recipes: Recipes, pieces: list[Piece]) -> list[Named]:
    groups: dict[Hashable, Named] = {}
    for piece in pieces:
        groups.setdefault(_origin(recipes, piece), Named([], place_of(recipes, piece.stage))).pieces.append(
            piece
        )
    terms = list(groups.values())
    namer = _Namer(recipes, terms)
    for term in terms:
        term.candidates = namer.candidates(term, is_alone=len(terms) == 1)
    for term in terms:
        namer.choose(term, terms)
    terms = _with_branches_joined(terms)
    namer.tell_apart(terms)
    return terms


def _with_branches_joined(terms: list[Named]) -> list[Named]:
    """A variable that each branch computes in its own way is one term, if they reduce it alike."""
    found: list[Named] = []
    for term in terms:
        if same := next((known for known in found if _are_branches(known, term)), None):
            same.pieces += term.pieces
        else:
            found.append(term)
    return found


def _are_branches(first: Named, second: Named) -> bool:
    if first.name != second.name or not first.candidates or first.site.scope is not second.site.scope:
        return False
    kinds = {
        (piece.reduced.divided(piece.inner), piece.part.is_cut) for piece in first.pieces + second.pieces
    }
    runs = [any_of(piece.part.runs for piece in term.pieces) for term in (first, second)]
    return len(kinds) == 1 and not runs[0] & runs[1]


def _origin(recipes: Recipes, piece: Piece) -> Hashable:
    """The key that groups pieces into terms: one term per line, unless its dict keys differ."""
    last, recipe = piece.part.last, piece.part.recipe
    names = recipes.names.get(last.value.state, [])
    key = next((name.word for name in names[:2] if name.is_key), None)
    if recipe is None:
        return place_of(recipes, last), key, piece.part.is_cut, names[0].target if names else last.code
    return recipe.site, _own_callers(recipes, piece, recipe), recipe.operation, key, piece.part.is_cut


def _own_callers(recipes: Recipes, piece: Piece, recipe: Recipe) -> tuple[Site, ...]:
    """The recipe's call stack, without the outer calls that the whole loss shares."""
    made = (recipes.made.get(stage.value.state) for stage in reversed(piece.stages))
    outer = next(filter(None, made), recipe).callers
    scopes = [name.target.scope for name in recipes.names.get(piece.stages[-1].value.state, [])[-1:]]
    pairs = zip(outer, recipe.callers, strict=False)
    shared = list(takewhile(lambda pair: pair[0] == pair[1] and pair[0].scope not in scopes, pairs))
    return recipe.callers[len(shared) :]


class _Namer:
    def __init__(self, recipes: Recipes, terms: list[Named]) -> None:
        self._recipes = recipes
        self._known: dict[State, list[Name]] = {}
        self._users: dict[State, set[Named]] = {}
        for term in terms:
            met: set[int] = set()
            for end in (end for piece in term.pieces for end in (piece.part.last, *piece.part.other_ways)):
                stage: Stage | None = end
                while stage and id(stage) not in met:
                    met.add(id(stage))
                    self._users.setdefault(stage.value.state, set()).add(term)
                    stage = stage.above

    def _own(self, piece: Piece) -> list[Stage]:
        """The stages that hold this term and no other."""
        shared = (at for at, s in enumerate(piece.stages) if at and len(self._users[s.value.state]) > 1)
        return piece.stages[: next(shared, None)]

    def _names(self, stage: Stage) -> list[Name]:
        state = stage.value.state
        if state not in self._known:
            bound = (
                name for name in self._recipes.names.get(state, []) if not _is_loop_variable(name.target)
            )
            self._known[state] = [*self._keys(stage), *bound]
        return self._known[state]

    def _keys(self, stage: Stage) -> Iterator[Name]:
        """Names from dict keys, as in `{"recon": value}` or `dict(recon=helper())`."""
        recipe = self._recipes.made.get(stage.value.state)
        if recipe is None and stage.value.seen is None:
            return
        site, callers = place_of(self._recipes, stage), list(recipe.callers if recipe else ())
        while callers and _is_returned(site):
            site = callers.pop()
        parent = site.file.parents.get(site.node)
        if isinstance(parent, ast.Dict) and site.node in parent.values:
            key = parent.keys[parent.values.index(site.node)]
            if isinstance(key, ast.Constant) and isinstance(key.value, str):
                yield Name(key.value, site, is_key=True)
        elif isinstance(parent, ast.keyword) and parent.arg:
            if callee_name(site.file.parents[parent]) in ("dict", "OrderedDict", "update"):
                yield Name(parent.arg, site, is_key=True)

    def candidates(self, term: Named, is_alone: bool) -> list[Name]:
        piece = term.pieces[0]
        own = self._own(piece)
        # A variable that holds the total of several terms is no name for any one of them.
        totals = {
            (name.word, name.target.scope)
            for each in term.pieces
            for stage in each.stages[len(self._own(each)) :]
            for name in self._names(stage)
        }
        if is_alone and term.repeats:
            others = {
                s.value.state for other in term.pieces[1:] if other.case == piece.case for s in other.stages
            }
            totals |= {
                (n.word, n.target.scope) for s in own if s.value.state in others for n in self._names(s)
            }
        names = [name for stage in own for name in self._names(stage)]
        found = [name for name in names if (name.word, name.target.scope) not in totals]
        # Prefer the caller's name: in `kl = helper()`, it says more than the helper's own `loss`.
        while later := next((n for n in found if n.target.scope is not found[0].target.scope), None):
            if found[0].is_key or not _takes_whole_result(later) or (is_alone and term.repeats):
                break
            found = found[found.index(later) :]
        return found

    def choose(self, term: Named, terms: list[Named]) -> None:
        taken = {name.word for other in terms if other is not term for name in other.candidates}
        unique = (name for name in term.candidates if name.word not in taken)
        name = next(unique, term.candidates[0] if term.candidates else None)
        for piece in term.pieces:
            own = self._own(piece)
            levels = [
                at for at, s in enumerate(own) if name and any(_is_same(name, n) for n in self._names(s))
            ]
            # A divisor that makes a mean of a sum belongs to the term.
            levels += (at + 1 for at, s in enumerate(own[:-1]) if any(map(piece.reduced.counts, s.factors)))
            piece.level = max(levels, default=0)
        term.site = self._code(term.pieces[0])
        term.name = name.word if name else term.site.quoted(MAX_CODE)[1:-1]
        if name:
            made = place_of(self._recipes, term.pieces[0].stage)
            term.site = made if made.statement is name.target.statement else name.target

    def _code(self, piece: Piece) -> Site:
        """The term's expression as written in the sum. For a helper's result, that is the call."""
        code = place_of(self._recipes, piece.stage)
        for stage in self._own(piece)[piece.level :]:
            if stage.code and isinstance(stage.code.node, ast.Call | ast.Attribute | ast.Subscript):
                code = code if piece.part.recipe and not isinstance(stage.code.node, ast.Call) else stage.code
            if stage.code or stage.factors:
                break
        return code

    def tell_apart(self, terms: list[Named]) -> None:
        counts = Counter(term.name for term in terms)
        around = {term: self._around(term) for term in terms if counts[term.name] > 1}
        plain = {term: term.name for term in around}
        for term, names in around.items():
            others = {
                n
                for other in around
                if other is not term and plain[other] == plain[term]
                for n in around[other]
            }
            if within := next((name for name in names if name not in others), None):
                term.name = f"{term.name} in {within}"
        used: set[str] = set()
        for term in terms:
            name, number = term.name, 1
            while term.name in used:
                number += 1
                term.name = f"{name} #{number}"
            used.add(term.name)

    def _around(self, term: Named) -> list[str]:
        piece = term.pieces[0]
        names = (name.word for stage in piece.stages[piece.level :] for name in self._names(stage))
        return [name for name in names if name != term.name]


def _is_same(first: Name, second: Name) -> bool:
    return first.word == second.word and first.target.scope is second.target.scope


def _is_loop_variable(target: Site) -> bool:
    around = (
        node for node in target.file.ancestors(target.node) if not isinstance(node, ast.Tuple | ast.List)
    )
    return isinstance(next(around), ast.For | ast.AsyncFor | ast.comprehension)


def _is_returned(site: Site) -> bool:
    """Whether the value is returned, directly or as the last assignment to the returned variable."""
    statement, scope = site.statement, site.scope
    if getattr(statement, "value", None) is not site.node and statement is not site.node:
        return False
    last = scope.body[-1] if isinstance(scope, ast.FunctionDef) else None
    if not (isinstance(last, ast.Return) and isinstance(last.value, ast.Name)):
        return isinstance(statement, ast.Return)
    names = (node for node in own_nodes(scope) if isinstance(node, ast.Name) and node.id == last.value.id)
    stores = sorted((node for node in names if isinstance(node.ctx, ast.Store)), key=lambda node: node.lineno)
    return isinstance(statement, ast.Return) or any(node in targets_of(statement) for node in stores[-1:])


def _takes_whole_result(name: Name) -> bool:
    parent = name.target.file.parents[name.target.node]
    return name.is_key or not isinstance(parent, ast.Tuple | ast.List)

"""Splitting a loss into its summands, by following the recipes that record how each value was computed."""

from __future__ import annotations

import ast
import heapq
import math
from collections.abc import Hashable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import count
from typing import NamedTuple

from gradsight.domain import shapes
from gradsight.domain.events import Read
from gradsight.domain.guards import TRUE, UNSURE, Guard
from gradsight.domain.recipes import Operand, Recipe, Recipes, State
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Node, Snapshot, Tensor
from gradsight.domain.trace import Entry
from gradsight.domain.values import Const, Unknown, is_none, is_number
from gradsight.flow.weights import MINUS, Factor, factor_of, operand_code, share_of
from gradsight.libraries.settings import is_setting
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import callee_name

MAX_VISITS = 6000  # a loss that needs more stays in one piece
MAX_USES = 16  # nor is a loss split if it has one sum with more weights than this
MAX_DEPTH = 40  # operations that are looked through to classify a value
AVERAGING = ("mean", "sum")
_RESHAPING = frozenset("view reshape flatten ravel squeeze unsqueeze contiguous".split())
_JOINING = ("stack", "cat", "concat")


class Stage(NamedTuple):
    """A value on the way from the loss down to a part."""

    value: Operand
    code: Site | None = None  # its expression in the operation above
    factors: tuple[Factor, ...] = ()  # what the operation above multiplies it by
    reduced_by: Recipe | None = None  # the mean or sum that the operation above takes of it
    above: Stage | None = None
    is_summand: bool = False
    runs: Guard = TRUE  # the runs on which the loss depends on it by this path

    @property
    def has_gradient(self) -> bool:
        return bool(self.value.seen and self.value.seen.grad & self.runs)


@dataclass(frozen=True)
class Part:
    last: Stage
    runs: Guard
    recipe: Recipe | None = None  # how the last stage was computed
    position: tuple[int, ...] = ()  # a sort key, for the order of the code
    is_cut: bool = False  # a stage above it has no gradient
    way: tuple[Hashable, ...] = ()  # the factors and reductions above it
    reductions: tuple[str, ...] = ()  # the means and sums above it
    other_ways: tuple[Stage, ...] = ()  # merged paths of other runs, with the same weight

    def step(self, stage: Stage, index: int) -> Part:
        runs = self.runs & stage.runs & stage.value.there
        factors = tuple(
            (factor.text, factor.number, factor.divides, factor.is_negated) for factor in stage.factors
        )
        reduction = (stage.reduced_by,) if stage.reduced_by else ()
        return Part(
            stage._replace(above=self.last, runs=runs),
            runs,
            None,
            (*self.position, index),
            self.is_cut or not self.last.has_gradient,
            (*self.way, *factors, *(recipe.site for recipe in reduction)),
            (*self.reductions, *(recipe.operation for recipe in reduction)),
            self.other_ways,
        )

    @property
    def stages(self) -> list[Stage]:
        """The path from the part itself up to the loss."""
        found = [self.last]
        while above := found[-1].above:
            found.append(above)
        return found


class Splitter:
    def __init__(self, recipes: Recipes, entry: Entry) -> None:
        self.recipes, self._entry = recipes, entry
        self._is_term: dict[State, bool] = {}

    def parts(self, loss: Snapshot, runs: Guard) -> list[Part]:
        """The loss's summands. Newer values go first, so that paths to a value merge before it is split."""
        whole = Part(Stage(Operand(loss.tensor, loss), runs=runs), runs, self.recipe_of(loss))
        found: list[Part] = []
        waiting: dict[State, list[Part]] = {whole.last.value.state: [whole]}
        queue, ticket = [(0.0, 0, whole.last.value.state)], count(1)
        for _ in range(MAX_VISITS):
            if not queue:
                return sorted(found, key=lambda part: part.position) or [whole]
            state = heapq.heappop(queue)[2]
            uses = _joined(waiting.pop(state))
            if (
                len(uses) > MAX_USES
                and (recipe := self.recipes.made.get(state))
                and recipe.operation == "add"
            ):
                break
            for part in (below for use in uses for below in self._opened(use, found) if below.runs):
                value = part.last.value
                if value.state not in waiting:
                    heapq.heappush(queue, (-_age(value), next(ticket), value.state))
                waiting.setdefault(value.state, []).append(part)
        return [whole]

    def _opened(self, part: Part, found: list[Part]) -> list[Part]:
        """The parts that `part` splits into. If it cannot be split, it is added to `found`."""
        variants = self._variants(part)
        opened = [part.step(stage, 2 + index) for index, stage in enumerate(variants)]
        own = part.runs & ~any_of(stage.runs for stage in variants)
        if own and not self._is_optional_item(part.last.value):
            recipe = self.recipes.made.get(part.last.value.state)
            part = replace(part, last=part.last._replace(runs=own), runs=own, recipe=recipe)
            if (below := self._below(part)) is not None:
                opened += (part.step(stage, index) for index, stage in enumerate(below))
            elif not self._is_constant(part.last.value):
                found.append(part)
        return opened

    def recipe_of(self, seen: Snapshot) -> Recipe | None:
        return self.recipes.made.get((seen.tensor, seen.version))

    def _variants(self, part: Part) -> list[Stage]:
        """What the value is on other runs, after a conditional write or a merge of branches."""
        if (seen := part.last.value.seen) is None:
            return []
        recipe = self.recipe_of(seen)
        rest = part.runs & ~recipe.guard if recipe else part.runs
        if recipe and recipe.in_place:
            return [Stage(recipe.operands[0], runs=rest)] if rest else []
        found = []
        for runs, other in self._alternatives(seen, recipe) if rest else ():
            if on := rest & runs:
                found.append(Stage(Operand(other.tensor, other), runs=on))
                rest &= ~on
        return found

    def _alternatives(self, seen: Snapshot, recipe: Recipe | None) -> list[tuple[Guard, Snapshot]]:
        if twins := _fused_into(seen):
            return [(twin.born, self._as_of(twin, twin.serial, version=0)) for twin in twins]
        if recipe or seen.node is None or not _is_widened(seen):
            return []
        return [(runs, self._by_node[node]) for runs, node in seen.node.edges if node in self._by_node]

    def _is_optional_item(self, value: Operand) -> bool:
        """Whether `sum()` widened this item because only some runs have it. On others it adds nothing."""
        seen = value.seen
        if seen is None or seen.node is None or seen.grad is not UNSURE or isinstance(value.value, Unknown):
            return False
        is_known = _is_widened(seen) and all(node in self._by_node for _, node in seen.node.edges)
        return is_known and not seen.shape and self.recipe_of(seen) is None

    @cached_property
    def _by_node(self) -> dict[Node | None, Snapshot]:
        made = [seen for recipe in self.recipes.made.values() if (seen := recipe.result.seen)]
        return {seen.node: seen for seen in (*made, *(Snapshot.of(seen.tensor) for seen in made))}

    def _below(self, part: Part) -> list[Stage] | None:
        value, recipe = part.last.value, part.recipe
        if (seen := value.seen) and seen.grad and (seen.node is None or seen.node.leaf):
            return None  # a leaf: no gradient flows on to what it was computed from
        if recipe is None:
            source = self.source_of(value)
            return [Stage(source)] if source else None
        is_reduced = part.reductions and not _is_scalar(value)
        is_strict = is_reduced or (value.seen and shapes.has_many(value.seen.shape))
        if recipe.operation in ("add", "sub"):
            return self._summands(part, recipe) if not is_strict or self._adds_terms(recipe) else None
        if recipe.operation in AVERAGING and len(recipe.operands) == 1:
            return self._reduced(recipe)
        return [stage] if (stage := self.scaled(recipe)) else None

    def _summands(self, part: Part, recipe: Recipe) -> list[Stage] | None:
        if len(recipe.operands) != 2:
            return None
        first, second = recipe.operands
        if "sum" in part.reductions and first.seen and second.seen and first.seen.shape != second.seen.shape:
            return None  # broadcasting would count the smaller one several times
        factors: tuple[Factor, ...] = (MINUS,) if recipe.operation == "sub" else ()
        if recipe.option is not None:
            if (alpha := factor_of(self.recipes, recipe, None)) is None:
                return None
            factors += (alpha,)
        return [
            Stage(first, operand_code(recipe, 0), is_summand=True),
            Stage(second, operand_code(recipe, 1), factors, is_summand=True),
        ]

    def _reduced(self, recipe: Recipe) -> list[Stage] | None:
        source = recipe.operands[0]
        seen = source.seen
        is_per_gpu = bool(seen and seen.loss and seen.loss.gathered_at and recipe.operation == "mean")
        if _is_scalar(source) or is_per_gpu:
            return [Stage(source)]
        joined = self.recipes.made.get(source.state)
        if joined and joined.operation in _JOINING and _is_scalar(recipe.result):
            if not all(_is_scalar(item) or self._is_blank_loss(item) for item in joined.operands):
                return None
            share = (share_of(joined),) if recipe.operation == "mean" else ()
            return [Stage(item, operand_code(joined, at), share) for at, item in enumerate(joined.operands)]
        return [Stage(source, reduced_by=recipe)] if self._leads_to_sum(source) else None

    def _is_blank_loss(self, value: Operand) -> bool:
        seen = value.seen
        return bool(seen and shapes.is_blank(seen.shape) and value.state not in self.recipes.made)

    def scaled(self, recipe: Recipe) -> Stage | None:
        """The operand that the result is a multiple or a reshape of, with its factor."""
        name, operands = recipe.operation, recipe.operands
        if name == "neg" or name in _RESHAPING:
            return Stage(operands[0], operand_code(recipe, 0), (MINUS,) if name == "neg" else ())
        if name not in ("mul", "div") or len(operands) != 2 or not is_none(recipe.option):
            return None
        ranks = [_weight_rank(operand) for operand in operands]
        at = 1 if name == "div" or ranks[1] > ranks[0] else 0
        if ranks[at] <= ranks[1 - at] and not (name == "div" and ranks[at]):
            return None
        if isinstance(operands[1 - at].value, Const) or not _fits_as_weight(operands[at], operands[1 - at]):
            return None
        factor = factor_of(self.recipes, recipe, at)
        return Stage(operands[1 - at], operand_code(recipe, 1 - at), (factor,)) if factor else None

    def source_of(self, value: Operand) -> Operand | None:
        """The value that this one is a copy, a `.detach()` or an `.item()` of."""
        if value.seen is None:
            return self._read_from(value)
        tensor = value.seen.tensor
        if any(write.order > tensor.serial for write in tensor.storage.writes[: value.seen.version]):
            return None
        source = tensor.detached_from or next(iter(tensor.terms), None)
        if source is None or source.serial > tensor.serial:
            return None
        is_copy = tensor.storage.perhaps_same_as is source.storage or callee_name(tensor.site.node) == "clone"
        is_item = shapes.is_single(source.shape) and isinstance(tensor.site.node, ast.Subscript)
        if tensor.detached_from or is_copy or is_item:
            return Operand(source, self._as_of(source, tensor.serial))
        return None

    def _read_from(self, value: Operand) -> Operand | None:
        number = value.value
        if not isinstance(number, Unknown) or number.cut is None or number.offset:
            return None
        for read in self._entry.all(Read):
            if read.at.site == number.made_at and read.value.tensor.symbol is number.symbol:
                return Operand(read.value.tensor, read.value) if read.how in ("item", "float") else None
        return None

    def _as_of(self, tensor: Tensor, serial: int, version: int | None = None) -> Snapshot:
        if version is None:
            version = sum(write.order < serial for write in tensor.storage.writes)
        if version == len(tensor.storage.writes):
            return Snapshot.of(tensor)
        recipe = self.recipes.made.get((tensor, version))
        noted = self.recipes.overwritten.get((tensor, version)) or (recipe.result.seen if recipe else None)
        return noted or Snapshot.of(tensor)._replace(version=version)

    def inward(self, value: Operand) -> Iterator[tuple[Stage, Recipe | None]]:
        """`value`, then each value that it is a multiple or a copy of."""
        stage: Stage | None = Stage(value)
        for _ in range(MAX_DEPTH):
            if stage is None:
                return
            recipe = self.recipes.made.get(stage.value.state)
            yield stage, recipe
            source = None if recipe else self.source_of(stage.value)
            stage = self.scaled(recipe) if recipe else Stage(source) if source else None

    def _leads_to_sum(self, value: Operand, depth: int = 0) -> bool:
        *_, (_, recipe) = self.inward(value)
        if recipe and recipe.operation in AVERAGING and depth < MAX_DEPTH:
            return self._leads_to_sum(recipe.operands[0], depth + 1)
        return bool(recipe and recipe.operation in ("add", "sub") and self._adds_terms(recipe))

    def _adds_terms(self, recipe: Recipe, depth: int = 0) -> bool:
        """Whether both operands are losses themselves, unlike those of `pred - target`."""
        given = [operand for operand in recipe.operands if not isinstance(operand.value, Const)]
        return all(self._is_own_term(operand, depth) for operand in given)

    def _is_own_term(self, value: Operand, depth: int) -> bool:
        if value.state not in self._is_term:
            self._is_term[value.state] = depth < MAX_DEPTH and self._judge(value, depth + 1)
        return self._is_term[value.state]

    def _judge(self, value: Operand, depth: int) -> bool:
        *_, (stage, recipe) = self.inward(value)
        seen = stage.value.seen
        if seen is None or (seen.loss and seen.loss.function) or (seen.loss and shapes.is_single(seen.shape)):
            return True
        if recipe is None:
            return self._is_constant(stage.value) and shapes.is_single(seen.shape)
        first = recipe.operands[0].seen
        if recipe.operation in ("add", "sub"):
            return self._adds_terms(recipe, depth)
        if recipe.operation in ("where", "mul"):  # a choice between terms, or a term with per-sample weights
            live = [part for part in recipe.operands if part.seen and part.seen.grad & ~UNSURE]
            return bool(live) and all(self._is_own_term(part, depth) for part in live)
        is_distance = recipe.operation in ("pow", "square", "abs") and first and first.tensor.is_difference
        return recipe.operation in AVERAGING or bool(is_distance)

    def _is_constant(self, value: Operand) -> bool:
        """Whether it is a plain number that is added, such as the zero that a sum starts from."""
        if (seen := value.seen) is None or is_number(value.value):
            return not getattr(value.value, "cut", None)
        has_origin = seen.loss or seen.tensor.cut or seen.tensor.is_parameter or self.recipe_of(seen)
        return not (seen.grad or has_origin)


def _age(value: Operand) -> float:
    if (seen := value.seen) is None:
        return math.inf
    written = seen.tensor.storage.writes[seen.version - 1].order if seen.version else 0
    return max(seen.tensor.serial, written)


def _joined(uses: list[Part]) -> list[Part]:
    found: list[Part] = []
    for use in sorted(uses, key=lambda use: use.position):
        for at, known in enumerate(found):
            if (known.way, known.is_cut) == (use.way, use.is_cut) and not known.runs & use.runs:
                runs = known.runs | use.runs
                ways = {id(stage): stage for stage in (*known.other_ways, *use.other_ways, use.last)}
                last = known.last._replace(runs=runs)
                found[at] = replace(known, last=last, runs=runs, other_ways=tuple(ways.values()))
                break
        else:
            found.append(use)
    return found


def _is_widened(seen: Snapshot) -> bool:
    """Whether the tensor replaces too many alternatives. Such a tensor has the site of the first of them."""
    edges = seen.node.edges if seen.node and not seen.version else []
    return bool(edges) and not seen.tensor.terms and edges[0][1].site == seen.tensor.site


def _fused_into(seen: Snapshot) -> list[Tensor]:
    """The results of other branches that this tensor stands for. They share its list of writes."""
    storage = seen.tensor.storage
    twins = {t for t in seen.tensor.terms if t.storage is not storage and t.storage.writes is storage.writes}
    return [] if seen.version else sorted(twins, key=lambda twin: -twin.serial)


def _is_scalar(value: Operand) -> bool:
    return value.seen is None or shapes.is_single(value.seen.shape)


def _weight_rank(value: Operand) -> int:
    """How much a factor looks like a weight, from 0 to 4. One with gradients is 0: it stays in the term."""
    seen = value.seen
    if seen is None or is_number(value.value):
        return 2 if getattr(value.value, "cut", None) else 4
    if is_setting(value.value):
        return 3
    if seen.grad & ~UNSURE or (seen.grad and seen.node and seen.node.edges):
        return 0
    return 1 if seen.loss or seen.tensor.cut else 3


def _fits_as_weight(weight: Operand, other: Operand) -> bool:
    """Whether `weight` is a single number. A mask or a per-sample advantage is part of the term instead."""
    if _is_scalar(weight) or is_number(weight.value) or is_setting(weight.value):
        return True
    return bool(weight.seen and shapes.is_blank(weight.seen.shape)) and _is_scalar(other)

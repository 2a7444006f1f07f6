"""How a part of a loss was reduced, and whether it grows with the batch."""

from __future__ import annotations

from typing import NamedTuple

from gradsight.domain import shapes
from gradsight.domain.recipes import Operand, Recipe
from gradsight.domain.shapes import Batch, Dim, Rest, Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Snapshot
from gradsight.domain.values import Const, Seq, Unknown, integer
from gradsight.flow.parts import AVERAGING, MAX_DEPTH, Part, Splitter
from gradsight.flow.weights import Factor
from gradsight.libraries.settings import is_setting
from gradsight.libraries.torch.losses import reduced_shape
from gradsight.libraries.torch.recipes import LAYERS


class Step(NamedTuple):
    """One mean or sum."""

    how: str
    source: Snapshot
    shape: Shape  # of what was reduced
    result: Shape
    axes: tuple[int, ...] | None = None  # None for all, and empty where they are not known
    is_loss: bool = False  # it reduces a torch loss, so its input is a batch

    @property
    def over(self) -> str:
        is_telling = any(size is not None and not isinstance(size, Rest) for size in self.shape)
        shape = shapes.render(self.shape) if is_telling else ""
        if self.axes is None or shapes.is_single(self.result):
            return shape
        named = f"{'axes' if self.axes[1:] else 'axis'} {', '.join(map(str, self.axes))}"
        return f"{named if self.axes else 'some axes'} of {shape}".removesuffix(" of ")

    @property
    def takes_first_axis(self) -> bool | None:
        if self.axes is None or shapes.is_single(self.result):
            return True
        rank = shapes.rank(self.shape)
        if self.axes and (rank or min(self.axes) >= 0):
            return any(axis in (0, -(rank or 0)) for axis in self.axes)
        return False if self.result[:1] == self.shape[:1] else None


class Reduced(NamedTuple):
    how: str  # the reduction, ignoring any division
    steps: tuple[Step, ...] = ()  # the outermost first
    batch: Dim = None  # the batch size, if it is known
    grows: bool | None = None  # whether it grows with the batch, ignoring weights

    def divided(self, factors: list[Factor]) -> str:
        """The reduction after `factors`: a sum that is divided by its count becomes a mean."""
        if self.how == "sum" and (counts := next(filter(self.counts, factors), None)):
            is_flat = bool(self.steps) and shapes.rank(self.steps[-1].shape) == 1
            return counts.makes or ("mean" if is_flat else "batchmean")
        return self.how

    def counts(self, factor: Factor) -> bool:
        return self.how == "sum" and factor.divides and bool(factor.makes or self._is_batch(factor))

    def _is_batch(self, factor: Factor) -> bool:
        if isinstance(value := factor.value, Unknown):
            return value.symbol is self.batch and not value.offset
        return not factor.is_literal and self.batch is not None and integer(value) == self.batch

    def grows_under(self, factors: list[Factor]) -> bool | None:
        if any(map(self.counts, factors)):
            return False
        return None if any(map(self._may_follow_batch, factors)) else self.grows

    def _may_follow_batch(self, factor: Factor) -> bool:
        if factor.is_literal or factor.value is None or factor.divides > bool(self.grows):
            return False
        if factor.divides or self._is_batch(factor):
            return True
        if not self.grows:
            return isinstance(factor.value, Unknown) and factor.value.kind == "int" and factor.number is None
        if isinstance(factor.value, Const) and isinstance(self.batch, int):
            return bool(factor.value.value * self.batch == 1)
        return factor.number is None and not isinstance(factor.value, Const) and not is_setting(factor.value)


def reduced(splitter: Splitter, part: Part) -> Reduced:
    outer = [stage.reduced_by for stage in reversed(part.stages) if stage.reduced_by]
    inner, factors = _within(splitter, part.last.value, 0)
    steps = (*(step for recipe in outer if (step := _step(recipe))), *inner)
    seen = part.last.value.seen
    if not steps or not shapes.is_single(steps[0].result):
        given = part.recipe.operands if part.recipe else ()
        if seen and shapes.has_many(seen.shape):
            return Reduced("none")
        if seen is None or seen.loss is None or sum(bool(each.seen and each.seen.loss) for each in given) > 1:
            return Reduced("unknown")  # a ratio of two sums is no sum
        return Reduced(seen.loss.reduction)
    if outer and not inner and seen and shapes.is_single(seen.shape):
        return Reduced(seen.loss.reduction if seen.loss else "unknown")
    if outer and inner and shapes.is_single(inner[0].result):
        steps = inner  # the outer mean is of a scalar that was added to each sample
    found = Reduced(steps[0].how, steps, *_growth(splitter, steps))
    return found._replace(how=found.divided(factors), grows=found.grows_under(factors))


def _within(splitter: Splitter, value: Operand, depth: int) -> tuple[tuple[Step, ...], list[Factor]]:
    """The chain of reductions that produced `value`, and the factors between them."""
    way = list(splitter.inward(value))
    factors, recipe = [factor for stage, _ in way for factor in stage.factors], way[-1][1]
    if recipe is None or depth > MAX_DEPTH or (step := _step(recipe)) is None:
        return (), factors
    steps, more = ((), []) if recipe.is_loss else _within(splitter, recipe.operands[0], depth + 1)
    return (step, *steps), factors + more


def _step(recipe: Recipe) -> Step | None:
    source, result = recipe.operands[0].seen, recipe.result.seen
    if source is None or result is None:
        return None
    if recipe.is_loss:
        if result.loss is None or result.loss.reduction in ("none", "unknown"):
            return None
        shape = reduced_shape(recipe.operation, [part.seen for part in recipe.operands if part.seen])
        return Step(result.loss.reduction, source, shape, result.shape, is_loss=True)
    if recipe.operation not in AVERAGING or shapes.is_single(source.shape):
        return None
    axes: tuple[int, ...] | None = None
    if (dim := recipe.option) is not None:
        given = [integer(axis) for axis in (dim.values if isinstance(dim, Seq) and not dim.gap else [dim])]
        axes = () if None in given else tuple(axis for axis in given if axis is not None)
    is_loss = bool(source.loss and source.loss.function and source.loss.reduction == "none")
    return Step(recipe.operation, source, source.shape, result.shape, axes, is_loss)


def _growth(splitter: Splitter, steps: tuple[Step, ...]) -> tuple[Dim, bool | None]:
    first = steps[-1]
    if _is_of_parameters(splitter, first.source, 0):
        return None, False
    has_batch = first.is_loss or _has_batch(splitter, first.source)
    size = first.shape[0] if has_batch and first.shape else None
    batch = size if isinstance(size, int | Symbol) else None
    if all("mean" in step.how for step in steps):
        return batch, False if has_batch or shapes.rank(first.shape) is None else None
    for step in reversed(steps) if has_batch else ():
        if step.takes_first_axis is not False:
            return batch, step.takes_first_axis and step.how == "sum"
    return batch, None


def _sources(splitter: Splitter, seen: Snapshot) -> list[Snapshot]:
    recipe = splitter.recipe_of(seen)
    given = recipe.operands if recipe else [splitter.source_of(Operand(seen.tensor, seen))]
    return [operand.seen for operand in given if operand and operand.seen]


def _is_of_parameters(splitter: Splitter, seen: Snapshot, depth: int) -> bool:
    if (seen.tensor.base or seen.tensor).is_parameter:
        return True
    sources = _sources(splitter, seen) if depth < 6 else []
    return bool(sources) and all(_is_of_parameters(splitter, source, depth + 1) for source in sources)


def _has_batch(splitter: Splitter, seen: Snapshot) -> bool:
    """Whether its first axis is that of a loader's batch, or one that layers were given."""
    size = seen.shape[0] if seen.shape else 1
    if size is Rest.BATCHED or (isinstance(size, Symbol) and size.is_batch_size):
        return True
    if isinstance(size, int | Symbol):
        return size != 1 and size in splitter.recipes.batch_sizes
    todo = [seen]
    for value in todo:
        recipe = splitter.recipe_of(value)
        if recipe and recipe.operation in LAYERS:
            return size is Batch.SIZE or shapes.least_rank(seen.shape) > 0
        if len(todo) < MAX_DEPTH and not (recipe and recipe.operation in AVERAGING and not _keeps(recipe)):
            todo += (source for source in _sources(splitter, value) if source.shape[:1] == (size,))
    return False


def _keeps(recipe: Recipe) -> bool:
    step = _step(recipe)
    return step is not None and step.takes_first_axis is False

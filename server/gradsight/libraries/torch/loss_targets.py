"""Whether the target of a loss fits its input: in dtype, in shape, in range, and in which comes first."""

from __future__ import annotations

from itertools import product

from gradsight.domain import shapes
from gradsight.domain.guards import FALSE, TRUE, UNSURE
from gradsight.domain.mismatches import TargetMisfit, TargetMismatch, TargetProblem
from gradsight.domain.shapes import Shape
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Value, integer
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch import dtypes, fitting, label_ranges

OF_CLASSES = ("cross_entropy", "nll_loss")
BINARY = {
    "binary_cross_entropy": "that is different to the input size",
    "binary_cross_entropy_with_logits": "must be the same as input size",
}
_BROADCASTING = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")
CHECKED = frozenset({*OF_CLASSES, *BINARY, *_BROADCASTING})
DEFAULT_IGNORE_INDEX = -100
_RANKS = range(7)
_ONE_AXIS = "0D or 1D target tensor expected, multi-target not supported"
_BATCH = "to match target batch_size"

Problem = tuple[TargetProblem, str]  # with torch's error


class _Check:
    def __init__(self, run: Interpreter, function: str, scores: Tensor, target: Tensor) -> None:
        self.run, self.function, self.scores, self.target = run, function, scores, target
        self.comparison = fitting.Comparison(run)
        self.dtype = fitting.given(run, target).dtype

    def refusal(self, form: str = "") -> str:
        own = fitting.proven_dtype(self.run, self.scores)
        return dtypes.refusal("losses", f"{self.function}{form}", own, self.dtype)

    def agree(self, left: Shape, right: Shape) -> bool:
        return len(left) == len(right) and not any(map(self.comparison.differ, left, right))

    def swapped(self) -> Problem | None:
        """Detect swapped arguments, as in `criterion(labels, output)`."""
        scores, target, runs = self.scores, self.target, self.run.pc
        is_predicted = bool(target.grad & runs & ~UNSURE)
        own = fitting.proven_dtype(self.run, scores)
        if own and own not in dtypes.FLOATS:
            if not (is_predicted or target.cut or self.dtype in dtypes.FLOATS):
                return None
            return (
                "swapped",
                "Found dtype" if self.function == "binary_cross_entropy" else "not implemented for",
            )
        if scores.grad & runs is not FALSE or scores.cut or scores.domain or not is_predicted:
            return None
        if target.is_leaf:
            return None  # soft labels that are learnt
        problem = self.of_classes() if self.function in OF_CLASSES else None
        return "swapped", problem[1] if problem else ""

    def of_elements(self) -> Problem | None:
        if error := self.refusal():
            return "dtype", error
        left, right = self.scores.proven, self.target.proven
        if shapes.is_blank(left) or shapes.is_blank(right) or left == right:
            return None
        pairs = list(product(fitting.readings(left, _RANKS), fitting.readings(right, _RANKS)))
        if self.function in BINARY:
            fits = not pairs or any(self.agree(*pair) for pair in pairs)
            return None if fits else ("shape", BINARY[self.function])
        fits = not pairs or any(self._broadcast(*pair) for pair in pairs)
        return None if fits else ("shape", "must match the size of tensor")

    def _broadcast(self, left: Shape, right: Shape) -> bool:
        return not any(
            shapes.is_surely_many(one) and shapes.is_surely_many(other) and self.comparison.differ(one, other)
            for one, other in zip(reversed(left), reversed(right), strict=False)
        )

    def _indices_refusal(self, scores: Shape) -> str:
        return self.refusal(" of classes" if len(scores) <= 2 else " of maps")

    def _holds_indices(self, scores: Shape, target: Shape) -> bool:
        if len(scores) == 1:
            return self.agree(target, (1,)) or not target
        return self.agree((scores[0], *scores[2:]), target)

    def _holds_probabilities(self, scores: Shape, target: Shape) -> bool:
        if len(target) == 1 and isinstance(scores[0], int) and getattr(target[0], "is_batch_size", False):
            return False  # a loader's labels are not the classes of one sample
        return self.function == "cross_entropy" and self.agree(scores, target)

    def of_classes(self) -> Problem | None:
        """The target fits if it works as class indices or as probabilities, at any rank that it may have."""
        inputs = fitting.readings(self.scores.proven, _RANKS[1:])
        targets = fitting.readings(self.target.proven, _RANKS)
        pairs = [(one, other) for one, other in product(inputs, targets) if 0 <= len(one) - len(other) <= 1]
        as_indices = [scores for scores, target in pairs if self._holds_indices(scores, target)]
        if not inputs or not targets or any(not self._indices_refusal(scores) for scores in as_indices):
            return None
        is_alike = any(self._holds_probabilities(*pair) for pair in pairs)
        if is_alike and not self.refusal(" of probabilities"):
            return None
        if as_indices and not (is_alike and len(inputs) == len(targets) == 1):
            return "dtype", self._indices_refusal(as_indices[0])
        if is_alike and self.target.proven[-1:] != (1,):
            return "one-hot", self.refusal(" of probabilities")
        scores = next((shape for shape in inputs if len(shape) > 1), inputs[0])
        return self._of_shape(scores, targets[0], is_alike)

    def _of_shape(self, scores: Shape, target: Shape, is_alike: bool) -> Problem:
        if len(scores) == 1:
            return "shape", "1D target must have size 1" if len(target) == 1 else _ONE_AXIS
        if not target or self.comparison.differ(scores[0], target[0]):
            return "batch", _BATCH
        error = _ONE_AXIS if len(scores) == 2 else "Expected target size"
        if len(scores) == 4:
            error = "size mismatch" if len(target) == 3 else "only batches of spatial targets supported"
        if len(target) == len(scores) and target[1] == 1:
            return "spare axis", self.refusal(" of probabilities") if is_alike else error
        return "class axis" if len(scores) > 2 and self.agree(scores[:-1], target) else "shape", error

    def outside(self, ignored: Value | None) -> int | None:
        """A label for which there is no class."""
        shape, extremes = self.scores.proven, label_ranges.of(self.target)
        skipped = DEFAULT_IGNORE_INDEX if ignored is None else integer(ignored)
        if extremes is None or skipped is None:
            return None
        classes = shape[min(1, len(shape) - 1)] if shapes.rank(shape) else None
        if isinstance(classes, int) and classes <= extremes.greatest != skipped:
            return extremes.greatest
        return extremes.least if 0 > extremes.least != skipped else None


def check(run: Interpreter, function: str, scores: Tensor, target: Tensor, ignored: Value | None) -> None:
    """`ignored` is the loss's `ignore_index`."""
    check, label = _Check(run, function, scores, target), None
    problem = check.swapped() if function not in _BROADCASTING else None
    problem = problem or (check.of_classes() if function in OF_CLASSES else check.of_elements())
    if problem is None and function in OF_CLASSES and (label := check.outside(ignored)) is not None:
        problem, check.comparison.defaults = ("range", "is out of bounds"), []
    if problem is not None and not fitting.is_dispatched(run, scores, target):
        name, error = problem
        sides = fitting.given(run, scores), fitting.given(run, target)
        misfit = TargetMisfit(name, function, *sides, error, label or 0)
        is_drawn = label is not None and target.extremes is not None and target.extremes.is_drawn
        defaults = tuple(check.comparison.defaults)
        run.emit(TargetMismatch(run.moment(), run.alive, TRUE, defaults, is_drawn, misfit))

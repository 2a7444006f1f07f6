"""Splitting a loss into the parts that were added up, along the graph."""

from __future__ import annotations

from operator import attrgetter
from typing import Any, Iterator, NamedTuple

import torch

from .losses import reduction_of
from .places import Place
from .sources import FROZEN, Behind, Sources, merged
from .tape import HOOKED, Operation, has_values, operation_of, tensors_in

MAX_VISITS = 5_000  # what lies beyond is left in one piece
# For each operation's name without underscores, the prefix of its graph node's name.
_SUMS = {"add": "Add", "iadd": "Add", "radd": "Add", "sub": "Sub", "isub": "Sub", "rsub": "Rsub"}
_JOINS = {"stack": "Stack", "cat": "Cat"}
_FACTORS = dict.fromkeys(("mul", "imul", "rmul"), "Mul")
_FACTORS.update(dict.fromkeys(("div", "idiv", "truediv", "itruediv", "true_divide"), "Div"))
_UNARY = {"neg": "Neg", "sum": "Sum", "mean": "Mean", "clone": "Clone", "squeeze": "Squeeze"}
_UNARY.update(unsqueeze="Unsqueeze", view="View", reshape="View", to="ToCopy", float="ToCopy")
_LINEAR = {**_SUMS, **_JOINS, **_FACTORS, **_UNARY}
LINEAR_NAMES = {form.format(name) for name in _LINEAR for form in ("{}", "{}_", "__{}__")}
_requires_grad = attrgetter("requires_grad")


class Operand(NamedTuple):
    total: Any  # a number, or a tensor without a graph
    size: int
    has_graph: bool
    is_tensor: bool
    behind: Behind | None = None


def is_per_sample(tensor: Any) -> bool:
    """Whether it is one number or one per sample. A sum of larger tensors belongs to the network."""
    return not tensor.is_nested and tensor.numel() == max(tensor.shape or (1,))


def operands_of(args: Any, sources: Sources) -> list[Operand] | None:
    """Record the operands of a linear operation before it runs, since it may overwrite one."""
    given = args[0] if args and isinstance(args[0], (list, tuple)) else args[:2]
    tensors = tensors_in(given)
    if not any(map(_requires_grad, tensors)) or not all(map(is_per_sample, tensors)):
        return None
    if not all(has_values(tensor) and tensor.numel() for tensor in tensors):
        return None
    return [
        Operand(_total(value), value.numel(), value.requires_grad, True, sources.of(value))
        if isinstance(value, torch.Tensor)
        else Operand(value, 1, False, False)
        for value in given
        if isinstance(value, (torch.Tensor, int, float))
    ]


def _total(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().sum(dtype=torch.float64 if tensor.dtype == torch.float64 else torch.float32)


class _Piece(NamedTuple):
    """A tensor whose elements all enter the loss with one factor."""

    edge: tuple[Any, int] | None  # None without a graph
    operand: Operand
    factor: float = 1.0
    weight: float = 1.0  # the factor without a mean's 1/n
    scale: float = 1.0  # of a GradScaler
    around: frozenset[Place] = frozenset()  # where the operations shared with other pieces are
    own: tuple[tuple[Any, float], ...] = ()  # the nodes of this piece alone, each with its weight
    added: tuple[tuple[Place, ...], int] = ((), 0)  # by which operation, and as which operand
    reduction: str = ""  # the reduction applied after the sum
    seed: Any = None  # the gradient that the program gave, instead of a factor
    behind: Behind | None = None  # the parameters behind its factors
    hooked: tuple[Any, ...] = ()  # the metadata of the nodes with hooks on the way


class Term:
    """The pieces that the same code made, such as one in each pass of a loop."""

    def __init__(self, piece: _Piece, steps: list[tuple[tuple[Place, ...], float, bool]]) -> None:
        self.steps, self.added, self.is_tensor = steps, piece.added, piece.operand.is_tensor
        self.value, self.scale, self.around = 0.0, piece.scale, piece.around
        self.seeds: list[tuple[tuple[Any, int], Any]] = []  # a gradient, or the number that fills it
        self.behind: Behind = {}
        self.hooked: list[Any] = []
        self._weights: set[float] = set()
        node = piece.own[0][0] if piece.own else None
        self.reduction = piece.reduction or reduction_of(node)

    def add(self, piece: _Piece) -> None:
        self.value += piece.factor * float(piece.operand.total)
        self._weights.add(piece.weight)
        self.behind = merged((self.behind, piece.behind))
        self.hooked += piece.hooked
        if piece.edge is None:
            self.behind = merged((self.behind, piece.operand.behind))
        else:
            self.seeds.append((piece.edge, piece.factor * piece.scale if piece.seed is None else piece.seed))

    def as_json(self) -> dict[str, Any]:
        return {
            "steps": self.steps,
            "added": self.added,
            "around": list(self.around),
            "weight": next(iter(self._weights)) if len(self._weights) == 1 else None,
            "value": self.value,
            "reduction": self.reduction,
            "has_gradient": bool(self.seeds),
            "is_tensor": self.is_tensor,
            "cut": None if self.seeds else next((c for c in reversed(self.behind) if c is not FROZEN), None),
        }


def split(roots: list[Any], gradients: list[Any]) -> list[Term]:
    """Split the loss into its terms, in the order in which they are added."""
    waiting = [_whole(root, gradient) for root, gradient in zip(roots, gradients)][::-1]
    terms: dict[Any, Term] = {}
    visits = 0
    while waiting:
        piece, visits = waiting.pop(), visits + 1
        if piece.edge is not None:
            piece = piece._replace(own=(*piece.own, (piece.edge[0], piece.weight)))
            if HOOKED in (marks := piece.own[-1][0].metadata):
                piece = piece._replace(hooked=(*piece.hooked, marks))
            parts = list(_parts(piece)) if visits < MAX_VISITS and piece.seed is None else []
            if parts:
                waiting += parts[::-1]
                continue
        steps = list(_steps(piece))
        scalars = [step for step in steps if step[2]]
        lines = frozenset(step[0][0][:2] for step in steps)
        key = (tuple(step[0] for step in scalars or steps), lines) if steps else (piece.added, not piece.edge)
        if key not in terms:
            terms[key] = Term(piece, steps)
        terms[key].add(piece)
    return list(terms.values())


def _steps(piece: _Piece) -> Iterator[tuple[tuple[Place, ...], float, bool]]:
    """Each operation's stack and weight, and whether its result is the whole term as a scalar."""
    is_whole = True
    for node, weight in piece.own:
        operation = operation_of(node)
        if operation is not None and operation.place:
            yield _stack_of(node), weight, is_whole and operation.value is not None
            is_whole = is_whole and not operation.divisor


def _whole(root: Any, gradient: Any) -> _Piece:
    node = root.grad_fn
    if node is None:  # a leaf: its node can only be reached through a view
        with torch.enable_grad():
            node = root.view_as(root).grad_fn.next_functions[0][0]
    edge = node, root.output_nr
    if gradient is None:
        return _Piece(edge, Operand(_total(root), 1, True, True))
    total = _total(root.detach() * gradient.detach())
    return _Piece(
        edge,
        Operand(total, root.numel(), True, True),
        reduction="none" * (root.numel() > 1),
        seed=gradient.detach(),
    )


def _stack_of(node: Any) -> tuple[Place, ...]:
    operation = operation_of(node)
    return () if operation is None else operation.stack or tuple(filter(None, [operation.place]))


def _parts(piece: _Piece) -> Iterator[_Piece]:
    """The pieces one level down. Empty unless it is a sum, a multiple or a mean of something else."""
    assert piece.edge is not None
    node = piece.edge[0]
    operation = operation_of(node)
    if operation is None or not operation.operands:
        return
    name, operands = operation.name.strip("_"), operation.operands
    edges = [edge for edge in node.next_functions if edge[0] is not None]
    if not node.name().startswith(f"{_LINEAR[name]}Backward"):
        return
    if len(edges) != sum(operand.has_graph for operand in operands):
        return
    if name in _SUMS or name in _JOINS:
        yield from _summands(piece, operation, edges)
        return
    inner = next(operand for operand in operands if operand.has_graph)
    piece, outer = piece._replace(edge=edges[0], operand=inner), piece.operand
    if name in _UNARY:
        sign, share = -1 if name == "neg" else 1, outer.size / inner.size if name == "mean" else 1
        yield piece._replace(factor=piece.factor * sign * share, weight=piece.weight * sign)
        return
    by = [operand for operand in operands if not operand.has_graph and operand.size == 1]
    if not by:
        return
    factor = float(by[0].total)
    if _FACTORS[name] == "Div":
        if operands[0] is not inner or not factor:
            return
        factor = 1 / factor
    if operation.is_scaling:
        yield piece._replace(scale=piece.scale * factor, own=piece.own[:-1])
    else:
        behind = merged((piece.behind, by[0].behind))
        yield piece._replace(factor=piece.factor * factor, weight=piece.weight * factor, behind=behind)


def _summands(piece: _Piece, operation: Operation, edges: list[Any]) -> Iterator[_Piece]:
    name, operands, node = operation.name.strip("_"), operation.operands or [], piece.own[-1][0]
    if name in _SUMS and len(operands) != 2:
        return
    signs = {"Sub": (1, -1), "Rsub": (-1, 1)}.get(_LINEAR[name], [1] * len(operands))
    around = piece.around.union(*(_stack_of(shared) for shared, _ in piece.own))
    is_of_samples = name in _SUMS and piece.operand.size > 1
    reduction = piece.reduction or (reduction_of(piece.own[0][0]) if is_of_samples else "")
    remaining = iter(edges)
    for index, (operand, sign) in enumerate(zip(operands, signs)):
        edge = next(remaining) if operand.has_graph else None
        if edge or operand.behind or float(operand.total):  # not the 0 that starts a sum
            repeats = piece.operand.size / operand.size if name in _SUMS else 1
            factor, weight = piece.factor * sign * repeats, piece.weight * sign
            added = _stack_of(node), index
            part = piece._replace(edge=edge, operand=operand, factor=factor, weight=weight)
            yield part._replace(around=around, own=(), added=added, reduction=reduction)

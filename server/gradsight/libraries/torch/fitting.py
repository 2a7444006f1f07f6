"""What the checks of a layer's input and of a loss's target share."""

from __future__ import annotations

import ast
from collections.abc import Iterable
from dataclasses import dataclass, field

from gradsight.domain import caveats, multiples, shapes
from gradsight.domain.mismatches import Given
from gradsight.domain.shapes import ANY, Dim, Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Tensor
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch import dtypes
from gradsight.syntax import navigation


def proven_dtype(run: Interpreter, tensor: Tensor) -> str:
    return "" if tensor.caveats & caveats.UNPROVEN_DTYPE else dtypes.dtype_of(run, tensor)


def is_dispatched(run: Interpreter, *tensors: Tensor) -> bool:
    """Whether a test of a dtype may have led here, on a branch that such a tensor never takes."""
    is_tested = any(tensor.caveats & caveats.UNPROVEN_DTYPE for tensor in tensors)
    return is_tested and not run.covers(run.entry.guard)


def given(run: Interpreter, tensor: Tensor) -> Given:
    places, codes = run.positions_of(tensor), navigation.inputs(run.here)
    code = codes[places[0]] if len(places) == 1 and 0 < places[0] < len(codes) else None
    dtype = proven_dtype(run, tensor)
    match code.node if code and not dtype else None:
        # An unknown value stays unknown through `.float()`, as it may be a module. Here it is a tensor.
        case ast.Call(ast.Attribute(_, "float"), [], []):
            dtype = "float32"
    return Given(tensor.proven, dtype, code, tensor.site)


def forget(results: Iterable[Tensor]) -> None:
    """The call has raised, so what follows from its results is no further fault."""
    for result in results:
        result.proven_shape = ANY
        result.caveats |= caveats.UNPROVEN_DTYPE


def readings(shape: Shape, ranks: Iterable[int]) -> list[Shape]:
    """The shape at each of `ranks` that it can have."""
    if shapes.rank(shape) is not None:
        return [shape] if len(shape) in ranks else []
    return [shapes.with_rank(shape, rank) for rank in ranks if rank >= shapes.least_rank(shape)]


@dataclass
class Comparison:
    """Compares sizes, and notes the options whose defaults a comparison relied on."""

    run: Interpreter
    defaults: list[str] = field(default_factory=list)

    def differ(self, left: Dim, right: Dim) -> bool:
        if left == right or left is None or right is None:
            return False
        symbols = [dim for dim in (left, right) if isinstance(dim, Symbol)]
        if any(map(self._is_narrowed, symbols)):
            return False
        if multiples.differ(left, right):
            return True
        # Compare defaults only in a script. In a function that nothing calls, they need not fit each other.
        sizes = {multiples.default_of(left), multiples.default_of(right)}
        if self.run.entry.function is not None or len(sizes) < 2 or not all(n and n > 0 for n in sizes):
            return False
        if any(self.run.logic.options_changed_on(self.run.pc)):
            return False
        self.defaults += [symbol.name for symbol in symbols]
        return True

    def _is_narrowed(self, symbol: Symbol) -> bool:
        """Whether a test of the size has led here, in a branch that may never be taken."""
        tested = {rank for guard in symbol.tests.values() for rank in guard.ranks()}
        return not symbol.has_default and not tested.isdisjoint(self.run.pc.ranks())

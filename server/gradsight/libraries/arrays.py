"""numpy, as far as it matters here: its values carry no gradient, and some of their shapes are plain."""

from __future__ import annotations

import math
from functools import reduce

from gradsight.domain import multiples, shapes
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.shapes import ANY, SCALAR, Shape
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    NONE,
    Call,
    Const,
    Seq,
    Unknown,
    Value,
    is_integer,
    is_number,
    key_of,
)
from gradsight.interp.state import Interpreter
from gradsight.libraries import array_dtypes
from gradsight.libraries.registry import NAMES
from gradsight.libraries.settings import are_plain
from gradsight.libraries.torch.indexing import holds_integers, index_parts, indexed_shape
from gradsight.libraries.torch.shape_rules import RULES
from gradsight.libraries.torch.sizes import length_of, reshaped, shape_argument, to_size

MAX_DEPTH = 6  # of nested lists

_SIZED_BY_ALL = {"rand", "randn"}
_SIZED_BY_FIRST = {"zeros", "ones", "empty", "full", "random"}
_SIZED_BY_THIRD = {"linspace", "randint", "integers", "normal", "uniform"}
# How many parameters each distribution has before `size`.
_DRAWS = {"random": 0, "exponential": 1, "beta": 2, "uniform": 2, "normal": 2, "randint": 2, "integers": 2}
_REDUCTIONS = {"mean", "sum", "std", "var", "max", "min", "prod", "argmax", "argmin"}
_KEEP_SHAPE = set(
    (
        "astype copy array asarray ascontiguousarray float32 float64 int32 int64 zeros_like ones_like "
        "full_like sin cos tan exp log log2 log10 log1p sqrt square abs sign tanh floor ceil round "
        "nan_to_num flip"
    ).split()
)
_BROADCAST = {"maximum", "minimum", "power", "clip", "add", "subtract", "multiply", "divide"}
_JOINING = {"stack": "stack", "concatenate": "cat", "vstack": "vstack"}
_INDICES = {"randint", "integers", "arange", "permutation", "argsort", "argmax", "argmin"}
# numpy hands these over to the method of the same name, so a tensor may come back.
_DISPATCHING = {"sum", "mean", "prod", "max", "min", "squeeze", "transpose", "reshape", "load"}

NAMES["numpy.newaxis"], NAMES["numpy.pi"], NAMES["numpy.e"] = NONE, Const(math.pi), Const(math.e)


def array(run: Interpreter, shape: Shape = ANY) -> Unknown:
    made = run.unknown_here("array")
    made.shape = shape
    return made


def data_shape(value: Value | None, depth: int = 0) -> Shape:
    """The shape of `np.array(value)`."""
    found = []
    for _, option in options(value) if value else ():
        if isinstance(option, Seq) and option.kind != "set" and depth < MAX_DEPTH:
            inner = (data_shape(item, depth + 1) for item in option.values[:2])
            # An unknown loop item is assumed to be a batch. Here it is one row, so drop that assumption.
            rows = [ANY if shapes.is_blank(row) else row for row in inner] or [ANY if option.gap else SCALAR]
            found.append((length_of(option), *max(rows, key=lambda row: shapes.rank(row) is not None)))
        elif is_number(option):
            found.append(SCALAR)
        else:
            found.append(
                (tensor_behind(option) or option).shape if isinstance(option, Tensor | Unknown) else ANY
            )
    return reduce(shapes.common, found) if found else ANY


def subscript(run: Interpreter, whole: Unknown, index: Value) -> Unknown:
    shape = indexed_shape(whole.shape, index_parts(index))
    if isinstance(index, Unknown) and index.kind == "array" and shapes.rank(index.shape) == 1:
        lengths = (*index.shape, shapes.size_at(whole.shape, 0))
        is_no_mask = holds_integers(index) or (shapes.count(lengths) and len(set(lengths)) > 1)
        shape = shapes.replace(whole.shape, 0, index.shape[0] if is_no_mask else None)
    part = Unknown(whole.symbol.child(("item", key_of(index))), "array", shape=shape, cut=whole.cut)
    part.symbol.whole, part.exact_dtype = whole.symbol.whole, whole.exact_dtype
    return part


def note_arithmetic(name: str, left: Value, right: Value, result: Unknown) -> None:
    if result.kind == "array":
        result.exact_dtype = array_dtypes.of_arithmetic(name, left, right)
    else:
        multiples.note_arithmetic(name, left, right, result)


def call_numpy(run: Interpreter, name: str, call: Call) -> Value | None:
    """A function of numpy or a method of an array, whose receiver comes first. None if it may be no array."""
    first = call.get(0)
    is_array = isinstance(first, Unknown) and first.kind == "array"
    if name in _DISPATCHING and not is_array:
        return None
    made = Unknown(run.symbols.child((name, *map(key_of, call.values))), "array")
    made.cut = next((value.cut for value in call.args if isinstance(value, Unknown) and value.cut), None)
    sized = (
        call.rest if is_array and name != "linspace" else call
    )  # a random generator counts as an array too
    made.symbol.whole = name in _INDICES or (name == "choice" and not isinstance(sized.get(0), Seq))
    made.exact_dtype = array_dtypes.of_call(name, call, sized)
    if name in ("item", "tolist"):
        made.kind = "float" if name == "item" else ""
    elif "size" in call.kwargs:
        made.shape = shape_argument([call.kwargs["size"]])
    elif name in _SIZED_BY_ALL or (name in _SIZED_BY_FIRST and sized.args):
        made.shape = shape_argument(sized.args if name in _SIZED_BY_ALL else sized.args[:1])
    elif name == "arange":
        made.shape = (to_size(call.args[0]) if len(call.args) == 1 else None,)
    elif (name in _SIZED_BY_THIRD and (size := sized.get(2, "num"))) or (
        name == "choice" and (size := sized.get(1))
    ):
        made.shape = shape_argument([size])
    elif name in _DRAWS and len(sized.args) <= _DRAWS[name] and are_plain(sized.values):
        made.shape = SCALAR
    elif name == "permutation" and is_integer(sized.get(0)):
        made.shape = (to_size(sized.get(0)),)
    else:
        made.shape = result_shape(name, call)
    return made


def result_shape(name: str, call: Call) -> Shape:
    """The result shape of a numpy function, whether it is given an array or a tensor."""
    if (first := call.get(0)) is None:
        return ANY
    if name in _BROADCAST:
        return reduce(shapes.broadcast, map(data_shape, call.args))
    if name in _JOINING and isinstance(first, Seq) and first.items:
        return shapes.tidy(RULES[_JOINING[name]](list(map(data_shape, first.values)), call))
    if name in _KEEP_SHAPE and "ndmin" not in call.kwargs:
        return data_shape(first)
    if name == "reshape":
        return reshaped(data_shape(first), shape_argument(call.args[1:], call.more_args))
    if name in ("ravel", "flatten"):
        return (shapes.product(data_shape(first)),)
    if name == "expand_dims":
        return RULES["unsqueeze"]([data_shape(first)], call)
    if (name in _REDUCTIONS or name == "squeeze") and len(call.args) <= 2:
        return RULES[name]([data_shape(first)], call)
    return ANY

"""numpy, as far as it matters here: its values carry no gradient, and some of their shapes are plain."""

from __future__ import annotations

from gradsight.domain import shapes
from gradsight.domain.shapes import ANY, Shape
from gradsight.domain.values import Call, Unknown, Value, key_of
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch.indexing import index_parts, indexed_shape
from gradsight.libraries.torch.shape_rules import RULES
from gradsight.libraries.torch.sizes import reshaped, shape_argument, to_size

_SIZED_BY_ALL = {"rand", "randn"}
_SIZED_BY_FIRST = {"zeros", "ones", "empty", "full", "random"}
_SIZED_BY_THIRD = {"linspace", "randint", "integers", "normal", "uniform"}
_LIKE_TORCH = {"mean", "sum", "std", "var", "max", "min", "squeeze"}
_KEEP_SHAPE = {"astype", "copy", "sin", "cos", "exp", "log", "sqrt", "abs", "tanh", "array", "asarray"}
# numpy hands these over to the method of the same name, so a tensor may come back.
_DISPATCHING = {"sum", "mean", "prod", "max", "min", "squeeze", "transpose", "reshape", "load"}


def array(run: Interpreter, shape: Shape = ANY) -> Unknown:
    made = run.unknown_here("array")
    made.shape = shape
    return made


def subscript(run: Interpreter, whole: Unknown, index: Value) -> Unknown:
    shape = indexed_shape(whole.shape, index_parts(index))
    if isinstance(index, Unknown) and index.kind == "array" and shapes.rank(index.shape) == 1:
        is_no_mask = (
            shapes.count(lengths := (*index.shape, shapes.size_at(whole.shape, 0))) and len(set(lengths)) > 1
        )
        shape = shapes.replace(whole.shape, 0, index.shape[0] if is_no_mask else None)
    return Unknown(whole.symbol.child(("item", key_of(index))), "array", shape=shape, cut=whole.cut)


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
    if name in ("item", "tolist"):
        made.kind = "float" if name == "item" else ""
    elif "size" in call.kwargs:
        made.shape = shape_argument([call.kwargs["size"]])
    elif name in _SIZED_BY_ALL or (name in _SIZED_BY_FIRST and sized.args):
        made.shape = shape_argument(sized.args if name in _SIZED_BY_ALL else sized.args[:1])
    elif name == "arange":
        made.shape = (to_size(call.args[0]) if len(call.args) == 1 else None,)
    elif name in _SIZED_BY_THIRD and (size := sized.get(2, "num")):
        made.shape = shape_argument([size])
    elif isinstance(first, Unknown) and is_array:
        if name == "reshape":
            made.shape = reshaped(first.shape, shape_argument(call.args[1:]))
        elif name in ("ravel", "flatten"):
            made.shape = (shapes.product(first.shape),)
        elif name in _LIKE_TORCH and len(call.args) <= 2:
            made.shape = RULES[name]([first.shape], call)
        elif name in _KEEP_SHAPE:
            made.shape = first.shape
    return made

"""The dtypes of numpy's arrays, which `torch.from_numpy` keeps. An empty name is an unknown dtype."""

from __future__ import annotations

from gradsight.domain import shapes
from gradsight.domain.values import Call, Class, Const, External, Seq, Unknown, Value, integer, is_number

_FLOATS = ("float32", "float64")
_DTYPES = frozenset("bool uint8 int8 int16 int32 int64 float16 float32 float64".split())
_ALIASES = {"float": "float64", "double": "float64", "int": "int64", "bool_": "bool"}
# The functions that make float64 arrays, each with how many arguments may come before a dtype.
_MAKE_DOUBLES = {
    **dict.fromkeys("zeros ones empty random random_sample standard_normal loadtxt genfromtxt".split(), 1),
    **dict.fromkeys("eye normal uniform exponential beta linspace multivariate_normal".split(), 3),
    **dict.fromkeys(("rand", "randn"), shapes.MAX_RANK),
}
_KEEPING = frozenset(
    "reshape copy ravel flatten transpose swapaxes squeeze expand_dims flip roll tile repeat abs".split()
)
_KEEPING_FLOATS = frozenset("mean std sum cumsum min max sin cos tanh exp log log1p sqrt square".split())
_CONVERTING = frozenset(
    "array asarray ascontiguousarray stack vstack hstack column_stack concatenate".split()
)
_ARITHMETIC = frozenset("add sub mul truediv pow".split())


def _named(value: Value | None) -> str:
    name = ""
    if isinstance(value, External) and value.dotted.startswith(("numpy.", "builtins.")):
        name = value.dotted.partition(".")[2]
    elif isinstance(value, Class) and value.site is None:
        name = value.name
    elif isinstance(value, Const) and isinstance(value.value, str):
        name = value.value
    return name if name in _DTYPES else _ALIASES.get(name, "")


def of_value(value: Value | None, depth: int = 0) -> str:
    """The dtype of `np.array(value)`. One float64 in a list makes the whole array float64."""
    if isinstance(value, Seq) and depth < 4:
        found = {of_value(item, depth + 1) for item in value.values[:8]}
        is_whole = len(found) == 1 and value.gap is None and len(value.items) <= 8
        return "float64" if "float64" in found else found.pop() if is_whole else ""
    if isinstance(value, Const):
        return {bool: "bool", int: "int64", float: "float64"}.get(type(value.value), "")
    return value.exact_dtype if isinstance(value, Unknown) else ""


def of_call(name: str, call: Call, own: Call) -> str:
    """The dtype of a numpy call's result. `own` is `call` without its receiver, if it has one."""
    if call.more_args or call.more_kwargs or "out" in call.kwargs:
        return ""
    if "dtype" in call.kwargs or name == "astype":
        return _named(call.get(1 if name == "astype" else None, "dtype"))
    if name in _DTYPES:
        return name
    if name in ("zeros", "ones", "empty") and len(call.args) == 2:
        return _named(call.args[1])
    if name in _MAKE_DOUBLES:
        arguments = call.args if name in ("linspace", "zeros", "ones", "empty") else own.args
        has_arrays = name == "linspace" and not all(map(is_number, arguments))
        return "float64" if len(arguments) <= _MAKE_DOUBLES[name] and not has_arrays else ""
    if name in ("randint", "integers"):
        return "int64" if len(own.args) <= 3 else ""
    if name == "arange":
        return "int64" if call.args and None not in map(integer, call.values) else ""
    first = of_value(call.get(0))
    if name in _CONVERTING:
        return first if len(call.args) == 1 or "array" not in name else _named(call.args[-1])
    return (
        first
        if name in _KEEPING or (name in _KEEPING_FLOATS and first in _FLOATS and len(call.args) < 3)
        else ""
    )


def of_arithmetic(name: str, left: Value, right: Value) -> str:
    """The result's dtype, only where it is the same for `+` and `+=`, and for numpy 1 and 2."""
    if isinstance(left, Const):
        left, right = right, left
    if name not in _ARITHMETIC or not isinstance(left, Unknown) or not left.exact_dtype:
        return ""
    if isinstance(right, Const) and is_number(right):
        if left.exact_dtype in ("float16", *_FLOATS):
            return left.exact_dtype if left.exact_dtype == "float64" or shapes.least_rank(left.shape) else ""
        return "float64" if name == "truediv" or isinstance(right.value, float) else ""
    if left.exact_dtype == "float64" and shapes.least_rank(left.shape):
        return "float64" if is_number(right) or getattr(right, "kind", "") == "array" else ""
    return left.exact_dtype if left.exact_dtype in _FLOATS and left.exact_dtype == of_value(right) else ""

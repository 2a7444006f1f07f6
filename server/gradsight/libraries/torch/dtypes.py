"""The exact dtype of an operation's result. An empty name is an unknown dtype.

`server/tools/measure_dtypes.py` measures the table. The rules on gradients need less, and use `Tensor.dtype`,
which is coarse and takes every weight to be float32.
"""

from __future__ import annotations

import json
from functools import cache, reduce
from operator import attrgetter
from pathlib import Path

from gradsight.domain import shapes
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Call, Const, External, Unknown, Value, is_none
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch.operands import Match

INTEGERS = ("uint8", "int8", "int16", "int32", "int64")
FLOATS = ("float16", "bfloat16", "float32", "float64")
NAMED = {
    **{name: name for name in ("bool", *INTEGERS, *FLOATS)},
    **{"byte": "uint8", "short": "int16", "int": "int32", "long": "int64"},
    **{"half": "float16", "float": "float32", "double": "float64"},
}

_MEASURED = json.loads(Path(__file__).with_name("dtypes.json").read_text(encoding="utf-8"))
KEEPING = frozenset(_MEASURED["operations"]["keeping"])  # these keep their first operand's dtype
PROMOTING = frozenset(_MEASURED["operations"]["promoting"])
FLOATING = frozenset(_MEASURED["operations"]["floating"])  # these also promote, and make floats of integers
COUNTING = frozenset(_MEASURED["operations"]["counting"])  # these give int64 unless given floats
UNIFORM = frozenset(_MEASURED["operations"]["uniform"])  # operands must agree, so one known dtype is enough
INDEXING = frozenset(
    "argmax argmin argsort sort topk max min median nonzero multinomial count_nonzero one_hot".split()
)
_NOT_AUTOCAST = (KEEPING | PROMOTING | FLOATING | {"embedding"}) - set(_MEASURED["operations"]["autocast"])
_MAY_BE_COMPLEX = ("fft", "complex", "polar", "stft", "eig", "cfloat", "cdouble", "chalf")
_exact_dtype = attrgetter("exact_dtype")


def is_open_to_casts(run: Interpreter) -> bool:
    """Whether code out of sight, a framework or the caller, may cast the model or turn on autocast."""
    return run.trace.sightings.has_framework or run.entry.function is not None


def dtype_of(run: Interpreter, tensor: Tensor) -> str:
    if tensor.exact_dtype in FLOATS and (tensor.is_parameter or tensor in run.trace.sightings.buffers):
        return "" if is_open_to_casts(run) else tensor.exact_dtype
    return tensor.exact_dtype


def named_by(run: Interpreter, value: Value | None) -> str:
    """The dtype that an argument such as `torch.long` or `x.dtype` stands for."""
    if value in (read := run.trace.sightings.dtype_values):
        return read[value]
    package, _, name = value.dotted.partition(".") if isinstance(value, External) else ("", "", "")
    return NAMED.get(name, "") if package == "torch" else ""


def of_number(run: Interpreter, value: Value | None) -> str:
    """The dtype of a tensor that is made of a Python number."""
    if isinstance(value, Const):
        kinds = {bool: "bool", int: "int64", float: run.trace.sightings.default_dtype}
        return kinds.get(type(value.value), "")
    # An option whose default is 1 may well be given as 0.5.
    return "int64" if isinstance(value, Unknown) and value.kind == "int" and value.symbol.whole else ""


def category(dtype: str) -> int:
    return 2 if dtype in FLOATS else 1 if dtype in INTEGERS else 0


def promote(left: str, right: str) -> str:
    """`torch.promote_types`."""
    promoted: str = _MEASURED["promotion"][left][right] if left and right else ""
    return promoted


def refusal(table: str, name: str, own: str, given: str) -> str:
    """torch's error where one of the "layers" or "losses" meets a tensor of the dtype `given`.

    `own` is the dtype of the layer's weights or of the loss's input. If that is unknown or has half
    precision, there is an error only if every measured `own` refuses `given`.
    """
    errors: dict[str, dict[str, str]] = _MEASURED[table].get(name, {})
    if own in errors:
        return errors[own].get(given, "")
    return errors["float32"][given] if errors and all(given in row for row in errors.values()) else ""


def _result_type(run: Interpreter, tensors: list[Tensor], numbers: list[Value]) -> str:
    """`torch.result_type`: a number, or a tensor without axes, counts only if its category is higher."""
    dtypes = [dtype_of(run, tensor) for tensor in tensors]
    if not dtypes or not all(dtypes):
        return ""
    result = dtypes[0]
    if len(set(dtypes)) > 1:
        highest = max(map(category, dtypes))
        rivals = [(d, t.shape) for d, t in zip(dtypes, tensors, strict=True) if category(d) == highest]
        if len({dtype for dtype, _ in rivals}) > 1 and any(shapes.is_blank(shape) for _, shape in rivals):
            return ""
        result = reduce(promote, [d for d, shape in rivals if shape] or [d for d, _ in rivals])
    for number in numbers:
        if isinstance(number, Const) and isinstance(number.value, complex):
            return ""
        if result not in FLOATS:
            if not (dtype := of_number(run, number)):
                return ""
            result = dtype if category(dtype) > category(result) else result
    return result


def _promoted(run: Interpreter, name: str, found: Match, call: Call) -> str:
    if any(slot.is_list for slot in found.facts.slots):
        return reduce(promote, [dtype_of(run, tensor) for tensor in found.tensors])
    skipped = int(name == "where")  # the condition does not affect the dtype
    given = call.args[skipped:]
    if call.kwargs:
        given += [call.kwargs[key] for key in ("other", "exponent", "min", "max") if key in call.kwargs]
    numbers = []
    for value in given:
        if (value.tensor if type(value) is Unknown else value) not in found.tensors and not is_none(value):
            if type(value) is Tensor or (type(value) is Unknown and not value.is_number):
                return ""  # an array, or an operand that the table's row leaves out
            numbers.append(value)
    return _result_type(run, found.tensors[skipped:], numbers)


def _computed(run: Interpreter, name: str, found: Match, call: Call) -> str:
    dtypes = [dtype_of(run, tensor) for tensor in found.tensors]
    if (
        name == "view"
        and len(call.args) == 2
        and (isinstance(call.args[1], External) or getattr(call.args[1], "kind", "int") in ("", "object"))
    ):
        return named_by(run, call.args[1])
    if not any(dtypes):
        return ""
    if name not in _NOT_AUTOCAST and (run.modes.autocast & run.pc or is_open_to_casts(run)):
        if not all(dtype and dtype not in FLOATS for dtype in dtypes):
            return ""
    if name in KEEPING and not (name in PROMOTING and len(dtypes) > 1):
        return dtypes[0]
    if name == "embedding":
        return dtypes[-1]
    if name in UNIFORM:
        return known.pop() if len(known := set(filter(None, dtypes))) == 1 else ""
    if name in PROMOTING or name in FLOATING:
        result = _promoted(run, name, found, call)
        is_kept = name in PROMOTING or not is_none(call.get(None, "rounding_mode"))
        return result if is_kept or not result or result in FLOATS else run.trace.sightings.default_dtype
    if name in COUNTING and dtypes[0] and dtypes[0] not in FLOATS:
        return "int64"
    if name in ("cross_entropy", "nll_loss") and dtypes[0] in FLOATS and dtypes[-1] in (*INTEGERS, dtypes[0]):
        return dtypes[0]
    dtypes += [dtype_of(run, value) for value in call.args if isinstance(value, Tensor)]
    return dtypes[0] if dtypes[0] in FLOATS and len(set(dtypes)) == 1 and _is_real(name) else ""


@cache
def _is_real(name: str) -> bool:
    return name != "float_power" and not any(part in name for part in _MAY_BE_COMPLEX)


def of_result(run: Interpreter, name: str, found: Match, call: Call, index: int) -> str:
    kind = found.facts.output(index)
    if kind == "bool":
        keeps_bytes = name in ("any", "all") and found.tensors[0].dtype == "bool"
        return "bool" if not keeps_bytes or dtype_of(run, found.tensors[0]) == "bool" else ""
    if kind == "int" and name in INDEXING:
        return "int64"
    if call.more_kwargs or "out_dtype" in call.kwargs:
        return ""
    if "dtype" in call.kwargs and not is_none(given := call.kwargs["dtype"]):
        return named_by(run, given)
    if name != "view" and not any(map(_exact_dtype, found.tensors)):
        return ""
    if name != "view" and External in map(type, call.args):
        return ""  # a dtype, by position
    return _computed(run, name, found, call) if kind != "int" or name in PROMOTING or name in KEEPING else ""

"""Where exact dtypes come from: factories, casts, layers, and what changes a whole module or the default."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import partial

from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.symbols import next_serial
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Call, Class, Const, Dict, External, Instance, Seq, Unknown, Value, is_none
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch.dtypes import FLOATS, NAMED, dtype_of, named_by, of_number, promote

# The dtype of the tensor that a call returns, if no `dtype=` says otherwise.
Source = Callable[[Interpreter, Call], str]

MAX_ITEMS = 64  # of the data of `torch.tensor`
_FRAMEWORKS = frozenset(
    "lightning pytorch_lightning lightning_fabric accelerate transformers peft deepspeed apex".split()
)
_MIXING_PRECISION = ("torch.distributed.fsdp", "torch.distributed._composable", "torch.set_autocast")
_SET_DEFAULT = ("torch.set_default_dtype", "torch.set_default_tensor_type")
_CLASSES = {f"{name.title()}Tensor": NAMED[name] for name in "float double half long int byte bool".split()}


def note_name(run: Interpreter, dotted: str) -> None:
    """The program refers to something of a package."""
    sightings = run.trace.sightings
    if dotted in _SET_DEFAULT:
        sightings.default_dtype = ""
    elif dotted.partition(".")[0] in _FRAMEWORKS or dotted.startswith(_MIXING_PRECISION):
        sightings.has_framework = True


def note_device(run: Interpreter, value: Value) -> None:
    if isinstance(value, Unknown):
        run.trace.sightings.devices.add(value.symbol)


def _default(run: Interpreter, call: Call) -> str:
    return run.trace.sightings.default_dtype


def _always(dtype: str, run: Interpreter, call: Call) -> str:
    return dtype


def _of_argument(position: int, run: Interpreter, call: Call) -> str:
    tensor = tensor_behind(call.get(position))
    return dtype_of(run, tensor) if tensor else ""


def _of_data(run: Interpreter, data: Value | None, depth: int = 0) -> str:
    if isinstance(data, Tensor):
        return dtype_of(run, data)
    if isinstance(data, Unknown) and data.kind == "array":
        return data.exact_dtype
    if not isinstance(data, Seq):
        return of_number(run, data)
    if data.gap is not None or len(data.items) > MAX_ITEMS or depth > 2:
        return ""
    dtype = "bool" if data.items else run.trace.sightings.default_dtype
    for item in data.values:
        dtype = dtype and promote(dtype, _of_data(run, item, depth + 1))
    return dtype


def _of_range(run: Interpreter, call: Call) -> str:
    bounds = [*call.args, *(call.kwargs[key] for key in ("start", "end", "step") if key in call.kwargs)]
    dtype = "int64"
    for bound in bounds:
        dtype = promote(dtype, of_number(run, bound))
    return dtype


def _asked_for(run: Interpreter, call: Call) -> str | None:
    """The dtype that `.to(...)` or `.type(...)` casts to. None if it only moves."""
    if call.more_args or call.more_kwargs:
        return ""
    for value in call.rest.args[:2] + [
        call.kwargs[key] for key in ("dtype", "other", "tensor") if key in call.kwargs
    ]:
        parts = [option for _, option in options(value, run.pc)]
        if not all(_is_no_dtype(run, part) for part in parts):
            found = {_cast_by(run, part) for part in parts}
            return found.pop() if len(found) == 1 else ""
    return None


def _is_no_dtype(run: Interpreter, value: Value) -> bool:
    if isinstance(value, Unknown):
        return value.kind in ("str", "int") or value.symbol in run.trace.sightings.devices
    return isinstance(value, Const) and not isinstance(value.value, float)


def _cast_by(run: Interpreter, value: Value | None) -> str:
    if isinstance(value, Class):
        return _CLASSES.get(value.name.rpartition(".")[2], "")
    return dtype_of(run, value) if isinstance(value, Tensor) else named_by(run, value)


def may_leave_floats(run: Interpreter, call: Call) -> bool:
    """Whether a cast may be to integers, which cannot require grad."""
    return _asked_for(run, call) not in (None, *FLOATS)


def _to(run: Interpreter, call: Call) -> str:
    asked = _asked_for(run, call)
    return _of_argument(0, run, call) if asked is None else asked


def _as_tensor(run: Interpreter, call: Call) -> str:
    return _of_data(run, call.get(0, "data")) if is_none(call.get(1)) else named_by(run, call.get(1))


_SAME = partial(_of_argument, 0)
_CASTS = ("float", "double", "half", "bfloat16", "long", "int", "short", "bool", "byte")
MODULE_METHODS = frozenset({"__init__", "register_buffer", "load_state_dict", "to", "type", *_CASTS})
# The functions, by `Native.name`, whose result has the shape of their first argument.
COPIES: dict[str, Source] = {
    **dict.fromkeys(
        "detach clone cpu cuda pin_memory torch.detach torch.clone Parameter Variable".split(), _SAME
    ),
    **{name: partial(_always, NAMED[name]) for name in _CASTS},
    "to": _to,
    "type": lambda run, call: _asked_for(run, call) or "",
    "type_as": partial(_of_argument, 1),
    **{f"torch.{name}_like": _SAME for name in "zeros ones empty rand randn full randint".split()},
}
FACTORIES: dict[str, Source] = {
    **{f"torch.{name}": _default for name in "zeros ones empty rand randn eye linspace logspace".split()},
    **{f"new_{name}": _SAME for name in "zeros ones empty full tensor".split()},
    **{f"torch.{home}{name}": partial(_always, d) for name, d in _CLASSES.items() for home in ("", "cuda.")},
    **dict.fromkeys(("torch.randint", "torch.randperm"), partial(_always, "int64")),
    "torch.full": lambda run, call: of_number(run, call.get(1, "fill_value")),
    "torch.arange": _of_range,
    "torch.tensor": lambda run, call: _of_data(run, call.get(0, "data")),
    "torch.as_tensor": _as_tensor,
    "torch.from_numpy": _as_tensor,
    "Tensor": _default,
}


def of_call(run: Interpreter, name: str, call: Call) -> str:
    if call.more_kwargs or "out" in call.kwargs:
        return ""
    if not is_none(given := call.get(None, "dtype")):
        return _cast_by(run, given)
    return (COPIES.get(name) or FACTORIES[name])(run, call)


def _held(module: Instance, seen: set[Value]) -> Iterator[Tensor]:
    """The tensors in a module and its parts. Unlike `modules.contents`, this changes and costs nothing."""
    seen.add(module)
    inner = module.payload
    items = (
        inner.values if isinstance(inner, Seq) else inner.entries.values() if isinstance(inner, Dict) else ()
    )
    for member in (*module.attributes.values(), *items):
        for _, value in options(member) if type(member) is not Const else ():
            if isinstance(value, Tensor):
                yield value
            elif isinstance(value, Instance) and value not in seen:
                yield from _held(value, seen)


def cast_module(run: Interpreter, module: Instance, dtype: str) -> None:
    """Give the module's float parameters and buffers `dtype`, which may be unknown."""
    for tensor in _held(module, set()):
        is_registered = tensor.is_parameter or tensor in run.trace.sightings.buffers
        if is_registered and tensor.exact_dtype in FLOATS and tensor.exact_dtype != dtype:
            # A buffer is replaced, and other names for it keep the old one.
            tensor.exact_dtype = dtype if tensor.is_parameter and run.covers(tensor.born) else ""


def note_module_call(run: Interpreter, name: str, module: Instance, call: Call, first_new: int) -> None:
    """One of `MODULE_METHODS` has run. The tensors that it made have serials above `first_new`."""
    if name == "__init__":
        if next_serial() == first_new + 1:
            return  # it made no tensor, so do not search a container's children again
        by_position = (value for value in call.args if isinstance(value, External))
        given = call.get(None, "dtype") or next(by_position, None)
        dtype = "" if call.more_kwargs else _default(run, call) if is_none(given) else named_by(run, given)
        for tensor in _held(module, set()):
            if tensor.is_parameter and tensor.serial > first_new:
                tensor.exact_dtype = dtype
    elif name == "register_buffer":
        run.trace.sightings.buffers.update(value for _, value in options(call.get(2, "tensor") or module))
    elif name == "load_state_dict" and "assign" in call.kwargs:
        cast_module(run, module, "")
    elif name in _CASTS:
        cast_module(run, module, NAMED[name])
    elif name in ("to", "type") and (asked := _asked_for(run, call)) is not None:
        cast_module(run, module, asked)

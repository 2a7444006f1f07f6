"""Making tensors, and changing their type, device or need for gradients."""

from __future__ import annotations

from functools import partial

from gradsight.domain import shapes
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import FALSE, KNOWN, TRUE, UNSURE, Guard
from gradsight.domain.lineage import Making
from gradsight.domain.shapes import ANY, Batch, Rest, Shape
from gradsight.domain.tensors import Cut, Node, Storage, Tensor
from gradsight.domain.values import (
    NO,
    YES,
    Call,
    Class,
    Const,
    External,
    Seq,
    Unknown,
    Value,
    constant,
    integer,
    is_none,
    is_number,
)
from gradsight.interp.core import operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import NAMES, define_class, function, native
from gradsight.libraries.torch import formulas, grad_modes, lineages, replacements, weight_facts
from gradsight.libraries.torch.operands import as_tensor, is_tensor, tensor_or_any
from gradsight.libraries.torch.operations import cut_of, derived, write
from gradsight.libraries.torch.sizes import shape_argument, to_size

TENSOR = define_class("torch.Tensor")
PARAMETER = define_class("torch.nn.Parameter", TENSOR)
DTYPES = {
    **dict.fromkeys(("float", "float32"), "float"),
    **dict.fromkeys(("double", "float64", "half", "float16", "bfloat16"), "other float"),
    **dict.fromkeys(("long", "int", "int64", "int32", "int16", "short", "int8"), "int"),
    **dict.fromkeys(("bool", "byte", "uint8"), "bool"),
}
_TYPED = {"Float": "float", "Double": "other float", "Half": "other float", "Long": "int", "Int": "int"}
_TYPED |= {"Byte": "bool", "Bool": "bool"}


def dtype_of(value: Value | None) -> str:
    if isinstance(value, Class) and value.name == "float":
        return "other float"  # Python's is float64
    if isinstance(value, Class):
        return _TYPED.get(value.name.rpartition(".")[2].removesuffix("Tensor"), DTYPES.get(value.name, ""))
    return DTYPES.get(value.dotted.removeprefix("torch."), "") if isinstance(value, External) else ""


def _device(value: Value | None) -> str:
    return "cpu" if is_none(value) or constant(value) == "cpu" else "model"


def _finish(run: Interpreter, shape: Shape, dtype: str, call: Call, device: str = "") -> Tensor:
    """A new leaf, with the keyword arguments that all factories share."""
    if (out := as_tensor(run, call.get(None, "out"))) is not None:
        write(run, out, "out=")
        out.shape = (
            shapes.tidy(shape) if run.covers(out.born) else shapes.common(out.shape, shapes.tidy(shape))
        )
        return out
    given = call.get(None, "dtype")
    made = Tensor(
        shapes.tidy(shape), run.here, dtype=dtype if is_none(given) else dtype_of(given), born=run.pc
    )
    made.device = device if device and "device" not in call.kwargs else _device(call.get(None, "device"))
    made.grad = (
        UNSURE
        if call.more_kwargs
        else run.settle(operators.truth(run, call.get(None, "requires_grad") or NO))
    )
    formulas.note_filling(run, made, call)
    if run.audit is not None:
        run.audit.escapes.allocate(made)
    return made


def _sized(dtype: str, run: Interpreter, call: Call) -> Value:
    return _finish(
        run, shape_argument(call.args or [call.get(None, "size") or NO], call.more_args), dtype, call
    )


def _like(run: Interpreter, call: Call) -> Value:
    model = tensor_or_any(run, call.get(0, "input"))
    return _finish(run, model.shape, model.dtype, call, model.device or "model")


for _name in ("zeros", "ones", "empty", "rand", "randn"):
    function(f"torch.{_name}")(partial(_sized, "float"))
for _name in ("zeros", "ones", "empty", "rand", "randn", "full", "randint"):
    function(f"torch.{_name}_like")(_like)


@function("torch.full")
def _full(run: Interpreter, call: Call) -> Value:
    return _finish(
        run, shape_argument([call.get(0, "size") or NO]), _scalar_type(call.get(1, "fill_value")), call
    )


@function("torch.randint")
def _randint(run: Interpreter, call: Call) -> Value:
    return _finish(run, shape_argument([call.get(None, "size") or [NO, *call.args][-1]]), "int", call)


@function("torch.randperm", arity=1)
def _randperm(run: Interpreter, call: Call) -> Value:
    return _finish(run, (to_size(call.args[0]),), "int", call)


@function("torch.eye", arity=1)
def _eye(run: Interpreter, call: Call) -> Value:
    return _finish(run, (to_size(call.args[0]), to_size(call.get(1, "m") or call.args[0])), "float", call)


@function("torch.linspace", "torch.logspace")
def _linspace(run: Interpreter, call: Call) -> Value:
    return _finish(run, (to_size(call.get(2, "steps")),), "float", call)


@function("torch.arange", arity=1)
def _arange(run: Interpreter, call: Call) -> Value:
    numbers = [number for value in call.args if (number := integer(value)) is not None]
    size = to_size(call.args[0]) if len(call.args) == 1 and "end" not in call.kwargs else None
    if len(numbers) == len(call.args) > 1 and 0 not in numbers[2:] and "step" not in call.kwargs:
        start, stop, step = [*numbers, 1][:3]
        size = max(0, -((start - stop) // step))
    types = {_scalar_type(value) for value in call.args}
    return _finish(run, (size,), "float" if "float" in types else "" if "" in types else "int", call)


def _scalar_type(value: Value | None) -> str:
    kind = value.kind if isinstance(value, Unknown) else type(constant(value)).__name__
    return kind if kind in ("float", "int", "bool") else ""


def _from_data(run: Interpreter, data: Value, depth: int = 0) -> tuple[Shape, str, Cut | None]:
    if isinstance(data, Seq) and depth < 6:
        parts = [
            _from_data(run, option, depth + 1) for item in data.values[:4] for _, option in options(item)
        ]
        is_exact = data.gap is None and all(guard is TRUE for guard, _ in data.items)
        size = (
            len(data.items) if is_exact else to_size(data.length) or (Batch.SIZE if len(parts) > 1 else None)
        )
        if not parts:
            return ((0,) if is_exact else (None, Rest.PLAIN)), "float", None
        inner = () if any(isinstance(item, Tensor) for item in data.values) else parts[0][0]
        types = {dtype for _, dtype, _ in parts} if len(data.items) <= 4 else {parts[0][1], ""}
        dtype = "float" if "float" in types else types.pop() if len(types) == 1 else ""
        return (size, *inner), dtype, next((cut for _, _, cut in parts if cut), None)
    if is_number(data):
        return (), _scalar_type(data), getattr(data, "cut", None)
    tensor = as_tensor(run, data, proves=False)
    if tensor is None:
        return ANY, "", None
    return tensor.shape, tensor.dtype, cut_of(run, "torch.tensor", [tensor])


def _tensor(run: Interpreter, call: Call, dtype: str = "") -> Value:
    data = call.get(0, "data") or run.unknown()
    shape, found, cut = _from_data(run, data)
    made = _finish(run, shape, dtype or found, call)
    if not (isinstance(data, Seq) or is_number(data) or "out" in call.kwargs):
        made.storage.allocations = ()  # it may share the memory of an array
    is_joined = cut is not None and cut.site == run.here and isinstance(data, Seq)
    made.cut = cut._replace(how="torch.tensor of a list") if cut and is_joined else cut
    items = [tensor_behind(item) for item in (data.values if isinstance(data, Seq) else [data])]
    made.loss = next((item.loss for item in items if item and item.loss), None)
    if run.watched:
        parts = data.values if isinstance(data, Seq) else [data]
        given = [(TRUE, item) for item in items if item]
        made.lineage = lineages.of_operation(run, "tensor", given, FALSE, parts)
    return made


function("torch.tensor", "torch.from_numpy", "torch.scalar_tensor")(_tensor)


@function("torch.as_tensor", "torch.asarray", arity=1)
def _as_tensor(run: Interpreter, call: Call) -> Value:
    data = call.args[0]
    if isinstance(data, Unknown) and not data.kind and (tensor := as_tensor(run, data, proves=False)):
        return copy(run, tensor, dtype_of(call.get(1, "dtype")))
    return to(run, call) if is_tensor(data) else _tensor(run, call)


def _typed(dtype: str, device: str, run: Interpreter, call: Call) -> Value:
    """`torch.FloatTensor(2, 3)` takes sizes, and `torch.FloatTensor([2, 3])` data."""
    first = call.get(0)
    if is_tensor(first):
        return copy(run, tensor_or_any(run, first), dtype)
    if len(call.args) != 1 or _scalar_type(first) == "int":
        made = _finish(run, shape_argument(call.args, call.more_args) or (0,), dtype, call)
    else:
        made = tensor_or_any(run, _tensor(run, call, dtype))
        if getattr(first, "kind", None) == "tuple" or (
            isinstance(first, Unknown) and shapes.is_blank(made.shape)
        ):
            made.shape = (
                shapes.from_lone(ANY) if shapes.is_lone(made.shape) else ANY
            )  # it may be a torch.Size
    made.device = device
    return made


TENSOR.construct = native("Tensor", partial(_typed, "float", "cpu"))
for _prefix, _dtype in _TYPED.items():
    for _home, _place in (("torch", "cpu"), ("torch.cuda", "model")):
        _class = define_class(f"{_home}.{_prefix}Tensor")
        _class.construct = native(_class.name, partial(_typed, _dtype, _place))


def new_like(name: str, run: Interpreter, call: Call) -> Value:
    """`x.new_zeros(...)` and its kin."""
    model, rest = tensor_or_any(run, call.args[0]), call.rest
    if name in ("new", "new_tensor"):
        made = tensor_or_any(run, _typed("", "", run, rest) if name == "new" else _tensor(run, rest))
        made.dtype, made.device = dtype_of(call.get(None, "dtype")) or model.dtype, model.device
        return made
    sizes = rest.args[:1] if name == "new_full" else rest.args
    return _finish(
        run, shape_argument(sizes or [NO], rest.more_args), model.dtype, rest, model.device or "model"
    )


def detach(run: Interpreter, source: Tensor, how: str = "detach") -> Tensor:
    """Writes through `.detach()` count as writes to the source. Those through `.data` do not."""
    made = Tensor(source.shape, run.here, dtype=source.dtype, device=source.device, born=run.pc)
    made.storage = (
        source.storage if how != "data" else Storage(gradient_of=source.storage.gradient_of, data_of=source)
    )
    made.contiguous, made.domain, made.loss = source.contiguous, source.domain, source.loss
    made.axis_added, made.scaling, made.detached_from = source.axis_added, source.scaling, source
    made.cut = cut_of(run, how, [source])
    return lineages.note(run, made, how, source)


def set_requires_grad(run: Interpreter, tensor: Tensor, wanted: Guard) -> None:
    if not tensor.is_leaf and tensor.grad & run.pc & ~UNSURE:
        if tensor.node is not None and not tensor.grad & KNOWN and run.covers(tensor.born):
            # Its history is only assumed, and asking for a gradient suggests that it is plain data.
            tensor.node = Node(run.here, [(UNSURE, tensor.node)])
        return  # torch allows only True here, which changes nothing
    if not tensor.is_leaf:
        tensor.node = None if run.covers(tensor.born) else tensor.node
    if wanted and tensor.base is not None and not tensor.base.grad:
        tensor.base = None
    if tensor.making is not None and run.loop is not tensor.making.loop:
        tensor.making = tensor.making._replace(toggled_in=run.loop)
    if run.settle(wanted) is FALSE and tensor.grad:
        tensor.cut = Cut("frozen", run.here)
    elif tensor.cut and tensor.cut.how == "frozen":
        tensor.cut = None
    tensor.grad = run.settle(wanted) if run.covers(tensor.born) else run.pc.select(wanted, tensor.grad)


def parameter(run: Interpreter, shape: Shape, tensors: int | None = 1, there: Guard = TRUE) -> Tensor:
    """A new parameter. It stands for `tensors` real ones, which exist on the runs of `there`."""
    made = Tensor(shape, run.here, TRUE, dtype="float", device="model", is_parameter=True, born=run.pc)
    made.making = Making(tensors, there, run.loop) if run.watched else None
    return made


def _parameter(run: Interpreter, call: Call) -> Value:
    data = tensor_or_any(run, call.get(0, "data"))
    if run.audit is not None:
        replacements.note_parameter(run, data)
    made = parameter(run, data.shape)
    weight_facts.note_parameter(run, made, data)
    set_requires_grad(run, made, operators.truth(run, call.get(1, "requires_grad") or YES))
    return made


PARAMETER.construct = native("Parameter", _parameter)


def _variable(run: Interpreter, call: Call) -> Value:
    grad_modes.note_volatile(run, call.get(None, "volatile"))
    made = detach(run, tensor_or_any(run, call.get(0, "data")))
    made.cut = made.cut and (made.cut._replace(how="Variable") if made.cut.site == run.here else made.cut)
    made.grad = run.settle(operators.truth(run, call.get(1, "requires_grad") or NO))
    return made


VARIABLE = define_class("torch.autograd.Variable")
VARIABLE.construct = native("Variable", _variable)
TENSOR.ancestors = [VARIABLE]  # isinstance(tensor, Variable) is true
PARAMETER.ancestors = TENSOR.order
NAMES["torch.nn.Buffer"] = native("Buffer", lambda run, call: call.args[0], arity=1)


def copy(run: Interpreter, source: Tensor, dtype: str, device: str = "", name: str = "to") -> Tensor:
    if dtype in ("int", "bool"):
        made = Tensor(source.shape, run.here, cut=cut_of(run, name, [source]), born=run.pc)
        lineages.note(run, made, name, source)
    else:
        made = derived(run, source.shape, [source], name)
        made.loss, made.domain, made.scaling, made.terms = (
            source.loss,
            source.domain,
            source.scaling,
            (source,),
        )
        made.is_difference, made.is_answer = source.is_difference, source.is_answer
    made.dtype, made.device = dtype, device or source.device
    made.contiguous, made.axis_added = source.contiguous, source.axis_added
    if name != "clone":
        made.storage.perhaps_same_as = source.storage
    if run.audit is not None:
        replacements.note_copy(run, made, source, is_new=name == "clone")
    return made


def cast(run: Interpreter, source: Tensor, name: str) -> Tensor:
    """`.float()`, `.long()` and their kin. One that may return the tensor itself counts as a copy."""
    if name == "float" and source.dtype == "float":
        return source
    made = copy(run, source, DTYPES[name], name=name)
    return made if made.dtype in ("int", "bool") else _perhaps_itself(source, made)


def _perhaps_itself(source: Tensor, made: Tensor) -> Tensor:
    """Under no_grad a real copy loses the graph, but a conversion that changes nothing keeps it."""
    if source.grad and not made.grad:
        made.grad, made.node = source.grad & UNSURE, Node(made.site, [])
    return made


def move(run: Interpreter, source: Tensor, device: str) -> Tensor:
    return (
        source
        if device == source.device
        else _perhaps_itself(source, copy(run, source, source.dtype, device))
    )


def to(run: Interpreter, call: Call) -> Value:
    """`.to()`, `.type()` and `.type_as()`."""
    result = source = tensor_or_any(run, call.args[0])
    for key, value in [*((None, value) for value in call.args[1:]), *call.kwargs.items()]:
        if key in ("non_blocking", "memory_format") or (isinstance(constant(value), bool) and key != "copy"):
            continue
        dtype = value.dtype if isinstance(value, Tensor) else dtype_of(value)
        if dtype == "float" and not isinstance(value, Tensor):
            result = cast(run, result, "float")
        elif dtype or key == "dtype" or isinstance(value, Tensor):
            result = copy(run, result, dtype)
        elif isinstance(value, Const) and key != "copy":
            result = move(run, result, _device(value))
        else:
            # An unknown argument is nearly always the device that the model is on.
            result = (
                result
                if result.device == "model" and key != "copy"
                else copy(run, result, result.dtype, "model")
            )
    return result if result.dtype in ("int", "bool") else _perhaps_itself(source, result)


def clone(run: Interpreter, source: Tensor) -> Tensor:
    made = copy(run, source, source.dtype, name="clone")
    if run.audit is not None:
        replacements.note_operation(run, "clone", [source])
    return made


function("torch.clone", arity=1)(lambda run, call: clone(run, tensor_or_any(run, call.args[0])))
function("torch.detach", arity=1)(lambda run, call: detach(run, tensor_or_any(run, call.args[0])))
function("torch.device", "torch.Size", arity=1)(lambda run, call: call.args[0])

"""The libraries, as the interpreter sees them."""

from __future__ import annotations

from gradsight.domain import shapes
from gradsight.domain.choices import tensor_behind
from gradsight.domain.events import GradientAccess
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    Bound,
    Call,
    Class,
    Const,
    Dict,
    External,
    Function,
    Instance,
    Native,
    Seq,
    Unknown,
    Value,
    constant,
    is_number,
)
from gradsight.interp.builtins import texts
from gradsight.interp.core import attributes, calls
from gradsight.interp.state import Interpreter
from gradsight.libraries import (
    arrays,
    catalog,  # noqa: F401  (it fills the registry)
    entry_calls,
    hugging_face,
    inferred_calls,
    paths,
    registry,
    unknown_arrays,
    unknown_calls,
    vision_data,
    vocabulary,
)
from gradsight.libraries.installed import reading
from gradsight.libraries.installed.building import SUMMARISED
from gradsight.libraries.torch import (
    backward,
    creation,
    dtype_sources,
    indexing,
    losses,
    module_containers,
    modules,
    parallel,
    parameter_counts,
    replacements,
    schedulers,
    tensors,
    watching,
    weight_facts,
)
from gradsight.libraries.torch.operands import as_tensor, is_tensor, tensor_or_any
from gradsight.libraries.torch.sizes import from_size

_GRADIENT_HOOKS = frozenset(
    (
        "register_hook register_backward_hook register_full_backward_hook register_full_backward_pre_hook "
        "register_post_accumulate_grad_hook"
    ).split()
)
_TENSOR_METHODS = frozenset({"detach", "clone", "item", "mean", "sum", "squeeze", "unsqueeze", "any"})


class Libraries:
    inherit = staticmethod(unknown_calls.inherit)
    subscript = staticmethod(unknown_arrays.subscript)
    is_differentiated = staticmethod(entry_calls.is_differentiated)
    run_entry = staticmethod(entry_calls.run_entry)
    note_value = staticmethod(watching.note_value)
    handler_of = staticmethod(watching.handler_of)
    call_choice = staticmethod(parallel.call_wrapped_or_not)
    note_arithmetic = staticmethod(arrays.note_arithmetic)
    packages = vocabulary.OWNED_PACKAGES
    implicit_methods = vocabulary.IMPLICIT_METHODS
    effect_of_attribute = staticmethod(vocabulary.effect_of_attribute)
    effect_of_external = staticmethod(vocabulary.effect_of_external)
    effect_of_undefined = staticmethod(vocabulary.effect_of_undefined)
    effect_of_method = staticmethod(vocabulary.effect_of_method)

    def call_unknown(self, run: Interpreter, callee: Value, call: Call) -> Value:
        if isinstance(callee, External) and callee.dotted == "builtins.format" and call.args:
            return texts.formatted(run, call)
        description = vision_data.describe(run, callee, call)
        result = reading.read_model(run, callee, call) or inferred_calls.call_unknown(run, callee, call)
        vision_data.note(run, callee, result, description)
        watching.note_unknown_call(run, callee, call, result)
        return result

    def operator(self, run: Interpreter, name: str, operands: list[Value], in_place: bool) -> Value | None:
        if name in ("eq", "ne") and all(isinstance(constant(operand), str) for operand in operands):
            if paths.has_unknown_start(run, *operands):
                return run.unknown_here()
        return tensors.operator(run, name, operands, in_place)

    def external(self, run: Interpreter, dotted: str) -> Value | None:
        run.trace.type_mixups += dotted.endswith(".clone")  # a fix may have taken a module for a tensor
        if run.audit is not None:
            replacements.note_name(run, dotted)
        dtype_sources.note_name(run, dotted)
        if (found := registry.find(dotted)) is not None:
            return found
        package, _, name = dotted.partition(".")
        if package == "transformers":
            return hugging_face.find(dotted)
        if package != "torch":
            return None
        if name.startswith("optim.lr_scheduler."):
            return schedulers.SCHEDULER
        if name.startswith("nn.init.") and not name.endswith(("gain", "fan", "fan_out")):
            return Native(name, tensors.initialise)
        if name.startswith("Tensor."):
            return tensors.method_named(name.removeprefix("Tensor."))
        return None if name in creation.DTYPES else tensors.operation_named(name)

    def undefined(self, name: str) -> Value | None:
        dotted = vocabulary.CONVENTIONS.get(name)
        return None if dotted is None else registry.find(dotted) or External(dotted)

    def class_of(self, value: Value) -> Class | None:
        if isinstance(value, Tensor) and value.is_parameter:
            return creation.PARAMETER
        return creation.TENSOR if is_tensor(value) else None

    def attribute(self, run: Interpreter, value: Value, name: str) -> Value | None:
        run.trace.has_gradient_hooks |= name in _GRADIENT_HOOKS
        if type(value) is Tensor:
            return _of_tensor(run, value, name)
        if name == "backward" and (type_name := _non_tensor_type(value)):
            return Native(
                name, lambda run, call: backward.on_non_tensor(run, value, type_name), spreads=False
            )
        if name == "type" and isinstance(device := constant(value), str):
            return Const(device.partition(":")[0])  # a torch.device is held as its name
        if run.audit is not None and not is_tensor(value):
            replacements.note_name(run, name)
        if name in _TENSOR_METHODS and (isinstance(value, (Const, Seq, Dict, Instance)) or is_number(value)):
            run.trace.type_mixups += 1
        if isinstance(value, Native) and (member := registry.find(f"{value.name}.{name}")):
            return member
        if isinstance(value, Instance):
            found = modules.MODULE.find(name) if modules.is_module(value) else None
            if found is None and run.watched:  # such as the `weight_hh_l0` of an LSTM
                for key in (parameter_counts.ALL_WEIGHTS, "weight") if value.cls.site is None else ():
                    parameter_counts.note_opened(run, value.attributes.get(key))
            return found and attributes.bind(run, found, value)
        if isinstance(value, Unknown) and (size := unknown_arrays.attribute(run, value, name)):
            return size
        if isinstance(value, Unknown) and not value.kind:
            if name == "grad":
                run.emit(GradientAccess(run.moment(), None, changes=True))
            if name in ("data", "grad") and value.tensor is not None and not value.members:
                return tensors.in_doubt(run, tensors.attribute(run, value.tensor, name) or value)
        return _of_tensor(run, value, name) if is_tensor(value) else None

    def set_attribute(self, run: Interpreter, value: Value, name: str, new: Value) -> bool:
        weight_facts.note_assignment(run, value, name, new)
        if isinstance(value, Instance) and name == "reduction" and value.cls.derives_from(losses.LOSS):
            value.state = run.here.at(run.here.statement)
        if isinstance(value, Instance) and value.cls.derives_from(module_containers.SEQUENTIAL):
            module_containers.replace_layer(run, value, name, new)
        if isinstance(value, Instance) and isinstance(new, Tensor) and not new.is_parameter:
            run.trace.type_mixups += getattr(
                value.attributes.get(name), "is_parameter", False
            )  # torch refuses
        if isinstance(value, Unknown) and name == "grad":
            run.emit(GradientAccess(run.moment(), None, changes=True))
        if not is_tensor(value) and not (
            name == "requires_grad" and (tensor_behind(value) or getattr(value, "is_data", False))
        ):
            return False
        if name == "data":
            watching.note_new_data(run, value, new)
        tensors.set_attribute(run, tensor_behind(value) or tensor_or_any(run, value), name, new)
        return True

    def set_subscript(self, run: Interpreter, value: Value, index: Value, new: Value) -> bool:
        if (
            isinstance(value, Unknown)
            and value.name in ("_modules", "_parameters", "_buffers")
            and value.owner
            and isinstance(constant(index), str)
        ):
            attributes.set_attribute(run, value.owner, constant(index), new)
        tensor = unknown_arrays.indexed_tensor(run, value, index)
        if tensor is not None:
            run.each(new, lambda option: indexing.set_item(run, tensor, index, option))
        return tensor is not None

    def convert(self, run: Interpreter, how: str, value: Value) -> Value | None:
        tensor = as_tensor(run, value) if is_tensor(value) else None
        if tensor is None:
            return None
        return (
            from_size(run, shapes.size_at(tensor.shape, 0))
            if how == "len"
            else tensors.read(run, tensor, how)
        )

    def elements(self, run: Interpreter, value: Value) -> Seq | None:
        if is_tensor(value):
            run.trace.type_mixups += 1  # iterating a tensor is allowed, but no fix should cause it
            return indexing.rows(run, tensor_or_any(run, value))
        return None

    def stand_in(self, run: Interpreter, cls: Class) -> Value | None:
        if losses.spec_of(cls) is None and not (cls.site is None and cls.derives_from(SUMMARISED)):
            return None
        return calls.instantiate(run, cls, Call([], more_kwargs=True))


def _of_tensor(run: Interpreter, tensor: Value, name: str) -> Value | None:
    if (found := tensors.attribute(run, tensor, name)) is not None:
        watching.note_attribute(run, tensor, name, found)
        return found
    method = tensors.method_named(name)
    return method and Bound(method, (tensor,))


def _non_tensor_type(value: Value) -> str:
    """The name of the type of a value that surely has no `backward`."""
    if isinstance(value, Const):
        return type(value.value).__name__
    if isinstance(value, (Seq, Dict)):
        return value.kind if isinstance(value, Seq) else "dict"
    if isinstance(value, Unknown) and value.name in ("mean", "sum", "item") and tensor_behind(value.owner):
        return "builtin_function_or_method"
    if isinstance(value, Unknown):
        return {"int": "int", "float": "float", "str": "str", "array": "numpy.ndarray"}.get(value.kind, "")
    if isinstance(value, Bound) and value.kwargs is None:
        return "builtin_function_or_method" if isinstance(value.function, Native) else "function"
    if isinstance(value, Instance) and not value.cls.opaque and not value.is_stand_in:
        return (
            value.cls.name.rpartition(".")[2] if modules.is_module(value) or value.payload is not None else ""
        )
    return "function" if isinstance(value, Function) else ""

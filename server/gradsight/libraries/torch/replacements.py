"""In the trial of a fix: what torch makes anew, and whether the out-of-place form equals the write."""

from __future__ import annotations

import ast
from dataclasses import dataclass, field

from gradsight.domain import shapes
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.guards import UNSURE
from gradsight.domain.replacements import Replaced
from gradsight.domain.tensors import Storage, Tensor
from gradsight.domain.values import Call, Instance, Value
from gradsight.interp.escape_analysis import allocations_of
from gradsight.interp.state import Interpreter
from gradsight.libraries.torch.operands import Match

# On operands of one dtype, these keep that dtype, even under autocast.
_KEEP_DTYPE = frozenset("add sub mul div neg abs clamp clamp_min clamp_max clip sigmoid tanh relu".split())
_NEVER_PROMOTE = frozenset("clone masked_fill index_fill index_copy index_add masked_scatter".split())
_NEED_ONE_DTYPE = ("linear", "matmul", "mm", "bmm", "conv")
_VIEW_EACH = ("broadcast_tensors", "meshgrid", "atleast_1d", "atleast_2d", "atleast_3d")
_UPDATE_STATISTICS = ("batch_norm", "instance_norm")
# Where a program uses one of these, a tensor that seems to be float32 may not be.
_OTHER_PRECISION = frozenset(
    (
        "autocast half double float16 bfloat16 float64 HalfTensor DoubleTensor BFloat16Tensor "
        "set_default_dtype set_default_tensor_type set_autocast_enabled set_autocast_cpu_enabled"
    ).split()
)
_CHOOSE_PRECISION = frozenset("accelerate apex deepspeed lightning pytorch_lightning transformers".split())


@dataclass
class _Facts:
    float32: set[Storage] = field(default_factory=set)  # known to be float32, though `dtype` is empty
    has_other_precision: bool = False
    has_unseen_hooks: bool = False
    has_inference_mode: bool = False
    hooking: list[ast.Attribute] | None = None  # where the script registers forward hooks
    exposed: set[Value] = field(default_factory=set)  # modules that code out of sight may have hooked


def _facts(run: Interpreter) -> _Facts:
    found: _Facts = run.memo.setdefault("replacements", _Facts())
    return found


def note_name(run: Interpreter, dotted: str) -> None:
    """Note what using this name says about precision, hooks and inference mode."""
    name = dotted.rpartition(".")[2]
    is_framework = dotted.partition(".")[0] in _CHOOSE_PRECISION
    _facts(run).has_other_precision |= is_framework or name in _OTHER_PRECISION
    _facts(run).has_unseen_hooks |= name.startswith("register_") and name.endswith("hook")
    _facts(run).has_inference_mode |= name == "inference_mode"


def note_parameter(run: Interpreter, data: Tensor) -> None:
    """Parameters are modelled as float32, so note it if this one may not be."""
    _facts(run).has_other_precision |= not _is_float32(run, data)


def note_exposed(run: Interpreter, modules: list[Value]) -> None:
    _facts(run).exposed.update(modules)


def note_module_call(run: Interpreter, module: Instance, values: list[Value]) -> None:
    """A hook out of sight may keep what goes into a module, and what comes out."""
    assert run.audit is not None
    facts = _facts(run)
    if facts.hooking is None:
        attributes = (node for node in ast.walk(run.script.tree) if isinstance(node, ast.Attribute))
        facts.hooking = [node for node in attributes if node.attr.startswith("register_forward_")]
    is_pending = not run.audit.escapes.evaluated.issuperset(facts.hooking)
    if facts.has_unseen_hooks or is_pending or module in facts.exposed:
        run.audit.escapes.escape(values)


def _is_float32(run: Interpreter, tensor: Tensor) -> bool:
    return tensor.dtype == "float" or tensor.storage in _facts(run).float32


def note_results(run: Interpreter, name: str, found: Match, call: Call, results: list[Tensor]) -> None:
    assert run.audit is not None
    inputs = found.tensors
    for result in results:
        if result.storage.perhaps_same_as is not None:
            run.audit.escapes.may_alias(result, inputs[0])
        elif result.storage is not inputs[0].storage:
            run.audit.escapes.allocate(result)
    if name in _VIEW_EACH:
        run.audit.escapes.escape(call.values)
    if name in _UPDATE_STATISTICS:
        run.audit.escapes.escape(call.values[1:3])
    floats = [tensor for tensor in inputs if tensor.dtype not in ("int", "bool")]
    known = [_is_float32(run, tensor) for tensor in floats]
    if any(known) and "dtype" not in call.kwargs and (all(known) or name.startswith(_NEED_ONE_DTYPE)):
        _facts(run).float32.update(t.storage for t in (*floats, *results) if t.dtype not in ("int", "bool"))


def note_copy(run: Interpreter, copy: Tensor, source: Tensor, is_new: bool) -> None:
    assert run.audit is not None
    if is_new:
        run.audit.escapes.allocate(copy)
    else:
        run.audit.escapes.may_alias(copy, source)
    if is_new and _is_float32(run, source):
        _facts(run).float32.add(copy.storage)


def note_operation(run: Interpreter, name: str, operands: list[Tensor]) -> None:
    assert run.audit is not None
    if (replaced := run.audit.replaced_at(run.here)) and replaced.kind == "write":
        _note_write(run, replaced, name, operands)


def note_switched_off(run: Interpreter, replaced: Replaced, name: str, target: Value) -> None:
    assert run.audit is not None
    run.audit.note_write(replaced, run.here, target)
    for tensor in filter(None, (tensor_behind(option) for _, option in options(target, run.pc))):
        _note_write(run, replaced, name, [tensor])


def _note_write(run: Interpreter, replaced: Replaced, name: str, operands: list[Tensor]) -> None:
    assert run.audit is not None
    audit, (target, *others) = run.audit, operands
    storage, base = target.storage, target.base or target
    is_leaf = base.is_leaf and bool(base.grad & run.pc)
    # torch refuses a layer's write to a leaf, so no later code can rely on that write.
    is_in_layer = replaced.kind == "switch" or getattr(run.here.scope, "name", "") == "forward"
    if not (is_leaf and is_in_layer and run.modes.grad & run.pc):
        storage.superseded |= run.pc
        storage.superseded_at += (run.here.span,)
        storage.superseded_piece = target.piece
    # Unlike a new tensor, a write keeps a parameter in its optimizer, and under no_grad keeps the graph.
    is_update = base.is_parameter and not run.modes.grad & run.pc
    if is_update or target.grad & run.pc & ~run.modes.grad & ~UNSURE:
        run.trace.lost_writes.add(run.here.span)
    elif is_leaf and base.is_parameter:
        audit.doubt(replaced, "that the parameter itself is not meant to change")
    elif is_leaf:
        audit.doubt(replaced, "that nothing needs the `.grad` of the old leaf")
    elif target.grad & run.pc & ~run.modes.grad:
        audit.doubt(replaced, "that the tensor needs no gradient")
    is_older = any(each.mode_switched_at != run.modes.grad_switched_at for each in allocations_of(target))
    if is_older and _facts(run).has_inference_mode and run.pc & ~run.modes.grad:
        audit.doubt(replaced, "that it is not made under `inference_mode`, where no backward can use it")
    # The layout decides where dropout's random numbers land, and whether `reshape` copies.
    keeps_layout = target.base is None and (name in (*_KEEP_DTYPE, "clone") or replaced.kind == "switch")
    if not (target.contiguous or keeps_layout or target.split_by):
        audit.doubt(replaced, "that nothing depends on the tensor's memory layout")
    is_autocast = bool(run.modes.autocast & run.pc)

    def check() -> None:
        is_plain = not (is_autocast or _facts(run).has_other_precision or "torch" in audit.searched)
        if not _keeps_dtype(run, name, target, others, is_plain):
            audit.doubt(replaced, "that the dtype stays, under autocast too")

    if name not in _NEVER_PROMOTE:
        audit.at_the_end(check)


def _keeps_dtype(run: Interpreter, name: str, target: Tensor, others: list[Tensor], is_plain: bool) -> bool:
    """Whether the out-of-place form gives the target's dtype, as the write did. It may promote instead."""
    is_float = target.dtype.endswith("float") or bool(target.grad) or _is_float32(run, target)
    if name not in _KEEP_DTYPE and not (is_plain and is_float):
        return False

    def yields(other: Tensor) -> bool:
        is_number = other.shape == shapes.SCALAR and bool(shapes.rank(target.shape))
        if other.storage is target.storage or is_number or other.dtype in ("int", "bool"):
            return other.storage is target.storage or is_float
        return is_plain and _is_float32(run, target) and _is_float32(run, other)

    return all(map(yields, others))

"""Calls that cannot be followed: what they return, and the roles that their use gives away."""

from __future__ import annotations

import sys

from gradsight.domain import shapes
from gradsight.domain.blind_spots import BlindSpot, Obstacle
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.events import GradientAccess
from gradsight.domain.guards import ASSUMED, FALSE, UNSURE
from gradsight.domain.shapes import ANY, ANY_BATCH, Rest, Shape
from gradsight.domain.tape import any_of, edges_to, save
from gradsight.domain.tensors import Cut, Node, Tensor
from gradsight.domain.values import (
    NONE,
    YES,
    Call,
    Const,
    External,
    Function,
    Instance,
    Seq,
    Unknown,
    Value,
    integer,
    key_of,
    pack,
)
from gradsight.interp import one_shots
from gradsight.interp.builtins import containers
from gradsight.interp.core import calls, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries import arrays, lightning, numpy_reads, settings
from gradsight.libraries.escapes import Reachable, forget
from gradsight.libraries.torch import (
    backward,
    creation,
    lineages,
    modules,
    optimizers,
    rank_from_use,
    scalers,
    tensors,
    train_modes,
)
from gradsight.libraries.torch.operands import as_tensor, assume_prediction, may_be_tensor

# These look at what they are given, and neither train with it nor keep it for training.
READ_ONLY_PACKAGES = frozenset(
    (
        "builtins torch numpy matplotlib wandb mlflow tensorboardX sklearn scipy pandas cv2 PIL tqdm loguru"
    ).split()
)
LOGGING_METHODS = frozenset(
    (
        "info debug warning error log log_dict write format add_scalar add_scalars add_image "
        "add_histogram set_description set_postfix print"
    ).split()
)
_TENSOR_ONLY = frozenset(
    (
        "clone unsqueeze view view_as permute detach contiguous clamp softmax log_softmax sigmoid tanh relu "
        "masked_fill expand expand_as long int numel dim chunk unbind new_zeros new_ones new_full "
        "new_empty type_as narrow bmm mm matmul mul div topk amax amin logsumexp repeat_interleave "
        "masked_select index_select unflatten clamp_min clamp_max rsqrt log1p"
    ).split()
)
# Other objects have these methods too, so they prove a tensor only for a loader's or a layer's output.
_SHARED_NAMES = frozenset("gather scatter repeat t neg sub eq ne gt ge lt le".split())
# numpy's arrays have these too, and other objects rarely do.
_ARRAY_LIKE = frozenset(
    (
        "mean sum pow abs sqrt exp square reshape squeeze flatten transpose item argmax norm log numpy "
        "max min std var prod cumsum clip argmin"
    ).split()
)
# Old versions of torch had these, so the table of operations has no row for them.
_REMOVED_ALGEBRA = frozenset(f"torch.{name}" for name in "symeig eig lstsq solve rfft irfft fft ifft".split())
_REPEATABLE = frozenset({Const, Unknown})  # a call with only such arguments gives the same unknown again
_ITEM_METHODS = ("get", "pop", "values", "items")
_PARAMETER_LISTS = ("parameters", "named_parameters")


def call_unknown(run: Interpreter, callee: Value, call: Call) -> Value:
    if isinstance(callee, Instance) and modules.is_module(callee):
        return modules.call_module(run, callee, call)
    if isinstance(callee, Unknown) and callee.owner is not None:
        if (result := _by_role(run, callee.owner, callee.name, call)) is not None:
            return result
    if isinstance(callee, Function):
        train_modes.note_unfollowed(run, callee)
    dotted = callee.dotted if type(callee) is External else ""
    package, given = dotted.partition(".")[0], call.values
    reachable = Reachable()
    for value in given:
        reachable.add(value)
    has_graph = any(guard & tensor.grad & run.pc for guard, tensor in reachable.tensors)
    has_graph = has_graph and not settings.are_plain(given)
    if package == "numpy" and has_graph:
        numpy_reads.note_reads(run, dotted.removeprefix("numpy."), call)
    run.trace.type_mixups += package == "numpy" and has_graph  # numpy mostly refuses those
    if package == "numpy" and not has_graph:
        if (result := arrays.call_numpy(run, dotted.rpartition(".")[2], call)) is not None:
            return result
    owner = callee.owner if isinstance(callee, Unknown) else None
    is_method = isinstance(owner, Unknown) and owner.symbol.name != "self"
    is_read_only = package in READ_ONLY_PACKAGES or package in sys.stdlib_module_names
    is_read_only |= isinstance(callee, Unknown) and callee.name in LOGGING_METHODS
    if run.audit is not None:
        for _, tensor in reachable.tensors:
            run.use(tensor)
        is_print = dotted == "builtins.print"
        (run.audit.escapes.only_read if is_print else run.audit.escapes.escape)(given)
        is_logging = isinstance(callee, Unknown) and callee.name in LOGGING_METHODS
        if not is_logging and (package == "torch" or package not in READ_ONLY_PACKAGES):
            run.audit.note_lent(tensor for _, tensor in reachable.tensors)
    if not is_read_only:
        forget(run, callee, call, reachable)
    if _REPEATABLE.issuperset(map(type, given)):
        result = Unknown(run.symbols.child((key_of(callee), *map(key_of, given))))
    else:
        result = run.unknown_here()
    result.made_at, result.blind_spot = run.here, _blind_spot(run, callee)
    result.is_setting = settings.gives_setting(callee, call)
    result.from_caller = getattr(callee, "from_caller", False)
    if isinstance(callee, Unknown) and callee.kind == "broken":
        result.kind = "broken"  # nothing is assumed of code that is being typed
    if isinstance(callee, Unknown) and not (is_method or is_read_only or result.kind or result.is_setting):
        _as_layer(run, callee, call, reachable, result)
    elif has_graph and not (is_read_only and package not in ("torch", "operator", "numpy")):
        passes = run.modes.grad & (ASSUMED | UNSURE if _is_differentiable(callee) else UNSURE)
        edges = [e for guard, t in reachable.tensors for e in edges_to(t, guard & passes)]
        grad = UNSURE | any_of(guard for guard, _ in edges) if _is_differentiable(callee) else UNSURE
        result.tensor = Tensor(ANY, run.here, grad, Node(run.here, edges), contiguous=False)
        lineages.note(run, result.tensor, "a call", *(tensor for _, tensor in reachable.tensors))
    if dotted.startswith("torch._foreach_") and dotted.endswith("_"):
        for _, tensor in Reachable().add(call.get(0) or NONE).tensors:
            if (leaf := tensor.storage.gradient_of) is not None:
                run.emit(GradientAccess(run.moment(), leaf, changes=True))
    if run.watched and package == "torch" and dotted.endswith("_"):
        for _, tensor in reachable.tensors:
            lineages.note_update(run, tensor, None)
    if package == "numpy":
        shape = arrays.result_shape(dotted.rpartition(".")[2], call)
        result.shape = (tensor_behind(result) or result).shape = shape
    if dotted in ("operator.min", "operator.max"):
        compared = arrays.data_shape(call.get(0))
        if shapes.rank(compared) == 1:
            result.shape = (tensor_behind(result) or result).shape = shapes.SCALAR
    if result.shape == ANY and any(map(_is_lone, (owner, *given))):
        result.shape = (tensor_behind(result) or result).shape = shapes.from_lone(ANY)
    return result


def _is_differentiable(callee: Value) -> bool:
    dotted = callee.dotted if isinstance(callee, External) else ""
    return dotted in _REMOVED_ALGEBRA or dotted.startswith(("torch.linalg.", "torch.fft."))


def _is_lone(value: Value | None) -> bool:
    return isinstance(value, (Tensor, Unknown)) and shapes.is_lone((tensor_behind(value) or value).shape)


def _blind_spot(run: Interpreter, callee: Value) -> BlindSpot | None:
    if isinstance(callee, External) and callee.dotted.startswith("operator."):
        return None  # an arithmetic result inherits the blind spot of its operands
    if isinstance(callee, Unknown) and callee.name in _ITEM_METHODS:
        return None  # the result of `get` or `pop` inherits the blind spot of the dict
    source = callee.blind_spot if isinstance(callee, Unknown) else None
    obstacle = Obstacle.UNFOLLOWED if isinstance(callee, Function) else Obstacle.CALL
    return BlindSpot(run.here, obstacle, source and (source.callee or source))


def _as_layer(run: Interpreter, module: Unknown, call: Call, reachable: Reachable, result: Unknown) -> None:
    """An unknown object that is called is taken to be a module, which passes gradients back."""
    first = call.values[0] if call.values else None
    if not reachable.tensors and not may_be_tensor(first) and not call.more_kwargs and module.weights is None:
        return
    module.is_layer = True
    likely = run.modes.grad & (ASSUMED | UNSURE)
    node = Node(run.here, [e for guard, t in reachable.tensors for e in edges_to(t, guard & likely)])
    if module.weights is not None:
        save(
            node,
            module.weights,
            any_of(guard for guard, _ in node.edges) & ASSUMED & run.saving,
            "the module",
        )
        node.edges += edges_to(module.weights, likely)
        node.holds = ASSUMED & any_of(guard for guard, _ in node.edges)
    given = tensor_behind(first) or first
    shape: Shape = getattr(given, "shape", ANY)
    if isinstance(given, (Tensor, Unknown)) and rank_from_use.is_loaded(first):
        shape = rank_from_use.learn(run, given, rank_from_use.at_least(shape, 1))
    result.shape = ANY_BATCH if shape and (shape[0] is Rest.BATCHED or shapes.is_many(shape[0])) else ANY
    if shape[:1] == (1,):
        result.shape = (1, Rest.PLAIN)
    elif shapes.is_lone(shape):
        result.shape = shapes.from_lone(ANY)
    may_have_more = module.weights is None and module.symbol not in run.trace.sightings.transforms
    grad = run.settle(likely if may_have_more else any_of(g for g, _ in node.edges) | (likely & UNSURE))
    result.tensor = Tensor(result.shape, run.here, grad, node if grad else None, device="model", born=run.pc)
    result.tensor.is_answer = shapes.has_many(shape[:1]) or getattr(given, "is_answer", False)
    if not grad:
        result.tensor.cut = Cut("no_grad", run.modes.grad_switched_at or run.here)
    if run.watched:
        inputs = [tensor for _, tensor in reachable.tensors]
        lineages.note(run, result.tensor, "a call", *inputs, *filter(None, [module.weights]))


def inherit(run: Interpreter, whole: Unknown, part: Unknown) -> None:
    """An output inside a tuple, dict or record has the history of the call that returned it."""
    source = whole.tensor
    part.shape = whole.shape if whole.kind != "array" and whole.shape != ANY else ANY
    part.is_data = whole.is_data
    settings.pass_on(whole, part, run.here)
    if whole.kind == "array":
        part.kind, part.cut = "array", whole.cut
    elif (
        source is not None
        and source.grad
        and (source.grad is not UNSURE or (source.node and source.node.edges))
    ):
        edges = edges_to(source, ASSUMED | UNSURE)
        grad = any_of(guard for guard, _ in edges)
        is_gathered = source.loss is not None and source.loss.gathered_at is not None
        part.shape = source.shape if is_gathered or source.shape == ANY_BATCH else ANY
        if shapes.is_lone(source.shape):
            part.shape = shapes.from_lone(part.shape)
        part.tensor = Tensor(part.shape, source.site, grad, Node(source.site, edges), device=source.device)
        part.tensor.is_answer, part.tensor.lineage = source.is_answer, source.lineage
        part.tensor.loss = source.loss if is_gathered else None


def _by_role(run: Interpreter, owner: Value, name: str, call: Call) -> Value | None:
    """What a method of an unknown object does, where its name and arguments leave no doubt."""
    first = call.get(0)
    if name == "forward" and isinstance(owner, Unknown):
        return calls.call_value(run, owner, call)
    if name in ("backward", "manual_backward"):
        return _backward(run, owner, name, call)
    if name == "fit" and isinstance(owner, Unknown) and lightning.is_task(call.get(0, "model")):
        return lightning.fit_by_unknown_trainer(run, call)
    if name == "zero_grad":
        if isinstance(owner, Unknown):
            owner.is_optimizer = True
        return modules.clear_gradients(run, owner, None)
    if name == "unscale_" and len(call.values) == 1:
        return NONE  # a gradient scaler
    if name == "step":
        if first is None or isinstance(first, Function):
            return optimizers.step(run, owner if isinstance(owner, Unknown) else run.unknown(), call)
        if optimizers.is_optimizer(first) or (isinstance(first, Unknown) and first.is_optimizer):
            return calls.call_method(run, first, "step")  # a gradient scaler
    if name == "numel" and isinstance(owner, Seq):
        return run.unknown_here("int")  # of a torch.Size
    if not isinstance(owner, Unknown):
        return None
    if owner.kind == "array":
        return arrays.call_numpy(run, name, call.with_args(owner, *call.args))
    if (
        name == "scale"
        and len(call.values) == 1
        and first
        and any(tensor_behind(v) for _, v in options(first))
    ):
        return run.each(first, lambda loss: scalers.scale(run, loss))
    return None if owner.kind else _of_module_or_tensor(run, owner, name, call)


def _of_module_or_tensor(run: Interpreter, owner: Unknown, name: str, call: Call) -> Value | None:
    if name in modules.MOVES or name in ("train", "eval"):
        run.entry.infers |= name == "eval"
        if name in ("train", "eval"):
            train_modes.note_unknown_switch(run)
        owner.members.setdefault(settings.USED_AS_TENSOR, YES)
        if not (run.try_depth or owner.symbol.has_default):
            owner.symbol.tests.setdefault("none", FALSE)  # if it were None, this call would raise
        is_cast = owner.is_data and name in ("float", "double")
        if (owner.tensor is None and not is_cast) or name in ("train", "eval"):
            return owner
    if name in _PARAMETER_LISTS:
        weights = modules.weights_of(run, owner)
        listed = containers.new_list(
            run, [weights if name == "parameters" else pack(run.unknown("str"), weights)]
        )
        listed.gap = (0, 1)
        return one_shots.mark(run, listed)
    if name == "requires_grad_" and owner.tensor is None and owner.shape == ANY and not owner.is_data:
        wanted = operators.truth(run, call.get(0, "requires_grad") or YES)
        creation.set_requires_grad(run, modules.weights_of(run, owner), wanted & (ASSUMED | UNSURE))
        return owner
    if name == "astype":
        return arrays.array(run, (owner.tensor or owner).shape)
    if name == "size" and (len(call.values) == 1 or owner.tensor or rank_from_use.is_taken_apart(run.here)):
        return rank_from_use.size_of(run, owner, call)
    method = tensors.method_named(name)
    proves = name in _TENSOR_ONLY or (name.endswith("_") and not name.startswith("_"))
    proves |= name in _SHARED_NAMES and (owner.is_data or owner.tensor is not None)
    proves |= name == "split" and integer(call.get(0)) is not None  # `str.split` takes a string
    takes_tensor = any(tensor_behind(value) for value in call.values)
    is_array_like = (name in _ARRAY_LIKE and not takes_tensor) or name in modules.MOVES
    if method is None or not (proves or is_array_like) or (name == "log" and call.values):
        return None
    tensor = as_tensor(run, owner, proves)
    result = calls.call_value(run, method, call.with_args(tensor or owner, *call.args))
    if result is tensor:
        return owner
    return result if proves else run.each(result, lambda option: tensors.in_doubt(run, option))


def _backward(run: Interpreter, owner: Value, name: str, call: Call) -> Value | None:
    first = call.get(0, "loss")
    is_receiver = (
        isinstance(owner, Unknown) and name == "backward" and (first is None or owner.tensor is not None)
    )
    if is_receiver and isinstance(owner, Unknown) and (tensor := as_tensor(run, owner, proves=False)):
        assume_prediction(tensor)
        return backward.tensor_backward(run, tensor, call)
    run.entry.complete = False  # such an engine may also scale, step and clear
    if first is not None and any(getattr(tensor_behind(v), "loss", None) for _, v in options(first, run.pc)):
        return backward.wrapped_backward(run, first, call)
    return None

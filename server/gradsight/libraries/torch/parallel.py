"""The number of GPUs, and the wrappers that spread a model over them."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gradsight.domain import shapes
from gradsight.domain.choices import MAX_OPTIONS, Options, boolean, join, narrow, options, tensor_behind
from gradsight.domain.events import Pick
from gradsight.domain.guards import TRUE, Guard, Origin
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Loss, Snapshot, Tensor
from gradsight.domain.values import (
    MISSING,
    NO,
    NONE,
    Call,
    Choice,
    Class,
    Const,
    Dict,
    Instance,
    Seq,
    Unknown,
    Value,
    constant,
    integer,
    is_none,
    key_of,
)
from gradsight.domain.weights import Replication
from gradsight.interp.builtins import builtin_functions, containers
from gradsight.interp.core import attributes, calls, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.records import map_record
from gradsight.libraries.registry import define_class, field, function, method, put
from gradsight.libraries.standard import NULL_CONTEXT
from gradsight.libraries.torch import clipping, creation
from gradsight.libraries.torch.modules import MODULE, is_module, noted_call, runs_only_its_forward
from gradsight.syntax.files import Site

DISTRIBUTED = define_class("torch.nn.parallel.DistributedDataParallel", MODULE)
SHARDED = define_class("torch.distributed.fsdp.FullyShardedDataParallel", MODULE)
DATA_PARALLEL = define_class("torch.nn.DataParallel", MODULE)


def gpus(run: Interpreter) -> Symbol:
    count = run.symbols.child("gpus")
    if count.origin is not Origin.HARDWARE:
        count.name, count.origin, count.whole, count.many, count.least = (
            "GPUs",
            Origin.HARDWARE,
            True,
            True,
            0,
        )
        run.trace.several_gpus = count.exceeds(1)
    return count


function("torch.cuda.device_count", "torch.accelerator.device_count")(
    lambda run, _: Unknown(gpus(run), "int")
)
function("torch.cuda.is_available", "torch.accelerator.is_available")(
    lambda run, _: boolean(gpus(run).exceeds(0))
)


for _name in ("get_world_size", "get_rank"):
    function(f"torch.distributed.{_name}")(
        partial(
            lambda name, run, call: Unknown(run.symbols.child((name, *map(key_of, call.values))), "int"),
            _name,
        )
    )


@method(DATA_PARALLEL, "__init__")
def _wrap(run: Interpreter, wrapper: Instance, call: Call) -> Value:
    put(run, wrapper, "module", call.get(0, "module") or run.unknown())
    put(
        run, wrapper, "device_ids", call.get(1, "device_ids") or (run.unknown() if call.more_kwargs else NONE)
    )
    return NONE


@method(DISTRIBUTED, "__init__")
def _distribute(run: Interpreter, wrapper: Instance, call: Call) -> Value:
    searches = operators.truth(run, call.get(None, "find_unused_parameters") or NO)
    is_static = operators.truth(run, call.get(None, "static_graph") or NO)
    wrapper.state = TRUE if call.more_kwargs or call.more_args else searches | is_static
    return _wrap(run, wrapper, call)


@method(SHARDED, "__init__")
def _shard(run: Interpreter, wrapper: Instance, call: Call) -> Value:
    put(run, wrapper, "module", call.get(0, "module") or run.unknown())
    return NONE


@method(SHARDED, "__getattr__")
def _of_wrapped(run: Interpreter, wrapper: Instance, call: Call) -> Value:
    return attributes.get_attribute(run, field(run, wrapper, "module"), str(constant(call.get(0))))


method(SHARDED, "clip_grad_norm_")(lambda run, wrapper, call: clipping.total_norm(run))


def call_wrapped(run: Interpreter, wrapper: Instance, call: Call) -> Value:
    return calls.call_value(run, field(run, wrapper, "module"), call)


def _replicated(run: Interpreter, wrapper: Instance, outputs: Value) -> Value:
    tolerates_unused = wrapper.state if isinstance(wrapper.state, Guard) else TRUE
    run.trace.weights.replications.append(Replication(run.moment(run.modes.grad), wrapper, tolerates_unused))
    return outputs


for _wrapper in (DISTRIBUTED, SHARDED):
    method(_wrapper, "no_sync", "join")(lambda run, wrapper, call: Instance(NULL_CONTEXT))


def _splits(run: Interpreter, device_ids: Value) -> Guard:
    """The runs on which the batch is split."""

    def several(option: Value) -> Value:
        if is_none(option):
            return Const(True)
        count = builtin_functions.length(run, option)
        return operators.compare(run, "gt", count, Const(1))

    listed = operators.truth(run, run.each(device_ids, several))
    run.may_assume(listed, run.here, wording="`device_ids` names several")
    splits = gpus(run).exceeds(1) & listed
    run.trace.parallel_runs.add(splits & run.pc)
    return splits


def _gathered(run: Interpreter, wrapper: Instance, outputs: Value) -> Value:
    return _gather(run, outputs, _splits(run, field(run, wrapper, "device_ids")), wrapper.site or run.here)


# Each wrapper calls its module with the arguments that it got, and then does this with the outputs.
_AFTER_FORWARD: dict[Class, Callable[[Interpreter, Instance, Value], Value]] = {
    DATA_PARALLEL: _gathered,
    DISTRIBUTED: _replicated,
    SHARDED: lambda run, wrapper, outputs: outputs,
}


def _forward(kind: Class, run: Interpreter, wrapper: Instance, call: Call) -> Value:
    return _AFTER_FORWARD[kind](run, wrapper, call_wrapped(run, wrapper, call))


for _wrapper in _AFTER_FORWARD:
    method(_wrapper, "forward")(partial(_forward, _wrapper))


def call_wrapped_or_not(run: Interpreter, callee: Choice, call: Call) -> Value | None:
    """Run a module once, though only some runs wrap it: `if n_gpu > 1: model = DataParallel(model)`.

    None if no two options of `callee` share a module.
    """
    if not any(_held_by(option) for _, option in callee.options):
        return None
    inner: Options = []
    taken_off: Options = []
    for outer, option in options(callee, run.pc):
        for guard, held in options(_held_by(option) or MISSING, outer):
            # A call of an unknown module is recorded only as that of its wrapper.
            inner.append((guard, held if is_module(held) else option))
            taken_off.append((guard, option if is_module(held) else NONE))
    distinct = {module for _, module in inner}
    if len(distinct) == len(inner) or len(distinct) > MAX_OPTIONS:
        return None
    here, context = run.here, run.context
    outputs = run.each(join(inner), lambda module: calls.call_value(run, module, call))
    run.here, run.context = here, context

    def finish(wrapper: Value) -> Value:
        own = narrow(outputs, run.pc)
        if not isinstance(wrapper, Instance):
            return own
        return noted_call(run, wrapper, call, partial(_AFTER_FORWARD[wrapper.cls], run, wrapper, own))

    return run.each(join(taken_off), finish)


def _held_by(value: Value) -> Value | None:
    """The module of a wrapper that does nothing of its own before it calls that."""
    if type(value) is Instance and value.cls in _AFTER_FORWARD and runs_only_its_forward(value):
        return value.attributes.get("module")
    return None


@function("torch.nn.parallel.data_parallel", arity=2, spreads=False)
def _data_parallel(run: Interpreter, call: Call) -> Value:
    module, inputs = call.args[:2]
    outputs = calls.call_value(run, module, Call(inputs.values if isinstance(inputs, Seq) else [inputs]))
    return _gather(run, outputs, _splits(run, call.get(2, "device_ids") or NONE), run.here)


def _gather(run: Interpreter, outputs: Value, splits: Guard, wrapped_at: Site) -> Value:
    """Each replica's outputs are joined along the first axis, so a scalar becomes one value per GPU."""
    if not splits & run.pc:
        return outputs

    def gather(value: Value, depth: int = 0) -> Value:
        def inner(part: Value) -> Value:
            return gather(part, depth + 1) if depth < 4 else part

        if isinstance(value, Choice):
            return join((guard, inner(option)) for guard, option in value.options)
        if isinstance(value, Seq):
            made = containers.copy_of(run, value, value.kind)
            made.items = [(guard, inner(item)) for guard, item in value.items]
            return made
        if isinstance(value, Dict):
            entries = {key: inner(item) for key, item in value.entries.items()}
            return Dict(entries, dict(value.keys), run.pc, value.is_open)
        if isinstance(value, Instance) and value.payload is not None and not is_module(value):
            return map_record(run, value, inner)
        tensor = tensor_behind(value)
        if (
            isinstance(value, Unknown)
            and tensor is not None
            and not value.kind
            and shapes.rank(tensor.shape) is None
        ):
            return narrow(
                join([(splits, _unknown_outputs(value, tensor, run, wrapped_at)), (~splits, value)]), run.pc
            )
        if tensor is None or tensor.shape[:1] not in ((), (1,)):
            return value
        return narrow(join([(splits, _per_gpu(run, tensor, wrapped_at)), (~splits, value)]), run.pc)

    return gather(outputs)


def _unknown_outputs(outputs: Unknown, tensor: Tensor, run: Interpreter, wrapped_at: Site) -> Unknown:
    """Whatever an unknown model returns, each tensor in it has a part from every GPU."""
    gathered = creation.copy(run, tensor, "")
    gathered.shape, gathered.terms = (shapes.Batch.SIZE, shapes.Rest.PLAIN), ()
    gathered.loss = Loss("unknown", tensor.site, gathered_at=wrapped_at)
    return Unknown(outputs.symbol, made_at=outputs.made_at, shape=gathered.shape, tensor=gathered)


def first_or_part(run: Interpreter, outputs: Unknown, index: Value) -> Value | None:
    """`outputs[0]` of an unknown parallel model is one GPU's loss, or the first of a tuple."""
    whole = outputs.tensor
    if whole is None or whole.loss is None or whole.loss.gathered_at is None or integer(index) is None:
        return None
    part = attributes.part_of(run, outputs, ("item", key_of(index)))
    if part.tensor is not None and part.tensor.node is not None:
        part.shape = part.tensor.shape = shapes.ANY
        run.emit(Pick(run.moment(), Snapshot.of(whole), part.tensor.node, part.tensor, is_guess=True))
    return part


def _per_gpu(run: Interpreter, tensor: Tensor, wrapped_at: Site) -> Tensor:
    gathered = creation.copy(run, tensor, tensor.dtype)
    gathered.shape = (gpus(run), *tensor.shape[1:])
    if tensor.loss and shapes.is_single(tensor.shape):
        gathered.loss = tensor.loss._replace(gathered_at=wrapped_at)
    return gathered


@function("torch.multiprocessing.spawn", arity=1)
def _spawn(run: Interpreter, call: Call) -> Value:
    args = call.get(1, "args") or containers.new_list(run)
    if isinstance(args, Seq):
        calls.call_value(
            run, call.args[0], Call([run.unknown("int"), *args.values], more_args=bool(args.gap))
        )
    return NONE

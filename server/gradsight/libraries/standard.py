"""The parts of the standard library, and of tqdm, that values travel through."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable
from functools import partial

from gradsight.domain.choices import join
from gradsight.domain.guards import TRUE
from gradsight.domain.lineage import Making
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import LoopPass
from gradsight.domain.values import (
    NO,
    NONE,
    YES,
    Bound,
    Call,
    Choice,
    Class,
    Const,
    Descriptor,
    Dict,
    Function,
    Instance,
    Native,
    Seq,
    Unknown,
    Value,
    is_none,
    pack,
)
from gradsight.interp import one_shots
from gradsight.interp.builtins import builtin_functions, container_methods, containers
from gradsight.interp.builtins.builtin_functions import TYPES
from gradsight.interp.core import calls, contexts, iteration, operators, placeholders
from gradsight.interp.state import Interpreter
from gradsight.libraries.configs import interpolation, nodes
from gradsight.libraries.registry import (
    NAMES,
    define_class,
    does_nothing,
    first_argument,
    function,
    method,
)

MAX_COMBINATIONS = 4  # of a product; a longer one is a search through settings, and is sampled
MAX_COPIED = 3_000

for _name in ("abc.ABC", "typing.Generic", "typing.Protocol"):
    define_class(_name)
NAMES["typing.TYPE_CHECKING"] = NO
NAMES["math.pi"], NAMES["math.e"], NAMES["math.inf"] = Const(math.pi), Const(math.e), Const(math.inf)
NAMES["collections.OrderedDict"] = NAMES["typing.OrderedDict"] = TYPES["dict"]
function("sys.exit", "os._exit")(builtin_functions.leave)
function("functools.cache", "functools.update_wrapper", spreads=False)(first_argument)
function("functools.wraps")(lambda run, call: Native("wraps", first_argument, spreads=False))
function("typing.cast", arity=2, spreads=False)(lambda run, call: call.args[1])
function("functools.cached_property", arity=1)(lambda run, call: Descriptor("cached_property", call.args[0]))
function("random.random", "random.uniform", "random.gauss", "time.time")(
    lambda run, _: run.unknown_here("float")
)
function("random.randint", "random.randrange")(lambda run, call: run.unknown_here("int"))
function("tqdm.trange", "tqdm.auto.trange", arity=1)(
    lambda run, call: calls.call_value(run, builtin_functions.BUILTINS["range"], Call(call.args))
)


@function("abc.abstractmethod", arity=1, spreads=False)
def _abstract(run: Interpreter, call: Call) -> Value:
    if isinstance(marked := call.args[0], Function):
        marked.attributes[placeholders.ABSTRACT] = YES
    return marked


@function("tqdm.tqdm", "tqdm.auto.tqdm", "tqdm.notebook.tqdm", "tqdm.tqdm_notebook", "rich.progress.track")
def _progress_bar(run: Interpreter, call: Call) -> Value:
    source = call.get(0, "iterable")
    return Instance(_BAR, run.pc, state=source) if source else run.unknown_here("object")


_BAR = Class("tqdm.tqdm")
method(_BAR, "__iter__")(lambda run, bar, call: iteration.own_iterator(run, bar.state))
method(_BAR, "__len__")(lambda run, bar, _: builtin_functions.length(run, bar.state))
method(_BAR, "__enter__")(lambda run, bar, call: bar)
does_nothing(_BAR, "__exit__", "update", "close", "set_description", "set_postfix", "write")


def _math(name: str, run: Interpreter, call: Call) -> Value:
    numbers = [value.value for value in call.args if isinstance(value, Const)]
    if len(numbers) == len(call.args):
        try:
            return Const(getattr(math, name)(*numbers))
        except (TypeError, ValueError, OverflowError):
            pass
    first = call.get(0) or NONE
    read = run.library.convert(run, "float", first)
    result = run.unknown_here("int" if name in ("ceil", "floor") else "float")
    result.cut = getattr(read or first, "cut", None)
    run.trace.formulas[result] = (name, first, NONE)
    return result


for _name in ("sqrt", "log", "log2", "log10", "exp", "ceil", "floor", "cos", "sin", "pow"):
    function(f"math.{_name}")(partial(_math, _name))
for _name in ("add", "mul", "sub"):
    function(f"operator.{_name}", arity=2)(
        partial(lambda n, run, c: operators.binary(run, n, *c.args[:2]), _name)
    )


@function("functools.partial", arity=1, spreads=False)
def _partial(run: Interpreter, call: Call) -> Value:
    if call.more_args or call.more_kwargs:
        return Native(
            "partial", lambda run, later: _call_with_unknown_extras(run, call, later), spreads=False
        )
    return Bound(call.args[0], tuple(call.args[1:]), call.kwargs)


def _call_with_unknown_extras(run: Interpreter, early: Call, later: Call) -> Value:
    args = early.args[1:] + ([] if early.more_args else later.args)
    both = Call(args, {**early.kwargs, **later.kwargs}, early.more_args or later.more_args, True)
    return calls.call_value(run, early.args[0], both)


@function("functools.reduce", arity=2)
def _reduce(run: Interpreter, call: Call) -> Value:
    seq = iteration.elements(run, call.args[1])
    values = [*call.args[2:3], *seq.values]
    total = values[0] if values else run.unknown_here()
    for value in values[1:]:
        total = calls.call_value(run, call.args[0], Call([total, value]))
    return run.unknown_here() if seq.gap and isinstance(total, Const) else total


@function("itertools.chain")
def _chain(run: Interpreter, call: Call) -> Value:
    made = containers.new_list(run)
    for source in call.args:
        containers.extend(run, made, iteration.elements(run, source))
    if call.more_args:
        made.open()
    return one_shots.mark(run, made, call.args)


@function("itertools.chain.from_iterable", arity=1)
def _chain_from(run: Interpreter, call: Call) -> Value:
    sources = iteration.elements(run, call.args[0])
    return _chain(run, Call(sources.values, more_args=sources.gap is not None))


@function("itertools.product", arity=1)
def _product(run: Interpreter, call: Call) -> Value:
    seqs = [iteration.elements(run, source) for source in call.args]
    if call.kwargs or call.more_args or any(guard is not TRUE for seq in seqs for guard, _ in seq.items):
        return run.unknown_here()
    if not any(seq.gap for seq in seqs) and math.prod(len(seq.items) for seq in seqs) <= MAX_COMBINATIONS:
        return containers.new_list(run, [pack(*row) for row in itertools.product(*(s.values for s in seqs))])
    if not all(seq.items for seq in seqs):
        return run.unknown_here()
    ends = containers.new_list(run, [pack(*(seq.values[at] for seq in seqs)) for at in (0, -1)])
    ends.gap = (1, 1)
    return ends


@function("itertools.count")
def _count(run: Interpreter, call: Call) -> Value:
    return iteration.counting(run, call.get(0, "start") or Const(0), None)


@function("itertools.cycle", "itertools.islice", "random.sample", "random.choices", arity=1)
def _some_of(run: Interpreter, call: Call) -> Value:
    seq = containers.copy_of(run, iteration.elements(run, call.args[0]), "list")
    seq.gap, seq.length = (min(1, len(seq.items)), len(seq.items)), None
    return seq


@function("collections.defaultdict", spreads=False)
def _defaultdict(run: Interpreter, call: Call) -> Value:
    made = containers.new_dict(run)
    made.factory = None if is_none(call.get(0)) else call.args[0]
    container_methods.fill(run, made, call.rest)
    return made


@function("collections.deque")
def _deque(run: Interpreter, call: Call) -> Value:
    if not is_none(call.get(1, "maxlen")):
        return run.unknown()  # which items it still holds is not followed
    return calls.call_value(run, TYPES["list"], Call(call.args[:1]))


@function("contextlib.contextmanager", arity=1)
def _contextmanager(run: Interpreter, call: Call) -> Value:
    return call.args[0]  # `with` drives the generator itself


NULL_CONTEXT = define_class("contextlib.nullcontext")
for _cls in (NULL_CONTEXT, define_class("contextlib.suppress", contexts.CATCHING)):
    does_nothing(_cls, "__init__", "__enter__", "__exit__")


@function("copy.copy", arity=1)
def _copy(run: Interpreter, call: Call) -> Value:
    if getattr(call.args[0], "cls", None) is nodes.DICT_CONFIG:
        return _deepcopy(run, call)  # OmegaConf copies deeply, since a node has only one parent
    return _Copier(run).shell(call.args[0], lambda value: value)


@function("copy.deepcopy", arity=1)
def _deepcopy(run: Interpreter, call: Call) -> Value:
    return _Copier(run).deep(call.args[0])


def _loop_of_copy(run: Interpreter, making: Making) -> LoopPass | None:
    """The pass that a copied parameter belongs to. A copy of one from a sampled loop keeps that pass."""
    is_sample = making.loop is not None and making.loop.number in run.trace.sampling.passes
    return making.loop if is_sample else run.loop


class _Copier:
    def __init__(self, run: Interpreter) -> None:
        self.run = run
        self.copies: dict[Value, Value] = {}

    def deep(self, value: Value) -> Value:
        if len(self.copies) > MAX_COPIED:
            return self.run.unknown()
        if isinstance(value, Choice):
            return join((guard, self.deep(option)) for guard, option in value.options)
        return self.copies.get(value) or self.shell(value, self.deep)

    def shell(self, value: Value, inside: Callable[[Value], Value]) -> Value:
        run = self.run
        made = value
        if isinstance(value, Tensor):
            made = Tensor(value.shape, run.here, value.grad, dtype=value.dtype, device=value.device)
            made.exact_dtype = value.exact_dtype if value.is_parameter else ""
            made.is_parameter, made.proven_shape = value.is_parameter, value.proven_shape
            made.making = value.making and value.making._replace(loop=_loop_of_copy(run, value.making))
        elif isinstance(value, Unknown) and not value.kind:
            made = Unknown(value.symbol, value.kind, value.offset, made_at=value.made_at, shape=value.shape)
        elif isinstance(value, Seq):
            made = self.copies[value] = containers.copy_of(run, value, value.kind)
            made.items = [(guard, inside(item)) for guard, item in value.items]
        elif isinstance(value, Dict):
            made = self.copies[value] = Dict(
                {}, dict(value.keys), run.pc, value.is_open, factory=value.factory
            )
            made.entries = {key: inside(item) for key, item in value.entries.items()}
        elif isinstance(value, Instance):
            made = self.copies[value] = Instance(value.cls, run.pc, value.site, state=value.state)
            made.attributes = {name: inside(item) for name, item in value.attributes.items()}
            made.is_stand_in, made.symbol = value.is_stand_in, value.symbol
            if value.payload is not None and isinstance(
                held := self.shell(value.payload, inside), Seq | Dict
            ):
                made.payload = held
            if value.namespace is not None and isinstance(held := self.deep(value.namespace), Dict):
                made.namespace = held
        elif isinstance(value, Bound):
            made = Bound(value.function, tuple(map(inside, value.args)), value.kwargs)
        self.copies[value] = made
        interpolation.note_copy(run, value, made)
        return made

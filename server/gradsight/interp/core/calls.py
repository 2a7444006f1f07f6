"""Calling functions, classes and whatever else is callable."""

from __future__ import annotations

import ast
from collections.abc import Callable, Sequence

from gradsight.domain.choices import Options, is_bound, join, narrow, options, tensor_behind
from gradsight.domain.guards import FALSE, TRUE, TooComplex
from gradsight.domain.tape import any_of
from gradsight.domain.trace import Reason
from gradsight.domain.values import (
    MISSING,
    NONE,
    Bound,
    Call,
    Choice,
    Class,
    Const,
    Dict,
    External,
    Function,
    Instance,
    Native,
    Scope,
    Seq,
    Unknown,
    Value,
)
from gradsight.index.effects import Effect
from gradsight.interp import one_shots
from gradsight.interp.builtins import containers
from gradsight.interp.core import (
    attributes,
    expressions,
    imports,
    iteration,
    placeholders,
    side_work,
    statements,
)
from gradsight.interp.state import Frame, Interpreter, Table

MAX_RECURSION = 3
MAX_NESTING = 8  # of the dicts that a recursion walks
MAX_ABANDONED = 3


def call_method(run: Interpreter, receiver: Value, name: str, *args: Value) -> Value:
    return call_value(run, attributes.get_attribute(run, receiver, name), Call(list(args)))


def call_value(run: Interpreter, callee: Value, call: Call) -> Value:
    if type(callee) is Choice:
        shared = run.library.call_choice(run, callee, call)
        return shared or run.each(callee, lambda option: call_value(run, option, call))
    run.spend(1)
    if type(callee) is Bound:
        kwargs = {**callee.kwargs, **call.kwargs} if callee.kwargs else call.kwargs
        bound = Call([*callee.args, *call.args], kwargs, call.more_args, call.more_kwargs)
        return call_value(run, callee.function, bound)
    if type(callee) is Native:
        return _call_native(run, callee, call)
    if type(callee) is Function:
        return _call_function(run, callee, call)
    if type(callee) is Class:
        return instantiate(run, callee, call)
    if type(callee) is Instance and (method := attributes.special(run, callee, "__call__")):
        return call_value(run, method, call)
    if type(callee) is External:
        return _call_external(run, callee, call)
    if type(callee) is Unknown:
        if callee.lookup is not None and (found := callee.lookup(call)) is not None:
            callee.found = found
            return call_value(run, found, call)
    return run.library.call_unknown(run, callee, call)


def _call_native(run: Interpreter, native: Native, call: Call) -> Value:
    handler = run.library.handler_of(native)
    if native.spreads:
        for value in call.values if call.kwargs else call.args:
            if type(value) is Choice:
                return _call_with_each(run, handler, call)
    return handler(run, call)


def _call_with_each(run: Interpreter, handler: Callable[[Interpreter, Call], Value], call: Call) -> Value:
    count = len(call.args)

    def with_options(values: list[Value]) -> Value:
        kwargs = dict(zip(call.kwargs, values[count:], strict=True)) if call.kwargs else call.kwargs
        return handler(run, Call(values[:count], kwargs, call.more_args, call.more_kwargs))

    return run.spread(call.values, with_options)


def _call_external(run: Interpreter, callee: External, call: Call) -> Value:
    """Installed code is read only where it may be a loss: a prediction and a target go in."""
    if len(call.args) > 1 and tensor_behind(call.args[0]):
        found = imports.installed_loss(run, callee.dotted)
        if isinstance(found, Function):
            return call_value(run, found, call)
    result = run.library.call_unknown(run, callee, call)
    if isinstance(result, Unknown):
        made_at, built = run.here, dict[str, Value | None]()

        def build(later: Call) -> Value | None:
            if len(later.args) > 1 and not built:
                cls = imports.installed_loss(run, callee.dotted)
                here, run.here = run.here, made_at
                built["instance"] = instantiate(run, cls, call) if isinstance(cls, Class) else None
                run.here = here
            return built.get("instance")

        result.lookup = build
    return result


def instantiate(run: Interpreter, cls: Class, call: Call) -> Value:
    if cls.construct is not None:
        return _call_native(run, cls.construct, call)
    new = cls.find("__new__")
    if not isinstance(new := getattr(new, "function", new), Function):
        return _initialised(run, cls, call, blank_instance(run, cls))

    def finish(made: Value) -> Value:
        if isinstance(made, Unknown):  # by a base that is out of sight
            made = blank_instance(run, cls)
        is_own = isinstance(made, Instance) and made.cls.derives_from(cls)
        return _initialised(run, cls, call, made) if is_own and isinstance(made, Instance) else made

    return run.each(call_value(run, new, call.with_args(cls, *call.args)), finish)


def _initialised(run: Interpreter, cls: Class, call: Call, instance: Instance) -> Value:
    initializer = attributes.special(run, instance, "__init__")
    if initializer is not None:
        call_value(run, initializer, call)
    elif cls.opaque:
        run.library.call_unknown(run, External(cls.name), call)
    return instance


def blank_instance(run: Interpreter, cls: Class) -> Instance:
    instance = Instance(cls, run.pc, run.here)
    if cls.site is not None:
        run.live_classes[cls] = None
    if kind := next((base.payload_kind for base in cls.order if base.payload_kind), ""):
        instance.payload = containers.new_dict(run) if kind == "dict" else containers.new_list(run, kind=kind)
    return instance


def _call_function(run: Interpreter, function: Function, call: Call) -> Value:
    if run.is_inert or not (run.budget.skips_inert_code and _is_inert(run, function, call)):
        return _follow(run, function, call)
    allowance, run.allowance = run.allowance, min(run.allowance, run.steps + run.budget.inert_call)
    run.is_inert = True
    try:
        return _follow(run, function, call)
    finally:
        run.allowance, run.is_inert = allowance, False


def _is_inert(run: Interpreter, function: Function, call: Call) -> bool:
    """Whether it can only compute plain values. The index does not know what a closure has captured."""
    if function.scope.parent is not None or not all(map(_is_plain, call.values)):
        return False
    if (key := ("inert", function.node)) not in run.memo:
        run.memo[key] = not run.call_graph.may(Effect.ANY, [function.definition])
    return bool(run.memo[key])


def _is_plain(value: Value) -> bool:
    return isinstance(value, Const) or (isinstance(value, Unknown) and value.kind in ("int", "float", "str"))


def _follow(run: Interpreter, function: Function, call: Call) -> Value:
    if run.steps > run.allowance:
        run.cut_off(Reason.STEPS)
    elif (outer := _running(run.frame, function)) and _descends(call, outer):
        return _enter(run, function, call)
    elif outer and _is_deep_enough(call, outer):
        return _skip_repeat(run, function, call, outer[0].arguments)
    elif (account := side_work.account_of(run, function)) and side_work.is_seen_enough(run, account):
        complete = run.entry.complete  # the earlier calls have shown that it does not train
        result = _skip_repeat(run, function, call, call.values)
        run.entry.complete = complete
        return result
    elif not (account and side_work.is_too_costly(run, account)) and _may_enter(run, run.frame, function):
        steps, events = run.steps, len(run.entry.events)
        result = _enter(run, function, call)
        side_work.note(run, function, run.steps - steps, events, result)
        return result
    return _skip(run, function, call)


def _running(frame: Frame | None, function: Function) -> list[Frame]:
    """The calls of `function` that have not returned, innermost first."""
    found = []
    while frame is not None:
        if frame.function is not None and frame.function.node is function.node:
            found.append(frame)
        frame = frame.caller
    return found


def _descends(call: Call, outer: list[Frame]) -> bool:
    """Whether a recursion walks down a known dict, such as a config, and so will end by itself."""
    tables = (containers.payload(value) for value in outer[0].arguments) if len(outer) < MAX_NESTING else ()
    held = (item for table in tables if isinstance(table, Dict) for item in table.entries.values())
    return any(
        item in call.values and isinstance(containers.payload(item), (Dict, Seq, Const)) for item in held
    )


def _is_deep_enough(call: Call, outer: list[Frame]) -> bool:
    """Whether to stop a recursion. One over unknown data, such as moving a batch, shows nothing new."""
    if len(outer) >= MAX_RECURSION:
        return True
    new = [value for value in call.values if not any(value is given for given in outer[0].arguments)]
    return bool(new) and all(
        type(value) is Unknown and value.tensor is None and not value.kind for value in new
    )


def _skip_repeat(run: Interpreter, function: Function, call: Call, seen: Sequence[Value]) -> Value:
    """Skip a repeated call. An earlier call showed its effect on `seen`, so those are not forgotten."""

    def hidden(value: Value) -> Value:
        holds_object = any(isinstance(option, Instance) for _, option in options(value))
        return NONE if holds_object and any(value is given for given in seen) else value

    rest = Call(list(map(hidden, call.args)), {name: hidden(value) for name, value in call.kwargs.items()})
    _forget_stores(run, function, call)
    return run.library.call_unknown(run, function, rest)


def _skip(run: Interpreter, function: Function, call: Call) -> Value:
    _forget_stores(run, function, call)
    return run.library.call_unknown(run, function, call)


def _forget_stores(run: Interpreter, function: Function, call: Call) -> None:
    run.skip(function)
    if run.audit is not None:
        run.audit.note_skipped(function)
    if function.owner is not None and isinstance(receiver := call.get(0), Instance):
        for name in run.call_graph.facts(function.node).stores:
            if isinstance(receiver.attributes.get(name), Const):
                run.store(receiver.attributes, name, run.unknown(), receiver.born)


def _enter(run: Interpreter, function: Function, call: Call) -> Value:
    names = _bind_arguments(run, function, call)
    if not function.scope.file.yields(function.node):
        return _run_or_abandon(run, function, call, names)

    def drive(consumer: Callable[[Value], None]) -> None:
        before, frame = run.pc, run.frame
        left = FALSE  # runs on which the consumer stopped

        def hand_over(value: Value) -> None:
            nonlocal left
            inner, entered, run.frame = run.frame, run.pc, frame
            consumer(value)
            left |= entered & ~run.pc
            run.frame = inner

        if _may_enter(run, frame, function):
            _run_body(run, function, dict(names), hand_over)
        run.pc = before & run.alive & ~left

    return one_shots.mark(run, iteration.Generator(drive))


def _run_or_abandon(run: Interpreter, function: Function, call: Call, names: Table) -> Value:
    """Run a call. If its guards grow too large, treat it as unknown, and let the caller go on."""
    flow, allowance = run.flow(), run.allowance
    try:
        return _run_body(run, function, names, None)
    except TooComplex:
        if run.steps > run.last_step or run.abandoned_calls >= MAX_ABANDONED:
            raise
        run.abandoned_calls += 1
    run.resume(flow)
    run.allowance = allowance
    run.cut_off(Reason.CONDITIONS)
    return _skip(run, function, call)


def _may_enter(run: Interpreter, frame: Frame | None, function: Function) -> bool:
    """Whether the stack has room. Only the depth bound is a cut-off: limiting a recursion is not."""
    repeats = depth = 0
    while frame is not None:
        depth += 1
        repeats += frame.function is not None and frame.function.node is function.node
        frame = frame.caller
    if repeats < MAX_RECURSION and depth > run.budget.depth:
        run.cut_off(Reason.DEPTH)
    return repeats < MAX_RECURSION and depth <= run.budget.depth


def _run_body(
    run: Interpreter, function: Function, names: Table, on_yield: Callable[[Value], None] | None
) -> Value:
    caller, here, context, allowance, entered = run.frame, run.here, run.context, run.allowance, run.pc
    node, alive, arguments = function.node, run.alive, tuple(names.values())
    run.trace.calls.setdefault(node, set()).add((run.entry, bool(run.modes.grad & run.pc)))
    if run.entered is not None:
        run.entered[function] = None
    frame = run.frame = Frame(
        Scope(function.scope.file, function.scope, run.pc, names),
        caller.trail.child(here.node),
        function,
        caller,
        (*caller.callers, here),
        arguments[0] if arguments else None,
        arguments,
        on_yield=on_yield,
    )
    if run.audit is not None:
        run.audit.escapes.note_call(frame)
    run.allowance = run.steps + int((allowance - run.steps) * run.budget.callee_share)
    if isinstance(node, ast.Lambda):
        result = expressions.evaluate(run, node.body)
    else:
        if run.watched and function.scope.file.path in run.watched:
            for parameter in _parameters(node.args):
                run.observe(parameter, names[parameter.arg])
        statements.exec_block(run, node.body)
        exits: Options = [*frame.returns, (run.pc, NONE)]
        run.pc = any_of([guard for guard, _ in exits])
        result = exits[0][1] if exits[0][0] is entered else join(exits)
        if function.owner is not None and type(result) is Const and result.value is None:
            result = placeholders.result_of(run, function, frame.receiver)
    run.frame, run.here, run.context, run.allowance = caller, here, context, allowance
    result = narrow(result, run.pc)
    run.forget_checks(entered, alive)
    return run.unknown() if result is MISSING else result


def _parameters(spec: ast.arguments) -> list[ast.arg]:
    return [*spec.posonlyargs, *spec.args, *spec.kwonlyargs]


def _bind_arguments(run: Interpreter, function: Function, call: Call) -> Table:
    spec = function.node.args
    positional = [parameter.arg for parameter in spec.posonlyargs + spec.args]
    run.spend(len(positional) // 8)
    names: Table = dict(zip(positional, call.args, strict=False))
    extra = dict(call.kwargs)
    for parameter in _parameters(spec)[len(names) :]:
        name = parameter.arg
        default = function.defaults.get(name)
        if call.more_kwargs or (call.more_args and name in positional):
            default = None  # the unknown arguments may hold it
        if name in extra:
            given = extra.pop(name)
            there = is_bound(given)
            names[name] = (
                given if there is TRUE else join([(there, given), (~there, default or run.unknown())])
            )
        else:
            names[name] = default or Unknown(run.frame.trail.child((run.here.node, name)))
    if spec.vararg:
        rest = names[spec.vararg.arg] = containers.new_list(run, kind="tuple")
        for value in call.args[len(positional) :]:
            rest.items.append((is_bound(value), narrow(value, run.pc)))
        if call.more_args:
            rest.open()
    if spec.kwarg:
        keywords: Dict = containers.new_dict(run, extra)
        keywords.is_open = call.more_kwargs
        names[spec.kwarg.arg] = keywords
    return names

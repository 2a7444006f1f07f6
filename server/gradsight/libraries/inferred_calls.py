"""An unknown call on the way to a loss: jedi says what is called, and the interpreter runs it."""

from __future__ import annotations

import ast
from collections.abc import Iterator
from typing import NamedTuple

from gradsight.domain.choices import Options, join, options
from gradsight.domain.guards import ASSUMED, TRUE
from gradsight.domain.inferences import InferredCall
from gradsight.domain.tape import Modes
from gradsight.domain.values import NONE, Call, Class, Const, External, Unknown, Value
from gradsight.index.effects import Effect
from gradsight.interp import excerpts, stand_ins
from gradsight.interp.core import attributes, calls, expressions, imports
from gradsight.interp.state import Interpreter
from gradsight.libraries import unknown_calls, vocabulary
from gradsight.libraries.torch import modules
from gradsight.project import inference
from gradsight.project.inference import Candidate
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import nodes_on_line
from gradsight.syntax.slices import slicer_of

MAX_QUESTIONS = 24  # for each entry
MAX_STEPS = 40_000  # for building an object, and again for each call to it
_ASKABLE = ast.Name | ast.Attribute | ast.Subscript | ast.Call
_PYTHONS_OWN = frozenset(name for kind in (str, list, dict, set) for name in dir(kind))


class _Inferred(NamedTuple):
    subject: Site
    names: tuple[str, ...]
    value: Value


class _Slices(NamedTuple):
    differentiated: set[ast.AST]  # the calls behind what goes into a backward
    returned: set[ast.AST]


def call_unknown(run: Interpreter, callee: Value, call: Call) -> Value:
    """Follow jedi's answer on the ASSUMED runs only: the object may be of a subclass, or be replaced."""
    site, context = run.here, run.context

    def lost() -> Value:
        run.here, run.context = site, context
        return unknown_calls.call_unknown(run, callee, call)

    if not isinstance(callee, Unknown) or not _is_worth_asking(run, callee) or not run.pc & ASSUMED:
        return lost()
    for inferred, method in _inferences(run, callee, site):

        def follow(inferred: _Inferred = inferred, method: str = method) -> Value:
            return _follow(run, inferred, method, call) or lost()

        return run.branch(ASSUMED, follow, lost)
    return lost()


def _is_worth_asking(run: Interpreter, callee: Unknown) -> bool:
    if callee.kind or not isinstance(run.here.node, ast.Call) or run.importing or run.is_inert:
        return False
    is_tensor_method = vocabulary.effect_of_attribute(callee.name) and callee.name != "forward"
    if is_tensor_method or callee.name in _PYTHONS_OWN or callee.name in modules.MOVES:
        return False
    return run.entry.may_differentiate and _leads_to_loss(run)


def _leads_to_loss(run: Interpreter) -> bool:
    """Whether the result may go into a backward, here or in a caller that it is returned to."""
    for site in (run.here, *reversed(run.frame.callers)):
        if site.node not in site.file.parents:
            return False
        found = _slices(run, site)
        if site.node in found.differentiated:
            return True
        if site.node not in found.returned:
            return False
    return False


def _slices(run: Interpreter, site: Site) -> _Slices:
    if (key := ("slices", scope := site.scope)) not in run.memo:
        slicer = slicer_of(scope)
        starts = (start for node in slicer.calls for start in _differentiated(run, site, node))
        differentiated = slicer.calls_behind(starts)
        if Effect.BACKWARD in vocabulary.effect_of_method(getattr(scope, "name", "")):
            differentiated |= slicer.behind_result
        run.memo[key] = _Slices(differentiated, slicer.behind_result)
    found: _Slices = run.memo[key]
    return found


def _differentiated(run: Interpreter, site: Site, node: ast.AST) -> list[ast.expr]:
    """The receiver and arguments of a backward, or the first argument of a helper that runs one."""
    match node:
        case ast.Call(ast.Attribute(receiver, name), arguments) if (
            Effect.BACKWARD in vocabulary.effect_of_attribute(name)
        ):
            return [receiver, *arguments]
        case ast.Expr(ast.Call(_, [first, *_])) if run.call_graph.may(Effect.BACKWARD, [site.at(node)]):
            return [first]
    return []


def _inferences(run: Interpreter, callee: Unknown, call: Site) -> Iterator[tuple[_Inferred, str]]:
    """What the receiver is, with the method to call on it, or else what the callee itself is."""
    function = getattr(call.node, "func", None)
    is_attribute = isinstance(function, ast.Attribute) and function.attr == callee.name
    if is_attribute and isinstance(owner := callee.owner, Unknown) and not owner.kind:
        if found := _inferred(run, owner, call.at(getattr(function, "value", call.node))):
            yield found, callee.name
    # If a library makes the call, as `map` does, the call's syntax names another callee. Do not ask then.
    if isinstance(function, _ASKABLE) and (is_attribute or callee in _held(run, function)):
        if found := _inferred(run, callee, call.at(function)):
            yield found, ""


def _held(run: Interpreter, node: ast.expr) -> list[Value]:
    """What a variable, or an attribute or item of one, may hold. No code runs."""
    found: list[Value | None] = []
    if isinstance(node, ast.Name):
        found = [expressions.load_name(run, node.id, is_use=False)]
    elif isinstance(node, ast.Attribute):
        tables = (getattr(v, "attributes", None) or getattr(v, "members", {}) for v in _held(run, node.value))
        found = [table.get(node.attr) for table in tables]
    elif isinstance(node, ast.Subscript):
        found = [item for value in _held(run, node.value) for item in getattr(value, "members", {}).values()]
    return [option for value in found if value for _, option in options(value)]


def _inferred(run: Interpreter, value: Unknown, use: Site) -> _Inferred | None:
    if (key := ("inferred", value, run.entry)) not in run.memo:
        run.memo[key] = None
        found = _candidates(run, value.made_at) if value.made_at else ()
        if not found:
            found = _candidates(run, use)
            # The interpreter saw another call make this value, so the construction that jedi found is not it.
            if value.made_at and any(candidate.built_at or not candidate.is_instance for candidate in found):
                found = ()
        if found and (made := _make(run, found, use)):
            names = tuple(dict.fromkeys(candidate.name.rpartition(".")[2] for candidate in found))
            run.memo[key] = _Inferred(use, names, made)
    inferred: _Inferred | None = run.memo[key]
    return inferred


def _candidates(run: Interpreter, site: Site) -> tuple[Candidate, ...]:
    asked: set[Site] = run.memo.setdefault(("asked jedi", run.entry), set())
    if not isinstance(site.node, _ASKABLE) or (site not in asked and len(asked) >= MAX_QUESTIONS):
        return ()
    asked.add(site)
    return inference.candidates(run.project, site)


def _make(run: Interpreter, found: tuple[Candidate, ...], use: Site) -> Value | None:
    """Build the object as if before the running code. With several candidates, the result is a Choice."""
    flow, limits = run.flow(), _bound(run)
    run.pc, run.loop, run.modes = run.entry.guard & run.alive, None, Modes()
    start = run.flow()
    parts: Options = []
    rest = TRUE
    try:
        for candidate in found:
            run.resume(start)
            if (value := _value_of(run, candidate, use)) is None or not run.pc:
                return None
            guard = rest if candidate is found[-1] else rest & run.logic.variable()
            rest &= ~guard
            parts.append((guard, value))
    finally:
        run.resume(flow)
        run.allowance, run.is_inert = limits
    return join(parts)


def _bound(run: Interpreter) -> tuple[int, bool]:
    """Limit the steps, and return the old limits. Running out only leaves the call unknown: no cut-off."""
    before = run.allowance, run.is_inert
    run.allowance, run.is_inert = min(run.allowance, run.steps + MAX_STEPS), True
    return before


def _value_of(run: Interpreter, candidate: Candidate, use: Site) -> Value | None:
    if candidate.path is None:
        named: Value | None = imports.external(run, candidate.name)
    else:
        named = imports.member(run, imports.module_at(run, candidate.path), candidate.name)
    if not candidate.is_instance:
        return None if isinstance(named, Unknown | External) else named
    if not isinstance(named, Class):
        return None
    if construction := _construction(run, candidate):
        excerpts.enter(run, construction)
        arguments = _arguments(run, construction)
        run.at(construction.node)
        return calls.instantiate(run, named, arguments)
    run.here = use
    return (
        stand_ins.instance(run, named, use_defaults=False) if named.site else run.library.stand_in(run, named)
    )


def _construction(run: Interpreter, candidate: Candidate) -> Site | None:
    if candidate.built_in is None or candidate.built_at is None or candidate.built_in.suffix == ".pyi":
        return None
    file, end = run.project.file(candidate.built_in), candidate.built_at
    calls = (node for node, _ in nodes_on_line(file.tree, end.line) if isinstance(node, ast.Call))
    return next((Site(file, node) for node in calls if file.span(node).end == end), None)


def _arguments(run: Interpreter, construction: Site) -> Call:
    call = Call([])
    for argument in getattr(construction.node, "args", ()):
        call.more_args |= isinstance(argument, ast.Starred)
        if not call.more_args:
            call.args.append(expressions.evaluate(run, argument))
    for keyword in getattr(construction.node, "keywords", ()):
        if keyword.arg is None:
            call.more_kwargs = True
        else:
            call.kwargs[keyword.arg] = expressions.evaluate(run, keyword.value)
    return call


def _follow(run: Interpreter, inferred: _Inferred, method: str, call: Call) -> Value | None:
    """Run the inferred call. None if it looks abstract: it raises, or returns a constant."""
    flow, events, limits = run.flow(), len(run.entry.events), _bound(run)
    try:
        callee = attributes.get_attribute(run, inferred.value, method) if method else inferred.value
        is_known = all(not isinstance(option, Unknown) for _, option in options(callee, run.pc))
        result = calls.call_value(run, callee, call) if is_known else NONE
    finally:
        run.allowance, run.is_inert = limits
    if not run.pc or any(isinstance(option, Const) for _, option in options(result, run.pc)):
        run.resume(flow)
        del run.entry.events[events:]
        return None
    run.here = flow.here
    run.emit(InferredCall(run.moment(), inferred.subject, inferred.names, result))
    return result

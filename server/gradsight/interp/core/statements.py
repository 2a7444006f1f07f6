"""Executing statements."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from gradsight.domain.choices import MAX_OPTIONS, narrow, options, tensor_behind
from gradsight.domain.events import Bind, Use
from gradsight.domain.guards import FALSE, TRUE, Guard, Origin
from gradsight.domain.tape import any_of
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Moment
from gradsight.domain.values import (
    MISSING,
    NONE,
    Choice,
    Const,
    Dict,
    Instance,
    Scope,
    Seq,
    Slice,
    Unknown,
    Value,
    key_of,
)
from gradsight.index.effects import Effect
from gradsight.interp import recording
from gradsight.interp.builtins import containers
from gradsight.interp.core import (
    attributes,
    contexts,
    definitions,
    expressions,
    imports,
    iteration,
    loops,
    not_taken,
    operators,
    sight,
)
from gradsight.interp.state import Interpreter, snapshot
from gradsight.syntax.folding import FoldedFunction
from gradsight.syntax.navigation import callee_name

_SIMPLE = (ast.Expr, ast.Assign, ast.AugAssign, ast.AnnAssign)


def exec_block(run: Interpreter, body: list[ast.stmt]) -> None:
    for node in body:
        if run.pc is FALSE:
            not_taken.note(run, body[body.index(node) :])
            return
        handler = _HANDLERS.get(type(node))
        if handler is None:
            continue
        before, alive = run.pc, run.alive
        run.charge()
        run.at(node)
        handler(run, node)
        if (
            run.pc is FALSE
            and isinstance(node, _SIMPLE)
            and not run.alive & run.entry.guard
            and not run.try_depth
        ):
            # A call that ends every run is more likely misjudged than meant, so go on after it.
            run.pc, run.alive = before, alive
            run.entry.complete = run.entry.complete and not run.may(Effect.GRADIENTS, run.site(node))


def bind_name(run: Interpreter, name: str, value: Value) -> None:
    scope = run.frame.scope
    scope = scope.outer_names.get(name, scope)
    run.store(scope.names, name, value, scope.born, unbound=None)


def assign(run: Interpreter, target: ast.expr, value: Value) -> None:
    if isinstance(target, ast.Name):
        scope = run.frame.scope.outer_names.get(target.id, run.frame.scope)
        _note_binding(run, target, value, scope.names.get(target.id), scope)
        run.store(scope.names, target.id, value, scope.born, None)
        if run.audit is not None:
            run.audit.escapes.note_binding(run.site(target), value, scope)
    elif isinstance(target, ast.Attribute):
        owner = expressions.evaluate(run, target.value)
        _store_attribute(run, target, owner, value)
    elif isinstance(target, ast.Subscript):
        owner, index = expressions.evaluate(run, target.value), expressions.evaluate(run, target.slice)
        _store_item(run, target, owner, index, value)
    elif isinstance(target, (ast.Tuple, ast.List)):
        star = next((i for i, part in enumerate(target.elts) if isinstance(part, ast.Starred)), None)
        for part, item in zip(target.elts, iteration.unpack(run, value, len(target.elts), star), strict=True):
            assign(run, part.value if isinstance(part, ast.Starred) else part, item)


def _store_attribute(run: Interpreter, target: ast.Attribute, owner: Value, value: Value) -> None:
    if isinstance(owner, Instance):
        _note_binding(run, target, value, owner.attributes.get(target.attr), owner)
    run.at(target)
    if run.audit is not None:
        run.audit.escapes.escape([owner, value])
    attributes.set_attribute(run, owner, target.attr, value)


def _store_item(run: Interpreter, target: ast.Subscript, owner: Value, index: Value, value: Value) -> None:
    if isinstance(table := containers.payload(owner), Dict):
        _note_binding(run, target, value, table.entries.get(key_of(index)), (table, key_of(index)))
        if run.watched:
            recording.note_name(run, target, value, index)
    run.at(target)
    if run.audit is not None and not all(tensor_behind(option) for _, option in options(owner)):
        run.audit.escapes.escape([index, value])
    attributes.set_subscript(run, owner, index, value)


def _note_binding(
    run: Interpreter, target: ast.expr, value: Value, old: Value | None, holder: object
) -> None:
    if run.watched:
        run.observe(target, sight.note(run, value, node=target))
        if holder is not None:
            recording.note_name(run, target, value)
    if not _may_be_loss(value):
        return
    for guard, option in options(value, run.pc):
        if _may_be_loss(option) and (seen := snapshot(option)):
            held = [(g & guard, part) for g, part in options(old or MISSING) if tensor_behind(part)]
            earlier = [(g, s) for g, part in held if g and (s := snapshot(part))]
            at = Moment(run.site(target), guard, run.pc, run.frame.callers, run.loop, run.entry)
            bind = run.emit(Bind(at, seen, earlier, holder))
            if isinstance(target, ast.Name) and holder is not None:
                run.memo.setdefault((holder, target.id), []).append(bind)


def note_use(run: Interpreter, scope: Scope, name: str, value: Value) -> None:
    """A variable is read. Only the first read of each value that may be a loss is worth an event."""
    if unread := run.memo.get((scope, name)):
        held = [tensor_behind(option) for _, option in options(value, run.pc)]
        for bind in unread:
            if bind.value.tensor in held:
                run.emit(Use(run.moment(), bind))
        unread[:] = [bind for bind in unread[-MAX_OPTIONS:] if bind.value.tensor not in held]


def _may_be_loss(value: Value) -> bool:
    if type(value) is Tensor:
        return value.loss is not None
    if type(value) is Unknown:
        return value.tensor is not None
    return type(value) is Choice and any(_may_be_loss(option) for _, option in value.options)


def _expression(run: Interpreter, node: ast.Expr) -> None:
    value = expressions.evaluate(run, node.value)
    if type(value) is not Unknown and type(value) is not Const:
        _note_binding(run, node.value, value, None, None)


def _assign(run: Interpreter, node: ast.Assign) -> None:
    value = expressions.evaluate(run, node.value)
    for target in node.targets if run.pc else ():
        assign(run, target, value)


def _annotated(run: Interpreter, node: ast.AnnAssign) -> None:
    if node.value is not None:
        assign(run, node.target, expressions.evaluate(run, node.value))


def _augmented(run: Interpreter, node: ast.AugAssign) -> None:
    target = node.target

    def combine(current: Value) -> Value:
        operand = expressions.evaluate(run, node.value)
        run.at(node)
        run.operands = node, (current, operand)
        result = operators.binary(run, expressions.OPERATORS[type(node.op)], current, operand, in_place=True)
        if run.watched and run.loop is not None:
            recording.note_counter(run, result)
        if run.audit is not None:
            run.audit.escapes.note_update(run.site(node), current, operand, result)
        return result

    if isinstance(target, ast.Name):
        current = expressions.load_name(run, target.id, is_use=False)  # it only flows back into the variable
        assign(run, target, combine(current or run.unknown_here()))
        return
    owner = expressions.evaluate(run, target.value)
    if isinstance(target, ast.Attribute):
        run.at(target)
        _store_attribute(run, target, owner, combine(attributes.get_attribute(run, owner, target.attr)))
        return
    index = expressions.evaluate(run, target.slice)
    run.at(target)
    _store_item(run, target, owner, index, combine(attributes.subscript(run, owner, index)))


def _delete(run: Interpreter, node: ast.Delete) -> None:
    for target in node.targets:
        if isinstance(target, ast.Name):
            bind_name(run, target.id, MISSING)
        elif isinstance(target, ast.Attribute):
            owner = expressions.evaluate(run, target.value)
            if isinstance(owner, Instance):
                run.library.set_attribute(run, owner, target.attr, MISSING)
                run.store(owner.attributes, target.attr, MISSING, owner.born)
            else:
                run.at(target)
                attributes.set_attribute(run, owner, target.attr, NONE)
        elif isinstance(target, ast.Subscript):
            owner, index = expressions.evaluate(run, target.value), expressions.evaluate(run, target.slice)
            if isinstance(owner := containers.payload(owner), Dict):
                containers.set_key(run, owner, index, MISSING)
            elif isinstance(owner, Seq):
                whole = isinstance(index, Slice) and index.start is index.stop is NONE
                (containers.clear if whole else containers.forget)(run, owner)


def _return(run: Interpreter, node: ast.Return) -> None:
    value = expressions.evaluate(run, node.value) if node.value else NONE
    run.frame.returns.append((run.pc, narrow(value, run.pc)))
    run.returned[node], run.pc = run.pc, FALSE


def _raise(run: Interpreter, node: ast.Raise) -> None:
    function = run.frame.function
    is_abstract = function is not None and node in getattr(function.node, "body", ())
    if is_abstract and _says_not_implemented(node):
        # A subclass that is out of sight supplies the method.
        run.frame.returns.append((run.pc, run.unknown_here()))
        run.pc, run.entry.complete = FALSE, False
    else:
        run.fail()


def _says_not_implemented(node: ast.Raise) -> bool:
    """`raise NotImplemented` is a common slip for the error of that name."""
    raised = node.exc.func if isinstance(node.exc, ast.Call) else node.exc
    return isinstance(raised, ast.Name) and raised.id in ("NotImplementedError", "NotImplemented")


def _teaches_nothing(run: Interpreter, holds: Guard, first_new_rank: int) -> bool:
    """Whether it tests only new, unknown data. Tracking such a sanity check would only enlarge guards."""
    return holds.rank >= first_new_rank and run.logic.origins.get(holds.rank) is Origin.OPAQUE


def _assert(run: Interpreter, node: ast.Assert) -> None:
    before, alive = run.pc, run.alive
    holds = run.settle(expressions.condition(run, node.test))
    if holds is FALSE and isinstance(node.test, ast.Constant):
        run.fail()
    elif holds.rank >= 0 and Origin.OPAQUE not in run.logic.origins_of(holds):
        passing, run.pc = run.pc & holds, run.pc & ~holds
        run.fail()
        run.pc = passing
        run.forget_checks(before, alive)


def _if(run: Interpreter, node: ast.If) -> None:
    first_new_rank = run.logic.next_rank
    holds = expressions.condition(run, node.test)
    if isinstance(node.body[-1], ast.Raise) and _teaches_nothing(run, holds, first_new_rank):
        holds = FALSE
    if (settled := run.settle(holds)).rank < 0:
        holds = settled
        not_taken.note(run, node.orelse if settled else node.body, node.test)
    else:
        # A warning may rest on a branch that runs, never on one that is merely skipped.
        run.may_assume(holds, run.site(node.test))
        is_periodic = run.is_periodic(run.site(node.test))
        otherwise_runs = node.orelse and not isinstance(node.orelse[-1], ast.Raise)
        if otherwise_runs or is_periodic or isinstance(node.body[-1], (ast.Return, ast.Continue)):
            run.may_assume(~holds, run.site(node.test), holds=False)
    _fork(run, holds, node.body, lambda: exec_block(run, node.orelse))


def _fork(run: Interpreter, holds: Guard, body: list[ast.stmt], otherwise: Callable[[], None]) -> None:
    before, alive = run.pc, run.alive
    run.pc = before & holds
    exec_block(run, body)
    after_body, run.pc = run.pc, before & ~holds
    otherwise()
    run.pc |= after_body
    run.forget_checks(before, alive)


def _match(run: Interpreter, node: ast.Match) -> None:
    subject = expressions.evaluate(run, node.subject)

    def try_case(index: int) -> None:
        if not run.pc:
            not_taken.note(run, [statement for case in node.cases[index:] for statement in case.body])
        elif index < len(node.cases):
            case = node.cases[index]
            holds = _matches(run, case.pattern, subject)
            if case.guard is not None:
                holds &= expressions.condition(run, case.guard)
            _fork(run, holds, case.body, lambda: try_case(index + 1))

    try_case(0)


def _matches(run: Interpreter, pattern: ast.pattern, subject: Value) -> Guard:
    if isinstance(pattern, (ast.MatchValue, ast.MatchSingleton)):
        is_value = isinstance(pattern, ast.MatchValue)
        wanted = expressions.evaluate(run, pattern.value) if is_value else Const(pattern.value)  # type: ignore[arg-type]
        return operators.truth(run, operators.compare(run, "eq" if is_value else "is", subject, wanted))
    if isinstance(pattern, ast.MatchOr):
        return any_of(_matches(run, option, subject) for option in pattern.patterns)
    if isinstance(pattern, ast.MatchAs) and pattern.pattern is None:
        bind_name(run, pattern.name or "_", subject)
        return TRUE
    for part in ast.walk(pattern):
        if name := getattr(part, "name", None):
            bind_name(run, name, run.unknown())
    return run.unknown_here(key=pattern).symbol.is_truthy()


def _loop(run: Interpreter, node: ast.For | ast.While) -> None:
    frame = run.frame
    outer, frame.broke, frame.continued = (frame.broke, frame.continued), FALSE, FALSE

    has_run = False

    def body(item: Value | None = None) -> None:
        nonlocal has_run
        has_run = True
        if item is not None and not isinstance(node, ast.While):
            if run.watched and callee_name(node.iter) != "zip":
                recording.note_counter(run, item)
            assign(run, node.target, item)
        exec_block(run, node.body)
        run.pc, frame.continued = run.pc | frame.continued, FALSE

    if isinstance(node, ast.While):
        loops.repeat(run, run.site(node), lambda: expressions.condition(run, node.test), body)
    else:
        source = expressions.evaluate(run, node.iter)
        run.at(node.iter)
        loops.over(run, run.site(node), source, body)
    if not has_run:
        not_taken.note(run, node.body)
    broke, (frame.broke, frame.continued) = frame.broke, outer
    exec_block(run, node.orelse)
    run.pc |= broke


def _break(run: Interpreter, node: ast.Break) -> None:
    run.frame.broke, run.pc = run.frame.broke | run.pc, FALSE


def _continue(run: Interpreter, node: ast.Continue) -> None:
    run.frame.continued, run.pc = run.frame.continued | run.pc, FALSE


def _try(run: Interpreter, node: ast.Try) -> None:
    """A handler runs only for a `raise` that is in sight."""
    before, outer, run.raised = run.pc, run.raised, FALSE
    run.try_depth += bool(node.handlers)
    exec_block(run, node.body)
    run.try_depth -= bool(node.handlers)
    caught, run.raised = (run.raised, outer) if node.handlers else (FALSE, outer | run.raised)
    exec_block(run, node.orelse)
    if caught:
        after, run.pc, run.alive = run.pc, caught, run.alive | caught
        exec_block(run, node.handlers[0].body)
        run.pc |= after
    for handler in node.handlers[bool(caught) :]:
        not_taken.note(run, handler.body)
    if node.finalbody:
        after, run.pc = run.pc, before & run.alive
        exec_block(run, node.finalbody)
        run.pc &= after


def _declare(run: Interpreter, node: ast.Global | ast.Nonlocal) -> None:
    for name in node.names:
        home = run.frame.scope
        while home.parent is not None:
            home = home.parent
            if isinstance(node, ast.Nonlocal) and name in home.names:
                break
        run.frame.scope.outer_names[name] = home


_HANDLERS: dict[type[ast.AST], Callable[[Interpreter, Any], None]] = {
    ast.Expr: _expression,
    ast.Assign: _assign,
    ast.AnnAssign: _annotated,
    ast.AugAssign: _augmented,
    ast.Delete: _delete,
    ast.Return: _return,
    ast.Raise: _raise,
    ast.Assert: _assert,
    ast.If: _if,
    ast.Match: _match,
    ast.For: _loop,
    ast.AsyncFor: _loop,
    ast.While: _loop,
    ast.Break: _break,
    ast.Continue: _continue,
    ast.Try: _try,
    getattr(ast, "TryStar", ast.Try): _try,
    ast.Global: _declare,
    ast.Nonlocal: _declare,
    # Through lambdas, because these modules import this one.
    ast.With: lambda run, node: contexts.exec_with(run, node),
    ast.AsyncWith: lambda run, node: contexts.exec_with(run, node),
    ast.Import: lambda run, node: imports.exec_import(run, node),
    ast.ImportFrom: lambda run, node: imports.exec_import_from(run, node),
    ast.FunctionDef: lambda run, node: definitions.define_function(run, node),
    FoldedFunction: lambda run, node: definitions.define_function(run, node),
    ast.AsyncFunctionDef: lambda run, node: definitions.define_function(run, node),
    ast.ClassDef: lambda run, node: definitions.define_class(run, node),
}

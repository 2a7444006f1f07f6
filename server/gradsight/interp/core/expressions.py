"""Evaluating expressions."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import Any

from gradsight.domain.choices import boolean, join, narrow
from gradsight.domain.guards import FALSE, TRUE, Guard, TooComplex
from gradsight.domain.shapes import ANY_BATCH
from gradsight.domain.tensors import MAX_MENTIONS, Mention, Tensor
from gradsight.domain.values import (
    MISSING,
    NONE,
    Call,
    Choice,
    Const,
    Dict,
    Scope,
    Seq,
    Slice,
    Unknown,
    Value,
    key_of,
    pack,
)
from gradsight.interp import one_shots
from gradsight.interp.builtins import builtin_functions, container_methods, containers, texts
from gradsight.interp.core import (
    attributes,
    broken_code,
    calls,
    definitions,
    imports,
    iteration,
    loops,
    not_taken,
    operators,
    sight,
    statements,
)
from gradsight.interp.state import Interpreter
from gradsight.syntax.broken_statements import may_define

OPERATORS: dict[type[ast.AST], str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "truediv",
    ast.FloorDiv: "floordiv",
    ast.Mod: "mod",
    ast.Pow: "pow",
    ast.MatMult: "matmul",
    ast.BitAnd: "and_",
    ast.BitOr: "or_",
    ast.BitXor: "xor",
    ast.LShift: "lshift",
    ast.RShift: "rshift",
    ast.USub: "neg",
    ast.UAdd: "pos",
    ast.Invert: "invert",
    ast.Eq: "eq",
    ast.NotEq: "ne",
    ast.Lt: "lt",
    ast.LtE: "le",
    ast.Gt: "gt",
    ast.GtE: "ge",
    ast.Is: "is",
    ast.IsNot: "is not",
    ast.In: "in",
    ast.NotIn: "not in",
}
_ORDERINGS = frozenset({ast.Lt, ast.LtE, ast.Gt, ast.GtE})
_MAY_BE_TENSOR = frozenset({Tensor, Unknown, Choice})


def evaluate(run: Interpreter, node: ast.expr) -> Value:
    run.steps += 1
    if run.steps > run.last_step:
        raise TooComplex
    handler = _HANDLERS.get(type(node))
    value = handler(run, node) if handler and run.pc is not FALSE else MISSING
    if value is MISSING:
        value = run.unknown()
    if run.audit is not None:
        run.audit.note_value(node, value)
    return value


def condition(run: Interpreter, node: ast.expr) -> Guard:
    """The runs on which `node` is true."""
    run.tests += 1
    if type(node) is ast.UnaryOp and type(node.op) is ast.Not:
        return ~condition(run, node.operand)
    if type(node) is ast.BoolOp:
        is_and, undecided, before = isinstance(node.op, ast.And), TRUE, run.pc
        for operand in node.values:
            run.pc = before & undecided
            if run.pc:
                holds = condition(run, operand)
                undecided &= holds if is_and else ~holds
            else:
                not_taken.note(run, [operand])
        run.pc = before & run.alive
        return run.manageable(undecided if is_and else ~undecided)
    first_new_rank = run.logic.next_rank
    value = evaluate(run, node)
    run.at(node)
    holds = operators.truth(run, value)
    if type(node) is ast.Compare and type(node.ops[0]) in _ORDERINGS:
        holds = run.as_one_variable(holds, first_new_rank)
    return run.manageable(holds)


def load_name(run: Interpreter, name: str, is_use: bool = True) -> Value | None:
    scope: Scope | None = run.frame.scope
    while scope is not None:
        found = scope.names.get(name)
        if type(found) is Choice:
            found = narrow(found, run.pc)
        if found is not None and found is not MISSING:
            if type(found) in _MAY_BE_TENSOR and is_use:
                statements.note_use(run, scope, name, found)
            if type(found) is imports.LazyImport or type(found) is Choice:
                return _resolved(run, found)
            return found
        if scope.star_imports and name not in builtin_functions.BUILTINS:
            if (found := imports.starred(run, scope, name)) is not None:
                return found
        scope = scope.parent
    return builtin_functions.BUILTINS.get(name)


def _resolved(run: Interpreter, value: Value) -> Value:
    if not isinstance(value, Choice):
        return imports.resolve(run, value)
    if imports.LazyImport not in [type(option) for _, option in value.options]:
        return value
    return run.each(value, lambda option: imports.resolve(run, option))


def _name(run: Interpreter, node: ast.Name) -> Value:
    value = load_name(run, node.id) or run.library.undefined(node.id)
    if value is None:
        # A pasted fragment uses names that are defined nowhere.
        file = run.frame.scope.file
        key = ("undefined", file.path, node.id)
        if key not in run.memo:
            kind = "broken" if may_define(file, node.id) else ""
            run.memo[key] = Unknown(run.symbols.child(key), kind, shape=ANY_BATCH)
        value = run.memo[key]
    return _read(run, node, value, ())


def _read(run: Interpreter, node: ast.expr, value: Value, operands: tuple[Value, ...]) -> Value:
    """Record that a variable, an attribute or an item was read, and gave `value`."""
    if type(value) in _MAY_BE_TENSOR:
        _note_mention(run, node, value)
        if run.watched:
            sight.note(run, value, operands, node)
    if run.watched:
        run.observe(node, value)
    return value


def _note_mention(run: Interpreter, node: ast.expr, value: Value) -> None:
    """Record each read of an unreduced loss or of probabilities. A fix to either must know all readers."""
    tensor = value if type(value) is Tensor else value.tensor if type(value) is Unknown else None
    if tensor is not None:
        if tensor.shape and (tensor.loss or (tensor.domain and tensor.holds_probabilities)):
            if len(tensor.storage.mentions) < MAX_MENTIONS:
                tensor.storage.mentions += (Mention(tensor, run.site(node), run.frame.callers),)
    elif type(value) is Choice:
        for _, option in value.options:
            _note_mention(run, node, option)


def _constant(run: Interpreter, node: ast.Constant) -> Value:
    if node.value is ... and node.lineno in run.frame.scope.file.broken_lines:
        run.at(node)
        return broken_code.evaluate(run, node.lineno)
    return container_methods.bounded(run, node.value)


def _attribute(run: Interpreter, node: ast.Attribute) -> Value:
    owner = evaluate(run, node.value)
    run.at(node)
    value = attributes.get_attribute(run, owner, node.attr)
    return _read(run, node, value, (owner,))


def _subscript(run: Interpreter, node: ast.Subscript) -> Value:
    owner, index = evaluate(run, node.value), evaluate(run, node.slice)
    run.at(node)
    value = attributes.subscript(run, owner, index)
    return _read(run, node, value, (owner, index))


def _slice(run: Interpreter, node: ast.Slice) -> Value:
    start = evaluate(run, node.lower) if node.lower else NONE
    stop = evaluate(run, node.upper) if node.upper else NONE
    return Slice(start, stop, evaluate(run, node.step) if node.step else NONE)


def _binary(run: Interpreter, node: ast.BinOp) -> Value:
    left, right = evaluate(run, node.left), evaluate(run, node.right)
    run.at(node)
    run.operands = node, (left, right)
    return operators.binary(run, OPERATORS[type(node.op)], left, right)


def _unary(run: Interpreter, node: ast.UnaryOp) -> Value:
    if isinstance(node.op, ast.Not):
        return boolean(run.settle(condition(run, node)))
    operand = evaluate(run, node.operand)
    run.at(node)
    return operators.unary(run, OPERATORS[type(node.op)], operand)


def _boolean(run: Interpreter, node: ast.BoolOp, start: int = 0) -> Value:
    value = evaluate(run, node.values[start])
    if start == len(node.values) - 1:
        return value
    run.at(node.values[start])
    holds = operators.truth(run, value)
    goes_on = holds if isinstance(node.op, ast.And) else ~holds
    if not goes_on & run.pc:
        not_taken.note(run, node.values[start + 1 :])
    return run.branch(goes_on, lambda: _boolean(run, node, start + 1), lambda: narrow(value, run.pc))


def _compare(run: Interpreter, node: ast.Compare) -> Value:
    left, holds = evaluate(run, node.left), TRUE
    for op, operand in zip(node.ops, node.comparators, strict=True):
        right = evaluate(run, operand)
        run.at(node)
        result = operators.compare(run, OPERATORS[type(op)], left, right)
        if len(node.ops) == 1:
            return result
        holds &= operators.truth(run, result)
        left = right
    return boolean(holds)


def _conditional(run: Interpreter, node: ast.IfExp) -> Value:
    holds = condition(run, node.test)
    if holds.rank >= 0:
        run.may_assume(holds, run.site(node.test))
        run.may_assume(~holds, run.site(node.test), holds=False)
    if (settled := run.settle(holds)).rank < 0:
        not_taken.note(run, [node.orelse if settled else node.body], node.test)
    return run.branch(holds, lambda: evaluate(run, node.body), lambda: evaluate(run, node.orelse))


def _call(run: Interpreter, node: ast.Call) -> Value:
    callee = evaluate(run, node.func)
    call = Call([])
    for argument in node.args:
        if type(argument) is not ast.Starred:
            value = evaluate(run, argument)
            if not call.more_args:
                call.args.append(value)
        elif not call.more_args:
            _add_starred(run, call, evaluate(run, argument.value))
    for keyword in node.keywords:
        value = evaluate(run, keyword.value)
        if keyword.arg is not None:
            call.kwargs[keyword.arg] = value
            continue
        table = containers.new_dict(run)
        container_methods.fill(run, table, Call([value]))
        call.more_kwargs |= table.is_open
        for key, name in table.keys.items():
            if isinstance(name, Const) and isinstance(name.value, str) and key in table.entries:
                call.kwargs[name.value] = table.entries[key]
    if not run.pc:
        return MISSING
    run.at(node)
    run.operands = node, (callee, *call.args, *call.kwargs.values())
    result = calls.call_value(run, callee, call)
    if run.watched:
        sight.note_call(run, result, callee, call)
        run.observe(node, result)
    return result


def _add_starred(run: Interpreter, call: Call, value: Value) -> None:
    seq = iteration.elements(run, value)
    if len(call.args) + len(seq.items) > containers.MAX_ITEMS:
        call.more_args = True
        return
    call.more_args = seq.gap is not None
    call.args += [
        item if guard is TRUE else join([(guard, item), (~guard, MISSING)]) for guard, item in seq.items
    ]
    if seq.gap and seq.uniform:
        del call.args[-2:]


def _display(run: Interpreter, node: ast.List | ast.Tuple | ast.Set) -> Value:
    made = containers.new_list(run, kind=type(node).__name__.lower())
    for element in node.elts[: containers.MAX_ITEMS]:
        if type(element) is ast.Starred:
            containers.extend(run, made, iteration.elements(run, evaluate(run, element.value)))
        else:
            made.items.append((TRUE, evaluate(run, element)))
    if len(node.elts) > containers.MAX_ITEMS:
        made.open()
    return made


def _dict(run: Interpreter, node: ast.Dict) -> Value:
    made = containers.new_dict(run)
    made.is_registry &= not node.keys
    made.is_open = len(node.keys) > containers.MAX_ITEMS
    for key, value in list(zip(node.keys, node.values, strict=True))[: containers.MAX_ITEMS]:
        if key is None:
            container_methods.fill(run, made, Call([evaluate(run, value)]))
        else:
            containers.set_key(run, made, evaluate(run, key), evaluate(run, value))
    return made


def _comprehension(
    run: Interpreter, node: ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp
) -> Value:
    frame, outer = run.frame, run.frame.scope
    made = containers.new_list(run, kind="set" if isinstance(node, ast.SetComp) else "list")
    first = evaluate(run, node.generators[0].iter)
    frame.scope = Scope(outer.file, outer, run.pc)

    def clause(index: int, source: Value) -> Seq | None:
        generator = node.generators[index]

        def body(item: Value) -> None:
            before = run.pc
            statements.assign(run, generator.target, item)
            for test in generator.ifs:
                run.pc &= condition(run, test)
            if run.pc and index + 1 < len(node.generators):
                clause(index + 1, evaluate(run, node.generators[index + 1].iter))
            elif run.pc and isinstance(node, ast.DictComp):
                containers.append(run, made, pack(evaluate(run, node.key), evaluate(run, node.value)))
            elif run.pc and not isinstance(node, ast.DictComp):
                containers.append(run, made, evaluate(run, node.elt))
            run.pc = before & run.alive

        return loops.over(run, run.site(node), source, body)

    source = clause(0, first)
    frame.scope = outer
    if source is not None and source.gap and not made.gap:
        made.open()
    if source is not None and made.gap and len(node.generators) == 1 and not node.generators[0].ifs:
        made.length = source.length if source.gap else containers.length(run, source)
    if isinstance(node, ast.GeneratorExp):
        one_shots.mark(run, made, [first], run.site(node))
    if not isinstance(node, ast.DictComp):
        return made
    table: Dict = containers.new_dict(run)
    container_methods.fill(run, table, Call([made]))
    return table


def _formatted(run: Interpreter, node: ast.JoinedStr) -> Value:
    parts = [
        evaluate(run, part.value if isinstance(part, ast.FormattedValue) else part) for part in node.values
    ]
    for written, part in zip(node.values, parts, strict=True):
        if isinstance(part, Tensor):
            run.use(part)
        if isinstance(written, ast.FormattedValue) and written.conversion == -1:
            if getattr(written.format_spec, "values", None):
                run.at(written.value)
                texts.read_as_number(run, part, "format", None)
    is_plain = not any(
        isinstance(part, ast.FormattedValue) and (part.format_spec or part.conversion not in (-1, ord("s")))
        for part in node.values
    )
    text = texts.concatenated(run, parts) if is_plain else None
    return text or Unknown(run.symbols.child(("text", *map(key_of, parts))), "str")


def _named(run: Interpreter, node: ast.NamedExpr) -> Value:
    value = evaluate(run, node.value)
    statements.assign(run, node.target, value)
    return value


def _yield(run: Interpreter, node: ast.Yield | ast.YieldFrom) -> Value:
    value = evaluate(run, node.value) if node.value else NONE
    consumer = run.frame.on_yield
    if consumer is not None and isinstance(node, ast.Yield):
        consumer(value)
    elif consumer is not None:
        loops.over(run, run.site(node), value, consumer)
    return run.unknown()


_HANDLERS: dict[type[ast.AST], Callable[[Interpreter, Any], Value]] = {
    ast.Name: _name,
    ast.Constant: _constant,
    ast.Attribute: _attribute,
    ast.Subscript: _subscript,
    ast.Slice: _slice,
    ast.BinOp: _binary,
    ast.UnaryOp: _unary,
    ast.BoolOp: _boolean,
    ast.Compare: _compare,
    ast.IfExp: _conditional,
    ast.Call: _call,
    ast.List: _display,
    ast.Tuple: _display,
    ast.Set: _display,
    ast.Dict: _dict,
    ast.ListComp: _comprehension,
    ast.SetComp: _comprehension,
    ast.GeneratorExp: _comprehension,
    ast.DictComp: _comprehension,
    ast.JoinedStr: _formatted,
    ast.NamedExpr: _named,
    ast.Yield: _yield,
    ast.YieldFrom: _yield,
    ast.Await: lambda run, node: evaluate(run, node.value),
    ast.Lambda: lambda run, node: definitions.make_function(run, node),
}

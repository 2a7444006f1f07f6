"""Fixes that replace an in-place write with an out-of-place one. A trial decides which are offered."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.writes import Copy, WriteSite, written_variable
from gradsight.domain.replacements import Replaced
from gradsight.fixes import rewrites
from gradsight.libraries.torch.facts import is_operation
from gradsight.libraries.vocabulary import IMPLICIT_METHODS
from gradsight.syntax.files import FunctionNode, Site, SourceFile, own_nodes
from gradsight.syntax.line_maps import text_starts
from gradsight.syntax.navigation import (
    argument,
    assigned,
    callee_name,
    is_same_expression,
    receiver,
    statement_of,
)
from gradsight.syntax.outline import statements
from gradsight.syntax.per_file import once_per_file
from gradsight.syntax.text import Edit, Position
from gradsight.syntax.variables import accesses, is_local, variable_name

_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%"}
_SYMBOLS |= {ast.FloorDiv: "//", ast.BitOr: "|", ast.BitAnd: "&", ast.BitXor: "^"}
_BINDS_TIGHTLY = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)
_GROUP = "out of place"
MAX_NAMED = 2  # copies that a title names
MAX_QUOTED = 30


def fixes(
    write: WriteSite, keeping: Sequence[Fix] = (), own_copies: Sequence[Sequence[Copy]] = ()
) -> Iterator[Fix]:
    """The candidate fixes for a write that the analysis sees.

    `keeping` are fixes that keep the write and clone what is saved. `own_copies` are the expressions to clone
    for saves in the writing statement itself.
    """
    site, variable = write.site, _copyable_variable(write)
    rewritten = None
    if write.switch is not None and write.has_flag:
        rewritten = _switch_off(write, write.switch)
    elif write.changes_type:
        pass  # the out-of-place form would give another dtype
    elif isinstance(site.node, ast.AugAssign):
        rewritten = _expanded(site, site.node)
    elif isinstance(site.node, ast.Call) and write.operation.endswith("_"):
        rewritten = _pure_method(site, site.node)
    statement = statement_of(site)
    places = dict.fromkeys([_before_loops(statement, variable.text), statement]) if variable else ()
    copies = [_copy_before(at, variable, more) for at in places for more in own_copies or [()] if variable]
    if rewritten is not None:
        yield from (rewritten, *keeping, *copies)
    else:
        yield from (*keeping, *copies) if any(own_copies) else (*copies, *keeping)


def guess(write: WriteSite) -> Fix | None:
    """The likeliest fix by syntax alone, for a write that only the probe saw. It is never marked safe."""
    fix = _likely_form(write)
    return fix and replace(fix, title=f"{fix.title} (check what else has the tensor)", safe=False, group="")


def _likely_form(write: WriteSite) -> Fix | None:
    site, variable = write.site, written_variable(write.site)
    if write.switch is not None:
        is_for_effect = isinstance(site.file.parents[site.node], ast.Expr)
        return _switch_off(write, write.switch) if write.has_flag and not is_for_effect else None
    if variable is None or not _is_used_later(statement_of(site), variable):
        return None  # the write must then be meant for an alias, which a copy would not update
    # `xs[k] += y` may become `xs[k] = xs[k] + y` if `xs` is a list. For a tensor, that still writes in place.
    if isinstance(site.node, ast.AugAssign) and (
        site.node.target is variable.node or write.variable_holds == "container"
    ):
        return _expanded(site, site.node)
    if isinstance(site.node, ast.Call) and receiver(site) == variable:
        return _pure_method(site, site.node)
    return _copy_before(statement_of(site), variable) if write.variable_holds == "tensor" else None


def _is_used_later(statement: Site, variable: Site) -> bool:
    if not isinstance(statement.node, ast.Expr | ast.AugAssign | ast.Assign | ast.AnnAssign):
        return True
    return any(
        is_same_expression(node, variable.node) and node.lineno > statement.span.end.line
        for node in own_nodes(statement.scope)
        if isinstance(node, ast.Name | ast.Attribute)
    )


def saving_copies(copies: Sequence[Copy]) -> Fix:
    """Clone what the operations save, so that the write can stay as it is."""
    names = list(dict.fromkeys(map(_named, copies)))
    title = f"Copy {' and '.join(names[:MAX_NAMED])}{' and more' * (len(names) > MAX_NAMED)} with `.clone()`"
    return _fix(title, *_clones(copies))


def _named(copy: Copy) -> str:
    """How a title names the copy. A long chain of calls is named by its last call."""
    name = callee_name(copy.site.node) if len(copy.site.text) > MAX_QUOTED else ""
    return f"the result of `{name}`" if name else copy.site.quoted(MAX_QUOTED)


def _clones(copies: Sequence[Copy]) -> tuple[rewrites.Edits, list[_Mark]]:
    edits: rewrites.Edits = ()
    marks = []
    for site, is_result in copies:
        edits += rewrites.suffixed(site, ".clone()")
        # Cloning a call's result is right for any caller. Cloning an operator's is not: a caller may pass
        # plain numbers.
        reached_by = "" if is_result and isinstance(site.node, ast.Call) else _depends_on_callers(site)
        marks.append(
            _Mark(edits[-1], edits[-1].text.index("clone"), "write" if is_result else "operand", reached_by)
        )
    return edits, marks


class _Mark(NamedTuple):
    """A `Replaced`, placed by its distance from the start of an edit's text."""

    edit: Edit
    offset: int
    kind: Literal["write", "operand"]
    reached_by: str


def _fix(title: str, edits: Sequence[Edit], marks: Sequence[_Mark]) -> Fix:
    starts = text_starts(edits)
    replaced = (
        Replaced(edit.span.path, starts[edit]._replace(column=starts[edit].column + offset), kind, reached_by)
        for edit, offset, kind, reached_by in marks
    )
    return Fix(title, tuple(edits), True, frozenset(replaced), _GROUP)


def _depends_on_callers(code: Site) -> str:
    """The enclosing function's name, if `code` depends on its parameters and it is called by name."""
    function = code.scope
    if not isinstance(function, ast.FunctionDef) or function.name in IMPLICIT_METHODS:
        return ""
    depends = not _from_callers(code.file, function).isdisjoint(_names(code.node))
    return function.name if depends and not function.name.startswith("__") else ""


@once_per_file
def _from_callers(file: SourceFile, function: ast.FunctionDef) -> set[str]:
    """The function's parameters, and the variables that are computed from them."""
    targets: dict[str, set[str]] = {}
    for node in statements(function):
        # A call is not followed: its type does not depend on the caller, and the audit checks its aliases.
        if (
            isinstance(node, ast.Assign | ast.AnnAssign)
            and node.value
            and not isinstance(node.value, ast.Call)
        ):
            for source in _names(node.value):
                targets.setdefault(source, set()).update(*map(_names, assigned(node)))
    names = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)} - {"self"}
    todo = list(names)
    while todo:
        todo += (new := targets.pop(todo.pop(), set()))
        names |= new
    return names


def _names(code: ast.AST) -> set[str]:
    return {node.id for node in ast.walk(code) if isinstance(node, ast.Name)}


def _switch_off(write: WriteSite, switch: Site) -> Fix:
    given = argument(switch, None, "inplace")
    if given is None and isinstance(switch.node, ast.Call) and switch.node.args:
        given = switch.at(switch.node.args[-1])
    edits: rewrites.Edits = ()
    if given is not None and getattr(given.node, "value", None) is True:
        edits = rewrites.drop_argument(switch, given.node) or (rewrites.replace(given, "False"),)
    # Code that did not run may call the layer too, so record the name that it is stored under.
    holder = next(iter(assigned(switch.statement)), None)
    is_layer = switch.node is not write.site.node
    name = getattr(holder, "attr", getattr(holder, "id", "")) if is_layer else _depends_on_callers(switch)
    if is_layer and isinstance(switch.statement, ast.Return):
        name = getattr(switch.scope, "name", "")
    replaced = Replaced(switch.file.path, switch.span.start, "switch", name)
    return Fix("Drop `inplace=True`", edits, True, frozenset({replaced}), _GROUP)


def _is_repeatable(node: ast.expr) -> bool:
    return not any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node))


def _expanded(site: Site, node: ast.AugAssign) -> Fix:
    """`x += y` becomes `x = x + y`."""
    target, value, symbol = site.at(node.target), site.at(node.value), _SYMBOLS.get(type(node.op))
    gap = site.file.text_between(target.span.end, value.span.start)
    if symbol is None or not _is_repeatable(node.target) or "\n" in target.text + gap.partition("=")[0]:
        return Fix("", ())
    line, column = target.span.end
    equals = Position(line, column + gap.index("=") + 1 + (gap.partition("=")[2][:1] == " "))
    edits = [rewrites.between(site, target.span.end, equals, f" = {target.text} {symbol} ")]
    is_product = isinstance(node.value, ast.BinOp) and isinstance(node.value.op, ast.Mult | ast.Div | ast.Pow)
    if not (isinstance(node.value, _BINDS_TIGHTLY) or "(" in gap or (symbol in "+-" and is_product)):
        edits = [Edit(edits[0].span, edits[0].text + "("), rewrites.after(value, ")")]
    title = f"Write it out of place: `{target.text} = {target.text} {symbol} …`"
    return _fix(title, edits, [_Mark(edits[0], len(" = "), "write", _depends_on_callers(site))])


def _is_for_effect(site: Site) -> bool:
    """Whether the result of the call, and of the in-place calls chained to it, is thrown away."""
    parents, node = site.file.parents, site.file.parents[site.node]
    while isinstance(node, ast.Attribute) and node.attr.endswith("_") and isinstance(parents[node], ast.Call):
        node = parents[parents[node]]
    return isinstance(node, ast.Expr)


def _pure_method(site: Site, node: ast.Call) -> Fix:
    """`x.mul_(2)` becomes `x.mul(2)`, and as a statement `x = x.mul(2)`."""
    name = node.func.attr[:-1] if isinstance(node.func, ast.Attribute) else ""
    owner = receiver(site)
    if owner is None or not is_operation(name) or name in ("normal", "uniform", "bernoulli", "fill", "copy"):
        return Fix("", ())
    end = site.at(node.func).span.end
    edits = [rewrites.between(site, Position(end.line, end.column - 1), end)]
    if _is_for_effect(site):
        if not isinstance(owner.node, ast.Name | ast.Attribute) or owner.span.start != site.span.start:
            return Fix("", ())
        if not _can_rebind(owner):
            return Fix("", ())
        edits.append(rewrites.before(site, f"{owner.text} = "))
    mark = _Mark(edits[0], -len(name), "write", _depends_on_callers(site))
    return _fix(f"Write it out of place: `.{name}(…)`", edits, [mark])


def _copyable_variable(write: WriteSite) -> Site | None:
    variable = written_variable(write.site)
    is_argument = isinstance(write.site.node, ast.Call) and (
        write.switch is not None or not callee_name(write.site.node).endswith("_")
    )
    if variable is None or is_argument or write.operation in ("step", "out=", "init"):
        return None
    return variable if isinstance(variable.node, ast.Name) else None


def _copy_before(statement: Site, variable: Site, copies: Sequence[Copy] = ()) -> Fix:
    code = f"{variable.text} = {variable.text}.clone()"
    if not _can_rebind(variable) or not (inserted := rewrites.line_before(statement, code)):
        return Fix("", ())
    mark = _Mark(inserted[0], inserted[0].text.rindex("clone"), "write", _depends_on_callers(variable))
    edits, marks = _clones(copies)
    return _fix(f"Write into a copy: `{code}`", inserted + edits, [mark, *marks])


def _can_rebind(variable: Site) -> bool:
    """False for a global or closure variable, which an assignment would turn into an unbound local."""
    scope, name = variable.scope, variable_name(variable)
    if not isinstance(variable.node, ast.Name) or not isinstance(scope, FunctionNode):
        return True
    is_parameter = any(getattr(node, "arg", None) == name for node in ast.iter_child_nodes(scope.args))
    is_assigned = any(
        isinstance(access.node, ast.Name) and isinstance(access.node.ctx, ast.Store)
        for access in accesses(variable)
        if not access.is_deferred
    )
    return is_parameter or is_assigned or not is_local(variable)


def _before_loops(statement: Site, name: str) -> Site:
    """The outermost loop around the statement in which `name` stays the same tensor."""
    place = statement
    for node in statement.file.ancestors(statement.node):
        if not isinstance(node, ast.For | ast.While):
            break
        if any(
            isinstance(n, ast.Name) and n.id == name and isinstance(n.ctx, ast.Store) for n in ast.walk(node)
        ):
            break
        place = statement.at(node)
    return place

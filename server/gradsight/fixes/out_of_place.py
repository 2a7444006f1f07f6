"""Fixes that take a write out of place. They only propose: analysing the result decides."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence
from dataclasses import replace

from gradsight.diagnostics.findings import Fix
from gradsight.diagnostics.writes import WriteSite, written_variable
from gradsight.fixes import rewrites
from gradsight.interp.core.expressions import OPERATORS
from gradsight.interp.state import Replaced
from gradsight.libraries.torch.facts import is_operation
from gradsight.libraries.torch.tensors import operation_of
from gradsight.syntax.files import Site, own_nodes
from gradsight.syntax.navigation import (
    argument,
    assigned_value,
    callee_name,
    is_same_expression,
    receiver,
    statement_of,
)
from gradsight.syntax.text import Edit, Position

_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%"}
_SYMBOLS |= {ast.FloorDiv: "//", ast.BitOr: "|", ast.BitAnd: "&", ast.BitXor: "^"}
_BINDS_TIGHTLY = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)
_GROUP = "out of place"


def fixes(write: WriteSite) -> Iterator[Fix]:
    """For a write that the analysis sees, all that may work. For another, one guess, which is unsafe."""
    if not write.is_analysed:
        if (guess := _guess(write)) is not None:
            yield replace(guess, safe=False, group="")
        return
    site = write.site
    if write.switch is not None and write.has_flag:
        yield _switch_off(write, write.switch)
    elif write.changes_type:
        pass  # the out-of-place form would give another dtype
    elif isinstance(site.node, ast.AugAssign):
        yield _expanded(site, site.node)
    elif isinstance(site.node, ast.Call) and write.operation.endswith("_"):
        yield _pure_method(site, site.node)
    if (target := _copyable_variable(write)) is not None:
        yield from _copies(statement_of(site), target.text, _copied_reads(write))


def _guess(write: WriteSite) -> Fix | None:
    """With no trial to choose, the form that the syntax calls for."""
    site, variable = write.site, written_variable(write.site)
    if write.switch is not None:
        is_for_effect = isinstance(site.file.parents[site.node], ast.Expr)
        return _switch_off(write, write.switch) if write.has_flag and not is_for_effect else None
    if variable is None or not _is_used_later(statement_of(site), variable):
        return None  # then the write is for the sake of some other name
    # In `levels[k] += x`, an item of a list can be replaced, and a slice of a tensor cannot.
    if isinstance(site.node, ast.AugAssign) and (
        site.node.target is variable.node or write.variable_holds == "container"
    ):
        return _expanded(site, site.node)
    if isinstance(site.node, ast.Call) and receiver(site) == variable:
        return _pure_method(site, site.node)
    return _copy_before(statement_of(site), variable.text) if write.variable_holds == "tensor" else None


def _is_used_later(statement: Site, variable: Site) -> bool:
    if not isinstance(statement.node, ast.Expr | ast.AugAssign | ast.Assign | ast.AnnAssign):
        return True
    return any(
        is_same_expression(node, variable.node) and node.lineno > statement.span.end.line
        for node in own_nodes(statement.scope)
        if isinstance(node, ast.Name | ast.Attribute)
    )


def saving_a_copy(write: WriteSite, saver: Site, saved: Sequence[Site]) -> Iterator[Fix]:
    """Let the operations save tensors of their own. Every write keeps its effect, so this is always safe."""
    edits = tuple(edit for site in saved for edit in rewrites.suffixed(site, ".clone()"))
    is_apart = write.is_analysed and saver.statement is not write.site.statement
    for reads in dict.fromkeys([(), _copied_reads(write) if is_apart else ()]):
        yield Fix(f"Copy {saved[0].quoted(30)} with `.clone()`", edits + reads, True, group=_GROUP)


def _switch_off(write: WriteSite, switch: Site) -> Fix:
    given = argument(switch, None, "inplace")
    if given is None and isinstance(switch.node, ast.Call) and switch.node.args:
        given = switch.at(switch.node.args[-1])
    edits: rewrites.Edits = ()
    if given is not None and getattr(given.node, "value", None) is True:
        edits = rewrites.drop_argument(switch, given.node) or (rewrites.replace(given, "False"),)
    # The same module may be called elsewhere for its effect alone.
    replaced = frozenset(
        Replaced(use.file.path, use.span.start, write.operation[:-1]) for use in write.switch_uses
    )
    return Fix("Drop `inplace=True`", edits, True, replaced, _GROUP)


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
    replaced = Replaced(site.file.path, Position(line, column + 3), operation_of(OPERATORS[type(node.op)]))
    title = f"Write it out of place: `{target.text} = {target.text} {symbol} …`"
    return Fix(title, tuple(edits), True, frozenset({replaced}), _GROUP)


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
    path, _, end = site.at(node.func).span
    edits = [rewrites.between(site, Position(end.line, end.column - 1), end)]
    start = site.span.start
    if _is_for_effect(site):
        if not isinstance(owner.node, ast.Name | ast.Attribute) or owner.span.start != start:
            return Fix("", ())
        edits.append(rewrites.before(site, f"{owner.text} = "))
        start = Position(start.line, start.column + len(owner.text) + 3)
    replaced = frozenset({Replaced(path, start, name)})
    return Fix(f"Write it out of place: `.{name}(…)`", tuple(edits), True, replaced, _GROUP)


def _copyable_variable(write: WriteSite) -> Site | None:
    variable = written_variable(write.site)
    is_argument = isinstance(write.site.node, ast.Call) and (
        write.switch is not None or not callee_name(write.site.node).endswith("_")
    )
    if variable is None or is_argument or write.operation in ("step", "out=", "init"):
        return None
    return variable if isinstance(variable.node, ast.Name) else None


def _copied_reads(write: WriteSite) -> rewrites.Edits:
    """`m[i] = f(m[i])` becomes `m[i] = f(m[i].clone())`, for an `f` that saves its input."""
    variable, value = _copyable_variable(write), assigned_value(statement_of(write.site))
    if variable is None or value is None or variable.node in ast.walk(value.node):
        return ()
    return tuple(rewrites.after(read, ".clone()") for read in _reads(value, variable.text))


def _copy_before(statement: Site, name: str) -> Fix:
    code = f"{name} = {name}.clone()"
    start = Position(statement.node.lineno, statement.span.start.column + len(name) + 3)
    replaced = frozenset({Replaced(statement.file.path, start, "clone")})
    return Fix(f"Write into a copy: `{code}`", rewrites.line_before(statement, code), True, replaced, _GROUP)


def _copies(statement: Site, name: str, read_edits: rewrites.Edits) -> Iterator[Fix]:
    """Read from a copy, write into a copy, or both."""
    yield Fix(f"Read from a copy of `{name}` with `.clone()`", read_edits, True, group=_GROUP)
    for place in dict.fromkeys([_before_loops(statement, name), statement]):
        copy = _copy_before(place, name)
        for more in dict.fromkeys([(), read_edits]) if copy.edits else ():
            yield replace(copy, edits=copy.edits + more)


def _reads(expression: Site, name: str) -> list[Site]:
    """The outermost `name[...]` or bare `name` in an expression."""
    found = []
    for node in ast.walk(expression.node):
        if isinstance(node, ast.Name) and node.id == name:
            outer: ast.expr = node
            while (
                isinstance(parent := expression.file.parents[outer], ast.Subscript) and parent.value is outer
            ):
                outer = parent
            if getattr(parent, "attr", "") not in ("shape", "size", "device", "dtype", "clone"):
                found.append(expression.at(outer))
    return found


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

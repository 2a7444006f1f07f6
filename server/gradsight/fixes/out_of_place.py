"""Fixes that take a write out of place. They only propose: analysing the result decides."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.findings import Fix
from gradsight.domain.events import Write
from gradsight.domain.trace import Trace
from gradsight.fixes import rewrites
from gradsight.interp.core.expressions import OPERATORS
from gradsight.interp.state import Replaced
from gradsight.libraries.torch.facts import is_operation
from gradsight.libraries.torch.tensors import operation_of
from gradsight.syntax.files import Site
from gradsight.syntax.text import Edit, Position

_SYMBOLS = {ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.Pow: "**", ast.Mod: "%"}
_SYMBOLS |= {ast.FloorDiv: "//", ast.BitOr: "|", ast.BitAnd: "&", ast.BitXor: "^"}
_BINDS_TIGHTLY = (ast.Name, ast.Attribute, ast.Call, ast.Subscript, ast.Constant)
GROUP = "out of place"


def write_site(trace: Trace, write: Write) -> Site:
    """What to underline: for a slice assignment its statement, and inside a Sequential the layer."""
    site = write.at.site
    if write.switch is not None and site in trace.container_calls:
        return write.switch
    return rewrites.statement_of(site) if isinstance(site.node, ast.Subscript) else site


def fixes(trace: Trace, write: Write) -> Iterator[Fix]:
    site = write.at.site
    if write.switch is not None and write.operation != "max_norm":
        yield _switch_off(trace, write, write.switch)
    elif write.changes_type:
        pass  # the out-of-place form would give another dtype
    elif isinstance(site.node, ast.AugAssign):
        yield expanded(site, site.node)
    elif isinstance(site.node, ast.Call) and write.operation.endswith("_"):
        yield pure_method(site, site.node)
    if (target := _written_variable(write)) is not None:
        yield from _copies(rewrites.statement_of(site), target.text, copied_reads(write))


def _switch_off(trace: Trace, write: Write, switch: Site) -> Fix:
    given = rewrites.argument(switch, None, "inplace")
    if given is None and isinstance(switch.node, ast.Call) and switch.node.args:
        given = switch.at(switch.node.args[-1])
    edits: rewrites.Edits = ()
    if given is not None and getattr(given.node, "value", None) is True:
        edits = rewrites.drop_argument(switch, given.node) or (rewrites.replace(given, "False"),)
    # The same module may be called elsewhere for its effect alone.
    uses = {write.at.site} | {other.at.site for other in trace.all(Write) if other.switch == switch}
    replaced = frozenset(Replaced(use.file.path, use.span.start, write.operation[:-1]) for use in uses)
    return Fix("Drop `inplace=True`", edits, True, replaced, GROUP)


def _is_repeatable(node: ast.expr) -> bool:
    return not any(isinstance(part, ast.Call | ast.NamedExpr) for part in ast.walk(node))


def expanded(site: Site, node: ast.AugAssign) -> Fix:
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
    return Fix(title, tuple(edits), True, frozenset({replaced}), GROUP)


def _is_for_effect(site: Site) -> bool:
    """Whether the result of the call, and of the in-place calls chained to it, is thrown away."""
    parents, node = site.file.parents, site.file.parents[site.node]
    while isinstance(node, ast.Attribute) and node.attr.endswith("_") and isinstance(parents[node], ast.Call):
        node = parents[parents[node]]
    return isinstance(node, ast.Expr)


def pure_method(site: Site, node: ast.Call) -> Fix:
    """`x.mul_(2)` becomes `x.mul(2)`, and as a statement `x = x.mul(2)`."""
    name = node.func.attr[:-1] if isinstance(node.func, ast.Attribute) else ""
    owner = rewrites.receiver(site)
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
    return Fix(f"Write it out of place: `.{name}(…)`", tuple(edits), True, replaced, GROUP)


def _written_variable(write: Write) -> Site | None:
    site = write.at.site
    node: ast.AST | None = site.node
    if isinstance(node, ast.AugAssign):
        node = node.target
    elif isinstance(node, ast.Call):
        node = node.func.value if isinstance(node.func, ast.Attribute) and write.switch is None else None
    while isinstance(node, ast.Subscript):
        node = node.value
    is_variable = isinstance(node, ast.Name) and write.operation not in ("step", "out=", "init")
    return site.at(node) if isinstance(node, ast.Name) and is_variable else None


def copied_reads(write: Write) -> rewrites.Edits:
    """`m[i] = f(m[i])` becomes `m[i] = f(m[i].clone())`, for an `f` that saves its input."""
    variable, node = _written_variable(write), write.at.site.statement
    if (
        variable is None
        or not isinstance(node, ast.Assign | ast.AugAssign)
        or variable.node in ast.walk(node.value)
    ):
        return ()
    return tuple(rewrites.after(read, ".clone()") for read in _reads(variable.at(node.value), variable.text))


def _copies(statement: Site, name: str, read_edits: rewrites.Edits) -> Iterator[Fix]:
    """Read from a copy, write into a copy, or both."""
    yield Fix(f"Read from a copy of `{name}` with `.clone()`", read_edits, True, group=GROUP)
    for place in dict.fromkeys([_before_loops(statement, name), statement]):
        copy = rewrites.line_before(place, f"{name} = {name}.clone()")
        start = Position(place.node.lineno, place.span.start.column + len(name) + 3)
        replaced = frozenset({Replaced(place.file.path, start, "clone")})
        for more in dict.fromkeys([(), read_edits]) if copy else ():
            yield Fix(f"Write into a copy: `{name} = {name}.clone()`", copy + more, True, replaced, GROUP)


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

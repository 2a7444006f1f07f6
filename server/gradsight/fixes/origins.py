"""Which variables carry a part of the graph into a loss.

A node of the tape knows its operation, but not the variables that took its result to the loss. These are
found by going from the loss through the assignments that it reads.
"""

from __future__ import annotations

import ast
from collections.abc import Collection, Iterable, Iterator
from functools import cached_property
from typing import NamedTuple, cast

from gradsight.domain.events import Backward
from gradsight.domain.tensors import Node
from gradsight.fixes import flows
from gradsight.syntax import variables
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.navigation import assigned_value, callee_name, shares_block
from gradsight.syntax.per_file import once_per_file

MAX_CHOICES = 5
MAX_READS = 200  # reads that are followed from one loss
# A variable's name, followed by the statements that may have given it its value.
Origin = tuple[ast.AST | str, ...]


def variables_in(code: Site) -> Iterator[Site]:
    """The names and attributes whose graphs, if they have any, go into `code`."""
    todo: list[ast.AST] = [code.node]
    while todo:
        node = todo.pop()
        if isinstance(node, ast.expr) and flows.has_no_history(code.at(node)):
            continue
        if isinstance(node, ast.Call):
            is_method = isinstance(node.func, ast.Attribute) and not flows.is_plain_call(code.at(node))
            todo += [*node.args, *node.keywords]
            todo += [node.func.value] if is_method and isinstance(node.func, ast.Attribute) else []
            todo += [] if isinstance(node.func, ast.Name | ast.Attribute) else [node.func]
        elif isinstance(node, ast.Name | ast.Attribute):
            if flows.is_read(code.at(node)):
                yield code.at(node)
            todo += [node.value] if isinstance(node, ast.Attribute) else []
        else:
            todo += ast.iter_child_nodes(node)


class _History(NamedTuple):
    """The uses of a variable in its own scope, in the order of evaluation."""

    earlier_writes: dict[ast.AST, int]  # how many come before each use
    writes: list[Site]

    @classmethod
    def of(cls, uses: Iterable[Site]) -> _History:
        history = cls({}, [])
        for use in uses:
            history.earlier_writes[use.node] = len(history.writes)
            parent = use.file.parents[use.node]
            is_item = isinstance(parent, ast.Subscript) and isinstance(parent.ctx, ast.Store)
            is_added = isinstance(parent, ast.Attribute) and parent.attr in ("append", "extend")
            if not flows.is_read(use) or is_item or is_added:
                history.writes.append(use)
        return history


@once_per_file
def _name_history(file: SourceFile, scope: ast.AST, name: str) -> _History:
    accesses = variables.accesses_in(file, scope, name)
    return _History.of(Site(file, access.node) for access in accesses if not access.is_deferred)


@once_per_file
def _attribute_histories(file: SourceFile, name: str) -> dict[ast.AST, _History]:
    """For each use of an attribute of this name, the history of that attribute of the same owner."""
    groups: dict[tuple[ast.AST, str], list[Site]] = {}
    for use in flows.attributes_named(name, [file]):
        groups.setdefault((use.scope, ast.dump(cast(ast.Attribute, use.node).value)), []).append(use)
    found: dict[ast.AST, _History] = {}
    for uses in groups.values():
        uses.sort(key=lambda use: (use.at(use.statement).span, not flows.is_read(use)))
        history = _History.of(uses)
        found.update(dict.fromkeys(history.earlier_writes, history))
    return found


def definitions(variable: Site) -> list[Site]:
    """The earlier statements of its scope that may have given it its value, the latest first."""
    file, node = variable
    if isinstance(node, ast.Name):
        history = _name_history(file, variable.scope, node.id)
    elif isinstance(node, ast.Attribute):
        history = _attribute_histories(file, node.attr)[node]
    else:
        return []
    found = []
    for index in reversed(range(history.earlier_writes.get(node, 0))):
        use = history.writes[index]
        found.append(statement := use.at(use.statement))
        replaces = not flows.is_read(use) and not isinstance(statement.node, ast.AugAssign)
        if replaces and shares_block(statement, file.ancestors(node)):
            break
    return found


def _inputs(statement: Site) -> Iterator[Site]:
    node = statement.node
    value = node.iter if isinstance(node, ast.For) else node.value if isinstance(node, ast.Expr) else None
    code = statement.at(value) if value else assigned_value(statement)
    if code is not None and not flows.is_without_grad(statement):
        yield from variables_in(code)


def reads_behind(starts: Iterable[Site], ends: Collection[Origin] = ()) -> dict[Site, Origin]:
    """Each read of a variable on the way to `starts`. What lies behind one of `ends` is left out."""
    found: dict[Site, Origin] = {}
    todo = [variable for start in starts for variable in variables_in(start)]
    while todo and len(found) < MAX_READS:
        if (variable := todo.pop()) not in found:
            statements = definitions(variable)
            name = getattr(variable.node, "id", "") or f".{getattr(variable.node, 'attr', '')}"
            found[variable] = (name, *(statement.node for statement in statements))
            if not statements and isinstance(variable.node, ast.Name):
                found[variable] = (name, variable.scope if flows.is_parameter(variable) else "")
            if found[variable] not in ends:
                todo += [each for statement in statements for each in _inputs(statement)]
    return found


def _code_of(backward: Backward, other: Backward) -> list[Site]:
    """The calls and operations that only `backward` has, from which to trace its loss back."""
    calls = [*backward.at.callers, backward.at.site]
    others = {*other.at.callers, other.at.site, *(node.site for node in other.reached)}
    borders = [
        node.site
        for node in backward.reached
        if node not in other.reached and any(p.edges and p in other.reached for _, p in node.edges)
    ]
    scopes = {node.site.scope for node in backward.reached if node not in other.reached}
    shared_scopes = {call.scope for call in calls} | (scopes - {site.scope for site in others})
    return [site for site in (*calls, *borders) if site not in others and site.scope in shared_scopes]


def shared_reads(backward: Backward, other: Backward, shared: Collection[Node]) -> list[tuple[Site, ...]]:
    """Alternative sets of reads to detach, the likeliest first.

    Each is a read that only `backward` depends on, of a variable that both losses use.
    """
    theirs = reads_behind([*_code_of(other, backward), other.at.site])
    files = flows.files_of(backward.at.entry)
    common = {_as_seen_elsewhere(read, origin) for read, origin in theirs.items()} | set(theirs.values())
    makers = Makers(shared, files)
    groups: dict[Origin, list[Site]] = {}
    own = reads_behind(_code_of(backward, other), common)
    for read, origin in own.items():
        is_owner = isinstance(read.file.parents[read.node], ast.Attribute) and flows.is_parameter(read)
        if origin in common and read not in theirs and not is_owner and _may_carry(read, makers, files):
            groups.setdefault(origin, []).append(read)
    choices = sorted(groups.values(), key=lambda reads: (flows.is_parameter(reads[0]), reads[0].span))
    made = [reads for reads in choices if not flows.is_parameter(reads[0])]
    together = [[read for reads in some for read in reads] for some in (made, choices)]
    handed = [
        read
        for read, origin in own.items()
        if origin not in common and _is_handed_on(read, backward, other, makers)
    ]
    found = (
        sorted(map(part_taken, reads), key=lambda read: read.span)
        for reads in [*choices[:MAX_CHOICES], *together, handed]
    )
    return list(dict.fromkeys(tuple(reads) for reads in found if reads))


def part_taken(read: Site) -> Site:
    """`out["image"]` or `out.image` for `out`, which may be no tensor itself."""
    parents = read.file.parents
    while (
        isinstance(parent := parents[read.node], ast.Subscript | ast.Attribute) and parent.value is read.node
    ):
        if getattr(parents[parent], "func", None) is parent:
            break
        read = read.at(parent)
    return read


def _is_handed_on(read: Site, backward: Backward, other: Backward, makers: Makers) -> bool:
    """Whether the function that makes the shared value runs `backward` on it, then returns it for `other`."""
    way, statements = [*backward.at.callers, backward.at.site], definitions(read)
    depth = next((index for index, call in enumerate(way) if call.scope is read.scope), 0)
    value = assigned_value(statements[0]) if depth and len(statements) == 1 else None
    if value is None or not makers.run_in(statements[0]):
        return False
    if any(makers.run_in(each) for behind in reads_behind([value]) for each in definitions(behind)):
        return False  # the value may be computed from the shared part, and not be it
    flow = flows.Flow([value], backward.at.callers[:depth], [read.file])
    calls = [call for call in (*other.at.callers, other.at.site) if call not in way]
    return any(node in flow.reached for call in calls for node in ast.walk(call.node))


def _as_seen_elsewhere(read: Site, origin: Origin) -> Origin:
    """Across methods, an attribute is identified by its name alone."""
    return origin[:1] if isinstance(read.node, ast.Attribute) else origin


def _may_carry(read: Site, makers: Makers, files: Collection[SourceFile]) -> bool:
    if definitions(read):
        statements = [each for behind in reads_behind([read]) for each in definitions(behind)]
        is_passed = any(flows.is_parameter(behind) for behind in reads_behind([read]))
        return is_passed or any(map(makers.run_in, statements))
    if not isinstance(read.node, ast.Attribute):
        return True
    # An attribute that is set for each loss anew is not shared, though both read it.
    stores = [use for use in flows.attributes_named(read.node.attr, files) if not flows.is_read(use)]
    setters = {getattr(use.scope, "name", "") for use in stores if makers.run_in(use.at(use.statement))}
    calls = [call for name in setters for call in flows.find(ast.Call, name, files)]
    return len(setters) == 1 and (len(calls) < 2 or setters == {"forward"})


class Makers:
    """Finds the statements that may have made `nodes`, directly or through the functions that they call."""

    def __init__(self, nodes: Iterable[Node], files: Iterable[SourceFile]) -> None:
        sites = {node.site for node in nodes}
        self._operations = {site.node for site in sites}
        self._files = {*files, *(site.file for site in sites)}
        self._names: set[str] = set()
        todo = [name for site in sites for name in _called_as(site)]
        while todo:
            if (name := todo.pop()) and name not in self._names:
                self._names.add(name)
                todo += (getattr(call.scope, "name", "") for call in flows.find(ast.Call, name, self._files))

    @cached_property
    def _declared(self) -> set[str]:
        nodes = (node for file in self._files for node in file.outline.parents)
        return {node.name for node in nodes if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)}

    def run_in(self, statement: Site) -> bool:
        return any(
            node in self._operations or (isinstance(node, ast.Call) and self._makes(statement.at(node)))
            for node in ast.walk(statement.node)
        )

    def _makes(self, call: Site) -> bool:
        name, outline = callee_name(call.node), call.file.outline
        if flows.is_plain_call(call):
            return False
        if name in self._names or self._names.isdisjoint(("forward", "__call__")):
            return name in self._names
        return not (name in outline.declarations or name in outline.imports or name in self._declared)


def _called_as(site: Site) -> list[str]:
    name, owner = getattr(site.scope, "name", ""), site.file.parents.get(site.scope)
    is_constructor = name == "__init__" and isinstance(owner, ast.ClassDef)
    return [getattr(owner, "name", "")] if is_constructor else [name] if name else []

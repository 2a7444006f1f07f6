"""Fixes for a value that has a graph, and is computed once for all passes of a loop."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from gradsight.diagnostics.assignments import name_of
from gradsight.diagnostics.findings import Fix
from gradsight.domain.events import Backward
from gradsight.domain.trace import LoopPass
from gradsight.fixes import blocks, derivatives, flows, origins, rewrites
from gradsight.fixes.sharing import Sharing
from gradsight.syntax import variables
from gradsight.syntax.files import FunctionNode, Site, SourceFile, own_nodes
from gradsight.syntax.navigation import (
    assigned_value,
    callee_name,
    is_same_expression,
    operands,
    shares_block,
    siblings,
)
from gradsight.syntax.per_file import once_per_file, own_nodes_in
from gradsight.syntax.text import Edit, Position

MAX_STATEMENTS = 100  # statements before the loop that are examined
_MUTATORS = ("append", "extend", "insert", "pop", "update", "clear")
_DRAWS = frozenset(
    "rand randn randint randperm rand_like randn_like normal sample rsample multinomial next".split()
)


class Hoisted(NamedTuple):
    statements: tuple[Site, ...]  # those that make the graph, in order
    body: Site  # the loop, or the function that each pass calls, which should run them
    makes_leaf: bool  # they also create a trained tensor, so they must run only once
    differentiated: tuple[Site, ...]  # the statements that `autograd.grad` goes through


def hoisted(sharing: Sharing) -> list[Hoisted]:
    files = flows.files_of(sharing.entry)
    makers = origins.Makers(sharing.nodes, files)
    creators = {leaf.site.node for leaf in sharing.leaves}
    leaf_makers = origins.Makers([leaf.node for leaf in sharing.leaves if leaf.node], files)
    backwards = filter(derivatives.is_derivative, sharing.entry.all(Backward))
    passed = origins.Makers(
        (node for each in backwards for node in sharing.nodes & each.reached.keys()), files
    )
    found = []
    for body in (*_loops(sharing.later.at.loop), *_functions(sharing)):
        if statements := _stale(body, makers):
            makes_leaf = any(not creators.isdisjoint(ast.walk(each.node)) for each in statements)
            makes_leaf = makes_leaf or any(map(leaf_makers.run_in, statements))
            found.append(Hoisted(statements, body, makes_leaf, tuple(filter(passed.run_in, statements))))
    return found


def _loops(loop: LoopPass | None) -> Iterator[Site]:
    """The innermost running loop of each function."""
    scopes = set()
    while loop is not None:
        site = loop.loop
        if isinstance(site.node, ast.For | ast.While) and site.scope not in scopes:
            scopes.add(site.scope)
            yield site
        loop = loop.outer


def _functions(sharing: Sharing) -> Iterator[Site]:
    """The functions that use a shared node or run the backward."""
    fresh = (node for node in sharing.later.reached if node not in sharing.nodes)
    sites = [node.site for node in fresh if any(parent in sharing.nodes for _, parent in node.edges)]
    for file, function in dict.fromkeys((site.file, site.scope) for site in (*sites, sharing.later.at.site)):
        if isinstance(function, ast.FunctionDef):
            yield Site(file, function)


def _function(body: Site) -> ast.AST:
    return body.node if isinstance(body.node, FunctionNode) else body.scope


def _definitions(read: Site, body: Site) -> list[Site]:
    """The assignments to `read` outside `body`, including those in the enclosing scope or in `__init__`."""
    found = origins.definitions(read)
    if not found and read.scope is _function(body) and not flows.is_parameter(read):
        if isinstance(read.node, ast.Attribute):
            uses = [use for use in _mentions(read) if _is_in_constructor(use)]
        elif isinstance(function := read.scope, ast.FunctionDef):
            uses = _stores(read.file, read.at(function).scope).get(name_of(read.node), [])
        else:
            uses = []
        found = [use.at(use.statement) for use in uses if not flows.is_read(use)]
    return [each for each in found if body.node not in (each.node, *each.file.ancestors(each.node))]


@once_per_file
def _stores(file: SourceFile, scope: ast.AST) -> dict[str, list[Site]]:
    found: dict[str, list[Site]] = {}
    for node in own_nodes_in(file, scope, ast.Name):
        if not isinstance(node.ctx, ast.Load):
            found.setdefault(node.id, []).append(Site(file, node))
    return found


@once_per_file
def _assignments_behind(file: SourceFile, body: Site) -> dict[Site, list[Site]]:
    """The assignments outside `body` that it depends on, each with those that it reads. Empty if too many."""
    parts = body.node.body if isinstance(body.node, ast.For | ast.While) else [body.node]
    reads = (read for part in parts for read in origins.variables_in(Site(file, part)))
    behind: dict[Site, list[Site]] = {}
    todo = [statement for read in reads for statement in _definitions(read, body)]
    while todo and len(behind) < MAX_STATEMENTS:
        value = assigned_value(statement := todo.pop())
        if (
            statement in behind
            or not value
            or flows.has_no_history(value)
            or flows.is_without_grad(statement)
        ):
            continue
        inputs = list(origins.variables_in(value))
        inputs += [statement.at(statement.node.target)] if isinstance(statement.node, ast.AugAssign) else []
        behind[statement] = [each for read in inputs for each in _definitions(read, body)]
        todo += behind[statement]
    return {} if todo else behind


def _stale(body: Site, makers: origins.Makers) -> tuple[Site, ...]:
    """The assignments outside `body` that make the shared nodes, or pass them on to its reads."""
    behind, stale = _assignments_behind(body.file, body), list[Site]()
    for statement in sorted(behind, key=lambda each: each.span):
        if any(each in stale for each in behind[statement]) or (
            makers.run_in(statement) and _gives_data(statement)
        ):
            stale.append(statement)
    return tuple(stale) if len({each.scope for each in stale}) == 1 else ()


def _gives_data(statement: Site) -> bool:
    """False if the statement assigns a model or an optimizer, as a later `x()` or `x.step()` shows."""
    for use in (use for target in _targets(statement) for use in _mentions(target)):
        parent = use.file.parents[use.node]
        if getattr(parent, "func", None) is use.node:
            return False
        if getattr(parent, "attr", "") in ("parameters", "step", "zero_grad", "train", "eval"):
            return False
    return True


def _variables(statement: Site) -> list[Site]:
    """The names and attributes in the statement, without the variables of its comprehensions."""
    parts = list(ast.walk(statement.node))
    clauses = (node for node in parts if isinstance(node, ast.comprehension))
    inner = {name_of(part) for clause in clauses for part in ast.walk(clause.target)} - {""}
    names = (node for node in parts if isinstance(node, ast.Name | ast.Attribute))
    return [statement.at(node) for node in names if name_of(node) not in inner]


def _targets(statement: Site) -> list[Site]:
    return [each for each in _variables(statement) if not flows.is_read(each)]


def _mentions(variable: Site) -> list[Site]:
    if isinstance(variable.node, ast.Attribute):
        same = flows.attributes_named(variable.node.attr, [variable.file])
        owner = next((n for n in variable.file.ancestors(variable.node) if isinstance(n, ast.ClassDef)), None)
        return [
            use
            for use in same
            if flows.is_read(use) or owner is None or owner in use.file.ancestors(use.node)
        ]
    return [variable.at(access.node) for access in variables.accesses(variable)]


def _is_in(code: Site, blocks: Iterable[Site]) -> bool:
    return not {block.node for block in blocks}.isdisjoint(code.file.ancestors(code.node))


def _is_changed_at(use: Site) -> bool:
    """Whether this use changes the variable. A weight update does not count: each pass is meant to see it."""
    parent = use.file.parents[use.node]
    if flows.is_without_grad(use) and not isinstance(parent, ast.Assign):
        return False
    if isinstance(parent, ast.Attribute):
        return parent.attr in _MUTATORS or (parent.attr.endswith("_") and parent.attr != "requires_grad_")
    is_item = isinstance(parent, ast.Subscript) and parent.value is use.node
    return not flows.is_read(use) or (is_item and not isinstance(getattr(parent, "ctx", None), ast.Load))


def draws(code: Site) -> bool:
    """Whether the code gives different values each time, as `randn` or `next` does."""
    return any(callee_name(node) in _DRAWS for node in ast.walk(code.node))


def _can_run_again(value: Hoisted) -> bool:
    """Whether the statements would compute the same in `body`, apart from the updated weights."""
    statements, body = value.statements, value.body
    around = {body.node, *body.file.ancestors(body.node)}
    made: list[Site] = []
    for statement in statements:
        block = siblings(statement)
        always_runs = block is getattr(statement.scope, "body", None) or shares_block(statement, around)
        if not always_runs or draws(statement):
            return False
        for variable in _variables(statement):
            changes = [use for use in _mentions(variable) if _is_changed_at(use)]
            if any(_comes_between(use, statement, body) and not _is_in(use, statements) for use in changes):
                return False
            if variable.node in _loop_variables(statement):
                made.append(variable)
            is_input = flows.is_read(variable) or isinstance(variable.statement, ast.AugAssign)
            if is_input and not any(is_same_expression(variable.node, each.node) for each in made):
                if any(_is_in(use, statements) for use in changes) or not _is_visible(variable, body):
                    return False
        made += _targets(statement)
    return bool(made) and not value.makes_leaf


def _loop_variables(statement: Site) -> list[ast.AST]:
    return list(ast.walk(statement.node.target)) if isinstance(statement.node, ast.For) else []


def _with_whole_loops(value: Hoisted) -> Hoisted:
    """Extend the statements, so that a total moves with its start value and the loop that adds it up."""
    around, found = set(value.body.file.ancestors(value.body.node)), set[Site]()
    for statement in value.statements:
        loop = statement.file.parents[statement.node]
        if isinstance(loop, ast.If):
            loop = statement.file.parents[loop]
        if isinstance(loop, ast.For) and loop not in around and _only_assigns(loop):
            starts = (each for target in _targets(statement) for each in origins.definitions(target))
            found |= {
                statement.at(loop),
                *(each for each in starts if each.node in siblings(statement.at(loop))),
            }
        else:
            found.add(statement)
    return value._replace(statements=tuple(sorted(found, key=lambda each: each.span)))


def _only_assigns(loop: ast.For) -> bool:
    statements = (node for node in ast.walk(loop) if isinstance(node, ast.stmt) and node is not loop)
    return all(isinstance(node, ast.Assign | ast.AugAssign | ast.If) for node in statements)


def _comes_between(use: Site, statement: Site, body: Site) -> bool:
    """Whether it may run after `statement`, and before the last run of `body`."""
    if use.scope is not statement.scope:
        return not _is_in_constructor(use)
    return statement.span < use.span and (body.scope is not use.scope or use.span.start < body.span.end)


def _is_in_constructor(code: Site) -> bool:
    return getattr(code.scope, "name", "") == "__init__"


def _is_visible(variable: Site, body: Site) -> bool:
    """Whether the name means the same in `body`. A method cannot see the locals of `__init__`."""
    function, name = _function(body), name_of(variable.node)
    if function is variable.scope or not name or not isinstance(function, FunctionNode):
        return True
    if flows.is_receiver(variable):
        return [first.arg for first in function.args.args[:1]] == [name]
    is_bound = flows.is_parameter(variable) or not all(map(flows.is_read, _mentions(variable)))
    return name not in _locals(function) and (not is_bound or variable.scope in body.file.ancestors(function))


def _locals(function: ast.AST) -> set[str]:
    parts = list(own_nodes(function))
    names = {node.id for node in parts if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load)}
    return names | {node.arg for node in parts if isinstance(node, ast.arg)}


def reads_of(value: Hoisted) -> tuple[Site, ...]:
    """Where the loop or function reads the values that the statements assign."""
    targets = (target for statement in value.statements for target in _targets(statement))
    mentions = {use for target in targets for use in _mentions(target)}
    reads = (origins.part_taken(read) for read in origins.variables_in(value.body) if read in mentions)
    return tuple(sorted(reads, key=lambda read: read.span))


def has_own_input(value: Hoisted) -> bool:
    """Whether the value is computed from data that the loop does not read."""
    made = [target for statement in value.statements for target in _targets(statement)]
    reads = [read for statement in value.statements for read in origins.variables_in(statement)]
    inputs = [read for read in reads if not blocks.mentions(read.node, made)]
    return bool(inputs) and not blocks.mentions(value.body.node, inputs)


def moved_in(value: Hoisted) -> Fix | None:
    value = _with_whole_loops(value)
    statements, body = value.statements, value.body
    if not _can_run_again(value):
        return None
    targets = [t for each in statements for t in _targets(each) if t.node not in _loop_variables(each)]
    uses = [use for target in targets for use in _mentions(target) if not _is_in(use, statements)]
    block = [body.at(node) for node in getattr(body.node, "body", ())]
    outside = [use for use in uses if not _is_in(use, block)]
    if statements[0].scope is _function(body):
        # Uses after the loop see the last pass's value, so only other uses need the original statements.
        is_needed = any(use.scope is not body.scope or use.span < block[0].span for use in outside)
    elif any(name_of(target.node) in _locals(_function(body)) for target in targets):
        return None
    elif _function(body) is not body.node and any(
        use.scope is body.scope and name_of(use.node) for use in outside
    ):
        return None  # the name would become a local variable, which has no value there yet
    else:
        is_needed = bool(outside)
    if notebook := body.file.notebook:
        is_needed |= notebook.cell_at(statements[0].node.lineno) is not notebook.cell_at(body.node.lineno)
    if len(siblings(statements[0])) <= len(statements):
        is_needed = True  # a block cannot be empty
    anchor = next((each for each in block if any(_is_in(use, [each]) for use in uses)), block[0])
    indent, newline = rewrites.indent_of(anchor), body.file.newline
    if indent is None or not all(map(_is_whole_lines, statements)):
        return None
    edits, lines = list[Edit](), list[str]()
    for statement in statements:
        start, end, old = _first_line(statement), statement.span.end.line, rewrites.indent_of(statement) or ""
        lines += [line and indent + line.removeprefix(old) for line in body.file.lines[start - 1 : end]]
        edits += [] if is_needed else [rewrites.between(statement, Position(start, 1), Position(end + 1, 1))]
    place = Position(_first_line(anchor), 1)
    edits.append(rewrites.between(anchor, place, place, newline.join([*lines, ""])))
    where = f"`{body.node.name}`" if isinstance(body.node, ast.FunctionDef) else "the loop"
    name = targets[-1].quoted(30)
    title = f"Compute {name} again in {where}" if is_needed else f"Move {name} into {where}"
    return Fix(title, tuple(edits), group="move")


def _is_whole_lines(statement: Site) -> bool:
    is_last = statement.span.end.line == len(statement.file.lines)
    return rewrites.indent_of(statement) is not None and not is_last and not blocks.has_long_string(statement)


def _first_line(statement: Site) -> int:
    """The statement's first line, including any comment right above it."""
    block, line, lines = siblings(statement), statement.node.lineno, statement.file.lines
    index = block.index(statement.statement)
    limit = block[index - 1].end_lineno or line if index else 1
    comment = f"{rewrites.indent_of(statement)}#"
    while line - 1 > limit and lines[line - 2].startswith(comment) and not lines[line - 2].startswith("# %%"):
        line -= 1
    return line


def detached(value: Hoisted, is_trained: bool) -> Fix | None:
    """Add `.detach()` to each of the statements whose variable the loop reads."""
    edits: list[Edit] = []
    names: list[str] = []
    leaves: list[str] = []
    for statement in value.statements:
        targets, code = _targets(statement), assigned_value(statement)
        if any(_is_in(use, [value.body]) for target in targets for use in _mentions(target)):
            if len(targets) != 1 or code is None or isinstance(statement.node, ast.AugAssign):
                return None
            if statement in value.differentiated:
                # The variable can become the leaf only if these statements also create the original one.
                if not value.makes_leaf or value.differentiated != value.statements[:1]:
                    return None
                edits += rewrites.suffixed(code, ".detach().requires_grad_()")
                leaves.append(targets[0].quoted(30))
                continue
            edits += (edit for item in _items(code) for edit in rewrites.suffixed(item, ".detach()"))
            names.append(targets[0].quoted(30))
    title = f"Treat {' and '.join(dict.fromkeys(names))} as a constant: `.detach()`"
    if leaves:
        title = f"Make {leaves[0]} a leaf: `.detach().requires_grad_()`" + (f". {title}" if names else "")
    check = " (check that it is meant as a fixed target)" if is_trained else ""
    return Fix(title + check, tuple(edits), group="detach")


def _items(code: Site) -> list[Site]:
    """The tensors of a container that is written out, or else the value itself."""
    node = code.node
    if isinstance(node, ast.ListComp | ast.DictComp):
        return [code.at(node.value if isinstance(node, ast.DictComp) else node.elt)]
    return operands(code) if isinstance(node, ast.Tuple | ast.List | ast.Dict) else [code]

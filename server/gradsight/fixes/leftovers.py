"""Fixes for a list or a cache that hands one step's graph to the next."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from typing import NamedTuple

from gradsight.diagnostics.findings import Fix
from gradsight.domain.events import Append
from gradsight.fixes import blocks, flows, hoists, origins, rewrites
from gradsight.fixes.sharing import Sharing
from gradsight.syntax import variables
from gradsight.syntax.files import Site, SourceFile, own_nodes
from gradsight.syntax.navigation import (
    argument,
    assigned,
    callee_name,
    is_same_expression,
    receiver,
    siblings,
    statement_of,
)


class Leftovers(NamedTuple):
    lists: tuple[Site, ...]  # where the loss reads each list
    update: Site  # the backward, or the call that leads to it, in the same function
    kept: tuple[Site, ...]  # what is appended, if the lists look like a memory of earlier steps
    may_be_emptied: bool  # each step fills them before it reads them


def growing_lists(sharing: Sharing) -> Leftovers | None:
    """The lists that hold earlier steps' graphs, and any other growing lists that the same loss reads."""
    appends = sharing.entry.all(Append)
    old = dict.fromkeys(event.at.site for event in appends if event.value.node in sharing.nodes)
    holders = {_identity(owner) for site in old if (owner := receiver(site))}
    if not holders:
        return None
    new = sharing.later.reached.keys() - sharing.nodes
    fresh = [event for event in appends if event.at.site in old and event.value.node in new]
    files, at = flows.files_of(sharing.entry), sharing.later.at
    growing, cleared = (
        {_identity(owner) for call in flows.attributes_named(method, files) if (owner := _owner(call))}
        for method in ("append", "clear")
    )
    for update in (*at.callers, at.site):
        reads = sorted(origins.reads_behind([update]), key=lambda read: read.span)
        found = {_identity(read): read for read in reads if _identity(read) in growing - cleared}
        if holders <= found.keys():
            lists = tuple(read for read in found.values() if not _is_renewed(read, files))
            is_sampled = any(_is_sampled(read) for read in reads if _identity(read) in holders)
            # A list that gains one item per step is a history, so detach the item rather than empty the list.
            is_single = len(fresh) == 1 and fresh[0].at.loop is at.loop and not fresh[0].value.loss
            kept = (argument(site, 0) for site in old if is_sampled or is_single or not fresh)
            return Leftovers(lists, update, tuple(filter(None, kept)), bool(fresh) and not is_sampled)
    return None


def _is_sampled(read: Site) -> bool:
    parent = read.file.parents[read.node]
    is_sliced = isinstance(parent, ast.Subscript) and isinstance(parent.slice, ast.Slice)
    is_recent = is_sliced and isinstance(getattr(getattr(parent, "slice", None), "lower", None), ast.UnaryOp)
    return is_recent or callee_name(parent) in ("sample", "choice", "choices")


def _owner(method: Site) -> Site | None:
    return method.at(method.node.value) if isinstance(method.node, ast.Attribute) else None


def _identity(code: Site) -> tuple[ast.AST | None, str]:
    if isinstance(code.node, ast.Name):
        is_local = flows.is_parameter(code) or any(not use.reads for use in variables.accesses(code))
        return code.scope if is_local else code.file.tree, code.node.id
    return None, getattr(code.node, "attr", "")


def _is_renewed(read: Site, files: Sequence[SourceFile]) -> bool:
    if isinstance(read.node, ast.Attribute):
        return sum(not flows.is_read(use) for use in flows.attributes_named(read.node.attr, files)) > 1
    stores = [use.node for use in variables.accesses(read) if not use.reads]
    return any(isinstance(node, ast.For | ast.While) for use in stores for node in read.file.ancestors(use))


def stored_detached(leftovers: Leftovers) -> Fix | None:
    if any(isinstance(each.node, ast.Tuple | ast.List | ast.Dict) for each in leftovers.kept):
        return None
    edits = tuple(edit for each in leftovers.kept for edit in rewrites.suffixed(each, ".detach()"))
    title = "Store it without its graph: `.detach()` (check that the list is meant to outlive a step)"
    return Fix(title, edits, group="list", cuts_graph=True)


def emptied(leftovers: Leftovers) -> Fix | None:
    """Clear the lists at the end of the block, because code after the step may still log them."""
    lists, update = leftovers.lists, statement_of(leftovers.update)
    last, block = blocks.last_of_pass(update), siblings(update)
    if not lists or not leftovers.may_be_emptied or isinstance(update.node, ast.Return):
        return None
    if any(blocks.mentions(later, lists) for later in block[block.index(last.statement) + 1 :]):
        return None
    edits = blocks.added(last, [f"{each.text}.clear()" for each in lists], is_after=True)
    names = " and ".join(each.quoted(30) for each in lists)
    return Fix(f"Empty {names} after each update", edits, group="list")


def caches(sharing: Sharing) -> tuple[Site, ...]:
    """Each `if` that computes the shared nodes only once, such as `if self.cache is None`."""
    files = {*flows.files_of(sharing.entry), *(node.site.file for node in sharing.nodes)}
    makers = origins.Makers(sharing.nodes, files)
    tests = flows.find(ast.If, "", files)
    return tuple(sorted((test for test in tests if _fills(test, makers)), key=lambda test: test.span))


def _fills(branch: Site, makers: origins.Makers) -> bool:
    node = branch.node
    if not isinstance(node, ast.If) or node.orelse or not isinstance(node.test, ast.Compare):
        return False
    if not all(assigned(part) for part in node.body) or not makers.run_in(branch) or hoists.draws(branch):
        return False
    left, operator, right = node.test.left, node.test.ops[0], node.test.comparators[0]
    targets = [target for part in node.body for target in assigned(part)]
    if isinstance(operator, ast.NotIn):
        kept, targets = right, [target.value for target in targets if isinstance(target, ast.Subscript)]
    elif isinstance(operator, ast.Is) and isinstance(right, ast.Constant) and right.value is None:
        kept = left
    else:
        return False
    # It is no cache if the variable is assigned again later (a recurrent state) or is called (a lazy layer).
    others = (part for part in own_nodes(branch.scope) if node not in branch.file.ancestors(part))
    is_reused = any(
        (is_same_expression(part, kept) and not flows.is_read(branch.at(part)) and part.lineno > node.lineno)
        or is_same_expression(getattr(part, "func", None), kept)
        for part in others
        if isinstance(part, ast.expr)
    )
    return not is_reused and any(is_same_expression(kept, target) for target in targets)


def uncached(branch: Site) -> Fix | None:
    body = [branch.at(node) for node in getattr(branch.node, "body", ())]
    outer, inner = rewrites.indent_of(branch), rewrites.indent_of(body[0])
    test = branch.at(getattr(branch.node, "test", branch.node))
    if outer is None or inner is None or blocks.has_long_string(branch):
        return None
    _, start, end = branch.span
    lines = branch.file.lines[test.span.end.line : end.line]
    code = branch.file.newline.join(line and outer + line.removeprefix(inner) for line in lines)
    last = end._replace(column=len(lines[-1]) + 1)
    edit = rewrites.between(branch, start._replace(column=1), last, code)
    return Fix(f"Compute it on every pass, not only if {test.quoted(40)}", (edit,))

"""Fixes for a graph that two backward calls share: keep it, use it once, or cut it."""

from __future__ import annotations

import ast
from collections.abc import Iterator, Sequence

from gradsight.diagnostics.backwards import BackwardSite
from gradsight.diagnostics.findings import Fix
from gradsight.fixes import flows, rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import (
    argument,
    callee_name,
    operands,
    receiver,
    siblings,
    statement_of,
)


def unless_doubted(title: str, edits: rewrites.Edits, doubt: str, group: str = "") -> Fix:
    """A safe fix if `doubt` is empty. Otherwise an unsafe one, with `doubt` in its title."""
    return Fix(f"{title} ({doubt})" if doubt else title, edits, safe=not doubt, group=group)


def retained(backward: BackwardSite, doubt: str) -> Fix:
    call = backward.call
    given = argument(call, {"backward": 1, "autograd.grad": 3}.get(backward.function, 2))
    is_wrapped = backward.function in ("wrapper", "lightning")  # their positional arguments may differ
    if given is None or (is_wrapped and not isinstance(given.node, ast.Constant)):
        given = argument(call, None, "retain_graph")
    edits = (rewrites.replace(given, "True"),) if given else rewrites.add_argument(call, "retain_graph=True")
    return unless_doubted(f"Keep the graph at {call.place(call)}: `retain_graph=True`", edits, doubt)


def one_backward(earlier: Site, later: Site, doubt: str) -> Fix | None:
    """Merge two plain calls into `(a + b).backward()`, if nothing, not even a comment, lies between."""
    first, second = statement_of(earlier), statement_of(later)
    left, right = _plainly_differentiated(earlier), _plainly_differentiated(later)
    if not (left and right) or left == right or first.node not in siblings(second):
        return None
    if (
        first.span.end > second.span.start
        or first.file.text_between(first.span.end, second.span.start).strip()
    ):
        return None
    edit = rewrites.between(first, first.span.start, second.span.end, f"({left} + {right}).backward()")
    return unless_doubted("Call backward once, on the sum", (edit,), doubt)


def _plainly_differentiated(call: Site) -> str:
    """`loss`, if the whole statement is `loss.backward()`."""
    node, loss = call.node, receiver(call)
    if not isinstance(node, ast.Call) or node.args or node.keywords or callee_name(node) != "backward":
        return ""
    is_statement = isinstance(call.file.parents[node], ast.Expr)
    return loss.node.id if is_statement and loss and isinstance(loss.node, ast.Name) else ""


def detached_for(loss: Site | None, reads: Sequence[Site], is_trained: bool) -> Fix:
    names = " and ".join(dict.fromkeys(read.quoted(30) for read in reads))
    edits = tuple(edit for read in reads for edit in rewrites.suffixed(read, ".detach()"))
    user = f"{loss.quoted(30)}, which" if loss else "the loss that"
    title = f"Detach {names} for {user} trains other parameters"
    return Fix(title, edits, group="detach", cuts_graph=is_trained)


def detached_operands(operation: Site, may_be_trained: bool) -> Iterator[Fix]:
    for operand in operands(operation)[:3]:
        if isinstance(
            operand.node, ast.Name | ast.Attribute | ast.Subscript
        ) and not flows.is_asked_for_gradient(operand):
            title = f"Treat {operand.quoted(30)} as a constant: `.detach()`"
            edits = rewrites.suffixed(operand, ".detach()")
            yield Fix(title, edits, group="detach", cuts_graph=may_be_trained)

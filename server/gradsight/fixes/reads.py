"""Fixes where a tensor is read as a Python value, or a Python value is taken for a tensor."""

from __future__ import annotations

import ast
from collections.abc import Iterable, Iterator

from gradsight.diagnostics import losses
from gradsight.diagnostics.findings import Fix
from gradsight.domain.events import Read
from gradsight.fixes import rewrites
from gradsight.fixes.loss_uses import code_within
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, callee_name, receiver

_READ_THEIR_ARGUMENT = frozenset("float int step sqrt log log2 log10 exp ceil floor cos sin pow".split())


def subject(read: Read) -> Site | None:
    """The code for the tensor that is read."""
    site, node = read.at.site, read.at.site.node
    if read.by_numpy:
        return argument(site, 0)
    if read.how in ("bool", "format", "percent"):
        # If the value is not written out in the format, as in `fmt % args`, the site is the whole format.
        is_format = callee_name(node) == "format" or isinstance(getattr(node, "op", None), ast.Mod)
        is_whole = not isinstance(node, ast.expr) or (is_format and read.how != "bool")
        return None if is_whole else site
    if read.how == "index" and isinstance(node, ast.Subscript):
        return site.at(node.value)
    if read.how in ("item", "numpy"):
        return receiver(site) or argument(site, 0)
    # The tensor is not always the argument: `step(closure)` reads the closure's result, and `map` the items.
    is_given = read.how != "closure" and callee_name(node) in _READ_THEIR_ARGUMENT
    return argument(site, 0, "metrics") if is_given else None


def to_reduce(read: Read) -> Site | None:
    """The expression to average: `loss` in `if loss < best`."""
    code, tensor = subject(read), read.value.tensor
    if code is not None and tensor.dtype == "bool":
        return code_within(code, losses.linear_parts(tensor))
    return code


def item_for_index(site: Site, indexed: Site) -> Fix | None:
    """`loss.data[0]` becomes `loss.item()`. Where a tensor is wanted, only the index goes."""
    if not isinstance(getattr(site.node, "ctx", None), ast.Load):
        return None
    if isinstance(site.file.parents[site.node], ast.Attribute | ast.Subscript):
        text = ""
    else:
        text = ".item()"
        if isinstance(indexed.node, ast.Attribute) and indexed.node.attr == "data":
            indexed = indexed.at(indexed.node.value)
    if indexed.span.start != site.span.start:
        return None  # the indexed expression is in brackets
    edit = rewrites.between(site, indexed.span.end, site.span.end, text)
    return Fix("Read it with `.item()`" if text else "Drop the index", (edit,))


def detached_for_numpy(given: Site) -> Iterator[Fix]:
    """Two fixes, one for a tensor and one for a list of them. The trial shows which applies."""
    if isinstance(given.node, ast.ListComp):
        yield rewrites.appending("Add `.detach()`", given.at(given.node.elt), ".detach()")
    elif isinstance(given.node, ast.Name | ast.Attribute | ast.Subscript | ast.Call):
        yield rewrites.appending("Add `.detach()`", given, ".detach()", group="detach")
        edits = rewrites.before(given, "[each.detach() for each in "), rewrites.after(given, "]")
        yield Fix("Detach each of them", edits, group="detach")


def without_items(reads: Iterable[Site]) -> Fix:
    edits = tuple(edit for read in reads for edit in rewrites.drop_method(read))
    return Fix("Drop `.item()` to keep the tensor", edits)


def called(method: Site) -> Fix:
    return Fix("Call it: add `()`", (rewrites.after(method, "()"),))


def summed(container: Site, is_dict: bool) -> Fix:
    closing = ".values())" if is_dict else ")"
    return Fix(
        "Add them up with `sum`", (rewrites.before(container, "sum("), rewrites.after(container, closing))
    )


def taken_out(container: Site, key: object) -> Fix | None:
    if not isinstance(container.node, ast.Name | ast.Attribute | ast.Call | ast.Subscript):
        return None
    index = f"[{rewrites.quote(container.file, key) if isinstance(key, str) else key}]"
    return Fix(f"Take the loss out: `{index}`", rewrites.suffixed(container, index))

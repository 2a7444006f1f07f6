"""Fixes that reduce a loss, scale it, or choose its `reduction=`."""

from __future__ import annotations

import ast
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from gradsight.diagnostics.backwards import BackwardSite
from gradsight.diagnostics.findings import Fix
from gradsight.fixes import rewrites
from gradsight.syntax.configs import ConfigFile
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import argument, assigned, assigned_value
from gradsight.syntax.outline import statements

_WORD = re.compile(r"""(["']?)\w+\1""")


class Divergence(NamedTuple):
    site: Site  # a call of KL divergence
    axis: int | None  # of the classes


def ways(prefers_sum: bool) -> tuple[str, ...]:
    return ("sum", "mean") if prefers_sum else ("mean", "sum")


def last_definition(expression: Site) -> list[Site]:
    names = {node.id for node in ast.walk(expression.node) if isinstance(node, ast.Name)}
    values = [
        assigned_value(expression.at(node))
        for node in statements(expression.scope)
        if isinstance(node, ast.stmt) and node.lineno < expression.node.lineno
        if len(assigned(node)) == 1 and getattr(assigned(node)[0], "id", None) in names
    ]
    return list(filter(None, values[-1:]))


def instead_of_index(pick: Site, prefers_sum: bool) -> Iterator[Fix]:
    """`loss[0]` becomes `loss.mean()`."""
    node = pick.node
    if isinstance(node, ast.Subscript) and isinstance(node.value, ast.Name | ast.Attribute | ast.Call):
        for how in ways(prefers_sum):
            edit = rewrites.between(pick, pick.at(node.value).span.end, pick.span.end, f".{how}()")
            yield Fix(f"Use all of them: `.{how}()`", (edit,))


def with_reduction(call: Site, reduction: str) -> Fix:
    if isinstance(call.file, ConfigFile):
        return _in_config(call, reduction)
    return Fix(f'Use `reduction="{reduction}"`', rewrites.set_keyword(call, "reduction", reduction))


def per_token(chosen_at: Site, calls: Sequence[Divergence]) -> Fix:
    """Sum KL divergence over the classes, and average it over all other axes."""
    axes = [-1 if call.axis is None else call.axis for call in calls]
    doubt = " (check that the classes are the last axis)" if any(c.axis is None for c in calls) else ""
    if isinstance(chosen_at.file, ConfigFile):
        # Flattening to one row per token does not change the result under another config's "mean" or "sum".
        setting = _in_config(chosen_at, "batchmean")
        given = [argument(call.site, *place) for call in calls for place in enumerate(("input", "target"))]
        rows = [edit for code in filter(None, given) for edit in rewrites.suffixed(code, ".flatten(0, -2)")]
        is_possible = setting.edits and all(given) and set(axes) == {-1}
        title = f"{setting.title}, and make each token a row{doubt}"
        return Fix(title, (*setting.edits, *rows) if is_possible else ())
    edits = rewrites.set_keyword(chosen_at, "reduction", "none")
    for call, axis in zip(calls, axes, strict=True):
        is_written = isinstance(call.site.node, ast.Call)
        edits = (*edits, rewrites.after(call.site, f".sum({axis}).mean()")) if edits and is_written else ()
    if not doubt and any(call.site != chosen_at for call in calls) and not _is_inline(chosen_at):
        doubt = " (check any other call of this criterion)"
    return Fix(f'Average per token: `reduction="none"`, then `.sum({axes[0]}).mean()`{doubt}', edits)


def _is_inline(criterion: Site) -> bool:
    return getattr(criterion.file.parents.get(criterion.node), "func", None) is criterion.node


def _in_config(setting: Site, reduction: str) -> Fix:
    """Change the setting in a config file, keeping its style of quotes."""
    assert isinstance(setting.node, ast.Call)
    key, value = setting.node.keywords[0].arg, setting.at(setting.node.keywords[0].value)
    written = _WORD.fullmatch(value.text) if key else None
    edits = (rewrites.replace(value, f"{written[1]}{reduction}{written[1]}"),) if written else ()
    return Fix(f"Set `{key}` to `{reduction}` in {setting.file.path.name}", edits)


def without_legacy_arguments(
    call: Site, positions: Sequence[int], reduction: str, is_direct: bool
) -> Fix | None:
    """Replace `size_average=` and `reduce=` with the equivalent `reduction=`.

    `is_direct` says that the call can only be of a torch loss.
    """
    node = call.node
    if not isinstance(node, ast.Call) or not reduction or any(type(a) is ast.Starred for a in node.args):
        return None
    # The positions do not count `self`.
    positional = [node.args[index] for index in positions if index < len(node.args)]
    named = [key for key in node.keywords if key.arg in ("size_average", "reduce", "reduction")]
    values = [*positional, *(key.value for key in named)]
    constants = [value.value for value in values if isinstance(value, ast.Constant)]
    if (
        not values
        or len(constants) < len(values)
        or node.args[len(node.args) - len(positional) :] != positional
    ):
        return None
    is_old = [*[True] * len(positional), *(key.arg != "reduction" for key in named)]
    meant = [
        c
        for c, old in zip(constants, is_old, strict=True)
        if old and c in ("none", "mean", "sum", "batchmean")
    ]
    wanted = str(meant[0]) if meant else reduction
    parts: list[ast.expr | ast.keyword] = [*positional, *named]
    first, *others = parts
    drops = [
        rewrites.drop_argument(call, getattr(o, "value", o) if isinstance(o, ast.keyword) else o)
        for o in others
    ]
    if not all(drops):
        return None
    edits = (
        rewrites.replace(call.at(first), f"reduction={rewrites.quote(call.file, wanted)}"),
        *(e for d in drops for e in d),
    )
    written = {str(c) for c, old in zip(constants, is_old, strict=True) if not old}
    if wanted != reduction:
        doubt = f' (check: until now it has been "{reduction}")'
    elif written - {wanted}:
        doubt = f' (check: the "{written.pop()}" that is written here has had no effect)'
    elif not is_direct or any(key.arg is None for key in node.keywords):
        doubt = " (check that the callee takes it, and gets it only once)"
    else:
        doubt = ""
    return Fix(f'Use `reduction="{wanted}"`{doubt}', edits, safe=not doubt)


def _count(site: Site, step: Site) -> str | None:
    """Code for the number of times that the backward at `site` runs before each step."""
    for node in step.file.ancestors(step.node) if step.scope is site.scope else ():
        for part in ast.walk(node.test) if isinstance(node, ast.If) else ():
            if isinstance(part, ast.BinOp) and isinstance(part.op, ast.Mod):
                return ast.unparse(part.right) if not isinstance(part.right, ast.BinOp) else None
    loop = next((node for node in site.file.ancestors(site.node) if isinstance(node, ast.For)), None)
    if loop is None or step.node in ast.walk(loop):
        return None
    source = loop.iter
    while (
        isinstance(source, ast.Call)
        and getattr(source.func, "id", "") in ("enumerate", "zip")
        and source.args
    ):
        source = source.args[0]
    if isinstance(source, ast.Call) and len(source.args) == 1 and not isinstance(source.args[0], ast.BinOp):
        is_count = getattr(source.func, "id", "") == "range" or getattr(source.func, "attr", "") == "chunk"
        return ast.unparse(source.args[0]) if is_count else None
    return f"len({ast.unparse(source)})" if isinstance(source, ast.Name | ast.Attribute) else None


def divided(backward: BackwardSite, has_gradient: bool, step: Site) -> Fix | None:
    count, loss = _count(backward.call, step), backward.gradient if has_gradient else backward.loss
    if count is None or loss is None:
        return None
    is_receiver = isinstance(loss.file.parents[loss.node], ast.Attribute)
    edits = rewrites.suffixed(loss, f" / {count}")
    if is_receiver and len(edits) == 1:
        edits = (rewrites.before(loss, "("), rewrites.after(loss, f" / {count})"))
    return Fix(f"Divide by `{count}`", edits)

"""Fixes for a fault that only the probe found, from what the run saw.

The analysis cannot see such a fault, nor therefore whether an alias relies on a write. So taking a write
away is safe only where no alias can exist. A copy for the operation that saves always is.
"""

from __future__ import annotations

import ast
import math
from collections.abc import Iterator
from dataclasses import replace
from itertools import pairwise

from gradsight.diagnostics.findings import Fix
from gradsight.fixes import losses, out_of_place, rewrites
from gradsight.probe.places import calling
from gradsight.probe.report import Json
from gradsight.rules import inplace_on_leaf
from gradsight.syntax.files import Site, own_nodes

_VARIABLES = (ast.Name, ast.Attribute)


def _suffixed(title: str, site: Site, suffix: str, safe: bool = False) -> Fix:
    return Fix(title, rewrites.suffixed(site, suffix), safe)


def _ways_to_reduce(facts: Json) -> tuple[str, str]:
    return ("sum", "mean") if facts.get("gathered") and facts.get("reduction") == "sum" else ("mean", "sum")


def reductions(loss: Site | None, facts: Json) -> list[Fix]:
    if loss is None:
        return []
    titles = {
        "mean": "Average with `.mean()`: the gradient does not grow with the batch",
        "sum": "Add up with `.sum()`: the gradient grows with the batch",
    }
    if facts.get("gathered"):
        titles = {
            "mean": "Average over the GPUs with `.mean()`: the same scale as one GPU's mean",
            "sum": "Add up the GPUs with `.sum()`: the same scale as one GPU's sum",
        }
    # A derivative at each point, not a loss, is what autograd.grad is usually after.
    is_derivative = facts["function"] == "grad" and facts.get("reduction") != "none"
    ways = ("sum", "mean") if is_derivative else _ways_to_reduce(facts)
    places = [loss, *losses.definitions(loss)]  # the second is for a loss that is also read elsewhere
    return [Fix(titles[how], rewrites.suffixed(at, f".{how}()"), group=how) for how in ways for at in places]


def fitting_gradient(call: Site, output: Site | None, facts: Json) -> Iterator[Fix]:
    position = {"backward": 0, "grad": 2}.get(facts["function"], 1)
    given = rewrites.argument(call, position, "gradient", "grad_tensors", "grad_outputs")
    if given is not None and isinstance(given.node, ast.List | ast.Tuple):
        given = given.at(given.node.elts[facts["index"]]) if len(given.node.elts) == facts["roots"] else None
    elif facts["roots"] > 1:
        given = None
    if given is None:
        return
    if math.prod(facts["shape"]) == math.prod(facts["gradient"]):
        shape = tuple(facts["shape"])
        yield _suffixed(f"Reshape the gradient to {shape}", given, f".reshape({shape})", safe=True)
    elif output is not None and isinstance(output.node, ast.Name):
        torch, imports = rewrites.torch_name(call.file)
        edit = rewrites.replace(given, f"{torch}.ones_like({output.text})")
        yield Fix("Pass a gradient of ones: the same as `.sum()`", (edit, *imports))


def tensor_again(value: Site | None, is_method: bool, facts: Json) -> Iterator[Fix]:
    if value is None:
        return
    if is_method:
        yield Fix("Call it: add `()`", (rewrites.after(value, "()"),))
    elif len(keys := facts.get("keys", ())) == 1:
        key = rewrites.quote(value.file, keys[0]) if isinstance(keys[0], str) else keys[0]
        yield _suffixed(f"Take the loss out: `[{key}]`", value, f"[{key}]")
    elif facts["type"] == "float":
        sources = [value.node] + [
            node.value
            for node in own_nodes(value.scope)
            if isinstance(node, ast.Assign | ast.AugAssign) and node.lineno < value.node.lineno
            if ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target) == value.text
        ]
        reads = [node for source in sources for node in ast.walk(source) if isinstance(node, ast.Call)]
        edits = (e for node in reads if calling("item")(node) for e in rewrites.drop_method(value.at(node)))
        yield Fix("Drop `.item()` to keep the tensor", tuple(edits))


def valid_read(read: Site, subject: Site | None, facts: Json) -> list[Fix]:
    how = facts["how"]
    if subject is None:
        return []
    if how == "numpy":
        return [_suffixed("Add `.detach()`", subject, ".detach()", safe=True)]
    if how == "bool":
        return [_suffixed(f"Test `.{way}()` of them", subject, f".{way}()") for way in ("any", "all")]
    if how == "index":
        is_plain = subject.span.start == read.span.start and isinstance(
            getattr(read.node, "ctx", 0), ast.Load
        )
        is_chained = isinstance(read.file.parents[read.node], ast.Attribute | ast.Subscript)
        edit = rewrites.between(read, subject.span.end, read.span.end, "" if is_chained else ".item()")
        return (
            [Fix("Drop the index" if is_chained else "Read it with `.item()`", (edit,))] if is_plain else []
        )
    ways = _ways_to_reduce(facts) if facts["is_float"] else ("sum",)
    return [_suffixed(f"Reduce with `.{way}()` first", subject, f".{way}()") for way in ways]


def _written(write: Site) -> ast.expr | None:
    """The variable that is written to, or into."""
    node: ast.AST | None = write.node
    if isinstance(node, ast.AugAssign):
        node = node.target
    elif isinstance(node, ast.Call):
        is_method = isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_")
        node = getattr(node.func, "value", None) if is_method else next(iter(node.args), None)
    while isinstance(node, ast.Subscript):
        node = node.value
    return node if isinstance(node, _VARIABLES) else None


def _saved_code(saver: Site, save: Json, written: ast.expr | None) -> list[Site]:
    """The code whose value an operation saved, if that is beyond doubt."""
    node = saver.node
    if save["is_write"] or not isinstance(node, ast.expr) or not save["is_direct"]:
        return []
    if save["is_result"]:
        return [saver]
    operands: list[ast.expr] = []
    if isinstance(node, ast.BinOp):
        operands = [node.left, node.right]
    elif isinstance(node, ast.Subscript):
        operands = list(getattr(node.slice, "elts", [node.slice]))
    elif isinstance(node, ast.Call):
        operands = [*node.args, *(keyword.value for keyword in node.keywords)]
        if isinstance(node.func, ast.Attribute) and node.func.attr == save["operation"]:
            operands.append(node.func.value)
    names = {*save["names"], *([ast.unparse(written)] if written else [])}
    roots = {
        operand: operand.value if isinstance(operand, ast.Subscript) else operand for operand in operands
    }
    return [saver.at(operand) for operand, root in roots.items() if ast.unparse(root) in names]


def _out_of_place(write: Site, layer: Site | None, facts: Json) -> Iterator[Fix]:
    switch = rewrites.argument(layer or write, None, "inplace")
    if switch is None and layer is not None and facts.get("has_switch") and isinstance(layer.node, ast.Call):
        switch = layer.at(layer.node.args[-1]) if layer.node.args else None
    statement, written = rewrites.statement_of(write), _written(write)
    if switch is not None:
        is_for_effect = isinstance(write.file.parents[write.node], ast.Expr)
        if getattr(switch.node, "value", None) is True and not is_for_effect:
            edits = rewrites.drop_argument(layer or write, switch.node) or (
                rewrites.replace(switch, "False"),
            )
            yield Fix("Drop `inplace=True`", edits)
    elif layer is not None or written is None or not _is_used_later(statement, written):
        return  # then the write is for the sake of some other name
    elif isinstance(write.node, ast.AugAssign) and (write.node.target is written or _is_list(written, facts)):
        yield replace(out_of_place.expanded(write, write.node), safe=False)
    elif isinstance(write.node, ast.Call) and rewrites.receiver(write) == write.at(written):
        yield replace(out_of_place.pure_method(write, write.node), safe=False)
    elif isinstance(written, ast.Name) and facts["variables"].get(written.id) == "tensor":
        copy = f"{written.id} = {written.id}.clone()"
        yield Fix(f"Write into a copy: `{copy}`", rewrites.line_before(statement, copy))


def _is_list(variable: ast.expr, facts: Json) -> bool:
    """In `levels[k] += x`, whether the write is to an item that can be replaced."""
    return isinstance(variable, ast.Name) and facts["variables"].get(variable.id) == "container"


def _is_used_later(statement: Site, variable: ast.expr) -> bool:
    if not isinstance(statement.node, ast.Expr | ast.AugAssign | ast.Assign):
        return True
    name = ast.unparse(variable)
    return any(
        isinstance(node, _VARIABLES) and node.lineno > statement.span.end.line and ast.unparse(node) == name
        for node in own_nodes(statement.scope)
    )


def spare_the_saved(write: Site, layer: Site | None, savers: list[Site], facts: Json) -> Iterator[Fix]:
    written = _written(write)
    saved = [_saved_code(site, save, written) for site, save in zip(savers, facts["saves"], strict=False)]
    is_spared = bool(saved) and all(saved) and len(saved) == facts["savers"]
    # In `m[i] = f(m[i])` a copy of `m` would be saved and overwritten just the same.
    is_circular = isinstance(write.node, ast.Subscript) and any(
        s.statement is write.statement for s in savers
    )
    rewritten = [] if is_circular else list(_out_of_place(write, layer, facts))
    if is_spared and saved == [savers[:1]] and _has_no_alias(write, written, savers[0]):
        yield from (replace(fix, safe=True) for fix in rewritten)
        rewritten = []
    if is_spared:
        sites = dict.fromkeys(site for sites in saved for site in sites)
        edits = tuple(edit for site in sites for edit in rewrites.suffixed(site, ".clone()"))
        yield Fix(f"Copy {saved[0][0].quoted(30)} with `.clone()`", edits, safe=True)
    yield from rewritten


def _has_no_alias(write: Site, written: ast.expr | None, saver: Site) -> bool:
    """Whether the statement just before the write gave the saver's fresh result its only name."""
    made, block = saver.statement, rewrites.siblings(rewrites.statement_of(write))
    return (
        isinstance(written, ast.Name)
        and isinstance(made, ast.Assign)
        and made.value is saver.node
        and [ast.unparse(target) for target in made.targets] == [written.id]
        and (made, write.statement) in pairwise(block)
    )


def later_step(write: Site, backward: Site | None) -> Fix | None:
    """Moving the step alone would add that backward's gradients to it."""
    if backward is None or backward.file is not write.file or not calling("backward")(backward.node):
        return None
    step, anchor = rewrites.statement_of(write), rewrites.statement_of(backward)
    block = rewrites.siblings(step)
    if anchor.node not in block or step.node.lineno > anchor.node.lineno:
        return None
    calls = [node.value for node in block if isinstance(node, ast.Expr) and node.lineno > anchor.node.lineno]
    following = next((write.at(call) for call in calls if calling("step")(call)), None)
    owner = following and rewrites.receiver(following)
    if following is None or owner is None or rewrites.argument(following, 0) is not None:
        return None
    key = rewrites.quote(write.file, "params")
    limit = rewrites.add_argument(
        backward, f"inputs=[p for g in {owner.text}.param_groups for p in g[{key}]]"
    )
    move = rewrites.move_after(step, anchor)
    title = f"Move {step.quoted(30)} behind the backward, and limit that to the parameters of `{owner.text}`"
    return Fix(title, move + limit) if move and limit else None


def allowed_write(write: Site, layer: Site | None, facts: Json) -> Iterator[Fix | None]:
    if facts["is_trained"] and layer is None:
        yield inplace_on_leaf.under_no_grad(rewrites.statement_of(write))
    else:
        yield from _out_of_place(write, layer, facts)


def retained(call: Site) -> Fix | None:
    if not calling("backward", "grad")(call.node):
        return None
    title = f"Keep the graph at {call.place(call)}: `retain_graph=True`"
    return Fix(title, rewrites.add_argument(call, "retain_graph=True"), safe=True)


def detached_state(backward: Site, carried: list[list[str]]) -> Iterator[Fix]:
    """`carried` has, for each variable that keeps the old graph, its name and the form of its value."""
    statement = rewrites.statement_of(backward)
    loop = statement.file.parents[statement.node]
    if not isinstance(loop, ast.For | ast.While) or statement.node not in loop.body:
        return
    forms = {"tensor": "{}.detach()", "tuple": "tuple(part.detach() for part in {})"}
    fed_back = {
        name
        for node in own_nodes(loop)
        if isinstance(node, ast.Assign)
        for name in _names(node.value) & {name for target in node.targets for name in _names(target)}
    }
    if state := {name: forms[form].format(name) for name, form in carried if name in fed_back}:
        code = f"{', '.join(state)} = {', '.join(state.values())}"
        edits = rewrites.line_after(statement.at(loop.body[-1]), code)
        yield Fix(f"Detach `{', '.join(state)}` after each step", edits)


def _names(node: ast.AST) -> set[str]:
    return {part.id for part in ast.walk(node) if isinstance(part, ast.Name)}


def uncut(cut: Site | None, how: str) -> Fix | None:
    if cut is None or how not in ("detach", "data"):
        return None
    if getattr(getattr(cut.node, "func", cut.node), "attr", "") != how:
        return None
    return Fix(f"Remove `.{how}{'' if how == 'data' else '()'}`", rewrites.drop_method(cut))


def converted(call: Site, facts: Json) -> Fix | None:
    role, suffix = facts["role"], facts["suffix"]
    operand = rewrites.argument(call, int(role == "target"), role) if facts["is_direct"] else None
    if operand is None or not suffix:
        return None
    return _suffixed(f"Convert {operand.quoted(40)} with `{suffix}`", operand, suffix)


def same_shapes(sides: list[Site | None], facts: Json) -> Iterator[Fix]:
    column = int(len(facts["other"]) > len(facts["shape"]))
    for side, method in ((sides[column], "squeeze"), (sides[1 - column], "unsqueeze")):
        if side is not None and facts["axis"] is not None:
            yield _suffixed(f"{method.capitalize()} {side.quoted(40)}", side, f".{method}({facts['axis']})")

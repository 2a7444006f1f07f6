"""What rules and hover both need to say about a loss."""

from __future__ import annotations

import ast

from gradsight.diagnostics.certainty import Verdict
from gradsight.diagnostics.findings import Finding, Fix
from gradsight.domain import shapes
from gradsight.domain.events import Backward
from gradsight.domain.guards import FALSE, Guard, Origin
from gradsight.domain.shapes import Shape
from gradsight.domain.symbols import Symbol
from gradsight.domain.tensors import Snapshot
from gradsight.domain.trace import Entry
from gradsight.fixes import rewrites
from gradsight.syntax.files import Site
from gradsight.syntax.outline import statements


def is_per_gpu(shape: Shape) -> bool:
    return any(isinstance(dim, Symbol) and dim.origin is Origin.HARDWARE for dim in shape)


def is_gathered(value: Snapshot) -> bool:
    return is_per_gpu(value.shape) or bool(
        value.loss and value.loss.gathered_at and shapes.has_many(value.shape)
    )


def many_elements(shape: Shape, guard: Guard) -> Guard:
    """The runs of `guard` on which there is more than one element, unless the code has ruled that out."""
    for dim in shape:
        if shapes.is_many(dim) and (not isinstance(dim, Symbol) or guard & dim.exceeds(1)):
            return guard
    return FALSE


def with_batch(verdict: Verdict, value: Snapshot) -> Verdict:
    """The verdict, with the condition that the shape adds."""
    shape = value.shape
    if is_gathered(value) or any(map(shapes.is_surely_many, shape)):
        return verdict
    option = next(
        (dim for dim in shape if isinstance(dim, Symbol) and dim.has_default and shapes.is_many(dim)), None
    )
    return verdict.given(f"`{option.name}` is above one" if option else "the batch has more than one sample")


def what_it_holds(value: Snapshot) -> str:
    if is_gathered(value):
        return "one value per GPU"
    is_flat = shapes.rank(value.shape) in (1, None)
    is_per_sample = value.loss is not None and value.loss.reduction == "none" and is_flat
    return "one value per sample" if is_per_sample else "many values"


def link_origin(finding: Finding, value: Snapshot) -> Finding:
    loss = value.loss
    if loss is None:
        return finding.link(value.tensor.site, f"the shape {shapes.render(value.shape)} comes from here")
    if loss.gathered_at is not None:
        finding.link(loss.gathered_at, "DataParallel gathers one value from each GPU")
        is_known = loss.reduction != "unknown"
        return finding.link(loss.chosen_at if is_known else None, f"each GPU takes the {loss.reduction} here")
    is_chosen = loss.function and isinstance(loss.chosen_at.node, ast.Call)
    return finding.link(
        loss.chosen_at, "the reduction is chosen here" if is_chosen else "this keeps several values"
    )


def loss_expression(event: Backward, index: int = 0) -> Site | None:
    """The code that gives a backward its loss."""
    call = event.at.site
    if event.function == "backward":
        return rewrites.receiver(call)
    if event.function == "lightning":
        return call if not isinstance(call.node, ast.Dict) else None
    given = rewrites.argument(call, 0, "tensors", "outputs", "loss")
    if given is not None and isinstance(given.node, ast.List | ast.Tuple):
        return given.at(given.node.elts[index]) if len(given.node.elts) == len(event.roots) else None
    return given if len(event.roots) == 1 else None


def named(site: Site | None, otherwise: str = "the loss") -> str:
    return otherwise if site is None else site.quoted(40)


def sentence(text: str) -> str:
    return text[0].upper() + text[1:]


def reducing_fixes(expression: Site | None, value: Snapshot) -> list[Fix]:
    """`.mean()` and `.sum()`, here or else where the variable gets its value, the right one first."""
    if expression is None:
        return []
    loss = value.loss
    if loss is not None and loss.gathered_at is not None:
        titles = {
            "mean": "Average over the GPUs with `.mean()`: the same scale as one GPU's mean",
            "sum": "Add up the GPUs with `.sum()`: the same scale as one GPU's sum",
        }
    else:
        titles = {
            "mean": "Average with `.mean()`: the gradient does not grow with the batch",
            "sum": "Add up with `.sum()`: the gradient grows with the batch",
        }
    order = (
        ["sum", "mean"]
        if loss is not None and loss.gathered_at and loss.reduction == "sum"
        else ["mean", "sum"]
    )
    places = [expression, *definitions(expression)]
    return [
        Fix(titles[how], rewrites.suffixed(place, f".{how}()"), group=how)
        for how in order
        for place in places
    ]


def definitions(expression: Site) -> list[Site]:
    """Where the variables in an expression last got their value, for a loss that is also read elsewhere."""
    names = {node.id for node in ast.walk(expression.node) if isinstance(node, ast.Name)}
    assignments = [
        node
        for node in statements(expression.scope)
        if isinstance(node, ast.Assign) and node.lineno < expression.node.lineno and len(node.targets) == 1
        if getattr(node.targets[0], "id", None) in names
    ]
    return [expression.at(node.value) for node in sorted(assignments, key=lambda node: -node.lineno)[:1]]


def real_backwards(entry: Entry) -> list[Backward]:
    return [event for event in entry.all(Backward) if not event.is_implied]

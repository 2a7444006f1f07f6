"""What a call is, by the import that its callee comes from."""

from __future__ import annotations

import ast

from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.navigation import assigned, is_same_expression
from gradsight.syntax.outline import statements
from gradsight.syntax.per_file import once_per_file

_METRIC_CLASSES = (("torchmetrics",), ("torcheval",))
_METRICS = (*_METRIC_CLASSES, ("sklearn", "metrics"), ("skimage", "metrics"), ("timm", "utils", "accuracy"))


def comes_from(call: Site, *homes: tuple[str, ...]) -> bool:
    """Whether the dotted name of the callee starts with one of `homes`."""
    callee, path = getattr(call.node, "func", None), list[str]()
    while isinstance(callee, ast.Attribute):
        path.insert(0, callee.attr)
        callee = callee.value
    origins = call.file.outline.imports.get(getattr(callee, "id", ""), [])
    names = ((*each.module, *filter(None, [each.member]), *path) for each in origins if not each.level)
    return any(name[: len(home)] == home for name in names for home in homes)


def is_metric(call: Site) -> bool:
    """Whether the call is to a metric from a library such as torchmetrics or scikit-learn."""
    return comes_from(call, *_METRICS) or any(
        is_same_expression(callee, holder) for holder in _holders(call.file) for callee in _callees(call)
    )


def _callees(call: Site) -> list[ast.AST | None]:
    """`metric` of `metric(...)` and of `metric.update(...)`."""
    callee = getattr(call.node, "func", None)
    return [callee, getattr(callee, "value", None)]


@once_per_file
def _holders(file: SourceFile) -> list[ast.expr]:
    """The variables and attributes that are given a metric of torchmetrics or torcheval."""
    origins = (each.module[:1] for found in file.outline.imports.values() for each in found)
    if not any(home in _METRIC_CLASSES for home in origins):
        return []
    return [
        target
        for node in statements(file.tree, nested=True)
        for target in assigned(node)
        if any(
            comes_from(Site(file, part), *_METRIC_CLASSES)
            for part in ast.walk(node)
            if isinstance(part, ast.Call)
        )
    ]

"""A `--batch` for a program whose data is missing, from what the analysis knows of its model and loss."""

from __future__ import annotations

import ast
import shlex
from contextlib import suppress
from itertools import chain
from pathlib import Path

from gradsight.domain import shapes
from gradsight.domain.events import LossCall
from gradsight.domain.trace import Trace
from gradsight.engine.analysis import Analysis
from gradsight.probe.batch_parts import (
    Layout,
    Part,
    are_credible,
    choose_shapes,
    find_use,
    layout_of,
    parts_of,
    samples_for,
)
from gradsight.probe.causes import lacks_data
from gradsight.probe.report import Report
from gradsight.syntax.text import UnreadableSource

IMAGE = (3, 224, 224)
_VISION_PACKAGES = {"torchvision", "timm"}


def offer_for(report: Report, analysis: Analysis, script: Path | None) -> str | None:
    """The `--batch` expression to suggest. None unless it would get the run further."""
    return batch_for(analysis, script) if script is not None and lacks_data(report) else None


def with_offer(reason: str, report: Report, batch: str | None) -> str:
    if batch is not None:
        return f"{reason} To probe without the data, add {as_flag(batch)}"
    if lacks_data(report):
        example = as_flag("(torch.rand(4, 3, 32, 32), torch.randint(10, (4,)))")
        return f"{reason} To probe without the data, give a batch like the loader's, as in {example}"
    return reason


def as_flag(expression: str) -> str:
    """Double quotes work in every shell, as long as nothing in them is special."""
    is_plain = set(expression).isdisjoint('"$`\\!%')
    return f'--batch "{expression}"' if is_plain else f"--batch {shlex.quote(expression)}"


def batch_for(analysis: Analysis, script: Path) -> str | None:
    if not analysis.watched:  # only a watched analysis records its operations
        analysis = Analysis(analysis.project, [script])
    first = analysis.trace(script)
    if first is None:
        return None
    has_images = _works_on_images(analysis, script)
    for trace in chain([first], analysis.later_traces(script)):
        if expression := _expression(trace, has_images, needs_layer=True):
            return expression
    return _expression(first, has_images, needs_layer=False)


def _expression(trace: Trace, has_images: bool, needs_layer: bool) -> str | None:
    losses, found = trace.all(LossCall), []
    for batch in trace.applications.batches.values():
        parts = list(parts_of(layout := layout_of(batch.value)))
        for part in parts:
            find_use(part, trace, losses)
        # Prefer the training loop's batch, which has both an input and a target.
        merit = any(part.layer for part in parts), any(part.target for part in parts), batch.size is not None
        found += [(merit, batch, layout, parts)] if any(merit) else []
    if not found:
        return None
    _, batch, layout, parts = max(found, key=lambda candidate: candidate[0])
    samples = samples_for(batch, trace)
    if needs_layer and not any(part.layer for part in parts):
        return None
    first = parts[0]
    rank = shapes.rank(first.tensor.shape) if first.tensor else None
    if has_images and not (first.layer or first.target or rank):  # its first layer is out of sight
        if batch.has_own_collation:  # a `collate_fn` may give a list of images, or wrap them
            return None
        first.shape = (samples, *IMAGE)
    choose_shapes(parts, samples, trace.applications.in_order)
    is_known = any(part.shape and (part.layer or len(part.shape) > 1) for part in parts if _is_input(part))
    return (
        _written(layout, samples) if is_known and are_credible(parts, trace.applications.in_order) else None
    )


def _is_input(part: Part) -> bool:
    return part.layer is not None or part.target is None


def _written(layout: Layout, samples: int) -> str:
    if isinstance(layout, dict):
        return "{" + ", ".join(f"{key!r}: {_written(part, samples)}" for key, part in layout.items()) + "}"
    if isinstance(layout, list):  # the default collation turns a tuple into a list
        return "[" + ", ".join(_written(part, samples) for part in layout) + "]"
    if layout.shape is None:  # most often a label
        return f"torch.randint(2, ({samples},))"
    if layout.classes is not None:
        return f"torch.randint({layout.classes}, {layout.shape})"
    function = layout.target[2] if layout.target and not layout.layer else ""
    # Values from 0 to 1 are valid for a logarithm, a root and a binary cross-entropy alike.
    values = f"torch.rand({', '.join(map(str, layout.shape))})"
    return values + (".softmax(-1)" if function == "kl_div" else ".round()" if "binary" in function else "")


def _works_on_images(analysis: Analysis, script: Path) -> bool:
    for path in analysis.read(script):
        with suppress(UnreadableSource):
            for node in analysis.project.file(path).tree.body if path.suffix in (".py", ".ipynb") else ():
                names = [alias.name for alias in node.names] if isinstance(node, ast.Import) else []
                names += [node.module or ""] if isinstance(node, ast.ImportFrom) else []
                if any(name.partition(".")[0] in _VISION_PACKAGES for name in names):
                    return True
    return False

"""The tensors that a program takes out of a batch, and what the first layer or the loss needs of each."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

from gradsight.domain import shapes
from gradsight.domain.applications import Application, Loaded
from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.events import LossCall
from gradsight.domain.shapes import Dim, Shape
from gradsight.domain.tensors import Tensor
from gradsight.domain.trace import Trace
from gradsight.domain.values import Dict, Seq, Unknown, Value
from gradsight.probe.shape_replay import (
    ARITHMETIC,
    RESHAPES,
    Replay,
    at_default,
    input_axis,
    is_compatible,
    wanted_shape,
)

SAMPLES = 4
CHANNELS = 3  # used if the first layer's channels are unknown
LENGTH = 16  # of a sequence
# The sides of images and the lengths of signals, likeliest first. The layers may rule some out.
SIDES = (32, 28, 64, 224, 128, 256, 96, 84, 48, 112, 160, 227, 299, 384, 512, 1024)
MAX_DEPTH = 3
MAX_PARTS = 32
_CLASS_LOSSES = ("cross_entropy", "nll_loss", "multi_margin_loss")
_SYMMETRIC_LOSSES = ("mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss")


@dataclass(eq=False)
class Part:
    """One tensor of the batch."""

    tensor: Tensor | None  # None if the analysis never saw it used as a tensor
    layer: Application | None = None  # the first layer that it reaches
    reshape: Application | None = None  # the first reshape before that layer
    # If it is a target: (the tensor as the loss gets it, the prediction, the torch loss's name or "").
    target: tuple[Tensor, Tensor, str] | None = None
    shape: Shape | None = None
    classes: int | None = None  # if it holds whole numbers, their bound


Layout = Part | list["Layout"] | dict[str, "Layout"]


def layout_of(value: Value, depth: int = 0) -> Layout:
    """The batch's structure, as the dataset builds it or else as the program unpacks it."""
    value = next((option for _, option in options(value)), value)
    items: dict[object, Value] = {}
    if isinstance(value, Seq):
        items = dict(enumerate(value.values))
    elif isinstance(value, Dict):
        items = {_constant(key): item for key, item in value.entries.items()}
    elif isinstance(value, Unknown) and value.kind != "tensor":
        held = value.members.items()
        items = {_constant(key[1]): item for key, item in held if isinstance(key, tuple) and key[0] == "item"}
    names = [key for key in items if isinstance(key, str)]
    count = max((key + 1 for key in items if isinstance(key, int)), default=0)
    if depth < MAX_DEPTH and names:
        return {name: layout_of(items[name], depth + 1) for name in names[:MAX_PARTS]}
    if depth < MAX_DEPTH and 0 < count <= MAX_PARTS:
        return [layout_of(items[at], depth + 1) if at in items else Part(None) for at in range(count)]
    return Part(tensor_behind(value))


def _constant(key: object) -> object:
    return key[1] if isinstance(key, tuple) and key[:1] == ("const",) else None


def parts_of(layout: Layout) -> Iterator[Part]:
    if isinstance(layout, Part):
        yield layout
    else:
        for inner in layout.values() if isinstance(layout, dict) else layout:
            yield from parts_of(inner)


def find_use(part: Part, trace: Trace, losses: list[LossCall]) -> None:
    if part.tensor is None:
        return
    copies = {part.tensor}  # grows to all that is computed from it without a weight
    for application in trace.applications.in_order:
        name, inputs = application.operation, application.inputs
        if copies.isdisjoint(inputs):
            continue
        if input_axis(application) or name == "embedding":
            part.layer = part.layer or (application if inputs[0] in copies else None)
        elif predicted := [tensor for tensor in inputs if tensor.lineage and tensor not in copies]:
            if name == "sub" and part.target is None:
                part.target = next(tensor for tensor in inputs if tensor in copies), predicted[0], ""
        elif not name.endswith("_as") or inputs[0] in copies:
            copies.add(application.result)
            if name in (*RESHAPES, "flatten") and not (part.layer or part.reshape):
                part.reshape = application
    for loss in losses:
        prediction, *others = (seen.tensor for seen in loss.inputs)
        if others and others[-1] in copies and prediction not in copies:
            part.target = others[-1], prediction, loss.function
            break
        if loss.function in _SYMMETRIC_LOSSES and prediction in copies and others and others[-1].lineage:
            part.target = prediction, others[-1], loss.function
            break


def samples_for(batch: Loaded, trace: Trace) -> int:
    """The batch size to use: a small one, unless the program relies on the size that it gave the loader."""
    size = at_default(batch.size)
    if not isinstance(size, int) or size < 1:
        return SAMPLES
    data = {part.tensor for part in parts_of(layout_of(batch.value))}
    beside = [[seen.tensor for seen in loss.inputs] for loss in trace.all(LossCall)]
    for application in trace.applications.in_order:
        if not data.isdisjoint(application.inputs):
            data.add(application.result)
            if application.operation in RESHAPES and wanted_shape(application)[:1] == (batch.size,):
                # To be safe: with `drop_last` this may be only `x.size(0)`, which would fit any size.
                return size
            beside += [application.inputs] if application.operation in (*ARITHMETIC, "cat") else []
    others = (t for group in beside if not data.isdisjoint(group) for t in group if t not in data)
    is_fixed = any(tensor.shape[:1] == (batch.size,) and not tensor.is_parameter for tensor in others)
    return size if is_fixed or size < SAMPLES else SAMPLES


def choose_shapes(parts: list[Part], samples: int, applications: list[Application]) -> None:
    """Choose each part's shape, the inputs first: a target's shape follows from the model's output."""
    given: dict[Tensor, Shape] = {}
    for part in parts:
        if part.tensor is not None and part.layer is not None:
            _choose_input(part, samples, given, applications, len(parts[0].shape or ()) == 4)
        if part.tensor is not None and part.shape is not None:
            given[part.tensor] = part.shape
    replay = Replay(applications, given)
    for part in parts:
        if part.tensor is not None and part.target is not None and part.layer is None:
            _choose_target(part, samples, replay, list(given.values()), applications)
        elif part.tensor is not None and part.shape is None:
            _choose_other(part, part.tensor, samples, list(given.values()))


def are_credible(parts: list[Part], applications: list[Application]) -> bool:
    """Whether the chosen shapes fit together, and none that the program uses is only made up."""
    used = {tensor for application in applications for tensor in application.inputs}
    if any(part.tensor in used and _has_unknown_channels(part) for part in parts):
        return False
    given = {part.tensor: part.shape for part in parts if part.tensor is not None and part.shape is not None}
    return not Replay(applications, given).is_refused


def _has_unknown_channels(part: Part) -> bool:
    """Whether it looks like an image, but no layer, loss or dataset gives any of its sizes."""
    if part.tensor is None or part.layer or part.target or shapes.least_rank(part.tensor.shape) < 4:
        return False
    return not any(isinstance(at_default(dim), int) for dim in part.tensor.shape[1:])


def _choose_other(part: Part, tensor: Tensor, samples: int, inputs: list[Shape]) -> None:
    """For a part that reaches no layer and no loss: guess from its uses, such as how it is indexed."""
    if shapes.rank(tensor.shape):
        part.shape = _allowed(tensor, samples, inputs)[0]
    elif (rank := shapes.least_rank(tensor.shape)) > 1:
        part.shape = next((s for s in inputs if len(s) == rank), (samples, *[SIDES[0]] * (rank - 1)))
    part.classes = 2 if tensor.dtype == "int" else None


def _number(dim: Dim, otherwise: int) -> int:
    size = at_default(dim)
    return size if isinstance(size, int) and size > 0 else otherwise


def _inputs_for(layer: Application, reshape: Application | None, samples: int) -> list[Shape]:
    """Candidate shapes for the layer's input, allowing for a transpose, `unsqueeze` or flatten before it."""
    fixed = input_axis(layer)
    if fixed is None:
        return [(samples, LENGTH), (samples,)]
    spelled = (samples, *map(at_default, wanted_shape(reshape)[1:])) if reshape else shapes.ANY
    given: list[Shape] = [spelled] if len(spelled) > 2 and (shapes.count(spelled) or 0) > 0 else []
    if layer.operation.startswith("conv"):
        axes, channels = int(layer.operation[-2]), _number(fixed[1], CHANNELS)
        sides = [(side,) * axes for side in SIDES if side**axes <= 512**2]
        plain: list[Shape] = [(samples, channels, *side) for side in sides]
        last: list[Shape] = [(samples, *side, channels) for side in sides]
        return [*plain, *last, *((samples, *side) for side in sides if channels == 1), *given]
    if not isinstance(width := fixed[1], int) or width < 1:
        return []
    # A flattened input was most likely an image, and the program may read its height and width.
    images = [(samples, c, side, side) for c in (1, 3) if c * (side := math.isqrt(width // c)) ** 2 == width]
    flattened = images if reshape else []
    return [*given, *flattened, (samples, width), (samples, LENGTH, width), (samples, width, LENGTH)]


def _allowed(tensor: Tensor, samples: int, candidates: list[Shape]) -> list[Shape]:
    """The candidates that fit what is known of the tensor's shape. If none does, shapes built from that."""
    known = (samples, *map(at_default, tensor.shape[1:])) if shapes.rank(tensor.shape) else shapes.ANY
    fitting = [shape for shape in candidates if is_compatible(shape, known)]
    if fitting or shapes.rank(known) is None:
        return fitting
    return list(dict.fromkeys(tuple(_number(dim, side) for dim in known) for side in SIDES))


def _choose_input(
    part: Part,
    samples: int,
    given: dict[Tensor, Shape],
    applications: list[Application],
    is_beside_image: bool,
) -> None:
    assert part.tensor is not None and part.layer is not None
    layer, least = part.layer, None
    if layer.operation == "embedding":
        part.classes = _number(shapes.size_at(layer.inputs[1].shape, 0), 2)
    axis, size = input_axis(layer) or (0, None)
    size = size or (CHANNELS if layer.operation.startswith("conv") else None)
    candidates = _inputs_for(layer, part.reshape, samples)
    if layer.operation == "embedding" and is_beside_image and not shapes.least_rank(part.tensor.shape) > 1:
        candidates.reverse()  # beside an image, a class is likelier than a text
    for shape in _allowed(part.tensor, samples, candidates):
        replay = Replay(applications, {**given, part.tensor: shape})
        found = shapes.size_at(replay.shape_of(layer.inputs[0]), axis)
        # The first layer counts most: a later conflict may lie in a branch that the run does not take.
        misfit = size is not None and found not in (size, None), replay.conflicts
        if least is None or misfit < least:
            part.shape, least = shape, misfit
        if not any(least):
            break


def _choose_target(
    part: Part, samples: int, replay: Replay, inputs: list[Shape], applications: list[Application]
) -> None:
    assert part.tensor is not None and part.target is not None
    tensor, (compared, prediction, function) = part.tensor, part.target
    wanted = replay.shape_of(prediction)
    if function in _CLASS_LOSSES:
        wanted = shapes.with_rank(wanted, 2)
        part.classes = _number(shapes.size_at(wanted, 1), 2)
        wanted = (*wanted[:1], *wanted[2:])
    # In a per-pixel prediction, an unknown size is most likely that of the input.
    like = next((shape for shape in inputs if len(shape) == len(wanted) + (part.classes is not None)), ())
    own = (
        samples,
        *(_number(wanted[i], _number(shapes.size_at(like, i), 1)) for i in range(1 - len(wanted), 0)),
    )
    guesses: list[Shape] = [own, (samples,), (samples, 1), (samples, LENGTH), (samples, 1, *own[1:]), *inputs]
    if part.reshape and not isinstance(shapes.size_at(wanted, 0), int):
        guesses = [*(shape for shape in inputs if len(shape) == 2), *guesses]  # a label for each token
    tried = _allowed(tensor, samples, guesses)
    becomes = partial(_replayed, tensor, compared, applications)
    part.shape = next((shape for shape in tried if is_compatible(becomes(shape), wanted)), tried[0])


def _replayed(tensor: Tensor, later: Tensor, applications: list[Application], shape: Shape) -> Shape:
    return Replay(applications, {tensor: shape}).shape_of(later)

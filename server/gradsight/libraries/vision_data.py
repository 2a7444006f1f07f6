"""The samples of torchvision's classification datasets, after the transforms that are in sight.

The datasets and transforms themselves stay unknown values. Each only gets a note of what it gives.
"""

from __future__ import annotations

from typing import NamedTuple

from gradsight.domain.choices import narrow
from gradsight.domain.shapes import Dim
from gradsight.domain.tensors import Extremes, Tensor
from gradsight.domain.values import Call, External, Seq, Unknown, Value, integer, is_none, pack
from gradsight.interp.state import Interpreter


class _Image(NamedTuple):
    channels: int
    height: Dim
    width: Dim
    is_tensor: bool = False


class _Samples(NamedTuple):
    image: _Image | None
    classes: int | None  # None unless the labels cover every class


_Transform = tuple[tuple[str, Call], ...]  # its steps, each with the arguments of its constructor

# For each dataset: its image, its number of classes, and the position of its `transform` argument.
_DATASETS: dict[str, tuple[_Image, int | None, int]] = {
    **dict.fromkeys(("MNIST", "FashionMNIST", "KMNIST"), (_Image(1, 28, 28), 10, 2)),
    "CIFAR10": (_Image(3, 32, 32), 10, 2),
    "CIFAR100": (_Image(3, 32, 32), 100, 2),
    "ImageFolder": (_Image(3, None, None), None, 1),
}
_KEEPING = frozenset(
    "Normalize RandomHorizontalFlip RandomVerticalFlip ColorJitter RandomGrayscale RandomErasing".split()
)
_CROPS = ("CenterCrop", "RandomCrop", "RandomResizedCrop")
_SUBSETS = ("torch.utils.data.Subset", "torch.utils.data.random_split")
_READ_ONLY = ("classes", "class_to_idx")


def describe(run: Interpreter, callee: Value, call: Call) -> object:
    """Describe the dataset or transform that a call makes. Ask before the call, which opens its lists."""
    dotted = callee.dotted if isinstance(callee, External) else ""
    if not dotted.startswith(("torchvision.", *_SUBSETS)) or call.more_args or call.more_kwargs:
        return None
    name, first = dotted.rpartition(".")[2], call.get(0, "transforms", "dataset")
    if dotted in _SUBSETS:
        whole = _samples_of(run, first)
        return whole and whole._replace(classes=None)
    if dotted.startswith("torchvision.datasets.") and name in _DATASETS:
        image, classes, position = _DATASETS[name]
        if len(call.args) > position + 1 or not is_none(call.get(None, "target_transform", "loader")):
            return None
        return _Samples(_transformed(image, _steps(run, call.get(position, "transform"))), classes)
    if dotted != f"torchvision.transforms.{name}":
        return None
    if name != "Compose":
        return ((name, call),)
    if not isinstance(first, Seq) or first.gap or not all(run.pc.implies(there) for there, _ in first.items):
        return None
    parts = [_steps(run, item) for item in first.values]
    return tuple(step for part in parts for step in part) if all(parts) else None


def _described(run: Interpreter, value: Value | None) -> object:
    """The description of `value`. None if the program has touched an attribute that may change it."""
    value = value and narrow(value, run.pc)
    if not isinstance(value, Unknown):
        return None
    if any(isinstance(name, str) and name not in _READ_ONLY for name in value.members):
        return None
    return run.trace.sightings.vision.get(value.symbol)


def _steps(run: Interpreter, value: Value | None) -> _Transform:
    found = _described(run, value)
    return found if type(found) is tuple else ()


def _samples_of(run: Interpreter, value: Value | None) -> _Samples | None:
    found = _described(run, value)
    return found if isinstance(found, _Samples) else None


def note(run: Interpreter, callee: Value, result: Value, description: object) -> None:
    is_transform = isinstance(callee, External) and callee.dotted.startswith("torchvision.transforms.")
    if is_transform and isinstance(result, Unknown):
        run.trace.sightings.transforms.add(result.symbol)
    if description is not None and isinstance(result, Unknown):
        is_split = isinstance(callee, External) and callee.dotted == _SUBSETS[1]
        parts = [("item", ("const", index)) for index in range(3)]
        for symbol in map(result.symbol.child, parts) if is_split else [result.symbol]:
            run.trace.sightings.vision[symbol] = description


def _transformed(image: _Image, steps: _Transform) -> _Image | None:
    for name, call in steps:
        size = call.get(0, "size", "num_output_channels")
        sides = list(map(integer, size.values if isinstance(size, Seq) else [size]))
        if name == "ToTensor":
            image = image._replace(is_tensor=True)
        elif name == "Grayscale" and (channels := 1 if size is None else integer(size)):
            image = image._replace(channels=channels)
        elif name in (*_CROPS, "Resize") and len(sides) in (1, 2):
            # One number is the shorter side of a resized image.
            is_square = image.height is not None and image.height == image.width and len(call.values) == 1
            sides = sides if name in _CROPS or len(sides) == 2 or is_square else [None]
            image = image._replace(height=sides[0], width=sides[-1])
        elif name not in _KEEPING:
            return None
    return image if image.is_tensor else None


def sample(run: Interpreter, dataset: Value, is_whole: bool) -> Value | None:
    """`is_whole` says that no sampler chooses among the samples."""
    if (found := _samples_of(run, dataset)) is None:
        return None
    label = Tensor((), run.here, dtype="int", exact_dtype="int64", device="cpu")
    label.extremes = Extremes(0, found.classes - 1, is_drawn=True) if found.classes and is_whole else None
    if found.image is None:
        return pack(run.unknown_here(), label)
    image = Tensor(found.image[:3], run.here, dtype="float", device="cpu")
    image.exact_dtype = run.trace.sightings.default_dtype
    return pack(image, label)

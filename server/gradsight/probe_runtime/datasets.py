"""`--batch`: datasets are made without their constructors, which would read or download the data."""

from __future__ import annotations

import builtins
import functools
import inspect
import operator
import sys
import traceback
from contextlib import suppress
from typing import Any, Iterator

import torch
from torch.utils import data

from . import channel, constructors, places
from .batches import Batch
from .patching import Function, wrap

LENGTH = 60_000  # scripts hold out thousands of samples by number, and drop a batch that is not full
_MARK = "_gradsight_unopened"
# What a constructor raises where a file, a download or a folder's content is not there.
_OF_MISSING_DATA = (OSError, RuntimeError, AssertionError, ValueError, IndexError)


class Unread(int):
    """Stands in for an attribute that needs the data. It acts as a class count and as a list of classes."""

    def __len__(self) -> int:
        return int(self)

    def __iter__(self) -> Iterator[int]:
        return iter(range(self))

    def __getitem__(self, key: Any) -> Any:
        return list(self)[key] if isinstance(key, slice) else key % self if isinstance(key, int) else 0


def install(batch: Batch) -> None:
    # Patch a class at its first instance, since a decorator such as `dataclass` adds `__init__` late.
    def new(cls: Any, /, *args: Any, **keywords: Any) -> Any:
        if _MARK not in vars(cls) and _may_load(cls):
            _hollow_out(cls, batch)
        make = super(data.Dataset, cls).__new__
        return make(cls) if make is object.__new__ else make(cls, *args, **keywords)

    data.Dataset.__new__ = staticmethod(new)  # type: ignore[method-assign,assignment]
    for home in (data, data.dataset):
        wrap(home, "random_split", _split)
    wrap(builtins, "__build_class__", functools.partial(_build_class, batch))


def _may_load(cls: type) -> bool:
    """Whether its constructor may read data. Torch's own, such as `Subset`, only wrap their arguments."""
    return not cls.__module__.startswith("torch.utils.data.") and not issubclass(cls, torch.nn.Module)


def _hollow_out(cls: Any, batch: Batch) -> None:
    stored, own_lookup = constructors.attributes_stored_by(cls), getattr(cls, "__getattr__", None)
    sample = functools.lru_cache(None)(batch.sample)

    @functools.wraps(cls.__init__)
    def construct(dataset: Any, /, *args: Any, **keywords: Any) -> None:
        channel.send("unopened", dataset=cls.__name__)
        for name, value in constructors.plain_attributes(cls, args, keywords).items():
            with suppress(Exception):  # a property, whose setter needs the rest
                object.__setattr__(dataset, name, value)

    def look_up(dataset: Any, name: str) -> Any:
        if name not in stored:
            if own_lookup is not None:
                return own_lookup(dataset, name)
            raise AttributeError(f"{cls.__name__!r} object has no attribute {name!r}")
        channel.send("made up", attribute=f"{cls.__name__}.{name}")
        value = _of_torchvision(cls, name, batch.classes())
        value = Unread(batch.classes()) if value is None else value
        object.__setattr__(dataset, name, value)
        return value

    def item(_: Any, index: Any) -> Any:
        if isinstance(index, int) and index >= LENGTH:
            raise IndexError(index)
        return sample()

    setattr(cls, _MARK, True)
    if cls.__init__ is not object.__init__:
        cls.__init__ = construct
    cls.__getattr__, cls.__getitem__ = look_up, item
    cls.__repr__ = cls.__str__ = lambda _: f"<{cls.__name__}, not opened by the probe>"
    if hasattr(cls, "__len__"):
        cls.__len__ = lambda _: LENGTH
    if hasattr(cls, "__iter__"):
        cls.__iter__ = lambda _: (sample() for _ in range(LENGTH))


def _of_torchvision(cls: type, name: str, classes: int) -> Any:
    """Made-up values for the attributes of torchvision's datasets that scripts read, such as `targets`."""
    if not any(base.__module__.startswith("torchvision.") for base in cls.__mro__):
        return None
    names = [f"class {number}" for number in range(classes)]
    labels = [index % classes for index in range(LENGTH)]
    if name in ("samples", "imgs"):
        return [(f"{index}.png", label) for index, label in enumerate(labels)]
    by_name = dict(zip(names, range(classes)))
    return {"classes": names, "class_to_idx": by_name, "targets": labels, "labels": labels}.get(name)


def _is_unopened(dataset: Any) -> bool:
    if isinstance(dataset, data.ConcatDataset):
        return any(map(_is_unopened, dataset.datasets))
    return hasattr(dataset, _MARK) or (isinstance(dataset, data.Subset) and _is_unopened(dataset.dataset))


def _split(original: Function, dataset: Any, lengths: Any, *args: Any, **keywords: Any) -> Any:
    """`random_split`, accepting lengths that add up to the real data's length and not to the made-up one."""
    if not _is_unopened(dataset) or sum(lengths) <= 1 + 1e-6 or not len(dataset):
        return original(dataset, lengths, *args, **keywords)
    # A length computed from the made-up one, such as `len(data) - 70_000`, may be negative.
    sizes = [size if size >= 0 else LENGTH for size in map(operator.index, lengths)]
    return [data.Subset(dataset, [index % len(dataset) for index in range(size)]) for size in sizes]


def _looks_like_dataset(cls: Any) -> bool:
    """Whether it has a length and items, which is all that a DataLoader needs."""
    is_plain = type(cls) is type and not issubclass(cls, (torch.nn.Module, dict, list, tuple, str))
    return is_plain and hasattr(cls, "__len__") and hasattr(cls, "__getitem__")


def _build_class(batch: Batch, original: Function, /, *args: Any, **keywords: Any) -> Any:
    """Patch dataset-like classes without the base. Try the constructor first: it may be a vocabulary."""
    cls = original(*args, **keywords)
    if not _looks_like_dataset(cls) or issubclass(cls, data.Dataset) or "__init__" not in vars(cls):
        return cls

    def construct(own: Function, dataset: Any, /, *args: Any, **keywords: Any) -> None:
        try:
            own(dataset, *args, **keywords)
        except FileNotFoundError:
            if inspect.unwrap(type(dataset).__init__) is not own:
                raise  # let the subclass's wrapper handle it, so that its constructor stops
            _hollow_out(type(dataset), batch)
            dataset.__init__(*args, **keywords)

    if places.is_users(sys._getframe(2)):
        wrap(cls, "__init__", construct)
    return cls


def note_failure(error: BaseException) -> None:
    """Tells if the program ended for want of data that `--batch` stands in for."""
    for frame, _ in traceback.walk_tb(error.__traceback__):
        code = frame.f_code
        owner = type(frame.f_locals.get(code.co_varnames[0])) if code.co_argcount else type(None)
        if code.co_name != "__init__":
            is_due = issubclass(owner, data.dataloader._BaseDataLoaderIter) or (
                issubclass(owner, data.Dataset) and code.co_name in ("__getitem__", "__len__", "__iter__")
            )
            is_due &= isinstance(error, OSError)
        elif issubclass(owner, data.Dataset):
            is_due = _may_load(owner) and isinstance(error, _OF_MISSING_DATA)
        elif issubclass(owner, data.RandomSampler):
            is_due = "num_samples=0" in str(error)
        else:
            is_due = (
                isinstance(error, FileNotFoundError) and _looks_like_dataset(owner) and places.is_users(frame)
            )
        if is_due:
            return channel.send("no data")
    return None

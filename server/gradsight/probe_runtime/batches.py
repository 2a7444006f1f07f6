"""`--batch`: one value stands in for all that every DataLoader would load."""

from __future__ import annotations

import copy
import dis
import sys
from types import FrameType
from typing import Any, Callable, Iterator, Mapping

import torch
from torch.utils.data import DataLoader, RandomSampler

from . import channel
from .patching import Function, wrap

# Whether the program has been given made-up data. A check that depends on real values must then stay
# quiet. Read it as `batches.stood_in`, since it changes during the run.
stood_in = False

FALLBACK_LENGTH = 100  # of a loader whose sampler cannot count without the data
LEAST_CLASSES = 10  # a top-5 accuracy needs more classes than a small batch may show
# A pass that trains nothing, such as a validation, ends after this many batches.
IDLE_BATCHES = 8
IDLE_BATCHES_BY_HAND = 256  # more, since code that calls `next` may not expect the end


class Batch:
    """The expression's value. It is evaluated when first needed, so the program sets torch up itself."""

    def __init__(self, expression: str) -> None:
        self._expression = expression
        self._values: list[Any] = []

    def copy(self) -> Any:
        """A fresh copy, since the program may write to its batch."""
        value = self._value()
        with torch._C.DisableTorchFunction():
            return copy.deepcopy(value)

    def sample(self) -> Any:
        with torch._C.DisableTorchFunction():
            return _first_row(self.copy())

    def classes(self) -> int:
        """A number of classes that is greater than every label in the batch."""
        tensors = list(_tensors(self._value()))
        with torch._C.DisableTorchFunction():
            tops = [int(t.max()) for t in tensors if t.dtype in (torch.int64, torch.int32) and t.numel()]
        return max([LEAST_CLASSES, *(top + 1 for top in tops)])

    def _value(self) -> Any:
        global stood_in
        if not self._values:
            self._values.append(self._evaluate())
            stood_in = True
            channel.send("stand-in")
        return self._values[0]

    def _evaluate(self) -> Any:
        names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional}
        # Use a fixed seed, so that every run gets the same batch, and restore the program's random state.
        state = torch.default_generator.get_state()
        torch.default_generator.manual_seed(0)
        try:
            with torch.inference_mode(False), torch.no_grad():
                return copy.deepcopy(eval(compile(self._expression.strip(), "<batch>", "eval"), names))
        except Exception as error:
            cause = f"{type(error).__name__}: {str(error).rstrip('.')}"
            channel.give_up(
                "Unusable", f"The batch cannot be evaluated: {cause}. Only torch, nn and F are defined."
            )
        finally:
            torch.default_generator.set_state(state)


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, (list, tuple, Mapping)):
        for part in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(part)


def _first_row(value: Any) -> Any:
    """Undoes the default collation, which makes a list of strings and a tensor of all else."""
    if isinstance(value, torch.Tensor):
        return value[0] if value.dim() and len(value) else value
    if isinstance(value, Mapping):
        return {key: _first_row(part) for key, part in value.items()}
    if isinstance(value, (list, tuple)) and value:
        return value[0] if isinstance(value[0], str) else tuple(map(_first_row, value))
    return value


class _Pass:
    """One pass over a loader. No sampler, worker, dataset or `collate_fn` runs."""

    def __init__(self, loader: Any, batch: Batch, backwards: Callable[[], int]) -> None:
        self._loader, self._batch, self._backwards = loader, batch, backwards
        self._backwards_before, self._given = backwards(), 0
        try:
            self._length: int | None = DataLoader.__len__(loader)
        except TypeError:  # an iterable dataset has no length
            self._length = None

    def __iter__(self) -> _Pass:
        return self

    def __len__(self) -> int:
        return DataLoader.__len__(self._loader)

    def __next__(self) -> Any:
        is_idle = self._backwards() == self._backwards_before
        limit = IDLE_BATCHES if _is_in_for_loop(sys._getframe().f_back) else IDLE_BATCHES_BY_HAND
        if self._given == self._length or (is_idle and self._given >= limit):
            raise StopIteration
        self._given += 1
        return self._batch.copy()


def _is_in_for_loop(frame: FrameType | None) -> bool:
    return frame is not None and frame.f_code.co_code[frame.f_lasti] == dis.opmap["FOR_ITER"]


def _length(original: Function, loader: Any) -> int:
    try:
        return int(original(loader)) or FALLBACK_LENGTH
    except TypeError:  # it has none, as in a real run
        raise
    except Exception:
        return FALLBACK_LENGTH


def install(batch: Batch, backwards: Callable[[], int]) -> None:
    """`backwards` gives the number of backward calls so far."""
    for name in ("__iter__", "_get_iterator"):
        wrap(DataLoader, name, lambda _, loader: _Pass(loader, batch, backwards))
    wrap(DataLoader, "__len__", _length)
    # If the data files are missing, the dataset may be empty, and RandomSampler would refuse it.
    count = vars(RandomSampler)["num_samples"].fget
    RandomSampler.num_samples = property(lambda sampler: count(sampler) or FALLBACK_LENGTH)  # type: ignore[method-assign,assignment]

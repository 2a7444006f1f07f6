"""Datasets and loaders."""

from __future__ import annotations

from gradsight.domain import caveats
from gradsight.domain.shapes import ANY, Dim
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    NONE,
    Call,
    Const,
    Dict,
    Instance,
    Seq,
    Unknown,
    Value,
    constant,
    integer,
    is_integer,
    is_none,
    is_number,
    pack,
)
from gradsight.interp import recording
from gradsight.interp.builtins import builtin_functions, containers
from gradsight.interp.core import attributes, iteration
from gradsight.interp.state import Interpreter
from gradsight.libraries import vision_data
from gradsight.libraries.registry import define_class, does_nothing, field, method, named_arguments, put
from gradsight.libraries.torch import creation, label_ranges, proven_shapes
from gradsight.libraries.torch.operations import derived
from gradsight.libraries.torch.sizes import to_size

DATASET = define_class("torch.utils.data.Dataset", None, "torch.utils.data.IterableDataset")
TENSOR_DATASET = define_class("torch.utils.data.TensorDataset", DATASET)
LOADER = define_class("torch.utils.data.DataLoader")
does_nothing(DATASET, "__init__")


@method(TENSOR_DATASET, "__init__")
def _init_tensors(run: Interpreter, dataset: Instance, call: Call) -> Value:
    put(run, dataset, "tensors", run.unknown() if call.more_args else pack(*call.args))
    return NONE


@method(TENSOR_DATASET, "__getitem__")
def _row(run: Interpreter, dataset: Instance, call: Call) -> Value:
    tensors = field(run, dataset, "tensors")
    if not isinstance(tensors, Seq):
        return run.unknown()
    return pack(*(attributes.subscript(run, tensor, call.args[0]) for tensor in tensors.values))


@method(TENSOR_DATASET, "__len__")
def _rows(run: Interpreter, dataset: Instance, call: Call) -> Value:
    return builtin_functions.length(run, attributes.subscript(run, field(run, dataset, "tensors"), Const(0)))


@method(LOADER, "__init__")
def _init_loader(run: Interpreter, loader: Instance, call: Call) -> Value:
    given = named_arguments(call, "dataset batch_size shuffle sampler batch_sampler num_workers collate_fn")
    in_doubt = call.more_kwargs or not is_none(given.get("batch_sampler"))
    loader.attributes.update({"batch_size": run.unknown("int") if in_doubt else Const(1), **given}.items())
    return NONE


@method(LOADER, "__len__")
def _batches(run: Interpreter, loader: Instance, call: Call) -> Value:
    return Unknown(attributes.symbol_of(run, loader).child("len"), "int")


def _batch_size(run: Interpreter, loader: Instance) -> Dim:
    wanted = field(run, loader, "batch_size")
    size, total = integer(wanted), integer(builtin_functions.length(run, field(run, loader, "dataset")))
    if size == 1 or (size is None and isinstance(wanted, Unknown) and wanted.symbol.default == 1):
        return to_size(wanted)
    drops_last = constant(loader.attributes.get("drop_last"))
    is_full = drops_last or (
        size and total and total % size == 0 and is_none(loader.attributes.get("sampler"))
    )
    if size and is_full and is_none(loader.attributes.get("collate_fn")):  # it may change the length
        return size
    # The last batch may be smaller.
    batch = attributes.symbol_of(run, loader).child("batch")
    batch.name, batch.whole, batch.many = "batch", True, True
    batch.is_batch_size = True
    batch.least = 2 if size and total and total > 1 else None
    return batch


@method(LOADER, "__iter__")
def _iterate(run: Interpreter, loader: Instance, call: Call) -> Value:
    dataset, size = field(run, loader, "dataset"), _batch_size(run, loader)
    is_custom = not is_none(loader.attributes.get("collate_fn")) or is_none(field(run, loader, "batch_size"))
    is_whole = all(is_none(loader.attributes.get(name)) for name in ("sampler", "batch_sampler"))
    sample = run.unknown() if is_custom else run.each(dataset, lambda option: _sample(run, option, is_whole))
    found = iteration.samples(
        lambda _: _collate(run, sample, size, 0, is_custom), _batches(run, loader, call)
    )
    if run.watched:
        recording.note_batch(run, found.values[0], to_size(loader.attributes.get("batch_size")), is_custom)
    return found


def _sample(run: Interpreter, dataset: Value, is_whole: bool) -> Value:
    if (known := vision_data.sample(run, dataset, is_whole)) is not None:
        return known
    if isinstance(dataset, Seq) and dataset.items:
        return dataset.values[0]
    is_indexed = isinstance(dataset, Tensor) or (
        isinstance(dataset, Instance) and dataset.cls.find("__getitem__")
    )
    return attributes.subscript(run, dataset, run.unknown("int")) if is_indexed else run.unknown_here()


def _collated_dtype(number: Value) -> str:
    """The dtype of a batch of such numbers. An unknown float has none: it may be a numpy float32."""
    if isinstance(number, Unknown):
        return "int64" if number.kind == "int" and number.symbol.whole else ""
    return {bool: "bool", int: "int64", float: "float64"}[type(constant(number))]


def _collate(run: Interpreter, sample: Value, size: Dim, depth: int, is_custom: bool = False) -> Value:
    def stack(value: Value) -> Value:
        if isinstance(value, Tensor):
            batch = derived(run, (size, *value.shape), [value], "stack")
            batch.dtype, batch.device, batch.domain = value.dtype, value.device, value.domain
            batch.exact_dtype, batch.extremes = value.exact_dtype, label_ranges.of(value)
            batch.caveats |= value.caveats & caveats.UNPROVEN_DTYPE
            proven_shapes.settle(batch, (size, *value.proven))
            return batch
        if is_number(value):
            batch = Tensor(
                (size,), run.here, dtype="int" if is_integer(value) else "other float", device="cpu"
            )
            batch.exact_dtype = _collated_dtype(value)
            return batch
        if isinstance(value, Unknown) and value.kind == "array" and value.exact_dtype:
            coarse = creation.DTYPES.get(value.exact_dtype, "")
            return Tensor(
                (size, *value.shape), run.here, dtype=coarse, exact_dtype=value.exact_dtype, device="cpu"
            )
        if isinstance(value, Seq) and value.gap is None and depth < 3:
            return containers.new_list(run, [_collate(run, item, size, depth + 1) for item in value.values])
        if isinstance(value, Dict) and depth < 3:
            entries = {key: _collate(run, item, size, depth + 1) for key, item in value.entries.items()}
            return Dict(entries, dict(value.keys), run.pc, value.is_open)
        item = value if isinstance(value, Unknown) else run.unknown_here()
        return Unknown(
            item.symbol.child("batch"),
            shape=(size, *(item.shape if item.kind == "array" else ANY)),
            is_data=not is_custom,
        )

    return run.each(sample, stack)

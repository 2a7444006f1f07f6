"""Chooses the device, and stands in for one that the script names but the machine lacks."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
import time
from types import SimpleNamespace
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from . import channel, places
from .patching import Function, wrap
from .tape import storage_key, tensors_in

_MEMORY = 16 << 30
_NO_OPS = (
    "init set_device synchronize empty_cache ipc_collect reset_peak_memory_stats reset_max_memory_allocated "
    "reset_max_memory_cached reset_accumulated_memory_stats set_per_process_memory_fraction set_rng_state"
).split()
_ZEROS = "current_device memory_allocated max_memory_allocated memory_reserved max_memory_reserved".split()
_TYPES = "Float Double Half BFloat16 Long Int Short Char Byte Bool".split()


def choose(wanted: str) -> str:
    if wanted in ("cpu", "mps"):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    # Unlike is_available(), this does not start CUDA, so the script can still set CUDA_VISIBLE_DEVICES.
    has_cuda = wanted in ("auto", "cuda") and torch.cuda.device_count() > 0
    getattr(torch.cuda.device_count, "cache_clear", lambda: None)()
    found = "cuda" if has_cuda else "mps" if wanted != "cpu" and torch.backends.mps.is_available() else "cpu"
    if wanted not in ("auto", found):
        channel.give_up(
            "Unusable",
            f"PyTorch {torch.__version__} in {sys.executable} finds no {wanted} device. "
            "Leave out --device, or probe on a machine that has one.",
        )
    return found


def install(device: str, replicas: int) -> StandIn | None:
    _one_process_group(device)
    if device == "cuda":
        if replicas > torch.cuda.device_count():
            _claim_gpus(replicas)
        getattr(torch.cuda.device_count, "cache_clear", lambda: None)()
        return None
    stand_in = StandIn(device)
    _imitate_cuda(stand_in)
    if replicas > 1:
        _claim_gpus(replicas)
    if device == "cpu" and torch.backends.mps.is_available():
        for owner in (torch.backends.mps, getattr(torch, "mps", None)):
            wrap(owner, "is_available", lambda _: False)
    return stand_in


def _for_the_user(answer: Any) -> Function:
    """Torch and other libraries get the truth, since they would act on it natively."""
    return lambda original, *args: answer if places.is_users(sys._getframe(2)) else original(*args)


def _claim_gpus(count: int) -> None:
    """So that `if torch.cuda.device_count() > 1` takes the branch that is to be imitated."""
    wrap(torch.cuda, "device_count", _for_the_user(count))
    wrap(torch.cuda, "is_available", _for_the_user(True))


class StandIn:
    """Rewrites devices. A move copies once, as a real one does, or tensors would alias that never do."""

    def __init__(self, device: str) -> None:
        self.device = torch.device(device)
        self.moved: dict[int, StorageWeakRef] = {}  # the storages that would be on the GPU
        self._limit = 10_000

    def lacks(self, device: Any) -> bool:
        if isinstance(device, (str, torch.device)):
            kind = str(device).partition(":")[0]
            return kind in ("cuda", "mps") and kind != self.device.type
        return type(device) is int

    def instead_of(self, device: Any) -> Any:
        return self.device if self.lacks(device) else device

    def mark(self, tensor: Any) -> Any:
        if isinstance(tensor, torch.Tensor) and self.device.type == "cpu" and (key := storage_key(tensor)):
            if key not in self.moved:
                self.moved[key] = StorageWeakRef(tensor.untyped_storage())
            if len(self.moved) > self._limit:
                self.moved = {
                    key: storage for key, storage in list(self.moved.items()) if not storage.expired()
                }
                self._limit = 10_000 + 2 * len(self.moved)
        return tensor

    def is_moved(self, tensor: torch.Tensor) -> bool:
        return storage_key(tensor) in self.moved

    def follow(self, name: str, args: Any, outputs: Any) -> None:
        """What is computed from a tensor on the GPU is there too."""
        if self.moved and outputs and name != "cpu" and any(map(self.is_moved, tensors_in(args))):
            for output in outputs:
                if output is not args[0]:
                    self.mark(output)

    def rewrite(self, function: Any, name: str, args: Any, keywords: Any) -> tuple[Any, Any, Any]:
        if keywords and self.lacks(keywords.get("device")) and name not in ("cuda", "device"):
            keywords = {**keywords, "device": self.device}
            if name != "_parse_to":
                return functools.partial(self._move if name == "to" else self._make, function), args, keywords
        if name not in _REWRITTEN or not args:
            return function, args, keywords
        if name == "cuda":
            return functools.partial(self._move, torch.Tensor.to), (args[0], self.device), {}
        if name == "to" and len(args) > 1 and self.lacks(args[1]):
            return functools.partial(self._move, function), (args[0], self.device, *args[2:]), keywords
        if name == "type" and len(args) > 1 and isinstance(args[1], str) and self.device.type == "cpu":
            return function, (args[0], args[1].replace(".cuda", ""), *args[2:]), keywords
        if name in ("_parse_to", "device") and type(args[0]) is int:
            return function, (torch.device("cuda", args[0]), *args[1:]), keywords
        if name == "cpu" and self.is_moved(args[0]):
            return torch.Tensor.clone, args[:1], {}
        if name == "pin_memory":
            return torch.Tensor.clone, args[:1], {}
        if name == "record_stream":
            return lambda *_: None, args, {}
        if name == "is_cuda" and self.is_moved(args[0]) and _is_asked_by_the_user():
            return lambda _: True, args, {}
        return function, args, keywords

    def _note(self) -> None:
        channel.note(
            f"The program asks for a GPU that is not here, so the {self.device.type} stood in for it."
        )

    def _make(self, function: Function, *args: Any, **keywords: Any) -> Any:
        self._note()
        keywords.pop("pin_memory", None)
        return self.mark(function(*args, **keywords))

    def _move(self, function: Function, tensor: torch.Tensor, *args: Any, **keywords: Any) -> Any:
        self._note()
        result = function(tensor, *args, **keywords)
        is_first = (
            result is tensor
            and self.device.type == "cpu"
            and storage_key(tensor)
            and not self.is_moved(tensor)
        )
        return self.mark(result.clone() if is_first else result)


def _is_asked_by_the_user() -> bool:
    outside = (
        frame for frame in places.frames(sys._getframe(2)) if frame.f_code.co_name != "__torch_function__"
    )
    return places.is_users(next(outside))


_REWRITTEN = {"cuda", "to", "type", "cpu", "pin_memory", "record_stream", "is_cuda", "_parse_to", "device"}


class _Event:
    def __init__(self, *_: Any, **__: Any) -> None:
        self.time = 0.0

    def record(self, *_: Any) -> None:
        self.time = time.perf_counter()

    def elapsed_time(self, later: _Event) -> float:
        return (later.time - self.time) * 1000

    def _done(self, *_: Any) -> bool:
        return True

    query = wait = synchronize = _done


class _Stream(contextlib.nullcontext):  # type: ignore[type-arg]
    def __init__(self, *_: Any, **__: Any) -> None:
        super().__init__()

    def record_event(self, event: _Event | None = None) -> _Event:
        return event or _Event()

    query = wait_stream = wait_event = synchronize = _Event._done


def _imitate_cuda(stand_in: StandIn) -> None:
    name = f"{stand_in.device.type} (standing in)"
    answers = {
        **dict.fromkeys(_NO_OPS),
        **dict.fromkeys(_ZEROS, 0),
        **dict.fromkeys(("stream", "current_stream", "default_stream"), _Stream()),
        "get_device_name": name,
        "get_device_capability": (8, 0),
        "get_device_properties": SimpleNamespace(name=name, total_memory=_MEMORY, major=8, minor=0),
        "get_rng_state": torch.zeros(16, dtype=torch.uint8),
        "is_bf16_supported": True,
        "mem_get_info": (_MEMORY, _MEMORY),
        "memory_summary": "",
    }
    for function, answer in answers.items():
        wrap(torch.cuda, function, functools.partial(_answer, answer))
    for kind, imitation in (("Event", _Event), ("Stream", _Stream), ("device", _Stream)):
        setattr(torch.cuda, kind, _for_the_users_calls(getattr(torch.cuda, kind), imitation))
    for kind in _TYPES:
        setattr(torch.cuda, f"{kind}Tensor", getattr(torch, f"{kind}Tensor"))

    def make_generator(device: Any = "cpu") -> Any:
        return generator(stand_in.instead_of(device))

    def set_type(original: Function, kind: Any) -> None:
        original(kind.replace(".cuda", "") if isinstance(kind, str) else kind)

    def restore(storage: Any, location: str) -> Any:
        return storage if stand_in.lacks(location) else None

    generator = torch.Generator
    torch.Generator = _for_the_users_calls(generator, make_generator)  # type: ignore[misc]
    wrap(torch, "set_default_device", lambda original, device: original(stand_in.instead_of(device)))
    wrap(torch, "set_default_tensor_type", set_type)
    torch.serialization.register_package(11, lambda _: None, restore)


def _answer(answer: Any, original: Function, /, *args: Any, **keywords: Any) -> Any:
    is_torch = re.match(r"torch(\.|$)", sys._getframe(2).f_globals.get("__name__", ""))
    return original(*args, **keywords) if is_torch else answer


def _for_the_users_calls(original: Any, imitation: Function) -> Any:
    """A class that torch can still use in annotations, `isinstance` and as a base."""

    class StandsIn(type(original)):  # type: ignore[misc]
        def __call__(cls, *args: Any, **keywords: Any) -> Any:
            if cls is not stand_in:
                return super().__call__(*args, **keywords)
            is_torch = re.match(r"torch(\.|$)", sys._getframe(1).f_globals.get("__name__", ""))
            return (original if is_torch else imitation)(*args, **keywords)

        def __instancecheck__(cls, instance: object) -> bool:
            return isinstance(instance, original) if cls is stand_in else super().__instancecheck__(instance)

    stand_in = StandsIn(original.__name__, (original,), {"__module__": original.__module__})
    return stand_in


def _one_process_group(device: str) -> None:
    """Lets a script for torchrun run as a group of one."""
    if not torch.distributed.is_available():
        return

    def join(
        original: Function, backend: Any = None, init_method: Any = None, *args: Any, **keywords: Any
    ) -> Any:
        if device != "cuda":
            backend = "gloo"
            keywords.pop("device_id", None)
        is_launched = "RANK" in os.environ or keywords.get("world_size", -1) > 0 or len(args) > 1
        has_address = "MASTER_ADDR" in os.environ or init_method not in (None, "env://")
        is_alone = int(os.environ.get("WORLD_SIZE", keywords.get("world_size", 1))) == 1
        if (not is_launched or (is_alone and not has_address)) and not args and "store" not in keywords:
            os.environ.update(RANK="0", LOCAL_RANK="0", WORLD_SIZE="1")
            keywords.update(store=torch._C._distributed_c10d.HashStore(), rank=0, world_size=1)
            channel.note("The process group had one member.")
            return original(backend, **keywords)
        return original(backend, init_method, *args, **keywords)

    def distribute(original: Function, wrapper: Any, module: Any, *args: Any, **keywords: Any) -> None:
        keywords.update(dict.fromkeys(("device_ids", "output_device")[len(args) :]))
        original(wrapper, module, *[None] * len(args[:2]), *args[2:], **keywords)

    wrap(torch.distributed, "init_process_group", join)
    if device != "cuda":
        wrap(torch.nn.parallel.DistributedDataParallel, "__init__", distribute)
        wrap(
            torch.distributed,
            "barrier",
            lambda original, *args, device_ids=None, **more: original(*args, **more),
        )
        # It refuses any other device, and in a group of one it is an ordinary batch norm.
        wrap(torch.nn.SyncBatchNorm, "convert_sync_batchnorm", lambda _, module, *__, **___: module)

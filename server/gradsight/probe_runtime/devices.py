"""Chooses the device, and stands in for one that the script names but the machine lacks."""

from __future__ import annotations

import functools
import os
import sys
from typing import Any

import torch
from torch.multiprocessing.reductions import StorageWeakRef

from . import channel, cuda_api, environment, places
from .patching import Function, wrap
from .tape import storage_key, tensors_in


def choose(wanted: str) -> str:
    if wanted in ("cpu", "mps"):
        os.environ["CUDA_VISIBLE_DEVICES"] = "-1"
    # Unlike is_available(), this does not start CUDA, so the script can still set CUDA_VISIBLE_DEVICES.
    gpus = torch.cuda.device_count() if wanted in ("auto", "cuda") else 0
    if gpus == 1:  # makes a kernel's error appear on its own line; with several GPUs, NCCL could deadlock
        os.environ.setdefault("CUDA_LAUNCH_BLOCKING", "1")
    getattr(torch.cuda.device_count, "cache_clear", lambda: None)()
    found = "cuda" if gpus else "mps" if wanted != "cpu" and torch.backends.mps.is_available() else "cpu"
    if wanted not in ("auto", found):
        message = f"PyTorch {torch.__version__} in {sys.executable} finds no {wanted} device."
        channel.give_up("NoDevice", message)
    return found


def install(device: str, replicas: int) -> StandIn | None:
    _one_process_group(device)
    if device == "cuda":
        if replicas > torch.cuda.device_count():
            _claim_gpus(replicas)
        getattr(torch.cuda.device_count, "cache_clear", lambda: None)()
        return None
    stand_in = StandIn(device)
    _hide_gpus()
    cuda_api.imitate(stand_in)
    if replicas > 1:
        _claim_gpus(replicas)
    if device == "cpu" and torch.backends.mps.is_available():
        for owner in (torch.backends.mps, getattr(torch, "mps", None)):
            wrap(owner, "is_available", lambda _: False)
    return stand_in


def _hide_gpus() -> None:
    """Hide all GPUs, from torch and from the driver, even if the script sets CUDA_VISIBLE_DEVICES."""
    environment.pin("CUDA_VISIBLE_DEVICES", "-1")
    wrap(torch.cuda, "device_count", lambda _: 0)
    wrap(torch.cuda, "is_available", lambda _: False)


def _for_the_user(answer: Any) -> Function:
    """A wrapper that gives `answer` to the user's code only. Libraries need the real one to work."""
    return lambda original, *args: answer if places.is_users(sys._getframe(2)) else original(*args)


def _claim_gpus(count: int) -> None:
    """Report `count` GPUs, so that `if torch.cuda.device_count() > 1` takes the imitated branch."""
    for owner in (torch.cuda, getattr(torch, "accelerator", None)):
        wrap(owner, "device_count", _for_the_user(count))
        wrap(owner, "is_available", _for_the_user(True))


class StandIn:
    """Replaces a missing GPU with another device. A move still copies, or unrelated tensors would alias."""

    def __init__(self, device: str) -> None:
        self.device, self.is_cpu = torch.device(device), device == "cpu"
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
        is_there = isinstance(tensor, torch.Tensor) and (self.is_cpu or not tensor.is_cpu)
        if is_there and (key := storage_key(tensor)):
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
        if outputs and name != "cpu" and any(map(self.is_moved, tensors_in(args))):
            for output in outputs:
                if output is not args[0]:
                    self.mark(output)

    def rewrite(self, function: Any, name: str, args: Any, keywords: Any) -> tuple[Any, Any, Any]:
        if keywords and self.lacks(keywords.get("device")) and name not in ("cuda", "device"):
            keywords = {**keywords, "device": self.device}
            if name != "_parse_to":
                return functools.partial(self.move if name == "to" else self._make, function), args, keywords
        if name not in REWRITTEN or not args:
            return function, args, keywords
        if name == "cuda":
            return functools.partial(self.move, torch.Tensor.to), (args[0], self.device), {}
        if name == "to" and len(args) > 1 and self.lacks(args[1]):
            return functools.partial(self.move, function), (args[0], self.device, *args[2:]), keywords
        if name == "type" and (kind := cuda_api.cpu_type(args[1] if args[1:] else keywords.get("dtype"))):
            return functools.partial(self.move, torch.Tensor.to), (args[0], self.device, kind.dtype), {}
        if name in ("_parse_to", "device") and type(args[0]) is int:
            return function, (torch.device("cuda", args[0]), *args[1:]), keywords
        if name == "cpu" and self.is_cpu and self.is_moved(args[0]):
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

    def move(self, function: Function, tensor: torch.Tensor, *args: Any, **keywords: Any) -> Any:
        self._note()
        result = function(tensor, *args, **keywords)
        is_first = result is tensor and self.is_cpu and storage_key(tensor) and not self.is_moved(tensor)
        return self.mark(result.clone() if is_first else result)


def _is_asked_by_the_user() -> bool:
    outside = (
        frame for frame in places.frames(sys._getframe(2)) if frame.f_code.co_name != "__torch_function__"
    )
    return places.is_users(next(outside))


REWRITTEN = {"cuda", "to", "type", "cpu", "pin_memory", "record_stream", "is_cuda", "_parse_to", "device"}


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
        # SyncBatchNorm needs a GPU, and in a group of one it is an ordinary batch norm, so do not convert.
        wrap(torch.nn.SyncBatchNorm, "convert_sync_batchnorm", lambda _, module, *__, **___: module)

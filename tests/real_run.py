"""Run a program that has files of its own under real torch, and note what each backward did."""

import contextlib
import gc
import io
import os
import random
import runpy
import sys
import warnings
from dataclasses import dataclass, field
from unittest import mock

import numpy
import torch
from torch.utils._pytree import tree_map


@dataclass
class Outcome:
    error: str = ""
    losses: list = field(default_factory=list)
    gradient_norms: list = field(default_factory=list)


def run_folder(folder, replicas=1):
    outcome, modules = Outcome(), set(sys.modules)
    for seed in (torch.manual_seed, random.seed, numpy.random.seed):
        seed(0)
    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(folder)  # a program may save a file
        stack.enter_context(mock.patch.object(sys, "path", [str(folder), *sys.path]))
        stack.enter_context(mock.patch.object(sys, "argv", ["main.py"]))
        stack.enter_context(mock.patch.object(sys, "dont_write_bytecode", True))
        stack.enter_context(mock.patch.object(torch.Tensor, "backward", _recording(outcome)))
        stack.enter_context(contextlib.redirect_stdout(io.StringIO()))
        stack.enter_context(warnings.catch_warnings())
        stack.enter_context(torch.enable_grad())  # a program may leave it off
        if torch.distributed.is_available():
            stack.enter_context(_process_groups_freed_last())
        warnings.simplefilter("ignore")
        if replicas > 1:
            stack.enter_context(mock.patch.object(torch.nn.DataParallel, "forward", _in_turn(replicas)))
        try:
            runpy.run_path(str(folder / "main.py"), run_name="__main__")
        except Exception as error:
            outcome.error = f"{type(error).__name__}: {error}"
    for name in set(sys.modules) - modules:
        if str(folder) in repr(sys.modules[name]):
            del sys.modules[name]
    return outcome


@contextlib.contextmanager
def _process_groups_freed_last():
    """Hold each process group until the program's DistributedDataParallel is gone.

    Freeing a group waits for its threads, which may need the GIL. Python lets go of the GIL for that,
    but DDP's reducer does not, so it can deadlock if it has the last reference.
    """
    distributed, groups = torch.distributed, []
    start = distributed.init_process_group

    def started(*args, **kwargs):
        start(*args, **kwargs)
        groups.append(distributed.group.WORLD)

    with mock.patch.object(distributed, "init_process_group", started):
        yield
    if distributed.is_initialized():
        distributed.destroy_process_group()  # a program that raises leaves its group behind
    if groups:
        gc.collect()
        groups.clear()


def _recording(outcome):
    backward = torch.Tensor.backward

    def recorded(loss, *args, **kwargs):
        outcome.losses.append(loss.detach().sum().item())
        leaves = graph_leaves(loss.grad_fn)
        backward(loss, *args, **kwargs)
        squares = [leaf.grad.to_dense().square().sum().item() for leaf in leaves if leaf.grad is not None]
        outcome.gradient_norms.append(sum(squares) ** 0.5)

    return recorded


def graph_leaves(root):
    nodes = [root] if root else []
    known = set(nodes)
    for node in nodes:
        fresh = {parent for parent, _ in node.next_functions if parent} - known
        known |= fresh
        nodes += fresh
    return [node.variable for node in nodes if hasattr(node, "variable")]


def _in_turn(replicas):
    """DataParallel's scatter and gather, with the replicas run one after the other on the CPU."""

    def forward(wrapper, *args, **kwargs):
        def replica(index):
            share = tree_map(lambda v: v.chunk(replicas)[index] if torch.is_tensor(v) else v, (args, kwargs))
            return wrapper.module(*share[0], **share[1])

        def gather(*parts):
            return torch.cat([torch.atleast_1d(p) for p in parts]) if torch.is_tensor(parts[0]) else parts[0]

        return tree_map(gather, *map(replica, range(replicas)))

    return forward

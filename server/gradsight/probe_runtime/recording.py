"""For the trial of a fix: seeds the program, and sends its gradients at each backward and step."""

from __future__ import annotations

import multiprocessing
import os
import random
import sys
from collections import Counter
from typing import Any, Iterable

import torch

from . import channel, places
from .patching import Function, when_imported, wrap
from .sketches import sketch
from .tape import ByIdentity, walk

SEED = 0


class Recorder:
    """Replaces autograd's engine, so that it also sees the backward calls inside checkpointed blocks."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine
        self.names: Function = dict  # of the parameters, by identity
        self._keys = ByIdentity()
        self._counts: Counter[str] = Counter()
        self._reached: list[Any] | None = None  # a list while a backward runs
        self._backwards = 0
        # Running steps, with their gradients at the start.
        self._steps: list[tuple[Any, int, dict[str, Any]]] = []
        self._eps = 0.0

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def key(self, leaf: Any) -> str:
        """A key for a leaf, by order of creation, since a fix may change names and the graph."""
        if self._keys.get(leaf) is None:
            with torch._C.DisableTorchFunction():
                is_plain = not isinstance(leaf, torch.nn.Parameter)
                kind = f"tensor {list(leaf.shape)}" if is_plain and not leaf.is_nested else "parameter"
            self._counts[kind] += 1
            self._keys.set(leaf, f"{kind} {self._counts[kind]}")
        return str(self._keys.get(leaf))

    def note_precision(self, saved: torch.Tensor) -> None:
        """Under autocast a float32 gradient is only as exact as what it was computed from."""
        if saved.is_floating_point():
            self._eps = max(self._eps, torch.finfo(saved.dtype).eps)

    def run_backward(self, *args: Any, **keywords: Any) -> Any:
        if torch._C._functorch.peek_interpreter_stack() is not None and not keywords.get("accumulate_grad"):
            return self._engine.run_backward(*args, **keywords)  # a transform hides its tensors
        outer = self._reached
        reached = self._reached = [] if outer is None else outer
        try:
            if keywords.get("accumulate_grad"):
                reached += _leaves(args[0] if args else keywords["tensors"])
            result = self._engine.run_backward(*args, **keywords)
        finally:
            self._reached = outer
        if outer is None:
            self._backwards += 1
            if keywords.get("accumulate_grad"):
                self._send("backward", self._of_leaves(reached))
            else:
                self._send("grad", self._sketched((f"result {n + 1}", g, "") for n, g in enumerate(result)))
        return result

    def before_step(self, optimizer: Any, *_: Any) -> None:
        self._steps.append((optimizer, self._backwards, self._of_optimizer(optimizer)))

    def after_step(self, optimizer: Any, *_: Any) -> None:
        while self._steps:  # a step that raised has left its entry
            stepped, backwards, gradients = self._steps.pop()
            if stepped is optimizer:
                has_closure = backwards != self._backwards
                self._send("step", self._of_optimizer(optimizer) if has_closure else gradients)
                return

    def _of_optimizer(self, optimizer: Any) -> dict[str, Any]:
        return self._of_leaves(weight for group in optimizer.param_groups for weight in group["params"])

    def _of_leaves(self, leaves: Iterable[Any]) -> dict[str, Any]:
        def gradients() -> Iterable[tuple[str, Any, str]]:
            names = self.names()
            for identity, leaf in {id(leaf): leaf for leaf in leaves}.items():
                yield self.key(leaf), leaf.grad, names.get(identity, ("",))[0]

        return self._sketched(gradients())

    def _sketched(self, gradients: Iterable[tuple[str, Any, str]]) -> dict[str, Any]:
        try:
            with torch._C.DisableTorchFunction(), torch.no_grad():
                return {key: [name, sketch(gradient)] for key, gradient, name in gradients}
        except Exception:
            channel.own_error()
            return {}

    def _send(self, kind: str, gradients: dict[str, Any]) -> None:
        channel.send(
            "gradients",
            kind=kind,
            process=f"{multiprocessing.current_process().name} {os.environ.get('RANK', '')}",
            place=str(places.here(sys._getframe())),
            seed=torch.initial_seed(),
            eps=self._eps,
            gradients=gradients,
        )


def _leaves(roots: Any) -> list[Any]:
    with torch._C.DisableTorchFunction():
        tensors = [root for root in roots if isinstance(root, torch.Tensor)]
        edges = [root.node for root in roots if not isinstance(root, torch.Tensor)]
        nodes = walk([*edges, *(root.grad_fn for root in tensors)])
        own = [root for root in tensors if root.is_leaf]
        return [*own, *(node.variable for node in nodes if hasattr(node, "variable"))]


def install() -> Recorder:
    """Call before the tracer is installed, since the tracer's step hook may end the process."""
    random.seed(SEED)
    when_imported("numpy.random", lambda module: module.seed(SEED))
    torch.manual_seed(SEED)
    variable: Any = torch.autograd.Variable
    recorder = variable._execution_engine = Recorder(variable._execution_engine)

    def made(original: Function, *args: Any, **keywords: Any) -> Any:
        leaf = original(*args, **keywords)
        recorder.key(leaf)
        return leaf

    for kind in (torch.nn.Parameter, torch.nn.UninitializedParameter, variable):
        wrap(kind, "__new__", made)
    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_pre_hook(recorder.before_step)
    optimizers.register_optimizer_step_post_hook(recorder.after_step)
    return recorder

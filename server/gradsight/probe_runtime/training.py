"""Backward calls and optimizer steps: what they show."""

from __future__ import annotations

import math
import sys
import weakref
from collections import Counter
from contextlib import nullcontext
from itertools import islice
from typing import Any

import torch

from . import batches, channel, errors, places
from .coverage import Coverage
from .flows import Flows
from .losses import Losses
from .patching import Function
from .places import Place
from .saves import Saves
from .silent.check import Backward, Step, has_gradient, weights_of
from .silent.checks import Checks
from .stopping import Stopping
from .tape import ByIdentity, Operation, has_values, is_nonzero, operation_of, walk

MAX_DERIVATIVES = 10_000
_SMALL_LEAF = 10_000  # a larger leaf that is not a parameter is a batch, so is not kept
_SAMPLED_LEAVES = 8  # whose gradients are read around each backward
_KEPT_LOSSES = 256  # with --until a run may be long
_SIGNATURES = {
    "backward": ("self", "gradient", "retain_graph", "create_graph"),
    "autograd.backward": ("tensors", "grad_tensors", "retain_graph", "create_graph"),
    "grad": ("outputs", "inputs", "grad_outputs", "retain_graph", "create_graph"),
}


class BackwardCall:
    """A call of `Tensor.backward`, `autograd.backward` or `autograd.grad`."""

    def __init__(self, function: str, args: Any, keywords: dict[str, Any]) -> None:
        names = _SIGNATURES[function]
        given = {**dict(zip(names, args)), **keywords}
        roots, gradients = (_listed(given.get(name)) for name in (names[0], names[-3]))
        pairs = zip(roots, [*gradients, *[None] * len(roots)])
        known = [(root, gradient) for root, gradient in pairs if isinstance(root, torch.Tensor)]
        self.function, self.stack = function, places.stack(sys._getframe())
        self.place = self.stack[0] if self.stack else None
        self.roots = [root for root, _ in known]
        self.gradients = [gradient if isinstance(gradient, torch.Tensor) else None for _, gradient in known]
        self.has_loss_as_argument = function != "backward" or not any(g is not None for g in self.gradients)
        self.inputs = _listed(given.get("inputs"))
        self.has_inputs = given.get("inputs") is not None
        self.creates_graph = bool(given.get("create_graph"))
        self.frees = not (self.creates_graph if given.get("retain_graph") is None else given["retain_graph"])
        # A derivative that goes into a loss is part of the forward pass.
        self.trains = function != "grad" or not self.creates_graph


def _listed(value: Any) -> list[Any]:
    return list(value) if isinstance(value, (list, tuple)) else [value]


def _non_finite(tensor: Any) -> str:
    if not has_values(tensor):
        return ""
    if math.isfinite(tensor.item()) if tensor.numel() == 1 else torch.isfinite(tensor).all():
        return ""
    return "NaN" if torch.isnan(tensor).any() else "infinite"


def _sampled_leaves(nodes: list[Any]) -> list[Any]:
    return list(islice((node.variable for node in nodes if hasattr(node, "variable")), _SAMPLED_LEAVES))


def _holds_gradient(leaf: Any) -> bool:
    return has_values(gradient := leaf.grad) and is_nonzero(gradient)


def _step_of(optimizer: Any) -> Step:
    return Step(optimizer, weights_of(optimizer), places.here(sys._getframe()))


def _skips_itself(optimizer: Any) -> bool:
    """Whether a fused optimizer skips this step. A scaler calls it even after an overflow."""
    with torch._C.DisableTorchFunction():
        return bool(getattr(optimizer, "found_inf", False))


class Training:
    def __init__(self, device: str, extra_seconds: float, measures: bool) -> None:
        self.device = device
        self.modules = ByIdentity()  # to where each was made
        self.origins = ByIdentity()  # from a tensor without a graph to what cut it off, or gathered it
        self.optimizers = ByIdentity()  # to the number of steps
        self.saves, self.losses = Saves(self.modules), Losses()
        self.flows = Flows(self.modules, self.optimizers) if measures else None
        self.optimizer_places = self.flows.optimizer_places if self.flows else ByIdentity()
        self.checks = Checks(self)
        self.backwards = self.steps = self.stepping = 0
        self.stopping = Stopping(self.optimizers, extra_seconds, self.conclude)
        self.coverage = Coverage()
        self.on_leaf: Function | None = None  # told of a tensor that is made to require grad
        self.has_had_optimizer = False
        self.has_nested_backward = False  # the outer graph then does not show all leaves
        self.discarded: set[Place | None] = set()  # backward calls whose gradients were cleared unused
        self.is_accumulating = False  # whether the latest backward goes into `.grad`
        self.derivatives: list[tuple[Operation, Any]] = []  # sums, in the order of the backward
        self.unused: dict[Place | None, None] = {}  # places that made a scalar with a graph
        self._reached: set[Place | None] = set()
        self.watched: Counter[Place | None] = Counter()  # operations watched for NaN since the last backward
        self._last: BackwardCall | None = None
        self._weights: dict[int, tuple[Any, int]] = {}  # each leaf that was reached, with its version then
        self._stepped: dict[int, tuple[Any, Place | None]] = {}  # each stepped weight, and where
        self._fresh: dict[int, Place | None] = {}  # gradients that no step has used, and their backward
        self._nonzero: set[int] = set()  # leaves with a nonzero gradient after their last backward
        self._inner: list[Any] = []  # optimizers that have stepped inside the step that is running
        self._old_losses: list[tuple[Any, Place | None, int]] = []  # weakly, with place and step
        self._has_seen_non_finite = False

    def backward(self, function: str, original: Function, args: Any, keywords: dict[str, Any]) -> Any:
        if self.saves.damaged is not None:
            if self.flows is not None and function != "grad":
                self.flows.inner_backward(BackwardCall(function, args, keywords).roots)
            self.coverage.note_inner_backward()
            self.has_nested_backward = True
            return original(*args, **keywords)  # inside another backward
        if torch._C._functorch.peek_interpreter_stack() is not None:
            return self._inside_transform(original(*args, **keywords))
        call, nodes = BackwardCall(function, args, keywords), []
        try:
            self.coverage.before_backward()
            nodes = self._before(call)
        except Exception:
            channel.own_error()
        damaged = self.saves.damaged = []
        self.is_accumulating = function != "grad"
        try:
            with self.flows.backward(call, self.stepping > 0, damaged) if self.flows else nullcontext():
                result = original(*args, **keywords)
        except Exception as error:
            if not damaged:
                self._explain(call, error)
                self._failed(call, error)
                raise
        finally:
            self.saves.damaged = None
        if damaged:
            failure = self.saves.report(damaged, call.stack)
            self._failed(call, failure)
            raise failure
        self.backwards += 1
        try:
            for gradient in result if isinstance(result, tuple) and not call.creates_graph else ():
                if gradient is not None:
                    self.origins.set(gradient, Operation("grad", call.place))
            if isinstance(result, tuple) and not call.creates_graph:
                self.checks.derivatives.note(call, nodes, result)
            self._after(call, nodes)
        except Exception:
            channel.own_error()
        self._tell()
        self.stopping.note_backward(self.coverage.after_backward(call.stack), nodes)
        self.stopping.after_backward(call.place, call.trains)
        return result

    def _inside_transform(self, result: Any) -> Any:
        """`torch.func.grad` hides its tensors, but may be all the backward that a program has."""
        place = places.here(sys._getframe())
        self.backwards += 1
        self._tell()
        self.stopping.note_backward(self.coverage.after_backward(places.stack(sys._getframe())), [])
        self.stopping.after_transform(place)
        return result

    def _failed(self, call: BackwardCall, error: Exception) -> None:
        self.coverage.after_backward(call.stack, has_raised=True)
        self.stopping.after_failure(call.stack, error)

    def _explain(self, call: BackwardCall, error: Exception) -> None:
        try:
            errors.of_backward(self, call, str(error))
        except Exception:
            channel.own_error()

    def _before(self, call: BackwardCall) -> list[Any]:
        nodes = walk(root.grad_fn for root in call.roots)
        for root, gradient in zip(call.roots, call.gradients):
            root = self.checks.scalers.unscaled(root)
            if call.trains and (gradient is None or call.function != "grad"):
                self.losses.observe_root(root, call.place, self.origins.get(root), call.has_loss_as_argument)
            if gradient is None and call.trains and not self._has_seen_non_finite:
                self._check_loss(root, call.stack, nodes)
            if root.device.type != self.device and not root.is_meta:
                channel.note(
                    f"The program kept its loss on the {root.device.type}, though {self.device} was there."
                )
        if call.function != "grad":
            self._look_at_old_gradients(call, nodes)
            self.checks.accumulation.before_backward()
        return nodes

    def _look_at_old_gradients(self, call: BackwardCall, nodes: list[Any]) -> None:
        for leaf in _sampled_leaves(nodes):
            holds_gradient = _holds_gradient(leaf)
            was_updated = id(leaf) in self._weights and (
                id(leaf) not in self._fresh or leaf._version != self._weights[id(leaf)][1]
            )
            if holds_gradient and (
                was_updated or (id(leaf) in self._weights and not self.optimizers.entries)
            ):
                self.losses.evidence(
                    "missing-zero-grad", call.place, self._stepped.get(id(leaf), (0, None))[1]
                )
            elif (
                not (holds_gradient or was_updated) and id(leaf) in self._fresh and id(leaf) in self._nonzero
            ):
                self.losses.evidence("step-order", call.place, self._fresh[id(leaf)])
                self.discarded.add(self._fresh[id(leaf)])

    def _after(self, call: BackwardCall, nodes: list[Any]) -> None:
        operations, leaves = [], []
        for node in nodes:
            if hasattr(node, "variable"):
                leaves.append(node.variable)
            elif (operation := operation_of(node)) is not None:
                self._reached.add(operation.place)
                operations.append(operation)
                operation.is_reached = True
                if call.frees:
                    operation.freed_by = call.place, self.steps, call.function
        for leaf in leaves:
            if isinstance(leaf, torch.nn.Parameter) or leaf.numel() < _SMALL_LEAF:
                self._weights[id(leaf)] = leaf, leaf._version
                self._fresh[id(leaf)] = call.place
        for leaf in leaves[:_SAMPLED_LEAVES]:
            (self._nonzero.add if _holds_gradient(leaf) else self._nonzero.discard)(id(leaf))
        self._last = call
        self.watched.clear()
        self._note_kept_losses(call)
        if self.stopping.since_step[call.place] and call.trains:
            self.losses.evidence("unscaled-accumulation", call.place)
        # With an optimizer, what counts is what it gets: a gradient scaler or the program may sort it out.
        if not self.optimizers.entries and call.function != "grad":
            self._check_gradients([leaf for leaf in leaves if leaf.dtype != torch.float16])
        if call.function != "grad":
            self.checks.after_backward(Backward(call, nodes, operations, leaves, set(map(id, leaves))))
        call.roots, call.gradients, call.inputs = [], [], []

    def _note_kept_losses(self, call: BackwardCall) -> None:
        for loss, place, step in self._old_losses:
            if place == call.place and step < self.steps and loss() is not None:
                self.losses.evidence("loss-kept", place)
        self._old_losses = [old for old in self._old_losses[-_KEPT_LOSSES:] if old[0]() is not None]
        self._old_losses += [
            (weakref.ref(root), call.place, self.steps) for root in call.roots if root.grad_fn
        ]

    @property
    def last_backward(self) -> BackwardCall | None:
        return self._last

    def has_reached(self, leaf: torch.Tensor) -> bool:
        return id(leaf) in self._weights

    def _tell(self) -> None:
        places.send_lines()
        channel.send("progress", backwards=self.backwards, steps=self.steps)

    def before_step(self, optimizer: Any, *_: Any) -> None:
        self.stepping += 1
        if self.flows is not None:
            self.flows.before_step(optimizer)
        if not _skips_itself(optimizer):
            self.checks.before_step(_step_of(optimizer))

    def after_step(self, optimizer: Any, *_: Any) -> None:
        self.stepping = max(self.stepping - 1, 0)
        if self.flows is not None:
            self.flows.after_step(optimizer)
        if _skips_itself(optimizer):
            return
        with torch._C.DisableTorchFunction():
            step = _step_of(optimizer)
            try:
                self._look_at_step(step.weights, step.place)
            except Exception:
                channel.own_error()
            self.checks.after_step(step)
            if self.stepping:
                self._inner.append(optimizer)
                return  # one optimizer inside another, or a subclass's `super().step()`
            for stepped in {id(one): one for one in (*self._inner, optimizer)}.values():
                self.optimizers.set(stepped, (self.optimizers.get(stepped) or 0) + 1)
            self._inner.clear()
            self.steps += 1
            self._tell()
            self.stopping.after_step(self.checks.want_more_steps)

    def after_skipped_step(self, weights: list[Any], is_hopeless: bool) -> None:
        """A scaler skipped a step. Its first overflows are normal, so they are not reported."""
        self.stopping.since_step.clear()
        for weight in weights:
            self._fresh.pop(id(weight), None)
        self._nonzero.clear()
        self._check_gradients(weights if is_hopeless else [])

    def _look_at_step(self, weights: list[Any], place: Place | None) -> None:
        with_gradient = [weight for weight in weights if weight.grad is not None]
        if not any(map(has_gradient, with_gradient)):
            backward = self._last.place if self._last else None
            if self._nonzero or self._last is None:
                self.losses.evidence("step-order", place, backward)
            self.losses.evidence("detached-loss", backward)
        for weight in weights:
            self._fresh.pop(id(weight), None)
            if weight.requires_grad:
                self._stepped[id(weight)] = weight, place
        self._check_gradients(with_gradient)

    def look_at_read(self, scalar: torch.Tensor) -> None:
        """A program that tests its loss for NaN may give up before any backward."""
        if _non_finite(scalar) and self.losses.is_new("read", self._has_seen_non_finite):
            self._check_loss(scalar, places.stack(sys._getframe()), walk([scalar.grad_fn]), is_read=True)

    def _check_loss(
        self, root: torch.Tensor, stack: list[Place], nodes: list[Any], is_read: bool = False
    ) -> None:
        value = _non_finite(root)
        if not value:
            return
        operations = {op for op in map(operation_of, nodes) if op is not None}
        made = [(op, "makes") for op in operations if _non_finite(op.value if op.total is None else op.total)]
        saved = [saved for saved in self.saves.alive() if saved.operation in operations]
        received = [
            (s.operation, "makes" if s.is_result else "receives")
            for s in saved
            if _non_finite(s.tensor) == "NaN"
        ]
        first, how = min([*received, *made], key=lambda pair: pair[0].number, default=(None, ""))
        facts = {"is_gradient": False, "names": [], "value": value, "backward": self.backwards + 1}
        self._send_non_finite(first, how, stack, is_read, facts)

    def _check_gradients(self, weights: list[Any]) -> None:
        derivatives, self.derivatives = self.derivatives, []
        readable = [weight for weight in weights if has_values(weight.grad)]
        if self._has_seen_non_finite or self._last is None:
            return
        # One sum for each is far quicker, and finite whenever there is nothing to find.
        sums = [weight.grad.detach().sum(dtype=torch.float32) for weight in readable]
        suspects = [weight for weight, total in zip(readable, sums) if not math.isfinite(total)]
        if bad := [weight for weight in suspects if _non_finite(weight.grad)]:
            first = next((operation for operation, total in derivatives if _non_finite(total)), None)
            names = [name for name, _ in filter(None, map(self.names().get, map(id, bad)))]
            value = _non_finite(bad[0].grad)
            facts = {"is_gradient": True, "names": names, "value": value, "backward": self.backwards}
            self._send_non_finite(first, "derivative", self._last.stack, False, facts)

    def _send_non_finite(
        self, first: Operation | None, origin: str, stack: list[Place], is_read: bool, facts: dict[str, Any]
    ) -> None:
        self._has_seen_non_finite |= not is_read
        if batches.stood_in:
            return
        place, operation = (first.place, first.name) if first else (None, "")
        self.losses.evidence("nan-gradient", place)
        facts.update(operation=operation, origin=origin if place else "", is_read=is_read)
        places.send_fault("non-finite", [place, *stack], "", {"backward": stack[:1]}, **facts)

    def names(self) -> dict[int, tuple[str, Place | None]]:
        """For each parameter its longest name, and where its own module is made."""
        names: dict[int, str] = {}
        made: dict[int, Place | None] = {}
        for module, place in self.modules.items():
            if "_parameters" not in vars(module):
                continue
            for name, weight in torch.nn.Module.named_parameters(module):
                names[id(weight)] = max(name, names.get(id(weight), ""), key=len)
                if "." not in name or id(weight) not in made:
                    made[id(weight)] = place
        return {key: (name, made[key]) for key, name in names.items()}

    def conclude(self, has_finished: bool) -> None:
        """Send the faults that only a whole run without a crash can show."""
        if self.flows is not None:
            self.flows.conclude(has_finished)
        try:
            with torch._C.DisableTorchFunction():
                if self.backwards:
                    self.checks.conclude(has_finished)
                    unused = [place for place in self.unused if place not in self._reached]
                    self.losses.evidence("unused-loss", *unused)
                    self.losses.evidence("graph-retained", *unused)
                elif self.losses.grad_modes and not self.has_had_optimizer:
                    channel.send("evaluation", had_grad_mode=True in self.losses.grad_modes)
                if self._last is not None and not all(count for _, count in self.optimizers.items()):
                    self.losses.evidence("step-order", *self.stopping.since_step, *self._fresh.values())
        except Exception:
            channel.own_error()
        places.send_lines()

"""Sees every call into torch, and notes on autograd's graph where it came from."""

from __future__ import annotations

import functools
import sys
import threading
from contextlib import nullcontext
from types import FrameType
from typing import Any

import torch
from torch._C import DisableTorchFunction
from torch.overrides import TorchFunctionMode

from . import channel, compiling, errors, losses, places, rehearsal, terms
from .devices import StandIn
from .patching import Function, wrap
from .plans import BACKWARD, LOSS, MAY_WRITE, PLAIN, QUIET, WRITES, Plan
from .saves import SavedTensor
from .tape import KEY, Operation, has_values, storage_key, tensors_in
from .training import MAX_DERIVATIVES, Training

_LINEAR_KEYWORDS = {"dim", "axis", "keepdim", "dtype", "device", "non_blocking"}
MAX_WATCHED = 8  # at one place, between two backward calls
_thread = threading.local()
_lenders: list[Tracer] = []  # tracers of the threads in a backward, lent to autograd's threads
_jit_tracing_state = torch._C._get_tracing_state
_plans: dict[Any, Plan] = {}


def _own_tracer() -> Tracer | None:
    return getattr(_thread, "tracer", None) or next(reversed(_lenders), None)


def running_operation() -> str:
    """The name of this thread's call into torch, if it is in one."""
    tracer = _own_tracer()
    operation = tracer.current if tracer else None
    return operation.name if operation else ""


class Tracer(TorchFunctionMode):
    """One for each thread. On a GPU, autograd's threads borrow that of the thread that called backward."""

    def __init__(self, run: Training, stand_in: StandIn | None) -> None:
        super().__init__()
        self.run, self.stand_in = run, stand_in
        self.current: Operation | None = None
        self.hooks = torch.autograd.graph.saved_tensors_hooks(self._pack, run.saves.unpack)
        self.has_hooks = False

    def start(self) -> None:
        _thread.tracer = self
        self.__enter__()
        self.set_hooks(True)

    def set_hooks(self, wanted: bool) -> None:
        if wanted != self.has_hooks:
            self.hooks.__enter__() if wanted else self.hooks.__exit__()
            self.has_hooks = wanted

    def _pack(self, tensor: torch.Tensor) -> SavedTensor:
        with DisableTorchFunction():
            return self.run.saves.add(tensor, self.current or _untraced(places.here(sys._getframe(1))))

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        plan = _plans.get(function) or _plans.setdefault(function, Plan(function))
        run, kind, name, keywords = self.run, plan.kind, plan.name, keywords or {}
        if (plan.is_rewritten or "device" in keywords) and self.stand_in is not None:
            function, args, keywords = self.stand_in.rewrite(function, name, args, keywords)
        if kind == QUIET and plan.is_noted:
            return self._noted(name, function, args, keywords, sys._getframe(1))
        if kind == QUIET or _jit_tracing_state() is not None:  # it would record the probe's own work
            return function(*args, **keywords)
        if kind == BACKWARD:
            return run.backward(name, function, args, keywords)
        operation = Operation(name, places.here(sys._getframe(1)))
        watched: Any = ()
        if kind > PLAIN or keywords or plan.is_linear:
            watched = self._before(operation, plan, args, keywords)
        outer, self.current = self.current, operation
        try:
            result = function(*args, **keywords)
        except Exception as error:
            try:
                errors.of_operation(run, operation, args, keywords, str(error))
            except Exception:
                channel.own_error()
            raise
        finally:
            self.current = outer
        try:
            with DisableTorchFunction():
                for tensor, version in watched:
                    if tensor._version != version:
                        operation.is_write = True
                        run.saves.blame(
                            tensor, operation, is_step=run.stepping > 0 and not torch.is_grad_enabled()
                        )
                self._after(operation, plan, args, keywords, args[0] if name == "__setitem__" else result)
                if run.on_leaf is not None and (name == "requires_grad_" or keywords.get("requires_grad")):
                    run.on_leaf(result)
        except Exception:
            channel.own_error()
        return result

    def _noted(self, name: str, function: Any, args: Any, keywords: Any, caller: FrameType) -> Any:
        """A call that computes nothing, but bears on gradients."""
        run, flows = self.run, self.run.flows
        if name == "grad":
            if flows is not None:
                flows.note_read(args[0])
            return errors.note_gradient_read(run, args[0], function(*args), caller)
        if run.on_leaf and name == "__set__" and function.__self__.__name__ == "requires_grad":
            run.on_leaf(args[0])
        elif flows and name == "_set_grad_enabled" and args == (False,) and torch.is_grad_enabled():
            flows.sources.switched_off = places.here(caller)
        elif flows and name == "register_hook" and len(args) == 2:
            args = args[0], flows.watched_hook(args[0], args[1], places.here(caller))
        return function(*args, **keywords)

    def _before(self, operation: Operation, plan: Plan, args: Any, keywords: Any) -> list[tuple[Any, int]]:
        """The tensors that the call may write to, with their versions."""
        kind, flows = plan.kind, self.run.flows
        if keywords.get("inplace") is False:
            return []
        try:
            if kind == LOSS:
                operation.reduction = losses.reduction_given(keywords)
                errors.before_loss(operation, args, keywords)
                self.run.losses.check_call(operation, args, keywords)
                return []
            written = args[:1] if kind == WRITES else args if kind == MAY_WRITE else ()
            if kind > PLAIN and not args:
                written = keywords.values()
            elif "out" in keywords:
                written = keywords["out"], *written
            may_be_term = plan.is_linear and keywords.keys() <= _LINEAR_KEYWORDS
            with DisableTorchFunction():
                if may_be_term and flows and torch.is_grad_enabled():
                    operation.operands = terms.operands_of(args, flows.sources)
                return [(each, each._version) for each in tensors_in(written) if not each.is_inference()]
        except Exception:
            channel.own_error()
            return []

    def _after(self, operation: Operation, plan: Plan, args: Any, keywords: Any, result: Any) -> None:
        run, flows = self.run, self.run.flows
        is_one = isinstance(result, torch.Tensor)
        outputs = [result] if is_one else tensors_in(result) if isinstance(result, (tuple, list)) else []
        if operation.has_saved:
            operation.results = (storage_key(result),) if is_one else tuple(map(storage_key, outputs))
            operation.has_one_result = is_one
        if plan.is_test and args and args[0].grad_fn is not None and args[0].numel() == 1:
            run.look_at_read(args[0])
        if self.stand_in is not None and self.stand_in.moved:
            self.stand_in.follow(operation.name, args, outputs)
        for output in outputs:
            try:
                node: Any = output.grad_fn
            except RuntimeError:  # a view that torch forbids using; the program may never use it
                continue
            if node is None:
                self._without_graph(operation, plan, args, keywords, output)
            elif node.metadata.setdefault(KEY, operation) is operation:
                if flows is not None:
                    flows.sources.note_inputs(operation, plan.inputs(args, keywords))
                if is_one and (plan.is_singular or operation.reduction or terms.is_per_sample(output)):
                    self._with_graph(operation, plan.is_singular, args, output, node)
        if is_one:
            run.checks.after_operation(operation, args, keywords, result)
        if operation.reduction and is_one:
            operation.shape = tuple(result.shape)
            run.losses.observe(
                operation.place, operation.name, result, operation.reduction, result.requires_grad
            )

    def _with_graph(self, operation: Operation, is_singular: bool, args: Any, output: Any, node: Any) -> None:
        """Record a result that has a graph, since it may be a term of a loss or the first NaN."""
        run = self.run
        if is_singular:  # watching costs more than a small operation does, so a long loop is watched in part
            run.watched[operation.place] += 1
            is_singular = run.watched[operation.place] <= MAX_WATCHED
        is_scalar = not output.is_nested and output.numel() == 1
        if run.flows is not None and terms.is_per_sample(output):
            operation.stack = tuple(places.stack(sys._getframe(3)))
        if is_scalar and operation.name in losses.DIVISIONS and len(args) > 1:
            operation.divisor = run.losses.kind_of_sum(args[1])
        if (is_scalar or is_singular or operation.reduction) and has_values(output):
            run.unused[operation.place] = None
            if is_scalar:
                operation.value = output.detach().clone()
                run.coverage.note_scalar(sys._getframe(3))
            else:
                operation.total = output.detach().sum(dtype=torch.float32)
            if is_singular or operation.reduction:
                node.register_hook(functools.partial(_note_derivative, run, operation))
        if is_scalar and operation.name in ("add", "add_", "sub", "sub_", "__iadd__", "__radd__"):
            for cut in filter(None, map(run.origins.get, tensors_in(args))):
                run.losses.evidence("detached-loss", cut.place, operation.place)

    def _without_graph(self, operation: Operation, plan: Plan, args: Any, keywords: Any, output: Any) -> None:
        run = self.run
        if output.requires_grad or (run.stepping and not torch.is_grad_enabled()):
            return
        tensors = tensors_in(args)
        run.losses.follow_sum(operation, tensors, output)
        if run.flows is not None:
            run.flows.sources.pass_on(operation, plan.inputs(args, keywords), output)
        if operation.is_write:
            return
        for tensor in tensors:
            origin = run.origins.get(tensor)
            if origin is None and tensor.requires_grad and not operation.name.endswith("_like"):
                is_off = not torch.is_grad_enabled() and operation.name not in ("detach", "data")
                origin = Operation("no_grad", operation.place) if is_off else operation
            if origin is not None:
                run.origins.set(output, origin)
                return


def _untraced(place: places.Place | None) -> Operation:
    """An operation that the tracer did not see: a custom Function, or TorchScript."""
    operation = Operation("it", place)
    operation.is_traced = False
    return operation


def _note_derivative(run: Training, operation: Operation, gradients: Any, _: Any) -> None:
    if not run.is_accumulating or len(run.derivatives) > MAX_DERIVATIVES:
        return
    try:
        with DisableTorchFunction():
            sums = [
                gradient.detach().sum(dtype=torch.float32) for gradient in gradients if has_values(gradient)
            ]
            run.derivatives += [(operation, total) for total in sums]
    except Exception:
        channel.own_error()


class _Engine:
    """Turns the tracer on again inside `backward`, where torch has it off, for hooks and checkpoints."""

    def __init__(self, engine: Any) -> None:
        self._engine = engine

    def __getattr__(self, name: str) -> Any:
        return getattr(self._engine, name)

    def run_backward(self, *args: Any, **keywords: Any) -> Any:
        tracer = _own_tracer()
        if tracer is None:
            return self._engine.run_backward(*args, **keywords)
        is_on = tracer in torch.overrides._get_current_function_mode_stack()
        _lenders.append(tracer)
        try:
            with places.lent_to_autograd(), nullcontext() if is_on else tracer:
                return self._engine.run_backward(*args, **keywords)
        finally:
            _lenders.remove(tracer)


def install(stand_in: StandIn | None, device: str, extra_seconds: float, measures: bool = False) -> Training:
    run = Training(device, extra_seconds, measures)
    if run.flows is not None:
        rehearsal.install(run.saves.unpack)
        run.flows.watch_scalers()

    def in_thread(original: Function, thread: Any) -> None:
        Tracer(run, stand_in).start()
        try:
            original(thread)
        finally:  # torch cannot release the hooks and the mode after the thread ends
            _thread.tracer.set_hooks(False)
            _thread.tracer.__exit__(None, None, None)

    def module_made(original: Function, module: Any, /, *args: Any, **keywords: Any) -> None:
        original(module, *args, **keywords)
        frame = sys._getframe(2)
        while frame.f_back and frame.f_code.co_name == "__init__" and frame.f_locals.get("self") is module:
            frame = frame.f_back
        run.modules.set(module, places.here(frame))

    def replica_made(original: Function, module: Any) -> Any:
        replica = original(module)  # DataParallel makes replicas without `__init__`
        run.modules.set(replica, run.modules.get(module))
        return replica

    def optimizer_made(original: Function, optimizer: Any, /, *args: Any, **keywords: Any) -> None:
        original(optimizer, *args, **keywords)
        place = places.here(sys._getframe())
        run.optimizer_places.set(optimizer, place)
        run.optimizers.set(optimizer, 0)
        run.has_had_optimizer = True

    wrap(threading.Thread, "_bootstrap_inner", in_thread)
    places.follow_threads()
    wrap(torch.nn.Module, "__init__", module_made)
    wrap(torch.nn.Module, "_replicate_for_data_parallel", replica_made)
    wrap(torch.optim.Optimizer, "__init__", optimizer_made)
    run.checks.install()
    optimizers = sys.modules["torch.optim.optimizer"]
    optimizers.register_optimizer_step_pre_hook(run.before_step)
    optimizers.register_optimizer_step_post_hook(run.after_step)
    variable: Any = torch.autograd.Variable
    variable._execution_engine = _Engine(variable._execution_engine)
    _give_way_to_transforms()
    if "handle_torch_function" not in torch.autograd.backward.__code__.co_names:
        wrap(torch.autograd, "backward", _shown_to_modes)
    compiling.install(Tracer)
    errors.install()
    Tracer(run, stand_in).start()
    return run


def _shown_to_modes(backward: Function, /, *args: Any, **keywords: Any) -> Any:
    """Older releases run `autograd.backward` without asking the modes."""
    if torch._C._len_torch_function_stack():
        return torch.overrides.handle_torch_function(torch.autograd.backward, (), *args, **keywords)
    return backward(*args, **keywords)


def _give_way_to_transforms() -> None:
    """Lift the saved-tensor hooks for `torch.func.grad`, which refuses them. Torch checks versions then."""

    def disable(original: Function, *args: Any) -> None:
        if tracer := _own_tracer():
            tracer.set_hooks(False)
        original(*args)

    def enable(original: Function) -> None:
        original()
        if tracer := _own_tracer():
            tracer.set_hooks(True)

    wrap(torch._C._autograd, "_saved_tensors_hooks_disable", disable)
    wrap(torch._C._autograd, "_saved_tensors_hooks_enable", enable)

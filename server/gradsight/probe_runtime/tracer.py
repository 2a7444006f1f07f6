"""Sees every call into torch, and notes on autograd's graph where it came from."""

from __future__ import annotations

import functools
import sys
import threading
from contextlib import nullcontext
from types import FunctionType
from typing import Any

import torch
from torch.overrides import TorchFunctionMode

from . import channel, compiling, errors, losses, places, rehearsal, terms
from .devices import StandIn
from .flows import Flows
from .patching import Function, wrap
from .saves import SavedTensor
from .tape import KEY, Operation, has_values, storage_key, tensors_in
from .training import MAX_DERIVATIVES, Training

_QUIET, _PLAIN, _WRITES, _MAY_WRITE, _LOSS, _BACKWARD = range(6)
_ASKS_ONLY = set(
    "size dim ndimension numel nelement stride is_contiguous is_floating_point is_complex element_size "
    "data_ptr untyped_storage storage_offset get_device __len__ __hash__ __set__ __repr__ _set_grad_enabled "
    "device _parse_to _has_compatible_shallow_copy_type register_hook retain_grad".split()
)
_TESTS = {"item", "__float__", "isnan", "isinf", "isfinite"}
_FOR_FLOWS = {"grad", "_set_grad_enabled", "register_hook"}
_LINEAR_KEYWORDS = {"dim", "axis", "keepdim", "dtype", "device", "non_blocking"}
_OPERATORS = "add sub mul div truediv floordiv pow mod and or xor lshift rshift matmul".split()
_WRITERS = {"__setitem__", *(f"__i{name}__" for name in _OPERATORS)}
# These, or their derivatives, turn finite numbers into others.
_SINGULAR = set(
    "log log2 log10 log1p sqrt rsqrt pow div true_divide truediv rdiv rtruediv rpow ipow idiv itruediv "
    "reciprocal exp expm1 acos asin arccos arcsin acosh atanh atan2 logit norm std var logsumexp softmax "
    "log_softmax cdist lgamma digamma logdet xlogy linalg_norm "
    "linalg_vector_norm linalg_eigh linalg_svd".split()
)
MAX_WATCHED = 8  # at one place, between two backward calls
_thread = threading.local()
_lenders: list[Tracer] = []  # of the threads that are in a backward
_jit_tracing_state = torch._C._get_tracing_state
_kinds: dict[Any, tuple[int, str, bool]] = {}


def _classify(function: Any) -> tuple[int, str, bool]:
    """Its kind, its name, and whether it is singular."""
    name = getattr(function, "__name__", "")
    backwards = {torch.Tensor.backward: "backward", torch.autograd.backward: "autograd.backward"}
    if function in backwards or function is torch.autograd.grad:
        return _BACKWARD, backwards.get(function, "grad"), False
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
        return _PLAIN if name == "data" else _QUIET, name, False
    if name in _ASKS_ONLY:
        kind = _QUIET
    elif losses.is_loss(function, name):
        kind = _LOSS
    elif name in _WRITERS or (name.endswith("_") and not name.endswith("__")):
        kind = _WRITES
    else:
        kind = _MAY_WRITE if isinstance(function, FunctionType) else _PLAIN
    return kind, name, name.strip("_") in _SINGULAR


def _version(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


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
        self.packed: list[SavedTensor] = []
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
        operation = self.current
        with torch._C.DisableTorchFunction():
            saved = self.run.saves.add(tensor, operation or Operation("it", places.here(sys._getframe(1))))
        if operation is None:  # a custom Function, or TorchScript
            saved.is_direct = False
        else:
            self.packed.append(saved)
        return saved

    def __torch_function__(self, function: Any, types: Any, args: Any = (), keywords: Any = None) -> Any:
        known = _kinds.get(function)
        if known is None:
            known = _kinds[function] = _classify(function)
        kind, name, is_singular = known
        keywords = keywords or {}
        if self.stand_in is not None:
            function, args, keywords = self.stand_in.rewrite(function, name, args, keywords)
        if self.run.on_leaf and name == "__set__" and function.__self__.__name__ == "requires_grad":
            self.run.on_leaf(args[0])
        run = self.run
        if name in _FOR_FLOWS and run.flows is not None:
            args = self._tell_flows(run.flows, name, args)
        if kind == _QUIET and name == "grad":
            return errors.note_gradient_read(run, args[0], function(*args), sys._getframe(1))
        if kind == _QUIET or _jit_tracing_state() is not None:  # it would record the probe's own work
            return function(*args, **keywords)
        if kind == _BACKWARD:
            return run.backward(name, function, args, keywords)
        operation = Operation(name, places.here(sys._getframe(1)))
        watched: Any = ()
        if kind > _PLAIN or keywords:
            watched = self._before(operation, kind, args, keywords)
        if name in terms.LINEAR_NAMES and run.flows is not None and keywords.keys() <= _LINEAR_KEYWORDS:
            self._note_operands(run.flows, operation, args)
        outer, self.current = self.current, operation
        try:
            result = function(*args, **keywords)
        except Exception as error:
            self.packed = []
            try:
                errors.of_operation(run, operation, args, keywords, str(error))
            except Exception:
                channel.own_error()
            raise
        finally:
            self.current = outer
        try:
            with torch._C.DisableTorchFunction():
                for tensor, version in watched:
                    if _version(tensor) != version:
                        operation.is_write = True
                        run.saves.blame(
                            tensor, operation, is_step=run.stepping > 0 and not torch.is_grad_enabled()
                        )
                made = args[0] if name == "__setitem__" else result
                self._after(operation, is_singular, args, keywords, made)
                if run.on_leaf is not None and (name == "requires_grad_" or keywords.get("requires_grad")):
                    run.on_leaf(result)
        except Exception:
            channel.own_error()
        return result

    def _tell_flows(self, flows: Flows, name: str, args: Any) -> Any:
        if name == "grad" and len(args) == 1:
            flows.note_read(args[0])
        elif name == "_set_grad_enabled" and args == (False,) and torch.is_grad_enabled():
            flows.sources.switched_off = places.here(sys._getframe(2))
        elif name == "register_hook" and len(args) == 2:
            return args[0], flows.watched_hook(args[0], args[1], places.here(sys._getframe(2)))
        return args

    def _note_operands(self, flows: Flows, operation: Operation, args: Any) -> None:
        try:
            if torch.is_grad_enabled():
                with torch._C.DisableTorchFunction():
                    operation.operands = terms.operands_of(args, flows.sources)
        except Exception:
            channel.own_error()

    def _before(self, operation: Operation, kind: int, args: Any, keywords: Any) -> list[tuple[Any, int]]:
        """The tensors that the call may write to, with their versions."""
        try:
            if kind == _LOSS:
                operation.reduction = losses.reduction_given(keywords)
                errors.before_loss(operation, args, keywords)
                self.run.losses.check_call(operation, args, keywords)
                return []
            written = [
                keywords.get("out"),
                *(args[:1] if kind == _WRITES else args if kind == _MAY_WRITE else ()),
            ]
            if kind > _PLAIN and not args:
                written += keywords.values()
            with torch._C.DisableTorchFunction():
                return [(tensor, _version(tensor)) for tensor in tensors_in(written)]
        except Exception:
            channel.own_error()
            return []

    def _after(self, operation: Operation, is_singular: bool, args: Any, keywords: Any, result: Any) -> None:
        flows = self.run.flows
        is_one = isinstance(result, torch.Tensor)
        outputs = (
            (result,) if is_one else list(tensors_in(result)) if isinstance(result, (tuple, list)) else ()
        )
        if self.packed:
            packed, self.packed = self.packed, []
            keys = [storage_key(output) for output in outputs]
            for saved in packed:
                saved.is_result, saved.is_direct = saved.key in keys, is_one or saved.key not in keys
        if operation.name in _TESTS and args and args[0].grad_fn is not None and args[0].numel() == 1:
            self.run.look_at_read(args[0])
        if self.stand_in is not None:
            self.stand_in.follow(operation.name, args, outputs)
        for output in outputs:
            try:
                node: Any = output.grad_fn
            except RuntimeError:  # a view that torch forbids using; the program may never use it
                continue
            if node is None:
                self._without_graph(operation, args, keywords, output)
            elif node.metadata.setdefault(KEY, operation) is operation:
                if flows is not None:
                    flows.sources.note_inputs(operation, args, keywords)
                if is_one:
                    self._with_graph(operation, is_singular, args, output, node)
        if is_one:
            self.run.checks.after_operation(operation, args, keywords, result)
        if operation.reduction and is_one:
            operation.shape = tuple(result.shape)
            self.run.losses.observe(
                operation.place, operation.name, result, operation.reduction, result.requires_grad
            )

    def _with_graph(self, operation: Operation, is_singular: bool, args: Any, output: Any, node: Any) -> None:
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

    def _without_graph(self, operation: Operation, args: Any, keywords: Any, output: torch.Tensor) -> None:
        if output.requires_grad or (self.run.stepping and not torch.is_grad_enabled()):
            return
        self.run.losses.follow_sum(operation, args, output)
        if self.run.flows is not None:
            self.run.flows.sources.pass_on(operation, args, keywords, output)
        origins, origin = self.run.origins, None
        for tensor in tensors_in(args):
            origin = origin or origins.get(tensor)
            if tensor.requires_grad and origin is None and not operation.name.endswith("_like"):
                is_off = not torch.is_grad_enabled() and operation.name not in ("detach", "data")
                origin = Operation("no_grad", operation.place) if is_off else operation
        if origin is not None and not operation.is_write:
            origins.set(output, origin)


def _note_derivative(run: Training, operation: Operation, gradients: Any, _: Any) -> None:
    if not run.is_accumulating or len(run.derivatives) > MAX_DERIVATIVES:
        return
    try:
        with torch._C.DisableTorchFunction():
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

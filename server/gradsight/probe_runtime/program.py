"""Runs the script, the module or the call, and tells how it ended."""

from __future__ import annotations

import ast
import asyncio
import builtins
import functools
import importlib.machinery
import importlib.util
import linecache
import multiprocessing
import os
import runpy
import sys
import threading
import traceback
from contextlib import suppress
from types import ModuleType
from typing import Any, Iterator, NoReturn

import torch

from . import channel, datasets, errors, places
from .patching import Function, wrap
from .saves import ERROR
from .training import Training

_INPUTS = "_gradsight_inputs"


def run(request: dict[str, Any], training: Training) -> NoReturn:
    script, module, call = request["script"], request["module"], request["call"]
    first_process = os.getpid()
    sys.argv = [script or module, *request["args"]]
    real_script = script and (os.path.realpath(script) if os.path.islink(script) else script)
    sys.path.insert(0, os.path.dirname(real_script) if script else request["folder"])
    sys.path += request["import_roots"]
    sys.modules["__main__"] = main = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    threading.excepthook = functools.partial(_thread_crashed, training)
    try:
        if module:
            _announce(module, is_run=not call)
        if call:
            _call(call, script, module, training)
        elif module:
            runpy._run_module_as_main(module)  # type: ignore[attr-defined]
        else:
            _execute(script, main)
        _await_helpers(training)
    except BaseException as error:
        if os.getpid() != first_process:
            raise
        if not isinstance(error, SystemExit) or error.code not in (None, 0):
            _crashed(training, error)
    if os.getpid() != first_process:
        sys.exit()
    training.conclude(has_finished=True)
    channel.end("finished")


def watch_child(training: Training) -> None:
    """A launcher tells only that its child failed, so a child that dies of a fault says so itself."""

    def hook(original: Function, kind: Any, error: BaseException, traceback: Any) -> None:
        if str(error) == places.latest_error != "" or "has no attribute 'backward'" in str(error):
            _crashed(training, error)
        original(kind, error, traceback)

    wrap(sys, "excepthook", hook)


def _announce(module: str, is_run: bool) -> None:
    spec = importlib.util.find_spec(module)
    if spec is not None and spec.submodule_search_locations is not None and is_run:
        spec = importlib.util.find_spec(f"{module}.__main__")
    if spec is None:
        message = f"There is no module {module} to run. Probe from the folder that holds it, or install it."
        channel.give_up("Unusable", message)
    if spec.has_location and spec.origin:
        channel.send("script", path=os.path.abspath(spec.origin))


def _execute(path: str, module: ModuleType) -> None:
    module.__file__, module.__loader__ = path, importlib.machinery.SourceFileLoader(module.__name__, path)
    with open(path, "rb") as file:
        source = file.read()
    if not path.endswith(".ipynb"):
        exec(compile(source, path, "exec", dont_inherit=True), vars(module))
        return
    # As in Jupyter, a spawned worker does not run it again: multiprocessing skips a module of this name.
    module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, module.__loader__)
    # A notebook arrives as plain Python, but may await, and use IPython's names.
    vars(builtins).update(display=print, get_ipython=lambda: None)
    code = compile(source, path, "exec", ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    if (coroutine := eval(code, vars(module))) is not None:
        asyncio.run(coroutine)


def _await_helpers(training: Training) -> None:
    """Wait for threads and child processes, as Python does at exit, since they may do the training."""
    if not training.backwards:
        threading._shutdown()  # type: ignore[attr-defined]
        for child in multiprocessing.active_children():
            if not child.daemon:
                child.join()


def _causes(error: BaseException | None) -> Iterator[BaseException]:
    for _ in range(10):
        if error is not None:
            yield error
            error = error.__cause__ or error.__context__


def _thread_crashed(training: Training, crash: Any) -> None:
    if isinstance(crash.exc_value, RuntimeError) and places.of_traceback(crash.exc_traceback):
        _crashed(training, crash.exc_value)
    elif not isinstance(crash.exc_value, SystemExit):
        _print_traceback(crash.exc_value)


def _print_traceback(error: BaseException) -> None:
    """Print the traceback as the program would have, without the probe's own frames."""
    ours = (os.path.dirname(__file__), torch.overrides.__file__)
    shown = traceback.TracebackException.from_exception(error)
    shown.stack[:] = [frame for frame in shown.stack if not frame.filename.startswith(ours)]
    with suppress(Exception):  # the program may have closed or replaced the stream
        # Under another heading, so that nobody takes it for a crash of gradsight's.
        sys.stderr.write("".join(shown.format()).replace("Traceback (most", "The program failed (most"))


def _crashed(training: Training, error: BaseException) -> NoReturn:
    stack = places.of_traceback(error.__traceback__)
    message = str(error)
    if isinstance(error, SyntaxError) and error.filename and error.lineno:
        stack, message = [(error.filename, error.lineno, error.lineno, None, None)], error.msg
    if isinstance(error, AssertionError) and stack and not message:
        message = linecache.getline(*stack[0][:2]).strip()
    if not isinstance(error, SystemExit):
        _print_traceback(error)
    for cause in _causes(error):
        errors.of_uncaught(training, cause, places.of_traceback(cause.__traceback__))
        datasets.note_failure(cause)
    places.send_lines()
    types = [kind.__name__ for kind in type(error).__mro__]
    chain = "\n".join([message, *map(str, _causes(error))])
    channel.end("crashed", error={"types": types, "message": message, "stack": stack, "chain": chain})


def _call(expression: str, script: str | None, name: str | None, training: Training) -> None:
    try:
        tree = ast.parse(expression.strip(), "<call>", "eval")
    except SyntaxError as error:
        channel.give_up("Unusable", f"The call is no Python expression: {error.msg}. Correct it.")
    training.stopping.may_stop = False
    if script:
        name = os.path.splitext(os.path.basename(script))[0]
        module = ModuleType(name)
        sys.modules.setdefault(name, module)
        _execute(script, module)
    else:
        module = importlib.import_module(str(name))
    training.stopping.may_stop = True
    names = {"torch": torch, "nn": torch.nn, "F": torch.nn.functional, **vars(module)}
    if isinstance(tree.body, ast.Call):
        for argument in tree.body.args:
            if not isinstance(argument, ast.Starred):
                marked = ast.Call(ast.Name(_INPUTS, ast.Load()), [argument], [])
                tree.body.args[tree.body.args.index(argument)] = marked
    code = compile(ast.fix_missing_locations(tree), "<call>", "eval")
    try:
        _differentiate(code, {**names, _INPUTS: _as_activation}, training)
    except RuntimeError as error:
        # An input may be data, such as a mask, and not something that earlier layers computed.
        if ERROR in str(error) or not any(
            words in str(error) for words in ("requires grad", "differentiable")
        ):
            raise
        _differentiate(code, {**names, _INPUTS: lambda value: value}, training)


def _as_activation(value: Any) -> Any:
    """Make an input require grad and not be a leaf, as inside a network, so that the same errors appear."""
    if type(value) in (list, tuple):
        return type(value)(map(_as_activation, value))
    if type(value) is not torch.Tensor or not value.is_floating_point() or value.grad_fn is not None:
        return value
    return value.detach().requires_grad_().clone()


def _differentiate(code: Any, names: dict[str, Any], training: Training) -> None:
    backwards = training.backwards
    called: list[Any] = []
    hook = torch.nn.modules.module.register_module_forward_pre_hook(lambda module, _: called.append(module))
    try:
        result = eval(code, names)
    finally:
        hook.remove()
    if training.backwards > backwards:
        return
    outputs = [tensor for tensor in _tensors(result) if tensor.requires_grad]
    if not outputs:
        what = f"a {type(result).__name__}" if not list(_tensors(result)) else "nothing that requires grad"
        advice = "Call a module on an input, as in Block(4)(torch.randn(2, 4, 8, 8))."
        channel.give_up("Unusable", f"The call gives {what}, so there is no backward to run. {advice}")
    training.checks.idle_weights.expect(called[0].parameters() if called else ())
    # Use random gradients: with ones, a softmax or a normalised output would pass back only zeros.
    torch.autograd.backward(outputs, [None if out.dim() == 0 else torch.rand_like(out) for out in outputs])


def _tensors(value: Any, depth: int = 4) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth and not isinstance(value, (torch.nn.Module, type, ModuleType)):
        parts = value if isinstance(value, (list, tuple, dict)) else getattr(value, "__dict__", ())
        for part in parts.values() if isinstance(parts, dict) else parts:
            yield from _tensors(part, depth - 1)

"""Summarising an installed model: a second interpreter builds it from source, and calls it in each mode."""

from __future__ import annotations

import ast
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from gradsight.domain.choices import options
from gradsight.domain.guards import ASSUMED, Guard, TooComplex
from gradsight.domain.symbols import Symbol
from gradsight.domain.tape import edges_to, reach
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import (
    NO,
    NONE,
    YES,
    Bound,
    Call,
    Const,
    Instance,
    Native,
    Seq,
    Value,
    constant,
    is_none,
    pack,
)
from gradsight.interp.budget import Budget
from gradsight.interp.core import attributes, calls, definitions, imports
from gradsight.interp.library import Library
from gradsight.interp.state import Frame, Interpreter
from gradsight.libraries.escapes import Reachable
from gradsight.libraries.installed.describing import Describer, SeenCall, is_saved_since
from gradsight.libraries.installed.summary import REST, ModuleSummary, Output
from gradsight.libraries.torch import modules
from gradsight.libraries.torch.operands import tensor_or_any
from gradsight.project.files import Project

# Hooks must see every call, so none is replayed.
BUDGET = Budget(entry=60_000, uses_summaries=False, skips_inert_code=False)
UNKNOWN = "$"  # in place of an argument that is no constant
_BUILDER_ARGUMENTS = (
    "variant pretrained pretrained_cfg pretrained_cfg_overlay model_cfg feature_cfg pretrained_strict "
    "pretrained_filter_fn kwargs_filter features_only"
).split()
SIZES = ("num_classes", "classes", "out_channels", "in_channels", "in_chans")  # one summary serves any number
IS_READING = "reading an installed model"


class Recipe(NamedTuple):
    """How a model is made. An argument is a constant, a list of them, or `UNKNOWN`."""

    module: Path
    name: str  # of a class or function that it defines
    args: list[Any]
    kwargs: dict[str, Any]


def new_interpreter(project: Project, library: Library) -> Interpreter:
    run = Interpreter(project, library, project.parsed(project.root / "<summary>.py", ""), BUDGET)
    run.memo[IS_READING] = True
    run.trace.entries.append(run.entry)
    run.share(BUDGET.entry)
    return run


def summarise(project: Project, library: Library, recipe: Recipe) -> ModuleSummary | None:
    """None unless the recipe surely makes a module that takes a batch of images."""
    run = new_interpreter(project, library)
    try:
        marks: dict[Symbol, str] = {}
        model = _build(run, recipe, marks)
        return (
            _summary(run, model, marks) if isinstance(model, Instance) and _takes_images(run, model) else None
        )
    except (TooComplex, RecursionError):
        return None
    finally:
        run.logic.dissolve()


def _build(run: Interpreter, recipe: Recipe, marks: dict[Symbol, str]) -> Value:
    def argument(name: str, given: Any) -> Value:
        if given != UNKNOWN:
            return pack(*map(Const, given)) if isinstance(given, list) else Const(given)
        unknown = run.unknown()
        if name in SIZES:
            unknown = run.unknown("int")
            unknown.symbol.least = unknown.least = 1
        marks[unknown.symbol] = f"${name}"
        return unknown

    factory = _undecorated(run, recipe)
    args = [argument(str(index), given) for index, given in enumerate(recipe.args)]
    kwargs = {name: argument(name, given) for name, given in recipe.kwargs.items()}
    made = options(calls.call_value(run, factory, Call(args, kwargs)), run.pc)
    return made[0][1] if len(made) == 1 and run.pc else NONE


def _undecorated(run: Interpreter, recipe: Recipe) -> Value:
    """The factory without its decorators, which only register it and would hide the arguments' values."""
    module = imports.module_at(run, recipe.module)
    builder = run.project.find_in(recipe.module.parent, "_builder")
    if builder is not None and (scope := imports.load(run, imports.module_at(run, builder))):
        scope.names["build_model_with_cfg"] = Native("build_model_with_cfg", _build_timm_model, spreads=False)
    if (scope := imports.load(run, module)) is None:
        return NONE
    for node in reversed(scope.file.tree.body):
        if isinstance(node, ast.FunctionDef) and node.name == recipe.name:
            outer, run.frame = run.frame, Frame(scope, run.frame.trail)
            function = definitions.make_function(run, node)
            run.frame = outer
            return function
    return attributes.get_attribute(run, module, recipe.name)


def _build_timm_model(run: Interpreter, call: Call) -> Value:
    """Apart from loading weights, timm's builder only passes the arguments on to the model's class."""
    left_out = call.kwargs.get("kwargs_filter")
    own = {*_BUILDER_ARGUMENTS, *map(constant, left_out.values if isinstance(left_out, Seq) else ())}
    kwargs = {name: value for name, value in call.kwargs.items() if name not in own}
    if not is_none(config := call.kwargs.get("model_cfg")) and config is not None:
        kwargs["cfg"] = config
    return calls.call_value(run, call.get(0) or NONE, Call([], kwargs, more_kwargs=call.more_kwargs))


def _takes_images(run: Interpreter, model: Instance) -> bool:
    parts = modules.contents(run, model).modules if modules.is_module(model) else []
    kinds = {base.name for _, _, part in parts if isinstance(part, Instance) for base in part.cls.order}
    return "torch.nn.Conv2d" in kinds and not kinds & {"torch.nn.Conv1d", "torch.nn.Conv3d"}


class _Watcher:
    """Notes the first call of each module, and the calls that it makes."""

    def __init__(self, run: Interpreter, model: Instance) -> None:
        self.calls: dict[Instance, SeenCall] = {}
        self._merged: dict[frozenset[Value], Tensor] = {}
        self._running: list[tuple[SeenCall, int]] = []
        hooks: dict[str, Callable[[Any, Call], Value]] = {"forward_pre": self._enter, "forward": self._leave}
        for _, _, part in modules.contents(run, model).modules:
            for kind, hook in hooks.items():
                calls.call_method(run, part, f"register_{kind}_hook", Bound(Native(kind, hook, False), ()))

    def _one(self, run: Interpreter, value: Value) -> Value:
        """One tensor for a choice of tensors, and the same one wherever that choice is passed on."""
        held = frozenset(option for _, option in options(value, run.pc))
        if len(held) > 1 and held not in self._merged and all(isinstance(option, Tensor) for option in held):
            merged = self._merged[held] = tensor_or_any(run, value)
            domains = [option.domain for option in held if isinstance(option, Tensor)]
            merged.domain = domains[0] if all(d and d.kind == "logits" for d in domains) else None
        return self._merged.get(held, value)

    def _enter(self, run: Interpreter, call: Call) -> Value:
        module, args = call.args
        assert isinstance(module, Instance) and isinstance(args, Seq)
        given = [value for value in args.values if not is_none(value)]
        seen = SeenCall(module, self._one(run, given[0]) if len(given) == 1 else None)
        if self.calls.setdefault(module, seen) is not seen and module.cls.site is not None:
            self.calls[module].given = None  # what holds for one call may not hold for the other
        if self._running:
            self._running[-1][0].inner.append(seen)
        self._running.append((seen, len(seen.given.storage.saves) if isinstance(seen.given, Tensor) else 0))
        return NONE

    def _leave(self, run: Interpreter, call: Call) -> Value:
        module, result = call.args[0], self._one(run, call.args[2])
        # A call that raises on all its runs does not come back here.
        while self._running:
            seen, saves_before = self._running.pop()
            if seen.module is module:
                is_new = getattr(result, "storage", None) is not getattr(seen.given, "storage", None)
                seen.result, seen.saves_input = result, is_saved_since(seen.given, saves_before)
                seen.saves_result = is_new and is_saved_since(result, 0)
                break
        return NONE


def _summary(run: Interpreter, model: Instance, marks: dict[Symbol, str]) -> ModuleSummary | None:
    watcher, batch = _Watcher(run, model), run.unknown("int").symbol
    batch.many = True
    describe = partial(_in_mode, run, model, Describer(run, watcher.calls, marks), batch, run.pc)
    trained, evaluated = describe(YES), describe(NO)
    if trained is None or evaluated is None:
        return trained and replace(trained[1], complete=False, evaluated=Output("unknown"))
    if trained[0].chain and trained[0].chain == evaluated[0].chain:
        return trained[0]
    differs = evaluated[1].output != trained[1].output
    return replace(trained[1], evaluated=evaluated[1].output if differs else None)


def _in_mode(
    run: Interpreter, model: Instance, describer: Describer, batch: Symbol, built: Guard, is_training: Value
) -> tuple[ModuleSummary, ModuleSummary] | None:
    """The model's summary in one mode, with children and without. None if the call raises."""
    describer.calls.clear()
    run.pc = run.alive = built
    calls.call_method(run, model, "train", is_training)
    images = Tensor((batch, None, None, None), run.here, dtype="float")
    result = calls.call_value(run, model, Call([images]))
    if not run.pc or model not in describer.calls:
        return None
    result = describer.calls[model].result or result
    output, held = describer.output(result, images, model), modules.contents(run, model)
    starts = [edge for guard, tensor in Reachable().add(result).tensors for edge in edges_to(tensor, guard)]
    reached = {node.leaf for node, guard in reach(starts).items() if guard & ASSUMED}
    is_known = output.kind != "unknown" and all(
        REST not in o.shape for o in output.parts.values() or [output]
    )
    is_whole = not held.is_partial and not run.trace.cutoffs and reached >= held.tensors().keys()
    complete = is_known and is_whole
    closed = describer.closed(model)
    closed = replace(closed, output=closed.output or output, rank=4, complete=complete)
    return replace(describer.opened(model), complete=complete), closed

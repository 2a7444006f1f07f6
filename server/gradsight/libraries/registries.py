"""The registries of OpenMMLab, fvcore and timm. They hold what the project registers, installed or not."""

from __future__ import annotations

from collections.abc import Hashable
from functools import partial

from gradsight.domain.choices import join
from gradsight.domain.values import (
    MISSING,
    NO,
    NONE,
    Call,
    Class,
    Dict,
    External,
    Function,
    Instance,
    Native,
    Seq,
    Unknown,
    Value,
    constant,
    is_none,
)
from gradsight.interp.builtins import containers
from gradsight.interp.core import attributes, by_name, calls, imports, operators
from gradsight.interp.state import Interpreter
from gradsight.libraries.registry import FAMILIES, function, method, native

_OPENMMLAB = "mmcv mmengine mmdet mmdet3d mmseg mmcls mmpretrain mmpose mmaction mmocr mmagic mmedit".split()
_FVCORE = ("fvcore", "detectron2", "dassl", "slowfast")  # the last three use its class, or a copy
# OpenMMLab's registries are each other's parents and aliases, so they share one table.
_SHARED = "OpenMMLab"
_TIMM = "timm"
_BUILDERS = frozenset(
    f"build_{part}"
    for part in "backbone neck head loss detector segmentor classifier model recognizer".split()
)
_FVCORE_REGISTRY = Class("fvcore.common.registry.Registry", opaque=True)
_MM_REGISTRY = Class("mmengine.registry.Registry", opaque=True)


def _table(run: Interpreter, registry: Hashable) -> dict[str, Value]:
    table: dict[str, Value] = run.memo.setdefault(("registry", registry), {})
    return table


def _register(registry: Hashable, names: Value | None, run: Interpreter, call: Call) -> Value:
    entry = call.get(0) or NONE
    if isinstance(entry, Class | Function):
        given = names if names and not is_none(names) else attributes.get_attribute(run, entry, "__name__")
        for name in given.values if isinstance(given, Seq) else [given]:
            if isinstance(text := constant(name), str):
                # If two entries have the same name, it is not known which one is meant.
                table = _table(run, registry)
                table[text] = entry if table.get(text, entry) is entry else MISSING
    return entry


def _entry(run: Interpreter, registry: Hashable, name: str) -> Value | None:
    imports.run_registrations(run, name)  # even if the name is registered: another import may replace it
    found = _table(run, registry).get(name)
    return None if found is MISSING else found


def _get(registry: Hashable, run: Interpreter, call: Call) -> Value:
    name = call.values[0] if call.values else NONE
    return by_name.with_name(
        run, name, lambda text: _entry(run, registry, text) or run.unknown_here(key=text)
    )


def _register_in_fvcore(registry: Hashable, run: Interpreter, call: Call) -> Value:
    if is_none(entry := call.get(0, "obj")) or entry is None:
        return Native("register", partial(_register, registry, None))
    _register(registry, None, run, Call([entry]))
    return NONE


def _register_module(run: Interpreter, call: Call) -> Value:
    name, module = call.get(0, "name"), call.get(2, "module")
    if isinstance(name, Class):  # as a decorator without parentheses, which old versions allow
        return _register(_SHARED, None, run, call)
    if module is not None and not is_none(module):
        return _register(_SHARED, name, run, Call([module]))
    return Native("register_module", partial(_register, _SHARED, name))


def _build(run: Interpreter, call: Call, defaults_at: int | None = None) -> Value:
    """The config's `type` says what to call, and the rest of it is the arguments."""
    given = [call.get(defaults_at, "default_args"), call.get(0, "cfg")]
    tables = [containers.payload(value) for value in given if value and not is_none(value)]
    arguments = Call([])
    for table in tables:
        if not isinstance(table, Dict):
            return calls.call_value(run, External("mmengine.build"), call)
        arguments.more_kwargs |= table.is_open
        for key, name in table.keys.items():
            if isinstance(text := constant(name), str) and table.entries.get(key, MISSING) is not MISSING:
                arguments.kwargs[text] = table.entries[key]
    arguments.kwargs.pop("_scope_", None)

    def callee(kind: Value) -> Value:
        return kind if isinstance(kind, Class | Function) else _get(_SHARED, run, Call([kind]))

    return calls.call_value(run, run.each(arguments.kwargs.pop("type", NONE), callee), arguments)


def _build_with_extras(run: Interpreter, call: Call) -> Value:
    """`build_detector` and the like rename their extra arguments, so a call with any is left unknown."""
    return (
        _build(run, call)
        if len(call.values) == 1
        else calls.call_value(run, External("mmengine.build"), call)
    )


@method(_MM_REGISTRY, "__init__")
def _init(run: Interpreter, registry: Instance, call: Call) -> Value:
    registry.state = call.get(1, "build_func")
    return NONE


@method(_MM_REGISTRY, "build")
def _build_method(run: Interpreter, registry: Instance, call: Call) -> Value:
    if isinstance(registry.state, Function):
        return calls.call_value(run, registry.state, Call(call.args, {**call.kwargs, "registry": registry}))
    return _build(run, call)


method(_MM_REGISTRY, "register_module")(lambda run, _, call: _register_module(run, call))
method(_MM_REGISTRY, "get")(lambda run, _, call: _get(_SHARED, run, call))
method(_FVCORE_REGISTRY, "__init__")(lambda *_: NONE)
method(_FVCORE_REGISTRY, "register")(lambda run, registry, call: _register_in_fvcore(registry, run, call))
method(_FVCORE_REGISTRY, "get")(lambda run, registry, call: _get(registry, run, call))


def _of_openmmlab(dotted: str) -> Value | None:
    *_, owner, name = dotted.split(".")
    if name == "Registry":
        return _MM_REGISTRY
    if name == "build_from_cfg":
        return native(name, partial(_build, defaults_at=2))
    if name in _BUILDERS:
        return native(name, _build_with_extras)
    handlers = {"register_module": _register_module, "build": _build, "get": partial(_get, _SHARED)}
    return native(name, handlers[name]) if owner.isupper() and name in handlers else None  # type: ignore[arg-type]


def _of_fvcore(dotted: str) -> Value | None:
    *_, owner, name = dotted.split(".")
    if name == "Registry":
        return _FVCORE_REGISTRY
    if owner.endswith("_REGISTRY") and name in ("register", "get"):
        return native(name, partial(_get if name == "get" else _register_in_fvcore, owner))
    return None


FAMILIES.update(dict.fromkeys(_OPENMMLAB, _of_openmmlab))
FAMILIES.update(dict.fromkeys(_FVCORE, _of_fvcore))
function(*(f"timm.models.{home}register_model" for home in ("", "registry.", "_registry.")))(
    partial(_register, _TIMM, None)
)


def timm_model(run: Interpreter, name: str, call: Call) -> Value | None:
    """What `timm.create_model` builds, if the project has registered `name`."""
    entry = _entry(run, _TIMM, name.partition(".")[0])
    if entry is None:
        return None
    own = ("model_name", "checkpoint_path", "scriptable", "exportable", "no_jit")
    kwargs = {key: _unless_none(run, value) for key, value in call.kwargs.items() if key not in own}
    kwargs = {key: value for key, value in kwargs.items() if value is not MISSING}
    kwargs["pretrained"] = call.get(1, "pretrained") or NO
    return calls.call_value(run, entry, Call([], kwargs, more_kwargs=call.more_kwargs))


def _unless_none(run: Interpreter, value: Value) -> Value:
    """timm leaves out the arguments that are None."""
    left_out = operators.truth(run, operators.compare(run, "is", value, NONE))
    return join([(~left_out, value), (left_out, MISSING)])


@function("timm.create_model", "timm.models.create_model", "timm.models.factory.create_model")
def _create_model(run: Interpreter, call: Call) -> Value:
    def create(name: Value) -> Value:
        found = timm_model(run, text, call) if isinstance(text := constant(name), str) else None
        return found or calls.call_value(
            run, imports.external(run, "timm.models._factory.create_model"), call
        )

    name = call.get(0, "model_name") or NONE
    default = name.symbol.default if isinstance(name, Unknown) else None
    is_own = isinstance(name, Unknown) and isinstance(default, str) and _entry(run, _TIMM, default)
    return (
        run.each(containers.likely_values(run, name), create)
        if is_own and isinstance(name, Unknown)
        else create(name)
    )

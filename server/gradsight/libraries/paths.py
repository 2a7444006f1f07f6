"""`os.path`, `pathlib`, and the scanning of folders for modules to import."""

from __future__ import annotations

import fnmatch
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePath

from gradsight.domain.guards import Origin
from gradsight.domain.symbols import NO_DEFAULT
from gradsight.domain.values import (
    NO,
    YES,
    Call,
    Class,
    Const,
    Descriptor,
    Instance,
    Native,
    Unknown,
    Value,
    constant,
    key_of,
    pack,
)
from gradsight.interp.builtins import containers, texts
from gradsight.interp.core import calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.records import named_tuple_class
from gradsight.libraries.registry import NAMES, define_class, function, method
from gradsight.project.listings import modules_under

PATH = define_class("pathlib.Path", None, "pathlib.PurePath", "pathlib.PosixPath")
_ENTRY = Class("os.DirEntry")
_MODULE_INFO = named_tuple_class("pkgutil.ModuleInfo", ["module_finder", "name", "ispkg"])
PATH.opaque = True
NAMES["os.sep"] = NAMES["os.path.sep"] = Const(os.sep)
NAMES["os.pardir"] = NAMES["os.path.pardir"] = Const(os.pardir)


def _unanchored(run: Interpreter, text: str) -> Value:
    """Mark `text` as an absolute path that lacks its start, the unknown working directory."""
    made = Const(text)
    run.memo.setdefault("unanchored paths", set()).add(made)
    return made


def has_unknown_start(run: Interpreter, *values: Value) -> bool:
    found = run.memo.get("unanchored paths", ())
    return any(value in found for value in values)


def text_of(run: Interpreter, value: Value) -> Value:
    """A path as text. Anything else stays as it is."""

    def unwrap(option: Value) -> Value:
        is_path = isinstance(option, Instance) and option.cls in (PATH, _ENTRY)
        return option.state if is_path and isinstance(option, Instance) else option

    return run.each(value, unwrap)


def _computed(run: Interpreter, name: str, compute: Callable[..., object], *operands: Value) -> Value:
    def apply(given: list[Value]) -> Value:
        made = texts.computed(run, name, compute, *given) or _from_option(name, given) or run.unknown_here()
        is_absolute = name in ("abspath", "realpath") or has_unknown_start(run, *given)
        if is_absolute and isinstance(text := constant(made), str) and not os.path.isabs(text):
            return _unanchored(run, text)
        return made

    return run.spread([text_of(run, operand) for operand in operands], apply)


def _from_option(name: str, operands: list[Value]) -> Value | None:
    """A path that is made from an option without a default is still the user's to choose."""
    for operand in operands:
        if isinstance(operand, Unknown) and operand.symbol.origin is Origin.OPTION:
            if len(operands) == 1 and name in ("path", "abspath", "realpath", "expanduser", "normpath"):
                return operand
            return Unknown(operand.symbol.derived((name, *map(key_of, operands)), NO_DEFAULT))
    return None


def _relative(path: str, start: str) -> str:
    if not (os.path.isabs(path) and os.path.isabs(start)):
        raise ValueError
    return os.path.relpath(path, start)


_FUNCTIONS: dict[str, Callable[..., object]] = {
    **{name: getattr(os.path, name) for name in "join dirname basename split splitext normpath".split()},
    # The working directory is not known, so a relative path stays relative.
    **dict.fromkeys(("abspath", "realpath"), os.path.normpath),
    "expanduser": str,
    "relpath": _relative,
}


def _path_function(name: str, run: Interpreter, call: Call) -> Value:
    is_known = call.args and not (call.kwargs or call.more_args)
    return _computed(run, name, _FUNCTIONS[name], *call.args) if is_known else run.unknown_here()


for _name in _FUNCTIONS:
    function(f"os.path.{_name}")(partial(_path_function, _name))
function("os.fspath", arity=1)(lambda run, call: text_of(run, call.args[0]))


def _path(run: Interpreter, text: Value) -> Value:
    return Instance(PATH, run.pc, state=text)


def _joined(run: Interpreter, *parts: Value) -> Value:
    return _path(run, _computed(run, "path", lambda *given: str(PurePath(*given)), *parts))


def _part(name: str, text: str) -> object:
    found = getattr(PurePath(text), name)
    if name == "parents":
        return tuple(map(str, found))
    return found if isinstance(found, tuple) else str(found)


def _property(name: str, run: Interpreter, call: Call) -> Value:
    found = _computed(run, name, partial(_part, name), call.args[0])
    if name == "parents":
        items = getattr(found, "values", None)
        return pack(*(_path(run, item) for item in items)) if items else run.unknown_here()
    return _path(run, found) if name == "parent" else found


PATH.construct = Native(
    "Path",
    lambda run, c: _path(run, run.unknown_here()) if c.more_args else _joined(run, *c.args),
    spreads=False,
)
for _name in ("parent", "parents", "name", "stem", "suffix", "parts"):
    PATH.attributes[_name] = Descriptor("property", Native(_name, partial(_property, _name)))
method(PATH, "__truediv__", "joinpath")(lambda run, path, call: _joined(run, path, *call.args))
method(PATH, "__rtruediv__")(lambda run, path, call: _joined(run, *call.args, path))
method(PATH, "__str__", "__fspath__", "as_posix")(lambda run, path, call: path.state)
method(PATH, "expanduser")(lambda run, path, call: path)


@method(PATH, "resolve", "absolute")
def _resolve(run: Interpreter, path: Instance, call: Call) -> Value:
    if not isinstance(text := constant(path.state), str):
        return path
    return _path(run, Const(os.path.normpath(text)) if os.path.isabs(text) else _unanchored(run, text))


@method(PATH, "with_suffix")
def _with_suffix(run: Interpreter, path: Instance, call: Call) -> Value:
    return _path(
        run,
        _computed(
            run,
            "suffix",
            lambda *given: str(PurePath.with_suffix(PurePath(given[0]), *given[1:])),
            path,
            *call.args,
        ),
    )


@method(PATH, "relative_to")
def _relative_to(run: Interpreter, path: Instance, call: Call) -> Value:
    return _path(run, _computed(run, "relpath", _relative, path, *call.args))


def _modules_in(run: Interpreter, folder: Value | None) -> list[PurePath]:
    """The modules under a folder, relative to it. A script is run from its own folder or the project's."""
    text = constant(folder and text_of(run, folder))
    if not isinstance(text, str) or not text.isprintable():
        return []
    for start in dict.fromkeys([run.script.path.parent, run.project.root]):
        place = Path(os.path.normpath(start / text))
        if found := modules_under(run.project, place):
            return [path.relative_to(place) for path in found]
    return []


def module_file(run: Interpreter, text: str) -> Path | None:
    """The project's Python file at a path."""
    for start in dict.fromkeys([run.script.path.parent, run.project.root]) if text.isprintable() else ():
        place = Path(os.path.normpath(start / text))
        if place in modules_under(run.project, place.parent):
            return place
    return None


def _listing(run: Interpreter, items: list[Value]) -> Value:
    """An open list of the Python files found, or unknown if there are none. Data files are never listed."""
    if not items:
        return run.unknown_here()
    made = containers.new_list(run, items[: containers.MAX_ITEMS])
    made.open()
    return made


def _children(run: Interpreter, folder: Value | None) -> list[str]:
    return sorted({path.parts[0] for path in _modules_in(run, folder)})


def _inside(run: Interpreter, folder: Value, name: str | PurePath) -> Const:
    return Const(os.path.join(constant(text_of(run, folder)), name))


@function("os.listdir")
def _listdir(run: Interpreter, call: Call) -> Value:
    return _listing(run, [Const(name) for name in _children(run, call.get(0, "path"))])


@function("os.scandir", arity=1)
def _scandir(run: Interpreter, call: Call) -> Value:
    def entry(name: str) -> Value:
        path = _inside(run, call.args[0], name)
        return Instance(_ENTRY, run.pc, attributes={"name": Const(name), "path": path}, state=path)

    return _listing(run, [entry(name) for name in _children(run, call.args[0])])


def _is(kind: str, run: Interpreter, value: Value) -> Value:
    """`exists`, `isfile` or `isdir`. Only code is decided: data may come or go before the program runs."""
    text = constant(text_of(run, value))
    if isinstance(text, str):
        folder, name = os.path.split(text)
        if name.endswith(".py") and PurePath(name) in _modules_in(run, Const(folder)):
            return NO if kind == "dir" else YES
        if name and "." not in name and any(len(path.parts) == 1 for path in _modules_in(run, Const(text))):
            return NO if kind == "file" else YES
    return Unknown(run.symbols.child(("is", kind, key_of(value))))


for _kind, _function, _method in (
    ("", "exists", "exists"),
    ("file", "isfile", "is_file"),
    ("dir", "isdir", "is_dir"),
):
    function(f"os.path.{_function}", arity=1)(
        partial(lambda kind, run, call: _is(kind, run, call.args[0]), _kind)
    )
    for _cls in (PATH, _ENTRY):
        method(_cls, _method)(partial(lambda kind, run, path, call: _is(kind, run, path), _kind))


def _matching(run: Interpreter, folder: Value, pattern: object, is_recursive: bool) -> list[Value]:
    if not isinstance(pattern, str) or not pattern.endswith(".py"):
        return []
    name = pattern.removeprefix("**/")
    found = (
        path for path in _modules_in(run, folder) if is_recursive or name != pattern or len(path.parts) == 1
    )
    return [_inside(run, folder, path) for path in found if fnmatch.fnmatchcase(path.name, name)]


@function("glob.glob", "glob.iglob", arity=1)
def _glob(run: Interpreter, call: Call) -> Value:
    folder, pattern = os.path.split(str(constant(text_of(run, call.args[0]))))
    return _listing(run, _matching(run, Const(folder.removesuffix("/**")), pattern, folder.endswith("/**")))


for _name in ("glob", "rglob"):

    @method(PATH, _name)
    def _path_glob(
        run: Interpreter, path: Instance, call: Call, is_recursive: bool = _name == "rglob"
    ) -> Value:
        found = _matching(run, path, constant(call.get(0, "pattern")), is_recursive)
        return _listing(run, [_path(run, text) for text in found])


@method(PATH, "iterdir")
def _iterdir(run: Interpreter, path: Instance, call: Call) -> Value:
    return _listing(run, [_path(run, _inside(run, path, name)) for name in _children(run, path)])


def _module_infos(is_recursive: bool, run: Interpreter, call: Call) -> Value:
    prefix = constant(call.get(1, "prefix") or Const(""))
    found: list[Value] = []
    for folder in getattr(call.get(0, "path"), "values", ()) if isinstance(prefix, str) else ():
        for path in _modules_in(run, folder):
            is_package = path.name == "__init__.py"
            parts = path.parent.parts if is_package else path.with_suffix("").parts
            if len(parts) == 1 or (parts and is_recursive):
                fields: list[Value] = [run.unknown(), Const(prefix + ".".join(parts)), Const(is_package)]
                found.append(calls.instantiate(run, _MODULE_INFO, Call(fields)))
    return _listing(run, found)


function("pkgutil.iter_modules")(partial(_module_infos, False))
function("pkgutil.walk_packages")(partial(_module_infos, True))

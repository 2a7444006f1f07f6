"""PyYAML, ruamel.yaml, `json` and the readers of TOML."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from gradsight.domain.choices import join, options
from gradsight.domain.values import NONE, Call, Class, External, Instance, Value, is_none
from gradsight.interp.core import calls
from gradsight.interp.state import Interpreter
from gradsight.libraries.configs import choosing, files, nodes
from gradsight.libraries.registry import define_class, does_nothing, function, method
from gradsight.syntax.configs import OPAQUE, Leaf, with_leaves

_LOADERS = {
    "YAML": [
        f"{package}.{kind}load"
        for package in ("yaml", "oyaml", "ruamel.yaml", "ruamel_yaml")
        for kind in ("", "safe_", "full_", "unsafe_")
    ],
    "JSON": [f"{package}.load{s}" for package in ("json", "ujson", "orjson") for s in ("", "s")],
    "TOML": [f"{package}.load{s}" for package in ("tomllib", "tomli", "toml", "tomlkit") for s in ("", "s")],
}
RUAMEL = define_class("ruamel.yaml.YAML")


def load(
    run: Interpreter,
    source: Value,
    form: str,
    cls: Class | None = None,
    takes_path: bool = True,
    dialect: Callable[[Leaf], Leaf] = lambda leaf: leaf,
) -> Value | None:
    """The config in an open file, a file's text or a path, with its mappings as instances of `cls`."""
    known = [
        (guard, files.opened(run, part) or (part if takes_path else None))
        for guard, part in options(source, run.pc)
    ]
    if not (named := [(guard, path) for guard, path in known if path is not None]):
        return None
    file = choosing.file_for(run, named[0][1] if len(named) == 1 else join(named), form)
    if file is None:
        return None
    overridden = choosing.overridden(run, file.path)

    def as_read(leaf: Leaf) -> Leaf:
        return Leaf(OPAQUE) if ".".join(map(str, leaf.keys)) in overridden else dialect(leaf)

    return nodes.from_tree(run, with_leaves(file.root, as_read), cls)


def _in_dialect(name: str, call: Call, leaf: Leaf) -> Leaf:
    """Adjust a value for this loader. The file was parsed as PyYAML's usual loaders do it."""
    if not is_none(call.get(None, f"parse_{type(leaf.value).__name__}")):
        return Leaf(OPAQUE)  # `parse_int` or `parse_float` makes it
    if leaf.spelling is None:
        return leaf
    loader = call.get(1, "Loader")
    if isinstance(loader, External) and loader.dotted.endswith("BaseLoader"):
        return leaf._replace(value=leaf.spelling)
    if name.startswith("ruamel"):  # YAML 1.2, unless it is told otherwise
        is_word = isinstance(leaf.value, bool) and leaf.spelling.lower() not in ("true", "false")
        return Leaf(OPAQUE) if is_word or nodes.EXPONENT.fullmatch(leaf.spelling) else leaf
    return leaf


def _load(name: str, form: str, run: Interpreter, call: Call) -> Value:
    source = call.get(0, "stream", "fp", "s", "f") or NONE
    if form == "YAML" and choosing.was_read(run, source) and not files.opened(run, source):
        run.fail()  # this is the config's path, not YAML text, so take the helper's other branch
        return NONE
    takes_path = name == "toml.load" or isinstance(source, Instance)
    dialect = partial(_in_dialect, name, call)
    if (found := load(run, source, form, takes_path=takes_path, dialect=dialect)) is None:
        return nodes.unread(run.library.call_unknown(run, External(name), call))
    hook = call.get(None, "object_hook")
    return found if hook is None or is_none(hook) else _hooked(run, found, hook)


def _hooked(run: Interpreter, value: Value, hook: Value) -> Value:
    """`object_hook` gets each mapping, the innermost first."""
    if (table := nodes.table_of(value)) is None:
        return value
    table.entries = {key: _hooked(run, item, hook) for key, item in table.entries.items()}
    return calls.call_value(run, hook, Call([value]))


for _form, _names in _LOADERS.items():
    for _name in _names:
        function(_name, spreads=False)(partial(_load, _name, _form))
does_nothing(RUAMEL, "__init__")
method(RUAMEL, "load")(lambda run, reader, call: _load("ruamel.yaml.load", "YAML", run, call))

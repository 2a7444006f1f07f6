"""argparse. A flag's default is its likely value, not its only one."""

from __future__ import annotations

from gradsight.domain.choices import Options, join
from gradsight.domain.guards import TRUE
from gradsight.domain.symbols import NO_DEFAULT
from gradsight.domain.values import (
    MISSING,
    NONE,
    Call,
    Class,
    Const,
    Dict,
    Instance,
    Seq,
    Unknown,
    Value,
    constant,
    is_none,
    pack,
)
from gradsight.interp.builtins import container_methods
from gradsight.interp.core import calls
from gradsight.interp.state import Interpreter
from gradsight.libraries import paths
from gradsight.libraries.configs import files, nodes
from gradsight.libraries.records import NAMESPACE
from gradsight.libraries.registry import define_class, method

MAX_CHOICES = 6
_SWITCHES = {"store_true": True, "store_false": False}  # what each of these actions stores
PARSER = define_class(
    "argparse.ArgumentParser",
    None,
    "configargparse.ArgumentParser",
    "configargparse.ArgParser",
    "configargparse.get_argument_parser",
    "configargparse.get_arg_parser",
)
_FILE_TYPE = define_class("argparse.FileType")


def _flags(parser: Instance) -> dict[str, Value]:
    if parser.state is None:
        parser.state = {}
    flags: dict[str, Value] = parser.state
    return flags


@method(PARSER, "__init__")
def _init(run: Interpreter, parser: Instance, call: Call) -> Value:
    for parent in getattr(call.get(None, "parents"), "values", []):
        if isinstance(parent, Instance):
            _flags(parser).update(_flags(parent))
    if (default := call.get(None, "argument_default")) is not None:
        parser.attributes["argument_default"] = default
    return NONE


@method(PARSER, "add_argument_group", "add_mutually_exclusive_group", "add_subparsers", "add_parser")
def _group(run: Interpreter, parser: Instance, call: Call) -> Value:
    return parser


@method(PARSER, "add_argument", "add")
def _add_argument(run: Interpreter, parser: Instance, call: Call) -> Value:
    spellings = [text for value in call.args if isinstance(text := constant(value), str)]
    if not spellings:
        return NONE
    flag = next((text for text in spellings if text.startswith("--")), spellings[0])
    name = str(constant(call.get(None, "dest")) or flag.lstrip("-").replace("-", "_"))
    action = constant(call.get(None, "action"))
    given = call.get(None, "default") or parser.attributes.get("argument_default")
    stored = _SWITCHES.get(str(action))
    default = container_methods.plain(given) if given else None if stored is None else not stored
    if default is MISSING or (given is None and ("required" in call.kwargs or not flag.startswith("-"))):
        default = NO_DEFAULT
    converter = call.get(None, "type")
    kind = converter.name if isinstance(converter, Class) and "nargs" not in call.kwargs else ""
    is_path = converter is paths.PATH or getattr(converter, "cls", None) is _FILE_TYPE
    if isinstance(default, str) and not is_path and converter is not None and kind != "str":
        default = NO_DEFAULT  # argparse passes it through `type`
    run.memo.setdefault(("spellings", name), set()).update(spellings)
    run.memo.setdefault(("stored", name), set()).add(stored)
    if name in _flags(parser) and given is None:
        return NONE  # a second flag for the same setting
    option = run.option(flag, default)
    option.is_setting = True  # no command line gives a tensor
    if default is not None and kind in ("int", "float", "str"):
        option.kind = kind
    choices = container_methods.plain(call.get(None, "choices") or NONE)
    _flags(parser)[name] = option
    if is_path and converter is not paths.PATH:
        files.note_opened(run, option, option)
    elif is_path and isinstance(default, str):
        _flags(parser)[name] = calls.instantiate(run, paths.PATH, Call([option]))
    if isinstance(choices, tuple) and default is not None and "nargs" not in call.kwargs:
        if 0 < len(choices) <= MAX_CHOICES and all(isinstance(choice, str) for choice in choices):
            _flags(parser)[name] = _one_of(run, option, choices)
    if constant(call.get(None, "required")) is True or not (flag.startswith("-") or "nargs" in call.kwargs):
        run.memo["required flag", _flags(parser)[name]] = True
    return NONE


def _one_of(run: Interpreter, option: Unknown, choices: tuple[str, ...]) -> Value:
    parts: Options = []
    rest = TRUE
    for choice in choices:
        guard = rest if choice == choices[-1] else option.symbol.equals(choice)
        rest &= ~guard
        run.may_assume(guard, run.here, wording=f"`{option.symbol.name}` is {choice!r}")
        parts.append((guard, Const(choice)))
    return join(parts)


@method(PARSER, "set_defaults")
def _set_defaults(run: Interpreter, parser: Instance, call: Call) -> Value:
    for name, value in call.kwargs.items():
        if ("required flag", _flags(parser).get(name)) in run.memo:
            continue  # the command line always replaces its default
        if value in run.trace.settings or isinstance(value, Seq | Dict):
            _flags(parser)[name] = value  # a value from a config, or a container, is kept as it is
        else:
            _flags(parser)[name] = (
                run.option(name, value.value) if isinstance(value, Const) else run.unknown()
            )
    return NONE


@method(PARSER, "parse_args")
def _parse(run: Interpreter, parser: Instance, call: Call) -> Value:
    settings = dict(_flags(parser))
    _mark_stuck(run, settings)
    start = call.get(1, "namespace") or NONE
    if not is_none(start) and (not isinstance(start, Instance) or start.is_stand_in):
        settings = {name: nodes.unread(run.unknown()) for name in settings}
    if isinstance(start, Instance):
        # The attributes of a given namespace take the place of the defaults.
        settings |= {
            name: value
            for name, value in start.attributes.items()
            if isinstance(name, str) and ("required flag", settings.get(name)) not in run.memo
        }
    words = {str(constant(word)).partition("=")[0] for word in getattr(call.get(0, "args"), "values", ())}
    for name in settings:
        if not words.isdisjoint(run.memo.get(("spellings", name), ())):
            settings[name] = nodes.unread(run.unknown())  # the code gives this flag, so it lacks its default
    # Flags that are out of sight may have been added too.
    return Instance(NAMESPACE, run.pc, attributes=dict(settings.items()), is_stand_in=True)


def _mark_stuck(run: Interpreter, settings: dict[str, Value]) -> None:
    """A switch may store what is its default already: `action="store_true", default=True`.

    It stays an option, so that hover still describes the branch that it never takes.
    """
    for name, option in settings.items():
        if isinstance(option, Unknown) and isinstance(default := option.symbol.default, bool):
            option.symbol.is_stuck = run.memo.get(("stored", name)) == {default}


@method(PARSER, "parse_known_args")
def _parse_known(run: Interpreter, parser: Instance, call: Call) -> Value:
    return pack(_parse(run, parser, call), run.unknown())


@method(PARSER, "error", "exit")
def _error(run: Interpreter, parser: Instance, call: Call) -> Value:
    run.fail()
    return NONE

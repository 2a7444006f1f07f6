"""What can be known of an object's attributes without running its constructor."""

from __future__ import annotations

import ast
import dataclasses
import dis
import inspect
from collections import Counter
from contextlib import suppress
from types import FunctionType, SimpleNamespace
from typing import Any, Iterator, Sequence

_MAY_READ = (ast.Call, ast.comprehension, ast.Starred, ast.Await, ast.NamedExpr)
_UNKNOWN = object()


def _functions(cls: type) -> Iterator[FunctionType]:
    for base in cls.__mro__:
        for member in list(vars(base).values()):
            if isinstance(member, FunctionType) and isinstance(own := inspect.unwrap(member), FunctionType):
                yield own


def _stores(function: FunctionType) -> Iterator[str]:
    return (step.argval for step in dis.get_instructions(function) if step.opname == "STORE_ATTR")


def attributes_stored_by(cls: type) -> set[str]:
    """The attributes that the class's methods assign. Any other is missing in a real run too."""
    return {name for function in _functions(cls) for name in _stores(function) if name[:2] != "__"}


def plain_attributes(cls: type, args: Sequence[Any], keywords: dict[str, Any]) -> dict[str, Any]:
    """The attributes that the constructor sets once and without a call, as in `self.width = args.width`."""
    found = SimpleNamespace()
    with suppress(TypeError):  # a decorator may take other arguments than the function does
        _follow(cls.__mro__, found, args, keywords)
    return vars(found)


def _follow(order: Sequence[type], found: SimpleNamespace, args: Sequence[Any], keywords: Any) -> None:
    index, owner = next((index, base) for index, base in enumerate(order) if "__init__" in vars(base))
    function = inspect.unwrap(vars(owner)["__init__"])
    if not isinstance(function, FunctionType):
        return
    bound = inspect.signature(function).bind(found, *args, **keywords)
    bound.apply_defaults()
    given = {name: value for name, value in bound.arguments.items() if value is not _UNKNOWN}
    definition = _definition(function)
    if definition is None:
        fields = dataclasses.fields(owner) if dataclasses.is_dataclass(owner) else ()
        vars(found).update({field.name: given[field.name] for field in fields if field.name in given})
        return
    nodes = list(ast.walk(definition))
    rebound = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store)}
    hidden = rebound | (bound.arguments.keys() - given.keys())
    names = {name: value for name, value in {**function.__globals__, **given}.items() if name not in hidden}
    stores = Counter(_stores(function))
    by_others = {
        name for other in _functions(owner) if other.__name__ != "__init__" for name in _stores(other)
    }
    for name in stores:  # whatever a base has set is replaced
        vars(found).pop(name, None)
    for statement in definition.body:
        value = getattr(statement, "value", None)
        if isinstance(value, ast.Call) and getattr(value.func, "attr", "") == "__init__":
            _follow_base(order[index + 1 :], found, value, names)
        for target in getattr(statement, "targets", None) or [getattr(statement, "target", None)]:
            if value and isinstance(target, ast.Attribute) and _evaluated(target.value, names) is found:
                # An empty container or a constant may be a placeholder that is filled from the data later.
                is_open = isinstance(value, (ast.List, ast.Dict, ast.Constant)) and target.attr in by_others
                is_empty = isinstance(value, (ast.List, ast.Dict)) and not _evaluated(value, names)
                is_plain = stores[target.attr] == 1 and not (is_open or is_empty)
                if is_plain and (result := _evaluated(value, names)) is not _UNKNOWN:
                    setattr(found, target.attr, result)
                else:
                    vars(found).pop(target.attr, None)


def _follow_base(order: Sequence[type], found: SimpleNamespace, call: ast.Call, names: Any) -> None:
    args: list[Any] = []
    keywords: dict[str, Any] = {}
    try:
        for node in call.args:
            is_spread = isinstance(node, ast.Starred)
            args += _evaluated(node.value, names) if is_spread else [_evaluated(node, names)]  # type: ignore[attr-defined]
        for keyword in call.keywords:
            value = _evaluated(keyword.value, names)
            keywords.update({keyword.arg: value} if keyword.arg else value)
        _follow(order, found, args[1:] if args and args[0] is found else args, keywords)
    except TypeError:  # its arguments come from code that did not run
        return


def _definition(function: FunctionType) -> ast.FunctionDef | None:
    try:
        source = inspect.getsource(function)
        # Dedenting would fail on a comment or a string that starts further left.
        tree = ast.parse(f"if 1:\n{source}" if source[:1].isspace() else source)
    except (OSError, SyntaxError):
        return None
    return next((node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef)), None)


def _evaluated(node: ast.expr, names: dict[str, Any]) -> Any:
    if any(isinstance(part, _MAY_READ) for part in ast.walk(node)):
        return _UNKNOWN
    try:
        return eval(compile(ast.Expression(node), "<constructor>", "eval"), names)
    except Exception:
        return _UNKNOWN

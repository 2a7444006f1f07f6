"""A first draft of the expression that probes a module, for the user to correct."""

from __future__ import annotations

import ast

from gradsight.syntax.files import SourceFile
from gradsight.syntax.navigation import callee_name

SIZE = 4
_BY_ANNOTATION: dict[str, int | float] = {"int": SIZE, "float": 0.1, "bool": True}
_RANDOM = "torch.randn(2, {})"
# The input that each layer takes, given its first argument.
_INPUTS = {
    "Linear": _RANDOM,
    "Embedding": "torch.randint({}, (2, 8))",
    **dict.fromkeys(("LSTM", "GRU", "RNN", "MultiheadAttention", "LayerNorm"), "torch.randn(2, 8, {})"),
    **{
        f"{layer}{rank}d": "torch.randn(2, {}" + ", 8" * rank + ")"
        for layer in ("Conv", "ConvTranspose", "BatchNorm")
        for rank in (1, 2, 3)
    },
}


def suggested_call(file: SourceFile, line: int) -> str | None:
    """A call that builds and runs the top-level class at `line`, such as `Net(4)(torch.randn(2, 4))`."""
    classes = (node for node in file.tree.body if isinstance(node, ast.ClassDef))
    found = next((node for node in classes if node.lineno <= line <= (node.end_lineno or 0)), None)
    if found is None:
        return None
    methods = {node.name: node for node in found.body if isinstance(node, ast.FunctionDef)}
    maker, forward = methods.get("__init__"), methods.get("forward")
    values: dict[str, ast.expr] = {}
    arguments = []
    for parameter, default, prefix in _parameters(maker):
        value = values[parameter.arg] = default or _guess(parameter)
        arguments += [] if default else [prefix + ast.unparse(value)]
    tensor = _input(maker, values)
    inputs = [prefix + tensor for _, default, prefix in _parameters(forward) if not default]
    return f"{found.name}({', '.join(arguments)})({', '.join(inputs) or tensor})"


def _guess(parameter: ast.arg) -> ast.expr:
    """A value of its type, or else its own name, for the user to replace."""
    kind = getattr(parameter.annotation, "id", "") if parameter.annotation else "int"
    return ast.Constant(_BY_ANNOTATION[kind]) if kind in _BY_ANNOTATION else ast.Name(parameter.arg)


def _parameters(method: ast.FunctionDef | None) -> list[tuple[ast.arg, ast.expr | None, str]]:
    """Each parameter after `self`, with its default, and `name=` if it is keyword-only."""
    if method is None:
        return []
    given = method.args
    positional = [*given.posonlyargs, *given.args]
    defaults = [*[None] * (len(positional) - len(given.defaults)), *given.defaults]
    return [
        *[(parameter, default, "") for parameter, default in zip(positional, defaults, strict=True)][1:],
        *((p, default, f"{p.arg}=") for p, default in zip(given.kwonlyargs, given.kw_defaults, strict=True)),
    ]


def _input(maker: ast.FunctionDef | None, values: dict[str, ast.expr]) -> str:
    """Code for an input that fits the first layer that `__init__` makes."""
    calls = [node for node in ast.walk(maker) if isinstance(node, ast.Call)] if maker else []
    for call in sorted(calls, key=lambda call: (call.lineno, call.col_offset)):
        if template := _INPUTS.get(callee_name(call)):
            given = [*call.args, *(keyword.value for keyword in call.keywords)]
            first = given[0] if given else None
            first = values.get(first.id) if isinstance(first, ast.Name) else first
            size = first.value if isinstance(first, ast.Constant) else None
            return template.format(size if type(size) is int else SIZE)
    return _RANDOM.format(SIZE)

"""The user's names for the modules, parameters and optimizers that exist at a backward."""

from __future__ import annotations

import ast
import json
from collections.abc import Iterator
from functools import cached_property
from weakref import WeakKeyDictionary

from gradsight.domain.choices import options, tensor_behind
from gradsight.domain.events import Held, Holdings
from gradsight.domain.guards import Guard
from gradsight.domain.tensors import Tensor
from gradsight.domain.values import Instance, Scope, Unknown, Value
from gradsight.flow.defaults import Defaults
from gradsight.libraries.torch.modules import is_module
from gradsight.libraries.torch.parameter_counts import ALL_WEIGHTS
from gradsight.syntax.files import Site, SourceFile, targets_of

_EMPTY = Held({}, {}, [], None)


class Names:
    def __init__(self, holdings: Holdings, defaults: Defaults, runs: Guard) -> None:
        self._holdings, self._defaults, self._runs = holdings, defaults, runs
        self._members: dict[Value, list[tuple[str, Value]]] = {}
        self._inside: dict[Value, dict[Tensor, str]] = {}
        self.found: dict[Value, str] = {}  # each value's name, shortest first
        self.depths: dict[Value, int] = {}
        lasting: list[tuple[str, Value]] = []
        passing: list[tuple[str, Value]] = []
        for scope, variables in holdings.variables:
            for name, held in variables.items():
                present = self._present(held) if isinstance(name, str) else []
                # Skip a tensor if its variable differs between runs: it may be a parameter on only some.
                for value in (v for v in present if len(present) == 1 or not isinstance(v, Tensor)):
                    # Loop variables are searched last: `model.layers[2]` is a better name than `layer`.
                    (passing if _is_loop_variable(scope, str(name)) else lasting).append((str(name), value))
        self._search(lasting, 0)
        self._search(passing, max(self.depths.values(), default=0) + 1)

    def _search(self, level: list[tuple[str, Value]], depth: int) -> None:
        while level:
            deeper: list[tuple[str, Value]] = []
            for name, value in level:
                if value not in self.found:
                    self.found[value], self.depths[value] = name, depth
                    deeper += ((name + suffix, member) for suffix, member in self.members(value))
            level, depth = deeper, depth + 1

    def _present(self, value: Value) -> list[Value]:
        return [option for guard, option in options(value) if self._defaults.of(guard) & self._runs]

    def members(self, value: Value) -> list[tuple[str, Value]]:
        """The members of `value`, each with the suffix for its name, such as `.encoder` or `[0]`."""
        if value not in self._members:
            listed = self._listed(value)
            self._members[value] = [(suffix, part) for suffix, held in listed for part in self._present(held)]
        return self._members[value]

    def _listed(self, value: Value) -> Iterator[tuple[str, Value]]:
        if isinstance(value, Unknown):
            yield from (("", tensor) for tensor in (value.weights, tensor_behind(value)) if tensor)
            yield from ((f".{k}", part) for k, part in value.members.items() if isinstance(k, str))
        held = self._holdings.objects.get(value, _EMPTY)
        for key, part in held.attributes.items():
            if isinstance(key, str):
                yield "" if key == ALL_WEIGHTS else f".{key}" if key.isidentifier() else _item(key), part
            elif isinstance(part, Tensor):
                yield "", part  # the remaining weights of a model from an installed package
        yield from ((_item(key), part) for key, part in held.entries.items())
        present = [(at, part) for at, (there, part) in enumerate(held.items) if self._defaults.of(there)]
        start, end = held.gap or (len(held.items), len(held.items))
        for index, (at, part) in enumerate(present):
            yield f"[{index if at < start else index - len(present) if at >= end else '…'}]", part

    def parameters_in(self, module: Value) -> dict[Tensor, str]:
        """The module's parameters with their suffixes. As in torch, those in a plain list do not count."""
        if module not in self._inside:
            found = self._inside[module] = {}
            for suffix, member in self.members(module):
                if isinstance(member, Tensor) and member.is_parameter:
                    found.setdefault(member, suffix)
                elif is_module(member) or isinstance(member, Unknown):
                    for tensor, rest in list(self.parameters_in(member).items()):
                        found.setdefault(tensor, suffix + rest)
        return self._inside[module]

    @cached_property
    def modules(self) -> list[Instance]:
        return [value for value in self.found if isinstance(value, Instance) and is_module(value)]

    def of(self, value: Value, made_at: Site | None) -> str:
        """The value's name or, if no variable leads to it yet, the target or the code that makes it."""
        if value in self.found or made_at is None:
            return self.found.get(value, "?")
        statement = made_at.statement
        targets = targets_of(statement) if getattr(statement, "value", None) is made_at.node else []
        targets = [] if isinstance(value, Tensor) else targets
        return (made_at.at(targets[0]) if targets else made_at).quoted(40).strip("`")


def _item(key: object) -> str:
    if isinstance(key, str):
        return f"[{json.dumps(key, ensure_ascii=False)}]"
    return f"[{key if isinstance(key, int | float) else '…'}]"


def _is_loop_variable(scope: Scope | None, name: str) -> bool:
    return scope is not None and name in _loop_variables(scope.file)


_LOOP_VARIABLES: WeakKeyDictionary[SourceFile, set[str]] = WeakKeyDictionary()


def _loop_variables(file: SourceFile) -> set[str]:
    """The names that the file binds only as the targets of loops."""
    if file not in _LOOP_VARIABLES:
        nodes = list(file.nodes)
        loops = (node for node in nodes if isinstance(node, ast.For | ast.comprehension))
        targets = {part for loop in loops for part in ast.walk(loop.target) if isinstance(part, ast.Name)}
        stored = (node for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store))
        others = {node.id for node in stored if node not in targets}
        _LOOP_VARIABLES[file] = {target.id for target in targets} - others
    return _LOOP_VARIABLES[file]

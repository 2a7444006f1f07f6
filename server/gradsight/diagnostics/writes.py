"""An in-place write and a save for backward, as they stand in the code."""

from __future__ import annotations

import ast
from dataclasses import dataclass
from typing import Literal, NamedTuple

from gradsight.diagnostics.findings import Role
from gradsight.diagnostics.rule import Link
from gradsight.domain.events import Write
from gradsight.domain.trace import Trace
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import inputs, is_same_expression, statement_of


@dataclass(frozen=True)
class WriteSite:
    site: Site  # the code that writes
    operation: str  # "add_", "setitem", "step"...; empty where the probe could not trace it
    switch: Site | None = None  # the call whose `inplace=True` or `max_norm` asked for it
    has_flag: bool = False  # the switch is an `inplace` argument
    in_container: bool = False  # `site` runs a whole Sequential
    changes_type: bool = False  # the out-of-place form would promote the result to another dtype
    caller: Site | None = None
    # False if only the probe saw the write. A trial then cannot show whether an alias relies on it.
    is_analysed: bool = True
    variable_holds: Literal["tensor", "container", ""] = ""  # what the probe saw in the written variable

    @classmethod
    def of(cls, trace: Trace, write: Write, caller: Site | None = None) -> WriteSite:
        site, switch = write.at.site, write.switch
        return cls(
            site,
            write.operation,
            switch,
            has_flag=switch is not None and write.operation != "max_norm",
            in_container=site in trace.container_calls,
            changes_type=write.changes_type,
            caller=caller,
        )

    @property
    def underlined(self) -> Site:
        """The code to underline: the whole statement for `x[i] = ...`, and the layer inside a Sequential."""
        if self.switch is not None and self.in_container:
            return self.switch
        return statement_of(self.site) if isinstance(self.site.node, ast.Subscript) else self.site

    @property
    def links(self) -> list[Link]:
        return [
            Link(self.switch, "this asks for the write"),
            Link(self.site if self.switch else None, "it runs here", Role.CALLER),
            Link(self.caller, "called from here", Role.CALLER),
        ]


class Copy(NamedTuple):
    """An expression whose value is saved for backward, and which a fix could clone."""

    site: Site
    is_result: bool


class SaveSite(NamedTuple):
    site: Site
    operation: str
    is_result: bool  # the operation saves its result, not an input
    in_container: bool = False  # `site` runs a whole Sequential
    positions: tuple[int, ...] = ()  # of the saved tensor among the inputs of `site`, where that is known

    @property
    def ways_to_copy(self) -> list[tuple[Copy, ...]]:
        """The alternative sets of expressions to clone. A repeated operand, as in `h * h`, is one set."""
        written = inputs(self.site)
        if self.positions and max(self.positions) < len(written):
            return [tuple(Copy(written[position], False) for position in self.positions)]
        sites = self.candidates
        return [
            tuple(Copy(other, self.is_result) for other in sites if is_same_expression(other.node, one.node))
            for one in sites
        ]

    @property
    def candidates(self) -> list[Site]:
        """The code whose value may be the one that is saved."""
        node = self.site.node
        parts: list[ast.expr] = []
        if self.is_result:
            parts = [node] if isinstance(node, ast.expr) else []
        elif isinstance(node, ast.BinOp):
            parts = [node.left, node.right]
        elif isinstance(node, ast.Subscript):
            parts = list(getattr(node.slice, "elts", [node.slice]))
        elif isinstance(node, ast.Call):
            parts = list(node.args)
            if isinstance(node.func, ast.Attribute) and node.func.attr == self.operation.rstrip("_"):
                parts.append(node.func.value)
            parts += [keyword.value for keyword in node.keywords if keyword.arg]
        return [self.site.at(p) for p in parts if not isinstance(p, ast.Constant | ast.Slice | ast.Starred)]


def written_variable(write: Site) -> Site | None:
    """The variable or attribute that is written to, or into."""
    node: ast.AST | None = write.node
    if isinstance(node, ast.AugAssign):
        node = node.target
    elif isinstance(node, ast.Call):
        is_method = isinstance(node.func, ast.Attribute) and node.func.attr.endswith("_")
        node = getattr(node.func, "value", None) if is_method else next(iter(node.args), None)
    while isinstance(node, ast.Subscript):
        node = node.value
    return write.at(node) if isinstance(node, ast.Name | ast.Attribute) else None

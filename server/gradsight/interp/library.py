"""What the interpreter asks of the models. An answer of None or False means "not mine"."""

from __future__ import annotations

import ast
from pathlib import Path
from typing import TYPE_CHECKING, Protocol

from gradsight.domain.values import Call, Class, Instance, Seq, Unknown, Value

if TYPE_CHECKING:
    from gradsight.interp.state import Interpreter
    from gradsight.project.files import Project
    from gradsight.syntax.files import FunctionNode, SourceFile


class Suspects(Protocol):
    """The functions, methods, classes and tables of a file in which a fault may show."""

    def __contains__(self, node: object) -> bool: ...

    def needs_depth(self, node: ast.AST) -> bool:
        """Whether its fault may depend on what happens deep in its callees."""

    def needs_options(self, cls: ast.ClassDef) -> bool:
        """Whether its fault may be reported where the constructor's arguments are not at their defaults."""


class Library(Protocol):
    def owns(self, package: str) -> bool:
        """Whether a top-level package is known by name and never read."""

    def external(self, run: Interpreter, dotted: str) -> Value | None: ...

    def undefined(self, name: str) -> Value | None:
        """What a name stands for in a fragment that was pasted without its imports."""

    def class_of(self, value: Value) -> Class | None: ...

    def attribute(self, run: Interpreter, value: Value, name: str) -> Value | None: ...

    def set_attribute(self, run: Interpreter, value: Value, name: str, new: Value) -> bool: ...

    def subscript(self, run: Interpreter, value: Value, index: Value) -> Value | None: ...

    def set_subscript(self, run: Interpreter, value: Value, index: Value, new: Value) -> bool: ...

    def operator(self, run: Interpreter, name: str, operands: list[Value], in_place: bool) -> Value | None:
        """`name` is as in the `operator` module: "add", "truediv", "lt", "neg"."""

    def convert(self, run: Interpreter, how: str, value: Value) -> Value | None:
        """`bool`, `float`, `int` or `len` of a value."""

    def elements(self, run: Interpreter, value: Value) -> Seq | None: ...

    def inherit(self, run: Interpreter, whole: Unknown, part: Unknown) -> None:
        """`part` is a new attribute, item or element of `whole`."""

    def call_unknown(self, run: Interpreter, callee: Value, call: Call) -> Value:
        """A call that cannot be followed."""

    def stand_in(self, run: Interpreter, cls: Class) -> Value | None:
        """Some instance of a modelled class, for a parameter annotated with it."""

    def is_bystander(self, project: Project, path: Path) -> bool:
        """Whether running the file can make no tensor."""

    def suspects(self, project: Project, file: SourceFile) -> Suspects | None:
        """None where all of the file is worth analysing."""

    def only_delegates(self, code: str, function: ast.FunctionDef | ast.AsyncFunctionDef) -> bool:
        """Whether it is a factory like `def resnet18(**kw): return build(18, **kw)`: costly, and no use."""

    def is_plumbing(self, file: SourceFile, function: FunctionNode) -> bool:
        """Whether a function has nothing to do with models, losses, optimizers or options."""

    def may_train(self, code: str) -> bool:
        """Whether this code deserves a full share of the work, which decides nothing else."""

    def touches_gradients(self, code: str) -> bool:
        """Whether this code may itself compute, apply or clear gradients."""

    def is_differentiated(self, cls: Class, method: str) -> bool:
        """Whether a framework backpropagates through what this method returns."""

    def run_entry(
        self, run: Interpreter, function: Value, call: Call, owner: Instance | None, name: str
    ) -> None:
        """Call a function that nothing in sight calls, and do what its usual caller would do next."""

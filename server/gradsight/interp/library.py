"""What the interpreter asks of the libraries. An answer of None or False means "not mine"."""

from __future__ import annotations

import ast
from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

from gradsight.domain.values import Call, Choice, Class, Instance, Native, Seq, Unknown, Value
from gradsight.index.effects import Vocabulary

if TYPE_CHECKING:
    from gradsight.interp.state import Interpreter


class Library(Vocabulary, Protocol):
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

    def call_choice(self, run: Interpreter, callee: Choice, call: Call) -> Value | None:
        """A call whose callee differs between runs, if the options can share their work."""

    def note_value(self, run: Interpreter, node: ast.AST, value: Value) -> None:
        """An expression or a target in a watched file has this value."""

    def handler_of(self, native: Native) -> Callable[[Interpreter, Call], Value]:
        """The handler of `native`, wrapped where the dtype of its result must be noted too."""

    def note_arithmetic(self, name: str, left: Value, right: Value, result: Unknown) -> None:
        """Arithmetic was done on unknown values, which may be sizes or arrays."""

    def stand_in(self, run: Interpreter, cls: Class) -> Value | None:
        """Some instance of a modelled class, for a parameter annotated with it."""

    def is_differentiated(self, cls: Class, method: str) -> bool:
        """Whether a framework backpropagates through what this method returns."""

    def run_entry(
        self, run: Interpreter, function: Value, call: Call, owner: Instance | None, name: str
    ) -> None:
        """Call a function that nothing in sight calls, and do what its usual caller would do next."""

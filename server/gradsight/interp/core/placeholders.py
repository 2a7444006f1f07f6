"""Methods with an empty body, which a subclass that is out of sight may fill."""

from __future__ import annotations

import ast

from gradsight.domain.values import NONE, Function, Instance, Value
from gradsight.interp.state import Interpreter

ABSTRACT = "__isabstractmethod__"  # the attribute that `abc.abstractmethod` sets


def result_of(run: Interpreter, method: Function, receiver: Value | None) -> Value:
    """The result of a call of `method` that returned None."""
    is_abstract = ABSTRACT in method.attributes
    if not isinstance(receiver, Instance) or not (is_abstract or receiver.is_stand_in):
        return NONE
    # A method that was reached through `super()` has been filled already.
    definer = next((cls for cls in receiver.cls.order if method.name in cls.attributes), None)
    if definer is not method.owner or not all(map(_does_nothing, getattr(method.node, "body", ()))):
        return NONE
    # A hook may well stay empty, but an abstract method is sure to do something.
    run.entry.complete &= not is_abstract
    return run.unknown_here()


def _does_nothing(statement: ast.stmt) -> bool:
    """`pass`, `...`, a docstring, or a `return` of a constant or of nothing."""
    return isinstance(statement, ast.Pass) or (
        isinstance(statement, ast.Expr | ast.Return) and isinstance(statement.value, ast.Constant | None)
    )

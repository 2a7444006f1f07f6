"""What the syntax tree says about an assignment, and about the other uses of its variable."""

from __future__ import annotations

import ast
from collections.abc import Sequence
from itertools import takewhile

from gradsight.syntax import variables
from gradsight.syntax.files import Site
from gradsight.syntax.navigation import is_same_expression, shares_block, siblings, statement_of
from gradsight.syntax.per_file import nodes_in


def name_of(node: ast.AST) -> str:
    return node.id if isinstance(node, ast.Name) else ""


def variable_of(target: Site) -> Site:
    """The variable that is assigned to: `x` for both `x = ...` and `x[key] = ...`."""
    return target.at(target.node.value) if isinstance(target.node, ast.Subscript) else target


def accesses_around(target: Site) -> tuple[Sequence[variables.Access], Sequence[variables.Access]]:
    """The accesses to the target's variable before this assignment, and after it."""
    variable = variable_of(target)
    found = variables.accesses(variable)
    index = next((i for i, access in enumerate(found) if access.node is variable.node), 0)
    return found[:index], found[index + 1 :]


def is_being_typed(target: Site) -> bool:
    """Whether half-typed code follows in the block, and so may yet read the variable."""
    block = siblings(statement_of(target)) if target.file.broken_lines else [target.statement]
    return any(
        isinstance(node, ast.Constant) and node.lineno in target.file.broken_lines
        for statement in block[block.index(target.statement) + 1 :]
        for node in ast.walk(statement)
    )


def is_displayed(expression: Site) -> bool:
    """Whether it ends a notebook's cell, which shows its value."""
    notebook, body, statement = expression.file.notebook, expression.file.tree.body, expression.statement
    if notebook is None or statement not in body:
        return False
    later = body[body.index(statement) + 1 :]
    return not later or notebook.cell_at(later[0].lineno) is not notebook.cell_at(statement.lineno)


def sole_value(target: Site) -> ast.expr | None:
    """The right-hand side of the assignment, if `target` is its only target."""
    statement = target.statement
    if isinstance(statement, ast.Assign) and statement.targets == [target.node]:
        return statement.value
    return (
        statement.value if isinstance(statement, ast.AnnAssign) and statement.target is target.node else None
    )


def is_optional_term(target: Site, computed_at: Site) -> bool:
    """Whether it reads `if weight > 0: total = weight * term`, which only switches one term on."""
    branch, value = target.file.parents[target.statement], computed_at.node
    if not isinstance(branch, ast.If) or target.statement not in branch.body:
        return False
    tested = branch.test.left if isinstance(branch.test, ast.Compare) else branch.test
    is_product = isinstance(value, ast.BinOp) and isinstance(value.op, ast.Mult)
    return is_product and any(is_same_expression(tested, factor) for factor in ast.iter_child_nodes(value))


def is_picked_in(loop: ast.AST, target: Site) -> bool:
    """Whether the loop looks for one value: it assigns under a condition, skips passes or ends early."""
    around = takewhile(lambda node: node is not loop, target.file.ancestors(target.statement))
    is_conditional = any(isinstance(node, ast.If) for node in around)
    return is_conditional or any(isinstance(node, ast.Break | ast.Continue) for node in ast.walk(loop))


def always_follows(earlier: Site, later: Site) -> bool:
    return shares_block(statement_of(later), earlier.file.ancestors(earlier.node))


def same_targets(target: Site, accesses: Sequence[variables.Access]) -> list[Site]:
    """Those of the accesses that assign to the same variable or entry as `target`."""
    is_entry = isinstance(target.node, ast.Subscript)
    written = (target.file.parents[a.node] if is_entry else a.node for a in accesses if not a.reads)
    return [
        target.at(node)
        for node in written
        if isinstance(node, ast.expr) and is_same_expression(node, target.node)
    ]


def adds_to(target: Site) -> bool:
    """Whether the statement is `total += term` or `total = total + term`."""
    statement, value = target.statement, sole_value(target)
    if isinstance(statement, ast.AugAssign):
        return isinstance(statement.op, ast.Add | ast.Sub)
    while isinstance(value, ast.BinOp) and isinstance(value.op, ast.Add | ast.Sub):
        if is_same_expression(value.left, target.node) or is_same_expression(value.right, target.node):
            return True
        value = value.left
    return False


def is_set_to_zero(target: Site) -> bool:
    value = sole_value(target)
    return isinstance(value, ast.Constant) and value.value == 0


def is_ever_read(variable: Site) -> bool:
    """Whether the variable is read. For a `global` or `nonlocal`, the whole file is searched."""
    if any(access.reads for access in variables.accesses(variable)):
        return True
    others = () if variables.is_local(variable) else nodes_in(variable.file, ast.Name)
    return any(
        not _is_own_variable(variable.at(node))
        for node in others
        if node.id == name_of(variable.node) and isinstance(node.ctx, ast.Load)
    )


def _is_own_variable(name: Site) -> bool:
    is_top_level_function = name.file.parents.get(name.scope) is name.file.tree
    is_assigned = any(not access.reads and not access.is_deferred for access in variables.accesses(name))
    return is_top_level_function and is_assigned and variables.is_local(name)

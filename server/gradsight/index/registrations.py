"""Registration sites: top-level statements that may put something into a registry, and under which keys."""

from __future__ import annotations

import ast

from gradsight.syntax.outline import Declaration


def registered_keys(statement: ast.AST) -> frozenset[str]:
    """The keys under which a statement may register something, in lower case as registries often use."""
    names: list[str] = []
    parts: list[ast.AST] = []
    if isinstance(statement, ast.ClassDef) and (statement.decorator_list or statement.bases):
        # A base's `__init_subclass__` may read the class's name, its keywords or its attributes.
        names, parts = [statement.name], [*statement.decorator_list, *statement.keywords]
        parts += [part for part in statement.body if isinstance(part, ast.Assign | ast.AnnAssign)]
    elif isinstance(statement, Declaration) and statement.decorator_list:
        names, parts = [statement.name], [*statement.decorator_list]
    elif _is_call_or_item_store(statement):
        parts = [statement]
        names = [node.id for node in ast.walk(statement) if isinstance(node, ast.Name)]
    constants = (node.value for part in parts for node in ast.walk(part) if isinstance(node, ast.Constant))
    return frozenset(key.lower() for key in (*names, *constants) if isinstance(key, str) and len(key) < 100)


def _is_call_or_item_store(statement: ast.AST) -> bool:
    if isinstance(statement, ast.Assign):
        return any(isinstance(target, ast.Subscript) for target in statement.targets)
    return isinstance(statement, ast.Expr) and isinstance(statement.value, ast.Call)

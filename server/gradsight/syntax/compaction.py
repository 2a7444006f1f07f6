"""Shrinking syntax nodes, without changing what they hold.

Each parsed node has its own objects for its line numbers and, from Python 3.11 on, its own table of keys.
"""

from __future__ import annotations

import ast
from collections.abc import Iterable
from functools import cache


def compact(nodes: Iterable[ast.AST]) -> None:
    numbers: dict[int, int] = {}
    for node in nodes:
        if fields := node.__dict__:
            holder = _plain_class(len(fields), node._fields)()
            for key, value in fields.items():
                setattr(holder, key, numbers.setdefault(value, value) if type(value) is int else value)
            node.__dict__ = holder.__dict__


@cache
def _plain_class(*layout: object) -> type:
    """The dictionaries of a plain class's instances share one table of keys (PEP 412)."""
    return type("Fields", (), {})

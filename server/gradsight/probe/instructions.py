"""Where in the user's code a run was."""

from __future__ import annotations

from pathlib import Path
from typing import Any, NamedTuple


class Place(NamedTuple):
    """A bytecode instruction's position. Columns count bytes from 0, and are None before Python 3.11."""

    path: Path
    line: int
    end_line: int
    column: int | None = None
    end_column: int | None = None


def places_of(rows: list[list[Any]]) -> list[Place]:
    return [Place(Path(path), *numbers) for path, *numbers in rows]

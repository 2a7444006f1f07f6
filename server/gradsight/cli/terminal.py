"""Terminal output for people. Control characters from the user's files are shown, never obeyed."""

from __future__ import annotations

import os
import sys
import textwrap
from functools import cached_property
from typing import TYPE_CHECKING, TextIO

from gradsight.syntax.printing import printable

if TYPE_CHECKING:
    from rich.console import Console

Part = str | tuple[str, str]  # text, or text and one of the styles below
_STYLES = {
    "error": "bold red",
    "warning": "bold yellow",
    "hint": "bold cyan",
    "good": "green",
    "bad": "red",
    "margin": "blue",
    "bold": "bold",
    "dim": "dim",
    "": "",
}
MAX_WIDTH = 110


def width_of(text: str) -> int:
    """How many columns the text takes once it is printed."""
    text = printable(text)
    if text.isascii():
        return len(text)
    from rich.cells import cell_len

    return cell_len(text)


def counted(count: int, noun: str, plural: str = "") -> str:
    return f"{count} {noun if count == 1 else plural or f'{noun}s'}"


def note(text: str) -> None:
    """A remark on stderr, apart from the results."""
    Terminal(sys.stderr).print(("gradsight: ", "bold"), text)


class Terminal:
    def __init__(self, stream: TextIO) -> None:
        self.stream = stream
        self.is_interactive = stream.isatty() and os.environ.get("TERM") != "dumb"
        is_forced = os.environ.get("FORCE_COLOR", "") not in ("", "0")
        self.has_colour = (self.is_interactive or is_forced) and not os.environ.get("NO_COLOR")

    @cached_property
    def console(self) -> Console:
        from rich.console import Console

        return Console(
            file=self.stream,
            force_terminal=True,
            color_system="standard" if self.has_colour else None,
            width=self.width,
        )

    @cached_property
    def width(self) -> int:
        try:
            return min(os.get_terminal_size(self.stream.fileno()).columns or MAX_WIDTH, MAX_WIDTH)
        except (OSError, ValueError):
            return MAX_WIDTH

    def print(self, *parts: Part) -> None:
        """Writes one line."""
        styled = [(part, "") if isinstance(part, str) else part for part in parts]
        if self.has_colour:
            from rich.text import Text

            line = Text.assemble(*((printable(text), _STYLES[style]) for text, style in styled))
            self.console.print(line, soft_wrap=True)
        else:
            self.stream.write("".join(printable(text) for text, _ in styled) + "\n")

    def paragraph(self, lead: Part, text: str) -> None:
        """Print wrapped text after a label. In a pipe it stays on one line, for grep."""
        indent = " " * width_of(lead if isinstance(lead, str) else lead[0])
        lines = [text]
        if self.is_interactive:
            room = max(self.width - len(indent), 30)
            lines = textwrap.wrap(printable(text), room, break_long_words=False, break_on_hyphens=False)
        for index, line in enumerate(lines):
            self.print(indent if index else lead, line)

    def markdown(self, page: str) -> None:
        """Shows one of gradsight's own pages."""
        if self.has_colour:
            from rich.markdown import Markdown

            self.console.print(Markdown(page, code_theme="ansi_dark"))
        else:
            self.stream.write(page)

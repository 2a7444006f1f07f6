"""The benchmark's rows for the language server: the time from an edit to a hover, and memory."""

from __future__ import annotations

import argparse
import ast
import csv
import re
import sys
import time
from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from statistics import median

import bench_inputs as inputs
from bench_client import Editor, Server
from compare_repositories import TABLES

KINDS = ("start", "comment", "loop", "model", "config")
OPEN_IN_TIMM = ("train.py", "validate.py", "timm/models/resnet.py", "timm/models/vision_transformer.py")
EDITED_IN_TIMM = "timm/loss/cross_entropy.py"
KEYSTROKE_SECONDS = 0.1
KEYSTROKES_PER_HOVER = 25
GRADSIGHT = Server([sys.executable, "-m", "gradsight", "server"])

Times = dict[str, float]  # seconds, by kind


def _peers() -> dict[str, Server]:
    jedi = Server(
        [sys.executable, "-c", "from jedi_language_server.cli import cli; cli()"],
        {"PYTHONPATH": str(inputs.installed("jedi-language-server==0.47.0"))},
        {"workspace": {"environmentPath": sys.executable}},
    )
    pyrefly = Server([inputs.pyrefly(), "lsp"], {}, {"pythonPath": sys.executable})
    return {"jedi-language-server": jedi, "pyrefly": pyrefly}


def _above(text: str, statement: ast.stmt, line: str) -> str:
    lines, index = text.split("\n"), statement.lineno - 1
    return "\n".join([*lines[:index], lines[index][: statement.col_offset] + line, *lines[index:]])


def with_scaled_input(text: str, forward: ast.FunctionDef, factor: int) -> str:
    given, first = forward.args.args[1].arg, forward.body[ast.get_docstring(forward) is not None]
    return _above(text, first, f"{given} = {given} * {factor}")


def _read(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig")


class _Session:
    """One server on one loss. Each edit has a number, so that its text is new."""

    def __init__(self, editor: Editor, root: Path, row: dict[str, str]) -> None:
        self.editor, self.root, self.row = editor, root, row
        self.path, self.line, self.column = root / row["path"], int(row["line"]), int(row["column"])
        self.text = _read(self.path)
        nodes = [node for node in ast.walk(ast.parse(self.text)) if getattr(node, "lineno", 0) == self.line]
        self.statement = next(node for node in nodes if isinstance(node, ast.stmt))
        self.loss = next(n.id for n in nodes if isinstance(n, ast.Name) and n.col_offset == self.column - 1)

    def hover(self, inserted: str | None = None) -> str:
        """Hover on the loss, after putting the line `inserted` above its statement."""
        self.editor.show(self.path, _above(self.text, self.statement, inserted) if inserted else self.text)
        return self.editor.hover(self.path, self.line + bool(inserted), self.column)

    def comment(self, number: int) -> None:
        self.hover(f"# {number}")

    def loop(self, number: int) -> None:
        self.hover(f"{self.loss} = {self.loss} * {number}")

    def model(self, number: int) -> None:
        path, line = self.root / self.row["model"], int(self.row["forward"])
        text = _read(path)
        functions = (node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.FunctionDef))
        forward = next(function for function in functions if function.lineno == line)
        self.editor.show(path, with_scaled_input(text, forward, number))
        self.editor.hover(self.path, self.line + (path == self.path and line < self.line), self.column)

    def config(self, number: int) -> None:
        """Edit the config by adding digits to its first decimal number."""
        path = self.root / self.row["config"]
        self.editor.show(path, re.sub(r"\d\.\d+", rf"\g<0>{number}", _read(path), count=1))
        self.editor.hover(self.path, self.line, self.column)


def _seconds(action: Callable[[int], object], number: int) -> float:
    start = time.perf_counter()
    action(number)
    return time.perf_counter() - start


def _times(server: Server, root: Path, row: dict[str, str], edits: int) -> Times:
    with closing(Editor(server, root)) as editor:  # a warm-up, to fill the disk cache
        _Session(editor, root, row).hover()
    start = time.perf_counter()
    with closing(Editor(server, root)) as editor:
        (session := _Session(editor, root, row)).hover()
        times = {"start": time.perf_counter() - start}
        numbers = range(2, 2 + edits)
        times["loop"] = median(_seconds(session.loop, number) for number in numbers)
        if server is GRADSIGHT and re.search(
            r"\*\*: scalar", session.hover(f"{session.loss} = {session.loss}.expand(3)")
        ):
            raise SystemExit(f"a stale hover in {row['repository']}")
        session.hover("#")
        times["comment"] = median(_seconds(session.comment, number) for number in numbers)
        session.hover()
        for kind, edit in (("config", session.config), ("model", session.model)):
            if row[kind] and (kind == "model" or server is GRADSIGHT):
                times[kind] = median(_seconds(edit, number) for number in numbers)
    return times


def hover(options: argparse.Namespace) -> None:
    """A peer reads no configs, so an edit of one is compared with the peer's edit in the loop."""
    with (TABLES / "losses.tsv").open(newline="") as table:
        rows = [
            row for row in csv.DictReader(table, delimiter="\t") if re.search(options.only, row["repository"])
        ]
    peers, results = _peers(), []
    for row in rows:
        root = inputs.repository(options.clones, row["repository"], row["commit"])
        ours = _times(GRADSIGHT, root, row, options.edits)
        theirs = {name: _times(peer, root, row, options.edits) for name, peer in peers.items()}
        results.append((ours, theirs))
        print(row["repository"], row["path"])
        for name, times in {"gradsight": ours, **theirs}.items():
            print(
                f"  {name:21}", *(f"{kind} {times[kind]:.3f}" for kind in KINDS if kind in times), flush=True
            )
    print("| To a hover from | Repositories | Median |", *(f"Median ratio to {name} |" for name in peers))
    for kind in KINDS:
        if timed := [(ours[kind], theirs) for ours, theirs in results if kind in ours]:
            ratios = (
                median(t / other[name].get(kind, other[name]["loop"]) for t, other in timed) for name in peers
            )
            print(
                f"| {kind} | {len(timed)} | {median(t for t, _ in timed):.2f} s |",
                *(f"{r:.2f} |" for r in ratios),
            )


def memory(options: argparse.Namespace) -> None:
    root = inputs.repository(options.clones, *inputs.TIMM_REPOSITORY)
    edited, sizes = root / EDITED_IN_TIMM, []
    text = _read(edited)
    last = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Return)][-1]
    with closing(Editor(GRADSIGHT, root)) as editor:
        for path in (*(root / name for name in OPEN_IN_TIMM), edited):
            editor.show(path, _read(path))
            editor.await_diagnostics(path)
        for number in range(options.keystrokes):
            editor.show(edited, _above(text, last, f"loss = loss * {number}"))
            time.sleep(KEYSTROKE_SECONDS)
            if (number + 1) % KEYSTROKES_PER_HOVER == 0:
                editor.hover(edited, last.lineno, last.col_offset + 1)
            sizes.append(editor.megabytes)
    tenth = max(len(sizes) // 10, 1)
    print(
        f"With {len(OPEN_IN_TIMM) + 1} files of timm open, over {len(sizes)} edits of {EDITED_IN_TIMM}: "
        f"at most {max(sizes):.0f} MB; {median(sizes[tenth : 2 * tenth]):.0f} MB in the second tenth, "
        f"and {median(sizes[-tenth:]):.0f} MB in the last"
    )

"""The commands of docs/walkthrough.md print what it shows, in its order."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from harness import Opened

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs/walkthrough.md").read_text("utf-8")
PROGRAM = (ROOT / "fixtures/walkthrough/vae.py").read_text("utf-8")
CHECK, FLOW, FIX, PROBE = re.findall(r"```console\n\$ gradsight (.*?)\n(.*?)```", PAGE, re.S)
MEASURED = re.compile(r"\d+\.\d+")


@pytest.fixture
def program(tmp_path, monkeypatch):
    monkeypatch.setenv("VIRTUAL_ENV", sys.prefix)
    (tmp_path / "vae.py").write_text(PROGRAM)
    return tmp_path / "vae.py"


def test_the_page_shows_the_program():
    assert f"```python\n{PROGRAM}```" in PAGE


def test_the_underline(program, command):
    words, shown = CHECK
    assert command(*shlex.split(words)) == (1, shown, "")


def test_the_hover(program):
    shown = re.findall(r"^> ?(.*)$", PAGE, re.M)
    hover = Opened(program.parent, program).hover("lo$ss.backward")
    assert [line.rstrip() for line in hover.splitlines()] == shown


def test_the_picture(program, command):
    words, _ = FLOW[0].split(" > ")
    shown = (ROOT / "docs/walkthrough.svg").read_text("utf-8")
    assert command(*shlex.split(words)) == (0, shown, ""), "write it again with the page's command"


def test_the_fix_and_the_probe(program, command):
    words, shown = FIX
    command(*shlex.split(words.removesuffix("--unsafe-fixes")))
    assert program.read_text() == PROGRAM
    assert command(*shlex.split(words)) == (0, shown, "")
    assert f"`{program.read_text().splitlines()[18].strip()}`" in PAGE

    words, shown = PROBE
    status, out, _ = command(*shlex.split(words))
    # Another processor may round the last digit the other way.
    assert (status, MEASURED.split(out)) == (0, MEASURED.split(shown))
    numbers, expected = ([float(number) for number in MEASURED.findall(text)] for text in (out, shown))
    assert numbers == pytest.approx(expected, rel=0.02)


@pytest.mark.thorough
def test_the_probe_confirms_the_bug(program, command):
    status, out, _ = command(*shlex.split(PROBE[0]))
    (verdict,) = re.findall(r"`(Failed on .*?)`", PAGE)
    assert status == 1 and out.splitlines()[-1].startswith(verdict)

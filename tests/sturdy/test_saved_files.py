"""Files as people save them give the same findings, and their fixes change nothing else."""

import json
import re
from pathlib import Path

import pytest

from gradsight.cli.main import main

# Its fixes replace text, insert a line, and move a line with its comment.
PROGRAM = """\
# NOTE
from torch import nn, optim, randn

def per_sample(model):
    tag = "TAG"; nn.MSELoss(reduction="none")(model(randn(8, 4)), randn(8, 3)).backward()

def in_place(model):
    tag = "TAG"; NAME = model(randn(8, 4)).sigmoid(); NAME += 1; NAME.sum().backward()

def never_cleared(model):
    NAME = optim.SGD(model.parameters(), lr=0.1)
    for _ in range(9):
        model(randn(8, 4)).sum().backward()
        NAME.step()

per_sample(nn.Linear(4, 3))
in_place(nn.Linear(4, 3))
never_cleared(nn.Linear(4, 3))
net = nn.Linear(4, 3)
NAME = optim.SGD(net.parameters(), lr=0.1)
for _ in range(9):
    net(randn(8, 4)).sum().backward()
    NAME.zero_grad()  # TAG
    NAME.step()
"""
RULES = ["non-scalar-backward", "inplace-modifies-saved", "missing-zero-grad", "step-order"]


def saved(encoding="utf-8", newline="\n", changes=(), end=None):
    def save(text):
        for old, new in dict(changes).items():
            text = text.replace(old, new)
        return (
            (text if end is None else text.removesuffix("\n") + end).replace("\n", newline).encode(encoding)
        )

    return save


def coded(encoding, word, newline="\n"):
    return saved(
        encoding, newline, {"# NOTE": f"# -*- coding: {encoding} -*- {word}", "TAG": word, "NAME": word}
    )


WAYS = {
    "CRLF": saved(newline="\r\n"),
    "CR": saved(newline="\r"),
    "BOM": saved("utf-8-sig"),
    "BOM and CRLF": saved("utf-8-sig", "\r\n"),
    "tabs": saved(changes={"    ": "\t"}),
    "no final newline": saved(end=""),
    "CRLF and no final newline": saved(newline="\r\n", end=""),
    "latin-1": coded("latin-1", "résumé"),
    "latin-1 and CR": coded("latin-1", "résumé", "\r"),
    "GBK": coded("gbk", "损失"),
    "Shift JIS with a backslash byte": coded("shift_jis", "表"),
    "form feeds": saved(changes={"\n\ndef": "\n\f\ndef", "\nnet =": "\n\fnet =", "TAG": "a\fb"}),
    "U+2028 and other separators": saved(changes={"TAG": "a\u2028b\u2029c\x85d\x1ce\vf"}),
    "emoji": saved(changes={"TAG": "🔥👩\u200d🔬e\u0301"}),
    "non-ASCII names": saved(changes={"NAME": "größe_损失_\U0001d465"}),
}

PATHS = ["train.py", "my runs/entraînement 1.py"]


def check(capsys, *arguments):
    status = main(["check", "--output-format", "json", *arguments])
    said = capsys.readouterr()
    return status, json.loads(said.out), said.err


@pytest.fixture(autouse=True)
def _in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("my runs").mkdir()


@pytest.fixture(scope="module")
def fixed(tmp_path_factory):
    path = tmp_path_factory.mktemp("plain") / "train.py"
    path.write_bytes(PROGRAM.encode())
    assert main(["check", "--fix", "--unsafe-fixes", str(path)]) == 0
    return path.read_bytes().decode()


def marked(content, finding):
    """The finding's text, cut out without gradsight's help."""
    coding = re.search(rb"coding: ([\w-]+)", content)
    line = content.splitlines()[finding["line"] - 1].decode(coding[1].decode() if coding else "utf-8")
    return line[finding["column"] - 1 : finding["end_column"] - 1]


@pytest.mark.parametrize("way", WAYS)
def test_same_findings_and_the_same_fixes(way, fixed, capsys):
    save, name = WAYS[way], PATHS[list(WAYS).index(way) % 2]
    Path(name).write_bytes(save(PROGRAM))
    status, findings, _ = check(capsys)
    assert status == 1
    assert [(f["rule"], f["path"], f["line"]) for f in findings] == [
        (rule, name, line) for rule, line in zip(RULES, (5, 8, 14, 23), strict=True)
    ]
    texts = [marked(save(PROGRAM), finding) for finding in findings]
    for text, form in zip(
        texts, (r"nn\.MSE.*backward\(\)", r"\w+ \+= 1", *[r"\w+\.\w+\(\)"] * 2), strict=True
    ):
        assert re.fullmatch(form, text)

    assert check(capsys, "--fix", "--unsafe-fixes")[:2] == (0, [])
    assert Path(name).read_bytes() == save(fixed)


def test_mixed_line_ends_stay_as_they_are(fixed, capsys):
    Path("train.py").write_bytes(PROGRAM.replace("\n\n", "\r\n\r").encode())
    assert check(capsys, "--fix", "--unsafe-fixes")[:2] == (0, [])
    assert Path("train.py").read_bytes() == fixed.replace("\n\n", "\r\n\r").encode()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.py", PROGRAM.encode("utf-16"), "saved as UTF-16"),
        ("a.py", PROGRAM.encode("utf-16-le"), "saved as UTF-16"),
        ("a.py", PROGRAM.encode("utf-16-be"), "saved as UTF-16"),
        ("a.py", PROGRAM.encode("utf-32"), "saved as UTF-32"),
        ("a.py", "\n\n# résumé\n".encode("latin-1"), "byte 0xe9 in line 3 is not UTF-8"),
        ("a.py", b"# coding: klingon\n", "unknown encoding: klingon"),
        ("a.ipynb", b'{"cells": [{"cell_type": "code", "sou', "JSON"),
        ("a.ipynb", b'{"cells": [\n<<<<<<< HEAD\n]}', "line 2"),
        ("a.ipynb", b"[]", "cells"),
        ("a.ipynb", '{"cells": []}'.encode("utf-16"), "UTF-16"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_is_named_with_its_cause_and_left_alone(name, content, cause, capsys):
    Path(name).write_bytes(content)
    Path("train.py").write_text(PROGRAM)
    status, findings, said = check(capsys, "--fix")
    assert status == 1
    assert re.search(f"{name}: not checked: .*{cause}", said)
    assert {finding["path"] for finding in findings} == {"train.py"}
    assert Path(name).read_bytes() == content

"""A training loop that the options' defaults run once shows a fault of later passes only under its option."""

import sys

import pytest

from harness import PRELUDE, run

OPTIONS = """\
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--parts", type=int, default={default})
args = parser.parse_args()
"""
LOOPS = [
    "for part in range(args.parts):",
    "for part in range(1, args.parts + 1):",
    "for index, part in enumerate(range(args.parts)):",
    "part = 0\nwhile part < args.parts:\n    part += 1",
]
SHARED = "out = model(x)\n{loop}\n    F.cross_entropy(out, y, reduction='sum').backward()\noptimizer.step()\n"
CHUNKS = """\
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=8)
parser.add_argument("--chunk", type=int, default=-1)
args = parser.parse_args()
if args.chunk < 0:
    args.chunk = {chunk}
for _ in range(3):
    start = 0
    while start < args.batch:
        optimizer.zero_grad()
        F.cross_entropy(model(x), y).backward()
        start += args.chunk
    optimizer.step()
"""


@pytest.mark.parametrize("loop", LOOPS)
def test_a_crash_of_the_second_pass_names_the_option(workspace, monkeypatch, loop):
    code = OPTIONS.format(default=1) + SHARED.format(loop=loop)
    monkeypatch.setattr(sys, "argv", ["train.py"])
    run(PRELUDE + code)
    monkeypatch.setattr(sys, "argv", ["train.py", "--parts=2"])
    with pytest.raises(RuntimeError, match="a second time"):
        run(PRELUDE + code)
    opened = workspace.open(code)
    assert opened.summary == ["warning backward-twice"]
    assert "when `--parts` is changed so that its loop repeats" in opened.findings[0].message


@pytest.mark.parametrize("loop", LOOPS)
def test_it_is_an_error_if_the_default_repeats(workspace, loop):
    code = OPTIONS.format(default=5) + SHARED.format(loop=loop)
    assert workspace.open(code).summary == ["error backward-twice"]


@pytest.mark.parametrize(("clear", "is_named"), [("optimizer.zero_grad()", True), ("pass", False)])
def test_a_clear_before_the_loop_is_enough_for_one_pass(workspace, clear, is_named):
    code = OPTIONS.format(default=1) + (
        f"for _ in range(3):\n    {clear}\n    for part in range(args.parts):\n"
        "        F.cross_entropy(model(x), y).backward()\n        optimizer.step()\n"
    )
    (finding,) = workspace.open(code).findings
    assert (finding.rule, "`--parts`" in finding.message) == ("missing-zero-grad", is_named)


@pytest.mark.parametrize(("chunk", "expected"), [("args.batch", []), ("2", ["warning step-order"])])
def test_a_batch_in_one_chunk_loses_no_gradients(workspace, chunk, expected):
    assert workspace.open(CHUNKS.format(chunk=chunk)).summary == expected


def test_an_option_that_only_leads_to_the_loop_does_not_end_it(workspace):
    code = CHUNKS.format(chunk=2).replace(
        "    start = 0\n    while start < args.batch:\n",
        "    start = 0\n    if args.batch < 16:\n        continue\n"
        "    while args.batch >= 16 and start < args.batch:\n",
    )
    assert workspace.open(code).summary == ["warning step-order"]

"""The lens and the choice of a script. The runs are real, but forked from one process that has torch."""

import asyncio
import sys

import pytest
from lsprotocol import types

from lsp_editor import ENGINE, FORKING, MAIN, editing, until

CPU = {"interpreter": sys.executable, "probe": {"device": "cpu"}}
GOOD = MAIN.replace('"none"', '"mean"')
LATER = """\
import torch
model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(100):
    optimizer.zero_grad()
    if step < 20:
        model(torch.ones(4)).mean().backward()
    else:
        model(torch.ones(4)).sum().backward()
    optimizer.step()
"""


async def click(editor, name, index=0):
    command = (await editor.lenses(name))[index].command
    outcome = await editor.execute(command.command, *command.arguments)
    if outcome["verdict"] != "cancelled":
        assert outcome["reason"].partition(" Script: ")[0] in await editor.message()
    return outcome


async def titles(editor, name):
    return [lens.command.title for lens in await editor.lenses(name)]


def answering(editor, answers):
    """Gives the titles of each question that is asked."""
    questions = []

    @editor.client.feature(types.WINDOW_SHOW_MESSAGE_REQUEST)
    async def ask(params):
        questions.append([action.title for action in params.actions])
        title = await until(lambda: answers and [answers.pop(0)])
        return title[0] and types.MessageActionItem(title[0])

    return questions


async def test_the_lens_runs_to_its_backward_and_the_script_is_that_of_the_finding(tmp_path):
    async with editing(tmp_path, FORKING, settings=CPU) as editor:
        editor.open("train.py", LATER)
        outcome = await click(editor, "train.py")
        assert [(each["line"], each["status"]) for each in outcome["backwards"]] == [
            (6, "ran"),
            (8, "not run"),
        ]
        told = "Script: train.py. Backward calls that ran: train.py:7. Backward calls that did not run"
        assert told in outcome["reason"]
        assert ["passed" in title for title in await titles(editor, "train.py")] == [True, False]
        await click(editor, "train.py", 1)
        assert ["passed" in title for title in await titles(editor, "train.py")] == [True, True]

        for name, text in (("engine.py", ENGINE), ("a.py", GOOD), ("b.py", MAIN)):
            editor.write(name, text)
            editor.open(name)
        await editor.shows("engine.py", ["non-scalar-backward"])
        assert (await editor.execute("gradsight.probe", {"uri": editor.uri("a.py")}))["verdict"] == "passed"
        await editor.message()
        await editor.settled()
        assert "probe" not in editor.shown("engine.py")[0].message
        outcome = await click(editor, "engine.py")
        assert (outcome["verdict"], outcome["script"]) == ("failed", str(tmp_path / "b.py"))

        editor.change("b.py", GOOD)
        assert (await click(editor, "engine.py"))["script"] == str(tmp_path / "b.py")
        assert await titles(editor, "engine.py") == ["Probe again (passed with b.py)"]


@pytest.mark.thorough
async def test_it_asks_which_script_and_remembers(tmp_path):
    async with editing(tmp_path, FORKING, settings=CPU) as editor:
        for name, text in (
            ("engine.py", ENGINE),
            ("a/train.py", GOOD),
            ("b/train.py", GOOD),
            ("test_it.py", GOOD),
        ):
            editor.write(name, text)
        editor.open("engine.py")
        answers = []
        questions = answering(editor, answers)
        waiting = asyncio.create_task(click(editor, "engine.py"))
        await until(lambda: questions)
        assert await editor.execute("gradsight.cancelProbe")
        assert (await waiting)["verdict"] == "cancelled"
        answers.append("a/train.py")  # too late
        await until(lambda: not answers)

        answers += [None, "b/train.py"]
        assert (await click(editor, "engine.py"))["verdict"] == "cancelled"
        for _ in range(2):
            outcome = await click(editor, "engine.py")
            assert (outcome["verdict"], outcome["script"]) == ("passed", str(tmp_path / "b/train.py"))
        assert questions == [["a/train.py", "b/train.py"]] * 3

        answers.append("test_it.py")
        await editor.execute("gradsight.probe", {"uri": editor.uri("engine.py"), "ask": True})
        assert "Script: test_it.py." in await editor.message()
        assert (await click(editor, "engine.py"))["script"] == str(tmp_path / "test_it.py")


@pytest.mark.thorough
async def test_a_crash_is_marked_and_one_scripts_run_says_nothing_of_anothers_finding(tmp_path):
    async with editing(tmp_path, FORKING, settings=CPU) as editor:
        editor.open("crash.py", "def size():\n    return {}['train']\nsize()\n" + LATER)
        assert (await click(editor, "crash.py"))["verdict"] == "inconclusive"
        (found,) = await editor.shows("crash.py", ["uncaught-error"])
        assert editor.covered("crash.py", found.range) == "{}['train']"

        demo = (
            ENGINE
            + "if __name__ == '__main__':\n"
            + "".join(f"    {line}\n" for line in MAIN.split("\n") if "engine" not in line)
        )
        editor.open("engine.py", demo)
        editor.open("a.py", GOOD)
        await editor.shows("engine.py", ["non-scalar-backward"])
        assert (await editor.execute("gradsight.probe", {"uri": editor.uri("a.py")}))["verdict"] == "passed"
        await editor.message()
        await editor.settled()
        assert "probe" not in editor.shown("engine.py")[0].message

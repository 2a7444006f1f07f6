"""The probe from the editor, under real PyTorch."""

import asyncio
import os
import re
import sys

import pytest
from lsprotocol import types

from lsp_editor import PER_SAMPLE, codes, editing, until

CPU = {"interpreter": sys.executable, "probe": {"device": "cpu"}}
# The analysis cannot tell which activation this is.
HIDDEN = """\
import torch

def block(x):
    out = getattr(torch, bytes.fromhex("72656c75").decode())(x)
    out += 1
    return out
"""
TRAIN = """\
import pathlib, torch
from layers import block

model = torch.nn.Linear(4, 3)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for step in range(100):
    optimizer.zero_grad()
    loss = torch.nn.functional.mse_loss(block(model(torch.ones(8, 4))), torch.ones(8, 3))
    loss.backward()
    optimizer.step()
    if pathlib.Path("never").exists():
        model(torch.ones(8, 4)).backward()
"""
# The script and its child each hold a connection to the test, which ends when they do.
WAITING = """\
import subprocess, sys
wait = "import socket; socket.create_connection(('127.0.0.1', {port})).recv(1)"
subprocess.Popen([sys.executable, "-c", wait], start_new_session=True)
exec(wait)
"""


def probe(editor, name, **more):
    return editor.execute("gradsight.probe", {"uri": editor.uri(name), **more})


def remarks(diagnostics):
    """What the probe added to each."""
    return ["".join(re.findall(r"[^. ][^.]* by the probe.*", found.message)) for found in diagnostics]


async def test_results_are_marked_as_observed_until_the_code_changes(tmp_path):
    async with editing(tmp_path, settings=CPU) as editor:
        editor.write("layers.py", "def block(x):\n    return x\n")
        editor.write("train.py", TRAIN)
        editor.open("train.py")
        editor.open("layers.py", HIDDEN)
        await editor.shows("layers.py", [])

        # From a library, on its unsaved text, it finds what the analysis could not.
        outcome = await probe(editor, "layers.py")
        assert (outcome["verdict"], outcome["device"]) == ("failed", "cpu")
        assert "of train.py found a fault: inplace-modifies-saved at layers.py:5" in await editor.message()
        (found,) = await editor.shows("layers.py", ["inplace-modifies-saved"])
        assert found.message.endswith("Observed by the probe on cpu.")
        ((begin, *_, end),) = editor.client.progress_reports.values()
        assert (begin.kind, begin.cancellable, end.kind) == ("begin", True, "end")
        fix = (await editor.actions("layers.py", found.range.start))[0]

        editor.change("layers.py", editor.edited("layers.py", fix))
        await editor.shows("layers.py", [])
        assert editor.statuses[0] == "running" and editor.statuses[-2:] == ["failed", "idle"]

        assert (await probe(editor, "train.py"))["verdict"] == "passed"
        assert "passed" in await editor.message()
        await editor.shows(
            "train.py", ["Not reproduced by the probe on cpu.", "Not reached by the probe."], remarks
        )
        assert await editor.hints("train.py") == [("loss", "scalar · mean · observed")]
        for place in ("loss =", "loss.backward", "backward()"):
            hover = (await editor.hover("train.py", editor.at("train.py", place))).contents.value
            print(hover)
            assert hover.split("\n")[-1].startswith("Observed on cpu")

        editor.open("notes.py", "")
        editor.change("notes.py", "unrelated = 1\n")
        editor.save("train.py")
        assert await editor.hints("train.py") == [("loss", "scalar · mean · observed")]
        editor.close("layers.py")  # without saving, so other code would run now
        await editor.shows("train.py", ["", ""], remarks)
        assert await editor.hints("train.py") == [("loss", "scalar · mean")]


async def test_a_confirmed_finding_shows_once_and_a_call_needs_no_script(tmp_path):
    async with editing(tmp_path, settings=CPU, folders=[]) as editor:
        editor.open("untitled:Untitled-1", PER_SAMPLE)
        assert (await editor.execute("gradsight.probe"))["verdict"] == "failed"
        await editor.shows("untitled:Untitled-1", ["Observed by the probe on cpu."], remarks)
        assert codes(editor.shown("untitled:Untitled-1")) == ["non-scalar-backward"]

        editor.write("layers.py", HIDDEN)
        editor.open("layers.py")
        outcome = await probe(editor, "layers.py", call="block(torch.nn.Linear(4, 3)(torch.ones(4)))")
        assert outcome["verdict"] == "failed"
        await editor.shows("layers.py", ["inplace-modifies-saved"])
        await editor.shows("untitled:Untitled-1", [""], remarks)
        for _ in range(2):  # each probe ends with a message, which may come after its findings
            await editor.message()


async def test_what_keeps_it_from_running_is_named(tmp_path):
    async with editing(tmp_path, settings=CPU) as editor:
        assert (await probe(editor, "closed.py"))["verdict"] == "refused"
        assert "Open a Python file" in await editor.message()
        editor.open("layers.py", HIDDEN)
        editor.open("script.py", PER_SAMPLE)
        for name, settings, cause in [
            ("layers.py", CPU, "no script here imports it"),
            ("layers.py", {"probe": {"entry": "gone.py"}}, "gone.py, which is no file"),
            ("script.py", {"interpreter": "nowhere/python"}, "is no Python interpreter"),
        ]:
            editor.configure(settings)
            await editor.settled()
            assert (await probe(editor, name))["verdict"] == "inconclusive"
            told = await editor.message()
            print(told)
            assert cause in told


@pytest.mark.skipif(os.name == "nt", reason="the stand-in for an interpreter is a shell script")
@pytest.mark.parametrize("trusted", [False, True])
async def test_nothing_runs_unless_asked_and_trusted(tmp_path, trusted):
    ran = tmp_path / "ran"
    settings = {"interpreter": "bin/python", "trusted": True}
    async with editing(tmp_path, settings=settings, options={"trusted": trusted}) as editor:
        assert 'unknown key "trusted"' in await editor.message()
        for name in ("bin/python", ".venv/bin/python"):
            editor.write(name, f"#!/bin/sh\ntouch '{ran}'\n")
            (tmp_path / name).chmod(0o755)
        editor.write("pyproject.toml", '[tool.gradsight.probe]\nentry = "train.py"\n')
        editor.write("train.py", f"open({str(ran)!r}, 'w')\n" + PER_SAMPLE)
        editor.open("train.py")
        editor.save("train.py")
        await editor.shows("train.py", ["non-scalar-backward"])
        assert await editor.lenses("train.py")
        await editor.settled()
        assert not ran.exists()

        outcome = await probe(editor, "train.py")
        assert (outcome["verdict"], ran.exists()) == (
            ("inconclusive", True) if trusted else ("refused", False)
        )
        assert ("until you trust the workspace" in await editor.message()) != trusted


async def test_hover_answers_during_a_run_and_a_cancel_or_a_dead_server_ends_its_processes(tmp_path):
    connections = []
    listener = await asyncio.start_server(lambda *ends: connections.append(ends), "127.0.0.1", 0)

    async def started():
        connections.clear()
        run = asyncio.create_task(probe(editor, "train.py"))
        await until(lambda: len(connections) == 2)
        return run

    async def all_ended():
        await until(lambda: all(reader.at_eof() or reader.exception() for reader, _ in connections))
        for _, writer in connections:
            writer.close()

    async with editing(tmp_path, settings=CPU, ends_in_order=False) as editor:
        editor.open("train.py", PER_SAMPLE.replace("loss.backward()", "loss.sum().backward()"))
        editor.change(
            "train.py", editor.text("train.py") + WAITING.format(port=listener.sockets[0].getsockname()[1])
        )
        assert not await editor.execute("gradsight.cancelProbe")
        run = await started()
        assert await editor.hover("train.py", editor.at("train.py", "loss ="))
        (lens,) = await editor.lenses("train.py")
        assert lens.command.command == "gradsight.cancelProbe"
        (token,) = editor.client.progress_reports
        editor.client.window_work_done_progress_cancel(types.WorkDoneProgressCancelParams(token))
        assert (await run)["verdict"] == "cancelled"
        await all_ended()
        assert editor.statuses[-1] == "idle"

        run = await started()
        editor.client._server.kill()
        await all_ended()
        run.cancel()
        await asyncio.gather(run, return_exceptions=True)
    listener.close()

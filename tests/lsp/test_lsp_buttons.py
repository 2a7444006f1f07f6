"""What a probe's message says, and where its buttons lead."""

import sys

import pytest
from lsprotocol import types

from lsp_editor import ENGINE, FORKING, MAIN, PER_SAMPLE, editing, modern_capabilities, until

CPU = {"interpreter": sys.executable, "probe": {"device": "cpu"}}
NEEDS_ARGUMENTS = """\
import argparse
parser = argparse.ArgumentParser()
parser.add_argument("data")
parser.parse_args()
"""


def pressing_the_first_button(editor):
    """Gives each message with its buttons, and the settings that the editor is told to open."""
    asked, opened = [], []

    @editor.client.feature(types.WINDOW_SHOW_MESSAGE_REQUEST)
    def press(params):
        asked.append((params.message, *(action.title for action in params.actions)))
        return params.actions[0]

    @editor.client.feature("gradsight/openSetting")
    def open_setting(params):
        opened.append(params.setting)

    return asked, opened


async def test_a_fault_leads_to_its_line_and_advice_to_its_setting(tmp_path):
    async with editing(tmp_path, FORKING, settings=CPU, options={"opensSettings": True}) as editor:
        asked, opened = pressing_the_first_button(editor)
        editor.write("runs/main.py", MAIN)
        editor.write("engine.py", ENGINE)
        editor.open("engine.py")
        await editor.execute("gradsight.probe")
        (shown,) = await until(lambda: editor.client.shown_documents)
        told = "gradsight: the probe of runs/main.py found a fault: non-scalar-backward at engine.py:5."
        assert asked == [(told, "Go to engine.py:5")]
        cursor = editor.at("engine.py", "loss.backward")
        assert (shown.uri, shown.selection) == (editor.uri("engine.py"), types.Range(cursor, cursor))

        editor.open("train.py", NEEDS_ARGUMENTS + PER_SAMPLE)
        for settings, setting, advice in [
            (CPU, "probe.args", "Give the script its arguments in the setting gradsight.probe.args."),
            (CPU | {"probe": {"entry": "runs/main.py"}}, "probe.args", "go only to the script in"),
            ({"interpreter": "no/python"}, "interpreter", "in the setting gradsight.interpreter."),
        ]:
            editor.configure(settings)
            await editor.settled()
            await editor.execute("gradsight.probe")
            await until(lambda: opened)
            message, button = asked[-1]
            assert (opened.pop(), button) == (setting, f"Set gradsight.{setting}")
            assert advice in message and "--" not in message


@pytest.mark.thorough
async def test_a_client_gets_no_button_that_it_cannot_act_on(tmp_path):
    capabilities = modern_capabilities()
    capabilities.window.show_document = None
    async with editing(tmp_path, FORKING, settings=CPU, capabilities=capabilities) as editor:
        asked, _ = pressing_the_first_button(editor)
        for text, said in ((PER_SAMPLE, "found a fault"), (NEEDS_ARGUMENTS + PER_SAMPLE, "probe.args")):
            editor.open("train.py", text)
            await editor.execute("gradsight.probe")
            assert said in await editor.message()
        assert asked == []

"""A client gets only what it has declared, and loses nothing by that."""

import pytest
from lsprotocol import types
from pygls.exceptions import JsonRpcInvalidParams
from pytest_lsp import client_capabilities

from gradsight.lsp.client import Dialect
from lsp_editor import ENGINE, MAIN, PER_SAMPLE, editing

BACKWARD = types.Position(6, 0)
MENDED = PER_SAMPLE.replace("loss.backward", "loss.mean().backward")


async def test_a_client_without_literals_or_links_gets_commands_and_text(tmp_path):
    capabilities = types.ClientCapabilities(types.WorkspaceClientCapabilities(apply_edit=True))
    async with editing(tmp_path, capabilities=capabilities) as editor:
        asked, answers = [], [types.ApplyWorkspaceEditResult(True)]

        @editor.client.feature(types.WORKSPACE_APPLY_EDIT)
        def apply_edit(params):
            asked.append(params)
            return answers[-1]

        editor.open("scripts/train.py", PER_SAMPLE)
        (found,) = await editor.diagnostics("scripts/train.py")
        assert found.related_information is None and found.code_description is None
        assert found.message.splitlines()[1].startswith("scripts/train.py:5: ")

        assert editor.capabilities.code_action_provider is True
        fix, *others = await editor.actions("scripts/train.py", BACKWARD, only=None)
        offered = editor.capabilities.execute_command_provider.commands
        assert all(type(each) is types.Command and each.command in offered for each in [fix, *others])
        assert await editor.execute(fix.command, *fix.arguments) is True
        assert asked[0].edit.document_changes is None
        assert editor.edited("scripts/train.py", asked[0]) == MENDED

        answers.append(types.ApplyWorkspaceEditResult(False, "the file is read-only"))
        assert await editor.execute(fix.command, *fix.arguments) is False
        assert "not applied: the file is read-only" in await editor.message()

        # The edit would now land a line too high.
        editor.change("scripts/train.py", "\n" + PER_SAMPLE)
        assert await editor.execute(fix.command, *fix.arguments) is False
        assert "the code has changed" in await editor.message()
        assert len(asked) == 2
        with pytest.raises(JsonRpcInvalidParams):
            await editor.execute(fix.command)

        editor.write("engine.py", ENGINE)
        editor.open("main.py", MAIN)
        (crash,) = await editor.diagnostics("main.py")
        assert crash.related_information is None and "engine.py:5" in crash.message
        await editor.shows("engine.py", True, lambda shown: "\nmain.py:7: " in shown[0].message)
        assert editor.requests == []


@pytest.mark.thorough
async def test_a_client_that_takes_no_edits_is_told_how_else_to_fix(tmp_path):
    async with editing(tmp_path, capabilities=types.ClientCapabilities()) as editor:
        editor.open("train.py", PER_SAMPLE)
        fix = (await editor.actions("train.py", BACKWARD))[0]
        assert await editor.execute(fix.command, *fix.arguments) is False
        assert "gradsight check --fix" in await editor.message()


@pytest.mark.thorough
async def test_literals_and_links_come_without_what_else_was_not_declared(tmp_path):
    async with editing(tmp_path, capabilities=client_capabilities("neovim@v0.7.0")) as editor:
        editor.open("train.py", PER_SAMPLE)
        fix = (await editor.actions("train.py", BACKWARD))[0]
        assert fix.is_preferred is None and fix.edit.document_changes is None
        assert editor.edited("train.py", fix) == MENDED
        (found,) = fix.diagnostics
        assert len(found.related_information) == len(found.message.splitlines()) == 1
        assert found.code_description is found.tags is found.data is fix.data is None


@pytest.mark.parametrize(
    ("formats", "markdown"),
    [(["markdown", "plaintext"], True), (["plaintext", "markdown"], False), (["html", {}, "markdown"], True)],
)
def test_hover_comes_in_the_first_format_that_both_know(formats, markdown):
    assert Dialect.of({"textDocument": {"hover": {"contentFormat": formats}}}).markdown is markdown

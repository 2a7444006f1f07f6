"""Diagnostics, hover and quick fixes, through the protocol."""

import asyncio

import pytest
from lsprotocol import types

from lsp_editor import ENGINE, MAIN, PER_SAMPLE, REDUCED, codes, editing, server_after

NON_SCALAR = ["non-scalar-backward"]


async def test_diagnostics_follow_open_change_and_close(tmp_path):
    async with editing(tmp_path) as editor:
        editor.open("my train é.py", PER_SAMPLE)
        (found,) = await editor.diagnostics("my train é.py")
        assert (found.source, found.code) == ("gradsight", "non-scalar-backward")
        assert found.severity == types.DiagnosticSeverity.Error
        assert editor.covered("my train é.py", found.range) == "loss.backward()"
        (related,) = found.related_information
        assert related.location.uri == editor.uri("my train é.py")
        assert related.location.range.start == editor.at("my train é.py", "nn.CrossEntropyLoss")

        editor.change("my train é.py", REDUCED)
        assert await editor.diagnostics("my train é.py") == []
        editor.change("my train é.py", PER_SAMPLE)
        assert codes(await editor.diagnostics("my train é.py")) == NON_SCALAR
        editor.close("my train é.py")
        assert await editor.diagnostics("my train é.py") == []
        assert editor.capabilities.diagnostic_provider is None, "pulled as well, each would show twice"


async def test_requests_do_not_wait_for_the_debounce_and_stale_work_is_dropped(tmp_path):
    patient = server_after("import gradsight.lsp.session as session; session.DEBOUNCE_SECONDS = 3600")
    async with editing(tmp_path, patient) as editor:
        editor.open("train.py", REDUCED)
        await editor.diagnostics("train.py")
        editor.change("train.py", "\n" + REDUCED)
        editor.change("train.py", "\n\n" + PER_SAMPLE)
        call = editor.at("train.py", "loss.backward")
        assert "not a scalar" in (await editor.hover("train.py", call)).contents.value
        assert await editor.actions("train.py", call)
        assert [params.version for params in editor.published] == [1]

        editor.save("train.py")
        assert codes(await editor.diagnostics("train.py")) == NON_SCALAR
        assert [params.version for params in editor.published] == [1, 3]


async def test_an_analysis_that_an_edit_overtakes_is_not_published(tmp_path):
    started, go_on = tmp_path / "started", tmp_path / "go_on"
    held_up = server_after(f"""
import pathlib, time
from gradsight.rules import catalog
def check(*given, check=catalog.check_all):
    pathlib.Path({str(started)!r}).touch()
    while not pathlib.Path({str(go_on)!r}).exists():
        time.sleep(0.01)
    return check(*given)
catalog.check_all = check
""")

    async def analysis_starts():
        while not started.exists():
            await asyncio.sleep(0.01)

    async with editing(tmp_path, held_up) as editor:
        editor.open("train.py", PER_SAMPLE)
        await asyncio.wait_for(analysis_starts(), 60)
        editor.change("train.py", REDUCED)
        # This needs no analysis, so its answer shows that the server has read the change.
        assert await editor.hover("closed.py", types.Position(0, 0)) is None
        go_on.touch()
        assert await editor.diagnostics("train.py") == []
        assert [params.version for params in editor.published] == [2]


async def test_hover_is_markdown_and_only_where_there_is_something_to_say(tmp_path):
    async with editing(tmp_path) as editor:
        editor.open("train.py", PER_SAMPLE)
        hover = await editor.hover("train.py", editor.at("train.py", "loss ="))
        assert hover.contents.kind == types.MarkupKind.Markdown
        assert hover.contents.value.startswith("**loss**: not a scalar")
        assert "reduction: `none`" in hover.contents.value
        assert editor.covered("train.py", hover.range) == "loss"
        assert await editor.hover("train.py", editor.at("train.py", "torch")) is None


async def test_a_plain_client_gets_plain_text(tmp_path):
    text = PER_SAMPLE.replace("loss", "_loss").replace('"none"', '"none", ignore_index=2**3')
    async with editing(tmp_path, capabilities=types.ClientCapabilities()) as editor:
        editor.open("train.py", text)
        call = editor.at("train.py", "_loss.backward")
        contents = (await editor.hover("train.py", call)).contents
        assert contents.kind == types.MarkupKind.PlainText
        assert contents.value.startswith("_loss: not a scalar")
        assert "reduction: none" in contents.value
        assert "2**3" in contents.value


async def test_quick_fixes_carry_their_edits_and_their_diagnostic(tmp_path):
    async with editing(tmp_path) as editor:
        editor.open("train.py", PER_SAMPLE)
        (found,) = await editor.diagnostics("train.py")
        mean, total, *rest = actions = await editor.actions("train.py", found.range.start, found.range.end)
        assert editor.edited("train.py", total) == PER_SAMPLE.replace("loss.back", "loss.sum().back")
        assert editor.edited("train.py", mean) == PER_SAMPLE.replace("loss.back", "loss.mean().back")
        assert mean.is_preferred and not any(action.is_preferred for action in [total, *rest])
        assert all(action.kind == "quickfix" and list(action.diagnostics) == [found] for action in actions)
        assert mean.edit.document_changes[0].text_document.version == 1

        editor.change("train.py", editor.edited("train.py", mean))
        assert await editor.diagnostics("train.py") == []
        assert await editor.actions("train.py", found.range.start) == []


async def test_quick_fixes_are_offered_on_the_whole_line_and_for_their_kind_only(tmp_path):
    text = PER_SAMPLE.replace("loss.backward()", "if True:\n    loss.backward()  # here\nprint()")
    async with editing(tmp_path) as editor:
        editor.open("train.py", text)
        indent, above = editor.at("train.py", "    loss"), editor.at("train.py", "if True")
        assert await editor.actions("train.py", indent)
        assert await editor.actions("train.py", editor.at("train.py", "here"))
        assert await editor.actions("train.py", types.Position(0, 0), types.Position(99, 0))
        assert await editor.actions("train.py", above) == []
        assert await editor.actions("train.py", above, indent) == []
        assert await editor.actions("train.py", editor.at("train.py", "print")) == []
        assert await editor.actions("train.py", indent, only=["refactor", "quickfix"])
        assert await editor.actions("train.py", indent, only=["source.fixAll"]) == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
async def test_positions_in_open_and_unopened_files(tmp_path, encoding):
    def awkward(text, statement, newline):
        text = "# a\fb\u2028c\x85d\n\f\n" + text.replace(statement, f'note = "é😀\u2028😀"; {statement}')
        return text.replace("\n", newline)

    async with editing(tmp_path, encoding=encoding) as editor:
        assert editor.capabilities.position_encoding == encoding
        editor.write("main.py", awkward(MAIN, "criterion = ", "\r\n"))
        editor.write("engine.py", ENGINE)
        editor.open("engine.py")
        for newline in ("\n", "\r\n", "\r"):
            editor.change("engine.py", awkward(ENGINE, "loss.backward", newline))
            (found,) = await editor.diagnostics("engine.py")
            assert editor.covered("engine.py", found.range) == "loss.backward()"
            in_main = [
                r.location for r in found.related_information if r.location.uri == editor.uri("main.py")
            ]
            assert 'nn.CrossEntropyLoss(reduction="none")' in [
                editor.covered("main.py", location.range) for location in in_main
            ]

            for letter in ("loss.backward", "s.backward"):
                hover = await editor.hover("engine.py", editor.at("engine.py", letter))
                assert editor.covered("engine.py", hover.range) == "loss"
            assert await editor.hover("engine.py", editor.at("engine.py", " loss.backward")) is None

            actions = await editor.actions("engine.py", found.range.start)
            fixed = editor.text("engine.py").replace("loss.back", "loss.mean().back")
            assert editor.edited("engine.py", actions[0]) == fixed
            (elsewhere,) = [action for action in actions if "reduction=" in action.title]
            assert editor.edited("main.py", elsewhere) == editor.text("main.py").replace('"none"', '"mean"')
            assert elsewhere.edit.document_changes[0].text_document.version is None

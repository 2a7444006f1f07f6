"""Findings across files, changes on disk, and buffers that lie in no folder."""

from lsprotocol import types

from lsp_editor import (
    ENGINE,
    MAIN,
    PER_SAMPLE,
    REDUCED,
    codes,
    editing,
    modern_capabilities,
    server_after,
    until,
)

NON_SCALAR = ["non-scalar-backward"]
IN_PLACE = ["inplace-modifies-saved"]
SHIFTS = "def shifted(x):\n    x += 1\n    return x\n"
CALLER = """\
import torch
from shifts import shifted

hidden = torch.sigmoid(torch.nn.Linear(4, 3)(torch.randn(8, 4)))
shifted(hidden).sum().backward()
"""
LOSSES = 'from torch import nn\ncriterion = nn.CrossEntropyLoss(reduction="mean")\n'
TRAIN = PER_SAMPLE.replace(
    'criterion = nn.CrossEntropyLoss(reduction="none")', "from losses import criterion"
)
QUICK_LOOKS = "import gradsight.lsp.disk as disk; disk.POLL_SECONDS = 0.05"


async def test_a_finding_shows_once_in_the_file_where_it_lies_while_something_reveals_it(tmp_path):
    async with editing(tmp_path) as editor:
        editor.write("shifts.py", SHIFTS)
        editor.open("a.py", CALLER)
        editor.open("b.py", CALLER)
        (found,) = await editor.shows("shifts.py", IN_PLACE)
        assert editor.covered("shifts.py", found.range) == "x += 1"

        editor.open("shifts.py")
        assert codes(await editor.diagnostics("shifts.py")) == IN_PLACE
        editor.change("shifts.py", "\n" + SHIFTS)
        (moved,) = await editor.diagnostics("shifts.py")
        assert editor.covered("shifts.py", moved.range) == "x += 1"
        editor.close("shifts.py")
        await editor.shows("shifts.py", [1], lambda shown: [d.range.start.line for d in shown])

        editor.change("a.py", CALLER.replace("torch.sigmoid", ""))
        await editor.diagnostics("a.py")
        await editor.settled()
        assert codes(editor.shown("shifts.py")) == IN_PLACE
        assert all(len(p.diagnostics) == 1 for p in editor.published if p.uri == editor.uri("shifts.py"))
        editor.close("b.py")
        await editor.shows("shifts.py", [])


async def test_unsaved_text_and_changes_on_disk_reach_an_importer(tmp_path):
    unreduced = LOSSES.replace("mean", "none")
    async with editing(tmp_path, server_after(QUICK_LOOKS)) as editor:
        editor.open("train.py", TRAIN)
        await editor.shows("train.py", [])
        editor.write("losses.py", unreduced)
        await editor.shows("train.py", NON_SCALAR)
        editor.write("losses.py", LOSSES)
        await editor.shows("train.py", [])

        editor.open("losses.py")
        editor.change("losses.py", unreduced)
        await editor.shows("train.py", NON_SCALAR)
        editor.close("losses.py")
        await editor.shows("train.py", [])

        editor.write("losses.py", unreduced)
        await editor.shows("train.py", NON_SCALAR)
        (tmp_path / "losses.py").unlink()
        await editor.shows("train.py", [])

        editor.write("engine.py", ENGINE)
        editor.open("engine.py")
        await editor.shows("engine.py", [])
        editor.write("scripts/main.py", MAIN)
        await editor.shows("engine.py", NON_SCALAR)


async def test_a_client_that_watches_files_is_asked_to(tmp_path):
    blind = server_after("import gradsight.lsp.disk as disk; disk.POLL_SECONDS = 3600")
    async with editing(tmp_path, blind, capabilities=modern_capabilities(watches_files=True)) as editor:
        ((_, asked),) = await until(lambda: editor.requests)
        assert types.WORKSPACE_DID_CHANGE_WATCHED_FILES in [each.method for each in asked.registrations]
        editor.open("train.py", TRAIN)
        await editor.shows("train.py", [])
        editor.write("losses.py", LOSSES.replace("mean", "none"))
        event = types.FileEvent(editor.uri("losses.py"), types.FileChangeType.Created)
        editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([event]))
        await editor.shows("train.py", NON_SCALAR)


async def test_untitled_buffers_and_a_lone_file_need_no_folder(tmp_path):
    async with editing(tmp_path, folders=[]) as editor:
        editor.write("losses.py", LOSSES.replace("mean", "none"))
        editor.open("train.py", TRAIN)
        assert codes(await editor.diagnostics("train.py")) == NON_SCALAR

        editor.open("untitled:/elsewhere/Untitled-1", REDUCED)
        name = "untitled:Untitled-1"
        editor.open(name, PER_SAMPLE)
        (found,) = await editor.diagnostics(name)
        assert found.related_information[0].location.uri == name
        assert "Untitled" in (await editor.hover(name, found.range.start)).contents.value
        editor.change(name, editor.edited(name, (await editor.actions(name, found.range.start))[0]))
        assert await editor.diagnostics(name) == []
        assert editor.shown("untitled:/elsewhere/Untitled-1") == []


async def test_an_untitled_buffer_imports_from_the_folder_and_hides_nothing_in_it(tmp_path):
    async with editing(tmp_path) as editor:
        editor.write("losses.py", LOSSES.replace("mean", "none"))
        editor.open("untitled:losses.py", LOSSES)
        editor.open("untitled:Untitled-1", TRAIN)
        assert codes(await editor.diagnostics("untitled:Untitled-1")) == NON_SCALAR

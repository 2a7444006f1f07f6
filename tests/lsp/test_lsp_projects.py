"""Several files, through the protocol."""

from lsprotocol import types

from lsp_editor import ENGINE, MAIN, codes, editing

NON_SCALAR = ["non-scalar-backward"]
REDUCED_MAIN = MAIN.replace('"none"', '"mean"')


async def test_a_function_learns_its_criterion_from_a_caller_that_is_not_open(tmp_path):
    async with editing(tmp_path) as editor:
        editor.write("main.py", MAIN)
        editor.write("engine.py", ENGINE)
        editor.open("engine.py")
        assert codes(await editor.diagnostics("engine.py")) == NON_SCALAR
        loss = (await editor.hover("engine.py", editor.at("engine.py", "loss ="))).contents.value
        assert "not a scalar" in loss and "main.py:7" in loss
        criterion = (await editor.hover("engine.py", editor.at("engine.py", "criterion"))).contents.value
        assert "reduction: `none`" in criterion
        assert {params.uri for params in editor.published} == {editor.uri("engine.py")}

        editor.write("main.py", REDUCED_MAIN)
        editor.save("engine.py")
        assert await editor.diagnostics("engine.py") == []


async def test_an_edit_refreshes_the_other_open_files_after_its_own(tmp_path):
    async with editing(tmp_path) as editor:
        editor.write("main.py", MAIN)
        editor.write("engine.py", ENGINE)
        editor.open("main.py")
        editor.open("engine.py")
        assert codes(await editor.diagnostics("engine.py")) == NON_SCALAR
        (crash,) = await editor.diagnostics("main.py")
        assert crash.code is None and "engine.py:5" in crash.message

        before = len(editor.published)
        editor.change("main.py", REDUCED_MAIN)
        assert await editor.diagnostics("engine.py") == []
        order = [params.uri for params in editor.published[before:]]
        assert order[0] == editor.uri("main.py") and order[-1] == editor.uri("engine.py")

        editor.close("main.py")  # without saving
        assert codes(await editor.diagnostics("engine.py")) == NON_SCALAR


async def test_a_bug_that_only_an_open_caller_shows_is_underlined_where_it_lies(tmp_path):
    caller = """\
import torch
from shifts import shifted

hidden = torch.sigmoid(torch.nn.Linear(4, 3)(torch.randn(8, 4)))
shifted(hidden).sum().backward()
"""
    async with editing(tmp_path) as editor:
        editor.open("main.py", caller)
        editor.open("shifts.py", "def shifted(x):\n    x += 1\n    return x\n")
        (found,) = await editor.shows("shifts.py", ["inplace-modifies-saved"])
        fix = (await editor.actions("shifts.py", found.range.start))[0]
        assert "x = x + 1" in editor.edited("shifts.py", fix)


async def test_the_root_is_the_workspace_folder_or_else_found_from_the_file(tmp_path):
    project, other = tmp_path / "project", tmp_path / "other"
    folder = [types.WorkspaceFolder(project.as_uri(), "project")]

    def change_folders(added, removed):
        event = types.WorkspaceFoldersChangeEvent(added, removed)
        editor.client.workspace_did_change_workspace_folders(types.DidChangeWorkspaceFoldersParams(event))

    async with editing(project, folders=[other, project]) as editor:
        editor.write("main.py", MAIN.replace("from engine", "from steps.engine"))
        editor.write("steps/engine.py", ENGINE)
        editor.write("steps/setup.py", "")  # without a workspace, this hides main.py
        editor.open("steps/engine.py")
        assert codes(await editor.diagnostics("steps/engine.py")) == NON_SCALAR

        change_folders([], folder)
        assert await editor.diagnostics("steps/engine.py") == []

        (project / "steps/setup.py").rename(project / "setup.py")
        editor.save("steps/engine.py")
        await editor.shows("steps/engine.py", NON_SCALAR)

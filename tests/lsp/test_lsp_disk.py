"""Changes on disk that an editor reports in ways of its own: a reloaded file, and a moved folder."""

from lsprotocol import types

from lsp_editor import ENGINE, MAIN, PER_SAMPLE, REDUCED, editing, modern_capabilities, server_after

NON_SCALAR = ["non-scalar-backward"]
NEVER_LOOKS = server_after("import gradsight.lsp.disk as disk; disk.POLL_SECONDS = 3600")
LOSSES = 'from torch import nn\ncriterion = nn.CrossEntropyLoss(reduction="none")\n'
TRAIN = PER_SAMPLE.replace(LOSSES.split("\n")[1], "from nets.losses import criterion")


def watching(folder, **more):
    return editing(folder, NEVER_LOOKS, capabilities=modern_capabilities(watches_files=True), **more)


def report(editor, name, kind):
    event = types.FileEvent(editor.uri(name), types.FileChangeType[kind])
    editor.client.workspace_did_change_watched_files(types.DidChangeWatchedFilesParams([event]))


async def test_on_save_follows_the_disk_but_shows_no_unsaved_edit(tmp_path):
    async with watching(tmp_path, settings={"run": "onSave"}) as editor:
        editor.write("reloaded.py", REDUCED)
        editor.open("reloaded.py")
        await editor.shows("reloaded.py", [])
        editor.write("reloaded.py", PER_SAMPLE.replace("\n", "\r\n", 1))  # an editor evens line ends out
        editor.change("reloaded.py", PER_SAMPLE)
        await editor.shows("reloaded.py", NON_SCALAR)

        for name, text in (("main.py", MAIN), ("engine.py", ENGINE), ("train.py", TRAIN)):
            editor.write(name, text)
            editor.open(name)
        await editor.shows("engine.py", NON_SCALAR)
        await editor.shows("train.py", [])
        await editor.settled()
        editor.change("main.py", MAIN.replace('"none"', '"mean"'))
        editor.write("nets/losses.py", LOSSES)
        report(editor, "nets/losses.py", "Created")
        await editor.shows("train.py", NON_SCALAR)
        await editor.settled()
        await editor.shows("engine.py", NON_SCALAR)


async def test_a_folder_comes_and_goes_in_one_event(tmp_path):
    async with watching(tmp_path) as editor:
        editor.open("train.py", TRAIN)
        await editor.shows("train.py", [])
        editor.write("nets/losses.py", LOSSES)
        report(editor, "nets", "Created")
        await editor.shows("train.py", NON_SCALAR)

        (tmp_path / "nets").rename(tmp_path / ".old")
        editor.write("runs/last.pt", "")
        for name in ("runs", "runs/last.pt"):  # what training writes starts no analysis
            report(editor, name, "Created")
        await editor.settled()
        await editor.shows("train.py", NON_SCALAR)
        report(editor, "nets", "Deleted")
        await editor.shows("train.py", [])

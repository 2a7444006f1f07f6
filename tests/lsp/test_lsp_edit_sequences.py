"""After any edits of code and configs, all that is said is what a fresh start without a cache would say."""

import os
import random
from contextlib import suppress

import pytest
from lsprotocol import types

from edited_project import FILES, NAMES, PROGRAMS, Edits
from gradsight.engine.analysis import Analysis
from gradsight.ide import remembered
from gradsight.project.cache import FOLDER_VARIABLE, Cache
from gradsight.project.files import Project
from gradsight.syntax.text import Position
from lsp_editor import editing, modern_capabilities, server_after, until
from sampling import IS_THOROUGH, every


def store(root, name, text, time):
    path = root / name
    path.parent.mkdir(parents=True, exist_ok=True)
    if text is None:
        path.unlink(missing_ok=True)
    else:
        path.write_text(text)
        os.utime(path, (time, time))


def laid_out(root, chance):
    edits = Edits(chance)
    for name in FILES:
        store(root, name, edits.text(name), 0)
    return edits


def findings(analysis, paths):
    return [(f.rule, f.severity, f.message, f.span, f.related, f.proposals) for f in analysis.findings(paths)]


def hovers(analysis, root):
    found = []
    for name, start in NAMES:
        if (path := root / name) in analysis.watched:
            before = analysis.project.text(path).partition(start)[0].split("\n")
            found.append(remembered.hover(analysis, path, Position(len(before), len(before[-1]) + 1), True))
            found.append(remembered.hints(analysis, path))
    return found


@pytest.mark.parametrize("seed", every(10, range(10)))
def test_edits_with_restarts_and_a_disk_cache(seed, tmp_path, cache_folder):
    """With no file open, this is what `check` does."""
    chance = random.Random(seed)
    edits, buffers, analysis, rules = laid_out(tmp_path, chance), {}, None, set()
    for step in range(1, 400 if IS_THOROUGH else 70):
        name, text = edits.next()
        path, action = tmp_path / name, chance.random()
        buffers.pop(path, None)
        if text is not None and action < 0.7:
            buffers[path] = text
        if text is None or action > 0.4:
            store(tmp_path, name, text, step)
        if chance.random() < 0.1:
            analysis, buffers = None, buffers if chance.random() < 0.5 else {}
        opened = [path for path in buffers if path.suffix == ".py"]
        shown = [tmp_path / name for name in FILES if (tmp_path / name).exists()]
        project = Project(tmp_path, buffers, analysis and analysis.project, cache=Cache(cache_folder))
        analysis = Analysis(project, opened, analysis, supersedes=True)
        fresh = Analysis(Project(tmp_path, buffers), opened)
        if chance.random() < 0.6:
            assert hovers(analysis, tmp_path) == hovers(fresh, tmp_path), step
        if chance.random() < 0.6:
            programs = [path for path in shown if path.suffix == ".py"]
            found = findings(analysis, programs)
            assert found == findings(fresh, programs), step
            rules.update(rule for rule, *_ in found)
    assert len(rules) >= 2


def on_screen(editor):
    """Without the links to the rules' pages, which lie in each server's own cache."""
    shown = {name: editor.shown(name) for name in editor.buffers}
    return {
        name: found and [(d.code, d.severity, d.range, d.message, d.related_information) for d in found]
        for name, found in shown.items()
    }


async def hovered(editor):
    places = [(name, start) for name, start in NAMES if name in editor.buffers]
    return [await editor.hover(name, editor.at(name, start)) for name, start in places]


# A server that folds every file that is not open, and releases its caches in the middle of each analysis.
CROWDED = server_after(
    "from gradsight.engine import kept_traces\n"
    "from gradsight.lsp import garbage\n"
    "from gradsight.project import parsed\n"
    "kept_traces.MAX_CROWDED_WEIGHT = garbage.CROWDED_BLOCKS = parsed.MAX_CHARACTERS = 0\n"
    "garbage.LARGE_ANALYSIS_BLOCKS, garbage.CHECKPOINTS_PER_LOOK = 0, 8"
)


@pytest.mark.parametrize("command", [None, CROWDED], ids=["with room", "crowded"])
@pytest.mark.parametrize("seed", every(5, range(5)))
async def test_edits_in_an_editor(seed, command, tmp_path, tmp_path_factory, monkeypatch):
    chance = random.Random(seed)
    edits = laid_out(tmp_path, chance)
    async with editing(tmp_path, command, capabilities=modern_capabilities(watches_files=True)) as editor:
        editor.open("engine.py")
        for step in range(1, 201 if IS_THOROUGH else 51):
            name, text = edits.next()
            if text is None and name in editor.buffers:
                editor.close(name)
            if name in editor.buffers:
                editor.change(name, text)
            elif text is not None and name in PROGRAMS and chance.random() < 0.4:
                editor.open(name, text)
            else:
                kinds, existed = types.FileChangeType, (tmp_path / name).exists()
                store(tmp_path, name, text, step)
                kind = kinds.Deleted if text is None else kinds.Changed if existed else kinds.Created
                changes = types.DidChangeWatchedFilesParams([types.FileEvent(editor.uri(name), kind)])
                editor.client.workspace_did_change_watched_files(changes)
            if chance.random() < 0.3:
                await hovered(editor)
            if step % 25 == 0:
                monkeypatch.setenv(FOLDER_VARIABLE, str(tmp_path_factory.mktemp("cache")))
                async with editing(tmp_path) as fresh:
                    for name, text in editor.buffers.items():
                        fresh.open(name, text)
                    assert await hovered(editor) == await hovered(fresh), step
                    await fresh.settled()
                    with suppress(TimeoutError):
                        await until(lambda fresh=fresh: on_screen(editor) == on_screen(fresh))
                    assert on_screen(editor) == on_screen(fresh), step

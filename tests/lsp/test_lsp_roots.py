"""What the files that run an open file show in it, and the disk cache behind the server."""

from lsprotocol import types

from harness import PRELUDE
from lsp_editor import codes, editing, server_after, until
from shared_code import FILES

IN_PLACE, NON_SCALAR = ["inplace-modifies-saved"], ["non-scalar-backward"]
OWN = "def own():\n    import torch\n    torch.ones(3, requires_grad=True).exp().backward()\n"


def write_project(editor):
    for name, text in FILES.items():
        editor.write(name, text)


def logging_analyses(log, hold=""):
    """A server that notes each file that it interprets, and stays in any whose name starts with `hold`."""
    return server_after(f"""
import time
from gradsight.engine import entries
def interpret(project, libraries, file, *rest, interpret=entries.interpret):
    with open({str(log)!r}, "a") as stream:
        print(file.path.name, file=stream)
    while {hold!r} and file.path.name.startswith({hold!r}):
        project.checkpoint()
        time.sleep(0.01)
    return interpret(project, libraries, file, *rest)
entries.interpret = interpret
""")


async def test_a_file_opened_alone_gets_what_its_furthest_root_shows_and_it_never_flickers(tmp_path):
    async with editing(tmp_path) as editor:
        write_project(editor)
        editor.open("lib/engine.py")
        await editor.shows("lib/engine.py", NON_SCALAR)
        before = len(editor.published)
        editor.change("lib/engine.py", "\n" + FILES["lib/engine.py"])
        await editor.shows("lib/engine.py", [4], lambda shown: [d.range.start.line for d in shown])
        assert all(codes(params.diagnostics) == NON_SCALAR for params in editor.published[before:])

        (tmp_path / "scripts/train11.py").unlink()
        editor.save("lib/engine.py")
        await editor.shows("lib/engine.py", [])


async def test_own_findings_and_requests_do_not_wait_for_the_other_roots(tmp_path):
    log = tmp_path / "log"
    async with editing(tmp_path, logging_analyses(log, hold="train08")) as editor:
        write_project(editor)
        editor.open("lib/engine.py", FILES["lib/engine.py"] + OWN)
        (found,) = await editor.diagnostics("lib/engine.py")
        await until(lambda: "train08" in log.read_text())
        assert await editor.hover("lib/engine.py", editor.at("lib/engine.py", "loss ="))
        editor.open("other.py", PRELUDE + "model(x).backward()\n")
        assert codes([found]) == codes(await editor.diagnostics("other.py")) == NON_SCALAR


async def test_a_script_is_told_of_its_crash_at_its_own_backward(tmp_path):
    async with editing(tmp_path) as editor:
        write_project(editor)
        editor.open("scripts/use.py")
        (crash,) = await editor.diagnostics("scripts/use.py")
        assert editor.covered("scripts/use.py", crash.range).endswith(".backward()")
        assert crash.severity == types.DiagnosticSeverity.Error and "util.py:2" in crash.message
        (finding,) = await editor.shows("lib/util.py", IN_PLACE)
        assert crash.related_information[0].location == types.Location(
            editor.uri("lib/util.py"), finding.range
        )


async def test_each_cut_off_shows_at_its_line(tmp_path):
    giving_up = server_after("""
from gradsight.engine import outcomes
from gradsight.engine.coverage import Cause, Shortfall
from gradsight.syntax.files import Site
outcomes.shortfalls_of = lambda file, trace: [
    Shortfall(Cause.CUTOFF, "too deep", Site(file, node).span) for node in file.tree.body[3:5]
]
""")
    async with editing(tmp_path, giving_up) as editor:
        editor.open("train.py", PRELUDE + "model(x).backward()\n")
        found = await editor.diagnostics("train.py")
        assert [(d.range.start.line, d.code or d.message) for d in found] == [
            (3, "too deep"),
            (4, "too deep"),
            (6, *NON_SCALAR),
        ]


async def test_a_second_start_takes_its_diagnostics_from_the_cache_and_still_answers(tmp_path):
    log = tmp_path / "log"
    for is_warm in (False, True):
        log.write_text("")
        async with editing(tmp_path, logging_analyses(log)) as editor:
            write_project(editor)
            editor.open("lib/engine.py")
            (found,) = await editor.shows("lib/engine.py", NON_SCALAR)
            assert bool(log.read_text()) != is_warm
            assert await editor.hover("lib/engine.py", editor.at("lib/engine.py", "loss ="))
            fix, *_ = await editor.actions("lib/engine.py", found.range.start)
            assert "loss.mean().backward()" in editor.edited("lib/engine.py", fix)


async def test_what_is_being_typed_is_not_written_to_the_cache(tmp_path, cache_folder):
    async with editing(tmp_path) as editor:
        editor.write("train.py", PRELUDE)
        editor.open("train.py", PRELUDE + "secret = model(x)\nsecret.backward()\n")
        (found,) = await editor.diagnostics("train.py")
        assert "secret" in found.message and await editor.actions("train.py", found.range.start)
    assert not any("secret" in file.read_text() for file in cache_folder.rglob("*.json"))

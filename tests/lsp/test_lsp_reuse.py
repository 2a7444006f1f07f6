"""What the server spares: analyses after a restart or a comment, and the rules before a hover."""

from lsp_editor import PER_SAMPLE, REDUCED, codes, editing, server_after, until

TRAIN = "from losses import loss\ntotal = 2 * loss\ntotal.backward()\n"
LOSSES = PER_SAMPLE.removesuffix("loss.backward()\n")


def noting_analyses(log):
    return server_after(f"""
from gradsight.engine import analysis
def analyse(project, path, *rest, analyse=analysis.analyse_file):
    with open({str(log)!r}, "a") as stream:
        print(path.name, file=stream)
    return analyse(project, path, *rest)
analysis.analyse_file = analyse
""")


async def said(editor):
    hover = await editor.hover("train.py", editor.at("train.py", "total.backward"))
    shown = await editor.diagnostics("train.py")
    return hover, shown, await editor.hints("train.py"), await editor.lenses("train.py")


async def test_a_restart_or_a_comment_costs_no_analysis_and_a_change_does(tmp_path):
    log = tmp_path / "log"
    async with editing(tmp_path, noting_analyses(log)) as editor:
        editor.write("losses.py", LOSSES)
        editor.write("train.py", TRAIN)
        editor.open("train.py")
        first = await said(editor)
        assert all(first)
        editor.change("train.py", "# A comment\n" + TRAIN)
        commented = await said(editor)
        assert commented[0].range.start.line == first[0].range.start.line + 1
        editor.write("train.py", editor.text("train.py"))
        editor.save("train.py")
        assert await said(editor) == commented
    async with editing(tmp_path, noting_analyses(log)) as editor:
        editor.open("train.py")
        assert await said(editor) == commented
        assert log.read_text().split() == ["train.py"]
        editor.write("losses.py", REDUCED.removesuffix("loss.backward()\n"))
        editor.save("train.py")
        hover, shown, hints, _ = await said(editor)
        assert hover.contents.value.startswith("**total**: scalar")
        assert (shown, hints) == ([], [("total", "scalar · mean")])


async def test_a_hover_and_an_edit_do_not_wait_for_the_rules(tmp_path):
    judging, go_on = tmp_path / "judging", tmp_path / "go_on"
    held_up = server_after(f"""
import pathlib, time
from gradsight.rules import catalog
def check(*given, check=catalog.check_all):
    pathlib.Path({str(judging)!r}).touch()
    while not pathlib.Path({str(go_on)!r}).exists():
        check(*given)
        time.sleep(0.01)
    return check(*given)
catalog.check_all = check
""")
    async with editing(tmp_path, held_up) as editor:
        editor.open("train.py", REDUCED)
        await until(judging.exists)
        loss = editor.at("train.py", "loss.backward")
        assert "**loss**: scalar" in (await editor.hover("train.py", loss)).contents.value
        editor.change("train.py", PER_SAMPLE)
        assert "**loss**: not a scalar" in (await editor.hover("train.py", loss)).contents.value
        go_on.touch()
        assert codes(await editor.diagnostics("train.py")) == ["non-scalar-backward"]


async def test_the_start_loads_neither_the_interpreter_nor_the_rules(tmp_path):
    loaded = tmp_path / "loaded"
    noting = server_after(f"""
import pathlib, sys
import gradsight.lsp.handlers
pathlib.Path({str(loaded)!r}).write_text(" ".join(sys.modules))
""")
    async with editing(tmp_path, noting):
        modules = set(loaded.read_text().split())
    assert "gradsight.lsp.answers" in modules
    assert modules.isdisjoint({"gradsight.interp.state", "gradsight.rules.catalog"})

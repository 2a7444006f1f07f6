"""Requests beside slow work, long sessions, and files that are refused."""

import asyncio
import random
import sys
from pathlib import Path

import pytest
from lsprotocol import types

from lsp_editor import ENGINE, MAIN, PATIENCE_SECONDS, PER_SAMPLE, codes, editing, server_after, until
from sampling import every

NON_SCALAR = ["non-scalar-backward"]
IMPATIENT = "import gradsight.lsp.session as session; session.DEBOUNCE_SECONDS = 0"


def never_ending(marker):
    """A server whose analysis of a file with the word ENDLESS goes on until it is abandoned."""
    return server_after(f"""
import pathlib, time
from gradsight.engine.analysis import Analysis
def outcome(self, path, *rest, outcome=Analysis.outcome):
    if "ENDLESS" in self.project.text(path):
        with open({f"{marker}.starts"!r}, "a") as starts:
            starts.write(".")
    while "ENDLESS" in self.project.text(path):
        pathlib.Path({str(marker)!r}).touch()
        self.checkpoint()
        time.sleep(0.001)
    return outcome(self, path, *rest)
Analysis.outcome = outcome
""")


async def test_a_request_interrupts_other_work_and_an_edit_or_a_cancel_drops_it(tmp_path):
    working = tmp_path / "working"
    async with editing(tmp_path, never_ending(working)) as editor:

        async def is_at_work():
            working.unlink(missing_ok=True)
            return await until(working.exists)

        editor.open("train.py", PER_SAMPLE)
        editor.open("slow.py", PER_SAMPLE + "# ENDLESS\n")
        call = editor.at("train.py", "loss.backward")
        await is_at_work()
        assert await editor.hover("train.py", call)
        assert await editor.hints("train.py")
        assert await editor.actions("train.py", call)
        assert await is_at_work()
        assert (tmp_path / "working.starts").read_text() == ".", "begun anew each time, it might never end"

        backward = editor.at("slow.py", "backward")  # this hover needs the findings
        params = types.HoverParams(types.TextDocumentIdentifier(editor.uri("slow.py")), backward)
        cancelled = editor.client.protocol.send_request(types.TEXT_DOCUMENT_HOVER, params, msg_id="doomed")
        editor.client.cancel_request(types.CancelParams("doomed"))
        with pytest.raises(Exception, match="cancel"):
            await asyncio.wait_for(asyncio.wrap_future(cancelled), PATIENCE_SECONDS)

        overtaken = editor.client.protocol.send_request(types.TEXT_DOCUMENT_HOVER, params)
        # Requests start in order, and one about a file that is not open needs no analysis.
        assert await editor.hover("closed.py", call) is None
        editor.change("slow.py", PER_SAMPLE)
        assert await asyncio.wait_for(asyncio.wrap_future(overtaken), PATIENCE_SECONDS) is None
        assert codes(await editor.diagnostics("slow.py")) == NON_SCALAR
        await editor.shows("train.py", NON_SCALAR)


def on_screen(editor):
    latest = {params.uri: list(params.diagnostics) for params in editor.published}
    return {uri: diagnostics for uri, diagnostics in latest.items() if diagnostics}


@pytest.mark.parametrize("seed", every(2, range(2)))
async def test_a_long_session_ends_as_a_fresh_start_would(tmp_path, seed):
    shifting = MAIN + "from shifts import shifted\nshifted(model(loader[0][0]).sigmoid()).sum().backward()\n"
    variants = {
        "main.py": [
            shifting,
            MAIN,
            MAIN.replace('"none"', '"mean"'),
            shifting.replace("train(m", "train(m ("),
        ],
        "engine.py": [ENGINE, "\n" + ENGINE, ENGINE.replace("optimizer.zero_grad()", "pass"), ""],
        "shifts.py": [
            f"def shifted(x):\n    {line}\n    return x\n" for line in ("x += 1", "x = x + 1", "x +=")
        ],
    }
    chance = random.Random(seed)
    async with editing(tmp_path, server_after(IMPATIENT)) as editor:
        for name, texts in variants.items():
            editor.write(name, texts[0])
        for _ in range(200):
            name = chance.choice(list(variants))
            text, action = chance.choice(variants[name]), chance.random()
            if name not in editor.buffers:
                editor.open(name) if action < 0.6 else editor.write(name, text)
            elif action < 0.6:
                editor.change(name, text)
            elif action < 0.7:
                editor.write(name, editor.text(name))
                editor.save(name)
            elif action < 0.8:
                editor.close(name)
            else:
                await editor.hints(name)
            await asyncio.sleep(chance.choice([0, 0, 0.002, 0.02]))
        editor.change("main.py", shifting) if "main.py" in editor.buffers else editor.open(
            "main.py", shifting
        )
        editor.change("engine.py", ENGINE) if "engine.py" in editor.buffers else editor.open(
            "engine.py", ENGINE
        )

        async with editing(tmp_path) as fresh:
            for name in sorted(editor.buffers):
                fresh.open(name, editor.text(name))
            await fresh.shows("engine.py", NON_SCALAR)
            await fresh.settled()
            await until(lambda: on_screen(editor) == on_screen(fresh))
            for name in editor.buffers:
                assert await editor.hints(name) == await fresh.hints(name)


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
async def test_memory_stays_flat_over_many_edits(tmp_path):
    async with editing(tmp_path, server_after(IMPATIENT)) as editor:

        async def megabytes_after(edits):
            for _ in range(edits):
                editor.change("train.py", PER_SAMPLE + f"step = {editor.versions['train.py']}\n")
                assert await editor.hover("train.py", types.Position(6, 0))
            status = Path(f"/proc/{editor.client._server.pid}/status").read_text()
            return int(status.partition("VmRSS:")[2].split()[0]) / 1024

        editor.open("train.py", PER_SAMPLE)
        warm = await megabytes_after(300)
        assert await megabytes_after(500) - warm < 4


async def test_a_file_that_is_refused_says_why_and_the_others_are_checked(tmp_path):
    async with editing(tmp_path) as editor:
        (tmp_path / "wide.py").write_text(PER_SAMPLE, encoding="utf-16")
        (tmp_path / "latin.py").write_text("# é\n", encoding="latin-1")
        refused = {
            "large.py": ("x = 1\n" * 1_000_000, "larger than"),
            "nested.py": ("x = " + "[" * 5000 + "]" * 5000, "nest"),
            "nul.py": ("x = 1\0\n", "nul"),
            "wide.py": (PER_SAMPLE, "UTF-16"),
            "latin.py": ("# é\n", "UTF-8"),
        }
        for name, (text, cause) in refused.items():
            editor.open(name, text)
            notice = (await editor.diagnostics(name))[0]
            print(notice.message)
            assert cause.lower() in notice.message.lower()
            assert await editor.hover(name, types.Position(0, 0)) is None
            assert await editor.actions(name, types.Position(0, 0), only=None) == []
        editor.write("train.py", PER_SAMPLE)
        editor.open("train.py")
        (tmp_path / "train.py").unlink()
        editor.save("train.py")
        await editor.shows("train.py", NON_SCALAR)

"""Bad input and internal faults cost one file or one answer at most."""

import subprocess
import sys

from lsprotocol import types

from lsp_editor import PER_SAMPLE, codes, editing, server_after

NON_SCALAR = ["non-scalar-backward"]


def assert_is_notice(diagnostic, cause):
    assert diagnostic.severity == types.DiagnosticSeverity.Information
    assert (diagnostic.source, diagnostic.code, diagnostic.range.start.line) == ("gradsight", None, 0)
    assert diagnostic.message.startswith("not checked: ") and cause in diagnostic.message


async def test_a_half_typed_line_is_logged_once_and_the_rest_is_checked(tmp_path):
    async with editing(tmp_path) as editor:
        editor.open("train.py", PER_SAMPLE + "rate = 1 +\n")
        assert codes(await editor.diagnostics("train.py")) == NON_SCALAR
        editor.change("train.py", PER_SAMPLE + "rate = 1 + 2 *\n")
        assert codes(await editor.diagnostics("train.py")) == NON_SCALAR
        (message,) = editor.logged()
        assert "train.py: syntax error at line 8" in message


async def test_a_statement_for_another_python_is_named_where_it_stands(tmp_path):
    async with editing(tmp_path) as editor:
        editor.open("train.py", PER_SAMPLE + 'print "done"\n')
        finding, notice = await editor.diagnostics("train.py")
        assert finding.code == "non-scalar-backward"
        assert editor.covered("train.py", notice.range) == 'print "done"'
        assert "is Python 2" in notice.message


async def test_a_file_beyond_parsing_gets_one_notice_until_it_is_mended(tmp_path):
    async with editing(tmp_path) as editor:
        editor.open("train.py", PER_SAMPLE)
        editor.open("broken.py", "x = = 1\n" * 600)
        (notice,) = await editor.diagnostics("broken.py")
        assert_is_notice(notice, "syntax error at line 1")
        assert await editor.hover("broken.py", types.Position(0, 0)) is None
        assert await editor.actions("broken.py", types.Position(0, 0)) == []
        assert codes(await editor.diagnostics("train.py")) == NON_SCALAR
        editor.change("broken.py", "")
        assert await editor.diagnostics("broken.py") == []


async def test_a_fault_in_a_rule_or_in_the_search_for_callers_costs_that_file(tmp_path, swallowed_faults):
    faulty = server_after("""
from gradsight.engine.analysis import Analysis
from gradsight.rules import catalog
def check(*given, check=catalog.check_all):
    found = check(*given)
    if any(finding.span.path.name == "bad_rule.py" for finding in found):
        raise ValueError("planted in a rule")
    return found
def roots(self, path, roots=Analysis.all_roots):
    if path.name == "bad_search.py":
        raise ValueError("planted in the search")
    return roots(self, path)
catalog.check_all, Analysis.all_roots = check, roots
""")
    async with editing(tmp_path, faulty) as editor:
        for name in ("train.py", "bad_rule.py", "bad_search.py"):
            editor.open(name, PER_SAMPLE)
        call = editor.at("train.py", "loss.backward")
        # A file keeps its own findings when only the search for its callers fails.
        for name, cause, own in [
            ("bad_rule.py", "in a rule", []),
            ("bad_search.py", "in the search", NON_SCALAR),
        ]:
            notice, *_ = await editor.shows(name, [None, *own])
            assert_is_notice(notice, f"internal error in gradsight (ValueError: planted {cause})")
            assert any(name in message and cause in message for message in editor.logged())
        assert "not a scalar" in (await editor.hover("bad_rule.py", call)).contents.value
        assert await editor.actions("bad_rule.py", call) == []
        assert codes(await editor.diagnostics("train.py")) == NON_SCALAR
        assert await editor.hover("train.py", call)
        assert await editor.actions("train.py", call)


async def test_odd_uris_and_positions_get_empty_answers(tmp_path):
    async with editing(tmp_path) as editor:
        for uri in ("git:/train.py?ref", "file:///a%00.py", "file://[", "train.py:"):
            editor.open(uri, PER_SAMPLE)
            editor.change(uri, PER_SAMPLE + "\n")
            editor.save(uri)
            assert await editor.hover(uri, types.Position(6, 0)) is None
            assert await editor.actions(uri, types.Position(6, 0)) == []
            editor.close(uri)
        assert await editor.hover("never_opened.py", types.Position(0, 0)) is None

        editor.open("train.py", PER_SAMPLE)
        assert await editor.hover("train.py", types.Position(6, 10_000)) is None
        assert await editor.hover("train.py", types.Position(10_000, 0)) is None
        assert await editor.actions("train.py", types.Position(10_000, 5)) == []
        assert await editor.actions("train.py", types.Position(6, 10_000))
        assert codes(await editor.diagnostics("train.py")) == NON_SCALAR
        assert editor.logged() == []


async def test_stray_output_does_not_reach_the_stream(tmp_path):
    noisy = server_after("""
import os, sys
from gradsight.rules import catalog
def check(*given, check=catalog.check_all):
    noise = "Content-Length: 5\\r\\n\\r\\nnoise"
    print(noise, flush=True)
    print(noise, file=sys.__stdout__, flush=True)
    os.write(1, noise.encode())
    return check(*given)
catalog.check_all = check
""")
    async with editing(tmp_path, noisy) as editor:
        editor.open("train.py", PER_SAMPLE)
        assert codes(await editor.diagnostics("train.py")) == NON_SCALAR


async def test_the_analysis_has_stack_for_its_whole_recursion_limit(tmp_path):
    # Some systems give threads this little. Recursing through `map` uses the C stack on every version.
    bottomless = server_after("""
import threading
from gradsight.rules import catalog
threading.stack_size(256 * 1024)
catalog.check_all = lambda *_: list(map(catalog.check_all, [None]))
""")
    async with editing(tmp_path, bottomless) as editor:
        editor.open("train.py", PER_SAMPLE)
        (notice,) = await editor.diagnostics("train.py")
        assert_is_notice(notice, "too complex")


def test_the_server_ends_quietly_when_the_editor_vanishes():
    done = subprocess.run(
        [sys.executable, "-m", "gradsight", "server"], input=b"", capture_output=True, timeout=60
    )
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")

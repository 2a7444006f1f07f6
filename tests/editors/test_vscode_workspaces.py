"""Real VS Code with several folders, untitled buffers, a server that dies, and the Python extension."""

import json
import re
import sys
import sysconfig
import venv
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import pytest
from playwright.sync_api import expect

from programs import PER_SAMPLE, write_files
from split_program import REDUCED, SCRIPT, UNREDUCED
from vscode import wait_until

PYTHON_EXTENSION = Path(__file__).with_name("python_extension")
AS_WARNING = json.dumps({"gradsight.severity": {PER_SAMPLE.rule: "warning"}})
FILES = {
    "first/losses.py": UNREDUCED,
    "first/one.py": SCRIPT,
    "first/slow.py": "import time\ntime.sleep(600)\n" + SCRIPT,
    "second/losses.py": REDUCED,
    "second/two.py": SCRIPT,
    "third/three.py": SCRIPT,
    "third/.vscode/settings.json": AS_WARNING,
    "later/four.py": PER_SAMPLE.program,
    "later/.vscode/settings.json": AS_WARNING,
}
FOLDERS = ("first", "second", "third")


def write_workspace(top, folders):
    listed = {"folders": [{"path": folder} for folder in folders]}
    return write_files(top, {"all.code-workspace": json.dumps(listed)}) / "all.code-workspace"


def environment(prefix, losses):
    """The Python of a new virtual environment, in which the module `losses` and torch are installed."""
    venv.create(prefix, symlinks=True)
    (packages,) = prefix.glob("lib/*/site-packages")
    write_files(packages, {"losses.py": losses, "torch.pth": sysconfig.get_path("purelib")})
    return prefix / "bin/python"


def servers(window):
    """The language servers that this window has started."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            if process.cmdline()[-1:] == ["server"] and process.environ()["HOME"] == str(window.home):
                found.append(process)
    return found


def is_alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@contextmanager
def crash(window):
    """Kills the server. Within the block, the next one is held up as it starts."""
    (old,) = servers(window)
    old.kill()
    (new,) = wait_until(lambda: [each for each in servers(window) if each != old], "a new server")
    new.suspend()
    try:
        expect_problems(window, 0)
        yield new
    finally:
        new.resume()


def warnings(window):
    return window.page.locator(".squiggly-warning:visible")


def expect_problems(window, errors):
    """In all files, open or not."""
    label = re.compile(f"^Errors: {errors}$" if errors else "^No Problems$")
    expect(window.page.locator('[id="status.problems"]')).to_have_attribute("aria-label", label)


def select_interpreter(window, path):
    window.command("Python: Select Interpreter")
    expect(window.page.locator(".quick-input-message")).to_contain_text("Interpreter path")
    window.input.fill(str(path))
    window.keys.press("Enter")


def set_language(window, language):
    window.command("Change Language Mode")
    expect(window.input).to_have_attribute("placeholder", "Select Language Mode")
    window.input.fill(language)
    window.choice(re.compile(rf"^{language}\s*\(")).click()


def type_untitled(window, text):
    window.keys.press("ControlOrMeta+Alt+n")
    expect(window.page.locator('.monaco-editor.focused[data-uri^="untitled:"]')).to_be_visible()
    window.keys.insert_text(text)


@pytest.fixture(scope="class")
def shared_window(code_server, browser, tmp_path_factory):
    workspace = write_workspace(write_files(tmp_path_factory.mktemp("folders"), FILES), FOLDERS)
    settings = {"files.defaultLanguage": "python", "workbench.editor.languageDetection": False}
    with code_server.window(browser, workspace, beside=PYTHON_EXTENSION, settings=settings) as window:
        yield window


@pytest.fixture
def window(shared_window):
    if shared_window.page.locator(".tabs-container .tab").count():
        shared_window.command("Notifications: Clear All Notifications")
        shared_window.tidy()
    shared_window.open("one.py")
    expect(shared_window.squiggles).to_have_count(1)
    yield shared_window
    shared_window.describe()


class TestWithSeveralFolders:
    def test_each_has_its_own_modules_settings_and_interpreter_and_a_crash_loses_none(self, window, tmp_path):
        window.open("two.py")
        expect(window.text).to_contain_text("scalar · mean")
        expect_problems(window, 1)

        window.open("three.py")
        select_interpreter(window, environment(tmp_path / "env", UNREDUCED))
        expect(warnings(window)).to_have_count(1)

        type_untitled(window, SCRIPT)  # it imports from the first folder
        expect(window.squiggles).to_have_count(1)

        with crash(window):
            expect(window.message("stopped unexpectedly")).to_be_visible()
        problems = window.page.locator('[id="status.problems"]')
        expect(problems).to_have_attribute("aria-label", "Errors: 2, Warnings: 1")

    @pytest.mark.thorough
    def test_the_probe_runs_in_the_files_folder_on_that_folders_interpreter(self, window, tmp_path):
        python = environment(tmp_path / "env", REDUCED)
        window.open("three.py")
        select_interpreter(window, python)
        expect(window.text).to_contain_text("scalar · mean")
        window.lens().click()
        expect(window.status).to_contain_text("passed")
        where = f"with {python}, in {window.workspace.with_name('third')}"
        wait_until(lambda: where in window.log(), "the run in the log")

    @pytest.mark.thorough
    def test_a_folder_that_is_added_or_removed_brings_or_takes_its_settings(self, window):
        before = servers(window)
        write_workspace(window.workspace.parent, [*FOLDERS, "later"])
        window.open("four.py")
        expect(warnings(window)).to_have_count(1)
        write_workspace(window.workspace.parent, FOLDERS)
        expect(window.squiggles).to_have_count(1)
        assert servers(window) == before

    @pytest.mark.thorough
    def test_an_untitled_buffer_is_hovered_probed_and_fixed(self, window):
        type_untitled(window, SCRIPT)
        expect_problems(window, 2)
        window.command("gradsight: Probe This File")
        expect(window.status).to_contain_text("fault")
        window.text.get_by_text("loss.backward").click()
        window.hover(PER_SAMPLE.error)
        window.apply_preferred_fix(PER_SAMPLE.fix)
        expect(window.text).to_contain_text(PER_SAMPLE.right)
        expect_problems(window, 1)

    @pytest.mark.thorough
    def test_an_untitled_buffer_leaves_no_finding_in_another_language_or_once_saved(self, window):
        type_untitled(window, SCRIPT)
        expect_problems(window, 2)
        set_language(window, "Markdown")
        expect_problems(window, 1)
        set_language(window, "Python")
        expect_problems(window, 2)

        window.keys.press("ControlOrMeta+s")
        expect(window.input).to_have_value(re.compile(r"\.py$"))
        window.input.fill(str(window.workspace.with_name("second") / "saved.py"))
        expect(window.choice("two.py")).to_be_visible()  # the dialog takes no keys while it lists the folder
        window.page.locator(".quick-input-widget").get_by_role("button", name="OK").click()
        expect(window.text).to_contain_text("scalar · mean")
        expect_problems(window, 1)

    @pytest.mark.thorough
    def test_a_crash_ends_the_probe(self, window):
        window.open("slow.py")
        window.command("gradsight: Probe This File")
        progress = window.page.locator(".statusbar-item", has_text="Probe: slow.py")
        expect(progress).to_contain_text("running on")
        started = servers(window)[0].children(recursive=True)
        with crash(window):
            wait_until(lambda: not any(map(is_alive, started)), "the probe's end")
        expect(window.status).to_have_text("gradsight")
        expect(window.lens("Probe: run")).to_be_visible()
        expect(progress).to_have_count(0)

    @pytest.mark.thorough
    def test_a_command_waits_for_the_server_that_is_starting_after_a_crash(self, window):
        with crash(window) as starting:
            window.command("gradsight: Explain a Rule...")
            window.page.wait_for_timeout(3000)
        expect(window.choice(PER_SAMPLE.rule)).to_be_visible()
        assert servers(window) == [starting]

    @pytest.mark.thorough
    def test_a_server_that_keeps_crashing_stays_down_until_a_click(self, window):
        before = servers(window)
        window.command("gradsight: Restart the Server")  # earlier crashes no longer count
        wait_until(lambda: servers(window) not in ([], before), "a new server")
        for _ in range(4):
            expect_problems(window, 1)
            with crash(window):
                expect(window.status).to_contain_text("starting")
        expect_problems(window, 1)
        servers(window)[0].kill()
        expect(window.message("stopped 5 times")).to_be_visible()
        expect(window.status).to_contain_text("stopped")
        expect_problems(window, 0)
        assert servers(window) == []
        window.status.click()
        expect(window.squiggles).to_have_count(1)


@pytest.mark.thorough
def test_restricted_mode_outlasts_a_crash_and_trust_brings_the_python_extension(
    code_server, browser, tmp_path
):
    ran = tmp_path / "ran"
    python = environment(tmp_path / "first/env", UNREDUCED)
    files = {
        "first/one.py": PER_SAMPLE.program + f"open({str(ran)!r}, 'w')\n",
        "first/.venv/bin/python": f'#!/bin/sh\ntouch "{ran}"\n',
        "first/.vscode/settings.json": json.dumps({"python.defaultInterpreterPath": str(python)}),
        "second/two.py": SCRIPT,
    }
    workspace = write_workspace(write_files(tmp_path, files), ["first", "second"])
    (tmp_path / "first/.venv/bin/python").chmod(0o755)
    # The user's own setting, but it leads into the workspace.
    settings = {"gradsight.interpreter": "${workspaceFolder}/.venv/bin/python"}
    with code_server.window(
        browser, workspace, trusted=False, beside=PYTHON_EXTENSION, settings=settings
    ) as window:
        window.open("one.py")
        expect(window.squiggles).to_have_count(1)
        with crash(window) as starting:
            assert starting.cmdline()[0] != str(python)
        expect(window.squiggles).to_have_count(1)

        window.go_to(PER_SAMPLE.program, PER_SAMPLE.wrong)
        window.quick_fixes("Try the fixes with PyTorch").hover(force=True)
        window.keys.press("Enter")
        expect(window.message(re.compile("probe.*trust", re.I))).to_be_visible()
        window.apply_preferred_fix(PER_SAMPLE.fix)
        expect(window.text).to_contain_text(PER_SAMPLE.right)
        assert not ran.exists()

        window.page.locator(".statusbar-item", has_text="Restricted Mode").click()
        window.page.locator(".workspace-trust-editor").get_by_role("button", name="Trust").first.click()
        wait_until(lambda: [each.cmdline()[0] for each in servers(window)] == [str(python)], "its Python")


@pytest.mark.thorough
@pytest.mark.parametrize("start", ["held", "failing"])
def test_a_python_extension_that_starts_late_or_never_holds_nothing_up(code_server, browser, tmp_path, start):
    python = environment(tmp_path / "env", UNREDUCED)
    python.with_name("project-python").symlink_to(python)
    folder = write_files(tmp_path / "project", {"train.py": PER_SAMPLE.program, "other.py": SCRIPT})
    settings = {"standIn.start": start, "python.defaultInterpreterPath": "project-python"}
    path = f"{Path(sys.executable).parent}:{python.parent}"
    with code_server.window(browser, folder, path=path, beside=PYTHON_EXTENSION, settings=settings) as window:
        window.open("train.py")
        expect(window.squiggles).to_have_count(1)
        if start == "failing":
            wait_until(lambda: "interpreter is not available" in window.log(), "the reason in the log")
            return
        window.open("other.py")
        expect_problems(window, 1)
        window.message("stand-in is starting").get_by_role("button", name="Finish").click()
        expect_problems(window, 2)

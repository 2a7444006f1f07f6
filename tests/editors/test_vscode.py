"""The packaged extension in real VS Code."""

import json
import re
import sys
from pathlib import Path

import pytest
from playwright.sync_api import expect

from programs import (
    BUGS,
    GAN,
    HIDDEN,
    HIDDEN_DATA,
    NEEDS_ARGUMENTS,
    PACKAGE,
    PASTED_ERRORS,
    PER_SAMPLE,
    RESIDUAL,
    UNEXPLAINED,
    USES_PACKAGE,
    write_files,
)
from vscode import wait_until

BLOCK = """\
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.layer = nn.Linear(width, width)

    def forward(self, x):
        return torch.relu(self.layer(x))
"""
CONFIG = "reduction: none\n"
SET_UP, LOOP = PER_SAMPLE.program.split("history = []\n")


def notebook(*sources):
    cell = {"cell_type": "code", "metadata": {}, "outputs": [], "execution_count": None}
    cells = [{**cell, "source": source} for source in sources]
    metadata = {"language_info": {"name": "python"}}
    return json.dumps({"cells": cells, "metadata": metadata, "nbformat": 4, "nbformat_minor": 4})


FILES = {
    f"{PER_SAMPLE.rule}.py": PER_SAMPLE.program,
    f"{RESIDUAL.rule}.py": RESIDUAL.program,
    "broken.py": PER_SAMPLE.program,
    "on_save.py": PER_SAMPLE.program,
    "tried.py": RESIDUAL.program,
    "hidden.py": HIDDEN,
    **HIDDEN_DATA,
    "arguments.py": NEEDS_ARGUMENTS,
    "uses_package.py": USES_PACKAGE,
    "gan.py": GAN,
    "measured.py": GAN,
    "block.py": BLOCK,
    "configured.py": "import yaml\n"
    + PER_SAMPLE.program.replace('"none"', 'yaml.safe_load(open("loss.yaml"))["reduction"]'),
    "loss.yaml": CONFIG,
    "train.ipynb": notebook("%matplotlib inline\n" + SET_UP + "history = []", LOOP),
    ".vscode/settings.json": "{}",
}


@pytest.fixture(scope="class")
def shared_window(code_server, browser, tmp_path_factory):
    with code_server.window(browser, write_files(tmp_path_factory.mktemp("project"), FILES)) as window:
        # Until the extensions are up, a notebook opens as JSON and the palette lacks their commands.
        window.open("broken.py")
        expect(window.squiggles).to_have_count(1)
        window.tidy()
        yield window


@pytest.fixture
def window(shared_window):
    yield shared_window
    shared_window.describe()
    shared_window.configure({})
    shared_window.tidy()


class TestInATrustedFolder:
    @BUGS
    def test_the_squiggle_the_hover_and_a_fix_that_trains(self, window, bug):
        script = window.workspace / f"{bug.rule}.py"
        bug.assert_crashes(script)
        window.open(script.name)
        expect(window.squiggles).to_have_count(1)

        window.go_to(bug.program, bug.hovered)
        window.hover(bug.said)
        window.go_to(bug.program, bug.wrong)
        expect(window.hover(bug.error)).to_contain_text(bug.rule)

        window.apply_preferred_fix(bug.fix)
        expect(window.squiggles).to_have_count(0)
        window.save()
        bug.assert_trains(script)

    def test_the_lens_probes_and_what_it_found_has_a_fix(self, window):
        window.open("hidden.py")
        expect(window.lens()).to_be_visible()
        expect(window.squiggles).to_have_count(0)
        window.lens().click()
        expect(window.status).to_contain_text("probe found a fault")
        expect(window.squiggles).to_have_count(1)
        expect(window.text).to_contain_text("observed")

        window.open("block.py")
        expect(window.status).to_have_text("gradsight: probe found a fault (hidden.py)")
        told = "the probe of hidden.py found a fault: non-scalar-backward at hidden.py:13."
        window.press_button(told, "Go to hidden.py:13")
        window.expect_cursor_in("hidden.py", 13)
        window.hover("Observed")
        window.apply_preferred_fix(PER_SAMPLE.fix)
        expect(window.text).to_contain_text(PER_SAMPLE.right)
        expect(window.squiggles).to_have_count(0)

        # The fix is not saved.
        window.command("gradsight: Probe This File")
        expect(window.status).to_contain_text("probe passed (hidden.py)")

    def test_a_probe_that_needs_a_setting_has_a_button_to_it(self, window):
        window.open("arguments.py")
        window.lens().click()
        window.press_button("its arguments in the setting gradsight.probe.args", "Set gradsight.probe.args")
        expect(window.setting("gradsight.probe.args").get_by_role("button", name="Add Item")).to_be_visible()
        window.close_modal()

        window.configure({"gradsight.interpreter": "/no/such/python"})
        expect(window.message("does not run as Python 3")).to_be_visible()
        window.click_lens_until("Choose one in the setting gradsight.interpreter")
        window.press_button("Choose one in the setting gradsight.interpreter", "Set gradsight.interpreter")
        expect(window.setting("gradsight.interpreter").locator("input")).to_have_value("/no/such/python")
        window.close_modal()

    def test_a_rule_to_ignore_is_picked_from_a_list(self, window):
        window.open("broken.py")
        expect(window.squiggles).to_have_count(1)
        window.command("Preferences: Open Workspace Settings")
        expect(window.page.locator(".settings-editor .monaco-editor.focused")).to_be_visible()
        window.keys.insert_text("@id:gradsight.ignore")
        setting = window.setting("gradsight.ignore")
        setting.get_by_role("button", name="Add Item").click()
        setting.locator("select").select_option(label=PER_SAMPLE.rule)
        setting.get_by_role("button", name="OK").click()
        saved = window.workspace / ".vscode/settings.json"
        wait_until(lambda: PER_SAMPLE.rule in saved.read_text(), "the setting to be saved")
        window.close_modal()
        expect(window.lens()).to_be_visible()
        expect(window.squiggles).to_have_count(0)

    def test_findings_follow_a_moved_package_and_hover_links_to_its_fault(self, window, tmp_path):
        window.open("uses_package.py")
        expect(window.lens()).to_be_visible()
        expect(window.squiggles).to_have_count(0)
        write_files(tmp_path / "nets", PACKAGE).rename(window.workspace / "nets")
        expect(window.squiggles).to_have_count(1)

        window.go_to(USES_PACKAGE, "backward")
        hover = window.hover("The fault is in model.py:10")
        expect(hover).not_to_contain_text("(line ")
        hover.get_by_role("link", name="model.py:9", exact=True).click()
        window.expect_cursor_in("model.py", 9)

    @pytest.mark.thorough
    def test_an_action_tries_the_fixes(self, window):
        window.open("tried.py")
        expect(window.squiggles).to_have_count(1)
        window.go_to(RESIDUAL.program, RESIDUAL.wrong)
        window.quick_fixes("Try the fixes with PyTorch").hover(force=True)
        window.keys.press("Enter")
        expect(window.status).to_contain_text("probe found a fault")
        expect(window.message("tried the fixes")).to_be_visible()
        expect(window.quick_fixes("runs, same gradients")).to_be_visible()

    def test_the_flow_opens_beside_the_code_leads_to_lines_and_follows_edits(self, window):
        def expect_cursor_at(snippet):
            window.expect_cursor_in("gan.py", GAN[: GAN.index(snippet)].count("\n") + 1)

        window.open("gan.py")
        window.lens("Show the flow").click()
        view = window.preview()
        cut = view.locator(".arrow.cut path").first
        expect(cut).to_have_css("stroke", re.compile(r"rgb\(2\d\d, \d?\d\d, \d?\d\d\)"))
        expect(view.locator("meta[http-equiv]")).to_have_attribute(
            "content", re.compile("^default-src 'none'")
        )

        view.locator(".box.term", has_text="real_loss").click()
        expect_cursor_at("real_loss = ")
        view.locator(".row", has_text="cut by").first.press("Enter")
        expect_cursor_at("fake.detach()")

        window.go_to(GAN, "d_loss.backward")
        window.keys.insert_text('d_loss = sum({"<b>": critic(real).mean(), "i": fake.mean()}.values()); ')
        expect(view.locator(".box.term text", has_text="<b>")).to_be_visible()
        expect(cut).to_have_count(0)

    @pytest.mark.thorough
    def test_the_flow_shows_the_probes_numbers_until_the_code_changes(self, window):
        window.open("measured.py")
        expect(window.lens()).to_be_visible()
        window.command("gradsight: Show the Flow")
        view = window.preview().locator("svg")
        expect(view).to_contain_text("trained")
        window.lens().click()
        expect(view).to_contain_text("weights moved")
        window.text.get_by_text("import torch").click()
        window.keys.press("End")
        window.keys.insert_text("  # changed")
        expect(view).not_to_contain_text("weights moved")

    def test_a_call_is_filled_in_from_the_class_at_the_cursor(self, window):
        window.open("block.py")
        window.go_to(BLOCK, "return")
        window.command("gradsight: Probe a Call...")
        expect(window.input).to_have_value(re.compile(r"^Block\("))
        window.input.fill("Block(4)(torch.randn(2, 4)).add_(1)")
        window.keys.press("Enter")
        expect(window.status).to_contain_text("probe found a fault")
        window.command("gradsight: Show the Log")
        expect(window.page.locator(".output-view")).to_contain_text("RuntimeError")
        window.page.locator(".part.panel").get_by_role("button", name="Hide Panel").click()

    def test_on_save_mode_starts_without_a_restart_and_follows_the_disk(self, window):
        window.open("on_save.py")
        expect(window.squiggles).to_have_count(1)
        expect(window.text).to_contain_text("· none")
        starts = window.log().count("Starting the server")
        # The other two show when the settings have taken effect.
        severity = {PER_SAMPLE.rule: "warning"}
        window.configure(
            {"gradsight.run": "onSave", "gradsight.inlayHints": False, "gradsight.severity": severity}
        )
        warnings = window.page.locator(".squiggly-warning:visible")
        expect(warnings).to_have_count(1)
        expect(window.text).not_to_contain_text("· none")

        window.go_to(PER_SAMPLE.program, 'none"')
        window.keys.press("ControlOrMeta+d")
        window.keys.insert_text("mean")
        window.go_to(PER_SAMPLE.program, PER_SAMPLE.hovered)
        window.hover("reduction: mean")
        window.page.wait_for_timeout(400)  # well past the server's pause after an edit
        assert warnings.count() == 1

        window.save()
        expect(warnings).to_have_count(0)
        (window.workspace / "on_save.py").write_text(PER_SAMPLE.program)
        expect(warnings).to_have_count(1)
        assert window.log().count("Starting the server") == starts

    def test_a_finding_follows_a_config_as_it_is_typed_and_on_disk(self, window):
        warnings = window.page.locator(".squiggly-warning:visible")
        window.open("configured.py")
        expect(warnings).to_have_count(1)

        window.open("loss.yaml")
        window.go_to(CONFIG, "none")
        window.keys.press("ControlOrMeta+d")
        window.keys.insert_text("mean")
        window.open("configured.py")
        expect(window.lens()).to_be_visible()
        expect(warnings).to_have_count(0)

        window.open("loss.yaml")
        window.save()
        window.open("configured.py")
        (window.workspace / "loss.yaml").write_text(CONFIG)
        expect(warnings).to_have_count(1)

    def test_a_notebook_is_one_program(self, window):
        window.open("train.ipynb")
        expect(window.squiggles).to_have_count(1)
        expect(window.lens()).to_be_visible()
        window.page.locator(".code-cell-row .view-line").get_by_text("loss.backward").click()
        window.hover(PER_SAMPLE.error)
        window.apply_preferred_fix(PER_SAMPLE.fix)
        expect(window.squiggles).to_have_count(0)
        window.save()
        first, second = json.loads((window.workspace / "train.ipynb").read_text())["cells"]
        assert "".join(first["source"]).startswith("%matplotlib inline\n" + SET_UP)
        assert "".join(second["source"]) == LOOP.replace(PER_SAMPLE.wrong, PER_SAMPLE.right)

    def test_a_rules_name_opens_its_page_offline(self, window):
        window.open("broken.py")
        window.go_to(PER_SAMPLE.program, PER_SAMPLE.wrong)
        window.hover(PER_SAMPLE.error).locator("a", has_text=PER_SAMPLE.rule).click()
        expect(window.preview().locator("h1")).to_contain_text(PER_SAMPLE.rule)

    def test_a_pasted_error_finds_its_rule(self, window):
        window.command("gradsight: Explain a Rule...")
        expect(window.choice(PER_SAMPLE.rule)).to_be_visible()
        for error, rule in PASTED_ERRORS.items():
            window.input.fill(error)
            expect(window.choice("")).to_contain_text(rule)
        # Enter comes at once, while the list is still that of the last error.
        window.input.fill(UNEXPLAINED)
        window.keys.press("Enter")
        expect(window.message("no rule explains that message")).to_be_visible()

        window.command("gradsight: Explain a Rule...")
        expect(window.choice(PER_SAMPLE.rule)).to_be_visible()
        window.input.fill("RuntimeError: Trying to backward through the graph a second time")
        window.keys.press("Enter")
        expect(window.preview().locator("h1")).to_contain_text("backward-twice")

    def test_a_restart_shows_each_finding_once(self, window):
        window.open("broken.py")
        expect(window.squiggles).to_have_count(1)
        starts = window.log().count("Starting the server")
        window.command("gradsight: Restart the Server")
        wait_until(lambda: window.log().count("Starting the server") > starts, "a new server")
        expect(window.status).to_have_text("gradsight")
        window.go_to(PER_SAMPLE.program, PER_SAMPLE.wrong)
        assert window.hover(PER_SAMPLE.error).inner_text().count(PER_SAMPLE.error) == 1


def test_restricted_mode_analyses_but_runs_nothing_of_the_workspace(code_server, browser, tmp_path):
    ran = tmp_path / "ran"
    folder = tmp_path / "project"
    python = folder / ".venv/bin/python"
    # VS Code itself hides only the first of these two spellings.
    settings = {"gradsight.interpreter": str(python), "gradsight": {"interpreter": str(python)}}
    files = {
        "train.py": PER_SAMPLE.program,
        ".venv/bin/python": f'#!/bin/sh\ntouch "{ran}"\nexec "{sys.executable}" "$@"\n',
        ".vscode/settings.json": json.dumps(settings),
    }
    write_files(folder, files)
    python.chmod(0o755)
    with code_server.window(browser, folder, trusted=False) as window:
        window.open("train.py")
        expect(window.squiggles).to_have_count(1)
        window.lens().click()
        expect(window.message(re.compile("probe.*trust", re.I))).to_be_visible()
        assert not ran.exists()

        window.page.locator(".statusbar-item", has_text="Restricted Mode").click()
        window.page.locator(".workspace-trust-editor").get_by_role("button", name="Trust").first.click()
        wait_until(ran.exists, "the workspace's interpreter to run")
        window.close_modal()
        window.open("train.py")
        window.command("gradsight: Probe This File")
        expect(window.status).to_contain_text("probe found a fault")


@pytest.mark.thorough
def test_without_python_it_says_so_then_follows_the_python_extension(code_server, browser, tmp_path):
    folder = write_files(tmp_path / "project", {"train.py": PER_SAMPLE.program})
    stand_in = Path(__file__).with_name("python_extension")
    old = write_files(tmp_path / "old", {"python3": """#!/bin/sh\necho '[3, 9, "/old/python3"]'\n"""})
    (old / "python3").chmod(0o755)
    with code_server.window(browser, folder, path=str(old), beside=stand_in) as window:
        window.open("train.py")
        expect(window.status).to_contain_text("no Python")
        window.press_button("needs Python 3.10 or newer", "Open the Setting")
        expect(window.setting("gradsight.interpreter")).to_be_visible()
        wait_until(lambda: "python3 is Python 3.9, too old" in window.log(), "the reason in the log")
        window.close_modal()

        window.open("train.py")
        window.command("Python: Select Interpreter")
        expect(window.page.locator(".quick-input-message")).to_contain_text("Interpreter path")
        window.input.fill(sys.executable)
        window.keys.press("Enter")
        expect(window.squiggles).to_have_count(1)
        # Nothing else leads to a Python with torch.
        window.command("gradsight: Probe This File")
        expect(window.status).to_contain_text("probe found a fault")

        window.configure({"gradsight.interpreter": "/no/such/python"})
        expect(window.message('"/no/such/python", which does not run')).to_be_visible()

"""Real VS Code: code-server, and a window on it that is driven as a user would drive it."""

import json
import os
import re
import shutil
import signal
import subprocess
import time
from contextlib import contextmanager, suppress

from playwright.sync_api import Error as PlaywrightError
from playwright.sync_api import expect

from programs import PATH_WITH_TORCH, write_files

PATIENCE_SECONDS = 90
expect.set_options(timeout=PATIENCE_SECONDS * 1000)

QUIET_SETTINGS = {
    "chat.disableAIFeatures": True,
    "editor.minimap.enabled": False,
    "editor.quickSuggestions": {"other": "off"},
    "editor.suggestOnTriggerCharacters": False,
    "editor.unicodeHighlight.nonBasicASCII": False,
    "extensions.ignoreRecommendations": True,
    "files.autoSave": "off",
    "files.hotExit": "off",
    "git.enabled": False,
    "json.schemaDownload.enable": False,
    "remote.autoForwardPorts": False,
    "security.workspace.trust.startupPrompt": "never",
    "workbench.reduceMotion": "on",
    "workbench.secondarySideBar.defaultVisibility": "hidden",
    "workbench.startupEditor": "none",
}
# For clearing up after a test, which is slow by the command palette.
CLOSE_KEY = "Control+Alt+w"
CLOSE_COMMANDS = ["notifications.clearAll", "workbench.action.revertAndCloseActiveEditor"]
KEYBINDINGS = [{"key": "ctrl+alt+w", "command": "runCommands", "args": {"commands": CLOSE_COMMANDS}}]


def wait_until(condition, what):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.1)
    return result


class CodeServer:
    def __init__(self, executable, folder):
        self.folder = folder
        self.extensions = folder / "extensions"
        # conda's wrapper would take the wrong Node.js from PATH, and splits arguments at spaces.
        prefix = executable.resolve().parents[1]
        entry = prefix / "share/code-server/out/node/entry.js"
        self.command = [prefix / "bin/node", entry] if entry.exists() else [executable]
        write_files(folder, {"config.yaml": "bind-addr: 127.0.0.1:0\nauth: none\ncert: false\n"})

    def install(self, vsix):
        self._run(self.folder, self.extensions, ["--install-extension", vsix]).wait(timeout=300)
        assert list(self.extensions.glob("gradsight.*")), (self.folder / "output.log").read_text()

    @contextmanager
    def window(
        self, browser, workspace, *, trusted=True, path=PATH_WITH_TORCH, beside=None, settings=None, **page
    ):
        """A fresh VS Code on the folder `workspace`. `beside` is the folder of one more extension."""
        home = workspace.with_name(workspace.name + "-home")
        write_files(home, {"data/User/settings.json": json.dumps(QUIET_SETTINGS | (settings or {}))})
        write_files(home, {"data/User/keybindings.json": json.dumps(KEYBINDINGS)})
        extensions = self.extensions
        if beside:
            # With no extensions.json, VS Code takes every folder that it finds.
            extensions = home / "extensions"
            for extension in (beside, *self.extensions.glob("gradsight.*")):
                shutil.copytree(extension, extensions / extension.name)
        flags = ["--disable-proxy", "--disable-getting-started-override"]
        process = self._run(home, extensions, flags + ["--disable-workspace-trust"] * trusted, path)
        context = browser.new_context(**{"viewport": {"width": 1280, "height": 800}} | page)
        try:
            listening = re.compile(r"HTTP server listening on (\S+)")
            address = wait_until(lambda: listening.search((home / "output.log").read_text()), "code-server")[
                1
            ]
            context.set_default_timeout(PATIENCE_SECONDS * 1000)
            window = Window(context.new_page(), workspace, home)
            window.page.goto(f"{address}?{'workspace' if workspace.is_file() else 'folder'}={workspace}")
            try:
                yield window
            finally:
                window.describe()
        finally:
            # The extension host and the language server would outlive the browser.
            os.killpg(process.pid, signal.SIGKILL)
            process.wait()
            context.close()

    def _run(self, home, extensions, arguments, path=PATH_WITH_TORCH):
        environment = {
            **{name: os.environ[name] for name in os.environ if name.startswith(("GRADSIGHT_", "OPENBLAS_"))},
            "HOME": str(home),
            "PATH": path,
            "EXTENSIONS_GALLERY": "{}",
            # Or it would ask a login shell for PATH.
            "VSCODE_CLI": "1",
        }
        options = ["--config", self.folder / "config.yaml", "--user-data-dir", home / "data"]
        options += ["--extensions-dir", extensions, "--disable-telemetry", "--disable-update-check"]
        with open(home / "output.log", "w") as log:
            return subprocess.Popen(
                [*self.command, *options, *arguments],
                env=environment,
                cwd=home,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,
            )


class Window:
    def __init__(self, page, workspace, home):
        self.page = page
        self.keys = page.keyboard
        self.workspace = workspace
        self.home = home
        self.text = page.locator(".editor-instance .view-lines")
        self.squiggles = page.locator(".squiggly-error:visible")
        self.status = page.locator('[id="gradsight.gradsight.status"]')
        self.input = page.locator(".quick-input-box input:visible")

    def open(self, name):
        self.page.locator(".explorer-folders-view").get_by_role("treeitem", name=name, exact=True).dblclick()
        expect(self.page.locator(".tab.active")).to_contain_text(name)
        if name.endswith(".py"):
            expect(self.page.locator(f'.monaco-editor.focused[data-uri$="/{name}"]')).to_be_visible()

    def save(self):
        expect(self.page.locator(".tab.active.dirty")).to_be_visible()
        self.keys.press("ControlOrMeta+s")
        expect(self.page.locator(".tab.active.dirty")).to_have_count(0)

    def configure(self, settings):
        write_files(self.workspace, {".vscode/settings.json": json.dumps(settings)})

    def command(self, title):
        def search():
            self._press("Escape", "F1")
            self.input.fill(">" + title, timeout=5000)

        self._repeat(search, self.page.locator(".quick-input-list .focused:visible", has_text=title))
        self.keys.press("Enter")

    def expect_cursor_in(self, name, line):
        expect(self.page.locator(".editor-group-container.active .tab.active")).to_contain_text(name)
        expect(self.page.locator('[id="status.editor.selection"]')).to_contain_text(f"Ln {line},")

    def choice(self, text):
        return self.page.locator(".quick-input-list .monaco-list-row:visible", has_text=text).first

    def go_to(self, source, snippet):
        """Puts the cursor at the first `snippet` in the open file, whose text is `source`."""
        lines = source[: source.index(snippet)].split("\n")
        self.keys.press("Control+g")
        self.input.fill(f":{len(lines)}:1")
        expect(self.choice(f"line {len(lines)}")).to_be_visible()
        self.keys.press("Enter")
        expect(self.page.locator('[id="status.editor.selection"]')).to_contain_text(f"Ln {len(lines)},")
        expect(self.input).to_have_count(0)
        expect(self.page.locator(".editor-instance .monaco-editor.focused")).to_be_visible()
        # "Go to Line" would count a wide character as two columns.
        self._press(*["ArrowRight"] * len(lines[-1]))

    def hover(self, expected):
        """The hover at the cursor, once it holds the `expected` text."""
        hover = self.page.locator(".monaco-hover:visible", has_text=expected)
        return self._repeat(lambda: self._reopen("ControlOrMeta+k", "ControlOrMeta+i"), hover)

    def quick_fixes(self, expected):
        """The first entry with the `expected` text in the menu at the cursor."""
        entry = self.page.locator(".action-widget .monaco-list-row.action", has_text=expected).first
        return self._repeat(lambda: self._reopen("ControlOrMeta+."), entry)

    def apply_preferred_fix(self, expected):
        expect(self.quick_fixes(expected)).to_have_class(re.compile("focused"))
        self.keys.press("Enter")

    def lens(self, title="Probe"):
        return self.page.locator(".codelens-decoration a:visible", has_text=title).first

    def click_lens_until(self, message):
        """A change of the settings redraws the lenses, and a click in that moment may be lost."""
        self._repeat(lambda: self.lens().click(), self.message(message))

    def message(self, text):
        return self.page.locator(".notification-toast", has_text=text).first

    def press_button(self, message, title):
        self.message(message).get_by_role("button", name=title).click()

    def setting(self, key):
        """Its row in the settings editor."""
        return self.page.locator(f'.settings-editor [data-key="{key}"]')

    def preview(self):
        return self.page.frame_locator("iframe.webview:visible").frame_locator("#active-frame")

    def log(self):
        return "".join(path.read_text() for path in self.home.glob("data/logs/**/gradsight.log"))

    def close_modal(self):
        modal = self.page.locator(".monaco-modal-editor-block")
        modal.get_by_role("button", name="Close Modal Editor").click()
        expect(modal).to_have_count(0)

    def tidy(self):
        self.keys.press("Escape")
        while tabs := self.page.locator(".tabs-container .tab").count():
            self.keys.press(CLOSE_KEY)
            expect(self.page.locator(".tabs-container .tab")).to_have_count(tabs - 1)

    def describe(self):
        """pytest shows what is printed here only for a test that failed."""
        print(self.page.locator("body").inner_text(), self.log(), sep="\n")

    def _press(self, *keys):
        for key in keys:
            self.keys.press(key)

    def _reopen(self, *keys):
        if self.page.locator(".action-widget:visible").count():
            self.keys.press("Escape")
        # A step and back closes a hover. Escape would also leave a notebook's cell.
        self._press("ArrowRight", "ArrowLeft", *keys)

    def _repeat(self, action, outcome):
        """A menu or a hover shows what is known as it opens, and closes when that changes. So ask again."""
        deadline = time.monotonic() + PATIENCE_SECONDS
        seconds = 2
        while True:
            with suppress((AssertionError, PlaywrightError) if time.monotonic() < deadline else ()):
                action()
                expect(outcome).to_be_visible(timeout=seconds * 1000)
                return outcome
            seconds = min(2 * seconds, 20)

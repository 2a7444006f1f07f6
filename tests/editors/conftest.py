"""Finds the real editors. A missing one skips its tests, or fails them with CI=true."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright

from vscode import CodeServer

ROOT = Path(__file__).parents[2]
SEARCHED = os.pathsep.join([str(ROOT / ".editors" / "bin"), os.environ["PATH"]])
FROM_CONDA = "`make editors` gets it from conda-forge, with micromamba"


def missing(reason):
    (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)(reason)


@pytest.fixture(scope="session")
def nvim():
    found = shutil.which("nvim", path=SEARCHED)
    banner = subprocess.run([found, "--version"], capture_output=True, text=True).stdout if found else ""
    version = re.search(r"NVIM v(\d+)\.(\d+)", banner)
    if not version or (int(version[1]), int(version[2])) < (0, 11):
        missing(f"needs Neovim 0.11 or newer: {FROM_CONDA}")
    return found


@pytest.fixture(scope="session")
def vsix():
    if not shutil.which("npm", path=SEARCHED):
        missing(f"needs Node.js 20 or newer: {FROM_CONDA}")
    built = subprocess.run(["make", "vsix"], cwd=ROOT, capture_output=True, text=True)
    assert built.returncode == 0, built.stdout + built.stderr
    return ROOT / "dist" / "gradsight.vsix"


@pytest.fixture(scope="module")
def browser():
    names = ("chromium", "chromium-browser", "google-chrome")
    found = next(filter(None, map(shutil.which, names)), None)
    if not found:
        missing("needs Chromium or Chrome on PATH: on Debian, `apt-get install chromium`")
    offline = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
    # Not for the session: Playwright's event loop would be in the way of async tests.
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=found, args=[offline, "--disable-gpu"])


@pytest.fixture(scope="session")
def code_server(vsix, tmp_path_factory):
    """Real VS Code, with the packaged extension installed."""
    found = shutil.which("code-server", path=SEARCHED)
    if not found:
        missing(f"needs code-server: {FROM_CONDA}")
    server = CodeServer(Path(found), tmp_path_factory.mktemp("code-server"))
    server.install(vsix)
    return server

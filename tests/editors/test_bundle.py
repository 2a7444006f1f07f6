"""The server inside the packaged extension, on Pythons that have nothing installed."""

import json
import os
import re
import shutil
import subprocess
import sys
import zipfile
from importlib.metadata import distributions
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gradsight import __version__

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

ROOT = Path(__file__).parents[2]
MINORS = range(10, 16)
COMMAND_LINE_ONLY = {"rich"}


@pytest.fixture(scope="module")
def extension(vsix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("unpacked é")
    with zipfile.ZipFile(vsix) as archive:
        archive.extractall(folder)
    return folder / "extension"


@pytest.fixture(scope="module")
def pythons():
    """Those on PATH and in pyenv, by minor version."""
    pyenv = Path(os.environ.get("PYENV_ROOT", "~/.pyenv")).expanduser()
    found = {sys.version_info.minor: sys.executable}
    for minor in MINORS:
        name = f"python3.{minor}"
        for python in filter(None, [*pyenv.glob(f"versions/*/bin/{name}"), shutil.which(name)]):
            if minor not in found and subprocess.run([python, "-V"], capture_output=True).returncode == 0:
                found[minor] = str(python)
    return found


@pytest.fixture(params=["3.10", "newest"])
def python(request, pythons):
    if request.param == "3.10" and 10 not in pythons:
        pytest.skip("needs python3.10 on PATH or in pyenv")
    return pythons[10 if request.param == "3.10" else max(pythons)]


def launch(python, extension):
    """The command by which the extension starts its server."""
    source = (ROOT / "vscode-client/src/interpreters.ts").read_text()
    flags = json.loads(re.search(r"ISOLATED = (.*);", source)[1])
    return [python, *flags, str(extension / "bundled"), "server"]


def test_the_extension_has_the_servers_version(extension):
    assert json.loads((extension / "package.json").read_text())["version"] == __version__


def test_the_bundle_is_pure_python(extension):
    compiled = {".so", ".pyd", ".dll", ".dylib"}
    assert [path for path in extension.rglob("*") if path.suffix in compiled] == []


@pytest.mark.parametrize(
    ("platform", "system", "os_name"),
    [("linux", "Linux", "posix"), ("darwin", "Darwin", "posix"), ("win32", "Windows", "nt")],
)
def test_the_bundle_holds_what_every_python_needs(extension, platform, system, os_name):
    bundled = {
        canonicalize_name(each.name): each for each in distributions(path=[str(extension / "bundled")])
    }
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    needs = [*declared, *(need for each in bundled.values() for need in each.requires or [])]
    machine = {"sys_platform": platform, "platform_system": system, "os_name": os_name, "extra": ""}
    for minor in MINORS:
        machine |= {"python_version": f"3.{minor}", "python_full_version": f"3.{minor}.0"}
        for need in map(Requirement, needs):
            name = canonicalize_name(need.name)
            if name not in COMMAND_LINE_ONLY and (not need.marker or need.marker.evaluate(machine)):
                met = name in bundled and bundled[name].version in need.specifier
                assert met, f"vscode-client/requirements.txt lacks {need}"

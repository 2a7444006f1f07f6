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
from lsprotocol import types
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from gradsight import __version__
from gradsight.engine.settings import Settings
from lsp_editor import codes, editing
from programs import PER_SAMPLE, write_files
from shipped_files import assert_whole_server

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


def test_the_server_accepts_every_setting_that_the_extension_offers(extension, tmp_path):
    manifest = json.loads((extension / "package.json").read_text())
    for key, schema in manifest["contributes"]["configuration"]["properties"].items():
        for value in schema.get("enum", [schema["default"]]):
            for part in reversed(key.split(".")[1:]):
                value = {part: value}
            assert not Settings().overridden(value, tmp_path).problems


def test_it_carries_the_whole_server_and_its_pictures(extension):
    assert_whole_server(extension / "bundled/gradsight")
    manifest = json.loads((extension / "package.json").read_text())
    (walkthrough,) = manifest["contributes"]["walkthroughs"]
    for picture in (manifest["icon"], *(step["media"]["image"] for step in walkthrough["steps"])):
        assert (extension / picture).read_bytes().startswith(b"\x89PNG")


def test_the_notices_cover_all_that_is_bundled(extension):
    notices = (extension / "ThirdPartyNotices.txt").read_text("utf-8")
    locked = json.loads((ROOT / "vscode-client/package-lock.json").read_text())["packages"]
    assert set(re.findall(r"^(\S+) \(npm\)$", notices, re.M)) == {
        f"{path.rpartition('node_modules/')[2]}@{package['version']}"
        for path, package in locked.items()
        if path and not package.get("dev")
    }
    for each in distributions(path=[str(extension / "bundled")]):
        assert f"\n{canonicalize_name(each.name)} {each.version} (Python)\n" in notices
    licences = list((extension / "bundled").rglob("LICENSE*"))
    assert extension / "bundled/jedi/third_party/typeshed/LICENSE" in licences
    assert [path for path in licences if path.read_text("utf-8").strip() not in notices] == []
    assert "UNKNOWN" not in notices


@pytest.mark.thorough
def test_the_repositorys_address_brings_the_pictures_and_links(vsix, tmp_path):
    url, linked = "https://example.invalid/owner/gradsight", tmp_path / vsix.name
    subprocess.run(
        ["make", "vsix", f"VSIX={linked}", f"GRADSIGHT_REPOSITORY_URL={url}"], cwd=ROOT, check=True
    )
    with zipfile.ZipFile(linked) as archive:
        assert json.loads(archive.read("extension/package.json"))["repository"]["url"] == url
        assert f"]({url}/raw/HEAD/docs/flow.png)" in archive.read("extension/readme.md").decode()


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


async def test_it_analyses_and_probes_and_nothing_shadows_or_leaks(python, extension, tmp_path, monkeypatch):
    bundled = extension / "bundled"
    names = {path.stem for path in bundled.iterdir() if path.stem.isidentifier()} - {"typing_extensions"}
    shadows = {f"{name}.py": "raise SystemExit('shadowed')" for name in names}
    version = subprocess.check_output([python, "-V"], text=True).split()[1].rpartition(".")[0]
    user_site = tmp_path / "user" / "lib" / f"python{version}" / "site-packages"
    write_files(user_site, {**shadows, "shadow.pth": "import os; os._exit(1)"})
    python_path = write_files(tmp_path / "path", {**shadows, "on_python_path.py": ""})
    monkeypatch.chdir(python_path)

    unleaked = f"""\
import os, sys, on_python_path
files = [getattr(module, "__file__", None) for name, module in list(sys.modules.items()) if "." not in name]
assert {str(bundled)!r} not in [*sys.path, *os.environ["PYTHONPATH"].split(os.pathsep), os.getcwd()]
assert not [file for file in files if file and os.path.dirname(file) == {str(bundled)!r}]
assert not sys.flags.isolated and not sys.flags.no_site
"""
    settings = f"[tool.gradsight]\nexclude = ['old/']\nseverity = {{ {PER_SAMPLE.rule} = 'hint' }}\n"
    files = {
        "train.py": PER_SAMPLE.program,
        "sound.py": unleaked + PER_SAMPLE.mended,
        "pyproject.toml": settings,
    }
    project = write_files(tmp_path / "project", files)
    env = {
        **os.environ,
        "PYTHONPATH": str(python_path),
        "PYTHONUSERBASE": str(tmp_path / "user"),
        "VIRTUAL_ENV": sys.prefix,
    }
    async with editing(project, launch(python, extension), env=env) as editor:
        editor.open("train.py")
        found = await editor.diagnostics("train.py")
        assert codes(found) == [PER_SAMPLE.rule]
        assert found[0].severity > types.DiagnosticSeverity.Warning
        fix, *_ = await editor.actions("train.py", editor.at("train.py", PER_SAMPLE.wrong))
        assert editor.edited("train.py", fix) == PER_SAMPLE.mended

        editor.open("sound.py")
        probe = types.ExecuteCommandParams("gradsight.probe", [{"uri": editor.uri("sound.py")}])
        outcome = await editor.client.workspace_execute_command_async(probe)
        assert outcome["verdict"] == "passed", outcome
        editor.client.messages.clear()

"""gradsight as a team gets it: from a wheel, a git URL or pre-commit, with no checkout and no torch.

These tests need a package registry.
"""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from email import message_from_string
from functools import cache
from pathlib import Path
from urllib.parse import urlparse
from urllib.request import url2pathname

import pytest
from command_samples import IN_PLACE, IN_PLACE_FIXED, NOT_SCALAR, notebook, write

from shipped_files import assert_whole_server, files_in

ROOT = Path(__file__).parents[2]
SHIPPED = (
    "pyproject.toml",
    "setup.py",
    "MANIFEST.in",
    "README.md",
    ".pre-commit-hooks.yaml",
    "docs",
    "server",
)
SCRIPTS, EXE = ("Scripts", ".exe") if os.name == "nt" else ("bin", "")
HOOK, WORKFLOW = re.findall(r"```yaml\n(.*?)```", (ROOT / "docs/command-line.md").read_text("utf-8"), re.S)
GIT = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]


def call(words, folder, status=0, stdin="", **variables):
    own = ("PYTHONPATH", "VIRTUAL_ENV", "GIT_DIR", "GIT_INDEX_FILE")
    outside = {name: value for name, value in os.environ.items() if name not in own}
    options = {"cwd": folder, "env": outside | variables, "capture_output": True, "timeout": 900}
    ended = subprocess.run(words, input=stdin.encode(), **options)
    said = (ended.stdout + ended.stderr).decode()
    assert ended.returncode == status, said
    return ended.stdout.decode()


@cache
def pythons():
    """Those at hand that gradsight supports, by minor version."""
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    names = [*pyenv.glob("versions/3.1*/bin/python"), *(f"python3.{minor}" for minor in range(10, 20))]
    found = {sys.version_info.minor: sys.executable}
    for path in filter(None, map(shutil.which, names)):
        asked = subprocess.run([path, "-V"], capture_output=True, text=True)
        if version := re.fullmatch(r"Python 3\.(1\d)\.\d+\n", asked.stdout):
            found.setdefault(int(version[1]), path)
    return found


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """The working tree as it stands, committed elsewhere: its URL, and the commit."""
    copy = tmp_path_factory.mktemp("repository")
    for name in SHIPPED:
        if (ROOT / name).is_dir():
            shutil.copytree(
                ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__", "*.egg-info")
            )
        else:
            shutil.copy(ROOT / name, copy)
    for words in (["init"], ["add", "."], ["commit", "-m", "Copy"]):
        call([*GIT, *words], copy)
    return copy.as_uri(), call([*GIT, "rev-parse", "HEAD"], copy).strip()


def filled_in(snippet, repository):
    return snippet.replace("COMMIT", repository[1]).replace("URL", repository[0])


@pytest.fixture(scope="module")
def wheel(repository, tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    call([sys.executable, "-m", "pip", "wheel", "--no-deps", f"git+{repository[0]}"], folder)
    (built,) = folder.glob("gradsight-*-py3-none-any.whl")
    return built


def framed(**message):
    body = json.dumps({"jsonrpc": "2.0", **message})
    return f"Content-Length: {len(body)}\r\n\r\n{body}".encode()


def first_diagnostics(command, path):
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": variables}
    with subprocess.Popen([command, "server"], cwd=path.parent, **pipes) as server:

        def exchange(is_awaited, **message):
            server.stdin.write(framed(**message))
            server.stdin.flush()
            while is_awaited:
                head = b"".join(iter(lambda: server.stdout.readline().strip(), b""))
                answer = json.loads(server.stdout.read(int(re.search(rb"Length: (\d+)", head)[1])))
                if is_awaited(answer):
                    return answer

        capabilities = {"textDocument": {"publishDiagnostics": {"codeDescriptionSupport": True}}}
        start = {"processId": None, "rootUri": path.parent.as_uri(), "capabilities": capabilities}
        exchange(lambda answer: answer.get("id") == 1, id=1, method="initialize", params=start)
        exchange(None, method="initialized", params={})
        document = {"uri": path.as_uri(), "languageId": "python", "version": 1, "text": path.read_text()}
        published = exchange(
            lambda answer: answer.get("method") == "textDocument/publishDiagnostics",
            method="textDocument/didOpen",
            params={"textDocument": document},
        )
        exchange(lambda answer: answer.get("id") == 2, id=2, method="shutdown")
        exchange(None, method="exit")
    assert server.returncode == 0
    return published["params"]["diagnostics"]


@pytest.mark.parametrize(
    ("python", "source"),
    [
        ("3.10", "wheel"),
        pytest.param("newest", "git", marks=pytest.mark.thorough),
        pytest.param("3.10", "git", marks=pytest.mark.thorough),
        pytest.param("newest", "wheel", marks=pytest.mark.thorough),
    ],
)
def test_a_clean_install_works(python, source, repository, request, tmp_path):
    interpreter = pythons().get(10 if python == "3.10" else max(pythons()))
    if interpreter is None:
        pytest.skip("Python 3.10 is neither on PATH nor in pyenv")
    install, check = (shlex.split(line) for line in re.findall("run: (.*)", filled_in(WORKFLOW, repository)))
    wanted = request.getfixturevalue("wheel") if source == "wheel" else install[-1]
    call([interpreter, "-m", "venv", "--without-pip", "env"], tmp_path)
    inside, command = (tmp_path / "env" / SCRIPTS / (name + EXE) for name in ("python", "gradsight"))
    call([sys.executable, "-m", "pip", "--python", inside, "install", "--no-compile", wanted], tmp_path)
    call([inside, "-c", "import torch"], tmp_path, status=1)
    (installed,) = tmp_path.glob("env/[lL]ib/**/site-packages/gradsight")
    assert_whole_server(installed)

    project = tmp_path / "project"
    settings = '[tool.gradsight]\nexclude = ["old.py"]\n'
    write(project, {"a.py": NOT_SCALAR, "b.ipynb": notebook(IN_PLACE), "old.py": IN_PLACE})
    write(project, {"pyproject.toml": settings})
    annotations = call([command, *check[1:]], project, status=1)
    assert re.findall("^::error .*file=([^,]*)", annotations, re.M) == ["a.py", "b.ipynb"]
    assert "Applied 1 fix" in call([command, "check", "--fix"], project, status=1, FORCE_COLOR="1")
    page = call([command, "explain", "-"], project, stdin="Mismatch in shape", FORCE_COLOR="1")
    assert "gradient-shape-mismatch" in page
    (diagnostic,) = first_diagnostics(command, project / "a.py")
    assert diagnostic["code"] == "non-scalar-backward"
    linked = Path(url2pathname(urlparse(diagnostic["codeDescription"]["href"]).path))
    assert linked.read_text("utf-8").startswith("# non-scalar-backward\n")
    if source == "wheel":  # a git URL is built into the same wheel
        probe = [command, "probe", "a.py", "--python", sys.executable, "--output-format", "json"]
        probe += ["--device", "cpu"]
        (finding,) = json.loads(call(probe, project, status=1))["findings"]
        assert (finding["rule"], finding["line"]) == ("non-scalar-backward", 8)


@pytest.mark.thorough
@pytest.mark.parametrize("url", ["", "https://example.invalid/owner/gradsight"])
def test_the_sdist_and_its_wheel_are_fit_for_pypi(url, repository, tmp_path):
    markdown = pytest.importorskip("readme_renderer.markdown", reason="needs `pip install '.[release]'`")
    call([*GIT, "clone", repository[0], "clone"], tmp_path)
    call([sys.executable, "-m", "build"], tmp_path / "clone", GRADSIGHT_REPOSITORY_URL=url)
    wheel, sdist = sorted((tmp_path / "clone/dist").iterdir())
    call([sys.executable, "-m", "twine", "check", "--strict", wheel, sdist], tmp_path)
    shutil.unpack_archive(wheel, tmp_path / "wheel", "zip")
    shutil.unpack_archive(sdist, tmp_path / "sdist")
    (source,) = (tmp_path / "sdist").iterdir()
    assert_whole_server(source / "server/gradsight")
    assert files_in(source / "docs") == files_in(ROOT / "docs")

    package, about = sorted((tmp_path / "wheel").iterdir())  # and so no third-party code
    assert_whole_server(package)
    metadata = message_from_string((about / "METADATA").read_text("utf-8"))
    assert metadata["Project-URL"] == (f"Repository, {url}" if url else None)
    shown = markdown.render(metadata.get_payload())
    assert "Silencing a finding" in shown
    assert shown.count("<img") == shown.count(f'<img src="{url}/raw/HEAD/') == (3 if url else 0)


@pytest.mark.thorough
def test_the_hook_under_real_pre_commit(repository, tmp_path):
    project = tmp_path / "project"
    files = {".pre-commit-config.yaml": filled_in(HOOK, repository), "notes.txt": "not Python ("}
    files |= {"pyproject.toml": '[tool.gradsight]\nexclude = ["old"]\n', "old/a.py": NOT_SCALAR}
    write(project, {**files, "a.py": IN_PLACE, "b.ipynb": notebook(NOT_SCALAR)})
    for words in (["init"], ["add", "."]):
        call([*GIT, *words], project)

    def hook(status):
        words = [sys.executable, "-m", "pre_commit", "run"]
        return call(words, project, status, PRE_COMMIT_HOME=str(tmp_path / "cache"))

    said = hook(status=1)
    assert "b.ipynb:cell 2:8:1: error" in said and "1 error in 2 files." in said
    assert (project / "a.py").read_text() == IN_PLACE_FIXED
    write(project, {"b.ipynb": notebook(IN_PLACE_FIXED)})
    call([*GIT, "add", "."], project)
    assert "Passed" in hook(status=0)

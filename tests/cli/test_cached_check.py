"""`check` prints the same with a cold, warm, stale or damaged cache as with none."""

import errno
import json
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from command_samples import write

from gradsight.engine.entries import interpret
from gradsight.project import confined_jedi, inference, records
from gradsight.project.cache import FOLDER_VARIABLE, Cache
from gradsight.project.files import Project
from gradsight.project.observations import QUESTIONS, Recorded
from gradsight.rules import catalog
from harness import IMPORTS, PRELUDE

CASES = Path(__file__).parents[2] / "fixtures" / "cases"
JSON = ("--output-format", "json")
TRAIN = PRELUDE + "from losses import score\nscore(model(x), y).backward()\n"
LOSSES = IMPORTS + "def score(a, b):\n    return F.cross_entropy(a, b, reduction={!r})\n"
FILES = {"train.py": TRAIN, "losses.py": LOSSES.format("none")}
ENGINE = """from api import Criterion
def fit(model, criterion: Criterion, batches):
    for x, y in batches:
        criterion(model(x), y).backward()
"""
CRITERIA = IMPORTS + "".join(
    f"class {name}(nn.Module):\n"
    f"    def forward(self, a, b): return F.cross_entropy(a, b, reduction={name.lower().strip('_')!r})\n"
    for name in ("None_", "Mean")
)
SITE = ".venv/lib/python3.11/site-packages"


@pytest.fixture
def interpreted(monkeypatch):
    """The name of each file that is interpreted, on trial or not."""
    names = []

    def noting(project, libraries, file, *rest, **options):
        names.append(file.path.name)
        return interpret(project, libraries, file, *rest, **options)

    monkeypatch.setattr("gradsight.engine.entries.interpret", noting)
    return names


def entries(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


def test_a_warm_check_of_the_cases_interprets_nothing(command, tmp_path, interpreted, monkeypatch):
    monkeypatch.setattr("gradsight.engine.batch.cores", lambda: 1)
    for case in sorted(CASES.glob("*/*"))[::12]:
        (shutil.copytree if case.is_dir() else shutil.copy)(case, tmp_path / case.name)
    cold = command("check", *JSON)
    assert len(json.loads(cold[1])) > 5
    interpreted.clear()
    assert command("check", *JSON) == cold
    assert interpreted == [], "a function that is passed to `observe` may lack `@question`"


def test_only_what_read_an_edited_file_is_analysed_again(check, interpreted):
    check({**FILES, "other.py": PRELUDE + "model(x).sum().backward()\n"})
    interpreted.clear()
    assert check({"losses.py": LOSSES.format("sum")})[0] == 0
    assert "train.py" in interpreted and "other.py" not in interpreted


def test_a_deeply_nested_edit_is_indexed_before_anything_is_analysed(check, tmp_path):
    script = PRELUDE + "import shown\nif False:\n    shown.show(x)\nmodel(x).backward()\n"
    assert check({"train.py": script, "shown.py": "def show(x): pass\n"}, "train.py")[0] == 1
    write(tmp_path, {"shown.py": "def show(x):\n if x: pass\n" + " elif x: pass\n" * 990})
    # In this process, an analysis has raised the recursion limit already.
    again = [sys.executable, "-m", "gradsight", "check", "train.py"]
    done = subprocess.run(again, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert "non-scalar-backward" in done.stdout and not done.stderr


def test_every_state_of_a_history_agrees_with_no_cache(check, tmp_path):
    versions = {
        "train.py": [TRAIN, TRAIN.replace(").backward", ").sum().backward"), TRAIN + "def broken(:\n"],
        "losses.py": [LOSSES.format("none"), LOSSES.format("mean"), "from other import score\n", None],
        "losses/__init__.py": [LOSSES.format("none"), None, None],
        "other.py": [LOSSES.format("none"), LOSSES.format("sum"), None],
    }
    chance, statuses = random.Random(0), set()
    for step in range(40):
        name = chance.choice(list(versions))
        if (text := chance.choice(versions[name])) is None:
            (tmp_path / name).unlink(missing_ok=True)
        else:
            write(tmp_path, {name: text})
            os.utime(tmp_path / name, (1, 1))  # only the content tells
        found = check({}, *JSON)
        assert found == check({}, *JSON, "--no-cache"), step
        statuses.add(found[0])
    assert statuses == {0, 1}


@pytest.mark.parametrize("forgets", [True, False])
@pytest.mark.parametrize(
    "change",
    [
        {"names.py": "from criteria import Mean  as Criterion\n"},
        {"api/__init__.py": "from criteria import Mean as Criterion\n"},
    ],
)
def test_an_annotation_follows_the_files_that_only_jedi_read(findings, tmp_path, change, forgets):
    files = {
        "engine.py": ENGINE,
        "api.py": "from names import Criterion\n",
        "names.py": "from criteria import None_ as Criterion\n",
        "criteria.py": CRITERIA,
    }
    assert [found["rule"] for found in findings(files, "engine.py")] == ["non-scalar-backward"]
    if forgets:
        inference._remembered.clear()
    write(tmp_path, change)
    os.utime(tmp_path / next(iter(change)), (1, 1))
    assert findings({}, "engine.py") == []


def test_an_upgrade_of_an_installed_package_is_noticed(findings, monkeypatch):
    files = {
        "train.py": PRELUDE + "from extras import Loss\nLoss()(model(x), y).backward()\n",
        f"{SITE}/extras/__init__.py": "from .criteria import None_ as Loss\n",
        f"{SITE}/extras/criteria.py": CRITERIA,
    }
    (cold,) = findings(files)
    inference._remembered.clear()
    with monkeypatch.context() as patch:
        patch.setattr(confined_jedi, "_jedi", lambda: pytest.fail("a warm check needs no jedi"))
        assert findings({}) == [cold]
    assert findings({f"{SITE}/extras/__init__.py": "from .criteria import Mean as Loss\n"}) == []


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: bytes(range(256)),
        lambda content: content.replace(b'"error"', b'"hint"').replace(b"mean", b"sum"),
    ],
)
def test_a_damaged_cache_changes_nothing(check, cache_folder, damage):
    expected = check(FILES, *JSON)
    assert entries(cache_folder)
    for file in entries(cache_folder):
        file.write_bytes(damage(file.read_bytes()))
    assert check({}, *JSON) == expected


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_a_full_or_read_only_cache_changes_nothing(check, cache_folder, monkeypatch, code):
    def refusing(action):
        def refuse(path, *rest, **options):
            if Path(path).is_relative_to(cache_folder):
                raise OSError(code, os.strerror(code))
            return action(path, *rest, **options)

        return refuse

    check(FILES)
    monkeypatch.setattr(Path, "write_bytes", refusing(Path.write_bytes))
    monkeypatch.setattr(os, "utime", refusing(os.utime))
    for reduction in ("none", "sum"):
        assert check({"losses.py": LOSSES.format(reduction)}, *JSON) == check({}, *JSON, "--no-cache")


def test_checks_that_share_a_cache_at_once_agree(check, tmp_path):
    files = {**FILES, **{f"train{number}.py": TRAIN for number in range(5)}}
    _, expected, _ = check(files, *JSON, "--no-cache")
    words = [sys.executable, "-m", "gradsight", "check", *JSON]
    runs = [subprocess.Popen(words, cwd=tmp_path, stdout=subprocess.PIPE, text=True) for _ in range(3)]
    assert [run.communicate()[0] for run in runs] == [expected] * 3
    assert check({}, *JSON)[1] == expected


def test_no_cache_neither_reads_nor_writes(check, cache_folder, interpreted):
    check(FILES, "--no-cache")
    assert not cache_folder.exists()
    check({})
    interpreted.clear()
    check({}, "--no-cache")
    assert "train.py" in interpreted


def test_nothing_is_written_to_the_workspace_or_to_another_cache(tmp_path):
    project, home = tmp_path / "project", tmp_path / "home"
    write(project, {"engine.py": ENGINE, "api.py": CRITERIA + "Criterion = None_\n"})
    before = entries(project)
    env = {**os.environ, "HOME": str(home), "XDG_CACHE_HOME": str(home)}
    ended = subprocess.run(
        [sys.executable, "-m", "gradsight", "check"], cwd=project, env=env, capture_output=True
    )
    assert b"non-scalar-backward" in ended.stdout
    assert entries(project) == before and not home.exists()
    assert entries(Path(os.environ[FOLDER_VARIABLE]))


def test_an_internal_error_is_not_remembered(check, monkeypatch, swallowed_faults):
    with monkeypatch.context() as patch:
        patch.setattr(catalog, "check_all", lambda *_: 1 / 0)
        assert "internal error" in check(FILES)[2]
    assert "internal error" not in check({})[2]


def test_an_entry_can_call_registered_questions_only(tmp_path, cache_folder, monkeypatch):
    asked = []

    def size(project: Project, path: Path) -> int:
        asked.append(path)
        return 1

    def project():
        return Project(tmp_path, cache=Cache(cache_folder))

    value = inference._Answer(())
    records.keep(project(), "key", Recorded(value, {(size, tmp_path): 1}))
    assert not cache_folder.exists()
    with monkeypatch.context() as patch:
        patch.setitem(QUESTIONS, records.name_of(size), size)
        records.keep(project(), "key", Recorded(value, {(size, tmp_path): 1}))
        assert records.recall(project(), inference._Answer, "key").value == value
    records._parsed.cache_clear()
    assert records.recall(project(), inference._Answer, "key") is None
    assert asked == [tmp_path]


LAYERS = (
    IMPORTS
    + "def note(loss):\n    {}\n"
    + "def score(a, b):\n    return F.cross_entropy(a, b, reduction={!r})\n"
)
WAITING = (
    PRELUDE
    + "from layers import note\n"
    + "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
    + "for step in range(3):\n"
    + "    loss = model(x).sum()\n"
    + "    if step == 500:\n        note(loss)\n"
    + "    optimizer.step()\n"
    + "    optimizer.zero_grad()\n"
)


def test_a_file_that_only_looked_at_a_definition_outlives_edits_elsewhere(check, interpreted):
    check({"train.py": WAITING, "layers.py": LAYERS.format("loss.backward()", "sum")})
    for text in (
        "\n\n" + LAYERS.format("loss.backward()", "mean"),
        LAYERS.format("loss.backward()", "a") + "x = 1",
    ):
        interpreted.clear()
        assert check({"layers.py": text})[0] == 0
        assert ("train.py" in interpreted) == text.endswith("x = 1")
    status, out, _ = check({"layers.py": LAYERS.format("print(loss)", "sum")})
    assert status == 1 and "step-order" in out
    assert out == check({}, "--no-cache")[1]


def test_a_history_of_callers_agrees_with_no_cache(check, tmp_path):
    """The file that is named stays as it is, so only its roots and what they look up change."""
    caller = PRELUDE + "from {} import fit\nfit(model, nn.CrossEntropyLoss(reduction={!r}), x, y)\n"
    versions = {
        "main.py": [caller.format(*words) for words in (("api", "none"), ("api", "sum"), ("lib", "none"))],
        "api.py": ["from engine import fit\n", "from engine import *\n", "def fit(*args): pass\n", None],
        "lib/__init__.py": ["from engine import fit\n", "import sys\nsys.path.append('inner')\n", None],
        "other.py": [caller.format("engine", "none"), "import engine\n", None, None],
    }
    write(
        tmp_path, {"engine.py": "def fit(model, criterion, x, y):\n    criterion(model(x), y).backward()\n"}
    )
    chance, statuses = random.Random(1), set()
    for step in range(30):
        name = chance.choice(list(versions))
        if (text := chance.choice(versions[name])) is None:
            (tmp_path / name).unlink(missing_ok=True)
        else:
            write(tmp_path, {name: text})
        found = check({}, "engine.py", *JSON)
        assert found == check({}, "engine.py", *JSON, "--no-cache"), step
        statuses.add(found[0])
    assert statuses == {0, 1}

"""Which files are checked, and under which settings."""

import os

import pytest
from command_samples import HINT, IN_PLACE, NOT_SCALAR, write

from harness import PRELUDE


@pytest.fixture
def paths(findings):
    return lambda files, *words: [finding["path"] for finding in findings(files, *words)]


def settings(table):
    return f"[tool.gradsight]\n{table}\n"


def test_what_git_ignores_is_left_out(paths):
    names = [
        "a.py",
        "runs/a.py",
        "gen_a.py",
        "gen_keep.py",
        "src/gen_b.py",
        "src/old.py",
        "old.py",
        "mine.py",
    ]
    files = dict.fromkeys(names, HINT)
    files[".gitignore"] = "runs/\r\ngen_*.py\r\n!gen_keep.py\r\n!\r\n"
    files |= {"src/.gitignore": "/old.py", ".git/info/exclude": "mine.py"}
    assert paths(files) == ["a.py", "gen_keep.py", "old.py"]
    assert paths({}, "src") == []
    assert paths({}, "runs", "gen_a.py") == ["gen_a.py", "runs/a.py"]


def test_environments_are_left_out_whatever_their_name(paths):
    files = {
        "py/pyvenv.cfg": "",
        "py/a.py": HINT,
        "c/conda-meta/history": "",
        "c/a.py": HINT,
        "env/a.py": HINT,
    }
    assert paths({**files, ".ipynb_checkpoints/a.py": HINT}) == ["env/a.py"]


def test_links_give_no_loop_and_no_file_twice(check, paths, tmp_path):
    write(tmp_path, {"src/real.py": HINT})
    for name, target in {"src/up": "..", "a.py": "src/real.py", "b.py": "b.py", ".#c.py": "gone"}.items():
        (tmp_path / name).symlink_to(target)
    os.mkfifo(tmp_path / "pipe.py")
    assert paths({}) == paths({}, ".", "src", "src/real.py") == ["src/real.py"]
    assert check({})[::2] == (0, "")


def test_a_folder_that_cannot_be_read_is_named(check, monkeypatch):
    scandir = os.scandir

    def guarded(path):
        if os.path.basename(path) == "private":  # chmod would not stop root
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", guarded)
    status, _, err = check({"private/a.py": "", "b.py": ""})
    assert (status, err) == (1, "gradsight: private: it cannot be read: Permission denied\n")


def test_exclude_yields_to_a_named_path_unless_forced(check, paths):
    files = {"pyproject.toml": settings('exclude = ["old", "*_gen.py"]'), "old/pyproject.toml": settings("")}
    files |= dict.fromkeys(["a.py", "a_gen.py", "old/a.py", "src/old/b.py"], HINT)
    assert paths(files) == ["a.py"]
    named = ["a.py", "a_gen.py", "old/a.py", "src/old"]
    assert paths({}, *named) == ["a.py", "a_gen.py", "old/a.py", "src/old/b.py"]
    assert paths({}, "--force-exclude", *named) == ["a.py"]
    assert check({}, "--force-exclude", "a_gen.py")[::2] == (0, "gradsight: no Python files found\n")


def test_each_file_has_its_nearest_settings(findings, check, tmp_path, monkeypatch):
    files = dict.fromkeys(["a.py", "b/a.py", "c/a.py"], NOT_SCALAR)
    files["pyproject.toml"] = settings('ignore = ["non-scalar-backward"]')
    files["b/pyproject.toml"] = settings('severity = {non-scalar-backward = "hint"}')
    assert [(finding["path"], finding["severity"]) for finding in findings(files)] == [("b/a.py", "hint")]
    assert check({})[0] == 0
    monkeypatch.chdir(tmp_path / "c")
    assert findings({}) == []


@pytest.mark.parametrize(
    ("words", "left"),
    [
        ([], ["a.py", "b.py"]),
        (["--ignore", "non-scalar-backward"], ["b.py"]),
        (["--ignore", "non-scalar-backward", "--ignore", "inplace-modifies-saved"], []),
        (["--select", "deprecated-reduction, non-scalar-backward"], ["a.py", "c.py"]),
        (["--select", "ALL", "--ignore", "non-scalar-backward"], ["b.py", "c.py"]),
    ],
)
def test_select_starts_afresh_and_ignore_adds(words, left, paths):
    files = {"a.py": NOT_SCALAR, "b.py": IN_PLACE, "c.py": HINT}
    assert paths({**files, "pyproject.toml": settings('ignore = ["deprecated-reduction"]')}, *words) == left


def test_src_adds_import_roots(paths):
    files = {"libs/x/heads.py": "def same(out): return out\n"}
    files["a.py"] = PRELUDE + "from heads import same\nsame(model(x)).backward()\n"
    assert paths(files) == []
    assert paths({"pyproject.toml": settings('src = ["libs/x"]')}) == ["a.py"]


def test_a_broken_setting_or_flag_is_wrong_use(check):
    said = 'unknown rule "step-ordr"; did you mean "step-order"?\n'
    assert check({}, "--ignore", "step-ordr") == (2, "", f"gradsight: --ignore: {said}")
    files = {"a/b.py": NOT_SCALAR, "a/pyproject.toml": settings('select = ["step-ordr"]')}
    assert check(files) == (2, "", f"gradsight: a/pyproject.toml: tool.gradsight.select: {said}")


def test_comments_silence_and_a_misspelt_one_is_named(check):
    code = NOT_SCALAR.replace("backward()", "backward()  # gradsight: ignore[non-scalar-backward]")
    assert check({"a.py": code})[::2] == (0, "")
    status, _, err = check({"a.py": code.replace("non-scalar", "nonscalar")})
    assert status == 1 and err.startswith("gradsight: a.py:8:18: unknown rule")

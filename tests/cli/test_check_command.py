import json

import pytest

from gradsight import __version__
from gradsight.cli.main import main
from gradsight.rules import catalog
from harness import PRELUDE

BUG = PRELUDE + 'loss = F.cross_entropy(model(x), y, reduction="none")\n"é😀"; loss.backward()\n'


def test_json_has_the_promised_form(check):
    status, out, _ = check({"src/a.py": BUG}, "--output-format", "json")
    (finding,) = json.loads(out)
    place = {"path": "src/a.py", "line": 8, "end_line": 8}
    assert status == 1
    assert "grad can be implicitly created only for scalar outputs" in finding.pop("message")
    assert finding.pop("fixes")[0] == {
        "title": "Average with `.mean()`: the gradient does not grow with the batch",
        "applicability": "unsafe",
        "edits": [{**place, "column": 11, "end_column": 11, "text": ".mean()"}],
    }
    assert finding == {
        "rule": "non-scalar-backward",
        "severity": "error",
        **place,
        "column": 7,
        "end_column": 22,
        "related": [{"path": "src/a.py", "line": 7, "column": 8, "message": "the reduction is chosen here"}],
    }


def test_full_output_shows_the_code_and_a_summary(check):
    _, out, _ = check({"a.py": BUG})
    assert out.startswith("a.py:8:7: error [non-scalar-backward]")
    assert '8 | "é😀"; loss.backward()\n        |        ^^^^^^^^^^^^^^^\n' in out
    assert out.endswith("1 error in 1 file.\n")


def test_hints_leave_the_status_clean(check):
    status, out, _ = check({"a.py": PRELUDE + "nn.MSELoss(size_average=False)\n"})
    assert (status, out.splitlines()[-1]) == (0, "1 hint in 1 file.")


def test_a_missing_path_is_wrong_use(check):
    assert check({}, "nowhere.py") == (2, "", "gradsight: nowhere.py: no such file or folder\n")


def test_no_files_is_clean(check):
    status, out, err = check(
        {".venv/a.py": BUG, "env/pyvenv.cfg": "", "env/a.py": BUG}, "--output-format", "json"
    )
    assert (status, json.loads(out), err) == (0, [], "gradsight: no Python files found\n")


def test_only_findings_in_the_given_paths_are_reported(findings):
    files = {"a.py": "import b\nb.go()\n", "b.py": PRELUDE + "def go(): model(x).backward()\n"}
    assert (len(findings(files, "a.py")), len(findings(files, "b.py"))) == (0, 1)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"x = (\n", "syntax error at line 1"),
        ("x = 1".encode("utf-16"), "UTF-16"),
        (b"x = '\xe9'\n", "cannot be decoded"),
        (b"x = 1\0\n", "NUL byte"),
        (b"x = " + b"(" * 5000, "nested more than 200 deep"),
    ],
)
def test_a_bad_file_is_named_and_the_rest_are_checked(content, cause, check):
    status, out, err = check({"a.py": content, "b.py": BUG}, "--output-format", "json")
    assert (status, [finding["path"] for finding in json.loads(out)]) == (1, ["b.py"])
    assert err.startswith("gradsight: a.py: ") and cause in err


@pytest.mark.parametrize(
    "content",
    [
        BUG.replace("\n", "\r\n").encode(),
        BUG.replace("\n", "\r").encode(),
        BUG.encode("utf-8-sig"),
        BUG.replace("import torch\n", "import torch  # a\fb\u2028c\n", 1).encode(),
    ],
)
def test_files_as_people_save_them_give_the_same_findings(content, check):
    assert check({"a.py": content}, "--output-format", "json") == check(
        {"a.py": BUG}, "--output-format", "json"
    )


def test_an_internal_fault_costs_one_file(check, monkeypatch, swallowed_faults):
    def faulty(*given, check_all=catalog.check_all):
        return [f if f.span.path.name == "b.py" else 1 / 0 for f in check_all(*given)]

    monkeypatch.setattr(catalog, "check_all", faulty)
    _, out, err = check({"a.py": BUG, "b.py": BUG}, "--output-format", "json")
    assert [finding["path"] for finding in json.loads(out)] == ["b.py"]
    assert err.startswith("gradsight: a.py: not checked: internal error in gradsight (ZeroDivisionError")


def test_version(capsys):
    with pytest.raises(SystemExit):
        main(["--version"])
    assert capsys.readouterr().out == f"gradsight {__version__}\n"


def test_flags_may_stand_between_paths(findings):
    found = findings({"a.py": BUG, "-b.py": BUG, "c.py": BUG}, "a.py", "--ignore", "step-order", "c.py")
    assert [finding["path"] for finding in found] == ["a.py", "c.py"]
    assert [finding["path"] for finding in findings({}, "--", "-b.py")] == ["-b.py"]


def test_stdin_stands_in_for_its_file(findings):
    files = {"pkg/losses.py": "def reduced(loss): return loss\n", "pkg/a.py": "", "b.py": BUG}
    code = PRELUDE + "from losses import reduced\nreduced(model(x)).backward()\n"
    for words in (["-", "--stdin-filename", "pkg/a.py"], ["--stdin-filename", "pkg/a.py"]):
        assert [(f["path"], f["line"]) for f in findings(files, *words, stdin=code)] == [("pkg/a.py", 8)]
    assert [f["path"] for f in findings({}, "--stdin-filename", "no/such.py", stdin=BUG)] == ["no/such.py"]
    assert [f["path"] for f in findings({}, "-", stdin=BUG)] == ["-"]


def test_bad_stdin_gets_a_message(check):
    status, _, err = check({}, "-", stdin=BUG.encode("utf-16"))
    assert status == 1 and "UTF-16" in err
    assert check({"a.py": ""}, "-", "a.py")[0] == check({}, "--stdin-filename", ".")[0] == 2


@pytest.mark.parametrize("words", [["chek"], ["check", "--fi"], ["check", "--select", ""], ["server", "x"]])
def test_wrong_words_are_wrong_use(words):
    with pytest.raises(SystemExit) as raised:
        main(words)
    assert raised.value.code == 2


def test_no_command_lists_them(command):
    status, out, err = command()
    assert (status, out) == (2, "") and "explain" in err

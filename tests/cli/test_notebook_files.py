"""`check` on .ipynb files."""

import json

import nbformat
import pytest
from command_samples import IN_PLACE, notebook

from harness import PRELUDE

CELLS = (
    "%matplotlib inline\n" + PRELUDE,
    "out = torch.relu(model(x))",
    "# é\nout += 1",
    "out.sum().backward()",
)


def test_places_are_within_their_cells(findings, check):
    (finding,) = findings({"n.ipynb": notebook(*CELLS)})
    assert (finding["cell"], finding["line"], finding["end_line"]) == (4, 2, 2)
    assert [(related["cell"], related["line"]) for related in finding["related"]] == [(3, 1), (5, 1)]
    assert {(edit["cell"], edit["line"]) for edit in finding["fixes"][0]["edits"]} == {(4, 2)}
    assert "line 1 of cell 3" in finding["message"]
    out = check({})[1]
    assert out.startswith("n.ipynb:cell 4:2:1: error") and "      2 | out += 1\n" in out


def test_a_notebook_reveals_findings_in_the_modules_it_imports(findings):
    files = {"steps.py": "def bump(out):\n    out += 1\n"}
    files["n.ipynb"] = notebook(*CELLS[:2], "import steps\nsteps.bump(out)", CELLS[3])
    (finding,) = findings(files)
    assert (finding["path"], "cell" in finding, finding["related"][0]["cell"]) == ("steps.py", False, 3)


@pytest.mark.parametrize(
    "saved",
    [
        lambda cells: notebook(*cells),
        lambda cells: notebook(*cells, indent=None, separators=(",", ":"), ensure_ascii=True).rstrip(),
        lambda cells: "\ufeff" + notebook(*cells, indent="\t").replace("\n", "\r\n"),
        lambda cells: notebook(*cells).replace("1.5", "1.50E0").replace("# é", "# \\u00E9"),
        lambda cells: notebook(*(cell.replace("\n", "\r\n") for cell in cells)),
        lambda cells: json.dumps({"cells": [{"source": cell, "cell_type": "code"} for cell in cells]}),
    ],
)
def test_fix_leaves_every_other_byte(saved, check, tmp_path):
    loop = "for _ in range(3):\n    model(x).sum().backward()\n    optimizer.step()"
    check({"a.py": PRELUDE + loop}, "--fix", "--unsafe-fixes")
    cleared = (tmp_path / "a.py").read_text().removeprefix(PRELUDE)
    assert check({"n.ipynb": saved([*CELLS, loop])}, "--fix", "--unsafe-fixes")[0] == 0
    wanted = [*(cell.replace("+= 1", "= out + 1") for cell in CELLS), cleared]
    assert cleared != loop and (tmp_path / "n.ipynb").read_bytes() == saved(wanted).encode()


def test_a_fixed_notebook_is_valid_and_its_diff_is_by_cell(check):
    out = check({"n.ipynb": notebook(*CELLS, "await pending\n!ls")}, "--diff")[1]
    assert out == "--- n.ipynb:cell 4\n+++ n.ipynb:cell 4\n@@ -1,2 +1,2 @@\n # é\n-out += 1\n+out = out + 1\n"
    check({}, "--fix")
    read = nbformat.read("n.ipynb", as_version=4)
    nbformat.validate(read)
    assert read.cells[3].source == "# é\nout = out + 1"


def test_a_notebook_comes_from_stdin_too(check):
    status, out, _ = check({}, "--fix", "--stdin-filename", "n.ipynb", stdin=notebook(IN_PLACE))
    assert (status, out) == (0, notebook(IN_PLACE.replace("+= 1", "= out + 1")))


def test_other_languages_and_empty_notebooks_are_clean(check):
    in_r = json.loads(notebook("x <- c(1, 2) %>% sum"))
    in_r["metadata"]["kernelspec"] = {"language": "R"}
    assert check({"a.ipynb": json.dumps(in_r), "b.ipynb": "", "c.ipynb": notebook()})[::2] == (0, "")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ('{"cells": [', "not valid JSON at line 1"),
        ('{\n<<<<<<< HEAD\n"cells": []', "merge conflict at line 2"),
        ("version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        ('{"worksheets": []}', "format 3"),
        ("[]", "it is not a notebook"),
        ('{"cells": [{"cell_type": "code", "source": [1]}]}', "cell 1 is not text"),
        ("[" * 100_000, "JSON cannot be read"),
        (notebook("a = 1", "b = ("), "cell 3"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_notebook_is_named_with_the_cause(content, cause, check):
    status, _, err = check({"n.ipynb": content}, "--fix")
    assert status == 1 and err.startswith("gradsight: n.ipynb: ") and cause in err

"""A notebook's cells as one program."""

import pytest

from gradsight.engine.analysis import Analysis
from gradsight.engine.verification import verified_fixes
from gradsight.project.files import Project
from gradsight.syntax.notebooks import Notebook, join_cells
from gradsight.syntax.text import apply_edits
from harness import PRELUDE

LOSS = 'loss = F.cross_entropy(model(x), y, reduction="none")'


@pytest.fixture
def analysed(tmp_path):
    def call(*cells):
        path, text = tmp_path / "n.ipynb", join_cells(enumerate(cells, 1))
        analysis = Analysis(Project(tmp_path, {path: text}))
        return analysis, analysis.findings([path]), analysis.outcome(path).problem, Notebook(text)

    return call


@pytest.mark.parametrize(
    "cell",
    [
        "%matplotlib inline\n!pip install torch \\\n  numpy\nfiles = !ls\nwhere = %pwd",
        "pip install torch",
        "%%bash\nloss=1 && echo (",
        "# a comment\n%%writefile a.py\nloss = 1",
        "for name in 'ab':\n    !echo {name}\n    %cd ..",
        "model.forward??\n?loss",
        "import asyncio\nawait asyncio.sleep(0)",
        "a = (7\n% 2\n!= 1)\nb = '''\n%not a magic\n'''",
        "  a = 1\n  b = 2",
        "",
    ],
)
def test_what_ipython_runs_is_tolerated(cell, analysed):
    _, findings, problem, notebook = analysed(PRELUDE, LOSS, cell, "\nloss.backward()")
    number, span = notebook.to_cell(findings[0].span)
    assert (problem, len(findings), number, span.start, span.end) == ("", 1, 4, (2, 1), (2, 16))


@pytest.mark.parametrize(
    "cell", ["%%time\nloss.backward()", "%time loss.backward()", "a = %time loss.backward()"]
)
def test_timed_code_is_checked_and_fixed_in_place(cell, analysed):
    analysis, (finding,), _, notebook = analysed(PRELUDE, LOSS, cell)
    (edit,) = verified_fixes(analysis, finding)[0].edits
    number, edit = notebook.edit_in_cell(edit)
    assert (number, apply_edits(cell, [edit])) == (3, cell.replace("loss.", "loss.mean()."))


def test_code_that_cannot_be_seen_brings_no_finding(analysed):
    loop = "for _ in range(3):\n    {}\n    model(x).sum().backward()\n    optimizer.step()"
    assert [finding.rule for finding in analysed(PRELUDE, loop.format("!ls"))[1]] == ["missing-zero-grad"]
    assert analysed(PRELUDE, loop.format("%run -i clear.py"))[1:3] == ([], "")


def test_a_broken_cell_is_named_and_the_others_are_checked(analysed):
    _, findings, problem, _ = analysed(PRELUDE, "a = 1\nb = (", LOSS + "\nloss.backward()")
    assert len(findings) == 1 and "line 2" in problem and "cell 2" in problem

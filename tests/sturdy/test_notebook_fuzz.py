"""Any file called .ipynb is refused with a cause, or can be analysed and written back."""

import ast
import json
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight.engine.analysis import Analysis
from gradsight.project.files import Project
from gradsight.syntax.files import SourceFile
from gradsight.syntax.notebook_files import lines_in_file, read_notebook, write_notebook
from gradsight.syntax.notebooks import Notebook, join_cells
from gradsight.syntax.text import UnreadableSource

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=200)
PATH = Path(__file__).parent / "unsaved.ipynb"
BUG = "import torch\ntorch.nn.Linear(4, 3)(torch.randn(8, 4)).backward()"
PIECES = [
    *"()[]:,=?!%\\#'\" \t\f\n\ré😀\u2028\0\ud800",
    *("%%", "time ", "capture", "bash", "run ", "pip install ", "await ", "\r\n", "\n    ", '"""', "\\\n"),
    *("#\x1ecell 2\n", "z", "z = ", "f(z)", "if z:", "else:", "try:", "def f():", "@", "\ufeff"),
]
sources = st.lists(st.sampled_from(PIECES), max_size=12).map("".join)
KEYS = "cells cell_type source metadata kernelspec language language_info name vscode languageId".split()
any_json = st.recursive(
    st.sampled_from([None, True, 1, 1.5, "", "code", "python", "z = 1\n"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(KEYS), inner, max_size=3),
    max_leaves=8,
)
cells = st.fixed_dictionaries(
    {
        "cell_type": st.sampled_from(["code", "code", "markdown"]),
        "source": sources | st.lists(sources, max_size=3),
    },
    optional={"outputs": any_json},
)
notebooks = st.fixed_dictionaries({"cells": st.lists(cells, max_size=4)})


@st.composite
def saved(draw, documents):
    text = json.dumps(
        draw(documents), indent=draw(st.sampled_from([None, 1])), ensure_ascii=draw(st.booleans())
    )
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n"]))).encode("utf-8", "backslashreplace")


@st.composite
def damaged(draw):
    content = draw(saved(notebooks))
    at = draw(st.integers(0, len(content)))
    return content[:at] + draw(st.binary(max_size=2)) + content[at + draw(st.integers(0, 9)) :]


@SEEDED
@given(damaged() | saved(any_json) | saved(st.fixed_dictionaries({"cells": st.lists(cells | any_json)})))
def test_any_content_is_read_or_refused_with_a_cause(content):
    try:
        text = read_notebook(content)
    except UnreadableSource as refusal:
        assert any(word in str(refusal) for word in ("JSON", "UTF", "notebook", "cell"))
        return
    assert write_notebook(content, text) == content
    assert list(lines_in_file(content)) == [cell.number for cell in Notebook(text).cells]


@SEEDED
@given(saved(notebooks))
def test_names_stand_where_the_tree_says(content):
    file = SourceFile(PATH, read_notebook(content))
    for node in ast.walk(file.tree):
        if isinstance(node, ast.Call) and node.lineno not in file.broken_lines:
            if isinstance(node.func, ast.Name) and node.func.id != "get_ipython":
                assert file.text_of(node.func) == node.func.id


@SEEDED
@given(st.lists(sources, max_size=3), st.lists(sources, max_size=2))
def test_no_other_cell_hides_a_finding_or_moves_it(before, after):
    text = join_cells(enumerate([*before, BUG, *after], 1))
    outcome = Analysis(Project(PATH.parent, {PATH: text})).outcome(PATH)
    ((number, span),) = (Notebook(text).to_cell(finding.span) for finding in outcome.findings)
    assert (number, span.start) == (len(before) + 1, (2, 1))

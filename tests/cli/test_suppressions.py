import pytest

from gradsight.engine.settings import Settings
from gradsight.engine.suppressions import comment_problems, reported, silencing_edit
from gradsight.syntax.text import apply_edits


def left(opened):
    return len(reported(opened.findings, opened.analysis.project, lambda path: Settings()))


@pytest.mark.parametrize(
    ("code", "count"),
    [
        ("model(x).backward()  # gradsight: ignore[non-scalar-backward]", 0),
        ("model(x).backward()  # noqa  #gradsight:ignore[step-order, non-scalar-backward] why", 0),
        ("model(x).backward()  # gradsight: ignore", 0),
        ("model(\n    x\n).backward()  # gradsight: ignore[non-scalar-backward]", 0),
        ("# gradsight: ignore[non-scalar-backward]\n# why\nmodel(x).backward()", 0),
        ("model(x).backward()\n# gradsight: ignore-file", 0),
        ("model(x).backward()\n# gradsight: ignore-file[step-order]", 1),
        ("model(x).backward()  # gradsight: ignore[step-order]", 1),
        ("model(x).backward()  # gradsight: ignore[]", 1),
        ("model(x).backward(); '# gradsight: ignore'", 1),
        ("'''\n# gradsight: ignore-file\n'''\nmodel(x).backward()", 1),
        ("a = 1  # gradsight: ignore\nmodel(x).backward()", 1),
        ("if x is not None:  # gradsight: ignore\n    model(x).backward()", 1),
    ],
)
def test_a_comment_silences_its_statement_only(code, count, workspace):
    opened = workspace.open(code)
    assert (len(opened.findings), left(opened)) == (1, count)


@pytest.mark.parametrize(
    "code",
    [
        "model(x).backward()",
        "model(x).backward()  # why",
        "model(x).backward()  # gradsight: ignore[step-order]",
        "model(x) \\\n    .backward()",
        "model(x).backward(); '''\n'''",
        "if True: model(x).backward()",
    ],
)
def test_the_silencing_edit_silences(code, workspace):
    opened = workspace.open(code)
    edited = apply_edits(opened.text, [silencing_edit(opened.findings[0], opened.analysis.project)])
    after = workspace.open(edited, prelude="")
    assert (after.problem, len(after.findings), left(after), edited.count("gradsight:")) == ("", 1, 0, 1)


def test_misspelt_comments_are_named(workspace):
    opened = workspace.open("""
        a = 1  # gradsight: ignore[step_order]
        b = 2  # gradsight: ignore_file
        c = 3  # gradsight: ignore[step-order
        # gradsight: found this one
    """)
    said = [message for _, message in comment_problems(opened.analysis.project, opened.path)]
    assert len(said) == 3
    assert 'mean "step-order"' in said[0] and 'mean "ignore-file"' in said[1] and "lacks its `]`" in said[2]

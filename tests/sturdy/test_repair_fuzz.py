"""Whatever is done to a program's text, it still gives a tree, with the untouched lines in place."""

import ast
import re
from pathlib import Path

from hypothesis import given, settings
from hypothesis import strategies as st

from gradsight.syntax.files import SourceFile
from gradsight.syntax.parsing import parse
from gradsight.syntax.text import UnreadableSource, decode

SEEDED = settings(derandomize=True, database=None, deadline=None, max_examples=400)
PROGRAMS = [path.read_text() for path in sorted((Path(__file__).parent / "scripts").glob("*.py"))]
PIECES = [
    *"()[]{}:,.=@*\\#;'\"\t\f\n é😀\u2028",
    *(
        '"""',
        "'''",
        "\n    ",
        "\n        ",
        "\n\t",
        "\\\n",
        ":\n    ",
        'f"{',
        " = ",
        ":=",
        "->",
        "x",
        "1",
        "...",
    ),
    *"if elif else for in while try except finally with as def class return yield raise lambda".split(),
    *("match x:", "case 1:", "async ", "import ", "from ", "type ", "print ", "try:", "else:", "def f():"),
]
soup = st.lists(st.sampled_from(PIECES), max_size=30).map("".join)


@st.composite
def damaged(draw):
    text = draw(st.sampled_from(PROGRAMS))
    for _ in range(draw(st.integers(1, 4))):
        start = draw(st.integers(0, len(text)))
        typed = "".join(draw(st.lists(st.sampled_from(PIECES), max_size=3)))
        text = text[:start] + typed + text[start + draw(st.integers(0, 40)) :]
    return text


def assert_in_place(text):
    file = SourceFile(Path("train.py"), text)
    assert file.syntax_error is not None or not file.broken_lines
    in_f_strings = {n for s in ast.walk(file.tree) if isinstance(s, ast.JoinedStr) for n in ast.walk(s)}
    for node in ast.walk(file.tree):
        if isinstance(node, ast.Name) and node.lineno not in file.broken_lines and node not in in_f_strings:
            assert file.text_of(node) == node.id


@SEEDED
@given(damaged())
def test_a_damaged_program_is_repaired(text):
    assert_in_place(text)


@SEEDED
@given(soup)
def test_a_soup_of_tokens_is_repaired(text):
    assert_in_place(text)


@SEEDED
@given(st.data())
def test_one_cut_line_costs_only_its_own_statement(data):
    text = data.draw(st.sampled_from(PROGRAMS))
    lines = text.split("\n")
    simple = [node for node in ast.walk(ast.parse(text)) if isinstance(node, ast.Assign | ast.Return)]
    cut = data.draw(st.sampled_from(simple))
    number = data.draw(st.integers(cut.lineno, cut.end_lineno))
    line = lines[number - 1]
    lines[number - 1] = line[: data.draw(st.integers(len(re.match(r" *\w*.?.?", line)[0]), len(line)))]
    assert parse(lines).broken_lines <= set(range(cut.lineno, cut.end_lineno + 1))


@SEEDED
@given(
    st.sampled_from([b"", b"\xef\xbb\xbf", b"\xff\xfe", b"# coding: gbk\n", b"# coding: hex\n"]), st.binary()
)
def test_any_bytes_are_read_or_refused_with_a_cause(start, rest):
    try:
        text = decode(start + rest)
        assert SourceFile(Path("train.py"), text).text == text
    except UnreadableSource as refusal:
        assert re.search("UTF|NUL", str(refusal))

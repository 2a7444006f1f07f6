"""A folded file is the same program as the parsed one, and only what is read gets unfolded."""

import ast
import gc
import sysconfig
import weakref
from pathlib import Path

import pytest

from case_programs import ALL, lay_out
from gradsight.engine.analysis import Analysis
from gradsight.index.facts import facts_of
from gradsight.project import parsed
from gradsight.project.files import Project
from gradsight.syntax.files import SourceFile
from gradsight.syntax.folding import FoldedFunction
from gradsight.syntax.layouts import Layout
from gradsight.syntax.per_file import nodes_in, nodes_named
from sampling import every

AWKWARD = {
    "a byte order mark": "\ufeffdef f(a):\n    b = a\n    return b\n",
    "Windows line ends": "class A:\r\n    def f(self):\r\n        b = '''x\r\ny'''\r\n        return b\r\n",
    "tabs and a form feed": "class A:\n\x0c\tdef f(self):\n\t\tb = 1\n\t\treturn b\n",
    "text outside ASCII": "def f(é):\n    b = 'ü' + é\n    return 'ö', b  # ä\n",
    "a backslash at the end": "def f(a):\n    b = a\n    return b \\\n\nc = 1\n",
    "a body beside the signature": "class A:\n    def f(a,\n          b): return (a,\n b)\n",
    "a body beside the def": "class A:\n def f(a): return (a,\n a,\n a)\n def g(a):\n  a\n  a\n",
    "a docstring and a bad escape": "@wraps(g)\ndef f(a):\n    '''Words.'''\n    return '\\d'\n",
    "an outer variable": "def f():\n    a = 1\n    def g():\n        nonlocal a\n        yield a\n",
    "an f-string over lines": "if x:\n    def f(a):\n        return f'''{a}\n {a.b:>{a}}'''\n",
}
NETS = """\
class Net:
    def forward(self, x):
        y = self.head(x)
        return y

    @other.head
    def reset(self):
        self.tail = None
        return self
"""


def pair(text):
    plain, folded = SourceFile(Path("a.py"), text), SourceFile(Path("a.py"), text)
    folded.fold()
    return plain, folded


def dump(node):
    return ast.dump(node, include_attributes=True)


def still_folded(file):
    return [function.name for function in file.folded if type(function) is FoldedFunction]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", AWKWARD.values(), ids=AWKWARD)
def test_unfolding_gives_the_same_nodes_at_the_same_places(text):
    plain, folded = pair(text)
    assert still_folded(folded)
    folded.unfold()
    assert dump(folded.tree) == dump(plain.tree) and folded.lines == plain.lines


def test_so_it_does_in_the_standard_library():
    for path in every(12, sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))):
        plain, folded = pair(path.read_text(encoding="utf-8"))
        assert facts_of(folded.tree.body) == facts_of(plain.tree.body), path
        assert len(still_folded(folded)) == len(folded.folded)
        folded.unfold()
        assert dump(folded.tree) == dump(plain.tree), path


def test_a_file_with_a_syntax_error_stays_whole():
    assert not pair(NETS + "def broken(:\n")[1].folded


def test_the_parents_include_a_body_that_is_read_later():
    file = pair(NETS)[1]
    parents, forward = file.parents, file.tree.body[0].body[0]
    assert still_folded(file) == ["forward", "reset"]
    assert all(forward in file.ancestors(node) for node in ast.walk(forward.body[0]) if node._fields)
    assert parents[forward.body[0]] is forward and still_folded(file) == ["reset"]


def test_the_order_of_nodes_does_not_tell_what_was_read_first():
    plain, folded = pair(NETS)
    assert folded.parents and folded.folded[1].body
    for kind in (ast.Name, ast.FunctionDef):
        assert list(map(dump, nodes_in(folded, kind))) == list(map(dump, nodes_in(plain, kind)))


@pytest.mark.parametrize(("spelling", "left"), [("self.tail", ["reset"]), ("self.\uff48ead", [])])
def test_a_search_by_name_unfolds_only_where_the_name_may_be(spelling, left):
    plain, folded = pair(NETS.replace("self.tail", spelling))
    found, expected = (list(map(dump, nodes_named(file, ast.Attribute, "head"))) for file in (folded, plain))
    assert found == expected and len(found) == 3 - len(left)
    assert still_folded(folded) == left


def test_a_layout_compares_folded_bodies_too():
    assert Layout.between(pair(NETS)[1], pair("\n" + NETS)[0])
    assert not Layout.between(pair(NETS)[1], pair(NETS.replace("None", "0"))[1])


def test_a_folded_file_is_freed_without_the_collector():
    file = pair(NETS)[1]
    assert file.parents
    tree = weakref.ref(file.folded[0])
    gc.disable()
    try:
        del file
        assert tree() is None
    finally:
        gc.enable()


def test_the_findings_and_fixes_on_the_cases_are_the_same_in_folded_files(tmp_path, monkeypatch):
    def findings(folder, names):
        project = Project(folder)
        found = Analysis(project).findings([folder / name for name in names])
        return list(map(vars, found)), sum(len(project.file(folder / name).folded) for name in names)

    folded = 0
    for number, case in enumerate(every(6, ALL)):
        folder = lay_out(case.sources, tmp_path / str(number))
        expected, none = findings(folder, case.sources)
        with monkeypatch.context() as patch:
            patch.setattr(parsed, "AMPLE_SHARE", 0)
            found, count = findings(folder, case.sources)
        assert (found, none) == (expected, 0), case.name
        folded += count
    assert folded > 10

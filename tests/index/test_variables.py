"""What the index says that a top-level variable is made from."""

from unittest import mock

from gradsight.index import files
from gradsight.project.files import Project


def indexed(workspace, code):
    path = workspace.write("module.py", code, prelude="")
    return files.index_file(Project(workspace.root).file(path))


def test_a_variable_refers_to_all_that_assigns_or_fills_it(workspace):
    code = "a, b = make()\nb = other.thing\nc = []\ndef fill():\n    c.append(item)\n"
    names = indexed(workspace, code).names
    assert [names[name].facts.references for name in "abc"] == [
        ("make",),
        ("make", "other.thing"),
        ("c.append", "item"),
    ]


def test_a_statement_is_read_once_however_many_variables_it_assigns(workspace):
    def reads(count):
        with mock.patch.object(files, "facts_of", wraps=files.facts_of) as spy:
            indexed(workspace, "".join(f"a{number}, " for number in range(count)) + "= make()\n")
        return spy.call_count

    assert reads(100) == reads(1)

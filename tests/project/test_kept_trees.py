"""How many syntax trees stay in memory."""

from parso.cache import parser_cache

from gradsight.project import confined_jedi
from gradsight.project.files import Project
from gradsight.project.indexes import index_of
from gradsight.project.inference import candidates
from gradsight.syntax.files import Site

CODE = "class Net:\n    pass\nNet\n"


def test_indexing_a_large_project_does_not_push_out_the_files_that_ran(workspace):
    project = Project(workspace.root)
    project.keep_parsed(8 * len(CODE))
    script = workspace.write("train.py", CODE, "")
    ran = id(project.file(script))
    for number in range(20):
        assert "Net" in index_of(project, workspace.write(f"net{number}.py", CODE, "")).names
    assert id(project._parsed._files[script]) == ran and len(project._parsed._files) <= 3


def test_jedi_drops_the_trees_of_earlier_questions_and_still_answers(workspace, monkeypatch):
    monkeypatch.setattr(confined_jedi, "MAX_KEPT_LINES", 0)
    paths = [workspace.write(name, CODE, "") for name in ("first.py", "second.py")]
    project = Project(workspace.root)
    for file in map(project.file, paths):
        assert [found.name for found in candidates(project, Site(file, file.tree.body[-1].value))] == ["Net"]
    kept = {path for trees in parser_cache.values() for path in trees}
    assert [path in kept for path in paths] == [False, True]


def test_jedi_reads_the_stubs_of_the_standard_library_and_not_its_source(workspace):
    code = "import typing\nclass Net:\n    pass\ndef made() -> typing.Optional[Net]: ...\nmade()\n"
    project = Project(workspace.root)
    file = project.file(workspace.write("typed.py", code, ""))
    confined_jedi.release_trees()
    assert [found.name for found in candidates(project, Site(file, file.tree.body[-1].value))] == ["Net"]
    kept = {path.name for trees in parser_cache.values() for path in trees if path}
    assert "typing.pyi" in kept and "typing.py" not in kept

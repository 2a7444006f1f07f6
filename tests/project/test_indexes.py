"""The parts of a file's index, with and without the disk cache."""

from gradsight.project.cache import Cache
from gradsight.project.files import Project
from gradsight.project.indexes import registered_keys

CODE = "@register\ndef {}():\n    pass\n"


def test_registered_keys_are_recalled_without_the_whole_index_and_follow_an_edit(workspace, tmp_path):
    def ask(name):
        path = workspace.write("models.py", CODE.format(name), "")
        project = Project(workspace.root, cache=Cache(tmp_path / "cache"))
        return project.observe(registered_keys, path), path in project.indexes

    assert ask("small") == ({"small"}, True)
    assert ask("small") == ({"small"}, False)
    assert ask("large") == ({"large"}, True)

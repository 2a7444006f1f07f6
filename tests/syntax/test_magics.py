from gradsight.syntax import limits
from gradsight.syntax.magics import parse_notebook
from gradsight.syntax.notebooks import Notebook, join_cells


def test_a_cell_beyond_repair_keeps_the_line_of_its_error_and_costs_that_cell_alone(monkeypatch):
    monkeypatch.setattr(limits, "MAX_BROKEN_STATEMENTS", 2)
    parsed = parse_notebook(Notebook(join_cells([(1, "a = 1\nb = 2\n" + "z = = 1\n" * 5), (2, "c = 3")])))
    assert parsed.error.lineno == 3
    assert parsed.error.msg == "invalid syntax (more than 2 statements do not parse) (in cell 1)"
    assert parsed.tree.body[-1].targets[0].id == "c"


def test_a_cell_that_cannot_be_read_is_blamed_at_its_first_line():
    parsed = parse_notebook(Notebook(join_cells([(1, "a = 1\nb = '\0'")])))
    assert parsed.error.lineno == 1 and "NUL byte" in parsed.error.msg

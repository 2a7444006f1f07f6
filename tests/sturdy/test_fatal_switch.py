"""Under the switch that the whole suite sets, an internal error cannot be swallowed."""

import pytest

from gradsight.rules import non_scalar_backward
from gradsight.syntax.faults import FATAL_STATUS


def test_a_fault_in_a_rule_ends_the_run(workspace, monkeypatch, capsys):
    monkeypatch.setattr(non_scalar_backward, "failing_runs", lambda *_: 1 / 0)
    with pytest.raises(SystemExit) as stopped:
        workspace.open("model(x).backward()\n")
    assert stopped.value.code == FATAL_STATUS
    assert "ZeroDivisionError" in capsys.readouterr().err

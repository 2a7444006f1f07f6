"""A file that is four times as long takes about four times the work, and its trials do not pile up."""

import ast
import cProfile
import gc
import textwrap
from pathlib import Path

import pytest

from gradsight.domain.trace import Entry, Event, Trace
from gradsight.engine import trials
from gradsight.engine.batch import check_files
from gradsight.engine.outcomes import analyse_file
from gradsight.project.files import Project

CASES = Path(__file__).parents[2] / "fixtures" / "cases"
SHAPES = {
    "script": lambda body, count: body * count,
    "one function": lambda body, count: f"def main():\n{textwrap.indent(body, '    ') * count}main()\n",
    "many functions": lambda body, count: "".join(
        f"def part{number}():\n{textwrap.indent(body, '    ')}" for number in range(count)
    ),
}


def repeated(workspace, case, shape, count):
    statements = ast.parse(next(CASES.glob(f"*/{case}_bad.py")).read_text(encoding="utf-8")).body
    imports = [node for node in statements if isinstance(node, ast.Import | ast.ImportFrom)]
    head, body = (
        "".join(f"{ast.unparse(node)}\n" for node in statements if (node in imports) is side)
        for side in (True, False)
    )
    return workspace.write("a.py", SHAPES[shape](body, count), head)


def calls_of_rules(workspace, case, shape, count):
    outcome = analyse_file(Project(workspace.root), repeated(workspace, case, shape, count))
    assert not outcome.is_judged
    with cProfile.Profile() as profile:
        outcome.judged()
    assert len(outcome.findings) >= count
    return sum(function.callcount for function in profile.getstats())


def growth(workspace, case, shape):
    _warm_up, small, large = (calls_of_rules(workspace, case, shape, count) for count in (1, 4, 16))
    return large / small


@pytest.mark.parametrize(
    ("case", "shape"),
    [
        ("rmse_plus_ridge", "one function"),
        ("scaled_tensor_given_to_optimizer", "one function"),
        ("volatile_has_no_effect", "one function"),
        ("quadratic_stop_condition", "one function"),
        ("column_against_vector", "script"),
        ("q_learning_td_errors", "script"),
        ("neighbour_votes_as_logits", "many functions"),
        ("result_dropped", "many functions"),
    ],
)
def test_the_work_of_the_rules_grows_with_the_file(workspace, case, shape):
    assert growth(workspace, case, shape) < 5


@pytest.mark.parametrize(
    "case", ["none_is_only_stored", "optimizer_replaced_under_scheduler", "backward_not_scaled"]
)
def test_rules_that_pair_up_the_events_of_a_function_do_little_for_each_pair(workspace, case):
    assert growth(workspace, case, "one function") < 7


@pytest.fixture
def tried(monkeypatch):
    """For each trial: how many traces were in memory when it began, and its outcome's findings."""
    found = []

    def analyse(*given, analyse=trials.analyse_file, **options):
        alive = sum(type(each) is Trace for each in gc.get_objects())
        outcome = analyse(*given, **options).judged()
        found.append((alive, outcome.findings))
        return outcome

    monkeypatch.setattr(trials, "analyse_file", analyse)
    return found


def test_fixes_that_each_freeze_a_layer_share_trials_that_leave_nothing_behind(workspace, tried):
    checked = check_files(
        Project(workspace.root), [repeated(workspace, "flag_misspelt", "many functions", 14)]
    )
    assert [len(fixes) for fixes in checked.fixes.values()] == [1] * 14
    assert [alive for alive, _ in tried] == [0] * 6
    unfixed = [finding for _, findings in tried for finding in findings]
    assert unfixed
    assert not any(finding.proposals for finding in unfixed)


def test_events_by_kind_follow_every_change_of_the_events():
    class Special(Event):
        pass

    entry, (a, b, c, d) = Entry(), (Special(None) for _ in range(4))
    plain = Event(None)
    for events in ([], [a], [a, plain, b], [c, a, plain, b], [c, a, plain, d], [c], []):
        entry.events[:] = events
        entry.all(Special).clear()
        assert entry.all(Special) == [event for event in events if event is not plain]
        assert entry.all(Event) == events

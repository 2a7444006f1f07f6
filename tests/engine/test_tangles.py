"""Programs whose conditions would make every later guard large."""

from gradsight.engine.outcomes import analyse_file
from gradsight.project.files import Project
from harness import PRELUDE

BUG = "F.cross_entropy(model(x), y, reduction='none').backward()\n"


def guards_and_rules(workspace, code):
    path = workspace.write("train.py", code, PRELUDE)
    outcome = analyse_file(Project(workspace.root), path, frozenset([path]))
    guards = outcome.trace.logic.size
    assert not outcome.shortfalls
    return guards, [finding.rule for finding in outcome.judged().findings]


def flags(count):
    added = "".join(
        f"parser.add_argument('--{side}{n}', action='store_true')\n" for side in "ab" for n in range(count)
    )
    tested = "".join(f"{side}{n} = bool(args.{side}{n})\n" for side in "ab" for n in range(count))
    return f"import argparse\nparser = argparse.ArgumentParser()\n{added}args = parser.parse_args()\n{tested}"


def test_many_checks_inside_a_try(workspace):
    checks = "".join(f"    if a{n} and b{n}:\n        raise ValueError\n" for n in range(20))
    code = f"{flags(20)}try:\n{checks}    {BUG}except ValueError:\n    pass\n"
    guards, rules = guards_and_rules(workspace, code)
    assert guards < 5_000 and rules == ["non-scalar-backward"]


def test_a_handler_still_gets_the_runs_that_fail_a_check(workspace):
    code = f"{flags(1)}try:\n    if not a0:\n        raise ValueError\nexcept ValueError:\n    {BUG}"
    assert guards_and_rules(workspace, code)[1] == ["non-scalar-backward"]


def test_whether_a_list_of_many_doubtful_items_is_empty(workspace):
    items = "".join(f"if a{n} and b{n}:\n    names.append({n})\n" for n in range(20))
    guards, rules = guards_and_rules(
        workspace, f"{flags(20)}names = []\n{items}if names:\n    print(names)\n{BUG}"
    )
    assert guards < 5_000 and rules == ["non-scalar-backward"]

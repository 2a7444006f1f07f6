"""Fixes that are tried in pools get the verdicts that they get alone, for much less work."""

import random
from pathlib import Path

import pytest

from gradsight.cli.main import main
from gradsight.engine import pooling, trials
from gradsight.engine.analysis import Analysis
from gradsight.engine.batch import check_files
from gradsight.engine.trials import Change, Difference, Shift
from gradsight.engine.verification import verified_fixes
from gradsight.project.files import Project
from gradsight.syntax.line_maps import LineMap
from gradsight.syntax.text import Edit, Position, Span, apply_edits
from harness import PRELUDE, run

IN_PLACE = "o{0} = torch.relu(model(x)); o{0} += 1; o{0}.sum().backward()\n"
KINDS = [
    IN_PLACE,
    # The write is seen through another name, so it cannot be made out of place.
    "o{0} = torch.relu(model(x))\nv{0} = o{0}\no{0} += 1\nv{0}.sum().backward()\n",
    # The fix adds a line.
    "o{0} = torch.sigmoid(model(x))\no{0}[0] = 0\no{0}.sum().backward()\n",
    "o{0} = F.cross_entropy(model(x), y, reduction='none')\no{0}.backward()\n",
    "o{0} = model(x).exp()\no{0}.sum().backward()\no{0}.mean().backward()\n",
    # Two writes, of which the first hides the second.
    "o{0} = torch.relu(model(x))\no{0} += 1\no{0} *= 2\no{0}.sum().backward()\n",
]
FILE = Path("a.py")


@pytest.fixture
def tried(monkeypatch):
    scripts = []

    def analyse(project, script, analyse=trials.analyse_file, **options):
        scripts.append(script)
        return analyse(project, script, **options)

    monkeypatch.setattr(trials, "analyse_file", analyse)
    return scripts


def repeated(count):
    return "".join(IN_PLACE.format(number) for number in range(count))


@pytest.mark.parametrize(("count", "most"), [(30, 7), (120, 9)])
def test_trials_hardly_grow_with_the_findings_and_each_gets_its_fix(workspace, tried, count, most):
    path = workspace.write("a.py", repeated(count), PRELUDE)
    checked = check_files(Project(workspace.root), [path])
    assert [checked.fixes[finding][0].safe for finding in checked.findings] == [True] * count
    assert len(tried) <= most


def test_many_fixes_go_in_with_few_trials_and_the_program_runs(workspace, tried):
    path = workspace.write("a.py", repeated(60), PRELUDE)
    assert main(["check", "--fix", "--no-cache", str(path)]) == 0
    assert len(tried) <= 2 * 8 + 1
    assert run(path.read_text())["o59"].min() >= 1


def test_a_pool_gives_each_finding_the_fixes_that_it_gets_alone(workspace, tried):
    kinds = random.Random(0).sample(KINDS + KINDS[:1] * 8 + KINDS[2:5] * 3, 23)
    path = workspace.write("a.py", "".join(kind.format(n) for n, kind in enumerate(kinds)), PRELUDE)
    checked = check_files(Project(workspace.root), [path])
    pooled, analysis = len(tried), Analysis(Project(workspace.root))
    alone = [verified_fixes(analysis, finding) for finding in analysis.findings([path])]
    assert [checked.fixes[finding] for finding in checked.findings] == alone
    assert pooled < len(tried) - pooled
    assert any(f.proposals[0] not in checked.fixes[f] for f in checked.findings if f.proposals)


def change(line):
    return Change((Edit(Span(FILE, Position(line, 1), Position(line, 2)), "x"),), frozenset())


@pytest.mark.parametrize("seed", range(40))
def test_no_change_hides_or_takes_the_credit_for_what_another_does(seed):
    chance = random.Random(seed)
    changes = [change(line) for line in range(1, chance.randint(14, 90))]
    losing, breaking, hidden, hiding, idle, helping = (
        chance.sample(changes, count) for count in (chance.randint(0, 4), chance.randint(0, 1), 1, 1, 1, 1)
    )

    def trial(made):
        if set(breaking) & set(made):
            return {Difference(Shift.UNCHECKED)}
        cured = [each for each in made if each not in idle] + idle * (helping[0] in made)
        found = {Difference(Shift.CURED, "rule", (FILE, each.edits[0].span.start.line)) for each in cured}
        if set(losing) & set(made):
            found.add(Difference(Shift.LOST_WRITE))
        if hidden[0] in made and hiding[0] not in made:
            found.add(Difference(Shift.TYPE_MIXUP))
        return found

    found = pooling.differences_of_each({each: [] for each in changes}, trial)
    assert found == {each: trial([each]) for each in changes}


@pytest.mark.parametrize("seed", range(20))
def test_a_line_map_follows_every_line_that_is_not_edited(seed):
    chance, text = random.Random(seed), "".join(f"line {number}\n" for number in range(1, 41))
    edits, untouched = [], set(range(1, 41))
    for first in chance.sample(range(1, 38, 4), 5):
        last = first + chance.randint(0, 2)
        edits.append(Edit(Span(FILE, Position(first, 2), Position(last, 3)), "x\n" * chance.randint(0, 3)))
        untouched -= set(range(first, last + 1))
    lines, edited = LineMap(edits), apply_edits(text, edits).splitlines()
    for number in untouched:
        moved = lines.after(FILE, Position(number, 1))
        assert (edited[moved - 1], lines.before(FILE, moved)) == (f"line {number}", number)


def test_a_lost_write_is_noticed_below_a_change_that_adds_a_line(workspace):
    path = workspace.write("a.py", KINDS[1].format(0), PRELUDE)
    analysis = Analysis(Project(workspace.root))
    losing = Change.of(analysis.findings([path])[0].proposals[0])
    adding = Change((Edit(Span(path, Position(2, 1), Position(2, 1)), "pass\n"),), frozenset())
    lost = Difference(Shift.LOST_WRITE, line=(path, losing.edits[0].span.start.line))
    assert lost in trials.differences(analysis, path, [adding, losing])


def test_fixes_that_all_fail_take_few_trials_too(workspace, tried):
    path = workspace.write("a.py", "".join(KINDS[1].format(number) for number in range(60)), PRELUDE)
    checked = check_files(Project(workspace.root), [path])
    assert len(checked.findings) == 60
    assert all(finding.proposals[0] not in checked.fixes[finding] for finding in checked.findings)
    assert len(tried) <= 8 * len(checked.findings[0].proposals) < 60

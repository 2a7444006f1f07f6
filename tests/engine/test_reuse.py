"""Results depend neither on what is kept from earlier states, nor on workers or the order of files."""

import os
import random
from pathlib import Path

import pytest

from gradsight.engine import batch, kept_traces
from gradsight.engine.analysis import Analysis, Underway
from gradsight.engine.verification import verified_fixes
from gradsight.project import parsed
from gradsight.project.files import Project
from gradsight.project.resolver import Resolver
from harness import IMPORTS, PRELUDE

CASES = Path(__file__).parents[2] / "fixtures" / "cases"
TRAIN = PRELUDE + "from losses import score\nscore(model(x), y).backward()\n"
LOSSES = IMPORTS + "def score(a, b):\n    return F.cross_entropy(a, b, reduction={!r})\n"
ENGINE = "def fit(model, criterion, x, y):\n    criterion(model(x), y).backward()\n"
CALLER = PRELUDE + "from engine import fit\nfit(model, nn.CrossEntropyLoss(reduction={!r}), x, y)\n"
BY_CONFIG = IMPORTS + (
    "import argparse, yaml\nparser = argparse.ArgumentParser()\n"
    "parser.add_argument('--config', default='mean.yaml')\n"
    "settings = yaml.safe_load(open(parser.parse_args().config))\n"
    "if settings['reduction'] == 'sum':\n"
    "    module = __import__('los' + 'ses')\n"
    "    module.score(torch.randn(8, 3, requires_grad=True), torch.randint(3, (8,))).backward()\n"
)
VERSIONS = {
    "train.py": [TRAIN, TRAIN.replace(").backward", ").sum().backward"), TRAIN + "def broken(:\n"],
    "losses.py": [LOSSES.format("none"), LOSSES.format("mean"), "from other import score\n", None],
    "losses/__init__.py": [LOSSES.format("none"), None, None, None],
    "other.py": [LOSSES.format("none"), LOSSES.format("sum"), None],
    "engine.py": [ENGINE, "\n" + ENGINE],
    "main.py": [CALLER.format("none"), CALLER.format("sum"), "import torch\n", None],
}


def plain(findings):
    return [(f.rule, f.severity, f.message, f.span, f.related, f.proposals) for f in findings]


@pytest.mark.parametrize("cached_characters", [0, parsed.MAX_CHARACTERS])
def test_every_state_of_a_long_history_agrees_with_a_fresh_start(cached_characters, tmp_path, monkeypatch):
    monkeypatch.setattr(parsed, "MAX_CHARACTERS", cached_characters)
    chance, unsaved, analysis, seen = random.Random(0), {}, None, set()
    shown = [tmp_path / "train.py", tmp_path / "engine.py"]
    for step in range(250):
        name = chance.choice(list(VERSIONS))
        path, text = tmp_path / name, chance.choice(VERSIONS[name])
        unsaved.pop(path, None)
        if text is None:
            path.unlink(missing_ok=True)
        elif chance.random() < 0.3:
            unsaved[path] = text
        else:
            path.parent.mkdir(exist_ok=True)
            path.write_text(text)
            os.utime(path, (step, step))
        analysis = Analysis(Project(tmp_path, unsaved, analysis and analysis.project), unsaved, analysis)
        if chance.random() < 0.8:
            found = plain(analysis.findings(shown))
            assert found == plain(Analysis(Project(tmp_path, unsaved)).findings(shown)), step
            seen.add(len(found))
    assert seen == {0, 1, 2}


def test_only_an_edit_to_what_a_file_reads_makes_it_run_again(workspace):
    train, losses = (
        workspace.write("train.py", TRAIN, ""),
        workspace.write("losses.py", LOSSES.format("none"), ""),
    )
    first = Analysis(Project(workspace.root), [train])
    before = first.outcome(train)
    assert first.read(train) == {train, losses}
    second = Analysis(
        Project(workspace.root, {workspace.root / "new.py": "x = 1"}, first.project), [train], first
    )
    assert second.outcome(train) is before
    third = Analysis(Project(workspace.root, {losses: LOSSES.format("sum")}, second.project), [train], second)
    assert before.findings and not third.findings([train])


def test_traces_without_room_go_but_not_their_findings_nor_those_of_the_hovered_file(workspace, monkeypatch):
    monkeypatch.setattr(kept_traces, "MAX_WEIGHT", 0)
    workspace.write("losses.py", LOSSES.format("none"), "")
    hovered, dropped, latest, new = paths = [workspace.write(f"{name}.py", TRAIN, "") for name in "abcd"]
    analysis = Analysis(Project(workspace.root), paths)
    with analysis.focus_on(hovered):
        analysis.trace(hovered)
    before = {path: analysis.outcome(path) for path in (hovered, dropped, latest, new)}
    analysis = Analysis(Project(workspace.root, {}, analysis.project), paths, analysis)
    assert analysis.outcome(dropped).findings is before[dropped].findings != []
    assert all(analysis.trace(path) is before[path].trace for path in (hovered, latest, new))
    assert analysis.trace(dropped) not in (None, before[dropped].trace)


def test_releasing_memory_keeps_the_findings_and_the_traces_of_the_hover(workspace, monkeypatch):
    monkeypatch.setattr(kept_traces, "MAX_CROWDED_WEIGHT", 0)
    workspace.write("losses.py", LOSSES.format("none"), "")
    hovered, latest = paths = [workspace.write(f"{name}.py", TRAIN, "") for name in "ab"]
    analysis = Analysis(Project(workspace.root), paths)
    with analysis.focus_on(hovered):
        analysis.trace(hovered)
    before = {path: analysis.outcome(path) for path in paths}
    analysis.release()
    assert analysis.outcome(latest).findings is before[latest].findings != []
    assert analysis.trace(hovered) is before[hovered].trace
    assert analysis.trace(latest) not in (None, before[latest].trace)


def test_states_share_one_copy_of_a_text(workspace):
    path, first = workspace.write("train.py", TRAIN, ""), Project(workspace.root)
    assert first.text(path) is Project(workspace.root, {}, first).text(path)


def test_a_file_that_is_saved_after_a_state_read_it_is_read_again_by_the_next(workspace):
    engine, main = workspace.write("engine.py", ENGINE, ""), workspace.write("main.py", "import torch\n", "")
    first = Project(workspace.root)
    first.text(main)
    main.write_text(CALLER.format("none"))
    assert Analysis(first).all_roots(engine) == [engine]
    assert Analysis(Project(workspace.root, {}, first)).all_roots(engine) == [engine, main]


@pytest.mark.parametrize("is_old_first", [True, False])
def test_states_that_share_a_trace_each_judge_it_with_their_own_configs(is_old_first, workspace):
    for name in ("mean", "sum"):
        workspace.write(f"{name}.yaml", f"reduction: {name}\nnet: nets.{name}\n", "")
    workspace.write("run.sh", "python train.py --config mean.yaml\npython train.py --config sum.yaml\n", "")
    losses = workspace.write("losses.py", LOSSES.format("none"), "")
    train = workspace.write("train.py", BY_CONFIG, "")

    def state(reduction, earlier=None):
        unsaved = {losses: LOSSES.format(reduction)}
        return Analysis(Project(workspace.root, unsaved, earlier and earlier.project), [train], earlier)

    old = state("none")
    trace = old.trace(train)
    new = state("mean", old)
    assert new.trace(train) is trace
    for analysis in (old, new) if is_old_first else (new, old):
        assert bool(analysis.outcome(train).findings) == (analysis is old)
        assert losses in analysis.read(train)
    assert state("mean", new).outcome(train) is new.outcome(train)
    assert state("none", new).outcome(train).findings


def test_abandoned_work_leaves_nothing_behind(workspace):
    class Stale(BaseException):
        pass

    workspace.write("main.py", CALLER.format("none") + "x = x + 1\n" * 40, "")
    engine = workspace.write("engine.py", ENGINE, "")
    expected = plain(Analysis(Project(workspace.root)).findings([engine]))
    for allowed in range(8):
        analysis, left = Analysis(Project(workspace.root), [engine]), [allowed]

        def checkpoint(left=left):
            left[0] -= 1
            if left[0] == -1:
                raise Stale

        analysis.checkpoint = checkpoint
        with pytest.raises(Stale):
            analysis.findings([engine])
        assert plain(analysis.findings([engine])) == expected != []


def test_work_that_interrupts_an_analysis_waits_for_its_trace_but_not_for_its_rules(workspace):
    workspace.write("losses.py", LOSSES.format("none"), "")
    train = workspace.write("train.py", TRAIN, "")
    analysis, waits, traces = Analysis(Project(workspace.root), [train]), [], set()

    def checkpoint():
        with pytest.raises(Underway):
            analysis.outcome(train)
        try:
            traces.add(analysis.trace(train))
        except Underway as needed:
            assert not needed.is_over()
            waits.append(needed)

    analysis.checkpoint = checkpoint
    (finding,) = analysis.outcome(train).findings
    analysis.checkpoint = lambda: None
    assert waits and all(needed.is_over() for needed in waits)
    assert traces == {analysis.trace(train)}
    assert verified_fixes(analysis, finding)


@pytest.mark.thorough
def test_workers_and_order_change_nothing():
    paths = sorted(CASES.rglob("*.py"))[::12]
    analysis = Analysis(Project(CASES))
    expected = analysis.findings(paths)
    for workers, order in ((1, paths[::-1]), (3, paths)):
        checked = batch.check_files(Project(CASES), order, workers=workers)
        assert plain(checked.findings) == plain(expected) != []
        assert [checked.fixes[f] for f in checked.findings] == [verified_fixes(analysis, f) for f in expected]


def test_workers_get_the_indexes_that_others_made(workspace, monkeypatch):
    monkeypatch.setattr("gradsight.engine.workers.MIN_SHARED_INDEXES", 2)
    paths = [workspace.write("train.py", TRAIN, ""), workspace.write("losses.py", LOSSES.format("none"), "")]
    project = Project(workspace.root)
    checked = batch.check_files(project, paths, workers=2)
    assert project.indexes.keys() == set(paths)
    assert plain(checked.findings) == plain(Analysis(Project(workspace.root)).findings(paths)) != []


def _dies_on_fatal(analysis, path, analyse=batch._analyse):
    if path.name == "fatal.py":
        os._exit(9)
    return analyse(analysis, path)


def test_a_worker_that_dies_costs_one_file(workspace, monkeypatch):
    monkeypatch.setattr(batch, "_analyse", _dies_on_fatal)
    paths = [workspace.write(name, "model(x).backward()", PRELUDE) for name in ("a.py", "fatal.py", "z.py")]
    checked = batch.check_files(Project(workspace.root), paths, workers=2)
    assert [finding.span.path.name for finding in checked.findings] == ["a.py", "z.py"]
    assert [path.name for path, result in checked.results.items() if result.shortfalls] == ["fatal.py"]


def test_the_call_graph_resolves_again_only_what_an_edit_may_have_changed(workspace, monkeypatch):
    resolved = []

    def targets(self, path, dotted, *rest, targets=Resolver.targets):
        resolved.append((path.name, dotted))
        return targets(self, path, dotted, *rest)

    monkeypatch.setattr(Resolver, "targets", targets)
    losses = workspace.write("losses.py", LOSSES.format("none"), "")
    train = workspace.write("train.py", "from losses import score\ndef fit(a, b):\n    score(a, b)\n", "")
    first = Project(workspace.root)
    Analysis(first).outcome(train)
    assert ("losses.py", "F.cross_entropy") in resolved
    resolved.clear()
    second = Project(workspace.root, {train: train.read_text() + "    print(a)\n"}, first)
    analysis = Analysis(second)
    assert analysis.read(train) == {train, losses}
    assert resolved == [("train.py", "print")]
    edited = losses.read_text().replace("import torch\n", "import torch, other as F\n")
    Analysis(Project(workspace.root, {losses: edited}, second)).outcome(train)
    assert ("losses.py", "F.cross_entropy") in resolved

import pytest

from gradsight.engine.settings import ProbeSettings, Settings, settings_for


@pytest.fixture
def read(tmp_path):
    def call(table, folder="."):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        (tmp_path / folder / "pyproject.toml").write_text(f"[tool.gradsight]\n{table}")
        return settings_for(tmp_path / folder / "train.py")

    return call


def test_every_key(read, tmp_path):
    settings = read("""
        select = ["step-order", "unused-loss"]
        ignore = ["unused-loss"]
        severity = { step-order = "hint" }
        exclude = ["old", "./gen/*.py", "!gen/keep.py"]
        src = ["libs"]
        probe = { entry = "run.py", args = ["--lr", "1"], device = "cpu", replicas = 2, timeout = 1.5 }
    """)
    assert settings.problems == ()
    enabled = [settings.is_enabled(rule) for rule in ("step-order", "unused-loss", "loss-broadcast")]
    assert enabled == [True, False, False]
    assert (settings.severity, settings.src) == ({"step-order": "hint"}, (tmp_path / "libs",))
    assert settings.probe == ProbeSettings(tmp_path / "run.py", ("--lr", "1"), "cpu", 2, 1.5)
    names = ["a/old/b.py", "gen/a.py", "gen/keep.py", "a/gen/a.py", "older.py"]
    assert [name for name in names if settings.is_excluded(tmp_path / name)] == names[:2]


def test_the_nearest_file_with_a_table_applies_alone(read, tmp_path):
    read('ignore = ["step-order"]')
    assert read('ignore = ["unused-loss"]', "a").ignore == {"unused-loss"}
    (tmp_path / "a/pyproject.toml").write_text('[project]\ndependencies = ["gradsight"]\n')
    assert settings_for(tmp_path / "a/train.py").ignore == {"step-order"}


@pytest.mark.parametrize(
    ("table", "said"),
    [
        ("selct = []", 'tool.gradsight: unknown key "selct"; did you mean "select"?'),
        ('ignore = ["unused_los"]', 'ignore: unknown rule "unused_los"; did you mean "unused-loss"?'),
        ('select = "step-order"', 'select: expected a list of strings; did you mean ["step-order"]?'),
        ('severity = {step-order = "warn"}', 'step-order: unknown value "warn"; did you mean "warning"?'),
        ('severity = {zero-grad = "hint"}', 'did you mean "missing-zero-grad"?'),
        ('probe = {device = "cuda:0"}', 'probe.device: unknown value "cuda:0"; did you mean "cuda"?'),
        ("probe = {replicas = true}", "probe.replicas: expected a whole number"),
        ("probe = {timeout = nan}", "probe.timeout: expected a number of seconds"),
        ("probe = 3", "probe: expected a table"),
        ('interpreter = "python"', "set in the editor only"),
        ("select = [", "it is not valid TOML"),
    ],
)
def test_a_broken_setting_is_named_with_the_nearest_valid_value(table, said, read, tmp_path):
    (problem,) = read(table).problems
    assert problem.startswith(f"{tmp_path / 'pyproject.toml'}: ") and said in problem


def test_a_misspelt_selection_turns_nothing_off(read):
    assert read('select = ["step-ordr"]').is_enabled("step-order")


def test_a_stored_null_leaves_the_choice_to_pyproject(read, tmp_path):
    base = read(
        'ignore = ["step-order"]\nseverity = {unused-loss = "hint"}\n'
        'probe = {entry = "train.py", args = ["--fast"], batch = "torch.rand(2)"}'
    )
    stored = dict.fromkeys(["select", "ignore", "severity", "exclude", "src"])
    stored["probe"] = dict.fromkeys(["entry", "args", "batch"])
    assert base.probe.args and not base.problems
    assert base.overridden(stored, tmp_path) == base


def test_the_editor_wins_where_it_says_something(read, tmp_path):
    base = read('ignore = ["step-order"]\nprobe = {device = "cpu", replicas = 2}')
    settings = base.overridden({"ignore": None, "probe": {"replicas": 4, "device": None}}, tmp_path)
    assert (settings.ignore, settings.probe.device, settings.probe.replicas) == ({"step-order"}, "cpu", 4)
    assert base.overridden({"select": ["step-order"]}, tmp_path).is_enabled("step-order")
    assert Settings().overridden({"run": "onsave"}, tmp_path).problems[0].startswith("editor settings: run: ")

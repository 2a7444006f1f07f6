"""The user's files stay as they are, and the program carries on as if its writes had worked."""

import os
import sqlite3
import subprocess
import sys
import textwrap
from contextlib import closing
from pathlib import Path

import pytest
from probing import STEP, Probed, probe

from gradsight.probe.runner import RUNTIME
from gradsight.probe_runtime import landlock, overlay
from harness import PRELUDE

IMPORTS = "import glob, io, numpy, os, shutil, sqlite3, subprocess, sys, tempfile\nfrom pathlib import Path\n"
RAISES = """
def raises(kind, function, *args):
    try:
        function(*args)
    except kind as error:
        return error
    raise AssertionError(f"no {kind.__name__}")
"""
# Each also runs without the probe, so that the operating system itself vouches for what it asserts.
PROGRAMS = {
    "open": """
        open("log.txt", "a").write("new\\n")
        assert open("log.txt").read() == "old\\n" + "new\\n"
        with open("ckpt/best.pt", "r+b") as file:
            file.write(b"W")
            assert file.name == "ckpt/best.pt"
        assert open("ckpt/best.pt").read() == "Weights"
        print("gone", file=open("ckpt/old/first.pt", "w"))
        assert os.path.getsize("ckpt/old/first.pt") == 5
        assert raises(FileExistsError, open, "log.txt", "x").filename == "log.txt"
        assert raises(FileNotFoundError, open, "no/such.txt", "w").filename == "no/such.txt"
        raises(IsADirectoryError, open, "ckpt", "w")
        raises(NotADirectoryError, open, "log.txt/x", "w")
        open(os.devnull, "w").write("x"), open("/dev/stderr", "a").write("x")
    """,
    "descriptors": """
        os.write(os.open("log.txt", os.O_WRONLY | os.O_TRUNC), b"a")
        io.FileIO("log.txt", "a").write(b"b")
        assert isinstance(open("log.txt", "rb").raw, io.FileIO)
        folder = os.open("ckpt", os.O_RDONLY)
        os.write(os.open("best.pt", os.O_WRONLY | os.O_APPEND, dir_fd=folder), b"!")
        os.rename("best.pt", "moved.pt", src_dir_fd=folder, dst_dir_fd=folder)
        assert sorted(os.listdir(folder)) == ["moved.pt", "old"]
        os.truncate("ckpt/old/first.pt", 1), os.chmod("log.txt", 0o600), os.utime("log.txt", (5, 5))
        assert (open("log.txt").read(), open("ckpt/moved.pt").read()) == ("ab", "weights!")
        assert (os.stat("log.txt").st_mode & 0o777, os.path.getmtime("log.txt")) == (0o600, 5)
    """,
    "pathlib": """
        run = Path("runs/1")
        run.mkdir(parents=True), run.mkdir(exist_ok=True)
        (run / "a.txt").write_text("a"), (run / "b.txt").touch()
        (run / "a.txt").replace("log.txt")
        Path("ckpt/best.pt").rename(run / "best.pt")
        Path("ckpt/old/first.pt").unlink(), Path("ckpt/old").rmdir()
        assert sorted(map(str, Path().rglob("*.pt"))) == ["runs/1/best.pt"]
        assert glob.glob("**/*.pt", recursive=True) == ["runs/1/best.pt"]
        assert Path("log.txt").read_text() == "a" and list(Path("ckpt").iterdir()) == []
        assert (run / "b.txt").resolve() == Path.cwd() / "runs/1/b.txt"
        raises(OSError, Path("runs").rmdir), raises(FileNotFoundError, Path("ckpt/best.pt").unlink)
    """,
    "shutil": """
        shutil.copytree("ckpt", "backup"), shutil.rmtree("ckpt")
        assert not os.path.exists("ckpt/best.pt") and "ckpt" not in os.listdir()
        os.makedirs("ckpt/old")
        assert list(os.walk("ckpt")) == [("ckpt", ["old"], []), ("ckpt/old", [], [])]
        shutil.copy2("log.txt", "ckpt/best.pt"), shutil.move("backup", "ckpt")
        assert open("ckpt/backup/old/first.pt").read() == "first"
        shutil.unpack_archive(shutil.make_archive("all", "gztar", "ckpt"), "again")
        assert open("again/best.pt").read() == "old\\n"
    """,
    "renamed folder": """
        log = open("ckpt/old/log", "w", buffering=1)
        os.rename("ckpt", "earlier"), os.mkdir("ckpt")
        log.write("still open\\n")
        assert os.listdir("ckpt") == [] and open("earlier/old/log").read() == "still open\\n"
        assert open("earlier/best.pt").read() == "weights"
    """,
    "links": """
        open("latest", "w").write("through")
        assert open("ckpt/best.pt").read() == "through"
        os.remove("latest"), os.symlink("log.txt", "latest"), open("latest", "a").write("!")
        os.link("ckpt/old/first.pt", "hard"), open("hard", "a").write("!")
        os.symlink(os.path.abspath("ckpt"), outside := os.path.join(tempfile.mkdtemp(), "link"))
        os.remove(os.path.join(outside, "best.pt"))
        assert [open(name).read() for name in ("log.txt", "ckpt/old/first.pt")] == ["old\\n!", "first!"]
        assert os.readlink("latest") == "log.txt" and os.listdir("ckpt") == ["old"]
    """,
    "temporary files": """
        for folder in (None, "ckpt"):
            with tempfile.NamedTemporaryFile("w", dir=folder, delete=False) as file:
                file.write(str(folder))
            shutil.move(file.name, "ckpt/best.pt")
            assert open("ckpt/best.pt").read() == str(folder)
        with tempfile.TemporaryDirectory(dir=".") as folder, tempfile.TemporaryFile(dir=".") as file:
            shutil.move("log.txt", folder), file.write(b"x")
        assert not os.path.exists("log.txt") and not os.path.exists(folder)
    """,
    "working directory": """
        start = os.getcwd()
        os.makedirs("outputs/today"), os.chdir("outputs/today")
        assert os.getcwd() == os.path.join(start, "outputs/today")
        open("../../log.txt", "a").write("!"), torch.save(1, "here.pt")
        assert open("../../ckpt/best.pt").read() == "weights" and os.listdir() == ["here.pt"]
    """,
    "torch and numpy": """
        torch.save(model.state_dict(), "ckpt/best.pt")
        assert torch.equal(torch.load(Path("ckpt/best.pt"), mmap=True)["bias"], model.bias)
        torch.jit.save(torch.jit.script(model), "log.txt")
        torch.jit.trace(model, x).save("ckpt/old/first.pt")
        assert torch.equal(torch.jit.load("log.txt")(x), torch.jit.load("ckpt/old/first.pt")(x))
        torch.from_file("data.db", shared=True, size=2, dtype=torch.uint8).fill_(65)
        assert open("data.db", "rb").read(3) == b"AAL"
        numpy.ones(2, "u1").tofile("log.txt"), numpy.savez("ckpt/all", a=[1])
        numpy.memmap("log.txt", mode="r+")[:1] = 7
        assert [*numpy.fromfile("log.txt", "u1"), *numpy.load("ckpt/all.npz")["a"]] == [7, 1, 1]
    """,
    "sqlite and logging": """
        import logging.handlers, shelve
        for target, uri in (("data.db", False), ("file:data.db?mode=rw", True)):
            with sqlite3.connect(target, uri=uri) as database:
                database.execute("insert into runs values (2)")
        assert sqlite3.connect("data.db").execute("select sum(n) from runs").fetchone() == (5,)
        handler = logging.handlers.RotatingFileHandler("log.txt", backupCount=1)
        handler.doRollover()
        assert (open("log.txt").read(), open("log.txt.1").read()) == ("", "old\\n")
        with shelve.open("shelf") as shelf:
            shelf["a"] = 1
        assert shelve.open("shelf")["a"] == 1
    """,
    "modules": """
        import helper
        os.mkdir("made"), Path("made/config.py").write_text("RATE = 3")
        import importlib; importlib.invalidate_caches()
        from made.config import RATE
        assert RATE + helper.ONE == 4
    """,
    "workers": """
        class Cached(torch.utils.data.Dataset):
            def __len__(self):
                return 2
            def __getitem__(self, index):
                Path(f"ckpt/{index}.cache").write_text("x"), open("log.txt", "a").write("w")
                return torch.ones(1)
        list(torch.utils.data.DataLoader(Cached(), num_workers=2))
        assert len(glob.glob("ckpt/*.cache")) == 2 and open("log.txt").read() == "old\\nww"
    """,
    "other programs": """
        os.system("mkdir -p runs/a && cp ckpt/*.pt runs/a; rm -rf ckpt")
        subprocess.run(["mv", "log.txt", "runs"], check=True)
        subprocess.run([sys.executable, "-c", "open('log.txt', 'a').write('!')"], cwd="runs", env={})
        assert os.listdir("runs/a") == ["best.pt"] and open("runs/log.txt").read() == "old\\n!"
        assert not os.path.exists("ckpt") and subprocess.check_output("echo hi 2>&1", shell=True) == b"hi\\n"
    """,
}
pytestmark = pytest.mark.skipif(os.name == "nt", reason="the programs are written for POSIX")


def lay_out(folder):
    (folder / "ckpt/old").mkdir(parents=True)
    files = {
        "log.txt": "old\n",
        "ckpt/best.pt": "weights",
        "ckpt/old/first.pt": "first",
        "helper.py": "ONE = 1",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    (folder / "latest").symlink_to("ckpt/best.pt")
    with closing(sqlite3.connect(folder / "data.db")) as database:
        database.executescript("create table runs (n); insert into runs values (1)")
    return folder


def state(folder):
    return {
        path: (path.lstat().st_mtime_ns, path.lstat().st_mode, path.is_file() and path.read_bytes())
        for path in [folder, *folder.rglob("*")]
    }


def guarded(workspace, code):
    script = workspace.write("train.py", IMPORTS + RAISES + textwrap.dedent(code) + STEP, PRELUDE)
    before = state(lay_out(workspace.root))
    probed = Probed(script)
    assert state(workspace.root) == before
    probed.assert_passes()
    return probed


@pytest.mark.parametrize("name", PROGRAMS)
def test_nothing_changes_and_the_program_sees_its_writes(name, workspace):
    guarded(workspace, PROGRAMS[name])


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", sorted(PROGRAMS.keys() - {"modules", "workers"}))
def test_the_programs_assert_what_really_happens(name, tmp_path, monkeypatch):
    monkeypatch.chdir(lay_out(tmp_path))
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "ckpt/.."))
    before = state(tmp_path)
    exec(PRELUDE + IMPORTS + RAISES + textwrap.dedent(PROGRAMS[name]), {})
    assert state(tmp_path) != before


def append_through(view, entry, text):
    with open(view.writable(entry), "a") as file:
        file.write(text)


def refuse_hard_links(*_):
    raise PermissionError


@pytest.mark.parametrize("link", [os.link, refuse_hard_links])
def test_two_processes_that_both_find_a_file_unchanged_share_one_copy(link, tmp_path, monkeypatch):
    monkeypatch.setattr(overlay.real, "link", link)
    log, scratch = lay_out(tmp_path / "project") / "log.txt", tmp_path / "scratch"
    scratch.mkdir()
    first, second = overlay.Overlay(str(scratch), []), overlay.Overlay(str(scratch), [])
    outdated = second.find(str(log))
    append_through(first, first.find(str(log)), "1")
    append_through(second, outdated, "2")
    assert Path(first.location(first.find(str(log)))).read_text() == "old\n12"
    assert (log.read_text(), sorted(os.listdir(scratch))) == ("old\n", ["hidden", "upper"])


def test_a_command_that_cannot_be_imitated_is_left_out(workspace):
    code = "os.system('echo new > log.txt'), subprocess.run(['sh', '-c', 'find . -delete'], check=True)\n"
    assert guarded(workspace, code).result.notes == [
        "`echo new > log.txt` was not run, since it would change files.",
        "`find . -delete` was not run, since it would change files.",
    ]


def test_a_way_around_the_overlay_is_refused_without_the_kernels_help(tmp_path):
    folder, scratch = lay_out(tmp_path / "project"), tmp_path / "scratch"
    scratch.mkdir()
    code = f"""
import posix, runpy
runpy.run_path({str(RUNTIME)!r})["load"]("session")._guard({str(scratch)!r}, [], audits=True)
raises(PermissionError, posix.remove, "log.txt"), raises(PermissionError, posix.open, "log.txt", 1)
"""
    before = state(folder)
    code += textwrap.dedent(PROGRAMS["shutil"])
    subprocess.run([sys.executable, "-Bc", IMPORTS + RAISES + code], cwd=folder, check=True)
    assert state(folder) == before


def test_the_kernel_refuses_a_native_write(workspace):
    if sys.platform != "linux" or not landlock.version():
        pytest.skip("needs Linux 5.19 with Landlock")
    guarded(workspace, "import ctypes\nassert ctypes.CDLL(None).unlink(b'log.txt') == -1\n")


def test_no_exit_handler_runs_once_the_probe_has_seen_enough(tmp_path):
    code = """
        import atexit
        atexit.register(print, "uploading")
        try:
            while True:
                optimizer.zero_grad()
                F.cross_entropy(model(x), y).backward()
                optimizer.step()
        finally:
            print("saving")
    """
    probed = probe(tmp_path, code)
    assert (probed.verdict, probed.report.steps, probed.output) == ("passed", 2, "")


def test_trackers_are_off_even_if_the_script_asks_for_them(workspace):
    workspace.write("wandb.py", "def init(**options):\n    return options['mode']\n", prelude="")
    workspace.write("mlflow.py", "def set_tracking_uri(uri):\n    return uri\n", prelude="")
    code = """
        import mlflow, wandb
        assert os.environ["WANDB_MODE"] == wandb.init(mode="online") == "disabled"
        assert mlflow.set_tracking_uri("the-team's") == os.environ["MLFLOW_TRACKING_URI"]
    """
    guarded(workspace, code)


RANDOM_OPERATIONS = """
import os, random, shutil
from pathlib import Path

NAMES = "log.txt latest new ckpt ckpt/best.pt ckpt/old ckpt/old/first.pt new/best.pt ckpt/../new".split()
OPERATIONS = [
    lambda a, b: open(a, "w").write(b), lambda a, b: open(a, "a").write(b),
    lambda a, b: open(a, "x").write(b),
    lambda a, b: os.mkdir(a), lambda a, b: os.rmdir(a), lambda a, b: os.remove(a), os.rename, os.rename,
    lambda a, b: shutil.rmtree(a), shutil.copyfile, lambda a, b: os.symlink(os.path.abspath(a), b),
]
for folder in sorted(os.listdir("trees")):
    os.chdir(os.path.join("trees", folder))
    random.seed(folder)
    for _ in range(25):
        try:
            random.choice(OPERATIONS)(random.choice(NAMES), random.choice(NAMES))
        except OSError:
            print("refused")
        found = [Path(top, name) for top, *lists in os.walk(".") for names in lists for name in names]
        print(folder, [(str(p), p.is_symlink(), p.is_file() and p.read_bytes()[:40]) for p in sorted(found)])
    os.chdir("../..")
"""


def test_random_operations_end_as_on_the_real_file_system(workspace):
    for seed in range(180, 195):
        lay_out(workspace.root / "trees" / str(seed))
    script, before = workspace.write("train.py", RANDOM_OPERATIONS, prelude=""), state(workspace.root)
    output = Probed(script).output
    assert state(workspace.root) == before
    real = subprocess.run(
        [sys.executable, script], cwd=workspace.root, capture_output=True, text=True, check=True
    )
    assert output.splitlines() == real.stdout.splitlines()

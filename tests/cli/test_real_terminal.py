"""The command as a process: on a terminal, in a pipe, and interrupted."""

import os
import pty
import re
import signal
import subprocess
import sys
from contextlib import suppress

import pytest
from command_samples import COMMAND, HINT, NOT_SCALAR, write

EAGER = "from gradsight.cli import main, progress; progress.QUIET_SECONDS = 0; exit(main.main())"
WITH_BAR = [sys.executable, "-c", EAGER]


def on_terminal(words, folder, when_shown=None, **variables):
    reader, writer = pty.openpty()
    process = subprocess.Popen(
        words,
        cwd=folder,
        stdout=writer,
        stderr=writer,
        env={**os.environ, **variables},
        start_new_session=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job inherits SIG_IGN
    )
    os.close(writer)
    shown = b""
    with open(reader, "rb", buffering=0) as screen, suppress(OSError):  # which is how Linux ends it
        while more := screen.read(65536):  # so this also waits for any worker that is left
            shown += more
            if when_shown and b"Checking" in shown:
                when_shown(process)
                when_shown = None
    return process.wait(), shown.decode()


@pytest.mark.parametrize("words", [["check"], ["explain", "step-order"]])
def test_colour_unless_it_is_declined(words, tmp_path):
    write(tmp_path, {"a.py": NOT_SCALAR})
    assert "\x1b[" in on_terminal([*COMMAND, *words], tmp_path)[1]
    plain = on_terminal([*COMMAND, *words], tmp_path, NO_COLOR="1")[1]
    assert "backward()" in plain and not re.search(r"\x1b\[[0-9;]*m", plain)


def test_a_progress_bar_on_a_terminal_only(tmp_path):
    write(tmp_path, {"a.py": NOT_SCALAR})
    assert "Checking" in on_terminal([*WITH_BAR, "check"], tmp_path)[1]
    piped = subprocess.run([*WITH_BAR, "check"], cwd=tmp_path, capture_output=True, text=True)
    assert (piped.returncode, piped.stderr) == (1, "") and "\x1b" not in piped.stdout


def test_ctrl_c_leaves_no_traceback_and_shows_the_cursor(tmp_path):
    write(tmp_path, {f"a{number}.py": NOT_SCALAR * 20 for number in range(300)})
    status, shown = on_terminal(
        [*WITH_BAR, "check"], tmp_path, lambda process: os.killpg(process.pid, signal.SIGINT)
    )
    assert status == 130 and "Traceback" not in shown
    assert shown.rfind("\x1b[?25h") >= shown.rfind("\x1b[?25l")


@pytest.mark.parametrize(("words", "colour"), [(["check"], ""), (["check"], "1"), (["--help"], "")])
def test_a_closed_pipe_is_quiet(words, colour, tmp_path):
    write(tmp_path, {"a.py": NOT_SCALAR})
    reader, writer = os.pipe()
    os.close(reader)
    variables = {**os.environ, "FORCE_COLOR": colour}
    ended = subprocess.run(
        [*COMMAND, *words], cwd=tmp_path, stdout=writer, stderr=subprocess.PIPE, env=variables
    )
    os.close(writer)
    assert ended.returncode in (0, 1) and ended.stderr == b""


def test_closed_streams_leave_the_status_alone(tmp_path):
    write(tmp_path, {"a.py": HINT})
    assert (
        subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *COMMAND, "check"], cwd=tmp_path).returncode
        == 0
    )


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
def test_a_full_disk_gets_a_message(tmp_path):
    with open("/dev/full", "w") as full:
        ended = subprocess.run([*COMMAND, "explain"], stdout=full, stderr=subprocess.PIPE, text=True)
    assert (ended.returncode, ended.stderr) == (2, "gradsight: [Errno 28] No space left on device\n")


def test_a_narrow_encoding_loses_no_finding(tmp_path):
    write(tmp_path, {"损失.py": NOT_SCALAR})
    variables = {**os.environ, "PYTHONIOENCODING": "ascii"}
    ended = subprocess.run([*COMMAND, "check"], cwd=tmp_path, capture_output=True, env=variables)
    assert ended.stdout.startswith(rb"\u635f\u5931.py:8:1: error") and ended.stderr == b""


@pytest.mark.parametrize(
    ("words", "unpaid"),
    [
        (["--version"], {"rich", "pathspec", "pygls", "jedi", "gradsight.rules"}),
        (["server"], {"rich", "pathspec", "gradsight.cli.check"}),
        (["check", "--output-format", "json"], {"rich", "pathspec", "pygls"}),
    ],
)
def test_a_command_loads_only_what_it_needs(words, unpaid, tmp_path):
    write(tmp_path, {"a.py": NOT_SCALAR})
    started = [sys.executable, "-X", "importtime", *COMMAND[1:], *words]
    ended = subprocess.run(started, cwd=tmp_path, input="", capture_output=True, text=True)
    loaded = {line.rpartition("|")[2].strip() for line in ended.stderr.splitlines()}
    assert "gradsight.cli.main" in loaded and not loaded & {*unpaid, "torch"}

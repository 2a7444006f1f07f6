"""The oldest and the newest supported Python on this machine, to run gradsight with."""

import os
import re
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path

import pytest

import gradsight

OLDEST = (3, 10)
MORE = "GRADSIGHT_TEST_PYTHONS"  # further interpreters, separated as in PATH


@cache
def _installed():
    pyenv = Path(os.environ.get("PYENV_ROOT", Path.home() / ".pyenv"))
    on_path = (shutil.which(f"python3.{minor}") for minor in range(10, 20))
    found = {sys.version_info[:2]: sys.executable}
    for python in (
        *os.environ.get(MORE, "").split(os.pathsep),
        *pyenv.glob("versions/3.1*/bin/python"),
        *on_path,
    ):
        if python and not any(f"3.{minor}" in Path(python).name for _, minor in found):
            said = subprocess.run([python, "--version"], capture_output=True, text=True).stdout
            if version := re.match(r"Python 3\.(\d+)", said):
                found.setdefault((3, int(version[1])), str(python))
    return found


def python(which):
    found = _installed()
    if which == "oldest" and OLDEST not in found:
        pytest.skip(f"Python 3.10 is not installed; name one in {MORE}")
    return found[OLDEST if which == "oldest" else max(found)]


def environment():
    """gradsight's dependencies are pure Python, so any interpreter can borrow this one's."""
    borrowed = [entry for entry in sys.path if entry.endswith("site-packages")]
    return {
        **os.environ,
        "PYTHONPATH": os.pathsep.join([str(Path(gradsight.__file__).parents[1]), *borrowed]),
    }

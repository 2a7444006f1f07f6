import os

import pytest

from gradsight.syntax.faults import FATAL_SWITCH
from harness import Workspace

# Set on import, so that fixtures of every scope and the processes that tests start have it.
os.environ[FATAL_SWITCH] = "1"


@pytest.fixture
def swallowed_faults(monkeypatch):
    """Internal errors are treated as for a user, for a test that plants one."""
    monkeypatch.delenv(FATAL_SWITCH)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)

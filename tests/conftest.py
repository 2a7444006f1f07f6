import atexit
import os
import shutil
import tempfile
import uuid

import pytest

from gradsight.project.cache import FOLDER_VARIABLE
from gradsight.syntax.faults import FATAL_SWITCH
from harness import Workspace

# Set on import, so that fixtures of every scope and the processes that tests start have it.
os.environ[FATAL_SWITCH] = "1"
os.environ[FOLDER_VARIABLE] = tempfile.mkdtemp(prefix="gradsight-cache-")
atexit.register(shutil.rmtree, os.environ[FOLDER_VARIABLE], ignore_errors=True)


@pytest.fixture(autouse=True)
def cache_folder(tmp_path_factory, monkeypatch):
    """Each test starts with an empty cache of its own, so none sees what another has patched."""
    folder = tmp_path_factory.getbasetemp() / "caches" / uuid.uuid4().hex
    monkeypatch.setenv(FOLDER_VARIABLE, str(folder))
    return folder


@pytest.fixture
def swallowed_faults(monkeypatch):
    """Internal errors are treated as for a user, for a test that plants one."""
    monkeypatch.delenv(FATAL_SWITCH)


@pytest.fixture
def workspace(tmp_path):
    return Workspace(tmp_path)

"""Stopping the worker processes."""

import subprocess
import sys

import pytest

HALF_SENT = """
import os, struct, sys, time
from pathlib import Path
from gradsight.engine.workers import Workers
from gradsight.project.files import Project

def doubled(analysis, number):
    return 2 * number

workers = Workers(Project(Path.cwd()))
workers.grow_to(2)
print(sorted(workers.each(doubled, [1, 2], None)))
results = workers._pool._result_queue
os.write(results._writer.fileno(), struct.pack("!i", 100_000))  # a result's length, and then none of it
while results._reader.poll():
    time.sleep(0.01)
workers.close()
"""


@pytest.mark.skipif(sys.platform != "linux", reason="the workers must be forked")
def test_it_does_not_wait_for_the_rest_of_a_killed_workers_result(tmp_path):
    ended = subprocess.run(
        [sys.executable, "-c", HALF_SENT], cwd=tmp_path, capture_output=True, text=True, timeout=30
    )
    assert (ended.returncode, ended.stdout, ended.stderr) == (0, "[(1, 2), (2, 4)]\n", "")

"""Small programs in, the probe's results out."""

import atexit
import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from gradsight.engine.analysis import Analysis
from gradsight.engine.settings import ProbeSettings, Settings
from gradsight.probe.entry import request_for
from gradsight.probe.report import Report
from gradsight.probe.result import result_of
from gradsight.probe.runner import RUNTIME
from gradsight.project.files import Project
from harness import PRELUDE, Workspace

# Another interpreter can be named, to try an older Python or torch.
PYTHON = Path(os.environ.get("GRADSIGHT_TEST_PYTHON", sys.executable))
STEP = "F.cross_entropy(model(x), y).backward()\noptimizer.step()\n"


@functools.cache
def _interpreter():
    if not hasattr(os, "fork"):
        pytest.skip("needs fork")
    code = Path(__file__).with_name("forking_interpreter.py").read_text()
    command = [PYTHON, "-Buc", code, str(RUNTIME)]  # as a file it would count as the user's code
    process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True)
    atexit.register(process.communicate)
    return process


def forked_run(request):
    """The real runtime, without the runner and its supervisor, which have tests of their own."""
    with tempfile.TemporaryDirectory() as name:
        scratch, report = Path(name).resolve(), Report(request)
        (scratch / "events").touch()
        (scratch / "input").write_text(json.dumps(request.as_json()) + "\n")
        print(json.dumps([str(scratch), str(request.folder)]), file=_interpreter().stdin, flush=True)
        _interpreter().stdout.readline()
        for line in filter(None, (scratch / "events").read_text().split("\n")):
            report.take(json.loads(line))
        report.output, report.ending = (scratch / "output").read_text(), report.ending or "died"
    return report


class Probed:
    def __init__(self, path, run=forked_run, call=None, unsaved=None, root=None, **choices):
        self.path, self.project = path, Project(root or path.parent, unsaved)
        analysis, settings = (
            Analysis(self.project),
            Settings(probe=ProbeSettings(**{"device": "cpu", **choices})),
        )
        self.report = run(request_for(analysis, path, settings, PYTHON, self.project.root, call))
        self.result = result_of(self.report, analysis)
        self.verdict, self.reason, self.output = self.result.verdict, self.result.reason, self.report.output
        self.findings = [seen.finding for seen in self.result.findings]

    def line(self, span):
        return self.project.file(span.path).lines[span.start.line - 1].strip()

    @property
    def summary(self):
        return [(finding.rule, self.line(finding.span)) for finding in self.findings]

    def assert_passes(self):
        assert (self.verdict, self.summary) == ("passed", []), self.reason + "\n" + self.output


def probe(folder, code, prelude=PRELUDE, **options):
    return Probed(Workspace(folder).write("train.py", code, prelude), **options)

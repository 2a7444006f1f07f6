"""Small programs in, findings, fixes and hovers out."""

import textwrap

from gradsight.engine.analysis import Analysis
from gradsight.engine.verification import verified_fixes
from gradsight.ide.hover import hover
from gradsight.project.files import Project
from gradsight.syntax.text import Position, apply_edits

IMPORTS = "import torch\nimport torch.nn.functional as F\nfrom torch import nn\n"
PRELUDE = IMPORTS + (
    "model = nn.Linear(4, 3)\n"
    "optimizer = torch.optim.SGD(model.parameters(), lr=0.1)\n"
    "x, y = torch.randn(8, 4), torch.randint(3, (8,))\n"
)


class Workspace:
    def __init__(self, root):
        self.root = root

    def write(self, name, code, prelude=IMPORTS):
        path = self.root / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(prelude + textwrap.dedent(code).lstrip("\n"), newline="\n")
        return path

    def open(self, code, prelude=PRELUDE, name="train.py"):
        return Opened(self.root, self.write(name, code, prelude))


class Opened:
    """A file as an editor sees it, with no other file open."""

    def __init__(self, root, path):
        self.path = path
        self.analysis = Analysis(Project(root), watched=[path])
        self.text = self.analysis.project.text(path)
        self.findings = self.analysis.findings([path])
        self.problem = self.analysis.outcome(path).problem
        assert "not checked" not in self.problem, self.problem

    @property
    def summary(self):
        return [f"{finding.severity} {finding.rule}" for finding in self.findings]

    def line(self, span):
        return self.analysis.project.file(span.path).lines[span.start.line - 1].strip()

    def hover(self, marked):
        """Hover at the `$` of `marked`, a piece of the text."""
        offset = self.text.rindex(marked.replace("$", "")) + marked.index("$")
        before = self.text[:offset].split("\n")
        found = hover(self.analysis, self.path, Position(len(before), len(before[-1]) + 1))
        return found and found.markdown

    def fixes(self):
        return verified_fixes(self.analysis, self.findings[0])

    def fixed(self, index=0):
        return apply_edits(self.text, self.fixes()[index].edits)


def run(code):
    """Run a program under real torch, and give its variables."""
    import torch

    torch.manual_seed(0)
    variables = {"__name__": "__main__"}
    exec(code, variables)
    return variables

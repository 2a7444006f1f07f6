"""The effects that the index gives a function, through whatever it may call."""

import pytest

from gradsight.index.effects import Effect
from gradsight.libraries.library import Libraries
from gradsight.project.call_graph import CallGraph
from gradsight.project.files import Project
from gradsight.project.resolver import Resolver
from gradsight.syntax.files import Site

ENGINE = """
def fit(loss): loss.backward()
def show(text): print(text)
class Trainer:
    def run(self, loss): self.finish(loss)
    def finish(self, loss): loss.backward()
    def name(self): return "trainer"
class Callback:
    def __call__(self, loss): fit(loss)
"""
REACHES = {
    "directly": "def f(a): a.backward()",
    "by an alias of a library": "from torch import autograd as ag\ndef f(a): ag.grad(a, a)",
    "in a fragment": "def f(a): torch.autograd.grad(a, a)",
    "through an import": "from pack.engine import fit as go\ndef f(a): go(a)",
    "through a re-export": "import pack\ndef f(a): pack.fit(a)",
    "through a star": "from pack.engine import *\ndef f(a): fit(a)",
    "through a local import": "def f(a):\n    from pack import engine\n    engine.fit(a)",
    "through methods": "from pack.engine import Trainer\ndef f(a): Trainer().run(a)",
    "through an inherited method": "import pack\nclass T(pack.engine.Trainer): pass\ndef f(a): T().run(a)",
    "through a special method": "from pack.engine import Callback\nhook = Callback()\ndef f(a): hook(a)",
    "through a table": "import pack\nT = {}\nT['a'] = pack.fit\ndef f(a): T[a](a)",
    "through a list that is filled": "import pack\nT = []\ndef g(): T.append(pack.fit)\ndef f(a): T[0](a)",
    "through a global": "import pack\ndef g():\n    global h\n    h = pack.fit\ndef f(a): h(a)",
    "by a computed name": "from pack.engine import Trainer\ndef f(a): getattr(Trainer(), a)(a)",
    "by a name, and later": "import pack\ndef f(a):\n g = getattr(pack.engine.Trainer(), a)\n g(a)",
    "from a module by name": "from pack import engine\ndef f(a): getattr(engine, a)(a)",
    "by a framework": "class M:\n    def training_step(self): pass\ndef f(a): a.fit(M())",
}
DOES_NOT = {
    "in a comment": "def f(a): pass  # a.backward()",
    "in a string": "def f(a): print('a.backward()')",
    "in a variable's name": "def f(backward): return backward",
    "in a neighbour": "from pack.engine import show\ndef f(a): show(a)",
    "in a method that is not used": "from pack.engine import Trainer\ndef f(a): Trainer().name()",
    "in a cycle": "def g(a): f(a)\ndef f(a): g(a)",
}


@pytest.fixture
def ask(workspace):
    workspace.write("pack/__init__.py", "from .engine import fit\nfrom . import engine\n", "")
    workspace.write("pack/engine.py", ENGINE, "")

    def ask(code, wanted=Effect.BACKWARD):
        """For each function in turn, with one call graph."""
        project, path = Project(workspace.root), workspace.write("main.py", code, "")
        graph, file = CallGraph(Resolver(project, path, Libraries.packages), Libraries()), project.file(path)
        named = [node for node in file.tree.body if hasattr(node, "name")]
        return {node.name: graph.may(wanted, [Site(file, node)]) for node in named}

    return ask


@pytest.mark.parametrize("name", REACHES)
def test_a_backward_is_seen(name, ask):
    assert ask(REACHES[name])["f"]


@pytest.mark.parametrize("name", DOES_NOT)
def test_no_backward_is_made_up(name, ask):
    assert not ask(DOES_NOT[name])["f"]


def test_one_answer_does_not_colour_the_next(ask):
    code = "from pack.engine import Trainer\ndef a(): Trainer()\ndef b(t): t.run()\ndef c(): Trainer().run()"
    assert ask(code) == {"a": False, "b": False, "c": True}


def test_code_on_plain_values_has_no_effect(ask):
    code = "import os, numpy\ndef plain(a): return numpy.array(os.listdir(a.split()))\ndef t(a): a.detach()"
    assert ask(code, Effect.ANY) == {"plain": False, "t": True}

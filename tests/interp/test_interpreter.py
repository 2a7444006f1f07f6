"""A per-sample loss is followed through Python's features, and where it cannot be, nothing is said."""

import textwrap

import pytest

from harness import PRELUDE, run

MAKE = 'def make(how="none"):\n    return F.cross_entropy(model(x), y, reduction=how)\n'
ROUTES = {
    "star unpacking": "*_, loss = 1, 2, make()",
    "keyword arguments": "def f(*args, **kw): return make(**kw)\nloss = f(1, how='none')",
    "closure": "def outer():\n    value = make()\n    return lambda: value\nloss = outer()()",
    "global": "def f():\n    global loss\n    loss = make()\nf()",
    "decorator": "def twice(f): return lambda: 2 * f()\n@twice\ndef g(): return make()\nloss = g()",
    "generator": "def g():\n    yield make()\nfor loss in g(): pass",
    "context manager": (
        "import contextlib\n@contextlib.contextmanager\ndef c():\n    yield make()\nwith c() as loss: pass"
    ),
    "property": "class A:\n    @property\n    def loss(self): return make()\nloss = A().loss",
    "class method": (
        "class A:\n    how = 'none'\n    @classmethod\n    def f(cls): return make(cls.how)\nloss = A.f()"
    ),
    "diamond": (
        "class A:\n    def f(self): return make('mean')\nclass B(A): pass\n"
        "class C(A):\n    def f(self): return make()\nclass D(B, C): pass\nloss = D().f()"
    ),
    "named tuple": "from collections import namedtuple\nloss = namedtuple('R', 'a b')(1, make()).b",
    "dataclass": "import dataclasses\n@dataclasses.dataclass\nclass R:\n    a: object\nloss = R(make()).a",
    "dict comprehension": "loss = sum({k: make(k) for k in ('mean', 'none')}.values())",
    "list built in a loop": "ls = []\nfor _ in range(100): ls.append(make())\nloss = torch.stack(ls)",
    "while": "n, loss = 0, 0\nwhile n < 50:\n    loss = loss + make()\n    n += 1",
    "match": "match 'a':\n    case 'b': loss = make('mean')\n    case 'a' | 'c': loss = make()",
    "raise and except": "try:\n    raise KeyError\nexcept KeyError:\n    loss = make()",
    "partial": "import functools\nloss = functools.partial(make, how='none')()",
    "getattr": "loss = getattr(nn, 'CrossEntropy' + 'Loss')(reduction='none')(model(x), y)",
    "attribute changed": "c = nn.CrossEntropyLoss()\nc.reduction = 'none'\nloss = c(model(x), y)",
    "deepcopy": "import copy\nloss = copy.deepcopy(nn.CrossEntropyLoss(reduction='none'))(model(x), y)",
    "hand-written": "loss = (model(x) - 1).pow(2).sum(1)",
}


@pytest.mark.parametrize("route", ROUTES)
def test_the_loss_is_followed(route, workspace):
    code = f"{MAKE}{ROUTES[route]}\nloss.backward()\n"
    assert workspace.open(code).summary == ["error non-scalar-backward"]
    with pytest.raises(RuntimeError, match="only for scalar outputs"):
        run(PRELUDE + code)


@pytest.mark.parametrize(
    "code",
    [
        "import other\nloss = other.reduce(make())",
        "import other\nloss = make(other.setting)",
        "import other\nloss = make() if other.a else make('mean')\nif other.b: loss = loss.mean()",
        "loss = make()\nif loss.dim() > 0: loss = loss.mean()",
        "def deep(n): return deep(n + 1)\nloss = deep(0)",
        "loss = make('mean') * 9 ** 9 ** 9 ** 9 * len([0] * 10 ** 12) * round(1, -10 ** 9)",
    ],
)
def test_what_is_unknown_or_handled_gets_no_finding(code, workspace):
    assert workspace.open(f"{MAKE}{code}\nloss.backward()\n").summary == []


def with_flag(code):
    flags = "import argparse\np = argparse.ArgumentParser()\np.add_argument('--each', action='store_true')\n"
    return f"{MAKE}{flags}args = p.parse_args()\n{textwrap.dedent(code)}"


def test_a_flag_is_named_in_the_warning(workspace):
    opened = workspace.open(with_flag("make('none' if args.each else 'mean').backward()"))
    assert opened.summary == ["warning non-scalar-backward"]
    assert "when `args.each` is true" in opened.findings[0].message


def test_two_tests_of_one_flag_agree(workspace):
    code = "loss = make('none' if args.each else 'mean')\nif args.each: loss = loss.mean()\nloss.backward()"
    assert workspace.open(with_flag(code)).summary == []


def test_a_dataclass_default_is_an_option(workspace):
    code = "from dataclasses import dataclass\n@dataclass\nclass Config:\n    how: str = 'none'\n"
    opened = workspace.open(f"{MAKE}{code}make(Config().how).backward()")
    assert opened.summary == ["warning non-scalar-backward"]
    assert "`how` is 'none'" in opened.findings[0].message


def test_a_line_that_sometimes_works_is_no_error(workspace):
    code = "import sys\ndef go(loss): loss.backward()\ngo(make('mean'))\nif len(sys.argv) > 1: go(make())"
    assert workspace.open(MAKE + code).summary == ["warning non-scalar-backward"]


def test_imports_are_followed_through_packages_stars_and_cycles(workspace):
    workspace.write("lib/__init__.py", "from .losses import *\n")
    workspace.write(
        "lib/losses.py", "from . import names\ndef build(): return names.CLASS(reduction='none')\n"
    )
    workspace.write("lib/names.py", "from lib import build\nCLASS = nn.CrossEntropyLoss\n")
    opened = workspace.open("import lib\nlib.build()(model(x), y).backward()")
    assert opened.summary == ["error non-scalar-backward"]
    assert opened.findings[0].related[0].span.path.name == "losses.py"


def test_calls_that_double_at_each_level_end_and_spare_the_rest(workspace):
    levels = "".join(f"def f{n}(): return f{n + 1}() + f{n + 1}()\n" for n in range(60))
    assert workspace.open(f"{MAKE}{levels}f0()\nmake().backward()").summary == ["error non-scalar-backward"]


def test_a_function_that_nothing_calls_is_checked(workspace):
    code = """
    def train(model, loader):
        for x, y in loader:
            ((model(x) - y) ** 2).backward()
    """
    opened = workspace.open(code, "")
    assert opened.summary == ["warning non-scalar-backward"]
    assert "the batch has more than one sample" in opened.findings[0].message


def test_a_pasted_fragment_shows_an_overwritten_loss(workspace):
    code = "loss = compute_loss(model(a), b)\nloss {}= compute_loss(model(c), d)\nloss.backward()\n"
    assert workspace.open(code.format(""), "").summary == ["warning unused-loss"]
    assert workspace.open(code.format("+"), "").summary == []


def test_hand_written_descent_needs_its_gradients_cleared(workspace):
    code = """
    w = torch.zeros(4, requires_grad=True)
    for _ in range(9):
        (x @ w - 1).pow(2).mean().backward()
        with torch.no_grad():
            w -= 0.1 * w.grad
    """
    opened = workspace.open(code)
    assert opened.summary == ["warning missing-zero-grad"]
    assert run(opened.fixed())["w"].grad is None


def test_methods_are_found_in_the_order_of_python(workspace):
    code = """
    class D: how = "mean"
    class E: how = "none"
    class C(D): pass
    class B(E): pass
    class A(D, E): pass
    class Z(C, B, A): pass
    F.cross_entropy(model(x), y, reduction=Z.how).backward()
    class X: how = "none"
    class Y: how = "mean"
    class P(X, Y): pass
    class Q(Y): pass
    class R(X): pass
    class S(P, Q, R): pass
    F.cross_entropy(model(x), y, reduction=S.how).backward()
    """
    with pytest.raises(RuntimeError, match="scalar outputs"):
        run(PRELUDE + textwrap.dedent(code))
    assert [finding.span.start.line for finding in workspace.open(code).findings] == [20]

"""Faults and findings hold facts, so that nothing has to read a message."""

import ast
import dataclasses

import pytest

from case_programs import BAD
from gradsight.diagnostics.findings import Premise, Role
from gradsight.domain.tensors import Node, Tensor
from gradsight.domain.trace import Entry, Event
from gradsight.rules.catalog import RULES
from gradsight.syntax.files import Site


def parts(value):
    yield value
    if dataclasses.is_dataclass(value) and value.__dataclass_params__.frozen:
        inner = [getattr(value, field.name) for field in dataclasses.fields(value)]
    else:
        inner = value if isinstance(value, tuple | frozenset) and not isinstance(value, Site) else ()
    for part in inner:
        yield from parts(part)


@pytest.mark.parametrize("name", [name for name, rule in RULES.items() if rule.detect])
def test_a_fault_holds_nothing_of_the_trace_and_a_finding_nothing_of_the_tree(name, workspace):
    case = next(c for c in BAD if c.rule == name and c.is_found and c.path.is_file())
    opened = workspace.open(case.sources["main.py"], prelude="")
    fault = next(iter(RULES[name].detect(opened.analysis.trace(opened.path))))
    assert fault.__dataclass_params__.frozen
    assert not [part for part in parts(fault) if isinstance(part, Event | Entry | Tensor | Node)]
    finding = RULES[name].report(fault)
    assert finding.__dataclass_params__.frozen and finding.rule == name
    assert not [part for part in parts(finding) if isinstance(part, Site | ast.AST | list | dict)]


def test_a_finding_gives_its_error_and_its_conditions(workspace):
    (finding,) = workspace.open("nn.DataParallel(nn.CrossEntropyLoss())(model(x), y).backward()\n").findings
    assert finding.raises == "grad can be implicitly created only for scalar outputs"
    assert [condition.premise for condition in finding.conditions] == [Premise.SEVERAL_GPUS]


def test_a_silent_fault_raises_nothing_whatever_its_code_says(workspace):
    code = "loss = F.cross_entropy(model(x), y, reduction='none')\n"
    code += "loss[0 if ' raises \"' else 0].backward()\n"
    (finding,) = workspace.open(code).findings
    assert ' raises "' in finding.message and (finding.severity, finding.raises) == ("warning", "")


def test_related_places_have_roles(workspace):
    opened = workspace.open(
        "def bump(t):\n    t += 1\nout = model(x).exp()\nbump(out)\nout.sum().backward()\n"
    )
    assert [(opened.line(place.span), place.role) for place in opened.findings[0].related] == [
        ("out = model(x).exp()", Role.CAUSE),
        ("bump(out)", Role.CALLER),
        ("out.sum().backward()", Role.FAILING_BACKWARD),
    ]


def test_what_a_rule_follows_from_is_a_rule():
    assert {name for rule in RULES.values() for name in rule.follows_from} <= RULES.keys()

"""Each rule's page tells the truth: its wrong example is flagged and its right one is clean."""

import re
import runpy
from pathlib import Path

import pytest

from gradsight.rules.catalog import RULES
from harness import run

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "server" / "tools" / "write_rule_pages.py"))


def examples(page):
    return re.findall(r"```python\n(.*?)```", page, re.S)


def test_the_page_is_up_to_date():
    assert TOOL["PAGE"].read_text(encoding="utf-8") == TOOL["render"](), "run `make docs`"


@pytest.mark.parametrize("name", RULES)
def test_a_page_quotes_the_errors_that_it_explains(name):
    page = " ".join(RULES[name].page.split())
    assert [error for error in RULES[name].explains if f'"{error}"' not in page] == []


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", [name for name, rule in RULES.items() if rule.detect])
def test_examples(name, workspace):
    (start,), (wrong, right) = examples(TOOL["INTRODUCTION"]), examples(RULES[name].page)
    assert workspace.open(right, start).findings == []
    run(start + right)
    opened = workspace.open(wrong, start)
    assert [finding.rule for finding in opened.findings] == [name]
    if opened.findings[0].severity == "error":
        with pytest.raises((RuntimeError, AttributeError)) as raised:
            run(start + wrong)
        assert opened.findings[0].raises and opened.findings[0].raises in str(raised.value)
    else:
        run(start + wrong)
    run(opened.fixed())

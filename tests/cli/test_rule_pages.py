"""Each rule's page tells the truth: its wrong example is flagged and its right one is clean."""

import re
import runpy
from pathlib import Path

import pytest

from gradsight.rules.catalog import RULES, STATIC_RULES
from harness import run

TOOL = runpy.run_path(str(Path(__file__).parents[2] / "server" / "tools" / "write_rule_pages.py"))


def examples(page):
    return re.findall(r"```python\n(.*?)```", page, re.S)


def test_the_page_is_up_to_date():
    assert TOOL["PAGE"].read_text(encoding="utf-8") == TOOL["render"](), "run `make docs`"


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", STATIC_RULES)
def test_examples(name, workspace):
    (start,), (wrong, right) = examples(TOOL["INTRODUCTION"]), examples(RULES[name].__doc__)
    assert workspace.open(right, start).findings == []
    run(start + right)
    opened = workspace.open(wrong, start)
    assert [finding.rule for finding in opened.findings] == [name]
    if opened.findings[0].severity == "error":
        with pytest.raises((RuntimeError, AttributeError)) as raised:
            run(start + wrong)
        assert re.search(r'raises "(.*)"', opened.findings[0].message)[1] in str(raised.value)
    else:
        run(start + wrong)
    run(opened.fixed())

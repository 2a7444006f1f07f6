"""The lint that keeps source text out of decisions."""

import runpy
import textwrap
from pathlib import Path

import pytest

LINT = runpy.run_path(str(Path(__file__).parents[2] / "server" / "tools" / "lint_source_text.py"))


def complaints(body, path="rules/rule.py", exempt=(), **others):
    sources = {path: "def check(site, node, finding):\n" + textwrap.indent(body, "    ")}
    sources.update({f"{name}.py": text for name, text in others.items()})
    return LINT["complaints"](sources, dict.fromkeys(exempt, "a reason"))


@pytest.mark.parametrize(
    "body",
    [
        "return '.backward(' in site.text",
        "return site.file.text_of(node) == 'loss'",
        "return site.file.text_between(a, b).strip().endswith('=')",
        "return site.quoted().count('-')",
        "return ast.unparse(node).partition('.')[0]",
        "return ast.dump(node) != ast.dump(other)",
        "return len(site.file.lines) > 100",
        "return re.search('step', project.text(path))",
        "return PATTERN.findall(site.text[:20])",
        "return TABLE.get(site.text)",
        "return TABLE[site.text]",
        "return ' raises ' in finding.message",
        "return node.end_lineno - node.lineno > 30",
        "return (node.end_lineno or 0) + 1 - site.span.start.line",
        "code = site.text\nlater = code.lower()\nreturn 'step' in later",
        "name, count = site.text, 3\nreturn name == 'loss'",
        "message = f'{site.quoted()} is applied to itself'\nreturn 'itself' in message",
        "return any('yield' in line for line in site.file.lines)",
        "for number, line in enumerate(site.file.lines):\n    print(line.split())",
        "names = {other.text for other in sites}\nreturn node.id in names",
        "match site.text:\n    case 'loss':\n        pass",
    ],
)
def test_a_decision_from_text_is_reported(body):
    (said,) = complaints(body)
    assert said.startswith("rules/rule.py:") and " check " in said


@pytest.mark.parametrize(
    "body",
    [
        "return Finding(f'{site.quoted()} is unused', site.span)",
        "return hashlib.sha256(site.file.text.encode()).hexdigest() == known",
        "return isinstance(ast.parse(site.text).body[0], ast.Expr)",
        "return node.attr == 'backward' and node.id.startswith('_')",
        "return finding.message or 'none'",
        "return site.text is not None",
        "return site.file.lines[node.lineno - 1]",
        "name, count = site.text, 3\nreturn count == 3",
        "for number, line in enumerate(site.file.lines):\n    print(number == 1, line)",
        "return TABLE.get(node, site.text)",
    ],
)
def test_quoting_hashing_and_parsing_are_fine(body):
    assert complaints(body) == []


def test_text_is_followed_into_and_out_of_functions():
    helper = "def may_train(code):\n    return 'backward' in code\ndef header(site):\n    return site.text"
    assert complaints("may_train(node.attr)", signs=helper) == []
    assert complaints("may_train(site.text)", signs=helper) == [
        "signs.py:2: may_train compares or searches text"
    ]
    assert complaints("return len(header(site))", signs=helper) == ["rules/rule.py:2: check measures text"]


@pytest.mark.parametrize("place", ["rules/", "rules/rule.py", "rules/rule.py:check"])
def test_an_exemption_excuses_its_place_and_must_be_needed(place):
    assert complaints("return len(site.text)", exempt=[place]) == []
    assert complaints("return len(site.text)", "ide/hover.py", exempt=[place]) == [
        "ide/hover.py:2: check measures text",
        f"the exemption of {place} is not needed",
    ]

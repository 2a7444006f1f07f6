"""The extension's settings offer the rules that there are."""

import json
from pathlib import Path

from gradsight.engine.settings import ALL_RULES
from gradsight.rules.catalog import RULES

MANIFEST = json.loads((Path(__file__).parents[2] / "vscode-client" / "package.json").read_text("utf-8"))
SETTINGS = MANIFEST["contributes"]["configuration"]["properties"]


def test_the_rule_names_are_those_of_the_catalog():
    for name in ("gradsight.select", "gradsight.ignore"):
        assert SETTINGS[name]["items"]["enum"] == [*sorted(RULES), ALL_RULES]
    assert SETTINGS["gradsight.severity"]["propertyNames"]["enum"] == sorted(RULES)

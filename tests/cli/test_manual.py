"""docs/command-line.md agrees with the command."""

import argparse
import re
from pathlib import Path

from gradsight.cli.check import add_arguments

PAGE = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text("utf-8")


def test_the_table_has_every_flag():
    parser = argparse.ArgumentParser(add_help=False)
    add_arguments(parser)
    flags = re.findall(r"^  (--[\w-]+)", parser.format_help(), re.M)
    assert re.findall(r"^\| `(--[\w-]+)", PAGE, re.M) == flags != []


def test_the_example_settings_are_valid_and_the_message_is_real(check):
    (example,) = re.findall(r"```toml\n(.*?)```", PAGE, re.S)
    assert check({"pyproject.toml": example, "a.py": ""})[::2] == (0, "")
    status, _, err = check({"pyproject.toml": '[tool.gradsight]\nignore = ["step-ordr"]'})
    assert status == 2 and f"```\n{err}```" in PAGE

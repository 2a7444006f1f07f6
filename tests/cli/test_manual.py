"""The manual agrees with the command, and its links lead somewhere."""

import argparse
import re
from pathlib import Path

import pytest

from gradsight.cli import check as check_command
from gradsight.cli import flow, probe, server

ROOT = Path(__file__).parents[2]
PAGE = (ROOT / "docs" / "command-line.md").read_text("utf-8")
PAGES = sorted([ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("fixtures/*/README.md")])


def flags_of(command):
    parser = argparse.ArgumentParser(add_help=False)
    command.add_arguments(parser)
    return re.findall(r"^  (--?[\w-]+)", parser.format_help(), re.M)


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text("utf-8"), flags=re.S)


def anchors(page):
    """As GitHub makes them from the headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.M)
    return [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_the_table_has_every_flag():
    assert re.findall(r"^\| `(--[\w-]+)", PAGE, re.M) == flags_of(check_command) != []


@pytest.mark.parametrize("command", [flow, probe, server], ids=lambda command: command.__name__)
def test_the_flags_of_the_other_commands_are_listed(command):
    (row,) = re.findall(rf"^\| \[`{command.__name__.split('.')[-1]}`\]\S+ (.*)", PAGE, re.M)
    assert re.findall(r"`(.*?)`", row) == flags_of(command)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.relative_to(ROOT).as_posix())
def test_each_link_leads_to_a_file_and_a_heading(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#\s]*)#?([^)\s]*)\)", prose(page)):
        target = page.parent / path if path else page
        assert target.exists(), path
        assert not anchor or anchor in anchors(target), f"{path}#{anchor}"


def test_the_example_settings_are_valid_and_the_message_is_real(check):
    (example,) = re.findall(r"```toml\n(.*?)```", PAGE, re.S)
    assert check({"pyproject.toml": example, "a.py": ""})[::2] == (0, "")
    status, _, err = check({"pyproject.toml": '[tool.gradsight]\nignore = ["step-ordr"]'})
    assert status == 2 and f"```\n{err}```" in PAGE

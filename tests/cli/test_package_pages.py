"""The pages that PyPI and VS Code show: their examples are real, and their links lead somewhere."""

import re
import runpy
import shutil
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
TOOL = runpy.run_path(str(ROOT / "server/tools/package_pages.py"))
PYPI, VSCODE = ROOT / "server/README.md", ROOT / "vscode-client/README.md"
URL = "https://example.invalid/owner/gradsight"


@pytest.mark.parametrize(
    ("words", "fixture"), [("check train.py", "demo/per_sample_loss.py"), ("flow gan.py", "flow/gan.py")]
)
def test_an_example_is_what_the_command_prints(command, tmp_path, words, fixture):
    shutil.copy(ROOT / "fixtures" / fixture, tmp_path / words.split()[1])
    _, out, err = command(*words.split())
    assert f"$ gradsight {words}\n{out}{err}```" in PYPI.read_text("utf-8")


@pytest.mark.parametrize("source", [PYPI, VSCODE], ids=["pypi", "vscode"])
def test_with_an_address_each_link_names_a_file_of_the_repository(source):
    links = re.findall(r"(!?)\[[^]]*\]\((.*?)\)", TOOL["page"](source, URL))
    assert {picture for picture, _ in links} == {"!", ""}
    for picture, target in links:
        base = f"{URL}/raw/HEAD/" if picture else f"{URL}/blob/HEAD/"
        assert target.startswith(base) and (ROOT / target.removeprefix(base)).is_file(), target


@pytest.mark.parametrize("source", [PYPI, VSCODE], ids=["pypi", "vscode"])
def test_with_no_address_a_page_has_no_link_and_keeps_its_sections(source):
    page = TOOL["page"](source, "")
    assert "](" not in page
    assert re.findall("^#+ .*", page, re.M) == re.findall("^#+ .*", source.read_text("utf-8"), re.M)
    assert "# gradsight: ignore[" in page


def test_the_address_is_a_web_address(monkeypatch):
    monkeypatch.setenv(TOOL["URL_VARIABLE"], URL + ".git")
    assert TOOL["repository_url"]() == URL
    monkeypatch.setenv(TOOL["URL_VARIABLE"], "git@example.invalid:owner/gradsight.git")
    with pytest.raises(SystemExit, match="must be the repository's https:// address"):
        TOOL["repository_url"]()

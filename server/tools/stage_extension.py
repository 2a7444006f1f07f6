"""Gather all that the extension ships in vscode-client/build, for vsce to pack. `make vsix` runs this."""

import json
import shutil
from pathlib import Path

from package_pages import links, page, repository_url
from third_party_notices import notices

ROOT = Path(__file__).parents[2]
CLIENT = ROOT / "vscode-client"
STAGE = CLIENT / "build"
FOLDERS = {
    CLIENT / "media": "media",
    CLIENT / "bundled": "bundled",
    ROOT / "server/gradsight": "bundled/gradsight",
}
FILES = {
    CLIENT / "dist/extension.js": "dist",
    ROOT / "server/gradsight/__main__.py": "bundled",
    # For the walkthrough, which unlike the page can show pictures that are on disk.
    ROOT / "docs/screenshot.png": "media",
    ROOT / "docs/flow.png": "media",
    **dict.fromkeys(ROOT.glob("LICENSE*"), "."),
}


def manifest(url: str) -> str:
    fields = json.loads((CLIENT / "package.json").read_text(encoding="utf-8"))
    fields["files"] = ["**"]  # vsce warns if this is missing
    if known := links(url):
        fields["repository"] = {"type": "git", "url": known["Repository"]}
        fields["homepage"] = known["Documentation"]
        fields["bugs"] = {"url": known["Issues"]}
    return json.dumps(fields, indent=2) + "\n"


def main() -> None:
    url = repository_url()
    shutil.rmtree(STAGE, ignore_errors=True)
    for source, folder in FOLDERS.items():
        shutil.copytree(source, STAGE / folder, ignore=shutil.ignore_patterns("__pycache__", ".installed"))
    for source, folder in FILES.items():
        (STAGE / folder).mkdir(exist_ok=True)
        shutil.copy(source, STAGE / folder)
    generated = {
        "package.json": manifest(url),
        "README.md": page(CLIENT / "README.md", url),
        "ThirdPartyNotices.txt": notices(CLIENT / "dist/licences.json", CLIENT / "bundled"),
    }
    for name, text in generated.items():
        (STAGE / name).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()

"""The notices for the code of others that the extension bundles."""

import json
from collections.abc import Iterable, Iterator
from importlib.metadata import distributions
from pathlib import Path

from piplicenses_lib import LICENSE_UNKNOWN, get_package_info

_PREFACE = """\
Third-party code in the gradsight extension

dist/extension.js holds the npm packages below. bundled/ holds the Python packages, as source.
Their files are unchanged, but PyYAML's compiled part and jedi's stubs for third-party packages are left out.
jedi carries typeshed's stubs for the standard library, so typeshed's licence is listed under it.
grandalf offers two licences, and is used under the Eclipse Public License 1.0.
"""


def notices(npm_report: Path, bundled: Path) -> str:
    """`npm_report` is license-checker's JSON, and `bundled` the folder that pip installed into."""
    return "\n".join(
        [_PREFACE, *_npm_sections(npm_report), *sorted(_python_sections(bundled), key=str.lower)]
    )


def _npm_sections(report: Path) -> Iterator[str]:
    for name, package in json.loads(report.read_text(encoding="utf-8")).items():
        folder = Path(package["path"])
        files = [Path(package[key]) for key in ("licenseFile", "noticeFile") if key in package]
        files += folder.glob("thirdpartynotices.txt")  # Microsoft's name, which license-checker does not know
        yield _section(f"{name} (npm)", package["licenses"], files, folder.parent)


def _python_sections(bundled: Path) -> Iterator[str]:
    for distribution in distributions(path=[str(bundled)]):
        package = get_package_info(distribution)
        # Prefer the `License` field to the classifiers: grandalf's name only one of its two licences.
        names = package.license_classifiers if package.license == LICENSE_UNKNOWN else [package.license]
        files = [*package.license_files, *package.notice_files, *package.other_files]
        yield _section(f"{package.name_version} (Python)", ", ".join(names), map(Path, files), bundled)


def _section(title: str, licence: str, files: Iterable[Path], top: Path) -> str:
    texts = [
        f"--- {file.relative_to(top).as_posix()}\n\n{file.read_text(encoding='utf-8').strip()}\n"
        for file in files
    ]
    if not texts:
        raise SystemExit(f"{title} has no licence file, so it cannot be bundled.")
    return "\n".join(["=" * 80, title, f"Licence: {licence}", "", *texts])

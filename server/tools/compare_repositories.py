"""Check the public repositories of fixtures/repositories, and print the findings that came and went.

Their code is read, never run. Exits with 1 if anything differs from the frozen findings.
"""

from __future__ import annotations

import argparse
import csv
import json
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

TABLES = Path(__file__).parents[2] / "fixtures" / "repositories"
FINDINGS = TABLES / "findings.tsv"
CHECKED = (".py", ".pyi", ".ipynb", ".yaml", ".yml", ".json", ".toml", ".cfg", ".sh")


class FrozenFinding(NamedTuple):
    repository: str
    commit: str
    rule: str
    severity: str
    path: str
    cell: str  # empty outside notebooks
    line: str


def read_rows(table: Path) -> list[list[str]]:
    with table.open(newline="") as file:
        return list(csv.reader(file, delimiter="\t"))[1:]


def export(clone: Path, commit: str, folder: Path) -> None:
    """Export a commit file by file, since a partial clone may lack large files that `git archive` needs."""
    git = ["git", "-C", str(clone)]
    for entry in subprocess.check_output([*git, "ls-tree", "-rz", commit], text=True).split("\0"):
        if entry.startswith("100") and entry.endswith(CHECKED):  # 100644 and 100755 are regular files
            about, name = entry.split("\t", 1)
            blob = subprocess.run([*git, "cat-file", "blob", about.split()[2]], capture_output=True)
            if blob.returncode:
                print(f"{clone}: {name} is missing from the clone", file=sys.stderr)
                continue
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(blob.stdout)


def check(clones: Path, repository: str, commit: str) -> list[FrozenFinding]:
    with tempfile.TemporaryDirectory() as folder:
        export(clones / repository.replace("/", "+"), commit, Path(folder))
        command = [sys.executable, "-m", "gradsight", "check", "--output-format", "json", "."]
        found = json.loads(subprocess.run(command, cwd=folder, stdout=subprocess.PIPE).stdout)
    return [
        FrozenFinding(repository, commit, *(str(finding.get(key, "")) for key in FrozenFinding._fields[2:]))
        for finding in found
    ]


def describe(finding: FrozenFinding) -> str:
    place = ":".join(filter(None, (finding.path, finding.cell and f"cell {finding.cell}", finding.line)))
    return f"{finding.repository}@{finding.commit[:7]} {place} {finding.severity} {finding.rule}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("clones", type=Path, help="holds a git clone of each repository, as owner+name")
    parser.add_argument("--only", default="", help="part of a repository's name")
    parser.add_argument("--write", action="store_true", help="freeze what is found now")
    args = parser.parse_args()
    chosen = [(name, commit) for name, commit in read_rows(TABLES / "commits.tsv") if args.only in name]
    if not chosen:
        parser.error(f"no repository's name holds {args.only!r}")
    frozen = Counter(FrozenFinding(*row) for row in read_rows(FINDINGS))
    totals = Counter[str]()
    for name, commit in chosen:
        before = Counter(finding for finding in frozen.elements() if finding[:2] == (name, commit))
        now = Counter(check(args.clones, name, commit))
        for change, findings in (("went", before - now), ("came", now - before)):
            totals[change] += findings.total()
            for finding in findings.elements():
                print(change, describe(finding), flush=True)
        frozen = frozen - before + now
    print(f"{totals['came']} came and {totals['went']} went in {len(chosen)} commits")
    if args.write:
        with FINDINGS.open("w", newline="") as file:
            writer = csv.writer(file, delimiter="\t", lineterminator="\n")
            writer.writerows([FrozenFinding._fields, *sorted(frozen.elements())])
    return int(totals.total() > 0)


if __name__ == "__main__":
    sys.exit(main())

"""The files that use a function or class."""

from __future__ import annotations

import re
from pathlib import Path

from gradsight.project.discovery import nearby_files
from gradsight.project.files import Project, read_bytes, text_of
from gradsight.project.names import definition_of
from gradsight.syntax.text import UnreadableSource

MAX_CALLERS = 3
MAX_CANDIDATES = 24
MAX_PROJECT_ENTRIES = 20_000
_IMPORT = re.compile(
    r"from[ \t]+([\w.]+)[ \t]+import\b[ \t]*(\([^)]*|(?:\\\s*|[^\r\n\\])*)|import[ \t]([^\r\n]*)"
)
_WORD = re.compile(r"\w+")
_RELATIVE_STAR = "*"


def callers(project: Project, path: Path, names: frozenset[str]) -> list[Path]:
    """Other files that use the top-level functions or classes `names` of a file, nearest first."""
    return project.observe(_callers, path, names) if names and not project.is_installed(path) else []


def _callers(project: Project, target: Path, names: frozenset[str]) -> list[Path]:
    importers = project.observe(_importers)
    words = (target.stem, target.parent.name, _RELATIVE_STAR, *names)
    candidates = [
        path
        for path in {path for word in words for path in importers.get(word, ())}
        if path != target and any(project.mentions(path, name) for name in names)
    ]
    home = set(target.parents)
    candidates.sort(key=lambda path: (-len(home.intersection(path.parents)), len(path.parts), path))
    found: list[Path] = []
    for path in candidates[:MAX_CANDIDATES]:
        if len(found) < MAX_CALLERS and _uses(project, path, target, names):
            found.append(path)
    return found


def _importers(project: Project) -> dict[str, list[Path]]:
    """For each word, the files whose import statements hold it."""
    importers: dict[str, list[Path]] = {}
    for path in nearby_files(project.root, MAX_PROJECT_ENTRIES):
        project.checkpoint()
        for word in _imported_words(project, path):
            importers.setdefault(word, []).append(path)
    return importers


def _imported_words(project: Project, path: Path) -> frozenset[str]:
    """Kept for as long as the file stays as it is, because reading a whole project is too slow per edit."""
    if path in project.unsaved:
        return _words_in(project.unsaved[path])
    try:
        status = path.stat()
        stamp = (status.st_mtime_ns, status.st_ctime_ns, status.st_size, status.st_ino)
        known = project.imported_words.get(path)
        if known is None or known[0] != stamp:
            known = project.imported_words[path] = stamp, _words_in(text_of(path, read_bytes(path)))
        return known[1]
    except (OSError, UnreadableSource):
        return frozenset()


def _words_in(text: str) -> frozenset[str]:
    words: set[str] = set()
    for module, members, modules in _IMPORT.findall(text):
        words.update(_WORD.findall(f"{module} {members} {modules}"))
        if module.startswith(".") and members.startswith("*"):
            words.add(_RELATIVE_STAR)
    return frozenset(words)


def _uses(project: Project, path: Path, target: Path, names: frozenset[str]) -> bool:
    try:
        file = project.file(path)
    except UnreadableSource:
        return False
    outline = file.outline
    spellings = names | {name for name, origin in outline.imports.items() if origin.member in names}
    use = re.compile(rf"(?<![\w.'\"])(?:\w+\.)*(?:{'|'.join(map(re.escape, sorted(spellings)))})\b")
    used = {
        dotted
        for number, line in enumerate(file.code_lines, 1)
        if number not in outline.import_lines and any(name in line for name in spellings)
        for dotted in use.findall(line)
    }
    found = (definition_of(project, path, dotted) for dotted in sorted(used))
    return any(each and each.path == target and each.name in names for each in found)

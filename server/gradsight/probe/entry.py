"""What to run for a file, which may be a library."""

from __future__ import annotations

import ast
from dataclasses import replace
from pathlib import Path

from gradsight.engine.analysis import Analysis
from gradsight.engine.settings import Settings
from gradsight.probe.instructions import Place
from gradsight.probe.places import site_at
from gradsight.probe.request import DEFAULT_TIMEOUT, Lines, Request
from gradsight.probe.scripts import likeliest, parsed, runs_itself, scripts_reaching
from gradsight.probe.static import expects_later_fault
from gradsight.project.files import Project
from gradsight.syntax.files import own_nodes
from gradsight.syntax.magics import as_script
from gradsight.syntax.navigation import statement_of
from gradsight.syntax.notebooks import is_notebook


def script_for(project: Project, path: Path, entry: Path | None = None) -> Path | None:
    """The file itself if it trains, else the configured entry, else the likeliest script that imports it."""
    if runs_itself(project, path):
        return path
    return entry or next(iter(likeliest(project, scripts_reaching(project, path))), None)


def request_for(
    analysis: Analysis,
    target: Path | str,
    settings: Settings,
    python: Path,
    folder: Path,
    call: str | None = None,
    forces_args: bool = False,
) -> Request:
    """The request for a file or a module's name, with any unsaved texts. May raise UnreadableSource."""
    project, probe, roots = analysis.project, settings.probe, list(settings.src)
    script, module = (target, None) if isinstance(target, Path) else (None, target)
    unsaved = {path: text for path, text in project.unsaved.items() if not is_notebook(path)}
    # If an `entry` is configured, the configured arguments are for that script only.
    takes_args = forces_args or (not call and (probe.entry in (None, script) or script is None))
    if script is not None:
        roots += [root for root in project.import_roots(script) if not (root / "__init__.py").exists()]
        if is_notebook(script):
            notebook = project.file(script).notebook
            unsaved[script] = as_script(notebook) if notebook else ""
        elif levels := _relative_levels(project, script):  # relative imports work only with `python -m`
            root = script.parents[min(levels, len(script.parents) - 1)]
            while (root / "__init__.py").exists() and root != root.parent:
                root = root.parent
            module = ".".join(script.with_suffix("").relative_to(root).parts)
            script, roots = None, [root, *roots]
    args = probe.args if takes_args else ()
    choices = probe.device or "auto", probe.replicas or 1, probe.timeout or DEFAULT_TIMEOUT
    file = target if isinstance(target, Path) else _module_file(project, folder, target)
    expects_crash = bool(file and not call and expects_later_fault(analysis, file, settings))
    ordered = tuple(dict.fromkeys(roots))
    request = Request(python, folder, script, module, call, args, *choices, ordered, unsaved, expects_crash)
    return replace(request, batch=probe.batch)


def _module_file(project: Project, folder: Path, name: str) -> Path | None:
    *packages, last = name.split(".")
    found = project.find_in(folder.joinpath(*packages), last)
    return found if found and found.suffix == ".py" else None


def _relative_levels(project: Project, path: Path) -> int:
    file = parsed(project, path)
    nodes = own_nodes(file.tree) if file else ()
    return max((node.level for node in nodes if isinstance(node, ast.ImportFrom)), default=0)


def statement_at(project: Project, path: Path, line: int) -> Lines:
    """All lines of the statement at `line`. Of a statement with a block, only the header counts."""
    site = site_at(project, Place(path, line, line))
    if site is None:
        return Lines(path, line, line)
    lines = Lines.of((site if hasattr(site.statement, "body") else statement_of(site)).span)
    is_header = isinstance(site.node, ast.stmt) and hasattr(site.node, "body")
    return lines if lines.first <= line <= lines.last and not is_header else Lines(path, line, line)

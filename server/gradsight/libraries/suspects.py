"""Which of a file's functions are worth calling with stand-in arguments.

Most code in a library of models neither trains, nor writes in place, nor reads a tensor, and no rule can find
a fault in it.
"""

from __future__ import annotations

import ast
from functools import cached_property
from pathlib import Path

from gradsight.libraries import signs
from gradsight.project.files import Project
from gradsight.project.names import definition_of, imported_files
from gradsight.syntax.files import SourceFile
from gradsight.syntax.outline import Declaration, statements
from gradsight.syntax.prose import words_of
from gradsight.syntax.text import UnreadableSource

MAX_REACH = 200  # definitions
MAX_IMPORTED = 100
SMALL_FILE = 2_000  # characters of code
_Function = ast.FunctionDef | ast.AsyncFunctionDef
_Judged = Declaration | ast.Assign | ast.AnnAssign | ast.Expr


def is_bystander(project: Project, path: Path) -> bool:
    """Neither the file nor any that it imports, directly or not, has to do with tensors."""
    return project.observe(_is_bystander, path)


def _is_bystander(project: Project, path: Path) -> bool:
    found = [path]
    for file in found:
        if len(found) > MAX_IMPORTED or project.observe(_knows_tensors, file):
            return False
        found += [other for other in imported_files(project, file) if other not in found]
    return True


def _knows_tensors(project: Project, path: Path) -> bool:
    try:
        return signs.knows_tensors(project.text(path)) and signs.knows_tensors(
            "\n".join(project.file(path).code_lines)
        )
    except UnreadableSource:
        return False


def of_file(project: Project, file: SourceFile) -> Suspects | None:
    """None for a script, and for a file that trains."""
    code = "\n".join(file.code_lines)
    if "__main__" in code or signs.drives_training(code):
        return None
    return Suspects(project, file, code)


class Suspects:
    def __init__(self, project: Project, file: SourceFile, code: str) -> None:
        self._project, self._file, self._code = project, file, code
        self._named: dict[str, ast.stmt] = {}  # the functions, classes and tables at the top level
        self._methods: dict[ast.stmt, dict[str, ast.stmt]] = {}
        self._class_of: dict[ast.stmt, ast.stmt] = {}
        self._codes: dict[ast.stmt, str] = {}
        self._mentions: dict[ast.stmt, list[ast.stmt]] = {}
        self._fails: dict[ast.stmt, bool] = {}
        self._fails_as_layer: dict[ast.stmt, bool] = {}
        self._judged: set[ast.stmt] = set()
        for node in statements(file.tree):
            if isinstance(node, Declaration):
                self._named[node.name] = node
            elif isinstance(node, ast.Assign | ast.AnnAssign):
                target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
                self._named[getattr(target, "id", "")] = node
            if isinstance(node, ast.ClassDef):
                self._methods[node] = {
                    part.name: part for part in statements(node) if isinstance(part, _Function)
                }
                self._class_of.update(dict.fromkeys(self._methods[node].values(), node))
        # A small file costs little, and is a net for what the signs miss.
        if len(code) - code.count(" ") > SMALL_FILE:
            self._judged = {*self._class_of, *(node for node in file.tree.body if isinstance(node, _Judged))}

    def __contains__(self, node: object) -> bool:
        """What is nested in a function is in, since only a call to that function defines it."""
        if (
            isinstance(node, _Function)
            and not node.col_offset
            and signs.only_delegates(self._code_of(node), node)
        ):
            return False
        if not isinstance(node, ast.stmt) or node not in self._judged:
            return True
        if isinstance(node, ast.ClassDef):
            bases = self._bases(node)
            if "Optimizer(" in bases:  # made up, it has no parameters
                return False
            return self._calls(self._trainers, bases) or any(m in self for m in self._methods[node].values())
        if not isinstance(node, _Function):
            return self._may_fail(node) or self._calls(self._trainers, self._code_of(node))
        if node.name == "forward":
            return node not in self._class_of or self._may_fail_as_layer(self._class_of[node])
        return any(map(self._may_fail, self._reach(node)))

    def needs_depth(self, node: ast.AST) -> bool:
        """A loss rests on all layers before it, and so does a write in `forward`."""
        if not isinstance(node, ast.stmt):
            return False
        if signs.has_loss(self._code_of(node)) or self._calls(
            self._trainers, self._bases(node) + self._code_of(node)
        ):
            return True
        return self._writes_in_forward(node) or self._reads_in_forward(self._class_of.get(node, node))

    def _reads_in_forward(self, cls: ast.stmt) -> bool:
        """It does, or a layer that it builds."""
        builder = self._methods.get(cls, {}).get("__init__")
        parts = [cls, *(self._reach(builder) if builder else ())]
        forwards = (self._methods.get(part, {}).get("forward") for part in parts)
        return any(forward and self._may_fail(forward) for forward in forwards)

    def _writes_in_forward(self, node: ast.stmt) -> bool:
        forward = self._methods[node].get("forward") if node in self._methods else node
        if forward is None or getattr(forward, "name", "") != "forward":
            return False
        return any(
            signs.writes(self._code_of(part)) for part in self._reach(forward) if isinstance(part, _Function)
        )

    def needs_options(self, cls: ast.ClassDef) -> bool:
        """An overwritten tensor is reported at the defaults only: any other setting may be for inference."""
        methods = self._methods.get(cls)
        if methods is None:
            return True
        main = (methods[name] for name in ("__init__", "forward") if name in methods)
        return self._may_fail(cls) or self._reads_in_forward(cls) or any(map(self._may_fail, main))

    def _may_fail(self, node: ast.stmt) -> bool:
        """Running this code may show a fault, with no backward implied."""
        if node not in self._fails:
            code = self._code_of(node)
            self._fails[node] = signs.has_loss(code) or (
                isinstance(node, _Function)  # a class has entries of its own
                and (
                    signs.reads_tensor(code)
                    or self._calls(self._trainers, code)
                    or self._writes_weights(node)
                )
            )
        return self._fails[node]

    def _writes_weights(self, function: _Function) -> bool:
        code = self._code_of(function)
        if any("no_grad" in self._file.code_of(decorator) for decorator in function.decorator_list):
            return False
        if self._calls(self._writing_functions, code) and signs.has_weights(code):
            return True
        return signs.writes_weights(code, self._parameter_names)

    def _may_fail_as_layer(self, cls: ast.stmt) -> bool:
        """A backward through its `forward` may show a fault."""
        if cls not in self._fails_as_layer:
            self._fails_as_layer[cls] = False  # for classes that are each other's base
            methods, bases = self._methods[cls], self._bases(cls)
            running, building = (
                self._reach(methods[name]) if name in methods else [] for name in ("forward", "__init__")
            )
            parts = [part for part in (*running, *building) if part not in self._methods]
            code = "\n".join([bases, *map(self._code_of, parts)])
            inherited = [self._named[word] for word in signs.WORD.findall(bases) if word in self._named]
            layers = [part for part in (*running, *building) if part in self._methods and part is not cls]
            self._fails_as_layer[cls] = (
                self._writes_in_forward(cls)
                or signs.asks_for_writes(code)
                or any(map(self._may_fail, running + layers))
                or self._reads_in_forward(cls)
                or any(signs.writes_input(self._code_of(layer)) for layer in layers)
                or self._calls(self._writing_layers, code)
                or any(base in self._methods and self._may_fail_as_layer(base) for base in inherited)
            )
        return self._fails_as_layer[cls]

    def _bases(self, cls: ast.stmt) -> str:
        """As code that calls them."""
        return " ".join(f"{self._file.text_of(base)}()" for base in getattr(cls, "bases", ()))

    def _code_of(self, node: ast.stmt) -> str:
        if node not in self._codes:
            self._codes[node] = self._file.code_of(node)
        return self._codes[node]

    def _reach(self, start: ast.stmt) -> list[ast.stmt]:
        """`start`, and what it names in this file, directly or not. A class ends the search."""
        found, seen = [start], {start}
        for node in found:
            if node not in self._methods and len(found) < MAX_REACH:
                found += [other for other in self._mentioned(node) if other not in seen]
                seen.update(self._mentioned(node))
        return found

    def _mentioned(self, node: ast.stmt) -> list[ast.stmt]:
        if node not in self._mentions:
            code = self._code_of(node)
            siblings = self._methods[self._class_of[node]] if node in self._class_of else {}
            self._mentions[node] = [
                *(self._named[word] for word in self._named.keys() & words_of(code)),
                *(method for name, method in siblings.items() if f"self.{name}" in code),
            ]
        return self._mentions[node]

    @staticmethod
    def _calls(names: list[str], code: str) -> bool:
        return any(f"{name}(" in code for name in names)

    @cached_property
    def _parameter_names(self) -> frozenset[str]:
        return signs.parameter_names(self._code)

    @cached_property
    def _trainers(self) -> list[str]:
        return [name for name, (file, _) in self._imported.items() if _drives_training(file)]

    @cached_property
    def _writing_layers(self) -> list[str]:
        return [
            name for name, (file, node) in self._imported.items() if signs.writes_input(file.code_of(node))
        ]

    @cached_property
    def _writing_functions(self) -> list[str]:
        own = {name: (self._file, node) for name, node in self._named.items()}
        functions = (
            (name, file, node)
            for name, (file, node) in {**self._imported, **own}.items()
            if isinstance(node, _Function)
        )
        return [name for name, file, node in functions if signs.writes_input(file.code_of(node))]

    @cached_property
    def _imported(self) -> dict[str, tuple[SourceFile, ast.stmt]]:
        """The project's functions and classes in other files that this one calls, by their names here."""
        outline, found = self._file.outline, dict[str, tuple[SourceFile, ast.stmt]]()
        bases = " ".join(map(self._bases, self._methods))
        for dotted in dict.fromkeys(signs.callees(f"{self._code} {bases}")):
            head = dotted.partition(".")[0]
            is_starred = outline.star_imports and head not in self._named and head != "self"
            if head not in ("torch", "nn", "F") and (head in outline.imports or is_starred):
                if definition := definition_of(self._project, self._file.path, dotted):
                    try:
                        file = self._project.file(definition.path)
                    except UnreadableSource:
                        continue
                    found[dotted] = file, file.outline.declarations[definition.name]
        return found


def _drives_training(file: SourceFile) -> bool:
    return signs.drives_training(file.text)

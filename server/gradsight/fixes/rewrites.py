"""Small edits that keep the rest of the text as it is."""

from __future__ import annotations

import ast

from gradsight.diagnostics.findings import Fix
from gradsight.syntax.files import Located, Site, SourceFile
from gradsight.syntax.navigation import argument, name_start, siblings
from gradsight.syntax.text import Edit, Position, Span

Edits = tuple[Edit, ...]
_ATOMS = (ast.Name, ast.Attribute, ast.Call, ast.Subscript)


def between(site: Site, start: Position, end: Position, text: str = "") -> Edit:
    return Edit(Span(site.file.path, start, end), text)


def replace(site: Site, text: str) -> Edit:
    return Edit(site.span, text)


def before(site: Site, text: str) -> Edit:
    return between(site, site.span.start, site.span.start, text)


def after(site: Site, text: str) -> Edit:
    return between(site, site.span.end, site.span.end, text)


def name_span(site: Site) -> Span:
    """The last name of `a.b.c`, or the whole of any other expression."""
    return site.span._replace(start=name_start(site))


def suffixed(site: Site, suffix: str) -> Edits:
    """Append `.mean()` or ` / n` to an expression, in brackets if it needs them."""
    if isinstance(site.node, _ATOMS):
        return (after(site, suffix),)
    parent = site.file.parents.get(site.node)
    # An expression like `(a + b).item()` has its brackets already.
    if isinstance(parent, ast.Attribute) and suffix.startswith("."):
        start = name_span(site.at(parent)).start
        return (between(site, start, start, f"{suffix[1:]}."),)
    return before(site, "("), after(site, f"){suffix}")


def reduced_with(site: Site, suffix: str) -> Edits:
    """Append `.mean()` or `.sum() / n`, with brackets where operator precedence needs them."""
    edits, parent = suffixed(site, suffix), site.file.parents.get(site.node)
    if " / " not in suffix:
        return edits
    # An expression like `(a + b).item()` has the outer brackets already.
    if isinstance(parent, ast.Attribute) and not isinstance(site.node, _ATOMS):
        return before(site, "("), after(site, f"){suffix}")
    operator = getattr(parent, "op", None)
    is_tight = isinstance(parent, ast.BinOp) and not isinstance(operator, ast.Add | ast.Sub)
    if not is_tight and not isinstance(parent, ast.Attribute | ast.Subscript):
        return edits
    opening, closing = ("", "") if isinstance(site.node, _ATOMS) else ("(", ")")
    return before(site, f"({opening}"), after(site, f"{closing}{suffix})")


def as_operand(site: Site) -> str:
    """Its text, in brackets if an operator or a method call could take it apart."""
    is_signed = isinstance(site.node, ast.UnaryOp) and isinstance(site.node.operand, ast.Constant)
    return site.text if is_signed or isinstance(site.node, (*_ATOMS, ast.Constant)) else f"({site.text})"


def appending(title: str, site: Site, suffix: str, safe: bool = False, group: str = "") -> Fix:
    return Fix(title, suffixed(site, suffix), safe, group=group)


def _arguments(call: ast.Call) -> list[Located]:
    parts: list[Located] = [*call.args, *call.keywords]
    return sorted(parts, key=lambda part: (part.lineno, part.col_offset))


def add_argument(call: Site, text: str) -> Edits:
    """Add `name=value`. Nothing, if the call has that keyword or may have it."""
    name = text.partition("=")[0]
    if not isinstance(call.node, ast.Call) or any(
        keyword.arg in (name, None) for keyword in call.node.keywords
    ):
        return ()
    end = call.span.end
    closing = Position(end.line, end.column - 1)
    parts = _arguments(call.node)
    if not parts:
        return (between(call, closing, closing, text),)
    last = call.at(parts[-1]).span.end
    gap = call.file.text_between(last, closing)
    if isinstance(parts[-1], ast.GeneratorExp) or (")" in gap and gap.strip(") ")):
        return ()
    end = closing if ")" in gap else last  # past the last argument's own brackets
    return (between(call, end, end, f", {text}"),)


def drop_argument(call: Site, value: ast.AST) -> Edits:
    """Remove one argument with its comma. Nothing, if a comment or a bracket is in the way."""
    if not isinstance(call.node, ast.Call):
        return ()
    parts = _arguments(call.node)
    places = [
        i for i, part in enumerate(parts) if value is (part.value if isinstance(part, ast.keyword) else part)
    ]
    if not places:
        return ()
    index = places[0]
    _, start, end = call.at(parts[index]).span
    if index:
        start, gap = call.at(parts[index - 1]).span.end, (call.at(parts[index - 1]).span.end, start)
    else:
        closing = Position(call.span.end.line, call.span.end.column - 1)
        gap = (end, call.at(parts[1]).span.start if len(parts) > 1 else closing)
        end = gap[1]
    return (between(call, start, end),) if call.file.text_between(*gap).strip() in (",", "") else ()


def drop_method(site: Site) -> Edits:
    """Remove the last `.name()` or `.name` of an expression."""
    node = site.node.func if isinstance(site.node, ast.Call) else site.node
    if not isinstance(node, ast.Attribute):
        return ()
    name = name_span(site.at(node)).start
    dot = Position(name.line, name.column - 1)
    return (between(site, dot, site.span.end),) if site.file.text_between(dot, name) == "." else ()


def set_keyword(call: Site, name: str, text: str) -> Edits:
    """Give a call the argument `name="text"`, in the file's own kind of quotes."""
    given = argument(call, None, name)
    if given is None:
        return add_argument(call, f"{name}={quote(call.file, text)}")
    is_literal = isinstance(given.node, ast.Constant) and given.text[0] in "'\""
    return (replace(given, f"{given.text[0]}{text}{given.text[0]}"),) if is_literal else ()


def quote(file: SourceFile, text: str) -> str:
    return f"'{text}'" if file.text.count("'") > file.text.count('"') else f'"{text}"'


def indent_of(statement: Site) -> str | None:
    """The statement's indentation. None if it shares its line with other code."""
    _, start, end = statement.span
    lead = statement.file.lines[start.line - 1][: start.column - 1]
    tail = statement.file.lines[end.line - 1][end.column - 1 :]
    is_elif = statement.file.lines[start.line - 1].lstrip().startswith("elif")
    return None if lead.strip() or tail.lstrip().startswith(";") or is_elif else lead


def line_before(statement: Site, code: str) -> Edits:
    indent = indent_of(statement)
    start = Position(statement.node.lineno, 1)
    return (
        ()
        if indent is None
        else (between(statement, start, start, f"{indent}{code}{statement.file.newline}"),)
    )


def line_after(statement: Site, code: str) -> Edits:
    indent, line = indent_of(statement), statement.span.end.line
    end = Position(line, len(statement.file.lines[line - 1]) + 1)
    return (
        () if indent is None else (between(statement, end, end, f"{statement.file.newline}{indent}{code}"),)
    )


def drop_line(site: Site) -> Edits:
    """Remove a statement or an argument that has its line to itself, with no comment."""
    _, start, end = site.span
    line = site.file.lines[start.line - 1]
    is_alone = start.line == end.line > 1 and line.strip().removesuffix(",") == site.text
    if not is_alone or (isinstance(site.node, ast.stmt) and len(siblings(site)) == 1):
        return ()
    previous = Position(start.line - 1, len(site.file.lines[start.line - 2]) + 1)
    return (between(site, previous, Position(start.line, len(line) + 1)),)


def move_after(statement: Site, anchor: Site) -> Edits:
    """Move a one-line statement, with its comment, to follow `anchor`."""
    line = statement.node.lineno
    code = statement.file.lines[line - 1].lstrip()
    is_alone = len(siblings(statement)) == 1
    if (
        indent_of(statement) is None
        or statement.span.end.line != line
        or is_alone
        or not (placed := line_after(anchor, code))
    ):
        return ()
    # Delete the newline before the line, since the file's last line may have none after it.
    start = Position(line - 1, len(statement.file.lines[line - 2]) + 1)
    return between(statement, start, Position(line, len(statement.file.lines[line - 1]) + 1)), *placed


def torch_name(file: SourceFile) -> tuple[str, Edits]:
    """The file's name for torch, and the import that it needs if it has none."""
    imports = [node for node in file.tree.body if isinstance(node, ast.Import | ast.ImportFrom)]
    for node in imports:
        for alias in node.names if isinstance(node, ast.Import) else ():
            if alias.name == "torch" or (alias.name.startswith("torch.") and not alias.asname):
                return alias.asname or "torch", ()
    is_future = [isinstance(node, ast.ImportFrom) and node.module == "__future__" for node in imports]
    if imports and all(is_future):
        return "torch", line_after(Site(file, imports[-1]), "import torch")
    ordinary = [node for node, future in zip(imports, is_future, strict=True) if not future]
    first = ordinary[0] if ordinary else file.tree.body[ast.get_docstring(file.tree) is not None]
    line = Position(min([first.lineno, *(d.lineno for d in getattr(first, "decorator_list", []))]), 1)
    return "torch", (Edit(Span(file.path, line, line), f"import torch{file.newline}"),)

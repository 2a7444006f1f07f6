"""Fixes that switch a module's mode, or grad mode."""

from __future__ import annotations

import ast
from collections.abc import Iterator

from gradsight.diagnostics.findings import Fix
from gradsight.fixes import blocks, rewrites
from gradsight.syntax import variables
from gradsight.syntax.files import FunctionNode, Site
from gradsight.syntax.navigation import argument, callee_name, receiver, siblings, statement_of


def module_in(call: Site, is_method: bool) -> Site | None:
    """The code for the module of `model(x)` or `model.encode(x)`, if it can be written a second time."""
    callee = (
        receiver(call) if is_method else call.at(call.node.func) if isinstance(call.node, ast.Call) else None
    )
    return callee if callee is not None and _is_path(callee.node) else None


def _is_path(node: ast.AST) -> bool:
    return isinstance(node, ast.Name) or (isinstance(node, ast.Attribute) and _is_path(node.value))


def stretch_around(call: Site, module: Site | None, apart_from: tuple[Site, ...]) -> Site:
    """The outermost loop or `with` around `call` that has none of `apart_from`, and keeps `module` as is."""
    found, root = statement_of(call), module.node if module else None
    while isinstance(root, ast.Attribute):
        root = root.value
    others = {site.node for site in apart_from}
    for node in call.file.ancestors(found.node):
        inside = list(ast.walk(node))
        stores = (part for part in inside if isinstance(part, ast.Name) and isinstance(part.ctx, ast.Store))
        is_rebound = any(part.id == getattr(root, "id", None) for part in stores)
        if isinstance(node, FunctionNode | ast.Module) or is_rebound or not others.isdisjoint(inside):
            break
        if isinstance(node, ast.For | ast.While | ast.With):
            found = call.at(node)
    return found


def trained_again(module: Site, stretch: Site) -> Fix:
    code = f"{module.text}.train()"
    title = f"Insert `{code}` before the training (check for parts that must stay in `eval()`)"
    return Fix(title, rewrites.line_before(stretch, code), group="train")


def evaluated(module: Site, stretch: Site, restores: bool) -> Fix | None:
    edits = rewrites.line_before(stretch, f"{module.text}.eval()")
    if not restores:
        return Fix(f"Insert `{module.text}.eval()`", edits, group="eval")
    if any(isinstance(node, ast.Return) for node in ast.walk(stretch.node)):
        return None
    after = rewrites.line_after(stretch, f"{module.text}.train()")
    title = f"Insert `{module.text}.eval()`, and `{module.text}.train()` afterwards"
    return Fix(title, edits + after, group="eval") if edits and after else None


def following_grad_mode(train: Site, grad_switch: Site | None) -> Fix | None:
    """`model.train()` becomes `model.train(flag)`, in a loop that has `set_grad_enabled(flag)`."""
    if grad_switch is None or callee_name(grad_switch.node) != "set_grad_enabled":
        return None
    flag, module = argument(grad_switch, 0, "mode"), receiver(train)
    if flag is None or module is None or flag.scope is not train.scope:
        return None
    names = (flag.at(node) for node in ast.walk(flag.node) if isinstance(node, ast.Name))
    stores = (access.node for name in names for access in variables.accesses(name) if not access.reads)
    if any(store.lineno >= train.node.lineno for store in stores):
        return None
    code = f"{module.text}.train({flag.text})"
    return Fix(f"Set the mode for each phase: `{code}`", (rewrites.replace(train, code),))


def following_the_module(dropout: Site) -> Fix | None:
    method = dropout.scope
    if not isinstance(method, ast.FunctionDef) or not method.args.args:
        return None
    if not isinstance(dropout.file.parents[method], ast.ClassDef):
        return None
    keyword = f"training={method.args.args[0].arg}.training"
    return Fix(f"Drop only in training mode: `{keyword}`", rewrites.add_argument(dropout, keyword))


def _wrapped(statements: list[Site], opening: str) -> rewrites.Edits:
    first, indent = statements[0], rewrites.indent_of(statements[0])
    if indent is None or any(map(blocks.has_long_string, statements)):
        return ()
    header = rewrites.before(
        first, f"with {opening}:{first.file.newline}{indent}{blocks.indent_unit(indent)}"
    )
    return (header, *blocks.indented(statements, first.node.lineno + 1, indent))


def without_grad(stretch: Site, may_decorate: bool) -> Iterator[Fix]:
    torch, imports = rewrites.torch_name(stretch.file)
    if edits := _wrapped([stretch], f"{torch}.no_grad()"):
        yield Fix(f"Run it under `with {torch}.no_grad():`", edits + imports)
    function = stretch.scope
    if may_decorate and isinstance(function, ast.FunctionDef):
        if edits := rewrites.line_before(stretch.at(function), f"@{torch}.no_grad()"):
            yield Fix(f"Decorate `{function.name}` with `@{torch}.no_grad()`", edits + imports)


def entered(call: Site) -> Fix | None:
    """Make a block of what follows a bare `torch.no_grad()`."""
    statement = statement_of(call)
    block, indent = siblings(statement), rewrites.indent_of(statement)
    rest = [call.at(node) for node in block[block.index(statement.statement) + 1 :]]
    if indent is None or not rest or any(map(blocks.has_long_string, rest)):
        return None
    if any(callee_name(node) in ("backward", "grad") for each in rest for node in ast.walk(each.node)):
        return None
    body = blocks.indented(rest, statement.span.end.line + 1, indent)
    edits = (rewrites.before(statement, "with "), rewrites.after(statement, ":"), *body)
    return Fix(f"Run the rest of the block under `with {call.text}:`", edits)


def both_entered(call: Site) -> Fix | None:
    """`with a and b:` becomes `with a, b:`."""
    both = call.file.parents[call.node]
    if not isinstance(both, ast.BoolOp) or not isinstance(call.file.parents[both], ast.withitem):
        return None
    managers = ", ".join(call.at(node).text for node in both.values)
    return Fix("Enter each of them: a comma for `and`", (rewrites.replace(call.at(both), managers),))

"""Registering, freezing and removing layers, and giving them to an optimizer."""

from __future__ import annotations

import ast

from gradsight.diagnostics.findings import Fix
from gradsight.fixes import rewrites
from gradsight.syntax.files import Site, SourceFile, own_nodes
from gradsight.syntax.navigation import (
    argument,
    assigned,
    assigned_value,
    callee_name,
    is_same_expression,
    receiver,
    siblings,
    statement_of,
)
from gradsight.syntax.text import Edit, Position

_LISTINGS = ("parameters", "named_parameters")


def _nn_name(file: SourceFile) -> tuple[str, rewrites.Edits]:
    """The file's name for torch.nn, and the import that it needs if it has none."""
    for node in file.tree.body:
        for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
            dotted = f"{node.module}.{alias.name}" if isinstance(node, ast.ImportFrom) else alias.name
            if dotted == "torch.nn":
                return alias.asname or alias.name, ()
    torch, imports = rewrites.torch_name(file)
    return f"{torch}.nn", imports


def registered(target: Site, has_modules: bool) -> Fix | None:
    value = assigned_value(statement_of(target))
    if value is None or assigned(target.statement) != [target.node]:
        return None
    node = value.node
    is_dict = isinstance(node, ast.Dict | ast.DictComp) or callee_name(node) in ("dict", "OrderedDict")
    if _is_refused(target, node, is_dict):
        return None
    nn, imports = _nn_name(target.file)
    name = f"{nn}.{'Module' if has_modules else 'Parameter'}{'Dict' if is_dict else 'List'}"
    edits: rewrites.Edits = rewrites.before(value, f"{name}("), rewrites.after(value, ")")
    if isinstance(node, ast.List | ast.Dict) and value.text in ("[]", "{}"):
        edits = (rewrites.replace(value, f"{name}()"),)
    return Fix(f"Make it an `{name}`", (*edits, *imports))


def _is_refused(target: Site, value: ast.AST, is_dict: bool) -> bool:
    """Whether torch's containers would refuse it: they take only modules or parameters, and string keys."""
    nested = ast.List | ast.Tuple | ast.Dict | ast.ListComp | ast.DictComp | ast.Lambda
    items: list[ast.expr] = [*getattr(value, "elts", ()), *getattr(value, "values", ())]
    items += [value.elt] if isinstance(value, ast.ListComp) else []
    keys: list[ast.expr | None] = [*getattr(value, "keys", ())]
    if isinstance(value, ast.DictComp):
        items, keys = [value.value], [value.key]
        is_counted = any(callee_name(loop.iter) in ("range", "enumerate") for loop in value.generators)
        if is_counted and isinstance(value.key, ast.Name):
            return True
    for node in own_nodes(target.scope):
        if isinstance(node, ast.Call) and callee_name(node) == "append":
            items += node.args if is_same_expression(getattr(node.func, "value", None), target.node) else []
        elif isinstance(node, ast.Subscript) and is_dict and is_same_expression(node.value, target.node):
            keys.append(node.slice)
    is_bare_tuple = isinstance(value, ast.Tuple) and not target.at(value).text.startswith("(")
    is_function = any(
        isinstance(item, ast.Attribute) and getattr(item.value, "id", "") != "self" for item in items
    )
    has_other_key = any(isinstance(key, ast.Constant) and not isinstance(key.value, str) for key in keys)
    return is_bare_tuple or is_function or has_other_key or any(isinstance(item, nested) for item in items)


def wrapped_last(parameter: Site) -> Fix | None:
    """`nn.Parameter(data) * 2` becomes `nn.Parameter(data * 2)`."""
    whole, data = assigned_value(statement_of(parameter)), argument(parameter, 0, "data")
    node = parameter.node
    if whole is None or data is None or whole.node is node or not isinstance(node, ast.Call):
        return None
    text = whole.file.text_between
    opening, closing = text(parameter.span.start, data.span.start), text(data.span.end, parameter.span.end)
    inner = text(whole.span.start, parameter.span.start) + rewrites.as_operand(data)
    inner += text(parameter.span.end, whole.span.end)
    return Fix(
        "Move the operation inside `nn.Parameter`", (rewrites.replace(whole, opening + inner + closing),)
    )


def as_parameter(target: Site) -> Fix | None:
    if (value := assigned_value(statement_of(target))) is None:
        return None
    nn, imports = _nn_name(target.file)
    edits = rewrites.before(value, f"{nn}.Parameter("), rewrites.after(value, ")")
    return Fix(f"Make it an `{nn}.Parameter`", (*edits, *imports))


def made_a_leaf(computed: Site) -> Fix | None:
    """Append `.detach().requires_grad_()`, so that the optimizer trains the result instead of its source."""
    value = assigned_value(statement_of(computed))
    if value is None or value.node is not computed.node:
        return None
    return rewrites.appending("Make the result a leaf", computed, ".detach().requires_grad_()")


def made_later(optimizer: Site, chain: tuple[Site, ...]) -> Fix | None:
    """Move the optimizer after the statement that makes the layer, if nothing in between uses it."""
    statement = statement_of(optimizer)
    block, targets = siblings(statement), assigned(statement.node)
    around = {node for site in chain for node in (site.node, *site.file.ancestors(site.node))}
    later = block[block.index(optimizer.statement) + 1 :]
    anchor = next((node for node in later if node in around), None)
    if anchor is None or len(targets) != 1 or rewrites.indent_of(statement) is None:
        return None
    between = (part for node in later[: later.index(anchor) + 1] for part in ast.walk(node))
    if any(is_same_expression(part, targets[0]) for part in between):
        return None
    file, first, last = statement.file, statement.span.start.line, statement.span.end.line
    code = file.newline.join(file.lines[first - 1 : last]).lstrip()
    placed = rewrites.line_after(statement.at(anchor), code)
    taken = rewrites.between(statement, Position(first, 1), Position(last + 1, 1))
    return Fix("Make the optimizer later", (taken, *placed)) if placed else None


def added_to(optimizer: Site, target: Site, is_tensor: bool = False) -> Fix | None:
    """Insert `add_param_group` after the optimizer or the target, whichever is made later in their block."""
    first, second = statement_of(optimizer), statement_of(target)
    names = assigned(first.node)
    if len(names) != 1 or second.node not in siblings(first) or target.node not in assigned(second.node):
        return None
    key, given = (
        rewrites.quote(target.file, "params"),
        f"[{target.text}]" if is_tensor else f"{target.text}.parameters()",
    )
    code = f"{first.at(names[0]).text}.add_param_group({{{key}: {given}}})"
    last = max(first, second, key=lambda statement: statement.span.start)
    return Fix(f"Add {target.quoted(40)} to the optimizer", rewrites.line_after(last, code))


def on_network(optimizer: Site, network: Site) -> Fix | None:
    listing = argument(optimizer, 0, "params")
    given = receiver(listing) if listing and callee_name(listing.node) in _LISTINGS else None
    if given is None or network.scope is not optimizer.scope or network.span.start > optimizer.span.start:
        return None
    return Fix(f"Give it the parameters of {network.quoted(40)}", (rewrites.replace(given, network.text),))


def really_frozen(target: Site, is_module: bool) -> Fix | None:
    node, statement = target.node, statement_of(target)
    if not isinstance(node, ast.Attribute) or assigned(statement.node) != [node]:
        return None
    if not is_module:
        return Fix("Write `requires_grad`", (Edit(rewrites.name_span(target), "requires_grad"),))
    value = assigned_value(statement)
    start, flag = rewrites.name_span(target).start, value.text if value else "False"
    edit = rewrites.between(statement, start, statement.span.end, f"requires_grad_({flag})")
    return Fix("Call `requires_grad_`", (edit,))


def result_kept(call: Site) -> Fix | None:
    """A bare `layer(x)` becomes `x = layer(x)`."""
    given, statement = argument(call, 0), call.statement
    if (
        given is None
        or not isinstance(given.node, ast.Name)
        or getattr(statement, "value", None) is not call.node
    ):
        return None
    if not isinstance(statement, ast.Expr):
        return None
    title = f"Assign the result to {given.quoted()} (check that its shape fits)"
    return Fix(title, (rewrites.before(call, f"{given.text} = "),))


def frozen(target: Site) -> Fix | None:
    value = assigned_value(statement_of(target))
    if value is None or not isinstance(value.node, ast.Call):
        return None
    return rewrites.appending(
        f"Freeze {target.quoted(40)}, if it is a spare", value, ".requires_grad_(False)"
    )


def removed(target: Site) -> Fix:
    title = f"Remove {target.quoted(40)} (check that no saved weights name it)"
    return Fix(title, rewrites.drop_line(statement_of(target)))


def with_search_for_unused(wrapper: Site) -> Fix:
    given = argument(wrapper, None, "find_unused_parameters")
    edits = rewrites.add_argument(wrapper, "find_unused_parameters=True")
    if given is not None and isinstance(given.node, ast.Constant):
        edits = (rewrites.replace(given, "True"),)
    return Fix("Pass `find_unused_parameters=True`", edits)

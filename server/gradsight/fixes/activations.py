"""Fixes that make a loss and the activation before it fit each other."""

from __future__ import annotations

import ast
from collections import Counter
from collections.abc import Collection, Iterable, Set
from typing import Literal, NamedTuple

from gradsight.diagnostics.findings import Fix
from gradsight.domain.tensors import Tensor
from gradsight.fixes import rewrites
from gradsight.libraries.torch.meaning import REARRANGING
from gradsight.libraries.vocabulary import CONVENTIONS
from gradsight.syntax.files import Site, SourceFile
from gradsight.syntax.navigation import (
    argument,
    assigned,
    callee_name,
    is_same_expression,
    receiver,
    statement_of,
)
from gradsight.syntax.outline import statements
from gradsight.syntax.per_file import once_per_file
from gradsight.syntax.text import Edit

TAKE_LOGARITHMS = ("nll_loss", "ctc_loss", "kl_div")
_HAND_ON = REARRANGING | {"data", "cpu", "cuda", "float", "numpy"}
_ORDER_ONLY = frozenset("argmax argsort size shape dim device dtype".split())
_THRESHOLDS = frozenset("round gt ge lt le".split())
_NEED_PROBABILITIES = frozenset("multinomial bernoulli Categorical Bernoulli choice log log2 sqrt".split())


class Reader(NamedTuple):
    """Other code that gets the probabilities."""

    code: Site
    harm: Literal["", "misjudges", "fails"]  # what would happen if it got logits instead


def readers(given: Iterable[Tensor], losses: Collection[Site]) -> list[Reader]:
    """The other code that reads the tensors given to `losses`, the worst affected by logits first."""
    tensors = list(given)
    for tensor in tensors:
        tensors += [part for part in tensor.terms if part.holds_probabilities and part not in tensors]
    mentions = [mention for tensor in tensors for mention in tensor.storage.mentions]
    known = {site.node for site in losses} | {caller.node for each in mentions for caller in each.callers}
    found = (_reader(site, known) for site in dict.fromkeys(mention.site for mention in mentions))
    return sorted(filter(None, found), key=lambda reader: ("fails", "misjudges", "").index(reader.harm))


def _reader(mention: Site, known: Set[ast.AST]) -> Reader | None:
    parents = mention.file.parents
    node: ast.AST = mention.node
    while (parent := parents[node]) not in known:
        name = parent.attr if isinstance(parent, ast.Attribute) else callee_name(parent)
        if name in _ORDER_ONLY or isinstance(parent, ast.Return | ast.Assign | ast.AnnAssign):
            break
        if name in _NEED_PROBABILITIES:
            return Reader(mention, "fails")
        if name in _THRESHOLDS or isinstance(parent, ast.Compare):
            return Reader(mention, "misjudges")
        if name not in _HAND_ON and not isinstance(parent, ast.Tuple | ast.keyword | ast.Subscript):
            return Reader(mention, "")
        node = parent
    return None


def swapped(first: Site, second: Site) -> Fix:
    edits = (rewrites.replace(first, second.text), rewrites.replace(second, first.text))
    return Fix("Swap the arguments: the prediction comes first", edits)


def renamed(call: Site, names: dict[str, str]) -> Fix:
    callee = call.node.func if isinstance(call.node, ast.Call) else None
    if not isinstance(callee, ast.Attribute) or callee.attr not in names:
        return Fix("", ())
    edit = Edit(rewrites.name_span(call.at(callee)), names[callee.attr])
    return Fix(f"Use `{names[callee.attr]}`", (edit,), group="input")


def other_activation(function: str, call: Site) -> Fix:
    """In place of the softmax or sigmoid at `call`, the activation that the loss `function` needs."""
    if function in TAKE_LOGARITHMS:
        return renamed(call, {"softmax": "log_softmax"})
    node = call.node
    if not isinstance(node, ast.Call) or callee_name(node) not in ("softmax", "sigmoid"):
        return Fix("", ())
    owner = receiver(call)
    is_method = owner is not None and not argument(call, None, "input") and not _takes_tensor(call, owner)
    edits = _bypassed(call, owner if is_method else argument(call, 0, "input"))
    return Fix("Remove the activation", edits, group="input")


def _takes_tensor(call: Site, owner: Site) -> bool:
    """Whether the call is like `F.softmax(x)`, and not like `x.softmax(dim)`."""
    root = owner.node
    while isinstance(root, ast.Attribute):
        root = root.value
    name = getattr(root, "id", "")
    return bool(argument(call, 0)) and (name in call.file.outline.imports or name in CONVENTIONS)


def _bypassed(call: Site, given: Site | None) -> rewrites.Edits:
    """Replace the call with its input. Delete a line that would become `x = x`."""
    if given is None:
        return ()
    statement = statement_of(call)
    is_whole = getattr(statement.node, "value", None) is call.node
    if is_whole and is_same_expression(assigned(statement.node), [given.node]):
        if edits := rewrites.drop_line(statement):
            return edits
    if given == receiver(call):
        return rewrites.drop_method(call)
    stands_alone = is_whole and given.span.start.line == given.span.end.line
    return (rewrites.replace(call, given.text if stands_alone else rewrites.as_operand(given)),)


def is_called_by_name(layer: Site, call: Site) -> bool:
    """Whether `call` can only be of the activation built at `layer`, as in `self.softmax(x)`."""
    callee = getattr(call.node, "func", None)
    if callee is layer.node:
        return True
    targets = assigned(layer.file.parents[layer.node]) if layer.file is call.file else []
    if not is_same_expression(targets, [callee]):
        return False
    return _assignment_counts(layer.file)[ast.dump(targets[0])] == 1


@once_per_file
def _assignment_counts(file: SourceFile) -> Counter[str]:
    targets = (target for node in statements(file.tree, nested=True) for target in assigned(node))
    return Counter(map(ast.dump, targets))


def without_call(call: Site) -> Fix:
    return Fix("Use the logits: skip the activation", _bypassed(call, argument(call, 0, "input")))


def other_layer(function: str, layer: Site, users: Iterable[SourceFile]) -> Fix:
    """In place of the `nn.Softmax` or `nn.Sigmoid` at `layer`, what the loss `function` needs."""
    node, name = layer.node, callee_name(layer.node)
    if not isinstance(node, ast.Call) or name not in ("Softmax", "Softmax2d", "Sigmoid"):
        return Fix("", ())
    if function in TAKE_LOGARITHMS:
        callee, imports = _layer_class(layer, "LogSoftmax")
        edits = (rewrites.replace(layer.at(node.func), callee), *imports) if name == "Softmax" else ()
        return Fix("Use `LogSoftmax`", edits)
    # An activation has no weights, so removing it from the end leaves the keys of `state_dict()` as they are.
    holder = layer.file.parents[node]
    is_last = isinstance(holder, ast.Call) and holder.args[1:][-1:] == [node]
    if isinstance(holder, ast.Call) and is_last and callee_name(holder) == "Sequential":
        if not any(map(_counts_layers, {layer.file, *users})):
            shares_line = holder.args[-2].end_lineno == node.lineno
            edits = (
                rewrites.drop_argument(layer.at(holder), node) if shares_line else rewrites.drop_line(layer)
            )
            if edits:
                return Fix(f"Remove the `{name}` layer", edits)
    callee, imports = _layer_class(layer, "Identity")
    return Fix(
        f"Replace the `{name}` layer with `Identity`", (rewrites.replace(layer, f"{callee}()"), *imports)
    )


def _layer_class(beside: Site, name: str) -> tuple[str, rewrites.Edits]:
    if (module := receiver(beside)) is not None:
        return f"{module.text}.{name}", ()
    torch, imports = rewrites.torch_name(beside.file)
    return f"{torch}.nn.{name}", imports


@once_per_file
def _counts_layers(file: SourceFile) -> bool:
    """Whether the file may index layers from the end, as in `net[-2]`, which removing a layer would shift."""
    for node in ast.walk(file.tree):
        if isinstance(node, ast.Subscript) and not isinstance(node.slice, ast.Tuple):
            is_size = getattr(node.value, "attr", "") == "shape" or callee_name(node.value) == "size"
            if not is_size and any(isinstance(part, ast.USub | ast.Sub) for part in ast.walk(node.slice)):
                return True
    return False

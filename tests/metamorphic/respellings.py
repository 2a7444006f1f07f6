"""Transformations that change how a program is spelled, and leave its statements where they are."""

import ast
import builtins
import io
import itertools
import tokenize

from gradsight.syntax.files import own_nodes

FUNCTIONS = ast.FunctionDef | ast.AsyncFunctionDef
LOOKALIKES = (
    "loss.backward(retain_graph=True); optimizer.step(); optimizer.zero_grad()",
    "with torch.no_grad(): x -= x.detach(); ctx.saved_tensors; importlib.import_module(name)",
    "yield nn.DataParallel(model).eval(); loss.item() % 2; F.relu(x, inplace=True).grad",
)
SPARE = """
def spare_{0}(first_argument, second_argument):
    if first_argument > {0}:
        second_argument.step(first_argument)
    return first_argument - max(first_argument, {0})
"""
SPARE_TRAINING = """
def spare_training(network, optimizer, batches):
    for inputs in batches:
        optimizer.zero_grad()
        network(inputs).square().mean().backward()
        optimizer.step()
"""
TORCH_MODULES = ("torch", "torch.nn", "torch.nn.functional", "torch.optim")


def nodes(tree, kind):
    return [node for node in ast.walk(tree) if isinstance(node, kind)]


def bound_name(alias):
    return alias.asname or alias.name.partition(".")[0]


def assigned(scope_nodes):
    return {n.id for n in scope_nodes if isinstance(n, ast.Name) and not isinstance(n.ctx, ast.Load)}


def variables(tree):
    return assigned(ast.walk(tree)) | {node.arg for node in nodes(tree, ast.arg)}


def prepend(tree, added):
    """After the docstring and any `from __future__`, which must come first."""
    futures = [i + 1 for i, node in enumerate(tree.body) if getattr(node, "module", "") == "__future__"]
    start = max(futures, default=int(ast.get_docstring(tree) is not None))
    tree.body[start:start] = added


def _after_tokens(text, addition):
    """Insert `addition(token, depth in brackets)` after each token outside f-strings."""
    starts = [0, *itertools.accumulate(map(len, io.StringIO(text)))]
    pieces, done, depth, strings = [], 0, 0, 0
    for token in tokenize.generate_tokens(io.StringIO(text).readline):
        kind = tokenize.tok_name[token.type]
        strings += (kind == "FSTRING_START") - (kind == "FSTRING_END")
        if kind == "OP":
            depth += (token.string in "([{") - (token.string in ")]}")
        if not strings and (added := addition(token, depth)):
            row, column = token.start if kind == "NEWLINE" else token.end
            pieces += [text[done : starts[row - 1] + column], added]
            done = starts[row - 1] + column
    return "".join(pieces) + text[done:]


def add_comments(text):
    code = itertools.cycle(LOOKALIKES)
    return _after_tokens(
        text, lambda token, _: token.type == tokenize.NEWLINE and f"  # {next(code)}\n# {next(code)}"
    )


def split_lines(text):
    """A line ends after each token that lies in brackets."""
    return _after_tokens(text, lambda _, depth: "\n" * (depth > 0))


def add_strings(trees):
    """A docstring for each body, and a string that does nothing at its end."""
    code = itertools.cycle(LOOKALIKES)
    for tree in trees.values():
        for node in nodes(tree, ast.Module | ast.ClassDef | FUNCTIONS):
            node.body[: int(ast.get_docstring(node) is not None)] = [ast.Expr(ast.Constant(next(code)))]
        for node in nodes(tree, ast.Module | ast.For | ast.While | ast.With | ast.If):
            node.body.append(ast.Expr(ast.Constant(next(code))))


def _used_by_others(trees, name):
    others = [node for other, tree in trees.items() if other != name for node in ast.walk(tree)]
    return {n.name for n in others if isinstance(n, ast.alias)} | {
        n.attr for n in others if isinstance(n, ast.Attribute)
    }


def _rename(tree, names):
    for node in ast.walk(tree):
        if isinstance(node, ast.Name):
            node.id = names.get(node.id, node.id)
        elif isinstance(node, ast.arg):
            node.arg = names.get(node.arg, node.arg)
        elif isinstance(node, ast.Global | ast.Nonlocal):
            node.names = [names.get(name, name) for name in node.names]


def _defined(tree):
    return {node.name for node in nodes(tree, FUNCTIONS | ast.ClassDef | ast.ExceptHandler)}


def rename_variables(trees):
    """All of them, `self` included, but for those that something may reach by name."""
    everything = [node for tree in trees.values() for node in ast.walk(tree)]
    keywords = {node.arg for node in everything if isinstance(node, ast.keyword)}
    keywords |= {str(node.value).lstrip("-") for node in everything if isinstance(node, ast.Constant)}
    for name, tree in trees.items():
        kept = set(vars(builtins)) | _defined(tree) | set(map(bound_name, nodes(tree, ast.alias)))
        kept |= {node.arg for node in nodes(tree, ast.arg)} & keywords
        kept |= assigned(own_nodes(tree)) & _used_by_others(trees, name)
        kept.update(*(assigned(own_nodes(cls)) for cls in nodes(tree, ast.ClassDef)))
        chosen = sorted(old for old in variables(tree) - kept if not old.startswith("__"))
        _rename(tree, {old: f"v_{number}" for number, old in enumerate(chosen)})


def alias_imports(trees):
    """Each import gets another name, and the `relu` of `F.relu(x)` gets an import of its own."""
    for name, tree in trees.items():
        kept = variables(tree) | _defined(tree) | _used_by_others(trees, name) - {"torch", "nn", "F"}
        kept |= {"*"} | {bound_name(a) for a in nodes(tree, ast.alias) if "." in a.name and not a.asname}
        names, modules = {}, {}
        for node in nodes(tree, ast.Import | ast.ImportFrom):
            package = getattr(node, "module", None)
            for alias in node.names if package != "__future__" else ():
                if (old := bound_name(alias)) not in kept:
                    alias.asname = names.setdefault(old, f"imported_{len(names)}")
                    modules[alias.asname] = f"{package}.{alias.name}" if package else alias.name
        _rename(tree, names)
        members = {}
        for call in nodes(tree, ast.Call):
            match call.func:
                case ast.Attribute(ast.Name(owner), member) if modules.get(owner) in TORCH_MODULES:
                    call.func = ast.Name(
                        members.setdefault((modules[owner], member), f"member_{len(members)}")
                    )
        prepend(
            tree, [ast.ImportFrom(m, [ast.alias(member, new)], 0) for (m, member), new in members.items()]
        )


def add_annotations(trees):
    """`Any` is true of everything. In a class body it would make a dataclass field."""
    for tree in trees.values():
        shared = {name for node in nodes(tree, ast.Global | ast.Nonlocal) for name in node.names}
        fields = {node for cls in nodes(tree, ast.ClassDef) for node in own_nodes(cls)}

        def annotated(node, shared=shared, fields=fields):
            match node:
                case ast.Assign([ast.Name() | ast.Attribute() | ast.Subscript() as target], value):
                    if node not in fields and getattr(target, "id", "") not in shared:
                        return [ast.AnnAssign(target, ast.Name("Any"), value, int(type(target) is ast.Name))]
            return [node]

        replace_statements(tree, annotated)
        for function in nodes(tree, FUNCTIONS):
            function.returns = function.returns or ast.Name("Any")
            for parameter in ast.iter_child_nodes(function.args):
                if isinstance(parameter, ast.arg):
                    parameter.annotation = parameter.annotation or ast.Name("Any")
        prepend(tree, ast.parse("from typing import Any").body)


def pad(trees):
    for tree in trees.values():
        prepend(tree, ast.parse("".join(map(SPARE.format, range(7)))).body)
        tree.body += ast.parse("".join(map(SPARE.format, range(7, 14))) + SPARE_TRAINING).body


def replace_statements(tree, replacements):
    """Put `replacements(statement)` in the place of each statement. They inherit its origin."""
    for parent in list(ast.walk(tree)):
        for field in ("body", "orelse", "finalbody"):
            if isinstance(block := getattr(parent, field, None), list):
                pairs = [(old, new) for old in block for new in replacements(old)]
                for old, new in pairs:
                    if hasattr(old, "origin"):
                        new.origin = old.origin
                block[:] = [new for _, new in pairs]

"""Transformations that move code: into variables, into helpers, and into another file."""

import ast
import builtins
import copy
import itertools
import symtable
from pathlib import PurePosixPath

from respellings import FUNCTIONS, assigned, bound_name, nodes, replace_statements, variables

from gradsight.syntax.files import own_nodes

# These mean something else in another function, or at another time.
TIED_TO_PLACE = ast.Yield | ast.YieldFrom | ast.Await | ast.NamedExpr | ast.Lambda | ast.GeneratorExp


def _computations(tree):
    """The statements whose value is a call or arithmetic, outside class bodies."""
    fields = {node for cls in nodes(tree, ast.ClassDef) for node in own_nodes(cls)}
    return [
        node
        for node in nodes(tree, ast.Assign | ast.AugAssign | ast.Expr | ast.Return)
        if isinstance(node.value, ast.Call | ast.BinOp)
        and node not in fields
        and not nodes(node, TIED_TO_PLACE)
        and not any(name.id == "super" for name in nodes(node, ast.Name))
    ]


def name_parts(trees):
    """`y = f(g(x)) + z` becomes `part_0 = g(x)`, `part_1 = f(part_0)` and `y = part_1 + z`."""
    numbers = itertools.count()

    def named(node, steps):
        if not nodes(node, ast.Call | ast.BinOp):
            return node
        name = f"part_{next(numbers)}"
        steps.append(ast.Assign([ast.Name(name, ast.Store())], flattened(node, steps)))
        return ast.Name(name, ast.Load())

    def flattened(node, steps):
        """Operands are taken out in the order in which Python evaluates them."""
        if isinstance(node, ast.BinOp):
            node.left = named(node.left, steps)
            node.right = named(node.right, steps)
        elif isinstance(node, ast.Call) and not any(isinstance(arg, ast.Starred) for arg in node.args):
            if isinstance(node.func, ast.Attribute):
                node.func.value = named(node.func.value, steps)
            else:
                node.func = named(node.func, steps)
            node.args = [named(argument, steps) for argument in node.args]
            for keyword in node.keywords:
                keyword.value = named(keyword.value, steps)
        return node

    for tree in trees.values():
        steps = {node: [] for node in _computations(tree)}
        for node, before in steps.items():
            flattened(node.value, before)
        replace_statements(tree, lambda node, steps=steps: [*steps.get(node, ()), node])


def extract_helpers(trees, every=1):
    """`y = f(x) + 1` becomes `y = helper_0(x)`, and `loss.backward()` becomes `helper_1(loss)`."""
    for tree in trees.values():
        inner = {node.name for node in nodes(tree, FUNCTIONS | ast.ClassDef) if node not in tree.body}
        inner |= {node.name for node in nodes(tree, ast.ExceptHandler)}
        imports = [node for node in nodes(tree, ast.Import | ast.ImportFrom) if node not in tree.body]
        local = variables(tree) | inner | {bound_name(alias) for node in imports for alias in node.names}
        chosen = {node: f"helper_{number}" for number, node in enumerate(_computations(tree)[::-every])}
        body = []
        for top in tree.body:
            helpers = [_extracted(node, chosen[node], local) for node in ast.walk(top) if node in chosen]
            body += [*filter(None, helpers), top]
        tree.body = body


def _extracted(statement, name, local):
    used = {node.id for node in nodes(statement.value, ast.Name)} & local
    loop_variables = assigned(ast.walk(statement.value))
    sources = [node.generators[0].iter for node in ast.walk(statement.value) if hasattr(node, "generators")]
    if any(node.id in loop_variables for source in sources for node in nodes(source, ast.Name)):
        return None  # in `[x for x in x]`, one name is two variables
    call = f"{name}({', '.join(sorted(used - loop_variables))})"
    (helper,) = ast.parse(f"def {call}: pass").body
    helper.body = [(ast.Expr if isinstance(statement, ast.Expr) else ast.Return)(statement.value)]
    helper.body[0].origin = statement.origin
    statement.value = ast.parse(call, mode="eval").body
    return helper


def move_definitions(trees):
    """Functions and classes that need only imports and each other go to a new file beside theirs.

    A program with none first gets a few helpers.
    """
    if not any(map(_movable, trees.values())):
        extract_helpers(trees, every=4)
    for name, tree in list(trees.items()):
        if not (moved := _movable(tree)):
            continue
        path = PurePosixPath(name).with_stem("moved_" + PurePosixPath(name).stem.strip("_"))
        needed = set().union(*map(_globals_of, moved))
        imports = [copy.deepcopy(node) for node in tree.body if _imported_by(node) & needed]
        trees[str(path)] = ast.Module([*imports, *moved], [])
        module = ".".join(path.with_suffix("").parts)
        tree.body = [
            ast.ImportFrom(module, [ast.alias(node.name)], 0) if node in moved else node for node in tree.body
        ]


def _imported_by(node):
    return set(map(bound_name, node.names)) if isinstance(node, ast.Import | ast.ImportFrom) else set()


def _globals_of(definition):
    """The names that it reads or declares global, by the compiler's own scoping."""
    found, tables = set(), [symtable.symtable(ast.unparse(ast.fix_missing_locations(definition)), "", "exec")]
    for table in tables:
        tables += table.get_children()
        found |= {symbol.get_name() for symbol in table.get_symbols() if symbol.is_global()}
    return found


def _movable(tree):
    rebound = assigned(own_nodes(tree)) | {name for node in nodes(tree, ast.Global) for name in node.names}
    needs = {node: _globals_of(node) for node in tree.body if isinstance(node, FUNCTIONS | ast.ClassDef)}
    given = set(vars(builtins)).difference(node.name for node in needs).union(*map(_imported_by, tree.body))
    while True:
        available = (given | {node.name for node in needs}) - rebound
        if all(names <= available for names in needs.values()):
            return list(needs)
        needs = {node: names for node, names in needs.items() if names <= available}

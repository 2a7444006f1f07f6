"""A program as syntax trees whose statements remember where they came from."""

import ast


def statements(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.stmt)]


def statement_at(tree, line):
    """The innermost one, since a walk reaches it last."""

    def first_line(node):
        return min(part.lineno for part in (node, *getattr(node, "decorator_list", ())))

    return [node for node in statements(tree) if first_line(node) <= line <= node.end_lineno][-1]


def parsed(sources):
    trees = {name: ast.parse(text) for name, text in sources.items()}
    for name, tree in trees.items():
        for node in statements(tree):
            node.origin = name, node.lineno
    return trees


def written(trees, restyle):
    """The text of each file, and its tree with the new positions and the old origins."""
    sources, reparsed = {}, {}
    for name, tree in trees.items():
        sources[name] = restyle(ast.unparse(ast.fix_missing_locations(tree)) + "\n")
        reparsed[name] = ast.parse(sources[name])
        for old, new in zip(statements(tree), statements(reparsed[name]), strict=True):
            new.origin = getattr(old, "origin", (name, 0))  # line 0 is code that was added
    return sources, reparsed


def at_origins(findings, trees):
    """Each finding with the place that its statement had in the original program."""
    return sorted((f.rule, f.severity, *statement_at(trees[f.path], f.line).origin) for f in findings)

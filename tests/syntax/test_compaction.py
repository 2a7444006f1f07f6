import argparse
import ast
import inspect
import tracemalloc

from gradsight.syntax.compaction import compact


def test_a_compact_tree_holds_the_same_in_less_memory():
    source = inspect.getsource(argparse) + "\nnumbers = 1, True, 1.0, 1000, 1e3\n"
    tracemalloc.start()
    try:
        tree = ast.parse(source)
        before = tracemalloc.get_traced_memory()[0]
        compact(ast.walk(tree))
        after = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert ast.dump(tree, include_attributes=True) == ast.dump(ast.parse(source), include_attributes=True)
    assert after < 0.9 * before

"""The runs on which a backward reaches each node."""

import pytest

from gradsight.domain.guards import TRUE, UNSURE, Logic
from gradsight.domain.tape import reach
from gradsight.domain.tensors import Node


def chain(logic, length):
    """Nodes in a row, oldest first. Gradient passes each on the runs of a condition with two paths."""
    nodes = [Node(None, [])]
    for _ in range(length):
        nodes.append(Node(None, [(logic.variable() | logic.variable(), nodes[-1])]))
    return nodes


@pytest.mark.parametrize(("start", "length"), [(TRUE, 20), (UNSURE, 3)])
def test_a_sure_or_small_arrival_is_exact(start, length):
    nodes, exact = chain(Logic(), length), start
    for node in nodes[1:]:
        exact &= node.edges[0][0]
    assert reach([(start, nodes[-1])])[nodes[0]] is exact


def test_a_tangled_unsure_arrival_covers_all_unsure_runs_and_makes_no_more_guards():
    logic = Logic()
    nodes = chain(logic, 200)
    before = logic.size
    reached = reach([(UNSURE, nodes[-1])])
    assert len(reached) == len(nodes) and reached[nodes[0]] is UNSURE
    assert logic.size - before < 100

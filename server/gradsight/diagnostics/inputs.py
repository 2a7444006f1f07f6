"""Whether a write does harm only if the input of a `forward` requires grad, which plain data does not."""

from __future__ import annotations

from gradsight.domain import shapes
from gradsight.domain.events import Backward, Escape, Overwritten
from gradsight.domain.guards import KNOWN
from gradsight.domain.tensors import Node


def rests_on_input(event: Backward, clash: Overwritten) -> bool:
    """Whether no weight comes before the damaged operation, nor any call out of sight that could hold one."""
    unseen = {escape.at.site for escape in event.at.entry.all(Escape)}
    todo, seen = [clash.node], {clash.node}
    while todo:
        node = todo.pop()
        if node.site in unseen or (node.leaf and (node.leaf.is_parameter or node.leaf.grad & KNOWN)):
            return False
        parents = {parent for _, parent in node.edges} - seen
        seen |= parents
        todo += parents
    return True


def is_learned_number(node: Node) -> bool:
    """Whether it is computed from one scalar parameter alone, as a temperature is."""
    while len(node.edges) == 1:
        node = node.edges[0][1]
    return node.leaf is not None and node.leaf.is_parameter and shapes.is_single(node.leaf.shape)


def has_layers(event: Backward) -> bool:
    """Whether it trains a matrix or a kernel. If not, the module is a loss, an activation or a norm."""
    return any(leaf.is_parameter and shapes.rank(leaf.shape) not in (0, 1) for leaf in event.leaves)

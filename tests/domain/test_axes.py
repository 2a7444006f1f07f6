"""The functions for one axis take a shorter way than `expose`, and must end where it does."""

from itertools import product

from gradsight.domain import shapes
from gradsight.domain.shapes import ANY, MAX_RANK, Batch, Rest

KNOWN = [shape for rank in range(4) for shape in product((1, 3, None, Batch.SIZE), repeat=rank)]
OPEN = [(*shape[:at], rest, *shape[at:]) for shape in KNOWN for at in range(len(shape) + 1) for rest in Rest]


def test_one_axis_is_found_where_expose_puts_it():
    for shape, axis in product(KNOWN + OPEN, (*range(-4, 4), MAX_RANK + 1, -MAX_RANK - 1)):
        expected = None, ANY
        if exposed := shapes.expose(shape, [axis]):
            spelled, (at,) = exposed
            expected = spelled[at], (*spelled[:at], 7, *spelled[at + 1 :])
        assert (shapes.size_at(shape, axis), shapes.replace(shape, axis, 7)) == expected

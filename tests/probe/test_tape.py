"""The shortcuts by which the runtime reads tensors give what the plain way does."""

import pytest
import torch

from gradsight.probe_runtime.tape import is_nonzero, is_parameter, tensors_in


class Wrapped(torch.Tensor):
    pass


@pytest.mark.parametrize(
    "tensor",
    [
        torch.zeros(0),
        torch.zeros(()),
        torch.tensor([0.0, 0.0, 1.0]),
        torch.tensor([1.0, 0.0, 0.0])[1:],
        torch.tensor([1.0, 0.0])[:0],
        torch.tensor([float("nan")]),
        torch.eye(2, dtype=torch.bfloat16).T,
    ],
)
def test_a_nonzero_value_is_found_wherever_it_is(tensor):
    assert is_nonzero(tensor) is bool(tensor.any())


def test_subclasses_count_as_tensors_and_parameters():
    plain, wrapped = torch.ones(1), torch.ones(1).as_subclass(Wrapped)
    weights = [torch.nn.Parameter(plain), torch.nn.Parameter(wrapped)]
    found = tensors_in([1, plain, (2, 3), wrapped, None, weights, [], object()])
    assert list(map(id, found)) == list(map(id, [plain, wrapped, *weights]))
    assert list(map(is_parameter, found)) == [False, False, True, True]

import torch

from tests.support.equivalence import assert_same


def test_equal_tensors_that_get_different_writes_are_no_longer_equal():
    def twins(x):
        first, second = x.exp(), x.exp()
        first[0], second[0] = 1, 2
        return first.sin() * second.sin()

    assert_same(twins, torch.randn(4, 3), only=["reuse-results"], applied=())

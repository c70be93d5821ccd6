"""Sizes and indices that are not plain ints."""

import operator
from enum import IntEnum

import numpy as np
import pytest
import torch
from torch import fx

import torchtidy
from tests.support.equivalence import assert_same
from tests.support.split_cat import tensors
from torchtidy.dynamo.backend import Compiler, Options
from torchtidy.measure.equivalence import difference, observe


class Layout(IntEnum):
    FEATURES = 1
    WIDTH = 4


def by_enum(x):
    pieces = x.split(Layout.WIDTH, Layout.FEATURES)
    return torch.cat([pieces[0], pieces[1], pieces[-1]], Layout.FEATURES).sin()


@pytest.mark.parametrize(
    "function",
    [
        by_enum,
        lambda x: torch.cat(x.split([np.int64(5), np.int32(7)], 1), 1).sin(),
        lambda x: torch.stack(x.chunk(np.int64(2) * 2, dim=np.int64(1)), 1).sin(),
    ],
)
def test_constants_are_read_as_ints(function):
    assert_same(function, *tensors((4, 12)), applied="split-cat")


class Second:
    def __index__(self):
        return 1

    def __repr__(self):
        return "1"


def test_a_graph_may_hold_anything_with_index():
    graph = fx.Graph()
    split = graph.call_function(torch.split, (graph.placeholder("x"), [np.int64(4)] * 3, 1))
    pieces = [graph.call_function(operator.getitem, (split, at)) for at in (np.int64(0), Second(), -1)]
    graph.output(graph.call_function(torch.cat, (pieces, 1)))
    (x,) = tensors((4, 12))
    result = torchtidy.rewrite(fx.GraphModule({}, graph), [x])
    assert result.modified and torch.equal(result.graph_module(x), x)


@pytest.mark.parametrize(
    "function",
    [
        pytest.param(
            lambda x, size: torch.cat([x[:, :size], x[:, size:]], 1).sin(),
            marks=pytest.mark.skipif(torch.__version__ < "2.13", reason="older Dynamo slices otherwise"),
        ),
        lambda x, size: torch.cat(x.chunk(size, 1), 1).sin(),
    ],
)
def test_a_numpy_input_is_rewritten_for_its_value_and_right_for_any_other(function):
    compiler = Compiler(Options())
    fast = torch.compile(function, backend=compiler)
    for size in np.array([4, 5, 4]):
        inputs = [*tensors((4, 12)), size]
        assert difference(observe(function, inputs), observe(fast, inputs)) is None
    assert {entry.name for entry in compiler.rewrites.applied} == {"split-cat"}


def test_a_size_that_the_graph_changes_is_not_fixed():
    def function(x, size):
        size.add_(1)
        return torch.cat(x.split([size, size, size], 1)[:2], 1).sin()

    inputs = [*tensors((4, 12)), torch.tensor(3)]
    assert difference(observe(function, inputs), observe(torchtidy.optimize(function), inputs)) is None


def test_a_size_that_is_written_as_a_tensor_is_known():
    def halves(x):
        return torch.cat(x.split([torch.tensor(2), torch.tensor(4)], 1), 1) * 2

    x, fast = torch.randn(3, 6), torchtidy.optimize(halves)
    torch.testing.assert_close(fast(x), halves(x))
    assert [entry.name for entry in fast.rewrites.applied] == ["split-cat"]


def test_a_size_that_a_traced_graph_holds_as_a_tensor_may_change():
    width = torch.tensor(2)

    def front(x):
        return torch.cat([x.narrow(1, 0, 1), x.narrow(1, 1, width)], 1) * 2

    x = torch.randn(3, 6)
    result = torchtidy.rewrite(torch.fx.symbolic_trace(front), [x])
    assert "cat" not in result.graph_module.code
    for _ in range(2):
        torch.testing.assert_close(result.graph_module(x), front(x))
        width += 1

"""Ten times the iterations cost ten times as much to match and rewrite. Calls are counted, not timed."""

import cProfile
from functools import partial

import pytest
import torch

from tests.support.loops import BATCHING, at_any_cost, randn
from tests.support.quick_trace import traced
from torchtidy.fx.rewrite import rewrite


def stacked(n, x, w, ids):
    rows = x.unbind()
    return torch.stack([rows[i].tanh() for i in range(n)])


def gathered(n, x, w, ids):
    return torch.stack([x[ids[i]] for i in range(n)])


def listed(n, x, w, ids):
    return [x[i].tanh() for i in range(n)]


def counted(n, x, w, ids):
    counts = ids.new_zeros(n)
    for i in range(n):
        counts[ids[i]] += 1
    return counts


def summed_in_place(n, x, w, ids):
    total = w.new_zeros(4)
    for i in range(n):
        total += x[i] @ w
    return total


def recurrence_in_a_buffer(n, x, w, ids):
    states = x.new_zeros(n + 1, 4)
    for i in range(n):
        states[i + 1] = states[i] + x[i]
    return states


def calls_to_rewrite(loop, n):
    inputs = [randn(n, 4), randn(4, 4), torch.zeros(n, dtype=torch.long)]
    graph = traced(partial(loop, n), inputs)
    profile = cProfile.Profile()
    with at_any_cost():
        result = profile.runcall(rewrite, graph, inputs, only=BATCHING)
    assert len(result.applied) == 1, result.applied + result.declined
    return sum(entry.callcount for entry in profile.getstats())


@pytest.mark.parametrize(
    "loop", [stacked, gathered, listed, counted, summed_in_place, recurrence_in_a_buffer]
)
def test_work_grows_with_the_iterations(loop):
    calls_to_rewrite(loop, 8)  # pays for imports and caches
    assert calls_to_rewrite(loop, 160) < 11 * calls_to_rewrite(loop, 16)

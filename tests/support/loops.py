"""Helpers for the passes that batch repeated work."""

import os
from contextlib import contextmanager
from unittest import mock

import torch

from tests.support.quick_trace import traced
from torchtidy.fx.editor import Editor
from torchtidy.fx.rewrite import rewrite
from torchtidy.measure.equivalence import difference, observe
from torchtidy.patterns.batching.lanes.cost import LaneCost

BATCHING = ("vectorize-loop", "batch-chunk-ops", "batch-linears")


def randn(*shape, grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_(grad)


@contextmanager
def at_any_cost():
    """Tiny loops are batched too, and nothing depends on how fast this machine is."""
    with mock.patch.object(LaneCost, "objection", None), mock.patch.object(Editor, "require_faster"):
        yield


def rewritten(fn, *inputs, exact=False):
    """The rewrite of `fn`, once it has given the same values, gradients and aliasing as eager."""
    with at_any_cost(), mock.patch.dict(os.environ, TORCHTIDY_DEBUG="1"):
        result = rewrite(traced(fn, inputs), inputs, only=BATCHING, exact=exact)
    problem = difference(observe(fn, inputs), observe(result.graph_module, inputs), exact=exact)
    assert problem is None, f"{problem}\n{story(result)}"
    return result


def story(result):
    return "\n".join([*map(str, result.applied + result.declined), result.graph_module.code])


def assert_batched(fn, *inputs, by, exact=False):
    result = rewritten(fn, *inputs, exact=exact)
    assert any(entry.name == by and "run as one" in entry.detail for entry in result.applied), story(result)
    assert not result.declined, story(result)
    return result


def assert_declined(fn, *inputs, because, exact=False):
    result = rewritten(fn, *inputs, exact=exact)
    assert any(because in entry.detail for entry in result.declined), story(result)

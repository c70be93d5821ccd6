"""Helpers for the passes that batch repeated work."""

from contextlib import contextmanager
from unittest import mock

import torch

from tests.support.equivalence import assert_same
from torchtidy.dataflow.lane_cost import LaneCost
from torchtidy.passes.editor import Editor

BATCHING = ("vectorize-loop", "batch-chunk-ops", "batch-linears")


def randn(*shape, grad=True):
    generator = torch.Generator().manual_seed(sum(shape))
    return torch.randn(shape, generator=generator).requires_grad_(grad)


@contextmanager
def at_any_cost():
    """Tiny loops are batched too, and nothing depends on how fast this machine is."""
    with mock.patch.object(LaneCost, "objection", None), mock.patch.object(Editor, "require_faster"):
        yield


def assert_batched(fn, *inputs, by, **options):
    """Check that `fn` gives the same results when rewritten, and that none of its work is still repeated."""
    with at_any_cost():
        result = assert_same(fn, *inputs, applied=by, only=BATCHING, **options)
    story = "\n".join([*map(str, result.applied + result.declined), result.graph_module.code])
    assert any("run as one" in entry.detail for entry in result.applied), story
    assert not result.declined, story
    return result

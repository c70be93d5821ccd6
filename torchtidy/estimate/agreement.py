"""Checking that a rewritten graph gives the outputs and gradients of the original."""

import math
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from torchtidy.measure.equivalence import Observation, difference, observe, tensor_difference
from torchtidy.measure.harness import Harness


class Disagreement(Exception):
    """The message says what differs."""


def agreement(before: fx.GraphModule, after: fx.GraphModule, harness: Harness) -> str:
    """Exact, close, or rounding: a long sum in another order, which misses `assert_close` near zero."""
    expected, actual = _observed(before, harness), _observed(after, harness)
    if difference(expected, actual, exact=True, memory=False) is None:
        return "exact"
    problem = difference(expected, actual, memory=False)
    if problem is None:
        return "close"
    wanted, got = ([*seen.outputs, *seen.inputs, *seen.gradients] for seen in (expected, actual))
    same_course = len(wanted) == len(got) and torch.equal(expected.random_state, actual.random_state)
    if same_course and all(
        _within_rounding(*pair, harness.autocast) for pair in zip(wanted, got, strict=True)
    ):
        return "rounding"
    raise Disagreement(problem)


def _observed(module: fx.GraphModule, harness: Harness) -> Observation:
    def call(*inputs: Any) -> Any:
        with torch.set_grad_enabled(harness.grad_enabled), harness.modes():
            outputs = module(*inputs)
        # What `item` read is as close as the tensor that it came from, and no closer.
        return map_aggregate(
            outputs, lambda output: torch.tensor(output) if isinstance(output, float) else output
        )

    return observe(call, harness.inputs)


def _within_rounding(expected: Any, actual: Any, autocast: str | None) -> bool:
    if tensor_difference(expected, actual) is None:
        return True
    if not (torch.is_tensor(expected) and torch.is_tensor(actual) and expected.is_floating_point()):
        return False
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    finite = expected.isfinite()
    expected, actual = expected.detach()[finite], actual.detach()[finite]
    precision = torch.finfo(getattr(torch, autocast) if autocast else expected.dtype).eps
    return bool(
        finite.any() and (actual - expected).abs().max() <= math.sqrt(precision) / 4 * expected.abs().max()
    )

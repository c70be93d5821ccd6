"""Checking that a rewritten graph gives the outputs and gradients of the original."""

import math
import re
from typing import Any

import torch
from torch import fx
from torch.fx.node import map_aggregate

from torchtidy.measure.equivalence import (
    Observation,
    difference,
    float32_precision,
    observe,
    tensor_difference,
)
from torchtidy.measure.harness import Harness
from torchtidy.measure.rehearsal import rehearsing

_EPSILONS = {"tf32": 2.0**-10, "bf16": 2.0**-7}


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
    precision = _reduced_precision(before, harness)
    if same_course and all(_within_rounding(*pair, precision) for pair in zip(wanted, got, strict=True)):
        return "rounding"
    raise Disagreement(problem)


def _observed(module: fx.GraphModule, harness: Harness) -> Observation:
    def call(*inputs: Any) -> Any:
        with torch.set_grad_enabled(harness.grad_enabled), harness.modes():
            outputs = getattr(module, "forward", module)(*inputs)
        # What `item` read is as close as the tensor that it came from, and no closer.
        return map_aggregate(
            outputs, lambda output: torch.tensor(output) if isinstance(output, float) else output
        )

    with rehearsing(harness.device):
        seen = observe(call, harness.inputs)
    # The device may have room for only one side at a time.
    held = (seen.outputs, seen.inputs, seen.gradients)
    outputs, inputs, gradients = ([x.cpu() if torch.is_tensor(x) else x for x in each] for each in held)
    return Observation(outputs, inputs, gradients, seen.random_state)


def _reduced_precision(module: fx.GraphModule, harness: Harness) -> float:
    """The epsilon of the arithmetic inside the ops, where that is coarser than their results' dtype."""
    if harness.autocast:
        return torch.finfo(getattr(torch, harness.autocast)).eps
    if harness.device.startswith("cuda"):
        settings: list[Any] = [torch.backends.cuda.matmul]
        if re.search("conv|rnn|lstm|gru", getattr(module, "code", "")):
            settings.append(getattr(torch.backends.cudnn, "conv", torch.backends.cudnn))
    else:
        settings = [getattr(torch.backends.mkldnn, "matmul", None)]
    return max(_EPSILONS.get(float32_precision(setting), 0.0) for setting in settings)


def _within_rounding(expected: Any, actual: Any, reduced: float) -> bool:
    if tensor_difference(expected, actual) is None:
        return True
    if not (torch.is_tensor(expected) and torch.is_tensor(actual) and expected.is_floating_point()):
        return False
    if (expected.shape, expected.dtype) != (actual.shape, actual.dtype):
        return False
    finite = expected.isfinite()
    expected, actual = expected.detach()[finite], actual.detach()[finite]
    precision = max(torch.finfo(expected.dtype).eps, 0.0 if expected.dtype == torch.float64 else reduced)
    return bool(
        finite.any() and (actual - expected).abs().max() <= math.sqrt(precision) / 4 * expected.abs().max()
    )

"""Convolutions with their bias and without, forward and backward."""

from collections.abc import Callable
from contextlib import nullcontext

import torch

from torchtidy.graph.ops import Op, Value
from torchtidy.measure.stand_ins import make_tensor
from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run


def build(run: Run, match: Match) -> Trial:
    pairs = [_with_and_without(op) for op in match.ops]

    def each(side: int) -> None:
        for pair in pairs:
            pair[side]()

    return Trial(
        before=lambda: each(0),
        after=lambda: each(1),
        device=match.ops[0].output.device,
        basis=f"{len(pairs)} layers of the recorded shapes, with a bias and without",
    )


def _with_and_without(op: Op) -> tuple[Callable[[], None], Callable[[], None]]:
    layer = getattr(getattr(torch.ops.aten, op.name), op.overload)
    arguments = {
        name: make_tensor(given).requires_grad_(given.requires_grad) if isinstance(given, Value) else given
        for name, given in op.args.items()
    }
    upstream = make_tensor(op.output)
    # The input's gradient costs the same either way, and would only add noise.
    arguments["input"] = arguments["input"].detach()

    def call(**changed: None) -> None:
        given = {**arguments, **changed}
        mixed = (
            torch.autocast(upstream.device.type, getattr(torch, op.autocast))
            if op.autocast
            else nullcontext()
        )
        with mixed:
            result = layer(*given.values())
        if op.backward and result.requires_grad:
            leaves = [
                each for each in given.values() if isinstance(each, torch.Tensor) and each.requires_grad
            ]
            torch.autograd.grad(result, leaves, upstream)

    return call, lambda: call(bias=None)

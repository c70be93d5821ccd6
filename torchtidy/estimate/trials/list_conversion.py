"""`torch.tensor` over a list, against joining its items in one call."""

from math import prod
from typing import Any

import numpy as np
import torch

from torchtidy.measure.trial import Trial
from torchtidy.model.match import Match
from torchtidy.model.run import Run

_MOST_NUMBERS = 200_000


def build(run: Run, match: Match) -> Trial:
    largest = max(match.details, key=lambda conversion: prod(conversion.shape))
    lift = run.op_of(largest.lift)
    dtype = lift.output.dtype if lift is not None else "float32"
    count, *row = largest.shape
    in_step = sum(prod(conversion.shape) for conversion in match.details)
    if largest.reads:
        read = run.op_of(largest.reads[0])
        device = read.inputs[0].device if read is not None else "cpu"
        shape = (count * prod(row), 1) if largest.join == "cat" else (count * prod(row),)
        tensors = list(torch.ones(shape, dtype=getattr(torch, dtype), device=device))
        return Trial(
            before=lambda: torch.tensor(tensors),
            after=lambda: getattr(torch, largest.join)(tensors).detach(),
            device=device,
            basis=f"torch.tensor over {len(tensors):,} tensors, against torch.{largest.join}",
            per_step=in_step / len(tensors),
        )
    count = min(count, max(_MOST_NUMBERS // prod(row), 1))
    arrays: list[Any] = [np.ones(row, largest.numpy_type) for _ in range(count)]
    return Trial(
        before=lambda: torch.tensor(arrays),
        after=lambda: torch.from_numpy(np.array(arrays)),
        device="cpu",
        basis=f"torch.tensor over {count:,} arrays of the recorded shape, against np.array",
        per_step=in_step / (count * prod(row)),
    )

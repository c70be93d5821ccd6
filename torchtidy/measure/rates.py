"""What this machine can do, for judging an op by its size."""

from functools import cache

import torch

from torchtidy.measure.sandbox import sandbox
from torchtidy.measure.timers import timer_for

_SIDE = 384
_SAMPLES = 4


@cache
def multiply_adds_per_s(threads: int | None) -> float:
    """In a float32 matrix product on the CPU."""
    with sandbox("cpu", threads):
        matrix, timer = torch.ones(_SIDE, _SIDE, dtype=torch.float32, device="cpu"), timer_for("cpu")
        return _SIDE**3 / min(timer(lambda: matrix @ matrix, 1) for _ in range(_SAMPLES))

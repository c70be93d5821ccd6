"""A fix made runnable, so that it can be timed."""

from collections.abc import Callable
from dataclasses import dataclass


class CannotReplay(Exception):
    """The message says why the fix cannot be replayed. The saving falls back to a model or a bound."""


@dataclass(kw_only=True)
class Trial:
    """Two callables over tensors of their own, never the user's. Each must bear being called many times."""

    before: Callable[[], object]
    after: Callable[[], object]
    device: str
    basis: str  # what is compared, such as "AdamW over 51 parameters of the recorded shapes"
    per_step: float = 1.0  # how many times a step does what one call does
    observed_s: float | None = None  # per step: what `before` stands for took in the run itself, unprofiled

"""The loops of the source as they ran in a recorded step."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from torchtidy.source.places import Site


@dataclass(eq=False, slots=True)
class LoopRun:
    """One run of a loop, from its first iteration to its last. `map` and `sum` over a generator count too."""

    site: Site  # of its header
    lines: range


@dataclass(eq=False, slots=True)
class Iteration:
    loop: LoopRun
    number: int
    outer: Iteration | None  # of the loop around this one, in the same function or a caller


def outward(iteration: Iteration | None) -> Iterator[Iteration]:
    while iteration is not None:
        yield iteration
        iteration = iteration.outer

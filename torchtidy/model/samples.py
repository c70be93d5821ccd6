"""Samples of the Python stack, as a live run takes them."""

from dataclasses import dataclass

from torchtidy.source.places import Frame
from torchtidy.trace.columns import Column
from torchtidy.trace.intervals import Intervals


@dataclass(frozen=True, kw_only=True)
class Samples:
    """What the loop's thread was running at some moments of a trace."""

    stacks: list[tuple[Frame, ...]]  # each distinct one once, innermost frame first
    time: Column  # ascending, in nanoseconds on the trace's clock
    stack: Column  # index into `stacks`
    pauses: Intervals  # the sampler's own work, which is no part of a step
    collections: Intervals  # Python's full garbage collections

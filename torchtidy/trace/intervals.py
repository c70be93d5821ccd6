"""Sets of time, as sorted and disjoint intervals of nanoseconds."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from torchtidy.trace.columns import Column, Mask, Spans


@dataclass(frozen=True, eq=False)
class Intervals:
    """Each holds its start and not its end. No interval is empty, and no two touch."""

    start: Column
    end: Column

    @classmethod
    def union(cls, starts: ArrayLike = (), ends: ArrayLike = ()) -> Intervals:
        """Of intervals in any order, which may overlap."""
        start, end = np.asarray(starts, np.int64), np.asarray(ends, np.int64)
        if not (real := end > start).all():
            start, end = start[real], end[real]
        if not len(start):
            return cls(start, end)
        if (start[1:] < start[:-1]).any():
            order = np.argsort(start, kind="stable")
            start, end = start[order], end[order]
        reach = np.maximum.accumulate(end)
        apart = start[1:] > reach[:-1]
        return cls(start[np.append(True, apart)], reach[np.append(apart, True)])

    @classmethod
    def of(cls, spans: Spans, rows: Mask | Column) -> Intervals:
        return cls.union(spans.start[rows], spans.end[rows])

    def __len__(self) -> int:
        return len(self.start)

    def __or__(self, other: Intervals) -> Intervals:
        return self.union(np.append(self.start, other.start), np.append(self.end, other.end))

    def __and__(self, other: Intervals) -> Intervals:
        if len(other) < len(self):
            return other & self
        first = other.end.searchsorted(self.start, "right")
        counts = other.start.searchsorted(self.end) - first
        theirs = np.repeat(first - (np.cumsum(counts) - counts), counts)
        theirs += np.arange(len(theirs))
        # In place, since a large trace has millions of intervals.
        start, end = np.repeat(self.start, counts), np.repeat(self.end, counts)
        np.maximum(start, other.start[theirs], out=start)
        np.minimum(end, other.end[theirs], out=end)
        return Intervals(start, end)

    def __sub__(self, other: Intervals) -> Intervals:
        if not len(other):
            return self
        limits = np.iinfo(np.int64)
        return self & Intervals(np.append(limits.min, other.end), np.append(other.start, limits.max))

    def pick(self, chosen: Mask) -> Intervals:
        return Intervals(self.start[chosen], self.end[chosen])

    @property
    def lengths(self) -> Column:
        return self.end - self.start

    @cached_property
    def total(self) -> int:
        return int(self.lengths.sum())

    def before(self, times: Column) -> Column:
        """How much of the set lies before each of the times."""
        if not len(self):
            return np.zeros(len(times), np.int64)
        last = np.maximum(self.start.searchsorted(times, "right") - 1, 0)
        inside = np.maximum(np.minimum(times, self.end[last]) - self.start[last], 0)
        amounts: Column = self._before_each[last] + inside
        return amounts

    def between(self, starts: Column, ends: Column) -> Column:
        """How much of the set lies within each of these intervals."""
        return self.before(ends) - self.before(starts)

    def time_of(self, amounts: Column) -> Column:
        """The earliest time by which each amount of the set, which must not be empty, has passed."""
        amounts = np.minimum(amounts, self.total)
        index = np.maximum(self._before_each.searchsorted(amounts) - 1, 0)
        times: Column = self.start[index] + amounts - self._before_each[index]
        return times

    def holds(self, times: Column) -> Mask:
        return self.start.searchsorted(times, "right") > self.end.searchsorted(times, "right")

    def bridged(self, gap: int) -> Intervals:
        """With every gap of at most this length closed."""
        grown = self.union(self.start, self.end + gap)
        return Intervals(grown.start, grown.end - gap)

    @cached_property
    def _before_each(self) -> Column:
        return np.append(0, np.cumsum(self.lengths))


def share_out(time: Intervals, claims: dict[str, Intervals], rest: str) -> dict[str, Intervals]:
    """Split `time` into disjoint parts. An earlier claim wins, and `rest` names what nobody claims."""
    parts = {}
    for name, claim in claims.items():
        parts[name] = time & claim
        time -= claim
    return {**parts, rest: time}
